"""How many pods a group can really get, judging by what has become of those that it asked for."""

import math
from collections.abc import Sequence

from msgspec import Struct

from dask_autoscaler.pods import PodPhase, Start, WorkerPod
from dask_autoscaler.problems import Problem
from dask_autoscaler.sizing.stats import LONGEST_STARTUP
from dask_autoscaler.text import format_duration

# After a shortage, new pods get only this long to find a node. That lasts for another `provisionTimeout`.
_TIMEOUT_AFTER_SHORTAGE = 5.0


class Supply(Struct, frozen=True):
    """What one group can get, at one moment."""

    # Why the group cannot get more pods than `obtainable`. None if nothing says that it cannot.
    shortage: Problem | None = None
    obtainable: float = math.inf
    # Of the pods that do not count: those that Kubernetes refuses to create, and those that wait for admission.
    refused: int = 0
    gated: int = 0
    # How many pods to add in place of failing ones. That is at most one for each healthy pod, lest they all fail too.
    substitutes: int = 0
    # Set if some pod fails to start and none works, so that more would only fail too.
    failure: Problem | None = None
    # When a waiting pod will next stop counting.
    review_at: float = math.inf
    # The last lack of nodes, and until when new pods get the shorter timeout because of it.
    backoff_until: float = -math.inf
    lack_of_nodes: Problem | None = None
    assessed_at: float = -math.inf


def assess_supply(
    before: Supply,
    pods: Sequence[WorkerPod],
    refusal: str,
    timeout: float,
    now: float,
    still_wanted: bool = False,
) -> Supply:
    """`refusal` is the reason, if the last Deployment could not be created. `timeout` is `provisionTimeout`.

    `still_wanted` says that the group has gone on wanting more pods than it can get.
    """
    starting = [(pod, pod.start) for pod in pods if pod.start and not pod.outdated]
    got_a_node = any((start.scheduled_at or -math.inf) > before.assessed_at for _, start in starting)
    is_backing_off = now < before.backoff_until and not got_a_node
    deadlines = [(pod, _deadline(pod, start, timeout, is_backing_off)) for pod, start in starting if not start.failure]
    overdue = [pod for pod, deadline in deadlines if now >= deadline]
    failures = [start.failure for _, start in starting if start.failure]
    healthy = sum(pod.has_started and pod.staying and not pod.outdated for pod in pods)

    nodeless = [pod for pod in overdue if not (pod.scheduled or pod.phase.is_held)]
    # A quota may leave the group no waiting pod at all, which is no sign that nodes are back.
    remembered = before.lack_of_nodes if is_backing_off and still_wanted else None
    lack_of_nodes = _why_overdue(nodeless[0], timeout) if nodeless else remembered
    causes = (
        lack_of_nodes,
        *(_why_overdue(pod, timeout) for pod in overdue if not pod.refused),
        failures[0] if len(failures) > healthy else None,
        # Refusals come last: where pods cannot start anyway, a larger share of a quota would mend nothing.
        *(pod.problem for pod in overdue),
        Problem(refusal, "Kubernetes refuses to create the workers' Deployments") if refusal else None,
    )
    shortage = next(filter(None, causes), None)
    backoff_until = before.backoff_until if is_backing_off else -math.inf
    return Supply(
        shortage=shortage,
        obtainable=sum(pod.staying for pod in pods) - len(overdue) - len(failures) if shortage else math.inf,
        refused=sum(pod.refused for pod in overdue),
        gated=sum(pod.phase is PodPhase.GATED for pod in overdue),
        substitutes=min(len(failures), healthy),
        failure=failures[0] if failures and not healthy else None,
        review_at=min((deadline for _, deadline in deadlines if now < deadline), default=math.inf),
        backoff_until=now + timeout if nodeless else backoff_until,
        lack_of_nodes=lack_of_nodes,
        assessed_at=now,
    )


def _deadline(pod: WorkerPod, start: Start, timeout: float, is_backing_off: bool) -> float:
    """When a pod that has not joined stops counting as supply."""
    if pod.refused:
        return -math.inf
    if not timeout:
        return math.inf
    if start.scheduled_at is not None:  # it may be pulling a large image, or never come: a volume may not mount
        return start.scheduled_at + max(timeout, LONGEST_STARTUP)
    return start.since + (min(timeout, _TIMEOUT_AFTER_SHORTAGE) if is_backing_off and not start.held else timeout)


def _why_overdue(pod: WorkerPod, timeout: float) -> Problem:
    if pod.problem:
        return pod.problem
    if pod.scheduled:
        return Problem("NotJoined", f"pod {pod.name} has a node, but no worker has joined from it")
    return Problem(
        "NotScheduled", f"the Kubernetes scheduler has not considered pod {pod.name} in {format_duration(timeout)}"
    )
