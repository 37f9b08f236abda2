"""Computes a report from usage records and the namespaces' histories."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from decimal import Decimal
from typing import NamedTuple

from msgspec.structs import replace

from dask_autoscaler.kube.objects import Json, instant
from dask_autoscaler.text import some_of
from dask_autoscaler.usage.history import DAY, WORKER, Sum, grouped, sums_of
from dask_autoscaler.usage.record import Record, total
from dask_operator.report.pod_size import advise_on_pod_size, use_of
from dask_operator.report.replays import best_of, replays_of
from dask_operator.report.views import (
    ClusterUsage,
    DecisionView,
    GroupUsage,
    LabelUsage,
    NamespaceUsage,
    Point,
    Prices,
    RunUsage,
    Totals,
    UsageReport,
    cost_of,
    format_pairs,
    totals_of,
)
from dask_operator.resources.job import JOBS
from dask_operator.resources.usage import StoredRecord, UnreadableRecord

DEFAULT_SINCE = DAY
MOST_POINTS = 240

# Stands for the runs whose names the history no longer has.
UNNAMED = "(earlier runs)"
_WHAT_COUNTS = (
    "Pod time is that of worker pods, from their creation on. Costs leave out the time before a pod has a node. "
    "The last minute may be missing, and the last hour of a scheduler that has no workers."
)
_REPLAY_LIMITS = (
    "A replay cannot know how tasks would slow down on fuller nodes or with more data to move, whether more pods "
    "would start as quickly or at all, what other groups would take on, or what people would do with quicker "
    "answers. Work that is unfinished, or asked for ahead, is left out."
)


class ReportOptions(NamedTuple):
    """The `report` command's options, parsed. `since` is in seconds before `now`."""

    now: float
    since: float | None = None
    prices: Prices = {}
    changes: Json = {}
    # With a name, the report is a detailed one of that cluster or job.
    name: str = ""
    selects: Callable[[Mapping[str, str]], bool] = lambda _: True
    by: Sequence[str] = ()


class StoredUsage(NamedTuple):
    """All that is stored of one name in one namespace: the records of its latest runs, and sums of the earlier ones."""

    # By the UID of the cluster or job. A run has a record for each group.
    runs: dict[str, list[Record]]
    sums: list[Sum]

    @property
    def records(self) -> list[Record]:
        return [record for records in self.runs.values() for record in records]


# By namespace, and the name of the cluster or job.
UsageByCluster = Mapping[tuple[str, str], StoredUsage]


def read_usage(stored: Sequence[StoredRecord], options: ReportOptions) -> tuple[UsageByCluster, list[str]]:
    """Also returns why each record that could not be read was left out."""
    by_cluster: dict[tuple[str, str], StoredUsage] = defaultdict(lambda: StoredUsage({}, []))
    folded, left_out = set[str](), []

    def is_wanted(cluster: str, found: Record | Sum) -> bool:
        return options.name in ("", cluster) and options.selects(dict(found.labels))

    # Histories come first, because they say which records are already in their sums.
    for item in sorted(stored, key=lambda item: not item.is_history):
        try:
            if item.is_history:
                history = item.read_history(options.now)
                folded.update(history.folded)
                for row in (row for row in history.sums if is_wanted(row.cluster, row)):
                    by_cluster[item.namespace, row.cluster].sums.append(row)
            elif item.uid not in folded and options.name in ("", item.spec.cluster):
                record = item.read(options.now)
                if is_wanted(item.spec.cluster, record):
                    by_cluster[item.namespace, item.spec.cluster].runs.setdefault(item.run, []).append(record)
        except UnreadableRecord as error:
            left_out.append(f"Left out: {error}.")
    return by_cluster, left_out


