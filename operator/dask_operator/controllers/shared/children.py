"""Finds, creates, adopts and updates child objects, and sets finalizers."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from dask_autoscaler.kube.api import Api, ApiError
from dask_autoscaler.kube.cache import Cache
from dask_autoscaler.kube.objects import Deployment, Json, Key, Object, Pod, Untyped
from dask_autoscaler.kube.resources import DEPLOYMENTS, PODS, REPLICA_SETS, T
from dask_autoscaler.kube.workloads import SPEC_HASH, node_key, pods_of
from dask_operator.controllers.shared.conditions import NotAccepted
from dask_operator.manifests.metadata import CLUSTER_LABEL, COMPONENT_LABEL, adoption_stamp, cluster_of, metadata_change
from dask_operator.manifests.scheduler import scheduler_key
from dask_operator.resources.cluster import CLUSTERS, Cluster
from dask_operator.resources.common import ChildMetadata, as_json

DRAIN_FINALIZER = "autoscaler.dask.org/drain"
_KOPF_FINALIZER = "kopf.zalando.org/KopfFinalizerMarker"


class WorkloadCaches:
    """The caches of Dask clusters' Deployments, ReplicaSets and pods.

    Pods are indexed by cluster and by node, and Deployments that have no controller by cluster.
    """

    def __init__(self, api: Api, namespaces: Sequence[str]) -> None:
        self.deployments = Cache(api, DEPLOYMENTS, namespaces, labels=CLUSTER_LABEL, index=_cluster_if_orphaned)
        self.replica_sets = Cache(api, REPLICA_SETS, namespaces, labels=CLUSTER_LABEL)
        self.pods = Cache(api, PODS, namespaces, labels=CLUSTER_LABEL, index=cluster_of, other_index=node_key)

    @property
    def caches(self) -> tuple[Cache[Any], ...]:
        return self.deployments, self.replica_sets, self.pods

    def pods_of(self, deployment: Deployment) -> list[Pod]:
        return pods_of(deployment, self.replica_sets, self.pods)

    def scheduler_deployment(self, cluster: Cluster) -> Deployment | None:
        return owned_child(self.deployments, scheduler_key(cluster.key), cluster)

    def scheduler_pod(self, cluster: Cluster) -> Pod | None:
        """None if the scheduler has no pod, or only a terminating one."""
        deployment = self.scheduler_deployment(cluster)
        return next((pod for pod in self.pods_of(deployment) if not pod.deleting), None) if deployment else None

    def is_suspended(self, cluster: Cluster) -> bool:
        """Whether `spec.suspend` has taken effect, which is when the scheduler's Deployment is scaled to 0."""
        deployment = self.scheduler_deployment(cluster)
        return cluster.spec.suspend and not (deployment and deployment.spec.replicas)


def _cluster_if_orphaned(deployment: Deployment) -> Key | None:
    return None if deployment.controller else cluster_of(deployment)


def owned_child(cache: Cache[T], key: Key, owner: Object) -> T | None:
    child = cache.get(key)
    return child if child and child.is_controlled_by(owner) else None


async def create_child(api: Api, cache: Cache[T], manifest: Json, owner: Object) -> T:
    """Create a child whose name is fixed. Raises `NotAccepted` if it is taken, unless by a cluster's orphan."""
    key = Key(owner.namespace, manifest["metadata"]["name"])
    existing = cache.get(key)
    if existing is None:
        try:
            return await cache.create(manifest)
        except ApiError as error:
            if error.reason != "AlreadyExists" or (existing := await api.get(cache.resource, key)) is None:
                raise
    if existing.is_controlled_by(owner):
        # Either the watch lags, or someone removed the labels that it selects by. Put them back.
        return await cache.patch(existing, {"metadata": {"labels": manifest["metadata"]["labels"]}})
    theirs, (ours,) = existing.controller, manifest["metadata"]["ownerReferences"]
    if ours["kind"] == CLUSTERS.kind and is_orphan(existing, manifest["metadata"]["labels"]):
        return await adopt(cache, existing, ours)
    if theirs and (theirs.kind, theirs.name) == (ours["kind"], ours["name"]):
        message = f"{cache.resource.kind} {key.name} of an earlier {theirs.kind} {theirs.name} is still being deleted"
        raise NotAccepted("Waiting", message, retry=True)
    message = f"{cache.resource.kind} {key.name} exists and belongs to something else: delete it, or use another name"
    raise NotAccepted("NameTaken", message, retry=True)


def is_orphan(child: Object, labels: Mapping[str, str]) -> bool:
    """Whether `kubectl delete --cascade=orphan` left this child behind: it has our labels and no controller."""
    own = child.metadata.labels
    is_labelled = all(key in labels and own.get(key) == labels[key] for key in (CLUSTER_LABEL, COMPONENT_LABEL))
    return is_labelled and child.controller is None and not child.deleting


async def adopt(cache: Cache[T], child: T, owner: Json) -> T:
    change = {"metadata": {"ownerReferences": [*as_json(child.metadata.owner_references), owner]}}
    return await cache.patch(child, change, if_unchanged=True)


async def sync_metadata(cache: Cache[T], child: T, wanted: ChildMetadata, fixed: Collection[str] = ()) -> T:
    change = None if child.deleting else metadata_change(child, wanted, fixed)
    return await cache.patch(child, change) if change else child


async def sync_deployment(
    api: Api, cache: Cache[Deployment], deployment: Deployment, spec_hash: str, pod_spec: Json, replicas: int = 1
) -> None:
    """Set its replicas. A Deployment made by dask-kubernetes gets the current hash, so that its pod is not replaced."""
    if SPEC_HASH not in deployment.metadata.annotations:
        whole = await api.get(DEPLOYMENTS.read_as(Untyped), deployment.key)
        live = whole.spec["template"]["spec"] if whole else pod_spec
        await cache.patch(deployment, adoption_stamp(spec_hash, pod_spec, live))
    if deployment.spec.replicas != replicas:
        await cache.patch(deployment, {"spec": {"replicas": replicas}})


async def set_finalizer(cache: Cache[T], target: T, wanted: bool) -> T:
    """Add or remove our finalizer. Always removes dask-kubernetes' finalizer, since its operator no longer runs."""
    have = target.metadata.finalizers
    finalizers = [name for name in have if name != _KOPF_FINALIZER and (wanted or name != DRAIN_FINALIZER)]
    if wanted and DRAIN_FINALIZER not in have and not target.deleting:
        finalizers.append(DRAIN_FINALIZER)
    if tuple(finalizers) == have:
        return target
    return await cache.patch(target, {"metadata": {"finalizers": finalizers}}, if_unchanged=True)


def deletion_waits_for_tasks(cluster: Cluster) -> bool:
    """Whether our finalizer holds up the deletion. It cannot if that is a foreground or an orphaning deletion."""
    finalizers = cluster.metadata.finalizers
    return DRAIN_FINALIZER in finalizers and {"foregroundDeletion", "orphan"}.isdisjoint(finalizers)
