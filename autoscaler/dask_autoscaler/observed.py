"""All that a decision about one group may know. It is read once, at the start of a reconcile."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from dask_autoscaler.drain.causes import Request, ScaleDownTarget
from dask_autoscaler.kube.objects import Pod, PodSpec, ResourceRequirements
from dask_autoscaler.placement import place_workers
from dask_autoscaler.pods import WorkerPod
from dask_autoscaler.problems import Problem
from dask_autoscaler.scheduler.calls import Reply
from dask_autoscaler.scheduler.snapshot import SchedulerView, Snapshot
from dask_autoscaler.settings import DrainPolicy, SizingPolicy
from dask_autoscaler.sizing.profile import WorkloadProfile
from dask_autoscaler.sizing.shape import Shape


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
    max_unavailable_is_set: bool = False
    # The pods' new image waits for the scheduler's, so none of them counts as out of date for now.
    rollout_is_held: bool = False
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
    # 0 if it is not set, and None for a fleet that cannot have larger pods.
    max_memory: int | None = None
    # What a LimitRange gives a container that states no memory, where the fleet has found that out.
    default_memory: ResourceRequirements = ResourceRequirements()

    @property
    def objects(self) -> list[Pod]:
        return [pod_object for pod in self.pods for pod_object in pod.objects]


class WorkerPods(NamedTuple):
    """A group's pods with their workers."""

    # A terminating pod is among them for as long as it has a worker.
    present: Sequence[WorkerPod]
    # Deployments whose pod is being evicted. Their next pod could not join under the same worker name, so they are
    # replaced by new Deployments.
    vacated: Sequence[WorkerPod]


def with_workers(fleet: FleetView, snapshot: Snapshot | None) -> WorkerPods:
    placement = place_workers(snapshot.workers if snapshot else (), fleet.objects, fleet.foreign)
    present = []
    for pod in fleet.pods:
        if workers := placement.workers_in(*pod.objects):
            is_silent = any(worker.silent and not worker.is_setting_up for worker in workers)
            problem = _silence(pod) if is_silent else pod.problem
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


class Sibling(Struct, frozen=True):
    """Another group of the cluster that an autoscaler sizes, as its spec describes it."""

    name: str
    policy: SizingPolicy
    shape: Shape
    is_default: bool


class Autoscaling(Struct, frozen=True):
    """The autoscaler that sizes a group."""

    # When this changes, sizing starts afresh.
    uid: str
    policy: SizingPolicy
    siblings: Sequence[Sibling] = ()


class Protections(Struct, frozen=True):
    """Each is on unless the user has turned it off."""

    backups: bool = True
    memory_recovery: bool = True


class GroupConfig(Struct, frozen=True):
    """What this process is to do for one group."""

    name: str
    # None if this process drains nothing: in a dry run, or where the operator drains a group that `adapt` sizes.
    drain: DrainPolicy | None
    autoscaling: Autoscaling | None = None
    # From an autoscaler that runs elsewhere. It applies unless `autoscaling` acts.
    target: ScaleDownTarget | None = None
    workload_profile: WorkloadProfile = WorkloadProfile()
    # Whether any group of the cluster has an autoscaler.
    cluster_adapts: bool = False
    # The request in the group's status. Only the first plan after a restart reads it.
    stored_request: Request | None = None
    protections: Protections = Protections()

    @property
    def is_autoscaled(self) -> bool:
        return self.autoscaling is not None and not self.autoscaling.policy.recommends_only


class Observed(Struct, frozen=True, dict=True):
    """One group at one moment."""

    now: float
    config: GroupConfig
    fleet: FleetView
    scheduler: SchedulerView
    # With their workers. A terminating pod is among them for as long as it has one.
    pods: Sequence[WorkerPod]
    # The Deployments whose pod is being evicted, which are to be replaced by new ones.
    vacated: Sequence[WorkerPod] = ()
    # How the calls to the scheduler have ended, since the last plan that was carried out.
    replies: Sequence[Reply] = ()
    # Whether a detailed snapshot was taken for this very reconcile, after `replies` had come. Drains advance only then.
    is_fresh: bool = False

    @classmethod
    def of(
        cls,
        now: float,
        config: GroupConfig,
        fleet: FleetView,
        scheduler: SchedulerView,
        replies: Sequence[Reply] = (),
        is_fresh: bool = False,
    ) -> "Observed":
        """Joins what Kubernetes and the scheduler say."""
        pods, vacated = with_workers(fleet, scheduler.snapshot)
        return cls(now, config, fleet, scheduler, pods, vacated, replies, is_fresh)

    @property
    def snapshot(self) -> Snapshot | None:
        return self.scheduler.snapshot

    @property
    def is_worker_awaited(self) -> bool:
        """Whether there are tasks, or a client waits for a worker."""
        load = self.scheduler.load
        has_waiting_client = bool(load and (load.waiting_scatters or load.awaits_worker or load.awaits_threads))
        return has_waiting_client or (self.snapshot is not None and self.snapshot.busy)

    @property
    def max_memory(self) -> int:
        """0 where no pod may be given more memory."""
        in_all = self.config.autoscaling.policy.cluster_memory if self.config.autoscaling else math.inf
        return 0 if self._is_scaled_to_zero else int(min(self.fleet.max_memory or 0, in_all))

    @property
    def may_have_pods(self) -> bool:
        autoscaling = self.config.autoscaling if self.config.is_autoscaled else None
        return autoscaling.policy.maximum > 0 if autoscaling else not self._is_scaled_to_zero

    @cached_property
    def replica_pods(self) -> Sequence[WorkerPod]:
        """The pods that `replicas` governs: the ordinary ones, or all of them once someone has asked for none."""
        return [pod for pod in self.pods if self._is_scaled_to_zero or not pod.is_larger]

    @cached_property
    def larger_pods(self) -> Sequence[WorkerPod]:
        """All the others. They are sized to the tasks that need them."""
        return [] if self._is_scaled_to_zero else [pod for pod in self.pods if pod.is_larger]

    @cached_property
    def _is_scaled_to_zero(self) -> bool:
        return self.fleet.replicas == 0 and not (self.fleet.count_is_ours or self.config.is_autoscaled)
