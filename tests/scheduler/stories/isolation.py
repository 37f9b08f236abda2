"""The probe holds a dead worker's tasks, and then keeps the verdict on them."""

import asyncio
from types import SimpleNamespace

import dask.array
from distributed import KilledWorker

from dask_autoscaler.probe.reservations import WRAPPED_METHODS
from dask_autoscaler.scheduler.calls import ProbeConfig
from dask_autoscaler.scheduler.isolation import Orders, Verdict
from tests.scheduler.stories.cluster import ERRORS, gated, main, story
from tests.scheduler.versions import probe_in

ORDINARY, LARGER, CEILING = 10, 20, 40


async def order(cluster, verdicts=None, ceiling=CEILING, others=(), **more):
    """A worker's name gives the size of its pod."""
    workers = cluster.scheduler.workers.items()
    sizes = {address: LARGER if each.name == "larger" else ORDINARY for address, each in workers}
    for group in others:
        sizes = {address: size for address, size in sizes.items() if address not in group.workers}
    orders = Orders("g", ceiling, sizes, verdicts or {}, ordinary=ORDINARY, **more)
    return await cluster.ours.snapshot(config=ProbeConfig(orders=(orders, *others)))


async def die_running(cluster, threads, tasks, **restrictions):
    """Returns the address of the worker that died. `starts` then begins anew."""
    doomed = await cluster.worker("doomed", threads)
    await order(cluster)
    cluster.tasks += cluster.client.map(gated, range(tasks), **restrictions)
    await cluster.until(lambda: len(cluster.starts) == threads)
    await doomed.heartbeat()
    await cluster.kill(doomed)
    cluster.starts.clear()
    return doomed.address


def nap(_):
    pass


@story()
async def tasks_that_shared_a_dead_worker_and_their_like_run_one_at_a_time(cluster):
    dead = await die_running(cluster, threads=4, tasks=12)
    snapshot = await order(cluster)
    assert [(each.address, each.running, each.functions) for each in snapshot.deaths] == [(dead, 4, ("gated",))]
    assert snapshot.isolation.holds[dead].suspects == 4
    await order(cluster, {dead: Verdict(ORDINARY, ORDINARY)})
    await cluster.worker("next", 4)
    await order(cluster)
    await cluster.until(lambda: cluster.starts)
    assert await cluster.settled() == {"next": 1}
    assert not any(task.suspicious for task in cluster.scheduler.tasks.values())
    await cluster.finish()


@story()
async def a_second_death_on_a_fixed_port_before_the_verdict_strands_no_task_of_the_first(cluster):
    port = 0
    for number in (1, 2):
        doomed = await cluster.worker("doomed", 1, port=port)
        await order(cluster)
        await cluster.submit([number])
        await cluster.until(lambda: cluster.starts)
        port = doomed.port
        await cluster.kill(doomed)
        doomed.stop()  # frees the port
        cluster.starts.clear()
    assert (await order(cluster)).isolation.holds[doomed.address].suspects == 2
    await order(cluster, {doomed.address: Verdict(ORDINARY, ORDINARY)})
    await cluster.worker("next")
    await order(cluster)
    await cluster.finish()


@story()
async def a_task_waits_for_its_larger_pod_while_others_run(cluster):
    dead = await die_running(cluster, threads=1, tasks=3)
    await order(cluster, {dead: Verdict(LARGER, LARGER)})
    await cluster.worker("ordinary")
    await order(cluster)
    await cluster.client.gather(cluster.client.map(nap, range(50)))
    assert {(stage.need, stage.ready) for stage in (await cluster.read()).stages} == {(("g", LARGER), 3)}
    await cluster.worker("larger")
    await order(cluster)
    await cluster.finish()
    assert set(cluster.starts) == {"larger"}


@story()
async def a_task_that_began_before_a_more_urgent_one_came_is_a_suspect_with_no_heartbeat_to_say_so(cluster):
    doomed = await cluster.worker("doomed", 1)
    await order(cluster)
    await cluster.submit([cluster.client.submit(abs, -1)])
    await cluster.until(lambda: cluster.starts)
    later = [cluster.client.submit(nap, 0, priority=1), cluster.client.submit(abs, 0, priority=-1)]
    await cluster.until(lambda: cluster.assigned() == {"doomed": 1 + len(later)})
    doomed.periodic_callbacks["heartbeat"].stop()
    cluster.scheduler.workers[doomed.address].executing = {}
    await cluster.kill(doomed)
    snapshot = await order(cluster)
    assert [(each.running, each.functions) for each in snapshot.deaths] == [(1, ("gated", "nap"))]
    assert snapshot.isolation.holds[doomed.address].suspects == 2


