"""The state machine of one drain.

Deleting a worker's pod restarts its running tasks, and loses the results that only it holds. Dask's `retire_workers`
mends half of that: it moves the results, but returns at once with the tasks still running. It has no time limit, and
never checks that the recipients have room. So a drain calls it twice. The first call only *cordons*: the worker's
results are copied, and it is given no new task. Once its tasks have ended, the second call *retires* it, which moves
the results that those tasks made. Only a pod with no worker left is deleted.

    CHOSEN --cordon--> CALLING --> FINISHING --tasks end--> CORDONED --retire--> CALLING --> EMPTY --remove--> gone
       |  \\--retire (where the scheduler cannot cordon)--------------------------^
       \\--cancel--> staying

`UNSEEN` and `UNIDENTIFIED` can interrupt any phase. Four facts shape the rest:

- **A cordon cannot be undone**, and it stalls a shuffle that the worker takes part in. So all that could go wrong is
  checked before it: the pod's tasks, shuffles, and whether its results fit elsewhere (`headroom.py`). Until then a
  drain can be cancelled, and another pod chosen.
- **A phase is never stored.** It is derived from the latest snapshot and the calls in flight. So a restarted operator
  finds each drain where it was left, and a worker that restarts and joins again is simply `CHOSEN` once more. Only the
  cause and the starting time are stored, as an annotation (`causes.py`).
- **Snapshots are late.** A step rests only on a snapshot that was begun after the call before it had ended, and a
  worker's own count of running tasks is trusted only from its second heartbeat after the cordon (`progress.py`).
- **Only a user or Kubernetes sets a deadline.** Our own drains wait for ever, and so never cost work. So does a
  rollout, unless `drainTimeout` is set. Past a deadline, tasks are given up, but results still go to any worker that
  can take them: a spill is better than a loss.

`StateMachine.next_step` has the table of transitions: for each phase, one before the deadline and one after it.
"""

import math
from enum import Enum, auto
from functools import cached_property

from msgspec import Struct

from dask_autoscaler.drain.causes import LONG_WAIT, Cause, Drain, Replica, seconds_to_move
from dask_autoscaler.drain.headroom import TOLERABLE, Headroom, memory_share_of
from dask_autoscaler.drain.progress import REFUSED, CallLog, Outcome
from dask_autoscaler.observed import Observed
from dask_autoscaler.pods import WorkerPod
from dask_autoscaler.problems import Problem
from dask_autoscaler.scheduler.calls import Action
from dask_autoscaler.scheduler.snapshot import Transport
from dask_autoscaler.sizing.shape import COMFORTABLE
from dask_autoscaler.text import count, format_bytes

# How long the scheduler must have been unusable before a requested removal goes ahead without it.
LIFO_AFTER = 30.0
# How long the last attempt to move results may outlast the deadline, besides the time that their size calls for.
LAST_CHANCE = 15.0

# Why a pod cannot leave just now. Each message follows the pod's name, as in "pod X cannot go yet: ...".
UNIDENTIFIED = Problem(
    "UnidentifiedWorker",
    "a worker whose pod is unknown may be running in it; pass --name $(DASK_WORKER_NAME) to the workers",
)
SILENT = Problem("WorkerSilent", "its worker has stopped sending heartbeats, but may only be holding the GIL")
PROTECTED = Problem("Protected", "it takes part in a shuffle or runs a seceded task")
NEEDED = Problem("NeededAsRecipient", "it is needed to take the results of workers that are leaving")
UNREPLACED = Problem("AwaitingReplacement", "it still takes tasks, and its replacement has yet to join")
RETURNING = Problem("WorkerRestarting", "its worker is restarting")
CLIENT_RESTART = Problem("WorkerRestarting", "a client is restarting the workers, and waits for all of them")
MOVING = Problem("MovingResults", "its results are being moved")
UNRANKED = Problem("Unranked", "tasks are running, and without RPC the scheduler cannot say which workers they need")
DELEGATED = Problem("SchedulerChoosing", "the scheduler is choosing workers to retire")
LONG_TASK = Problem("RunningTasks", "it is running a long task, so other pods go first")
UNTRANSFERABLE = "UntransferableResult"


class Phase(Enum):
    """Where a drain stands."""

    UNSEEN = auto()  # the scheduler does not answer
    UNIDENTIFIED = auto()  # the pod has no known worker, but may have an unknown one
    CHOSEN = auto()  # the pod still takes tasks
    CALLING = auto()  # a cordon or a retirement is in flight
    FINISHING = auto()  # the pod is cordoned, and still runs tasks
    CORDONED = auto()  # the pod is cordoned, and runs nothing
    EMPTY = auto()  # the pod has no worker left


