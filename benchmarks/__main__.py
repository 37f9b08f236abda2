"""Prints a Markdown table for each benchmark that is named, or for all. Nothing else should be running.

`traces DIR` plays the recorded workflows in a folder.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

from benchmarks import comparisons, growth, hardship, resilience, workloads
from benchmarks.history import history
from benchmarks.hooks import hook_cost
from benchmarks.nodes import watched_nodes
from benchmarks.overhead import overhead
from benchmarks.probe import probe_cost
from benchmarks.schedulers import live_schedulers
from benchmarks.stage import AT_MAXIMUM, GATEWAY, OURS, THEIRS, THROUGH_GATEWAY, Figures, Stage, open_stage
from benchmarks.traces import print_traces
from benchmarks.tuning import simulation_speed, tuning


def compare(benchmark: Callable[[Stage], Figures], others: Sequence[str] = (THEIRS,)) -> dict[str, Figures]:
    """The ratios in the table are to the first of `others`."""
    return {operator: _measure(benchmark, operator) for operator in (*others, OURS)}


def grow(benchmark: Callable[..., Figures], *sizes: int) -> dict[str, Figures]:
    return {str(size): _measure(partial(benchmark, size=size)) for size in sizes}


def alone(benchmark: Callable[[Stage], Figures]) -> dict[str, Figures]:
    return {OURS: _measure(benchmark)}


def preemption() -> dict[str, Figures]:
    return compare(hardship.preempted) | {"preemptible": _measure(partial(hardship.preempted, preemptible=True))}


BENCHMARKS: dict[str, Callable[[], dict[str, Figures]]] = {
    "reaction": partial(compare, comparisons.reaction),
    "elastic": partial(compare, comparisons.elastic),
    "many": partial(compare, comparisons.many),
    "quiet": partial(compare, comparisons.quiet),
    **{name: partial(compare, each, (AT_MAXIMUM, THEIRS, GATEWAY)) for name, each in workloads.WORKLOADS.items()},
    "through_gateway": partial(compare, workloads.stages, (THROUGH_GATEWAY,)),
    "cold_speed": partial(alone, workloads.cold_speed),
    "gpu": partial(compare, hardship.gpu),
    "crowded": partial(compare, hardship.crowded),
    "preempted": preemption,
    "hooks": hook_cost,
    "crowd": partial(compare, comparisons.crowd),
    "tuning": tuning,
    "simulation": simulation_speed,
    "probe": probe_cost,
    "overhead": overhead,
    "schedulers": live_schedulers,
    "clusters": partial(grow, growth.clusters, 100, 1000),
    "group": partial(grow, growth.group, 200, 2000),
    "nodes": partial(grow, watched_nodes, 50, 5000),
    "history": partial(alone, history),
    "flood": partial(alone, resilience.flood),
    "handover": partial(alone, resilience.handover),
    "sidecar": partial(alone, resilience.sidecar),
}


def _measure(benchmark: Callable[[Stage], Figures], operator: str = OURS) -> Figures:
    with open_stage(operator) as stage:
        return benchmark(stage)


def _number(value: float) -> str:
    return f"{value:.{0 if value >= 100 or value % 1 == 0 else 2}f}"


def _print_table(name: str, columns: Mapping[str, Figures]) -> None:
    first, *others = columns.values()
    rows = [[name, *columns, *["ratio"] * len(others)]]
    rows.append(["---"] * len(rows[0]))
    for figure in dict.fromkeys(name for figures in columns.values() for name in figures):
        values = (_number(each[figure]) if figure in each else "" for each in columns.values())
        ratios = (f"{each[figure] / first[figure]:.2f}" if first.get(figure) else "" for each in others)
        rows.append([figure, *values, *ratios])
    print(*(f"| {' | '.join(row)} |" for row in rows), sep="\n", end="\n\n", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["traces"]:
        if len(sys.argv) != 3:
            sys.exit("traces takes one folder")
        print_traces(Path(sys.argv[2]))
        sys.exit()
    if unknown := set(sys.argv[1:]) - BENCHMARKS.keys():
        sys.exit(f"there is no benchmark {', '.join(unknown)}: choose from {', '.join(BENCHMARKS)}")
    for chosen in sys.argv[1:] or BENCHMARKS:
        _print_table(chosen, BENCHMARKS[chosen]())
