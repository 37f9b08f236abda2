"""Stories of tasks that run out of memory, beside fallback groups, quotas and what earlier runs remember."""

import pytest

from dask_autoscaler.observed import Protections
from dask_autoscaler.settings import SizingPolicy
from dask_autoscaler.simulation.kubernetes import SimPodSpec
from dask_autoscaler.simulation.tasks import SimShuffle, SimTask
from harness.simulation.isolation import HungryTask
from tests.simulation.stories import autoscaled, cluster, keep_submitting, seconds_to_finish, seconds_until, workers

GB = 10**9
PODS = SimPodSpec(startup=5, threads=4, memory=GB)
TIMEOUT = 20


def submit_hungry(world, number, gigabytes):
    tasks = [HungryTask("hungry", 3, appetite=int(gigabytes * GB)) for _ in range(number)]
    world.dask.submit(tasks)
    return tasks


def seconds_until_ordinary(world, number):
    return seconds_until(world, lambda: [each.memory for each in world.dask.workers.values()] == [GB] * number)


@pytest.mark.parametrize("fallback_max_memory", [0, 4 * GB])
def test_tasks_that_must_run_alone_fall_back_to_another_group(fallback_max_memory):
    world = cluster()
    fallback = autoscaled(world, "fallback", 0, 0, PODS)
    spot = autoscaled(world, "spot", 0, 2, PODS, priority=10, provision_timeout=TIMEOUT)
    fallback.fleet.max_memory, spot.fleet.max_memory = fallback_max_memory, 4 * GB
    tasks = submit_hungry(world, 20, 0.4)
    assert seconds_until(world, lambda: world.dask.needs.of_kind) < 30
    world.timeline.run(5)

    fallback.autoscale(SizingPolicy(0, 2))
    spot.fleet.nodes.provide(0)
    for pod in list(spot.fleet.pods):
        world.kubernetes.preempt(pod, notice=0)
    assert seconds_until(world, lambda: workers(fallback) == [2]) < TIMEOUT + 20
    assert seconds_to_finish(world) < 60
    assert "erred" not in {task.state for task in tasks}


def test_a_larger_pod_takes_its_own_size_of_a_quota_from_the_group_that_has_most():
    world = cluster()
    rival = cluster(beside=world)
    world.namespace.set_quota({"requests.memory": 6 * GB})
    group, other = autoscaled(world, "default", 0, 4, PODS), autoscaled(rival, "rival", 0, 10, PODS)
    group.fleet.max_memory, group.fleet.pending_timeout = 2 * GB, 45
    keep_submitting(rival, 40, 100)
    assert seconds_until(world, lambda: workers(other) == [6]) < 300

    (task,) = submit_hungry(world, 1, 1.5)
    assert seconds_until(world, lambda: task not in world.dask.unfinished) < 400
    assert task.state != "erred"
    assert not rival.dask.losses
    assert seconds_until(world, lambda: workers(group, other) == [0, 6]) < 200


@pytest.mark.parametrize("has_rival", [False, True])
@pytest.mark.parametrize("seconds", [5, 100])
def test_a_busy_pod_makes_way_for_a_larger_one_under_a_quota(has_rival, seconds):
    """With long tasks, making way takes longer than the `pendingTimeout`."""
    world = cluster()
    world.namespace.set_quota({"pods": 6 if has_rival else 3})
    group = autoscaled(world, "default", 3, 10, PODS)
    group.fleet.max_memory, group.fleet.pending_timeout = 4 * GB, 45
    keep_submitting(world, 30, seconds)
    if has_rival:
        rival = cluster(beside=world)
        autoscaled(rival, "rival", 0, 10, PODS)
        keep_submitting(rival, 30, 10)
    world.timeline.run(20)
    assert seconds_until(world, lambda: workers(group) == [3]) < 200

    (task,) = submit_hungry(world, 1, 1.5)
    assert seconds_until(world, lambda: task not in world.dask.unfinished, most=5000) < 5000
    assert task.state != "erred"
    assert seconds_until_ordinary(world, 3) < 500


def test_a_shuffle_that_keeps_every_pod_gets_the_larger_one_that_its_input_needs():
    """The group's pods are idle and empty, since the only transfer so far has run in another group."""
    world = cluster()
    other, group = autoscaled(world, "other", 1, 1, PODS), autoscaled(world, "default", 2, 2, PODS)
    group.fleet.max_memory, other.protections = 2 * GB, Protections(memory_recovery=False)
    assert seconds_until(world, lambda: workers(other, group) == [1, 2]) < 60
    (earlier,) = submit_hungry(world, 1, 1.5)  # so that the shuffle's input needs a larger pod with no death
    assert seconds_until(world, lambda: earlier not in world.dask.unfinished) < 200
    assert seconds_until_ordinary(world, 3) < 500

    shuffle = SimShuffle()
    there = [pod.worker.address for pod in other.fleet.pods]
    first = SimTask("transfer", 5, transfers_for=shuffle, worker_restrictions=there)
    hungry = HungryTask("hungry", 3, appetite=int(1.5 * GB), dependencies=[first])
    second = SimTask("transfer", 1, transfers_for=shuffle, dependencies=[hungry])
    barrier = SimTask("shuffle-barrier", 0.05, dependencies=[first, second])
    shuffle.outputs = [SimTask("unpack", 1, dependencies=[barrier]) for _ in range(6)]
    world.dask.submit([first])
    assert seconds_until(world, lambda: len(shuffle.participants) == 3) < 5
    world.dask.submit([hungry, second, barrier, *shuffle.outputs])
    assert seconds_to_finish(world) < 60
    assert (hungry.starts, first.starts) == (1, 1)
    assert seconds_until_ordinary(world, 3) < 500


def test_a_pod_whose_worker_is_unidentified_does_not_keep_a_larger_one_from_coming():
    """That pod is asked to make way, and never can, although no worker has a task or a result."""
    world = cluster()
    group = autoscaled(world, "default", 2, 2, PODS)
    group.fleet.max_memory = 2 * GB
    assert seconds_until(world, lambda: [pod.shown.running for pod in group.fleet.pods] == [True, True]) < 60
    known, hidden = group.fleet.pods
    hidden.ip = "192.0.2.1"  # its worker joins under an address that the pod does not show
    assert seconds_until_ordinary(world, 2) < 60

    task = HungryTask("hungry", 3, appetite=int(1.5 * GB), wanted=False)
    world.dask.submit([task])
    assert task in known.worker.running
    assert seconds_to_finish(world) < 100
    assert task.state != "erred"
