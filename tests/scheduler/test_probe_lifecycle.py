"""The probe is replaced and removed, in a real scheduler that runs real P2P shuffles."""

import asyncio
import functools
import logging
import os
import re
import subprocess
import sys
from contextlib import AsyncExitStack, aclosing
from pathlib import Path

import anyio
import dask.array
import pytest
from distributed import Client, Event
from distributed import Worker as DaskWorker

from dask_autoscaler.probe.contract import NAME_PREFIX
from dask_autoscaler.probe.feature import EVENT_TOPIC
from dask_autoscaler.scheduler.calls import ProbeConfig, Site
from dask_autoscaler.scheduler.client import SchedulerClient
from dask_autoscaler.scheduler.isolation import Orders
from dask_autoscaler.scheduler.probing import Probe
from dask_autoscaler.scheduler.transport import Endpoint, Rpc, Unsupported
from harness.specs import ROOT, other_release
from harness.waiting import PATIENCE
from tests.scheduler.versions import HOLD_FOR_EVER, probe_globals, version_with
from tests.support.in_process import LOOPBACK, eventually

pytestmark = pytest.mark.anyio
LAST_RELEASE = "ad8616e"
MESSAGE_SETS = [{"speaker": "g", "notices": [], "status": {"name": "g"}}]


def orders_for(*workers):
    return {"g": {"ceiling": 1, "ordinary": 0, "workers": dict.fromkeys(workers, 1), "verdicts": {}, "eased": {}}}


class Autoscaler:
    """An operator or a sidecar of one version. Each call has its own connection, so calls can overlap."""

    def __init__(self, scheduler, version):
        self.endpoint, self.version, self.name = Endpoint("127.0.0.1", scheduler.port), version, version.name

    async def call(self, handler, **arguments):
        async with aclosing(Rpc(self.endpoint, PATIENCE)) as rpc:
            return await Probe(rpc, self.version).call(handler, dict | bool | int, **arguments)

    async def load(self, seen=None, verdict=None, **more):
        return await self.call("load", seen=seen, interval=0.05, timeout=3600, verdict=verdict, **more)

    async def meter(self):
        return (await self.call("sync", meter_seen=()))["meter"]

    async def workers(self):
        return (await self.call("sync", draining=[]))["workers"]

    async def use_everything(self, scheduler):
        leaving, staying = scheduler.workers
        await self.load(verdict=(0, 0), spared=[])
        await self.call("copy", sources=[leaving], recipients=[staying], silent=[])
        wanted = {"terminating": [leaving], "draining": [leaving], "sites": {staying: Site("pod", "node")}}
        reply = await self.call("sync", **wanted, orders=orders_for(staying), message_sets=MESSAGE_SETS, meter_seen=())
        assert reply["failures"] == {}

    async def hold_a_shuffle(self, client):
        await self.load(verdict=(1, 3600))
        shuffle = asyncio.ensure_future(shuffled(client))
        while not (await self.load(verdict=(1, 3600)))["waiting_shuffle"]:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        return shuffle


class LastRelease(Autoscaler):
    """It has a handler for each feature."""

    async def meter(self):
        return await self.call("meter", seen=None)

    async def use_everything(self, scheduler):
        leaving, staying = scheduler.workers
        await self.load(verdict=(0, 0))
        await self.meter()
        await self.call("workers", draining=[leaving])
        await self.call("copy", sources=[leaving], recipients=[staying], silent=[])
        await self.call("steal", spared=[])
        await self.call("deaths")
        await self.call("tell", bulletins=MESSAGE_SETS, withdrawn=[])
        await self.call("backups", workers={staying: ["pod", "node"]})
        await self.call("evacuate", workers=[leaving])
        await self.call("isolate", orders=orders_for(staying))


class ReleasedProbe:
    """Unpickles to a function that runs one piece of source text, as the last release's installer does."""

    name = NAME_PREFIX + LAST_RELEASE

    def __init__(self, source):
        self._script = f"{source}\ninstall(scheduler, {self.name!r})"

    def __reduce__(self):
        return eval, (f"lambda dask_scheduler: exec({self._script!r}, dict(scheduler=dask_scheduler))",)


