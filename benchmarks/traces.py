"""Sizing on workflows that others recorded, in the simulation: once new, and once with what the first run has learnt.

Each file is a JSON list of tasks. A task is `[kind, seconds, parents]`, whose parents are earlier positions.
"""

import json
import math
import statistics
import sys
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from graphlib import TopologicalSorter
from heapq import heappop, heappush
from itertools import accumulate, pairwise
from pathlib import Path
from random import Random
from typing import Annotated, NamedTuple

import msgspec

from dask_autoscaler.probe.tally import short_hash
from dask_autoscaler.scheduler.snapshot import Batch
from dask_autoscaler.settings import SizingPolicy
from dask_autoscaler.simulation.kubernetes import SimPodSpec
from dask_autoscaler.simulation.tasks import SimTask
from dask_autoscaler.sizing.profile import WorkloadProfile
from dask_autoscaler.usage.history import profile_of
from dask_autoscaler.usage.record import Record
from harness.simulation.workloads import Workload, play

PODS, POLICY = SimPodSpec(startup=60, threads=4), SizingPolicy(0, 16)
VARIATION = 0.2

Trace = list[tuple[str, Annotated[float, msgspec.Meta(ge=0)], list[Annotated[int, msgspec.Meta(ge=0)]]]]


class Score(NamedTuple):
    """The time over that of the maximum from the first submit, and the pod time over that of perfect foresight."""

    time: float
    cost: float
    # The pod time of perfect foresight, over the work.
    foresight: float


def print_traces(directory: Path) -> None:
    scores: dict[str, list[Score]] = {"first": [], "second": []}
    if not (paths := sorted(directory.glob("*.json"))):
        sys.exit(f"{directory} has no .json file")
    print("| workflow | first: time | cost | foresight | second: time | cost | foresight |")
    print("| --- " * 7 + "|")
    for path in paths:
        trace, chance = _read(path), Random(path.name)
        varied = [(kind, each * chance.uniform(1 - VARIATION, 1 + VARIATION), needs) for kind, each, needs in trace]
        first, second = _score(trace, WorkloadProfile()), _score(varied, _profile_after(trace))
        scores["first"].append(first)
        scores["second"].append(second)
        print(f"| {path.stem} | {' | '.join(f'{each:.2f}' for each in (*first, *second))} |", flush=True)
    print(json.dumps({run: _summary(each) for run, each in scores.items()}))


def _read(path: Path) -> Trace:
    try:
        trace: Trace = msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=Trace)
    except (msgspec.DecodeError, UnicodeError) as error:
        sys.exit(f"{path} is not a list of [kind, seconds, parents]: {error}")
    if any(parent >= index for index, (_, _, parents) in enumerate(trace) for parent in parents):
        sys.exit(f"{path} has a task whose parent does not come before it")
    if not any(seconds for _, seconds, _ in trace):
        sys.exit(f"{path} has no task that takes any time")
    return trace


def _score(trace: Trace, workload_profile: WorkloadProfile) -> Score:
    def graph() -> list[list[SimTask]]:
        tasks: list[SimTask] = []
        for kind, seconds, parents in trace:
            tasks.append(SimTask(kind, seconds, dependencies=[tasks[each] for each in parents]))
        return [tasks]

    workload = Workload(PODS, POLICY, graph, workload_profile=workload_profile)
    bill, quickest = play(workload), play(workload, at_maximum=True)
    least = _pod_seconds_with_foresight(trace)
    return Score(bill.seconds / quickest.seconds, bill.pod_seconds / least, least * PODS.threads / bill.task_seconds)


def _pod_seconds_with_foresight(trace: Trace) -> float:
    """Each pod arrives just as it is needed, and stays through a lull only if starting again would take longer.

    Running tasks are taken to be packed onto the fewest pods, at no cost.
    """
    changes = Counter[float]()
    for began, ended in _first_come_first_served(trace, POLICY.maximum * PODS.threads):
        changes[began] += 1
        changes[ended] -= 1
    moments = sorted(changes)
    running = accumulate(changes[moment] for moment in moments)
    paid, needed_until = 0.0, [-math.inf] * POLICY.maximum
    for (since, until), tasks in zip(pairwise(moments), running, strict=False):
        for pod in range(math.ceil(tasks / PODS.threads)):
            paid += min(since - needed_until[pod], PODS.startup) + until - since
            needed_until[pod] = until
    return paid


def _first_come_first_served(trace: Trace, threads: int) -> Iterator[tuple[float, float]]:
    """When each task begins and ends, if the threads are all there from the start."""
    graph = TopologicalSorter(dict.fromkeys(range(len(trace)), ()))
    for task, (_, _, parents) in enumerate(trace):
        graph.add(task, *parents)
    graph.prepare()
    now, queue, running = 0.0, deque[int](), list[tuple[float, int]]()
    while graph.is_active():
        queue += graph.get_ready()
        if queue and len(running) < threads:
            task = queue.popleft()
            heappush(running, (now + trace[task][1], task))
            yield now, now + trace[task][1]
        else:
            now, task = heappop(running)
            graph.done(task)


def _profile_after(trace: Trace) -> WorkloadProfile:
    """From the batches that the probe's meter would have recorded."""
    by_kind = defaultdict(list)
    for kind, seconds, _ in trace:
        by_kind[kind].append(seconds)
    batches = (Batch(0, 0, 0, len(s), sum(s), max(s), len(s), function=short_hash(kind)) for kind, s in by_kind.items())
    return profile_of(Record(batches=tuple(batches)))


def _summary(scores: list[Score]) -> dict[str, float]:
    figures: dict[str, float] = {}
    for name, values in zip(Score._fields, zip(*scores, strict=True), strict=True):
        figures |= {name: statistics.geometric_mean(values), f"worst {name}": max(values)}
    return {name: round(figure, 3) for name, figure in figures.items()}
