"""How the operator was asked to run."""

from dataclasses import dataclass

from dask_autoscaler.kube.cache import ALL_NAMESPACES
from dask_autoscaler.kube.kubeconfig import Source
from dask_autoscaler.kube.objects import Json

SCHEDULER_ACCESS = ("auto", "direct", "port-forward")


@dataclass(frozen=True)
class Options:
    """The `operator` command's flags, checked."""

    kubeconfig: Source
    namespaces: tuple[str, ...] = ALL_NAMESPACES
    # The Lease that replicas compete for; None turns leader election off.
    lease: str | None = None
    scheduler_access: str = "auto"
    worker_batch_size: int = 0
    worker_batch_delay: float = 0
    quota_sharing: bool = True
    pin_pods: bool = True
    # For how many seconds usage is kept once its cluster or job has gone.
    usage_retention: float = 90 * 86400
    disruption_budgets: bool = True
    # The labels that tell the operator's pods from the others in its namespace.
    own_labels: dict[str, str] | None = None
    # Rules that are added to the NetworkPolicy of every cluster.
    cluster_ingress: tuple[Json, ...] = ()
