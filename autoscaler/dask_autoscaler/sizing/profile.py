"""What similar groups have learnt, for a new one to begin with. Each figure gives way to the first measurement."""

from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from dask_autoscaler.kube.objects import Model
from dask_autoscaler.scheduler.load import Load, Stage
from dask_autoscaler.scheduler.snapshot import SEVERAL_FUNCTIONS
from dask_autoscaler.sizing.shape import Shape
from dask_autoscaler.units import Amount, Count, Name, Time

MOST_DURATIONS, MOST_NEEDS = 150, 20
# A running task overruns its remembered duration once it has taken twice the longest, and this many seconds more.
_SLACK = 1.0


class Duration(Struct, frozen=True, array_like=True):
    """How long the tasks of one function took. The function is a hash, as in a `Batch`."""

    function: Count
    mean: Amount
    longest: Amount


class WorkloadProfile(Model, frozen=True, omit_defaults=True):
    """It is stored: only add to it."""

    # The workload key. Groups with the same one learn from each other.
    likeness: Name = ""
    until: Time = 0
    startup_seconds: Amount | None = None
    # One pod, as its workers reported it.
    processes: Annotated[int, Meta(ge=1, le=10_000)] = 1
    threads: Annotated[int, Meta(ge=1, le=2**20)] | None = None
    memory: Count | None = None
    resources: Annotated[tuple[tuple[Name, Amount], ...], Meta(max_length=100)] = ()
    durations: Annotated[tuple[Duration, ...], Meta(max_length=MOST_DURATIONS)] = ()
    # The kinds of task that had to run alone, and the size of pod that each needed.
    needs: Annotated[tuple[tuple[Name, Count], ...], Meta(max_length=MOST_NEEDS)] = ()

    def completing(self, declared: Shape) -> Shape:
        """What the pod spec says comes first, since the spec may have changed."""
        if self.threads is None:
            return declared
        return replace(
            declared,
            processes=self.processes if declared.threads is None else declared.processes,
            threads=declared.threads or self.threads,
            memory=declared.memory or self.memory,
            resources=dict(self.resources if declared.may_have_more_resources else ()) | dict(declared.resources),
        )

    def fill_durations(self, load: Load) -> Load:
        """The load with a remembered duration for each stage that has not been timed, and has not overrun it."""
        known = {duration.function: duration for duration in self.durations if duration.function != SEVERAL_FUNCTIONS}

        def informed(stage: Stage) -> Stage:
            duration = known.get(stage.function) if stage.seconds is None else None
            if duration is None or stage.elapsed > 2 * duration.longest + _SLACK:
                return stage
            return replace(stage, seconds=duration.mean, longest_remembered=duration.longest, speculative=False)

        return replace(load, stages=tuple(map(informed, load.stages))) if known else load
