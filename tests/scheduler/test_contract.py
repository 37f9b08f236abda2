"""Both transports against real schedulers, from the oldest release that we support to the newest.

Clients of one release cannot speak to schedulers of another, so the work is put there by a script.
"""

import os
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import partial

import anyio
import pytest

from dask_autoscaler.pods import WorkerPod
from dask_autoscaler.scheduler.calls import Action, Call, ProbeConfig
from dask_autoscaler.scheduler.client import SchedulerClient
from dask_autoscaler.scheduler.load import ShuffleVerdict
from dask_autoscaler.scheduler.snapshot import SchedulerView, Transport, Worker
from dask_autoscaler.scheduler.transport import Endpoint, SchedulerError
from dask_sandbox.processes import free_port, kill_tree
from harness.specs import LOW_IDLE_CPU, ROOT, ROUTES, other_release
from harness.waiting import PATIENCE
from tests.support.forking import DASK_MODULES, fork
from tests.support.marks import in_soak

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
while "stream" in sys.argv:
    client.gather(client.map(time.sleep, [0.01] * 50, pure=False))
if "shuffle" in sys.argv:
    import dask.array
    wait(sys.argv[2])
    with dask.config.set({"array.chunk-size": "64B"}):
        assert dask.array.ones((8, 8), chunks=(1, 8)).rechunk((8, 1), method="p2p").sum().compute() == 64
    client.set_metadata("dask-autoscaler", {"pods": 7})
