"""Kubernetes objects, cut down to the fields that we read so that a large cache stays small.

A class with no docstring mirrors the Kubernetes type of that name.
"""

import math
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any, NamedTuple

from msgspec import Struct, field

Json = dict[str, Any]
Quantities = dict[str, str | int | float]

EPOCH = datetime.fromtimestamp(0, UTC)
DELETION_COST = "controller.kubernetes.io/pod-deletion-cost"
# The kubelet restarts a container at once if it has run for this long.
_BACK_OFF_RESET = 600.0
# How the kubelet's message begins when it evicts a pod to relieve its node.
_NODE_PRESSURE = "The node was low on resource", "The node had condition"


def instant(seconds: float) -> datetime:
    """A time as Kubernetes stores it: in UTC, to the second."""
    return datetime.fromtimestamp(int(seconds), UTC)


class Key(NamedTuple):
    """Names an object within its kind. The namespace is empty for one that has none."""

    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


class Model(Struct, frozen=True, kw_only=True, rename="camel"):
    """A value with Kubernetes' field names on the wire. Unknown fields are skipped."""


class OwnerReference(Model, frozen=True, omit_defaults=True):
    api_version: str
    kind: str
    name: str
    uid: str
    controller: bool = False
    block_owner_deletion: bool = False


class Metadata(Model, frozen=True):
    """The metadata of an object or of a pod template."""

    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = "0"
    generation: int = 0
    creation_timestamp: datetime | None = None
    deletion_timestamp: datetime | None = None
    deletion_grace_period_seconds: int = 0
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    owner_references: tuple[OwnerReference, ...] = ()
    finalizers: tuple[str, ...] = ()


class Object(Model, frozen=True, kw_only=True):
    """Any Kubernetes object. Its UID, not its key, says whether it is still the same one."""

    metadata: Metadata

    @property
    def name(self) -> str:
        return self.metadata.name

    @property
    def namespace(self) -> str:
        return self.metadata.namespace

    @property
    def uid(self) -> str:
        return self.metadata.uid

    @property
    def key(self) -> Key:
        return Key(self.metadata.namespace, self.metadata.name)

    @property
    def version(self) -> int:
        return int(self.metadata.resource_version)

    @property
    def created(self) -> float:
        return (self.metadata.creation_timestamp or EPOCH).timestamp()

    @property
    def deleting(self) -> bool:
        return self.metadata.deletion_timestamp is not None

    @property
    def deletion_began(self) -> float:
        """Infinity unless the object is being deleted. The deletion timestamp itself is the end of the grace period."""
        deadline = self.metadata.deletion_timestamp
        return deadline.timestamp() - self.metadata.deletion_grace_period_seconds if deadline else math.inf

    @property
    def controller(self) -> OwnerReference | None:
        return next((owner for owner in self.metadata.owner_references if owner.controller), None)

    def is_controlled_by(self, owner: "Object") -> bool:
        controller = self.controller
        return controller is not None and controller.uid == owner.uid


class Condition(Model, frozen=True, omit_defaults=True):
    """A standard condition. `status` is the text True, False or Unknown."""

    type: str
    status: str
    reason: str = ""
    message: str = ""
    last_transition_time: datetime | None = None
    observed_generation: int = 0


def find_condition(conditions: tuple[Condition, ...], name: str) -> Condition | None:
    return next((condition for condition in conditions if condition.type == name), None)


class EnvVar(Model, frozen=True):
    name: str
    value: str | int | float | bool = ""
    value_from: Json | None = None


class ContainerPort(Model, frozen=True):
    container_port: int
    name: str = ""


class ResourceRequirements(Model, frozen=True):
    limits: Quantities = {}
    requests: Quantities = {}


class VolumeMount(Model, frozen=True):
    mount_path: str = ""


class ContainerProbe(Model, frozen=True):
    """Only whether there is one matters."""


