"""What a group's pods have taught us: what each offers, and how long one takes to arrive."""

import statistics
from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from dask_autoscaler.model.objects import PodSpec
from dask_autoscaler.model.shape import Shape, shape_from_spec
from dask_autoscaler.model.snapshot import Snapshot
from dask_autoscaler.model.worker_pod import WorkerPod

STARTUPS_REMEMBERED = 9
# While a pod has been running for less than this without joining, its arrival is watched for closely.
EXPECTED_WITHIN = 30.0


class GroupStats(Struct, frozen=True):
    """Kept for every group, so that an autoscaler that is added later starts informed."""

    shape: Shape = Shape()
    startups: tuple[float, ...] = ()
    # The spec that `declared` was read from.
    spec: PodSpec | None = None
    declared: Shape = Shape()
    # When each pod that is being timed was asked for, and every pod of the last step.
    asked_at: Mapping[str, float] = {}
    known: frozenset[str] = frozenset()

    @property
    def startup(self) -> float | None:
        return statistics.median(self.startups) if self.startups else None


def learn(
    stats: GroupStats, pods: Sequence[WorkerPod], spec: PodSpec, snapshot: Snapshot | None, now: float
) -> tuple[GroupStats, list[float]]:
    """Also returns the start-up times of the pods that have just joined."""
    if spec != stats.spec:
        declared = shape_from_spec(spec)
        stats = replace(stats, spec=spec, declared=declared, shape=declared)
    current = sorted((pod.workers for pod in pods if pod.joined and pod.staying and not pod.outdated), key=len)
    # The median pod: one whose worker restarts can show the old process beside the new for a moment.
    shape = stats.declared.as_seen(current[(len(current) - 1) // 2]) if current else stats.shape

    # Pods are timed only if we saw them from their start, and only while there was a scheduler to join.
    asked_at, arrivals = {}, []
    for pod in pods if snapshot else ():
        since = stats.asked_at.get(pod.uid)
        if pod.joined and since is not None:
            arrivals.append(now - since)
        elif since is not None or (pod.uid not in stats.known and not pod.running):
            asked_at[pod.uid] = since or min(now, pod.created + 1)  # a creation time is rounded down to the second
    startups = (*stats.startups, *arrivals)[-STARTUPS_REMEMBERED:]
    known = frozenset(pod.uid for pod in pods)
    return replace(stats, shape=shape, startups=startups, asked_at=asked_at, known=known), arrivals


def arrivals_expected_until(pods: Sequence[WorkerPod]) -> float:
    expected = (pod for pod in pods if pod.running and not pod.joined and not pod.problem)
    return max((_started(pod) + EXPECTED_WITHIN for pod in expected), default=0)


def _started(pod: WorkerPod) -> float:
    statuses = pod.object.status.container_statuses if pod.object else ()
    starts = (status.state.running and status.state.running.started_at for status in statuses)
    return max((start.timestamp() for start in starts if start), default=pod.created)
