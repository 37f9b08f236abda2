"""A Kubernetes that refuses, holds up and evicts pods, restarts containers, reuses addresses, and fails writes."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from random import Random

from msgspec.structs import replace

from dask_autoscaler.drain.causes import time_for_tasks
from dask_autoscaler.kube.objects import Metadata, PodSpec
from dask_autoscaler.kube.workloads import node_key, with_nodes
from dask_autoscaler.nodes import Node
from dask_autoscaler.observed import FleetView
from dask_autoscaler.pods import ORDINARY, WorkerPod
from dask_autoscaler.simulation.kubernetes import (
    PENDING_SHARE,
    WRITE_LATENCY,
    SimCache,
    SimDeployment,
    SimFleet,
    SimKubernetes,
    SimPod,
    SimPodSpec,
    WriteFailed,
)
from dask_autoscaler.simulation.loop import sleep
from dask_autoscaler.simulation.tasks import SimWorker
from harness.simulation import statuses
from harness.simulation.conditions import Conditions
from harness.simulation.copying import CopyingDask
from harness.simulation.hook import run_hook
from harness.simulation.namespace import Namespace
from harness.simulation.nodes import NodePool
from harness.simulation.records import Ending
from harness.simulation.statuses import StartFailure

# The grace period of a container that has failed its liveness probe.
PROBE_GRACE_PERIOD = 30.0
_RESTART_DELAY = 3.0
_STUCK_FOR = 60.0
# After a node has fallen silent: when Kubernetes calls it NotReady, and when Dask drops the workers that were on it.
NOT_READY_AFTER, _CONNECTION_TIMEOUT = 50.0, 30.0
# The kubelet's backoff for a pull or a container that fails.
_FIRST_BACKOFF, _LONGEST_BACKOFF = 10.0, 300.0


class GpuPodSpec(SimPodSpec, frozen=True):
    """Its worker offers one unit of the Dask resource GPU."""

    def manifest(self, deployment: str = "", size: int = ORDINARY) -> PodSpec:
        spec = super().manifest(deployment, size)
        [worker] = spec.containers
        return replace(spec, containers=(replace(worker, args=(*worker.args, "--resources", "GPU=1")),))


# Of pendingTimeout and joinTimeout.
_DEFAULT_TIMEOUT = 600.0


@dataclass
class PodLog:
    """The life of one pod."""

    deleted_at: float | None = None
    # Whether someone other than the operator deleted it.
    evicted: bool = False
    # Whether it stays in Terminating for a while after its container has ended, while its address is given away.
    stuck: bool = False
    # When its node is taken away.
    vanishes_at: float = math.inf
    # When the kubelet stopped its container without deleting it.
    stopped_at: list[float] = field(default_factory=list)
    # Whether it crashes at every start, whatever the group's other pods do, and how often it has failed to start.
    doomed: bool = False
    failures: int = 0


class FaultyKubernetes(SimKubernetes):
    """`logs` has every pod that there has been."""

    dask: CopyingDask

    def __init__(
        self, namespace: Namespace, dask: CopyingDask, conditions: Conditions, chance: Random, claims: dict[str, float]
    ) -> None:
        super().__init__(namespace.timeline, dask)
        self.namespace = namespace
        namespace.clusters.append(self)
        self.conditions, self.chance, self._claims = conditions, chance, claims
        self.logs: dict[SimPod, PodLog] = defaultdict(PodLog)
        self.nodes: dict[str, Node] = {}
        self._powered_off: set[str] = set()

    def pod_of(self, worker: SimWorker) -> SimPod | None:
        return next((pod for pod in self.logs if worker.address in pod.addresses), None)

    def evict(self, pod: SimPod, stuck: bool = False) -> None:
        if not pod.shown.deleting:
            self.logs[pod].evicted, self.logs[pod].stuck = True, stuck
            self.replace_pod(pod)

    def preempt(self, pod: SimPod, notice: float) -> None:
        """The pod's node goes after `notice`, whatever the pod's grace period."""
        if not pod.shown.deleting and (worker := pod.worker):
            self.logs[pod].vanishes_at = self.timeline.now + notice
            if notice:
                self.timeline.after(notice, partial(self.dask.remove, worker, Ending.KILLED))
            else:
                self.dask.remove(worker, Ending.PREEMPTED)
        self.evict(pod)

    def pods_on(self, node: str) -> list[SimPod]:
        return [pod for pod in self.pods if pod.shown.spec.node_name == node]

    def silence_kubelet(self, node: str) -> None:
        """The node turns NotReady, and its pods go on working."""

        def turn_not_ready() -> None:
            self.nodes[node] = statuses.not_ready(self.nodes[node], self.timeline.now)
            for fleet in self.fleets:
                fleet.on_change()

        self.timeline.after(NOT_READY_AFTER, turn_not_ready)

    def power_off(self, node: str, dropped_after: float = _CONNECTION_TIMEOUT) -> None:
        """Nothing on the node says another word. Dask drops its workers `dropped_after` seconds later."""
        self._powered_off.add(node)
        self.silence_kubelet(node)
        for worker in filter(None, (pod.worker for pod in self.pods_on(node))):
            self.dask.hang(worker, math.inf)
            self.timeline.after(dropped_after, partial(self.dask.remove, worker, Ending.PREEMPTED))

    def stop_container(self, pod: SimPod) -> None:
        """As after a failed liveness probe: the preStop hook runs, and the pod shows no sign of it."""
        if pod.worker and not pod.shown.deleting:
            self.logs[pod].stopped_at.append(self.timeline.now)
            self._stop_worker(pod, pod.worker, PROBE_GRACE_PERIOD)

    def delete_pod(self, pod: SimPod) -> None:
        self.logs[pod].deleted_at = self.timeline.now
        super().delete_pod(pod)

    def admit(self, pod: SimPod) -> None:
        """Lets kube-scheduler see the pod, as when its scheduling gate is removed."""
        pod.shown = statuses.unschedulable(pod.shown, self.timeline.now)
        _fleet_of(pod).nodes.add(pod)
        _fleet_of(pod).on_change()

    def run_on_node(self, pod: SimPod) -> None:
        fleet = _fleet_of(pod)
        pod.shown = statuses.scheduled(pod.shown, self._find_node(fleet), self.timeline.now)
        self.logs[pod].doomed, fleet.bad_nodes = fleet.bad_nodes > 0, max(fleet.bad_nodes - 1, 0)
        self._start_container(pod)
        fleet.on_change()

    def replace_pod(self, pod: SimPod) -> None:
        """Deletes the pod, and its ReplicaSet makes another."""
        self.delete_pod(pod)
        self._create_pod(pod.deployment)

    def _find_node(self, fleet: "FaultyFleet") -> str:
        """The first of the group's nodes that is Ready and has room, or else a new one."""
        for number in itertools.count():
            name = f"{fleet.group.name}-node-{number}" if fleet.nodes.pods_per_node < math.inf or number else "node"
            node = self.nodes.setdefault(name, Node(metadata=Metadata(name, labels=dict(fleet.nodes.labels))))
            if not node.state.is_not_ready and len(self.pods_on(name)) < fleet.nodes.pods_per_node:
                break
        return name

    def _create_pod(self, deployment: SimDeployment) -> None:
        self.namespace.create_pod(deployment, partial(super()._create_pod, deployment))

    def _start(self, pod: SimPod) -> None:
        self.logs[pod] = PodLog()
        if _fleet_of(pod).gates_pods:
            pod.shown = statuses.gated(pod.shown)
        else:
            self.admit(pod)

    def _start_container(self, pod: SimPod) -> None:
        fleet, log = _fleet_of(pod), self.logs[pod]
        startup = fleet.spec.startup * (1 + self.conditions.startup_spread * self.chance.uniform(-1, 1))
        lag = self.conditions.watch_lag * self.chance.random()
        if failure := StartFailure.CRASH if log.doomed else fleet.start_failure:
            self.timeline.after(startup * PENDING_SHARE + lag, partial(self._fail_to_start, pod, failure))
        else:
            self.timeline.after(startup * PENDING_SHARE + lag, partial(self._show_running, pod))
            self.timeline.after(startup, partial(self._join, pod))

    def _fail_to_start(self, pod: SimPod, failure: StartFailure) -> None:
        if not pod.shown.deleting:
            log = self.logs[pod]
            backoff, log.failures = min(_FIRST_BACKOFF * 2**log.failures, _LONGEST_BACKOFF), log.failures + 1
            pod.shown = statuses.failing(pod.shown, failure, log.failures, self.timeline.now)
            self.timeline.after(backoff, partial(self._start_container, pod))
            _fleet_of(pod).on_change()

    def _forget(self, pod: SimPod) -> None:
        super()._forget(pod)
        _fleet_of(pod).nodes.remove(pod)
        self.namespace.release(pod.deployment)

    def _join(self, pod: SimPod) -> None:
        """The scheduler refuses a name that is in use, as an evicted pod's is by the worker that it replaces."""
        if pod.shown.deleting:
            self._join_while_stopping(pod)
        elif pod.shown.spec.node_name in self._powered_off:
            return
        elif any(each.name == pod.deployment.name for each in self.dask.workers.values()):
            self.timeline.after(_RESTART_DELAY, partial(self._join, pod))
        else:
            if isinstance(pod.deployment.fleet.spec, GpuPodSpec):
                self.dask.gpu_workers.add(pod.deployment.name)
            super()._join(pod)

    def _stop_before_joining(self, pod: SimPod) -> None:
        """Dask does not heed SIGTERM while it starts."""
        is_starting = pod.shown.running and not pod.addresses and not self.logs[pod].failures
        if not is_starting or any(each.name == pod.deployment.name for each in self.dask.workers.values()):
            self._forget(pod)

    def _join_while_stopping(self, pod: SimPod) -> None:
        """Unless the probe bars it at the hook's request, the worker joins, begins a task and closes."""
        if pod not in self.pods or pod.addresses:
            return
        if self.conditions.has_hook and self.dask.has_probe:
            self._forget(pod)
        else:
            super()._join(pod)
            assert pod.worker
            self.timeline.after(0.1, partial(self.dask.remove, pod.worker, Ending.TERMINATED))

    def _stop_worker(self, pod: SimPod, worker: SimWorker, grace_period: float) -> None:
        log = self.dask.logs[worker]
        log.stopping_at = min(log.stopping_at, self.timeline.now)
        if self.conditions.has_hook:
            # The hook cannot know why it runs, so it always counts on the grace period in the pod's spec.
            seconds_for_tasks = time_for_tasks(pod.deployment.fleet.spec.grace_period, 0)
            self.timeline.spawn(run_hook(self.timeline, self.dask, worker, seconds_for_tasks, self._claims))
            self.timeline.after(grace_period, partial(self.dask.remove, worker, Ending.KILLED))
        else:
            self.dask.remove(worker, Ending.TERMINATED)

    def _on_container_exit(self, pod: SimPod) -> None:
        if not pod.shown.deleting:
            self.timeline.after(_RESTART_DELAY, partial(self._join, pod))
        elif self.logs[pod].stuck:
            self.timeline.after(_STUCK_FOR, partial(self._forget, pod))
            self.timeline.after(5, partial(self._give_address_away, pod))
        else:
            super()._on_container_exit(pod)

    def _give_address_away(self, pod: SimPod) -> None:
        spec = pod.deployment.fleet.spec
        stranger = self.dask.join(f"tcp://{pod.ip}:50000", "not-from-any-group", spec.threads, spec.memory)
        self.timeline.after(_STUCK_FOR, partial(self.dask.remove, stranger, Ending.CRASHED))


