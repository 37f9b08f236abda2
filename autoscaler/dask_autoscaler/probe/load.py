"""Follows the scheduler's tasks, workers and clients, and reports the load when it has changed."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import json
import math
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from .clients import connected_users
from .contract import MOST_EXITS
from .exits import WorkerExit, WorkerExits
from .feature import Feature, noticing_scatters
from .meter import Meter
from .shuffles import ShuffleGate
from .stealing import sample_assignments, work_stealing
from .tally import MOST_COHORTS, Tally

REQUEST_KEY = "dask-autoscaler"
_TASKS_PER_SLICE = 500
_SHUFFLE_INTERVAL = 0.05
_UNRUNNABLE_SAMPLED = 10


class LoadCounter(Feature):
    """Feeds each transition to the tally and the usage meter.

    The starts and ends of tasks come one by one, between the scheduler's other work. They are postponed until the next
    tick or reading, and counted together: that is far cheaper, and a short task is then counted only once.
    """

    def __init__(self, scheduler: Any, usage: Meter) -> None:
        super().__init__(scheduler)
        self._tally, self.usage = Tally(), usage
        self.needs = self._tally.needs
        self._gate = ShuffleGate(self, self._tally, self.announce)
        # An event ends a long poll promptly, and a transition only after the poll's interval. Events are counted from
        # the clock, so that a reading of an earlier probe never passes for a current one.
        self._events = time.time_ns() // 1000
        self._transitions = self._submissions = self._forgotten = self._worker_changes = 0
        # By key: a task whose latest transition has been postponed, with the details of that.
        self._postponed: dict[Any, tuple[Any, str, float, float | None, str]] = {}
        self._announced = asyncio.Event()
        self._http_prefix = _find_http_prefix(scheduler)

    def start(self) -> None:
        self._is_counting, self._first_count = True, asyncio.ensure_future(self._count_or_fail())
        self.on_stop.callback(self._stop_counting)
        self._end_abandoned_requests()
        self.on_stop.enter_context(self.hearing_transitions())
        self.on_stop.enter_context(self._gate.installed())
        self.on_stop.enter_context(noticing_scatters(self, self._note_scattered))

    async def load(self, seen: Any, interval: float, timeout: float, verdict: Any) -> dict[str, Any] | None:
        """Waits until the load differs from the version `seen`. Mere progress is reported once in `interval`."""
        began = time.time()
        self._gate.instruct(verdict, timeout)
        await asyncio.wait([self._first_count])
        while self._is_counting:
            seconds_left = min(self._reply_after(seen, interval), timeout) - (time.time() - began)
            if seconds_left <= 0:
                self._gate.instruct(verdict, 1)
                self.catch_up()
                return self._read()
            # Neither a request for capacity nor a transition is announced, so poll while there can be any.
            if self.scheduler.client_comms or self._tally.cohorts:
                seconds_left = min(seconds_left, interval)
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._announced.wait(), seconds_left)
        return None

    def transition(self, task: Any, start: str, finish: str, seconds: float | None, worker: str) -> None:
        self._transitions += 1
        if finish == "memory" or (start == "queued" and finish == "processing"):
            self._postponed[task.key] = task, finish, time.time(), seconds, worker
            return
        if finish == "forgotten":
            self._forgotten += 1
            if task.key in self._postponed or not self._tally.cohorts:
                return
        elif self._postponed:  # the meter must see a task's end before what follows from it
            self.catch_up()
        self._count(task, finish, time.time(), seconds, worker)

    def tick(self) -> None:
        self.catch_up()

    def catch_up(self) -> None:
        """Counts the transitions that were postponed. If that fails, so does this feature, whoever has called."""
        postponed, self._postponed = self._postponed, {}
        try:
            for each in postponed.values():
                self._count(*each)
        except Exception as error:
            self.fail(error)

    def _count(self, task: Any, state: str, now: float, seconds: float | None, worker: str) -> None:
        before, after = self._tally.note(task, seconds, now, state)
        self.usage.moved(before, after, now, seconds, worker)

    def update_graph(self, *args: Any, **kwargs: Any) -> None:
        self._submissions += 1
        self.announce()

    def add_worker(self, *args: Any, **kwargs: Any) -> None:
        self._worker_changes += 1
        self.announce()

    worker_left = add_worker

    def add_client(self, *args: Any, **kwargs: Any) -> None:
        self.announce()

    def remove_client(self, *args: Any, **kwargs: Any) -> None:
        self._end_abandoned_requests()
        self.announce()

    def _stop_counting(self) -> None:
        self._is_counting = False
        self._first_count.cancel()
        self._postponed.clear()
        self._tally.clear()
        self.usage.drop_open_batches()
        self.announce()

    def _note_scattered(self, keys: Iterable[Any]) -> None:
        """Scattering over an unfinished task's key finishes that task."""
        self.catch_up()
        for key in keys:
            if self._tally.cohort_of(key):
                self.transition(self.scheduler.tasks[key], "", "memory", None, "")

    def announce(self) -> None:
        """Ends the long poll promptly."""
        self._events += 1
        self._announced.set()
        self._announced = asyncio.Event()

    def _reply_after(self, seen: Any, interval: float) -> float:
        """How many seconds a long poll should last, given what has happened since the version `seen`."""
        if not seen:
            return 0
        events, transitions, had_work, requests = seen
        if self._gate.waiting:
            return _SHUFFLE_INTERVAL
        if events != self._events or requests != self._requests():
            return interval / 5 if had_work else 0
        if transitions != self._transitions:
            return interval
        # The elapsed time of running tasks changes the load too.
        return 2 * interval if any(each.counts["processing"] for each in self._tally.cohorts.values()) else math.inf

    async def _count_or_fail(self) -> None:
        try:
            await self._count_earlier_tasks()
        except Exception as error:
            self.fail(error)

    async def _count_earlier_tasks(self) -> None:
        """Counts in slices, between which the scheduler runs, and may add and forget tasks.

        That invalidates an iterator, so each slice skips to its index. Working from both ends halves the longest skip,
        and so does skipping keys, which lie closer together in memory than tasks do.
        """
        tasks, front, back = self.scheduler.tasks, 0, 0
        while front + back < len(tasks):
            if front <= back:
                rest, front = itertools.islice(tasks, front, None), front + _TASKS_PER_SLICE
            else:
                rest, back = itertools.islice(reversed(tasks), back, None), back + _TASKS_PER_SLICE
            self.catch_up()
            for key in itertools.islice(rest, _TASKS_PER_SLICE):
                self.usage.moved(*self._tally.note(tasks[key]), time.time())
            size, forgotten = len(tasks), self._forgotten
            await asyncio.sleep(0)
            # A forgotten task may have stood at either end. New ones come last, and their transitions count them.
            front = max(front - (self._forgotten - forgotten), 0)
            back = max(back + len(tasks) - size, 0)

    def _read(self) -> dict[str, Any]:
        scheduler, requests, now = self.scheduler, self._requests(), time.time()
        # One task of each busy worker, as a sample of whether its tasks could run elsewhere.
        busy = {address: next(iter(each.processing)) for address, each in scheduler.workers.items() if each.processing}
        assignments = list(sample_assignments(scheduler))
        return {
            "version": [self._events, self._transitions, bool(self._tally.cohorts), requests],
            "time": now,
            "stages": self._tally.read(self._running(now), bool(self._gate.active), now, assignments),
            "clients": len(connected_users(scheduler)),
            "busy": list(busy),
            "pinned": [each for each, task in busy.items() if task.worker_restrictions and not task.loose_restrictions],
            "unmovable": list({task.processing_on.address for task, is_movable in assignments if not is_movable}),
            "work_stealing": work_stealing(scheduler) is not None,
            "submissions": self._submissions,
            "worker_changes": self._worker_changes,
            "waiting_shuffle": self._gate.waiting,
            "requests": requests,
            "http_prefix": self._http_prefix,
        }

    def _running(self, now: float) -> Iterator[tuple[Any, float | None]]:
        """Each running task's key and its time so far, which is None if the task has seceded."""
        for worker in self.scheduler.workers.values():
            for task, seconds in worker.executing.items():  # as of its last heartbeat
                if task.processing_on is worker:
                    yield task.key, None if task in worker.long_running else max(seconds + now - worker.last_seen, 0)

    def _end_abandoned_requests(self) -> None:
        """With the last client go its requests, but for those that are marked to outlast it."""
        metadata = self.scheduler.task_metadata
        if REQUEST_KEY not in metadata or connected_users(self.scheduler):
            return
        requests = _as_list(metadata.pop(REQUEST_KEY))
        if detached := [each for each in requests if isinstance(each, dict) and each.get("detach")]:
            metadata[REQUEST_KEY] = detached

    def _requests(self) -> str:
        """What a client has asked for with `set_metadata`, as JSON. Each request is stamped when it is first seen."""
        requests = _as_list(self.scheduler.task_metadata.get(REQUEST_KEY))
        for request in requests:
            if isinstance(request, dict) and not _is_past(request.get("since")):
                request["since"] = time.time()
        try:
            return json.dumps(requests, default=repr)[:4000]
        except (TypeError, ValueError, RecursionError):
            return "?"