class Container(Model, frozen=True):
    name: str = ""
    image: str = ""
    command: tuple[str, ...] = ()
    args: tuple[str, ...] = ()
    env: tuple[EnvVar, ...] = ()
    env_from: tuple[Json, ...] = ()
    volume_mounts: tuple[VolumeMount, ...] = ()
    ports: tuple[ContainerPort, ...] = ()
    resources: ResourceRequirements = ResourceRequirements()
    liveness_probe: ContainerProbe | None = None


class InitContainer(Model, frozen=True):
    """Only what its pod's requests and limits follow from."""

    name: str = ""
    resources: ResourceRequirements = ResourceRequirements()
    restart_policy: str = ""

    @property
    def is_sidecar(self) -> bool:
        """Whether it runs for as long as the pod does."""
        return self.restart_policy == "Always"


class PodAffinityTerm(Model, frozen=True):
    namespaces: tuple[str, ...] = ()
    namespace_selector: Json | None = None


class WeightedPodAffinityTerm(Model, frozen=True):
    pod_affinity_term: PodAffinityTerm = PodAffinityTerm()


class PodAffinity(Model, frozen=True):
    required_during_scheduling_ignored_during_execution: tuple[PodAffinityTerm, ...] = ()
    preferred_during_scheduling_ignored_during_execution: tuple[WeightedPodAffinityTerm, ...] = ()


class Affinity(Model, frozen=True):
    pod_affinity: PodAffinity = PodAffinity()
    pod_anti_affinity: PodAffinity = PodAffinity()


class PodSpec(Model, frozen=True):
    containers: tuple[Container, ...] = ()
    init_containers: tuple[InitContainer, ...] = ()
    resources: ResourceRequirements = ResourceRequirements()
    overhead: Quantities | None = None
    priority_class_name: str = ""
    affinity: Affinity = Affinity()
    node_name: str = ""
    host_network: bool = False
    restart_policy: str = "Always"
    active_deadline_seconds: int | None = None
    scheduling_gates: tuple[Json, ...] = ()


class StateDetail(Model, frozen=True):
    reason: str = ""
    message: str = ""
    exit_code: int = 0
    started_at: datetime | None = None
    finished_at: datetime | None = None

    @property
    def seconds_run(self) -> float:
        return (self.finished_at - self.started_at).total_seconds() if self.started_at and self.finished_at else 0


class ContainerState(Model, frozen=True):
    waiting: StateDetail | None = None
    running: StateDetail | None = None
    terminated: StateDetail | None = None


class ContainerStatus(Model, frozen=True):
    name: str
    restart_count: int = 0
    state: ContainerState = ContainerState()
    last_state: ContainerState = ContainerState()

    @property
    def last_end(self) -> StateDetail | None:
        return self.state.terminated or self.last_state.terminated

    @property
    def is_backing_off(self) -> bool:
        """The status goes on showing the container's end for the first seconds of a back-off."""
        if ended := self.state.terminated:
            return self.restart_count > 0 and ended.seconds_run < _BACK_OFF_RESET
        return self.state.waiting is not None and self.state.waiting.reason == "CrashLoopBackOff"


class PodIP(Model, frozen=True):
    ip: str


class PodStatus(Model, frozen=True):
    phase: str = "Pending"
    reason: str = ""
    message: str = ""
    pod_ips: tuple[PodIP, ...] = field(default=(), name="podIPs")
    nominated_node_name: str = ""
    host_ip: str = field(default="", name="hostIP")
    conditions: tuple[Condition, ...] = ()
    container_statuses: tuple[ContainerStatus, ...] = ()
    init_container_statuses: tuple[ContainerStatus, ...] = ()