def make_report(by_cluster: UsageByCluster, options: ReportOptions) -> UsageReport:
    until = max([options.now, *(record.until for stored in by_cluster.values() for record in stored.records)])
    since, prices = _start_of(by_cluster, options, until), options.prices
    clusters, by_namespace = [], defaultdict[str, list[Sum]](list)
    for (namespace, name), stored in by_cluster.items():
        runs, records = _rows_by_run(name, stored, since, until), stored.records
        rows = [row for run in runs for row in run]
        by_namespace[namespace] += rows
        # A named cluster is shown even if it has had no pods lately.
        for kind in sorted({row.kind for row in rows} | {record.kind for record in records if options.name}):
            own_records = [record for record in records if record.kind == kind]
            own_runs = [own for run in runs if (own := [row for row in run if row.kind == kind])]
            clusters.append(_cluster(namespace, name or UNNAMED, kind, own_records, own_runs, options, since))
    every_row = [row for rows in by_namespace.values() for row in rows]
    namespaces = [NamespaceUsage(name, totals_of(rows, prices)) for name, rows in by_namespace.items() if rows]
    labels = [usage for key in options.by for usage in _by_label(key, every_row, prices)]
    notes = [_WHAT_COUNTS, *_range_notes(by_cluster, options, since), *_price_notes(by_namespace, prices)]
    if any(group.replays for cluster in clusters for group in cluster.groups):
        notes.append(_REPLAY_LIMITS)
    elif options.changes:
        notes.append("No finished work is recorded in detail in this time, so there is nothing to replay.")
    clusters.sort(key=lambda cluster: _expense(cluster.totals), reverse=True)
    namespaces.sort(key=lambda namespace: _expense(namespace.totals), reverse=True)
    time_range = instant(since), instant(until)
    return UsageReport(*time_range, bool(options.name), clusters, namespaces, notes, labels, dict(prices))


def _rows_by_run(name: str, stored: StoredUsage, since: float, until: float) -> list[list[Sum]]:
    """The history does not say which run a sum is of, so sums whose times overlap are taken for one."""
    runs, last_end = list[list[Sum]](), -math.inf
    for row in sorted(stored.sums, key=lambda row: row.since):
        if part := row.within(since, until):
            if row.since > last_end:
                runs.append([])
            runs[-1].append(part)
            last_end = max(last_end, row.until)
    for records in stored.runs.values():
        runs.append([row for record in records for row in sums_of(record, name, record.group, since)])
    return sorted(filter(None, runs), key=lambda rows: min(row.since for row in rows))


def _start_of(by_cluster: UsageByCluster, options: ReportOptions, until: float) -> float:
    kinds = {record.kind for stored in by_cluster.values() for record in stored.records}
    kinds |= {row.kind for stored in by_cluster.values() for row in stored.sums}
    if options.since is None and options.name and kinds == {JOBS.kind}:
        return min(_beginnings(by_cluster), default=until)
    return max(until - (DEFAULT_SINCE if options.since is None else options.since), 0)


def _beginnings(by_cluster: UsageByCluster) -> Iterator[float]:
    for stored in by_cluster.values():
        yield from (row.since for row in stored.sums)
        yield from (period.since for record in stored.records for period in record.periods[:1])
        yield from (companion.since for record in stored.records for companion in record.companions)


def _expense(totals: Totals) -> tuple[float, float]:
    return totals.total_cost or 0, totals.pod_seconds


def _by_label(key: str, rows: Sequence[Sum], prices: Prices) -> list[LabelUsage]:
    by_value = defaultdict(list)
    for row in rows:
        by_value[dict(row.labels).get(key)].append(row)
    usages = (LabelUsage(key, value, totals_of(own, prices)) for value, own in by_value.items())
    return sorted(usages, key=lambda label: _expense(label.totals), reverse=True)


def _cluster(
    namespace: str,
    cluster: str,
    kind: str,
    records: Sequence[Record],
    runs: Sequence[Sequence[Sum]],
    options: ReportOptions,
    since: float,
) -> ClusterUsage:
    rows = [row for run in runs for row in run]
    rows_by_group = grouped((row for row in rows if row.component == WORKER), lambda row: row.group)
    groups = [
        _group(
            name, [record for record in records if record.group == name], rows_by_group.get(name, []), options, since
        )
        for name in sorted({*map(str, rows_by_group), *(record.group for record in records)})
    ]
    suggestions = best_of(trial for group in groups if group.replays for trial in group.replays.tried)
    listed_runs = [_run(run, options.prices) for run in runs] if options.name else []
    return ClusterUsage(namespace, cluster, kind, totals_of(rows, options.prices), groups, suggestions, listed_runs)


