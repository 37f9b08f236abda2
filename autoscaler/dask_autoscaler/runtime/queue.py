"""How work is run: a queue of reconciles, and a few requests at a time within one.

The queue is as in controller-runtime: one reconcile at a time for each key, and retries with backoff.
"""

import asyncio
import bisect
import heapq
import logging
import math
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, NoReturn, TypeVar

import anyio
from anyio.abc import TaskGroup

from dask_autoscaler.clock import Clock
from dask_autoscaler.kube.objects import Key

logger = logging.getLogger(__name__)

FIRST_BACKOFF = 0.05
LONGEST_BACKOFF = 30.0
# Above this rate of reconciles, debounce delays grow in proportion to the rate, by up to the factor below.
CALM_RUNS_PER_SECOND = 3
MAX_DEBOUNCE_FACTOR = 10


class Result(NamedTuple):
    """What a successful reconcile returns. To combine several results, take their `min`."""

    # The wall-clock time at which to reconcile again, even if nothing changes.
    requeue_at: float


DONE = Result(math.inf)

Reconcile = Callable[[Key], Awaitable[Result]]


class TransientError(Exception):
    """A failure of a service that we depend on, and not a bug. It is logged without a traceback, and retried."""

    @property
    def routine(self) -> bool:
        """Whether the error is expected in normal operation, like a write conflict, and so is logged at debug level."""
        return False


class RetryLater(Exception):
    """The reconcile could not finish, and has put the reason in a condition. It is retried without being logged."""


class WorkQueue:
    """A key that is added during its reconcile is reconciled again. Exceptions are logged and retried, never raised."""

    def __init__(self, subject: str, clock: Clock = time.time, at_once: int = 8) -> None:
        self._subject, self._clock, self._at_once = subject, clock, at_once
        self._due: dict[Key, float] = {}
        self._timers: list[tuple[float, Key]] = []
        # Namespaces take turns, so that one tenant's burst does not starve the others.
        self._ready: dict[str, dict[Key, None]] = {}
        self._running: set[Key] = set()
        self._again: set[Key] = set()
        self._failures: dict[Key, int] = {}
        self._alarm = Alarm()
        self._started: deque[float] = deque(maxlen=CALM_RUNS_PER_SECOND * MAX_DEBOUNCE_FACTOR)

    def add(self, key: Key, after: float = 0) -> None:
        """Reconcile `key` within `after` seconds. If it is already queued, the earlier of the two times applies."""
        due = anyio.current_time() + max(after, 0)
        if due < self._due.get(key, math.inf):
            self._due[key] = due
            heapq.heappush(self._timers, (due, key))
            self._alarm.ring_within(after)

    def debounce(self, key: Key, delay: float) -> None:
        """Reconcile `key` after `delay`, or later if the queue is busy, so that one reconcile covers more changes."""
        runs_in_last_second = len(self._started) - bisect.bisect(self._started, anyio.current_time() - 1)
        factor = min(max(runs_in_last_second / CALM_RUNS_PER_SECOND, 1), MAX_DEBOUNCE_FACTOR)
        self.add(key, delay * factor)

    @contextmanager
    def slot_released(self) -> Iterator[None]:
        """Free the caller's concurrency slot while it waits, so that a slow scheduler does not hold up other keys."""
        self._at_once += 1
        if self._ready:
            self._alarm.ring_within(0)
        try:
            yield
        finally:
            self._at_once -= 1

    async def run(self, reconcile: Reconcile) -> NoReturn:
        async with anyio.create_task_group() as tasks:
            while True:
                self._promote_due()
                self._start_ready(tasks, reconcile)
                if self._timers:
                    self._alarm.ring_within(self._timers[0][0] - anyio.current_time())
                await self._alarm.wait()
        raise AssertionError("unreachable")

    def _promote_due(self) -> None:
        now = anyio.current_time()
        while self._timers and self._timers[0][0] <= now:
            due, key = heapq.heappop(self._timers)
            if self._due.get(key) != due:
                continue
            if key in self._running:
                self._again.add(key)
            else:
                self._ready.setdefault(key.namespace, {})[key] = None
        # Superseded timers would otherwise pile up behind a distant deadline.
        if len(self._timers) > 4 * len(self._due) + 100:
            self._timers = sorted((due, key) for key, due in self._due.items() if due > now)

    def _start_ready(self, tasks: TaskGroup, reconcile: Reconcile) -> None:
        while self._ready and len(self._running) < self._at_once:
            namespace = next(iter(self._ready))
            keys = self._ready.pop(namespace)
            key = next(iter(keys))
            del keys[key], self._due[key]
            if keys:
                self._ready[namespace] = keys
            self._running.add(key)
            self._started.append(anyio.current_time())
            tasks.start_soon(self._run_one, key, reconcile)

    async def _run_one(self, key: Key, reconcile: Reconcile) -> None:
        try:
            after = max((await reconcile(key)).requeue_at - self._clock(), 0.01)
            self._failures.pop(key, None)
        except Exception as error:
            after = self._back_off(key, error)
        self._running.remove(key)
        if key in self._again:
            self._again.remove(key)
            self._ready.setdefault(key.namespace, {})[key] = None
        else:
            self.add(key, after)
        if self._ready:
            self._alarm.ring_within(0)

    def _back_off(self, key: Key, error: Exception) -> float:
        failures = self._failures[key] = self._failures.get(key, 0) + 1
        if isinstance(error, TransientError):
            logger.log(logging.DEBUG if error.routine else logging.WARNING, "%s %s: %s", self._subject, key, error)
        elif isinstance(error, RetryLater):
            failures += 4  # start with a longer backoff, because the cause will not clear in milliseconds
        else:
            logger.error("%s %s: unexpected failure", self._subject, key, exc_info=error)
        return min(FIRST_BACKOFF * 2.0 ** min(failures - 1, 20), LONGEST_BACKOFF)


class Alarm:
    """A sleep that other tasks can end early.

    One task calls `wait`. Any task may call `ring_within` to end that wait sooner, even before it has begun.

    This uses the event loop's own timer, because ending a sleep through a cancel scope costs several times the CPU.
    """

    def __init__(self) -> None:
        self._due = self._earliest = math.inf
        self._rung = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None

    def ring_within(self, seconds: float) -> None:
        due = asyncio.get_running_loop().time() + seconds
        if due < self._due:
            self._due = due
            self._set_timer()

    async def wait(self, at_least: float = 0) -> None:
        self._earliest = asyncio.get_running_loop().time() + at_least
        self._set_timer()
        try:
            await self._rung.wait()
        finally:
            self._due = self._earliest = math.inf
            self._set_timer()
            self._rung.clear()

    def _set_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        rings_at = max(self._due, self._earliest)
        self._timer = asyncio.get_running_loop().call_at(rings_at, self._rung.set) if rings_at < math.inf else None


Item = TypeVar("Item")

# Half of the connections to the API server, so that one large group cannot starve the others.
REQUESTS_AT_ONCE = 4


async def for_each(items: Iterable[Item], act: Callable[[Item], Awaitable[object]]) -> None:
    """Call `act` on each item. After a failure no new call starts, and the error is raised when the others end.

    A plain task group would cancel the calls in flight, and we would not know whether their writes took effect.
    """
    remaining = list(items)[::-1]
    failures: list[Exception] = []

    async def work() -> None:
        try:
            while remaining and not failures:
                await act(remaining.pop())
        except Exception as error:
            failures.append(error)

    if remaining:
        async with anyio.create_task_group() as tasks:
            for _ in range(min(REQUESTS_AT_ONCE, len(remaining))):
                tasks.start_soon(work)
    if failures:
        raise failures[0]
