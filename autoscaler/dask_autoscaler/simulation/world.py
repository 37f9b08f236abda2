"""A simulated Dask cluster with any number of worker groups, each reconciled by a real engine."""

import math
from collections.abc import Callable, Iterator, Sequence

from dask_autoscaler.model.declared_shape import shape_from_spec
from dask_autoscaler.model.experience import Experience
from dask_autoscaler.model.goal import Request
from dask_autoscaler.model.policy import DrainPolicy, SizingPolicy
from dask_autoscaler.observed import Autoscaling, GroupConfig
from dask_autoscaler.plan import Report
from dask_autoscaler.reconcile import Reconciler
from dask_autoscaler.simulation.dask import SimDask
from dask_autoscaler.simulation.kubernetes import SimFleet, SimKubernetes, SimPodSpec, WriteFailed
from dask_autoscaler.simulation.loop import Job, Timeline
from dask_autoscaler.simulation.scheduler import SimScheduler, SimSchedulerPort
from dask_autoscaler.sizing.allocation import Pool

START = 1_700_000_000.0
DEBOUNCE = 0.02
_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.05, 30.0


class World:
    """Add groups, act on them and on `dask` as a user would, and let time pass with `timeline.run`."""

    def __init__(self, kubernetes: SimKubernetes, scheduler: SimScheduler) -> None:
        self.timeline, self.dask = kubernetes.timeline, kubernetes.dask
        self.kubernetes, self.scheduler = kubernetes, scheduler
        self.groups: Sequence[SimWorkerGroup] = []
        scheduler.on_change = self.wake_groups

    @staticmethod
    def healthy() -> "World":
        timeline = Timeline(START)
        dask = SimDask(timeline)
        return World(SimKubernetes(timeline, dask), SimScheduler(timeline, dask, timeline.clock))

    def add_group(self, name: str, spec: SimPodSpec) -> "SimWorkerGroup":
        """The first is the cluster's default group."""
        fleet = SimFleet(self.kubernetes, spec, is_default=not self.groups)
        group = SimWorkerGroup(self, name, fleet, lambda report: None)
        self.groups = [*self.groups, group]
        return group

    def wake_groups(self) -> None:
        for group in self.groups:
            group.wake()


class SimWorkerGroup:
    """Stands for the group's controller and its queue: it runs one reconcile at a time, and retries failed ones."""

    def __init__(self, world: World, name: str, fleet: SimFleet, publish: Callable[[Report], None]) -> None:
        self.world, self.name, self.fleet = world, name, fleet
        self.drain = DrainPolicy()
        self.policy: SizingPolicy | None = None
        self.experience = Experience()
        self.report: Report | None = None
        self._timeline, self._clock, self._publish = world.timeline, world.scheduler.clock, publish
        self._reconciling: Job | None = None
        self._due, self._failures = math.inf, 0
        fleet.on_change = self.wake
        self._start_engine()

    def autoscale(self, policy: SizingPolicy | None) -> None:
        """Create, edit or delete the group's DaskAutoscaler."""
        self.policy = policy
        self.world.wake_groups()

    def wake(self, after: float = DEBOUNCE) -> None:
        if self._timeline.now + after < self._due:
            self._due = self._timeline.now + after
            self._timeline.after(after, self._start_reconcile)

    def _start_engine(self, request: Request | None = None) -> None:
        self._reconciler = Reconciler(SimSchedulerPort(self.world.scheduler, self.wake), self._clock, request)
        # What the other groups know of this one. Until its first reconcile, that is only what its spec declares.
        self._pool = Pool(self.name, shape_from_spec(self.fleet.spec.manifest()), self.fleet.is_default)
        self._due, self._failures = math.inf, 0
        self.wake()

    def _start_reconcile(self) -> None:
        if self._reconciling is None and self._timeline.now >= self._due:
            self._due, self._reconciling = math.inf, self._reconcile_and_requeue()
            self._timeline.spawn(self._reconciling)

    async def _reconcile_and_requeue(self) -> None:
        try:
            report = await self._reconcile()
            self._failures, delay = 0, report.requeue_at - self._clock()
        except WriteFailed:
            delay = min(_FIRST_BACKOFF * 2**self._failures, _LONGEST_BACKOFF)
            self._failures += 1
        self._reconciling = None
        self._timeline.after(0, self._start_reconcile)  # in case the group was woken meanwhile
        self.wake(max(delay, 0.01))

    async def _reconcile(self) -> Report:
        autoscaling = self._autoscaling(self.policy) if self.policy else None
        config = GroupConfig(self.name, self.drain, autoscaling, experience=self.experience)
        report = self.report = await self._reconciler.reconcile(self.fleet, config, self._publish)
        before, self._pool = self._pool, report.published_pool
        if self._pool != before:
            for group in self._other_groups():
                group.wake()
        return report

    def _autoscaling(self, policy: SizingPolicy) -> Autoscaling:
        return Autoscaling("autoscaler", policy, list(self._other_pools()))

    def _other_groups(self) -> Iterator["SimWorkerGroup"]:
        return (group for group in self.world.groups if group is not self)

    def _other_pools(self) -> Iterator[Pool]:
        for group in self._other_groups():
            if group.policy and not group.policy.recommends_only:
                yield group._pool.under(group.policy)
