"""What has passed between us and the scheduler about one pod. It is safe to forget, at the cost of a repeat."""

import math
from dataclasses import dataclass, replace

from dask_autoscaler.model.drain import Cause
from dask_autoscaler.model.snapshot import Transport
from dask_autoscaler.model.worker_pod import Member

# The first heartbeat after a cordon may have been written before it.
QUIET_HEARTBEATS = 2


@dataclass(frozen=True)
class Progress:
    calling: bool = False
    called_at: float = -math.inf
    # The member as it was when it was last named in a call.
    as_called: Member | None = None
    # Set once the scheduler has confirmed. `cause` is for a pod that the scheduler chose, which has no record.
    retired_by: Transport | None = None
    cause: Cause | None = None
    refusals: int = 0
    refused_at: float = -math.inf
    heartbeats: tuple[float, ...] = ()
    quiet_heartbeats: int = 0

    @property
    def quiet(self) -> bool:
        return self.quiet_heartbeats >= QUIET_HEARTBEATS

    def after_seeing(self, member: Member) -> "Progress":
        """Count the heartbeats in a row in which a cordoned pod ran nothing."""
        beats = tuple(worker.last_heartbeat for worker in member.workers)
        if member.running_tasks or not all(worker.cordoned for worker in member.workers):
            return replace(self, heartbeats=(), quiet_heartbeats=0)
        if len(beats) != len(self.heartbeats):
            return replace(self, heartbeats=beats, quiet_heartbeats=0)
        if all(new > old for new, old in zip(beats, self.heartbeats, strict=True)):
            return replace(self, heartbeats=beats, quiet_heartbeats=self.quiet_heartbeats + 1)
        return self

    def recently_refused(self, member: Member, now: float) -> bool:
        """Asking again pauses the worker for a moment, so back off until it holds nothing."""
        if not self.refusals:
            return False
        urgent = member.cause is Cause.EVICTION or not member.holds_results
        return now < self.refused_at + (1 if urgent else min(5 * 2 ** min(self.refusals, 6), 300))
