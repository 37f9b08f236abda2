"""Stories of groups that are preferred, and of pods that get no node or do not start."""

import math

import pytest

from dask_autoscaler.settings import SizingPolicy
from dask_autoscaler.simulation.kubernetes import SimPodSpec, WriteFailed
from dask_autoscaler.simulation.loop import sleep
from harness.simulation.dask import GpuTask
from harness.simulation.kubernetes import GpuPodSpec
from harness.simulation.statuses import NO_NODES, StartFailure
from tests.simulation.stories import (
    autoscaled,
    cluster,
    deployments,
    keep_submitting,
    pods_ever,
    reasons,
    seconds_to_finish,
    seconds_until,
    stays_as_it_is,
    submit,
    workers,
)
from tests.support.marks import in_soak

TIMEOUT = 20
# Beyond `provisionTimeout` and the start of a quick pod.
MARGIN = 5 + 5


def spot_and_fallback(nodes, most=4, **settings):
    """The fallback is the default group, so that only `priority` can put the other first."""
    world = cluster()
    fallback = autoscaled(world, "fallback", 0, most)
    spot = autoscaled(world, "spot", 0, most, nodes=nodes, **{"priority": 10, "provision_timeout": TIMEOUT} | settings)
    return world, spot, fallback


def seconds_until_a_task_runs(world):
    return seconds_until(world, lambda: any(worker.running for worker in world.dask.workers.values()))


def test_the_preferred_group_grows_first_and_the_other_takes_what_is_beyond_its_maximum():
    world, spot, fallback = spot_and_fallback(math.inf, most=2)
    submit(world, 2, 15)
    assert seconds_to_finish(world) < 40
    assert pods_ever(fallback) == 0
    submit(world, 80, 3)
    assert seconds_until(world, lambda: deployments(spot, fallback) == [2, 2]) < 15


@pytest.mark.parametrize("restart_after", [math.inf, 10, TIMEOUT + 2])
def test_work_passes_to_the_fallback_after_the_provision_timeout(restart_after):
    world, spot, fallback = spot_and_fallback(nodes=0)
    world.timeline.after(restart_after, lambda: world.kill_operator(down_for=1))
    submit(world, 2, 2)
    assert TIMEOUT - 1 <= seconds_until(world, lambda: fallback.fleet.deployments) < TIMEOUT + 2
    assert seconds_to_finish(world) < 15
    assert any(e.reason == "CapacityUnavailable" and NO_NODES in e.message for _, e in world.journal.events)
    assert seconds_until(world, lambda: deployments(spot, fallback) == [0, 0]) < 30


def test_work_passes_on_without_priorities_too():
    world = cluster()
    autoscaled(world, "default", 0, 4, nodes=0, provision_timeout=TIMEOUT)
    other = autoscaled(world, "other", 0, 4)
    submit(world, 400, 5)
    assert seconds_until_a_task_runs(world) < TIMEOUT + MARGIN
    assert seconds_until(world, lambda: workers(other) == [4]) < 20


def test_work_passes_down_three_groups_in_order():
    world = cluster()
    last = autoscaled(world, "last", 0, 6)
    second = autoscaled(world, "second", 0, 6, nodes=2, priority=5, provision_timeout=TIMEOUT)
    first = autoscaled(world, "first", 0, 6, nodes=1, priority=10, provision_timeout=TIMEOUT)
    keep_submitting(world, 5, 20)
    assert seconds_until(world, lambda: workers(first, second, last) == [1, 2, 2]) < 2 * (TIMEOUT + MARGIN) + 40
    assert stays_as_it_is(world, 60)


def test_a_provision_timeout_of_zero_never_passes_work_on():
    world, spot, fallback = spot_and_fallback(nodes=0, provision_timeout=0)
    submit(world, 4, 5)
    world.timeline.run(2000)
    assert (pods_ever(fallback), len(spot.fleet.deployments) > 0) == (0, True)


@pytest.mark.parametrize(("fallback_maximum", "asked_for"), [(0, 1 + 9), (10, 1 + 2)])
def test_only_a_group_with_a_fallback_asks_for_fewer_pods(fallback_maximum, asked_for):
    world = cluster()
    autoscaled(world, "fallback", 0, fallback_maximum)
    spot = autoscaled(world, "spot", 0, 10, nodes=1, priority=10, provision_timeout=TIMEOUT)
    submit(world, 100, 20)
    world.timeline.run(2 * TIMEOUT)
    assert deployments(spot) == [asked_for]
    assert seconds_until(world, lambda: deployments(spot) != [asked_for], most=60) == math.inf
    assert reasons(world).count("CapacityUnavailable") == 1


