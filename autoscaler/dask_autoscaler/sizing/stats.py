"""What has been observed of a group's pods: their shape, and how long one takes to start and join."""

import statistics
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from dask_autoscaler.model.declared_shape import shape_from_spec, worker_memory
from dask_autoscaler.model.experience import Experience
from dask_autoscaler.model.fleet import FleetView
from dask_autoscaler.model.objects import Pod, PodSpec
from dask_autoscaler.model.shape import Shape
from dask_autoscaler.model.start import Arrival, Start
from dask_autoscaler.model.worker_pod import WorkerPod
from dask_autoscaler.sizing.startup import Sample, StartupTimes

# The memory of a pod that has no limit.
UNLIMITED = 2**60
_PODS_SAMPLED = 9
# The usual time from a container's start until its worker has joined.
_JOINING_SECONDS = 3.0
# For this long after a pod starts running, the scheduler is polled more often, to see its worker join.
EXPECTED_WITHIN = 30.0


class GroupStats(Struct, frozen=True):
    """Kept for every group, so that an autoscaler that is added later starts informed."""

    shape: Shape = Shape()
    # Whether a worker has confirmed `shape`.
    seen: bool = False
    # The pod spec, and the shape that was read from it.
    spec: PodSpec | None = None
    declared: Shape = Shape()
    # The bytes that the workers' container of an ordinary pod may use.
    pod_memory: int = UNLIMITED
    startup_times: StartupTimes = StartupTimes()


def learn(
    stats: GroupStats, pods: Sequence[WorkerPod], fleet: FleetView, now: float, experience: Experience
) -> GroupStats:
    if fleet.pod_spec != stats.spec:
        declared = shape_from_spec(fleet.pod_spec)
        shape = replace(fleet.stored_shape, accelerators=declared.accelerators) if fleet.stored_shape else declared
        stats = replace(stats, spec=fleet.pod_spec, declared=declared, shape=shape, seen=fleet.stored_shape is not None)
        stats = replace(stats, pod_memory=worker_memory(fleet.pod_spec) or UNLIMITED)
    current = [pod.workers for pod in pods if pod.joined and pod.described and pod.staying and not pod.outdated]
    if current:
        # Use the median pod, because a pod whose worker restarts can briefly show both the old and the new process.
        workers = sorted(current, key=len)[(len(current) - 1) // 2]
        stats = replace(stats, shape=stats.declared.as_seen(workers), seen=True)
    elif not stats.seen:
        stats = replace(stats, shape=experience.completing(stats.declared))
    times = stats.startup_times
    if (
        times == StartupTimes(remembered=times.remembered) and fleet.stored_startup is not None
    ):  # only just after a restart
        times = replace(times, on_existing_node=(Sample(fleet.stored_startup, now),))
    if times.measured is None and times.inferred is None:
        times = replace(times, inferred=_infer_startup(pods))
    return replace(stats, startup_times=replace(times, remembered=experience.startup_seconds))


def learn_of_starts(
    stats: GroupStats, arrivals: Sequence[Arrival], abandoned: Sequence[Start], now: float
) -> GroupStats:
    times = stats.startup_times
    for start in abandoned:
        times = times.after_abandoning(start.since, now)
    for arrival in arrivals:
        times = times.after(arrival)
    return replace(stats, startup_times=times)


def arrivals_expected_until(pods: Sequence[WorkerPod]) -> float:
    expected = (pod for pod in pods if pod.running and not pod.joined and not pod.problem)
    return max(((started_at(pod.object) or pod.created) + EXPECTED_WITHIN for pod in expected), default=0)


def _infer_startup(pods: Sequence[WorkerPod]) -> float | None:
    """What the timestamps of pods that were there before us suggest, leaving out any wait for a node."""
    joined = (pod.objects[0] for pod in pods[:_PODS_SAMPLED] if pod.joined and pod.objects)
    first_runs = (pod for pod in joined if not any(each.restart_count for each in pod.status.container_statuses))
    times = [max(started - each.scheduled_at, 0) for each in first_runs if (started := started_at(each))]
    return statistics.median(times) + _JOINING_SECONDS if times else None


def started_at(pod: Pod | None) -> float | None:
    """When the last of the pod's running containers started."""
    states = (status.state.running for status in (pod.status.container_statuses if pod else ()))
    return max((state.started_at.timestamp() for state in states if state and state.started_at), default=None)
