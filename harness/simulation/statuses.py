"""What Kubernetes shows of a pod that is held up on its way to running, and of a Deployment that a quota refuses."""

from enum import StrEnum

from msgspec.structs import replace

from dask_autoscaler.kube.objects import (
    Condition,
    ContainerState,
    ContainerStatus,
    Deployment,
    DeploymentStatus,
    Pod,
    PodStatus,
    StateDetail,
    instant,
)
from dask_autoscaler.nodes import Node, NodeStatus

NO_NODES = "0/3 nodes are available: 3 Insufficient cpu."
_OVER_QUOTA = Condition("ReplicaFailure", "True", "FailedCreate", "pods is forbidden: exceeded quota: team")


class StartFailure(StrEnum):
    """Why a container does not start, as the kubelet puts it."""

    PULL = "ImagePullBackOff"
    CRASH = "CrashLoopBackOff"


def refused(deployment: Deployment, is_refused: bool) -> Deployment:
    return replace(deployment, status=DeploymentStatus(conditions=(_OVER_QUOTA,) if is_refused else ()))


def gated(pod: Pod) -> Pod:
    return replace(pod, spec=replace(pod.spec, node_name="", scheduling_gates=({"name": "kueue.x-k8s.io/admission"},)))


def unschedulable(pod: Pod, now: float) -> Pod:
    status = PodStatus(conditions=(Condition("PodScheduled", "False", "Unschedulable", NO_NODES, instant(now)),))
    return replace(pod, spec=replace(pod.spec, node_name="", scheduling_gates=()), status=status)


def scheduled(pod: Pod, node: str, now: float) -> Pod:
    status = PodStatus(conditions=(Condition("PodScheduled", "True", last_transition_time=instant(now)),))
    return replace(pod, spec=replace(pod.spec, node_name=node), status=status)


def not_ready(node: Node, now: float) -> Node:
    return replace(node, status=NodeStatus([Condition("Ready", "Unknown", last_transition_time=instant(now))]))


def failing(pod: Pod, failure: StartFailure, times: int, now: float) -> Pod:
    waiting = ContainerState(waiting=StateDetail(reason=failure))
    if failure is StartFailure.PULL:
        return replace(pod, status=replace(pod.status, container_statuses=(ContainerStatus("worker", 0, waiting),)))
    crash = ContainerState(terminated=StateDetail("Error", exit_code=1, finished_at=instant(now)))
    container = ContainerStatus("worker", times, waiting, crash)
    return replace(pod, status=replace(pod.status, phase="Running", container_statuses=(container,)))
