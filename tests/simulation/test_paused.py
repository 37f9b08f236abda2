"""A worker that stays paused is replaced, and that costs no work."""

import math

import pytest

from dask_autoscaler.settings import SizingPolicy
from tests.simulation.stories import (
    deployments,
    occupy,
    pods_ever,
    reasons,
    seconds_to_finish,
    seconds_until,
    start,
    start_shuffle,
    stays_as_it_is,
    submit,
)

TIMEOUT = 300
MB = 10**6


def leak_everywhere(world, held=MB):
    """Returns the results that the leaking workers hold."""
    workers = list(world.dask.workers.values())
    results = [world.dask.scatter(worker, held // 10) for worker in workers for _ in range(10)]
    for worker in workers:
        world.dask.leak(worker)
    return results


def is_leaking(world):
    return any(worker in world.dask.leaked for worker in world.dask.workers.values())


def is_intact(world, results):
    return all(each.holders for each in results) and not world.dask.losses


@pytest.mark.parametrize("held", [MB, 2000 * MB], ids=["few results", "more than fit in memory"])
@pytest.mark.parametrize(("pods", "surge", "autoscaled"), [(1, 1, False), (1, 0, False), (1, 1, True), (4, 1, True)])
def test_leaking_workers_are_replaced_with_their_results_and_one_extra_pod(pods, surge, autoscaled, held):
    world, group = start(pods)
    group.fleet.max_surge, group.fleet.max_unavailable = surge, 1 - surge
    group.autoscale(SizingPolicy(0, pods) if autoscaled else None)
    results = leak_everywhere(world, held)
    submit(world, 4, 1)
    assert stays_as_it_is(world, TIMEOUT - 1)

    def replaced():
        assert deployments(group) <= [pods + 1]
        return not is_leaking(world)

    assert seconds_until(world, replaced, 2000) < math.inf
    assert seconds_to_finish(world) < 30
    world.timeline.run(30)
    assert is_intact(world, results)
    assert deployments(group) == [group.fleet.replicas]
    assert reasons(world).count("WorkerPaused") == pods


def test_a_long_task_on_the_paused_worker_finishes_and_holds_up_no_other_replacement():
    world, group = start(2)
    (long,) = submit(world, 1, 2000, wanted=True)
    world.timeline.run(1)
    results = leak_everywhere(world)
    world.timeline.run(TIMEOUT + 60)
    assert sorted(worker in world.dask.leaked for worker in world.dask.workers.values()) == [False, False, True]
    world.timeline.run(2000)
    assert (long.starts, is_intact(world, [long, *results]), is_leaking(world), pods_ever(group)) == (1, True, False, 4)


def test_a_shuffle_that_a_leaking_worker_stalls_starts_again_without_it():
    world, group = start(2)
    transfer, outputs = start_shuffle(world, 10)
    world.timeline.run(1)
    leaking = next(worker for worker in world.dask.workers.values() if not worker.running)
    result = world.dask.scatter(leaking, MB)
    world.dask.leak(leaking)
    assert TIMEOUT < seconds_to_finish(world) < TIMEOUT + 60
    assert (transfer.starts, all(each.holders for each in (result, *outputs)), deployments(group)) == (2, True, [2])


def test_a_restarted_operator_finishes_the_replacement_that_was_begun():
    world, group = start(1)
    group.fleet.nodes.provide(1)
    results = leak_everywhere(world)
    world.timeline.run(TIMEOUT + 10)
    world.kill_operator(5)
    assert stays_as_it_is(world, 100)
    group.fleet.nodes.provide(2)
    world.timeline.run(30)
    assert (is_leaking(world), is_intact(world, results), pods_ever(group)) == (False, True, 2)


def test_a_paused_pod_with_nothing_to_save_makes_room_for_its_replacement():
    world, group = start(1)
    group.fleet.nodes.provide(1)
    world.dask.leak(*world.dask.workers.values())
    submit(world, 1, 1)
    assert TIMEOUT < seconds_to_finish(world) < TIMEOUT + 60


def test_a_worker_that_resumes_works_on_until_its_replacement_has_joined():
    world, group = start(2)
    group.fleet.nodes.provide(2)
    paused, other = world.dask.workers.values()
    world.dask.scatter(paused, 100 * MB)
    world.dask.scatter(other, 550 * MB)
    world.dask.pause(paused, TIMEOUT + 20)
    world.timeline.run(TIMEOUT + 30)
    tasks = occupy(world, 1000)
    world.timeline.run(10)
    assert [task.starts for task in tasks] == [1, 1]
    group.fleet.nodes.provide(3)
    world.timeline.run(1100)
    assert (is_intact(world, tasks), deployments(group), paused.address in world.dask.workers) == (True, [2], False)


def test_a_scale_down_is_carried_out_though_the_paused_pod_waits_for_a_replacement():
    world, group = start(1)
    group.fleet.nodes.provide(1)
    leak_everywhere(world)
    world.timeline.run(TIMEOUT + 10)
    group.fleet.set_replicas(0)
    assert group.drain.timeout < seconds_until(world, lambda: deployments(group) == [0]) < group.drain.timeout + 30


def test_a_scale_down_of_other_pods_sets_no_deadline_for_the_paused_workers_task():
    world, group = start(3)
    (long,) = submit(world, 1, 1000)
    world.timeline.run(1)
    world.dask.leak(next(worker for worker in world.dask.workers.values() if worker.running))
    world.timeline.run(TIMEOUT + 30)
    group.fleet.set_replicas(2)
    world.timeline.run(1000)
    assert (long.starts, deployments(group), is_leaking(world)) == (1, [2], False)


def test_a_worker_that_its_own_results_fill_gets_more_pods_and_is_not_replaced():
    world, group = start(1)
    group.autoscale(SizingPolicy(1, 3))
    (worker,) = world.dask.workers.values()
    world.dask.scatter(worker, int(0.7 * worker.memory))
    world.dask.pause(worker, math.inf)
    world.timeline.run(3 * TIMEOUT)
    assert (worker.address in world.dask.workers, pods_ever(group)) == (True, 2)
    assert "its own results" in group.report.problem.message
    assert reasons(world).count("WorkerPaused") == 1


@pytest.mark.parametrize(
    ("shares", "kept"),
    [([0.94, 0.92, 0.9, 0.88, 0.86], True), ([0.82, 0.94, 0.92, 0.9, 0.88], True), ([0.9, 0.85] * 3, False)],
    ids=["falls", "rises and then falls", "swings"],
)
def test_a_worker_is_left_alone_while_its_memory_falls(shares, kept):
    world, group = start(1)
    (worker,) = world.dask.workers.values()
    for share in shares:
        world.dask.leak(worker, share)
        world.timeline.run(5)
        group.wake()  # as the operator does when it records usage
        world.timeline.run(TIMEOUT / 3)
    assert is_leaking(world) == kept


def test_a_finished_task_restarts_the_timeout():
    world, _ = start(1)
    occupy(world, TIMEOUT - 50)
    world.timeline.run(1)
    leak_everywhere(world)
    assert 2 * TIMEOUT - 50 < seconds_until(world, lambda: not is_leaking(world), 1000) < 2 * TIMEOUT
