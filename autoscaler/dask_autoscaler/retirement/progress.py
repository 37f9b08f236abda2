"""What has passed between us and the scheduler about one pod. It is safe to forget, at the cost of a repeat."""

import math

from msgspec import Struct
from msgspec.structs import replace

from dask_autoscaler.model.calls import Action, Reply
from dask_autoscaler.model.drain import Cause
from dask_autoscaler.model.snapshot import Transport
from dask_autoscaler.model.worker_pod import WorkerPod

# The first heartbeat after a cordon may have been written before it.
QUIET_HEARTBEATS = 2


class Progress(Struct, frozen=True):
    """Each method gives the progress after one more thing has happened."""

    calling: bool = False
    called_at: float = -math.inf
    # The pod as it was when it was last named in a call.
    as_called: WorkerPod | None = None
    # Set once the scheduler has confirmed, and until a worker joins from the pod again.
    retired_by: Transport | None = None
    # Set where the scheduler was left to choose, so that the pod has no record.
    delegated: Cause | None = None
    refusals: int = 0
    refused_at: float = -math.inf
    heartbeats: tuple[float, ...] = ()
    quiet_heartbeats: int = 0

    @property
    def quiet(self) -> bool:
        return self.quiet_heartbeats >= QUIET_HEARTBEATS

    def after_calling(self, pod: WorkerPod, now: float, delegated: Cause | None) -> "Progress":
        return replace(self, calling=True, called_at=now, as_called=pod, delegated=delegated)

    def after_reply(self, pod: WorkerPod, reply: Reply, now: float) -> "Progress":
        ended, accepted = replace(self, calling=False), reply.accepted
        passed_over = reply.call.action is Action.CHOOSE and accepted and accepted.isdisjoint(pod.addresses)
        if accepted is None or passed_over:
            return ended
        if not accepted.issuperset(pod.addresses):
            # Or already gone, which looks the same; the next snapshot tells.
            return replace(ended, refusals=self.refusals + 1, refused_at=now)
        return ended if reply.call.action is Action.CORDON else replace(ended, retired_by=reply.transport)

    def after_seeing(self, pod: WorkerPod) -> "Progress":
        """`pod` has workers. Counts the heartbeats in a row in which it was cordoned and ran nothing."""
        if self.retired_by:
            return Progress()  # the kubelet has restarted a retired worker, so its drain starts again
        beats = tuple(worker.last_heartbeat for worker in pod.workers)
        if pod.running_tasks or not all(worker.cordoned for worker in pod.workers):
            return replace(self, heartbeats=(), quiet_heartbeats=0)
        if len(beats) != len(self.heartbeats):
            return replace(self, heartbeats=beats, quiet_heartbeats=0)
        if all(new > old for new, old in zip(beats, self.heartbeats, strict=True)):
            return replace(self, heartbeats=beats, quiet_heartbeats=self.quiet_heartbeats + 1)
        return self

    def recently_refused(self, pod: WorkerPod, now: float) -> bool:
        """Asking again pauses the worker for a moment, so back off until it holds nothing."""
        if not self.refusals:
            return False
        urgent = pod.cause is Cause.EVICTION or not pod.holds_results
        return now < self.refused_at + (1 if urgent else min(5 * 2 ** min(self.refusals, 6), 300))