def _run(rows: Sequence[Sum], prices: Prices) -> RunUsage:
    since, until = min(row.since for row in rows), max(row.until for row in rows)
    return RunUsage(instant(since), instant(until), totals_of(rows, prices))


def _group(
    name: str, records: Sequence[Record], rows: Sequence[Sum], options: ReportOptions, since: float
) -> GroupUsage:
    recorded_until = max([*(record.until for record in records), *(row.until for row in rows)])
    group = GroupUsage(name or UNNAMED, totals_of(rows, options.prices), instant(recorded_until))
    if rows and name:
        (memory, cpu), advice = use_of(rows), advise_on_pod_size(rows, options.prices)
        group = replace(group, memory=memory, cpu=cpu)
        group = replace(group, pod_suggestion=advice.suggestion, why_no_pod_suggestion=advice.why_none)
    if options.name and records:
        records = sorted(records, key=lambda record: record.until)
        latest = next((record for record in reversed(records) if record.batches), records[-1])
        replays = replays_of(latest, since, options.changes, options.prices)
        group = replace(
            group, points=points_of(records, since), decisions=decisions_of(records, since), replays=replays
        )
    return group


def _range_notes(by_cluster: UsageByCluster, options: ReportOptions, since: float) -> Iterator[str]:
    earliest = min(_beginnings(by_cluster), default=since)
    if options.since and earliest > since + DAY:
        yield f"The records begin on {instant(earliest):%Y-%m-%d}: nothing ran before that, or it is no longer kept."
    if any(row.since < since < row.until for _, sums in by_cluster.values() for row in sums):
        yield "Older runs are kept as sums by day or week. One that straddles the report's start counts in proportion."


def _price_notes(by_namespace: Mapping[str, Sequence[Sum]], prices: Prices) -> Iterator[str]:
    if not prices:
        yield "There are no costs, because no prices are set: give --price, or set the chart's usage.prices."
        return
    decimals = {name: f"{Decimal(str(price)):f}" for name, price in prices.items()}  # and never 5e-05
    yield f"Costs are at these prices for an hour: {format_pairs(decimals)}."
    free, partly_free = [], []
    for namespace, rows in by_namespace.items():
        for group, own in grouped((row for row in rows if row.component == WORKER), lambda row: row.group).items():
            unpriced = [row for row in own if not cost_of(row, prices) and row.requests.keys().isdisjoint(prices)]
            if len(unpriced) == len(own):
                free.append(f"{namespace}/{group or UNNAMED}")
            # A record begins a moment before the group's first pod shows what it requests.
            elif sum(row.use.billed_seconds for row in unpriced) >= 1:
                partly_free.append(f"{namespace}/{group or UNNAMED}")
    if free:
        yield f"The pods of {some_of(sorted(free))} request nothing that has a price, so they count as free."
    if partly_free:
        groups = some_of(sorted(partly_free))
        yield f"For part of the time the pods of {groups} requested nothing that has a price. That time counts as free."
    requested = {name for rows in by_namespace.values() for row in rows for name in row.requests}
    if missing := sorted(requested - prices.keys()):
        yield f"No price was given for {some_of(missing)}."


def points_of(records: Sequence[Record], since: float) -> list[Point]:
    """The chart's points, evenly spaced over the time in which the group had pods."""
    if not (periods := [period for record in records for period in record.periods if period.until > since]):
        return []
    start, end = max(min(period.since for period in periods), since), max(period.until for period in periods)
    number = min(math.ceil(end - start), MOST_POINTS)
    step = (end - start) / max(number, 1)

    def point(time: float) -> Point:
        use = total(record.use_within(time, time + step) for record in records)
        return Point(instant(time), *(round(seconds / step, 2) for seconds in (use.pod_seconds, use.busy, use.load)))

    return [point(start + index * step) for index in range(number)]


def decisions_of(records: Sequence[Record], since: float) -> list[DecisionView]:
    resizes = (resize for record in records for resize in record.resizes if resize.time >= since)
    return [DecisionView(instant(r.time), r.before, r.after, r.reason, r.why, r.changes) for r in resizes]
