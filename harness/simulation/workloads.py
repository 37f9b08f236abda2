"""Plays a user's workload on a modelled cluster, and says what it cost them."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from dask_autoscaler.settings import SizingPolicy
from dask_autoscaler.simulation.kubernetes import SimPodSpec
from dask_autoscaler.simulation.tasks import SimShuffle, SimTask
from dask_autoscaler.sizing.profile import WorkloadProfile
from harness.simulation.conditions import Conditions
from harness.simulation.world import FaultyWorkerGroup, FaultyWorld

# How long after the last result the bill may still run.
_LONGEST_TAIL = 1200.0
_LONGEST_RUN = 100_000.0

Graph = Sequence[SimTask]


class Workload(NamedTuple):
    """Each step is a graph to compute, or a pause of so many seconds. `wanted` results are held to the end."""

    pods: SimPodSpec
    policy: SizingPolicy
    steps: Callable[[], Iterable[Graph | float]]
    # Computed beforehand, so that its tasks have been timed.
    warm_up: Callable[[], Graph] = list
    conditions: Conditions = Conditions()
    workload_profile: WorkloadProfile = WorkloadProfile()


class Bill(NamedTuple):
    """`pod_seconds` are those above the minimum, until only the minimum or the last holder of results is left."""

    # Spent waiting for results.
    seconds: float
    pod_seconds: float
    peak: int
    task_seconds: float
    # The largest share of one shuffle's output that went to one worker.
    busiest_share: float


def play(workload: Workload, seed: int = 0, at_maximum: bool = False) -> Bill:
    """`at_maximum` asks for every pod at the first submit, and keeps them: no policy can be quicker."""
    group = prepare(workload, seed)
    if at_maximum:
        group.autoscale(replace(workload.policy, minimum=workload.policy.maximum))
    timeline, dask, fleet, minimum = group.world.timeline, group.world.dask, group.fleet, workload.policy.minimum
    began, paid_before, worked_before = timeline.now, fleet.pod_seconds, dask.task_seconds
    waited, peak, shuffles = 0.0, 0, dict[SimShuffle, None]()

    def is_done() -> bool:
        nonlocal peak
        peak = max(peak, len(fleet.deployments))
        return not dask.unfinished

    for step in workload.steps():
        if isinstance(step, int | float):
            timeline.run(step)
            continue
        shuffles |= {task.transfers_for: None for task in step if task.transfers_for}
        submitted = timeline.now
        dask.submit(step)
        timeline.run(_LONGEST_RUN, until=is_done)
        waited += timeline.now - submitted
    floor = max(minimum, any(worker.results for worker in dask.workers.values()))
    if len(fleet.deployments) > floor:
        timeline.run(_LONGEST_TAIL, until=lambda: len(fleet.deployments) <= floor)
    paid = fleet.pod_seconds - paid_before - minimum * (timeline.now - began)
    share = max((1 / max(len(shuffle.participants), 1) for shuffle in shuffles), default=0)
    return Bill(waited, max(round(paid, 3), 0), peak, dask.task_seconds - worked_before, share)


def prepare(workload: Workload, seed: int = 0) -> FaultyWorkerGroup:
    """A group at its minimum, whose autoscaler has seen one pod start."""
    world, policy = FaultyWorld(workload.conditions, seed), workload.policy
    group = world.add_group("workers", workload.pods)
    group.workload_profile = workload.workload_profile
    world.timeline.run(1)
    group.autoscale(replace(policy, minimum=max(policy.minimum, 1), maximum=max(policy.minimum, 1)))
    world.timeline.run(2 * workload.pods.startup)
    world.dask.submit(workload.warm_up())
    world.timeline.run(_LONGEST_RUN, until=lambda: not world.dask.unfinished)
    group.autoscale(policy)
    world.timeline.run(_LONGEST_TAIL)
    return group
