"""DaskWorkerGroup: a set of identical worker pods."""

import math
import re
from dataclasses import dataclass
from datetime import datetime
from typing import Annotated

from dask_autoscaler.kube.objects import Key, Object, PodSpec
from dask_autoscaler.kube.resources import CountedMetadata, Resource
from dask_autoscaler.settings import (
    COUNT,
    DURATION,
    MEMORY,
    MOST_REPLICAS,
    DrainPolicy,
    DrainSettings,
    InvalidSetting,
    doc,
    int_or_pattern,
    read_bytes,
    read_count,
    read_duration,
)
from dask_autoscaler.text import plain
from dask_operator.resources.common import (
    API_VERSION,
    GROUP_NAME,
    OBJECT_NAME,
    ChildMetadata,
    CrdModel,
    PodSpecJson,
    Status,
    read_pod_spec,
)

MOST_PODS_REPORTED = 100

_PERCENTAGE = "[0-9]{1,3}%"
_PODS_OR_PERCENTAGE = int_or_pattern(MOST_REPLICAS, _PERCENTAGE, "write a number, or a percentage like 25%")


@dataclass(frozen=True)
class WorkerPolicy:
    """A worker spec's settings, parsed and checked."""

    pod: PodSpec
    drain: DrainPolicy
    pending_timeout: float
    join_timeout: float
    max_surge: int
    max_unavailable: int
    max_memory: int = 0
    paused_timeout: float = math.inf


class WorkerSpec(DrainSettings, frozen=True, kw_only=True, omit_defaults=True):
    """The `spec.worker` of a cluster or group. `policy_at` parses it, and raises `InvalidSetting`."""

    replicas: Annotated[int, doc("The number of worker pods.", default=1, **COUNT)] = 1
    metadata: Annotated[ChildMetadata, doc("Added to the workers' Deployments and pods.")] = ChildMetadata()
    spec: PodSpecJson
    restarted_at: Annotated[
        str,
        doc(
            "Change this, usually to the current time, to replace all workers, such as after a Secret changes.",
            maxLength=1000,
        ),
    ] = ""
    max_surge: Annotated[
        int | str, doc("Extra pods during a rollout: a number, or a percentage rounded up.", **_PODS_OR_PERCENTAGE)
    ] = "25%"
    max_unavailable: Annotated[
        int | str | None,
        doc(
            "Unavailable pods during a rollout: a number, or a percentage rounded down. If unset: 0, or 1 while a "
            "quota has no room for an extra pod.",
            **_PODS_OR_PERCENTAGE,
        ),
    ] = None
    pending_timeout: Annotated[
        int | str,
        doc("A pod that is pending for this long, and has no scheduling gate, is replaced. 0 disables it.", **DURATION),
    ] = "10m"
    join_timeout: Annotated[
        int | str,
        doc(
            "A pod that runs for this long with no worker joined is replaced. One that keeps failing beside healthy "
            "pods gets 30s at most. 0 disables both.",
            **DURATION,
        ),
    ] = "10m"
    memory_recovery: Annotated[bool, doc("When a worker runs out of memory, try its tasks again one at a time.")] = True
    max_memory: Annotated[
        int | str | None,
        doc(
            "The most memory that one pod may be given, such as `16Gi`. If set, a task that runs out of memory alone "
            "gets a larger pod.",
            **MEMORY,
        ),
    ] = None
    paused_timeout: Annotated[
        int | str,
        doc(
            "A pod is drained and replaced once a worker in it has been paused for this long, with no task finished "
            "and its memory not falling, unless its own results fill it. 0 disables it.",
            **DURATION,
        ),
    ] = "5m"
    backups: Annotated[
        bool, doc("Keep a second copy of each result that cannot be computed again, if another worker has room.")
    ] = True
    preemptible: Annotated[
        bool | None,
        doc(
            "Whether the pods may vanish, as on spot nodes. If so, their costly results get a second copy, and they "
            "are not protected from node autoscalers. Unset, each pod goes by its node's labels."
        ),
    ] = None
    use_history: Annotated[
        bool, doc("Begin with what similar groups in this namespace have learnt, and pass on what this one learns.")
    ] = True
    hand_over_on_eviction: Annotated[
        bool, doc("Add a preStop hook and a grace period, so that an evicted worker can move its results to others.")
    ] = True

    def _policy(self) -> WorkerPolicy:
        replicas = read_count("replicas", self.replicas)
        surge = math.ceil(_pod_count("maxSurge", self.max_surge, replicas))
        max_unavailable = 0 if self.max_unavailable is None else self.max_unavailable
        unavailable = math.floor(_pod_count("maxUnavailable", max_unavailable, replicas))
        if self.max_surge in (0, "0%") and max_unavailable in (0, "0%"):
            raise InvalidSetting("maxSurge", "0, with a maxUnavailable of 0, would block every rollout: raise one")
        return WorkerPolicy(
            pod=read_pod_spec("spec", self.spec),
            drain=self.drain_policy(),
            pending_timeout=read_duration("pendingTimeout", self.pending_timeout) or math.inf,
            join_timeout=read_duration("joinTimeout", self.join_timeout) or math.inf,
            paused_timeout=read_duration("pausedTimeout", self.paused_timeout) or math.inf,
            max_surge=surge,
            max_unavailable=unavailable if surge else max(unavailable, 1),
            max_memory=read_bytes("maxMemory", self.max_memory) or 0,
        )

    def policy_at(self, path: str) -> WorkerPolicy:
        try:
            return self._policy()
        except InvalidSetting as error:
            raise error.under(path) from None


