"""Whether a loss could have been avoided. It is excused only if the models' records show no recipient, or no time."""

import math
from collections.abc import Mapping
from enum import StrEnum

from dask_autoscaler.simulation.dask import seconds_to_copy
from dask_autoscaler.simulation.kubernetes import SimFleet, SimPod
from dask_autoscaler.simulation.scheduler import IDLE_PROCESS_BYTES, POLL_INTERVAL, SPILL_SHARE
from dask_autoscaler.simulation.tasks import SimWorker
from harness.simulation.copying import is_precious
from harness.simulation.kubernetes import PROBE_GRACE_PERIOD, FaultyFleet
from harness.simulation.records import Ending, Loss, WorkerLog
from harness.simulation.world import FaultyWorld
from tests.simulation.requests import UserRequests

# The figures that the reference promises. They are not imported, so that a change to the planner's is noticed.
LIFO_AFTER = 30.0
SILENT_AFTER = 15.0
HOOK_WAITS_FOR_RECIPIENT = 30.0
LEAST_SHARE_FOR_TASKS = 2 / 3
BACKUP_WITHIN = 5.0
# A deletion timestamp is rounded to the second, and the operator's clock is set to within a second.
_CLOCK_ERROR = 2.0


class Excuse(StrEnum):
    """Why something that was lost could not have been saved. Each quotes a limit from docs/reference/draining.md."""

    NO_HOOK = "Anything on an evicted pod that has no preStop hook"
    NO_NOTICE = "Running tasks on a node that fails or whose notice runs out"
    NOT_BARRED = "a task that a starting worker takes after its pod was deleted"
    OUTLASTED = "A task or a shuffle that outlasts the deadline"
    SHUFFLE_AFTER_CORDON = "Without the probe, a shuffle that starts while a busy pod is cordoned"
    STAYED_PAUSED = "A shuffle with a worker that has stayed paused"
    UNSEEN_TASK = "Without RPC, a task that starts just as its worker is retired"
    HUNG = "The results of a worker that never wakes"
    TOO_LATE = "Results that take longer to copy than the time that is left"
    NO_RECIPIENT = "The results of a pod that must go when every other worker is leaving or hung"
    ONLY_PAUSED = "Results for which only paused workers are left, unless the operator can reach the scheduler by RPC"
    NO_HEADROOM = "Results that no worker has headroom for, when a pod that is not known to be preemptible goes"
    NO_PROBE = "Without the probe: results that Dask sends to a hung worker, and those that appear after the cordon"
    UNREACHABLE = "Anything on a pod that a requested removal takes by LIFO"


