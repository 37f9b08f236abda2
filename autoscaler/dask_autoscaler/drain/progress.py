"""Follows the calls, replies and heartbeats of each drain, and works out from them what a pod's departure cost.

Forgetting all this is safe: a call is then only repeated.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from enum import StrEnum
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from dask_autoscaler.drain.causes import Cause
from dask_autoscaler.pods import WorkerPod
from dask_autoscaler.problems import Problem
from dask_autoscaler.scheduler.calls import Action, Call, Reply
from dask_autoscaler.scheduler.snapshot import Exit, Outage, Snapshot, Transport, Worker
from dask_autoscaler.settings import DrainPolicy

REFUSED = Problem(
    "RetirementRefused", "the scheduler refused to retire it: it hosts an actor, or no worker could take its results"
)
# The first heartbeat that arrives after a cordon may have been sent before it, so only the second can be trusted.
_TRUSTED_HEARTBEATS = 2
RETRY_INTERVAL = 2.0
# After this long with no further failure, the scheduler no longer counts as unable to retire workers.
FAILURE_LIFETIME = 10.0
# After so many error replies to a cordon in a row, drains go on without cordons for a while, as they do without RPC.
CORDON_ATTEMPTS = 3
CORDON_BACKOFF = 60.0


class Progress(Struct, frozen=True):
    """Each `after_` method returns the progress once one more thing has happened."""

    # The call that is in flight.
    call: Call | None = None
    last_action: Action | None = None
    called_at: float = -math.inf
    held_bytes_at_call: int = 0
    force_retired: bool = False
    # Whether any of the pod's workers was force-retired, in this run of its container or an earlier one.
    timed_out: bool = False
    # The pod as it was when it last had workers.
    last_seen: WorkerPod | None = None
    # Workers that left the pod during the drain, after which the kubelet started new ones.
    earlier_workers: tuple[Worker, ...] = ()
    # Set from the scheduler's confirmation until a worker joins from the pod again.
    retired_by: Transport | None = None
    # Set where the scheduler was left to choose whom to retire, so that no drain is stored on the pod yet.
    delegated: Cause | None = None
    refusals: int = 0
    refused_at: float = -math.inf
    # The time of each worker's last heartbeat; how many have come since the cordon; and how many in a row show no task.
    heartbeats: tuple[float, ...] = ()
    cordoned_heartbeats: int = 0
    quiet_heartbeats: int = 0

    @property
    def heard_since_cordon(self) -> bool:
        return self.cordoned_heartbeats >= _TRUSTED_HEARTBEATS

    @property
    def quiet(self) -> bool:
        return self.quiet_heartbeats >= _TRUSTED_HEARTBEATS

    @property
    def calling(self) -> bool:
        return self.call is not None

    @property
    def retired(self) -> bool:
        """For a pod whose workers have gone. A call in flight counts: the scheduler closes them before it replies."""
        return self.retired_by is not None or (self.call is not None and self.call.action is Action.RETIRE)

    def recently_refused(self, pod: WorkerPod, now: float) -> bool:
        """Each attempt stops the worker for a moment, so attempts back off unless time is short or it is empty."""
        urgent = pod.terminating or not pod.holds_results
        return now < self.refused_at + (1 if urgent else min(5 * 2 ** min(self.refusals, 6), 300))

    def after_calling(self, pod: WorkerPod, call: Call, now: float, delegated: Cause | None) -> "Progress":
        called = replace(self, call=call, last_action=call.action, called_at=now, delegated=delegated)
        called = replace(called, last_seen=pod, held_bytes_at_call=pod.held_bytes)
        return replace(called, force_retired=True, timed_out=True) if call.action is Action.FORCE_RETIRE else called

    def after_reply(self, pod: WorkerPod, reply: Reply, now: float) -> "Progress":
        if reply.call is not self.call:
            return self
        ended, accepted, action = replace(self, call=None), reply.accepted, reply.call.action
        if accepted is None or action is Action.FORCE_RETIRE or not reply.protected.isdisjoint(pod.addresses):
            return ended
        if action is Action.CHOOSE and accepted and accepted.isdisjoint(pod.addresses):  # it chose other pods
            return ended
        if not accepted.issuperset(pod.addresses):
            # A worker that had already gone looks the same as a refused one. The next snapshot tells them apart.
            return replace(ended, refusals=self.refusals + 1, refused_at=now)
        return ended if action is Action.CORDON else replace(ended, retired_by=reply.transport)

    def after_seeing(self, pod: WorkerPod, snapshot: Snapshot) -> "Progress":
        """For a pod that has workers."""
        if self.retired_by or (self.last_seen and set(pod.addresses).isdisjoint(self.last_seen.addresses)):
            # The kubelet has restarted the pod's worker, so its drain starts again.
            earlier = (*self.earlier_workers, *(self.last_seen.workers if self.last_seen else ()))
            return Progress(timed_out=self.timed_out, last_seen=pod, earlier_workers=earlier)
        seen = replace(self, last_seen=pod)
        if self.call and not pod.silent and _may_be_stuck(self.call, snapshot):
            seen = replace(seen, call=None, called_at=-math.inf)  # so that the call is made again
        return seen._counting_heartbeats(pod)

    def _counting_heartbeats(self, pod: WorkerPod) -> "Progress":
        beats = tuple(worker.last_heartbeat for worker in pod.workers)
        if not all(worker.cordoned for worker in pod.workers):
            return replace(self, heartbeats=(), cordoned_heartbeats=0, quiet_heartbeats=0)
        if len(beats) != len(self.heartbeats):
            return replace(self, heartbeats=beats, cordoned_heartbeats=0, quiet_heartbeats=0)
        if not all(new > old for new, old in zip(beats, self.heartbeats, strict=True)):
            return replace(self, quiet_heartbeats=0) if pod.running_tasks else self
        quiet = 0 if pod.running_tasks else self.quiet_heartbeats + 1
        return replace(self, heartbeats=beats, cordoned_heartbeats=self.cordoned_heartbeats + 1, quiet_heartbeats=quiet)


def _may_be_stuck(call: Call, snapshot: Snapshot) -> bool:
    """Whether a worker has fallen silent since the call began, or all the recipients that it names have left."""
    staying = (worker.address for worker in snapshot.workers if not worker.cordoned)
    lost_recipients = bool(call.recipients) and set(call.recipients).isdisjoint(staying)
    return lost_recipients or not set(snapshot.silent_workers) <= set(call.silent)


_NO_PROGRESS = Progress()


class CallLog(Struct, frozen=True):
    """All of a group's drains. Each `after_` method returns the log once one more thing has happened."""

    # By pod UID.
    progress: Mapping[str, Progress] = {}
    last_outage: Outage | None = None
    failed_at: float = -math.inf
    last_transport: Transport | None = None
    cordon_errors: int = 0
    cordoning_suspended_until: float = -math.inf

    def progress_of(self, pod: WorkerPod) -> Progress:
        return self.progress.get(pod.uid, _NO_PROGRESS)

    def outage(self, now: float) -> Outage | None:
        """Set while retirements keep failing, even if the scheduler answers everything else."""
        return self.last_outage if now < self.failed_at + FAILURE_LIFETIME else None

    def after_reply(self, reply: Reply, now: float) -> "CallLog":
        called = (pod for pod in reply.call.pods if pod.uid in self.progress)
        changed = {pod.uid: self.progress[pod.uid].after_reply(pod, reply, now) for pod in called}
        log = replace(self, progress={**self.progress, **changed})
        if reply.call.action is Action.FORCE_RETIRE:  # the pod is removed whatever the reply says
            return log
        if reply.accepted is None:
            before = self.outage(now)
            outage = Outage(before.since if before else now, reply.error) if reply.error else None
            log = replace(log, last_outage=outage, failed_at=now)
            return log._after_cordon_error(now) if reply.cordon_error else log
        log = replace(log, last_outage=None, failed_at=-math.inf)
        if reply.call.action is Action.CORDON:
            return replace(log, cordon_errors=0)
        return replace(log, last_transport=reply.transport)

    def _after_cordon_error(self, now: float) -> "CallLog":
        if self.cordon_errors + 1 < CORDON_ATTEMPTS:
            return replace(self, cordon_errors=self.cordon_errors + 1)
        return replace(self, cordon_errors=0, cordoning_suspended_until=now + CORDON_BACKOFF)

    def after_seeing(self, pods: Sequence[WorkerPod], snapshot: Snapshot, unreported: Collection[str]) -> "CallLog":
        """Forgets the pods that have gone, except those whose departure is still `unreported`."""
        progress = {uid: each for uid, each in self.progress.items() if uid in unreported}
        for pod in pods:
            if pod.uid in self.progress or pod.drain:
                before = self.progress.get(pod.uid, Progress())
                progress[pod.uid] = before.after_seeing(pod, snapshot) if pod.joined else before
        return replace(self, progress=progress)

    def after_calling(self, call: Call, now: float, delegated: Cause | None = None) -> "CallLog":
        called = {pod.uid: self.progress_of(pod).after_calling(pod, call, now, delegated) for pod in call.pods}
        return replace(self, progress={**self.progress, **called})


