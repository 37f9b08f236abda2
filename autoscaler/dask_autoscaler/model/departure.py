"""How a pod's leaving turned out."""

from enum import StrEnum

from msgspec import Struct

from dask_autoscaler.model.drain import Cause
from dask_autoscaler.model.snapshot import Transport
from dask_autoscaler.model.worker_pod import WorkerPod


class Outcome(StrEnum):
    """The `outcome` label of the retirements metric."""

    RETIRED = "retired"
    NEVER_JOINED = "never_joined"
    # Its workers went before we had retired them, or while a predecessor did.
    ALREADY_GONE = "already_gone"
    REFUSED = "refused"
    TIMED_OUT = "timed_out"
    UNCONFIRMED = "unconfirmed"


class Departure(Struct, frozen=True):
    """One attempt to remove a pod, as it is reported. Only `REFUSED` leaves the pod in place."""

    # With the workers that it last had.
    pod: WorkerPod
    cause: Cause
    outcome: Outcome
    transport: Transport
    results_saved: bool = True