@story()
async def a_task_beyond_the_ceiling_fails_with_dasks_own_error_after_dasks_number_of_tries(cluster):
    dead = await die_running(cluster, threads=1, tasks=1)
    snapshot = await order(cluster, {dead: Verdict(2 * CEILING, ORDINARY)}, ORDINARY)
    for _ in range(cluster.scheduler.allowed_failures):
        assert not snapshot.isolation.failures
        snapshot = await die_again(cluster, Verdict(2 * CEILING, ORDINARY), ceiling=ORDINARY)
    (failure,) = snapshot.isolation.failures
    (failed,) = (task for task in cluster.tasks if task.key == failure.task)
    assert isinstance(await failed.exception(), KilledWorker)
    cluster.tasks = cluster.client.map(gated, ["similar"])
    await cluster.worker("ordinary")
    await order(cluster)
    await cluster.finish()


async def too_large_for_ordinary(cluster, count):
    await cluster.worker("ordinary", 1, memory="10GB")
    await order(cluster)
    await submit_with_large_input(cluster, count)


async def submit_with_large_input(cluster, count):
    """Tasks whose one input is over an ordinary worker's limit. With many, Dask would queue them as root tasks."""
    shared = await cluster.client.scatter(0)
    cluster.scheduler.tasks[shared.key].set_nbytes(15 * 10**9)
    cluster.tasks += cluster.client.map(gated, [shared] * count, range(count))
    await cluster.until(lambda: len(cluster.scheduler.tasks) > count)


@story()
async def tasks_whose_inputs_are_too_large_for_their_worker_wait_for_a_larger_pod(cluster):
    await too_large_for_ordinary(cluster, 10)
    assert (await order(cluster)).isolation.large_inputs == {"gated": ("g", 15)}
    assert {(stage.need, stage.ready) for stage in (await cluster.read()).stages} == {(("g", 15), 10)}
    await cluster.worker("larger", memory="20GB")
    await order(cluster)
    await cluster.finish()
    assert set(cluster.starts) == {"larger"}


@story()
async def large_inputs_wait_until_the_size_of_a_worker_that_has_just_joined_is_known(cluster):
    await order(cluster)
    await cluster.worker("ordinary", 1, memory="10GB")
    await submit_with_large_input(cluster, 10)
    await cluster.until(lambda: cluster.scheduler.unrunnable or any(task.done() for task in cluster.tasks))
    assert (await order(cluster)).isolation.large_inputs == {"gated": ("g", 15)}
    await cluster.worker("larger", memory="20GB")
    await order(cluster)
    await cluster.finish()


@story()
async def large_inputs_wait_too_if_the_first_orders_miss_a_worker_that_joined_before_the_probe(cluster):
    await cluster.worker("ordinary", 1, memory="10GB")
    await cluster.ours.snapshot(config=ProbeConfig(orders=(Orders("g", CEILING, ordinary=ORDINARY),)))
    await submit_with_large_input(cluster, 1)
    await cluster.until(lambda: cluster.scheduler.unrunnable or cluster.tasks[0].done())
    assert (await order(cluster)).isolation.large_inputs == {"gated": ("g", 15)}


def is_left_to_dask(cluster):
    return vars(cluster.scheduler).keys().isdisjoint(WRAPPED_METHODS)


@story()
async def without_larger_pods_scheduling_is_dasks_own_but_from_a_death_to_its_verdict(cluster):
    doomed = await cluster.worker("doomed", 2)
    assert not (await order(cluster, ceiling=ORDINARY)).isolation.is_active
    await cluster.submit(range(2))
    assert is_left_to_dask(cluster)
    await cluster.kill(doomed)
    assert list((await order(cluster, ceiling=ORDINARY)).isolation.holds) == [doomed.address]
    await order(cluster, {doomed.address: Verdict()}, ORDINARY)
    assert is_left_to_dask(cluster)


