"""Chooses a P2P shuffle's workers: it waits for the pods that are on their way, and leaves out cordoned ones."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from .feature import Feature, wrapping
from .needs import BARRIER
from .spares import is_retiring
from .tally import Tally

SHUFFLE_HANDLER = "shuffle_get_or_create"
# A shuffle waits this long for the autoscaler's verdict, and a verdict lasts this long unless it is repeated.
_VERDICT_TIMEOUT = 1.0
_VERDICT_LIFETIME = 3.0


class ShuffleGate:
    """Dask assigns a shuffle's output to the workers that are there when its first transfer calls `SHUFFLE_HANDLER`."""

    def __init__(self, feature: Feature, tally: Tally, on_change: Callable[[], None]) -> None:
        # The number of the current hold, or 0. A verdict names it, so a late verdict cannot apply to the next hold.
        self.waiting = 0
        self._feature, self._scheduler, self._tally, self._on_change = feature, feature.scheduler, tally, on_change
        self._hold: asyncio.Future[None] | None = None
        self._holds = 0
        self._verdict: tuple[int, float] | None = None
        self._listened_until = self._heard_at = -math.inf

    @property
    def active(self) -> dict[Any, Any]:
        shuffles: dict[Any, Any] = getattr(self._scheduler.plugins.get("shuffle"), "active_shuffles", {})
        return shuffles

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Leaving this releases a held shuffle."""
        has_shuffles = SHUFFLE_HANDLER in self._scheduler.handlers
        with wrapping(self._feature, SHUFFLE_HANDLER, self._get_or_create) if has_shuffles else nullcontext():
            yield
        self._verdict = None

    def instruct(self, verdict: tuple[int, float] | None, listening_for: float) -> None:
        """`verdict` is a hold's number and the most seconds that it may last, or None to hold no shuffle.

        A new hold may begin only within `listening_for` seconds, while the autoscaler is there to judge it.
        """
        self._verdict, self._heard_at = verdict, time.time()
        self._listened_until = self._heard_at + listening_for

    async def _get_or_create(self, proceed: Callable[[], Awaitable[Any]], arguments: dict[str, Any]) -> Any:
        spec = getattr(arguments.get("spec"), "data", arguments.get("spec"))  # until 2024, sent in place of the ID
        shuffle_id = arguments.get("shuffle_id", getattr(spec, "id", None))
        if shuffle_id in self.active:
            return await proceed()
        if self._verdict and time.time() < self._listened_until:
            await self._wait(arguments.get("key"), arguments.get("worker"))
        with self._without_cordoned_workers(f"{BARRIER}-{shuffle_id}"):
            return await proceed()

    @contextmanager
    def _without_cordoned_workers(self, barrier_key: str) -> Iterator[None]:
        """Dask would pin outputs to a cordoned worker too, where they wait until it has finished its tasks and gone.

        It chooses among the workers to which the barrier task is restricted. Its handler never yields, so nothing else
        sees that restriction.
        """
        barrier, workers = self._scheduler.tasks.get(barrier_key), self._scheduler.workers
        uncordoned = {address for address, worker in workers.items() if not is_retiring(worker)}
        if barrier is None or barrier.worker_restrictions or len(uncordoned) == len(workers):
            yield
            return
        unrestricted, barrier.worker_restrictions = barrier.worker_restrictions, uncordoned
        try:
            yield
        finally:
            barrier.worker_restrictions = unrestricted

    async def _wait(self, key: Any, address: Any) -> None:
        cohort, worker = self._tally.cohort_of(key), self._scheduler.workers.get(address)
        if cohort:
            # The hold will count in the transfer's duration, so take its time before the hold as the estimate.
            if cohort.timing.seconds is None and worker:
                cohort.timing.seconds = worker.executing.get(self._scheduler.tasks[key], 0.0)
            cohort.held_until = math.inf
        if self._hold is None or self._hold.done():
            self._hold = asyncio.ensure_future(self._await_release())
        await asyncio.shield(self._hold)
        if cohort:
            cohort.held_until = time.time()

    async def _await_release(self) -> None:
        self._holds += 1
        self.waiting, began = self._holds, time.time()
        self._on_change()
        while self._verdict and time.time() < self._release_time(*self._verdict, began):  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        self.waiting = 0
        self._on_change()

    def _release_time(self, judged_hold: int, seconds: float, began: float) -> float:
        if judged_hold != self.waiting:
            return began + _VERDICT_TIMEOUT
        return min(began + seconds, self._heard_at + _VERDICT_LIFETIME)
