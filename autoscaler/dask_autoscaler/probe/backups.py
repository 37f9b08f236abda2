"""The replicator's rule for workers that stay for now: which results have a backup, and where.

A backup is moved by making the new copy first. Until that has arrived, every copy of the result stays.

There is no limit on their number. Memory bounds them on the workers, and the scheduler's part is bounded by how seldom
it looks at them all: a review visits only the new results, unless the workers have changed.
"""

from __future__ import annotations

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from .replicator import PAUSED, SPOT, STEADY, UNLISTED, Listing, Replicator, Results

# A computed result is precious if it took this long, and a second more for each so many bytes.
LEAST_SECONDS, _BYTES_PER_SECOND = 1.0, 10e6
# A worker gives up backups above this share of its memory limit, which is where Dask begins to spill.
_SHEDS_ABOVE = 0.6
# While a result travels, its source may hold it twice more, and its recipient three times.
# No backup is made that could take either to where its nanny kills it.
_COPIES_AT_SOURCE, _COPIES_AT_RECIPIENT, _KILLED_ABOVE = 2, 3, 0.95
# What a worker takes to keep track of one result, beside the result itself.
_BYTES_PER_KEY = 2000
# All results are visited again when a worker's memory has changed by this share of its limit, and otherwise after this
# long, since a result that could not travel may be tried again.
_MEMORY_STEP, _LONGEST_SKIP = 0.05, 120.0
# Either waits this long for each result, which keeps such visits near 1% of the scheduler's time.
_PAUSE_PER_RESULT = 0.001
_TASKS_PER_SLICE = 500
_RECIPIENTS_CONSIDERED = 16
# How well a backup on some worker protects a result.
_USELESS, _SAME_POD, _ON_UNLISTED, _OTHER_POD, _OTHER_NODE, _ON_STEADY, _ON_STEADY_ELSEWHERE = range(7)


def is_precious(seconds_to_recompute: float, nbytes: int) -> bool:
    return seconds_to_recompute >= LEAST_SECONDS + nbytes / _BYTES_PER_SECOND


class BackupCounts(NamedTuple):
    """By worker: the backups that it holds, their bytes, and the bytes of its results that have two copies to trust."""

    backups: Counter[Any]
    backup_bytes: Counter[Any]
    protected_bytes: Counter[Any]
    # How many of its results cannot be computed again, and have found no place for a backup.
    lacking_backup: Counter[Any]


