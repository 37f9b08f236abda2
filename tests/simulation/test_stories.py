"""Single stories, each about one guarantee. They run in simulated time, so long waits cost nothing."""

import pytest

from dask_autoscaler.settings import SizingPolicy
from dask_autoscaler.simulation.kubernetes import SimPodSpec, WriteFailed
from dask_autoscaler.simulation.loop import sleep
from dask_autoscaler.simulation.scheduler import SimSchedulerPort
from dask_autoscaler.simulation.tasks import SimTask
from harness.simulation.records import Ending
from tests.simulation.stories import occupy, reasons, results_lost, start, start_shuffle


def test_a_retired_worker_that_joins_again_before_its_pod_is_deleted_is_drained_again(monkeypatch):
    world, group = start(2, has_hook=False)

    async def refuse(*_):
        raise WriteFailed

    with monkeypatch.context() as patch:
        patch.setattr(group.fleet, "remove", refuse)
        group.fleet.set_replicas(1)
        world.timeline.run(30, until=lambda: len(world.dask.workers) == 1)
        world.timeline.run(30, until=lambda: len(world.dask.workers) == 2)
        tasks = occupy(world, 20)
    world.timeline.run(60)
    assert ([task.starts for task in tasks], world.dask.losses, len(world.dask.workers)) == ([1, 1], [], 1)


def test_tasks_are_moved_only_for_an_autoscaler_that_acts_and_never_to_a_silent_worker(monkeypatch):
    world, group = start(2)
    configs, configure = [], SimSchedulerPort.configure
    monkeypatch.setattr(SimSchedulerPort, "configure", lambda port, each: (configs.append(each), configure(port, each)))
    for recommends_only in (True, False):
        group.autoscale(SizingPolicy(2, 2, recommends_only=recommends_only))
        world.timeline.run(5)
        assert (configs[-1].steals, configs[-1].spared) == (not recommends_only, ())
    hung, _ = world.dask.workers.values()
    world.dask.hang(hung, 100)
    world.timeline.run(90)
    assert configs[-1].spared == (hung.address,)


def test_a_pod_that_joins_while_the_count_is_being_lowered_for_it_stays(monkeypatch):
    world, group = start(1, has_hook=False)
    group.fleet.set_replicas(2)
    world.timeline.run(1)
    scale = group.fleet.scale

    async def scale_slowly(replicas):
        await sleep(10)
        occupy(world, 300)
        return await scale(replicas)

    with monkeypatch.context() as patch:
        patch.setattr(group.fleet, "scale", scale_slowly)
        group.autoscale(SizingPolicy(1, 2, scale_down_delay=0))
        world.timeline.run(5)
    world.timeline.run(200)
    assert (world.dask.losses, group.fleet.replicas, len(world.dask.workers)) == ([], 2, 2)


def test_a_scale_down_that_is_called_off_has_no_deadline_and_the_next_has_its_own():
    world, group = start(2)
    occupy(world, 1000)
    for replicas, seconds in ((1, 5), (2, 100), (1, 39)):
        group.fleet.set_replicas(replicas)
        world.timeline.run(seconds)
        assert world.dask.losses == []
    world.timeline.run(5)
    assert [len(loss.tasks) for loss in world.dask.losses] == [1]
    assert len(group.fleet.deployments) == 1


def test_the_last_chance_to_move_results_is_not_cut_short_because_most_of_them_have_gone(monkeypatch):
    world, group = start(2, timeout=5)
    large = [world.dask.scatter(worker, int(0.6 * worker.memory)) for worker in world.dask.workers.values()]
    for worker in world.dask.workers.values():
        world.dask.scatter(worker, 100)
    copy_results = world.dask.copy_results

    async def copy_slowly(*arguments):
        await sleep(25)
        await copy_results(*arguments)

    monkeypatch.setattr(world.dask, "copy_results", copy_slowly)
    group.fleet.set_replicas(1)
    world.timeline.run(25)
    world.dask.release(large)
    world.timeline.run(60)
    assert (world.dask.losses, len(world.dask.workers)) == ([], 1)


@pytest.mark.parametrize("queue_delay", [0, 5])
def test_drains_and_their_deadlines_go_on_however_late_the_reconciles_run(queue_delay):
    world, group = start(3, queue_delay=queue_delay)
    occupy(world, 1000)
    group.fleet.set_replicas(1)
    world.timeline.run(70)
    assert (len(group.fleet.deployments), reasons(world)) == (1, ["DrainTimedOut"] * 2)


