"""The probe, in a real scheduler in this process. `test_contract.py` runs it in older ones."""

import ast
import asyncio
import math
import sys
from contextlib import aclosing

import anyio
import dask.array
import pytest
from distributed import Client, Event
from distributed import Worker as DaskWorker
from distributed.diagnostics.plugin import SchedulerPlugin

from dask_autoscaler.probe.tally import MOST_COHORTS, Tally
from dask_autoscaler.scheduler.calls import ProbeConfig
from dask_autoscaler.scheduler.client import SchedulerClient
from dask_autoscaler.scheduler.load import Load, ShuffleVerdict
from dask_autoscaler.scheduler.probing import SOURCES, Probe
from dask_autoscaler.scheduler.snapshot import SchedulerView
from dask_autoscaler.scheduler.transport import Endpoint
from dask_autoscaler.sizing.demand import lay_out
from harness.waiting import PATIENCE
from tests.scheduler.versions import HOLD_FOR_EVER, probe_globals, probe_in, version_with
from tests.support.in_process import LOOPBACK, eventually

pytestmark = pytest.mark.anyio
# With smaller slices, fewer tasks take the same paths. A shuffle waits for its verdict, however slow the machine is.
SCALED_DOWN = version_with(load="_TASKS_PER_SLICE = 20", shuffles=HOLD_FOR_EVER + "_VERDICT_TIMEOUT = 3600")


@pytest.fixture
async def client(scheduler):
    async with Client(scheduler.address, asynchronous=True) as connected:
        yield connected


@pytest.fixture
async def read(scheduler, monkeypatch):
    """`read()` answers at once, and `read(wait=True)` once the load has changed."""
    monkeypatch.setattr(Probe.__init__, "__defaults__", (SCALED_DOWN,))
    async with aclosing(SchedulerClient(Endpoint("127.0.0.1", scheduler.port))) as ours:

        async def read(wait=False, verdict=None):
            return await ours.load(
                ProbeConfig(True, verdict=verdict), 0.05, lambda: SchedulerView(load=Load() if wait else None)
            )

        with anyio.fail_after(PATIENCE):
            yield read


async def submitted(scheduler, count):
    await eventually(lambda: len(scheduler.tasks) >= count)


async def test_it_answers_when_work_is_submitted(read, client):
    await read()
    waiting = asyncio.ensure_future(read(wait=True))
    assert not (await asyncio.wait([waiting], timeout=0.3))[0]
    tasks = client.map(abs, range(7))
    assert [stage.ready for stage in (await waiting).stages] == [len(tasks)]


async def test_the_answer_that_a_leaving_client_prompts_does_not_count_it(read, client):
    assert (await read()).clients == 1
    waiting = asyncio.ensure_future(read(wait=True))
    assert not (await asyncio.wait([waiting], timeout=0.3))[0]
    await client.close()
    assert (await waiting).clients == 0


@pytest.mark.parametrize("order", [{str: 200, abs: 600}, {abs: 600, str: 200}], ids=["oldest go", "newest go"])
async def test_tasks_from_before_it_came_are_counted_while_others_come_and_go(scheduler, read, client, order):
    tasks = {}
    for function, count in order.items():
        tasks[function] = client.map(function, range(count), resources={"GPU": 1})
        await submitted(scheduler, sum(map(len, tasks.values())))
    stuck, doomed = tasks[abs], tasks[str]
    first = asyncio.ensure_future(read())
    await eventually(lambda: SCALED_DOWN.name in scheduler.plugins, every=0)
    for _ in range(2):  # a slice from each end
        await asyncio.sleep(0)
    for task in doomed:
        scheduler.client_releases_keys([task.key], client.id, stimulus_id="test")
    await first
    rare = client.submit(abs, -1)  # of the same task group as the 600
    await eventually(lambda: rare.key in scheduler.tasks)
    assert sorted((stage.ready, *stage.resources) for stage in (await read()).stages) == [(1,), (len(stuck), "GPU")]


