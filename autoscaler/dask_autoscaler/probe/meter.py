"""The usage meter: each worker's time in tasks, and the finished work in batches."""

from __future__ import annotations

import copy
import time
from collections import deque
from collections.abc import Container
from typing import Any

from .needs import BARRIER
from .tally import Cohort, short_hash

MOST_BATCHES = 500
MOST_PARENTS = 8
WORKERS_SAMPLED = 8
_BATCH_SECONDS = 1.0
_JUST_STARTED = 300.0


class _BatchCounter:
    """Tasks that entered one cohort at about one time. Tasks are assumed to leave a cohort in the order of entry."""

    def __init__(self, cohort: Cohort, since: float, now: float) -> None:
        self.cohort, self.since, self.opened, self.until = cohort, since, now, now
        self.expected = cohort.prefix.duration_average
        self.entered = self.left = self.computed = self.timed = self.widest = 0
        self.seconds = self.longest = 0.0
        self.workers: deque[str] = deque(maxlen=WORKERS_SAMPLED)

    def split_off_finished(self) -> _BatchCounter:
        finished = copy.copy(self)
        self.computed = self.timed = 0
        self.seconds = self.longest = 0.0
        return finished


class Meter:
    """Its counts only rise, and a reader tells one meter from the next by `started`."""

    def __init__(self, scheduler: Any, inherited: dict[str, Any] | None, is_first: bool) -> None:
        """Goes on from the `inherited` reading of another probe's meter, so that readers notice no change."""
        self._scheduler, self._started, self._last_transfer = scheduler, time.time(), 0.0
        self._task_seconds: dict[str, float] = {}
        self._open: dict[Any, deque[_BatchCounter]] = {}
        self._ended: deque[_BatchCounter] = deque(maxlen=MOST_BATCHES)
        # For each batch that readers can have: its task group and level, its row, and its last few workers.
        self._numbered: deque[tuple[Any, list[Any], list[str]]] = deque(maxlen=MOST_BATCHES)
        if inherited:
            self._started, self._task_seconds = inherited["started"], inherited["task_seconds"]
            self._numbered.extend(((None, None), row, workers) for row, workers in inherited["batches"])
        elif is_first and self._started < scheduler.time_started + _JUST_STARTED:
            # A short job's first tasks can end before the probe is installed. Dask has their sum, but not by worker.
            earlier = sum(prefix.all_durations.get("compute", 0) for prefix in scheduler.task_prefixes.values())
            self._task_seconds = dict.fromkeys(scheduler.workers, earlier / max(len(scheduler.workers), 1))

    def moved(
        self, before: Cohort | None, after: Cohort | None, now: float, seconds: float | None = None, by: str = ""
    ) -> None:
        """Call this after a transition. For a task that has just been computed, give its `seconds` and its worker."""
        if seconds is not None:
            self._task_seconds[by] = self._task_seconds.get(by, 0) + seconds
        if before is not after:
            since = now
            if before and (batches := self._open.get(before.key)):
                submitted = self._leave(before, batches, seconds, by, now)
                since = submitted if after else now
            if after:
                self._enter(after, since, now)
        if after and (batches := self._open.get(after.key)):
            counts = after.counts
            if (runnable := counts["queued"] + counts["no-worker"] + counts["processing"]) > batches[0].widest:
                batches[0].widest = runnable

    def forget_workers_but(self, remembered: Container[str]) -> None:
        self._task_seconds = {worker: each for worker, each in self._task_seconds.items() if worker in remembered}

    def drop_open_batches(self) -> None:
        self._open.clear()

    def hand_over(self) -> dict[str, Any]:
        """A full reading for another probe to go on from. It includes the finished tasks of the open batches."""
        for batches in self._open.values():
            self._ended.extend(batch.split_off_finished() for batch in batches if batch.computed)
        return self.read(None)

    def read(self, seen: Any) -> dict[str, Any]:
        """`seen` is the `started` and the last batch number of the reader's previous reading, if it has one."""
        now = time.time()
        self._number_ended(now)
        last_seen = seen[1] if seen and seen[0] == self._started else 0
        return {
            "started": self._started,
            "time": now,
            "last_transfer": self._find_last_transfer(),
            "task_seconds": dict(self._task_seconds),
            "batches": [[row, workers] for _, row, workers in self._numbered if row[0] > last_seen],
        }

    def _find_last_transfer(self) -> float:
        """When a client last gathered or scattered data, which Dask does not count against being idle.

        Dask's own log of events has those from before the probe was installed, too.
        """
        for moment, event in reversed(self._scheduler.get_events("all")):
            if moment <= self._last_transfer:
                break
            if isinstance(event, dict) and event.get("action") in ("gather", "scatter"):
                self._last_transfer = moment
        return self._last_transfer

    def _enter(self, cohort: Cohort, since: float, now: float) -> None:
        if (batches := self._open.get(cohort.key)) is None:
            if len(self._open) >= 2 * MOST_BATCHES:
                return
            batches = self._open[cohort.key] = deque()
        # Batches get longer as they pile up, so that a stream which outruns the workers makes few.
        if not batches or now > batches[-1].opened + _BATCH_SECONDS * len(batches):
            if batches and batches[0].left == batches[0].entered:
                self._ended.append(batches.popleft())
            batches.append(_BatchCounter(cohort, since, now))
        batches[-1].entered += 1

    def _leave(
        self, cohort: Cohort, batches: deque[_BatchCounter], seconds: float | None, worker: str, now: float
    ) -> float:
        batch = batches[0]
        batch.left += batch.left < batch.entered
        if now > batch.until:  # tasks are not always counted in the order in which they ended
            batch.until = now
        if seconds is not None:
            batch.computed += 1
            batch.workers.append(worker)
            if now - seconds > cohort.held_until:
                batch.timed += 1
                batch.seconds += seconds
                if seconds > batch.longest:
                    batch.longest = seconds
        if batch.left == batch.entered and len(batches) > 1:
            self._ended.append(batches.popleft())
            # Its tasks may all start and end before the next count, which would never show them runnable.
            batches[0].widest = sum(cohort.counts.values()) - cohort.counts["waiting"]
        return batch.since

    def _number_ended(self, now: float) -> None:
        for key, batches in list(self._open.items()):
            if batches[0].left == batches[0].entered and now > batches[0].opened + _BATCH_SECONDS:
                self._ended.append(self._open.pop(key)[0])
        ended = sorted((each for each in self._ended if each.computed), key=lambda each: each.until)
        self._ended.clear()
        last_active = {each.cohort.name: each.until for each in ended} | {key[0]: now for key in self._open}
        latest = {stage: row[0] for stage, row, _ in self._numbered}
        last_number = self._numbered[-1][1][0] if self._numbered else 0
        for number, batch in enumerate(ended, last_number + 1):
            stage = batch.cohort.name, batch.cohort.level
            self._numbered.append((stage, _row(batch, number, latest, last_active), list(batch.workers)))
            latest[stage] = number


def _row(batch: _BatchCounter, number: int, latest: dict[Any, int], last_active: dict[Any, float]) -> list[Any]:
    """The fields of a `Batch`, in their order. `latest` has the last batch number of each group and level."""
    cohort, name = batch.cohort, batch.cohort.name
    parents = {each.name for each in cohort.group.dependencies} if name else set()
    after = [
        earlier
        for (parent, level), earlier in latest.items()
        if parent in parents and (parent != name or level == cohort.level - 1)
    ]
    # A batch that waits only for its parents can run all at once. In a chain, or while a parent group is still at work,
    # its tasks also wait for others, so the width is the most that were seen runnable together.
    looped = cohort.may_hold_a_chain or any(last_active.get(each, 0) > batch.until for each in parents - {name})
    return [
        number,
        batch.since,
        batch.until,
        batch.computed,
        batch.seconds / max(batch.timed, 1) * batch.computed,
        batch.longest,
        max(batch.widest, 1) if looped or not after else batch.computed,
        float(batch.expected),
        cohort.function,
        short_hash(name),
        sorted(after)[-MOST_PARENTS:],
        str(name).startswith(BARRIER),
    ]
