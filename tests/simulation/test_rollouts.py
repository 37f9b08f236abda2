"""With `drainTimeout` unset a rollout costs no work, and still ends as soon as the work allows."""

import math

import pytest
from msgspec.structs import replace

from dask_autoscaler.settings import SizingPolicy
from harness.simulation.dask import WORKER_TTL
from tests.simulation.stories import (
    deployments,
    keep_submitting,
    occupy,
    policy_with,
    reasons,
    seconds_until,
    start,
    submit,
    workers,
)

# Longer than the deadline that a scale-down has by default.
LONG = 800
SCALE_DOWN_TIMEOUT = 600


def outdated(group):
    return sum(each.revision != group.fleet.revision for each in group.fleet.deployments.values())


def seconds_to_roll(group, most=2 * LONG):
    return seconds_until(
        group.world, lambda: not outdated(group) and deployments(group) == [group.fleet.replicas], most
    )


def scatter(world):
    return [world.dask.scatter(worker, 1000) for worker in world.dask.workers.values()]


def cost_nothing(world, tasks):
    return not world.dask.losses and all(task.starts <= 1 for task in tasks)


@pytest.mark.parametrize("rpc", [True, False])
def test_a_long_task_outlasts_an_unreachable_scheduler_and_a_restarted_operator(rpc):
    world, group = start(1, timeout=None, rpc=rpc)
    tasks = occupy(world, LONG)
    group.fleet.set_revision(1)
    world.timeline.run(30)
    world.scheduler.cut_off(100)
    world.timeline.run(150)
    world.kill_operator(5)
    assert seconds_to_roll(group) < LONG - 170
    assert cost_nothing(world, tasks)


@pytest.mark.parametrize("task_age", [1, 100], ids=["not known to be long", "known to be long"])
def test_one_long_task_keeps_no_other_pod_on_the_old_spec(task_age):
    world, group = start(4, timeout=None)
    (long,) = submit(world, 1, LONG)
    stream = keep_submitting(world, 8, 5)
    world.timeline.run(task_age)
    group.fleet.set_revision(1)

    def only_one_is_left():
        assert deployments(group) <= [6 if task_age == 1 else 5]
        return outdated(group) == 1

    assert seconds_until(world, only_one_is_left) < 120
    assert (long.state, cost_nothing(world, [long, *stream])) == ("processing", True)


def test_pods_that_all_run_long_tasks_stay_within_the_surge_through_a_second_edit():
    world, group = start(2, timeout=None)
    tasks = occupy(world, LONG)
    world.timeline.run(100)
    group.fleet.set_revision(1)
    seconds_until(world, lambda: workers(group) == [3])
    assert seconds_until(world, lambda: deployments(group) > [3], 200) == math.inf
    group.fleet.set_revision(2)
    assert seconds_to_roll(group) < math.inf
    assert cost_nothing(world, tasks)


@pytest.mark.parametrize("restarts", [False, True])
def test_the_extra_pod_that_a_second_edit_outdates_is_no_scale_down(restarts):
    """Without RPC no busy pod can be drained, so all three are still there at the second edit."""
    world, group = start(2, timeout=None, rpc=False)
    tasks = occupy(world, LONG)
    group.fleet.set_revision(1)
    world.timeline.run(20)
    tasks += submit(world, 1, LONG)
    if restarts:
        world.kill_operator(5)
    group.fleet.set_revision(2)
    assert seconds_to_roll(group) < math.inf
    assert cost_nothing(world, tasks)


@pytest.mark.parametrize("has_probe", [True, False])
def test_a_stream_of_tasks_does_not_keep_a_pod(has_probe, monkeypatch):
    world, group = start(2, timeout=None)
    take = world.scheduler._take_snapshot
    monkeypatch.setattr(
        world.scheduler, "_take_snapshot", lambda detailed: replace(take(detailed), shuffles_avoid_cordons=has_probe)
    )
    tasks = keep_submitting(world, 8, 5)
    group.fleet.set_revision(1)
    assert seconds_to_roll(group) < 40
    assert cost_nothing(world, tasks)


@pytest.mark.parametrize("seconds", [200, WORKER_TTL], ids=["wakes", "is dropped by Dask"])
def test_a_silent_worker_is_waited_for_and_holds_up_no_other(seconds):
    world, group = start(3, timeout=None)
    results = scatter(world)
    world.dask.hang(next(iter(world.dask.workers.values())), seconds)
    world.timeline.run(20)
    group.fleet.set_revision(1)
    assert seconds_until(world, lambda: outdated(group) == 1) < 100
    assert seconds_to_roll(group) < seconds
    assert sum(not each.holders for each in results) == (seconds == WORKER_TTL)


def test_an_only_worker_gets_a_pod_to_hand_over_to_though_the_surge_is_zero():
    world, group = start(1, timeout=None)
    group.fleet.max_surge, group.fleet.max_unavailable = 0, 1
    tasks = [*scatter(world), *occupy(world, LONG)]
    group.fleet.set_revision(1)
    assert seconds_to_roll(group) < LONG + 10
    assert (cost_nothing(world, tasks), len(world.kubernetes.logs)) == (True, 2)


@pytest.mark.parametrize("autoscaled", [False, True])
def test_a_full_quota_is_freed_one_pod_at_a_time(autoscaled):
    world, group = start(3, timeout=None)
    world.namespace.set_quota({"pods": 3})
    group.autoscale(SizingPolicy(3, 3) if autoscaled else None)
    results = scatter(world)
    group.fleet.set_revision(1)

    def rolled():
        assert workers(group) >= [2]
        return not outdated(group) and workers(group) == [3]

    assert seconds_until(world, rolled) < math.inf
    assert cost_nothing(world, results)


@pytest.mark.parametrize(("replicas", "left_with_surge"), [(0, 0), (1, 2), (2, 3)])
def test_a_scale_down_keeps_its_own_deadline_and_takes_no_more_than_it_needs(replicas, left_with_surge):
    world, group = start(3, timeout=None)
    tasks = occupy(world, 5 * LONG)
    group.fleet.set_revision(1)
    world.timeline.run(30)
    group.fleet.set_replicas(replicas)
    world.timeline.run(SCALE_DOWN_TIMEOUT - 5)
    assert world.dask.losses == []
    world.timeline.run(30)
    undisturbed = [task for task in tasks if task.state == "processing" and task.starts == 1]
    assert (deployments(group), len(undisturbed)) == ([left_with_surge], replicas)


def test_a_drain_timeout_counts_from_the_start_of_each_drain_for_as_long_as_it_is_set():
    world, group = start(1, timeout=100)
    occupy(world, LONG)
    group.fleet.set_revision(1)
    world.timeline.run(90)
    group.drain = policy_with(None)
    world.timeline.run(200)
    assert world.dask.losses == []
    group.drain = policy_with(300)
    assert 10 < seconds_to_roll(group) < 30
    assert reasons(world) == ["DrainTimedOut"]