@story()
async def the_tasks_of_a_worker_that_no_group_has_listed_for_long_are_not_held(cluster):
    foreign, config = await cluster.worker("foreign"), ProbeConfig(orders=(Orders("g", ORDINARY, ordinary=ORDINARY),))
    await cluster.ours.snapshot(config=config)
    await cluster.submit([0])
    probe_in(cluster.scheduler).isolation._reservations._newcomers.clear()
    await cluster.kill(foreign)
    assert not (await cluster.ours.snapshot(config=config)).isolation.holds


@story()
async def tasks_that_wait_for_each_other_do_not_wait_for_ever_to_run_alone(cluster):
    dead = await die_running(cluster, threads=2, tasks=2)
    await order(cluster, {dead: Verdict(ORDINARY, ORDINARY)})
    worker = await cluster.worker("next", 3)
    worker.metrics["cpu"] = lambda _: 0  # the scheduler and the client work in this process too
    await order(cluster)
    await cluster.until(lambda: cluster.starts)
    ordinary, reservations = cluster.client.submit(nap, 0), probe_in(cluster.scheduler).isolation._reservations
    while len(cluster.starts) < 2 or not ordinary.done():
        reservations._quiet_since = dict.fromkeys(reservations._quiet_since, 0)
        await order(cluster)
    await cluster.finish()


@story()
async def inputs_that_no_pod_to_be_had_can_hold_get_dasks_own_error(cluster):
    await too_large_for_ordinary(cluster, 1)
    await order(cluster, ceiling=ORDINARY)
    (task,) = cluster.tasks
    assert isinstance(await task.exception(), MemoryError)
    assert [each.task for each in (await order(cluster, ceiling=ORDINARY)).isolation.failures] == [task.key]
    ERRORS.flush()


@story()
async def a_task_that_waits_for_subtasks_is_not_blamed_for_those_that_share_its_worker(cluster):
    dead = await die_running(cluster, threads=1, tasks=1)
    await order(cluster, {dead: Verdict(ORDINARY, ORDINARY)})
    second = await cluster.worker("second", 1)
    await order(cluster)
    await cluster.until(lambda: cluster.starts)
    (parent,) = cluster.scheduler.workers[second.address].processing
    cluster.scheduler.workers[second.address].add_to_long_running(parent)
    child = cluster.client.submit(gated, "child", key="child-1")
    await cluster.until(lambda: cluster.assigned() == {"second": 2})
    await cluster.kill(second)
    assert (await order(cluster)).isolation.holds[second.address].task == child.key


async def lose_subtask(cluster, verdict):
    """A subtask kills the worker on which its parent waits, and is forgotten with the client that the parent had."""
    doomed = await cluster.worker(f"doomed-{len(cluster.starts)}", 1)
    await order(cluster)
    await cluster.until(lambda: cluster.scheduler.workers[doomed.address].processing and doomed.name in cluster.starts)
    (parent,) = cluster.scheduler.workers[doomed.address].processing
    cluster.scheduler.workers[doomed.address].add_to_long_running(parent)
    child = cluster.client.submit(gated, "child", key="child-1")
    await cluster.until(lambda: "child-1" in cluster.scheduler.tasks)
    await order(cluster)
    assert cluster.assigned() == {doomed.name: 2}
    await cluster.kill(doomed)
    child.release()
    await cluster.until(lambda: "child-1" not in cluster.scheduler.tasks)
    return (await order(cluster, {doomed.address: verdict}, ORDINARY)).isolation.kinds, parent.suspicious


@story()
async def a_forgotten_subtask_teaches_its_kind_and_deaths_that_teach_nothing_count_against_its_parent(cluster):
    dead = await die_running(cluster, threads=1, tasks=1)
    await order(cluster, {dead: Verdict(ORDINARY, ORDINARY)})
    kinds, suspicious = await lose_subtask(cluster, Verdict(LARGER, ORDINARY))
    assert ({each.name for each in kinds}, suspicious) == ({"gated", "child"}, 0)
    _, suspicious = await lose_subtask(cluster, Verdict(LARGER, LARGER))
    assert suspicious == 1


@story()
async def suspects_follow_the_first_of_them_that_does_not_fit(cluster):
    dead = await die_running(cluster, threads=3, tasks=3)
    await order(cluster, {dead: Verdict(ORDINARY, ORDINARY)})
    second = await cluster.worker("second")
    await order(cluster)
    await cluster.until(lambda: cluster.starts)
    await cluster.kill(second)
    await order(cluster, {second.address: Verdict(LARGER, LARGER)})
    assert {(stage.need, stage.ready) for stage in (await cluster.read()).stages} == {(("g", LARGER), 3)}


