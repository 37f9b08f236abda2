"""DaskAutoscaler: sizes one worker group to its load."""

from typing import Annotated

import msgspec

from dask_autoscaler.kube.counts import CountedMetadata
from dask_autoscaler.kube.resources import Resource
from dask_autoscaler.model.objects import Json, Key, Object
from dask_autoscaler.model.settings import AutoscalerSettings, doc
from dask_operator.resources.common import API_VERSION, Status
from dask_operator.resources.workergroup import default_group_name

_SETTINGS = msgspec.structs.fields(AutoscalerSettings)


class AutoscalerSpec(AutoscalerSettings, frozen=True, kw_only=True):
    """The settings, and the group that they are for."""

    cluster: Annotated[str, doc("The DaskCluster, in this namespace.")]
    worker_group: Annotated[str, doc("The DaskWorkerGroup to size. `<cluster>-default` if unset.")] = ""

    @property
    def settings(self) -> Json:
        """Those that are not at their defaults, as a user would write them."""
        fields = ((field, getattr(self, field.name)) for field in _SETTINGS)
        return {field.encode_name: value for field, value in fields if value != field.default}


class AutoscalerStatus(Status, frozen=True, kw_only=True):
    """Written only by the autoscaler's controller."""

    worker_group: Annotated[str, doc("The group that it sizes.")] = ""
    current_replicas: Annotated[int | None, doc("The group's size.")] = None
    desired_replicas: Annotated[int | None, doc("The size that it wants.")] = None
    maximum: Annotated[int | None, doc("The maximum in force.")] = None
    reason: Annotated[str, doc("Why, in words.")] = ""


class Autoscaler(Object, frozen=True, kw_only=True):
    """A DaskAutoscaler."""

    metadata: CountedMetadata
    spec: AutoscalerSpec
    status: AutoscalerStatus = AutoscalerStatus()

    @property
    def cluster_key(self) -> Key:
        return Key(self.namespace, self.spec.cluster)

    @property
    def group_key(self) -> Key:
        return Key(self.namespace, self.spec.worker_group or default_group_name(self.spec.cluster))


AUTOSCALERS = Resource(API_VERSION, "DaskAutoscaler", "daskautoscalers", Autoscaler)
