"""From load to a size."""

from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from dask_autoscaler.model.load import Demand, Load
from dask_autoscaler.model.policy import SizingPolicy
from dask_autoscaler.model.shape import Shape
from dask_autoscaler.model.snapshot import Worker
from dask_autoscaler.sizing.claims import Claim, largest_claim
from dask_autoscaler.sizing.decision import History, decide
from dask_autoscaler.sizing.demand import Pool, share_out
from dask_autoscaler.sizing.stats import GroupStats, learn
from tests.support.values import GB, NOW, joined, pod_spec, snapshot

POLICY = SizingPolicy(0, 100)
PLAIN = Pool("plain", Shape(threads=1), 0, 100, is_default=True)
GPU = Pool("gpu", Shape(threads=4, resources={"GPU": 1}), 0, 100)


def target_for(demands, shape, members=(), policy=POLICY, clients=1):
    pool = Pool("plain", shape, policy.minimum, policy.maximum, is_default=True)
    return largest_claim(pool, policy, members, Load(demands, clients), share_out(demands, [pool], [], 5))


def follow(policy, targets, replicas=0, **options):
    """The decisions for `(time, target)` pairs, where shrinking is granted at once."""
    history, decisions = History.starting_from(replicas), []
    for now, pods in targets:
        decision, history = decide(now, policy, history, replicas, Claim(pods, "Load", ""), **options)
        replicas = decision.desired
        decisions.append(decision)
    return decisions


def sizes(*arguments, **options):
    return [decision.desired for decision in follow(*arguments, **options)]


def test_from_zero_it_counts_pods_and_not_threads():
    assert target_for([Demand(400, 200)], Shape(threads=8)).pods == 5
    assert target_for([Demand(400, 200)], Shape(processes=2, threads=4)).pods == 5


def test_where_the_threads_are_unknown_one_pod_goes_first():
    assert target_for([Demand(400, 200)], Shape()).pods == 1


def test_there_are_never_more_slots_than_tasks():
    assert target_for([Demand(3, 10_000)], Shape(threads=1)).pods == 3


def test_memory_pressure_adds_pods():
    members = [joined(name, held=9 * GB) for name in "ab"]
    target = target_for([], Shape(threads=1, memory=10 * GB), members)
    assert (target.pods, target.reason) == (3, "MemoryPressure")


def test_a_connected_client_keeps_its_minimum():
    policy = SizingPolicy(0, 5, minimum_while_connected=2)
    assert [target_for([], Shape(), policy=policy, clients=each).pods for each in (0, 1)] == [0, 2]


def test_tasks_grow_the_group_that_suits_them_and_no_other():
    hopeless = Demand(1, 5, {"TPU": 1})
    shares = share_out([Demand(10, 10), Demand(3, 100, {"GPU": 1}), hopeless], [PLAIN, GPU], [], 5)
    assert shares.pods == {"plain": 2, "gpu": 3}
    assert shares.unservable == [hopeless]


def test_fixed_and_outside_workers_count_as_supply():
    assert share_out([Demand(100, 50)], [PLAIN], [Worker("outside", threads=8)], 5).pods == {"plain": 2}


def test_a_swing_within_the_delay_removes_nothing():
    assert sizes(POLICY, [(0, 30), (1, 3), (9, 3), (10, 30), (12, 3), (21, 3), (22, 3)]) == [30] * 6 + [3]


def test_the_automatic_delay_is_twice_the_start_up_time_within_limits():
    assert [POLICY.delay(each) for each in (None, 1, 40, 1000)] == [10, 10, 80, 300]
    assert follow(POLICY, [(0, 0)], replicas=4, startup=40)[0].review_at == 80


def test_pods_with_results_wait_longer():
    targets = [decision.target for decision in follow(POLICY, [(0, 4), (1, 0), (11, 0), (301, 0)])]
    assert (targets[2].size, targets[2].size_with_results, targets[3].size_with_results) == (0, 4, 0)


def test_steps_are_capped():
    policy = SizingPolicy(0, 100, scale_down_delay=0, max_step_up=4, max_step_down=3)
    assert sizes(policy, [(0, 10), (1, 10), (6, 10), (7, 10), (12, 10)]) == [4, 4, 8, 8, 10]
    assert sizes(policy, [(0, 0), (1, 0), (6, 0)], replicas=10) == [7, 7, 4]


def test_failing_pods_stop_growth():
    (decision,) = follow(POLICY, [(0, 9)], replicas=2, cannot_grow="pods fail")
    assert (decision.replicas, decision.reason) == (2, "Blocked")


@given(st.lists(st.tuples(st.integers(1, 20), st.integers(2, 9)), min_size=1), st.integers(0, 30))
def test_the_size_is_the_highest_target_within_the_delay(steps, delay):
    times = [sum(gap for gap, _ in steps[:place]) for place in range(len(steps))]
    targets = [pods for _, pods in steps]
    found = sizes(SizingPolicy(2, 9, scale_down_delay=delay), zip(times, targets, strict=True))
    for place, now in enumerate(times):
        recent = [targets[each] for each in range(place) if times[each + 1] + delay > now]
        assert found[place] == max([targets[place], *recent])


def test_one_sighting_of_two_workers_in_a_pod_is_not_remembered():
    spec, one = pod_spec("dask", "worker"), joined("a")
    stats = GroupStats()
    for pod in (replace(one, workers=one.workers * 2), one):
        stats, _ = learn(stats, [pod], spec, snapshot([pod]), NOW)
    assert stats.shape.processes == 1
