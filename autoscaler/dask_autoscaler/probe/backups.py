"""The replicator's rule for workers that stay for now: which results have a backup, and where. See docs/spot.md.

A backup is moved by making the new copy first. Until that has arrived, every copy of the result stays.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from .replicator import PAUSED, SPOT, STEADY, UNLISTED, Replicator, Results

MOST_BACKUPS = 10_000
# A computed result is precious if it took this long, and a second more for each so many bytes.
LEAST_SECONDS, _BYTES_PER_SECOND = 1.0, 10e6
# A worker gives up backups above this share of its memory limit, which is where Dask begins to spill.
_SHEDS_ABOVE = 0.6
# A review is skipped while the workers look the same, with their memory rounded to this share of their limit. It is
# not skipped for longer than this, since a result that could not travel may be tried again.
_MEMORY_STEP, _LONGEST_SKIP = 0.05, 120.0
_TASKS_PER_SLICE = 500
_RECIPIENTS_CONSIDERED = 16
# How well a backup on some worker protects a result.
_ON_STEADY, _OTHER_NODE, _OTHER_POD, _ON_UNLISTED, _USELESS = 4, 3, 2, 1, 0


def is_precious(seconds_to_recompute: float, nbytes: int) -> bool:
    return seconds_to_recompute >= LEAST_SECONDS + nbytes / _BYTES_PER_SECOND


class BackupCounts(NamedTuple):
    """By worker: the backups that it holds, their bytes, and the bytes of its results that have two copies to trust."""

    backups: Counter[Any]
    backup_bytes: Counter[Any]
    protected_bytes: Counter[Any]


class Backups:
    """`consider` each new result, and `review` now and then. While nothing changes, a review visits no result."""

    def __init__(self, replicator: Replicator) -> None:
        self._replicator, self._cluster = replicator, replicator.cluster
        # The worker that has each task's backup, and the source and the recipient of each new one that is on its way.
        self.holders: dict[Any, Any] = {}
        self.moves: dict[Any, tuple[Any, Any]] = {}
        # The precious results, wherever they are now, with the worth of each.
        self._precious: dict[Any, float] = {}
        # Rises with each new precious result, and each move that ends.
        self._changes = 0
        self._reviewed: tuple[object, float] = None, 0.0
        self._counted: tuple[object, BackupCounts] | None = None

    def inherit(self, holders: dict[Any, Any]) -> None:
        """Goes on with the backups of the probe before this one."""
        self.holders.update(holders)
        self._precious.update({task: self._replicator.worth(task) for task in holders if self._cluster.holders(task)})

    def clear(self) -> None:
        for each in (self._precious, self.holders, self.moves):
            each.clear()
        self._changes += 1

    def consider(self, tasks: Iterable[Any], measured: float | None = None) -> None:
        for task in tasks:
            seconds = self._cluster.seconds_to_recompute(task, measured)
            if is_precious(seconds, task.nbytes) and not self._cluster.is_actor(task):
                self._precious[task] = seconds / max(task.nbytes, 1)
                self._changes += 1
        if len(self._precious) > 2 * MOST_BACKUPS:
            self._keep_most_precious()

    def precious_on(self, workers: Sequence[Any]) -> list[Any]:
        results = [self._cluster.results(each) for each in workers]
        return [task for task in self._precious if any(task in each for each in results)]

    def review(self) -> Iterator[None]:
        """Orders the copies and the drops that are due. It yields between slices, so that the scheduler can run."""
        state, now = self._state(), self._replicator.clock()
        if not self.moves and state == self._reviewed[0] and now < self._reviewed[1] + _LONGEST_SKIP:
            return
        self._keep_most_precious()
        self.finish_moves()
        self.forget_spent()
        tasks, to_shed = list(self._precious), self._to_shed()
        used_bytes = {each: self._cluster.used_bytes(each) for each in self._replicator.recipients()}
        for task, (_, recipient) in self.moves.items():
            if recipient in used_bytes:
                used_bytes[recipient] += task.nbytes
        for start in range(0, len(tasks), _TASKS_PER_SLICE):
            self._place(tasks[start : start + _TASKS_PER_SLICE], used_bytes, to_shed)
            yield
        self._reviewed, self._counted = (state, now), None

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
        self._changes += len(self.moves) != before

    def forget_spent(self) -> None:
        """Once the original has gone, or is about to, the backup takes its place, and may need one itself."""
        for task, holder in list(self.holders.items()):
            is_there = task in self._precious and holder in self._cluster.holders(task)
            if not (is_there and self._exposed_originals(task, holder)):
                del self.holders[task]

    def copies_to_keep(self, task: Any) -> set[Any]:
        """Dask's memory manager asks at the moment of each drop, since workers come and go between two reviews."""
        if task not in self._precious:
            return set()
        backup, holders = self.holders.get(task), set(self._cluster.holders(task))
        if not (backup or any(self._needs_backup(each, task) for each in holders)):
            return set()
        sound = set(filter(self._is_sound, holders))
        originals = sound - {backup}
        if enough := {each for each in originals if self._is_enough_alone(each, task)}:
            return enough
        if task in self.moves or len(sound) < 2 or (backup and backup not in sound):
            return holders
        if backup is None:
            return set()
        return {backup, max(originals, key=lambda each: (self._protection(backup, each), each.address))}

    def counts(self) -> BackupCounts:
        state = self._state()
        if self._counted is None or self._counted[0] != state:
            self._counted = state, self._count()
        return self._counted[1]

    def _count(self) -> BackupCounts:
        counts = BackupCounts(Counter(), Counter(), Counter())
        for task, holder in self.holders.items():
            holders = self._cluster.holders(task)
            if holder in holders and len(holders) > 1:
                counts.backups[holder] += 1
                counts.backup_bytes[holder] += task.nbytes
                for each in holders if self._replicator.listing(holder).rule is not UNLISTED else ():
                    counts.protected_bytes[each] += task.nbytes
        return counts

    def _state(self) -> object:
        """All that a review goes by, in a form that takes no visit to any result."""
        cluster, replicator = self._cluster, self._replicator

        def state_of(worker: Any) -> object:
            fullness = cluster.used_bytes(worker) // (_MEMORY_STEP * cluster.memory_limit(worker))
            health = replicator.rule_for(worker), cluster.status(worker), cluster.is_responsive(worker)
            contents = len(cluster.results(worker)), cluster.held_bytes(worker), fullness
            return worker.address, replicator.listing(worker), health, contents

        return self._changes, list(map(state_of, cluster.workers().values()))

    def _keep_most_precious(self) -> None:
        in_memory = [each for each in self._precious.items() if self._cluster.holders(each[0])]
        self._precious = dict(sorted(in_memory, key=lambda each: each[1], reverse=True)[:MOST_BACKUPS])

    def _place(self, tasks: Sequence[Any], used_bytes: dict[Any, int], to_shed: set[Any]) -> None:
        """Finds each result that needs one a backup, or a safer place for the one that it has."""
        cluster, replicator = self._cluster, self._replicator
        limits = self._likely_recipients(used_bytes)
        best_to_be_had = _ON_STEADY if any(map(replicator.is_steady, limits)) else _OTHER_NODE
        batches: dict[tuple[Any, Any], list[Any]] = defaultdict(list)

        def best_recipient(task: Any, original: Any, source: Any) -> Any:
            share = replicator.listing(original).rule.fills_to
            headroom = {each: share * limit - used_bytes[each] for each, limit in limits.items()}
            able = (each for each in limits if headroom[each] >= task.nbytes and cluster.may_take(each, task))

            def preference(worker: Any) -> tuple[float, ...]:
                # Among equally safe workers, one that already fetches from this source saves a transfer.
                return self._protection(original, worker), (source, worker) in batches, headroom[worker]

            return max(able, key=preference, default=None)

        for task in tasks:
            backup = self.holders.get(task)
            backup_may_stay = backup is not None and replicator.stays(backup) and task not in to_shed
            if task in self.moves or (backup_may_stay and replicator.is_steady(backup)):
                continue
            exposed = (each for each in self._exposed_originals(task, backup) if self._needs_backup(each, task))
            if (original := next(exposed, None)) is None:
                continue
            present = self._protection(original, backup) if backup_may_stay else _USELESS
            if present >= best_to_be_had:
                continue
            # If the original's worker does not answer, the old backup's may.
            if (source := next(filter(cluster.is_responsive, (original, *cluster.holders(task))), None)) is None:
                continue
            best = best_recipient(task, original, source)
            if best and self._protection(original, best) > present:
                used_bytes[best] += task.nbytes
                self.moves[task] = source, best
                replicator.note_copies(original, [task])
                batches[source, best].append(task)
            elif backup and (task in to_shed or self._protection(original, backup) == _USELESS):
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
            for task in sorted(tasks, key=self._precious.__getitem__) if excess > 0 else ():
                if excess > 0:
                    excess -= task.nbytes
                    to_shed.add(task)
        return to_shed

    def _drop(self, task: Any, holder: Any, must_remain: int) -> None:
        """The copy stays if too few sound ones would be left."""
        holders = self._cluster.holders(task)
        if holder in holders and sum(self._is_sound(each) for each in holders if each is not holder) >= must_remain:
            self._cluster.drop(task, holder)

    def _needs_backup(self, holder: Any, task: Any) -> bool:
        """Whether the holder's row asks for a second copy of this precious result."""
        grade = Results.IRREPLACEABLE if self._precious.get(task) == math.inf else Results.PRECIOUS
        return grade <= self._replicator.listing(holder).rule.copies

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

    def _protection(self, original: Any, worker: Any) -> int:
        there, here = self._replicator.listing(original), self._replicator.listing(worker)
        if worker is original:
            return _USELESS
        if here.rule is not SPOT:
            return _ON_STEADY if here.rule is STEADY else _ON_UNLISTED
        return _OTHER_NODE if here.node != there.node else _OTHER_POD if here.pod != there.pod else _USELESS
