"""All that a decision about one group may know. It is read once, at the start of a reconcile."""

from collections.abc import Sequence
from functools import cached_property

from msgspec import Struct

from dask_autoscaler.drain.causes import Request, ScaleDownTarget
from dask_autoscaler.model.calls import Reply
from dask_autoscaler.model.experience import Experience
from dask_autoscaler.model.fleet import FleetView, with_workers
from dask_autoscaler.model.policy import DrainPolicy, SizingPolicy
from dask_autoscaler.model.shape import Shape
from dask_autoscaler.model.snapshot import SchedulerView, Snapshot
from dask_autoscaler.model.worker_pod import WorkerPod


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


class GroupConfig(Struct, frozen=True):
    """What this process is to do for one group."""

    name: str
    # None if this process drains nothing: in a dry run, or where the operator drains a group that `adapt` sizes.
    drain: DrainPolicy | None
    autoscaling: Autoscaling | None = None
    # From an autoscaler that runs elsewhere. It applies unless `autoscaling` acts.
    target: ScaleDownTarget | None = None
    experience: Experience = Experience()
    # Whether any group of the cluster has an autoscaler.
    cluster_adapts: bool = False
    # The request in the group's status. Only the first plan after a restart reads it.
    stored_request: Request | None = None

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
    def max_memory(self) -> int:
        """0 where no pod may be given more memory."""
        return 0 if self._is_scaled_to_zero else self.fleet.max_memory or 0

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
