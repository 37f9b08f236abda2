"""The probe records a worker's death, and what its nanny knows of it."""

import asyncio
import time

from distributed import Nanny
from distributed.core import Status

from dask_autoscaler.scheduler.calls import ProbeConfig
from dask_autoscaler.scheduler.isolation import Killer, Orders, Verdict
from dask_autoscaler.scheduler.snapshot import SchedulerView
from dask_sandbox.processes import free_port
from tests.scheduler.stories.cluster import ERRORS, LOOPBACK, gated, main, story
from tests.scheduler.versions import probe_in

LARGER = 2


class ChildlessNanny(Nanny):
    """The story starts the worker, which saves a process."""

    worker_address = "tcp://127.0.0.1:1"

    async def instantiate(self):
        return Status.running


async def order(cluster, verdicts=None):
    return await cluster.ours.snapshot(config=ProbeConfig(orders=(Orders("g", LARGER, verdicts=verdicts or {}),)))


async def doomed_worker(cluster, nanny=None, port=0):
    await order(cluster)
    worker = await cluster.worker("doomed", 1, port=port)
    cluster.scheduler.workers[worker.address].nanny = nanny and nanny.address
    return worker


async def death_of(cluster, worker):
    await cluster.kill(worker)
    await cluster.until(lambda: not probe_in(cluster.scheduler).exits._inquiries)
    return (await order(cluster)).deaths[-1]


@story()
async def a_nanny_that_has_outlived_its_worker_knows_that_memory_was_not_the_cause(cluster):
    async with ChildlessNanny(cluster.scheduler.address, **LOOPBACK) as nanny:
        assert (await death_of(cluster, await doomed_worker(cluster, nanny))).killer is Killer.OTHER


@story()
async def a_new_nanny_on_the_same_port_knows_nothing_of_the_death(cluster):
    worker = await doomed_worker(cluster)
    state = cluster.scheduler.workers[worker.address]
    worker.periodic_callbacks["heartbeat"].stop()
    last_heartbeat = time.time()
    async with ChildlessNanny(cluster.scheduler.address, **LOOPBACK) as successor:
        state.nanny, state.last_seen = successor.address, last_heartbeat
        assert (await death_of(cluster, worker)).killer is Killer.UNKNOWN


@story()
async def a_second_death_on_a_fixed_port_does_not_inherit_the_cause_of_the_first(cluster):
    worker = await doomed_worker(cluster, port=free_port())
    state = cluster.scheduler.workers[worker.address]
    cluster.scheduler.log_event("worker-restart-memory", {"worker": worker.address, "pid": state.pid, "rss": 10**9})
    first = await death_of(cluster, worker)
    assert (first.killer, first.process_bytes) == (Killer.NANNY, 10**9)

    await worker.finished()
    second = await death_of(cluster, await cluster.worker("again", 1, port=worker.port))
    assert (second.address, second.killer) == (first.address, Killer.UNKNOWN)
    assert second.time > first.time


@story()
async def a_task_that_was_running_at_an_earlier_death_is_noted(cluster):
    cluster.tasks += cluster.client.map(gated, [0])
    repeated = []
    for starts in (1, 2):
        worker = await doomed_worker(cluster)
        await cluster.until(lambda starts=starts: len(cluster.starts) == starts)
        repeated.append((await death_of(cluster, worker)).repeated)
        await order(cluster, {worker.address: Verdict()})
    assert repeated == [False, True]


@story()
async def a_death_is_reported_and_its_task_gets_a_larger_pod_while_the_load_counter_has_failed(cluster):
    worker = await doomed_worker(cluster)
    await cluster.submit([0])
    probe_in(cluster.scheduler).counter.fail(RuntimeError("broken"))
    await cluster.scheduler.remove_worker(worker.address, stimulus_id="handle-worker-cleanup", close=False)

    snapshot = await order(cluster)
    assert [(each.address, each.closed) for each in snapshot.deaths] == [(worker.address, False)]
    assert list(snapshot.isolation.holds) == [worker.address]
    snapshot = await order(cluster, {worker.address: Verdict(LARGER, LARGER)})
    load = await cluster.ours.load(ProbeConfig(True), 0.01, lambda: SchedulerView(snapshot=snapshot))
    assert "broken" in load.without_probe.message
    assert [(stage.need, stage.ready) for stage in load.stages if stage.need] == [(("g", LARGER), 1)]
    await worker.close(executor_wait=False)
    ERRORS.flush()


if __name__ == "__main__":
    asyncio.run(main())