@pytest.mark.parametrize("failure", StartFailure)
def test_pods_that_fail_to_start_pass_the_work_on_at_once(failure):
    world, spot, fallback = spot_and_fallback(math.inf)
    spot.fleet.start_failure = failure
    submit(world, 100, 5)
    assert seconds_until_a_task_runs(world) < 5 + MARGIN
    asked_for = len(spot.fleet.deployments)
    world.timeline.run(40)
    assert workers(fallback) == [4]
    assert len(spot.fleet.deployments) <= asked_for


LASTING_WORK = {
    "a long queue": lambda world: submit(world, 60, 20),
    "a stream of short tasks": lambda world: keep_submitting(world, 3, 2),
    "a stream of long tasks": lambda world: keep_submitting(world, 3, 60),
    "bursts with pauses": lambda world: keep_submitting(world, 12, 4, pause=5),
}


@pytest.mark.parametrize("restarts", [False, in_soak(True)])
@pytest.mark.parametrize("work", LASTING_WORK)
def test_lasting_work_moves_back_to_the_preferred_group_at_no_cost_and_stays_there(work, restarts):
    world = cluster()
    fallback = autoscaled(world, "fallback", 0, 3)
    spot = autoscaled(world, "spot", 0, 60, nodes=0, priority=10, provision_timeout=TIMEOUT)
    tasks = LASTING_WORK[work](world)
    assert seconds_until(world, lambda: workers(fallback) >= [2]) < 300
    data = [world.dask.scatter(worker, 1000) for worker in world.dask.workers.values()]
    world.timeline.run(10)
    spot.fleet.nodes.provide(math.inf)
    world.timeline.after(8 if restarts else math.inf, lambda: world.kill_operator(down_for=2))
    assert seconds_until(world, lambda: deployments(fallback) == [0]) < 250
    had = pods_ever(fallback)
    world.timeline.run(40)
    assert (pods_ever(fallback), world.dask.losses) == (had, [])
    assert all(each.holders for each in data)
    assert max(task.starts for task in tasks) == 1


@pytest.mark.parametrize("seconds", [in_soak(2), 30])
def test_the_fallback_makes_up_for_partial_capacity_and_no_more(seconds):
    world, spot, fallback = spot_and_fallback(nodes=2, most=8)
    keep_submitting(world, 5, seconds)
    world.timeline.run(100)
    assert workers(spot, fallback) == [2, 3]
    assert stays_as_it_is(world, 40)
    spot.fleet.nodes.provide(4)
    world.timeline.run(70)
    assert workers(spot, fallback) == [4, 1]
    assert stays_as_it_is(world, 40)


@pytest.mark.soak
def test_work_goes_on_while_spot_capacity_comes_and_goes():
    world, spot, _ = spot_and_fallback(math.inf)
    tasks = keep_submitting(world, 4, 5)
    for _ in range(2):
        spot.fleet.nodes.provide(math.inf)
        world.timeline.run(30)
        spot.fleet.nodes.provide(0)
        world.timeline.run(10)
        assert seconds_until_a_task_runs(world) < TIMEOUT + MARGIN
        world.timeline.run(10)
    assert (max(task.starts for task in tasks), world.dask.losses) == (1, [])


@pytest.mark.soak
def test_long_tasks_that_run_on_the_fallback_buy_no_idle_preferred_pods():
    world, spot, fallback = spot_and_fallback(nodes=0)
    submit(world, 4, 300)
    assert seconds_until(world, lambda: all(task.starts for task in world.dask.unfinished)) < 100
    world.timeline.run(30)
    spot.fleet.nodes.provide(math.inf)
    asked_for = pods_ever(spot)
    world.timeline.run(120)  # the pods that were waiting come, and are kept for as long as they waited
    assert (len(world.dask.unfinished), workers(spot)) == (4, [0])
    assert seconds_to_finish(world) < 180
    assert (pods_ever(spot), pods_ever(fallback), world.dask.losses) == (asked_for, 4, [])


@pytest.mark.parametrize("grace_period", [630, 120])
def test_an_evicted_last_holder_whose_group_gets_no_pod_hands_over_to_the_fallback(grace_period):
    world = cluster()
    fallback = autoscaled(world, "fallback", 0, 2)
    spot = autoscaled(world, "spot", 0, 2, SimPodSpec(5, grace_period=grace_period), priority=10)
    [result] = submit(world, 1, 1, wanted=True)
    world.timeline.run(60)
    spot.fleet.nodes.provide(0)
    world.timeline.run(700)
    assert (result.starts, world.dask.losses, workers(fallback)) == (1, [], [1])


@pytest.mark.parametrize("restarts", [False, True])
def test_an_outage_of_nodes_is_forgotten(restarts):
    world = cluster()
    group = autoscaled(world, "default", 1, 8, nodes=0)
    world.timeline.run(590)
    group.fleet.nodes.provide(math.inf)
    world.timeline.run(20)
    if restarts:
        world.kill_operator(down_for=1)
    submit(world, 480, 1)
    assert seconds_to_finish(world) < 480 / 8 + 15


