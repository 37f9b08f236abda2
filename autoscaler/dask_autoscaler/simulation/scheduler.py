"""A model of the operator's connection to the scheduler, which a cluster's groups share."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from dask_autoscaler.clock import Clock
from dask_autoscaler.scheduler.calls import Action, Call, ProbeConfig, Reply
from dask_autoscaler.scheduler.load import Load
from dask_autoscaler.scheduler.snapshot import Replicated, SchedulerView, Snapshot, Worker
from dask_autoscaler.simulation.dask import SimDask
from dask_autoscaler.simulation.load import SimProbe
from dask_autoscaler.simulation.loop import Timeline, sleep
from dask_autoscaler.simulation.tasks import SimWorker

POLL_INTERVAL = 2.0
IDLE_PROCESS_BYTES = 80_000_000
# Dask's default: a worker spills results to keep its process under this share of its memory limit.
SPILL_SHARE = 0.7
_ARRIVAL_INTERVAL = 0.25
LATENCY = 0.005


class SimScheduler:
    """Stands for the `Monitor`. It polls only after a change, which shows the planner what constant polling would."""

    def __init__(self, timeline: Timeline, dask: SimDask, clock: Clock) -> None:
        self.view = SchedulerView()
        self.on_change: Callable[[], None] = lambda: None
        self.clock, self._timeline, self._dask = clock, timeline, dask
        self._probe = SimProbe(timeline, dask, self._on_load)
        self._poll_at = math.inf
        self._changed_at = -math.inf
        dask.on_worker_change = self._on_worker_change
        self._poll_within(LATENCY)

    async def fresh_view(self) -> SchedulerView:
        if self.view.snapshot:
            await sleep(LATENCY)
            self._update_view(detailed=True)
        return self.view

    def configure(self, config: ProbeConfig) -> None:
        before, self._probe.config = self._probe.config, config
        if config.load != before.load:
            self.view = replace(self.view, load=None)
            self._probe.report_within()

    def start(self, call: Call, on_end: Callable[[Reply], None]) -> None:
        self._retire(call, self._workers_at(call.addresses), on_end)

    def _workers_at(self, addresses: Sequence[str]) -> list[SimWorker]:
        return [self._dask.workers[each] for each in addresses if each in self._dask.workers]

    def _retire(self, call: Call, workers: Sequence[SimWorker], on_end: Callable[[Reply], None]) -> None:
        """Retires the workers side by side, and replies when the last has been accepted or refused."""
        unfinished, accepted = set(workers), set[str]()

        async def retire(worker: SimWorker) -> None:
            if await self._retire_worker(call, worker):
                accepted.add(worker.address)
            unfinished.remove(worker)
            if not unfinished:
                self._timeline.after(LATENCY, partial(on_end, Reply(call, frozenset(accepted))))

        if not workers:
            on_end(Reply(call, frozenset()))
        for worker in workers:
            self._dask.cordon(worker)  # all of them first, so that none is given another's results
        for worker in workers:
            self._timeline.spawn(retire(worker))

    async def _retire_worker(self, call: Call, worker: SimWorker) -> bool:
        if call.action is Action.FORCE_RETIRE:
            self._dask.remove(worker)
            return False
        return await self._dask.retire(worker, close=call.action is not Action.CORDON)

    def _on_worker_change(self) -> None:
        now = self._changed_at = self._timeline.now
        expects_arrivals = now < self._probe.config.arrivals_until
        self._poll_within(_ARRIVAL_INTERVAL if expects_arrivals else POLL_INTERVAL)

    def _poll_within(self, seconds: float) -> None:
        if (due := self._timeline.now + seconds) < self._poll_at:
            self._poll_at = due
            self._timeline.after(seconds, self._poll)

    def _poll(self) -> None:
        if self._timeline.now < self._poll_at:
            return
        self._poll_at, before = math.inf, self.view
        self._update_view(detailed=False)
        if _summary(before) != _summary(self.view):
            self.on_change()
        if self._view_may_change():
            self._poll_within(POLL_INTERVAL)

    def _view_may_change(self) -> bool:
        """Whether the next poll could differ with no further change, as when a heartbeat is still to come."""
        return self._timeline.now < self._changed_at + self._dask.heartbeat_interval

    def _update_view(self, detailed: bool) -> None:
        before = self.view.snapshot
        self.view = SchedulerView(self._take_snapshot(detailed).following(before), None, self.view.load)
        if before is None:
            self._probe.report_within()

    def _take_snapshot(self, detailed: bool) -> Snapshot:
        workers = self._dask.workers.values()
        described = tuple(self._describe(worker, detailed) for worker in workers)
        snapshot = Snapshot(self.clock(), described, busy=bool(self._dask.unfinished))
        if not detailed:
            return snapshot
        ranking = tuple(worker.address for worker in self._workers_to_close())
        replicated = self._replicated()
        return replace(snapshot, detailed=True, ranking=ranking, replicated=replicated, shuffles_avoid_cordons=True)

    def _replicated(self) -> tuple[Replicated, ...]:
        sizes: dict[frozenset[str], list[int]] = defaultdict(list)
        for task in {task: None for each in self._dask.workers.values() for task in each.results}:
            if len(task.holders) > 1:
                sizes[frozenset(holder.address for holder in task.holders)].append(task.nbytes)
        return tuple(Replicated(holders, len(each), sum(each)) for holders, each in sizes.items())

    def _workers_to_close(self) -> list[SimWorker]:
        """As Dask ranks them: idle and emptiest first, and none that takes part in a shuffle."""
        unprotected = (each for each in self._dask.workers.values() if not self._dask.takes_part_in_a_shuffle(each))
        return sorted(unprotected, key=lambda worker: (bool(worker.running), worker.held_bytes))

    def _describe(self, worker: SimWorker, detailed: bool) -> Worker:
        """In a detailed snapshot the probe adds the scheduler's own counts, which do not wait for a heartbeat."""
        heartbeat, recent = self._dask.last_heartbeat(worker), worker.recent_counts
        counts = next((each for each in reversed(recent) if each.since <= heartbeat), recent[0])
        return Worker(
            address=worker.address,
            name=worker.name,
            status="closing_gracefully" if worker.cordoned else "running",
            threads=worker.threads,
            memory_limit=worker.memory,
            process_bytes=min(IDLE_PROCESS_BYTES + counts.held_bytes, int(SPILL_SHARE * worker.memory)),
            held_bytes=worker.held_bytes if detailed else counts.held_bytes,
            results=len(worker.results) if detailed else counts.results,
            running=counts.running,
            assigned=len(worker.running) + len(worker.pinned) if detailed else None,
            last_heartbeat=round(heartbeat, 3),
        )

    def _on_load(self, load: Load) -> None:
        if self._probe.config.load and self.view.snapshot and load != self.view.load:
            self.view = replace(self.view, load=load)
            self.on_change()


@dataclass(frozen=True, eq=False)
class SimSchedulerPort:
    """One group's access to the scheduler: the planner's `Scheduler`."""

    scheduler: SimScheduler
    # Queues a reconcile of the group.
    wake: Callable[[], None]

    @property
    def view(self) -> SchedulerView:
        return self.scheduler.view

    async def fresh_view(self) -> SchedulerView:
        return await self.scheduler.fresh_view()

    def configure(self, config: ProbeConfig) -> None:
        self.scheduler.configure(config)

    def start(self, call: Call, on_end: Callable[[Reply], None]) -> None:
        def end(reply: Reply) -> None:
            on_end(reply)
            self.wake()

        self.scheduler.start(call, end)


def _summary(view: SchedulerView) -> object:
    return (view.snapshot and view.snapshot.summary), view.outage
