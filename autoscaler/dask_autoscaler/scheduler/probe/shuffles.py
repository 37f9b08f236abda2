"""Holds the start of a P2P shuffle for pods that are on their way. It is all that the probe changes in scheduling."""

from __future__ import annotations

import asyncio
import functools
import math
import time
from collections.abc import Callable
from typing import Any

from dask_autoscaler.scheduler.probe.tally import Tally

_SHUFFLE_HANDLER = "shuffle_get_or_create"
# A shuffle waits this long for the autoscaler's verdict, and a verdict lasts this long unless it is repeated.
_VERDICT_TIMEOUT = 1.0
_VERDICT_LIFETIME = 3.0


class ShuffleGate:
    """A shuffle's output goes to the workers that are there at its first transfer, which calls this handler."""

    def __init__(self, scheduler: Any, tally: Tally, on_waiting: Callable[[], None]) -> None:
        # Numbers each hold, so that a verdict cannot be taken for another's. 0 while no shuffle waits.
        self.waiting = 0
        self._scheduler, self._tally, self._on_waiting = scheduler, tally, on_waiting
        self._hold: asyncio.Future[None] | None = None
        self._holds = 0
        self._verdict: tuple[int, float] | None = None
        self._listened_until = self._heard_at = -math.inf
        self._inner = scheduler.handlers.get(_SHUFFLE_HANDLER)
        if self._inner:
            scheduler.handlers[_SHUFFLE_HANDLER] = functools.wraps(self._inner)(self._wrapper())

    @property
    def active(self) -> dict[Any, Any]:
        shuffles: dict[Any, Any] = getattr(self._scheduler.plugins.get("shuffle"), "active_shuffles", {})
        return shuffles

    def instruct(self, verdict: tuple[int, float] | None, listening_for: float) -> None:
        """None holds nothing. Otherwise: the hold that it is for, and the most seconds that this may last."""
        self._verdict, self._heard_at = verdict, time.time()
        self._listened_until = self._heard_at + listening_for

    def _wrapper(self) -> Callable[..., Any]:
        async def get_or_create(**arguments: Any) -> Any:
            spec = getattr(arguments.get("spec"), "data", arguments.get("spec"))  # until 2024, in place of the ID
            begun = arguments.get("shuffle_id", getattr(spec, "id", None)) in self.active
            if not begun and self._verdict and time.time() < self._listened_until:
                await self._wait(arguments.get("key"), arguments.get("worker"))
            return self._inner(**arguments)

        return get_or_create

    async def _wait(self, key: Any, address: Any) -> None:
        cohort, worker = self._tally.cohort_of(key), self._scheduler.workers.get(address)
        if cohort:
            if cohort.seconds is None and worker:
                cohort.seconds = worker.executing.get(self._scheduler.tasks[key], 0.0)
            cohort.held_until = math.inf
        if self._hold is None or self._hold.done():
            self._hold = asyncio.ensure_future(self._await_release())
        await asyncio.shield(self._hold)
        if cohort:
            cohort.held_until = time.time()

    async def _await_release(self) -> None:
        self._holds += 1
        self.waiting, began = self._holds, time.time()
        self._on_waiting()
        while self._verdict and time.time() < self._release_time(self._verdict, began):  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        self.waiting = 0
        self._on_waiting()

    def _release_time(self, verdict: tuple[int, float], began: float) -> float:
        if verdict[0] != self.waiting:
            return began + _VERDICT_TIMEOUT
        return min(began + verdict[1], self._heard_at + _VERDICT_LIFETIME)
