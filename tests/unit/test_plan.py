"""Who may go, in what order, and by which steps."""

import pytest
from msgspec.structs import replace

from dask_autoscaler.model.calls import Action, Call, Reply
from dask_autoscaler.model.departure import Outcome
from dask_autoscaler.model.drain import Drain
from dask_autoscaler.model.fleet import FleetView
from dask_autoscaler.model.goal import Goal, ScaleDownTarget
from dask_autoscaler.model.objects import PodSpec
from dask_autoscaler.model.policy import DrainPolicy
from dask_autoscaler.model.snapshot import Exit, Outage, Replicated, SchedulerView, Transport, Untransferable, Worker
from dask_autoscaler.observed import GroupConfig, Observed
from dask_autoscaler.retirement.causes import CAUSES
from dask_autoscaler.retirement.causes.eviction import EVICTION
from dask_autoscaler.retirement.causes.idle import IDLE
from dask_autoscaler.retirement.causes.rollout import ROLLOUT
from dask_autoscaler.retirement.causes.scale_down import SCALE_DOWN
from dask_autoscaler.retirement.counts import count_replicas
from dask_autoscaler.retirement.inputs import DrainInputs
from dask_autoscaler.retirement.phases import Phase, next_step, phase_of
from dask_autoscaler.retirement.progress import Progress
from dask_autoscaler.retirement.step import RetirementState, after_removal, retire
from dask_autoscaler.retirement.steps import Remove
from tests.support.values import GB, NOW, joined, plan, snapshot, unjoined

REQUESTED = Drain(SCALE_DOWN, NOW)


def steps(pods, goal, **fields):
    return [(type(step).__name__, step.pod.uid) for step in plan(pods, goal, **fields).steps]


def observed(pods, view, now=NOW, **fields):
    fleet = FleetView(len(pods), False, PodSpec(), pods)
    return Observed(now, GroupConfig("g", DrainPolicy()), fleet, view, pods, **{"is_fresh": True} | fields)


def targeting(replicas, size):
    return Goal(replicas, ScaleDownTarget(size, size, size))


def test_the_order_of_leaving():
    pods = [
        joined("full", held=GB),
        joined("empty"),
        joined("outdated", held=2 * GB, outdated=True),
        unjoined("silent", running=True),
        unjoined("pending"),
    ]
    assert [uid for _, uid in steps(pods, 1)] == ["pending", "silent", "outdated", "empty"]


def test_the_autoscaler_takes_no_busy_pod_but_a_request_cordons_one():
    pods = [joined("a", tasks=1), joined("b", tasks=1)]
    assert steps(pods, targeting(2, 1)) == [("Wait", "a")]
    assert steps(pods, 1) == [("RecordDrain", "a")]


@pytest.mark.parametrize(("has_probe", "step"), [(True, "RecordDrain"), (False, "Wait")])
def test_a_busy_pod_makes_way_only_where_its_cordon_would_stall_no_later_shuffle(has_probe, step):
    pods = [joined("a", tasks=1), joined("b", tasks=1)]
    goal = Goal(2, ScaleDownTarget(1, 1, 1, size_with_tasks=1))
    assert steps(pods, goal, snapshot=replace(snapshot(pods), shuffles_avoid_cordons=has_probe)) == [(step, "a")]


def test_a_shuffle_participant_is_passed_over_and_never_cordoned():
    pods = [joined("shuffling"), joined("b", held=GB)]
    assert steps(pods, 1, snapshot=snapshot(pods, protected=["shuffling"])) == [("RecordDrain", "b")]
    pods[0] = joined("shuffling", drain=REQUESTED)
    assert steps(pods, 1, snapshot=snapshot(pods, protected=["shuffling"])) == [("Cancel", "shuffling")]


def test_pods_that_leave_together_must_fit_together():
    pods = [joined(name, held=2 * GB) for name in "abcd"]
    assert [kind for kind, _ in steps(pods, targeting(4, 1))] == ["RecordDrain", "RecordDrain", "Wait"]


def test_another_groups_workers_take_results_but_are_never_chosen():
    pods = [joined("a", held=GB)]
    assert steps(pods, 0) == [("Wait", "a")]
    assert steps(pods, 0, snapshot=snapshot(pods, others=[Worker("other")])) == [("RecordDrain", "a")]


def holding(pod, can_be_pickled=False, key="lock"):
    untransferable = Untransferable(1, key, can_be_pickled, "TypeError")
    return replace(pod, workers=(replace(pod.workers[0], results=1, untransferable=untransferable),))


def test_a_pod_whose_result_cannot_travel_is_passed_over_and_the_result_is_named_in_plain_text():
    pods = [holding(joined("a"), key="lock\x1b[2J\n"), joined("b", held=GB)]
    assert steps(pods, 1) == [("RecordDrain", "b")]
    (wait,) = plan([pods[0], joined("b", tasks=1)], targeting(2, 1)).steps
    assert wait.blocker.message == "the result lock [2J  cannot be pickled (TypeError)"


