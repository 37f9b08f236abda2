"""What a node says of the pods on it: whether they may vanish, are about to, or may already have."""

import math
from typing import NamedTuple

from dask_autoscaler.kube.objects import Condition, Model, Object, Pod, find_condition
from dask_autoscaler.kube.resources import NODES

# Karpenter sets these on an interrupted node, but also on one that it only expires or consolidates. It then waits for
# the pods that are protected from eviction. The second is from before Karpenter 1.0.
_KARPENTER_TAINTS = {"karpenter.sh/disrupted", "karpenter.sh/disruption"}
# A node with one of these is removed even if its pods are protected from eviction.
# A cordon is not among them, nor are the taints that only make a node a candidate: most such nodes stay.
_TERMINATION_TAINTS = {
    "ToBeDeletedByClusterAutoscaler",
    "cloud.google.com/impending-node-termination",
    "aws-node-termination-handler/spot-itn",
    "aws-node-termination-handler/asg-lifecycle-termination",
    "aws-node-termination-handler/scheduled-maintenance",
}
_SPOT_LABELS = {
    ("karpenter.sh/capacity-type", "spot"),
    ("eks.amazonaws.com/capacityType", "SPOT"),
    ("cloud.google.com/gke-spot", "true"),
    ("cloud.google.com/gke-preemptible", "true"),
    ("kubernetes.azure.com/priority", "spot"),
    ("kubernetes.azure.com/scalesetpriority", "spot"),
    ("oci.oraclecloud.com/oke-is-preemptible", "true"),
    ("node-role.kubernetes.io/spot-worker", "true"),
}
# AKS gives notice by this condition, and may never drain the node. It also sets it for a freeze, which pods survive.
_AKS_NOTICE, _AKS_ENDINGS = "VMEventScheduled", ("Preempt", "Terminate")


class NodeState(NamedTuple):
    """All that decisions know of a pod's node. The defaults are for one that cannot be read."""

    is_known: bool = False
    # Its pods may vanish with no notice.
    is_preemptible: bool = False
    # It is about to be removed; and whether that will not wait for the pods that are protected from eviction.
    is_going: bool = False
    is_interrupted: bool = False
    not_ready_since: float = math.inf
    # The pods of all Dask clusters that are on it, and are not terminating.
    dask_pods: int = 0

    @property
    def is_not_ready(self) -> bool:
        return self.not_ready_since < math.inf

    def went_down_under(self, pod: Pod) -> bool:
        """A pod that was sent to a node which was down already may be tied to it, and so would its replacement be."""
        return self.is_not_ready and pod.scheduled_at < self.not_ready_since


class Taint(Model, frozen=True):
    key: str


class NodeSpec(Model, frozen=True):
    taints: tuple[Taint, ...] = ()


class NodeStatus(Model, frozen=True):
    conditions: list[Condition] = []


class Node(Object, frozen=True):
    """A site may have thousands, so each keeps only what `state` reads. No other change to one is then news."""

    spec: NodeSpec = NodeSpec()
    status: NodeStatus = NodeStatus()

    def __post_init__(self) -> None:
        labels, conditions = self.metadata.labels, self.status.conditions
        spot_labels = _SPOT_LABELS.intersection(labels.items())
        labels.clear()
        labels.update(spot_labels)
        self.metadata.annotations.clear()
        conditions[:] = filter(_is_bad_news, conditions)

    @property
    def state(self) -> NodeState:
        is_spot, taints = bool(self.metadata.labels), {taint.key for taint in self.spec.taints}
        conditions = tuple(self.status.conditions)
        has_notice = bool(taints & _TERMINATION_TAINTS or find_condition(conditions, _AKS_NOTICE))
        is_disrupted, not_ready = bool(taints & _KARPENTER_TAINTS), find_condition(conditions, "Ready")
        went_down_at = not_ready and not_ready.last_transition_time
        return NodeState(
            is_known=True,
            is_preemptible=is_spot,
            is_going=has_notice or is_disrupted,
            # Karpenter's taint does not say why it was set. On a spot node it may be two minutes' notice.
            is_interrupted=has_notice or (is_spot and is_disrupted),
            not_ready_since=went_down_at.timestamp() if went_down_at else math.inf,
        )


def _is_bad_news(condition: Condition) -> bool:
    if condition.type == _AKS_NOTICE:
        return condition.status == "True" and any(ending in condition.message for ending in _AKS_ENDINGS)
    return condition.type == "Ready" and condition.status != "True"


WATCHED_NODES = NODES.read_as(Node)
