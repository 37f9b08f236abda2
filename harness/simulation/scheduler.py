"""A connection to the scheduler that breaks or lacks RPC, and that makes calls step by step as the real client does."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from dask_autoscaler.clock import Clock
from dask_autoscaler.scheduler.calls import Action, Call, ProbeConfig, Reply
from dask_autoscaler.scheduler.snapshot import Outage, SchedulerView, Snapshot, Transport, Worker
from dask_autoscaler.simulation.loop import Timeline, sleep
from dask_autoscaler.simulation.scheduler import LATENCY, POLL_INTERVAL, SimScheduler
from dask_autoscaler.simulation.tasks import SimWorker
from harness.simulation.copying import CopyingDask
from harness.simulation.dask import GPU, PAUSE_SHARE
from harness.simulation.records import HandOver, Periods

_COPY_INTERVAL = 0.5


class FaultyScheduler(SimScheduler):
    """Only the operator's connection is ever cut: workers, clients and preStop hooks go on as before."""

    _dask: CopyingDask

    def __init__(self, timeline: Timeline, dask: CopyingDask, clock: Clock, rpc: bool) -> None:
        super().__init__(timeline, dask, clock)
        self.outages = Periods()
        self.hand_overs: list[HandOver] = []
        # By address, when the operator last said that it is draining a worker. The preStop hooks read this.
        self.claims: dict[str, float] = {}
        self._rpc, self._transport = rpc, Transport.RPC if rpc else Transport.HTTP
        # Rises with each operator process that ends, whose calls then get no further.
        self._process = 0
        self._probe.tally.needs, dask.has_probe = dask.needs, rpc

    def cut_off(self, seconds: float) -> None:
        if not self.outages.ongoing:
            self.outages.begin(self._timeline.now)
            self._timeline.after(seconds, lambda: self.outages.end(self._timeline.now))
            self._poll_within(POLL_INTERVAL)
            self._dask.lapse_unless_ordered()

    def disconnect(self) -> None:
        """The operator's process has ended."""
        self._process += 1
        self._probe.config = ProbeConfig()
        self._dask.lapse_unless_ordered()

    def connect(self) -> None:
        """A new operator process has started, and knows nothing yet."""
        self.view = SchedulerView()
        self._poll_within(LATENCY)

    def configure(self, config: ProbeConfig) -> None:
        if config.urgent != self._probe.config.urgent:
            self._poll_within(LATENCY)
        super().configure(config)

    def start(self, call: Call, on_end: Callable[[Reply], None]) -> None:
        if self.outages.ongoing:
            on_end(Reply(call, error="unreachable"))
        else:
            self._timeline.spawn(self._make(call, on_end))

    async def _make(self, call: Call, on_end: Callable[[Reply], None]) -> None:
        """As in `retiring.py`, the probe copies results before `retire_workers` is called, and while it runs."""
        workers = self._workers_at(call.addresses)
        if call.action is Action.CHOOSE:
            workers = self._workers_to_close()[: call.count]
        logs = [self._dask.logs[worker] for worker in workers]
        process, ended, protected = self._process, False, frozenset[str]()

        def end(reply: Reply) -> None:
            nonlocal ended
            ended = True
            for log in logs:
                log.called.end(self._timeline.now)
            on_end(replace(reply, transport=self._transport, protected=protected))

        self._record_hand_over(call, workers)
        probe_copies = self._rpc and bool(call.recipients)
        if probe_copies:
            while any(map(self._dask.is_in_first_pass, workers)):
                await sleep(0.1)
            await self._dask.copy_results(workers, call.recipients, call.silent)
            if process != self._process or self.outages.ongoing:
                return end(Reply(call, error="unreachable"))
        if call.action is Action.CORDON:
            protected = self._now_protected(workers)
            workers = [each for each in workers if each.address not in protected]
        self._retire(call, [each for each in workers if each.address in self._dask.workers], end)
        while probe_copies:
            await sleep(_COPY_INTERVAL)
            if ended or process != self._process:
                break
            if not self.outages.ongoing:
                await self._dask.copy_results(workers, call.recipients, call.silent)
        return None

    def _now_protected(self, workers: Sequence[SimWorker]) -> frozenset[str]:
        return frozenset(each.address for each in workers if self._dask.takes_part_in_a_shuffle(each))

    def _record_hand_over(self, call: Call, sources: Sequence[SimWorker]) -> None:
        for source in sources:
            self._dask.logs[source].called.begin(self._timeline.now)
        results = {task for source in sources for task in source.results}
        to_move = sum(task.nbytes for task in results if all(holder in sources for holder in task.holders))
        held = {worker: worker.held_bytes for worker in self._dask.workers.values()}
        self.hand_overs.append(HandOver(self._timeline.now, call, list(sources), to_move, held))

    def _view_may_change(self) -> bool:
        hung = any(map(self._dask.is_hung, self._dask.workers.values()))
        return super()._view_may_change() or hung or self._has_claims() or self.view.outage is not None

    def _has_claims(self) -> bool:
        return bool(self._probe.config.draining)

    def _update_view(self, detailed: bool) -> None:
        if self.outages.ongoing:
            self.view = SchedulerView(outage=self.view.outage or Outage(self.clock(), "unreachable"))
        else:
            super()._update_view(detailed or self._has_claims())

    def _take_snapshot(self, detailed: bool) -> Snapshot:
        if not self._rpc:
            snapshot = super()._take_snapshot(detailed=False)
            return replace(snapshot, detailed=detailed, transport=Transport.HTTP)
        config = self._probe.config
        for worker in self._workers_at(config.going):
            self._dask.evacuate(worker)
        self._dask.back_up(config.sites)
        isolation = self._dask.isolate(config.orders) if config.orders else None
        snapshot = replace(super()._take_snapshot(detailed), deaths=self._dask.recent_deaths, isolation=isolation)
        if not detailed:
            return snapshot
        self.claims.update(dict.fromkeys(config.draining, self._timeline.now))
        return replace(snapshot, exits=dict(self._dask.exits))

    def _describe(self, worker: SimWorker, detailed: bool) -> Worker:
        if not self._rpc and any(each.running for each in self._dask.workers.values()):
            # While tasks are completing, the HTTP API gives no more than the workers' names.
            return Worker(worker.address, worker.name, running=1, results=1, described=False)
        described = super()._describe(worker, detailed)
        if detailed and self._rpc and worker.running:
            described = replace(described, longest_task=self._timeline.now - min(t.started_at for t in worker.running))
        if worker.name in self._dask.gpu_workers:
            described = replace(described, resources=GPU)
        if self._dask.is_paused(worker) and not worker.cordoned:
            described = replace(described, status="paused", process_bytes=int(PAUSE_SHARE * worker.memory))
        if leaked := self._dask.leaked.get(worker):
            described = replace(described, process_bytes=leaked, spilled_bytes=described.held_bytes)
        return described
