"""Tasks that cannot reach a new pod buy none, and a pod that idles beside waiting tasks is explained."""

import pytest
from msgspec.structs import replace

from dask_autoscaler.observed import Sibling
from dask_autoscaler.planner import Planner
from dask_autoscaler.scheduler.load import Load, Stage, probe_unavailable
from dask_autoscaler.settings import SizingPolicy
from dask_autoscaler.sizing.idle_pods import PATIENCE
from dask_autoscaler.sizing.shape import Shape
from tests.support.values import NOW, autoscaled, joined, reconcile

GPU = {"GPU": 1}
STUCK = Stage(ready=50, running=1, seconds=100, unmovable=50)
WAITING = replace(STUCK, unmovable=0)


def group_with(stages, idle=0, backlog=50, maximum=100, shape=Shape(threads=1), **load):  # noqa: B008
    busy = joined("busy", tasks=1)
    worker = replace(busy.workers[0], backlog=backlog, resources=shape.resources)
    pods = [replace(busy, workers=(worker,)), *(joined(f"idle-{each}") for each in range(idle))]
    holders = frozenset(["busy"] if any(stage.unmovable for stage in stages) else [])
    load = Load(tuple(stages), 1, frozenset(["busy"]), unmovable_workers=holders, **load)
    policy = SizingPolicy(0, maximum)
    return autoscaled(Sibling("default", policy, shape, is_default=True), pods, load, policy)


def reports_at(seen, *seconds):
    planner = Planner()
    return [reconcile(planner, replace(seen, now=NOW + each))[1] for each in seconds]


def decision_for(*arguments, **options):
    return reports_at(group_with(*arguments, **options), 0)[0].decision


@pytest.mark.parametrize(("stealing", "why"), [(False, "work stealing is off"), (True, "size of their inputs")])
def test_unmovable_tasks_buy_no_pod_and_the_reason_says_why(stealing, why):
    decision = decision_for([STUCK], work_stealing=stealing)
    assert decision.desired == 1
    assert "50 tasks already assigned" in decision.why
    assert why in decision.why


def test_a_running_task_buys_no_pod_for_having_unmovable_ones_behind_it():
    stages = [Stage(running=1, seconds=1000, resources=GPU), replace(STUCK, running=0)]
    assert decision_for(stages, shape=Shape(threads=8, resources=GPU), work_stealing=False).desired == 1


@pytest.mark.parametrize("timing", [{"seconds": 100}, {"seconds": None, "elapsed": 100}])
def test_without_stealing_queued_tasks_still_buy_pods(timing):
    assert decision_for([replace(STUCK, ready=6, unmovable=1, **timing)], work_stealing=False).desired == 6


def test_without_stealing_later_tasks_buy_pods_only_if_they_need_not_follow_their_inputs():
    def desired(first, waiting):
        later = Stage(waiting=waiting, seconds=100, after=(0,))
        return decision_for([replace(first, seconds=1), later], work_stealing=False).desired

    assert desired(Stage(ready=10, unmovable=10), 10) == 1
    assert desired(Stage(ready=10, unmovable=2), 10) > 1
    assert desired(Stage(running=1), 10) > 1


@pytest.mark.parametrize(
    ("stage", "options", "reason"),
    [
        (STUCK, {"work_stealing": False}, "WorkStealingOff"),
        (STUCK, {}, "NotWorthMoving"),
        (replace(WAITING, pinned=True), {}, "TasksPinned"),
        (replace(WAITING, resources=GPU), {"shape": Shape(threads=1, resources=GPU)}, "ResourcesMissing"),
        (WAITING, {"without_probe": probe_unavailable("blocked")}, "ProbeUnavailable"),
        (WAITING, {"steal_failure": "AttributeError"}, "StealingFailed"),
        (WAITING, {}, "TasksNotMoved"),
    ],
)
def test_pods_that_stay_idle_are_explained_once_and_the_maximum_is_not_blamed(stage, options, reason):
    early, late, later = reports_at(group_with([stage], idle=2, maximum=3, **options), 0, PATIENCE, PATIENCE + 1)
    assert (early.decision.idle_pods, early.requeue_at <= NOW + PATIENCE) == (None, True)
    decision = late.decision
    assert (decision.idle_pods.reason, decision.limit, "maximum" in decision.why) == (reason, None, False)
    assert ([event.reason for event in late.news.events], later.news.events) == (["PodsIdle"], [])


@pytest.mark.parametrize(
    ("stages", "backlog"),
    [
        ([Stage(ready=1, waiting=50, seconds=0.1, after=(0,))], 0),
        ([replace(WAITING, resources=GPU)], 50),
        ([replace(WAITING, resources=GPU, running=0), Stage(ready=1, seconds=0.1)], 50),
    ],
    ids=["a chain", "another group's tasks", "both"],
)
def test_an_idle_pod_is_no_problem_if_no_task_waits_for_it(stages, backlog):
    assert reports_at(group_with(stages, idle=1, backlog=backlog), 0, PATIENCE)[1].decision.idle_pods is None
