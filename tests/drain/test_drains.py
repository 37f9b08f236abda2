"""Who may go, in what order, and by which steps."""

import pytest
from msgspec.structs import replace

from dask_autoscaler.drain.causes import CAUSES, EVICTION, IDLE, ROLLOUT, SCALE_DOWN, Drain, Request, ScaleDownTarget
from dask_autoscaler.drain.progress import CallLog, Outcome, Progress
from dask_autoscaler.drain.state_machine import Phase, Remove, StateMachine
from dask_autoscaler.observed import GroupConfig
from dask_autoscaler.planner import Planner
from dask_autoscaler.pods import WorkerPod
from dask_autoscaler.problems import QUOTA_EXCEEDED, Problem
from dask_autoscaler.scheduler.calls import Action, Call, Reply
from dask_autoscaler.scheduler.snapshot import (
    Exit,
    Outage,
    Replicated,
    SchedulerView,
    Transport,
    Untransferable,
    Worker,
)
from dask_autoscaler.settings import DrainPolicy, DrainSettings
from tests.support.values import GB, NOW, joined, observed, pod, pod_spec, reconcile, snapshot, unjoined

REQUESTED = Drain(SCALE_DOWN, NOW)
GENTLY = DrainPolicy()


def plan(pods, replicas, target=None, *, planner=None, seen=None, outage=None, policy=GENTLY, request=None, **fields):
    """`seen` is the scheduler's snapshot, where that is not simply the pods' workers."""
    view = SchedulerView(outage=outage) if outage else SchedulerView(seen or snapshot(pods))
    config = GroupConfig("g", policy, target=target, stored_request=request)
    return reconcile(planner or Planner(), observed(pods, replicas, view=view, config=config, **fields))[0].drains


def steps(*arguments, **options):
    """What is done to each pod."""
    drains = plan(*arguments, **options)
    return [
        *(("begin" if drain else "cancel", pod.uid) for pod, drain in drains.annotations),
        *((call.action.value, pod.uid) for call in drains.calls for pod in call.pods),
        *(("remove", pod.uid) for pod, _ in drains.removals),
        *(("wait", wait.pod.uid) for wait in drains.state.waits),
    ]


def down_to(size, **fields):
    return ScaleDownTarget(size, size, size, **fields)


def test_the_order_of_leaving():
    pods = [
        joined("full", held=GB),
        joined("empty"),
        joined("outdated", held=2 * GB, outdated=True),
        unjoined("silent", running=True),
        unjoined("pending"),
    ]
    going = [{uid for _, uid in steps(pods, replicas)} for replicas in (4, 3, 2, 1)]
    assert going == [set(["pending", "silent", "outdated", "empty"][:number]) for number in (1, 2, 3, 4)]


def test_the_autoscaler_takes_no_busy_pod_but_a_request_cordons_one():
    pods = [joined("a", tasks=1), joined("b", tasks=1)]
    assert steps(pods, 2, down_to(1)) == [("wait", "a")]
    assert steps(pods, 1) == [("begin", "a")]


@pytest.mark.parametrize(("has_probe", "step"), [(True, "begin"), (False, "wait")])
def test_a_busy_pod_makes_way_only_where_its_cordon_would_stall_no_later_shuffle(has_probe, step):
    pods = [joined("a", tasks=1), joined("b", tasks=1)]
    assert steps(
        pods, 2, down_to(1, size_with_tasks=1), seen=replace(snapshot(pods), shuffles_avoid_cordons=has_probe)
    ) == [(step, "a")]


def test_a_shuffle_participant_is_passed_over_and_never_cordoned():
    pods = [joined("shuffling"), joined("b", held=GB)]
    assert steps(pods, 1, seen=snapshot(pods, protected=["shuffling"])) == [("begin", "b")]
    pods[0] = joined("shuffling", drain=REQUESTED)
    assert steps(pods, 1, seen=snapshot(pods, protected=["shuffling"])) == [("cancel", "shuffling")]


def test_pods_that_leave_together_must_fit_together():
    pods = [joined(name, held=2 * GB) for name in "abcd"]
    assert [kind for kind, _ in steps(pods, 4, down_to(1))] == ["begin", "begin", "wait"]


def test_another_groups_workers_take_results_but_are_never_chosen():
    pods = [joined("a", held=GB)]
    assert steps(pods, 0) == [("wait", "a")]
    assert steps(pods, 0, seen=snapshot(pods, others=[Worker("other")])) == [("begin", "a")]


def holding(pod, can_be_pickled=False, key="lock"):
    untransferable = Untransferable(1, key, can_be_pickled, "TypeError")
    return replace(pod, workers=(replace(pod.workers[0], results=1, untransferable=untransferable),))


