"""Results are copied off workers that are going, and backed up on those that may."""

import asyncio
import errno
import importlib
import os
import sys
import threading
import time

import numpy
from distributed import Worker, get_worker
from distributed.core import Status

from dask_autoscaler.pods import WorkerPod
from dask_autoscaler.probe.contract import LEASE
from dask_autoscaler.scheduler.calls import Action, Call, ProbeConfig, Site
from dask_autoscaler.scheduler.probing import Probe
from dask_autoscaler.scheduler.snapshot import Worker as Described
from dask_operator.manifests.prestop_script import LeavingPod, OwnDrain, SchedulerConnection
from tests.scheduler.stories.cluster import ERRORS, LOOPBACK, gated, main, story
from tests.scheduler.versions import probe_in, version_with

# The workers share a process, so the memory manager must go by their results. It runs when a story says so.
BY_HAND = {
    "distributed.scheduler.active-memory-manager.measure": "managed",
    "distributed.scheduler.active-memory-manager.interval": "1h",
}


def slow(size):
    time.sleep(1.05)
    return bytes(size)


def holders(cluster, future):
    return {worker.name for worker in cluster.scheduler.tasks[future.key].who_has}


async def preemptible(cluster, *workers):
    """A worker is named after its node and its pod, as in "n1-a". One that is named "steady" is said to be so."""
    sites = {each.address: Site(each.name, each.name.partition("-")[0], True) for each in workers}
    sites |= {key: Site("steady", "n0") for key, each in cluster.scheduler.workers.items() if each.name == "steady"}
    snapshot = await cluster.ours.snapshot(True, ProbeConfig(sites=sites))
    return {worker.name: worker for worker in snapshot.workers}, snapshot


async def backed_up(cluster, source, backup):
    result = await cluster.client.scatter(b"precious", workers=[source.address])
    await preemptible(cluster, source, backup)
    await cluster.until(lambda: holders(cluster, result) == {source.name, backup.name})
    await preemptible(cluster, source, backup)
    return result


def drop_spares(cluster):
    cluster.scheduler.extensions["amm"].run_once()


class Deafness:
    """Its workers take each request for results, and answer none until `end`."""

    def __init__(self, *workers):
        self.askers, self._ended = [], asyncio.Event()
        self.end = self._ended.set
        for worker in workers:
            worker.handlers["get_data"] = self._delaying(worker.handlers["get_data"])

    def _delaying(self, get_data):
        async def delayed(comm, **request):
            self.askers.append(request["who"])
            await self._ended.wait()
            return await get_data(comm, **request)

        return delayed


class OnGpu:
    """It can be loaded only while there is a module `gpu`."""

    def __reduce__(self):
        return importlib.import_module, ("gpu",)


async def computed_on(cluster, worker, function, *arguments):
    result = cluster.client.submit(function, *arguments, workers=[worker.address], allow_other_workers=True, pure=False)
    await cluster.until(result.done)
    return result


async def can_still_fetch(cluster, source, recipient):
    """Dask leaves a connection broken after a result has failed to travel on it, and the next task then hangs."""
    number = cluster.client.submit(abs, -1, workers=[source.address], pure=False)
    return await cluster.client.submit(str, number, workers=[recipient.address]) == "1"


async def call(cluster, action, worker, **options):
    pod = WorkerPod("uid", "pod", 0, workers=(Described(worker.address),))
    return await cluster.ours.make(Call(action, (pod,), **options))


async def untransferable_on(cluster, worker):
    while True:
        for each in (await cluster.ours.snapshot(True)).workers:
            if each.address == worker.address and each.untransferable:
                return each.untransferable


async def hook_of(cluster, name):
    connection = await asyncio.to_thread(SchedulerConnection, cluster.scheduler.address, [], [])
    return LeavingPod(connection, "", name)


@story(**BY_HAND)
async def a_going_worker_sends_the_most_precious_first_and_each_new_result_with_no_cordon(cluster):
    going = await cluster.worker("going")
    client, order = cluster.client, []
    computed = [client.submit(bytes, 60_000_000), client.submit(slow, 60_000_000)]
    await cluster.until(lambda: all(each.done() for each in computed))
    scattered = await client.scatter(bytes(60_000_000))
    await cluster.submit(range(1), workers=["going"])
    recipient = await cluster.worker("recipient")
    going.handlers["get_data"] = lambda comm, **sent: order.extend(sent["keys"]) or going.get_data(comm, **sent)
    await cluster.ours.snapshot(config=ProbeConfig(going=(going.address,)))
    await cluster.until(lambda: len(recipient.data) == 3)
    assert order == [each.key for each in (scattered, *reversed(computed))]
    await cluster.finish()
    await cluster.until(lambda: "recipient" in holders(cluster, cluster.tasks[0]))
    assert going.status == Status.running
    drop_spares(cluster)
    assert holders(cluster, scattered) == {"recipient"}
    await cluster.kill(going)
    assert [death.saved_results for death in (await cluster.ours.snapshot()).deaths] == [4]


