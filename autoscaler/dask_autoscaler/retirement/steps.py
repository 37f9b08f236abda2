"""What can be done next to one pod."""

from dataclasses import dataclass
from enum import StrEnum

from dask_autoscaler.model.drain import Cause, Drain
from dask_autoscaler.model.snapshot import Transport
from dask_autoscaler.model.worker_pod import Member


class Outcome(StrEnum):
    RETIRED = "retired"
    NEVER_JOINED = "never_joined"
    REFUSED = "refused"
    TIMED_OUT = "timed_out"
    UNCONFIRMED = "unconfirmed"


@dataclass(frozen=True)
class Wait:
    member: Member
    why: str


@dataclass(frozen=True)
class Begin:
    member: Member
    drain: Drain


@dataclass(frozen=True)
class Abandon:
    member: Member
    why: str


@dataclass(frozen=True)
class Cordon:
    member: Member


@dataclass(frozen=True)
class Retire:
    member: Member


@dataclass(frozen=True)
class Delegate:
    """Have the scheduler retire one worker of its own choice, which is most likely this member's."""

    member: Member
    cause: Cause


@dataclass(frozen=True)
class Remove:
    member: Member
    cause: Cause
    outcome: Outcome
    # None where the scheduler has let the workers go before we heard by which way.
    transport: Transport | None


Step = Wait | Begin | Abandon | Cordon | Retire | Delegate | Remove
