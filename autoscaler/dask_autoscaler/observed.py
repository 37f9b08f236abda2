"""All that a decision about one group may know. It is read once, at the start of a reconcile."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from dask_autoscaler.model.calls import Reply
from dask_autoscaler.model.experience import Experience
from dask_autoscaler.model.fleet import FleetView, with_workers
from dask_autoscaler.model.goal import ScaleDownTarget
from dask_autoscaler.model.policy import DrainPolicy, SizingPolicy
from dask_autoscaler.model.snapshot import SchedulerView, Snapshot
from dask_autoscaler.model.worker_pod import WorkerPod
from dask_autoscaler.sizing.allocation import Pool
from dask_autoscaler.sizing.quotas import QuotaView


class Autoscaling(Struct, frozen=True):
    """The autoscaler that sizes a group."""

    # When this changes, sizing starts afresh.
    uid: str
    policy: SizingPolicy
    # The cluster's other groups that adapt.
    others: Sequence[Pool] = ()
    quotas: QuotaView | None = None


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

    @property
    def is_autoscaled(self) -> bool:
        return self.autoscaling is not None and not self.autoscaling.policy.recommends_only


class Observed(Struct, frozen=True):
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
        if fleet.replicas == 0 and not (fleet.count_is_ours or config.is_autoscaled):
            fleet = _without_larger_pods(fleet)
        pods, vacated = with_workers(fleet, scheduler.snapshot)
        return cls(now, config, fleet, scheduler, pods, vacated, replies, is_fresh)

    @property
    def snapshot(self) -> Snapshot | None:
        return self.scheduler.snapshot


def _without_larger_pods(fleet: FleetView) -> FleetView:
    """For a group that someone has scaled to zero or deleted. Its larger pods then drain as the others do."""
    policy = fleet.memory and replace(fleet.memory, max_memory=0)
    pods = [replace(pod, memory=0, was_larger=pod.is_larger) for pod in fleet.pods]
    return replace(fleet, pods=pods, memory=policy)
