"""What 50 preStop hooks at once cost a scheduler with 500 workers.

The scheduler is real. Its workers are copies of one real worker's record, cordoned and busy, so that the hooks keep
polling. The figure is the CPU time of the scheduler's thread.
"""

import asyncio
import copy
import threading
import time

from distributed import Scheduler, Worker
from distributed.core import Status

from benchmarks.stage import Figures
from dask_autoscaler.scheduler.client import SchedulerClient
from dask_autoscaler.scheduler.transport import Endpoint
from dask_operator.manifests.prestop_script import DRAINS_KEY, LeavingPod, SchedulerConnection, hand_over

WORKERS, HOOKS, SECONDS = 500, 50, 20


def hook_cost() -> dict[str, Figures]:
    return {"with an operator": asyncio.run(_measure(True)), "alone": asyncio.run(_measure(False))}


async def _measure(has_operator: bool) -> Figures:
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "dashboard": False}
    async with Scheduler(port=0, **loopback) as scheduler, Worker(scheduler.address, **loopback) as real:  # type: ignore[arg-type]
        await real.heartbeat()
        ours = SchedulerClient(Endpoint("127.0.0.1", scheduler.port))
        await ours.snapshot()  # installs the probe
        hosts = [f"127.1.{number // 250}.{number % 250 + 1}" for number in range(WORKERS)]
        copies = {f"tcp://{host}:1": copy.copy(scheduler.workers[real.address]) for host in hosts}
        for address, each in copies.items():
            each.address, each.status = address, Status.closing_gracefully
            each.metrics = each.metrics | {"task_counts": {"executing": 1}}
        scheduler.workers.update(copies)

        def run_hook(host: str) -> None:
            connection = SchedulerConnection(scheduler.address, [], [])
            hand_over(LeavingPod(connection, host, ""), seconds=600)

        hooks = [threading.Thread(target=run_hook, args=(host,)) for host in hosts[:HOOKS]]
        began, cpu = time.monotonic(), time.thread_time()
        for hook in hooks:
            hook.start()
        while time.monotonic() < began + SECONDS:
            for each in copies.values():
                each.last_seen = time.time()
            scheduler.task_metadata[DRAINS_KEY] = dict.fromkeys(copies, time.time()) if has_operator else {}
            await asyncio.sleep(1)
        share, polling = (time.thread_time() - cpu) / (time.monotonic() - began), sum(each.is_alive() for each in hooks)
        for address in copies:
            del scheduler.workers[address]
        await asyncio.gather(*(asyncio.to_thread(hook.join) for hook in hooks), ours.aclose())
    return {"hooks still polling at the end": polling, "share of the scheduler's time": share}
