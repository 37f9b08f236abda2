"""Moves tasks that have not begun to free workers, where Dask's own balancing overlooks them.

Dask steals only from a worker that has more tasks than threads, whatever resources they need and even if it is paused
or cordoned. While any worker is saturated, it steals from no other. It takes the thread of a cancelled task for free.
"""

from __future__ import annotations

import heapq
import itertools
import random
import time
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from distributed.core import Status

from .feature import Feature

# One call stops after this many seconds, and considers this many of a worker's tasks. The next call goes on.
_STEALING_BUDGET = 0.01
_TASKS_CONSIDERED = 200
_ASSIGNMENTS_SAMPLED = 1000
# Dask's own figures, in seconds: the least that a move costs, and the duration of a task that has not been timed.
_STEAL_LATENCY = 0.1
_UNTIMED_DURATION = 0.5
# A worker that has sent no heartbeat for this long would not answer a steal request either.
_DEAF_AFTER = 10.0


def work_stealing(scheduler: Any) -> Any:
    """Dask's `WorkStealing`, or None if the user has turned it off or stopped it."""
    return scheduler.extensions.get("stealing") if "stealing" in scheduler.periodic_callbacks else None


def may_need_stealing(scheduler: Any) -> bool:
    return bool(work_stealing(scheduler) and scheduler.idle) and any(_victims(scheduler))


