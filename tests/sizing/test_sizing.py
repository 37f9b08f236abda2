"""From load to a size."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from dask_autoscaler.events import scaled
from dask_autoscaler.observed import Sibling
from dask_autoscaler.planner import Planner
from dask_autoscaler.pods import WorkerPod
from dask_autoscaler.problems import Problem
from dask_autoscaler.scheduler.load import CapacityRequest, Load, Stage
from dask_autoscaler.scheduler.snapshot import Worker
from dask_autoscaler.settings import OPTIMIZE_FOR, SizingPolicy
from dask_autoscaler.sizing.decision import SizeHistory, decide
from dask_autoscaler.sizing.estimates import Estimate, EstimateSource, estimate_stages
from dask_autoscaler.sizing.recommendations import Recommendation
from dask_autoscaler.sizing.shape import Shape
from tests.support.values import GB, NOW, autoscaled, joined, observed, pod_spec, reconcile, unjoined

POLICY = SizingPolicy(0, 100)
PLAIN = Sibling("plain", POLICY, Shape(threads=1), is_default=True)
GPU = Sibling("gpu", POLICY, Shape(threads=4, resources={"GPU": 1}), is_default=False)
WARM = [joined("warm")]


def decision_for(stages, group=PLAIN, pods=(), others=(), fixed=(), policy=POLICY, startup=20, planner=None, **load):
    load = Load(tuple(stages), **{"clients": 1} | load)
    seen = autoscaled(group, pods, load, policy, siblings=others, others=fixed, startup=startup)
    return reconcile(planner or Planner(), seen)[1].decision


def needed(*arguments, **options):
    return decision_for(*arguments, **options).target.needed


def shaped(**shape):
    return replace(PLAIN, shape=Shape(**shape))


def follow(policy, targets, replicas=0, startup=10, **options):
    """The decisions for `(time, target)` pairs, where shrinking is granted at once."""
    history, decisions = SizeHistory.starting_from(replicas), []
    for now, pods in targets:
        decision, history = decide(
            now, policy, history, replicas, Recommendation(pods, "Load", ""), startup=startup, **options
        )
        replicas = decision.desired
        decisions.append(decision)
    return decisions


def sizes(*arguments, **options):
    return [decision.desired for decision in follow(*arguments, **options)]


def test_from_zero_it_counts_pods_and_not_threads():
    work = [Stage(ready=620, seconds=1)]
    assert needed(work, shaped(threads=8)) == needed(work, shaped(processes=2, threads=4)) == 5


def test_where_the_threads_are_unknown_one_pod_goes_first():
    assert needed([Stage(ready=400, seconds=1)], shaped()) == 1


def test_there_are_never_more_slots_than_tasks():
    assert needed([Stage(ready=3, seconds=3000)]) == 3


def test_tasks_that_wait_for_quick_ones_count():
    assert needed([Stage(ready=100, seconds=0.01), Stage(waiting=100, seconds=1.5, after=(0,))], pods=WARM) == 8


@pytest.mark.parametrize("link", [0.5, 21, 500])
@pytest.mark.parametrize("names", [1, 2, 30])
def test_a_chain_gets_one_pod_whatever_its_links_are_called(link, names):
    stages = [Stage(waiting=99, seconds=link, after=((index - 1) % names,)) for index in range(names)]
    assert needed([replace(stages[0], running=1), *stages[1:]], pods=WARM) == 1


def test_a_wide_stage_gets_its_pods_one_start_up_before_it_begins():
    def ahead(links):
        chain = Stage(waiting=links, running=1, seconds=4, after=(0,))
        return needed([chain, Stage(waiting=72, seconds=2, after=(0,))], pods=WARM)

    assert (ahead(6), ahead(4)) == (1, 9)


def test_a_short_narrow_stage_releases_no_pod_and_a_long_one_does():
    pods = [joined(str(number)) for number in range(6)]

    def during(seconds):
        return needed([Stage(running=1, seconds=seconds), Stage(waiting=30, seconds=1, after=(0,))], pods=pods)

    assert (during(10), during(100)) == (6, 1)


def test_no_pod_is_added_that_would_come_after_the_work_has_ended():
    brief = [Stage(ready=28, seconds=0.5)]
    assert [needed(brief, pods=WARM, startup=startup) for startup in (20, 1)] == [1, 3]


def test_a_thread_that_a_long_task_holds_is_no_help_to_the_others():
    assert needed([Stage(running=1, elapsed=100), Stage(ready=19, seconds=2)], pods=WARM) == 2


def test_a_target_duration_keeps_its_meaning():
    policy = replace(POLICY, target_duration=5)
    assert needed([Stage(ready=400)], shaped(threads=8), policy=policy) == 5
    assert needed([Stage(ready=100, seconds=1)], pods=WARM, policy=policy) == 20


def test_optimize_for_picks_the_low_end_the_middle_or_the_high_end_for_untimed_tasks():
    policies = [replace(POLICY, profile=profile) for profile in OPTIMIZE_FOR.values()]
    assert [needed([Stage(ready=16)], policy=policy) for policy in policies] == [1, 4, 16]
    assert [needed([Stage(ready=16)], pods=WARM, policy=policy) for policy in policies] == [1, 1, 16]


def test_pods_that_came_for_untimed_tasks_stay_until_those_are_timed():
    pods = [*WARM, *(unjoined(name, NOW - 19) for name in "abc")]
    assert [needed([Stage(ready=16, seconds=each)], pods=pods) for each in (None, 0.01)] == [4, 1]


@pytest.mark.parametrize(
    ("stages", "has_workers", "expected"),
    [
        ([Stage(ready=1, seconds=3)], True, (3, 3, 3, EstimateSource.MEASURED)),
        ([Stage(running=1, seconds=3, elapsed=7)], True, (7, 7, 7, EstimateSource.RUNNING)),
        ([Stage(running=1, elapsed=7)], True, (7, 7, 20, EstimateSource.RUNNING)),
        ([Stage(ready=1), Stage(ready=1, seconds=0.25)], True, (0, 0.25, 20, EstimateSource.NEIGHBOURS)),
        ([Stage(ready=1), Stage(ready=1, seconds=9)], True, (0, 0.5, 20, EstimateSource.ASSUMED)),
        ([Stage(ready=1), Stage(ready=1, seconds=0.25)], False, (0, 0.5, 20, EstimateSource.ASSUMED)),
        ([Stage(ready=1)], True, (0, 0, 20, EstimateSource.ASSUMED)),
    ],
)
def test_an_estimate_has_a_range_and_names_its_source(stages, has_workers, expected):
    assert estimate_stages(stages, Estimate(0, 0.5, 20, EstimateSource.ASSUMED), 20, has_workers)[0] == expected


def test_pods_are_kept_for_an_untimed_stage_that_is_about_to_begin_but_none_is_added():
    stages = [Stage(running=1, seconds=5), Stage(waiting=30, after=(0,))]
    policy = replace(POLICY, profile=OPTIMIZE_FOR["Cost"])
    assert needed(stages, pods=[joined(name) for name in "abcd"], policy=policy) == 4


def test_with_a_target_duration_an_untimed_task_counts_as_half_a_second_whatever_else_is_set():
    stages, pods = [Stage(ready=40), Stage(ready=1, seconds=0)], [joined(str(number)) for number in range(9)]
    policies = [replace(POLICY, profile=profile, target_duration=5) for profile in OPTIMIZE_FOR.values()]
    assert [needed(stages, pods=pods, policy=policy) for policy in policies] == [4, 4, 4]


def test_the_reason_gives_the_figures_and_where_they_come_from():
    assert decision_for([Stage(ready=100, seconds=1)], pods=WARM, policy=replace(POLICY, target_duration=5)).why == (
        "100 tasks would take one pod 1m40s (as measured), which calls for 20 pods to meet the targetDuration of 5s"
    )
    assert decision_for([Stage(ready=16)]).why == "the 16 tasks cannot be timed yet, so the first guess is 4 pods"


def test_tasks_that_are_remembered_as_brief_get_one_pod_and_no_first_guess():
    assert needed([Stage(ready=200, seconds=0.02, longest_remembered=0.03)]) == 1


def test_pinned_tasks_add_no_pod_and_are_named():
    pinned, pods = Stage(ready=99, running=1, seconds=5, pinned=True), [joined("warm", tasks=1)]
    decision = decision_for([pinned], pods=pods, pinned_workers={"warm"})
    assert (decision.desired, "100 tasks pinned" in decision.why) == (1, True)
    assert needed([pinned, Stage(ready=5, seconds=1)], pods=pods, pinned_workers={"warm"}) == 2


def test_memory_pressure_adds_pods():
    decision = decision_for([], shaped(threads=1, memory=10 * GB), [joined(name, held=9 * GB) for name in "ab"])
    assert (decision.desired, decision.reason) == (3, "MemoryPressure")


def test_a_connected_client_keeps_its_minimum():
    policy = SizingPolicy(0, 5, minimum_while_connected=2)
    assert [needed([], policy=policy, clients=each) for each in (0, 1)] == [0, 2]


def test_a_request_holds_for_its_group_until_its_time_and_within_the_maximum():
    requests = (CapacityRequest(500, NOW + 60), CapacityRequest(2, NOW + 9, "gpu"), CapacityRequest(7, NOW, "gpu"))
    assert needed([], requests=requests) == 100
    decision = decision_for([], GPU, requests=requests)
    assert (decision.desired, decision.review_at) == (2, NOW + 9)


def test_tasks_grow_the_group_that_suits_them_and_no_other():
    stages = [
        Stage(ready=31, seconds=1),
        Stage(ready=3, seconds=100, resources={"GPU": 1}),
        Stage(ready=1, resources={"TPU": 1}),
    ]
    assert (needed(stages, PLAIN, others=[GPU]), needed(stages, GPU, others=[PLAIN])) == (2, 3)
    problem = decision_for(stages, PLAIN, others=[GPU]).unservable
    assert problem == Problem("NoGroupFits", "no group offers TPU=1 for 1 task")


def test_a_group_does_not_grow_for_tasks_that_wait_on_ones_which_nothing_can_run():
    assert needed([Stage(ready=1, resources={"TPU": 1}), Stage(waiting=100, seconds=9, after=(0,))]) == 0


def test_a_group_whose_resources_may_be_in_a_config_map_starts_one_pod_to_find_out():
    assert needed([Stage(ready=9, resources={"GPU": 1})], shaped(threads=1, may_have_more_resources=True)) == 1


def test_fixed_and_outside_workers_count_as_supply():
    assert needed([Stage(ready=315, seconds=1)], fixed=[Worker("outside", threads=8)]) == 2


@pytest.mark.parametrize(
    ("holder", "held", "tasks", "pods"), [(GPU, 24, 0, 1), (GPU, 7 * GB, 0, 0), (GPU, 24, 1, 0), (PLAIN, 24, 0, 0)]
)
def test_a_costly_last_holder_is_given_a_cheap_pod_to_hand_over_to(holder, held, tasks, pods):
    planner, at_once = Planner(), replace(POLICY, scale_down_delay=0, data_scale_down_delay=0)
    other, holding = (
        replace(holder, name="other", is_default=False),
        joined("a", held=held, tasks=tasks, memory=12 * GB),
    )
    holding = replace(holding, workers=(replace(holding.workers[0], resources=holder.shape.resources),))
    decision_for([], other, [holding], policy=at_once, planner=planner)
    cheap = shaped(threads=1, memory=10 * GB)
    assert needed([], cheap, others=[other], fixed=holding.workers, planner=planner) == pods


COUNTS, TIMES = st.integers(0, 3) | st.integers(0, 2**62), st.floats(0, 1e30)
STAGES = st.builds(
    Stage,
    *(COUNTS, COUNTS, COUNTS, COUNTS, st.none() | TIMES, TIMES),
    st.dictionaries(st.just("GPU"), TIMES),
    st.booleans(),
    st.lists(st.integers(0, 3)).map(tuple),
)


@given(st.lists(STAGES, min_size=4, max_size=4), st.sampled_from([PLAIN, GPU]), st.sampled_from([(), WARM]))
def test_no_load_that_a_scheduler_may_send_breaks_the_bounds(stages, pool, pods):
    assert 0 <= decision_for(stages, pool, pods).desired <= 100


def test_a_swing_within_the_delay_removes_nothing():
    assert sizes(POLICY, [(0, 30), (1, 3), (9, 3), (10, 30), (12, 3), (21, 3), (22, 3)]) == [30] * 6 + [3]


def test_the_automatic_delay_is_the_start_up_time_within_limits():
    assert [POLICY.delay(each) for each in (1, 40, 1000)] == [10, 40, 300]
    assert follow(POLICY, [(0, 0)], replicas=4, startup=40)[0].review_at == 40


def test_a_pod_waits_for_as_long_as_its_results_are_worth():
    delays = [POLICY.data_delay(10, held, 1) for held in (24, 120_000_000, GB)]
    assert delays == [10, 130, 300]
    assert replace(POLICY, data_scale_down_delay=60).data_delay(10, 24, 1) == 60
    history = SizeHistory.starting_from(3)
    for now, left in ((0, 3), (10, 2), (129, 2), (130, 1), (300, 0)):
        decision, history = decide(now, POLICY, history, 3, Recommendation(0, "", ""), startup=10, data_delays=delays)
        assert decision.target.size_with_results == left


def test_steps_are_capped():
    policy = SizingPolicy(0, 100, scale_down_delay=0, max_step_up=4, max_step_down=3)
    assert sizes(policy, [(0, 10), (1, 10), (6, 10), (7, 10), (12, 10)]) == [4, 4, 8, 8, 10]
    assert sizes(policy, [(0, 0), (1, 0), (6, 0)], replicas=10) == [7, 7, 4]


def test_failing_pods_stop_growth():
    (decision,) = follow(POLICY, [(0, 9)], replicas=2, growth_blocker=Problem("CrashLoopBackOff", "pods fail"))
    assert (decision.replicas, decision.reason) == (2, "Blocked")


def test_a_group_that_may_not_grow_still_reaches_its_minimum_and_says_so():
    (decision,) = follow(SizingPolicy(3, 9), [(0, 9)], growth_blocker=Problem("CrashLoopBackOff", "pods fail"))
    assert scaled(decision.resize_from(0, NOW)).message == "Scaled up from 0 to 3 pods: the minimum is 3"


@given(st.lists(st.tuples(st.integers(1, 20), st.integers(2, 9)), min_size=1), st.integers(0, 30))
def test_the_size_is_the_highest_target_within_the_delay(steps, delay):
    times = [sum(gap for gap, _ in steps[:index]) for index in range(len(steps))]
    targets = [pods for _, pods in steps]
    found = sizes(SizingPolicy(2, 9, scale_down_delay=delay), zip(times, targets, strict=True))
    for index, now in enumerate(times):
        recent = [targets[each] for each in range(index) if times[each + 1] + delay > now]
        assert found[index] == max([targets[index], *recent])


def test_one_sighting_of_two_workers_in_a_pod_is_not_remembered():
    planner, one = Planner(), joined("a")
    for pod in (replace(one, workers=one.workers * 2), one):
        _, report = reconcile(planner, observed([pod], pod_spec=pod_spec("dask", "worker")))
    assert report.stats.shape.processes == 1


def test_a_rollouts_surge_pod_is_no_reason_to_add_a_replica():
    pods, load = [joined("old", tasks=1, outdated=True), joined("new", tasks=1)], Load((Stage(running=2, seconds=2),))
    assert reconcile(Planner(), autoscaled(PLAIN, pods, load, POLICY, replicas=1))[1].decision.replicas == 1


def test_the_next_group_does_not_grow_while_a_worker_of_the_preferred_one_is_registering():
    planner, registering = Planner(), replace(joined("s1"), workers=(Worker("s1", status="init"),))
    spot = Sibling("spot", SizingPolicy(0, 2, priority=1), Shape(threads=1), is_default=False)
    decision_for(
        [Stage(ready=2)],
        spot,
        [registering, WorkerPod("s2", "s2", created=NOW)],
        [PLAIN],
        policy=spot.policy,
        planner=planner,
    )
    assert needed([Stage(ready=2)], others=[spot], fixed=registering.workers, planner=planner) == 0


def test_a_group_whose_pods_change_has_its_autoscaled_siblings_reconciled_and_only_then():
    def affected_by(group, pods):
        seen = autoscaled(group, pods, Load(), POLICY, siblings=[GPU if group is PLAIN else PLAIN])
        return reconcile(planner, seen)[1].affected_groups

    planner = Planner()
    affected_by(GPU, [])
    assert [affected_by(PLAIN, pods) for pods in ([], [], WARM)] == [{"gpu"}, set(), {"gpu"}]
