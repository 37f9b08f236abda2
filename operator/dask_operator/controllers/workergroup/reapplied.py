"""Tells a manifest that is merely applied again, with its old `replicas`, from a request to scale."""

from collections.abc import Iterable

from dask_autoscaler.drain.causes import Replica, recorded_drain
from dask_autoscaler.kube.workloads import size_of
from dask_autoscaler.model.objects import Deployment, Json
from dask_autoscaler.model.worker_pod import ORDINARY
from dask_operator.resources.workergroup import WorkerGroup

# The manifest's count, as it was when the autoscaler wrote its own over it.
MANIFEST_REPLICAS = "autoscaler.dask.org/manifest-replicas"


def count_change(group: WorkerGroup, replicas: int) -> Json:
    """The patch with which an autoscaler sets a count."""
    noted = {MANIFEST_REPLICAS: str(group.spec.worker.replicas)} if group.metadata.count_is_from_manifest else {}
    return {"metadata": {"annotations": noted} if noted else {}, "spec": {"worker": {"replicas": replicas}}}


def count_to_restore(group: WorkerGroup, deployments: Iterable[Deployment]) -> int | None:
    """The size to go back to, if applying a manifest has only overwritten the autoscaler's `replicas`.

    A manifest that we have not seen before may raise the count, but not lower it.
    """
    if not group.metadata.count_is_from_manifest:
        return None
    applied, noted = group.spec.worker.replicas, group.metadata.annotations.get(MANIFEST_REPLICAS)
    drains = (recorded_drain(each) for each in deployments if size_of(each) == ORDINARY)
    size = sum(drain is None or drain.cause.replica is Replica.RELEASED for drain in drains)
    is_repeat = applied < size if noted is None else noted == str(applied)
    return size if is_repeat and size != applied else None