@story(**BY_HAND)
async def a_hook_starts_the_copying_and_keeps_its_pods_other_workers_out(cluster):
    await cluster.worker("pod-0")
    result = await cluster.client.scatter(b"only copy")
    await cluster.worker("other")
    await cluster.read()
    await asyncio.to_thread((await hook_of(cluster, "pod")).find_workers)
    await cluster.until(lambda: "other" in holders(cluster, result))
    (refusal,) = await asyncio.gather(
        Worker(cluster.scheduler.address, name="pod-1", **LOOPBACK).start(), return_exceptions=True
    )
    assert "pod is being stopped" in str(refusal.__cause__)
    await cluster.worker("pod2-0")
    ERRORS.flush()


@story(**BY_HAND)
async def with_no_probe_a_hook_still_copies_from_a_worker_that_it_may_not_cordon(cluster):
    def secede():
        from distributed import secede

        secede()
        gated()

    leaving = await cluster.worker("pod")
    result, cluster.tasks = await cluster.client.scatter(b"only copy"), [cluster.client.submit(secede)]
    while not cluster.scheduler.workers[leaving.address].long_running:
        await leaving.heartbeat()
    await cluster.worker("other")
    cluster.scheduler.handlers["workers_to_close"] = lambda n: []  # early 2024 does not protect a seceded task
    pod = await hook_of(cluster, "pod")
    drain = OwnDrain(pod, 600)
    while "other" not in holders(cluster, result):
        await asyncio.to_thread(lambda: pod.find_workers() and drain.step(time.monotonic()))
    assert leaving.status == Status.running


@story(**BY_HAND)
async def a_backup_goes_to_the_safest_pod_is_not_counted_and_is_made_again(cluster):
    source = await cluster.worker("n1-a")
    await preemptible(cluster, source)
    quick, costly = cluster.client.submit(bytes, 1000), cluster.client.submit(slow, 1000)
    scattered = await cluster.client.scatter(bytes(2000))
    await cluster.until(costly.done)
    workers = [source]
    for name in ("n1-b", "n2-c", "steady"):
        workers.append(await cluster.worker(name))
        await preemptible(cluster, *workers[:3])
        await cluster.until(lambda: name in holders(cluster, costly) & holders(cluster, scattered))  # noqa: B023
        await preemptible(cluster, *workers[:3])
        drop_spares(cluster)
        assert holders(cluster, costly) == holders(cluster, scattered) == {"n1-a", name}
    shown, snapshot = await preemptible(cluster, *workers[:3])
    assert (shown["steady"].holds_results, snapshot.replicated, holders(cluster, quick)) == (False, (), {"n1-a"})
    assert shown["n1-a"].bytes_at_risk == cluster.scheduler.tasks[quick.key].nbytes

    await cluster.kill(workers[3])
    await cluster.until(lambda: holders(cluster, scattered) == {"n1-a", "n2-c"})
    await cluster.kill(source)
    await cluster.until(lambda: holders(cluster, scattered) == {"n1-b", "n2-c"})


@story(**BY_HAND)
async def backups_need_headroom_and_give_way_first(cluster):
    source = await cluster.worker("n1-a")
    await cluster.worker("full", memory="100MB")  # this process alone is more than half of that
    roomy = await cluster.worker("roomy")
    result = await cluster.client.scatter(b"only copy", workers=["n1-a"])
    await preemptible(cluster, source)
    await cluster.until(lambda: len(holders(cluster, result)) == 2)
    assert holders(cluster, result) == {"n1-a", "roomy"}
    roomy.status = Status.paused
    await cluster.until(lambda: result.key not in roomy.data)
    assert holders(cluster, result) == {"n1-a"}