# How a drain has turned out


class Outcome(StrEnum):
    """The `outcome` label of the retirements metric."""

    RETIRED = "retired"
    NEVER_JOINED = "never_joined"
    # Its workers went before we had retired them, or while we were restarting, and no loss is known.
    ALREADY_GONE = "already_gone"
    REFUSED = "refused"
    TIMED_OUT = "timed_out"
    # Its workers stopped by themselves during the drain, and took work with them. Or its node was lost.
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


def departure_of(
    pod: WorkerPod, cause: Cause, calls: CallLog, snapshot: Snapshot | None, policy: DrainPolicy, now: float
) -> Departure:
    """For a pod that was draining, and has no worker left. The scheduler's record of each exit comes first."""
    progress, exits = calls.progress_of(pod), snapshot.exits if snapshot else {}
    earlier = ((worker, exits.get(worker.address)) for worker in progress.earlier_workers)
    earlier_with_losses = [worker for worker, exit in earlier if exit and (exit.assigned or exit.lost_results)]
    last_seen = replace(pod, workers=(*earlier_with_losses, *(progress.last_seen or pod).workers))
    overdue = pod.drain is not None and now >= pod.drain.deadline(last_seen, policy)
    dropped = _recorded_loss(last_seen, progress, exits) or _presumed_loss(last_seen, progress, overdue)
    if last_seen.is_lost:
        outcome = Outcome.LOST
    elif dropped == Dropped(0, 0) or (dropped is None and progress.retired and not overdue):
        outcome = Outcome.RETIRED
    # A drain that timed out may have been called off since, and then has no deadline any more.
    elif last_seen.joined and (overdue or progress.timed_out):
        outcome = Outcome.TIMED_OUT
    else:
        outcome = Outcome.LOST if dropped else Outcome.ALREADY_GONE
    saved = sum(exits[address].saved_results for address in last_seen.addresses if address in exits)
    transport = progress.retired_by or calls.last_transport or Transport.RPC
    return Departure(last_seen, cause, outcome, transport, dropped, saved)


def _recorded_loss(pod: WorkerPod, progress: Progress, exits: Mapping[str, Exit]) -> Dropped | None:
    if not pod.joined or not all(address in exits for address in pod.addresses):
        return None
    tasks = 0
    for worker in pod.workers:
        # Tasks that were assigned and had not started are no loss, and a cordoned worker starts none.
        count_is_current = progress.heard_since_cordon and worker.cordoned and not worker.silent
        could_run = worker.running if count_is_current else max(worker.running, worker.threads)
        tasks += min(exits[worker.address].assigned, could_run)
    return Dropped(tasks, sum(exits[address].lost_results for address in pod.addresses))


def _presumed_loss(pod: WorkerPod, progress: Progress, overdue: bool) -> Dropped | None:
    """From the pod's last snapshot. Before the deadline that proves no loss: its preStop hook may have retired it."""
    if not (pod.joined and pod.described):
        return None
    if progress.retired:
        return Dropped(pod.running_tasks if overdue else 0, pod.untransferable.results if pod.untransferable else 0)
    return Dropped(pod.running_tasks, pod.results) if overdue else None
