"""The annotations through which others have a say in a group's count.

`adapt --target daskworkergroup/NAME` asks the operator to shrink a group by one. Another tells a manifest that is
merely applied again, with its old `replicas`, from a request to scale.
"""

from collections.abc import Iterable
from datetime import datetime

import msgspec

from dask_autoscaler.drain.causes import Replica, ScaleDownTarget, recorded_drain
from dask_autoscaler.kube.objects import Deployment, Json, Object
from dask_autoscaler.kube.workloads import size_of
from dask_autoscaler.pods import ORDINARY
from dask_autoscaler.settings import DrainSettings, InvalidSetting
from dask_operator.resources.workergroup import WorkerGroup

TARGET_ANNOTATION = "autoscaler.dask.org/wish"
# The manifest's count, as it was when the autoscaler wrote its own over it.
MANIFEST_REPLICAS = "autoscaler.dask.org/manifest-replicas"


class PublishedTarget(DrainSettings, frozen=True, kw_only=True):
    """A scale-down target, and the settings to drain by."""

    size: int
    size_with_results: int
    needed: int
    maximum: int = 0
    # The target expires unless it is renewed, so that the group keeps its size if the sidecar stops.
    until: datetime

    @property
    def target(self) -> ScaleDownTarget:
        counts = self.size, self.size_with_results, self.needed, self.maximum
        return ScaleDownTarget(*(max(count, 0) for count in counts))

    def annotation(self) -> str:
        return msgspec.json.encode(self).decode()

    @classmethod
    def valid_at(cls, group: Object, now: float) -> "PublishedTarget | None":
        try:
            published = msgspec.json.decode(group.metadata.annotations[TARGET_ANNOTATION], type=cls)
            published.drain_policy()
        except (KeyError, msgspec.DecodeError, InvalidSetting):
            return None
        return published if published.until.timestamp() > now else None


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
    drains = (recorded_drain(deployment) for deployment in deployments if size_of(deployment) == ORDINARY)
    size = sum(drain is None or drain.cause.replica is Replica.RELEASED for drain in drains)
    is_repeat = applied < size if noted is None else noted == str(applied)
    return size if is_repeat and size != applied else None
