"""Both transports against real schedulers, from the oldest release that we support to the newest.

Clients of one release cannot speak to schedulers of another, so the work is put there by a script.
"""

import os
import sys
from contextlib import aclosing
from dataclasses import replace

import anyio
import pytest

from dask_autoscaler.model.snapshot import Transport
from dask_autoscaler.scheduler.client import SchedulerClient
from dask_autoscaler.scheduler.endpoint import Endpoint
from dask_autoscaler.scheduler.errors import SchedulerError
from dask_sandbox.processes import free_port, running
from harness.specs import ROOT, ROUTES, THRIFT, other_release
from harness.waiting import PATIENCE

pytestmark = pytest.mark.anyio
WITH_API = {ROUTES: repr([f"distributed.http.scheduler.{route}" for route in ("json", "api")])}
WORK = """
import os, sys, time
from distributed import Client

def wait(path):
    while not os.path.exists(path):
        time.sleep(0.05)

client = Client(sys.argv[1])
client.wait_for_workers(3)
addresses = sorted(client.nthreads())
results = [client.scatter(os.urandom(1000), workers=[address]) for address in addresses]
task = client.submit(wait, sys.argv[2], workers=addresses[:1], allow_other_workers=True)
hopeless = client.submit(abs, -1, resources={"GPU": 2})
time.sleep(600)
"""


@pytest.fixture(params=["2024.1.0", "2025.1.0", "installed"])
def start(request, tmp_path):
    """Three workers with a result each; the first runs a task until `opened` exists."""
    older = {} if request.param == "installed" else {"PYTHONPATH": str(other_release(f"distributed-{request.param}"))}

    def start(env, host="127.0.0.1"):
        endpoint = Endpoint(host, free_port(), free_port(), "/dask")
        serve = [ROOT / "tests/support/dask_processes.py", endpoint.host, endpoint.rpc_port, endpoint.http_port]
        work = ["-c", WORK, endpoint.authority(endpoint.rpc_port), tmp_path / "opened"]
        for arguments in (serve, work):
            process = running(
                [sys.executable, *map(str, arguments)], tmp_path / "dask.log", os.environ | THRIFT | older | env
            )
            process.__enter__()
            request.addfinalizer(lambda process=process: process.__exit__(None, None, None))
        return endpoint

    yield start
    print((tmp_path / "dask.log").read_text()[-3000:])


async def survey_when(client, reached):
    with anyio.fail_after(PATIENCE):
        while True:
            try:
                if reached(survey := await client.snapshot(survey=True)):
                    return survey
            except SchedulerError:
                pass
            await anyio.sleep(0.1)


def at_work(survey):
    return sum(each.running for each in survey.workers) == 1 and sum(each.results for each in survey.workers) == 3


async def test_a_drain_by_rpc(start, tmp_path):
    async with aclosing(SchedulerClient(start({}))) as client:
        await survey_when(client, at_work)
        survey = await survey_when(client, lambda each: each.transport is Transport.RPC)
        busy, second, last = sorted(each.address for each in survey.workers)
        assert (survey.busy, survey.ranking[-1], len(survey.ranking)) == (True, busy, 3)
        load = await client.load(5, survey)
        assert sorted((each.tasks, *each.resources.items()) for each in load.demands) == [(1,), (1, ("GPU", 2))]
        assert (load.clients, load.busy_workers) == (1, {busy})

        assert await client.cordon([busy], PATIENCE) == {busy}
        (cordoned,) = (each for each in (await client.snapshot(survey=True)).workers if each.cordoned)
        assert (cordoned.address, cordoned.assigned) == (busy, 1)
        (tmp_path / "opened").touch()
        await survey_when(client, lambda each: not any(worker.busy for worker in each.workers))

        assert await client.retire([busy, second], PATIENCE) == {busy, second}
        assert client.retirement_transport is Transport.RPC
        await survey_when(client, lambda each: [worker.results for worker in each.workers] == [4])
        assert await client.retire([last], PATIENCE) == set()  # it has the only copies
        await client.expel([last])
        assert (await client.snapshot()).workers == ()


@pytest.mark.parametrize("start", ["installed"], indirect=True)
async def test_ipv6(start):
    async with aclosing(SchedulerClient(start(WITH_API, host="::1"))) as client:
        idle = next(each for each in (await survey_when(client, at_work)).workers if not each.busy)
        assert idle.host == "::1"
        assert await client.retire([idle.address], PATIENCE) == {idle.address}
        assert client.retirement_transport is Transport.HTTP


async def test_a_drain_by_http_alone(start):
    async with aclosing(SchedulerClient(replace(start(WITH_API), rpc_port=free_port()))) as client:
        survey = await survey_when(client, at_work)
        busy, *idle = sorted(each.address for each in survey.workers)
        assert (survey.transport, survey.busy, survey.ranking) == (Transport.HTTP, True, None)
        assert (await client.load(5, survey)).demands

        (chosen,) = await client.retire(1, PATIENCE)
        idle.remove(chosen)
        assert await client.retire(idle, PATIENCE) == set(idle)
        assert client.retirement_transport is Transport.HTTP
        await survey_when(client, lambda each: [(w.address, w.results) for w in each.workers] == [(busy, 3)])