def _pod_count(field: str, value: int | str, replicas: int) -> float:
    if isinstance(value, int):
        return read_count(field, value)
    if not re.fullmatch(_PERCENTAGE, value):
        raise InvalidSetting(field, f"{plain(value, 40)!r} is neither a number nor a percentage such as 25%")
    return replicas * int(value[:-1]) / 100


class WorkerGroupSpec(CrdModel, frozen=True):
    """A DaskWorkerGroup's `spec`."""

    cluster: Annotated[str, doc("The DaskCluster, in this namespace, that the workers join.", **OBJECT_NAME)]
    worker: Annotated[WorkerSpec, doc("The workers.")]


class RequestStatus(CrdModel, frozen=True):
    """A requested scale-down or rollout. It is stored so that a restarted operator keeps the same deadline."""

    replicas: Annotated[int, doc("The number of pods that was requested.")]
    since: Annotated[datetime, doc("When `drainTimeout` began for pods that have not yet been chosen for removal.")]
    cause: Annotated[str, doc("`order` for a scale-down, or `rollout`.")] = ""


class PodReport(CrdModel, frozen=True):
    """The state of one pod that is starting, restarting, silent, held or draining."""

    name: Annotated[str, doc("The pod's name.")]
    state: Annotated[str, doc("`Starting`, `Restarting`, `Silent`, `Held` or `Draining`.")]
    reason: Annotated[str, doc("Why the pod is in this state.")] = ""


class ObservedShape(CrdModel, frozen=True):
    """One pod's processes, threads, memory and resources, as its workers reported them to the scheduler."""

    spec_hash: Annotated[str, doc("The hash of the pod spec that these figures apply to.")]
    processes: Annotated[int, doc("Worker processes in a pod.")]
    threads: Annotated[int | None, doc("Threads in each process.")] = None
    memory: Annotated[int | None, doc("The memory limit of each process, in bytes.")] = None
    resources: Annotated[dict[str, float], doc("The Dask resources of each process.")] = {}


class WorkerGroupStatus(Status, frozen=True, kw_only=True):
    """Written only by the group's controller."""

    replicas: Annotated[int | None, doc("The number of worker Deployments.")] = None
    joined_replicas: Annotated[int | None, doc("Pods whose workers have joined, respond and are not draining.")] = None
    selector: Annotated[str, doc("Selects the pods, for the scale subresource.")] = ""
    startup_seconds: Annotated[
        int | None, doc("How long a pod takes to start and join, without any wait for a node or for admission.")
    ] = None
    shape: Annotated[ObservedShape | None, doc("One pod's capacity, as its workers last reported it.")] = None
    order: Annotated[RequestStatus | None, doc("The requested scale-down or rollout that is in progress.")] = None
    pods: Annotated[tuple[PodReport, ...], doc("Up to 100 running pods whose state needs explaining.")] = ()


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
        GROUP_NAME.check(self.name)
        return self.spec.worker.policy_at("spec.worker")


def default_group_name(cluster: str) -> str:
    return f"{cluster}-default"


WORKER_GROUPS = Resource(API_VERSION, "DaskWorkerGroup", "daskworkergroups", WorkerGroup)
