"""What we add to the CPU time of a scheduler's process, which is Dask's bottleneck.

The scheduler and its workers are processes of their own. Our side is a real `Monitor`, which asks for all that the
operator would for an autoscaled group on spot nodes. A cluster with it and one without run side by side,
so that whatever slows the machine slows both.
"""

import asyncio
import os
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path

import anyio
import psutil
from distributed import Client

from benchmarks.stage import Figures
from dask_autoscaler.runtime.metrics import Series
from dask_autoscaler.scheduler.calls import ProbeConfig, Site
from dask_autoscaler.scheduler.isolation import Orders
from dask_autoscaler.scheduler.monitor import Monitor
from dask_autoscaler.scheduler.transport import Endpoint
from dask_sandbox.processes import free_port, running

TASKS, RESULTS, WORKERS = 100_000, 20_000, 2
IDLE_SECONDS = 60
_MEMORY = 4 * 10**9


def overhead() -> dict[str, Figures]:
    busy, idle = (asyncio.run(_without_and_with_us(each)) for each in (_cpu_for_tiny_tasks, _cpu_while_results_sit))
    return {
        column: {
            f"scheduler's CPU seconds for {TASKS:,} tiny tasks": busy[index],
            f"% of a core while {RESULTS:,} results sit on spot workers": idle[index],
            "of which ours": idle[index] - idle[0],
        }
        for index, column in enumerate(("Dask alone", "with us"))
    }


async def _without_and_with_us(measure: Callable[[Client, psutil.Process], Awaitable[float]]) -> Sequence[float]:
    async with _cluster(with_us=False) as alone, _cluster(with_us=True) as ours:
        return await asyncio.gather(measure(*alone), measure(*ours))


async def _cpu_for_tiny_tasks(client: Client, scheduler: psutil.Process) -> float:
    """From their submission until the scheduler has forgotten them."""
    began = _cpu_seconds(scheduler)
    keys = [("tiny", number) for number in range(TASKS)]
    graph = {key: (abs, key[1]) for key in keys} | {"count": (len, keys)}
    assert await client.get(graph, "count", sync=False) == TASKS
    while await client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)):  # noqa: ASYNC110
        await asyncio.sleep(0.5)
    return _cpu_seconds(scheduler) - began


async def _cpu_while_results_sit(client: Client, scheduler: psutil.Process) -> float:
    """Scattered data cannot be computed again, so with us each result has a backup."""
    results = await client.scatter(list(range(RESULTS)))
    copies, before = 0, -1
    while copies != before:
        await asyncio.sleep(10)
        counted = await client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.replicated_tasks))
        before, copies = copies, counted
    began, cpu = time.monotonic(), _cpu_seconds(scheduler)
    await asyncio.sleep(IDLE_SECONDS)
    share = (_cpu_seconds(scheduler) - cpu) / (time.monotonic() - began)
    assert all(each.status == "finished" for each in results)
    return 100 * share


@asynccontextmanager
async def _cluster(with_us: bool) -> AsyncIterator[tuple[Client, psutil.Process]]:
    port = free_port()
    address, dask = f"tcp://127.0.0.1:{port}", [sys.executable, "-m", "dask"]
    loopback = ["--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"]
    with ExitStack() as stack:
        logs = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        command = [*dask, "scheduler", f"--port={port}", *loopback]
        scheduler = stack.enter_context(running(command, logs / "scheduler.log", dict(os.environ)))
        for number in range(WORKERS):
            command = [*dask, "worker", address, "--nthreads=4", "--no-nanny", f"--memory-limit={_MEMORY}", *loopback]
            stack.enter_context(running(command, logs / f"worker-{number}.log", dict(os.environ)))
        async with (
            Client(address, asynchronous=True, set_as_default=False, timeout=120) as client,
            anyio.create_task_group() as tasks,
        ):
            await client.wait_for_workers(WORKERS)
            if with_us:
                monitor = Monitor(Series("benchmarks", "overhead"), time.time, lambda: None, lambda: None)
                sites = {worker: Site(worker, worker, is_preemptible=True) for worker in await client.nthreads()}
                orders = Orders("workers", _MEMORY, dict.fromkeys(sites, _MEMORY), ordinary=_MEMORY)
                monitor.configure(ProbeConfig(load=True, steals=True, sites=sites, orders=(orders,)))
                tasks.start_soon(monitor.follow, Endpoint("127.0.0.1", port))
                while monitor.view.load is None:  # noqa: ASYNC110
                    await asyncio.sleep(0.1)
            yield client, psutil.Process(scheduler.pid)
            tasks.cancel_scope.cancel()


def _cpu_seconds(process: psutil.Process) -> float:
    return float(sum(process.cpu_times()[:2]))
