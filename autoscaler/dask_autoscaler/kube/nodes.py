"""Nodes, and the taints that say that one is about to be removed."""

from dask_autoscaler.kube.resources import NODES
from dask_autoscaler.model.objects import Model, Object

# Karpenter sets these on an interrupted node, but also on one that it only expires or consolidates. It then waits for
# the pods that are protected from eviction. The second is from before Karpenter 1.0.
_KARPENTER_TAINTS = {"karpenter.sh/disrupted", "karpenter.sh/disruption"}
# A node with one of these goes whatever its pods ask for. A cordon is not among them, nor are the taints that only
# make a node a candidate: most such nodes stay.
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


class Taint(Model, frozen=True):
    key: str


class NodeSpec(Model, frozen=True):
    taints: tuple[Taint, ...] = ()


class Node(Object, frozen=True):
    spec: NodeSpec = NodeSpec()

    @property
    def is_going(self) -> bool:
        return self._has_taint(_KARPENTER_TAINTS) or self._has_taint(_TERMINATION_TAINTS)

    @property
    def is_interrupted(self) -> bool:
        """Whether the node goes without waiting for protected pods.

        Karpenter's taint does not say why it was set. On a spot node it may be two minutes' notice, so it counts.
        """
        is_spot = not _SPOT_LABELS.isdisjoint(self.metadata.labels.items())
        return self._has_taint(_TERMINATION_TAINTS) or (is_spot and self._has_taint(_KARPENTER_TAINTS))

    def _has_taint(self, keys: set[str]) -> bool:
        return any(taint.key in keys for taint in self.spec.taints)


TAINTED_NODES = NODES.read_as(Node)