class FaultyFleet(SimFleet):
    """Its pods may get no node, or fail to start. Its writes take time, and may fail before or after they are made."""

    _kubernetes: FaultyKubernetes

    def __init__(self, kubernetes: FaultyKubernetes, name: str, spec: SimPodSpec) -> None:
        super().__init__(kubernetes, name, spec)
        self._conditions, self._chance = kubernetes.conditions, kubernetes.chance
        # The revision of each Deployment whose creation is in flight.
        self.being_created: list[int] = []
        self.deployments_created = 0
        self.on_create: Callable[[], None] = lambda: None
        self.nodes = NodePool(kubernetes.timeline, kubernetes.run_on_node, kubernetes.evict)
        # How every start fails, and how many of the next pods get a node on which they crash for good.
        self.start_failure: StartFailure | None = None
        self.bad_nodes = 0
        # Whether new pods get a scheduling gate.
        self.gates_pods = False
        self.preemptible: bool | None = None
        self.pending_timeout = _DEFAULT_TIMEOUT
        # What the operator keeps in the group's status, for its next process.
        self.stored_startup: float | None = None

    @property
    def refused(self) -> list[SimDeployment]:
        return [each for each in self._kubernetes.namespace.refused if each.fleet is self]

    @property
    def gated(self) -> list[SimPod]:
        return [pod for pod in self.pods if pod.shown.spec.scheduling_gates]

    def admit(self, pods: int) -> None:
        """Removes the scheduling gates of the pods that have waited longest."""
        for pod in self.gated[:pods]:
            self._kubernetes.admit(pod)

    def observe(self, now: float) -> FleetView:
        view = replace(super().observe(now), pending_timeout=self.pending_timeout, join_timeout=_DEFAULT_TIMEOUT)
        kubernetes = self._kubernetes
        nodes, all_pods = (
            SimCache(kubernetes.nodes.values()),
            SimCache((pod.shown for pod in kubernetes.pods), node_key),
        )
        pods = with_nodes(view.pods, nodes, all_pods, self.preemptible)
        return replace(view, stored_startup=self.stored_startup, pods=pods)

    async def replace(self, pod: WorkerPod) -> None:
        for own in self.pods:
            if own.shown == pod.object and own.worker is None:
                self._kubernetes.replace_pod(own)

    async def add(self, pods: int, size: int = ORDINARY) -> None:
        self.being_created = [self.revision] * pods
        try:
            await super().add(pods, size)
        finally:
            self.being_created = []

    async def _write(self, apply: Callable[[], None]) -> None:
        luck = self._chance.random()
        await sleep(WRITE_LATENCY + self._conditions.write_delay * self._chance.random() ** 4)
        self._apply_or_fail(apply, luck)

    async def _write_deletion(self, apply: Callable[[], None]) -> None:
        """Instant where there is no preStop hook, as only that protects a worker that joins during a deletion."""
        if self._conditions.has_hook:
            await self._write(apply)
        else:
            self._apply_or_fail(apply, self._chance.random())

    def _create(self, pods: int, revision: int, size: int) -> None:
        self.deployments_created += pods
        super()._create(pods, revision, size)
        self.on_create()

    def _delete(self, pods: Sequence[WorkerPod]) -> None:
        super()._delete(pods)
        for deployment in self.refused:
            if deployment.name not in self.deployments:
                del self._kubernetes.namespace.refused[deployment]

    def _apply_or_fail(self, apply: Callable[[], None], luck: float) -> None:
        self.on_change()
        if luck < self._conditions.write_failures / 2:
            raise WriteFailed("the write was refused")
        apply()
        if luck < self._conditions.write_failures:
            raise WriteFailed("the reply was lost")


def _fleet_of(pod: SimPod) -> FaultyFleet:
    assert isinstance(pod.deployment.fleet, FaultyFleet)
    return pod.deployment.fleet
