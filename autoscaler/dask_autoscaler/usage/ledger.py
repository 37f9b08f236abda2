"""Accumulates a group's usage in memory, as entries that are later appended to its stored record."""

import math
from collections.abc import Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from dask_autoscaler.events import Resize
from dask_autoscaler.scheduler.snapshot import Batch
from dask_autoscaler.sizing.profile import WorkloadProfile
from dask_autoscaler.sizing.shape import Shape
from dask_autoscaler.text import plain
from dask_autoscaler.usage.record import (
    FINEST_PERIOD,
    KEPT_SECONDS,
    Companion,
    Period,
    Record,
    Setup,
    Use,
    aged,
    compact,
    total,
)

# A group with no pods is never written, so each list of unwritten rows needs a bound.
_MOST_UNWRITTEN = 2000


class LedgerStart(Struct, frozen=True):
    """When a ledger began, and the creation times of the pods that it found. Used to account for operator downtime."""

    time: float
    pods_created: Sequence[float]


class LedgerEntry(Struct, frozen=True):
    """The usage since the last entry. Appending it twice changes nothing, so a write can safely be retried."""

    addition: Record
    start: LedgerStart | None = None
    # The task-seconds of the group's workers when this ledger first read the probe's meter.
    first_metered: float | None = None


class Ledger:
    """One group's usage that is not yet in an entry. The rate given to `note_use` applies until the next call."""

    def __init__(self) -> None:
        self._rate, self._noted_at = Use(), math.nan
        self._start: LedgerStart | None = None
        self._first_metered: float | None = None
        self._setup: Setup | None = None
        self._latest = Record()
        self._periods: list[Period] = []
        self._resizes: list[Resize] = []
        self._setups: list[Setup] = []
        self._batches: list[Batch] = []
        self._companions: dict[tuple[str, float], Companion] = {}

    @property
    def has_companions(self) -> bool:
        return bool(self._companions)

    @property
    def has_entry(self) -> bool:
        return bool(self._periods) or self._rate != Use()

    def note_use(self, rate: Use, counted: Use, pods_created: Sequence[float], now: float) -> Use:
        """Set the current usage per second, and return the usage since the previous call, with `counted` added."""
        if math.isnan(self._noted_at):
            self._start, self._noted_at = LedgerStart(now, pods_created), now
        since, now = self._noted_at, max(now, self._noted_at)
        used = self._rate * (now - since) + counted
        if used != Use():
            for period in _spread(used, since, now):
                self._add(period)
        self._rate, self._noted_at = rate, now
        self._latest = replace(self._latest, pods=len(pods_created))
        return used

    def note_incident(self, incident: Use) -> None:
        if not math.isnan(self._noted_at):
            self._add(Period(self._noted_at - 0.01, self._noted_at, incident))

    def note_peaks(self, memory: int, cpu: float) -> None:
        memory, cpu = min(max(self._latest.peak_memory, memory), 2**62), max(self._latest.peak_cpu, round(cpu, 2))
        self._latest = replace(self._latest, peak_memory=memory, peak_cpu=cpu)

    def note_learnt(self, learnt: WorkloadProfile) -> None:
        self._latest = replace(self._latest, learnt=learnt)

    def note_companion(self, companion: Companion) -> None:
        self._companions[companion.component, companion.since] = companion

    def note_meter(self, metered: float, batches: Sequence[Batch], is_first: bool) -> None:
        self._latest = replace(self._latest, metered=round(metered, 3))
        if batches:
            self._batches = [*self._batches, *batches][-_MOST_UNWRITTEN:]
        if is_first:
            self._first_metered = metered

    def note_setup(self, setup: Setup, shape: Shape, startup: float) -> None:
        memory = shape.memory and min(shape.memory * shape.processes, 2**62)
        self._latest = replace(self._latest, startup_seconds=round(startup, 1), threads=shape.slots({}), memory=memory)
        if not _same_setup(setup, self._setup):
            self._setup, self._setups = setup, [*self._setups[-_MOST_UNWRITTEN:], setup]

    def note_resize(self, resize: Resize) -> None:
        kept = replace(resize, time=round(resize.time, 1), why=plain(resize.why, 300))
        self._resizes = [*self._resizes[-_MOST_UNWRITTEN:], kept]

    def take_entry(self) -> LedgerEntry:
        """Return all that has been noted since the previous entry, and forget it."""
        addition = replace(
            self._latest,
            until=self._noted_at,
            periods=tuple(map(_rounded, self._periods)),
            resizes=tuple(self._resizes),
            setups=tuple(self._setups),
            batches=tuple(self._batches),
            companions=tuple(self._companions.values()),
        )
        entry = LedgerEntry(addition, self._start, self._first_metered)
        self._periods, self._resizes, self._setups, self._batches = [], [], [], []
        self._start, self._first_metered, self._companions = None, None, {}
        return entry

    def _add(self, period: Period) -> None:
        if self._periods and (last := self._periods[-1]).since // FINEST_PERIOD == period.since // FINEST_PERIOD:
            self._periods[-1] = Period(last.since, period.until, last.use + period.use)
        else:
            self._periods.append(period)