@pytest.fixture
async def client(scheduler, caplog):
    """With two workers. The test fails if the scheduler logs a traceback."""
    loggers = [logging.getLogger(f"distributed.{name}") for name in ("core", "scheduler", "worker")]
    scheduler.extensions["amm"].stop()
    async with AsyncExitStack() as stack:
        for _ in range(2):
            await stack.enter_async_context(DaskWorker(scheduler.address, nthreads=1, **LOOPBACK))
        connected = await stack.enter_async_context(Client(scheduler.address, asynchronous=True))
        for logger in loggers:
            logger.addHandler(caplog.handler)
            stack.callback(logger.removeHandler, caplog.handler)
        with anyio.fail_after(PATIENCE):
            yield connected
        # Dask logs these itself when a worker closes with a heartbeat or a batch of messages on its way.
        logged = tracebacks(caplog.get_records("call"))
        assert [each for each in logged if not ("during heartbeat" in each or "Batched Comm Closed" in each)] == []


@pytest.fixture
def ours(scheduler):
    return Autoscaler(scheduler, version_with(shuffles=HOLD_FOR_EVER))


@pytest.fixture
def later(scheduler):
    return Autoscaler(scheduler, version_with(shuffles=HOLD_FOR_EVER, plugin="# another version"))


@pytest.fixture
def last_release(scheduler):
    """Its source is put together as that release did."""

    def released(path):
        name = f"{LAST_RELEASE}:autoscaler/dask_autoscaler/scheduler/{path}"
        shown = subprocess.run(["git", "show", name], cwd=ROOT, capture_output=True, text=True)
        return pytest.skip(f"this checkout lacks {name}") if shown.returncode else shown.stdout

    files = re.findall(r'^    "(\w+)",$', released("probing.py"), re.MULTILINE)
    source = "".join(released(f"probe/{name}.py") for name in files)
    source = re.sub(r"^from (__future__|dask_autoscaler\S*) import (\([^)]*\)|.*)$", "", source, flags=re.MULTILINE)
    return LastRelease(scheduler, ReleasedProbe(f"from __future__ import annotations\n{source}{HOLD_FOR_EVER}"))


@pytest.fixture(params=["last_release", "later"])
def other(request):
    return request.getfixturevalue(request.param)


def tracebacks(records):
    return [each.getMessage() for each in records if each.exc_info]


def state_of(scheduler):
    return {
        "handlers": dict(scheduler.handlers),
        "plugins": dict(scheduler.plugins),
        "policies": {policy: dict(vars(policy)) for policy in scheduler.extensions["amm"].policies},
        "metadata": dict(scheduler.task_metadata),
        "imports": [*sys.meta_path, *(name for name in sys.modules if name.startswith("dask_autoscaler_probe"))],
        # The last release leaves this inert attribute behind when it is replaced.
        "attributes": set(vars(scheduler)) - {"dask_autoscaler_watches"},
    }


def probes(scheduler):
    return {name for name in scheduler.plugins if name.startswith(NAME_PREFIX)}


async def shuffled(client):
    with dask.config.set({"array.chunk-size": "64B"}):  # or the chunks would be merged before the shuffle
        array = dask.array.random.random((4, 4), chunks=(1, 4)).rechunk((4, 1), method="p2p")
        size = client.compute((array >= 0).sum())
    return await size == 16


async def long_poll(scheduler, autoscaler, verdict=None):
    """Returns once the scheduler is serving it."""
    poll = asyncio.ensure_future(autoscaler.load((await autoscaler.load(verdict=verdict))["version"], verdict))
    await eventually(lambda: poll.done() or any(str(op).endswith("_load") for op in scheduler._comms.values()))
    return poll


async def remove_all(scheduler):
    for name in probes(scheduler):
        await scheduler.plugins[name].close()


@pytest.mark.parametrize("how", ["unregistered", "closed", "no longer called"])
async def test_its_end_releases_a_shuffle_and_leaves_the_scheduler_as_it_was(scheduler, client, ours, how):
    before = state_of(scheduler)
    await ours.use_everything(scheduler)
    shuffle = await ours.hold_a_shuffle(client)
    assert all(now != before[aspect] for aspect, now in state_of(scheduler).items())
    if how == "unregistered":
        await client.unregister_scheduler_plugin(ours.name)
    elif how == "closed":
        await scheduler.plugins[ours.name].close()
    else:
        probe_globals(scheduler, "plugin")["_LONGEST_SILENCE"] = 0
    assert await shuffle
    assert state_of(scheduler) == before
    assert scheduler.get_events(EVENT_TOPIC)[-1][1]["reason"] == how


async def test_a_closing_scheduler_is_left_as_it_was_and_takes_no_new_probe(scheduler, ours):
    before, refusals = state_of(scheduler), []

    async def ask_while_closing():
        with pytest.raises(Unsupported, match="closing") as raised:
            await ours.meter()
        refusals.append(raised.value)

    await ours.meter()
    probe = scheduler.plugins[ours.name]
    close = probe.close
    probe.close = lambda: asyncio.gather(close(), ask_while_closing())
    await scheduler.close()
    assert refusals
    assert (scheduler.handlers, scheduler.plugins) == (before["handlers"], before["plugins"])


