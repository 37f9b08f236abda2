"""Writes that every controller makes to its children and its own object."""

from collections.abc import Collection

from dask_autoscaler.kube.api import Api, ApiError
from dask_autoscaler.kube.cache import Cache
from dask_autoscaler.kube.ownership import reference_to
from dask_autoscaler.kube.resources import DEPLOYMENTS, T
from dask_autoscaler.model.objects import Deployment, Json, Key, Object, Untyped
from dask_operator.controllers.shared.conditions import Blocked
from dask_operator.manifests.adoption import adoption_stamp
from dask_operator.manifests.metadata import SPEC_HASH, metadata_change
from dask_operator.resources.cluster import CLUSTERS, Cluster
from dask_operator.resources.common import ChildMetadata, as_json

DRAIN_FINALIZER = "autoscaler.dask.org/drain"
_KOPF_FINALIZER = "kopf.zalando.org/KopfFinalizerMarker"


def owned_child(cache: Cache[T], key: Key, owner: Object) -> T | None:
    child = cache.get(key)
    return child if child and child.is_controlled_by(owner) else None


async def create_child(api: Api, cache: Cache[T], manifest: Json, owner: Object) -> T:
    """Create a child with a fixed name, which someone else's object may have."""
    key = Key(owner.namespace, manifest["metadata"]["name"])
    existing = cache.get(key)
    if existing is None:
        try:
            return await cache.create(manifest)
        except ApiError as error:
            if error.reason != "AlreadyExists" or (existing := await api.get(cache.resource, key)) is None:
                raise
    if existing.is_controlled_by(owner):
        # Our watch lags, or cannot see it because its labels were taken off.
        return await cache.patch(existing, {"metadata": {"labels": manifest["metadata"]["labels"]}})
    theirs, (ours,) = existing.controller, manifest["metadata"]["ownerReferences"]
    if theirs and (theirs.kind, theirs.name) == (ours["kind"], ours["name"]):
        raise Blocked("Waiting", f"{cache.resource.kind} {key.name} of an earlier namesake is still going", retry=True)
    message = f"{cache.resource.kind} {key.name} exists and belongs to something else: delete it, or use another name"
    raise Blocked("NameTaken", message, retry=True)


async def sync_metadata(cache: Cache[T], child: T, wanted: ChildMetadata, fixed: Collection[str] = ()) -> T:
    change = None if child.deleting else metadata_change(child, wanted, fixed)
    return await cache.patch(child, change) if change else child


async def keep_deployment(
    api: Api, cache: Cache[Deployment], deployment: Deployment, spec_hash: str, pod_spec: Json, wanted: ChildMetadata
) -> None:
    """Give it one replica and its metadata. One that dask-kubernetes made is stamped as current, and not restarted."""
    if SPEC_HASH not in deployment.metadata.annotations:
        whole = await api.get(DEPLOYMENTS.read_as(Untyped), deployment.key)
        live = whole.spec["template"]["spec"] if whole else pod_spec
        await cache.patch(deployment, adoption_stamp(spec_hash, pod_spec, live))
    if deployment.spec.replicas != 1:
        await cache.patch(deployment, {"spec": {"replicas": 1}})
    await sync_metadata(cache, deployment, wanted)


async def set_finalizer(cache: Cache[T], target: T, wanted: bool) -> T:
    """Also clears dask-kubernetes' finalizer, which nothing else would now."""
    have = target.metadata.finalizers
    finalizers = [name for name in have if name != _KOPF_FINALIZER and (wanted or name != DRAIN_FINALIZER)]
    if wanted and DRAIN_FINALIZER not in have and not target.deleting:
        finalizers.append(DRAIN_FINALIZER)
    if tuple(finalizers) == have:
        return target
    return await cache.patch(target, {"metadata": {"finalizers": finalizers}}, if_unchanged=True)


async def join_cluster(cache: Cache[T], target: T, cluster: Cluster, labels: dict[str, str]) -> T:
    """Make a group or an autoscaler its cluster's, so that it is deleted with it."""
    references = target.metadata.owner_references
    if any(each.uid == cluster.uid for each in references) and labels.items() <= target.metadata.labels.items():
        return target
    others = [each for each in references if (each.api_version, each.kind) != (CLUSTERS.api_version, CLUSTERS.kind)]
    ours = reference_to(CLUSTERS, cluster, controller=not any(each.controller for each in others))
    change = {"metadata": {"ownerReferences": [*as_json(others), ours], "labels": labels}}
    return await cache.patch(target, change, if_unchanged=True)


def find_cluster(clusters: Cache[Cluster], member: Object, name: str) -> Cluster:
    """The cluster that a group or an autoscaler names."""
    cluster = clusters.get(Key(member.namespace, name))
    if cluster is None and clusters.unreadable(Key(member.namespace, name)):
        raise Blocked("Waiting", f"its DaskCluster {name} cannot be read: see that one's status")
    if cluster is None:
        message = f"there is no DaskCluster {name!r} in this namespace: create it, or correct spec.cluster"
        raise Blocked("ClusterNotFound", message)
    if has_outlived(member, cluster) or (cluster.deleting and not is_lingering(cluster)):
        raise Blocked("Waiting", f"its DaskCluster {name} has been deleted")
    return cluster


def has_outlived(member: Object, cluster: Cluster) -> bool:
    """Whether it belongs to an earlier cluster of this name."""
    owners = member.metadata.owner_references
    return any((each.kind, each.name) == (CLUSTERS.kind, cluster.name) and each.uid != cluster.uid for each in owners)


def is_lingering(cluster: Cluster) -> bool:
    """Whether a deleted cluster is being kept for its running work."""
    finalizers = cluster.metadata.finalizers
    return DRAIN_FINALIZER in finalizers and "foregroundDeletion" not in finalizers
