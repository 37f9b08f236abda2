"""Stories of `clusterMaximum` and `clusterMemory`, which hold across groups and sizes of pod."""

import math

import pytest

from dask_autoscaler.messages import ClientNotifier
from dask_autoscaler.scheduler.calls import MessageLevel
from dask_autoscaler.simulation.kubernetes import SimPodSpec
from harness.simulation.isolation import HungryTask
from harness.simulation.world import Journal
from tests.simulation.stories import (
    autoscaled,
    cluster,
    keep_submitting,
    pods_ever,
    seconds_until,
    stays_as_it_is,
    workers,
)

GB = 10**9
PODS = SimPodSpec(startup=5, threads=4, memory=GB)


@pytest.mark.parametrize("minimum", [0, 4])
@pytest.mark.parametrize("limit", [{"cluster_maximum": 4}, {"cluster_memory": 4 * GB}], ids=str)
def test_a_fallback_takes_only_what_the_preferred_group_cannot_get_and_gives_it_back(minimum, limit):
    world = cluster()
    spot = autoscaled(world, "spot", minimum, 4, PODS, nodes=1, priority=1, provision_timeout=20, **limit)
    fallback = autoscaled(world, "fallback", 0, 4, PODS, **limit)
    keep_submitting(world, 200, 10)
    assert seconds_until(world, lambda: workers(spot, fallback) == [1, 3]) < 60
    world.timeline.run(10)
    assert stays_as_it_is(world, 60)
    spot.fleet.nodes.provide(math.inf)
    assert seconds_until(world, lambda: workers(spot, fallback) == [4, 0]) < 90
    world.timeline.run(10)
    assert stays_as_it_is(world, 60)
    assert (pods_ever(fallback), world.dask.losses) == (3, [])


@pytest.mark.parametrize("minimum", [0, 4])
@pytest.mark.parametrize(("gigabytes", "state"), [(1.5, "memory"), (3, "memory"), (6, "erred")])
def test_ordinary_pods_make_way_for_a_larger_one_within_the_clusters_memory(minimum, gigabytes, state):
    world = cluster()
    group = autoscaled(world, "default", minimum, 4, PODS, cluster_memory=4 * GB)
    group.fleet.max_memory = 16 * GB
    keep_submitting(world, 30, 10)
    assert seconds_until(world, lambda: workers(group) == [4]) < 100
    tasks, totals = [HungryTask("hungry", 3, appetite=int(gigabytes * GB), wanted=True) for _ in range(3)], []
    world.dask.submit(tasks)

    def is_back_to_ordinary_pods():
        sizes = [worker.memory for worker in world.dask.workers.values()]
        totals.append((sum(sizes), max(sizes, default=0)))
        return {task.state for task in tasks} == {state} and sizes == [GB] * 4

    assert seconds_until(world, is_back_to_ordinary_pods, most=1000) < 1000
    # A pod that fills the limit alone needs one more beside it, for results to pass between the two.
    assert [total for total, largest in totals if total > (5 if largest == 4 * GB else 4) * GB] == []


@pytest.mark.parametrize(("minimum", "is_advised"), [(1, True), (2, False)])
def test_a_client_that_chose_a_size_is_not_advised_to_raise_the_maximum(monkeypatch, minimum, is_advised):
    world, reports = cluster(), []
    monkeypatch.setattr(Journal, "publish", lambda _, report: reports.append(report))
    autoscaled(world, "default", minimum, 2, PODS)
    keep_submitting(world, 200, 10)
    world.timeline.run(30)
    told = ClientNotifier("default").message_set(reports[-1], MessageLevel.PROBLEMS)
    assert ("A higher maximum" in str(told)) == is_advised