async def test_open_connections_install_it_again_with_no_traceback(scheduler, client, ours):
    async with aclosing(Rpc(ours.endpoint, PATIENCE)) as rpc:
        probe = Probe(rpc, ours.version)
        await probe.call("sync", dict)
        scheduler.remove_plugin(ours.name)
        await eventually(lambda: ours.name not in scheduler.task_metadata)
        await anyio.sleep(0.1)  # the time for which a caller assumes that the probe is still there
        await probe.call("sync", dict)

    task = client.submit(abs, -1, resources={"GPU": 1})
    await eventually(lambda: task.key in scheduler.tasks)
    poll = await long_poll(scheduler, ours)
    scheduler.remove_plugin(ours.name)
    assert [stage["ready"] for stage in (await poll)["stages"]] == [1]


async def test_it_takes_over_in_the_middle_of_everything(scheduler, client, ours, other):
    before = state_of(scheduler)
    await other.use_everything(scheduler)
    shuffle = await other.hold_a_shuffle(client)
    await ours.load()
    assert probes(scheduler) == {ours.name}
    assert {name.rpartition("_")[0] for name in scheduler.handlers.keys() - before["handlers"]} == {ours.name}
    assert scheduler.handlers["shuffle_get_or_create"].__wrapped__ == before["handlers"]["shuffle_get_or_create"]
    assert await shuffle
    # The drain that the other began is still protected.
    assert state_of(scheduler)["policies"] != before["policies"]

    shuffle = await ours.hold_a_shuffle(client)
    await ours.load(verdict=(1, 0))
    assert await shuffle
    await remove_all(scheduler)
    assert state_of(scheduler) == before


async def test_a_replaced_version_is_refused_until_its_successor_is_no_longer_called(scheduler, ours, later):
    await ours.load()
    await later.load()
    with pytest.raises(Unsupported, match="another version of dask-autoscaler"):
        await ours.load()
    assert probes(scheduler) == {later.name}

    probe_globals(scheduler, "plugin")["_IN_USE_FOR"] = 0
    await ours.load()
    assert probes(scheduler) == {ours.name}


@pytest.mark.parametrize("leaves_first", ["ours", "last_release"])
async def test_the_last_release_does_no_harm_when_it_comes_back(scheduler, client, ours, last_release, leaves_first):
    before = state_of(scheduler)
    for autoscaler in (ours, last_release) * 3:
        await autoscaler.use_everything(scheduler)
    actions = [event["action"] for _, event in scheduler.get_events(EVENT_TOPIC)]
    assert actions.count("add-probe") == 4  # they do not go on replacing each other
    async with DaskWorker(scheduler.address, nthreads=1, **LOOPBACK) as newcomer:
        assert await client.submit(abs, await client.scatter(-1), workers=[newcomer.address]) == 1

    goes, stays = (ours, last_release) if leaves_first == "ours" else (last_release, ours)
    shuffle = await stays.hold_a_shuffle(client)
    await scheduler.plugins[goes.name].close()
    assert (await stays.load(verdict=(1, 0)))["stages"]
    assert await shuffle
    await remove_all(scheduler)
    assert state_of(scheduler) == before


async def test_the_meter_goes_on_across_a_takeover(scheduler, client, ours, other):
    def work(number):
        return number < 2 or Event("go").wait()

    await other.load()
    tasks = client.map(work, range(2))
    await client.gather(tasks)
    tasks += client.map(work, range(2, 4))  # these keep the batch open
    await eventually(lambda: len(scheduler.tasks) == 4)
    theirs, inherited = await other.meter(), await ours.meter()
    assert sum(theirs["task_seconds"].values()) > 0
    assert (inherited["started"], inherited["task_seconds"]) == (theirs["started"], theirs["task_seconds"])

    await ours.load()
    await Event("go").set()
    await client.gather(tasks)
    reading = scheduler.plugins[ours.name].hand_over_meter()
    numbers, _, _, counts, seconds, *_ = zip(*(row for row, _ in reading["batches"]), strict=True)
    assert (numbers, sum(counts)) == (tuple(range(1, len(numbers) + 1)), 4)
    measured = scheduler.task_prefixes["work"].all_durations["compute"]
    # Dask rounds each task's duration to a microsecond.
    assert (sum(seconds), sum(reading["task_seconds"].values())) == pytest.approx((measured, measured), abs=4e-6)


