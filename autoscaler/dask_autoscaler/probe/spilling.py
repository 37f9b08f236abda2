"""Keeps spilled results readable on a worker that has reached its `max-spill`, which the operator sets.

To read a result back, Dask spills others in its place. If there is no room for those, the error goes to the reader,
though the result was read: the task that needed it fails, or the client that asked for it waits for ever.
"""

from __future__ import annotations

import asyncio
import contextlib
from typing import Any

from distributed.core import rpc

from .exits import WorkerExit
from .feature import Feature
from .remote import pickled_function

# It runs on a worker. The change is to that worker's own buffer, and making it twice does no harm.
_GUARD_SOURCE = """
def guard_reads(dask_worker):
    from distributed.spill import MaxSpillExceeded, SpillBuffer

    data = dask_worker.data

    def slow_to_fast(key):
        try:
            return type(data).slow_to_fast(data, key)
        except MaxSpillExceeded:
            return data.fast[key] if key in data.fast else data.slow[key]

    if dask_worker.memory_manager.max_spill and isinstance(data, SpillBuffer):
        data.slow_to_fast = slow_to_fast
"""


class SpilledReads(Feature):
    """Sends each worker the guard once. Only the worker knows whether it has a `max-spill`."""

    def __init__(self, scheduler: Any) -> None:
        super().__init__(scheduler)
        # By address. A call lasts until its worker has set up its plugins.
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
            async with rpc(address, connection_args=self.scheduler.connection_args) as worker:
                await worker.run(function=pickled_function(_GUARD_SOURCE, "guard_reads"))
