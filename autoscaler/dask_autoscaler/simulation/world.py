"""A simulated Dask cluster with any number of worker groups, which the real planner sizes and drains."""

import math
from collections.abc import Callable, Iterator, Sequence

from dask_autoscaler.drain.causes import Request
from dask_autoscaler.observed import Autoscaling, GroupConfig, Protections, Sibling
from dask_autoscaler.plan import Report
from dask_autoscaler.planner import Planner
from dask_autoscaler.reconcile import Reconciler
from dask_autoscaler.settings import DrainPolicy, SizingPolicy
from dask_autoscaler.simulation.dask import SimDask
from dask_autoscaler.simulation.kubernetes import SimFleet, SimKubernetes, SimPodSpec, WriteFailed
from dask_autoscaler.simulation.loop import Job, Timeline
from dask_autoscaler.simulation.scheduler import SimScheduler, SimSchedulerPort
from dask_autoscaler.sizing.profile import WorkloadProfile
from dask_autoscaler.sizing.shape import shape_from_spec

START = 1_700_000_000.0
DEBOUNCE = 0.02
_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.05, 30.0


class World:
    """Add groups, act on them and on `dask` as a user would, and let time pass with `timeline.run`."""

    def __init__(self, kubernetes: SimKubernetes, scheduler: SimScheduler, planner: Planner) -> None:
        self.timeline, self.dask = kubernetes.timeline, kubernetes.dask
        self.kubernetes, self.scheduler = kubernetes, scheduler
        self.groups: Sequence[SimWorkerGroup] = []
        self.planner = planner
        scheduler.on_change = self.wake_groups

    @staticmethod
    def healthy() -> "World":
        timeline = Timeline(START)
        dask = SimDask(timeline)
        return World(SimKubernetes(timeline, dask), SimScheduler(timeline, dask, timeline.clock), Planner())

    def add_group(self, name: str, spec: SimPodSpec) -> "SimWorkerGroup":
        """The first is the cluster's default group."""
        group = SimWorkerGroup(self, SimFleet(self.kubernetes, name, spec), lambda report: None)
        self.groups = [*self.groups, group]
        return group

    @property
    def groups_in_namespace(self) -> Sequence["SimWorkerGroup"]:
        return self.groups

    def wake_groups(self) -> None:
        for group in self.groups:
            group.wake()


class SimWorkerGroup:
    """Stands for the group's controller and its queue: it runs one reconcile at a time, and retries failed ones."""

    def __init__(self, world: World, fleet: SimFleet, publish: Callable[[Report], None]) -> None:
        self.world, self.name, self.fleet = world, fleet.group.name, fleet
        self.drain = DrainPolicy()
        self.policy: SizingPolicy | None = None
        self.workload_profile, self.protections = WorkloadProfile(), Protections()
        self.report: Report | None = None
        self._timeline, self._clock, self._publish = world.timeline, world.scheduler.clock, publish
        self._reconciling: Job | None = None
        self._due, self._failures = math.inf, 0
        fleet.on_change = self.wake
        self._declared_shape = shape_from_spec(fleet.spec.manifest())
        self._start_reconciler()

    def autoscale(self, policy: SizingPolicy | None) -> None:
        """Create, edit or delete the group's DaskAutoscaler."""
        self.policy = policy
        self.world.wake_groups()

    def wake(self, after: float = DEBOUNCE) -> None:
        if self._timeline.now + after < self._due:
            self._due = self._timeline.now + after
            self._timeline.after(after, self._start_reconcile)

    def _start_reconciler(self, stored_request: Request | None = None) -> None:
        self._stored_request = stored_request
        self._reconciler = Reconciler(
            self.world.planner, SimSchedulerPort(self.world.scheduler, self.wake), self._clock
        )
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
        autoscaling = Autoscaling("autoscaler", self.policy, list(self._siblings())) if self.policy else None
        config = GroupConfig(
            self.name,
            self.drain,
            autoscaling,
            workload_profile=self.workload_profile,
            stored_request=self._stored_request,
            protections=self.protections,
        )
        self.report = await self._reconciler.reconcile(self.fleet, config, self._on_report)
        return self.report

    def _on_report(self, report: Report) -> None:
        self._publish(report)
        for group in self.world.groups_in_namespace if report.affected_groups else ():
            if group.name in report.affected_groups:
                group.wake()

    def _siblings(self) -> Iterator[Sibling]:
        for group in self.world.groups:
            if group is not self and group.policy and not group.policy.recommends_only:
                yield Sibling(group.name, group.policy, group._declared_shape, group.fleet.is_default)
