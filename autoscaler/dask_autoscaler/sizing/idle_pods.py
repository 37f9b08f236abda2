"""Notices pods that stay idle beside tasks which wait for a thread, and says why."""

import math
from collections.abc import Mapping, Sequence

from msgspec import Struct

from dask_autoscaler.model.load import Stage
from dask_autoscaler.model.problems import Problem
from dask_autoscaler.model.shape import slots_in
from dask_autoscaler.model.snapshot import Worker
from dask_autoscaler.model.text import count, some_of
from dask_autoscaler.sizing.pod_set import PodSet
from dask_autoscaler.sizing.unmovable import count_unmovable, why_unmovable

# Long enough for a move, which may wait 4 s for the next load, and for the heartbeat and the snapshot that show it.
PATIENCE = 8.0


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
            and all(each.accepting and not _is_busy(each, pod_set) for each in pod.workers)
        ]
        if not idle or not (cause := _find_cause(pod_set, [worker for pod in idle for worker in pod.workers])):
            return IdlePods()
        since = {pod.uid: self.since.get(pod.uid, now) for pod in idle}
        if not (pods := sum(now >= each + PATIENCE for each in since.values())):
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
        return why_unmovable(load)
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
