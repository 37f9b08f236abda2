"""The clocks of requested removals. Each request gets the whole `drainTimeout`, whatever was requested before it."""

from collections.abc import Sequence

from msgspec.structs import replace

from dask_autoscaler.model.drain import Cause, Drain
from dask_autoscaler.model.goal import Goal, Request
from dask_autoscaler.model.worker_pod import WorkerPod
from dask_autoscaler.retirement.counts import ReplicaCounts


def current_request(
    before: Request | None, pods: Sequence[WorkerPod], counts: ReplicaCounts, sees_workers: bool, now: float
) -> Request | None:
    """It lasts while pods are still to be chosen, or while one that was chosen may yet be refused and stay."""
    for cause, unchosen in ((Cause.ORDER, counts.surplus), (Cause.ROLLOUT, counts.replaceable)):
        undecided = any(pod.cause is cause and pod.cancellable and pod not in counts.cancelled for pod in pods)
        if unchosen or undecided:
            same = before and before.cause is cause and (cause is Cause.ROLLOUT or counts.replicas >= before.replicas)
            return Request(cause, counts.replicas, before.since if before and same else now)
    return before if before and not sees_workers and _may_stand(before, pods, counts) else None


def _may_stand(request: Request, pods: Sequence[WorkerPod], counts: ReplicaCounts) -> bool:
    """Without the scheduler's word no pod seems to have joined, which is no sign that a request has been met."""
    if request.cause is Cause.ROLLOUT:
        return any(pod.outdated for pod in pods)
    return counts.replicas == request.replicas and any(pod.cause is Cause.ORDER for pod in pods)


def revised_drains(pods: Sequence[WorkerPod], goal: Goal, has_surplus: bool, now: float) -> dict[str, Drain]:
    """New terms, by pod UID, for drains whose request has been taken back or made anew.

    A count below the recorded one may be a raise from an unrecorded one, so only a surplus renews a called-off drain.
    """
    revised = {}
    called_off = 0
    for pod in pods:
        drain = pod.drain
        if drain and drain.cause is Cause.ROLLOUT and drain.called_off == pod.outdated:
            revised[pod.uid] = replace(drain, since=now, called_off=not pod.outdated)
        elif drain and drain.replicas is not None and drain.replicas != goal.replicas:
            terms = replace(drain, replicas=goal.replicas)
            if not drain.called_off and called_off < goal.replicas - drain.replicas:
                called_off += 1
                terms = replace(terms, called_off=True)
            elif goal.replicas < drain.replicas and _is_requested(goal) and (has_surplus or not drain.called_off):
                terms = replace(terms, since=now, called_off=False)
            revised[pod.uid] = terms
    return revised


def _is_requested(goal: Goal) -> bool:
    return not (goal.count_is_ours and goal.target and goal.replicas < goal.target.maximum)
