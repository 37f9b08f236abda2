"""HorizontalPodAutoscalers on worker groups, KEDA's among them."""

from collections.abc import Iterable

from dask_autoscaler.kube.hpa import Hpa, hpa_on
from dask_operator.resources.cluster import CLUSTERS
from dask_operator.resources.workergroup import WORKER_GROUPS, WorkerGroup


def hpa_on_group(hpas: Iterable[Hpa], group: WorkerGroup) -> str:
    """Names the one among the namespace's that scales the group, directly or through its cluster."""
    candidates = list(hpas)
    through_cluster = hpa_on(candidates, CLUSTERS.kind, group.spec.cluster) if group.is_default else ""
    return hpa_on(candidates, WORKER_GROUPS.kind, group.name) or through_cluster
