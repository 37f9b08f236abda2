"""Finds the workers that stay paused, and tells a leak from a worker that is full of its own results.

Dask pauses a worker at 80% of its memory limit and restarts it at 95%. In between, it can stay paused for ever.
"""

import math
from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from dask_autoscaler.events import Event, worker_paused
from dask_autoscaler.model.problems import Problem
from dask_autoscaler.model.snapshot import Snapshot, Worker
from dask_autoscaler.model.text import format_bytes, format_duration
from dask_autoscaler.model.worker_pod import WorkerPod

WORKER_PAUSED = "WorkerPaused"
# A fall of less than this share of a worker's memory is noise.
_LEAST_FALL = 0.01


class _Pause(Struct, frozen=True):
    """One worker's time in a pause, `since` it last made progress."""

    since: float
    running: int
    task_seconds: float
    # What its memory must fall below: at first its peak, then its lowest so far, so that mere swings are no progress.
    level: int
    has_fallen: bool = False
    # Set once the timeout has passed. It keeps its figures, so that the status does not change with each heartbeat.
    problem: Problem | None = None
    is_leak: bool = False

    def after_seeing(self, worker: Worker, task_seconds: float, now: float) -> "_Pause":
        # Without the probe, only the number of running tasks shows that one has ended.
        if (worker.running, task_seconds) != (self.running, self.task_seconds):
            return _Pause(now, worker.running, task_seconds, worker.process_bytes)
        if worker.process_bytes < (1 - _LEAST_FALL) * self.level:
            return _Pause(now, worker.running, task_seconds, worker.process_bytes, has_fallen=True)
        return self if self.has_fallen else replace(self, level=max(self.level, worker.process_bytes))


class Pauses(Struct, frozen=True):
    """One group's paused workers. Forgetting them only restarts their timeouts."""

    by_address: Mapping[str, _Pause] = {}
    # When the next timeout ends.
    review_at: float = math.inf

    def after_seeing(
        self, pods: Sequence[WorkerPod], snapshot: Snapshot | None, timeout: float, now: float
    ) -> tuple["Pauses", list[Event]]:
        """Also returns a Warning for each worker whose timeout has just passed."""
        if snapshot is None or not all(pod.described for pod in pods):
            return Pauses(self.by_address), []
        pauses, events = {}, []
        paused = [(pod, worker) for pod in pods if pod.staying for worker in pod.workers if worker.paused]
        for pod, worker in paused:
            pause = self._follow(worker, snapshot, now)
            if now < pause.since + timeout:
                pause = replace(pause, problem=None, is_leak=False)
            elif pause.problem is None or pause.is_leak != _is_leak(worker):
                problem = _explain(pod, worker, timeout)
                pause = replace(pause, problem=problem, is_leak=_is_leak(worker))
                events.append(worker_paused(problem, pause.is_leak))
            pauses[worker.address] = pause
        ends = (each.since + timeout for each in pauses.values() if each.problem is None)
        return Pauses(pauses, min(ends, default=math.inf)), events

    def mark(self, pod: WorkerPod) -> WorkerPod:
        """The pod with its problem, if one of its workers has been paused for too long."""
        pauses = (self.by_address.get(worker.address) for worker in pod.workers if worker.paused)
        worst = max((each for each in pauses if each and each.problem), key=lambda each: each.is_leak, default=None)
        return replace(pod, problem=worst.problem, leaking=worst.is_leak) if worst else pod

    def _follow(self, worker: Worker, snapshot: Snapshot, now: float) -> _Pause:
        pause = self.by_address.get(worker.address) or _Pause(now, worker.running, 0, worker.process_bytes)
        task_seconds = snapshot.meter.task_seconds.get(worker.address, 0) if snapshot.meter else pause.task_seconds
        return pause.after_seeing(worker, task_seconds, now)


def _is_leak(worker: Worker) -> bool:
    """Where most of the memory is results, they would fill a new worker just the same."""
    return worker.unmanaged_bytes > worker.process_bytes / 2


def _explain(pod: WorkerPod, worker: Worker, timeout: float) -> Problem:
    what = (
        f"a worker in pod {pod.name} has been paused for {format_duration(timeout)} (pausedTimeout) with no task "
        f"finished, and uses {format_bytes(worker.process_bytes)} of its {format_bytes(worker.memory_limit)}"
    )
    if _is_leak(worker):
        unmanaged = format_bytes(worker.unmanaged_bytes)
        why = f"{unmanaged} is unmanaged memory, so the pod is replaced: look for a leak, or raise the memory limit"
    else:
        why = "most of that is its own results, so a new pod would not help: add pods or memory, or let it spill"
    return Problem(WORKER_PAUSED, f"{what}; {why}", blocks_growth=False)
