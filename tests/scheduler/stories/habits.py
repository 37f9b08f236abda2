"""What clients and their libraries do to a cluster that changes size: they wait for workers, count them, note them."""

import asyncio

import pytest
from distributed import Client, SchedulerPlugin

from dask_autoscaler.probe.contract import LEASE, Advice
from dask_autoscaler.scheduler.calls import MessageSet
from dask_autoscaler.scheduler.load import Outlook
from dask_autoscaler.scheduler.probing import Probe
from tests.scheduler.stories.cluster import lines_of, main, story
from tests.scheduler.versions import probe_globals, probe_in, version_with

HOLD = 1800
ADVICE = {each: each for each in (Advice.WAIT_FOR_WORKERS, Advice.JOBLIB_TIMEOUT, Advice.JOBLIB_ONE_THREAD)}


def _joblib_probe_task():
    """joblib submits a function of this name when it finds no worker."""


class HoldsRegistration(SchedulerPlugin):
    """Keeps a new worker in the moment when the scheduler counts its threads, but would send it no data."""

    def __init__(self):
        self.released = asyncio.Event()

    async def add_worker(self, scheduler, worker):
        await self.released.wait()


async def expect(cluster, **outlook):
    outlook = Outlook(**{"hold": HOLD, "advice": ADVICE} | outlook)
    await cluster.ours.snapshot(message_sets=(MessageSet("g", (), {"name": "g"}, outlook),))


async def load_shows(cluster, **fields):
    while (load := await cluster.read()) and any(getattr(load, name) != value for name, value in fields.items()):  # noqa: ASYNC110
        await asyncio.sleep(0.01)


async def ticks(cluster, number):
    probe = probe_in(cluster.scheduler)
    then = probe.now + number / 10
    await cluster.until(lambda: probe.now >= then)


def another_client(cluster):
    return Client(cluster.scheduler.address, asynchronous=True, set_as_default=False)


@story(**{"distributed.scheduler.active-memory-manager.start": False})  # it would drop the broadcast's second copy
async def every_kind_of_scatter_outwaits_its_timeout_for_a_pod_that_is_starting(cluster):
    await expect(cluster, is_starting=True)
    kinds = [{}, {"direct": True}, {"broadcast": True}]
    scatters = [asyncio.ensure_future(cluster.client.scatter(n, timeout=0.2, **kinds[n])) for n in range(3)]
    await load_shows(cluster, waiting_scatters=3, awaits_threads=True)
    await ticks(cluster, 5)
    await cluster.worker("first", threads=2)
    assert [await (await each) for each in scatters[:2]] == [0, 1]

    cluster.scheduler.add_plugin(registration := HoldsRegistration())
    second = asyncio.ensure_future(cluster.worker("second", threads=2))
    await cluster.until(lambda: len(cluster.scheduler.workers) == 2)
    await ticks(cluster, 3)
    registration.released.set()
    await second
    assert len(cluster.scheduler.tasks[(broadcast := await scatters[2]).key].who_has) == 2, broadcast
    await load_shows(cluster, waiting_scatters=0)


@story()
async def a_scatter_fails_with_the_cause_once_no_pod_is_coming(cluster):
    async def fails(cause, then, **options):
        await expect(cluster, is_starting=True)
        scatter = asyncio.ensure_future(cluster.client.scatter(1, timeout=0.1, **options))
        await load_shows(cluster, waiting_scatters=1)
        await then()
        with pytest.raises(TimeoutError, match=f"^No valid workers found{cause}"):
            await scatter

    async def pass_time(seconds):
        probe_in(cluster.scheduler).now += seconds

    await fails(": no quota$", lambda: expect(cluster, obstacle="no quota", adapts=True))
    await fails(": dask-autoscaler has stopped calling the scheduler", lambda: pass_time(LEASE))
    await fails(": no worker has joined in 1800s", lambda: pass_time(HOLD))
    await fails("$", lambda: expect(cluster, is_starting=True, hold=0))
    probe_globals(cluster.scheduler, "waits")["parse_timedelta"] = lambda default_timeout: 0
    await fails(": no image$", lambda: expect(cluster, obstacle="no image"), direct=True)


@story()
async def a_scatter_whose_client_has_left_asks_for_no_pod_and_leaves_nothing(cluster):
    await expect(cluster, is_starting=True)
    async with another_client(cluster) as client:
        scatters = [asyncio.ensure_future(client.scatter(1, direct=each)) for each in (False, True)]
        await load_shows(cluster, waiting_scatters=2)
    await asyncio.gather(*scatters, return_exceptions=True)
    await load_shows(cluster, waiting_scatters=0)
    await cluster.worker("first")
    assert (dict(cluster.scheduler.tasks), client.id in cluster.scheduler.clients) == ({}, False)


@story()
async def a_scatter_that_began_before_the_probe_asks_for_a_pod(cluster):
    scatter = asyncio.ensure_future(cluster.client.scatter(1, timeout=60))
    while "scatter" not in cluster.scheduler._comms.values():  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    await load_shows(cluster, waiting_scatters=1)
    await cluster.worker("first")
    assert await (await scatter) == 1


