"""Keeps a usage record within its size limit, by merging older rows, and dropping the detail after a week."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from dask_autoscaler.model.resize import Resize
from dask_autoscaler.model.work import SEVERAL_FUNCTIONS, Batch
from dask_autoscaler.usage.record import Period, Record, total

Row = TypeVar("Row")

KEPT_SECONDS = 7 * 86400
# Pairs of a maximum age and the length of the periods up to that age. Each length divides the next.
RESOLUTIONS = ((3600, 10), (6 * 3600, 60), (86400, 600), (KEPT_SECONDS, 3600), (math.inf, 86400))
FINEST = RESOLUTIONS[0][1]
# The size limit of each list in bytes of JSON, 180 kB together.
_PERIODS_BYTES, _RESIZES_BYTES, _BATCHES_BYTES, _SETUPS_BYTES = 75_000, 45_000, 50_000, 10_000
_MOST_COMPANIONS = 50


def aged(record: Record, retention: float = 0) -> Record:
    """What the cost follows from is kept for `retention`, if that is more than the week."""
    horizon, cost_horizon = record.until - KEPT_SECONDS, record.until - max(KEPT_SECONDS, retention)
    periods = _coarsened([each for each in record.periods if each.until > cost_horizon], record.until)
    # The last setup from before the horizon is kept, because it still applied after it.
    superseded = max(sum(each.since <= cost_horizon for each in record.setups) - 1, 0)
    return replace(
        record,
        periods=_fitted(periods, _PERIODS_BYTES, _thin_periods),
        resizes=_fitted([each for each in record.resizes if each.time > horizon], _RESIZES_BYTES, _thin_resizes),
        batches=_fitted([each for each in record.batches if each.until > horizon], _BATCHES_BYTES, _thin_batches),
        setups=_fitted(record.setups[superseded:], _SETUPS_BYTES, lambda setups: setups[1:]),
        companions=tuple(each for each in record.companions if each.until > cost_horizon)[-_MOST_COMPANIONS:],
    )


def _fitted(rows: Sequence[Row], limit: int, thin: Callable[[Sequence[Row]], Sequence[Row]]) -> tuple[Row, ...]:
    while len(msgspec.json.encode(rows)) > limit:
        rows = thin(rows) if len(rows) > 2 else rows[1:]
    return tuple(rows)


def _coarsened(periods: Sequence[Period], now: float) -> list[Period]:
    def bucket(period: Period) -> tuple[int, float]:
        length = next(length for age, length in RESOLUTIONS if now - period.since < age)
        return length, period.since // length

    return [_one_period(list(run)) for _, run in groupby(periods, bucket)]


def _older_half_merged(
    rows: Sequence[Row], merge: Callable[[Sequence[Row]], Row], span: Callable[[Row, Row], float]
) -> list[Row]:
    """Pair up the older half of the rows, and merge the pairs whose time span is at most the median.

    Merging every pair would, over many calls, collapse the oldest rows into a single one.
    """
    pairs = list(zip(rows[: len(rows) // 2 + 1 : 2], rows[1::2], strict=False))
    median_span = sorted(span(*pair) for pair in pairs)[len(pairs) // 2]
    merged = (row for pair in pairs for row in ([merge(pair)] if span(*pair) <= median_span else pair))
    return [*merged, *rows[2 * len(pairs) :]]


def _one_period(periods: Sequence[Period]) -> Period:
    if len(periods) == 1:
        return periods[0]
    return Period(periods[0].since, periods[-1].until, total(each.use for each in periods).rounded())


def _thin_periods(periods: Sequence[Period]) -> list[Period]:
    return _older_half_merged(periods, _one_period, lambda first, last: last.until - first.since)


def _thin_resizes(resizes: Sequence[Resize]) -> list[Resize]:
    """Drop the explanations of the older half. Merge rows only when those are already gone."""
    older, newer = resizes[: len(resizes) // 2], resizes[len(resizes) // 2 :]
    if any(each.why for each in older):
        return [*(replace(each, why="") for each in older), *newer]
    return _older_half_merged(resizes, _one_resize, lambda first, last: last.time - first.time)


def _one_resize(resizes: Sequence[Resize]) -> Resize:
    first, last = resizes
    reason = first.reason if first.reason == last.reason else "Several"
    return Resize(first.time, first.before, last.after, reason, "", first.changes + last.changes)


def _thin_batches(batches: Sequence[Batch]) -> list[Batch]:
    """Drop the dependencies within each submission of the older half. Merge submissions when that saves too little."""
    older, newer = batches[: len(batches) // 2], batches[len(batches) // 2 :]
    if len(flattened := list(_flattened(older))) < 0.8 * len(older):
        return [*flattened, *newer]
    return _older_half_merged(batches, _merged_submissions, lambda first, last: last.until - first.since)


def _flattened(batches: Sequence[Batch]) -> Iterator[Batch]:
    """One batch for each submission, with the width at which it takes as long as its stages would in sequence."""
    for _, run in groupby(sorted(batches, key=lambda each: each.since), lambda each: each.since // 1):
        parts = list(run)
        duration = sum(each.seconds / max(each.width, 1) for each in parts)
        yield replace(_summed(parts), width=max(round(sum(each.seconds for each in parts) / (duration or 1)), 1))


def _merged_submissions(batches: Sequence[Batch]) -> Batch:
    return replace(_summed(batches), rounds=sum(each.rounds for each in batches))


def _summed(batches: Sequence[Batch]) -> Batch:
    largest = max(batches, key=lambda each: each.seconds)
    is_one_function = all(each.function == largest.function for each in batches)
    return replace(
        largest,
        function=largest.function if is_one_function else SEVERAL_FUNCTIONS,
        since=min(each.since for each in batches),
        until=max(each.until for each in batches),
        tasks=min(sum(each.tasks for each in batches), 10**12),
        seconds=min(round(sum(each.seconds for each in batches), 3), 1e12),
        longest=max(each.longest for each in batches),
        after=(),
        is_shuffle_barrier=False,
    )
