"""Waiting tasks reach free workers, or the load says that they cannot."""

import asyncio
import math

from distributed.core import Status

from tests.scheduler.stories.cluster import ERRORS, gated, main, story
from tests.scheduler.versions import probe_globals

GPU = {"GPU": 1}


async def stop_each_call_after(cluster, seconds):
    """How many tasks one call moves depends on the machine's speed, unless it has no time at all, or no limit."""
    await cluster.read(steals=False)
    probe_globals(cluster.scheduler, "stealing")["_STEALING_BUDGET"] = seconds


@story()
async def gpu_tasks_spread_only_when_asked_and_only_to_workers_that_may_have_them(cluster):
    await stop_each_call_after(cluster, math.inf)
    await cluster.worker("first", **GPU)
    await cluster.submit(range(8), resources=GPU)
    await cluster.worker("plain")
    spared = (await cluster.worker("leaving", **GPU)).address
    await cluster.worker("a", **GPU)
    await cluster.worker("b", **GPU)
    await cluster.until(lambda: cluster.starts, False)
    assert (await cluster.settled(steals=False))["first"] == 8
    await cluster.until(lambda: len(cluster.starts) == 3, spared=[spared])
    assigned = await cluster.settled(spared=[spared])
    assert (assigned.pop("plain"), assigned.pop("leaving"), sorted(assigned.values())) == (0, 0, [2, 3, 3]), assigned
    await cluster.finish()


@story()
async def a_call_that_runs_out_of_time_moves_one_task_and_the_next_goes_on(cluster):
    await stop_each_call_after(cluster, 0)
    await cluster.worker("first", **GPU)
    await cluster.submit(range(8), resources=GPU)
    await cluster.worker("a", **GPU)
    await cluster.worker("b", **GPU)
    await cluster.until(lambda: len(cluster.starts) == 3)
    assert await cluster.settled() == {"first": 6, "a": 1, "b": 1}
    await cluster.finish()


@story()
async def restrictions_hold_and_a_worker_keeps_what_it_can_run(cluster):
    first, allowed = await cluster.worker("first", GPU=2), await cluster.worker("allowed", GPU=1)
    allowed.status = Status.paused
    await cluster.until(lambda: len(cluster.scheduler.running) == 1, False)
    await cluster.submit(range(2), resources=GPU)
    await cluster.until(lambda: len(cluster.starts) == 2, False)
    await cluster.submit(range(1), resources=GPU, workers=[first.address, allowed.address])
    await cluster.submit(range(1), resources={"GPU": 2}, workers=[first.address], allow_other_workers=True)
    await cluster.worker("other", GPU=1)
    assert await cluster.settled() == {"first": 4, "allowed": 0, "other": 0}
    allowed.status = Status.running
    await cluster.until(lambda: len(cluster.starts) == 3)
    assert await cluster.settled() == {"first": 3, "allowed": 1, "other": 0}
    await cluster.finish()


@story()
async def paused_and_cordoned_workers_give_up_all_that_has_not_begun(cluster):
    paused, cordoned = await cluster.worker("paused", A=1), await cluster.worker("cordoned", B=1)
    await cluster.submit(range(3), resources={"A": 1})
    await cluster.submit(range(3), resources={"B": 1})
    await cluster.until(lambda: len(cluster.starts) == 2, False)
    paused.status = Status.paused
    await cluster.scheduler.retire_workers([cordoned.address], close_workers=False, remove=False)
    await cluster.until(lambda: not cluster.scheduler.running, False)
    await cluster.worker("new", A=2, B=2)
    await cluster.until(lambda: len(cluster.starts) == 6)
    await cluster.finish()


@story()
async def a_paused_workers_only_task_moves(cluster):
    paused = await cluster.worker("paused")
    send, paused.batched_send = paused.batched_send, lambda _: None  # as if the news were still on its way
    paused.status = Status.paused
    await cluster.submit(range(1))
    paused.batched_send = send
    paused.status = Status.paused
    await cluster.worker("new")
    await cluster.until(lambda: cluster.starts == ["new"])
    await cluster.finish()


@story()
async def a_worker_full_of_pinned_tasks_does_not_hide_anothers_backlog(cluster):
    full, _ = await cluster.worker("full", 1), await cluster.worker("second", 1)
    await cluster.submit(range(100), workers=[full.address])
    await cluster.submit(await cluster.client.scatter(list(range(6)), workers=["second"]))
    await cluster.worker("new", 1)
    await cluster.until(lambda: "new" in cluster.starts)
    await cluster.finish()


@story(**{"distributed.scheduler.work-stealing-interval": "1h"})
async def one_call_does_a_bounded_share_of_a_long_backlog(cluster):
    await cluster.worker("first", **GPU)
    await cluster.submit(range(600), resources=GPU)
    await cluster.worker("new", **GPU)
    await cluster.until(lambda: "new" in cluster.starts)
    assert 0 < (await cluster.settled())["new"] <= 200


@story()
async def a_running_worker_keeps_its_only_task_and_only_idle_workers_take_any(cluster):
    first = await cluster.worker("first", **GPU)
    first.state.available_resources["GPU"] = 0  # so that no task begins, and each could be moved
    await cluster.submit(range(4), resources=GPU)
    del cluster.scheduler.idle[(await cluster.worker("withheld", **GPU)).address]
    for name in "abcd":
        await cluster.worker(name, **GPU)
    await cluster.until(lambda: len(cluster.starts) == 3)
    assigned = await cluster.settled()
    assert (assigned["first"], assigned["withheld"]) == (1, 0), assigned


@story(**{"distributed.scheduler.bandwidth": 1000})
async def tasks_stay_with_inputs_that_are_slow_to_move(cluster):
    await cluster.worker("first", **GPU)
    slow, too_slow = await cluster.client.scatter([bytes(20_000), bytes(1_000_000)])
    await cluster.submit([slow] * 2, resources=GPU, key="slow", priority=1)
    await cluster.submit([too_slow] * 3, resources=GPU, key="never")
    await cluster.worker("new", **GPU)
    assert (await cluster.settled())["new"] == 0
    assert sorted((stage.tasks, stage.unmovable) for stage in (await cluster.read()).stages) == [(2, 0), (3, 3)]


@story(**{"distributed.scheduler.work-stealing": False})
async def with_stealing_off_assigned_tasks_are_unmovable_and_queued_ones_are_not(cluster):
    worker = await cluster.worker("first", 1)
    cluster.tasks += cluster.client.map(gated, range(10))
    await cluster.until(lambda: cluster.starts)
    await worker.heartbeat()
    load = await cluster.read()
    assert (load.work_stealing, [(each.ready, each.unmovable) for each in load.stages]) == (False, [(9, 1)]), load
    assert [each.backlog for each in (await cluster.ours.snapshot()).workers] == [1]


@story()
async def a_scheduler_that_cannot_steal_still_reports_its_load_and_logs_one_error(cluster):
    await cluster.worker("first", **GPU)
    await cluster.submit(range(3), resources=GPU)
    await cluster.worker("new", **GPU)
    cluster.scheduler.extensions["stealing"].move_task_request = None
    assert [stage.tasks for stage in (await cluster.read(failure="not callable")).stages] == [3]
    assert len(ERRORS.buffer) == 1, ERRORS.buffer
    ERRORS.flush()


if __name__ == "__main__":
    asyncio.run(main())
