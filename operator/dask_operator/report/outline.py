"""A report as headings, sentences, tables and charts, so that the text and the HTML say the same."""

import math
from collections.abc import Iterator, Sequence
from datetime import datetime
from heapq import nlargest
from itertools import groupby
from typing import NamedTuple

from dask_autoscaler.text import count, format_bytes, format_duration
from dask_operator.report.replays import LEAST_GAIN, LEAST_SECONDS
from dask_operator.report.views import (
    ClusterUsage,
    DecisionView,
    GroupUsage,
    PodSuggestion,
    Point,
    Replays,
    Run,
    RunUsage,
    Suggestion,
    Totals,
    UsageReport,
    format_pairs,
)

_MOST_LISTED, _MOST_POD_SUGGESTIONS = 30, 5
_STATE_DESCRIPTIONS = {
    "starting": "created, but not yet joined to the scheduler",
    "busy": "running tasks",
    "idle": "running no task and holding no result",
    "held": "running no task, but holding results",
    "draining": "being drained before removal",
    "restarting": "between a worker's end and its restart",
    "unknown": "while the operator was down or the scheduler did not answer",
}


class Heading(NamedTuple):
    """Level 1 is the report's title, level 2 a cluster, and level 3 a section of that cluster."""

    level: int
    text: str


class Table(NamedTuple):
    """A table of text cells. The `numeric_columns` are aligned to the right."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    numeric_columns: range = range(0)


class Chart(NamedTuple):
    """A group's pods, busy pods and load over time."""

    points: Sequence[Point]

    @property
    def top(self) -> int:
        """The top of the y axis. A load far above the pod count is clipped, or the pods' line would look flat."""
        size, load = max(point.size for point in self.points), max(point.load for point in self.points)
        return max(math.ceil(min(max(size, load), 1.5 * size) - 0.01), 1)


# A `str` is a paragraph.
Block = Heading | Table | Chart | str


def outline(report: UsageReport) -> Iterator[Block]:
    yield Heading(1, f"Dask usage from {_time(report.since)} to {_time(report.until)} UTC")
    for key, usages in groupby(report.labels, lambda label: label.key):
        yield _ranking(f"By {key}", [key], [([label.value or "(none)"], label.totals) for label in usages])
    if not report.clusters:
        yield "No usage is recorded here. A group's record is written a minute after its first worker pod is created."
    elif report.detailed:
        yield from (block for cluster in report.clusters for block in _cluster(cluster))
    else:
        yield from _overview(report)
    yield from report.notes


def _overview(report: UsageReport) -> Iterator[Block]:
    yield _ranking(
        "By namespace", ["namespace"], [([namespace.name], namespace.totals) for namespace in report.namespaces]
    )
    clusters = [([cluster.namespace, cluster.name, cluster.kind], cluster.totals) for cluster in report.clusters]
    yield _ranking("By cluster or job", ["namespace", "name", "kind"], clusters[:_MOST_LISTED])
    if len(clusters) > _MOST_LISTED:
        yield f"{len(clusters) - _MOST_LISTED:,} more cost less: -o csv lists them all."
    groups = [(f"{cluster.namespace}/{group.name}", group) for cluster in report.clusters for group in cluster.groups]
    advice = [(name, group.pod_suggestion) for name, group in groups if group.pod_suggestion]
    if advice := nlargest(_MOST_POD_SUGGESTIONS, advice, key=lambda pair: abs(pair[1].saving or 0)):
        yield Heading(3, "Pod sizes")
        yield from (_pod_suggestion(*pair) for pair in advice)
    troubled = ((namespace.name, _incidents(namespace.totals)) for namespace in report.namespaces)
    if rows := [(name, incidents) for name, incidents in troubled if incidents]:
        yield Table("Incidents", ("namespace", "what happened"), rows)


def _ranking(title: str, names: list[str], rows: Sequence[tuple[list[str], Totals]]) -> Table:
    priced = rows[0][1].cost is not None
    header = [*names, "runs", *["cost", "workers", "idle cost"] * priced, "pod time", "idle", "task time", "queuing"]

    def figures(totals: Totals) -> list[str]:
        money = [_money(cost) for cost in (totals.total_cost, totals.cost, totals.idle_cost)] * priced
        times = map(_time_spent, (totals.task_seconds, totals.queuing_seconds))
        return [f"{totals.runs:,}", *money, _time_spent(totals.pod_seconds), f"{totals.idle_share:.0%}", *times]

    return Table(title, header, [[*name, *figures(totals)] for name, totals in rows], range(len(names), len(header)))


