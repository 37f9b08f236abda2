"""How a pod's leaving turned out."""

from enum import StrEnum
from typing import NamedTuple

from msgspec import Struct

from dask_autoscaler.model.cause import Cause
from dask_autoscaler.model.problems import Problem
from dask_autoscaler.model.snapshot import Transport
from dask_autoscaler.model.worker_pod import WorkerPod

REFUSED = Problem(
    "RetirementRefused", "the scheduler refused to retire it: it hosts an actor, or no worker could take its results"
)


class Outcome(StrEnum):
    """The `outcome` label of the retirements metric."""

    RETIRED = "retired"
    NEVER_JOINED = "never_joined"
    # Its workers went before we had retired them, or while we were restarting, and no loss is known.
    ALREADY_GONE = "already_gone"
    REFUSED = "refused"
    TIMED_OUT = "timed_out"
    # Its workers stopped by themselves during the drain, and took work with them.
    LOST = "lost"
    UNCONFIRMED = "unconfirmed"


class Dropped(NamedTuple):
    """The running tasks, and the results with no other copy, that went with a pod's workers."""

    tasks: int
    results: int


class Departure(Struct, frozen=True):
    """One attempt to remove a pod, as it is reported. Only `REFUSED` leaves the pod in place."""

    # With the workers that it last had.
    pod: WorkerPod
    cause: Cause
    outcome: Outcome
    transport: Transport
    # None where the scheduler has not said.
    dropped: Dropped | None = None
    # The results that outlived its workers because they had been copied ahead of the drain.
    saved: int = 0
