"""How long one task of each stage will take, as a range, and how many pods that much work justifies."""

import math
from collections import Counter
from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple

from dask_autoscaler.scheduler.load import Stage
from dask_autoscaler.settings import Guess, SizingPolicy
from dask_autoscaler.text import format_duration

# How long to wait for the first call of a chain to finish and be measured, as a fraction of the start-up time.
_CHAIN_WAIT = 0.25
# What Dask's scheduler assumes for a task that it has never timed (`unknown-task-duration`).
_DASK_DEFAULT_SECONDS = 0.5
# Without a target, an existing pod is worth keeping if its share of the work would last this long.
_SECONDS_TO_KEEP = 1.0
# Among many tasks, one's duration is taken to hold for only so many. It may be slow by chance, or as a first call.
_MANY_TASKS, _SPEAKS_FOR = 500, 100
# However many quick tasks have ended, a slow one keeps this much of its say: the rest may all be slow.
_LEAST_WEIGHT = 0.2
# A graph with more waiting tasks than this consists mostly of slices and partial sums, which take about a millisecond.
_LARGE_GRAPH, _BOOKKEEPING_SECONDS = 5000, 0.001
# A running task's time comes by heartbeat, and goes on counting until the scheduler gets round to its end.
_LATENESS = 1.0


class EstimateSource(Enum):
    """Where an estimate comes from. The values are shown to users."""

    MEASURED = "as measured"
    RUNNING = "judging by how long they have run so far"
    REMEMBERED = "as remembered from an earlier run"
    NEIGHBOURS = "a guess, as only other tasks have been timed"
    ASSUMED = "a guess, until they have been timed"


class Estimate(NamedTuple):
    """The duration of one task, in seconds."""

    low: float
    likely: float
    high: float
    source: EstimateSource

    @classmethod
    def exactly(cls, seconds: float, source: EstimateSource) -> "Estimate":
        return cls(seconds, seconds, seconds, source)

    @property
    def is_guess(self) -> bool:
        """Remembered tasks have a range too, but that is how much they varied when they were timed."""
        return self.low < self.high and self.source is not EstimateSource.REMEMBERED

    def at(self, guess: Guess) -> float:
        return {Guess.LOW: self.low, Guess.LIKELY: self.likely, Guess.HIGH: self.high}[guess]


# A stage that never ends is left out of the forecast, with every stage that depends on it.
_POSTPONED = Estimate.exactly(math.inf, EstimateSource.ASSUMED)


def estimate_stages(stages: Sequence[Stage], assumed: Estimate, startup: float, has_workers: bool) -> list[Estimate]:
    """One estimate for each stage. `assumed` is the estimate for a task about which nothing is known."""
    if assumed.is_guess and sum(stage.waiting for stage in stages) > _LARGE_GRAPH:
        untimed = assumed._replace(likely=_BOOKKEEPING_SECONDS)
    else:
        untimed = _like_neighbours(stages, assumed) if has_workers else assumed
    similar_tasks: Counter[int] = Counter()
    for stage in stages:
        similar_tasks[stage.function] += stage.tasks
    # Dask's average for a function includes calls from earlier graphs, so a chain's own first call is worth a wait.
    awaiting_chain = all(stage.elapsed < _CHAIN_WAIT * startup for stage in stages)
    return [
        _POSTPONED if stage.speculative and awaiting_chain else _estimate(stage, untimed, similar_tasks[stage.function])
        for stage in stages
    ]


def _estimate(stage: Stage, untimed: Estimate, similar_tasks: int) -> Estimate:
    """`similar_tasks` is how many unfinished tasks call the stage's function."""
    overrun = _overrun(stage)

    def share_spoken_for(observed: float, tasks: int) -> float:
        return min(observed * _SPEAKS_FOR / max(tasks, 1), 1) if similar_tasks + stage.timed > _MANY_TASKS else 1

    if stage.seconds is not None and stage.longest_remembered is not None:
        likely = max(stage.seconds, stage.elapsed)
        return Estimate(likely, likely, max(likely, stage.longest_remembered), EstimateSource.REMEMBERED)
    if stage.seconds is not None and overrun:
        # Each quick task that has ended speaks against the slow ones that are running.
        weight = max(1 / (1 + stage.timed / _SPEAKS_FOR), _LEAST_WEIGHT)
        share = share_spoken_for(stage.running * weight, stage.tasks)
        seconds = stage.seconds + (overrun - stage.seconds) * share
        return Estimate.exactly(seconds, EstimateSource.RUNNING)
    if stage.seconds is not None:
        share = share_spoken_for(stage.timed, similar_tasks) if stage.timed else 1
        seconds = stage.seconds * share + min(untimed.likely, stage.seconds) * (1 - share)
        return Estimate.exactly(seconds, EstimateSource.MEASURED)
    if overrun:
        seconds = overrun * share_spoken_for(stage.running, stage.tasks)
        source = EstimateSource.RUNNING if seconds > untimed.likely else untimed.source
        return Estimate(max(untimed.low, seconds), max(untimed.likely, seconds), max(untimed.high, overrun), source)
    return untimed


def _overrun(stage: Stage) -> float | None:
    """How long the running tasks have run, if that is over twice their measured duration, or there is none."""
    expected = 0 if stage.seconds is None else max(2 * stage.seconds, _LATENESS)
    return stage.elapsed if stage.running and stage.elapsed > expected else None


def _like_neighbours(stages: Sequence[Stage], assumed: Estimate) -> Estimate:
    """Workers will soon measure the untimed tasks, so until then those count for no more than the others do."""
    timed = [(seconds, stage.tasks) for stage in stages if (seconds := _overrun(stage) or stage.seconds) is not None]
    mean = sum(seconds * tasks for seconds, tasks in timed) / max(sum(tasks for _, tasks in timed), 1)
    likely = min(max(mean, assumed.low), assumed.likely)
    source = EstimateSource.NEIGHBOURS if timed and likely == mean else assumed.source
    return assumed._replace(likely=likely, source=source)


class Objective(NamedTuple):
    """Either to finish the work within `target` seconds, or to add every pod that would be busy for `least_busy`.

    The methods take work in pod-seconds, and return the most pods that it justifies, however wide the graph is.
    """

    # The estimate for a task about which nothing is known.
    assumed: Estimate
    description: str
    least_busy: float = 0.0
    target: float | None = None

    def most_to_add(self, work: float) -> float:
        return work / self.target if self.target else math.inf

    def most_to_keep(self, work: float) -> float:
        return work / (self.target or _SECONDS_TO_KEEP)

    def most_for_recurring(self, work: float, expected_work: float) -> float:
        return work / self.target if self.target else (work + expected_work) / self.least_busy


def objective_for(policy: SizingPolicy, startup: float) -> Objective:
    if target := policy.target_duration:
        assumed = Estimate.exactly(_DASK_DEFAULT_SECONDS, EstimateSource.ASSUMED)
        return Objective(assumed, f"to meet the targetDuration of {format_duration(target)}", target=target)
    # At the high end a task outlasts a pod's start-up, so that each task is worth a thread of its own.
    assumed = Estimate(0, _DASK_DEFAULT_SECONDS, _DASK_DEFAULT_SECONDS + startup, EstimateSource.ASSUMED)
    description = f"since a pod takes {format_duration(startup)} to start"
    return Objective(assumed, description, least_busy=policy.least_busy(startup))