class Step(Struct, frozen=True):
    """What is done next to one pod."""

    pod: WorkerPod


class Wait(Step, frozen=True):
    """Do nothing yet, and say why."""

    blocker: Problem

    @property
    def ends_by_itself(self) -> bool:
        return self.blocker.reason in ("RunningTasks", "MovingResults")


class RecordDrain(Step, frozen=True):
    """Store a drain, which begins it or changes its terms."""

    drain: Drain


class Cancel(Step, frozen=True):
    """Erase the drain, so that the pod stays."""

    blocker: Problem | None = None


class Cordon(Step, frozen=True):
    """Have the scheduler copy the pod's results elsewhere and give it no new task."""


class Retire(Step, frozen=True):
    """Have the scheduler move the pod's results and close its workers."""

    # The pod must go, so results that cannot be copied are left behind.
    abandons: bool = False


class ForceRetire(Step, frozen=True):
    """Have the scheduler drop the pod's workers, whatever they run and hold."""


class Delegate(Step, frozen=True):
    """Have the scheduler retire one worker of its own choice, which is most likely this pod's."""

    cause: Cause


class Remove(Step, frozen=True):
    """Delete the pod, unless a fresh snapshot shows that a worker has joined from it meanwhile."""

    cause: Cause
    # None at the end of a drain, whose outcome follows from what became of the pod's workers.
    outcome: Outcome | None = None
    transport: Transport | None = None