@story()
async def a_death_of_another_cause_is_left_to_dask(cluster):
    dead = await die_running(cluster, threads=2, tasks=2)
    await order(cluster, {dead: Verdict()})
    await cluster.worker("next", 2)
    await cluster.until(lambda: len(cluster.starts) == 2)
    assert [task.suspicious for task in cluster.scheduler.tasks.values()] == [1, 1]


@story()
async def a_kind_that_needed_more_in_an_earlier_run_waits_for_its_pod_with_no_death(cluster):
    await cluster.worker("ordinary")
    await cluster.ours.snapshot(config=ProbeConfig(orders=(Orders("g", CEILING, remembered={"gated": LARGER}),)))
    cluster.tasks += cluster.client.map(gated, range(2))
    await cluster.worker("larger")
    await order(cluster)
    await cluster.finish()
    assert cluster.starts == ["larger"] * 2


@story()
async def a_like_task_that_comes_when_its_pod_is_already_there_runs_on_it(cluster):
    dead = await die_running(cluster, threads=1, tasks=1)
    await order(cluster, {dead: Verdict(LARGER, LARGER)})
    await cluster.worker("ordinary")
    await cluster.worker("larger")
    await order(cluster)
    await cluster.finish()
    cluster.tasks += cluster.client.map(gated, cluster.client.map(nap, range(3)))
    await cluster.finish()
    assert cluster.starts == ["larger"] * 4


@story()
async def an_ordinary_task_that_comes_while_the_only_worker_is_taken_runs_afterwards(cluster):
    dead = await die_running(cluster, threads=1, tasks=1)
    await order(cluster, {dead: Verdict(ORDINARY, ORDINARY)})
    await cluster.worker("next")
    await order(cluster)
    await cluster.until(lambda: cluster.starts)
    ordinary = cluster.client.submit(nap, 0)
    await cluster.until(lambda: cluster.scheduler.unrunnable)
    await cluster.finish()
    await order(cluster)
    assert not cluster.scheduler.unrunnable
    await ordinary


async def die_again(cluster, verdict, threads=1, ceiling=CEILING):
    """The next task to start kills a new worker too."""
    doomed = await cluster.worker(f"doomed-{len(cluster.scheduler.get_events('all'))}", threads)
    await order(cluster, ceiling=ceiling)
    await cluster.until(lambda: cluster.starts)
    await cluster.kill(doomed)
    cluster.starts.clear()
    return await order(cluster, {doomed.address: verdict}, ceiling)


@story()
async def a_task_that_is_pinned_to_a_host_is_forgiven_no_death_that_it_died_alone(cluster):
    dead = await die_running(cluster, threads=1, tasks=1, workers=["127.0.0.1"])
    await order(cluster, {dead: Verdict(ORDINARY, ORDINARY)})
    for _ in range(3):
        await die_again(cluster, Verdict(ORDINARY, ORDINARY))
    assert isinstance(await cluster.tasks[0].exception(), KilledWorker)
    ERRORS.flush()


@story()
async def a_death_that_changes_nothing_for_a_task_counts_against_it(cluster):
    dead = await die_running(cluster, threads=1, tasks=1)
    await order(cluster, {dead: Verdict(ORDINARY, ORDINARY)})
    await die_again(cluster, Verdict(ORDINARY, ORDINARY))
    assert [task.suspicious for task in cluster.scheduler.tasks.values()] == [1]


def rechunked(cluster):
    with dask.config.set({"array.chunk-size": "64B"}):  # or the chunks would be merged before the shuffle
        array = dask.array.ones((4, 4), chunks=(1, 4)).rechunk((4, 1), method="p2p")
        return cluster.client.compute(array.sum(), optimize_graph=False)


@story()
async def no_remembered_need_holds_up_a_shuffles_barrier_or_outputs_or_a_pinned_task(cluster):
    worker = await cluster.worker("ordinary")
    total = rechunked(cluster)
    await total
    tasks = cluster.scheduler.tasks.values()
    (barrier,) = (task for task in tasks if str(task.key).startswith("shuffle-barrier"))
    kinds = [task.prefix.name for task in (barrier, *barrier.dependents)]
    total.release()
    await cluster.until(lambda: not tasks)

    await order(cluster, remembered=dict.fromkeys([*kinds, "nap"], LARGER))
    assert await rechunked(cluster) == 16
    await cluster.client.submit(nap, 0, workers=[worker.address])