@pytest.mark.soak
def test_where_every_pod_needs_a_new_node_none_is_bought_for_work_that_ends_before_it_comes():
    world = cluster()
    group = autoscaled(world, "default", 1, 8)
    group.fleet.nodes.provide(1, most=math.inf, provisioning_seconds=120)
    for _ in range(2):
        submit(world, 300, 5)
        assert seconds_to_finish(world) < 125 + 1500 / 8 + 15
        assert seconds_until(world, lambda: deployments(group) == [1]) < 150
    had = pods_ever(group)
    submit(world, 20, 5)
    seconds_to_finish(world)
    assert pods_ever(group) == had


def test_a_group_grows_beside_a_pod_that_crashes():
    world = cluster()
    group = world.add_group("default", SimPodSpec(5))
    group.fleet.bad_nodes = 1
    group.fleet.set_replicas(2)
    world.timeline.run(30)
    group.autoscale(SizingPolicy(2, 4))
    submit(world, 100, 2)
    assert seconds_until(world, lambda: workers(group) == [3]) < 20


def test_a_group_whose_pods_all_fail_does_not_grow():
    world = cluster()
    group = autoscaled(world, "default", 0, 50)
    group.fleet.start_failure = StartFailure.CRASH
    submit(world, 1, 5)
    world.timeline.run(10)
    submit(world, 1000, 5)
    assert seconds_until(world, lambda: deployments(group) != [1], most=1000) == math.inf


def test_gated_pods_stay_in_their_queue_and_their_wait_is_no_part_of_the_start_up_time():
    world, spot, fallback = spot_and_fallback(math.inf, most=6)
    spot.fleet.gates_pods = True
    submit(world, 6, 10)
    world.timeline.run(1)
    queued = spot.fleet.gated
    submit(world, 200, 10)
    world.timeline.run(3 * TIMEOUT)
    assert len(queued) > 2
    assert (spot.fleet.gated[: len(queued)], workers(fallback)) == (queued, [6])
    assert "waiting for admission" in spot.report.problem.message
    spot.fleet.admit(6)
    world.timeline.run(20)
    assert spot.report.stats.startup_times.estimate(None, False, world.timeline.now) < 7


@pytest.mark.parametrize("seconds", [in_soak(3), 20])
def test_a_rollout_adds_no_pod_for_tasks_that_already_have_one(seconds):
    world = cluster()
    group = autoscaled(world, "default", 0, 10)
    keep_submitting(world, 3, seconds)
    world.timeline.run(60)
    assert deployments(group) == [3]
    group.fleet.set_revision(1)
    assert seconds_until(world, lambda: group.fleet.replicas > 3, most=90) == math.inf
    assert {each.revision for each in group.fleet.deployments.values()} == {1}


def test_plain_tasks_buy_no_gpu_pod_whatever_its_priority_and_gpu_tasks_fall_back_among_gpu_groups():
    world = cluster()
    plain = autoscaled(world, "plain", 0, 2, nodes=0, provision_timeout=TIMEOUT)
    gpu = autoscaled(world, "gpu", 0, 2, GpuPodSpec(5), priority=5)
    spot_gpu = autoscaled(world, "spot-gpu", 0, 2, GpuPodSpec(5), nodes=0, priority=10, provision_timeout=TIMEOUT)
    submit(world, 20, 5)
    world.timeline.run(300)
    assert (pods_ever(gpu), pods_ever(spot_gpu)) == (0, 0)
    plain.fleet.nodes.provide(2)
    submit(world, 4, 5, GpuTask)
    assert TIMEOUT < seconds_to_finish(world) < TIMEOUT + MARGIN + 20


def test_a_group_whose_only_pod_is_on_a_bad_node_gets_another():
    world = cluster()
    group = autoscaled(world, "default", 0, 4)
    group.fleet.bad_nodes = 1
    submit(world, 1, 2)
    assert seconds_to_finish(world) < 400


@pytest.mark.parametrize("trouble", ["hang", "fail"])
def test_a_group_whose_writes_hang_or_fail_holds_up_no_sibling(trouble, monkeypatch):
    async def write(apply):
        await sleep(1000 if trouble == "hang" else 0.01)
        raise WriteFailed

    world = cluster()
    plain, gpu = autoscaled(world, "plain", 0, 4), autoscaled(world, "gpu", 0, 4, GpuPodSpec(startup=5))
    monkeypatch.setattr(gpu.fleet, "_write", write)
    submit(world, 4, 30, GpuTask)
    world.timeline.run(5)
    submit(world, 8, 30)
    assert seconds_until(world, lambda: workers(plain, gpu) == [4, 0]) < 30
    assert seconds_until(world, lambda: deployments(plain, gpu) == [0, 0]) < 120