class Metering(Feature):
    """Serves the meter, and the little that sizing can go by while the counter has failed."""

    def __init__(self, scheduler: Any, counter: LoadCounter, exits: WorkerExits) -> None:
        super().__init__(scheduler)
        self._counter, self._usage, self._exits = counter, counter.usage, exits

    def read(self, seen: Any) -> dict[str, Any]:
        self._counter.catch_up()
        scheduler = self.scheduler
        assigned = sum(len(worker.processing) for worker in scheduler.workers.values())
        return self._usage.read(seen) | {
            "runnable": assigned + len(scheduler.queued) + len(scheduler.unrunnable),
            "unmet": _unmet_restrictions(scheduler),
            "isolated": self._isolated_tasks() if self._counter.failure else [],
        }

    def worker_left(self, record: WorkerExit) -> None:
        """A worker's time stays on the meter while its exit is on record, so that readers get the last of it."""
        if len(self._exits.records) == MOST_EXITS:
            self._usage.forget_workers_but({*self.scheduler.workers, *(each.address for each in self._exits.records)})

    def _isolated_tasks(self) -> list[Any]:
        """How many of a sample of the tasks have each need. With no load to show them, nobody would add their pods."""
        waiting = itertools.islice(self.scheduler.unrunnable, _TASKS_PER_SLICE)
        running = (next(iter(each.processing)) for each in self.scheduler.workers.values() if each.processing)
        needs = filter(None, map(self._counter.needs.of, itertools.chain(waiting, running)))
        return Counter(needs).most_common(MOST_COHORTS)


