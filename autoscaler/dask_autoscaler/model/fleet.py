"""A group's pods as Kubernetes shows them, joined with the workers that the scheduler reports."""

import math
from collections.abc import Mapping, Sequence, Set
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from dask_autoscaler.model.objects import Pod, PodSpec, ResourceRequirements
from dask_autoscaler.model.placement import place_workers
from dask_autoscaler.model.problems import Problem
from dask_autoscaler.model.shape import Shape
from dask_autoscaler.model.snapshot import Snapshot
from dask_autoscaler.model.worker_pod import WorkerPod


class FleetView(Struct, frozen=True):
    """What Kubernetes says of one group at one moment. Its pods have no workers yet: `with_workers` adds those."""

    replicas: int
    # Whether the autoscaler, and not a person or a tool, set `replicas`.
    count_is_ours: bool
    # With `default_memory` filled in.
    pod_spec: PodSpec
    # Including terminating pods.
    pods: Sequence[WorkerPod]
    # Pods that are known to be another group's, by IP address.
    foreign: Mapping[str, Pod] = {}
    # The default group takes tasks that need no resources, whatever resources its workers offer.
    is_default: bool = True
    max_surge: int = 0
    max_unavailable: int = 0
    # These three are finite only in a fleet that can replace one particular pod.
    paused_timeout: float = math.inf
    pending_timeout: float = math.inf
    join_timeout: float = math.inf
    # Why no pod can be removed for now, and why Kubernetes refused the last one that was asked for.
    frozen: Problem | None = None
    refusal: str = ""
    # What was learnt, before our last restart, of pods with this spec, where the fleet has somewhere to store that.
    stored_startup: float | None = None
    stored_shape: Shape | None = None
    # Pods that have ended but still exist, as one that the kubelet has evicted does.
    finished: Sequence[Pod] = ()
    # Whether the pods may vanish with no notice, and the nodes that are marked as about to go.
    preemptible: bool = False
    going_nodes: Set[str] = frozenset()
    # 0 if it is not set, and None for a fleet that cannot have larger pods.
    max_memory: int | None = None
    # What a LimitRange gives a container that states no memory, where the fleet has found that out.
    default_memory: ResourceRequirements = ResourceRequirements()


class WorkerPods(NamedTuple):
    """A group's pods with their workers."""

    # A terminating pod is among them for as long as it has a worker.
    present: Sequence[WorkerPod]
    # Deployments whose pod is being evicted. Their next pod could not join under the same worker name, so they are
    # replaced by new Deployments.
    vacated: Sequence[WorkerPod]


def with_workers(fleet: FleetView, snapshot: Snapshot | None) -> WorkerPods:
    objects = [each for pod in fleet.pods for each in pod.objects]
    placement = place_workers(snapshot.workers if snapshot else (), objects, fleet.foreign)
    present = []
    for pod in fleet.pods:
        if workers := placement.workers_in(*pod.objects):
            problem = _silence(pod) if any(worker.silent for worker in workers) else pod.problem
            present.append(replace(pod, workers=workers, problem=problem))
        elif not pod.terminating:
            present.append(
                replace(pod, unidentified=True) if any(map(placement.may_have_worker_in, pod.objects)) else pod
            )
    if not (evicted := {pod.vacates for pod in present if pod.vacates}):
        return WorkerPods(present, ())
    vacated = {pod.uid: pod for pod in present if pod.uid in evicted and not pod.joined and not pod.unidentified}
    return WorkerPods([pod for pod in present if pod.uid not in vacated], list(vacated.values()))


def _silence(pod: WorkerPod) -> Problem:
    message = f"a worker in pod {pod.name} has stopped sending heartbeats: it is hung, or a task holds the GIL"
    return Problem("WorkerSilent", message, blocks_growth=False)