@story(**BY_HAND)
async def a_backup_stays_until_the_safer_one_exists(cluster):
    source, old = await cluster.worker("n1-a"), await cluster.worker("n1-b")
    result = await backed_up(cluster, source, old)
    deafness = Deafness(source, old)
    await cluster.worker("steady")
    await preemptible(cluster, source, old)
    await cluster.until(lambda: deafness.askers)
    drop_spares(cluster)
    assert holders(cluster, result) == {"n1-a", "n1-b"}
    deafness.end()
    await cluster.until(lambda: holders(cluster, result) == {"n1-a", "steady"})


@story(**BY_HAND)
async def a_newcomer_is_not_steady_until_it_is_said_to_be(cluster):
    source, old = await cluster.worker("n1-a"), await cluster.worker("n2-b")
    result = await backed_up(cluster, source, old)
    await cluster.worker("newcomer")
    await cluster.client.submit(len, result, workers=["newcomer"])
    later = await cluster.client.scatter(b"later", workers=["n1-a"])
    await cluster.until(lambda: len(holders(cluster, later)) == 2)
    drop_spares(cluster)
    assert holders(cluster, result) == holders(cluster, later) == {"n1-a", "n2-b"}


@story(**BY_HAND)
async def a_steady_workers_copy_is_the_one_that_makes_a_backup_spare(cluster):
    source, old = await cluster.worker("n1-a"), await cluster.worker("n2-b")
    result = await backed_up(cluster, source, old)
    await cluster.worker("steady")
    ballast = await cluster.client.scatter(bytes(10_000), workers=["steady"])  # Dask drops from the fullest first
    await cluster.client.submit(len, result, workers=["steady"])
    await preemptible(cluster, source, old)
    drop_spares(cluster)
    assert "steady" in holders(cluster, result), ballast


@story(**BY_HAND)
async def a_second_copy_stays_though_no_review_has_yet_made_it_the_backup(cluster):
    source, other = await cluster.worker("n1-a"), await cluster.worker("n2-b")
    result = await backed_up(cluster, source, other)
    # So it is between two reviews, when a drain of one holder has been called off.
    probe_in(cluster.scheduler).backups._backups.holders.clear()
    drop_spares(cluster)
    assert holders(cluster, result) == {"n1-a", "n2-b"}


@story(**BY_HAND)
async def a_second_copy_is_left_to_dask_where_no_worker_has_room_for_a_backup(cluster):
    # This process takes more memory than either worker may.
    workers = await cluster.worker("n1-a", memory="50MB"), await cluster.worker("n2-b", memory="50MB")
    await preemptible(cluster, *workers)
    result = await cluster.client.scatter(b"precious", broadcast=True)
    await cluster.until(lambda: drop_spares(cluster) or len(holders(cluster, result)) == 1)


async def keeps_both_copies_until_there_is_a_third(cluster, disturb):
    workers = source, backup = await cluster.worker("n1-a"), await cluster.worker("n2-b")
    result = await backed_up(cluster, source, backup)
    await preemptible(cluster, source, backup, await cluster.worker("n3-c"))
    deafness = Deafness(*workers)
    disturbance = asyncio.ensure_future(disturb(source, backup))
    await cluster.until(lambda: deafness.askers)
    drop_spares(cluster)
    assert holders(cluster, result) == {"n1-a", "n2-b"}
    deafness.end()
    await disturbance
    await cluster.until(lambda: "n3-c" in holders(cluster, result))


@story(**BY_HAND)
async def a_backup_on_an_evicted_worker_stays_until_it_is_replaced(cluster):
    async def evict(source, backup):
        sites = {each.address: Site(each.name, each.name, True) for each in (source, backup)}
        await cluster.ours.snapshot(config=ProbeConfig(going=(backup.address,), sites=sites))
        await call(cluster, Action.RETIRE, backup)

    await keeps_both_copies_until_there_is_a_third(cluster, evict)


@story(**BY_HAND)
async def a_cordoned_worker_keeps_a_backup_that_has_no_other_place(cluster):
    source, backup = await cluster.worker("n1-a"), await cluster.worker("n2-b")
    result = await backed_up(cluster, source, backup)
    assert (await call(cluster, Action.CORDON, backup)).accepted
    assert holders(cluster, result) == {"n1-a", "n2-b"}


@story(**BY_HAND)
async def a_backup_on_a_paused_worker_stays_until_it_is_replaced(cluster):
    async def pause(_, backup):
        backup.status = Status.paused

    await keeps_both_copies_until_there_is_a_third(cluster, pause)


