"""A group's usage record, and how it is made coarser with age to stay within its size limit.

The record is stored, and every later release must read its format: only add to it.
"""

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import astuple, replace

from dask_autoscaler.events import Resize
from dask_autoscaler.kube.objects import Json, Model
from dask_autoscaler.scheduler.snapshot import SEVERAL_FUNCTIONS, Batch
from dask_autoscaler.sizing.profile import WorkloadProfile
from dask_autoscaler.units import Amount, Count, Name, Time

FORMAT = 1
# The states that pod time is divided into. `unknown` is while the operator is down or the scheduler does not answer.
STATES = ("starting", "busy", "idle", "held", "draining", "restarting", "unknown")
INCIDENTS = ("deaths", "out_of_memory", "preemptions", "fallbacks", "tasks_redone", "results_lost", "memory_failures")
MOST_LABELS = 30

Labels = Annotated[tuple[tuple[Name, Name], ...], Meta(max_length=MOST_LABELS)]
# One pod's resource requests, with CPU in cores and memory in bytes.
Requests = Annotated[dict[Name, Amount], Meta(max_length=100)]


class Use(Struct, frozen=True, array_like=True, omit_defaults=True):
    """Usage over an interval. The first six fields are pod-seconds by state, and `tasks` is task-seconds."""

    starting: Amount = 0
    busy: Amount = 0
    idle: Amount = 0
    held: Amount = 0
    draining: Amount = 0
    unknown: Amount = 0
    tasks: Amount = 0
    # The number of pods that the runnable tasks could have filled, integrated over time.
    load: Amount = 0
    # The wall time in which at least one runnable task had no thread, and the waiting time summed over those tasks.
    queuing: Amount = 0
    waiting: Amount = 0
    # The megabytes of results in memory, integrated over time.
    results: Amount = 0

    # Pod-seconds in the state `restarting`, and the part of `starting` in which a pod had no node.
    restarting: Amount = 0
    unscheduled: Amount = 0
    # The wall time in which the group had work.
    working: Amount = 0
    # The workers' megabytes and cores in use, and the GiB that larger pods requested on top, integrated over time.
    memory: Amount = 0
    cpu: Amount = 0
    extra_memory: Amount = 0
    # How often each of `INCIDENTS` happened.
    deaths: Amount = 0
    out_of_memory: Amount = 0
    preemptions: Amount = 0
    fallbacks: Amount = 0
    tasks_redone: Amount = 0
    results_lost: Amount = 0
    # The part of `extra_memory` that was in `idle` or `held` pods.
    idle_extra_memory: Amount = 0
    # One more of `INCIDENTS`: tasks that could not be given the memory that they need.
    memory_failures: Amount = 0

    @property
    def by_state(self) -> dict[str, float]:
        return {state: getattr(self, state) for state in STATES}

    @property
    def pod_seconds(self) -> float:
        return self.starting + self.busy + self.idle + self.held + self.draining + self.unknown + self.restarting

    @property
    def billed_seconds(self) -> float:
        return max(self.pod_seconds - self.unscheduled, 0)

    def __add__(self, other: "Use") -> "Use":
        return Use(*map(operator.add, astuple(self), astuple(other)))

    def __mul__(self, factor: float) -> "Use":
        return Use(*(amount * factor for amount in astuple(self)))

    def rounded(self) -> "Use":
        return Use(*map(compact, astuple(self)))


def compact(number: float) -> float:
    """Round to two decimals. A whole number becomes an `int`, which is shorter in JSON."""
    rounded = round(number, 2)
    return int(rounded) if rounded % 1 == 0 else rounded


def total(uses: Iterable[Use]) -> Use:
    return Use(*map(sum, zip(*map(astuple, uses), strict=True)))


class Period(Struct, frozen=True, array_like=True):
    """The usage between two times, in seconds since the epoch. No period is stored while the group has no pods."""

    since: Time
    until: Time
    use: Use

    def within(self, since: float, until: float) -> Use:
        overlap = min(self.until, until) - max(self.since, since)
        return self.use * (overlap / (self.until - self.since)) if overlap > 0 else Use()


class Setup(Model, frozen=True, omit_defaults=True):
    """A group's configuration, from `since` until the next setup."""

    since: Time
    # The autoscaler's settings as the user wrote them. None for a group with a fixed size, which is then `replicas`.
    settings: Json | None = None
    replicas: Annotated[int, Meta(ge=0, le=10**6)] = 0
    requests: Requests = {}
    # In bytes. 0 if `maxMemory` is not set.
    max_memory: Count = 0


class Companion(Struct, frozen=True, array_like=True):
    """The time for which a pod of the cluster's `scheduler` or the job's `runner` had a node."""

    component: Name
    since: Time
    until: Time
    requests: Requests


