"""What the probe costs a scheduler that has many tasks."""

import asyncio
import gc
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from functools import partial
from typing import Any

import anyio.lowlevel
from distributed import Client, Scheduler
from distributed import Worker as DaskWorker

from benchmarks.stage import Figures
from dask_autoscaler.drain.drainer import DRAINING_INTERVAL
from dask_autoscaler.scheduler.calls import ProbeConfig
from dask_autoscaler.scheduler.client import SchedulerClient
from dask_autoscaler.scheduler.snapshot import SchedulerView
from dask_autoscaler.scheduler.transport import Endpoint

_LOOPBACK: dict[str, Any] = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "dashboard": False}


def probe_cost() -> dict[str, Figures]:
    return {str(tasks): asyncio.run(_measure(tasks)) for tasks in (100_000, 1_000_000)}


async def _measure(tasks: int) -> Figures:
    """The scheduler, one worker and our client share this process, so each figure is an upper bound."""
    logging.disable(logging.WARNING)
    async with (
        Scheduler(port=0, **_LOOPBACK) as scheduler,
        DaskWorker(scheduler.address, nthreads=1, **_LOOPBACK),
        Client(scheduler.address, asynchronous=True) as client,
        aclosing(SchedulerClient(Endpoint("127.0.0.1", scheduler.port))) as ours,
    ):
        await anyio.lowlevel.checkpoint()  # its first use imports its backend, which is the reader's cost
        gc.disable()  # its pauses are the scheduler's own, and far longer than ours
        began = time.process_time()
        held = client.map(abs, range(tasks), resources={"GPU": 1}, batch_size=50_000)
        while len(scheduler.unrunnable) < len(held):  # noqa: ASYNC110
            await asyncio.sleep(0.5)
        submitting = time.process_time() - began

        read = partial(ours.load, ProbeConfig(load=True), 0.5, SchedulerView)
        began, trickle = time.process_time(), asyncio.ensure_future(_come_and_go(client))
        first = await _longest_block(read)
        counting = time.process_time() - began
        trickle.cancel()
        assert max(stage.ready for stage in (await read()).stages) == tasks
        figures = {
            "longest block while first counting, ms": first * 1000,
            "longest block of a reading, ms": 1000 * max([await _longest_block(read) for _ in range(20)]),
            "first counting, % of the CPU that submitting took": 100 * counting / submitting,
            "a waiting drain, % of a core": 100
            * await _cpu_of(partial(ours.snapshot, detailed=True))
            / DRAINING_INTERVAL,
        }
        gc.enable()
        return figures


async def _come_and_go(client: Client) -> None:
    """Keeps changing the scheduler's tasks, so that the first count has to find its position again after each slice."""
    while True:
        await client.submit(round, 1, pure=False)


async def _longest_block(act: Callable[[], Awaitable[object]]) -> float:
    acting, longest = asyncio.ensure_future(act()), 0.0
    while not acting.done():
        began = time.perf_counter()
        await asyncio.sleep(0)
        longest = max(longest, time.perf_counter() - began)
    acting.result()
    return longest


async def _cpu_of(act: Callable[[], Awaitable[object]], times: int = 50) -> float:
    began = time.process_time()
    for _ in range(times):
        await act()
    return (time.process_time() - began) / times
