"""A group's usage record, as it is stored. Every later release must read this format: only add to it."""

import operator
from collections.abc import Iterable
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import astuple

from dask_autoscaler.model.experience import Experience
from dask_autoscaler.model.objects import Json, Model
from dask_autoscaler.model.resize import Resize
from dask_autoscaler.model.units import Amount, Count, Name, Time
from dask_autoscaler.model.work import Batch

FORMAT = 1
# The states that pod time is divided into. `unknown` is while the operator is down or the scheduler does not answer.
STATES = ("starting", "busy", "idle", "held", "draining", "restarting", "unknown")
INCIDENTS = ("deaths", "out_of_memory", "preemptions", "fallbacks", "tasks_redone", "results_lost")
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

    # One more state, and the part of `starting` in which a pod had no node.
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
        return Use(*(each * factor for each in astuple(self)))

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


class Companion(Struct, frozen=True, array_like=True):
    """The time for which a pod of the cluster's `scheduler` or the job's `runner` had a node."""

    component: Name
    since: Time
    until: Time
    requests: Requests


class Record(Model, frozen=True, kw_only=True):
    """One group's history. The lists have the oldest first, as `ageing.py` keeps them. `totals` cover all time."""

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
    # Whose it is: the group, the kind of its cluster or job, and the labels of that.
    group: Name = ""
    kind: Name = ""
    labels: Labels = ()
    companions: tuple[Companion, ...] = ()
    # The most bytes and cores that one ordinary pod's workers were seen to use.
    peak_memory: Count = 0
    peak_cpu: Amount = 0
    # Without the durations, which follow from `batches`.
    learnt: Experience = Experience()

    def use_within(self, since: float, until: float) -> Use:
        return total(each.within(since, until) for each in self.periods if since < each.until and each.since < until)

    def setup_at(self, time: float) -> Setup:
        """The setup in effect at `time`. For a time before all stored setups, the oldest one."""
        earlier = [setup for setup in self.setups if setup.since <= time]
        return earlier[-1] if earlier else self.setups[0] if self.setups else Setup(0)