@story(**BY_HAND)
async def a_drain_replaces_a_backup_before_it_retires_the_holder(cluster):
    await keeps_both_copies_until_there_is_a_third(cluster, lambda _, backup: call(cluster, Action.RETIRE, backup))


@story(**BY_HAND)
async def a_drain_makes_a_new_backup_before_it_retires_the_holder_of_the_original(cluster):
    await keeps_both_copies_until_there_is_a_third(cluster, lambda source, _: call(cluster, Action.RETIRE, source))


@story(**BY_HAND)
async def backups_outlast_a_change_of_probe(cluster):
    result = await backed_up(cluster, await cluster.worker("n1-a"), await cluster.worker("n2-b"))
    await Probe(cluster.ours._rpc, version_with(plugin="# the next version")).call("sync", object)
    drop_spares(cluster)
    assert holders(cluster, result) == {"n1-a", "n2-b"}


@story(**BY_HAND)
async def on_steady_workers_only_what_cannot_be_computed_again_has_a_backup(cluster):
    first, second = await cluster.worker("first"), await cluster.worker("second")
    await steady(cluster, first, second)
    costly, source = await computed_on(cluster, first, slow, 1000), await cluster.client.scatter(1, workers=["first"])
    derived = await computed_on(cluster, first, abs, source)
    many = await cluster.client.scatter(list(range(2, 602)), workers=["first"])
    await cluster.until(lambda: len(cluster.scheduler.workers[second.address].has_what) > len(many))
    drop_spares(cluster)
    assert holders(cluster, costly) == holders(cluster, derived) == {"first"}
    await steady(cluster, first, second)
    assert {tuple(each) for each in (await cluster.client.who_has(many)).values()} == {(first.address, second.address)}

    source.release()
    await cluster.until(lambda: len(holders(cluster, derived)) == 2)


@story(**BY_HAND)
async def a_result_whose_transfer_could_kill_either_worker_gets_no_backup(cluster):
    workers = await cluster.worker("first", memory="10GB"), await cluster.worker("second", memory="10GB")
    large, small = await cluster.client.scatter([b"large", b"small"], workers=["first"])
    cluster.scheduler.tasks[large.key].set_nbytes(35 * 10**8)
    await steady(cluster, *workers)
    await cluster.until(lambda: len(holders(cluster, small)) == 2)
    assert holders(cluster, large) == {"first"}


async def steady(cluster, *workers, has_backups=True):
    """Workers whose names differ only after a dash are in one pod."""
    sites = {each.address: Site(each.name.partition("-")[0], "node", False, has_backups) for each in workers}
    return {each.name: each for each in (await cluster.ours.snapshot(True, ProbeConfig(sites=sites))).workers}


@story(**BY_HAND)
async def scattered_data_lacks_a_backup_until_there_is_another_worker_and_prefers_another_pod(cluster):
    workers = [await cluster.worker("pod-0")]
    result = await cluster.client.scatter(b"only copy")
    while not (await steady(cluster, *workers))["pod-0"].lacking_backup:  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    for name in ("pod-1", "other"):
        workers.append(await cluster.worker(name))
        await steady(cluster, *workers)
        await cluster.until(lambda name=name: holders(cluster, result) == {"pod-0", name})
    shown = {name: (each.results, each.lacking_backup) for name, each in (await steady(cluster, *workers)).items()}
    assert shown == {"pod-0": (1, 0), "pod-1": (0, 0), "other": (0, 0)}

    result.release()
    await cluster.until(lambda: not cluster.scheduler.tasks)
    own = await computed_on(cluster, workers[2], bytes, 10)
    assert (await steady(cluster, *workers))["other"].results == 1, own


@story(**BY_HAND)
async def a_scatter_that_is_under_way_when_backups_begin_gets_one(cluster):
    source, backup = await cluster.worker("n1-a"), await cluster.worker("n1-b")
    earlier = await cluster.client.scatter(b"earlier", workers=[source.address])
    has_begun, may_end = asyncio.Event(), asyncio.Event()

    async def slowly(**request):
        has_begun.set()
        await may_end.wait()
        return source.update_data(**request)

    source.handlers["update_data"] = slowly
    scatter = asyncio.ensure_future(cluster.client.scatter(b"large", workers=[source.address], direct=False))
    await has_begun.wait()
    await steady(cluster, source, backup)
    await cluster.until(lambda: len(holders(cluster, earlier)) == 2)
    may_end.set()
    late = await scatter
    await cluster.until(lambda: len(holders(cluster, late)) == 2)


