"""Who owns what, by controller reference and UID. A matching name or label is never enough."""

from dask_autoscaler.kube.cache import Cache
from dask_autoscaler.kube.resources import Resource, T
from dask_autoscaler.model.objects import Deployment, Json, Key, Object, Pod, ReplicaSet


def reference_to(resource: Resource[T], owner: T, *, controller: bool = True) -> Json:
    return {
        "apiVersion": resource.api_version,
        "kind": resource.kind,
        "name": owner.name,
        "uid": owner.uid,
        "controller": controller,
        "blockOwnerDeletion": True,
    }


def controller_of(child: Object | None, owners: Cache[T]) -> T | None:
    if child is None or (reference := child.controller) is None:
        return None
    owner = owners.get(Key(child.namespace, reference.name))
    return owner if owner and owner.uid == reference.uid else None


def pods_of(deployment: Deployment, replica_sets: Cache[ReplicaSet], pods: Cache[Pod]) -> list[Pod]:
    """Deployment -> ReplicaSet -> Pod, oldest first, without pods that have finished."""
    found = [pod for replica_set in replica_sets.under(deployment.uid) for pod in pods.under(replica_set.uid)]
    return sorted((pod for pod in found if not pod.finished), key=lambda pod: (pod.created, pod.name))
