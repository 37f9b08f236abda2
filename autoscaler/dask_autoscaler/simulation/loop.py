"""Simulated time: a queue of things that will happen, and coroutines that sleep in it."""

import heapq
import inspect
import itertools
import math
import types
from collections.abc import Callable, Coroutine, Generator
from contextlib import suppress
from functools import partial

Job = Coroutine[float, None, None]


@types.coroutine
def sleep(seconds: float) -> Generator[float, None, None]:
    """The only thing that a simulated coroutine may wait on."""
    yield seconds


class Timeline:
    """Things that are due at the same time happen in the order in which they were scheduled."""

    def __init__(self, now: float) -> None:
        self.now = now
        self._due: list[tuple[float, int, Callable[[], object]]] = []
        self._order = itertools.count()

    def clock(self) -> float:
        return self.now

    def after(self, seconds: float, happen: Callable[[], object]) -> None:
        if seconds < math.inf:
            heapq.heappush(self._due, (self.now + max(seconds, 0), next(self._order), happen))

    def spawn(self, job: Job) -> None:
        """Closing the coroutine ends it where it sleeps, as SIGKILL would."""
        if inspect.getcoroutinestate(job) != inspect.CORO_CLOSED:
            with suppress(StopIteration):
                self.after(job.send(None), partial(self.spawn, job))

    def run(self, seconds: float, until: Callable[[], object] = lambda: False) -> None:
        end = self.now + seconds
        while self._due and self._due[0][0] <= end:
            self.now, _, happen = heapq.heappop(self._due)
            happen()
            if until():
                return
        self.now = end
