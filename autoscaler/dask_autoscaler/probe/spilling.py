"""Keeps spilled results readable on a worker that can spill nothing more.

To read a result back, Dask spills others in its place. That fails at the `max-spill` that the operator sets, on a full
disk, or for a result that cannot be pickled. The error then goes to the reader, though the result was read: the task
that needed it fails, a drain cannot copy it, or the client that asked for it waits for ever.
"""

from __future__ import annotations

import asyncio
import contextlib
from typing import Any

from .exits import WorkerExit
from .feature import Feature
from .remote import pickled_function, run_at

# It runs on a worker. The change is to that worker's own buffer, and making it twice does no harm.
_GUARD_SOURCE = """
def guard_reads(dask_worker):
    from distributed.spill import MaxSpillExceeded, PickleError, SpillBuffer

    data = dask_worker.data

    def slow_to_fast(key):
        try:
            return type(data).slow_to_fast(data, key)
        except (MaxSpillExceeded, OSError, PickleError):
            return data.fast[key] if key in data.fast else data.slow[key]

    if isinstance(data, SpillBuffer):
        data.slow_to_fast = slow_to_fast
"""


class SpilledReads(Feature):
    """Sends each worker the guard once."""

    def __init__(self, scheduler: Any) -> None:
        super().__init__(scheduler)
        # By address. A call has no timeout, since it lasts until its worker has set up its plugins or has left.
        self._calls: dict[str, asyncio.Future[None]] = {}

    def start(self) -> None:
        self.on_stop.callback(self._cancel_calls)
        for address in self.scheduler.workers:
            self.add_worker(self.scheduler, address)

    def add_worker(self, scheduler: Any, worker: str) -> None:
        self._calls[worker] = asyncio.ensure_future(self._send_guard(worker))

    def worker_left(self, record: WorkerExit) -> None:
        if call := self._calls.pop(record.address, None):
            call.cancel()

    def _cancel_calls(self) -> None:
        while self._calls:
            self._calls.popitem()[1].cancel()

    async def _send_guard(self, address: str) -> None:
        with contextlib.suppress(Exception):  # the worker has gone, or does not take `run`
            await run_at(self.scheduler, address, pickled_function(_GUARD_SOURCE, "guard_reads"))
