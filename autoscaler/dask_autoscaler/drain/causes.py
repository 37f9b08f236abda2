"""Why a pod drains: the table of causes, and the record of a drain that is stored on the pod's Kubernetes object.

To add a cause, give it a row in the table, and a function that says which pods it wants. Other code reads a row's
fields, and does not ask which cause it has.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from enum import Enum, auto
from typing import TYPE_CHECKING, NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from dask_autoscaler.kube.objects import Object, Pod
from dask_autoscaler.settings import DrainPolicy

if TYPE_CHECKING:  # a pod holds its drain
    from dask_autoscaler.drain.selection import ReplicaCounts
    from dask_autoscaler.pods import WorkerPod

DRAIN_ANNOTATION = "autoscaler.dask.org/drain"
# A pace that a disk and a modest network can keep up.
_BYTES_MOVED_PER_SECOND = 20e6
# A task that has run for this long, or a drain that has waited for this long, is not expected to end soon.
LONG_WAIT = 60.0


class Replica(Enum):
    """What a drain means for the group's `replicas`."""

    # The pod counts towards `replicas` until it is removed, and `replicas` is then lowered for it.
    RELEASED = auto()
    # `replicas` has been lowered already. Any of the group's pods could go in this one's place.
    SURPLUS = auto()
    # `replicas` stays as it is: this very pod must go, and a new one takes over.
    REPLACED = auto()


class DrainsWanted(NamedTuple):
    """The drains that one cause would like to begin now: `pods` of the `candidates`."""

    candidates: Sequence[WorkerPod] = ()
    pods: int = 0
    # How many of the chosen pods may hold results.
    pods_with_results: float = math.inf
    # Pods that may go at once, beyond `pods`, if no worker has joined from them.
    expendable: Sequence[WorkerPod] = ()


@dataclass(frozen=True, eq=False, repr=False)
class Cause:
    """A row of the table."""

    # As stored in the drain annotation, and shown in Events and metrics.
    name: str
    replica: Replica
    wanted: Callable[[ReplicaCounts], DrainsWanted] = lambda counts: DrainsWanted()
    # A user asked for the removal, so the pod is drained whatever it is doing.
    requested: bool = False
    # After how long a requested removal gives up on the pod's work. Only if it ever does may it fall back to LIFO.
    timeout: Callable[[DrainPolicy], float] = lambda policy: math.inf
    # Kubernetes is already deleting the pod, so we can neither keep it nor remove it sooner.
    terminating: bool = False
    # A pod that is running tasks may be cordoned.
    takes_busy_pods: bool = True
    # Where only some pods can drain at a time, those that run a long task let the others go first.
    takes_long_tasks_last: bool = False
    # The drain waits for its results to fit elsewhere, even when no new pod is on its way to take them.
    insists_on_headroom: bool = True
    # Recording the drain is what starts the pod's replacement, so the pod is chosen even if it cannot go yet.
    starts_replacement: bool = False
    # The pod's worker is stuck, and with it any shuffle that it takes part in. Its exit makes Dask begin that again.
    restarts_shuffles: bool = False
    # Once this is false of a pod, its drain is cancelled, unless the pod is already cordoned.
    applies_to: Callable[[WorkerPod], bool] = lambda pod: True
    # New terms, by pod UID, for those of its drains whose request has been withdrawn or made again.
    revise: Callable[[Sequence[tuple[WorkerPod, Drain]], ReplicaCounts, float], dict[str, Drain]] | None = None
    # The drain records the group's `replicas`, so that `revise` can notice a change.
    follows_replicas: bool = False
    # For a cause that lowers `replicas`: the reason to record, and the words after "2 pods" in the ScaledDown Event.
    resize_reason: str = ""
    resize_why: str = ""

    def __repr__(self) -> str:
        return self.name

    @property
    def has_deadline(self) -> bool:
        """Whether its drains can have one, given the settings. All others never cost work."""
        return self.requested or self.terminating


# Which pods each cause wants


def _lost_pods(counts: ReplicaCounts) -> DrainsWanted:
    return DrainsWanted(counts.lost, len(counts.lost))


def _surplus_pods(counts: ReplicaCounts) -> DrainsWanted:
    return DrainsWanted(counts.active, counts.surplus)


def _leaking_pods(counts: ReplicaCounts) -> DrainsWanted:
    """Only as many pods wait to hand over as can have a replacement, since their results must all fit at once."""
    leaking = [pod for pod in counts.active if pod.leaking]
    waiting = sum(pod.cause is PAUSED and pod.cancellable for pod in counts.leaving)
    return DrainsWanted(leaking, max(0, min(len(leaking), max(counts.max_surge, 1) - waiting)))


def _outdated_pods(counts: ReplicaCounts) -> DrainsWanted:
    outdated = [pod for pod in counts.active if pod.outdated]
    return DrainsWanted([pod for pod in outdated if pod.joined], counts.replaceable, expendable=outdated)