def test_a_pod_whose_result_cannot_travel_is_passed_over_and_the_result_is_named_in_plain_text():
    pods = [holding(joined("a"), key="lock\x1b[2J\n"), joined("b", held=GB)]
    assert steps(pods, 1) == [("begin", "b")]
    (wait,) = plan([pods[0], joined("b", tasks=1)], 2, down_to(1)).state.waits
    assert wait.blocker.message == "the result lock [2J  cannot be pickled (TypeError)"


@pytest.mark.parametrize(
    ("tasks", "can_be_pickled", "step"), [(0, False, "retire"), (1, False, "wait"), (0, True, "wait")]
)
def test_an_evicted_pod_gives_up_such_a_result_after_its_tasks_unless_a_new_pod_may_load_it(
    tasks, can_be_pickled, step
):
    evicted = holding(joined("a", tasks=tasks, drain=Drain(EVICTION, NOW, 600)), can_be_pickled)
    assert steps([evicted, joined("b"), unjoined("replacement")], 2) == [(step, "a")]


def test_a_pod_that_a_strange_worker_may_be_in_is_not_taken_for_unjoined():
    assert steps([joined("a"), unjoined("b", running=True, unidentified=True)], 1) == [("wait", "b")]


def test_a_drain_cordons_waits_retires_and_only_then_removes():
    def step(planner=None, **state):
        return steps([joined("a", drain=REQUESTED, **state), joined("b")], 1, planner=planner)[0][0]

    assert step(tasks=1) == "cordon"
    assert step(tasks=1, cordoned=True) == "wait"
    planner = Planner()
    assert [step(planner, cordoned=True), step(planner, cordoned=True)] == ["retire", "wait"]
    assert steps([unjoined("a", running=True, drain=REQUESTED), joined("b")], 1) == [("remove", "a")]


def test_lifo_is_for_requests_after_thirty_seconds_of_an_unusable_scheduler():
    pods = [unjoined("old", 1, running=True), unjoined("new", 3, running=True), unjoined("pending", 2)]

    def kinds(*counts, **options):
        return {kind for kind, _ in steps(pods, *counts, **options)}

    down = Outage(NOW - 30, "refused")
    assert steps(pods, 1, outage=down) == [("remove", "pending"), ("remove", "new")]
    assert kinds(1, outage=Outage(NOW - 29, "refused")) == {"wait"}
    assert kinds(1, outage=down, policy=DrainPolicy(lifo=False)) == {"wait"}
    assert kinds(3, down_to(1), outage=down) == {"wait"}
    slow = replace(down, slow=True)
    assert kinds(1, outage=slow, request=Request(SCALE_DOWN, 1, NOW - 599)) == {"wait"}
    assert kinds(1, outage=slow, request=Request(SCALE_DOWN, 1, NOW - 600)) == {"remove"}


def test_past_the_timeout_results_get_one_chance_and_then_the_pod_goes():
    pods = [joined("a", tasks=1, held=GB, cordoned=True, drain=Drain(SCALE_DOWN, NOW - 600)), joined("b")]
    planner, replies, actions = Planner(), [], []
    for _ in range(3):
        drains = plan(pods, 1, planner=planner, replies=replies)
        replies = [Reply(call, accepted=frozenset()) for call in drains.calls]
        actions += [call.action for call in drains.calls]
    assert actions == [Action.RETIRE, Action.FORCE_RETIRE]
    assert [departure.outcome for _, departure in drains.removals] == [Outcome.TIMED_OUT]


def test_without_a_ranking_the_scheduler_chooses_only_among_whole_pods_of_this_group():
    pods = [joined("busy", tasks=1), joined("idle")]

    def by_http(*others):
        return replace(snapshot(pods, others=others), ranking=None, transport=Transport.HTTP)

    assert steps(pods, 1, seen=by_http()) == [("choose", "busy"), ("choose", "idle")]
    assert steps(pods, 1, seen=by_http(Worker("other"))) == [("wait", "idle")]


def test_an_old_pod_drains_only_once_its_replacement_has_joined():
    old = joined("old", outdated=True)
    assert plan([old], 1, max_surge=1).to_add == 1
    assert steps([old, unjoined("new", running=True)], 1, max_surge=1) == []
    assert steps([old, joined("new")], 1, max_surge=1) == [("begin", "old")]


def test_a_rollout_has_a_deadline_only_if_some_drain_timeout_is_set():
    """The drain has no `replicas`, as when an earlier release recorded it."""

    def step(replicas, group=None, autoscaler=None):
        policy = DrainSettings(drain_timeout=autoscaler).drain_policy(DrainSettings(drain_timeout=group).drain_policy())
        old = joined("old", tasks=1, cordoned=True, outdated=True, drain=Drain(ROLLOUT, NOW - 3600))
        ((_, drain),) = plan([old, joined("new")][: replicas + 1], replicas, policy=policy).annotations
        return drain.cause, steps([replace(old, drain=drain), joined("new")], 1, policy=policy)[0][0]

    assert step(1) == (ROLLOUT, "wait")
    assert step(1, group="10m") == step(1, autoscaler="10m") == step(1, "2h", "10m") == (ROLLOUT, "retire")
    assert step(0)[0] is SCALE_DOWN