def _cluster(cluster: ClusterUsage) -> Iterator[Block]:
    totals = cluster.totals
    yield Heading(2, f"{cluster.kind} {cluster.namespace}/{cluster.name}")
    summary = f"The name was used for {totals.runs:,} runs. " * (totals.runs > 1) + (
        f"Its worker pods ran for {_time_spent(totals.pod_seconds)} in all, and were idle for "
        f"{totals.idle_share:.0%} of that time. Its tasks ran for {_time_spent(totals.task_seconds)} in all."
    )
    if totals.cost is not None:
        summary += f" The workers cost {_money(totals.cost)}, of which {_money(totals.idle_cost)} was for idle time."
        summary += f" The scheduler cost {_money(totals.scheduler_cost)}"
        summary += f", and the runner {_money(totals.runner_cost)}." if totals.runner_seconds else "."
    yield summary
    if totals.runs > 1 or len(cluster.runs) > 1:
        yield _runs(cluster.runs)
    for group in cluster.groups:
        yield from _group(group, cluster.runs)
    if groups_with_pods := [group for group in cluster.groups if group.totals.pod_seconds]:
        yield Heading(3, "Suggestions")
        yield from map(_suggestion, cluster.suggestions)
    for group in groups_with_pods:
        if not cluster.suggestions:
            yield f"No other autoscaler settings are suggested for {group.name}. {_why_no_settings(group.replays)}"
        if group.pod_suggestion:
            yield _pod_suggestion(group.name, group.pod_suggestion)
        else:
            yield f"No other pod size is suggested for {group.name}. {group.why_no_pod_suggestion}"


def _runs(runs: Sequence[RunUsage]) -> Table:
    priced = runs[0].totals.cost is not None
    header = ["began", "took", *["cost"] * priced, "pod time", "idle", "queuing", "incidents"]

    def row(run: RunUsage) -> list[str]:
        totals, seconds = run.totals, (run.until - run.since).total_seconds()
        took = f"{totals.runs:,} runs" if totals.runs > 1 else _time_spent(seconds)
        times = (_time_spent(totals.pod_seconds), f"{totals.idle_share:.0%}", _time_spent(totals.queuing_seconds))
        return [_time(run.since), took, *[_money(totals.total_cost)] * priced, *times, _incidents(totals)]

    return Table("Runs", header, [row(run) for run in runs], range(1, len(header) - 1))


def _why_no_settings(replays: Replays | None) -> str:
    if replays is None:
        return "No finished work is recorded in detail, so there is nothing to replay."
    if not replays.faithful:
        return "The replay is too far from what happened, as it is after worker deaths or a shortage of nodes."
    if not replays.tried:
        return "The work is too long to replay under each of them, or the group's size leaves none to try."
    sentences = [f"These were replayed: {'; '.join(format_pairs(trial.settings) for trial in replays.tried)}."]
    finished = [trial for trial in replays.tried if trial.changed.finished]
    quicker = [trial for trial in finished if trial.changed.seconds_waited <= trial.unchanged.seconds_waited - 1]
    if quickest := min(quicker, key=lambda trial: trial.changed.seconds_waited, default=None):
        sentences.append(f"The quickest was {format_pairs(quickest.settings)}: {_outcome(quickest)}.")
    sentences.append(
        f"To be suggested, a change must save {LEAST_GAIN:.0%} and {LEAST_SECONDS}s of the elapsed time or of the "
        "pod time, and raise the other by at most half as large a share."
    )
    return " ".join(sentences)


def _group(group: GroupUsage, runs: Sequence[RunUsage]) -> Iterator[Block]:
    totals = group.totals
    yield Heading(3, f"Group {group.name}")
    if not totals.pod_seconds:
        yield "The group had no pods in this period."
        return
    if group.points:
        yield Chart(group.points)
    states = [
        (state, _time_spent(seconds), f"{seconds / totals.pod_seconds:.0%}", _STATE_DESCRIPTIONS[state])
        for state, seconds in totals.pod_seconds_by_state.items()
        if seconds >= 1 or state not in ("restarting", "unknown")
    ]
    yield Table("Where the pod time went", ("pods", "time", "share", "meaning"), states, range(1, 3))
    yield " ".join(_observations(group))
    if len(runs) < 2 and group.decisions:
        yield _decisions("Decisions", group.decisions)
    elif runs and (latest := [decision for decision in group.decisions if decision.time >= runs[-1].since]):
        yield _decisions("Decisions in the latest run", latest)
    if group.replays:
        yield _replays(group.replays)
    if group.replays and not group.replays.faithful:
        yield "The replay is far from what happened, so do not go by it."


