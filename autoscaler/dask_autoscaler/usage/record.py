"""A group's usage record, as it is stored. Every later release must read this format: only add to it."""

import operator
from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import astuple

from dask_autoscaler.model.objects import Json, Model
from dask_autoscaler.model.resize import Resize
from dask_autoscaler.model.work import Batch

FORMAT = 1
# What a pod's time can go to. It is `unknown` while no operator runs, or the scheduler does not answer.
STATES = ("starting", "busy", "idle", "held", "draining", "unknown")


class Use(Struct, frozen=True, array_like=True, omit_defaults=True):
    """Sums over a stretch of time, all in seconds. The first six are pod-seconds, by state."""

    starting: float = 0
    busy: float = 0
    idle: float = 0
    held: float = 0
    draining: float = 0
    unknown: float = 0
    tasks: float = 0
    # The pods that the runnable tasks could have filled, times the time.
    load: float = 0
    # For how long some runnable task had no thread; and that time for each such task, added up.
    queuing: float = 0
    waiting: float = 0
    # Megabytes of results, times the time.
    results: float = 0

    @property
    def by_state(self) -> dict[str, float]:
        return dict(zip(STATES, astuple(self), strict=False))

    @property
    def pod_seconds(self) -> float:
        return sum(self.by_state.values())

    def __add__(self, other: "Use") -> "Use":
        return Use(*map(operator.add, astuple(self), astuple(other)))

    def __mul__(self, factor: float) -> "Use":
        return Use(*(each * factor for each in astuple(self)))

    def rounded(self) -> "Use":
        """Whole numbers are written shorter."""
        return Use(*(int(each) if each % 1 == 0 else each for each in (round(each, 2) for each in astuple(self))))


def total(uses: Iterable[Use]) -> Use:
    return sum(uses, Use())


class Period(Struct, frozen=True, array_like=True):
    """Times are seconds since the epoch. A time in which the group had no pod has no period."""

    since: float
    until: float
    use: Use

    def within(self, since: float, until: float) -> Use:
        overlap = min(self.until, until) - max(self.since, since)
        return self.use * (overlap / (self.until - self.since)) if overlap > 0 else Use()


class Setup(Model, frozen=True, omit_defaults=True):
    """How a group was set up, from one time until the next setup's."""

    since: float
    # The autoscaler's settings, as written; or else the fixed size.
    settings: Json | None = None
    replicas: int = 0
    # One pod's: CPU in cores, memory in bytes, and whatever else by its name.
    requests: dict[str, float] = {}


class Record(Model, frozen=True, kw_only=True):
    """The lists are in order of time, and hold seven days up to `until`. `totals` go back to the beginning."""

    format: int = FORMAT
    until: float = 0
    totals: Use = Use()
    periods: tuple[Period, ...] = ()
    resizes: tuple[Resize, ...] = ()
    setups: tuple[Setup, ...] = ()
    batches: tuple[Batch, ...] = ()
    # Of one pod, as last known.
    startup_seconds: float = 0
    threads: int = 1
    memory: int | None = None
    # At `until`: the pods that there were, and the task-seconds that the scheduler had counted for their workers.
    pods: int = 0
    metered: float = 0

    def use_within(self, since: float, until: float) -> Use:
        return total(period.within(since, until) for period in self.periods)

    def setup_at(self, time: float) -> Setup:
        """Before the oldest that is kept, that one."""
        earlier = [setup for setup in self.setups if setup.since <= time]
        return earlier[-1] if earlier else self.setups[0] if self.setups else Setup(0)