class Record(Model, frozen=True, kw_only=True):
    """One group's history. The lists have the oldest first, as `aged` keeps them. `totals` cover all time."""

    format: int = FORMAT
    until: Time = 0
    totals: Use = Use()
    periods: tuple[Period, ...] = ()
    resizes: tuple[Resize, ...] = ()
    setups: tuple[Setup, ...] = ()
    batches: tuple[Batch, ...] = ()
    # One pod's start-up time, threads and memory, as last known.
    startup_seconds: Annotated[float, Meta(ge=0, le=1e6)] = 0
    threads: Annotated[int, Meta(ge=0, le=2**40)] = 1
    memory: Count | None = None
    # The number of pods at `until`, and the task-seconds that the probe had by then counted for their workers.
    pods: Count = 0
    metered: Amount = 0
    # The group's name, and the kind and the labels of its cluster or job.
    group: Name = ""
    kind: Name = ""
    labels: Labels = ()
    companions: tuple[Companion, ...] = ()
    # The most bytes and cores that one ordinary pod's workers were seen to use.
    peak_memory: Count = 0
    peak_cpu: Amount = 0
    # What a later run can begin with. Its durations are left empty, since `profile_of` derives them from `batches`.
    learnt: WorkloadProfile = WorkloadProfile()

    def use_within(self, since: float, until: float) -> Use:
        overlapping = (period for period in self.periods if since < period.until and period.since < until)
        return total(period.within(since, until) for period in overlapping)

    def setup_at(self, time: float) -> Setup:
        """The setup in effect at `time`. For a time before all stored setups, the oldest one."""
        earlier = [setup for setup in self.setups if setup.since <= time]
        if earlier:
            return earlier[-1]
        return self.setups[0] if self.setups else Setup(0)


Row = TypeVar("Row")

KEPT_SECONDS = 7 * 86400
# Pairs of a maximum age and the length of the periods up to that age. Each length divides the next.
RESOLUTIONS = ((3600, 10), (6 * 3600, 60), (86400, 600), (KEPT_SECONDS, 3600), (math.inf, 86400))
FINEST_PERIOD = RESOLUTIONS[0][1]
# The size limit of each list in bytes of JSON, 180 kB together.
_PERIODS_BYTES, _RESIZES_BYTES, _BATCHES_BYTES, _SETUPS_BYTES = 75_000, 45_000, 50_000, 10_000
_MOST_COMPANIONS = 50


def aged(record: Record, retention: float = 0) -> Record:
    """Merges older rows until each list fits its size limit, and drops those that have expired.

    Resizes and batches expire after a week. The rows that costs are computed from last for `retention`, if longer.
    """
    horizon, cost_horizon = record.until - KEPT_SECONDS, record.until - max(KEPT_SECONDS, retention)
    periods = _coarsened([period for period in record.periods if period.until > cost_horizon], record.until)
    resizes = [resize for resize in record.resizes if resize.time > horizon]
    batches = [batch for batch in record.batches if batch.until > horizon]
    companions = tuple(companion for companion in record.companions if companion.until > cost_horizon)
    # The last setup from before the horizon is kept, because it still applied after it.
    superseded = max(sum(setup.since <= cost_horizon for setup in record.setups) - 1, 0)
    return replace(
        record,
        periods=_thinned_to_fit(periods, _PERIODS_BYTES, _thin_periods),
        resizes=_thinned_to_fit(resizes, _RESIZES_BYTES, _thin_resizes),
        batches=_thinned_to_fit(batches, _BATCHES_BYTES, _thin_batches),
        setups=_thinned_to_fit(record.setups[superseded:], _SETUPS_BYTES, lambda setups: setups[1:]),
        companions=companions[-_MOST_COMPANIONS:],
    )


def _thinned_to_fit(rows: Sequence[Row], limit: int, thin: Callable[[Sequence[Row]], Sequence[Row]]) -> tuple[Row, ...]:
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
    return Period(periods[0].since, periods[-1].until, total(period.use for period in periods).rounded())


def _thin_periods(periods: Sequence[Period]) -> list[Period]:
    return _older_half_merged(periods, _one_period, lambda first, last: last.until - first.since)


def _thin_resizes(resizes: Sequence[Resize]) -> list[Resize]:
    """Drop the explanations of the older half. Merge rows only when those are already gone."""
    older, newer = resizes[: len(resizes) // 2], resizes[len(resizes) // 2 :]
    if any(resize.why for resize in older):
        return [*(replace(resize, why="") for resize in older), *newer]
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
    for _, run in groupby(sorted(batches, key=lambda batch: batch.since), lambda batch: batch.since // 1):
        parts = list(run)
        duration = sum(batch.seconds / max(batch.width, 1) for batch in parts)
        task_seconds = sum(batch.seconds for batch in parts)
        yield replace(_one_batch(parts), width=max(round(task_seconds / (duration or 1)), 1))


def _merged_submissions(batches: Sequence[Batch]) -> Batch:
    return replace(_one_batch(batches), rounds=sum(batch.rounds for batch in batches))


def _one_batch(batches: Sequence[Batch]) -> Batch:
    largest = max(batches, key=lambda batch: batch.seconds)
    is_one_function = all(batch.function == largest.function for batch in batches)
    return replace(
        largest,
        function=largest.function if is_one_function else SEVERAL_FUNCTIONS,
        since=min(batch.since for batch in batches),
        until=max(batch.until for batch in batches),
        tasks=min(sum(batch.tasks for batch in batches), 10**12),
        seconds=min(round(sum(batch.seconds for batch in batches), 3), 1e12),
        longest=max(batch.longest for batch in batches),
        after=(),
        is_shuffle_barrier=False,
    )