async def test_only_a_schedulers_first_meter_claims_the_work_from_before_it(scheduler, client, ours):
    await client.submit(sum, range(1000))
    assert sum((await ours.meter())["task_seconds"].values()) > 0
    await remove_all(scheduler)
    assert (await ours.meter())["task_seconds"] == {}


async def test_it_outlasts_a_restart(scheduler, client, ours):
    task = client.submit(abs, -1, resources={"GPU": 1})
    await eventually(lambda: task.key in scheduler.tasks)
    assert (await ours.load())["stages"]
    await client.restart(wait_for_workers=False)
    assert (await ours.load())["stages"] == []
    assert len(scheduler.get_events(EVENT_TOPIC)) == 1


async def test_a_failing_hook_logs_once_and_stops_only_its_own_part_for_a_while(scheduler, client, ours, caplog):
    await ours.load()
    tally = probe_globals(scheduler, "tally")["Tally"]
    note, tally.note = tally.note, lambda *_: 1 / 0
    assert await shuffled(client)
    with pytest.raises(Unsupported, match="ZeroDivisionError"):
        await ours.load()
    assert len((await ours.workers())["workers"]) == 2
    assert set(tracebacks(caplog.records)) == {"A part of the dask-autoscaler probe failed"}
    assert len({id(each) for each in caplog.records if each.exc_info}) == 1
    caplog.clear()

    task = client.submit(abs, -1, resources={"GPU": 1})
    await eventually(lambda: task.key in scheduler.tasks)
    tally.note, probe_globals(scheduler, "feature")["_RESTART_AFTER"] = note, 0
    assert [stage["ready"] for stage in (await ours.load())["stages"]] == [1]


BROKEN_SECTIONS = {
    "isolation": ("verdicts", "Verdicts.apply"),
    "holdings": ("backups", "Backups.counts"),
    "workers": ("drains", "_replicated_results"),
    "meter": ("meter", "Meter.read"),
    "deaths": ("exits", "WorkerExits.deaths"),
    "has_lines_pending": ("clients", "MessageRelay.tell"),
    "setting_up": ("starts", "Starts.setting_up"),
}


@pytest.mark.parametrize("section", BROKEN_SECTIONS)
async def test_a_feature_that_fails_in_a_sync_costs_only_its_own_section(scheduler, section):
    module, function = BROKEN_SECTIONS[section]
    ours = Autoscaler(scheduler, version_with(**{module: f"{function} = lambda *_: 1 / 0"}))
    for _ in range(2):
        reply = await ours.call(
            "sync", orders=orders_for(), sites={}, draining=[], meter_seen=(), message_sets=MESSAGE_SETS
        )
        assert "ZeroDivisionError" in reply["failures"].pop(section)
        assert (reply.pop("failures"), set(reply)) == ({}, set(BROKEN_SECTIONS) - {section})
    assert [event["action"] for _, event in scheduler.get_events(EVENT_TOPIC)] == ["add-probe", "probe-failed"]


async def test_an_unreadable_section_costs_a_snapshot_only_that_section(scheduler, client, monkeypatch):
    monkeypatch.setattr(Probe.__init__, "__defaults__", (version_with(verdicts="Verdicts.report = lambda _: 7"),))
    async with aclosing(SchedulerClient(Endpoint("127.0.0.1", scheduler.port))) as ours:
        snapshot = await ours.snapshot(True, ProbeConfig(orders=(Orders("g", 1),)))
    assert "unreadable reply" in snapshot.isolation.unsupported
    assert snapshot.meter
    assert [worker.longest_task for worker in snapshot.workers] == [0, 0]


async def test_what_went_with_a_worker_is_still_known_after_a_takeover(scheduler, client, ours, later):
    await ours.load()
    address, _ = scheduler.workers
    lost = await client.scatter(7, workers=[address])
    await scheduler.remove_worker(address, stimulus_id="test")
    for autoscaler in (ours, later):
        assert (await autoscaler.workers())["exits"] == {address: [0, 1, 0]}, lost


