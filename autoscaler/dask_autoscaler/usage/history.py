"""A namespace's history: the sums of the runs that have ended, and what they learnt, within a fixed size.

A `Sum` is usage with the detail taken out. Reports add up the same rows that the history keeps.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Annotated

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from dask_autoscaler.kube.objects import Model
from dask_autoscaler.scheduler.snapshot import SEVERAL_FUNCTIONS
from dask_autoscaler.sizing.profile import MOST_DURATIONS, Duration, WorkloadProfile
from dask_autoscaler.units import Amount, Count, Name, Time
from dask_autoscaler.usage.record import Labels, Record, Requests, Use, compact, total

DAY = 86400
WORKER = "worker"


class Sum(Model, frozen=True, kw_only=True, omit_defaults=True):
    """What the pods of one component used between two times. It is stored: only add to it.

    A scheduler's or a runner's time is all `busy`. `cluster` and `group` are empty where many have been added together.
    """

    since: Time
    until: Time
    cluster: Name = ""
    kind: Name = ""
    group: Name = ""
    component: Name = WORKER
    labels: Labels = ()
    # How many clusters and jobs began in this time.
    runs: Count = 0
    use: Use = Use()
    # Of one pod. Where pods differed, the requests are their mean over the billed time, so that the cost stays exact.
    requests: Requests = {}
    threads: Annotated[int, Meta(ge=0, le=2**40)] = 1
    peak_memory: Count = 0
    peak_cpu: Amount = 0
    max_memory: Count = 0

    def within(self, since: float, until: float) -> "Sum | None":
        overlap, length = min(self.until, until) - max(self.since, since), self.until - self.since
        if overlap >= length:
            return self
        share = overlap / length if length else 0
        return replace(self, use=self.use * share, runs=round(self.runs * share)) if share > 0 else None


def sums_of(record: Record, cluster: str, group: str, since: float = 0, daily: bool = False) -> Iterator[Sum]:
    """From `since` on, with a row for each change of requests or `maxMemory`, and if `daily` for each day."""
    # Every cluster has a default group, so that is the one that counts the run.
    runs = int(group == f"{cluster}-default")
    template = Sum(since=0, until=0, cluster=cluster, kind=record.kind, group=group, labels=record.labels)
    if record.periods:
        changes = (
            later.since
            for earlier, later in pairwise(record.setups)
            if (later.requests, later.max_memory) != (earlier.requests, earlier.max_memory)
        )
        workers = replace(template, threads=record.threads, peak_memory=record.peak_memory, peak_cpu=record.peak_cpu)
        for start, end in _intervals(max(record.periods[0].since, since), record.periods[-1].until, changes, daily):
            setup = record.setup_at(start)
            row = replace(workers, since=start, until=end, runs=runs, use=record.use_within(start, end))
            yield replace(row, requests=setup.requests, max_memory=setup.max_memory)
            runs = 0
    for pod in record.companions:
        for start, end in _intervals(max(pod.since, since), pod.until, (), daily):
            row = replace(template, since=start, until=end, runs=runs, use=Use(busy=end - start))
            yield replace(row, component=pod.component, requests=pod.requests)
            runs = 0


def _intervals(since: float, until: float, cuts: Iterable[float], daily: bool) -> Iterable[tuple[float, float]]:
    """The time from `since` to `until`, split at each of `cuts`, and if `daily` at each midnight."""
    if since >= until:
        return ()
    midnights = range(int(since // DAY + 1) * DAY, int(until) + 1, DAY) if daily else ()
    inner_cuts = (cut for cut in (*cuts, *midnights) if since < cut < until)
    return pairwise(sorted({since, until, *inner_cuts}))


def grouped(rows: Iterable[Sum], key: Callable[[Sum], Hashable]) -> dict[Hashable, list[Sum]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return groups


def combined(rows: Sequence[Sum]) -> Sum:
    """One row for rows of the same cluster, component and labels."""
    use, latest = total(row.use for row in rows), max(rows, key=lambda row: row.until)
    requests = latest.requests
    if use.billed_seconds and any(row.requests != requests for row in rows):
        names = {name for row in rows for name in row.requests}
        paid = {name: sum(row.requests.get(name, 0) * row.use.billed_seconds for row in rows) for name in sorted(names)}
        requests = {name: round(amount / use.billed_seconds, 6) for name, amount in paid.items()}
    return replace(
        latest,
        since=compact(min(row.since for row in rows)),
        until=compact(latest.until),
        runs=sum(row.runs for row in rows),
        use=use.rounded(),
        requests=requests,
        peak_memory=max(row.peak_memory for row in rows),
        peak_cpu=max(row.peak_cpu for row in rows),
    )


FORMAT = "history-1"
_SUMS_BYTES, _PROFILES_BYTES = 600_000, 150_000
# A label with more values than this identifies single runs rather than teams, so it is the first detail to be dropped.
_MANY_VALUES = 100
# This many rows keep the names of their clusters until no other detail is left to drop.
_FEW_NAMED_ROWS = 100


class NamespaceHistory(Model, frozen=True, kw_only=True):
    """Every later release must read this format: only add to it."""

    format: str = FORMAT
    sums: tuple[Sum, ...] = ()
    experiences: tuple[WorkloadProfile, ...] = ()
    # The UIDs of records that are in `sums`, and may not have been deleted yet. Readers skip those records.
    folded: Annotated[tuple[Name, ...], Meta(max_length=10_000)] = ()


def compacted_sums(rows: Iterable[Sum], horizon: float) -> tuple[Sum, ...]:
    """Drops what ended before `horizon`. What does not fit loses detail, but every second of it stays counted."""
    kept, period = _merged((row for row in rows if row.until > horizon), DAY), DAY
    while len(msgspec.json.encode(kept)) > _SUMS_BYTES:
        named = [row for row in kept if row.cluster]
        label, values = _most_varied_label(row for row in kept if not row.cluster)
        if values <= _MANY_VALUES and len(named) > _FEW_NAMED_ROWS:
            kept = _without_names(kept, until=named[len(named) // 2].until)
        elif values <= _MANY_VALUES and period < 7 * DAY:
            period = 7 * DAY
        elif values:
            kept = [row if row.cluster else _without_label(row, label) for row in kept]
        elif named:
            kept = _without_names(kept, until=named[-1].until)
        else:
            period *= 2
        kept = _merged(kept, period)
    return tuple(kept)


def _merged(rows: Iterable[Sum], period: float) -> list[Sum]:
    def key(row: Sum) -> tuple[object, ...]:
        pod_size = (*sorted(row.requests.items()), row.max_memory) if row.cluster else ()
        return row.since // period, row.cluster, row.kind, row.group, row.component, row.labels, pod_size

    return sorted(map(combined, grouped(rows, key).values()), key=lambda row: row.until)


def _without_names(rows: Sequence[Sum], until: float) -> list[Sum]:
    return [replace(row, cluster="", group="") if row.until <= until else row for row in rows]


def _without_label(row: Sum, label: str) -> Sum:
    return replace(row, labels=tuple(pair for pair in row.labels if pair[0] != label))


def _most_varied_label(rows: Iterable[Sum]) -> tuple[str, int]:
    values = defaultdict(set)
    for key, value in (pair for row in rows for pair in row.labels):
        values[key].add(value)
    return max(((key, len(seen)) for key, seen in values.items()), key=lambda pair: pair[1], default=("", 0))


def with_profile(known: Mapping[str, WorkloadProfile], new: WorkloadProfile) -> dict[str, WorkloadProfile]:
    """`known` is by workload key. Of two figures the later wins. To fit, the workloads seen longest ago are dropped."""
    older, newer = sorted(
        (known.get(new.likeness, WorkloadProfile()), new), key=lambda workload_profile: workload_profile.until
    )
    measured = {duration.function for duration in newer.durations}
    durations = (*newer.durations, *(duration for duration in older.durations if duration.function not in measured))
    # If no worker joined in the later run, it measured no pod and no task's memory, so the earlier figures stay.
    merged = replace(newer if newer.threads else older, likeness=new.likeness, until=newer.until)
    merged = replace(merged, durations=durations[:MOST_DURATIONS])
    latest_first = sorted(
        {**known, new.likeness: merged}.values(), key=lambda workload_profile: workload_profile.until, reverse=True
    )
    while len(msgspec.json.encode(latest_first)) > _PROFILES_BYTES:
        latest_first.pop()
    return {workload_profile.likeness: workload_profile for workload_profile in latest_first}


def profile_of(record: Record) -> WorkloadProfile:
    """What a later run can learn from this one. The durations of the functions that took most time come first."""
    by_function = defaultdict(list)
    for batch in (batch for batch in record.batches if batch.tasks and batch.function != SEVERAL_FUNCTIONS):
        by_function[batch.function].append(batch)
    seconds = {function: sum(batch.seconds for batch in batches) for function, batches in by_function.items()}
    durations = (
        Duration(
            function,
            mean=round(seconds[function] / sum(batch.tasks for batch in by_function[function]), 3),
            longest=max(batch.longest for batch in by_function[function]),
        )
        for function in sorted(seconds, key=seconds.__getitem__, reverse=True)[:MOST_DURATIONS]
    )
    return replace(record.learnt, until=record.until, durations=tuple(durations))
