"""The scheduler plugin, with a handler that answers when the load has changed and one that reads the meter."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import json
import time
from collections.abc import Iterator
from typing import Any

from distributed.diagnostics.plugin import SchedulerPlugin

from dask_autoscaler.scheduler.probe.meter import Meter
from dask_autoscaler.scheduler.probe.shuffles import ShuffleGate
from dask_autoscaler.scheduler.probe.tally import Tally

REQUEST_KEY = "dask-autoscaler"
# Counting stops once nobody has asked for this long, and starts afresh when somebody does.
_ABANDONED_AFTER = 300.0
_TASKS_PER_SLICE = 500
_SHUFFLE_INTERVAL = 0.05


class LoadWatch(SchedulerPlugin):
    """`load` and `meter` are the handlers. The other public methods are the scheduler's hooks."""

    def __init__(self, scheduler: Any, name: str) -> None:
        self._scheduler, self._name = scheduler, name
        self._tally, self._meter = Tally(), Meter(scheduler)
        self._gate = ShuffleGate(scheduler, self._tally, self._announce)
        # Events are told promptly, and transitions only now and then.
        self._events = self._transitions = self._submissions = self._forgotten = self._worker_changes = 0
        self._announced = asyncio.Event()
        self._counting: asyncio.Future[None] | None = None
        self._counted = asyncio.Event()
        self._asked_at = 0.0
        self._http_prefix = _find_http_prefix(scheduler)

    async def load(self, seen: Any, interval: float, timeout: float, verdict: Any) -> dict[str, Any]:
        """Waits until the load is no longer as `seen`, and reports mere progress at most once in `interval`."""
        began = time.time()
        self._gate.instruct(verdict, timeout)
        self._keep_counting()
        await self._counted.wait()
        while seen and (pause := min(self._pause(seen, interval), timeout) - (time.time() - began)) > 0:
            with contextlib.suppress(asyncio.TimeoutError):
                # A request for capacity and a finished task wake nobody, so look for them while there can be any.
                attended = self._scheduler.client_comms or self._tally.cohorts
                await asyncio.wait_for(self._announced.wait(), min(pause, interval) if attended else pause)
        self._gate.instruct(verdict, 1)
        return self._read()

    def meter(self, seen: Any) -> dict[str, Any]:
        self._keep_counting()
        scheduler = self._scheduler
        assigned = sum(len(worker.processing) for worker in scheduler.workers.values())
        return self._meter.read(seen, assigned + len(scheduler.queued) + len(scheduler.unrunnable))

    def transition(self, key: Any, start: Any, finish: Any, *args: Any, **kwargs: Any) -> None:
        self._transitions += 1
        self._forgotten += finish == "forgotten"
        if (task := self._scheduler.tasks.get(key)) is None:
            return
        seconds, now = None, 0.0
        if startstops := kwargs.get("startstops"):
            seconds = max(sum(each["stop"] - each["start"] for each in startstops if each["action"] == "compute"), 0)
            now = time.time()
        self._meter.moved(*self._tally.note(task, seconds, now), seconds, str(kwargs.get("worker")))

    def log_event(self, topic: Any, msg: Any) -> None:
        if isinstance(msg, dict) and msg.get("action") == "closing-worker" and topic in self._scheduler.workers:
            self._meter.closing(topic)

    def update_graph(self, *args: Any, **kwargs: Any) -> None:
        self._submissions += 1
        self._announce()

    def add_worker(self, *args: Any, **kwargs: Any) -> None:
        self._worker_changes += 1
        self._announce()

    def remove_worker(self, scheduler: Any, worker: str, *, stimulus_id: str, **kwargs: Any) -> None:
        self._meter.departed(worker, str(stimulus_id))
        self.add_worker()

    def add_client(self, *args: Any, **kwargs: Any) -> None:
        self._announce()

    remove_client = add_client

    def _keep_counting(self) -> None:
        self._asked_at = time.time()
        if self._counting is None or self._counting.done():
            self._counting = asyncio.ensure_future(self._count_while_asked())

    def _announce(self) -> None:
        self._events += 1
        self._announced.set()
        self._announced = asyncio.Event()

    def _pause(self, seen: Any, interval: float) -> float:
        events, transitions, had_work, requests = seen
        if self._gate.waiting:
            return _SHUFFLE_INTERVAL
        if events != self._events or requests != self._requests():
            return interval / 5 if had_work else 0
        if transitions != self._transitions:
            return interval
        # The time that running tasks have taken is news too.
        return 2 * interval if any(each.counts["processing"] for each in self._tally.cohorts.values()) else float("inf")

    async def _count_while_asked(self) -> None:
        self._scheduler.add_plugin(self, name=self._name)
        try:
            await self._count_earlier_tasks()
            self._counted.set()
            while time.time() < self._asked_at + _ABANDONED_AFTER:  # noqa: ASYNC110
                await asyncio.sleep(_ABANDONED_AFTER / 10)
        finally:
            self._scheduler.plugins.pop(self._name, None)
            self._counted.clear()
            self._tally.clear()
            self._meter.interrupt()

    async def _count_earlier_tasks(self) -> None:
        """In slices, between which the scheduler goes on, and may add and forget tasks.

        No iterator survives that, so each slice skips to its place. Working from both ends halves the longest skip, and
        so does skipping keys, which lie closer together in memory than tasks do.
        """
        tasks, front, back = self._scheduler.tasks, 0, 0
        while front + back < len(tasks):
            if front <= back:
                rest, front = itertools.islice(tasks, front, None), front + _TASKS_PER_SLICE
            else:
                rest, back = itertools.islice(reversed(tasks), back, None), back + _TASKS_PER_SLICE
            for key in itertools.islice(rest, _TASKS_PER_SLICE):
                self._meter.moved(*self._tally.note(tasks[key]), None, "")
            size, forgotten = len(tasks), self._forgotten
            await asyncio.sleep(0)
            # A forgotten task may have stood at either end. New ones come last, and their transitions count them.
            front = max(front - (self._forgotten - forgotten), 0)
            back = max(back + len(tasks) - size, 0)

    def _read(self) -> dict[str, Any]:
        scheduler, requests, now = self._scheduler, self._requests(), time.time()
        busy = {address: next(iter(each.processing)) for address, each in scheduler.workers.items() if each.processing}
        # A client's comm outlasts the news that it has left.
        connected = scheduler.client_comms.keys() & scheduler.clients.keys()
        return {
            "version": [self._events, self._transitions, bool(self._tally.cohorts), requests],
            "time": now,
            "stages": self._tally.read(self._running(now), bool(self._gate.active), now),
            "clients": sum(not name.startswith("Client-worker-") for name in connected),
            "busy": list(busy),
            "pinned": [each for each, task in busy.items() if task.worker_restrictions and not task.loose_restrictions],
            "submissions": self._submissions,
            "worker_changes": self._worker_changes,
            "task_seconds": self._tally.task_seconds,
            "waiting_shuffle": self._gate.waiting,
            "requests": requests,
            "http_prefix": self._http_prefix,
        }

    def _running(self, now: float) -> Iterator[tuple[Any, float | None]]:
        for worker in self._scheduler.workers.values():
            for task, seconds in worker.executing.items():  # as of its last heartbeat
                if task.processing_on is worker:
                    yield task.key, None if task in worker.long_running else max(seconds + now - worker.last_seen, 0)

    def _requests(self) -> str:
        """What a client has asked for with `set_metadata`, as JSON. Each request is stamped when it is first seen."""
        value = self._scheduler.task_metadata.get(REQUEST_KEY)
        requests = [] if value is None else list(value[:20]) if isinstance(value, (list, tuple)) else [value]
        for request in requests:
            if isinstance(request, dict):
                request.setdefault("since", time.time())
        try:
            return json.dumps(requests, default=repr)[:4000]
        except (TypeError, ValueError, RecursionError):
            return "?"


def _find_http_prefix(scheduler: Any) -> str | None:
    for rule in scheduler.http_application.wildcard_router.rules:
        prefix, found, _ = rule.matcher.regex.pattern.partition("/api/v1")
        if found:
            return str(prefix)
    return None
