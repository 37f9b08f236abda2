"""Keeps a second copy of the results on preemptible workers that would be costly to lose. See docs/spot.md."""

from __future__ import annotations

import asyncio
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from dask_autoscaler.probe.copies import worth
from dask_autoscaler.probe.exposure import EXPOSURE_LASTS, Exposure, Site, headroom_below
from dask_autoscaler.probe.feature import Feature, noticing_scatters, wrapping_method
from dask_autoscaler.probe.spares import existing_backups, is_responsive, is_retiring, protecting_backups
from dask_autoscaler.probe.transfers import Transfers, within

MOST_BACKUPS = 10_000
# A computed result is backed up if it took this long, and a second more for each so many bytes.
LEAST_SECONDS, BYTES_PER_SECOND = 1.0, 10e6
# Shares of a worker's memory limit. It takes backups up to the first, and gives them up above the second, which is
# where Dask begins to spill.
TAKES_BACKUPS_BELOW, SHEDS_BACKUPS_ABOVE = 0.5, 0.6
_REVIEW_INTERVAL = 0.5
# How long after its backups were replaced a draining worker is expected to be cordoned.
_CORDON_FOLLOWS_WITHIN = 3.0
_TASKS_PER_REVIEW_SLICE = 500
_RECIPIENTS_CONSIDERED = 16
# How well a backup on some worker protects a result on a preemptible one. A worker that the operator has not listed
# may be preemptible too, and even in the same pod.
_STEADY, _OTHER_NODE, _OTHER_POD, _UNLISTED, _USELESS = 4, 3, 2, 1, 0


