"""Works out why a worker died, from what its nanny and its pod's status say, and reports each death once."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from dask_autoscaler import events
from dask_autoscaler.dask_command import find_command
from dask_autoscaler.events import Event
from dask_autoscaler.kube.objects import EPOCH, Pod, StateDetail
from dask_autoscaler.observed import FleetView, Observed
from dask_autoscaler.placement import place_workers
from dask_autoscaler.pods import WorkerPod
from dask_autoscaler.scheduler.isolation import Death, Killer
from dask_autoscaler.scheduler.snapshot import Worker
from dask_autoscaler.sizing.shape import shape_from_spec, worker_memory
from dask_autoscaler.text import plain

# How long a pod's status may take to show why its container or the pod itself has ended.
STATUS_WAIT = 10.0
# How long Kubernetes may take to call a silent node NotReady, from when Dask has dropped its workers.
NODE_WAIT = 70.0
# A container's end is stamped to the second, and by its node's clock.
_STAMP_ERROR = 3.0
_KILLED = 128 + 9
# By default Dask spills results to keep a worker below this share of its limit.
_NEAR_LIMIT = 0.7
_HOW = {
    Killer.NANNY: "it ran out of memory, and its nanny killed it",
    Killer.KERNEL: "it ran out of memory, and the kernel killed it",
    Killer.KUBELET: "its node ran out of memory, and the kubelet evicted the pod",
    Killer.OTHER: "it did not run out of memory",
    Killer.UNKNOWN: "neither its nanny nor its pod's status tells whether it ran out of memory",
}


class Diagnosis(NamedTuple):
    """A death in one of the group's pods, with all that will be known of its cause."""

    death: Death
    pod: WorkerPod
    killer: Killer
    # What Kubernetes says, if that adds anything.
    detail: str = ""
    # The whole pod went at once, as when its node is taken away.
    vanished: bool = False
    # Nobody has said that memory ran out, but the signs point to it.
    presumed: bool = False

    @property
    def exceeded_limit(self) -> bool:
        return self.killer in (Killer.NANNY, Killer.KERNEL)

    @property
    def shut_down(self) -> bool:
        """Whether the worker closed in good order, and the kubelet had not evicted its pod."""
        return self.death.closed and not self.detail

    @property
    def may_be_its_node(self) -> bool:
        """Nothing in the pod has said a word, as happens when its node fails."""
        is_unexplained = self.killer is Killer.UNKNOWN and not (self.detail or self.death.closed)
        return is_unexplained and self.pod.node_state.is_known


class _ContainerEnd(NamedTuple):
    pod: Pod
    container: str
    state: StateDetail
    # The kubelet has restarted the container, or is backing off before it does.
    restarts: bool


