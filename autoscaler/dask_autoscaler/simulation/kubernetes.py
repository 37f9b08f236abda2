"""A model of Kubernetes: pods that take time to start, and for each worker group a fleet of Deployments."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Generic, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from dask_autoscaler.drain.causes import DRAIN_ANNOTATION, Drain, recorded_drain
from dask_autoscaler.kube.objects import (
    Container,
    ContainerState,
    ContainerStatus,
    Deployment,
    DeploymentSpec,
    Key,
    Metadata,
    Object,
    OwnerReference,
    Pod,
    PodIP,
    PodSpec,
    PodTemplate,
    ReplicaSet,
    ResourceRequirements,
    StateDetail,
    instant,
)
from dask_autoscaler.kube.resources import T
from dask_autoscaler.kube.workloads import GROUP_LABEL, RAISED_MEMORY, SPEC_HASH, read_pods
from dask_autoscaler.observed import FleetView
from dask_autoscaler.pods import ORDINARY, WorkerPod
from dask_autoscaler.ports import DrainedFleet, Removal
from dask_autoscaler.simulation.dask import SimDask
from dask_autoscaler.simulation.loop import Timeline, sleep
from dask_autoscaler.simulation.tasks import SimWorker

WRITE_LATENCY = 0.005
# A pod is Running after this share of its start-up time. The rest goes by before its worker joins.
PENDING_SHARE = 0.85
_CLUSTER = Key("", "cluster")


class SimPodSpec(Struct, frozen=True):
    """What a group's pods are like. Each runs one worker process."""

    # Seconds from a pod's creation until its worker joins.
    startup: float = 20.0
    threads: int = 1
    memory: int = 10**9
    grace_period: int = 630
    # Whether the worker is given its Deployment's name with `--name`.
    named: bool = False

    def manifest(self, deployment: str = "", size: int = ORDINARY) -> PodSpec:
        memory = size or self.memory
        args = ("dask", "worker", f"--nthreads={self.threads}", f"--memory-limit={memory}")
        name = ("--name", deployment) if self.named and deployment else ()
        resources = ResourceRequirements(requests={"cpu": self.threads, "memory": memory})
        worker = Container(name="worker", args=(*args, *name), resources=resources)
        return PodSpec((worker,), node_name="node" if deployment else "")


@dataclass(eq=False)
class SimDeployment:
    """The Deployment of one worker. `shown` is the Deployment as the operator's watch has it."""

    fleet: "SimFleet"
    revision: int
    size: int
    shown: Deployment
    replica_set: ReplicaSet

    @property
    def name(self) -> str:
        return self.shown.name

    @property
    def drain(self) -> Drain | None:
        return recorded_drain(self.shown)


@dataclass(eq=False)
class SimPod:
    """A worker pod. `shown` is the pod as the operator's watch has it."""

    deployment: SimDeployment
    ip: str
    created: float
    shown: Pod
    worker: SimWorker | None = None
    # A restarted container's worker has a new address.
    addresses: list[str] = field(default_factory=list)


class SimCache(Generic[T]):
    """The objects of one kind at one moment, indexed as the operator's caches index them."""

    def __init__(self, objects: Iterable[T], index: Callable[[T], Hashable] = lambda _: None) -> None:
        self._by_key = {found.key: found for found in objects}
        self._index: dict[Hashable, list[T]] = {_CLUSTER: list(self._by_key.values())}
        for found in self._by_key.values():
            for value in (*(owner.uid for owner in found.metadata.owner_references), *filter(None, [index(found)])):
                self._index.setdefault(value, []).append(found)

    def __iter__(self) -> Iterator[T]:
        return iter(self._by_key.values())

    def get(self, key: Key) -> T | None:
        return self._by_key.get(key)

    def under(self, value: Hashable) -> Sequence[T]:
        return self._index.get(value, ())


class SimWorkloads(NamedTuple):
    """What the operator's caches would hold of one cluster."""

    deployments: SimCache[Deployment]
    replica_sets: SimCache[ReplicaSet]
    pods: SimCache[Pod]