class StateMachine:
    """A group's drains at one moment. `observed` has a detailed snapshot, unless the scheduler does not answer."""

    def __init__(self, observed: Observed, calls: CallLog, replicas: int) -> None:
        assert observed.config.drain  # or this process would not drain the group
        self.observed, self.policy, self.calls = observed, observed.config.drain, calls
        self.now, self.snapshot, self._replicas = observed.now, observed.snapshot, replicas
        # With a snapshot beside it, an outage means that the scheduler answers but cannot retire workers.
        self.outage = observed.scheduler.outage or calls.outage(observed.now)

    def phase_of(self, pod: WorkerPod) -> Phase:
        progress = self.calls.progress_of(pod)
        if self.snapshot is None:
            return Phase.UNSEEN
        if not pod.joined:
            return Phase.UNIDENTIFIED if pod.unidentified else Phase.EMPTY
        if progress.calling:
            return Phase.CALLING
        if not all(worker.cordoned for worker in pod.workers):
            return Phase.CHOSEN
        # A task that was assigned before the cordon and never started stays assigned. Only heartbeats show the end.
        finished = progress.quiet or all(worker.assigned == 0 for worker in pod.workers)
        return Phase.CORDONED if finished else Phase.FINISHING

    def next_step(self, pod: WorkerPod, drain: Drain) -> Step:
        phase, cause = self.phase_of(pod), drain.cause
        if pod.is_lost and pod.joined:
            return self._give_up_on_lost_node(pod, drain)
        if self.awaits_restart(cause):
            return Wait(pod, CLIENT_RESTART)
        if phase is not Phase.EMPTY and self.may_use_lifo(pod, cause) and not drain.called_off:
            return self._fall_back_to_lifo(pod, drain)
        # fmt: off
        before_deadline, after_deadline = {
            Phase.UNSEEN:       (self._await_scheduler, self._give_up_on_slow_scheduler),
            Phase.UNIDENTIFIED: (self._await_identity,  self._save_results),
            Phase.CHOSEN:       (self._cordon,          self._save_results),
            Phase.CALLING:      (self._await_reply,     self._await_last_reply),
            Phase.FINISHING:    (self._await_tasks,     self._save_results),
            Phase.CORDONED:     (self._retire,          self._save_results),
            Phase.EMPTY:        (self._remove,          self._remove),
        }[phase]
        # fmt: on
        # While the scheduler is unusable, the `fallback` setting decides whether the pod goes, and not the deadline.
        overdue = self.now >= drain.deadline(pod, self.policy) and not self.scheduler_is_unusable
        return after_deadline(pod, drain) if overdue else before_deadline(pod, drain)

    # Before the deadline, in the order in which a drain goes through them

    def _cordon(self, pod: WorkerPod, drain: Drain) -> Step:
        """The pod was chosen on an older snapshot, so it is checked again: a shuffle may have begun since."""
        cause = drain.cause
        if pod.silent and cause.has_deadline:
            return self._cordon_silent(pod)
        if pod.untransferable and cause.terminating:
            return self._abandon_results(pod, drain)
        # A pod that takes no task need not wait for its replacement, which may need that pod's quota or node.
        awaits_replacement = cause.starts_replacement and pod.takes_tasks and not self._all_replicas_joined
        activity = self.activity_blocker(pod, cause)
        may_shuffle = activity is PROTECTED or (activity is None and self.scheduler_must_choose)
        ends_shuffle = may_shuffle and cause.restarts_shuffles and self._is_in_stalled_shuffle(pod)
        blocker = (
            (None if ends_shuffle else activity)
            or (UNREPLACED if awaits_replacement else None)
            or results_blocker(pod, self.headroom, self.fill_limit(pod, cause, COMFORTABLE))
            or (UNRANKED if self.scheduler_must_choose and not ends_shuffle else None)
        )
        if blocker:
            may_stay = pod.cancellable and not (cause.terminating or cause.starts_replacement)
            return Cancel(pod, blocker) if may_stay else Wait(pod, blocker)
        return Cordon(pod) if self._can_cordon and not ends_shuffle else Retire(pod)

    def _await_reply(self, pod: WorkerPod, drain: Drain) -> Step:
        return Wait(pod, SILENT if pod.silent else MOVING)

    def _await_tasks(self, pod: WorkerPod, drain: Drain) -> Step:
        return Wait(pod, _running_tasks(pod))

    def _retire(self, pod: WorkerPod, drain: Drain) -> Step:
        share = self.fill_limit(pod, drain.cause, TOLERABLE)
        if blocker := _untransferable(pod) or results_blocker(pod, self.headroom, share):
            return Wait(pod, blocker)
        return Wait(pod, REFUSED) if self._was_just_refused(pod) else Retire(pod)

    def _remove(self, pod: WorkerPod, drain: Drain) -> Step:
        return Remove(pod, drain.cause)

    # Detours

    def _await_scheduler(self, pod: WorkerPod, drain: Drain) -> Step:
        return Wait(pod, self.no_answer)

    def _await_identity(self, pod: WorkerPod, drain: Drain) -> Step:
        return Wait(pod, UNIDENTIFIED)

    def _cordon_silent(self, pod: WorkerPod) -> Step:
        """A silent worker may only be holding the GIL, so it has until the deadline to wake."""
        if self._is_protected(pod):
            return Wait(pod, PROTECTED)
        if not (pod.busy or pod.holds_results):
            return Retire(pod)
        may_cordon = self._can_cordon and self.snapshot is not None and self.snapshot.ranking is not None
        if may_cordon and self.headroom.recipients and not self._was_just_refused(pod):
            return Cordon(pod)
        return Wait(pod, SILENT)

    def _abandon_results(self, pod: WorkerPod, drain: Drain) -> Step:
        """An evicted pod cannot stay for a result that cannot travel, so it goes as soon as that costs nothing else."""
        if pod.busy:
            return self._await_tasks(pod, drain)
        if self._is_protected(pod):
            return Wait(pod, PROTECTED)
        if blocker := results_blocker(pod, self.headroom, self.fill_limit(pod, drain.cause, TOLERABLE)):
            return Wait(pod, blocker)
        return self._save_results(pod, drain)

    def _give_up_on_lost_node(self, pod: WorkerPod, drain: Drain) -> Step:
        """Whatever the drain's cause, waiting would save nothing."""
        call = self.calls.progress_of(pod).call
        return Wait(pod, SILENT) if call and call.action is Action.FORCE_RETIRE else self._time_out(pod, drain)

    def _fall_back_to_lifo(self, pod: WorkerPod, drain: Drain) -> Step:
        """Where any pod will do, the drain is cancelled so that the newest pod can be chosen in its place."""
        if pod.cancellable and drain.cause.replica is Replica.SURPLUS:
            return Cancel(pod)
        return Remove(pod, drain.cause, Outcome.UNCONFIRMED, Transport.LIFO)

    # After the deadline

    def _save_results(self, pod: WorkerPod, drain: Drain) -> Step:
        """Tasks are given up, but results still go to any worker that can take them, headroom or not."""
        progress, can_save = self.calls.progress_of(pod), pod.joined and self.headroom.can_save(pod)
        if drain.cause.terminating:
            # The kubelet sets the end, and until then a worker may yet arrive to take the results.
            if not can_save:
                return Wait(pod, _only_copy(pod, self.headroom))
            # A new pod of the same group can probably load what the workers of other groups could not.
            if pod.untransferable and pod.untransferable.can_be_pickled and self._a_pod_is_arriving:
                return Wait(pod, Problem(UNTRANSFERABLE, str(pod.untransferable)))
            return Wait(pod, MOVING) if self._was_just_refused(pod) else Retire(pod, abandons=True)
        tried = progress.last_action if progress.called_at >= drain.deadline(pod, self.policy) else None
        if not can_save or progress.force_retired or tried not in (None, Action.CORDON):
            return self._time_out(pod, drain)
        # The copy can take long. If it ends in a cordon, the request can still be withdrawn with no task dropped.
        copies_first = tried is None and pod.cancellable and pod.holds_results and self._can_cordon
        return Cordon(pod) if copies_first else Retire(pod, abandons=True)

    def _await_last_reply(self, pod: WorkerPod, drain: Drain) -> Step:
        progress = self.calls.progress_of(pod)
        began = max(drain.deadline(pod, self.policy), progress.called_at)
        # The call may have spent its time on results that have been released since.
        to_move = max(pod.held_bytes, progress.held_bytes_at_call)
        last_chance_ends = began + LAST_CHANCE + (0 if pod.silent else seconds_to_move(to_move))
        gives_up = not drain.cause.terminating and self.now >= last_chance_ends
        return self._time_out(pod, drain) if gives_up else self._await_reply(pod, drain)

    def _give_up_on_slow_scheduler(self, pod: WorkerPod, drain: Drain) -> Step:
        gives_up = not drain.cause.terminating and self.scheduler_is_slow
        return self._time_out(pod, drain) if gives_up else self._await_scheduler(pod, drain)

    def _time_out(self, pod: WorkerPod, drain: Drain) -> Step:
        """The workers are dropped before their pod is deleted, so that the scheduler can say what was lost."""
        transport = self.snapshot.transport if self.snapshot else Transport.LIFO
        if transport is Transport.RPC and pod.joined and not self.calls.progress_of(pod).force_retired:
            return ForceRetire(pod)
        return Remove(pod, drain.cause, Outcome.TIMED_OUT, transport)

    # What keeps a pod. `selection.py` asks the same before it chooses one.

    def activity_blocker(self, pod: WorkerPod, cause: Cause) -> Problem | None:
        """What the pod is doing that a cordon would disturb, or that would make its drain hold up the others."""
        if blocker := self._disturbance(pod, cause):
            return blocker
        goes_later = cause.takes_long_tasks_last and pod.staying and pod.longest_task >= LONG_WAIT
        return LONG_TASK if goes_later and self._has_quicker_pod(cause) else None

    def _has_quicker_pod(self, cause: Cause) -> bool:
        return any(cause.applies_to(pod) and not self._disturbance(pod, cause) for pod in self._quick_pods)

    def _disturbance(self, pod: WorkerPod, cause: Cause) -> Problem | None:
        if blocker := _untransferable(pod):
            return blocker
        if self._was_just_refused(pod):
            return REFUSED
        if pod.busy and not self._may_cordon_while_busy(pod, cause):
            return _running_tasks(pod)
        return PROTECTED if self._is_protected(pod) else None

    def fill_limit(self, pod: WorkerPod, cause: Cause, usual: float) -> float:
        """To what share of their memory recipients may be filled for this pod. There is no limit if waiting is vain."""
        if cause.starts_replacement and self._all_replicas_joined:
            return math.inf  # the replacement can hold or spill whatever the pod did
        if not cause.has_deadline:
            return usual
        killed_at = pod.drain.since + pod.drain.grace_period if pod.drain and cause.terminating else math.inf
        has_time = self.now + seconds_to_move(pod.held_bytes) < killed_at
        if cause.insists_on_headroom or (has_time and self._a_pod_is_arriving):
            return max(usual, memory_share_of(pod))
        return math.inf

    def awaits_restart(self, cause: Cause) -> bool:
        """`client.restart()` fails unless as many workers come back as there were."""
        can_wait = not cause.terminating and cause.timeout(self.policy) == math.inf
        return self.snapshot is not None and self.snapshot.restarting and can_wait

    def may_use_lifo(self, pod: WorkerPod, cause: Cause) -> bool:
        """LIFO drops whatever the pod runs and holds, so with no deadline it takes only a pod that has nothing."""
        if not (cause.requested and self.lifo_is_due):
            return False
        has_nothing = not (self.snapshot.busy or pod.holds_results) if self.snapshot else not pod.running
        return has_nothing or cause.timeout(self.policy) < math.inf

    def _may_cordon_while_busy(self, pod: WorkerPod, cause: Cause) -> bool:
        """Without the probe, a later shuffle would wait for the pod's tasks. It waits for a paused worker anyway.

        A pod that has to go is cordoned all the same, or a stream of tasks would keep it for ever.
        """
        is_harmless = (self.snapshot is not None and self.snapshot.shuffles_avoid_cordons) or not pod.takes_tasks
        return cause.takes_busy_pods and self._can_cordon and (cause.has_deadline or is_harmless)

    def _is_protected(self, pod: WorkerPod) -> bool:
        """The scheduler leaves out of its ranking the workers that a shuffle or a seceded task needs."""
        if self.snapshot is None or self.snapshot.ranking is None:
            return False
        return any(address not in self.snapshot.ranks for address in pod.addresses)

    def _is_in_stalled_shuffle(self, pod: WorkerPod) -> bool:
        """If it is in one at all. The worker that stays paused may be another pod's, which waits for this one to go."""
        if any(worker.paused for worker in pod.workers):
            return not pod.running_tasks
        return not pod.busy and any(other.leaking and self._is_protected(other) for other in self.observed.pods)

    def _was_just_refused(self, pod: WorkerPod) -> bool:
        return self.calls.progress_of(pod).recently_refused(pod, self.now)

    # The group and its scheduler

    @cached_property
    def headroom(self) -> Headroom:
        """Given the pods that are draining already."""
        return Headroom.of(self.observed.pods, self.snapshot)

    @cached_property
    def _all_replicas_joined(self) -> bool:
        return sum(pod.joined and pod.keeps_its_place for pod in self.observed.replica_pods) >= self._replicas

    @cached_property
    def _quick_pods(self) -> list[WorkerPod]:
        staying = (pod for pod in self.observed.replica_pods if pod.staying and pod.joined)
        return [pod for pod in staying if pod.longest_task < LONG_WAIT]

    @cached_property
    def _a_pod_is_arriving(self) -> bool:
        return any(pod.arriving for pod in self.observed.pods)

    @property
    def _can_cordon(self) -> bool:
        has_rpc = self.snapshot is not None and self.snapshot.transport is Transport.RPC
        return has_rpc and self.now >= self.calls.cordoning_suspended_until

    @property
    def scheduler_must_choose(self) -> bool:
        """Without the scheduler's ranking, a worker that we name could be one that a shuffle needs."""
        return self.snapshot is not None and self.snapshot.ranking is None and self.snapshot.busy

    @property
    def scheduler_is_slow(self) -> bool:
        return self.outage is not None and self.outage.slow

    @property
    def scheduler_is_unusable(self) -> bool:
        return self.outage is not None and not self.outage.slow

    @property
    def lifo_is_due(self) -> bool:
        has_lasted = self.outage is not None and self.now >= self.outage.since + LIFO_AFTER
        return self.policy.lifo and self.scheduler_is_unusable and has_lasted

    @property
    def no_answer(self) -> Problem:
        if self.outage is None:
            return Problem("SchedulerUnavailable", "the scheduler has yet to answer")
        return Problem("SchedulerUnavailable", f"the scheduler does not answer ({self.outage.cause})")


