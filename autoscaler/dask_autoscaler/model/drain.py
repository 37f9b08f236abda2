"""A drain: why a pod is leaving, and since when."""

from datetime import UTC, datetime
from enum import StrEnum

import msgspec
from msgspec import Struct

from dask_autoscaler.model.objects import Object, Pod

DRAIN_ANNOTATION = "autoscaler.dask.org/drain"


class Cause(StrEnum):
    """Why a pod leaves. `retirement/phases.py` has the rules for each."""

    IDLE = "idle"
    ORDER = "order"
    ROLLOUT = "rollout"
    EVICTION = "eviction"


def time_for_tasks(grace_period: float, held_bytes: int) -> float:
    """What is left of an eviction's time once some is set aside for moving results."""
    return grace_period - min(max(30, seconds_to_move(held_bytes)), grace_period / 3)


def seconds_to_move(held_bytes: int) -> float:
    """At a pace that a disk and a modest network can keep up."""
    return held_bytes / 20e6


class _Record(Struct, omit_defaults=True, rename="camel"):
    cause: Cause
    since: datetime
    replicas: int | None = None
    called_off: bool = False


class Drain(Struct, frozen=True):
    """It is stored on the pod's Kubernetes object, so that a successor finishes this drain and starts no other."""

    cause: Cause
    since: float
    # An eviction's, which the kubelet enforces.
    grace_period: float = 0.0
    # The count that a requested scale-down was for, by which a later change of the count is noticed.
    replicas: int | None = None
    # Nobody asks for it any more, but its cordon cannot be undone. It goes on with no deadline.
    called_off: bool = False

    def annotation(self) -> str:
        record = _Record(self.cause, datetime.fromtimestamp(self.since, UTC), self.replicas, self.called_off)
        return msgspec.json.encode(record).decode()

    @classmethod
    def recorded_on(cls, holder: Object) -> "Drain | None":
        try:
            record = msgspec.json.decode(holder.metadata.annotations[DRAIN_ANNOTATION], type=_Record)
        except (KeyError, msgspec.DecodeError):
            return None
        return cls(record.cause, record.since.timestamp(), replicas=record.replicas, called_off=record.called_off)

    @classmethod
    def of_terminating(cls, pod: Pod) -> "Drain":
        """An eviction needs no annotation: the pod's deletion timestamp is its record."""
        assert pod.metadata.deletion_timestamp
        grace_period = pod.metadata.deletion_grace_period_seconds
        return cls(Cause.EVICTION, pod.metadata.deletion_timestamp.timestamp() - grace_period, grace_period)