@pytest.mark.parametrize("direct", [False, True], ids=["through the scheduler", "straight to a worker"])
async def test_a_task_whose_key_is_scattered_over_is_no_longer_counted(scheduler, read, client, direct):
    stuck = client.submit(abs, -1, resources={"GPU": 1})
    waiting = client.submit(str, stuck, key="overwritten")
    await submitted(scheduler, 2)
    async with DaskWorker(scheduler.address, nthreads=1, **LOOPBACK):
        assert sum(stage.tasks for stage in (await read()).stages) == 2
        await client.scatter({waiting.key: "1"}, direct=direct)
        assert sum(stage.tasks for stage in (await read()).stages) == 1


async def test_nothing_is_kept_of_ended_chains_while_another_task_is_unfinished(scheduler, client):
    tally = Tally()

    class Counting(SchedulerPlugin):
        def transition(self, key, start, finish, *args, **kwargs):
            tally.note(scheduler.tasks[key], 1.0 if finish == "memory" else None, 10)

    def chain(name):
        return client.get({(name, 0): (abs, 1), (name, 1): (abs, (name, 0))}, (name, 1), sync=False)

    stuck, cancelled = client.submit(abs, -1, resources={"GPU": 1}), chain("cancelled")
    await submitted(scheduler, 3)
    scheduler.add_plugin(Counting())
    for key in (stuck.key, cancelled.key):  # as in a first count that has yet to reach the chain's head
        tally.note(scheduler.tasks[key])
    await cancelled.cancel()
    await eventually(lambda: len(scheduler.tasks) == 1)
    async with DaskWorker(scheduler.address, nthreads=1, **LOOPBACK):
        await chain("finished")
        await eventually(lambda: list(scheduler.tasks) == [stuck.key])
    assert (len(tally.cohorts), tally._chain_seconds, tally._levels) == (1, {}, {})


@pytest.mark.parametrize("module", sorted(SOURCES))
def test_a_module_is_for_python_3_9_and_imports_only_what_a_scheduler_has(module):
    nodes = list(ast.walk(ast.parse(SOURCES[module], feature_version=(3, 9))))
    imported = [alias.name for each in nodes if isinstance(each, ast.Import) for alias in each.names]
    imported += [each.module for each in nodes if isinstance(each, ast.ImportFrom) and not each.level]
    assert {name.partition(".")[0] for name in imported} <= {*sys.stdlib_module_names, "dask", "distributed"}


async def test_the_meter_has_each_run_of_a_task_that_runs_twice_between_two_ticks(scheduler, read, client):
    await read()
    probe = probe_in(scheduler)
    probe._listeners["tick"] = []
    async with DaskWorker(scheduler.address, nthreads=1, **LOOPBACK):
        tasks = client.map(abs, range(20))
        await client.gather(tasks)
        scheduler.transitions({tasks[0].key: "released"}, "test")
        await eventually(lambda: scheduler.tasks[tasks[0].key].state == "memory")
        assert sum(tasks for (_, _, _, tasks, *_), _ in probe.hand_over_meter()["batches"]) == 21
        assert (await read()).stages == ()


async def test_slightly_different_amounts_count_as_one(scheduler, read, client):
    tasks = [client.submit(abs, number, resources={"MEMORY": 1e9 + number}) for number in range(100)]
    await submitted(scheduler, len(tasks))
    assert [(stage.ready, stage.resources) for stage in (await read()).stages] == [(100, {"MEMORY": 1e9 + 99})]


async def test_a_chain_is_told_link_by_link_and_a_wide_stage_depends_on_it(scheduler, read, client):
    await read()
    head = client.submit(abs, -1)
    for _ in range(3):
        head = client.submit(abs, head)
    wide = client.map(max, range(5), [head] * 5)
    await submitted(scheduler, 4 + len(wide))
    stages = (await read()).stages
    blocks = lay_out(stages, [1] * len(stages), [math.inf] * len(stages))
    assert sorted((each.start, each.width) for each in blocks) == [(0, 1), (1, 1), (2, 1), (3, 1), (4, 5)]


async def test_a_chain_is_known_to_be_being_timed_before_any_heartbeat_says_so(scheduler, read, client):
    def link(*_):
        Event("go").wait()

    await read()
    async with DaskWorker(scheduler.address, nthreads=1, **LOOPBACK) as worker:
        worker.periodic_callbacks["heartbeat"].stop()
        head = None
        for _ in range(4):
            head = client.submit(link, head)
        await submitted(scheduler, 4)
        speculative = [stage.speculative for stage in (await read()).stages]
        await Event("go").set()
        await head
    assert sorted(speculative) == [False, False, True, True]


