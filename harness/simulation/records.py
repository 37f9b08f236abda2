"""What the models write down, for the judge and the tests to read."""

import math
from collections.abc import Iterator, Sized
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from dask_autoscaler.scheduler.calls import Call
from dask_autoscaler.simulation.tasks import SimTask, SimWorker


class Periods:
    """The stretches of time in which something was so, in order. The last may not have ended."""

    def __init__(self) -> None:
        self._periods: list[tuple[float, float]] = []

    def __iter__(self) -> Iterator[tuple[float, float]]:
        return iter(self._periods)

    def __bool__(self) -> bool:
        return bool(self._periods)

    @property
    def ongoing(self) -> bool:
        return bool(self._periods) and self._periods[-1][1] == math.inf

    def begin(self, now: float) -> None:
        if not self.ongoing:
            self._periods.append((now, math.inf))

    def end(self, now: float) -> None:
        if self.ongoing:
            self._periods[-1] = self._periods[-1][0], now

    def since(self, time: float) -> float:
        """The start of the period that includes `time`, or infinity if none does."""
        return next((start for start, end in self if start <= time <= end), math.inf)

    def includes(self, time: float) -> bool:
        return self.since(time) < math.inf

    def last_before(self, time: float) -> float:
        """The latest moment up to `time` that lies in a period, or minus infinity if none does."""
        return max((min(end, time) for start, end in self if start <= time), default=-math.inf)


@dataclass
class WorkerLog:
    """The life of one worker."""

    hung: Periods = field(default_factory=Periods)
    paused: Periods = field(default_factory=Periods)
    cordoned: Periods = field(default_factory=Periods)
    # While a call of the operator's to cordon or retire it is in flight.
    called: Periods = field(default_factory=Periods)
    shuffling: Periods = field(default_factory=Periods)
    # When the kubelet began to stop it, and when it left the scheduler.
    stopping_at: float = math.inf
    left_at: float = math.inf
    # When it got each of its results.
    stored_at: dict[SimTask, float] = field(default_factory=dict)


class Ending(StrEnum):
    """How a worker left the scheduler."""

    # By a call to the scheduler, from the operator or the preStop hook.
    RETIRED = "retired"
    # By SIGTERM: there was no preStop hook, or it returned.
    TERMINATED = "terminated"
    # By SIGKILL, at the end of the grace period.
    KILLED = "killed"
    # With its node, and with no notice.
    PREEMPTED = "preempted"
    # Through nobody's decision.
    CRASHED = "crashed"


class Loss(NamedTuple):
    """What went with a worker. Work that no client wanted any more does not count."""

    at: float
    worker: SimWorker
    ending: Ending
    # When each task that it was running had started.
    tasks: list[float]
    # When each shuffle that it took part in had started.
    shuffles: list[float]
    only_copies: list[SimTask]
    # Results whose other copies are all on workers that have long been hung.
    stranded: list[SimTask]

    def __str__(self) -> str:
        counts: dict[str, Sized] = {
            "tasks": self.tasks,
            "shuffles": self.shuffles,
            "only copies": self.only_copies,
            "last reachable copies": self.stranded,
        }
        lost = ", ".join(f"{len(each)} {what}" for what, each in counts.items() if each)
        return f"{self.worker.address} {self.ending} with {lost}"


class HandOver(NamedTuple):
    """The operator's call to cordon or retire workers, with the memory in use as it began."""

    at: float
    call: Call
    sources: list[SimWorker]
    # The size of the results that no other worker had, and what each worker held in all.
    bytes_to_move: int
    held_bytes: dict[SimWorker, int]
