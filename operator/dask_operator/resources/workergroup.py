"""DaskWorkerGroup: a set of identical worker pods."""

import math
import re
from dataclasses import dataclass
from datetime import datetime
from typing import Annotated

from dask_autoscaler.kube.counts import CountedMetadata
from dask_autoscaler.kube.resources import Resource
from dask_autoscaler.model.objects import Key, Object, PodSpec
from dask_autoscaler.model.policy import DrainPolicy
from dask_autoscaler.model.settings import (
    COUNT,
    DURATION,
    DrainSettings,
    InvalidSetting,
    doc,
    read_count,
    read_duration,
    text_like,
)
from dask_operator.resources.common import (
    API_VERSION,
    GROUP_NAME_PATTERN,
    GROUP_NAME_RULE,
    ChildMetadata,
    Part,
    PodSpecJson,
    Status,
    check_name,
    read_pod_spec,
)

MOST_PODS_REPORTED = 100

_PERCENTAGE = "[0-9]{1,3}%"
_PODS_OR_PERCENTAGE = text_like(_PERCENTAGE, "write a number, or a percentage like 25%")


@dataclass(frozen=True)
class WorkerPolicy:
    """A worker spec's settings, parsed and checked."""

    pod: PodSpec
    drain: DrainPolicy
    pending_timeout: float
    join_timeout: float
    max_surge: int
    max_unavailable: int


class WorkerSpec(DrainSettings, frozen=True, kw_only=True, omit_defaults=True):
    """As written. `policy` checks it, and raises `InvalidSetting`."""

    replicas: Annotated[int, doc("The number of worker pods.", default=1, **COUNT)] = 1
    metadata: Annotated[ChildMetadata, doc("For the workers' Deployments and pods.")] = ChildMetadata()
    spec: PodSpecJson
    restarted_at: Annotated[
        str,
        doc("Any change replaces the workers as an edit would, such as after a Secret has changed. Usually a time."),
    ] = ""
    max_surge: Annotated[
        int | str, doc("Extra pods during a rollout: a number, or a percentage rounded up.", **_PODS_OR_PERCENTAGE)
    ] = "25%"
    max_unavailable: Annotated[
        int | str,
        doc("Pods that a rollout may be short of: a number, or a percentage rounded down.", **_PODS_OR_PERCENTAGE),
    ] = 0
    pending_timeout: Annotated[
        int | str, doc("A pod that is pending for this long is replaced. 0 is never.", **DURATION)
    ] = "10m"
    join_timeout: Annotated[
        int | str, doc("A pod that runs for this long with no worker joined is replaced. 0 is never.", **DURATION)
    ] = "10m"
    hand_over_on_eviction: Annotated[
        bool, doc("Add the preStop hook, and the grace period, that let an evicted worker hand over.")
    ] = True

    def policy(self) -> WorkerPolicy:
        replicas = read_count("replicas", self.replicas)
        surge = math.ceil(_pods("maxSurge", self.max_surge, replicas))
        unavailable = math.floor(_pods("maxUnavailable", self.max_unavailable, replicas))
        if self.max_surge in (0, "0%") and self.max_unavailable in (0, "0%"):
            raise InvalidSetting("maxSurge", "it and maxUnavailable are both 0, so no rollout could start: raise one")
        return WorkerPolicy(
            pod=read_pod_spec("spec", self.spec),
            drain=self.drain_policy(),
            pending_timeout=read_duration("pendingTimeout", self.pending_timeout) or math.inf,
            join_timeout=read_duration("joinTimeout", self.join_timeout) or math.inf,
            max_surge=surge,
            max_unavailable=unavailable if surge else max(unavailable, 1),
        )

    def policy_at(self, path: str) -> WorkerPolicy:
        try:
            return self.policy()
        except InvalidSetting as error:
            raise error.under(path) from None


def _pods(field: str, value: int | str, replicas: int) -> float:
    if isinstance(value, int):
        return read_count(field, value)
    if not re.fullmatch(_PERCENTAGE, value):
        raise InvalidSetting(field, f"{value!r} is neither a number nor a percentage such as 25%")
    return replicas * int(value[:-1]) / 100


class WorkerGroupSpec(Part, frozen=True):
    """A DaskWorkerGroup's `spec`."""

    cluster: Annotated[str, doc("The DaskCluster, in this namespace, that the workers join.")]
    worker: Annotated[WorkerSpec, doc("The workers.")]


class OrderStatus(Part, frozen=True):
    """Stored so that a successor keeps the same deadline."""

    replicas: Annotated[int, doc("The count that was requested.")]
    since: Annotated[datetime, doc("When `drainTimeout` began, for pods that cannot yet be chosen.")]


class PodReport(Part, frozen=True):
    """One pod that is not simply at work."""

    name: Annotated[str, doc("The pod.")]
    state: Annotated[str, doc("`Starting`, `Restarting`, `Silent`, `Held` or `Draining`.")]
    reason: Annotated[str, doc("Why, in words.")] = ""


class SeenShape(Part, frozen=True):
    """What a pod's workers said of themselves."""

    spec_hash: Annotated[str, doc("Of the pod spec that this holds for.")]
    processes: Annotated[int, doc("Worker processes in a pod.")]
    threads: Annotated[int | None, doc("Threads in each.")] = None
    memory: Annotated[int | None, doc("Bytes of memory in each.")] = None
    resources: Annotated[dict[str, float], doc("Dask resources of each.")] = {}


class WorkerGroupStatus(Status, frozen=True, kw_only=True):
    """Written only by the group's controller."""

    replicas: Annotated[int | None, doc("Worker Deployments that exist.")] = None
    joined_replicas: Annotated[int | None, doc("Pods whose workers have joined, answer, and are staying.")] = None
    selector: Annotated[str, doc("Selects the pods, for the scale subresource.")] = ""
    startup_seconds: Annotated[int | None, doc("How long a pod takes to start and join, as last measured.")] = None
    shape: Annotated[SeenShape | None, doc("What a pod offers, as its workers last said.")] = None
    order: Annotated[
        OrderStatus | None, doc("The requested scale-down or rollout that is being carried out, if any.")
    ] = None
    pods: Annotated[tuple[PodReport, ...], doc("Running pods that are not simply at work; the first 100.")] = ()


class WorkerGroup(Object, frozen=True, kw_only=True):
    """A DaskWorkerGroup."""

    metadata: CountedMetadata
    spec: WorkerGroupSpec
    status: WorkerGroupStatus = WorkerGroupStatus()

    @property
    def cluster_key(self) -> Key:
        return Key(self.namespace, self.spec.cluster)

    @property
    def is_default(self) -> bool:
        return self.name == default_group_name(self.spec.cluster)

    def policy(self) -> WorkerPolicy:
        check_name(self.name, GROUP_NAME_PATTERN, GROUP_NAME_RULE)
        return self.spec.worker.policy_at("spec.worker")


def default_group_name(cluster: str) -> str:
    return f"{cluster}-default"


WORKER_GROUPS = Resource(API_VERSION, "DaskWorkerGroup", "daskworkergroups", WorkerGroup)
