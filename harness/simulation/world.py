"""A simulated cluster in which things go wrong, with an operator that is slow and can be killed."""

from collections.abc import Sequence
from random import Random

from dask_autoscaler.clock import ServerClock
from dask_autoscaler.drain.causes import ROLLOUT
from dask_autoscaler.drain.progress import Departure
from dask_autoscaler.events import Event
from dask_autoscaler.plan import Report
from dask_autoscaler.planner import Planner
from dask_autoscaler.simulation.kubernetes import SimPodSpec
from dask_autoscaler.simulation.loop import Timeline
from dask_autoscaler.simulation.world import DEBOUNCE, SimWorkerGroup, World
from harness.simulation.conditions import Conditions
from harness.simulation.copying import CopyingDask
from harness.simulation.kubernetes import FaultyFleet, FaultyKubernetes
from harness.simulation.namespace import Namespace
from harness.simulation.records import Periods
from harness.simulation.scheduler import FaultyScheduler


class Journal:
    """Keeps what users would have been told, and when."""

    def __init__(self, timeline: Timeline) -> None:
        self.events: list[tuple[float, Event]] = []
        self.departures: list[tuple[float, Departure]] = []
        self._timeline = timeline

    def publish(self, report: Report) -> None:
        self.events += ((self._timeline.now, event) for event in report.news.events)
        self.departures += ((self._timeline.now, departure) for departure in report.news.departures)


class FaultyWorld(World):
    """The same conditions, seed and actions always give the same run."""

    dask: CopyingDask
    kubernetes: FaultyKubernetes
    scheduler: FaultyScheduler
    groups: Sequence["FaultyWorkerGroup"]

    def __init__(self, conditions: Conditions, seed: int = 0, beside: "FaultyWorld | None" = None) -> None:
        """With `beside`, the two clusters are in one namespace. Give their groups different names."""
        self.namespace: Namespace = beside.namespace if beside else Namespace(seed)
        self.clusters: list[FaultyWorld] = beside.clusters if beside else []
        self.clusters.append(self)
        self.namespace.on_new_shares.append(self._wake_named)
        timeline = self.namespace.timeline
        self.conditions, self.chance = conditions, Random(seed)
        self.journal = Journal(timeline)
        # When no operator ran.
        self.downtimes = Periods()
        clock = ServerClock(lambda: timeline.now + conditions.clock_skew)
        clock.note_reply(timeline.now, clock.own())
        dask = CopyingDask(timeline, conditions.heartbeat_interval)
        scheduler = FaultyScheduler(timeline, dask, clock, conditions.rpc)
        kubernetes = FaultyKubernetes(self.namespace, dask, conditions, self.chance, scheduler.claims)
        super().__init__(kubernetes, scheduler, Planner(self.namespace.division))

    def add_group(self, name: str, spec: SimPodSpec) -> "FaultyWorkerGroup":
        group = FaultyWorkerGroup(self, FaultyFleet(self.kubernetes, name, spec), self.journal.publish)
        self.groups = [*self.groups, group]
        return group

    @property
    def groups_in_namespace(self) -> list["FaultyWorkerGroup"]:
        return [group for cluster in self.clusters for group in cluster.groups]

    def kill_operator(self, down_for: float) -> None:
        if self.downtimes.ongoing:
            return
        self.timeline.after(down_for, self.namespace.restart_operator)
        for cluster in self.clusters:
            cluster.downtimes.begin(self.timeline.now)
            cluster.scheduler.disconnect()
            for group in cluster.groups:
                group.kill()
            self.timeline.after(down_for, cluster._start_operator)

    def _start_operator(self) -> None:
        self.downtimes.end(self.timeline.now)
        self.scheduler.connect()
        self.planner = Planner(self.namespace.division)
        for group in self.groups:
            group.restart()

    def _wake_named(self, names: set[str]) -> None:
        for group in self.groups:
            if group.name in names:
                group.wake()


class FaultyWorkerGroup(SimWorkerGroup):
    """Its reconciles wait in a queue, and end wherever they are when the operator is killed."""

    world: FaultyWorld
    fleet: FaultyFleet
    # The generation of the spec that the last report was for.
    _reported_generation = 0

    def kill(self) -> None:
        if self._reconciling:
            self._reconciling.close()
        self._reconciling = None

    def restart(self) -> None:
        """The new process knows only what is in the group's status: the request, unless an edit has ended that."""
        request = self.report.request if self.report else None
        stands = self._reported_generation == self.fleet.generation or (request and request.cause is ROLLOUT)
        self._start_reconciler(request if stands else None)

    def wake(self, after: float = DEBOUNCE) -> None:
        queue_delay = self.world.conditions.queue_delay
        if self._timeline.now + after < self._due - queue_delay and not self.world.downtimes.ongoing:
            super().wake(after + queue_delay * self.world.chance.random())

    def _start_reconcile(self) -> None:
        if not self.world.downtimes.ongoing:
            super()._start_reconcile()

    async def _reconcile(self) -> Report:
        generation = self.fleet.generation
        report = await super()._reconcile()
        self._reported_generation = generation
        times = report.stats.startup_times
        self.fleet.stored_startup = times.inferred if times.measured is None else times.measured
        return report
