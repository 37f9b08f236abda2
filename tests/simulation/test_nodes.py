"""Several nodes, which are emptied, labelled as spot, or lost."""

from random import Random

import pytest

from dask_autoscaler.observed import Protections
from dask_autoscaler.settings import SizingPolicy
from harness.simulation.kubernetes import NOT_READY_AFTER
from tests.simulation.stories import (
    QUICK_PODS,
    autoscaled,
    cluster,
    occupy,
    policy_with,
    reasons,
    results_lost,
    seconds_to_finish,
    seconds_until,
    stays_as_it_is,
    submit,
    workers,
)

SPOT = {"karpenter.sh/capacity-type": "spot"}


def on_nodes(pods, pods_per_node=2, labels=None, **conditions):
    world = cluster(**conditions)
    group = world.add_group("default", QUICK_PODS)
    group.protections = Protections(backups=labels is not None)
    group.fleet.nodes.pods_per_node, group.fleet.nodes.labels = pods_per_node, labels or {}
    group.fleet.set_replicas(pods)
    world.timeline.run(30)
    return world, group


def nodes_of(group):
    """Those that have a pod of it with a worker, in order."""
    return sorted({pod.shown.spec.node_name for pod in group.fleet.pods if pod.worker})


def messages(world, reason):
    return [event.message for _, event in world.journal.events if event.reason == reason]


@pytest.mark.parametrize("is_autoscaled", [False, True])
def test_a_scale_down_empties_nodes_though_dask_would_take_one_pod_from_each(is_autoscaled):
    world, group = on_nodes(8)
    for number, pod in enumerate(group.fleet.pods):
        world.dask.scatter(pod.worker, 1000 * (1 + number % 2))
    group.autoscale(SizingPolicy(4, 8)) if is_autoscaled else group.fleet.set_replicas(4)
    world.timeline.run(120)
    assert (workers(group), len(nodes_of(group)), results_lost(world)) == ([4], 2, 0)


def test_a_node_with_a_busy_pod_is_not_among_those_to_empty():
    world, group = on_nodes(6)
    (task,) = submit(world, 1, 1000)
    (busy,) = (pod for pod in group.fleet.pods if pod.worker.running)
    for pod in group.fleet.pods:
        if pod.shown.spec.node_name != busy.shown.spec.node_name:
            world.dask.scatter(pod.worker, 1000)
    group.fleet.set_replicas(2)
    world.timeline.run(60)
    assert (nodes_of(group), workers(group), task.starts) == ([busy.shown.spec.node_name], [2], 1)


def test_empty_pods_that_go_one_at_a_time_leave_one_node_after_another():
    world, group = on_nodes(9, pods_per_node=3)
    for pod in group.fleet.pods[::3] + group.fleet.pods[1::3] + group.fleet.pods[2::3]:
        world.dask.workers[pod.worker.address] = world.dask.workers.pop(pod.worker.address)  # Dask's order
    for replicas in (8, 7, 6):
        group.fleet.set_replicas(replicas)
        world.timeline.run(20)
    assert len(nodes_of(group)) == 2


@pytest.mark.parametrize(
    ("labels", "preemptible", "starts"), [(SPOT, None, 1), ({}, None, 2), (SPOT, False, 2), ({}, True, 1)]
)
def test_costly_results_have_backups_on_nodes_that_say_they_are_spot_unless_the_group_says_otherwise(
    labels, preemptible, starts
):
    world, group = on_nodes(2, pods_per_node=1, labels=labels)
    group.fleet.preemptible = preemptible
    group.wake()
    tasks = occupy(world, 10)
    world.timeline.run(30)
    world.kubernetes.power_off(nodes_of(group)[0])
    world.timeline.run(120)
    assert max(task.starts for task in tasks) == starts


