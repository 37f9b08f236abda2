"""Pods that go with less notice than their grace period, with none, or while their worker starts."""

import pytest

from dask_autoscaler.observed import Protections
from dask_autoscaler.settings import SizingPolicy
from dask_autoscaler.simulation.kubernetes import PENDING_SHARE, SimPodSpec
from dask_autoscaler.simulation.tasks import SimTask
from harness.simulation.records import Ending
from tests.simulation.stories import (
    deployments,
    occupy,
    results_lost,
    seconds_to_finish,
    seconds_until,
    start,
    start_shuffle,
    stays_as_it_is,
    submit,
)


def test_a_container_that_the_kubelet_stops_hands_over_the_results_of_its_last_tasks():
    world, group = start(1, spec=SimPodSpec(startup=5, threads=2))
    group.fleet.set_replicas(2)
    world.dask.submit([SimTask("short", 15, wanted=True), SimTask("long", 1000)])
    world.timeline.run(10)
    world.kubernetes.stop_container(group.fleet.pods[0])
    world.timeline.run(40)
    assert results_lost(world) == 0


def test_an_evicted_pod_hands_its_results_over_though_a_shuffle_outlasts_its_grace_period():
    world, group = start(2, spec=SimPodSpec(startup=5, memory=8 * 10**9, grace_period=45))
    for _ in range(20):
        world.dask.scatter(group.fleet.pods[0].worker, 100_000_000)
    start_shuffle(world, 100)
    world.kubernetes.evict(group.fleet.pods[0])
    world.timeline.run(60)
    assert results_lost(world) == 0


def test_the_hook_hands_results_to_a_healthy_worker_and_not_to_an_emptier_one_that_is_hung():
    world, group = start(3)
    stopped, healthy, hung = group.fleet.pods
    for pod in (stopped, healthy):
        world.dask.scatter(pod.worker, 1000)
    world.dask.hang(hung.worker, 200)
    world.timeline.run(60)
    world.kubernetes.stop_container(stopped)
    world.timeline.run(40)
    assert results_lost(world) == 0


def test_a_copy_turns_to_a_worker_that_has_joined_since_it_began():
    world, group = start(3, spec=SimPodSpec(startup=5, memory=16 * 10**9, grace_period=45))
    holder, busy, recipient = group.fleet.pods
    occupy(world, 20)
    for _ in range(21):
        world.dask.scatter(holder.worker, 200_000_000)
    world.kubernetes.evict(busy)  # with another worker leaving, the operator names the recipients
    world.timeline.run(1)
    world.kubernetes.evict(holder)
    world.timeline.run(10)
    world.dask.pause(recipient.worker, 100)
    world.timeline.run(60)
    assert results_lost(world) == 0


@pytest.mark.parametrize("operator_runs", [True, False])
def test_on_short_notice_what_cannot_be_computed_again_goes_first_and_then_the_slowest_for_its_size(operator_runs):
    world, group = start(1, spec=SimPodSpec(startup=5, memory=8 * 10**9))
    quick, slow = (submit(world, 5, seconds, wanted=True) for seconds in (1, 9))
    for task in quick + slow:
        task.nbytes = 10**8
    seconds_to_finish(world)
    scattered = [world.dask.scatter(group.fleet.pods[0].worker, 10**8) for _ in range(5)]
    group.fleet.set_replicas(2)
    world.timeline.run(10)
    start_shuffle(world, 100)
    if not operator_runs:
        world.kill_operator(100)
    world.kubernetes.preempt(group.fleet.pods[0], notice=11)
    world.timeline.run(12)
    assert set(world.dask.losses[0].only_copies) == set(quick)
    assert all(task.holders for task in scattered + slow)


@pytest.mark.parametrize(("backups", "number", "lost"), [(False, 2, 2), (True, 2, 0), (True, 10_500, 0)])
def test_with_no_notice_scattered_data_outlives_its_pod_unless_backups_are_off(backups, number, lost):
    world, group = start(2)
    group.protections = Protections(backups=backups)
    group.wake()
    results = [world.dask.scatter(group.fleet.pods[0].worker, 1000) for _ in range(number)]
    world.timeline.run(5)
    for _ in range(2):  # the second time, the copy that was lost has been made again
        holders = {holder for task in results for holder in task.holders}
        for pod in [pod for pod in group.fleet.pods if pod.worker in holders]:
            world.kubernetes.preempt(pod, notice=0)
        world.timeline.run(15)
    assert results_lost(world) == lost


@pytest.mark.parametrize("share", [0.1, 0.5, PENDING_SHARE + 0.01, 0.99])
def test_a_pod_that_is_deleted_while_it_starts_takes_no_task(share):
    world, group = start(1, spec=SimPodSpec(startup=20))
    tasks = submit(world, 30, 3)
    group.fleet.set_replicas(2)
    world.timeline.run(20 * share)
    world.kubernetes.evict(group.fleet.pods[-1])
    seconds_to_finish(world)
    assert ({task.starts for task in tasks}, world.dask.losses) == ({1}, [])


def test_a_pod_whose_worker_is_coming_back_is_not_idle_until_it_has_had_the_time():
    world, group = start(2)
    group.autoscale(SizingPolicy(1, 2, scale_down_delay=10))
    world.timeline.run(9)
    world.dask.remove(group.fleet.pods[1].worker, Ending.CRASHED)
    assert stays_as_it_is(world, 2.9)
    assert seconds_until(world, lambda: deployments(group) == [1]) < 5
    assert [departure.outcome for _, departure in world.journal.departures] == ["retired"]
