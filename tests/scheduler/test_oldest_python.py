"""The probe in a scheduler with the oldest Python and the oldest Dask that the docs name."""

import os
import re
from contextlib import aclosing, suppress

import anyio
import pytest

from dask_autoscaler.scheduler.calls import ProbeConfig, Site
from dask_autoscaler.scheduler.client import SchedulerClient
from dask_autoscaler.scheduler.isolation import Orders
from dask_autoscaler.scheduler.snapshot import SchedulerView
from dask_autoscaler.scheduler.transport import Endpoint, SchedulerError
from dask_sandbox.processes import free_port, running
from harness.specs import LOW_IDLE_CPU, ROOT, other_release
from harness.waiting import PATIENCE

pytestmark = pytest.mark.anyio
OLDEST_PYTHON = "3.9"
# It calls each handler that the probe wraps, once the probe is there.
CLUSTER = """
import asyncio, sys
import dask.array
from distributed import Client, Scheduler, Worker

async def main(port, where=dict(host="127.0.0.1", dashboard=False, dashboard_address="127.0.0.1:0")):
    async with Scheduler(port=port, **where) as scheduler, Client(scheduler.address, asynchronous=True) as client:
        while "is_rootish" not in vars(scheduler):
            await asyncio.sleep(0.05)
        first, second = [await Worker(scheduler.address, nthreads=1, **where) for _ in range(2)]
        data = [await client.scatter(number, direct=bool(number)) for number in range(2)]
        while not all(len(scheduler.tasks[each.key].who_has) == 2 for each in data):
            await asyncio.sleep(0.05)
        with dask.config.set({"array.chunk-size": "64B"}):
            shuffled = dask.array.ones((4, 4), chunks=(1, 4)).rechunk((4, 1), method="p2p")
            assert await client.compute(shuffled.sum()) == 16
        await client.restart(wait_for_workers=False)
        assert [event["action"] for _, event in scheduler.get_events("dask-autoscaler")] == ["add-probe"]

asyncio.run(main(int(sys.argv[1])))
"""


def test_the_docs_name_that_python():
    assert re.search(r"Python (\d\.\d+)", (ROOT / "docs/reference/probe.md").read_text())[1] == OLDEST_PYTHON


async def test_workers_join_and_work_beside_every_part_of_the_probe(tmp_path):
    endpoint, log, workers = Endpoint("127.0.0.1", free_port()), tmp_path / "cluster.log", []
    command = [other_release(f"python-{OLDEST_PYTHON}") / "bin/python", "-c", CLUSTER, str(endpoint.rpc_port)]
    with running(command, log, os.environ | LOW_IDLE_CPU) as cluster, anyio.move_on_after(PATIENCE):
        async with aclosing(SchedulerClient(endpoint)) as client:
            while cluster.poll() is None:
                orders, sites = Orders("g", 1, dict.fromkeys(workers, 1)), {each: Site(each, each) for each in workers}
                config = ProbeConfig(load=True, steals=True, orders=(orders,), sites=sites)
                with suppress(SchedulerError):  # before it listens, and once it has closed
                    workers = [each.address for each in (await client.snapshot(True, config)).workers]
                    await client.load(config, 0.01, SchedulerView)
                await anyio.sleep(0.05)
    assert cluster.returncode == 0, log.read_text()[-3000:]