def _oversized_pods(counts: ReplicaCounts) -> DrainsWanted:
    return DrainsWanted(counts.oversized, len(counts.oversized))


def _pods_in_the_way(counts: ReplicaCounts) -> DrainsWanted:
    if counts.target is None or counts.target.size_with_tasks is None:
        return DrainsWanted()
    return DrainsWanted(counts.active, max(counts.filled - counts.target.size_with_tasks, 0))


def _idle_pods(counts: ReplicaCounts) -> DrainsWanted:
    if (target := counts.target) is None:
        return DrainsWanted()
    spare, spare_with_results = counts.filled - target.size, counts.filled - target.size_with_results
    return DrainsWanted(counts.active, max(spare, 0), max(spare_with_results, 0))


# How a drain's terms follow the user's later edits


def _follow_replicas(
    draining: Sequence[tuple[WorkerPod, Drain]], counts: ReplicaCounts, now: float
) -> dict[str, Drain]:
    """Raising `replicas` by N calls off N drains, and lowering it again restarts their clocks."""
    revised, called_off = {}, 0
    for pod, drain in draining:
        if drain.replicas is None or drain.replicas == counts.goal:
            continue
        raised_by, terms = counts.goal - drain.replicas, replace(drain, replicas=counts.goal)
        if not drain.called_off and called_off < raised_by:
            called_off += 1
            terms = replace(terms, called_off=True)
        # A count below the recorded one may be a raise from a lower one that we never saw. So only a real surplus
        # renews a drain that was called off.
        elif raised_by < 0 and not counts.follows_load and (counts.surplus or not drain.called_off):
            terms = replace(terms, since=now, called_off=False)
        revised[pod.uid] = terms
    return revised


def _yield_to_scale_down(
    draining: Sequence[tuple[WorkerPod, Drain]], counts: ReplicaCounts, now: float
) -> dict[str, Drain]:
    """A requested scale-down takes the drain over, or results could wait for ever for a pod that will not come.

    That sets a deadline, so running tasks finish first, unless the request is for no pods at all.
    """
    revised = {}
    for pod, drain in draining:
        if drain.replicas is None or counts.goal >= drain.replicas:
            continue
        if counts.follows_load:
            revised[pod.uid] = replace(drain, replicas=counts.goal)
        elif counts.goal == 0 or (pod.joined and not pod.running_tasks):
            revised[pod.uid] = Drain(SCALE_DOWN, now, replicas=counts.goal)
    return revised


def _follow_spec(draining: Sequence[tuple[WorkerPod, Drain]], counts: ReplicaCounts, now: float) -> dict[str, Drain]:
    """Reverting the spec calls a drain off, and editing it once more restarts its clock."""
    revised = {}
    for pod, drain in draining:
        terms = replace(drain, replicas=counts.goal)
        if drain.called_off == pod.outdated:
            terms = replace(terms, since=now, called_off=not pod.outdated)
        if terms != drain:
            revised[pod.uid] = terms
    taken_over = _taken_by_scale_down(draining, counts)
    return revised | {pod.uid: Drain(SCALE_DOWN, now, replicas=counts.goal) for pod in taken_over}


def _taken_by_scale_down(draining: Sequence[tuple[WorkerPod, Drain]], counts: ReplicaCounts) -> list[WorkerPod]:
    """The pods of a rollout that a requested scale-down needs, if it is to end by its own deadline.

    It takes other pods where it can, but leaves no more old pods draining than there are replicas.
    """
    lowered_by = max((drain.replicas - counts.goal for _, drain in draining if drain.replicas is not None), default=0)
    if counts.follows_load or (lowered_by <= 0 and counts.goal):
        return []
    others = counts.surplus + sum(pod.cause is SCALE_DOWN for pod in counts.leaving)
    least_to_lose = sorted((pod for pod, _ in draining), key=lambda pod: (pod.busy, pod.longest_task))
    return least_to_lose[: max(lowered_by - others, len(draining) - counts.goal, 0)]


# The table

# Someone has evicted, preempted or deleted the pod. Its preStop hook holds SIGTERM back until the grace period ends.
EVICTION = Cause("eviction", Replica.REPLACED, terminating=True, insists_on_headroom=False)

# The pod's node is NotReady, and its workers have stopped answering. Nothing can be saved, so they are dropped at once.
NODE_LOST = Cause(
    "node-lost", Replica.REPLACED, _lost_pods, starts_replacement=True, applies_to=lambda pod: pod.is_lost
)

# Someone has lowered `replicas` or the autoscaler's `maximum`, or deleted the group.
SCALE_DOWN = Cause(
    "order",
    Replica.SURPLUS,
    _surplus_pods,
    requested=True,
    timeout=lambda policy: policy.timeout,
    revise=_follow_replicas,
    follows_replicas=True,
)