class Backups:
    """`consider` each new result, and `review` now and then. While nothing changes, a review visits no result."""

    def __init__(self, replicator: Replicator) -> None:
        self._replicator, self._cluster = replicator, replicator.cluster
        # The worker that has each task's backup, and the source and the recipient of each new one that is on its way.
        self.holders: dict[Any, Any] = {}
        self.moves: dict[Any, tuple[Any, Any]] = {}
        # The precious results, wherever they are now, with the worth of each, and those that the next review visits.
        self.precious: dict[Any, float] = {}
        self._due: dict[Any, float] = {}
        # The most that any worker's listing asks for.
        self._copies = Results.NONE
        # What the workers and their memory were like when all results were last visited, and when that was.
        self._workers_then: object = None
        self._memory_then: object = None
        self._visited_at = -math.inf
        # The workers whose results have yet to be considered.
        self._unexamined: list[Any] = []
        # The last count, the workers' state and the time then, and whether backups have come or gone since.
        self._counts = BackupCounts(Counter(), Counter(), Counter(), Counter())
        self._counted: tuple[object, float] = None, 0.0
        self._is_count_stale = False

    def inherit(self, holders: dict[Any, Any]) -> None:
        """Goes on with the backups of the probe before this one."""
        self.holders.update(holders)
        self.precious.update({task: self._replicator.worth(task) for task in holders if self._cluster.holders(task)})

    def clear(self) -> None:
        for each in (self.precious, self._due, self.holders, self.moves):
            each.clear()
        self._copies, self._unexamined, self._counted = Results.NONE, [], (None, 0.0)

    def list_workers(self, sites: Mapping[str, Sequence[Any]]) -> None:
        """Passes the autoscaler's word on to the replicator, and finds the results that this makes precious."""
        exposed, workers = self._replicator.list_workers(sites), self._cluster.workers().values()
        before = self._copies
        self._copies = max((self._replicator.listing(each).copies for each in workers), default=Results.NONE)
        # A result may move to any worker, so each is judged by the most that any of them asks for.
        self._unexamined += workers if self._copies > before else exposed

    def consider(self, tasks: Iterable[Any], measured: float | None = None) -> None:
        for task in tasks:
            seconds = self._cluster.seconds_to_recompute(task, measured)
            is_wanted = _grade(seconds) <= self._copies and is_precious(seconds, task.nbytes)
            if is_wanted and not self._cluster.is_actor(task):
                self.precious[task] = self._due[task] = seconds / max(task.nbytes, 1)

    def forget(self, task: Any) -> None:
        """For a result that has been released."""
        if self.precious.pop(task, None) is not None:
            self._due.pop(task, None)
            self.moves.pop(task, None)
            if holder := self.holders.pop(task, None):
                self._counts.backups[holder] -= 1
                self._counts.backup_bytes[holder] -= task.nbytes
            self._is_count_stale = True

    def precious_on(self, workers: Sequence[Any]) -> list[Any]:
        results = (self._cluster.results(each) for each in workers if self.precious)
        return [task for each in results for task in each if task in self.precious]

    def review(self) -> Iterator[None]:
        """Orders the copies and the drops that are due. It yields between slices, so that the scheduler can run."""
        while self._unexamined:
            for results in _slices(list(self._cluster.results(self._unexamined.pop()))):
                self.consider(filter(self._cluster.holders, results))
                yield
        self.finish_moves()
        to_shed: set[Any] = set()
        if self.precious and self._is_time_to_visit_all():
            self.precious = {task: worth for task, worth in self.precious.items() if self._cluster.holders(task)}
            yield
            self.forget_spent()
            yield
            self._due, to_shed = dict(self.precious), self._to_shed()
        if not self._due:
            return
        tasks, self._due = sorted(self._due, key=self._due.__getitem__, reverse=True), {}
        used_bytes = {each: self._cluster.used_bytes(each) for each in self._replicator.recipients()}
        for task, (_, recipient) in self.moves.items():
            if recipient in used_bytes:
                used_bytes[recipient] += task.nbytes + _BYTES_PER_KEY
        for some in _slices(tasks):
            self._place(some, used_bytes, to_shed)
            yield
        self._is_count_stale = True

    def finish_moves(self) -> None:
        """A move that is getting nowhere is forgotten, so that the next review can choose other workers for it."""
        before = len(self.moves)
        for task, (source, recipient) in list(self.moves.items()):
            if recipient in self._cluster.holders(task):
                del self.moves[task]
                old, self.holders[task] = self.holders.get(task), recipient
                if old is not recipient:
                    self._drop(task, old, must_remain=1 if self._is_enough_alone(recipient, task) else 2)
            elif not self._is_getting_there(task, source, recipient):
                del self.moves[task]
                self._due.update({task: self.precious[task]} if task in self.precious else {})
        self._is_count_stale |= len(self.moves) != before

    def forget_spent(self) -> None:
        """Once the original has gone, or is about to, the backup takes its place, and may need one itself."""
        for task, holder in list(self.holders.items()):
            is_there = task in self.precious and holder in self._cluster.holders(task)
            if not (is_there and self._exposed_originals(task, holder)):
                del self.holders[task]

    def copies_to_keep(self, task: Any) -> set[Any]:
        """Dask's memory manager asks at the moment of each drop, since workers come and go between two reviews."""
        if task not in self.precious:
            return set()
        backup, holders = self.holders.get(task), set(self._cluster.holders(task))
        if not (backup or any(self._needs_backup(each, task) for each in holders)):
            return set()
        sound = set(filter(self._is_sound, holders))
        originals = sound - {backup}
        if enough := {each for each in originals if self._is_enough_alone(each, task)}:
            return enough
        if task in self.moves or task in self._due or len(sound) < 2 or (backup and backup not in sound):
            return holders
        if backup is None:
            return self._stand_in_pair(task, sound)
        return {backup, max(originals, key=lambda each: (self._protection(backup, each, task), each.address))}

    def _stand_in_pair(self, task: Any, sound: set[Any]) -> set[Any]:
        """Until a review has chosen the backup, a second copy that is there already stays, if its worker has room."""
        by_address = sorted(sound, key=lambda each: each.address)
        if (second := next(filter(self._has_room, by_address), None)) is None:
            return set()
        first = max(by_address, key=lambda each: self._protection(each, second, task))
        return {first, second} if self._protection(first, second, task) > _USELESS else set()

    def counts(self) -> BackupCounts:
        """With many results, new backups are counted late. Until then they pass for ordinary results, which is safe."""
        workers, now, (workers_then, counted_at) = self._state_of_workers(), self._replicator.clock(), self._counted
        pause = _PAUSE_PER_RESULT * (len(self.precious) - _TASKS_PER_SLICE) / 2
        if workers != workers_then or (self._is_count_stale and now >= counted_at + pause):
            self._counts, self._counted, self._is_count_stale = self._count(), (workers, now), False
        return self._counts

    def _count(self) -> BackupCounts:
        counts = BackupCounts(Counter(), Counter(), Counter(), Counter())
        for task, worth in self.precious.items():
            holders, backup = self._cluster.holders(task), self.holders.get(task)
            if len(holders) > 1 and backup in holders:
                counts.backups[backup] += 1
                counts.backup_bytes[backup] += task.nbytes
                if any(self._protection(each, backup, task) >= _OTHER_POD for each in holders):
                    for each in holders:
                        counts.protected_bytes[each] += task.nbytes
            elif len(holders) == 1 and worth == math.inf and task not in self.moves and task not in self._due:
                counts.lacking_backup.update(each for each in holders if self._needs_backup(each, task))
        return counts

    def _state_of_workers(self) -> object:
        cluster, replicator = self._cluster, self._replicator
        workers = cluster.workers().values()
        health = ((replicator.rule_for(each), cluster.status(each), cluster.is_responsive(each)) for each in workers)
        return list(zip(workers, map(replicator.listing, workers), health))

    def _is_time_to_visit_all(self) -> bool:
        """A change among the workers may have cost backups, so that never waits."""
        cluster, now, workers = self._cluster, self._replicator.clock(), self._state_of_workers()
        memory = [
            cluster.used_bytes(each) // (_MEMORY_STEP * cluster.memory_limit(each))
            for each in cluster.workers().values()
        ]
        pause = _PAUSE_PER_RESULT * len(self.precious) + (_LONGEST_SKIP if memory == self._memory_then else 0)
        if workers == self._workers_then and now < self._visited_at + pause:
            return False
        self._workers_then, self._memory_then, self._visited_at = workers, memory, now
        return True

    def _place(self, tasks: Sequence[Any], used_bytes: dict[Any, int], to_shed: set[Any]) -> None:
        """Finds each result that needs one a backup, or a safer place for the one that it has."""
        cluster, replicator = self._cluster, self._replicator
        limits = self._likely_recipients(used_bytes)
        listings = set(map(replicator.listing, limits))
        batches: dict[tuple[Any, Any], list[Any]] = defaultdict(list)

        @functools.cache
        def best_to_be_had(there: Listing) -> int:
            return max((_protection(there, here) for here in listings), default=_USELESS)

        @functools.cache
        def slack(worker: Any) -> float:
            return _KILLED_ABOVE * cluster.memory_limit(worker) - cluster.used_bytes(worker)

        def best_recipient(task: Any, original: Any, source: Any) -> Any:
            share = replicator.listing(original).rule.fills_to
            headroom = {each: share * limit - used_bytes[each] for each, limit in limits.items()}
            roomy = (each for each in limits if headroom[each] > task.nbytes and cluster.may_take(each, task))
            at_its_peak = _COPIES_AT_RECIPIENT * task.nbytes
            able = (each for each in roomy if used_bytes[each] + at_its_peak < _KILLED_ABOVE * limits[each])

            def preference(worker: Any) -> tuple[float, ...]:
                # Among equally safe workers, one that already fetches from this source saves a transfer.
                return self._protection(original, worker, task), (source, worker) in batches, headroom[worker]

            return max(able, key=preference, default=None)

        for task in tasks:
            backup = self.holders.get(task)
            backup_may_stay = backup is not None and replicator.stays(backup) and task not in to_shed
            if task in self.moves or task not in self.precious:
                continue
            exposed = (each for each in self._exposed_originals(task, backup) if self._needs_backup(each, task))
            if (original := next(exposed, None)) is None:
                continue
            present = self._protection(original, backup, task) if backup_may_stay else _USELESS
            if present > _USELESS and present >= best_to_be_had(replicator.listing(original)):
                continue
            # If the original's worker does not answer, the old backup's may.
            if (source := next(filter(cluster.is_responsive, (original, *cluster.holders(task))), None)) is None:
                continue
            best = best_recipient(task, original, source) if _COPIES_AT_SOURCE * task.nbytes < slack(source) else None
            if best and self._protection(original, best, task) > present:
                used_bytes[best] += task.nbytes + _BYTES_PER_KEY
                self.moves[task] = source, best
                replicator.note_copies(original, [task])
                batches[source, best].append(task)
            elif backup and (task in to_shed or self._protection(original, backup, task) == _USELESS):
                self._drop(task, self.holders.pop(task), must_remain=1)
        for (source, recipient), batch in batches.items():
            cluster.request(batch, source, recipient)

    def _likely_recipients(self, used_bytes: dict[Any, int]) -> dict[Any, int]:
        """The emptiest few steady workers and the emptiest few others, each with its memory limit."""
        replicator, limit_of = self._replicator, self._cluster.memory_limit

        def listed_then_emptiest(worker: Any) -> tuple[bool, float]:
            return replicator.listing(worker).rule is UNLISTED, used_bytes[worker] - SPOT.fills_to * limit_of(worker)

        ranked = sorted(used_bytes, key=listed_then_emptiest)
        steady = [each for each in ranked if replicator.is_steady(each)][:_RECIPIENTS_CONSIDERED]
        others = [each for each in ranked if not replicator.is_steady(each)][:_RECIPIENTS_CONSIDERED]
        return {each: limit_of(each) for each in steady + others}

    def _to_shed(self) -> set[Any]:
        """The tasks whose backup takes memory that its holder needs. The least precious go first."""
        cluster, by_holder = self._cluster, defaultdict(list)
        for task, holder in self.holders.items():
            by_holder[holder].append(task)
        to_shed = set()
        for holder, tasks in by_holder.items():
            excess = cluster.used_bytes(holder) - _SHEDS_ABOVE * cluster.memory_limit(holder)
            if cluster.status(holder) == PAUSED:
                excess = math.inf
            for task in sorted(tasks, key=lambda task: self.precious.get(task, 0)) if excess > 0 else ():
                if excess > 0:
                    excess -= task.nbytes
                    to_shed.add(task)
        return to_shed

    def _drop(self, task: Any, holder: Any, must_remain: int) -> None:
        """The copy stays if too few sound ones would be left."""
        holders = self._cluster.holders(task)
        if holder in holders and sum(self._is_sound(each) for each in holders if each is not holder) >= must_remain:
            self._cluster.drop(task, holder)
            self._counted = None, 0.0

    def _needs_backup(self, holder: Any, task: Any) -> bool:
        """Whether the holder's row asks for a second copy of this precious result."""
        return _grade(self.precious.get(task, 0)) <= self._replicator.listing(holder).copies

    def _is_enough_alone(self, holder: Any, task: Any) -> bool:
        return self._replicator.is_steady(holder) and not self._needs_backup(holder, task)

    def _exposed_originals(self, task: Any, backup: Any) -> list[Any]:
        """The result's other holders that stay, or none if one of them is enough by itself."""
        staying = [each for each in self._cluster.holders(task) if each is not backup and self._replicator.stays(each)]
        return [] if any(self._is_enough_alone(each, task) for each in staying) else staying

    def _is_getting_there(self, task: Any, source: Any, recipient: Any) -> bool:
        both_answer = self._is_sound(recipient) and self._cluster.is_responsive(source)
        return both_answer and self._cluster.is_under_way(task, source, recipient)

    def _is_sound(self, worker: Any) -> bool:
        return self._replicator.stays(worker) and self._cluster.is_responsive(worker)

    def _has_room(self, worker: Any) -> bool:
        return self._cluster.used_bytes(worker) < SPOT.fills_to * self._cluster.memory_limit(worker)

    def _protection(self, original: Any, worker: Any, task: Any) -> int:
        """A copy in the same pod outlives only a killed process, so it is made only of what is irreplaceable."""
        level = _protection(self._replicator.listing(original), self._replicator.listing(worker))
        is_useless = worker is original or (level == _SAME_POD and self.precious.get(task) != math.inf)
        return _USELESS if is_useless else level


def _protection(original: Listing, backup: Listing) -> int:
    if backup.rule is UNLISTED:
        return _ON_UNLISTED
    if backup.pod == original.pod:
        return _SAME_POD
    if backup.rule is STEADY:
        return _ON_STEADY_ELSEWHERE if backup.node != original.node else _ON_STEADY
    return _OTHER_NODE if backup.node != original.node else _OTHER_POD


def _slices(tasks: list[Any]) -> Iterator[list[Any]]:
    return (tasks[start : start + _TASKS_PER_SLICE] for start in range(0, len(tasks), _TASKS_PER_SLICE))


def _grade(seconds_to_recompute: float) -> Results:
    """For a precious result. Its worth is infinite if its time is, and so may stand in for that."""
    return Results.IRREPLACEABLE if seconds_to_recompute == math.inf else Results.PRECIOUS