def test_a_rollout_with_no_deadline_passes_over_a_pod_that_cannot_go_and_takes_no_work_by_lifo():
    pods = [holding(joined("lock", outdated=True)), joined("b", held=GB, outdated=True), joined("c"), joined("d")]
    overdue = Request(ROLLOUT, 3, 0)
    assert steps(pods, 3, max_surge=1, request=overdue) == [("begin", "b")]
    assert steps([pods[0], pods[2]], 1, max_surge=1, request=replace(overdue, replicas=1)) == [("wait", "lock")]

    def when_unable_to_retire(**state):
        pods = [joined("old", outdated=True, **state), joined("new")]
        seen = observed(pods, 1, view=SchedulerView(snapshot(pods), Outage(0, "blocked")), max_surge=1)
        return [pod.uid for pod, _ in reconcile(Planner(), seen)[0].drains.removals]

    assert [when_unable_to_retire(**state) for state in ({}, {"tasks": 1}, {"held": 1})] == [["old"], [], []]


def test_an_overdue_scale_down_hurries_no_pod_of_a_rollout():
    pods = [joined("a", drain=Drain(SCALE_DOWN, 0)), holding(joined("old", outdated=True)), joined("new")]
    assert ("begin", "old") not in steps(pods, 1, max_surge=1, request=Request(SCALE_DOWN, 1, 0))


def test_a_rollout_that_waits_for_the_schedulers_image_keeps_its_extra_pod():
    pods = [joined("a", tasks=1), joined("b", tasks=1)]
    assert steps(pods, 1, request=Request(ROLLOUT, 1, 0), rollout_is_held=True) == []


@pytest.mark.parametrize(("memory", "begun"), [("1Gi", [("begin", "old")]), ("2Gi", [])])
def test_an_old_pod_frees_quota_only_for_a_new_one_that_would_fit_in_its_place(memory, begun):
    old = replace(joined("old", outdated=True), objects=(pod("old", spec=pod_spec(limits={"memory": "1Gi"})),))
    refused = WorkerPod("new", "new", 0, problem=Problem(QUOTA_EXCEEDED, "exceeded quota"))
    assert steps([old, refused], 1, max_surge=1, pod_spec=pod_spec(limits={"memory": memory})) == begun


def test_a_raised_count_calls_off_a_drain_or_replaces_a_cordoned_pod():
    assert steps([joined("a", drain=REQUESTED)], 1) == [("cancel", "a")]
    assert plan([joined("a", tasks=1, cordoned=True, drain=REQUESTED)], 1).to_add == 1


def test_lowering_the_count_again_after_a_crash_changes_nothing():
    pods = [joined("a"), joined("b"), unjoined("retired", running=True, drain=Drain(IDLE, NOW))]
    assert [plan(pods, replicas, ScaleDownTarget(2, 2, 0)).replicas for replicas in (3, 2)] == [2, 2]


def test_a_pod_that_outstays_the_autoscalers_own_count_gets_its_place_back():
    pods = [joined("a", tasks=1), joined("b", tasks=1)]
    ours, theirs = (plan(pods, 1, down_to(1, maximum=5), count_is_ours=each) for each in (True, False))
    assert (ours.replicas, ours.annotations, len(ours.state.waits)) == (2, [], 1)
    assert (theirs.replicas, [drain.cause for _, drain in theirs.annotations]) == (1, [SCALE_DOWN])


@pytest.mark.parametrize("cause", CAUSES)
@pytest.mark.parametrize("phase", Phase)
def test_only_a_cause_with_a_deadline_ever_removes_a_pod_that_has_workers(cause, phase):
    pod = {
        Phase.UNSEEN: unjoined("a", running=True),
        Phase.UNIDENTIFIED: unjoined("a", running=True, unidentified=True),
        Phase.EMPTY: unjoined("a", running=True),
        Phase.FINISHING: joined("a", tasks=1, held=GB, cordoned=True),
        Phase.CORDONED: joined("a", held=GB, cordoned=True),
    }.get(phase, joined("a", held=GB))
    progress = Progress(Call(Action.RETIRE, ()) if phase is Phase.CALLING else None, called_at=1, force_retired=True)
    view = SchedulerView(outage=Outage(0, "slow", slow=True)) if phase is Phase.UNSEEN else None
    long_overdue = StateMachine(observed([pod], 0, view=view), CallLog({"a": progress}), replicas=0)
    assert long_overdue.phase_of(pod) is phase
    step = long_overdue.next_step(pod, Drain(cause, 0))
    assert isinstance(step, Remove) == (phase is Phase.EMPTY or cause is SCALE_DOWN)