@pytest.mark.parametrize(
    ("tasks", "can_be_pickled", "step"), [(0, False, "Retire"), (1, False, "Wait"), (0, True, "Wait")]
)
def test_an_evicted_pod_gives_up_such_a_result_after_its_tasks_unless_a_new_pod_may_load_it(
    tasks, can_be_pickled, step
):
    evicted = holding(joined("a", tasks=tasks, drain=Drain(EVICTION, NOW, 600)), can_be_pickled)
    assert steps([evicted, joined("b"), unjoined("replacement")], 2) == [(step, "a")]


def test_a_pod_that_a_strange_worker_may_be_in_is_not_taken_for_unjoined():
    assert steps([joined("a"), unjoined("b", running=True, unidentified=True)], 1) == [("Wait", "b")]


def test_a_drain_cordons_waits_retires_and_only_then_removes():
    def step(progress=None, **state):
        pods = [joined("a", drain=REQUESTED, **state), joined("b")]
        return steps(pods, 1, progress={"a": progress} if progress else {})[0][0]

    assert step(tasks=1) == "Cordon"
    assert step(tasks=1, cordoned=True) == "Wait"
    assert step(cordoned=True) == "Retire"
    assert step(Progress(Call(Action.RETIRE, ())), cordoned=True) == "Wait"
    assert steps([unjoined("a", running=True, drain=REQUESTED), joined("b")], 1) == [("Remove", "a")]


def test_lifo_is_for_requests_after_thirty_seconds_of_an_unusable_scheduler():
    pods = [unjoined("old", 1, running=True), unjoined("new", 3, running=True), unjoined("pending", 2)]

    def kinds(goal, outage, **fields):
        return {kind for kind, _ in steps(pods, goal, snapshot=None, outage=outage, **fields)}

    down = Outage(NOW - 30, "refused")
    assert steps(pods, 1, snapshot=None, outage=down) == [("Remove", "pending"), ("Remove", "new")]
    assert kinds(1, Outage(NOW - 29, "refused")) == {"Wait"}
    assert kinds(1, down, policy=DrainPolicy(lifo=False)) == {"Wait"}
    assert kinds(targeting(3, 1), down) == {"Wait"}
    slow = replace(down, slow=True)
    assert kinds(1, slow, requested_at=NOW - 599) == {"Wait"}
    assert kinds(1, slow, requested_at=NOW - 600) == {"Remove"}


def test_past_the_timeout_results_get_one_chance_and_then_the_pod_goes():
    pods = [joined("a", tasks=1, held=GB, cordoned=True, drain=Drain(SCALE_DOWN, NOW - 600)), joined("b")]
    assert steps(pods, 1) == [("Retire", "a")]
    assert steps(pods, 1, progress={"a": Progress(last_action=Action.RETIRE, called_at=NOW)}) == [("ForceRetire", "a")]
    (step,) = plan(pods, 1, progress={"a": Progress(called_at=NOW, force_retired=True)}).steps
    assert step.outcome is Outcome.TIMED_OUT


def test_without_a_ranking_the_scheduler_chooses_only_among_whole_pods_of_this_group():
    pods = [joined("busy", tasks=1), joined("idle")]

    def by_http(*others):
        return replace(snapshot(pods, others=others), ranking=None, transport=Transport.HTTP)

    assert steps(pods, 1, snapshot=by_http()) == [("Delegate", "idle")]
    assert steps(pods, 1, snapshot=by_http(Worker("other"))) == [("Wait", "idle")]


def test_an_old_pod_drains_only_once_its_replacement_has_joined():
    goal, old = Goal(1, max_surge=1), joined("old", outdated=True)
    assert count_replicas([old], goal).to_add == 1
    assert steps([old, unjoined("new", running=True)], goal) == []
    assert steps([old, joined("new")], goal) == [("RecordDrain", "old")]


def test_a_raised_count_calls_off_a_drain_or_replaces_a_cordoned_pod():
    assert steps([joined("a", drain=REQUESTED)], 1) == [("Cancel", "a")]
    assert count_replicas([joined("a", tasks=1, cordoned=True, drain=REQUESTED)], Goal(1)).to_add == 1


def test_lowering_the_count_again_after_a_crash_changes_nothing():
    pods = [joined("a"), joined("b"), unjoined("retired", running=True, drain=Drain(IDLE, NOW))]
    goals = [Goal(replicas, ScaleDownTarget(2, 2, 0)) for replicas in (3, 2)]
    assert [plan(pods, goal).replicas for goal in goals] == [2, 2]


