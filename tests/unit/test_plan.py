"""Who may go, in what order, and by which steps."""

from dataclasses import replace

from dask_autoscaler.model.drain import Cause, Drain, DrainPolicy
from dask_autoscaler.model.snapshot import Outage, Transport, Worker
from dask_autoscaler.model.worker_pod import Goal, Wish
from dask_autoscaler.retirement.headcount import take_headcount
from dask_autoscaler.retirement.plan import make_plan
from dask_autoscaler.retirement.progress import Progress
from dask_autoscaler.retirement.steps import Outcome
from tests.support.values import GB, NOW, joined, situation, survey, unjoined

ORDERED = Drain(Cause.ORDER, NOW)


def steps(members, goal, **fields):
    return [(type(step).__name__, step.member.uid) for step in make_plan(situation(members, goal, **fields)).steps]


def wishing(replicas, size):
    return Goal(replicas, Wish(size, size, size))


def test_the_order_of_leaving():
    members = [
        joined("full", held=GB),
        joined("empty"),
        joined("outdated", held=2 * GB, outdated=True),
        unjoined("silent", running=True),
        unjoined("pending"),
    ]
    assert [uid for _, uid in steps(members, 1)] == ["pending", "silent", "outdated", "empty"]


def test_the_autoscaler_takes_no_busy_pod_but_an_order_cordons_one():
    members = [joined("a", tasks=1), joined("b", tasks=1)]
    assert steps(members, wishing(2, 1)) == [("Wait", "a")]
    assert steps(members, 1) == [("Begin", "a")]


def test_a_shuffle_participant_is_passed_over_and_never_cordoned():
    members = [joined("shuffling"), joined("b", held=GB)]
    assert steps(members, 1, survey=survey(members, protected=["shuffling"])) == [("Begin", "b")]
    members[0] = joined("shuffling", drain=ORDERED)
    assert steps(members, 1, survey=survey(members, protected=["shuffling"])) == [("Abandon", "shuffling")]


def test_pods_that_leave_together_must_fit_together():
    members = [joined(name, held=2 * GB) for name in "abcd"]
    assert [kind for kind, _ in steps(members, wishing(4, 1))] == ["Begin", "Begin", "Wait"]


def test_another_groups_workers_take_results_but_are_never_chosen():
    members = [joined("a", held=GB)]
    assert steps(members, 0) == [("Wait", "a")]
    assert steps(members, 0, survey=survey(members, others=[Worker("other")])) == [("Begin", "a")]


def test_a_pod_that_a_strange_worker_may_be_in_is_not_taken_for_unjoined():
    assert steps([joined("a"), unjoined("b", running=True, unidentified=True)], 1) == [("Wait", "b")]


def test_a_drain_cordons_waits_retires_and_only_then_removes():
    def step(progress=None, **state):
        members = [joined("a", drain=ORDERED, **state), joined("b")]
        return steps(members, 1, progress={"a": progress} if progress else {})[0][0]

    assert step(tasks=1) == "Cordon"
    assert step(tasks=1, cordoned=True) == "Wait"
    assert step(cordoned=True) == "Retire"
    assert step(Progress(calling=True), cordoned=True) == "Wait"
    assert step(Progress(retired_by=Transport.RPC), cordoned=True) == "Remove"


def test_lifo_is_for_orders_after_thirty_seconds_of_an_unusable_scheduler():
    members = [unjoined("old", 1, running=True), unjoined("new", 3, running=True), unjoined("pending", 2)]

    def kinds(goal, outage, **fields):
        return {kind for kind, _ in steps(members, goal, survey=None, outage=outage, **fields)}

    down = Outage(NOW - 30, "refused")
    assert steps(members, 1, survey=None, outage=down) == [("Remove", "pending"), ("Remove", "new")]
    assert kinds(1, Outage(NOW - 29, "refused")) == {"Wait"}
    assert kinds(1, down, policy=DrainPolicy(lifo=False)) == {"Wait"}
    assert kinds(wishing(3, 1), down) == {"Wait"}
    slow = replace(down, slow=True)
    assert kinds(1, slow, ordered_at=NOW - 599) == {"Wait"}
    assert kinds(1, slow, ordered_at=NOW - 600) == {"Remove"}


def test_past_the_timeout_results_get_one_chance_and_then_the_pod_goes():
    members = [joined("a", tasks=1, held=GB, cordoned=True, drain=Drain(Cause.ORDER, NOW - 600)), joined("b")]
    assert steps(members, 1) == [("Retire", "a")]
    (step,) = make_plan(situation(members, 1, progress={"a": Progress(called_at=NOW)})).steps
    assert step.outcome is Outcome.TIMED_OUT


def test_without_a_ranking_the_scheduler_chooses_only_among_whole_pods_of_this_group():
    members = [joined("busy", tasks=1), joined("idle")]

    def by_http(*others):
        return replace(survey(members, others=others), ranking=None, transport=Transport.HTTP)

    assert steps(members, 1, survey=by_http()) == [("Delegate", "idle")]
    assert steps(members, 1, survey=by_http(Worker("other"))) == [("Wait", "idle")]


def test_an_old_pod_drains_only_once_its_replacement_has_joined():
    goal, old = Goal(1, max_surge=1), joined("old", outdated=True)
    assert take_headcount([old], goal).to_add == 1
    assert steps([old, unjoined("new", running=True)], goal) == []
    assert steps([old, joined("new")], goal) == [("Begin", "old")]


def test_a_raised_count_calls_off_a_drain_or_replaces_a_cordoned_pod():
    assert steps([joined("a", drain=ORDERED)], 1) == [("Abandon", "a")]
    assert take_headcount([joined("a", tasks=1, cordoned=True, drain=ORDERED)], Goal(1)).to_add == 1


def test_lowering_the_count_again_after_a_crash_changes_nothing():
    members = [joined("a"), joined("b"), unjoined("retired", running=True, drain=Drain(Cause.IDLE, NOW))]
    goals = [Goal(replicas, Wish(2, 2, 0)) for replicas in (3, 2)]
    assert [make_plan(situation(members, goal)).replicas for goal in goals] == [2, 2]
