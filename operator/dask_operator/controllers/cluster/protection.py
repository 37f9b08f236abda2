"""Decides for how long a scheduler's pod is protected from eviction. Nothing here does I/O.

A scheduler cannot hand over, so its eviction loses every task and result. But whoever drains a node must not wait for
work that nobody wants. This one decision sets both the do-not-disrupt annotations and the PodDisruptionBudget.
"""

import math

from dask_autoscaler.scheduler.snapshot import SchedulerView, Snapshot

# Covers the gaps between computations.
AFTER_WORK = 10.0
# Results that nobody uses, and tasks that never start, are protected for this long.
AFTER_USE = 3600.0
# A scheduler does not answer while it takes in a large graph. Past this long it is taken to be hung.
WHILE_SILENT = 300.0
# Results are reported by heartbeat. Those that appear later than this after the last task were scattered.
_LATEST_HEARTBEAT = 30.0


class Protection:
    """Follows one scheduler pod. `is_protected` is what an earlier operator decided, which holds until it answers."""

    def __init__(self, pod_uid: str, is_protected: bool) -> None:
        self.pod_uid = pod_uid
        self._until = math.inf if is_protected else -math.inf
        self._silent_since = math.inf
        self._last: Snapshot | None = None
        self._changed_at = self._scattered_at = -math.inf

    def until(self, view: SchedulerView, now: float, *, broken: bool = False, has_runner: bool = False) -> float:
        """When the protection ends, unless something changes. `has_runner` is whether a job's runner is at work."""
        snapshot = view.snapshot
        if snapshot is None:
            self._silent_since = min(self._silent_since, now)
            if broken:
                self._until = -math.inf
            # A scheduler that was answering and has become slow is busy, with work that we have yet to see.
            has_become_slow = self._last is not None and view.outage is not None and view.outage.slow
            return min(math.inf if has_become_slow else self._until, self._silent_since + WHILE_SILENT)
        self._silent_since = math.inf
        self._note_changes(snapshot, now)
        # A runner's client does not survive its scheduler, even between computations.
        if has_runner or _runs_tasks(snapshot):
            self._until = math.inf
        elif snapshot.has_work:
            self._until = self._last_use(snapshot) + AFTER_USE
        else:
            self._until = min(self._until, now + AFTER_WORK)
        return self._until

    def _note_changes(self, snapshot: Snapshot, now: float) -> None:
        before, self._last = self._last, snapshot
        if before is None or _activity(before) != _activity(snapshot):
            self._changed_at = now
        has_first_results = before is not None and snapshot.holds_results and not before.holds_results
        if has_first_results and now > (snapshot.idle_since or now) + _LATEST_HEARTBEAT:
            self._scattered_at = now

    def _last_use(self, snapshot: Snapshot) -> float:
        """The scheduler's own times are preferred, because they outlast a restart of the operator."""
        if snapshot.meter is None:
            return self._changed_at
        last_task = self._changed_at if snapshot.idle_since is None else snapshot.idle_since
        return max(last_task, snapshot.meter.last_transfer, self._scattered_at)


def _runs_tasks(snapshot: Snapshot) -> bool:
    return snapshot.busy and any(worker.busy for worker in snapshot.workers)


def _activity(snapshot: Snapshot) -> object:
    """Changes whenever tasks are submitted, start or end."""
    counts = snapshot.meter and (snapshot.meter.runnable, snapshot.meter.last_batch)
    return snapshot.busy, _runs_tasks(snapshot), snapshot.holds_results, snapshot.idle_since, counts
