"""Single stories, each about one guarantee, with the time that they take for nothing."""

import pytest

from dask_autoscaler.model.policy import DrainPolicy, SizingPolicy
from dask_autoscaler.simulation.conditions import Conditions
from dask_autoscaler.simulation.kubernetes import WriteFailed
from dask_autoscaler.simulation.loop import sleep
from dask_autoscaler.simulation.tasks import SimTask
from dask_autoscaler.simulation.world import World


def start(pods, timeout=40, **conditions):
    world = World(Conditions(startup=5, **conditions), drain=DrainPolicy(timeout))
    world.kubernetes.set_replicas(pods)
    world.timeline.run(30)
    return world


def occupy(world, seconds):
    tasks = [SimTask("nap", seconds, wanted=True) for _ in world.dask.workers]
    world.dask.submit(tasks)
    return tasks


def reasons(world):
    return [event.reason for _, event in world.journal.events]


def test_a_retired_worker_that_joins_again_before_its_pod_is_deleted_is_drained_again(monkeypatch):
    world = start(2, hands_over=False)

    async def refuse(*_):
        raise WriteFailed

    with monkeypatch.context() as patch:
        patch.setattr(world.kubernetes, "remove", refuse)
        world.kubernetes.set_replicas(1)
        world.timeline.run(30, until=lambda: len(world.dask.workers) == 1)
        world.timeline.run(30, until=lambda: len(world.dask.workers) == 2)
        tasks = occupy(world, 20)
    world.timeline.run(60)
    assert ([task.starts for task in tasks], world.dask.losses, len(world.dask.workers)) == ([1, 1], [], 1)


def test_a_pod_that_joins_while_the_count_is_being_lowered_for_it_stays(monkeypatch):
    world = start(1, hands_over=False)
    world.kubernetes.set_replicas(2)
    world.timeline.run(1)
    scale = world.kubernetes.scale

    async def scale_slowly(replicas):
        await sleep(10)
        occupy(world, 300)
        return await scale(replicas)

    with monkeypatch.context() as patch:
        patch.setattr(world.kubernetes, "scale", scale_slowly)
        world.autoscale(SizingPolicy(1, 2, scale_down_delay=0))
        world.timeline.run(5)
    world.timeline.run(200)
    assert (world.dask.losses, world.kubernetes.replicas, len(world.dask.workers)) == ([], 2, 2)


def test_a_scale_down_that_is_called_off_has_no_deadline_and_the_next_has_its_own():
    world = start(2)
    occupy(world, 1000)
    for replicas, seconds in ((1, 5), (2, 100), (1, 39)):
        world.kubernetes.set_replicas(replicas)
        world.timeline.run(seconds)
        assert world.dask.losses == []
    world.timeline.run(5)
    assert [loss.tasks for loss in world.dask.losses] == [1]
    assert len(world.kubernetes.deployments) == 1


@pytest.mark.parametrize("queue_delay", [0, 5])
def test_drains_and_their_deadlines_go_on_however_late_the_passes_run(queue_delay):
    world = start(3, queue_delay=queue_delay)
    occupy(world, 1000)
    world.kubernetes.set_replicas(1)
    world.timeline.run(70)
    assert (len(world.kubernetes.deployments), reasons(world)) == (1, ["DrainTimedOut"] * 2)


def test_a_count_that_was_declined_is_not_announced(monkeypatch):
    world = start(0)

    async def decline(_):
        return False

    monkeypatch.setattr(world.kubernetes, "scale", decline)
    world.autoscale(SizingPolicy(2, 2))
    world.timeline.run(10)
    assert (world.report.decision.replicas, reasons(world)) == (2, [])


def test_a_users_count_is_theirs_even_if_the_autoscaler_once_wrote_the_same():
    world = start(4)
    world.autoscale(SizingPolicy(0, 4, scale_down_delay=0, max_step_down=1))
    world.timeline.run(60)
    world.dask.submit([SimTask("nap", 25) for _ in range(40)])
    world.timeline.run(20)
    assert world.kubernetes.replicas == 4
    world.kubernetes.set_replicas(2)
    world.timeline.run(3)
    assert (world.kubernetes.replicas, reasons(world)[-1]) == (2, "ResizedByOrder")


def test_in_a_rollout_results_go_to_new_pods_and_not_to_the_next_that_will_leave():
    world = start(3, timeout=600, max_surge=1)
    old = list(world.dask.workers.values())
    for worker, size in zip(old, (100, 200, 300), strict=True):
        world.dask.scatter(worker, size * 10**6 // 3)
    held = {worker: worker.held_bytes for worker in old}
    world.kubernetes.set_revision(1)
    world.timeline.run(300)
    assert world.dask.losses == []
    assert {worker: worker.held_bytes for worker in old} == held
    assert not set(old) & set(world.dask.workers.values())


@pytest.mark.parametrize("restarts", [False, True])
def test_a_rollout_that_waits_for_a_pod_keeps_its_clock_while_the_scheduler_is_unheard(restarts):
    world = start(1, rpc=False)
    occupy(world, 1000)
    world.kubernetes.set_revision(1)
    for _ in range(4):
        world.timeline.run(20)
        world.scheduler.cut_off(5)
        if restarts:
            world.kill_operator(1)
    assert reasons(world) == ["DrainTimedOut"]


def test_an_eviction_while_the_scheduler_cannot_be_reached_leaves_no_surplus_for_lifo():
    world = start(1, hands_over=False)
    world.scheduler.cut_off(45)
    world.kubernetes.evict(world.kubernetes.pods[0])
    world.timeline.run(60)
    assert (reasons(world), len(world.kubernetes.every_pod)) == ([], 2)


def test_a_pod_that_timed_out_is_reported_so_though_the_count_is_raised_at_once():
    world = start(1, queue_delay=2)
    world.dask.scatter(*world.dask.workers.values(), 1000)
    world.timeline.run(5)
    world.kubernetes.set_replicas(0)
    world.timeline.run(60, until=lambda: world.dask.losses)
    world.kubernetes.set_replicas(1)
    world.timeline.run(30)
    assert reasons(world) == ["DrainTimedOut"]


def test_a_task_that_no_heartbeat_has_shown_yet_counts_as_dropped():
    world = start(2, heartbeat_interval=2)
    occupy(world, 20)
    world.kubernetes.evict(pod := world.kubernetes.pods[0])
    world.timeline.run(0.1)
    world.dask.remove(pod.worker, "crashed")
    world.timeline.run(5)
    assert reasons(world) == ["WorkerLost"]


def test_a_further_scale_down_has_the_whole_timeout_for_a_pod_that_is_already_leaving():
    world = start(3)
    tasks = occupy(world, 60)
    world.kubernetes.set_replicas(2)
    world.timeline.run(30)
    world.kubernetes.set_replicas(1)
    world.timeline.run(60)
    assert ([task.starts for task in tasks], len(world.dask.workers)) == ([1, 1, 1], 1)


def test_results_that_take_long_to_move_do_not_wait_for_headroom_in_a_short_grace_period():
    world = World(Conditions(startup=60, grace_period=45))
    world.kubernetes.set_replicas(2)
    world.timeline.run(120)
    for worker in world.dask.workers.values():
        for _ in range(5):
            world.dask.scatter(worker, 400_000_000)
    world.timeline.run(5)
    world.kubernetes.evict(world.kubernetes.pods[0])
    world.timeline.run(60)
    assert (world.dask.losses, reasons(world)) == ([], ["WorkerRetired"])