def _as_list(requests: Any) -> list[Any]:
    return [] if requests is None else list(requests[:20]) if isinstance(requests, (list, tuple)) else [requests]


def _is_past(moment: Any) -> bool:
    """A client may write anything. A request that is dated ahead would last until then, and NaN is no time at all."""
    return isinstance(moment, (int, float)) and not isinstance(moment, bool) and 0 <= moment <= time.time()


def _unmet_restrictions(scheduler: Any) -> list[str]:
    """The resources and workers that a sample of the tasks ask for in vain."""
    unmet: set[str] = set()
    for task in itertools.islice(scheduler.unrunnable, _UNRUNNABLE_SAMPLED):
        if not task.loose_restrictions and scheduler.valid_workers(task) == set():
            unmet.update(f"{name}={amount:g}"[:100] for name, amount in (task.resource_restrictions or {}).items())
            unmet.update(str(each)[:100] for each in itertools.islice(task.worker_restrictions or (), 3))
    return sorted(unmet)[:_UNRUNNABLE_SAMPLED]


def _find_http_prefix(scheduler: Any) -> str | None:
    for rule in scheduler.http_application.wildcard_router.rules:
        prefix, found, _ = rule.matcher.regex.pattern.partition("/api/v1")
        if found:
            return str(prefix)
    return None