class Pod(Object, frozen=True):
    """A pod. One that is terminating can still be `running`."""

    spec: PodSpec = PodSpec()
    status: PodStatus = PodStatus()

    @property
    def ips(self) -> tuple[str, ...]:
        return tuple(entry.ip for entry in self.status.pod_ips)

    @property
    def own_ips(self) -> tuple[str, ...]:
        """The addresses that identify this pod. One on the host network has none, since it shares the node's."""
        return () if self.spec.host_network else self.ips

    @property
    def running(self) -> bool:
        return self.status.phase == "Running"

    @property
    def scheduled_at(self) -> float:
        """For a pod that has a node."""
        condition = find_condition(self.status.conditions, "PodScheduled")
        is_told = condition and condition.status == "True" and condition.last_transition_time
        return is_told.timestamp() if is_told else self.created

    @property
    def finished(self) -> bool:
        return self.status.phase in ("Succeeded", "Failed")

    @property
    def disrupted(self) -> bool:
        """Whether it has ended or is being ended, as by a preemption, an eviction or its node's shutdown."""
        condition = find_condition(self.status.conditions, "DisruptionTarget")
        return self.deleting or self.finished or (condition is not None and condition.status == "True")

    @property
    def eviction_by_kubelet(self) -> str:
        """Why the kubelet evicted this pod of a Deployment, or nothing if it did not.

        If the containers exit with code 0, the pod ends as `Succeeded`, with no reason. Only the kubelet ends a pod
        that nobody has deleted, and it then sets `DisruptionTarget`, except when the pod has broken a disk limit.
        """
        if self.status.reason == "Evicted":
            return self.status.message or "it gave no reason"
        if self.status.phase != "Succeeded" or self.deleting:
            return ""
        if disruption := find_condition(self.status.conditions, "DisruptionTarget"):
            return disruption.message if disruption.message.startswith(_NODE_PRESSURE) else ""
        return "it wrote more than its ephemeral-storage limit, or than the sizeLimit of an emptyDir"

    @property
    def ready(self) -> bool:
        condition = find_condition(self.status.conditions, "Ready")
        return condition is not None and condition.status == "True"


class ReplicaSetSpec(Model, frozen=True):
    replicas: int = 1


class ReplicaSet(Object, frozen=True):
    spec: ReplicaSetSpec = ReplicaSetSpec()


class LabelRequirement(Model, frozen=True):
    key: str
    operator: str
    values: tuple[str, ...] = ()

    def matches(self, labels: Mapping[str, str]) -> bool:
        is_found = labels.get(self.key) in self.values if self.operator in ("In", "NotIn") else self.key in labels
        return is_found == (self.operator in ("In", "Exists"))


class LabelSelector(Model, frozen=True):
    match_labels: dict[str, str] = {}
    match_expressions: tuple[LabelRequirement, ...] = ()

    def matches(self, labels: Mapping[str, str]) -> bool:
        has_labels = self.match_labels.items() <= labels.items()
        return has_labels and all(requirement.matches(labels) for requirement in self.match_expressions)


class PodTemplate(Model, frozen=True):
    metadata: Metadata = Metadata()
    spec: PodSpec = PodSpec()


class DeploymentSpec(Model, frozen=True):
    replicas: int = 1
    selector: LabelSelector = LabelSelector()
    template: PodTemplate = PodTemplate()


class DeploymentStatus(Model, frozen=True):
    observed_generation: int = 0
    conditions: tuple[Condition, ...] = ()


class Deployment(Object, frozen=True):
    spec: DeploymentSpec = DeploymentSpec()
    status: DeploymentStatus = DeploymentStatus()


class ServicePort(Model, frozen=True):
    name: str = ""
    protocol: str = "TCP"
    target_port: int | str = 0


class ServiceSpec(Model, frozen=True):
    type: str = "ClusterIP"
    selector: dict[str, str] = {}
    ports: tuple[ServicePort, ...] = ()
    external_ips: tuple[str, ...] = field(default=(), name="externalIPs")

    @property
    def is_exposed(self) -> bool:
        """Whether it can be reached from outside Kubernetes."""
        return self.type in ("NodePort", "LoadBalancer") or bool(self.external_ips)


class Service(Object, frozen=True):
    spec: ServiceSpec = ServiceSpec()


class Untyped(Object, frozen=True):
    """An object whose spec and status are kept whole, as plain JSON."""

    spec: Json = {}
    status: Json = {}


class ConfigMap(Object, frozen=True):
    data: dict[str, str] = {}


class Secret(Object, frozen=True):
    data: dict[str, bytes] = {}
