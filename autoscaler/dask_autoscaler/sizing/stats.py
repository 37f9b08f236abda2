"""What has been observed of a group's pods: their shape, and how long one takes to start and join.

A start on a node that is there takes seconds, and one that waits for a new node takes minutes. An estimate that is too
long stops pods from being requested, and so would never be corrected. So the quicker kind is assumed unless there is
fresh evidence against it, and every measurement ages.
"""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from dask_autoscaler.kube.objects import Pod, PodSpec
from dask_autoscaler.observed import FleetView
from dask_autoscaler.pods import Arrival, Start, WorkerPod
from dask_autoscaler.sizing.profile import WorkloadProfile
from dask_autoscaler.sizing.shape import Shape, shape_from_spec, worker_memory

DEFAULT_STARTUP = 10.0
LONGEST_STARTUP = 600.0
_REMEMBERED = 9
# Measurements on existing nodes are trusted for this long, and then halve each time that it passes again.
_HALF_LIFE = 3600.0
_LEAST_SHARE_KEPT = 0.25
# For how long a wait for a node says anything about the next pod.
_NEW_NODE_MEMORY = 900.0
_OVERRUN = 30.0
# The memory of a pod that has no limit.
UNLIMITED = 2**60
_PODS_SAMPLED = 9
# The usual time from a container's start until its worker has joined.
_JOINING_SECONDS = 3.0
# For this long after a pod starts running, the scheduler is polled more often, to see its worker join.
EXPECTED_WITHIN = 30.0


class Sample(NamedTuple):
    """One start-up time, and when it was measured."""

    seconds: float
    at: float


class StartupTimes(Struct, frozen=True):
    """One group's measurements, the oldest first."""

    on_existing_node: tuple[Sample, ...] = ()
    # One for each scale-up that had to wait for a node, and how many of the latest scale-ups in a row had to.
    on_new_node: tuple[Sample, ...] = ()
    waits_in_a_row: int = 0
    # From getting a node until joining, for pods that were not timed on an existing node.
    inferred: float | None = None
    # From similar groups of earlier runs.
    remembered: float | None = None

    @property
    def measured(self) -> float | None:
        """On a node that is there."""
        return statistics.median(sample.seconds for sample in self.on_existing_node) if self.on_existing_node else None

    @property
    def typical(self) -> float:
        """What starts have taken, of whichever kind, for replaying them."""
        samples = [sample.seconds for sample in (*self.on_existing_node, *self.on_new_node)]
        return min(statistics.median(samples or [self.inferred or DEFAULT_STARTUP]), LONGEST_STARTUP)

    def after(self, arrival: Arrival) -> "StartupTimes":
        sample = Sample(arrival.seconds, arrival.joined_at)
        if not arrival.waited_for_node:
            trusted = (older for older in self.on_existing_node if sample.at < older.at + _HALF_LIFE)
            return replace(self, on_existing_node=(*trusted, sample)[-_REMEMBERED:], waits_in_a_row=0)
        times = replace(self, inferred=arrival.joined_at - arrival.scheduled_at)
        recent = self._recent_waits(sample.at)
        if recent and arrival.requested_at < recent[-1].at:  # pods that waited together are one piece of evidence
            return times
        in_a_row = self.waits_in_a_row + 1 if recent else 1
        return replace(times, on_new_node=(*recent, sample)[-_REMEMBERED:], waits_in_a_row=in_a_row)

    def after_abandoning(self, requested_at: float, now: float) -> "StartupTimes":
        """A pod was removed while it still waited for a node. Otherwise pods that come too late would teach nothing."""
        recent = self._recent_waits(now)
        # A wait that was longer than the last may be an outage, which says nothing of the next scale-up.
        if not recent or requested_at < recent[-1].at or now - requested_at > recent[-1].seconds + _OVERRUN:
            return self
        confirmed = (*recent[:-1], Sample(recent[-1].seconds, now))
        return replace(self, on_new_node=confirmed, waits_in_a_row=self.waits_in_a_row + 1)

    def to_replace(self, stated: float | None, now: float) -> float:
        """What it may take to get a removed pod back. Guessing too long stalls no work, so one wait is believed."""
        return self.estimate(stated, self.waits_in_a_row > 0, now)

    def estimate(self, stated: float | None, waiting_for_node: bool, now: float) -> float:
        """`stated` is the user's `startupTime`. `waiting_for_node` says that some pod is unschedulable right now."""
        waits = self._recent_waits(now)
        if waits and (waiting_for_node or self.waits_in_a_row > 1):
            return min(statistics.median_low(sample.seconds for sample in waits), LONGEST_STARTUP)
        guesses = (self._aged(stated, now), stated, self.inferred, self.remembered, DEFAULT_STARTUP)
        return min(next(guess for guess in guesses if guess is not None), LONGEST_STARTUP)

    def _recent_waits(self, now: float) -> list[Sample]:
        return [sample for sample in self.on_new_node if now < sample.at + _NEW_NODE_MEMORY]

    def _aged(self, stated: float | None, now: float) -> float | None:
        if (measured := self.measured) is None:
            return None
        halvings = max(now - self.on_existing_node[-1].at, 0) // _HALF_LIFE
        floor = max(measured * _LEAST_SHARE_KEPT, DEFAULT_STARTUP) if stated is None else stated
        return max(measured * math.exp2(-halvings), min(floor, measured))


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
    stats: GroupStats, pods: Sequence[WorkerPod], fleet: FleetView, now: float, workload_profile: WorkloadProfile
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
        stats = replace(stats, shape=workload_profile.completing(stats.declared))
    times = stats.startup_times
    has_just_restarted = times == StartupTimes(remembered=times.remembered)
    if has_just_restarted and fleet.stored_startup is not None:
        times = replace(times, on_existing_node=(Sample(fleet.stored_startup, now),))
    if times.measured is None and times.inferred is None:
        times = replace(times, inferred=_infer_startup(pods))
    return replace(stats, startup_times=replace(times, remembered=workload_profile.startup_seconds))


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
    expected = (pod for pod in pods if pod.running and not pod.has_started and not pod.problem)
    return max(((started_at(pod.object) or pod.created) + EXPECTED_WITHIN for pod in expected), default=0)


def _infer_startup(pods: Sequence[WorkerPod]) -> float | None:
    """What the timestamps of pods that were there before us suggest, leaving out any wait for a node."""
    joined = (pod.objects[0] for pod in pods[:_PODS_SAMPLED] if pod.joined and pod.objects)
    first_runs = (pod for pod in joined if not any(status.restart_count for status in pod.status.container_statuses))
    times = [max(started - pod.scheduled_at, 0) for pod in first_runs if (started := started_at(pod))]
    return statistics.median(times) + _JOINING_SECONDS if times else None


def started_at(pod: Pod | None) -> float | None:
    """When the last of the pod's running containers started."""
    states = (status.state.running for status in (pod.status.container_statuses if pod else ()))
    return max((state.started_at.timestamp() for state in states if state and state.started_at), default=None)
