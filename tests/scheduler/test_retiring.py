"""A cordon, and the copy that comes before it, on a real scheduler where things go wrong."""

import asyncio
from contextlib import aclosing

import anyio
import dask.array
import numpy
import pytest
from distributed import Client, Event
from distributed import Worker as DaskWorker

from dask_autoscaler.pods import WorkerPod
from dask_autoscaler.scheduler.calls import Action, Call
from dask_autoscaler.scheduler.client import SchedulerClient
from dask_autoscaler.scheduler.snapshot import Worker
from dask_autoscaler.scheduler.transport import Endpoint
from harness.waiting import PATIENCE
from tests.support.in_process import LOOPBACK, eventually

pytestmark = pytest.mark.anyio


class Cluster:
    """A worker that is to leave, with one result; an empty worker; and the one that we choose as the recipient."""

    def __init__(self, client, ours, leaving, chosen, result):
        self.client, self.ours, self.leaving, self.chosen, self.result = client, ours, leaving, chosen, result

    async def cordon(self, copies=True):
        pod = WorkerPod("uid", "pod", 0, workers=(Worker(self.leaving.address),))
        return await self.ours.make(Call(Action.CORDON, (pod,), recipients=(self.chosen.address,) if copies else ()))

    async def begin_shuffle(self, scheduler):
        """Its total is 64, once the Event "last input" has been set."""

        def hold_first(block, block_id):
            if block_id == (0, 0):
                Event("last input").wait()
            return block

        with dask.config.set({"array.chunk-size": "64B"}):
            rows = dask.array.ones((8, 8), chunks=(1, 8)).map_blocks(hold_first, meta=numpy.ones((0, 0)))
            total = self.client.compute(rows.rechunk((8, 1), method="p2p").sum())
        await eventually(lambda: self.leaving.address not in scheduler.workers_to_close(n=3))
        return total


@pytest.fixture
async def cluster(scheduler):
    scheduler.extensions["amm"].stop()
    scheduler.extensions["amm"].measure = "managed"  # workers of one process differ only in that
    async with (
        DaskWorker(scheduler.address, nthreads=2, **LOOPBACK) as leaving,
        DaskWorker(scheduler.address, nthreads=2, **LOOPBACK) as chosen,
        DaskWorker(scheduler.address, nthreads=2, **LOOPBACK),
        Client(scheduler.address, asynchronous=True) as client,
        aclosing(SchedulerClient(Endpoint("127.0.0.1", scheduler.port))) as ours,
    ):
        with anyio.fail_after(PATIENCE):
            ballast = await client.scatter(bytes(100_000), workers=[chosen.address])
            yield Cluster(client, ours, leaving, chosen, await client.scatter(b"result", workers=[leaving.address]))
            del ballast


def fail(scheduler, name, times):
    """Makes a handler raise for its next calls."""
    working = scheduler.handlers[name]

    def failing(**_):
        nonlocal times
        if not (times := times - 1):
            scheduler.handlers[name] = working
        raise RuntimeError("out of order")

    scheduler.handlers[name] = failing


async def test_a_shuffle_that_begins_during_the_copy_is_not_stalled(scheduler, cluster):
    copying, may_copy, get_data = asyncio.Event(), asyncio.Event(), cluster.leaving.handlers["get_data"]

    async def slow_get_data(comm, **request):
        copying.set()
        await may_copy.wait()
        return await get_data(comm, **request)

    cluster.leaving.handlers["get_data"] = slow_get_data
    cordoning = asyncio.create_task(cluster.cordon())
    await copying.wait()
    total = await cluster.begin_shuffle(scheduler)
    may_copy.set()
    reply = await cordoning
    await Event("last input", cluster.client).set()

    assert len(scheduler.running) == 3
    assert (reply.accepted, reply.protected) == (set(), {cluster.leaving.address})
    assert await total == 64


async def test_a_shuffle_that_begins_after_the_plan_is_not_stalled_by_a_cordon_with_nothing_to_copy(scheduler, cluster):
    total = await cluster.begin_shuffle(scheduler)
    reply = await cluster.cordon(copies=False)
    await Event("last input", cluster.client).set()

    assert (reply.accepted, reply.protected, len(scheduler.running)) == (set(), {cluster.leaving.address}, 3)
    assert await total == 64


async def test_a_copy_that_fails_is_tried_again(scheduler, cluster):
    fail(scheduler, "run_function", times=1)
    reply = await cluster.cordon()
    assert cluster.result.key in cluster.chosen.data
    assert (reply.accepted, reply.copy_error) == ({cluster.leaving.address}, "")


async def test_a_copy_that_keeps_failing_is_reported_and_left_to_dask(scheduler, cluster):
    fail(scheduler, "run_function", times=100)
    reply = await cluster.cordon()
    assert len(scheduler.tasks[cluster.result.key].who_has) == 2
    assert reply.accepted == {cluster.leaving.address}
    assert "out of order" in reply.copy_error


async def test_an_error_reply_to_a_cordon_is_reported_and_the_next_cordon_works(scheduler, cluster):
    fail(scheduler, "retire_workers", times=1)
    failed = await cluster.cordon()
    assert (failed.accepted, failed.error) == (None, "")
    assert "out of order" in failed.cordon_error
    assert (await cluster.cordon()).accepted == {cluster.leaving.address}


async def test_a_snapshot_tells_replicated_results_from_only_copies(cluster):
    both = [cluster.leaving.address, cluster.chosen.address]
    shared = await cluster.client.scatter(bytes(5000), workers=both, broadcast=True)
    (replicated,) = (await cluster.ours.snapshot(detailed=True)).replicated
    assert (replicated.holders, replicated.results, replicated.nbytes) == (set(both), 1, 5000), shared
