"""Runs the replicator in the scheduler: one feature for terminating workers, and one for backups.

The copies for a drain are made on request, in `drains.py`.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from distributed.comm.addressing import get_address_host

from .backups import LEAST_SECONDS, Backups
from .contract import LEASE
from .exits import WorkerExit
from .feature import Feature, noticing_scatters, wrapping, wrapping_method
from .replicator import SPOT, TERMINATING, Replicator
from .spares import existing_backups, is_retiring, protecting_backups
from .transfers import Transfers

# A preStop hook logs events on this topic. Under this metadata key it reads whether a worker's first pass has ended.
LEAVING_TOPIC = "dask-autoscaler-leaving"
EVACUATIONS_KEY = "dask-autoscaler-evacuations"
# The pause between two passes grows with the workers and their results, so that passes take little of the scheduler.
_PASS_INTERVAL, _PAUSE_PER_RESULT, _LONGEST_PAUSE = 0.1, 2e-4, 2.0
# A long review is followed by a longer pause, in case the workers keep changing.
_REVIEW_INTERVAL, _PAUSE_PER_SLICE = 0.5, 0.02
# How long after its backups were replaced a draining worker is expected to be cordoned.
_CORDON_FOLLOWS_WITHIN = 3.0


class Evacuations(Feature):
    """Copies results off each terminating worker, and lets no new worker join from its pod.

    A `sync` says that a worker is terminating, or else the pod's preStop hook does.
    """

    def __init__(self, scheduler: Any, replicator: Replicator) -> None:
        super().__init__(scheduler)
        self._replicator = replicator
        # By the terminating worker's address.
        self._jobs: dict[str, asyncio.Future[None]] = {}
        self._first_passes: dict[str, asyncio.Event] = {}
        # Until when no worker may join, by the host of a leaving pod, or by its worker name if it has no address.
        self._barred_until: dict[str, float] = {}

    def start(self) -> None:
        self.on_stop.enter_context(wrapping(self, "register-worker", self._register))
        self.on_stop.callback(lambda: [job.cancel() for job in self._jobs.values()])
        self.on_stop.callback(self.scheduler.task_metadata.pop, EVACUATIONS_KEY, None)

    def evacuate(self, addresses: Sequence[str]) -> None:
        for worker in filter(None, map(self.scheduler.workers.get, addresses)):
            self._replicator.mark_terminating(worker)
            if worker.address not in self._jobs:
                self._first_passes[worker.address] = asyncio.Event()
                self._jobs[worker.address] = asyncio.ensure_future(self._keep_evacuating(worker))
                self._publish()

    async def first_pass(self, address: str) -> None:
        """Other copying waits for this, or it would take half of the network from the results that matter most."""
        if address in self._first_passes:
            await self._first_passes[address].wait()

    def log_event(self, topic: Any, msg: Any) -> None:
        if topic == LEAVING_TOPIC:
            now = time.monotonic()
            self._barred_until = {each: until for each, until in self._barred_until.items() if now < until}
            self._barred_until[msg["pod"]] = now + min(msg["seconds"], LEASE)
            self.evacuate(msg["workers"])

    async def _register(self, proceed: Callable[[], Awaitable[Any]], arguments: dict[str, Any]) -> Any:
        """A nanny that is told to stop while it starts still lets its worker join, begin a task and close."""
        name = str(arguments.get("name"))
        identities = get_address_host(arguments["address"]), name, name.rpartition("-")[0]
        if all(time.monotonic() >= self._barred_until.get(each, 0) for each in identities):
            return await proceed()
        message = "dask-autoscaler: this worker's pod is being stopped, so it may not join"
        return await arguments["comm"].write({"status": "error", "message": message, "time": time.time()})

    async def _keep_evacuating(self, source: Any) -> None:
        first_pass = self._first_passes[source.address]
        try:
            while self._replicator.rule_for(source) is TERMINATING:
                await self._replicator.evacuate(source)
                if not first_pass.is_set():
                    first_pass.set()
                    self._publish()
                pause = _PASS_INTERVAL * (1 + len(self._jobs) / 10) + _PAUSE_PER_RESULT * len(source.has_what)
                await asyncio.sleep(min(pause, _LONGEST_PAUSE))
        except Exception as error:
            self.fail(error)
        finally:
            first_pass.set()
            del self._jobs[source.address], self._first_passes[source.address]
            self._publish()

    def _publish(self) -> None:
        if passes := {address: each.is_set() for address, each in self._first_passes.items()}:
            self.scheduler.task_metadata[EVACUATIONS_KEY] = passes
        else:
            self.scheduler.task_metadata.pop(EVACUATIONS_KEY, None)


class BackupKeeper(Feature):
    """It changes nothing in the scheduler except while some group wants backups."""

    def __init__(self, transfers: Transfers, replicator: Replicator) -> None:
        super().__init__(transfers.scheduler)
        self._transfers, self._replicator, self._backups = transfers, replicator, Backups(replicator)
        self._active, self._active_until = ExitStack(), 0.0
        self._reviews_begun = self._reviews_ended = 0

    def start(self) -> None:
        self.on_stop.callback(self._active.close)
        if inherited := existing_backups(self.scheduler):
            self._backups.inherit(inherited)
            self._keep_active()

    def back_up(self, sites: Mapping[str, Sequence[Any]]) -> dict[str, list[Any]]:
        """Takes a `scheduler.calls.Site` for each worker, and returns a `scheduler.snapshot.Holdings` for each."""
        if any(has_backups for *_, has_backups in sites.values()):
            self._keep_active()
        self._backups.list_workers(sites)
        self._backups.finish_moves()
        return self._holdings()

    async def replace_copies_on(self, addresses: Sequence[str], seconds: float) -> None:
        """Returns once the results on these draining workers have a backup without them, or no place for one."""
        workers = list(filter(None, map(self.scheduler.workers.get, addresses)))
        if not (tasks := self._backups.precious_on(workers)):
            return
        earlier_reviews = self._reviews_begun

        def is_done() -> bool:
            is_reviewed = self._reviews_ended > earlier_reviews
            return not self.hears_transitions or (is_reviewed and self._backups.moves.keys().isdisjoint(tasks))

        self._replicator.mark_draining(workers, seconds)
        await self._transfers.wait_until(seconds, is_done)
        self._replicator.mark_draining(workers, _CORDON_FOLLOWS_WITHIN)

    def original_holders(self, task: Any) -> set[Any]:
        return set(task.who_has) - {self._backups.holders.get(task)} or set(task.who_has)

    def rank_copy(self, key: Any, address: str) -> tuple[bool, bool]:
        """Originals come first, so that backups change no spread of work. Copies on leaving workers come last."""
        worker = self.scheduler.workers[address]
        return not self._replicator.stays(worker), self._backups.holders.get(self.scheduler.tasks[key]) is worker

    @property
    def has_precious_results(self) -> bool:
        return bool(self._backups.precious)

    def transition(self, task: Any, start: str, finish: str, seconds: float | None, worker: str) -> None:
        """Called only for a result that is new or has gone, and for a task that has been forgotten."""
        if finish == "memory":
            # The result of a quick task is precious only if it has an input that may be lost.
            if not seconds or seconds >= LEAST_SECONDS or task.dependencies:
                self._backups.consider([task], seconds)
            return
        if start == "memory":
            self._backups.forget(task)
        if finish == "forgotten" and task.dependents:  # what was computed from it cannot be computed again
            self._backups.consider([each for each in task.dependents if each.who_has])

    def _keep_active(self) -> None:
        self._active_until = self._replicator.clock() + LEASE
        if self.hears_transitions:
            return
        active, backups = self._active, self._backups
        active.enter_context(self.hearing_transitions())
        active.enter_context(protecting_backups(self.scheduler, backups.holders, backups.copies_to_keep))
        active.callback(backups.clear)  # Dask's memory manager then drops the backups, as it does any spare copy
        active.callback(asyncio.ensure_future(self._keep_reviewing()).cancel)
        active.enter_context(noticing_scatters(self, self._consider_scattered))
        active.enter_context(wrapping_method(self, self.scheduler, "request_remove_replicas", self._remove_replicas))

    def _consider_scattered(self, keys: Iterable[Any]) -> None:
        self._backups.consider(filter(None, map(self.scheduler.tasks.get, keys)))

    async def _keep_reviewing(self) -> None:
        try:
            while self._replicator.clock() < self._active_until:
                self._reviews_begun += 1
                slices = 0
                for _ in self._backups.review():
                    slices += 1
                    await asyncio.sleep(0)
                self._reviews_ended = self._reviews_begun
                await asyncio.sleep(max(_REVIEW_INTERVAL, _PAUSE_PER_SLICE * slices))
        except Exception as error:
            self.fail(error)
        self._active.close()

    def _remove_replicas(self, proceed: Callable[..., None], addr: str, keys: list[Any], **options: Any) -> None:
        """A cordon has Dask drop the worker's spare copies at once, though it may go on running tasks for long."""
        worker, tasks = self.scheduler.workers[addr], self.scheduler.tasks
        if is_retiring(worker):
            keys = [key for key in keys if worker not in self._backups.copies_to_keep(tasks[key])]
        proceed(addr, keys, **options)

    def _holdings(self) -> dict[str, list[Any]]:
        counts, untransferable = self._backups.counts(), self._transfers.untransferable()

        def holdings_of(worker: Any) -> list[Any]:
            is_spot = self._replicator.listing(worker).rule is SPOT
            return [
                max(len(worker.has_what) - counts.backups[worker], 0),
                max(worker.nbytes - counts.backup_bytes[worker], 0),
                counts.backup_bytes[worker],
                max(worker.nbytes - counts.protected_bytes[worker], 0) if is_spot else 0,
                untransferable.get(worker.address),
                counts.lacking_backup[worker],
            ]

        return {address: holdings_of(worker) for address, worker in self.scheduler.workers.items()}


class WorkerRows(Feature):
    """Keeps the replicator's knowledge of the workers current, whichever of the features that copy has failed."""

    def __init__(self, scheduler: Any, replicator: Replicator) -> None:
        super().__init__(scheduler)
        self._replicator, self._expired_at = replicator, 0.0

    def tick(self) -> None:
        if (now := self._replicator.clock()) >= self._expired_at + 1:
            self._expired_at = now
            self._replicator.expire()

    def worker_left(self, record: WorkerExit) -> None:
        record.saved_results = self._replicator.forget(record.address)