@story(**BY_HAND)
async def a_group_that_turns_backups_off_gets_none_beside_one_that_has_them(cluster):
    off, on = await cluster.worker("off"), await cluster.worker("on")
    bare, backed = [await cluster.client.scatter(each.name, workers=[each.name]) for each in (off, on)]
    sites = {off.address: Site("off", "node", True, has_backups=False), on.address: Site("on", "node")}
    await cluster.ours.snapshot(config=ProbeConfig(sites=sites))
    await cluster.until(lambda: len(holders(cluster, backed)) == 2)
    assert holders(cluster, bare) == {"off"}


@story(**BY_HAND)
async def backups_that_need_nothing_cost_no_visit_to_any_result_and_lapse_with_the_lease(cluster):
    workers = await cluster.worker("n1-a"), await cluster.worker("n2-b")
    result = await backed_up(cluster, *workers)
    probe, visits = probe_in(cluster.scheduler), [None]
    probe.drains._transfers.holders = lambda task: visits.append(task) or task.who_has
    while visits:  # until a whole review, a snapshot and a run of the memory manager have made none
        visits.clear()
        reviews = probe.backups._reviews_ended
        await cluster.until(lambda reviews=reviews: probe.backups._reviews_ended > reviews)
        await preemptible(cluster, *workers)
        drop_spares(cluster)
    assert holders(cluster, result) == {"n1-a", "n2-b"}
    probe.now += LEASE
    await cluster.until(lambda: drop_spares(cluster) or len(holders(cluster, result)) == 1)


class CountingWalks(set):
    walks = 0

    def __iter__(self):
        self.walks += 1
        return super().__iter__()


@story(**BY_HAND)
async def the_memory_manager_looks_through_backed_up_results_only_when_there_is_a_spare_copy(cluster):
    result = await backed_up(cluster, await cluster.worker("n1-a"), await cluster.worker("n2-b"))
    replicated = cluster.scheduler.replicated_tasks = CountingWalks(cluster.scheduler.replicated_tasks)
    drop_spares(cluster)
    assert replicated.walks == 0

    third = await cluster.worker("n3-c")
    await cluster.scheduler.gather_on_worker(third.address, {result.key: [cluster.scheduler.aliases["n1-a"]]})
    assert len(holders(cluster, result)) == 3
    await cluster.until(lambda: drop_spares(cluster) or len(holders(cluster, result)) == 2)


@story(**BY_HAND)
async def a_result_that_cannot_have_a_backup_is_named_and_harms_nothing(cluster):
    source, other = await cluster.worker("n1-a"), await cluster.worker("n2-b")
    lock = await computed_on(cluster, source, lambda: slow(0) or {"lock": threading.Lock()})
    result = await cluster.client.scatter(b"precious", workers=["n1-a"])
    await preemptible(cluster, source, other)
    await cluster.until(lambda: "n2-b" in holders(cluster, result))
    assert await can_still_fetch(cluster, source, other)
    named = None
    while not named:
        shown, _ = await preemptible(cluster, source, other)
        named = shown["n1-a"].untransferable
    assert (named.results, named.key, named.can_be_pickled) == (1, lock.key, False)
    ERRORS.flush()


@story(**BY_HAND)
async def a_going_worker_saves_all_that_can_travel_and_tries_each_new_recipient(cluster):
    going, plain = await cluster.worker("going"), await cluster.worker("plain")
    locks = await computed_on(cluster, going, lambda: numpy.array([threading.Lock()]))
    on_gpu, result = await computed_on(cluster, going, OnGpu), await computed_on(cluster, going, bytes, 10)
    await cluster.ours.snapshot(config=ProbeConfig(going=(going.address,)))
    await cluster.until(lambda: "plain" in holders(cluster, result))
    assert await can_still_fetch(cluster, going, plain)
    assert (await untransferable_on(cluster, going))[:3] == (2, on_gpu.key, True)
    sys.modules["gpu"] = numpy
    await cluster.worker("with a GPU")
    await cluster.until(lambda: "with a GPU" in holders(cluster, on_gpu))
    del sys.modules["gpu"]
    assert (await untransferable_on(cluster, going))[:2] == (1, locks.key)
    ERRORS.flush()


