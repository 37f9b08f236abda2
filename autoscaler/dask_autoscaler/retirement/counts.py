"""How many pods to add, and how many to remove for each cause."""

from collections.abc import Sequence

from msgspec import Struct

from dask_autoscaler.model.drain import Cause
from dask_autoscaler.model.goal import Goal
from dask_autoscaler.model.worker_pod import WorkerPod


class ReplicaCounts(Struct, frozen=True):
    """A group's pods, held against its goal."""

    # Pods that fill the wanted places: not leaving, and not a rollout's extra pods that have yet to join.
    active: Sequence[WorkerPod]
    # Pods whose drain is no longer called for, and can still be cancelled.
    cancelled: Sequence[WorkerPod]
    # The goal's count; or more, where the autoscaler lowered it for pods that then did not go.
    replicas: int
    to_add: int
    # Pods that should go for each cause, and have yet to be chosen.
    surplus: int
    replaceable: int
    idle: int
    idle_with_results: int
    # The pods that stay, without a rollout's extra ones; and the idle ones that give up their place as they go.
    size: int
    released: int

    @property
    def wants_removal(self) -> bool:
        return bool(self.surplus or self.idle or any(pod.outdated for pod in self.active))


def most_per_pass(group_size: int) -> int:
    """A large change takes several passes, so that other groups get their turn; but each pass reads the whole group."""
    return max(100, group_size // 8)


def count_replicas(pods: Sequence[WorkerPod], goal: Goal) -> ReplicaCounts:
    released, cancelled = _review_drains(pods, goal)
    staying = [pod for pod in pods if pod.staying] + cancelled
    wanted = goal.replicas - released
    outdated = sum(pod.outdated for pod in staying)
    current = len(staying) - outdated
    lingering = sum(map(_takes_up_surge, pods)) - sum(map(_takes_up_surge, cancelled))

    surge = max(0, min(goal.max_surge, outdated, current, wanted, len(staying) - wanted))
    size = len(staying) - surge
    # The autoscaler never requests a scale-down, except to its maximum.
    may_keep = goal.target.maximum if goal.target and goal.count_is_ours and not goal.frozen else 0
    replicas = max(goal.replicas, min(size, may_keep))

    arriving = [pod for pod in staying if not pod.outdated and not pod.joined]
    extra = {pod.uid for pod in arriving[:surge]}
    filled = min(size, replicas - released)
    # Only pods that have joined make an out-of-date one replaceable, and a cancellation may yet come too late.
    spare_joined = sum(pod.joined and pod.staying and (pod.outdated or not pod.silent) for pod in pods) - max(
        wanted - goal.max_unavailable, 0
    )
    return ReplicaCounts(
        active=[pod for pod in staying if pod.staying and pod.uid not in extra],
        cancelled=cancelled,
        replicas=replicas,
        to_add=max(0, min(wanted - current, wanted + goal.max_surge - len(staying) - lingering)),
        surplus=max(0, size - replicas),
        replaceable=max(0, min(outdated, spare_joined)),
        idle=max(0, filled - goal.target.size) if goal.target else 0,
        idle_with_results=max(0, filled - goal.target.size_with_results) if goal.target else 0,
        size=size,
        released=released,
    )


def _takes_up_surge(pod: WorkerPod) -> bool:
    """A pod that a rollout is replacing, or one that is leaving and may yet be refused and stay."""
    return pod.cause is Cause.ROLLOUT or (pod.cause in (Cause.ORDER, Cause.IDLE) and pod.cancellable)


def _review_drains(pods: Sequence[WorkerPod], goal: Goal) -> tuple[int, list[WorkerPod]]:
    """How many places the autoscaler's drains will give up, and which drains to cancel."""
    leaving = [pod for pod in pods if pod.drain]
    staying = len(pods) - len(leaving)
    idle = sorted((pod for pod in leaving if pod.cause is Cause.IDLE), key=lambda pod: pod.cancellable)
    unneeded = goal.replicas - max(goal.target.needed, staying) if goal.target else 0
    released = max(0, min(len(idle), unneeded))

    reverted = [pod for pod in leaving if pod.cause is Cause.ROLLOUT and not pod.outdated]
    optional = [*(pod for pod in leaving if pod.cause is Cause.ORDER), *idle[released:]]
    shortfall = max(0, goal.replicas - released - staying)
    wanted_again = [pod for pod in optional if pod.cancellable][:shortfall]
    return released, wanted_again + [pod for pod in reverted if pod.cancellable]
