"""Copies of a leaving worker's results, made while Dask's Active Memory Manager makes and drops copies too."""

import asyncio
import time
from contextlib import aclosing

import anyio
import msgspec
import pytest
from distributed import Client
from distributed import Worker as DaskWorker
from distributed.core import Status

from dask_autoscaler.pods import WorkerPod
from dask_autoscaler.probe.replicator import Replicator
from dask_autoscaler.probe.transfers import Transfers
from dask_autoscaler.scheduler.calls import Action, Call, Site
from dask_autoscaler.scheduler.client import SchedulerClient
from dask_autoscaler.scheduler.probing import Probe
from dask_autoscaler.scheduler.replies import ProbedWorkers
from dask_autoscaler.scheduler.transport import Endpoint, Rpc
from harness.waiting import PATIENCE
from tests.support.in_process import LOOPBACK, eventually

pytestmark = pytest.mark.anyio


@pytest.fixture
def manager(scheduler):
    """The Active Memory Manager, run by hand. Workers of one process differ only in their managed memory."""
    manager = scheduler.extensions["amm"]
    manager.stop()
    manager.measure = "managed"
    return manager


@pytest.fixture
async def cluster(scheduler, manager):
    """A client, an empty worker and a full one."""
    async with (
        DaskWorker(scheduler.address, **LOOPBACK) as empty,
        DaskWorker(scheduler.address, memory_limit=0, **LOOPBACK) as full,
        Client(scheduler.address, asynchronous=True) as client,
    ):
        with anyio.fail_after(PATIENCE):
            ballast = await client.scatter(bytes(1_000_000), workers=[full.address])
            yield client, empty, full
            del ballast


def holders(scheduler, future):
    return {worker.address for worker in scheduler.tasks[future.key].who_has}


async def copy_results(scheduler, sources, recipients, silent):
    transfers = Transfers(scheduler)
    with transfers.on_stop:
        transfers.start()
        await Replicator(transfers, time.monotonic).drain(sources, recipients, silent)


async def test_a_result_outlives_its_worker_though_the_recipient_reads_its_orders_late(scheduler, manager, cluster):
    client, leaving, recipient = cluster
    result = await client.scatter(b"only copy", workers=[leaving.address])
    unread, remove_replicas = [], recipient.stream_handlers["remove-replicas"]
    recipient.stream_handlers["remove-replicas"] = lambda **order: unread.append(order)

    await copy_results(scheduler, [leaving.address], [recipient.address], [])
    manager.run_once()
    async with aclosing(SchedulerClient(Endpoint("127.0.0.1", scheduler.port))) as ours:
        workers = tuple(each for each in (await ours.snapshot()).workers if each.address == leaving.address)
        pod = WorkerPod("uid", "pod", 0, workers=workers)
        reply = await ours.make(Call(Action.RETIRE, (pod,), recipients=(recipient.address,)))
    for order in unread:
        remove_replicas(**order)

    assert reply.accepted == {leaving.address}
    assert result.key in recipient.data
    assert await result == b"only copy"


async def test_a_transfer_that_fails_beside_ours_does_not_take_the_copy_with_it(scheduler, cluster):
    client, leaving, recipient = cluster
    result = await client.scatter(b"only copy", workers=[leaving.address])
    answers, get_data = asyncio.Queue(), leaving.handlers["get_data"]

    async def answer_when_told(comm, **request):
        answers.put_nowait(succeeds := asyncio.Future())
        return await get_data(comm, **request) if await succeeds else comm.abort()

    leaving.handlers["get_data"] = answer_when_told
    copying = asyncio.create_task(copy_results(scheduler, [leaving.address], [recipient.address], []))
    ours = await answers.get()
    scheduler.request_acquire_replicas(recipient.address, [result.key], stimulus_id="dask's own")
    dasks = await answers.get()
    leaving.handlers["get_data"], task = get_data, recipient.state.tasks[result.key]
    ours.set_result(True)
    await copying
    dasks.set_result(False)
    await eventually(lambda: not recipient.state.in_flight_workers)
    await copy_results(scheduler, [leaving.address], [recipient.address], [])
    await eventually(lambda: recipient.address in holders(scheduler, result))

    assert ("memory", "released") not in [entry[1:3] for entry in recipient.state.story(task)]


async def test_an_ordinary_result_is_sent_only_once(scheduler, cluster):
    client, leaving, recipient = cluster
    result = await client.scatter(b"only copy", workers=[leaving.address])
    await copy_results(scheduler, [leaving.address], [recipient.address], [])
    assert recipient.address in holders(scheduler, result)
    assert leaving.transfer_outgoing_count_total == 1


async def test_a_result_that_cannot_be_read_back_from_disk_spares_the_rest_of_its_batch(scheduler, cluster):
    client, leaving, recipient = cluster
    unreadable, *others = await client.scatter([b"a", b"b", b"c", b"d"], workers=[leaving.address])

    async def get_data(comm, keys, **request):
        if unreadable.key in keys:
            raise ValueError("the spilled file cannot be loaded")
        return await leaving.get_data(comm, keys, **request)

    leaving.handlers["get_data"] = get_data
    await copy_results(scheduler, [leaving.address], [recipient.address], [])
    assert [each.key in recipient.data for each in (unreadable, *others)] == [False, True, True, True]