class Inquiry:
    """Looks into one loss. Each of its parts (tasks, shuffles, results) needs an excuse of its own."""

    def __init__(self, world: FaultyWorld, loss: Loss, pod: SimPod, requests: Mapping[SimFleet, UserRequests]) -> None:
        self._world, self._loss, self._pod = world, loss, pod
        self._requests, self._requests_by_fleet = requests[pod.deployment.fleet], requests
        self._log, self._pod_log = world.dask.logs[loss.worker], world.kubernetes.logs[pod]
        # The operator's last act is the deletion, though the preStop hook may keep the worker for a while after it.
        self._decided_at = min(loss.at, self._pod_log.deleted_at or math.inf)

    def excuses(self) -> dict[str, Excuse | None]:
        """For each part of the loss, its excuse, or None if it could have been saved."""
        loss = self._loss
        parts = {
            "tasks": (loss.tasks, self._excuse_for_tasks),
            "shuffle": (loss.shuffles, self._excuse_for_shuffles),
            "results": (loss.only_copies or loss.stranded, self._excuse_for_results),
        }
        if loss.ending is Ending.PREEMPTED:
            lacked_a_backup = self._lacked_a_backup()
            lost_parts = (part for part, (lost, _) in parts.items() if lost)
            return {part: None if part == "results" and lacked_a_backup else Excuse.NO_NOTICE for part in lost_parts}
        return {part: self._excuse_for_everything() or excuse() for part, (lost, excuse) in parts.items() if lost}

    def _excuse_for_everything(self) -> Excuse | None:
        conditions, deleted_at = self._world.conditions, self._pod_log.deleted_at or math.inf
        if self._loss.worker.joined_at >= deleted_at and not (conditions.has_hook and conditions.rpc):
            return Excuse.NOT_BARRED
        if not conditions.has_hook and (self._pod_log.evicted or self._stopped_by_kubelet):
            return Excuse.NO_HOOK
        if self._fell_back_to_lifo():
            return Excuse.UNREACHABLE
        if self._is_hung_at_its_deadline():
            return Excuse.HUNG
        return None

    def _excuse_for_tasks(self) -> Excuse | None:
        if self._is_overdue(self._loss.at) or self._hook_gave_up():
            return Excuse.OUTLASTED
        return Excuse.UNSEEN_TASK if started_unseen(self._world, self._loss) else None

    def _excuse_for_shuffles(self) -> Excuse | None:
        """A cordon stalls a shuffle, so that is when the harm is done."""
        cordoned_at = self._log.cordoned.since(self._loss.at)
        at, fleet = self._loss.at, self._pod.deployment.fleet
        if any(
            log.shuffling.includes(at) and at <= log.left_at and stayed_paused(log, fleet, at) for log in self._logs
        ):
            return Excuse.STAYED_PAUSED
        if not self._world.dask.has_probe and all(cordoned_at <= began for began in self._loss.shuffles):
            return Excuse.SHUFFLE_AFTER_CORDON
        return Excuse.OUTLASTED if self._is_overdue(min(cordoned_at, self._loss.at)) else None

    def _excuse_for_results(self) -> Excuse | None:
        if not self._is_overdue(self._loss.at) and not self._hook_gave_up():
            return None
        recipients = [worker for worker in self._world.dask.logs if self._is_recipient(worker)]
        if not recipients:
            return None if self._could_have_started_a_recipient() else Excuse.NO_RECIPIENT
        if not self._world.conditions.rpc and self._dask_alone_could_not_copy():
            return Excuse.NO_PROBE
        if self._loss.at >= self._pod_log.vanishes_at and not any(map(self._had_headroom, recipients)):
            is_known = self._is_preemptible and self._operator_able_since() < self._log.stopping_at
            if not is_known:
                return Excuse.NO_HEADROOM
        usable_since = min(map(self._usable_since, recipients))
        if usable_since >= self._loss.at:
            return Excuse.ONLY_PAUSED
        could_begin = max(usable_since, self._could_send_since())
        needed = self._reaction_time + self._seconds_to_save(recipients, could_begin)
        return Excuse.TOO_LATE if self._loss.at < could_begin + needed else None

    @property
    def _is_preemptible(self) -> bool:
        fleet = self._pod.deployment.fleet
        return isinstance(fleet, FaultyFleet) and bool(fleet.preemptible)

    def _lacked_a_backup(self) -> bool:
        """Whether a small, precious result had long been on a preemptible pod, beside a healthy, nearly empty one."""
        world, since = self._world, self._loss.at - BACKUP_WITHIN - self._reaction_time
        if not self._is_preemptible or self._operator_able_since() > since:
            return False
        old = (task for task in self._loss.only_copies if self._log.stored_at[task] < since)
        recipients = (each for each in world.dask.logs if self._is_recipient(each))
        undisturbed = all(log.left_at < since or log.left_at > self._loss.at or log is self._log for log in self._logs)
        return (
            undisturbed
            and sum(task.nbytes for task in self._loss.only_copies) < 10**8
            and any(map(is_precious, old))
            and any(self._was_spare_since(each, since) for each in recipients)
        )

    def _was_spare_since(self, worker: SimWorker, since: float) -> bool:
        log, at = self._world.dask.logs[worker], self._loss.at
        is_nearly_empty = sum(task.nbytes for task in log.stored_at) < worker.memory / 10
        return is_nearly_empty and max(self._usable_since(worker), log.paused.last_before(at)) < since

    @property
    def _logs(self) -> list[WorkerLog]:
        return list(self._world.dask.logs.values())

    # Deadlines

    @property
    def _stopped_by_kubelet(self) -> bool:
        return self._log.stopping_at in self._pod_log.stopped_at

    @property
    def _was_stopped_by_others(self) -> bool:
        """A worker that joins while the operator's own deletion is in flight is left to its hook, as in an eviction."""
        return self._log.stopping_at < math.inf and (
            self._pod_log.evicted or self._stopped_by_kubelet or self._loss.at > self._log.stopping_at + 1
        )

    def _is_overdue(self, time: float) -> bool:
        """Whether waiting for tasks was allowed to have ended by then."""
        decided_at = min(time, self._decided_at)
        if decided_at >= self._requests.deadline_at(decided_at) or time >= self._pod_log.vanishes_at:
            return True
        if not self._was_stopped_by_others:
            return False
        grace_period = PROBE_GRACE_PERIOD if self._stopped_by_kubelet else self._pod.deployment.fleet.spec.grace_period
        return time >= self._log.stopping_at + LEAST_SHARE_FOR_TASKS * grace_period - _CLOCK_ERROR

    def _hook_gave_up(self) -> bool:
        """On its own, the hook has a shorter deadline for finding a recipient."""
        waited = self._loss.at >= self._log.stopping_at + HOOK_WAITS_FOR_RECIPIENT
        return waited and self._loss.ending is Ending.TERMINATED and self._hook_was_alone()

    def _hook_was_alone(self) -> bool:
        return self._was_stopped_by_others and self._operator_able_since() >= self._loss.at - self._reaction_time

    def _is_hung_at_its_deadline(self) -> bool:
        hung_since = self._log.hung.since(self._loss.at)
        if hung_since == math.inf:
            return False
        hook_waited = self._loss.at - max(hung_since, self._log.stopping_at)
        hook_gave_up = hook_waited >= SILENT_AFTER - self._world.conditions.heartbeat_interval
        return self._is_overdue(self._loss.at) or (hook_gave_up and self._hook_was_alone())

    def _fell_back_to_lifo(self) -> bool:
        if self._requests.deadline_at(self._decided_at) == math.inf:
            return False
        in_flight = 2 * self._world.conditions.write_delay + POLL_INTERVAL
        since = ended = -math.inf
        for start, end in self._world.scheduler.outages:
            # Two outages are one to the operator if no poll falls between them.
            since, ended = (since if start < ended + POLL_INTERVAL else start), end
            if since + LIFO_AFTER <= self._decided_at <= end + in_flight:
                return True
        return False

    # Recipients, and the time for a copy

    @property
    def _reaction_time(self) -> float:
        """From a change until the operator's call: a poll, a reconcile that is stuck in a write, and its queue."""
        conditions = self._world.conditions
        return POLL_INTERVAL + 1 + conditions.write_delay + 2 * conditions.queue_delay

    def _operator_able_since(self) -> float:
        """Since when the operator has known of the drain and been able to steer it. Infinity if it never could."""
        world, at = self._world, self._loss.at
        if not world.conditions.rpc or self._stopped_by_kubelet:
            return math.inf
        return max(world.downtimes.last_before(at), world.scheduler.outages.last_before(at))

    def _dask_alone_could_not_copy(self) -> bool:
        at, others = self._loss.at, (log for log in self._logs if log is not self._log)
        beside_a_hung_worker = any(log.hung.includes(at) and at < log.left_at for log in others)
        shuffled = self._log.shuffling.last_before(at) > self._log.stopping_at
        cut_short = self._stopped_by_kubelet or at >= self._pod_log.vanishes_at
        return beside_a_hung_worker or shuffled or cut_short

    def _had_headroom(self, recipient: SimWorker) -> bool:
        """For the smallest of the lost results, throughout the notice."""
        log, loss = self._world.dask.logs[recipient], self._loss
        held = sum(task.nbytes for task, at in log.stored_at.items() if at <= loss.at)
        smallest = min(task.nbytes for task in (*loss.only_copies, *loss.stranded))
        in_memory = min(IDLE_PROCESS_BYTES + held, SPILL_SHARE * recipient.memory)
        return (
            log.paused.last_before(loss.at) < self._log.stopping_at and in_memory + smallest <= 0.75 * recipient.memory
        )

    def _is_recipient(self, worker: SimWorker) -> bool:
        log, at = self._world.dask.logs[worker], self._loss.at
        present = worker is not self._loss.worker and worker.joined_at <= at < min(log.stopping_at, log.left_at)
        if not present or log.hung.includes(at) or log.cordoned.includes(at):
            return False
        # Nor is a worker whose whole group is overdue to go.
        if pod := self._world.kubernetes.pod_of(worker):
            requests = self._requests_by_fleet[pod.deployment.fleet]
            return requests.allowed_a_pod(at, at) or at < requests.deadline_at(at)
        return True

    def _usable_since(self, recipient: SimWorker) -> float:
        log, at = self._world.dask.logs[recipient], self._loss.at
        unpaused_or_pushed_to = min(log.paused.last_before(at), self._operator_able_since())
        return max(recipient.joined_at, log.hung.last_before(at), log.cordoned.last_before(at), unpaused_or_pushed_to)

    def _could_send_since(self) -> float:
        """When the worker had its notice and its oldest lost result, and was awake with no unknown hang around it."""
        loss, logs = self._loss, self._world.dask.logs
        requested = (request.since for request in self._requests.standing_at(self._decided_at))
        notice = min([self._log.stopping_at, *requested])
        stored = min(self._log.stored_at[task] for task in (*loss.only_copies, *loss.stranded))
        # Until a hung worker is known to be silent, results are sent to it in vain.
        hangs = ((start, min(end, log.left_at)) for log in logs.values() for start, end in log.hung if start < loss.at)
        hangs_known = (min(start + SILENT_AFTER, end) for start, end in hangs)
        # So are those that went to a worker which then crashed.
        crashed = (log for log in logs.values() if log.left_at < loss.at and log.left_at in self._world.dask.crashes)
        in_vain = (log.left_at for log in crashed if not log.stored_at.keys().isdisjoint(loss.only_copies))
        return max(notice, stored, self._log.hung.last_before(loss.at), *hangs_known, *in_vain)

    def _seconds_to_save(self, recipients: list[SimWorker], since: float) -> float:
        """For the lost results, on top of what the worker did send and what its recipients did receive since then."""
        loss, logs = self._loss, self._world.dask.logs
        received = [task for each in recipients for task, at in logs[each].stored_at.items() if since <= at <= loss.at]
        sent = [task for task in received if task in self._log.stored_at]
        busy = max(seconds_to_copy(sent), seconds_to_copy(received) / len(recipients))
        return busy + seconds_to_copy([*loss.only_copies, *loss.stranded])

    def _could_have_started_a_recipient(self) -> bool:
        """Whether the operator had time to replace an evicted pod, the user allowed that, and nothing else happened."""
        world, since, until = self._world, self._log.stopping_at, self._loss.at
        if not self._pod_log.evicted or not self._requests.allowed_a_pod(since, until):
            return False
        pods, workers = world.kubernetes.logs.values(), world.dask.logs.values()
        setbacks = (
            *(log.deleted_at for log in pods if log.evicted and log.deleted_at),
            *(at for log in pods for at in log.stopped_at),
            *(log.hung.last_before(until) for log in workers),
            *world.dask.crashes,
            self._operator_able_since(),
        )
        could_begin = max(since, *(at for at in setbacks if at <= until or at == math.inf))
        startup = self._pod.deployment.fleet.spec.startup * (1 + world.conditions.startup_spread)
        # It takes three writes at most: the count, the evicted pod's Deployment, and the new one.
        return until > could_begin + startup + 3 * self._reaction_time


def stayed_paused(log: WorkerLog, fleet: SimFleet, time: float) -> bool:
    """Whether the worker had been in one pause for `pausedTimeout` by then."""
    return any(min(end, time) >= start + fleet.paused_timeout for start, end in log.paused)


def started_unseen(world: FaultyWorld, loss: Loss) -> bool:
    """Whether, with no RPC, the lost tasks all started after the last heartbeat that the operator could have read."""
    conditions, cordoned_at = world.conditions, world.dask.logs[loss.worker].cordoned.since(loss.at)
    unseen = all(started >= cordoned_at - conditions.heartbeat_interval for started in loss.tasks)
    return not conditions.rpc and loss.ending is Ending.RETIRED and unseen
