"""The work that a scheduler's workers have finished, as the probe's usage meter counts it."""

from collections.abc import Mapping
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

from dask_autoscaler.model.memory import Need

_Count = Annotated[int, Meta(ge=0, le=10**12)]
_Seconds = Annotated[float, Meta(ge=0, le=1e12)]
# In place of a function's hash, where the tasks of several are counted together. No duration is remembered for it.
SEVERAL_FUNCTIONS = 0


class Batch(Struct, frozen=True, array_like=True):
    """Finished tasks of one task group that were submitted together. Stored as an array: add fields only at the end."""

    # Each scheduler process numbers its batches from 1.
    number: _Count
    since: _Seconds
    until: _Seconds
    tasks: _Count
    # The running time of all the tasks together, and of the longest one.
    seconds: _Seconds
    longest: _Seconds
    # How many of the tasks could run in parallel.
    width: _Count
    # Dask's estimate of one task's duration at submission, or -1 if it had never timed such a task.
    expected: Annotated[float, Meta(ge=-1, le=1e12)] = -1
    # Hashes of the names of the tasks' prefix and task group.
    function: _Count = SEVERAL_FUNCTIONS
    group: _Count = 0
    # The batches that this one depended on. Numbers repeat after a restart, so each means the latest earlier match.
    after: Annotated[tuple[_Count, ...], Meta(max_length=8)] = ()
    is_shuffle_barrier: bool = False
    # How many submissions were merged into this batch to shrink the record. A replay spreads them evenly.
    rounds: Annotated[int, Meta(ge=1, le=10**12)] = 1


class MeteredBatch(NamedTuple):
    """A batch, with the workers that ran its last few tasks."""

    batch: Batch
    workers: tuple[str, ...]


class MeterReading(Struct, frozen=True):
    """What the probe has counted since `started`, by worker address. It includes the last few hundred that left."""

    started: float
    task_seconds: Mapping[str, float] = {}
    # Tasks that are running, or wait only for a thread.
    runnable: int = 0
    # The latest few hundred batches, oldest first.
    batches: tuple[MeteredBatch, ...] = ()
    # Some of the resources and workers that tasks are restricted to, and that no running worker matches.
    unmet: tuple[str, ...] = ()
    # Only while the probe cannot count the load: the needs of isolated tasks, each with how many were seen to have it.
    isolated: tuple[tuple[Need, int], ...] = ()

    @property
    def last_batch(self) -> int:
        return self.batches[-1].batch.number if self.batches else 0
