"""A report as headings, sentences, tables and charts, so that the text and the HTML say the same."""

import math
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import NamedTuple

from dask_autoscaler.model.objects import Json
from dask_autoscaler.model.text import format_duration
from dask_operator.report.views import (
    ClusterUsage,
    DecisionView,
    GroupUsage,
    Point,
    Replays,
    Run,
    Suggestion,
    Totals,
    UsageReport,
)

_MEANINGS = {
    "starting": "asked for, and not yet joined",
    "busy": "running tasks",
    "idle": "with nothing to run or hold",
    "held": "idle, and holding results",
    "draining": "leaving",
    "unknown": "while the operator was down or the scheduler did not answer",
}


class Heading(NamedTuple):
    """Level 1 is the report's own."""

    level: int
    text: str


class Table(NamedTuple):
    """The `figures` are the columns that are set flush right."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    figures: range = range(0)


class Chart(NamedTuple):
    """Size against load."""

    points: Sequence[Point]

    @property
    def top(self) -> int:
        """A load of thousands would flatten the size, so it is cut off."""
        size, load = max(each.size for each in self.points), max(each.load for each in self.points)
        return max(math.ceil(min(max(size, load), 1.5 * size) - 0.01), 1)


# A `str` is a paragraph.
Block = Heading | Table | Chart | str


def outline(report: UsageReport) -> Iterator[Block]:
    yield Heading(1, f"Dask usage from {_time(report.since)} to {_time(report.until)} UTC")
    if not report.clusters:
        yield "Nothing is recorded here. A record begins a minute after a group's first worker pod."
    elif report.detailed:
        yield from (block for cluster in report.clusters for block in _cluster(cluster))
    else:
        clusters = [([each.namespace, each.name, each.kind], each.totals) for each in report.clusters]
        yield _ranking(["namespace", "name", "kind"], clusters)
        yield _ranking(["namespace"], [([each.name], each.totals) for each in report.namespaces])
    yield from report.notes


def _ranking(names: list[str], rows: Sequence[tuple[list[str], Totals]]) -> Table:
    priced = rows[0][1].cost is not None
    header = [*names, *["cost", "idle cost"] * priced, "pod time", "idle", "task time", "queuing"]

    def figures(totals: Totals) -> list[str]:
        money = [_money(totals.cost), _money(totals.idle_cost)] * priced
        times = map(format_duration, (totals.task_seconds, totals.queuing_seconds))
        return [*money, format_duration(totals.pod_seconds), f"{totals.idle_share:.0%}", *times]

    return Table(header, [[*name, *figures(totals)] for name, totals in rows], range(len(names), len(header)))


def _cluster(cluster: ClusterUsage) -> Iterator[Block]:
    totals = cluster.totals
    yield Heading(2, f"{cluster.kind} {cluster.namespace}/{cluster.name}")
    cost = (
        ""
        if totals.cost is None
        else f" That cost {_money(totals.cost)}, of which {_money(totals.idle_cost)} was idle."
    )
    yield (
        f"Its worker pods ran for {format_duration(totals.pod_seconds)} in all, {totals.idle_share:.0%} of that idle, "
        f"and did {format_duration(totals.task_seconds)} of tasks.{cost}"
    )
    for group in cluster.groups:
        yield from _group(group)
    if any(group.replays for group in cluster.groups):
        yield Heading(3, "Suggestions")
        yield from map(_suggestion, cluster.suggestions)
        if not cluster.suggestions:
            yield "None: no other setting that was replayed did clearly better."


def _group(group: GroupUsage) -> Iterator[Block]:
    totals = group.totals
    yield Heading(3, f"Group {group.name}")
    if not group.points:
        yield "It had no pod in this time."
        return
    yield Chart(group.points)
    states = [
        (state, format_duration(seconds), f"{seconds / totals.pod_seconds:.0%}", _MEANINGS[state])
        for state, seconds in totals.pod_seconds_by_state.items()
        if totals.pod_seconds and (seconds >= 1 or state != "unknown")
    ]
    yield Table(("pods", "time", "share", ""), states, range(1, 3))
    if totals.queuing_seconds >= 1:
        number = totals.task_waiting_seconds / totals.queuing_seconds
        queuing = format_duration(totals.queuing_seconds)
        yield f"For {queuing}, tasks waited for a worker, {number:,.0f} of them on average."
    else:
        yield "No task was seen waiting for a worker."
    if group.decisions:
        yield Table(("time", "pods", "reason", "why"), [_decision(each) for each in group.decisions])
    if group.replays:
        yield from _replays(group.replays)


def _decision(decision: DecisionView) -> Sequence[str]:
    why = decision.why or (f"{decision.changes} changes" if decision.changes > 1 else "")
    return _time(decision.time), f"{decision.before} -> {decision.after}", decision.reason, why


def _replays(replays: Replays) -> Iterator[Block]:
    runs = {"what happened": replays.recorded, "replayed, settings unchanged": replays.unchanged}
    runs |= {f"replayed with {_settings(replays.settings)}": replays.what_if} if replays.what_if else {}
    priced = replays.recorded.cost is not None
    rows = [
        [name, _waited(run), format_duration(run.pod_seconds), *[_money(run.cost)] * priced]
        for name, run in runs.items()
    ]
    stretch = f"{_time(replays.since)} to {_time(replays.until)}"
    yield Table([stretch, "time waited", "pod time", *["cost"] * priced], rows, range(1, 4))


def _waited(run: Run) -> str:
    return format_duration(run.seconds_waited) if run.finished else "never finishes"


def _suggestion(suggestion: Suggestion) -> str:
    before, after = suggestion.unchanged, suggestion.changed
    return (
        f"Autoscale {suggestion.group} with {_settings(suggestion.settings)}. Replayed, that waits {_waited(after)} "
        f"in place of {_waited(before)}, for {format_duration(after.pod_seconds)} of pods in place of "
        f"{format_duration(before.pod_seconds)}."
    )


def _settings(settings: Json) -> str:
    return ",".join(f"{name}={value}" for name, value in settings.items())


def _money(amount: float | None) -> str:
    return f"{amount or 0:,.{4 if 0 < (amount or 0) < 0.1 else 2}f}"


def _time(moment: datetime) -> str:
    return f"{moment:%Y-%m-%d %H:%M:%S}"
