"""What the workers have done: the time in their tasks, the work in batches, and which of them died."""

from __future__ import annotations

import time
import zlib
from collections import deque
from typing import Any

from dask_autoscaler.scheduler.probe.tally import Cohort

MOST_BATCHES = 500
MOST_PARENTS = 8
WORKERS_SAMPLED = 8
_MOST_DEPARTED = 500
_BATCH_SECONDS = 1.0
_JUST_STARTED = 300.0
# How the scheduler learns that a worker is gone when nobody has asked it to go.
_UNASKED = ("handle-worker-cleanup", "nanny-close")


class _Batch:
    """Tasks that came into one cohort at about one time. Those that came first are taken to leave first."""

    def __init__(self, cohort: Cohort, since: float, now: float) -> None:
        self.cohort, self.since, self.opened, self.until = cohort, since, now, now
        self.expected = cohort.prefix.duration_average
        self.entered = self.left = self.computed = self.timed = self.widest = 0
        self.seconds = self.longest = 0.0
        self.workers: deque[str] = deque(maxlen=WORKERS_SAMPLED)


class Meter:
    """Its counts only rise. Each reading has the batches that the reader has yet to see."""

    def __init__(self, scheduler: Any) -> None:
        self._started = time.time()
        self._task_seconds: dict[str, float] = {}
        # A short job's first tasks can end before we are installed. Dask has their sum, though not by worker.
        if self._started < scheduler.time_started + _JUST_STARTED and not scheduler.dask_autoscaler_watches:
            earlier = sum(prefix.all_durations.get("compute", 0) for prefix in scheduler.task_prefixes.values())
            self._task_seconds = dict.fromkeys(scheduler.workers, earlier / max(len(scheduler.workers), 1))
        self._closing: set[str] = set()
        # Whether each died.
        self._departed: dict[str, bool] = {}
        self._open: dict[Any, deque[_Batch]] = {}
        self._ended: deque[_Batch] = deque(maxlen=MOST_BATCHES)
        self._numbered: deque[tuple[_Batch, list[Any]]] = deque(maxlen=MOST_BATCHES)
        self._number = 0

    def moved(self, before: Cohort | None, after: Cohort | None, seconds: float | None, worker: str) -> None:
        """After a task's transition. `seconds` is for one that has just been computed."""
        if seconds is not None:
            self._task_seconds[worker] = self._task_seconds.get(worker, 0) + seconds
        if before is not after:
            since = now = time.time()
            if before and before.key in self._open:
                submitted = self._leave(before, seconds, worker, now)
                since = submitted if after else now
            if after:
                self._enter(after, since, now)
        if after and after.key in self._open:
            batch = self._open[after.key][0]
            batch.widest = max(batch.widest, sum(after.counts.values()) - after.counts["waiting"])

    def closing(self, worker: str) -> None:
        self._closing.add(worker)

    def departed(self, worker: str, stimulus: str) -> None:
        self._departed[worker] = stimulus.startswith(_UNASKED) and worker not in self._closing
        self._closing.discard(worker)
        if len(self._departed) > _MOST_DEPARTED:
            oldest = next(iter(self._departed))
            del self._departed[oldest]
            self._task_seconds.pop(oldest, None)

    def interrupt(self) -> None:
        """Counting has stopped, so the open batches will never end."""
        self._open.clear()

    def read(self, seen: Any, runnable: int) -> dict[str, Any]:
        now = time.time()
        self._number_ended(now)
        last_seen = seen[1] if seen and seen[0] == self._started else 0
        return {
            "started": self._started,
            "time": now,
            "task_seconds": dict(self._task_seconds),
            "died": [worker for worker, died in self._departed.items() if died],
            "runnable": runnable,
            "batches": [[row, list(batch.workers)] for batch, row in self._numbered if row[0] > last_seen],
        }

    def _enter(self, cohort: Cohort, since: float, now: float) -> None:
        if cohort.key not in self._open and len(self._open) >= 2 * MOST_BATCHES:
            return
        batches = self._open.setdefault(cohort.key, deque())
        # Batches get longer as they pile up, so that a stream which outruns the workers makes few.
        if not batches or now > batches[-1].opened + _BATCH_SECONDS * len(batches):
            if batches and batches[0].left == batches[0].entered:
                self._ended.append(batches.popleft())
            batches.append(_Batch(cohort, since, now))
        batches[-1].entered += 1

    def _leave(self, cohort: Cohort, seconds: float | None, worker: str, now: float) -> float:
        batches = self._open[cohort.key]
        batch = batches[0]
        batch.left, batch.until = min(batch.left + 1, batch.entered), now
        if seconds is not None:
            batch.computed += 1
            batch.workers.append(worker)
            if now - seconds > cohort.held_until:
                batch.timed += 1
                batch.seconds, batch.longest = batch.seconds + seconds, max(batch.longest, seconds)
        if batch.left == batch.entered and len(batches) > 1:
            self._ended.append(batches.popleft())
        return batch.since

    def _number_ended(self, now: float) -> None:
        for key, batches in list(self._open.items()):
            if batches[0].left == batches[0].entered and now > batches[0].opened + _BATCH_SECONDS:
                self._ended.append(self._open.pop(key)[0])
        ended = sorted((each for each in self._ended if each.computed), key=lambda each: each.until)
        self._ended.clear()
        last_active = {each.cohort.key[0]: each.until for each in ended} | {key[0]: now for key in self._open}
        latest = {(batch.cohort.key[0], batch.cohort.level): row[0] for batch, row in self._numbered}
        for batch in ended:
            self._number += 1
            self._numbered.append((batch, _row(batch, self._number, latest, last_active)))
            latest[batch.cohort.key[0], batch.cohort.level] = self._number


def _row(batch: _Batch, number: int, latest: dict[Any, int], last_active: dict[Any, float]) -> list[Any]:
    """With the fields of `model.work.Batch`, in their order."""
    cohort, name = batch.cohort, batch.cohort.key[0]
    parents = {each.name for each in cohort.group.dependencies} if name else set()
    after = [
        earlier
        for (parent, level), earlier in latest.items()
        if parent in parents and (parent != name or level == cohort.level - 1)
    ]
    # Only other batches can stand in a batch's way, unless it is part of a loop. Then its width must tell.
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
        zlib.crc32(str(cohort.prefix.name).encode(errors="replace")) % 10_000,
        zlib.crc32(str(name).encode(errors="replace")) % 10_000,
        sorted(after)[-MOST_PARENTS:],
        str(name).startswith("shuffle-barrier"),
    ]