@pytest.mark.parametrize("dropped_after", [30, 300], ids=["Dask drops the workers", "Dask keeps them"])
def test_the_pods_of_a_lost_node_are_replaced_in_a_minute_and_the_loss_is_put_down_to_the_node(dropped_after):
    world, group = on_nodes(4)
    tasks, lost = occupy(world, 100), nodes_of(group)[0]
    world.kubernetes.power_off(lost, dropped_after)

    def has_four_others():
        return workers(group) == [4] and lost not in nodes_of(group)

    assert seconds_until(world, has_four_others) < NOT_READY_AFTER + 10
    assert seconds_to_finish(world) < 101
    assert sorted(task.starts for task in tasks) == [1, 1, 2, 2]
    assert [lost in message for message in messages(world, "NodeLost")] == [True, True]
    assert not {"WorkerDied", "DrainTimedOut"} & set(reasons(world))
    if dropped_after > NOT_READY_AFTER:
        assert all("dropped 1 running task" in message for message in messages(world, "NodeLost"))


def test_a_pod_that_is_draining_when_its_node_is_lost_does_not_wait_out_its_deadline():
    world, group = on_nodes(2, pods_per_node=1)
    occupy(world, 2000)
    group.fleet.set_replicas(1)
    world.timeline.run(10)
    (draining,) = (pod for pod in group.fleet.pods if pod.deployment.drain)
    world.kubernetes.power_off(draining.shown.spec.node_name, 300)
    assert seconds_until(world, lambda: len(group.fleet.deployments) == 1) < NOT_READY_AFTER + 10
    assert "NodeLost" in reasons(world)


def test_the_work_of_a_lost_node_falls_back_where_its_group_can_get_no_other():
    world = cluster()
    spot = autoscaled(world, "spot", 2, 2, priority=1, provision_timeout=20)
    steady = autoscaled(world, "steady", 0, 2)
    world.timeline.run(30)
    spot.fleet.gates_pods = True
    world.kubernetes.power_off(nodes_of(spot)[0], 300)
    world.timeline.run(NOT_READY_AFTER)
    submit(world, 40, 30)
    assert seconds_until(world, lambda: workers(spot, steady) == [0, 2]) < 20 + 15


def test_a_node_that_only_looks_lost_costs_nothing():
    world, group = on_nodes(2)
    tasks = occupy(world, 200)
    world.kubernetes.silence_kubelet(nodes_of(group)[0])
    assert stays_as_it_is(world, 250)
    assert ([task.starts for task in tasks], results_lost(world), reasons(world)) == ([1, 1], 0, [])


@pytest.mark.parametrize("seed", range(12))
def test_whatever_else_happens_only_the_nodes_that_lost_power_lose_work(seed):
    chance = Random(seed)
    world, group = on_nodes(8, chance.choice([1, 2, 3]), write_failures=0.2, queue_delay=1, heartbeat_interval=2)
    group.drain = policy_with(10_000)
    powered_off = set()

    def power_off():
        powered_off.add(node := chance.choice(nodes_of(group)))
        world.kubernetes.power_off(node, chance.choice([30, 300]))

    steps = [
        power_off,
        lambda: world.kubernetes.silence_kubelet(chance.choice(nodes_of(group))),
        lambda: group.fleet.set_replicas(chance.randint(6, 9)),
        lambda: group.fleet.set_revision(group.fleet.revision + 1),
        lambda: world.kill_operator(down_for=chance.uniform(1, 30)),
    ]
    for step in [power_off, *chance.choices(steps, k=5)]:
        submit(world, 10, chance.choice([2, 40]), wanted=True)
        world.timeline.run(chance.uniform(0, 40))
        step()
    world.timeline.run(900)
    assert not world.dask.unfinished
    assert workers(group) == [group.fleet.replicas] == [len(group.fleet.deployments)]
    assert powered_off.isdisjoint(nodes_of(group))
    costly = (loss for loss in world.dask.losses if loss.only_copies or loss.tasks)
    assert {world.kubernetes.pod_of(loss.worker).shown.spec.node_name for loss in costly} <= powered_off