class DeathTracker:
    """Follows each death that the scheduler tells of, until it is put down to one of a group's pods and a cause."""

    def __init__(self) -> None:
        # Both are by worker address, and cover only the workers and the deaths in the latest snapshot.
        self.diagnoses: dict[str, Diagnosis] = {}
        self._pods: dict[str, WorkerPod] = {}
        # When we first looked at the group. An earlier process may have reported the deaths before that.
        self._since = math.inf
        # Deaths that have their verdict, and are reported once it is known whether their node has failed.
        self._awaiting_node: list[Diagnosis] = []
        # When a death that is still unexplained must be given its diagnosis.
        self.review_at = math.inf

    def follow(self, observed: Observed) -> list[Diagnosis]:
        """Returns the diagnoses that are new."""
        snapshot, self.review_at = observed.snapshot, math.inf
        self._since = min(self._since, snapshot.taken_at if snapshot else observed.now)
        if snapshot is None:
            return []
        # A pod can vanish before the scheduler misses its worker, which is then in no pod of this reconcile.
        connected = {worker.address for worker in snapshot.workers}
        pods = {address: pod for address, pod in self._pods.items() if address in connected}
        pods |= {address: self._pod_of(address, pod) for pod in observed.pods for address in pod.addresses}
        before, self.diagnoses, new = self.diagnoses, {}, []
        # With a fixed port, one worker after another has the same address. Only the latest death there counts.
        for address, death in {death.address: death for death in snapshot.deaths}.items():
            if (pod := _find_pod(death, self._pods, observed.fleet)) is None:
                continue
            pods[address] = pod
            if address in before and before[address].death.time == death.time:
                self.diagnoses[address] = before[address]
            elif diagnosis := diagnose(death, pod, observed.fleet, observed.now):
                self.diagnoses[address] = diagnosis
                new.append(diagnosis)
            else:
                self.review_at = min(self.review_at, death.time + STATUS_WAIT)
        self._pods = pods
        return self._ready_to_report([diagnosis for diagnosis in new if diagnosis.death.time >= self._since], observed)

    def _ready_to_report(self, new: list[Diagnosis], observed: Observed) -> list[Diagnosis]:
        undecided = [*self._awaiting_node, *(diagnosis for diagnosis in new if diagnosis.may_be_its_node)]
        ready, self._awaiting_node = [diagnosis for diagnosis in new if not diagnosis.may_be_its_node], []
        for diagnosis in undecided:
            pod = next((pod for pod in observed.pods if pod.name == diagnosis.pod.name), None)
            deadline = diagnosis.death.time + NODE_WAIT
            if pod is None or pod.is_lost:
                ready.append(_vanished(diagnosis.death, diagnosis.pod, pod))
            elif pod.joined or observed.now >= deadline:
                ready.append(diagnosis)
            else:
                self._awaiting_node.append(diagnosis)
                self.review_at = min(self.review_at, deadline)
        return ready

    def _pod_of(self, address: str, now_in: WorkerPod) -> WorkerPod:
        """Until a snapshot shows that it has died, the worker of a pod that vanished seems to be in its replacement."""
        before = self._pods.get(address, now_in)
        return now_in if before.name == now_in.name else before


def _find_pod(death: Death, known: Mapping[str, WorkerPod], fleet: FleetView) -> WorkerPod | None:
    """`known` has the pods of the workers that snapshots have shown. A worker can also live and die between two."""
    if death.address in known:
        return known[death.address]
    placement = place_workers([Worker(death.address, death.name)], fleet.objects, fleet.foreign)
    return next((pod for pod in fleet.pods if placement.workers_in(*pod.objects)), None)


def diagnose(death: Death, pod: WorkerPod, fleet: FleetView, now: float) -> Diagnosis | None:
    """Returns None while it is too early to tell."""
    if death.killer in (Killer.NANNY, Killer.KERNEL):
        return Diagnosis(death, pod, death.killer)
    latest = next((each for each in fleet.pods if each.name == pod.name), None)
    if latest and latest.is_lost and not death.closed and death.killer is Killer.UNKNOWN:
        return _vanished(death, pod, latest)
    uids = {pod_object.uid for pod_object in pod.objects}
    current = [pod_object for pod_object in (*fleet.finished, *fleet.objects) if pod_object.uid in uids]
    is_gone = _is_gone(current, death)
    vanished = not death.closed and (is_gone or (pod.node_state.is_preemptible and _was_killed(current)))
    if eviction := next(filter(None, (pod_object.eviction_by_kubelet for pod_object in current)), ""):
        if "memory" in eviction:
            return Diagnosis(death, pod, Killer.KUBELET, eviction)
        return Diagnosis(death, pod, Killer.OTHER, eviction, vanished)

    is_overdue = now >= death.time + STATUS_WAIT
    end = None if death.closed else _container_end(current, death)
    if end is None:
        # The nanny's word counts only here. If its container has ended, the one that answered may have been a new one.
        if death.killer is not Killer.UNKNOWN:
            return Diagnosis(death, pod, death.killer)
        if is_gone and not death.closed:
            return _vanished(death, pod, None)
        return Diagnosis(death, pod, Killer.UNKNOWN) if is_overdue else None
    if end.state.reason == "OOMKilled":
        return Diagnosis(death, pod, Killer.KERNEL)
    if end.state.exit_code == 0 and not vanished:  # a worker that exits quickly may not get to say that it is closing
        return Diagnosis(replace(death, closed=True), pod, Killer.OTHER)
    detail = f"container {end.container} ended with exit code {end.state.exit_code}"
    if _looks_like_lack_of_memory(end, death) and not is_gone:
        # A preemption looks the same until the pod goes, so first see that the pod stays.
        return Diagnosis(death, pod, Killer.KERNEL, detail, presumed=True) if end.restarts or is_overdue else None
    is_unexplained = end.state.exit_code == _KILLED and not (vanished or end.pod.disrupted)
    return Diagnosis(death, pod, Killer.UNKNOWN if is_unexplained else Killer.OTHER, detail, vanished)