# A worker has stayed paused, with memory that only a new process gets back. The drain goes on even if the worker
# resumes: keeping the pod beside its replacement would make a surplus, and that is removed with a deadline.
PAUSED = Cause(
    "paused",
    Replica.REPLACED,
    _leaking_pods,
    starts_replacement=True,
    restarts_shuffles=True,
    revise=_yield_to_scale_down,
    follows_replicas=True,
)

# The spec has changed. A pod drains once its replacement has joined, so no further pod will come to make headroom.
ROLLOUT = Cause(
    "rollout",
    Replica.REPLACED,
    _outdated_pods,
    requested=True,
    timeout=lambda policy: policy.rollout_timeout,
    takes_long_tasks_last=True,
    insists_on_headroom=False,
    applies_to=lambda pod: pod.outdated,
    revise=_follow_spec,
    follows_replicas=True,
)

# No task needs this larger pod any more. It was never counted in `replicas`, and ordinary tasks would keep it busy.
OVERSIZED = Cause("oversized", Replica.REPLACED, _oversized_pods)

# Pods make way for the group's larger ones, or for another group: one of higher priority, or owed part of a quota.
REBALANCE = Cause(
    "rebalance",
    Replica.RELEASED,
    _pods_in_the_way,
    resize_reason="Rebalanced",
    resize_why="made way for pods of another group",
)

# The autoscaler wants fewer pods.
IDLE = Cause(
    "idle", Replica.RELEASED, _idle_pods, takes_busy_pods=False, resize_reason="Idle", resize_why="had nothing to do"
)

# The most pressing first: each reconcile begins drains for only one cause.
CAUSES = (EVICTION, NODE_LOST, SCALE_DOWN, PAUSED, ROLLOUT, OVERSIZED, REBALANCE, IDLE)


class ScaleDownTarget(Struct, frozen=True):
    """How far an autoscaler would like the group to shrink, where that costs no work."""

    size: int
    # Pods that hold results are kept for longer, so they may shrink the group only to this size.
    size_with_results: int
    # What the load calls for right now, without the delays.
    needed: int
    # Up to this many pods are kept, rather than drained by force, if they turn out not to be idle.
    maximum: int = 0
    # Set while the group must make way for another. Busy pods are then drained too, down to this size.
    size_with_tasks: int | None = None


class Request(Struct, frozen=True):
    """A requested scale-down or a rollout under way. For pods not yet chosen, `drainTimeout` runs from `since`."""

    cause: Cause
    replicas: int
    since: float


class _Annotation(Struct, omit_defaults=True, rename="camel"):
    cause: str
    since: datetime
    replicas: int | None = None
    called_off: bool = False


class Drain(Struct, frozen=True):
    """Stored on the pod's Kubernetes object, so that a restarted operator finishes this drain and starts no other."""

    cause: Cause
    since: float
    # The pod's termination grace period, if it is terminating.
    grace_period: float = 0.0
    # The `replicas` that the drain was begun for, by which a later change of `replicas` is noticed.
    replicas: int | None = None
    # The request has been withdrawn, but the pod's cordon cannot be undone, so the drain goes on with no deadline.
    called_off: bool = False

    def annotation(self) -> str:
        since = datetime.fromtimestamp(self.since, UTC)
        return msgspec.json.encode(_Annotation(self.cause.name, since, self.replicas, self.called_off)).decode()

    def deadline(self, pod: WorkerPod, policy: DrainPolicy) -> float:
        """When the wait for the pod's tasks must end."""
        if self.cause.terminating:
            return self.since + time_for_tasks(self.grace_period, pod.held_bytes)
        return math.inf if self.called_off else self.since + self.cause.timeout(policy)


def recorded_drain(holder: Object) -> Drain | None:
    """The drain that is stored on a worker's Deployment or pod."""
    try:
        stored = msgspec.json.decode(holder.metadata.annotations[DRAIN_ANNOTATION], type=_Annotation)
        cause = {cause.name: cause for cause in CAUSES}[stored.cause]
    except (KeyError, msgspec.DecodeError):
        return None
    return Drain(cause, stored.since.timestamp(), replicas=stored.replicas, called_off=stored.called_off)


def eviction_of(pod: Pod) -> Drain:
    """An eviction needs no annotation: the pod's deletion timestamp is its record."""
    assert pod.deleting
    return Drain(EVICTION, pod.deletion_began, pod.metadata.deletion_grace_period_seconds)


def seconds_to_move(held_bytes: int) -> float:
    return held_bytes / _BYTES_MOVED_PER_SECOND


def time_for_tasks(grace_period: float, held_bytes: int) -> float:
    """How much of an eviction's grace period tasks may use. The rest is set aside for moving results."""
    return grace_period - min(max(30, seconds_to_move(held_bytes)), grace_period / 3)
