"""Keeps a second copy of the results on preemptible workers that would be costly to lose. See docs/spot.md."""

from __future__ import annotations

import asyncio
import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from dask_autoscaler.scheduler.probe.copies import request_copies, worth
from dask_autoscaler.scheduler.probe.exposure import EXPOSURE_LASTS, Exposure, Site, headroom_below
from dask_autoscaler.scheduler.probe.part import Part, noticing_scatters
from dask_autoscaler.scheduler.probe.spares import backup_holders

MOST_BACKUPS = 10_000
# A computed result is backed up if it took this long, and a second more for each so many bytes.
LEAST_SECONDS, BYTES_PER_SECOND = 1.0, 10e6
# Shares of a worker's memory limit. It takes backups up to the first, and gives them up above the second, which is
# where Dask begins to spill.
TAKES_BACKUPS_BELOW, SHEDS_BACKUPS_ABOVE = 0.5, 0.6
_REVIEW_INTERVAL = 0.5
_TRANSFER_TIMEOUT = 30.0
_TASKS_PER_REVIEW_SLICE = 500
_RECIPIENTS_CONSIDERED = 16
# How well a backup on some worker protects a result on a preemptible one.
_STEADY, _OTHER_NODE, _OTHER_POD, _USELESS = 3, 2, 1, 0


