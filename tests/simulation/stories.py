"""What the tests that tell one story each have in common."""

import math

from dask_autoscaler.observed import Protections
from dask_autoscaler.settings import DrainSettings, SizingPolicy
from dask_autoscaler.simulation.kubernetes import SimPodSpec
from dask_autoscaler.simulation.loop import sleep
from dask_autoscaler.simulation.tasks import SimShuffle, SimTask
from harness.simulation.conditions import Conditions
from harness.simulation.world import FaultyWorld

QUICK_PODS = SimPodSpec(startup=5)


def policy_with(drain_timeout):
    """None leaves `drainTimeout` unset."""
    return DrainSettings(drain_timeout=drain_timeout).drain_policy()


def start(pods, timeout=40, spec=QUICK_PODS, **conditions):
    world = FaultyWorld(Conditions(**conditions))
    group = world.add_group("default", spec)
    group.drain = policy_with(timeout)
    group.protections = Protections(backups=False)  # a backup would hide a broken drain
    group.fleet.set_replicas(pods)
    world.timeline.run(spec.startup + 25)
    return world, group


def occupy(world, seconds):
    tasks = [SimTask("nap", seconds, wanted=True) for _ in world.dask.workers]
    world.dask.submit(tasks)
    return tasks


def reasons(world):
    return [event.reason for _, event in world.journal.events]


def start_shuffle(world, seconds):
    """Its one transfer lasts for `seconds`, while the other workers are idle. Returns that and the outputs."""
    shuffle = SimShuffle()
    transfer = SimTask("transfer", seconds, transfers_for=shuffle)
    barrier = SimTask("shuffle-barrier", 0.05, dependencies=[transfer])
    shuffle.outputs = [SimTask("unpack", 1, dependencies=[barrier], wanted=True) for _ in range(6)]
    world.dask.submit([transfer, barrier, *shuffle.outputs])
    return transfer, shuffle.outputs


def results_lost(world):
    return sum(len(loss.only_copies) for loss in world.dask.losses)


def cluster(beside=None, **conditions):
    return FaultyWorld(Conditions(**conditions), beside=beside)


def autoscaled(world, name, minimum, maximum, spec=QUICK_PODS, nodes=math.inf, **settings):
    group = world.add_group(name, spec)
    group.fleet.nodes.provide(nodes)
    group.autoscale(SizingPolicy(minimum, maximum, **settings))
    world.timeline.run(1)
    return group


def submit(world, number, seconds, kind=SimTask, wanted=False):
    tasks = [kind(f"{kind.__name__}-{seconds}", seconds, wanted=wanted) for _ in range(number)]
    world.dask.submit(tasks)
    return tasks


def keep_submitting(world, width, seconds, pause=0.0):
    """Keeps `width` tasks under way. With a `pause`, it submits them in rounds that are that far apart."""
    tasks = []

    async def client():
        while True:
            if pause and tasks and not world.dask.unfinished:
                await sleep(pause)
            if (missing := width - len(world.dask.unfinished)) > 0 and (missing == width or not pause):
                tasks.extend(submit(world, missing, seconds))
            await sleep(0.25)

    world.timeline.spawn(client())
    return tasks


def seconds_until(world, condition, most=500):
    """Infinity if it takes longer than `most`."""
    began = world.timeline.now
    if not condition():
        world.timeline.run(most, until=condition)
    return world.timeline.now - began if condition() else math.inf


def seconds_to_finish(world):
    return seconds_until(world, lambda: not world.dask.unfinished)


def workers(*groups):
    return [sum(pod.worker is not None for pod in group.fleet.pods) for group in groups]


def deployments(*groups):
    return [len(group.fleet.deployments) for group in groups]


def pods_ever(group):
    return sum(pod.deployment.fleet is group.fleet for pod in group.world.kubernetes.logs)


def stays_as_it_is(world, seconds):
    """Whether no pod of the namespace is created or deleted in that time."""

    def pods():
        return [pod for group in world.groups_in_namespace for pod in group.fleet.pods if not pod.shown.deleting]

    before = pods()
    return seconds_until(world, lambda: pods() != before, seconds) == math.inf
