"""Which pods Kubernetes removes when a Deployment is scaled down. Nothing here does I/O.

A ReplicaSet removes unscheduled pods first, then pending ones, then unready ones, then ready ones. These are the
tiers. The deletion cost, which is all that we can set, only orders the pods within one tier.
"""

import math
from collections.abc import Sequence

from dask_autoscaler.kube.objects import Deployment, Pod, ReplicaSet
from dask_autoscaler.pods import WorkerPod
from dask_autoscaler.problems import Problem

LOWEST_COST = str(-(2**31) + 1)
NO_POD_TIER = -1


def tier_of(pod: Pod) -> int:
    if not pod.spec.node_name:
        return 0
    return 1 if not pod.running else 3 if pod.ready else 2


def certain_to_go(chosen: Sequence[WorkerPod], pods: Sequence[WorkerPod]) -> list[WorkerPod]:
    """The chosen pods that Kubernetes will remove first, because no other pod is in a lower tier."""
    uids = {pod.uid for pod in chosen}
    others = (pod for pod in pods if pod.uid not in uids and not pod.terminating)
    first_other = min((pod.tier for pod in others), default=math.inf)
    return [pod for pod in chosen if pod.tier <= first_other]


def why_unsettled(
    deployment: Deployment, replica_sets: Sequence[ReplicaSet], pods: Sequence[Pod], failing: bool
) -> Problem | None:
    """Why we cannot predict which pod a lower `replicas` would remove. None if we can."""
    if (
        sum(replica_set.spec.replicas > 0 for replica_set in replica_sets) > 1
        or len({pod.controller for pod in pods}) > 1
    ):
        return Problem("RollingOut", "a rollout of the Deployment is under way")
    missing = deployment.spec.replicas - len(pods)
    behind = deployment.status.observed_generation < deployment.metadata.generation
    if behind or missing < 0 or (missing and not failing):
        return Problem("Scaling", "Kubernetes is still applying the last change to the Deployment")
    return None