class SimKubernetes:
    """Runs the pods of all groups, as the Deployment controller and the kubelets do."""

    def __init__(self, timeline: Timeline, dask: SimDask) -> None:
        self.timeline, self.dask = timeline, dask
        self.pods: list[SimPod] = []
        self.fleets: list[SimFleet] = []
        self._numbers = itertools.count()
        dask.on_exit = self._on_worker_exit

    @property
    def workloads(self) -> SimWorkloads:
        deployments = [deployment for fleet in self.fleets for deployment in fleet.deployments.values()]
        return SimWorkloads(
            SimCache(deployment.shown for deployment in deployments),
            SimCache(deployment.replica_set for deployment in deployments),
            SimCache(pod.shown for pod in self.pods),
        )

    def create_deployment(self, fleet: "SimFleet", revision: int, size: int) -> SimDeployment:
        name = f"worker-{next(self._numbers)}"
        stamps = {SPEC_HASH: str(revision)} | ({RAISED_MEMORY: str(size)} if size else {})
        metadata = self._child_of(
            fleet.group, name, Metadata(labels={GROUP_LABEL: fleet.group.name}, annotations=stamps)
        )
        shown = Deployment(
            metadata=metadata, spec=DeploymentSpec(template=PodTemplate(spec=fleet.spec.manifest(name, size)))
        )
        replica_set = ReplicaSet(metadata=self._child_of(shown, f"{name}-replicas", metadata))
        deployment = SimDeployment(fleet, revision, size, shown, replica_set)
        self._create_pod(deployment)
        return deployment

    def delete_pod(self, pod: SimPod) -> None:
        grace_period = pod.deployment.fleet.spec.grace_period
        deadline = instant(self.timeline.now + grace_period)
        metadata = replace(pod.shown.metadata, deletion_timestamp=deadline, deletion_grace_period_seconds=grace_period)
        pod.shown = replace(pod.shown, metadata=metadata)
        if pod.worker:
            self._stop_worker(pod, pod.worker, grace_period)
        else:
            self._stop_before_joining(pod)
        pod.deployment.fleet.on_change()

    def _create_pod(self, deployment: SimDeployment) -> None:
        number, now = next(self._numbers), self.timeline.now
        metadata = self._child_of(deployment.replica_set, f"pod-{number}", deployment.replica_set.metadata)
        shown = Pod(metadata=metadata, spec=deployment.shown.spec.template.spec)
        pod = SimPod(deployment, f"10.0.{number // 250}.{number % 250 + 1}", now // 1, shown)
        self.pods.append(pod)
        self._start(pod)

    def _child_of(self, owner: Object, name: str, template: Metadata) -> Metadata:
        reference = OwnerReference("", "", owner.name, owner.uid, controller=True)
        created = instant(self.timeline.now)
        return replace(template, name=name, uid=name, creation_timestamp=created, owner_references=(reference,))

    def _start(self, pod: SimPod) -> None:
        startup = pod.deployment.fleet.spec.startup
        self.timeline.after(startup * PENDING_SHARE, partial(self._show_running, pod))
        self.timeline.after(startup, partial(self._join, pod))

    def _show_running(self, pod: SimPod) -> None:
        state = ContainerState(running=StateDetail(started_at=instant(self.timeline.now)))
        container = ContainerStatus("worker", 0, state)
        status = replace(pod.shown.status, phase="Running", pod_ips=(PodIP(pod.ip),), container_statuses=(container,))
        pod.shown = replace(pod.shown, status=status)
        pod.deployment.fleet.on_change()

    def _join(self, pod: SimPod) -> None:
        if pod in self.pods:
            address, spec = f"tcp://{pod.ip}:{40000 + len(pod.addresses)}", pod.deployment.fleet.spec
            pod.addresses.append(address)
            pod.worker = self.dask.join(address, pod.deployment.name, spec.threads, pod.deployment.size or spec.memory)

    def _stop_worker(self, pod: SimPod, worker: SimWorker, grace_period: float) -> None:
        self.dask.remove(worker)

    def _stop_before_joining(self, pod: SimPod) -> None:
        self._forget(pod)

    def _on_worker_exit(self, worker: SimWorker) -> None:
        for pod in self.pods:
            if pod.worker is worker:
                pod.worker = None
                self._on_container_exit(pod)

    def _on_container_exit(self, pod: SimPod) -> None:
        if pod.shown.deleting:
            self.timeline.after(1, partial(self._forget, pod))

    def _forget(self, pod: SimPod) -> None:
        self.pods.remove(pod)
        pod.deployment.fleet.on_change()


class SimFleet(DrainedFleet):
    """A DaskWorkerGroup and its Deployments. The `set_` methods are a user's edits."""

    def __init__(self, kubernetes: SimKubernetes, name: str, spec: SimPodSpec) -> None:
        """The first is the cluster's default group."""
        self.group = Object(metadata=Metadata(name, uid=f"group-{name}"))
        self.spec, self.is_default = spec, not kubernetes.fleets
        kubernetes.fleets.append(self)
        self.replicas, self.count_is_ours, self.revision = 0, False, 0
        self.max_surge, self.max_unavailable = 1, 0
        self.paused_timeout, self.max_memory = 300.0, 0
        # Of the group's spec: as it is now, and as the planner last read it.
        self.generation = self.observed_generation = 0
        self.deployments: dict[str, SimDeployment] = {}
        self.on_change: Callable[[], None] = lambda: None
        self._kubernetes, self._timeline, self._manifest = kubernetes, kubernetes.timeline, spec.manifest()
        self._paid = self._paid_until = 0.0

    @property
    def pods(self) -> list[SimPod]:
        return [pod for pod in self._kubernetes.pods if pod.deployment.fleet is self]

    @property
    def pod_seconds(self) -> float:
        """The total lifetime of its Deployments so far."""
        return self._paid + len(self.deployments) * (self._timeline.now - self._paid_until)

    def set_replicas(self, replicas: int) -> None:
        if replicas != self.replicas:
            self._store_count(replicas, ours=False)

    def set_revision(self, revision: int) -> None:
        """Change the pod template. Deployments of any other revision are out of date."""
        self.revision, self.generation = revision, self.generation + 1
        self.on_change()

    def observe(self, now: float) -> FleetView:
        self.observed_generation = self.generation
        pods, foreign, finished = read_pods(self.group, _CLUSTER, self._kubernetes.workloads, str(self.revision), now)
        return FleetView(
            replicas=self.replicas,
            count_is_ours=self.count_is_ours,
            pod_spec=self._manifest,
            pods=pods,
            foreign=foreign,
            finished=finished,
            is_default=self.is_default,
            paused_timeout=self.paused_timeout,
            max_memory=self.max_memory,
            max_surge=self.max_surge,
            max_unavailable=self.max_unavailable,
        )

    async def scale(self, replicas: int) -> bool:
        await self._write(partial(self._scale, replicas, self.observed_generation))
        return True

    async def add(self, pods: int, size: int = ORDINARY) -> None:
        await self._write(partial(self._create, pods, self.revision, size))

    async def record(self, pod: WorkerPod, drain: Drain | None) -> None:
        await self._write(partial(self._annotate, pod, drain))

    async def remove(self, removal: Removal, replicas: int) -> None:
        if replicas < self.replicas:
            await self.scale(replicas)
        if await removal.confirm(removal.pods):
            await self._write_deletion(partial(self._delete, removal.pods))
            for pod in removal.pods:
                removal.done(pod)

    async def _write(self, apply: Callable[[], None]) -> None:
        await sleep(WRITE_LATENCY)
        apply()
        self.on_change()

    async def _write_deletion(self, apply: Callable[[], None]) -> None:
        await self._write(apply)

    def _scale(self, replicas: int, generation: int) -> None:
        if generation != self.generation:
            raise WriteFailed("the group has been edited since it was read")
        self._store_count(replicas, ours=True)
        self.observed_generation = self.generation

    def _store_count(self, replicas: int, ours: bool) -> None:
        self.replicas, self.count_is_ours, self.generation = replicas, ours, self.generation + 1
        self.on_change()

    def _annotate(self, pod: WorkerPod, drain: Drain | None) -> None:
        if pod.uid not in self.deployments:
            raise WriteFailed("the Deployment has been deleted")
        deployment = self.deployments[pod.uid]
        annotations = {
            key: value for key, value in deployment.shown.metadata.annotations.items() if key != DRAIN_ANNOTATION
        }
        annotations |= {DRAIN_ANNOTATION: drain.annotation()} if drain else {}
        deployment.shown = replace(
            deployment.shown, metadata=replace(deployment.shown.metadata, annotations=annotations)
        )

    def _create(self, pods: int, revision: int, size: int) -> None:
        self._bill()
        for _ in range(pods):
            deployment = self._kubernetes.create_deployment(self, revision, size)
            self.deployments[deployment.name] = deployment

    def _delete(self, pods: Sequence[WorkerPod]) -> None:
        self._bill()
        deleted = [self.deployments.pop(pod.uid, None) for pod in pods]
        for pod in self.pods:
            if pod.deployment in deleted and not pod.shown.deleting:
                self._kubernetes.delete_pod(pod)

    def _bill(self) -> None:
        self._paid, self._paid_until = self.pod_seconds, self._timeline.now


class WriteFailed(Exception):
    """The API server refused a write, or its reply was lost."""