@pytest.mark.parametrize("method", ["is_rootish", "decide_worker_non_rootish", "check_idle_saturated"])
async def test_a_method_with_one_more_argument_is_left_to_dask_and_reported(scheduler, client, ours, caplog, method):
    dasks = getattr(scheduler, method)
    setattr(scheduler, method, lambda *arguments, new=None, **more: dasks(*arguments, **more))
    await ours.call("sync", orders=orders_for())
    wrapper = getattr(scheduler, method)
    setattr(scheduler, method, functools.wraps(wrapper)(lambda *arguments: wrapper(*arguments, new=True)))

    assert await client.gather(client.map(abs, [-1, -2])) == [1, 2]
    if method != "check_idle_saturated":  # whose wrapper passes on any arguments
        reply = await ours.call("sync", orders=orders_for())
        assert "unexpected keyword argument 'new'" in reply["failures"]["isolation"]
        assert scheduler.get_events(EVENT_TOPIC)[-1][1]["part"] == "Isolation"
    caplog.clear()


@pytest.mark.parametrize(
    ("module", "broken"), [("waits", "WorkerWaits._scatter"), ("load", "LoadCounter._note_scattered")]
)
async def test_dasks_handler_runs_once_if_our_code_around_it_fails(scheduler, client, caplog, module, broken):
    calls, scatter = [], scheduler.handlers["scatter"]

    @functools.wraps(scatter)
    async def counted(*comm, **arguments):
        calls.append(arguments)
        return await scatter(*comm, **arguments)

    scheduler.handlers["scatter"] = counted
    ours = Autoscaler(scheduler, version_with(**{module: f"{broken} = lambda *_: 1 / 0"}))
    await ours.load()
    assert await (await client.scatter(7, direct=False)) == 7
    assert len(calls) == 1
    assert "ZeroDivisionError" in scheduler.get_events(EVENT_TOPIC)[-1][1]["error"]
    caplog.clear()


async def test_the_memory_manager_drops_spare_copies_by_itself_if_our_steering_fails(scheduler, client, ours, caplog):
    data = await client.scatter(7, broadcast=True)
    await ours.call("copy", sources=[], recipients=["tcp://127.0.0.1:1"], silent=[])
    probe_globals(scheduler, "spares")["is_responsive"] = lambda *_: 1 / 0
    scheduler.extensions["amm"].run_once()
    await eventually(lambda: len(scheduler.tasks[data.key].who_has) == 1)
    assert "ZeroDivisionError" in scheduler.get_events(EVENT_TOPIC)[-1][1]["error"]
    caplog.clear()


async def test_an_error_of_dasks_own_handler_reaches_the_client_and_stops_no_part(scheduler, client, ours, caplog):
    await ours.load()
    with pytest.raises(KeyError, match="tcp:"):
        await client.scatter(7, workers=["tcp://127.0.0.1:1"], direct=False)
    assert (await ours.load())["stages"] == []
    caplog.clear()


async def test_an_error_of_dasks_own_method_reaches_its_caller_and_stops_no_part(scheduler, ours):
    await ours.load()
    with pytest.raises(KeyError, match="tcp:"):  # as when a worker leaves just after it took scattered data
        scheduler.update_data(who_has={"scattered": ["tcp://127.0.0.1:1"]}, nbytes={})
    assert "probe-failed" not in [event["action"] for _, event in scheduler.get_events(EVENT_TOPIC)]
    assert (await ours.load())["stages"] == []


async def test_a_shuffle_leaves_out_a_cordoned_worker_that_still_runs_a_task(scheduler, client, ours):
    await ours.load()
    task = client.submit(lambda: Event("never").wait())
    await eventually(lambda: task.key in scheduler.tasks and scheduler.tasks[task.key].processing_on)
    cordoned = scheduler.tasks[task.key].processing_on
    await scheduler.retire_workers([cordoned.address], close_workers=False, remove=False)
    assert (await ours.workers())["shuffles_avoid_cordons"]
    assert await shuffled(client)
    assert not task.done()
    await Event("never").set()


async def test_a_version_that_cannot_start_leaves_the_running_one_alone(scheduler, ours):
    await ours.load()
    before = state_of(scheduler)
    with pytest.raises(Unsupported, match="ZeroDivisionError"):
        await Autoscaler(scheduler, version_with(drains="Drains.start = lambda _: 1 / 0")).load()
    assert state_of(scheduler) == before


async def test_it_works_where_get_metadata_is_blocked(scheduler, ours):
    scheduler.blocked_handlers = ["get_metadata"]
    assert (await ours.load())["stages"] == []


def test_takeover_and_removal_on_the_oldest_dask():
    chosen = "middle_of_everything and last_release or unregistered or restart or scatter"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", chosen]
    files = [__file__, Path(__file__).with_name("test_probe.py")]
    environment = os.environ | {"PYTHONPATH": str(other_release("distributed-2024.1.0"))}
    run = subprocess.run([*command, *files], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-5000:]
