"""Runs chosen tasks each alone on a worker that is large enough, by standing in Dask's choice of workers.

No task's restrictions are edited, and the workers know nothing of it. So undoing it is only a matter of unwrapping.
"""

from __future__ import annotations

import asyncio
import itertools
import math
import operator
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from distributed.collections import HeapSet

from .feature import Feature, wrapping_method
from .needs import Candidate, Line, Requirement, choose_workers, is_barrier
from .verdicts import HOLD_LASTS, Verdicts

WRAPPED_METHODS = ("is_rootish", "decide_worker_non_rootish", "check_idle_saturated")
STIMULUS = "dask-autoscaler-isolation"
_RESCHEDULED_AT_ONCE = 500
# How long a worker that has joined may be kept empty, until the autoscaler has said how large its pod is.
_INTRODUCTION_WAIT = HOLD_LASTS
# Each time that this passes with no task started, one more worker is emptied: the first may be busy for hours.
_PATIENCE = 30.0
# A worker below these shares of a core and of its memory limit runs only tasks that wait for something.
_QUIET_CPU, _QUIET_MEMORY = 0.25, 0.5
_RESULTS_SAMPLED = 1000
_by_priority = operator.attrgetter("priority")


class Reservations:
    """A reserved worker gets no ordinary task. Once those that it had have ended, it gets one task that runs alone."""

    def __init__(self, feature: Feature, verdicts: Verdicts, diverts: Callable[[Any, Any], bool]) -> None:
        """`diverts(task, worker)` is the last check before a task is given to a worker. If True, the task waits."""
        # The task that each worker has to itself.
        self.alone: dict[Any, Any] = {}
        self._feature, self._scheduler = feature, feature.scheduler
        self._verdicts, self._requirement_of, self._diverts = verdicts, verdicts.requirement_of, diverts
        self._reserved: set[Any] = set()
        self._newcomers: dict[Any, float] = {}
        # The lowest memory limit that any worker has had.
        self._least_limit = math.inf
        # Tasks that may run on the same workers share a queue, so only the first of each has to be checked.
        self._queues: dict[tuple[Any, ...], HeapSet[Any]] = {}
        self._queue_keys: dict[Any, tuple[Any, ...]] = {}
        # Ordinary tasks that found no worker while some were reserved.
        self._deferred: set[Any] = set()
        self._granted: dict[Any, Any] = {}
        self._just_finished: set[Any] = set()
        self._progressed_at = time.monotonic()
        # Since when each reserved worker has been quiet, and the running tasks that no longer keep others off theirs.
        self._quiet_since: dict[Any, float] = {}
        self._blocked: set[Any] = set()

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Leaving this hands every task back to Dask."""
        self._least_limit = min(map(limit_of, self._scheduler.workers.values()), default=math.inf)
        with ExitStack() as wrappers:
            stand_ins: tuple[Callable[..., Any], ...] = (self._is_rootish, self._decide_worker, self._check_idle)
            for name, around in zip(WRAPPED_METHODS, stand_ins):
                wrappers.enter_context(wrapping_method(self._feature, self._scheduler, name, around))
            yield
        waiting, self._queue_keys, self._queues, self.alone = self._queue_keys, {}, {}, {}
        for each in (self._granted, self._quiet_since, self._blocked):
            each.clear()
        self._reserve(set())
        reschedule(self._scheduler, waiting)

    def note_workers(self, workers: Collection[Any]) -> None:
        """For those that have just joined, or that joined before the probe came. Orders may not list either yet."""
        self._least_limit = min([self._least_limit, *map(limit_of, workers)])
        self._forget_known_newcomers()
        self._newcomers.update(dict.fromkeys(workers, time.monotonic() + _INTRODUCTION_WAIT))
        if self._queues:
            self._reserve({*self._reserved, *workers})

    def is_newcomer(self, worker: Any) -> bool:
        return time.monotonic() < self._newcomers.get(worker, 0) and not self._size_of(worker)

    def has_blocked_task(self, worker: Any) -> bool:
        return not self._blocked.isdisjoint(worker.processing)

    def note_transition(self, task: Any) -> Any:
        """Returns the worker that the task has had to itself until now, if there is one."""
        # A task for which `_decide_worker` found no worker is reported as still waiting, and then as "no-worker".
        if task.state not in ("waiting", "no-worker"):
            self._dequeue(task)
            self._deferred.discard(task)
        self._blocked.discard(task)
        worker = self._granted.get(task)
        if worker is None or task.processing_on is worker:
            return None
        del self._granted[task]
        self.alone.pop(worker, None)
        self._just_finished.add(worker)
        return worker

    def dispatch(self) -> None:
        now, running = time.monotonic(), self._scheduler.running
        self._forget_known_newcomers()
        if not self._queues:
            self._progressed_at = now
        if not (self._queues or self._reserved or self.alone):
            return
        # Ordinary tasks get a turn between two that run alone, unless they have a smaller pod to run in.
        smallest = min(map(self._size_of, running), default=0)
        self._reserve(self._reserved - {each for each in self._just_finished if self._size_of(each) <= smallest})
        self._just_finished.clear()
        self._find_blocked_tasks(now)

        chosen = self._choose_workers(extra=int((now - self._progressed_at) / _PATIENCE))
        # A task that waits for tasks of its own would wait for ever if those could not share its worker.
        in_use = () if self._has_subtasks() else (each for each in self.alone if self._threads_in_use(each))
        self._reserve({*chosen, *in_use, *self._reserved.intersection(self._newcomers)})
        for worker, queue in chosen.items():
            if queue and not self._threads_in_use(worker) and not self._diverts(queue.peek(), worker):
                self._start(queue.peek(), worker)

    def fail(self, task: Any, last_worker: Any, exception: bytes) -> None:
        """Older schedulers can fail only a task that has a worker, so it is first put back on the one that died."""
        self._granted[task] = last_worker
        self._scheduler._transition_no_worker_processing(task.key, STIMULUS)
        cause = {"exception": exception, "cause": task.key, "worker": last_worker.address}
        self._scheduler.transitions(self._scheduler.transition(task.key, "erred", STIMULUS, **cause), STIMULUS)

    def _find_blocked_tasks(self, now: float) -> None:
        """A task may be waiting for one that we hold back, as on an `Event` or a `Queue`, and would do so for ever.

        So a quiet worker gets another task after a while. It may be about to run out of memory instead, so each death
        that its tasks have been part of makes that while longer.
        """
        quiet = (each for each in self._reserved if self._threads_in_use(each) and _is_quiet(each))
        self._quiet_since = {each: self._quiet_since.get(each, now) for each in quiet}
        for worker, since in list(self._quiet_since.items()):
            deaths = max(map(self._verdicts.deaths_beside, worker.processing))
            if now >= since + _PATIENCE * 4 ** max(deaths - 1, 0):
                self._blocked.update(worker.processing)
                self._granted.pop(self.alone.pop(worker, None), None)
                del self._quiet_since[worker]

    def _threads_in_use(self, worker: Any) -> int:
        """Blocked tasks do not count, unless they leave no thread for another."""
        taken = len(worker.processing) - len(worker.long_running)
        blocked = (self._blocked & worker.processing) - worker.long_running if self._blocked else ()
        return int(taken - len(blocked) if taken < worker.nthreads else taken)

    def _choose_workers(self, extra: int) -> dict[Any, HeapSet[Any]]:
        """The workers to empty, each with the queue whose first task it gets."""
        free = (each for each in self._scheduler.running if not (each in self.alone and self._threads_in_use(each)))
        candidates = (Candidate(each, self._threads_in_use(each), self._size_of(each), each.nbytes) for each in free)
        lines = {key: self._line_of(key[0], queue) for key, queue in self._queues.items()}
        chosen = choose_workers(lines, candidates, extra, _holds_scattered_data)
        return {worker: self._queues[key] for worker, key in chosen.items()}

    def _line_of(self, requirement: Requirement, queue: HeapSet[Any]) -> Line:
        task = queue.peek()
        allowed = None if task.loose_restrictions else self._scheduler.valid_workers(task)
        is_pinned = allowed is not None and bool(task.worker_restrictions or task.host_restrictions)
        return Line(requirement, len(queue), allowed, is_pinned)

    def _start(self, task: Any, worker: Any) -> None:
        self._granted[task], self.alone[worker], self._progressed_at = worker, task, time.monotonic()
        self._scheduler.transitions({task.key: "processing"}, STIMULUS)

    def _reserve(self, workers: set[Any]) -> None:
        scheduler, before, self._reserved = self._scheduler, self._reserved, workers
        for worker in before ^ workers:
            scheduler.check_idle_saturated(worker)
        if before - workers:
            deferred, self._deferred = sorted(self._deferred, key=_by_priority, reverse=True), set()
            scheduler.transitions({task.key: "processing" for task in deferred if task.state == "no-worker"}, STIMULUS)
            scheduler.stimulus_queue_slots_maybe_opened(stimulus_id=STIMULUS)

    def _forget_known_newcomers(self) -> None:
        self._newcomers = {each: until for each, until in self._newcomers.items() if self.is_newcomer(each)}

    def _size_of(self, worker: Any) -> int:
        return self._verdicts.sizes.get(worker.address, 0)

    def _has_subtasks(self) -> bool:
        clients = self._scheduler.clients.items()
        return any(name.startswith("Client-worker-") and client.wants_what for name, client in clients)

    def _is_rootish(self, proceed: Callable[..., bool], task: Any) -> bool:
        """Dask places a root task without `_decide_worker`. With queuing off, it might choose a reserved worker."""
        is_queued = not math.isinf(self._scheduler.WORKER_SATURATION) and getattr(task, "_queueable", True)
        is_left_to_dask = (is_queued or not self._reserved) and not self._requirement_of(task)
        return is_left_to_dask and proceed(task) and input_bytes(task) <= self._least_limit

    def _decide_worker(self, proceed: Callable[..., Any], task: Any) -> Any:
        if task in self._granted:
            return self._granted[task]
        if requirement := self._requirement_of(task):
            return self._enqueue(task, requirement)
        running = self._scheduler.running
        hidden = self._reserved & running
        running -= hidden
        try:
            worker = proceed(task)
        finally:
            running |= hidden
        if worker in self._newcomers and input_bytes(task) > limit_of(worker):
            # Dask would fail the task, and which pod it needs follows from the size of this worker's.
            self._reserve({*self._reserved, worker})
            worker = None
        if worker is None and self._reserved:
            self._deferred.add(task)
        return None if worker and self._diverts(task, worker) else worker

    def _check_idle(self, proceed: Callable[..., None], worker: Any, *args: Any, **kwargs: Any) -> None:
        """Dask's queue and its work stealing give tasks only to the workers in these two collections."""
        proceed(worker, *args, **kwargs)
        if worker in self._reserved:
            self._scheduler.idle.pop(worker.address, None)
            self._scheduler.idle_task_count.discard(worker)

    def _enqueue(self, task: Any, requirement: Requirement) -> None:
        self._dequeue(task)
        places = frozenset(task.worker_restrictions or ()), frozenset(task.host_restrictions or ())
        key = (requirement, places, frozenset((task.resource_restrictions or {}).items()), task.loose_restrictions)
        self._queue_keys[task] = key
        self._queues.setdefault(key, HeapSet(key=_by_priority)).add(task)

    def _dequeue(self, task: Any) -> None:
        if key := self._queue_keys.pop(task, None):
            self._queues[key].discard(task)
            if not self._queues[key]:
                del self._queues[key]


