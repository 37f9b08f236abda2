"""What goes into a reconcile, and what comes out."""

from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from dask_autoscaler.model.experience import Experience
from dask_autoscaler.model.goal import Request, ScaleDownTarget
from dask_autoscaler.model.policy import DrainPolicy, SizingPolicy
from dask_autoscaler.model.problems import Problem
from dask_autoscaler.model.snapshot import SchedulerView
from dask_autoscaler.model.worker_pod import WorkerPod
from dask_autoscaler.retirement.blockers import is_refusal
from dask_autoscaler.retirement.steps import Wait
from dask_autoscaler.sizing.allocation import Pool
from dask_autoscaler.sizing.decision import Decision
from dask_autoscaler.sizing.quotas import QuotaView
from dask_autoscaler.sizing.stats import GroupStats


class Autoscaling(Struct, frozen=True):
    """The autoscaler that sizes a group."""

    # When this changes, sizing starts afresh.
    uid: str
    policy: SizingPolicy
    # The cluster's other groups that adapt.
    others: Sequence[Pool] = ()
    quotas: QuotaView | None = None


class Assignment(Struct, frozen=True):
    """What a reconcile is to do for one group."""

    name: str
    # None for a dry run, which drains nothing.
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


class Report(Struct, frozen=True):
    """Where a group stands after a reconcile."""

    replicas: int
    # As they were before the reconcile acted.
    pods: Sequence[WorkerPod]
    scheduler: SchedulerView
    stats: GroupStats
    decision: Decision | None
    waits: Sequence[Wait]
    request: Request | None
    # When to reconcile again even if nothing changes.
    requeue_at: float
    # The group as it was before sizing. Other groups are shown `published_pool`.
    pool: Pool
    # The latest death of a worker in each pod, by the pod's name.
    deaths: Mapping[str, Problem] = {}
    # Why `maxMemory` has no effect, if it is set and has none.
    memory_problem: Problem | None = None
    # How long a pod that is requested now should take to join.
    startup: float = 0.0
    holds_shuffle: bool = False
    cluster_adapts: bool = False

    @property
    def joined(self) -> int:
        return sum(pod.joined and pod.staying and not (pod.silent or pod.memory) for pod in self.pods)

    @property
    def problem(self) -> Problem | None:
        """The gravest problem of the oldest pod that has one, so that it changes seldom."""
        troubled = [(pod, pod.problem) for pod in self.pods if pod.problem and pod.staying]
        worst = min(troubled, key=lambda each: (not each[1].blocks_growth, each[0].created, each[0].uid), default=None)
        return worst[1] if worst else None

    @property
    def published_pool(self) -> Pool:
        pool, quota = replace(self.pool, parked_bytes=self._parked_bytes), self.decision and self.decision.quota_limit
        if quota and quota.pods < pool.obtainable:  # a group's share of a quota holds it back before any pod is refused
            return replace(pool, shortage=pool.shortage or quota.why, obtainable=quota.pods)
        return pool

    @property
    def _parked_bytes(self) -> int | None:
        """The size of the group's results, if they are all that keeps its pods."""
        refused = any(is_refusal(wait.blocker) for wait in self.waits)
        if self.decision is None or self.decision.target.size_with_results or refused:
            return None
        return sum(pod.held_bytes for pod in self.pods) if any(pod.holds_results for pod in self.pods) else None

    @property
    def explanation(self) -> str:
        """Why the group has its size: the autoscaler's reason, or else what keeps a pod that it wants to remove."""
        if self.decision is None:
            return ""
        kept = [wait for wait in self.waits if wait.pod.staying]
        if kept and self.decision.desired < self.replicas:
            return f"pod {kept[0].pod.name} cannot go yet: {kept[0].blocker.message}"
        return self.decision.why
