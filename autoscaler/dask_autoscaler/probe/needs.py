"""Which tasks must run alone, in how large a pod, and on which worker. `verdicts.py` decides what each task needs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any, NamedTuple

from .contract import ANY_SIZE

# How the key of a P2P shuffle's barrier task begins.
BARRIER = "shuffle-barrier"


class Need(NamedTuple):
    """A task with a need runs alone on a worker, in a pod of at least this size. The group provides such pods."""

    group: str
    memory: int


class Needs:
    """By task key, and by kind. A task gets the larger of its own need and its kind's, as far as a pod can meet it."""

    def __init__(self) -> None:
        self.of_task: dict[Any, Need] = {}
        self.of_kind: dict[str, Need] = {}
        # The kinds whose need is only remembered from an earlier run.
        self.remembered: set[str] = set()
        # By group, where that is known: the Dask resources that each of its workers offers.
        self.offers: dict[str, Mapping[str, float] | None] = {}

    def of(self, task: Any) -> Need | None:
        of_kind = self.of_kind.get(kind_of(task)) if self.of_kind else None
        own = self.of_task.get(task.key)
        need = larger(of_kind, own) if own else of_kind
        if need is None or is_barrier(task):
            return None
        if self.can_move(task, need.group):
            return need
        return None if own is None and kind_of(task) in self.remembered else Need(need.group, ANY_SIZE)

    def can_move(self, task: Any, group: str) -> bool:
        """Whether the task could run in a new pod of this group."""
        offered, wanted = self.offers.get(group), {} if task.loose_restrictions else task.resource_restrictions or {}
        lacks_resources = offered is not None and any(offered.get(name, 0) < wanted[name] for name in wanted)
        return not (is_pinned(task) or lacks_resources)


def is_barrier(task: Any) -> bool:
    return isinstance(task.key, str) and task.key.startswith(BARRIER)


def is_pinned(task: Any) -> bool:
    """A shuffle decides where its outputs run, though Dask restricts each only after its first try."""
    if (task.worker_restrictions or task.host_restrictions) and not task.loose_restrictions:
        return True
    return any(str(parent.name).startswith(BARRIER) for parent in itertools.islice(task.group.dependencies, 200))


def larger(known: Need | None, new: Need) -> Need:
    return known if known and known.memory > new.memory else new


def kind_of(task: Any) -> str:
    """Tasks are alike if they call one function, and need resources of the same names."""
    return " ".join((str(task.prefix.name)[:200], *sorted(task.resource_restrictions or ())))[:1000]


class Requirement(NamedTuple):
    """The least memory of the pod in which a task may run alone. It is infinite for a task that is being held."""

    memory: float
    # The task was running when a worker ran out of memory, so it may well kill the next one.
    is_suspect: bool = False


class Line(NamedTuple):
    """Tasks that wait to run alone, and that may all run on the same workers."""

    requirement: Requirement
    length: int
    # The workers that Dask's restrictions allow, or None for all. With `is_pinned`, they were named one by one.
    allowed: Container[Any] | None = None
    is_pinned: bool = False


class Candidate(NamedTuple):
    """A worker that is running, and that no task has to itself."""

    worker: Any
    threads_in_use: int
    pod_memory: int
    held_bytes: int


def choose_workers(
    lines: Mapping[Any, Line], candidates: Iterable[Candidate], extra: int, holds_scattered_data: Callable[[Any], bool]
) -> dict[Any, Any]:
    """The workers to empty, each with the key of the line that it is to serve.

    Each waiting task gets the emptiest worker that is large enough, and the tasks that need most memory choose first.
    Once the tasks are overdue, each line gets `extra` workers more, and no longer spares those with scattered data.
    """

    def suits(line: Line, candidate: Candidate) -> bool:
        spares_scattered_data = line.requirement.is_suspect and not (extra or line.is_pinned)
        return (
            max(candidate.pod_memory, ANY_SIZE) >= line.requirement.memory
            and (line.allowed is None or candidate.worker in line.allowed)
            and not (spares_scattered_data and holds_scattered_data(candidate.worker))
        )

    emptiest_first = sorted(candidates, key=lambda each: (each.threads_in_use, each.pod_memory, each.held_bytes))
    chosen: dict[Any, Any] = {}
    for key, line in sorted(lines.items(), key=lambda item: item[1].requirement, reverse=True):
        if line.requirement.memory < math.inf:
            suitable = (each.worker for each in emptiest_first if each.worker not in chosen and suits(line, each))
            chosen.update(dict.fromkeys(list(itertools.islice(suitable, line.length + extra)), key))
    return chosen