@story(**BY_HAND)
async def a_result_that_kills_whoever_loads_it_is_given_up_and_the_rest_of_its_batch_is_saved(cluster):
    going = await cluster.worker("going")
    deadly, result = await cluster.client.scatter([b"deadly", b"harmless"])
    recipients = {each.address: each for each in [await cluster.worker(name) for name in "abcd"]}

    async def get_data(comm, keys, who):
        if deadly.key not in keys:
            return await going.get_data(comm, keys, who)
        await cluster.kill(recipients.pop(who))
        return comm.abort()

    going.handlers["get_data"] = get_data
    await cluster.ours.snapshot(config=ProbeConfig(going=(going.address,)))
    assert (await untransferable_on(cluster, going))[:2] == (1, deadly.key)
    await cluster.until(lambda: len(holders(cluster, result)) == 2)
    assert len(recipients) == 1
    ERRORS.flush()


async def keeps_its_worker(cluster, make, retire):
    leaving, other = await cluster.worker("leaving"), await cluster.worker("other")
    stuck, result = await computed_on(cluster, leaving, make), await computed_on(cluster, leaving, bytes, 10)
    await cluster.read()
    assert not await retire(leaving, other)
    await cluster.until(lambda: len(cluster.scheduler.running) == 2 and leaving.status == Status.running)
    assert "other" in holders(cluster, result)
    assert await can_still_fetch(cluster, leaving, other)
    assert await cluster.client.submit(bool, stuck)
    assert (await untransferable_on(cluster, leaving)).key == stuck.key
    ERRORS.flush()


@story()
async def a_cordon_is_refused_for_a_result_that_cannot_be_pickled(cluster):
    async def cordon(leaving, _):
        return (await call(cluster, Action.CORDON, leaving)).accepted

    await keeps_its_worker(cluster, lambda: threading.Lock(), cordon)


@story()
async def a_retirement_is_refused_for_a_result_that_a_paused_recipient_cannot_load(cluster):
    async def retire(leaving, other):
        other.status = Status.paused
        await cluster.until(lambda: len(cluster.scheduler.running) == 1)
        reply = await call(cluster, Action.RETIRE, leaving, recipients=(other.address,))
        other.status = Status.running
        return reply.accepted

    await keeps_its_worker(cluster, OnGpu, retire)


@story(**{"distributed.scheduler.active-memory-manager.start": False})
async def a_clients_own_retirement_is_refused_too_with_no_memory_manager(cluster):
    await keeps_its_worker(cluster, OnGpu, lambda leaving, _: cluster.client.retire_workers([leaving.address]))


@story()
async def a_result_that_cannot_travel_and_appears_after_the_cordon_lifts_it(cluster):
    leaving, other = await cluster.worker("leaving"), await cluster.worker("other")
    on_leaving = {"workers": ["leaving"], "allow_other_workers": True}
    lock = cluster.client.submit(lambda: gated() or threading.Lock(), **on_leaving)
    may_end = leaving.may_end = threading.Event()
    number = cluster.client.submit(lambda: gated() or get_worker().may_end.wait(), **on_leaving)
    use, unrelated = cluster.client.submit(bool, lock), cluster.client.submit(int, number, workers=["other"])

    def has_failed_to_fetch(result):
        return result.key in other.state.tasks and other.state.tasks[result.key].state == "error"

    await cluster.until(lambda: len(cluster.starts) == 2)
    assert (await call(cluster, Action.CORDON, leaving)).accepted
    leaving.gate.set()
    await cluster.until(lambda: has_failed_to_fetch(lock))
    may_end.set()
    await cluster.until(lambda: has_failed_to_fetch(number) or unrelated.done())
    assert not (await call(cluster, Action.RETIRE, leaving)).accepted
    assert (await use, await unrelated) == (True, 1)
    assert await can_still_fetch(cluster, leaving, other)
    ERRORS.flush()


@story()
async def a_required_retirement_leaves_behind_only_what_cannot_travel(cluster):
    leaving, other = await cluster.worker("leaving"), await cluster.worker("other")
    lock = await computed_on(cluster, leaving, lambda: threading.Lock())
    result = await cluster.client.scatter(b"only copy", workers=["leaving"])
    reply = await call(cluster, Action.RETIRE, leaving, recipients=(other.address,), abandoned=(leaving.address,))
    assert (reply.accepted, await result) == ({leaving.address}, b"only copy")
    assert await cluster.client.submit(bool, lock)  # it has been computed again
    ERRORS.flush()


