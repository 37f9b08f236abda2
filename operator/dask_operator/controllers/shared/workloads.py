"""The Deployments, ReplicaSets and pods of Dask clusters."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dask_autoscaler.kube.api import Api
from dask_autoscaler.kube.cache import Cache
from dask_autoscaler.kube.ownership import pods_of
from dask_autoscaler.kube.resources import DEPLOYMENTS, PODS, REPLICA_SETS
from dask_autoscaler.model.objects import Deployment, Pod, ReplicaSet
from dask_operator.controllers.shared.children import owned_child
from dask_operator.manifests.metadata import CLUSTER_LABEL, cluster_of
from dask_operator.manifests.scheduler import scheduler_key
from dask_operator.resources.cluster import Cluster


@dataclass(frozen=True)
class Workloads:
    """Their caches. Pods are indexed by cluster, and so are Deployments that have no controller."""

    deployments: Cache[Deployment]
    replica_sets: Cache[ReplicaSet]
    pods: Cache[Pod]

    @classmethod
    def watched_in(cls, api: Api, namespaces: Sequence[str]) -> "Workloads":
        return cls(
            Cache(
                api,
                DEPLOYMENTS,
                namespaces,
                labels=CLUSTER_LABEL,
                index=lambda each: None if each.controller else cluster_of(each),
            ),
            Cache(api, REPLICA_SETS, namespaces, labels=CLUSTER_LABEL),
            Cache(api, PODS, namespaces, labels=CLUSTER_LABEL, index=cluster_of),
        )

    @property
    def caches(self) -> tuple[Cache[Any], ...]:
        return self.deployments, self.replica_sets, self.pods

    def pods_of(self, deployment: Deployment) -> list[Pod]:
        return pods_of(deployment, self.replica_sets, self.pods)

    def scheduler_deployment(self, cluster: Cluster) -> Deployment | None:
        return owned_child(self.deployments, scheduler_key(cluster.key), cluster)

    def scheduler_pod(self, cluster: Cluster) -> Pod | None:
        """Unless it has none, or that is terminating."""
        deployment = self.scheduler_deployment(cluster)
        return next((pod for pod in self.pods_of(deployment) if not pod.deleting), None) if deployment else None

    def is_suspended(self, cluster: Cluster) -> bool:
        """Whether `spec.suspend` has taken effect, which it does on the scheduler first."""
        deployment = self.scheduler_deployment(cluster)
        return cluster.spec.suspend and not (deployment and deployment.spec.replicas)