class Backups(Feature):
    """It changes nothing in the scheduler except while some worker is said to be preemptible.

    A backup is moved by making the new copy first. Until that has arrived, every copy of the result stays.
    """

    handlers = ("backups",)

    def __init__(self, scheduler: Any, exposure: Exposure, transfers: Transfers) -> None:
        super().__init__(scheduler)
        self._exposure, self._transfers, self._active = exposure, transfers, ExitStack()
        # The results that deserve a backup, wherever they are now, with the worth of each.
        self._precious: dict[Any, float] = {}
        # The worker that has each task's backup, and the source and the recipient of each new one that is on its way.
        self._holders: dict[Any, Any] = {}
        self._moves: dict[Any, tuple[Any, Any]] = {}
        # The workers that a drain is about to cordon.
        self._draining_until: dict[Any, float] = {}
        self._is_active, self._active_until = False, 0.0
        # When the last complete review began.
        self._reviewed_at = 0.0

    def start(self) -> None:
        self.on_stop.callback(self._active.close)
        if inherited := existing_backups(self.scheduler):
            self._holders.update(inherited)
            self._precious.update({task: worth(task) for task in inherited if task.who_has})
            self._keep_active()

    def backups(self, workers: Mapping[str, Sequence[str]], steady: Sequence[str] = ()) -> dict[str, list[Any]]:
        """`workers` has each preemptible one's pod and node. Returns `model.snapshot.Holdings` for every worker."""
        sites, steady_until = self._exposure.sites, self._exposure.steady_until
        until, is_present = time.monotonic() + EXPOSURE_LASTS, self.scheduler.workers.__contains__
        for address in filter(is_present, steady):
            steady_until[address] = until
            sites.pop(address, None)
        for address in filter(is_present, workers):
            self._keep_active()
            if address not in sites:
                self._consider(self.scheduler.workers[address].has_what)
            pod, node = workers[address]
            sites[address] = Site(pod, node, until)
            steady_until.pop(address, None)
        self._finish_moves()
        return self._holdings()

    async def replace_copies_on(self, addresses: Sequence[str], seconds: float) -> None:
        """Returns once the results on these draining workers have a backup without them, or no place for one."""
        workers = list(filter(None, map(self.scheduler.workers.get, addresses)))
        tasks = [task for task in self._precious if any(task in each.has_what for each in workers)]
        if not tasks:
            return
        began = time.monotonic()

        def is_done() -> bool:
            return not self._is_active or (self._reviewed_at > began and self._moves.keys().isdisjoint(tasks))

        self._draining_until.update(dict.fromkeys(workers, began + seconds))
        await within(seconds, is_done)
        self._draining_until.update(dict.fromkeys(workers, time.monotonic() + _CORDON_FOLLOWS_WITHIN))

    def original_holders(self, task: Any) -> set[Any]:
        return set(task.who_has) - {self._holders.get(task)} or set(task.who_has)

    def transition(self, key: Any, start: Any, finish: Any, *args: Any, **kwargs: Any) -> None:
        if self._is_active and finish == "memory" and (task := self.scheduler.tasks.get(key)):
            computing = (each for each in kwargs.get("startstops") or () if each["action"] == "compute")
            self._consider([task], sum(each["stop"] - each["start"] for each in computing))

    def _keep_active(self) -> None:
        self._active_until = time.monotonic() + EXPOSURE_LASTS
        if self._is_active:
            return
        self._is_active = True
        self._active.enter_context(protecting_backups(self.scheduler, self._holders, self._copies_to_keep))
        self._active.callback(self._forget_everything)
        self._active.callback(asyncio.ensure_future(self._keep_reviewing()).cancel)
        self._active.enter_context(noticing_scatters(self, self._consider_scattered))
        self._active.enter_context(
            wrapping_method(self, self.scheduler, "request_remove_replicas", self._remove_replicas)
        )

    def _forget_everything(self) -> None:
        """Dask's memory manager then drops the backups, as it does any spare copy."""
        self._is_active = False
        for each in (self._precious, self._holders, self._moves, self._draining_until, self._exposure.sites):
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
            while time.monotonic() < self._active_until:
                await self._review()
                await asyncio.sleep(_REVIEW_INTERVAL * (1 + len(self._precious) / 2000))
                for address in [each for each, site in sites.items() if time.monotonic() > site.until]:
                    del sites[address]
        except Exception as error:
            self.fail(error)
        self._active.close()

    async def _review(self) -> None:
        began, tasks = time.monotonic(), self._most_precious()
        self._precious = {task: self._precious[task] for task in tasks}
        self._draining_until = {each: until for each, until in self._draining_until.items() if began < until}
        self._finish_moves()
        for task, holder in list(self._holders.items()):
            if not self._is_backup(task, holder):
                del self._holders[task]
        recipients = filter(self._will_stay, self._exposure.recipients())
        headroom = {each: headroom_below(TAKES_BACKUPS_BELOW, each) for each in recipients}
        for task, (_, recipient) in self._moves.items():
            if recipient in headroom:
                headroom[recipient] -= task.get_nbytes()
        to_shed = self._to_shed()
        for start in range(0, len(tasks), _TASKS_PER_REVIEW_SLICE):
            self._place(tasks[start : start + _TASKS_PER_REVIEW_SLICE], headroom, to_shed)
            await asyncio.sleep(0)
        self._reviewed_at = began

    def _finish_moves(self) -> None:
        """A move that is getting nowhere is forgotten, so that the next review can choose other workers for it."""
        for task, (source, recipient) in list(self._moves.items()):
            if task in recipient.has_what:
                del self._moves[task]
                old, self._holders[task] = self._holders.get(task), recipient
                if old is not recipient:
                    self._drop_copy(task, old, must_remain=1 if self._exposure.is_steady(recipient) else 2)
            elif not self._is_getting_there(task, source, recipient):
                del self._moves[task]

    def _is_getting_there(self, task: Any, source: Any, recipient: Any) -> bool:
        both_answer = self._is_sound(recipient) and is_responsive(self.scheduler, source)
        return both_answer and self._transfers.is_under_way(task, source, recipient)

    def _will_stay(self, worker: Any) -> bool:
        return self._exposure.will_stay(worker) and worker not in self._draining_until

    def _is_sound(self, worker: Any) -> bool:
        return self._will_stay(worker) and is_responsive(self.scheduler, worker)

    def _is_backup(self, task: Any, holder: Any) -> bool:
        """Once the original has gone, or is about to, the backup takes its place, and may need one itself."""
        return task in self._precious and task in holder.has_what and bool(self._exposed_originals(task, holder))

    def _exposed_originals(self, task: Any, backup: Any) -> list[Any]:
        """The result's other holders that are staying, or none if one of them is steady."""
        staying = [each for each in task.who_has or () if each is not backup and self._will_stay(each)]
        return [] if any(map(self._exposure.is_steady, staying)) else staying

    def _copies_to_keep(self, task: Any) -> set[Any]:
        """Dask's memory manager asks at the moment of each drop, since workers come and go between two reviews."""
        sites, backup, holders = self._exposure.sites, self._holders.get(task), set(task.who_has)
        if task not in self._precious or not (backup or any(each.address in sites for each in holders)):
            return set()
        sound = set(filter(self._is_sound, holders))
        originals = sound - {backup}
        if steady := set(filter(self._exposure.is_steady, originals)):
            return steady
        if task in self._moves or len(sound) < 2 or (backup and backup not in sound):
            return holders
        if backup is None:
            return set()
        site = sites.get(backup.address)
        return {backup, max(originals, key=lambda each: (site and self._protection(site, each), each.address))}

    def _remove_replicas(self, proceed: Callable[..., None], addr: str, keys: list[Any], **options: Any) -> None:
        """A cordon has Dask drop the worker's spare copies at once, though it may go on running tasks for long."""
        worker, tasks = self.scheduler.workers[addr], self.scheduler.tasks
        if is_retiring(worker):
            keys = [key for key in keys if worker not in self._copies_to_keep(tasks[key])]
        proceed(addr, keys, **options)

    def _to_shed(self) -> set[Any]:
        """The tasks whose backup takes memory that its holder needs. The least precious go first."""
        by_holder = defaultdict(list)
        for task, holder in self._holders.items():
            by_holder[holder].append(task)
        to_shed = set()
        for holder, tasks in by_holder.items():
            excess = math.inf if holder.status.name == "paused" else -headroom_below(SHEDS_BACKUPS_ABOVE, holder)
            for task in sorted(tasks, key=self._precious.__getitem__) if excess > 0 else ():
                if excess > 0:
                    excess -= task.get_nbytes()
                    to_shed.add(task)
        return to_shed

    def _drop_copy(self, task: Any, holder: Any, must_remain: int) -> None:
        """The copy stays if too few sound ones would be left, or if its holder needs it for a task of its own."""
        if holder not in task.who_has or any(each.processing_on is holder for each in task.waiters or ()):
            return
        if sum(map(self._is_sound, task.who_has - {holder})) >= must_remain:
            self.scheduler.request_remove_replicas(holder.address, [task.key], stimulus_id="dask-autoscaler-backups")

    def _place(self, tasks: Sequence[Any], headroom: dict[Any, float], to_shed: set[Any]) -> None:
        sites, is_steady = self._exposure.sites, self._exposure.is_steady
        by_preference = sorted(headroom, key=lambda each: (each.address not in sites, -headroom[each]))
        steady = [each for each in by_preference if is_steady(each)]
        others = [each for each in by_preference if not is_steady(each)]
        recipients = steady[:_RECIPIENTS_CONSIDERED] + others[:_RECIPIENTS_CONSIDERED]
        batches: dict[tuple[Any, Any], list[Any]] = defaultdict(list)
        for task in tasks:
            backup, size = self._holders.get(task), task.get_nbytes()
            backup_may_stay = backup is not None and self._will_stay(backup) and task not in to_shed
            if task in self._moves or (backup_may_stay and is_steady(backup)):
                continue
            original = next((each for each in self._exposed_originals(task, backup) if each.address in sites), None)
            if original is None or (source := self._source_for(task, original)) is None:
                continue
            protection = partial(self._protection, sites[original.address])
            able = (each for each in recipients if headroom[each] >= size and self._transfers.may_take(each, task))
            # Among equally safe workers, one that already fetches from this source saves a transfer.
            best = max(
                able, key=lambda each: (protection(each), (source, each) in batches, headroom[each]), default=None
            )
            if best and protection(best) > (protection(backup) if backup_may_stay else _USELESS):
                headroom[best] -= size
                self._moves[task] = source, best
                self._exposure.copied_from[original.address].add(task)
                batches[source, best].append(task)
            elif backup and (task in to_shed or protection(backup) == _USELESS):
                self._drop_copy(task, self._holders.pop(task), must_remain=1)
        for (source, recipient), batch in batches.items():
            self._transfers.request(batch, source, recipient)

    def _source_for(self, task: Any, original: Any) -> Any:
        """If the original's worker does not answer, the old backup's may."""
        return next((each for each in (original, *task.who_has) if is_responsive(self.scheduler, each)), None)

    def _protection(self, original: Site, worker: Any) -> int:
        if (site := self._exposure.sites.get(worker.address)) is None:
            return _STEADY if self._exposure.is_steady(worker) else _UNLISTED
        return _OTHER_NODE if site.node != original.node else _OTHER_POD if site.pod != original.pod else _USELESS

    def _holdings(self) -> dict[str, list[Any]]:
        sites, untransferable = self._exposure.sites, self._transfers.untransferable()
        backups: Counter[Any] = Counter()
        backup_bytes: Counter[Any] = Counter()
        protected_bytes: Counter[Any] = Counter()
        for task, holder in self._holders.items():
            if holder in (task.who_has or ()) and len(task.who_has) > 1:
                backups[holder] += 1
                backup_bytes[holder] += task.get_nbytes()
                is_listed = holder.address in sites or self._exposure.is_steady(holder)
                for each in task.who_has if is_listed else ():
                    protected_bytes[each] += task.get_nbytes()
        return {
            address: [
                len(worker.has_what) - backups[worker],
                worker.nbytes - backup_bytes[worker],
                backup_bytes[worker],
                worker.nbytes - protected_bytes[worker] if address in sites else 0,
                untransferable.get(address),
            ]
            for address, worker in self.scheduler.workers.items()
        }