def with_entry(record: Record, entry: LedgerEntry, retention: float = 0) -> Record:
    """The record with the entry appended, unless it has that entry already."""
    addition = entry.addition
    if addition.until <= record.until:
        return record
    periods = [*map(_rounded, _downtime(record, entry)), *addition.periods]
    setups = addition.setups
    if record.setups and setups and _same_setup(record.setups[-1], setups[0]):
        setups = setups[1:]
    batches = [batch for batch in addition.batches if batch.until > record.until - FINEST_PERIOD]
    if entry.first_metered is not None:
        # A first reading of the meter has all the scheduler's recent batches, even those recorded before a restart.
        recorded = {(batch.number, batch.tasks, batch.function) for batch in record.batches}
        batches = [batch for batch in batches if (batch.number, batch.tasks, batch.function) not in recorded]
    all_companions = (*record.companions, *addition.companions)
    companions = {(pod.component, pod.since): pod for pod in all_companions}  # the later row of a pod wins
    return aged(
        replace(
            addition,
            totals=(record.totals + total(period.use for period in periods)).rounded(),
            periods=(*record.periods, *periods),
            resizes=record.resizes + addition.resizes,
            setups=record.setups + setups,
            batches=(*record.batches, *batches),
            companions=tuple(companions.values()),
            peak_memory=max(record.peak_memory, addition.peak_memory),
            peak_cpu=max(record.peak_cpu, addition.peak_cpu),
        ),
        retention,
    )


def _downtime(record: Record, entry: LedgerEntry) -> Iterator[Period]:
    """The usage between the record's end and the entry's start, as far as the surviving pods and the meter show it."""
    tasks = max((entry.first_metered or 0) - record.metered, 0)
    if entry.start:
        until, created = entry.start.time, entry.start.pods_created
    else:
        until, created = entry.addition.periods[0].since if entry.addition.periods else record.until, ()
    # Creation times are rounded down to the second, so a pod is only certain to have existed one second later.
    earliest = max(record.until, until - KEPT_SECONDS)
    starts = [start for created_at in created if (start := max(created_at + 1, earliest)) < until]
    if starts or tasks:
        use = Use(unknown=sum(until - start for start in starts), tasks=tasks)
        yield from _spread(use, min(starts, default=until), until)


def _spread(use: Use, since: float, until: float) -> Iterator[Period]:
    """Divide `use` evenly into periods aligned to the finest resolution, or to hours if it spans an hour or more."""
    since = min(since, until - 0.01)
    length, start = FINEST_PERIOD if until - since < 3600 else 3600, since
    while start < until:
        end = min((start // length + 1) * length, until)
        yield Period(start, end, use * ((end - start) / (until - since)))
        start = end


def _rounded(period: Period) -> Period:
    until = max(round(period.until, 2), round(period.since + 0.01, 2))
    return Period(compact(period.since), compact(until), period.use.rounded())


def _same_setup(setup: Setup, other: Setup | None) -> bool:
    return other is not None and replace(setup, since=other.since) == other