def test_a_count_that_was_declined_is_not_announced(monkeypatch):
    world, group = start(0)

    async def decline(_):
        return False

    monkeypatch.setattr(group.fleet, "scale", decline)
    group.autoscale(SizingPolicy(2, 2))
    world.timeline.run(10)
    assert (group.report.decision.replicas, reasons(world)) == (2, [])


def test_a_users_count_is_theirs_even_if_the_autoscaler_once_wrote_the_same():
    world, group = start(4)
    group.autoscale(SizingPolicy(0, 4, scale_down_delay=0, max_step_down=1))
    world.timeline.run(60)
    world.dask.submit([SimTask("nap", 25) for _ in range(40)])
    world.timeline.run(20)
    assert group.fleet.replicas == 4
    group.fleet.set_replicas(2)
    world.timeline.run(3)
    assert (group.fleet.replicas, reasons(world)[-1]) == (2, "ResizedByOrder")


def test_in_a_rollout_results_go_to_new_pods_and_not_to_the_next_that_will_leave():
    world, group = start(3, timeout=600)
    old = list(world.dask.workers.values())
    for worker, size in zip(old, (100, 200, 300), strict=True):
        world.dask.scatter(worker, size * 10**6 // 3)
    held = {worker: worker.held_bytes for worker in old}
    group.fleet.set_revision(1)
    world.timeline.run(300)
    assert world.dask.losses == []
    assert {worker: worker.held_bytes for worker in old} == held
    assert not set(old) & set(world.dask.workers.values())


@pytest.mark.parametrize("restarts", [False, True])
def test_a_rollout_that_waits_for_a_pod_keeps_its_clock_while_the_scheduler_is_unreachable(restarts):
    world, group = start(1, rpc=False)
    occupy(world, 1000)
    group.fleet.set_revision(1)
    for _ in range(4):
        world.timeline.run(20)
        world.scheduler.cut_off(5)
        if restarts:
            world.kill_operator(1)
    assert reasons(world) == ["DrainTimedOut"]


def test_an_eviction_while_the_scheduler_cannot_be_reached_leaves_no_surplus_for_lifo():
    world, group = start(1, has_hook=False)
    world.scheduler.cut_off(45)
    world.kubernetes.evict(group.fleet.pods[0])
    world.timeline.run(60)
    assert (reasons(world), len(world.kubernetes.logs)) == ([], 2)


def test_a_pod_that_timed_out_is_reported_so_though_the_count_is_raised_at_once():
    world, group = start(1, queue_delay=2)
    world.dask.scatter(*world.dask.workers.values(), 1000)
    world.timeline.run(5)
    group.fleet.set_replicas(0)
    world.timeline.run(60, until=lambda: world.dask.losses)
    group.fleet.set_replicas(1)
    world.timeline.run(30)
    assert reasons(world) == ["DrainTimedOut"]


def test_a_task_that_no_heartbeat_has_shown_yet_counts_as_dropped():
    world, group = start(2, heartbeat_interval=2)
    occupy(world, 20)
    world.kubernetes.evict(pod := group.fleet.pods[0])
    world.timeline.run(0.1)
    world.dask.remove(pod.worker, Ending.CRASHED)
    world.timeline.run(5)
    assert reasons(world) == ["WorkerLost"]


def test_a_further_scale_down_has_the_whole_timeout_for_a_pod_that_is_already_leaving():
    world, group = start(3)
    tasks = occupy(world, 60)
    group.fleet.set_replicas(2)
    world.timeline.run(30)
    group.fleet.set_replicas(1)
    world.timeline.run(60)
    assert ([task.starts for task in tasks], len(world.dask.workers)) == ([1, 1, 1], 1)


def test_results_that_take_long_to_move_do_not_wait_for_headroom_in_a_short_grace_period():
    world, group = start(2, timeout=600, spec=SimPodSpec(startup=60, grace_period=45))
    for worker in world.dask.workers.values():
        for _ in range(5):
            world.dask.scatter(worker, 400_000_000)
    world.timeline.run(5)
    world.kubernetes.evict(group.fleet.pods[0])
    world.timeline.run(60)
    assert (world.dask.losses, reasons(world)) == ([], ["WorkerRetired"])


def test_the_autoscaler_keeps_the_idle_workers_of_a_shuffle_until_it_ends():
    world, group = start(3)
    transfer, outputs = start_shuffle(world, 100)
    group.autoscale(SizingPolicy(1, 3, scale_down_delay=0, data_scale_down_delay=0))
    world.timeline.run(90)
    assert len(world.dask.workers) == 3
    world.timeline.run(90)
    assert (transfer.starts, {task.state for task in outputs}, len(world.dask.workers)) == (1, {"memory"}, 1)


def test_a_shuffle_starts_again_when_a_worker_of_it_crashes():
    world, _ = start(3)
    transfer, outputs = start_shuffle(world, 20)
    world.timeline.run(10)
    world.dask.remove(next(each for each in world.dask.workers.values() if not each.running), Ending.CRASHED)
    world.timeline.run(15)
    assert (transfer.starts, transfer.state) == (2, "processing")
    world.timeline.run(15)
    assert {task.state for task in outputs} == {"memory"}


def test_a_shuffle_that_begins_while_results_are_copied_is_not_stalled_by_the_cordon():
    world, group = start(2, timeout=600)
    for worker in world.dask.workers.values():
        world.dask.scatter(worker, 800_000_000 if worker is group.fleet.pods[0].worker else 1)
    world.kubernetes.evict(group.fleet.pods[0])
    world.timeline.run(30, until=lambda: world.scheduler.hand_overs)
    transfer, _ = start_shuffle(world, 20)
    world.timeline.run(100)
    assert (transfer.starts, world.dask.losses, reasons(world)) == (1, [], ["WorkerRetired"])


def test_a_paused_worker_starts_no_task_until_it_resumes():
    world, _ = start(1)
    world.dask.pause(*world.dask.workers.values(), 50)
    (task,) = occupy(world, 1)
    world.timeline.run(49)
    assert task.starts == 0
    world.timeline.run(3)
    assert task.state == "memory"


def test_results_are_pushed_to_a_paused_worker_when_time_runs_out():
    world, group = start(2)
    for worker in world.dask.workers.values():
        world.dask.scatter(worker, 1000)
        world.dask.pause(worker, 1000)
    group.fleet.set_replicas(1)
    world.timeline.run(60)
    assert ([len(worker.results) for worker in world.dask.workers.values()], world.dask.losses) == ([2], [])


def test_a_second_group_grows_only_for_work_beyond_the_default_groups_maximum():
    def sizes(default_maximum):
        world, default = start(0)
        extra = world.add_group("extra", SimPodSpec(startup=5))
        default.autoscale(SizingPolicy(0, default_maximum))
        extra.autoscale(SizingPolicy(0, 10))
        world.dask.submit([SimTask("nap", 200) for _ in range(5)])
        world.timeline.run(100)
        return default.fleet.replicas, extra.fleet.replicas

    assert (sizes(10), sizes(2)) == ((5, 0), (2, 3))


def test_a_group_hands_its_last_results_to_another_group():
    world, default = start(1)
    result = world.dask.scatter(*world.dask.workers.values(), 1000)
    extra = world.add_group("extra", SimPodSpec(startup=5, memory=4 * 10**9))
    extra.fleet.set_replicas(1)
    default.fleet.set_replicas(0)
    world.timeline.run(30)
    assert (list(result.holders), default.fleet.pods) == ([extra.fleet.pods[0].worker], [])


def test_an_evicted_worker_that_is_silent_for_a_while_survives_a_slow_write(monkeypatch):
    world, group = start(2)
    worker = group.fleet.pods[0].worker
    world.dask.scatter(worker, 1000)
    world.dask.hang(worker, 60)
    add = group.fleet.add

    async def add_slowly(pods):
        await sleep(20)
        await add(pods)

    monkeypatch.setattr(group.fleet, "add", add_slowly)
    world.kubernetes.evict(group.fleet.pods[0])
    world.timeline.run(100)
    assert results_lost(world) == 0


def test_a_silent_worker_of_a_shuffle_has_until_the_deadline_to_wake():
    world, group = start(2, timeout=600)
    transfer, _ = start_shuffle(world, 60)
    world.dask.hang(next(each for each in world.dask.workers.values() if not each.running), 40)
    group.fleet.set_replicas(1)
    world.timeline.run(200)
    assert transfer.starts == 1


def test_a_worker_that_is_wanted_again_during_its_last_save_drops_no_task():
    world, group = start(2)
    for worker in world.dask.workers.values():
        world.dask.scatter(worker, 900_000_000)
    group.fleet.set_replicas(1)
    world.timeline.run(60, until=lambda: world.scheduler.hand_overs)
    group.fleet.set_replicas(2)
    occupy(world, 100)
    world.timeline.run(200)
    assert world.dask.losses == []


def test_a_result_that_comes_during_the_last_save_is_pushed_to_a_paused_worker_too():
    world, group = start(2)
    for worker in world.dask.workers.values():
        world.dask.scatter(worker, 500_000_000)
    occupy(world, 45)
    for worker in world.dask.workers.values():
        world.dask.pause(worker, 1000)
    group.fleet.set_replicas(1)
    world.timeline.run(100)
    assert results_lost(world) == 0
