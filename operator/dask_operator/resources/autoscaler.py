"""DaskAutoscaler: sizes one worker group to its load."""

import math
from typing import Annotated

import msgspec

from dask_autoscaler.kube.objects import Json, Key, Object
from dask_autoscaler.kube.resources import CountedMetadata, Resource
from dask_autoscaler.settings import COUNT, MEMORY, AutoscalerSettings, SizingPolicy, doc, read_bytes, read_count
from dask_operator.resources.common import API_VERSION, OBJECT_NAME, Status
from dask_operator.resources.workergroup import default_group_name

_SETTINGS = msgspec.structs.fields(AutoscalerSettings)


class AutoscalerSpec(AutoscalerSettings, frozen=True, kw_only=True):
    """A DaskAutoscaler's `spec`: the settings, and the group that they apply to."""

    cluster: Annotated[str, doc("The DaskCluster, in this namespace.", **OBJECT_NAME)]
    worker_group: Annotated[str, doc("The DaskWorkerGroup to size. `<cluster>-default` if unset.", **OBJECT_NAME)] = ""
    priority: Annotated[
        int, doc("Of the groups that suit a task equally, the one with the highest priority grows first. 0 if unset.")
    ] = 0
    cluster_maximum: Annotated[
        int | None,
        doc("The most pods of this group and the autoscaled groups of equal or higher priority, together.", **COUNT),
    ] = None
    cluster_memory: Annotated[
        int | str | None,
        doc("The most memory that the workers in those pods may have in all, larger pods included.", **MEMORY),
    ] = None

    def sizing_policy(self) -> SizingPolicy:
        pods, memory = self.cluster_maximum, read_bytes("clusterMemory", self.cluster_memory)
        return msgspec.structs.replace(
            super().sizing_policy(),
            priority=self.priority,
            cluster_maximum=math.inf if pods is None else read_count("clusterMaximum", pods),
            cluster_memory=memory or math.inf,
        )

    @property
    def settings(self) -> Json:
        """The settings that differ from their defaults, under their names in the manifest."""
        fields = ((field, getattr(self, field.name)) for field in _SETTINGS)
        return {field.encode_name: value for field, value in fields if value != field.default}


class AutoscalerStatus(Status, frozen=True, kw_only=True):
    """Written only by the autoscaler's controller."""

    worker_group: Annotated[str, doc("The DaskWorkerGroup that this autoscaler sizes.")] = ""
    current_replicas: Annotated[int | None, doc("The group's current `replicas`.")] = None
    desired_replicas: Annotated[int | None, doc("The number of pods that the autoscaler wants.")] = None
    maximum: Annotated[int | None, doc("The maximum in effect, which is the default if the spec has none.")] = None
    reason: Annotated[str, doc("Why the group has this size.")] = ""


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
