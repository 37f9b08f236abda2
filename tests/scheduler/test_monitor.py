"""The monitor, against a real scheduler in this process."""

import time
from contextlib import asynccontextmanager

import anyio
import pytest
from distributed import Client
from distributed import Worker as DaskWorker
from prometheus_client import REGISTRY

from dask_autoscaler.pods import WorkerPod
from dask_autoscaler.runtime.metrics import Series
from dask_autoscaler.scheduler.calls import Action, Call, ProbeConfig
from dask_autoscaler.scheduler.client import SchedulerClient
from dask_autoscaler.scheduler.monitor import Monitor, SchedulerPort
from dask_autoscaler.scheduler.snapshot import Transport, Worker
from dask_autoscaler.scheduler.transport import Endpoint
from harness.waiting import PATIENCE
from tests.support.in_process import LOOPBACK, eventually

pytestmark = pytest.mark.anyio


@asynccontextmanager
async def following(scheduler, http_port=None):
    changed = []
    metrics = Series("tests", "monitored")
    monitor = Monitor(metrics, time.time, lambda: changed.append("snapshot"), lambda: changed.append("load"))
    monitor.changed = changed
    with anyio.fail_after(PATIENCE):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(monitor.follow, Endpoint("127.0.0.1", scheduler.port, http_port))
            await eventually(lambda: monitor.view.snapshot)
            yield monitor
            tasks.cancel_scope.cancel()
    metrics.forget()


def retiring(*addresses):
    return Call(Action.RETIRE, (WorkerPod("pod", "pod", 0, workers=tuple(map(Worker, addresses))),))


async def test_a_fresh_view_shows_what_happened_just_before_it(scheduler):
    async with following(scheduler) as monitor, DaskWorker(scheduler.address, **LOOPBACK) as worker:
        snapshot = (await monitor.fresh_view()).snapshot
        assert (snapshot.detailed, snapshot.ranking) == (True, (worker.address,))
        assert monitor.changed == ["snapshot", "snapshot"]


async def test_a_fresh_view_is_answered_when_the_scheduler_goes(scheduler):
    async with following(scheduler) as monitor:
        await scheduler.close()
        await monitor.fresh_view()
        assert (await monitor.fresh_view()).outage


async def test_a_call_ends_with_the_connection_and_says_so(scheduler):
    replies, asked = [], anyio.Event()

    async def hang(**_):
        asked.set()
        await anyio.sleep_forever()

    scheduler.handlers["retire_workers"] = hang
    async with following(scheduler) as monitor:
        monitor.start(retiring("tcp://127.0.0.1:1"), replies.append)
        await asked.wait()
    monitor.start(retiring("tcp://127.0.0.1:1"), replies.append)
    assert [(reply.accepted, reply.error) for reply in replies] == [(None, "")] * 2


async def test_a_dashboard_port_that_is_no_port_only_rules_out_http(scheduler):
    replies = []
    async with following(scheduler, http_port=87870) as monitor, DaskWorker(scheduler.address, **LOOPBACK) as worker:
        monitor.start(retiring(worker.address), replies.append)
        await eventually(lambda: replies)
    assert (replies[0].accepted, replies[0].transport) == ({worker.address}, Transport.RPC)


async def test_a_bug_in_a_call_becomes_an_outage_of_that_scheduler_alone(scheduler, monkeypatch):
    replies = []
    monkeypatch.setattr(SchedulerClient, "make", lambda *_: 1 / 0)
    async with following(scheduler) as monitor:
        monitor.start(retiring("tcp://127.0.0.1:1"), replies.append)
        await eventually(lambda: monitor.view.outage)
        assert "ZeroDivisionError" in monitor.view.outage.cause
    assert len(replies) == 1


async def test_a_failed_call_counts_against_the_cluster_and_outlasts_its_group(scheduler):
    replies = []
    scheduler.blocked_handlers = ["retire_workers"]
    async with following(scheduler) as monitor:
        port = SchedulerPort(monitor, lambda: None)
        port.start(retiring("tcp://127.0.0.1:1"), replies.append)
        await eventually(lambda: replies)
        port.publish(None)
        Series("tests", "monitored", "group").forget()
        labels = {"namespace": "tests", "cluster": "monitored", "kind": "unsupported"}
        assert REGISTRY.get_sample_value("dask_autoscaler_scheduler_errors_total", labels) == 1


async def test_the_load_is_read_only_while_wanted_and_survives_a_probe_error(scheduler):
    async with following(scheduler) as monitor, Client(scheduler.address, asynchronous=True) as client:
        assert monitor.view.load is None
        monitor.configure(ProbeConfig(load=True))
        await eventually(lambda: monitor.view.load)

        (name,) = (name for name in scheduler.handlers if name.endswith("_load"))
        scheduler.handlers[name] = lambda **_: 1 / 0
        for amount in (1, 2):  # the first ends the call that was already waiting
            task = client.submit(abs, amount, resources={"GPU": amount})
            await eventually(lambda: any(each.resources == {"GPU": amount} for each in monitor.view.load.stages))  # noqa: B023
        assert (monitor.view.load.without_probe, task.done()) == (None, False)

        monitor.configure(ProbeConfig())
        await eventually(lambda: monitor.view.load is None)