class Backups(Part):
    """It changes nothing in the scheduler except while some worker is said to be preemptible."""

    handlers = ("backups",)

    def __init__(self, scheduler: Any, exposure: Exposure) -> None:
        super().__init__(scheduler)
        self._exposure, self._active = exposure, ExitStack()
        # The results that deserve a backup, wherever they are now, with the worth of each.
        self._precious: dict[Any, float] = {}
        # The worker that has each task's backup or is fetching it, and when each fetch is given up.
        self._holders: dict[Any, Any] = {}
        self._fetching_until: dict[Any, float] = {}
        self._is_active = False

    def start(self) -> None:
        self.on_stop.callback(self._active.close)

    def backups(self, workers: Mapping[str, Sequence[str]]) -> dict[str, list[int]]:
        """`workers` has each preemptible one's pod and node. Returns `model.snapshot.Holdings` for every worker."""
        sites, until = self._exposure.sites, time.monotonic() + EXPOSURE_LASTS
        present = [self.scheduler.workers[each] for each in workers if each in self.scheduler.workers]
        if present and not self._is_active:
            self._activate()
        for worker in present:
            if worker.address not in sites:
                self._consider(worker.has_what)
            pod, node = workers[worker.address]
            sites[worker.address] = Site(pod, node, until)
        return self._holdings()

    def original_holders(self, task: Any) -> set[Any]:
        return set(task.who_has) - {self._holders.get(task)} or set(task.who_has)

    def transition(self, key: Any, start: Any, finish: Any, *args: Any, **kwargs: Any) -> None:
        if self._is_active and finish == "memory" and (task := self.scheduler.tasks.get(key)):
            computing = (each for each in kwargs.get("startstops") or () if each["action"] == "compute")
            self._consider([task], sum(each["stop"] - each["start"] for each in computing))

    def _activate(self) -> None:
        self._is_active, self._holders = True, backup_holders(self.scheduler)
        self._active.callback(self._forget_everything)
        self._active.callback(asyncio.ensure_future(self._keep_reviewing()).cancel)
        self._active.enter_context(noticing_scatters(self, self._consider_scattered))

    def _forget_everything(self) -> None:
        """Dask's memory manager then drops the backups, as it does any spare copy."""
        self._is_active = False
        for each in (self._precious, self._holders, self._fetching_until, self._exposure.sites):
            each.clear()

    def _consider_scattered(self, keys: Iterable[Any]) -> None:
        self._consider(filter(None, map(self.scheduler.tasks.get, keys)))

    def _consider(self, tasks: Iterable[Any], seconds: float | None = None) -> None:
        for task in tasks:
            size, value = max(task.get_nbytes(), 1), worth(task, seconds)
            if value * size >= LEAST_SECONDS + size / BYTES_PER_SECOND and not task.actor:
                self._precious[task] = value
        if len(self._precious) > 2 * MOST_BACKUPS:
            self._precious = {task: self._precious[task] for task in self._most_precious()}

    def _most_precious(self) -> list[Any]:
        in_memory = (task for task in self._precious if task.who_has)
        return sorted(in_memory, key=self._precious.__getitem__, reverse=True)[:MOST_BACKUPS]

    async def _keep_reviewing(self) -> None:
        sites = self._exposure.sites
        try:
            while sites:
                await self._review()
                await asyncio.sleep(_REVIEW_INTERVAL * (1 + len(self._precious) / 2000))
                for address in [each for each, site in sites.items() if time.monotonic() > site.until]:
                    del sites[address]
        except Exception as error:
            self.fail(error)
        self._active.close()

    async def _review(self) -> None:
        tasks = self._most_precious()
        self._precious = {task: self._precious[task] for task in tasks}
        for task, holder in list(self._holders.items()):
            if not self._is_backup(task, holder):
                del self._holders[task]
        now = time.monotonic()
        fetching = self._fetching_until.items()
        self._fetching_until = {task: until for task, until in fetching if task in self._holders and now < until}
        self._shed()
        headroom = {each: headroom_below(TAKES_BACKUPS_BELOW, each) for each in self._exposure.recipients()}
        for task in self._fetching_until:
            if (holder := self._holders.get(task)) in headroom and holder not in task.who_has:
                headroom[holder] -= task.get_nbytes()
        for start in range(0, len(tasks), _TASKS_PER_REVIEW_SLICE):
            self._place(tasks[start : start + _TASKS_PER_REVIEW_SLICE], headroom)
            await asyncio.sleep(0)

    def _is_backup(self, task: Any, holder: Any) -> bool:
        """Once the original has gone, or is about to, the backup takes its place, and may need one itself."""
        if task not in self._precious or not self._exposure.will_stay(holder):
            return False
        is_there_or_coming = holder in task.who_has or task in self._fetching_until
        return is_there_or_coming and self._exposed_holder(task, besides=holder) is not None

    def _exposed_holder(self, task: Any, besides: Any) -> Any:
        """A preemptible worker that holds the result and is staying. None too if a steady worker holds it."""
        staying = [each for each in task.who_has or () if each is not besides and self._exposure.will_stay(each)]
        return staying[0] if staying and all(each.address in self._exposure.sites for each in staying) else None

    def _shed(self) -> None:
        """The least precious go first."""
        by_holder = defaultdict(list)
        for task, holder in self._holders.items():
            by_holder[holder].append(task)
        for holder, tasks in by_holder.items():
            excess = math.inf if holder.status.name == "paused" else -headroom_below(SHEDS_BACKUPS_ABOVE, holder)
            for task in sorted(tasks, key=self._precious.__getitem__) if excess > 0 else ():
                if excess > 0:
                    excess -= task.get_nbytes()
                    self._drop_backup(task)

    def _drop_backup(self, task: Any) -> None:
        """A worker that needs the result for a task of its own keeps it."""
        holder = self._holders.pop(task, None)
        if holder in task.who_has and not any(each.processing_on is holder for each in task.waiters or ()):
            self.scheduler.request_remove_replicas(holder.address, [task.key], stimulus_id="dask-autoscaler-backups")

    def _place(self, tasks: Sequence[Any], headroom: dict[Any, float]) -> None:
        sites = self._exposure.sites
        by_preference = sorted(headroom, key=lambda each: (each.address in sites, -headroom[each]))
        steady = [each for each in by_preference if each.address not in sites]
        recipients = steady[:_RECIPIENTS_CONSIDERED] + by_preference[len(steady) :][:_RECIPIENTS_CONSIDERED]
        batches = defaultdict(list)
        for task in tasks:
            backup = self._holders.get(task)
            if (backup and backup.address not in sites) or (source := self._exposed_holder(task, backup)) is None:
                continue
            size, protection = task.get_nbytes(), partial(self._protection, sites[source.address])
            with_headroom = (each for each in recipients if headroom[each] >= size)
            best = max(with_headroom, key=lambda each: (protection(each), headroom[each]), default=None)
            if best and protection(best) > (protection(backup) if backup else _USELESS):
                headroom[best] -= size
                self._drop_backup(task)
                self._holders[task], self._fetching_until[task] = best, time.monotonic() + _TRANSFER_TIMEOUT
                self._exposure.copied_from[source.address].add(task)
                batches[source, best].append(task)
        for (source, recipient), batch in batches.items():
            request_copies(self.scheduler, batch, source, recipient)

    def _protection(self, original: Site, worker: Any) -> int:
        if (site := self._exposure.sites.get(worker.address)) is None:
            return _STEADY
        return _OTHER_NODE if site.node != original.node else _OTHER_POD if site.pod != original.pod else _USELESS

    def _holdings(self) -> dict[str, list[int]]:
        backups: Counter[Any] = Counter()
        backup_bytes: Counter[Any] = Counter()
        protected_bytes: Counter[Any] = Counter()
        for task, holder in self._holders.items():
            if holder in (task.who_has or ()) and len(task.who_has) > 1:
                backups[holder] += 1
                backup_bytes[holder] += task.get_nbytes()
                for each in task.who_has:
                    protected_bytes[each] += task.get_nbytes()
        return {
            address: [
                len(worker.has_what) - backups[worker],
                worker.nbytes - backup_bytes[worker],
                backup_bytes[worker],
                worker.nbytes - protected_bytes[worker] if address in self._exposure.sites else 0,
            ]
            for address, worker in self.scheduler.workers.items()
        }
