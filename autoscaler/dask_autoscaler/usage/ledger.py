"""Adds up what a group uses from moment to moment, into entries that are then added to its record."""

import math
from collections.abc import Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from dask_autoscaler.model.resize import Resize
from dask_autoscaler.model.shape import Shape
from dask_autoscaler.model.text import plain
from dask_autoscaler.model.work import Batch
from dask_autoscaler.usage.ageing import FINEST, KEPT_SECONDS, aged
from dask_autoscaler.usage.record import Period, Record, Setup, Use, total

# Of each list, while there is no pod and so no write.
_MOST_UNWRITTEN = 2000


class Opening(Struct, frozen=True):
    """What a new ledger found. It fills the gap since the record was last written."""

    time: float
    pods_created: Sequence[float]


class Entry(Struct, frozen=True):
    """The next stretch of a record. Adding it a second time changes nothing."""

    stretch: Record
    opening: Opening | None = None
    # The task-seconds that the group's workers had when this ledger first read the meter.
    found_metered: float | None = None


class Ledger:
    """What was last noted holds until the next note."""

    def __init__(self) -> None:
        self._rate, self._noted_at = Use(), math.nan
        self._opening: Opening | None = None
        self._found_metered: float | None = None
        self._setup: Setup | None = None
        self._latest = Record()
        self._periods: list[Period] = []
        self._resizes: list[Resize] = []
        self._setups: list[Setup] = []
        self._batches: list[Batch] = []

    @property
    def has_entry(self) -> bool:
        return bool(self._periods) or self._rate != Use()

    def note_use(self, rate: Use, task_seconds: float, pods_created: Sequence[float], now: float) -> Use:
        """Returns what has been used since the last note."""
        if math.isnan(self._noted_at):
            self._opening, self._noted_at = Opening(now, pods_created), now
        since, now = self._noted_at, max(now, self._noted_at)
        used = self._rate * (now - since) + Use(tasks=task_seconds)
        if used != Use():
            for period in _spread(used, since, now):
                self._add(period)
        self._rate, self._noted_at = rate, now
        self._latest = replace(self._latest, pods=len(pods_created))
        return used

    def note_meter(self, metered: float, batches: Sequence[Batch], is_first: bool) -> None:
        self._latest = replace(self._latest, metered=round(metered, 3))
        self._batches = [*self._batches, *batches][-_MOST_UNWRITTEN:] if batches else self._batches
        if is_first:
            self._found_metered = metered

    def note_setup(self, setup: Setup, shape: Shape, startup: float) -> None:
        memory = shape.memory and min(shape.memory * shape.processes, 2**62)
        self._latest = replace(self._latest, startup_seconds=round(startup, 1), threads=shape.slots({}), memory=memory)
        if not _same(setup, self._setup):
            self._setup, self._setups = setup, [*self._setups[-_MOST_UNWRITTEN:], setup]

    def note_resize(self, resize: Resize) -> None:
        kept = replace(resize, time=round(resize.time, 1), why=plain(resize.why, 300))
        self._resizes = [*self._resizes[-_MOST_UNWRITTEN:], kept]

    def take_entry(self) -> Entry:
        """All that has been noted since the last one."""
        stretch = replace(
            self._latest,
            until=self._noted_at,
            periods=tuple(map(_rounded, self._periods)),
            resizes=tuple(self._resizes),
            setups=tuple(self._setups),
            batches=tuple(self._batches),
        )
        entry = Entry(stretch, self._opening, self._found_metered)
        self._periods, self._resizes, self._setups, self._batches = [], [], [], []
        self._opening = self._found_metered = None
        return entry

    def _add(self, period: Period) -> None:
        if self._periods and (last := self._periods[-1]).since // FINEST == period.since // FINEST:
            self._periods[-1] = Period(last.since, period.until, last.use + period.use)
        else:
            self._periods.append(period)


def with_entry(record: Record, entry: Entry) -> Record:
    stretch = entry.stretch
    if stretch.until <= record.until:
        return record
    periods = [*map(_rounded, _gap(record, entry)), *stretch.periods]
    repeated = bool(record.setups and stretch.setups) and _same(record.setups[-1], stretch.setups[0])
    # A new ledger is told the scheduler's latest batches, whoever has recorded them.
    known = (
        {(each.number, each.tasks, each.function) for each in record.batches} if entry.found_metered is not None else ()
    )
    batches = (each for each in stretch.batches if (each.number, each.tasks, each.function) not in known)
    return aged(
        replace(
            stretch,
            totals=(record.totals + total(each.use for each in periods)).rounded(),
            periods=(*record.periods, *periods),
            resizes=record.resizes + stretch.resizes,
            setups=record.setups + stretch.setups[repeated:],
            batches=(*record.batches, *(each for each in batches if each.until > record.until - FINEST)),
        )
    )


def _gap(record: Record, entry: Entry) -> Iterator[Period]:
    """What is known of the time in which nobody kept the record: the pods that outlasted it, and their tasks."""
    opening, tasks = entry.opening, max((entry.found_metered or 0) - record.metered, 0)
    until = opening.time if opening else entry.stretch.periods[0].since if entry.stretch.periods else record.until
    # A creation time is rounded down to the second.
    starts = [max(each + 1, record.until, until - KEPT_SECONDS) for each in (opening.pods_created if opening else ())]
    starts = [each for each in starts if each < until]
    if starts or tasks:
        use = Use(unknown=sum(until - each for each in starts), tasks=tasks)
        yield from _spread(use, min(starts, default=until), until)


def _spread(use: Use, since: float, until: float) -> Iterator[Period]:
    """Evenly, over periods that cross no boundary of the finest grid; or of a coarser one, for a long time."""
    since = min(since, until - 0.01)
    length, start = FINEST if until - since < 3600 else 3600, since
    while start < until:
        end = min((start // length + 1) * length, until)
        yield Period(start, end, use * ((end - start) / (until - since)))
        start = end


def _rounded(period: Period) -> Period:
    since, until = round(period.since, 2), max(round(period.until, 2), round(period.since + 0.01, 2))
    return Period(
        int(since) if since % 1 == 0 else since, int(until) if until % 1 == 0 else until, period.use.rounded()
    )


def _same(setup: Setup, other: Setup | None) -> bool:
    return other is not None and replace(setup, since=other.since) == other
