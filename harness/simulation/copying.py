"""The probe's own replicator and backups, run on the modelled Dask."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial

from dask_autoscaler.probe import backups
from dask_autoscaler.probe.backups import Backups
from dask_autoscaler.probe.replicator import BATCH_BYTES, BATCH_WAIT, GONE, PAUSED, RUNNING, Replicator
from dask_autoscaler.scheduler.calls import Site
from dask_autoscaler.simulation.dask import seconds_to_copy
from dask_autoscaler.simulation.loop import Timeline, sleep
from dask_autoscaler.simulation.scheduler import IDLE_PROCESS_BYTES, SPILL_SHARE
from dask_autoscaler.simulation.tasks import SimTask, SimWorker
from harness.simulation.isolation import IsolatingDask
from harness.simulation.records import Ending

# How long after a heartbeat was due a worker counts as unresponsive.
_HEARTBEAT_GRACE = 2.5
# How often the modelled probe looks again. The real one is quicker, which would only slow the simulation.
_INTERVAL = 0.5


class CopyingDask(IsolatingDask):
    """Backups are kept apart from a worker's results, since the engine is shown the workers without them."""

    def __init__(self, timeline: Timeline, heartbeat_interval: float) -> None:
        super().__init__(timeline, heartbeat_interval)
        self.backup_copies: dict[SimTask, dict[SimWorker, None]] = {}
        self._replicator = Replicator(_Cluster(self, timeline), timeline.clock)
        self.backups = Backups(self._replicator)
        # The terminating workers, each with whether its first pass has ended.
        self._evacuated: dict[SimWorker, bool] = {}
        self._has_backups = self._is_review_due = False

    def evacuate(self, worker: SimWorker) -> None:
        if self.has_probe and worker not in self._evacuated:
            self._evacuated[worker] = False
            self._replicator.mark_terminating(worker)
            self._timeline.spawn(self._keep_evacuating(worker))

    def is_in_first_pass(self, worker: SimWorker) -> bool:
        return worker.address in self.workers and not self._evacuated.get(worker, True)

    async def copy_results(
        self, sources: Sequence[SimWorker], recipients: Sequence[str], silent: Sequence[str]
    ) -> None:
        await self._replicator.drain([each.address for each in sources], recipients, silent)

    def back_up(self, sites: Mapping[str, Site]) -> None:
        self._has_backups = self._has_backups or any(site.has_backups for site in sites.values())
        self.backups.list_workers(sites)
        if self._has_backups:
            self._settle_backups()
            self._review_soon()

    def remove(self, worker: SimWorker, ending: Ending = Ending.RETIRED) -> None:
        for task, copies in list(self.backup_copies.items()):
            copies.pop(worker, None)
            if worker in task.holders:
                self._make_ordinary(task)
        super().remove(worker, ending)
        self._replicator.forget(worker.address)

    def deliver(self, tasks: Sequence[SimTask], source: SimWorker, recipient: SimWorker) -> bool:
        """Returns False if either end is hung."""
        if self.is_hung(source) or self.is_hung(recipient):
            return False
        for task in tasks if source.address in self.workers and recipient.address in self.workers else ():
            if self.backups.moves.get(task) == (source, recipient):
                self.backup_copies.setdefault(task, {})[recipient] = None
                self._review_soon()
            else:
                self._transfer(task, source, recipient)
        return True

    async def _keep_evacuating(self, source: SimWorker) -> None:
        while source.address in self.workers:
            await self._replicator.evacuate(source)
            self._evacuated[source] = True
            await sleep(_INTERVAL)

    def _review_soon(self) -> None:
        if not self._is_review_due:
            self._is_review_due = True
            self._timeline.after(_INTERVAL, self._review)

    def _review(self) -> None:
        self._is_review_due = False
        for _ in self.backups.review():
            pass
        self._settle_backups()
        if self.backups.moves:
            self._review_soon()

    def _settle_backups(self) -> None:
        """A copy that is no longer a backup counts among its worker's results from then on."""
        self.backups.finish_moves()
        self.backups.forget_spent()
        for task in list(self.backup_copies):
            self._make_ordinary(task, but_for=self.backups.holders.get(task))

    def _make_ordinary(self, task: SimTask, but_for: SimWorker | None = None) -> None:
        for worker in self.backup_copies.pop(task):
            if worker is but_for:
                self.backup_copies[task] = {worker: None}
            elif task.holders:
                self._store(task, worker)

    def _store(self, task: SimTask, worker: SimWorker) -> None:
        self.backup_copies.get(task, {}).pop(worker, None)
        super()._store(task, worker)
        if self._has_backups:
            self.backups.consider([task])
            self._review_soon()