time.sleep(600)
"""


@pytest.fixture(params=["2024.1.0", in_soak("2025.1.0"), "installed"])
def start(request, tmp_path):
    """Three workers with a result each; the first runs a task until `opened` exists."""
    older = {} if request.param == "installed" else {"PYTHONPATH": str(other_release(f"distributed-{request.param}"))}

    def start(env, host="127.0.0.1", then=()):
        endpoint = Endpoint(host, free_port(), free_port(), "/dask")
        serve = [ROOT / "tests/support/dask_processes.py", endpoint.host, endpoint.rpc_port, endpoint.http_port]
        (tmp_path / "work.py").write_text(WORK)
        work = [tmp_path / "work.py", endpoint.authority(endpoint.rpc_port), tmp_path / "opened", *then]
        for argv in (serve, work):
            process = fork(argv, DASK_MODULES, tmp_path / "dask.log", os.environ | LOW_IDLE_CPU | older | env)
            request.addfinalizer(partial(kill_tree, process))
        return endpoint

    yield start
    print((tmp_path / "dask.log").read_text()[-3000:])


async def snapshot_when(client, reached):
    last_seen = None
    with anyio.move_on_after(PATIENCE):
        while True:
            try:
                if reached(last_seen := await client.snapshot(detailed=True)):
                    return last_seen
            except SchedulerError as error:
                last_seen = error
            await anyio.sleep(0.1)
    pytest.fail(f"timed out, with {last_seen!r}")


def at_work(snapshot):
    return sum(each.running for each in snapshot.workers) == 1 and sum(each.results for each in snapshot.workers) == 3


async def read_load(client, snapshot, verdict=None):
    return await client.load(ProbeConfig(True, verdict=verdict), 0.1, lambda: SchedulerView(snapshot))


async def ask(client, action, addresses=(), count=0):
    """The workers that the scheduler accepted, and the transport that was used."""
    pod = WorkerPod("pod", "pod", 0, workers=tuple(map(Worker, addresses)))
    reply = await client.make(Call(action, (pod,), count))
    return reply.accepted, reply.transport


async def test_a_drain_by_rpc(start, tmp_path):
    async with aclosing(SchedulerClient(start({}))) as client:
        await snapshot_when(client, at_work)
        snapshot = await snapshot_when(client, lambda each: each.transport is Transport.RPC)
        busy, second, last = sorted(each.address for each in snapshot.workers)
        assert (snapshot.busy, snapshot.ranking[-1], len(snapshot.ranking)) == (True, busy, 3)
        load = await read_load(client, snapshot)
        assert sorted((each.tasks, *each.resources.items()) for each in load.stages) == [(1,), (1, ("GPU", 2))]
        assert (load.clients, load.busy_workers) == (1, {busy})

        assert await ask(client, Action.CORDON, [busy]) == ({busy}, Transport.RPC)
        (cordoned,) = (each for each in (await client.snapshot(detailed=True)).workers if each.cordoned)
        assert (cordoned.address, cordoned.assigned) == (busy, 1)
        (tmp_path / "opened").touch()
        await snapshot_when(client, lambda each: not any(worker.busy for worker in each.workers))

        assert await ask(client, Action.RETIRE, [busy, second]) == ({busy, second}, Transport.RPC)
        await snapshot_when(client, lambda each: [worker.results for worker in each.workers] == [4])
        assert await ask(client, Action.RETIRE, [last]) == (set(), Transport.RPC)  # it has the only copies
        await ask(client, Action.FORCE_RETIRE, [last])
        assert (await client.snapshot()).workers == ()


async def test_a_shuffle_is_held_and_let_go_and_a_request_is_seen(start, tmp_path):
    async with aclosing(SchedulerClient(start({}, then=["shuffle"]))) as client:
        snapshot = await snapshot_when(client, at_work)
        with anyio.fail_after(PATIENCE):
            await read_load(client, snapshot, ShuffleVerdict(1, 60))
            (tmp_path / "opened").touch()
            while not (await read_load(client, snapshot, ShuffleVerdict(1, 60))).waiting_shuffle:  # noqa: ASYNC110
                await anyio.sleep(0.05)
            while not (requests := (await read_load(client, snapshot, ShuffleVerdict(1, 0))).requests):  # noqa: ASYNC110
                await anyio.sleep(0.05)
        assert requests[0].pods == 7


@pytest.mark.parametrize("start", ["installed"], indirect=True)
async def test_ipv6(start):
    async with aclosing(SchedulerClient(start(WITH_API, host="::1"))) as client:
        idle = next(each for each in (await snapshot_when(client, at_work)).workers if not each.busy)
        assert idle.host == "::1"
        assert await ask(client, Action.RETIRE, [idle.address]) == ({idle.address}, Transport.HTTP)


async def test_a_drain_by_http_alone(start):
    async with aclosing(SchedulerClient(replace(start(WITH_API), rpc_port=free_port()))) as client:
        snapshot = await snapshot_when(client, at_work)
        busy, *idle = sorted(each.address for each in snapshot.workers)
        assert (snapshot.transport, snapshot.busy, snapshot.ranking) == (Transport.HTTP, True, None)
        assert (await read_load(client, snapshot)).stages

        (chosen,), _ = await ask(client, Action.CHOOSE, [busy, *idle], count=1)
        idle.remove(chosen)
        assert await ask(client, Action.RETIRE, idle) == (set(idle), Transport.HTTP)
        await snapshot_when(client, lambda each: [(w.address, w.results) for w in each.workers] == [(busy, 3)])


@pytest.mark.parametrize("transport", [Transport.RPC, Transport.HTTP])
async def test_a_drain_while_tasks_keep_completing(start, tmp_path, transport):
    (tmp_path / "opened").touch()
    endpoint = start(WITH_API if transport is Transport.HTTP else {}, then=["stream"])
    async with aclosing(SchedulerClient(endpoint)) as watcher:
        await snapshot_when(watcher, lambda each: sum(worker.results for worker in each.workers) > 6)
    reachable = replace(endpoint, rpc_port=free_port()) if transport is Transport.HTTP else endpoint
    async with aclosing(SchedulerClient(reachable)) as client:
        snapshots = [await client.snapshot(detailed=True) for _ in range(30)]
        assert {(len(each.workers), each.transport) for each in snapshots} == {(3, transport)}
        leaving = snapshots[0].workers[0].address
        assert await ask(client, Action.RETIRE, [leaving]) == ({leaving}, transport)
        await snapshot_when(client, lambda each: len(each.workers) == 2)


async def test_the_meter_counts_task_time_and_takes_no_retirement_for_a_death(start, tmp_path):
    async def snapshot_where(check):
        while True:
            with suppress(SchedulerError):
                if (snapshot := await client.snapshot()).meter and check(snapshot):
                    return snapshot
            await anyio.sleep(0.1)

    async with aclosing(SchedulerClient(start({}))) as client:
        with anyio.fail_after(PATIENCE):
            await snapshot_where(lambda snapshot: any(worker.running for worker in snapshot.workers))
            (tmp_path / "opened").touch()
            snapshot = await snapshot_where(lambda snapshot: snapshot.meter.batches)
            ((batch, (address,)),) = snapshot.meter.batches
            assert (batch.tasks, batch.seconds) == (1, snapshot.meter.task_seconds[address])
            await client.make(Call(Action.RETIRE, (WorkerPod("", "", 0, workers=snapshot.workers[:1]),)))
            assert not (await snapshot_where(lambda snapshot: len(snapshot.workers) == 2)).deaths