def _vanished(death: Death, pod: WorkerPod, on_lost_node: WorkerPod | None) -> Diagnosis:
    detail = f"its node {pod.node} is NotReady" if on_lost_node else ""
    return Diagnosis(death, pod, Killer.OTHER, detail, vanished=True)


def _is_gone(pods: Sequence[Pod], death: Death) -> bool:
    """A replacement has its predecessor's worker name, and so can be taken for it. Creation times are rounded down."""
    return all(pod.deleting or pod.created > death.time - 1 for pod in pods)


def _was_killed(pods: Sequence[Pod]) -> bool:
    statuses = (status for pod in pods for status in pod.status.container_statuses)
    ends = (status.last_end for status in statuses)
    return any(end and end.exit_code == _KILLED for end in ends)


def _container_end(pods: Sequence[Pod], death: Death) -> _ContainerEnd | None:
    """The first end since the death. That of the worker's own container comes before any other's."""
    ends = [
        _ContainerEnd(pod, status.name, state.terminated, restarts=state is status.last_state)
        for pod in pods
        for status in pod.status.container_statuses
        for state in (status.last_state, status.state)
        if state.terminated and (state.terminated.finished_at or EPOCH).timestamp() > death.time - _STAMP_ERROR
    ]
    return min(ends, key=lambda end: end.container != find_command(end.pod.spec, "worker").container.name, default=None)


def _looks_like_lack_of_memory(end: _ContainerEnd, death: Death) -> bool:
    """containerd sometimes reports a kill for memory as a plain SIGKILL, which can have other causes too."""
    worker = find_command(end.pod.spec, "worker").container
    if end.state.exit_code != _KILLED or end.container != worker.name or end.pod.disrupted:
        return False
    limit = _limit_of_one_worker(end.pod) or death.memory_limit
    was_near_limit = limit > 0 and death.process_bytes >= _NEAR_LIMIT * limit
    # Memory can run out between two heartbeats, but then it does so again when the task is retried.
    # So does a liveness probe fail again, if the task holds the GIL.
    return was_near_limit or (death.repeated and worker.liveness_probe is None)


def _limit_of_one_worker(pod: Pod | None) -> int:
    """Its share of what its container may use, or 0 if there is no limit."""
    return (worker_memory(pod.spec) or 0) // shape_from_spec(pod.spec).processes if pod else 0


def death_event(diagnosis: Diagnosis, remedy: str) -> Event:
    """`remedy` is for a worker that exceeded its limit."""
    death, pod, killer, detail, vanished, presumed = diagnosis
    if vanished:
        return events.worker_vanished(death, pod, plain(detail, 200))
    if diagnosis.shut_down:
        return events.worker_shut_down(death, pod)
    cause = "it was killed, and probably ran out of memory" if presumed else _HOW[killer]
    how = f"{cause} ({plain(detail, 200)})" if detail else cause
    if killer is Killer.KUBELET:
        remedy = "Set the pod's memory request as high as its limit, so that its node has that much for it"
    elif not diagnosis.exceeded_limit:
        remedy = "The pod's log may show the cause"
    elif not death.running:
        remedy = "Look for a leak, or raise the workers' memory limit"
    limit = death.memory_limit or _limit_of_one_worker(pod.object)
    return events.worker_died(replace(death, killer=killer), pod, how, limit, remedy)