@story()
async def joblib_is_told_before_it_gives_up_and_counts_the_threads_once_they_have_come(cluster):
    lines, client = lines_of(cluster.client), cluster.client
    await expect(cluster, adapts=True)  # the autoscaler's answer is slower than the first pod
    task = client.submit(_joblib_probe_task)
    await load_shows(cluster, awaits_threads=True)
    probe_in(cluster.scheduler).now += 8
    await cluster.until(lambda: lines)
    del task
    await cluster.until(lambda: not cluster.scheduler.tasks)

    await cluster.worker("first", threads=1)
    counting = asyncio.ensure_future(client.ncores())
    await ticks(cluster, 3)
    assert not counting.done()
    await expect(cluster, adapts=True, knows_of_threads_request=True)
    assert sum((await counting).values()) == 1
    await cluster.until(lambda: len(lines) == 2)
    assert lines == [(2, Advice.JOBLIB_TIMEOUT), (2, Advice.JOBLIB_ONE_THREAD)]

    await expect(cluster, is_starting=True, adapts=True)
    counting = asyncio.ensure_future(client.ncores())
    await cluster.worker("second", threads=3)
    assert (sum((await counting).values()), (await cluster.read()).awaits_threads) == (4, True)
    await client.submit(abs, -1)
    await load_shows(cluster, awaits_threads=False)


@story()
async def only_wait_for_workers_is_taken_for_it(cluster):
    lines = lines_of(cluster.client)
    await expect(cluster, adapts=True)
    probe = probe_in(cluster.scheduler)
    # Each round is a second, in which a dashboard has looked once and the autoscaler many times.
    for _ in range(6):
        await cluster.client.scheduler.identity()
        for _ in range(5):
            await expect(cluster, adapts=True)
        probe.now += 1
        await ticks(cluster, 1)
        assert not (await cluster.read()).awaits_worker
    waiting = asyncio.ensure_future(cluster.client.wait_for_workers(1))
    await load_shows(cluster, awaits_worker=True)
    await cluster.until(lambda: lines)
    await cluster.worker("first")
    await waiting
    await load_shows(cluster, awaits_worker=False)
    assert set(lines) == {(2, Advice.WAIT_FOR_WORKERS)}


@story()
async def a_worker_is_kept_while_a_client_holds_a_result_that_it_has_located_there(cluster):
    client, probe_says = cluster.client, lambda: cluster.ours.snapshot(detailed=True, message_sets=message_sets)
    message_sets = (MessageSet("g", (), {"name": "g"}, Outlook(hold=HOLD)),)
    await probe_says()
    probe_globals(cluster.scheduler, "locations")["_CHECKED_AT"] = (0, 0, 0, 0)
    first, second, third = [(await cluster.worker(name)).address for name in ("first", "second", "third")]
    noted, gathered, seen = [await client.scatter(each, workers=[each]) for each in (first, second, third)]
    locations = probe_in(cluster.scheduler).locations

    await client.who_has()
    await cluster.ours._rpc.call("who_has", dict, keys=[seen.key])  # as a preStop hook does
    assert (await probe_says()).located == set()
    for direct in (True, False, True):
        await client.gather([noted, gathered], direct=direct)
    await client.who_has([noted])
    assert first in (await probe_says()).located
    await cluster.until(lambda: not locations._lookups)
    # The gathers that came just before the lookup cannot be told from it.
    assert (await cluster.read()).located_workers in ({first}, {first, second})
    del noted, gathered
    await load_shows(cluster, located_workers=set())

    for direct in (True, False, True):
        await client.gather([seen], direct=direct)
    await cluster.until(lambda: not locations._lookups)
    assert (await cluster.read()).located_workers == (await probe_says()).located == set()


@story()
async def the_hold_on_a_located_worker_runs_from_the_last_use_and_outlasts_an_upgrade(cluster):
    await expect(cluster)
    probe_globals(cluster.scheduler, "locations")["_CHECKED_AT"] = (0, 0, 0, 0)
    leaving, staying = [(await cluster.worker(name)).address for name in ("leaving", "staying")]
    data, probe = await cluster.client.scatter(1, workers=[leaving]), probe_in(cluster.scheduler)
    await cluster.scheduler.retire_workers([leaving], close_workers=False, remove=False)
    assert (await cluster.client.who_has([data]))[data.key][0] == staying
    await cluster.until(lambda: not probe.locations._lookups)

    probe.now += HOLD
    await load_shows(cluster, located_workers=set())
    await cluster.submit([data])
    await cluster.until(lambda: staying in probe.locations.to_keep())
    await cluster.finish()

    later = Probe(cluster.ours._rpc, version_with(plugin="# another version"))
    message_sets = (MessageSet("g", (), {"name": "g"}, Outlook(hold=HOLD)),)
    await later.call("sync", dict, message_sets=message_sets)
    assert staying in (await later.call("sync", dict, draining=[]))["workers"]["located"]


@story()
async def requests_end_with_the_last_client_unless_they_are_detached(cluster):
    await cluster.read()
    async with another_client(cluster) as client:
        await client.set_metadata("dask-autoscaler", [{"pods": 1}, {"pods": 2, "detach": True}])
    await load_shows(cluster, clients=1)
    assert len((await cluster.read()).requests) == 2
    await cluster.client.close()
    await load_shows(cluster, clients=0)
    assert [request.pods for request in (await cluster.read()).requests] == [2]


if __name__ == "__main__":
    asyncio.run(main())