def results_blocker(pod: WorkerPod, headroom: Headroom, share: float) -> Problem | None:
    """Why results could not be handed over without `pod`, which `headroom` counts as leaving."""
    if headroom.has_only_copies(pod):
        if not headroom.recipients:
            return _only_copy(pod, headroom)
        return None if headroom.fits(share) else too_large(pod, headroom)
    # A pod that is already draining is no recipient, so keeping it would help no other.
    return NEEDED if pod.staying and not headroom.fits(share) else None


def too_large(pod: WorkerPod, headroom: Headroom) -> Problem:
    size = format_bytes(headroom.bytes_to_move(pod.workers))
    return Problem("NoHeadroom", f"its {size} of results would not fit in the workers that stay")


def is_refusal(blocker: Problem | None) -> bool:
    """Whether the scheduler will not let the pod go, however much headroom other workers have."""
    return blocker is not None and blocker.reason in (REFUSED.reason, UNTRANSFERABLE)


def _only_copy(pod: WorkerPod, headroom: Headroom) -> Problem:
    return Problem("OnlyCopy", f"it has the only copy of {format_bytes(headroom.bytes_to_move(pod.workers))}")


def _running_tasks(pod: WorkerPod) -> Problem:
    if not pod.described:
        return UNRANKED
    return Problem("RunningTasks", f"it is running {count(pod.running_tasks or 1, 'task')}")


def _untransferable(pod: WorkerPod) -> Problem | None:
    """Such a pod is not cordoned either: the tasks that need its result would go to workers that cannot get it."""
    return pod.untransferable and Problem(UNTRANSFERABLE, str(pod.untransferable))