def test_a_pod_that_outstays_the_autoscalers_own_count_gets_its_place_back():
    pods, target = [joined("a", tasks=1), joined("b", tasks=1)], ScaleDownTarget(1, 1, 1, maximum=5)
    ours, theirs = (plan(pods, Goal(1, target, count_is_ours=each)) for each in (True, False))
    assert (ours.replicas, [type(step).__name__ for step in ours.steps]) == (2, ["Wait"])
    assert (theirs.replicas, theirs.steps[0].drain.cause) == (1, SCALE_DOWN)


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
    progress = {
        "a": Progress(Call(Action.RETIRE, ()) if phase is Phase.CALLING else None, called_at=1, force_retired=True)
    }
    seen = {"outage": Outage(0, "slow", slow=True)} if phase is Phase.UNSEEN else {"snapshot": snapshot([pod])}
    long_overdue = DrainInputs(NOW, [pod], Goal(0), progress=progress, **seen)
    assert phase_of(pod, long_overdue) is phase
    step = next_step(pod, Drain(cause, 0), long_overdue)
    assert isinstance(step, Remove) == (phase is Phase.EMPTY or cause in (SCALE_DOWN, ROLLOUT))


def test_a_drain_goes_on_as_soon_as_the_scheduler_answers():
    unheard = [unjoined("a", running=True, drain=REQUESTED)]
    state = retire(RetirementState(), observed(unheard, SchedulerView()), Goal(0)).state
    heard = [joined("a", drain=REQUESTED)]
    state = retire(state, observed(heard, SchedulerView(snapshot(heard)), is_fresh=False), Goal(0)).state
    assert state.snapshot_due == NOW


def sharing(pods, holders, nbytes):
    return replace(snapshot(pods), replicated=(Replicated(frozenset(holders), 1, nbytes),))


def test_results_that_a_recipient_already_has_need_no_headroom():
    pods = [joined("a", held=4 * GB), joined("b", held=4 * GB)]
    assert steps(pods, targeting(2, 1)) == [("Wait", "a")]
    assert steps(pods, targeting(2, 1), snapshot=sharing(pods, "ab", 4 * GB)) == [("RecordDrain", "a")]


def test_a_cordoned_pod_is_retired_though_its_own_copies_have_filled_the_recipient():
    pods = [joined("a", held=4 * GB, cordoned=True, drain=REQUESTED), joined("b", held=5 * GB)]
    assert steps(pods, 1, snapshot=sharing(pods, "ab", 4 * GB)) == [("Retire", "a")]


def test_a_result_whose_every_holder_leaves_must_move_once():
    def kinds(recipients_bytes):
        pods = [joined("a", held=3 * GB), joined("b", held=3 * GB), joined("c", held=recipients_bytes)]
        return [kind for kind, _ in steps(pods, targeting(3, 1), snapshot=sharing(pods, "ab", 3 * GB))]

    assert kinds(3 * GB) == ["RecordDrain", "RecordDrain"]
    assert kinds(4 * GB) == ["RecordDrain", "Wait"]


def calls_over_time(reply_to, seconds):
    """The calls that the drain of one idle pod makes, each with its time, if they all get this reply."""
    pods = [joined("a", drain=REQUESTED), joined("b")]
    state, made, replies = RetirementState(), [], []
    for elapsed in range(seconds):
        actions = retire(state, observed(pods, SchedulerView(snapshot(pods)), NOW + elapsed, replies=replies), Goal(1))
        state = actions.state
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
    def calls_with(state, *others):
        pods = [joined("a", held=GB, drain=REQUESTED), *others]
        view = SchedulerView(snapshot(pods, others=[Worker("hung", silent_for=60)]))
        actions = retire(state, observed(pods, view), Goal(1))
        return actions.state, [call.recipients for call in actions.calls]

    state, first = calls_with(RetirementState(), joined("b"))
    state, meanwhile = calls_with(state, joined("b"))
    _, afterwards = calls_with(state, joined("c"))
    assert (first, meanwhile, afterwards) == ([("b",)], [], [("c",)])


def test_a_group_that_makes_way_cordons_a_busy_pod_with_no_deadline():
    goal = Goal(2, ScaleDownTarget(1, 1, 1, size_with_tasks=1))
    (begin,) = plan([joined("a", tasks=1), joined("b", tasks=1)], goal).steps
    pods = [joined("a", tasks=1, cordoned=True, drain=replace(begin.drain, since=0)), joined("b", tasks=1)]
    assert (begin.drain.cause.name, steps(pods, goal)) == ("rebalance", [("Wait", "a")])


@pytest.mark.parametrize(("lost", "reported"), [(0, []), (1, [Outcome.LOST])])
def test_a_worker_that_restarts_in_a_pod_that_we_deleted_is_reported_again_only_if_it_loses_work(lost, reported):
    state = after_removal(RetirementState(), unjoined("a", running=True), IDLE)
    for pods in ([joined("a", drain=Drain(EVICTION, NOW, 600))], []):
        view = SchedulerView(replace(snapshot(pods), exits={"a": Exit(0, lost)}))
        actions = retire(state, observed(pods, view), Goal(0))
        state = actions.state
        state = replace(state, calls=state.calls.after_reply(Reply(actions.calls[0]), NOW)) if pods else state
    assert [departure.outcome for departure in actions.departures] == reported