def _observations(group: GroupUsage) -> Iterator[str]:
    totals, memory, cpu = group.totals, group.memory, group.cpu
    if totals.queuing_seconds >= 1:
        average = totals.task_waiting_seconds / totals.queuing_seconds
        queuing = _time_spent(totals.queuing_seconds)
        yield f"Tasks queued for a thread for {queuing}, on average {average:,.0f} at a time."
    else:
        yield "No task was seen queuing for a thread."
    if totals.unscheduled_seconds >= 1:
        yield f"Pods had no node for {_time_spent(totals.unscheduled_seconds)}, which costs nothing."
    if memory and memory.peak_bytes and cpu:
        asked = f" of the {format_bytes(memory.requested_bytes)} that it requested" if memory.requested_bytes else ""
        cores = f" of its {cpu.requested_cores:g}" if cpu.requested_cores else ""
        peak = format_bytes(memory.peak_bytes)
        yield f"A pod used at most {peak}{asked}, and on average {cpu.mean_cores:.2f}{cores} cores."
    if incidents := _incidents(totals):
        yield f"Incidents: {incidents}."


def _incidents(totals: Totals) -> str:
    seen = totals.incidents
    counts = (
        (seen.deaths, "worker death", f" ({seen.out_of_memory} for lack of memory)" if seen.out_of_memory else ""),
        (seen.preemptions, "preemption", ""),
        (seen.fallbacks, "fallback", " for lack of pods"),
        (seen.tasks_redone, "task", " cut short"),
        (seen.results_lost, "result", " lost"),
        (seen.memory_failures, "task", " failed for lack of memory"),
    )
    return ", ".join(count(number, noun) + rest for number, noun, rest in counts if number)


def _pod_suggestion(group: str, suggestion: PodSuggestion) -> str:
    shares = " and ".join(f"{abs(share):.0%} of the {name}" for name, share in suggestion.saved_shares.items())
    verb = "added" if min(suggestion.saved_shares.values()) < 0 else "saved"
    money = "" if suggestion.saving is None else f", or {_money(abs(suggestion.saving))}"
    return f"Give the pods of {group} {suggestion.change}: {suggestion.why}. That would have {verb} {shares}{money}."


def _time_spent(seconds: float) -> str:
    return f"{seconds / 3600:,.0f}h" if seconds >= 36_000 else format_duration(seconds)


def _decisions(title: str, decisions: Sequence[DecisionView]) -> Table:
    rows = []
    for decision in decisions:
        why = decision.why or (f"{decision.changes} changes" if decision.changes > 1 else "")
        rows.append((_time(decision.time), f"{decision.before} -> {decision.after}", decision.reason, why))
    return Table(title, ("time", "pods", "reason", "why"), rows)


def _replays(replays: Replays) -> Table:
    runs = {"what happened": replays.recorded, "replayed, settings unchanged": replays.unchanged}
    if replays.what_if:
        runs[f"replayed with {format_pairs(replays.settings)}"] = replays.what_if
    priced = replays.recorded.cost is not None
    rows = [
        [name, _waited(run), format_duration(run.pod_seconds), *[_money(run.cost)] * priced]
        for name, run in runs.items()
    ]
    title = f"The computations from {_time(replays.since)} to {_time(replays.until)}"
    return Table(title, ["run", "elapsed time", "pod time", *["cost"] * priced], rows, range(1, 4))


def _waited(run: Run) -> str:
    return format_duration(run.seconds_waited) if run.finished else "never finishes"


def _suggestion(suggestion: Suggestion) -> str:
    return (
        f"Autoscale {suggestion.group} with {format_pairs(suggestion.settings)}. In a replay, {_outcome(suggestion)}."
    )


def _outcome(trial: Suggestion) -> str:
    before, after = trial.unchanged, trial.changed
    return (
        f"the elapsed time went from {_waited(before)} to {_waited(after)}, "
        f"and the pod time from {format_duration(before.pod_seconds)} to {format_duration(after.pod_seconds)}"
    )


def _money(amount: float | None) -> str:
    decimals = 4 if amount and 0 < amount < 0.1 else 2
    return f"{amount or 0:,.{decimals}f}"


def _time(moment: datetime) -> str:
    return f"{moment:%Y-%m-%d %H:%M:%S}"