@story()
async def a_shuffle_goes_on_when_the_tasks_of_a_dead_worker_are_released_while_its_barrier_waits(cluster):
    worker = await cluster.worker("ordinary")
    await order(cluster)
    isolation = probe_in(cluster.scheduler).isolation
    # No test can time a death so that only the barrier is assigned, so the barrier is put into a hold by hand.
    isolation._reservations._diverts = lambda task, _: str(task.key).startswith("shuffle-barrier")
    total = rechunked(cluster)
    await cluster.until(lambda: cluster.scheduler.unrunnable)
    isolation._reservations._diverts = lambda *_: False
    isolation._verdicts._holds[worker.address] = SimpleNamespace(assigned=list(cluster.scheduler.unrunnable))
    isolation._verdicts.release(worker.address)
    assert await total == 16


@story()
async def a_task_that_needs_resources_which_larger_pods_lack_runs_alone_where_they_are(cluster):
    await order(cluster)
    doomed = await cluster.worker("doomed", 1, GPU=2)
    await order(cluster)
    await cluster.submit([0], resources={"GPU": 2})
    await cluster.kill(doomed)
    await order(cluster, {doomed.address: Verdict(LARGER, LARGER)}, resources={"GPU": 1})
    await cluster.worker("ordinary", GPU=2)
    await order(cluster, resources={"GPU": 1})
    await cluster.until(lambda: "ordinary" in cluster.starts)


async def needs(cluster):
    return {stage.need for stage in (await cluster.read()).stages}


@story()
async def a_stalled_need_passes_to_a_group_with_the_same_resources_and_never_back(cluster):
    dead = await die_running(cluster, threads=1, tasks=2)
    await order(cluster, {dead: Verdict(LARGER, LARGER)})
    others = [Orders("gpu", CEILING, resources={"GPU": 1}), Orders("small", ORDINARY), Orders("steady", CEILING)]
    await order(cluster, others=others)
    await order(cluster, others=others, stalled=(LARGER,))
    assert await needs(cluster) == {("steady", LARGER)}
    await order(cluster, others=[Orders("steady", CEILING, stalled=(LARGER,))])
    assert await needs(cluster) == {("steady", LARGER)}


@story()
async def stalled_tasks_that_only_have_to_run_alone_do_so_in_a_smaller_pod_and_get_more_if_they_die_there(cluster):
    dead = await die_running(cluster, threads=2, tasks=2)
    await order(cluster, {dead: Verdict(ORDINARY, ORDINARY)})
    small = await cluster.worker("small")
    others = [Orders("plain", workers={small.address: ORDINARY // 2})]
    await order(cluster, others=others)
    assert await cluster.settled() == {"small": 0}
    await order(cluster, others=others, stalled=(ORDINARY,))
    assert await cluster.settled() == {"small": 1}

    await cluster.kill(small)
    await order(cluster, others=[Orders("plain", verdicts={small.address: Verdict(ORDINARY // 2 + 1)})])
    assert ("g", ORDINARY // 2 + 1) in await needs(cluster)
    assert not any(task.suspicious for task in cluster.scheduler.tasks.values())


async def strand_tasks(cluster):
    dead = await die_running(cluster, threads=1, tasks=3)
    await order(cluster, {dead: Verdict(LARGER, LARGER)})
    await cluster.worker("ordinary")
    await order(cluster)
    assert await cluster.settled() == {"ordinary": 0}
    return probe_in(cluster.scheduler)


async def finish_as_dask_would(cluster):
    await cluster.until(lambda: len(cluster.starts) == 3)
    assert is_left_to_dask(cluster)
    await cluster.finish()


@story()
async def no_task_waits_once_the_orders_have_lapsed(cluster):
    probe = await strand_tasks(cluster)
    probe.now += 30
    await finish_as_dask_would(cluster)


@story()
async def no_task_waits_once_the_setting_is_removed(cluster):
    await strand_tasks(cluster)
    await order(cluster, ceiling=0)
    await finish_as_dask_would(cluster)


@story()
async def no_task_waits_once_the_probe_is_removed(cluster):
    await (await strand_tasks(cluster)).close()
    await finish_as_dask_would(cluster)


if __name__ == "__main__":
    asyncio.run(main())