async def the_hook_saves_all_that_can_travel(cluster, has_probe):
    leaving, other = await cluster.worker("pod"), await cluster.worker("other")
    lock = cluster.client.submit(lambda: threading.Lock(), workers=["pod"], allow_other_workers=True)
    await cluster.client.submit(bool, lock)
    result = await cluster.client.scatter(b"only copy", workers=["pod"])
    ballast = await cluster.client.scatter(bytes(10_000), workers=["other"])  # Dask drops from the fullest first
    if has_probe:
        await cluster.read()
    pod = await hook_of(cluster, "pod")
    drain = OwnDrain(pod, 600)
    while await asyncio.to_thread(lambda: pod.find_workers() and drain.step(time.monotonic())):
        await leaving.heartbeat()
    drop_spares(cluster)
    await cluster.until(lambda: "other" in holders(cluster, result))
    await cluster.kill(leaving)
    assert await cluster.client.submit(len, result, workers=[other.address]) == 9, ballast
    ERRORS.flush()


@story(**BY_HAND)
async def a_hook_with_the_probe_saves_all_that_can_travel(cluster):
    await the_hook_saves_all_that_can_travel(cluster, has_probe=True)


@story(**BY_HAND)
async def a_hook_with_no_probe_saves_all_that_can_travel(cluster):
    await the_hook_saves_all_that_can_travel(cluster, has_probe=False)


@story()
async def a_restart_shows_for_as_long_as_it_waits(cluster):
    await cluster.worker("never comes back")
    await cluster.read()
    restart = asyncio.ensure_future(cluster.client.restart(timeout=1))
    await cluster.until(lambda: not cluster.scheduler.workers)
    assert (await cluster.ours.snapshot(True)).restarting
    await asyncio.gather(restart, return_exceptions=True)
    assert not (await cluster.ours.snapshot(True)).restarting
    ERRORS.flush()


# The workers share a process, so they must spill by the size of their results alone.
@story(**BY_HAND, **{"distributed.worker.memory.max-spill": "25kB", "distributed.worker.memory.spill": False})
async def a_worker_that_may_spill_no_more_still_serves_what_it_has_spilled(cluster):
    options = {"memory_limit": "50kB", **LOOPBACK}
    earlier = await cluster._stack.enter_async_context(Worker(cluster.scheduler.address, **options))
    earlier.memory_manager.memory_pause_fraction = False
    await cluster.read()
    later, roomy = await cluster.worker("later", memory="50kB"), await cluster.worker("roomy")
    await cluster.until(lambda: all("slow_to_fast" in vars(each.data) for each in (earlier, later)))
    values = [os.urandom(10_000) for _ in range(8)]
    for full in (earlier, later):
        results = [await cluster.client.scatter(each, workers=[full.address], hash=False) for each in values]
        assert len(full.data.slow) == 2
        assert [full.data[each.key] for each in results] == values
        assert await cluster.client.gather(results) == values
        for reader in (full, roomy):
            copies = cluster.client.map(bytes, results, workers=[reader.address], pure=False)
            assert await cluster.client.gather(copies) == values
        assert full.data.spilled_total.disk <= 25_000


@story(**BY_HAND, **{"distributed.worker.memory.spill": False})
async def a_spilled_result_is_readable_though_the_one_that_must_make_room_for_it_cannot_be_spilled(cluster):
    class Lock:
        def __init__(self):
            self.lock = threading.Lock()

        def __sizeof__(self):
            return 15_000

    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    await cluster.read()
    with_lock, with_full_disk = [await cluster.worker(name, memory="50kB") for name in ("lock", "disk")]
    await cluster.until(lambda: all("slow_to_fast" in vars(each.data) for each in (with_lock, with_full_disk)))
    value = os.urandom(20_000)
    for worker, neighbour in ((with_lock, Lock), (with_full_disk, lambda: bytes(15_000))):
        spilled = await cluster.client.scatter(value, workers=[worker.address], hash=False)
        in_memory = cluster.client.submit(neighbour, workers=[worker.address], pure=False)
        await cluster.until(in_memory.done)
        assert list(worker.data.slow) == [spilled.key]
        if worker is with_full_disk:
            worker.data.fast.on_evict = [refuse]
        assert worker.data[spilled.key] == value
        assert in_memory.key in worker.data
    ERRORS.flush()  # Dask logs that it could not pickle the lock


if __name__ == "__main__":
    asyncio.run(main())