async def test_countless_task_groups_make_a_bounded_reply(scheduler, read, client):
    tasks = client.get(
        {(f"layer{number}", 0): (abs, 1) for number in range(1500)}, [(f"layer{n}", 0) for n in range(1500)], sync=False
    )
    await submitted(scheduler, len(tasks))
    stages = (await read()).stages
    assert (len(stages), sum(stage.ready for stage in stages)) == (MOST_COHORTS + 1, 1500)
    # The groups that are counted together do not pass for the first of them.
    assert [stage.ready for stage in stages if not stage.function] == [1500 - MOST_COHORTS]


async def test_tasks_for_a_worker_that_is_not_there_are_stranded(scheduler, read, client):
    task = client.submit(abs, -1, workers=["absent"])
    await submitted(scheduler, 1)
    assert ([(each.ready, each.stranded) for each in (await read()).stages], task.done()) == ([(0, 1)], False)


@pytest.mark.parametrize(
    ("value", "pods", "complaint"),
    [
        ({"pods": 3, "for": "1m"}, [3], ""),
        ([{"pods": 1}, {"pods": 2, "group": "gpu", "for": 30}], [1, 2], ""),
        ({"pods": 3, "for": 0}, [], ""),
        ({"workers": 3}, [], "unknown field `workers`"),
        ({"pods": 3, "for": "2h"}, [], "longer than 1h"),
        ({"pods": 3, "for": "5 minutes"}, [], "write it like 90"),
        (7, [], "Expected `object`"),
    ],
)
async def test_a_client_can_ask_for_capacity(read, client, value, pods, complaint):
    await read()
    await client.set_metadata("dask-autoscaler", value)
    load = await read(wait=True)
    assert [request.pods for request in load.requests] == pods
    assert complaint in load.bad_request
    assert bool(complaint) == bool(load.bad_request)


def rechunk(client):
    with dask.config.set({"array.chunk-size": "64B"}):  # or the chunks would be merged before the shuffle
        return client.persist(dask.array.ones((8, 8), chunks=(1, 8)).rechunk((8, 1), method="p2p"))


async def test_a_held_shuffle_spreads_over_a_worker_that_joins_meanwhile(scheduler, read, client):
    async with DaskWorker(scheduler.address, nthreads=1, **LOOPBACK):
        await read(verdict=ShuffleVerdict(0, 0))
        array = rechunk(client)
        while not (shuffle := (await read(True, ShuffleVerdict(0, 0))).waiting_shuffle):
            pass

        async def hold():
            while len(scheduler.running) < 2:
                await read(True, ShuffleVerdict(shuffle, 60))
            # A transfer that comes just as this hold ends begins another, which nobody here will judge.
            probe_globals(scheduler, "shuffles")["_VERDICT_TIMEOUT"] = 0
            await read(verdict=ShuffleVerdict(shuffle, 0))

        holding = asyncio.ensure_future(hold())
        async with DaskWorker(scheduler.address, nthreads=1, **LOOPBACK):
            await holding
            await client.gather(client.futures_of(array))
            assert all(worker.has_what for worker in scheduler.workers.values())


async def test_a_held_shuffle_goes_on_once_nobody_is_asking(scheduler, read, client):
    async with DaskWorker(scheduler.address, nthreads=1, **LOOPBACK):
        await read(verdict=ShuffleVerdict(1, 3600))
        array = rechunk(client)
        while not (await read(True, ShuffleVerdict(1, 3600))).waiting_shuffle:
            pass
        probe_globals(scheduler, "shuffles")["_VERDICT_LIFETIME"] = 0.2
        assert await client.compute(array.sum()) == 64


async def test_calls_of_one_function_are_told_apart_by_their_depth(scheduler, read, client):
    await read()
    step = dask.delayed(max)
    head = step(step(1, 2), 3)
    last = client.compute(step([step(head, number) for number in range(20)]))
    await eventually(lambda: last.key in scheduler.tasks)
    stages = (await read()).stages
    assert [block.width for block in lay_out(stages, [1] * len(stages), [math.inf] * len(stages))] == [1, 1, 20, 1]
