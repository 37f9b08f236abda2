"""Which cluster a worker group or an autoscaler (a member) belongs to, and which autoscaler sizes a group.

Both depend only on stored objects, so all controllers get the same answer. A member is deleted with its cluster.
"""

from collections.abc import Iterable
from contextlib import suppress
from typing import TypeVar

from dask_autoscaler.kube.cache import Cache
from dask_autoscaler.kube.objects import Json, Key, Object, OwnerReference
from dask_autoscaler.kube.resources import Hpa, hpa_on, reference_to
from dask_autoscaler.settings import InvalidSetting, SizingPolicy
from dask_operator.controllers.shared.base import Context
from dask_operator.controllers.shared.children import deletion_waits_for_tasks
from dask_operator.controllers.shared.conditions import NotAccepted
from dask_operator.manifests.workers import default_group_key
from dask_operator.resources.autoscaler import Autoscaler
from dask_operator.resources.cluster import CLUSTERS, Cluster
from dask_operator.resources.common import as_json
from dask_operator.resources.workergroup import WORKER_GROUPS, WorkerGroup

Member = TypeVar("Member", WorkerGroup, Autoscaler)

# Holds the cluster's name. Argo CD does not prune objects that have an ownerReference, so its objects get this instead.
MEMBER_OF = "autoscaler.dask.org/member-of"


async def join_cluster(cache: Cache[Member], member: Member, cluster: Cluster, labels: dict[str, str]) -> Member:
    """Give the member `labels`, and either an ownerReference to the cluster or the `MEMBER_OF` annotation."""
    metadata = member.metadata
    references, by_annotation = metadata.owner_references, metadata.is_managed_by_argo_cd
    is_owned, member_of = any(owner.uid == cluster.uid for owner in references), metadata.annotations.get(MEMBER_OF)
    joined = (member_of == cluster.name and not is_owned) if by_annotation else (is_owned and member_of is None)
    if cluster.deleting or (joined and labels.items() <= metadata.labels.items()):
        return member
    cluster_type = CLUSTERS.api_version, CLUSTERS.kind
    others: list[OwnerReference] = [owner for owner in references if (owner.api_version, owner.kind) != cluster_type]
    ours: Json = reference_to(CLUSTERS, cluster, controller=not any(owner.controller for owner in others))
    owners: list[Json] = as_json(others) if by_annotation else [*as_json(others), ours]
    annotations = {MEMBER_OF: cluster.name if by_annotation else None}
    change = {"ownerReferences": owners, "labels": labels, "annotations": annotations}
    return await cache.patch(member, {"metadata": change}, if_unchanged=True)


def check_cluster_unchanged(group: WorkerGroup) -> None:
    owners = [owner.name for owner in group.metadata.owner_references if owner.kind == CLUSTERS.kind]
    for joined in filter(None, (*owners, group.metadata.annotations.get(MEMBER_OF))):
        if joined != group.spec.cluster:
            fix = f"set spec.cluster back to {joined}, and create another group for {group.spec.cluster}"
            raise NotAccepted("ClusterChanged", f"workers cannot move between clusters: {fix}")


async def delete_if_cluster_is_gone(context: Context, cache: Cache[Member], member: Member) -> bool:
    """Does the garbage collector's job for a member that has `MEMBER_OF`. Returns whether it deleted the member."""
    if member.deleting or member.metadata.annotations.get(MEMBER_OF) != member.spec.cluster:
        return False
    cluster, default = member.cluster_key, default_group_key(member.cluster_key)
    # A default group that outlasts its cluster means `--cascade=orphan`, and the other members then stay too.
    orphaned = default != member.key and (context.groups.get(default) or context.groups.unreadable(default))
    if orphaned or context.clusters.get(cluster) or context.clusters.unreadable(cluster):
        return False
    await cache.delete(member, if_unchanged=True)
    return True


def find_cluster(clusters: Cache[Cluster], member: Member) -> Cluster:
    """The cluster that `spec.cluster` names. Raises `NotAccepted` if that is missing, unreadable or deleted."""
    cluster, name = clusters.get(member.cluster_key), member.spec.cluster
    if cluster is None and clusters.unreadable(member.cluster_key):
        raise NotAccepted("Waiting", f"DaskCluster {name} cannot be read: its status says why")
    if cluster is None:
        message = f"there is no DaskCluster {name!r} in this namespace: create it, or correct spec.cluster"
        raise NotAccepted("ClusterNotFound", message)
    if belongs_to_earlier_cluster(member, cluster) or (cluster.deleting and not deletion_waits_for_tasks(cluster)):
        raise NotAccepted("Waiting", f"DaskCluster {name} has been deleted")
    return cluster


def belongs_to_earlier_cluster(member: Object, cluster: Cluster) -> bool:
    """Whether the member's owner is a deleted cluster that had the same name."""
    owners = member.metadata.owner_references
    same_name = (owner for owner in owners if (owner.kind, owner.name) == (CLUSTERS.kind, cluster.name))
    return any(owner.uid != cluster.uid for owner in same_name)


def policy_of(autoscaler: Autoscaler) -> SizingPolicy:
    try:
        return autoscaler.spec.sizing_policy()
    except InvalidSetting as error:
        raise error.under("spec") from None


def oldest_autoscalers(autoscalers: Iterable[Autoscaler]) -> dict[Key, Autoscaler]:
    """For each group, the only autoscaler that may size it. Younger ones are refused as duplicates."""
    oldest_last = sorted(autoscalers, key=_precedence, reverse=True)
    return {autoscaler.group_key: autoscaler for autoscaler in oldest_last if not autoscaler.deleting}


def active_autoscalers(autoscalers: Cache[Autoscaler], cluster: Cluster) -> dict[Key, tuple[Autoscaler, SizingPolicy]]:
    """For each of the cluster's groups, the oldest autoscaler and its policy, if that autoscaler is valid."""
    active = {}
    for group, autoscaler in oldest_autoscalers(autoscalers.under(cluster.key)).items():
        if not belongs_to_earlier_cluster(autoscaler, cluster):
            with suppress(InvalidSetting):
                active[group] = autoscaler, policy_of(autoscaler)
    return active


def hpa_on_group(hpas: Cache[Hpa], group: WorkerGroup) -> str:
    """Names the HorizontalPodAutoscaler that scales the group, directly or through its cluster. Empty if none does."""
    candidates = hpas.under(group.namespace)
    through_cluster = hpa_on(candidates, CLUSTERS.kind, group.spec.cluster) if group.is_default else ""
    return hpa_on(candidates, WORKER_GROUPS.kind, group.name) or through_cluster


def _precedence(autoscaler: Autoscaler) -> tuple[float, bool, str]:
    """Creation times are whole seconds, so ties happen. The autoscaler that already sizes the group wins those."""
    return autoscaler.created, autoscaler.status.worker_group != autoscaler.group_key.name, autoscaler.name