def reschedule(scheduler: Any, tasks: Iterable[Any]) -> None:
    """Has Dask place these tasks anew, if they have no worker. The scheduler gets to run between slices of them."""
    remaining = sorted(tasks, key=_by_priority, reverse=True)

    def next_slice() -> None:
        unplaced = (task for task in remaining[-_RESCHEDULED_AT_ONCE:] if task.state in ("queued", "no-worker"))
        # Dask takes the release of a shuffle's barrier for the end of that shuffle.
        states = {task.key: "processing" if is_barrier(task) else "released" for task in unplaced}
        scheduler.transitions(states, STIMULUS)
        del remaining[-_RESCHEDULED_AT_ONCE:]
        if remaining:
            asyncio.get_running_loop().call_later(0.001, next_slice)

    next_slice()


def input_bytes(task: Any) -> int:
    return sum(each.get_nbytes() for each in task.dependencies)


def limit_of(worker: Any) -> float:
    return worker.memory_limit or math.inf


def _is_quiet(worker: Any) -> bool:
    cores, used_bytes = worker.metrics.get("cpu", 0) / 100, worker.metrics.get("memory", 0)
    return bool(cores < _QUIET_CPU and used_bytes < _QUIET_MEMORY * limit_of(worker))


def _holds_scattered_data(worker: Any) -> bool:
    results = itertools.islice(worker.has_what, _RESULTS_SAMPLED)
    return any(task.run_spec is None and len(task.who_has) == 1 for task in results)