def test_a_drain_goes_on_as_soon_as_the_scheduler_answers():
    planner = Planner()
    reconcile(planner, observed([unjoined("a", running=True, drain=REQUESTED)], 0, view=SchedulerView()))
    _, report = reconcile(planner, observed([joined("a", drain=REQUESTED)], 0, is_fresh=False))
    assert report.requeue_at == planner.snapshot_due("g") == NOW


def sharing(pods, holders, nbytes):
    return replace(snapshot(pods), replicated=(Replicated(frozenset(holders), 1, nbytes),))


def test_results_that_a_recipient_already_has_need_no_headroom():
    pods = [joined("a", held=4 * GB), joined("b", held=4 * GB)]
    assert steps(pods, 2, down_to(1)) == [("wait", "a")]
    assert steps(pods, 2, down_to(1), seen=sharing(pods, "ab", 4 * GB)) == [("begin", "a")]


def test_a_cordoned_pod_is_retired_though_its_own_copies_have_filled_the_recipient():
    pods = [joined("a", held=4 * GB, cordoned=True, drain=REQUESTED), joined("b", held=5 * GB)]
    assert steps(pods, 1, seen=sharing(pods, "ab", 4 * GB)) == [("retire", "a")]


def test_a_result_whose_every_holder_leaves_must_move_once():
    def kinds(recipients_bytes):
        pods = [joined("a", held=3 * GB), joined("b", held=3 * GB), joined("c", held=recipients_bytes)]
        return [kind for kind, _ in steps(pods, 3, down_to(1), seen=sharing(pods, "ab", 3 * GB))]

    assert kinds(3 * GB) == ["begin", "begin"]
    assert kinds(4 * GB) == ["begin", "wait"]


def calls_over_time(reply_to, seconds):
    """The calls that the drain of one idle pod makes, each with its time, if they all get this reply."""
    pods = [joined("a", drain=REQUESTED), joined("b")]
    planner, made, replies = Planner(), [], []
    for elapsed in range(seconds):
        actions = plan(pods, 1, planner=planner, now=NOW + elapsed, replies=replies)
        assert [*actions.removals, *actions.annotations, *actions.departures] == []
        made += [(elapsed, call.action) for call in actions.calls]
        replies = [reply_to(call) for call in actions.calls]
    return made


def test_a_cordon_is_tried_again_after_an_error_reply_and_is_given_up_only_for_a_while():
    made = calls_over_time(lambda call: Reply(call, cordon_error="no" if call.action is Action.CORDON else ""), 75)
    assert made[:4] == [(0, Action.CORDON), (3, Action.CORDON), (6, Action.CORDON), (9, Action.RETIRE)]
    assert (69, Action.CORDON) in made


def test_a_cordon_that_was_held_back_for_a_shuffle_is_no_refusal():
    made = calls_over_time(lambda call: Reply(call, frozenset(), protected=frozenset("a")), 2)
    assert made == [(0, Action.CORDON), (1, Action.CORDON)]


def test_a_call_is_made_again_once_none_of_its_recipients_is_left():
    def recipients_with(other):
        pods = [joined("a", held=GB, drain=REQUESTED), joined(other)]
        drains = plan(pods, 1, planner=planner, seen=snapshot(pods, others=[Worker("hung", silent_for=60)]))
        return [call.recipients for call in drains.calls]

    planner = Planner()
    assert [recipients_with(other) for other in "bbc"] == [[("b",)], [], [("c",)]]


def test_a_group_that_makes_way_cordons_a_busy_pod_with_no_deadline():
    target = down_to(1, size_with_tasks=1)
    ((_, drain),) = plan([joined("a", tasks=1), joined("b", tasks=1)], 2, target).annotations
    pods = [joined("a", tasks=1, cordoned=True, drain=replace(drain, since=0)), joined("b", tasks=1)]
    assert (drain.cause.name, steps(pods, 2, target)) == ("rebalance", [("wait", "a")])


@pytest.mark.parametrize(("lost", "reported"), [(0, []), (1, [Outcome.LOST])])
def test_a_worker_that_restarts_in_a_pod_that_we_deleted_is_reported_again_only_if_it_loses_work(lost, reported):
    planner, replies = Planner(), []
    assert steps([unjoined("a", running=True)], 0, planner=planner) == [("remove", "a")]
    for pods in ([joined("a", drain=Drain(EVICTION, NOW, 600))], []):
        drains = plan(
            pods, 0, planner=planner, seen=replace(snapshot(pods), exits={"a": Exit(0, lost)}), replies=replies
        )
        replies = [Reply(call) for call in drains.calls]
    assert [departure.outcome for departure in drains.departures] == reported
