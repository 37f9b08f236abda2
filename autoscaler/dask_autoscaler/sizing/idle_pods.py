"""Work that does not reach a pod: tasks that work stealing will not move, and pods that stay idle beside tasks."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from dask_autoscaler.problems import Problem
from dask_autoscaler.scheduler.load import Load, Stage
from dask_autoscaler.scheduler.snapshot import Worker
from dask_autoscaler.sizing.pod_set import PodSet
from dask_autoscaler.sizing.shape import slots_in
from dask_autoscaler.text import count, some_of

STEALING_OFF = Problem("WorkStealingOff", "work stealing is off (distributed.scheduler.work-stealing)")
NOT_WORTH_MOVING = Problem("NotWorthMoving", "Dask does not move tasks that are so short for the size of their inputs")
NO_ANSWER = Problem("TasksNotMoved", "their worker sends no heartbeats, and so cannot give them up")
_LATE_HEARTBEAT = 5.0
# Dask queues a wide stage, for any worker to take, if it depends on fewer tasks than this.
_FEW_DEPENDENCIES = 5
# Long enough for a move, which may wait 4 s for the next load, and for the heartbeat and the snapshot that show it.
PATIENCE = 8.0


def count_unmovable(stages: Sequence[Stage]) -> int:
    """Pinned tasks are left out: they would stay where they are anyway."""
    return sum(stage.unmovable for stage in stages if not stage.pinned)


def why_unmovable(pod_set: PodSet) -> Problem:
    load = pod_set.load
    if not load.work_stealing:
        return STEALING_OFF
    holders = (worker for worker in pod_set.workers if worker.address in load.unmovable_workers)
    return NO_ANSWER if any(worker.silent_for >= _LATE_HEARTBEAT for worker in holders) else NOT_WORTH_MOVING


def with_unmovable_pinned(load: Load) -> Load:
    """The load as a forecast should see it: unmovable tasks are in pinned stages, and so add no pod."""
    bound = set[int]() if load.work_stealing else _bound_to_present_workers(load.stages)
    stages = [replace(stage, pinned=True) if index in bound else stage for index, stage in enumerate(load.stages)]
    split_off: dict[int, int] = {}
    for index, stage in enumerate(tuple(stages)):
        if stage.unmovable and not stage.pinned:
            split_off[index] = len(stages)
            seconds = max(stage.seconds or 0, stage.elapsed) or None
            stages.append(Stage(ready=stage.unmovable, seconds=seconds, resources=stage.resources, pinned=True))
            stages[index] = replace(stage, ready=max(stage.ready - stage.unmovable, 0))
    if not bound and not split_off:
        return load
    linked = (replace(s, after=(*s.after, *(split_off[i] for i in s.after if i in split_off))) for s in stages)
    holders = load.unmovable_workers if load.work_stealing else load.busy_workers or frozenset()
    return replace(load, stages=tuple(linked), pinned_workers=load.pinned_workers | holders)


def _bound_to_present_workers(stages: Sequence[Stage]) -> set[int]:
    """Without stealing, a task runs where its inputs are. So what follows only from assigned tasks stays with them."""
    dependents = defaultdict(list)
    for index, stage in enumerate(stages):
        for parent in stage.after:
            dependents[parent].append(index)
    bound = {index for index, stage in enumerate(stages) if stage.waiting or stage.unmovable}
    reached: set[int] = set()
    pending = [index for index, stage in enumerate(stages) if _may_go_to_a_new_worker(stage, stages)]
    while pending:
        if (index := pending.pop()) not in reached:
            reached.add(index)
            pending += (dependent for dependent in dependents[index] if stages[dependent].waiting)
    return bound - reached


def _may_go_to_a_new_worker(stage: Stage, stages: Sequence[Stage]) -> bool:
    if stage.ready > stage.unmovable:
        return True
    parents = [stages[index] for index in stage.after]
    fans_out = sum(parent.tasks for parent in parents) < min(_FEW_DEPENDENCIES, stage.waiting)
    needs_other_workers = any(stage.resources.keys() - parent.resources.keys() for parent in parents)
    return fans_out or (stage.waiting > 0 and needs_other_workers)


class IdlePods(Struct, frozen=True):
    """`problem` is set once a pod has been idle beside waiting tasks for `PATIENCE`."""

    # By the pod's UID.
    since: Mapping[str, float] = {}
    problem: Problem | None = None
    review_at: float = math.inf

    def after(self, pod_set: PodSet) -> "IdlePods":
        now = pod_set.now
        idle = [
            pod
            for pod in pod_set.pods
            if pod.joined
            and pod.staying
            and all(worker.accepting and not _is_busy(worker, pod_set) for worker in pod.workers)
        ]
        if not idle or not (cause := _find_cause(pod_set, [worker for pod in idle for worker in pod.workers])):
            return IdlePods()
        since = {pod.uid: self.since.get(pod.uid, now) for pod in idle}
        if not (pods := sum(now >= began + PATIENCE for began in since.values())):
            return IdlePods(since, review_at=min(since.values()) + PATIENCE)
        return IdlePods(since, Problem(cause.reason, f"waiting tasks leave {count(pods, 'pod')} idle: {cause.message}"))


def _is_busy(worker: Worker, pod_set: PodSet) -> bool:
    busy = pod_set.load.busy_workers
    return worker.busy if busy is None else worker.address in busy


def _find_cause(pod_set: PodSet, idle: Sequence[Worker]) -> Problem | None:
    """None if no task is waiting that the group's pods are meant for."""
    load = pod_set.load
    # A task counts as ready until a heartbeat shows it running, so `ready` alone does not prove that any task waits.
    has_backlog = any(worker.backlog for worker in pod_set.workers)
    if load.without_probe:
        why = "without the probe, only Dask moves tasks: none if work stealing is off, and few that need resources"
        return Problem(load.without_probe.reason, why) if has_backlog else None

    stages = [stage for stage in load.stages if stage.ready and pod_set.pool.shape.slots(stage.resources)]
    if lacking := [stage for stage in stages if not _slots_for(stage, idle)]:
        names = some_of(sorted({name for stage in lacking for name in stage.resources}))
        fix = "check the workers' --resources, and the autoscaler's workerResources"
        return Problem("ResourcesMissing", f"the tasks need more {names} than the idle workers offer; {fix}")
    if not has_backlog:
        return None
    if count_unmovable(stages):
        return why_unmovable(pod_set)
    if any(stage.pinned for stage in stages):
        return Problem("TasksPinned", "the tasks are restricted to other workers, by workers= or by a running shuffle")
    working = [worker for worker in pod_set.workers if worker.accepting and _is_busy(worker, pod_set)]
    if not any(stage.ready + stage.running > _slots_for(stage, working) for stage in stages):
        return None
    if load.steal_failure:
        return Problem("StealingFailed", f"the probe cannot move tasks on this scheduler ({load.steal_failure})")
    why = "their inputs would take longer to move than they have to wait, or their worker is too busy to give them up"
    return Problem("TasksNotMoved", why)


def _slots_for(stage: Stage, workers: Sequence[Worker]) -> int:
    return sum(slots_in(worker.threads, worker.resources, stage.resources) for worker in workers)