def sample_assignments(scheduler: Any) -> Iterator[tuple[Any, bool]]:
    """Some assigned tasks that have not begun, each with whether it could be moved."""
    stealing = work_stealing(scheduler)
    busy = [worker for worker in scheduler.workers.values() if worker.processing]
    # Dask slows its heartbeats by a second for each 200 workers.
    heard_since = time.time() - _DEAF_AFTER - len(scheduler.workers) / 200
    for worker in busy[:_ASSIGNMENTS_SAMPLED]:
        answers = worker.last_seen > heard_since
        for task in itertools.islice(worker.processing, min(max(_ASSIGNMENTS_SAMPLED // len(busy), 1), 20)):
            if not _has_begun(task):
                is_moving = stealing is not None and task in stealing.in_flight
                yield task, is_moving or (stealing is not None and answers and _is_movable(task, stealing))


class Stealing(Feature):
    """Acts only when it is called, so there is nothing to undo. A victim gives up a task only if it has not begun."""

    def steal(self, spared: Collection[str]) -> None:
        """Gives no task to the `spared` workers."""
        scheduler, deadline = self.scheduler, time.monotonic() + _STEALING_BUDGET
        if (stealing := work_stealing(scheduler)) is None:
            return
        thieves = _Thieves(scheduler, stealing, set(spared))
        victims = list(_victims(scheduler))
        random.shuffle(victims)  # or those whose tasks cannot move might use up the budget of every call
        for victim in victims:
            for task, thief in _moves_from(victim, thieves, stealing, deadline):
                stealing.move_task_request(task, victim, thief)
            if time.monotonic() > deadline:
                break


class _Headroom:
    """The threads and resources of a worker that some tasks leave free."""

    def __init__(self, worker: Any, tasks: Iterable[Any] = ()) -> None:
        self._threads, self._resources = _usable_threads(worker), dict(worker.resources or {})
        for task in tasks:
            self.take(task)

    def slots_for(self, task: Any) -> int:
        # Without the 1e-9, floating-point error would round 0.3 / 0.1 down to 2.
        limits = (self._resources.get(name, 0) / amount + 1e-9 for name, amount in _needs_of(task))
        return max(int(min([self._threads, *limits])), 0)

    def take(self, task: Any) -> None:
        self._threads -= task not in task.processing_on.long_running
        for name, amount in _needs_of(task):
            self._resources[name] = self._resources.get(name, 0) - amount


class _Thieves:
    """The workers that Dask calls idle, less what is on its way to them."""

    def __init__(self, scheduler: Any, stealing: Any, spared: set[str]) -> None:
        self._scheduler = scheduler
        self._headroom = {
            worker: _Headroom(worker, worker.processing)
            for address, worker in scheduler.idle.items()
            if address not in spared and len(worker.processing) < _TASKS_CONSIDERED
        }
        for task, move in stealing.in_flight.items():
            # A spared victim may be silent, and then its tasks must not keep a thief waiting.
            if move["thief"] in self._headroom and move["victim"].address not in spared:
                self.give(task, move["thief"])

    def free_for(self, task: Any) -> dict[Any, int]:
        """The workers that may run the task and could start it now, with the free slots of each."""
        free = {worker: slots for worker, room in self._headroom.items() if (slots := room.slots_for(task))}
        if not free or (valid := self._scheduler.valid_workers(task)) is None:
            return free
        preferred = {worker: slots for worker, slots in free.items() if worker in valid}
        return preferred or (free if task.loose_restrictions else {})

    def give(self, task: Any, thief: Any) -> None:
        self._headroom[thief].take(task)


def _victims(scheduler: Any) -> Iterator[Any]:
    """The workers on which tasks may be waiting unseen by Dask's balancing."""
    for worker in scheduler.workers.values():
        tasks = len(worker.processing)
        if not _starts_tasks(worker):
            is_overlooked = tasks > 0
        elif (threads := _usable_threads(worker)) < worker.nthreads:
            is_overlooked = tasks > threads
        elif worker.resources:
            is_overlooked = tasks > 1
        else:
            is_overlooked = tasks > worker.nthreads and bool(scheduler.saturated) and worker not in scheduler.saturated
        if is_overlooked:
            yield worker


def _moves_from(victim: Any, thieves: _Thieves, stealing: Any, deadline: float) -> Iterator[tuple[Any, Any]]:
    """Deals out the waiting tasks for as long as each would start sooner, given the time to fetch its inputs.

    A thief may get more than it can start at once, or it would idle between two calls whenever tasks are short.
    """
    for tasks in _waiting_on(victim, stealing):
        slots = thieves.free_for(tasks[0])
        slots.pop(victim, None)
        # (seconds until the thief could start another task, a tie-breaker, the thief)
        starts = [(0.0, index, thief) for index, thief in enumerate(slots)]
        own_slots = _Headroom(victim).slots_for(tasks[0]) if _starts_tasks(victim) else 0
        unseen = max(len(victim.processing) / _TASKS_CONSIDERED, 1)
        wait = unseen * sum(map(_duration_of, tasks)) / own_slots if own_slots else float("inf")
        for task in tasks if starts else ():
            start, index, thief = starts[0]
            fetch = stealing.scheduler.get_comm_cost(task, thief)
            if start + fetch + _STEAL_LATENCY < wait:
                heapq.heapreplace(starts, (start + fetch + _duration_of(task) / slots[thief], index, thief))
                wait -= _duration_of(task) / max(own_slots, 1)
                thieves.give(task, thief)
                yield task, thief
            if time.monotonic() > deadline:
                return
        if time.monotonic() > deadline:
            return


def _waiting_on(victim: Any, stealing: Any) -> Iterable[list[Any]]:
    """The movable tasks that the worker has no slot for, by priority, in one list for each set of restrictions.

    A worker that starts tasks always keeps one.
    """
    considered = {*itertools.islice(victim.processing, _TASKS_CONSIDERED), *victim.executing}
    staying = [task for task in considered if task.processing_on is victim and task not in stealing.in_flight]
    # Heartbeats are late, so a task that Dask no longer lists as stealable is the next most likely to have begun.
    staying.sort(key=lambda task: (not _has_begun(task), task in stealing.key_stealable, task.priority))
    room, waiting = _Headroom(victim), dict[Any, list[Any]]()
    for task in staying:
        if _has_begun(task) or (_starts_tasks(victim) and (task is staying[0] or room.slots_for(task))):
            room.take(task)
        elif _is_movable(task, stealing):
            places = (frozenset(each or ()) for each in (task.worker_restrictions, task.host_restrictions))
            waiting.setdefault((_needs_of(task), *places, task.loose_restrictions), []).append(task)
    return waiting.values()


def _is_movable(task: Any, stealing: Any) -> bool:
    """Dask never steals a task that is very short for the size of its inputs. Nor do we, if it can run where it is.

    A move would not update the scheduler's record of where an actor lives.
    """
    return not task.actor and (task in stealing.key_stealable or not _starts_tasks(task.processing_on))


def _starts_tasks(worker: Any) -> bool:
    return bool(worker.status == Status.running) and _usable_threads(worker) > 0


def _usable_threads(worker: Any) -> int:
    """Those that cancelled tasks do not keep. The count has cancelled transfers too, which take no thread."""
    counts = worker.metrics.get("task_counts", {})
    return int(max(worker.nthreads - counts.get("cancelled", 0), counts.get("executing", 0)))


def _has_begun(task: Any) -> bool:
    return task in task.processing_on.executing or task in task.processing_on.long_running


def _needs_of(task: Any) -> tuple[tuple[str, float], ...]:
    return tuple((name, amount) for name, amount in (task.resource_restrictions or {}).items() if amount > 0)


def _duration_of(task: Any) -> float:
    """A task that has not been timed is taken to last as long as those beside it have run so far."""
    if task.prefix.duration_average >= 0:
        return float(task.prefix.duration_average)
    return float(max([_UNTIMED_DURATION, *task.processing_on.executing.values()]))
