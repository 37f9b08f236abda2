"""Keeps a record within its size, by making it coarser the older it is."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from dask_autoscaler.model.resize import Resize
from dask_autoscaler.model.work import Batch
from dask_autoscaler.usage.record import Period, Record, total

Row = TypeVar("Row")

KEPT_SECONDS = 7 * 86400
# Up to each age, how long a period is. Each length divides the next.
RESOLUTIONS = ((3600, 10), (6 * 3600, 60), (86400, 600), (KEPT_SECONDS, 3600))
FINEST = RESOLUTIONS[0][1]
# In bytes of JSON, 180 kB together.
_ROOM_FOR_PERIODS, _ROOM_FOR_RESIZES, _ROOM_FOR_BATCHES, _ROOM_FOR_SETUPS = 75_000, 45_000, 50_000, 10_000


def aged(record: Record) -> Record:
    horizon = record.until - KEPT_SECONDS
    periods = _coarsened([each for each in record.periods if each.until > horizon], record.until)
    superseded = max(sum(each.since <= horizon for each in record.setups) - 1, 0)
    return replace(
        record,
        periods=_fitted(periods, _ROOM_FOR_PERIODS, _thin_periods),
        resizes=_fitted([each for each in record.resizes if each.time > horizon], _ROOM_FOR_RESIZES, _thin_resizes),
        batches=_fitted([each for each in record.batches if each.until > horizon], _ROOM_FOR_BATCHES, _thin_batches),
        setups=_fitted(record.setups[superseded:], _ROOM_FOR_SETUPS, lambda setups: setups[1:]),
    )


def _fitted(rows: Sequence[Row], room: int, thin: Callable[[Sequence[Row]], Sequence[Row]]) -> tuple[Row, ...]:
    while len(msgspec.json.encode(rows)) > room:
        rows = thin(rows)
    return tuple(rows)


def _coarsened(periods: Sequence[Period], now: float) -> list[Period]:
    def slot(period: Period) -> tuple[int, float]:
        length = next((length for age, length in RESOLUTIONS if now - period.since < age), RESOLUTIONS[-1][1])
        return length, period.since // length

    return [_one_period(list(run)) for _, run in groupby(periods, slot)]


def _older_half_merged(
    rows: Sequence[Row], merge: Callable[[Sequence[Row]], Row], span: Callable[[Row, Row], float]
) -> list[Row]:
    """In pairs, and of those the closest in time, so that the oldest rows do not melt into one."""
    pairs = list(zip(rows[: len(rows) // 2 + 1 : 2], rows[1::2], strict=False))
    widest = sorted(span(*pair) for pair in pairs)[len(pairs) // 2]
    merged = (row for pair in pairs for row in ([merge(pair)] if span(*pair) <= widest else pair))
    return [*merged, *rows[2 * len(pairs) :]]


def _one_period(periods: Sequence[Period]) -> Period:
    if len(periods) == 1:
        return periods[0]
    return Period(periods[0].since, periods[-1].until, total(each.use for each in periods).rounded())


def _thin_periods(periods: Sequence[Period]) -> list[Period]:
    return _older_half_merged(periods, _one_period, lambda first, last: last.until - first.since)


def _thin_resizes(resizes: Sequence[Resize]) -> list[Resize]:
    """The older half lose their words first."""
    older, newer = resizes[: len(resizes) // 2], resizes[len(resizes) // 2 :]
    if any(each.why for each in older):
        return [*(replace(each, why="") for each in older), *newer]
    return _older_half_merged(resizes, _one_resize, lambda first, last: last.time - first.time)


def _one_resize(resizes: Sequence[Resize]) -> Resize:
    first, last = resizes
    reason = first.reason if first.reason == last.reason else "Several"
    return Resize(first.time, first.before, last.after, reason, "", first.changes + last.changes)


def _thin_batches(batches: Sequence[Batch]) -> list[Batch]:
    """The older half lose their graphs first."""
    older, newer = batches[: len(batches) // 2], batches[len(batches) // 2 :]
    if len(flattened := list(_flattened(older))) < 0.8 * len(older):
        return [*flattened, *newer]
    return _older_half_merged(batches, _as_rounds, lambda first, last: last.until - first.since)


def _flattened(batches: Sequence[Batch]) -> Iterator[Batch]:
    """One batch for each submission, as wide as gives the same least time."""
    for _, run in groupby(sorted(batches, key=lambda each: each.since), lambda each: each.since // 1):
        parts = list(run)
        least_time = sum(each.seconds / max(each.width, 1) for each in parts)
        yield replace(_summed(parts), width=max(round(sum(each.seconds for each in parts) / (least_time or 1)), 1))


def _as_rounds(batches: Sequence[Batch]) -> Batch:
    return replace(_summed(batches), rounds=sum(each.rounds for each in batches))


def _summed(batches: Sequence[Batch]) -> Batch:
    return replace(
        max(batches, key=lambda each: each.seconds),
        since=min(each.since for each in batches),
        until=max(each.until for each in batches),
        tasks=min(sum(each.tasks for each in batches), 10**12),
        seconds=min(round(sum(each.seconds for each in batches), 3), 1e12),
        longest=max(each.longest for each in batches),
        after=(),
        is_shuffle_barrier=False,
    )