class _Cluster:
    """The modelled Dask as the replicator's `Cluster`. Every result can travel, and no memory manager drops copies."""

    def __init__(self, dask: CopyingDask, timeline: Timeline) -> None:
        self._dask, self._timeline = dask, timeline
        self._doubtful: set[str] = set()
        self._under_way: set[tuple[SimTask, SimWorker, SimWorker]] = set()
        # When each batch that is on its way is due.
        self._arrivals: list[float] = []

    def workers(self) -> Mapping[str, SimWorker]:
        return self._dask.workers

    def status(self, worker: SimWorker) -> str:
        if self._dask.workers.get(worker.address) is not worker:
            return GONE
        return "closing_gracefully" if worker.cordoned else PAUSED if self._dask.is_paused(worker) else RUNNING

    def is_responsive(self, worker: SimWorker) -> bool:
        silent_for = self._timeline.now - self._dask.last_heartbeat(worker)
        return silent_for < self._dask.heartbeat_interval + _HEARTBEAT_GRACE

    def memory_limit(self, worker: SimWorker) -> int:
        return worker.memory

    def used_bytes(self, worker: SimWorker) -> int:
        unspilled = min(IDLE_PROCESS_BYTES + self.held_bytes(worker), int(SPILL_SHARE * worker.memory))
        return self._dask.leaked.get(worker, unspilled)

    def held_bytes(self, worker: SimWorker) -> int:
        return worker.held_bytes + sum(task.nbytes for task in self._backups_on(worker))

    def results(self, worker: SimWorker) -> Collection[SimTask]:
        return worker.results | self._backups_on(worker) if self._dask.backup_copies else worker.results

    def holders(self, task: SimTask) -> Collection[SimWorker]:
        copies = self._dask.backup_copies.get(task)
        return task.holders | copies if copies and task.holders else task.holders

    def is_actor(self, task: SimTask) -> bool:
        return False

    def seconds_to_recompute(self, task: SimTask, measured: float | None = None) -> float:
        return _seconds_to_recompute(task)

    def may_take(self, worker: SimWorker, task: SimTask) -> bool:
        return True

    def most_bytes_at_once(self, source: SimWorker) -> float:
        return BATCH_BYTES

    def request(self, tasks: Iterable[SimTask], source: SimWorker, recipient: SimWorker) -> None:
        if batch := [task for task in tasks if not self.is_under_way(task, source, recipient)]:
            self._under_way.update((task, source, recipient) for task in batch)
            self._send(batch, source, recipient, seconds_to_copy(batch))

    def is_under_way(self, task: SimTask, source: SimWorker, recipient: SimWorker) -> bool:
        return (task, source, recipient) in self._under_way

    def drop(self, task: SimTask, holder: SimWorker) -> None:
        self._dask.backup_copies.get(task, {}).pop(holder, None)

    def doubtful(self) -> set[str]:
        return self._doubtful

    async def wait_until(self, seconds: float, has_happened: Callable[[], bool]) -> bool:
        deadline = self._timeline.now + seconds
        while not has_happened():
            if (now := self._timeline.now) >= deadline:
                return False
            await sleep(min([now + _INTERVAL, *self._arrivals]) - now + 0.001)
        return True

    async def pace(self, source: SimWorker, batch: Sequence[SimTask]) -> None:
        """The modelled scheduler is never blocked, and its workers spill at once."""

    def _send(self, batch: list[SimTask], source: SimWorker, recipient: SimWorker, seconds: float) -> None:
        self._arrivals.append(due := self._timeline.now + seconds)
        self._timeline.after(seconds, partial(self._arrive, batch, source, recipient, due))

    def _arrive(self, batch: list[SimTask], source: SimWorker, recipient: SimWorker, due: float) -> None:
        self._arrivals.remove(due)
        if GONE in (self.status(source), self.status(recipient)) or self._dask.deliver(batch, source, recipient):
            self._under_way.difference_update((task, source, recipient) for task in batch)
        else:  # the transfer goes on once both ends are awake
            self._send(batch, source, recipient, BATCH_WAIT / 3)

    def _backups_on(self, worker: SimWorker) -> dict[SimTask, None]:
        return {task: None for task, copies in self._dask.backup_copies.items() if worker in copies and task.holders}


def is_precious(task: SimTask) -> bool:
    return backups.is_precious(_seconds_to_recompute(task), task.nbytes)


def _seconds_to_recompute(task: SimTask) -> float:
    return math.inf if task.seconds is None else task.seconds
