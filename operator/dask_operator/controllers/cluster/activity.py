"""What follows from a cluster being busy or idle: pinning its node, the idle timeout, and graceful deletion."""

import math
from dataclasses import dataclass

from dask_autoscaler.model.snapshot import SchedulerView, Snapshot
from dask_autoscaler.model.units import LONGEST_DURATION
from dask_operator.resources.cluster import Cluster, SchedulerRun

UNPIN_AFTER = 10.0
LONGEST_IDLE_NOTICE = 60.0
# Results are reported by heartbeat, so one look at an empty scheduler could miss a scatter just before it.
QUIET_CONFIRMATION = 1.5


@dataclass
class Activity:
    """What the cluster controller remembers between passes."""

    last_work_at: float = -math.inf
    working: bool = False
    replaceable_since: float | None = None
    deletion_seen_at: float = math.inf
    suspension_seen_at: float = math.inf
    # The idle deletion time that a Warning was given for.
    warned_of: float | None = None
    spared_until: float = -math.inf
    # The scheduler that is being followed, which is ahead of the stored status; and what it last said.
    run: SchedulerRun | None = None
    last_snapshot: Snapshot | None = None

    def pinned_until(self, snapshot: Snapshot | None, was_pinned: bool, now: float) -> float:
        """Gaps between computations keep the pin, and a scheduler that does not answer stays as it was."""
        working = snapshot.has_work if snapshot else was_pinned
        if working or self.working:
            self.last_work_at = now
        self.working = working
        return math.inf if working else self.last_work_at + UNPIN_AFTER


def idle_deletion_time(cluster: Cluster, snapshot: Snapshot | None) -> float | None:
    if not cluster.spec.idle_seconds or snapshot is None or snapshot.idle_since is None:
        return None
    # The scheduler's clock is believed only so far: it cannot have been idle before the cluster was made.
    idle_since = min(max(snapshot.idle_since, cluster.created), cluster.created + LONGEST_DURATION)
    return idle_since + cluster.spec.idle_seconds


def idle_notice_period(cluster: Cluster) -> float:
    return min(cluster.spec.idle_seconds / 2, LONGEST_IDLE_NOTICE)


def shutdown_deadline(cluster: Cluster) -> float:
    deleted = cluster.metadata.deletion_timestamp
    return deleted.timestamp() + cluster.spec.shutdown_seconds if deleted else math.inf


def is_idle(snapshot: Snapshot | None, asked_at: float) -> bool:
    """Where only heartbeats tell, they must have had time to show a task that began just before we asked."""
    if snapshot is None or snapshot.busy:
        return False
    return snapshot.idle_since is not None or snapshot.taken_at >= asked_at + QUIET_CONFIRMATION


def heard_since(scheduler: SchedulerView, moment: float) -> Snapshot | None:
    return scheduler.snapshot if scheduler.snapshot and scheduler.snapshot.taken_at >= moment else None
