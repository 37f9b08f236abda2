"""What a reconcile decides to do, how far it got, and what it then reports."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field

import msgspec
from msgspec import Struct

from dask_autoscaler.drain.causes import Request, ScaleDownTarget
from dask_autoscaler.drain.drainer import DrainPlan
from dask_autoscaler.drain.progress import Departure
from dask_autoscaler.drain.state_machine import Wait
from dask_autoscaler.events import Event, Resize, departed, scaled
from dask_autoscaler.memory.deaths import Diagnosis
from dask_autoscaler.observed import Observed
from dask_autoscaler.pod_tracker import Overdue
from dask_autoscaler.pods import WorkerPod
from dask_autoscaler.problems import Problem
from dask_autoscaler.scheduler.calls import ProbeConfig
from dask_autoscaler.scheduler.load import Outlook
from dask_autoscaler.scheduler.snapshot import SchedulerView
from dask_autoscaler.sizing.allocation import Pool
from dask_autoscaler.sizing.decision import Decision
from dask_autoscaler.sizing.stats import GroupStats


class Plan(Struct, frozen=True):
    """The fields are in the order in which they are applied."""

    observed: Observed
    probe: ProbeConfig
    # The count to write before all else, if it is to change, and the autoscaler's reason if that changes it.
    new_replicas: int | None
    resize: Resize | None
    # For the process that drains the group, if that is another.
    delegated_target: ScaleDownTarget | None
    drains: DrainPlan
    # The size of each larger pod to add.
    larger_pods: Sequence[int]
    replacements: Sequence[Overdue]

    # The rest goes into the `Report`, even if nothing can be done.
    news: "News"
    pool: Pool
    desired: int
    startup: float
    memory_problem: Problem | None
    requeue_at: float


@dataclass
class Applied:
    """How far a plan has got. It is filled in step by step, so that it is also true after a write has failed."""

    # The count is as planned, and the calls to the scheduler have begun.
    went_ahead: bool = False
    # The UIDs of the pods that were removed.
    removed: set[str] = field(default_factory=set)
    began_to_drain: list[WorkerPod] = field(default_factory=list)
    replaced: list[Overdue] = field(default_factory=list)


@dataclass
class News:
    """What has happened in one reconcile, and is reported once."""

    events: list[Event] = field(default_factory=list)
    # Each change of `replicas`, whoever made it.
    resizes: list[Resize] = field(default_factory=list)
    # Set if the desired size has changed.
    decision_reason: str = ""
    # How many seconds each pod that has just joined took to start.
    startups: list[float] = field(default_factory=list)
    deaths: list[Diagnosis] = field(default_factory=list)
    departures: list[Departure] = field(default_factory=list)

    def note_scaling(self, resize: Resize) -> None:
        """For a change that the autoscaler made."""
        self.resizes.append(resize)
        self.events.append(scaled(resize))

    def note_departure(self, departure: Departure) -> None:
        self.departures.append(departure)
        self.events.append(departed(departure))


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
    # The group as it was before sizing.
    pool: Pool
    # When the reconcile ended.
    time: float = 0.0
    # The size that the group is heading for.
    desired: int = 0
    news: News = msgspec.field(default_factory=News)
    # The latest death of a worker in each pod, by the pod's name.
    deaths: Mapping[str, Problem] = {}
    # In bytes. 0 if `maxMemory` is not set.
    max_memory: int = 0
    # Why `maxMemory` has no effect, if it is set and has none.
    memory_problem: Problem | None = None
    # Set while a pod tries to join in place of one that never did.
    join_problem: Problem | None = None
    # How long a pod that is requested now should take to join.
    startup: float = 0.0
    holds_shuffle: bool = False
    outlook: Outlook = Outlook()
    cluster_adapts: bool = False
    # The groups of the namespace that should be reconciled now, because their share of work or of a quota has changed.
    affected_groups: Set[str] = frozenset()

    @property
    def joined(self) -> int:
        return sum(pod.has_started and pod.staying and not (pod.silent or pod.is_larger) for pod in self.pods)

    @property
    def problem(self) -> Problem | None:
        """The gravest problem of the oldest pod that has one, so that it changes seldom."""
        troubled = (pod for pod in self.pods if pod.problem and pod.staying)
        problems = [pod.problem for pod in sorted(troubled, key=lambda pod: (pod.created, pod.uid)) if pod.problem]
        return max(problems, key=lambda problem: problem.blocks_growth, default=None)

    @property
    def explanation(self) -> str:
        """Why the group has its size: the autoscaler's reason, or else what keeps a pod that it wants to remove."""
        if self.decision is None:
            return ""
        kept = [wait for wait in self.waits if wait.pod.staying]
        if kept and self.decision.desired < self.replicas:
            return f"pod {kept[0].pod.name} cannot go yet: {kept[0].blocker.message}"
        return self.decision.why
