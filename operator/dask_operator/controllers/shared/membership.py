"""How a group or an autoscaler belongs to its cluster, and goes with it."""

from typing import TypeVar

from dask_autoscaler.kube.cache import Cache
from dask_autoscaler.kube.ownership import reference_to
from dask_autoscaler.model.objects import Json, Key, Object, OwnerReference
from dask_operator.controllers.shared.children import is_lingering
from dask_operator.controllers.shared.conditions import Blocked
from dask_operator.manifests.default_group import default_group_key
from dask_operator.resources.autoscaler import Autoscaler
from dask_operator.resources.cluster import CLUSTERS, Cluster
from dask_operator.resources.common import as_json
from dask_operator.resources.workergroup import WorkerGroup

Member = TypeVar("Member", WorkerGroup, Autoscaler)

# The cluster's name, in place of an ownerReference: Argo CD prunes nothing that has one.
MEMBER_OF = "autoscaler.dask.org/member-of"


async def join_cluster(cache: Cache[Member], member: Member, cluster: Cluster, labels: dict[str, str]) -> Member:
    metadata = member.metadata
    references, by_annotation = metadata.owner_references, metadata.is_argo_cds
    is_owned, noted = any(each.uid == cluster.uid for each in references), metadata.annotations.get(MEMBER_OF)
    joined = (is_owned, noted) == ((False, cluster.name) if by_annotation else (True, None))
    if cluster.deleting or (joined and labels.items() <= metadata.labels.items()):
        return member
    others: list[OwnerReference] = [
        each for each in references if (each.api_version, each.kind) != (CLUSTERS.api_version, CLUSTERS.kind)
    ]
    ours: Json = reference_to(CLUSTERS, cluster, controller=not any(each.controller for each in others))
    owners: list[Json] = as_json(others) if by_annotation else [*as_json(others), ours]
    annotations = {MEMBER_OF: cluster.name if by_annotation else None}
    change = {"ownerReferences": owners, "labels": labels, "annotations": annotations}
    return await cache.patch(member, {"metadata": change}, if_unchanged=True)


def joined_clusters(member: Object) -> list[str]:
    owners = [each.name for each in member.metadata.owner_references if each.kind == CLUSTERS.kind]
    return [*owners, *filter(None, [member.metadata.annotations.get(MEMBER_OF)])]


def is_left_behind(member: Member, clusters: Cache[Cluster], groups: Cache[WorkerGroup]) -> bool:
    """Whether it is for us to delete. The default group goes with its cluster, unless the children are to stay."""
    if member.deleting or member.metadata.annotations.get(MEMBER_OF) != member.spec.cluster:
        return False
    cluster, default = member.cluster_key, default_group_key(member.cluster_key)
    has_default = default != member.key and (groups.get(default) or groups.unreadable(default))
    return not (clusters.get(cluster) or clusters.unreadable(cluster) or has_default)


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