async def test_a_recipient_that_blocks_run_still_gets_its_copies(scheduler, cluster):
    client, leaving, recipient = cluster
    result = await client.scatter(b"only copy", workers=[leaving.address])
    recipient.blocked_handlers = ["run"]
    await copy_results(scheduler, [leaving.address], [recipient.address], [])
    assert recipient.address in holders(scheduler, result)


async def test_a_recipient_that_stays_paused_still_takes_the_results_and_keeps_them(
    scheduler, manager, cluster, monkeypatch
):
    monkeypatch.setattr("dask_autoscaler.probe.replicator._RESUME_WAIT", 0.1)
    client, leaving, recipient = cluster
    result = await client.scatter(b"only copy", workers=[leaving.address])
    recipient.status = Status.paused
    await eventually(lambda: len(scheduler.running) == 1)
    await copy_results(scheduler, [leaving.address], [recipient.address], [])
    manager.run_once()
    assert holders(scheduler, result) == {recipient.address}
    assert recipient.data[result.key] == b"only copy"


@pytest.mark.parametrize("copier", ["drain", "evacuation", "backups"])
async def test_a_recipient_that_misses_its_heartbeats_is_asked_only_once(scheduler, cluster, copier):
    client, leaving, recipient = cluster
    result = await client.scatter(b"only copy", workers=[leaving.address])
    state, asked, wakes = scheduler.workers[recipient.address], [], asyncio.Event()

    run = recipient.handlers["run"]

    async def run_once_awake(comm, **request):
        if b"fetch_copies" in request["function"]:  # the probe also runs other functions on workers
            asked.append(request)
        await wakes.wait()
        return await run(comm, **request)

    recipient.handlers["run"] = run_once_awake
    recipient.stream_handlers["acquire-replicas"] = lambda **request: asked.append(request)
    handler, arguments = {
        "drain": ("copy", {"sources": [leaving.address], "recipients": [recipient.address], "silent": []}),
        "evacuation": ("sync", {"terminating": [leaving.address]}),
        "backups": ("sync", {"sites": {leaving.address: Site("pod", "node")}}),
    }[copier]
    async with aclosing(Rpc(Endpoint("127.0.0.1", scheduler.port), PATIENCE)) as rpc:
        if copier == "evacuation":  # a preemptible worker's results go to whoever is there
            await Probe(rpc).call("sync", object, sites={leaving.address: Site("pod", "node", True)})
        copying = asyncio.create_task(Probe(rpc).call(handler, object, **arguments))
        await eventually(lambda: asked)
        recipient.periodic_callbacks["heartbeat"].stop()
        for _ in range(3):  # the source's heartbeats give the copier time to ask again
            state.last_seen, heard = 0, scheduler.workers[leaving.address].last_seen
            await eventually(lambda: scheduler.workers[leaving.address].last_seen > heard)  # noqa: B023
        assert len(asked) == 1
        wakes.set()
        await recipient.heartbeat()
        await copying
    await eventually(lambda: recipient.address in holders(scheduler, result))


async def test_a_copy_on_a_silent_worker_is_the_spare_one(scheduler, manager, cluster):
    client, silent, recipient = cluster
    result = await client.scatter(b"result", broadcast=True)
    await copy_results(scheduler, [], [recipient.address], [silent.address])
    manager.run_once()
    assert holders(scheduler, result) == {recipient.address}


async def test_a_worker_that_stayed_after_all_keeps_what_it_is_given(scheduler, manager, cluster):
    client, leaving, stayed = cluster
    await copy_results(scheduler, [stayed.address], [], [])
    result = await client.scatter(b"result", workers=[leaving.address])
    await copy_results(scheduler, [leaving.address], [stayed.address], [])
    manager.run_once()
    assert holders(scheduler, result) == {stayed.address}


async def test_spare_copies_among_workers_that_stay_still_go_from_the_fullest(scheduler, manager, cluster):
    client, empty, _ = cluster
    await copy_results(scheduler, ["tcp://gone"], [empty.address], [])
    result = await client.scatter(b"result", broadcast=True)
    manager.run_once()
    assert holders(scheduler, result) == {empty.address}


async def test_replicated_results_are_reported_by_their_holders_and_only_copies_are_not(scheduler, cluster):
    client, *workers = cluster
    results = await client.scatter([bytes(100), bytes(200)], broadcast=True)
    async with aclosing(Rpc(Endpoint("127.0.0.1", scheduler.port), PATIENCE)) as rpc:
        reply = await Probe(rpc).call("sync", dict, draining=[])
    probed = msgspec.convert(reply["workers"], ProbedWorkers)
    size = sum(scheduler.tasks[each.key].nbytes for each in results)
    assert probed.replicated == [(tuple(sorted(each.address for each in workers)), 2, size)]
