"""What a group's pods have taught us: what each offers, and how long one takes to arrive."""

import statistics
from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from dask_autoscaler.model.declared_shape import shape_from_spec
from dask_autoscaler.model.fleet import FleetView
from dask_autoscaler.model.objects import Pod, PodSpec
from dask_autoscaler.model.shape import Shape
from dask_autoscaler.model.snapshot import Snapshot
from dask_autoscaler.model.worker_pod import WorkerPod

STARTUPS_REMEMBERED = 9
# Where nothing is known; and the most that is believed, since pods that come too late are never asked for or timed.
DEFAULT_STARTUP = 10.0
LONGEST_STARTUP = 600.0
# From a container's start until its worker has joined.
_JOINING_SECONDS = 3.0
# While a pod has been running for less than this without joining, its arrival is watched for closely.
EXPECTED_WITHIN = 30.0


class GroupStats(Struct, frozen=True):
    """Kept for every group, so that an autoscaler that is added later starts informed."""

    shape: Shape = Shape()
    # Whether a worker has confirmed `shape`.
    seen: bool = False
    startups: tuple[float, ...] = ()
    # The start-up time that the timestamps of pods which were there before us suggest.
    inferred_startup: float | None = None
    # The spec that `declared` was read from.
    spec: PodSpec | None = None
    declared: Shape = Shape()
    # When each pod that is being timed was asked for, and every pod of the last step.
    asked_at: Mapping[str, float] = {}
    known: frozenset[str] = frozenset()

    @property
    def measured_startup(self) -> float | None:
        return statistics.median(self.startups) if self.startups else None

    def startup(self, stated: float | None) -> float:
        guesses = (self.measured_startup, stated, self.inferred_startup, DEFAULT_STARTUP)
        return min(next(each for each in guesses if each is not None), LONGEST_STARTUP)


def learn(
    stats: GroupStats, pods: Sequence[WorkerPod], fleet: FleetView, snapshot: Snapshot | None, now: float
) -> tuple[GroupStats, list[float]]:
    """Also returns the start-up times of the pods that have just joined."""
    if fleet.pod_spec != stats.spec:
        declared = shape_from_spec(fleet.pod_spec)
        shape = replace(fleet.stored_shape, accelerators=declared.accelerators) if fleet.stored_shape else declared
        stats = replace(stats, spec=fleet.pod_spec, declared=declared, shape=shape, seen=fleet.stored_shape is not None)
    if current := sorted(
        (pod.workers for pod in pods if pod.joined and pod.described and pod.staying and not pod.outdated), key=len
    ):
        # The median pod: one whose worker restarts can show the old process beside the new for a moment.
        stats = replace(stats, shape=stats.declared.as_seen(current[(len(current) - 1) // 2]), seen=True)
    if not stats.startups and fleet.stored_startup is not None:
        stats = replace(stats, startups=(fleet.stored_startup,))
    if not stats.startups:
        stats = replace(stats, inferred_startup=_infer_startup(pods) or stats.inferred_startup)

    # Pods are timed only if we saw them from their start, while there was a scheduler to join and nothing failed.
    asked_at, arrivals = {}, []
    for pod in pods if snapshot else ():
        since = stats.asked_at.get(pod.uid)
        if pod.joined and since is not None:
            arrivals.append(now - since)
        elif pod.problem and pod.problem.blocks_growth:
            continue
        elif since is not None or (pod.uid not in stats.known and not pod.running):
            asked_at[pod.uid] = since or min(now, pod.created + 1)  # a creation time is rounded down to the second
    startups = (*stats.startups, *arrivals)[-STARTUPS_REMEMBERED:]
    return replace(stats, startups=startups, asked_at=asked_at, known=frozenset(pod.uid for pod in pods)), arrivals


def arrivals_expected_until(pods: Sequence[WorkerPod]) -> float:
    expected = (pod for pod in pods if pod.running and not pod.joined and not pod.problem)
    return max(((_started(pod.object) or pod.created) + EXPECTED_WITHIN for pod in expected), default=0)


def _infer_startup(pods: Sequence[WorkerPod]) -> float | None:
    objects = (pod.objects[0] for pod in pods[:STARTUPS_REMEMBERED] if pod.joined and pod.objects)
    first_runs = (
        each for each in objects if not any(status.restart_count for status in each.status.container_statuses)
    )
    times = [max(started - each.created, 0) for each in first_runs if (started := _started(each))]
    return statistics.median(times) + _JOINING_SECONDS if times else None


def _started(pod: Pod | None) -> float | None:
    starts = (
        each.state.running and each.state.running.started_at for each in (pod.status.container_statuses if pod else ())
    )
    return max((start.timestamp() for start in starts if start), default=None)
