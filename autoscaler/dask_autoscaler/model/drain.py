"""A drain: why a pod is leaving, and since when."""

from dataclasses import dataclass
from datetime import UTC, datetime
from enum import StrEnum

import msgspec

from dask_autoscaler.model.objects import Object, Pod

DRAIN_ANNOTATION = "autoscaler.dask.org/drain"


class Cause(StrEnum):
    IDLE = "idle"
    ORDER = "order"
    ROLLOUT = "rollout"
    EVICTION = "eviction"

    @property
    def ordered(self) -> bool:
        return self in (Cause.ORDER, Cause.ROLLOUT)


@dataclass(frozen=True)
class DrainPolicy:
    timeout: float = 600.0
    lifo: bool = True


class _Record(msgspec.Struct):
    cause: Cause
    since: datetime


@dataclass(frozen=True, slots=True)
class Drain:
    cause: Cause
    since: float
    grace_period: float = 0.0

    def deadline(self, policy: DrainPolicy) -> float:
        """When waiting for tasks must end. The autoscaler's own drains wait for ever."""
        if self.cause is Cause.EVICTION:
            return self.since + self.grace_period - min(self.grace_period / 3, 30)  # time to move results
        return self.since + policy.timeout if self.cause.ordered else float("inf")

    def annotation(self) -> str:
        return msgspec.json.encode(_Record(self.cause, datetime.fromtimestamp(self.since, UTC))).decode()

    @classmethod
    def recorded_on(cls, holder: Object) -> "Drain | None":
        try:
            record = msgspec.json.decode(holder.metadata.annotations[DRAIN_ANNOTATION], type=_Record)
        except (KeyError, msgspec.DecodeError):
            return None
        return cls(record.cause, record.since.timestamp())

    @classmethod
    def of_terminating(cls, pod: Pod) -> "Drain":
        """An eviction needs no annotation: the pod's deletion timestamp is its record."""
        assert pod.metadata.deletion_timestamp
        grace_period = pod.metadata.deletion_grace_period_seconds
        return cls(Cause.EVICTION, pod.metadata.deletion_timestamp.timestamp() - grace_period, grace_period)
