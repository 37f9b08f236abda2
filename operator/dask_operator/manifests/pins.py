"""The annotations that tell Karpenter and Cluster Autoscaler to leave a pod's node alone."""

from dask_operator.resources.common import ChildMetadata

PINS = {"karpenter.sh/do-not-disrupt": "true", "cluster-autoscaler.kubernetes.io/safe-to-evict": "false"}


def pinned(wanted: ChildMetadata) -> ChildMetadata:
    """The user's own values win."""
    return ChildMetadata(wanted.labels, PINS | wanted.annotations)
