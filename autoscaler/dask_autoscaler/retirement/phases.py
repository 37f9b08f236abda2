"""The state machine of one drain.

A drain's phase is never stored. It is derived from the latest snapshot and the calls in flight, so a restarted
operator finds each drain where it was left, and a worker that restarts and joins again is simply `CHOSEN` once more.

    CHOSEN --cordon--> CALLING --> FINISHING --tasks end--> CORDONED --retire--> CALLING --> EMPTY --remove--> gone
       |  \\--retire (where the scheduler cannot cordon)--------------------------^
       \\--cancel--> staying

`UNSEEN` and `UNIDENTIFIED` can interrupt any phase. `_TRANSITIONS` gives the next step from each.
"""

from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

from dask_autoscaler.model.calls import Action
from dask_autoscaler.model.cause import Cause, Replica
from dask_autoscaler.model.departure import REFUSED, Outcome
from dask_autoscaler.model.drain import Drain, seconds_to_move
from dask_autoscaler.model.shape import COMFORTABLE
from dask_autoscaler.model.snapshot import Snapshot, Transport
from dask_autoscaler.model.worker_pod import WorkerPod
from dask_autoscaler.retirement import blockers
from dask_autoscaler.retirement.hand_over import TOLERABLE
from dask_autoscaler.retirement.inputs import DrainInputs
from dask_autoscaler.retirement.progress import Progress
from dask_autoscaler.retirement.steps import Cancel, Cordon, ForceRetire, Remove, Retire, Step, Wait

# How long the last attempt to move results may outlast the deadline, besides the time that their size calls for.
LAST_CHANCE = 15.0


class Phase(Enum):
    """Where a drain stands."""

    UNSEEN = auto()  # the scheduler does not answer
    UNIDENTIFIED = auto()  # the pod has no known worker, but may have an unknown one
    CHOSEN = auto()  # the pod still takes tasks
    CALLING = auto()  # a cordon or a retirement is in flight
    FINISHING = auto()  # the pod is cordoned, and still runs tasks
    CORDONED = auto()  # the pod is cordoned, and runs nothing
    EMPTY = auto()  # the pod has no worker left


def phase_of(pod: WorkerPod, inputs: DrainInputs) -> Phase:
    progress = inputs.progress_of(pod)
    if inputs.snapshot is None:
        return Phase.UNSEEN
    if not pod.joined:
        return Phase.UNIDENTIFIED if pod.unidentified else Phase.EMPTY
    if progress.calling:
        return Phase.CALLING
    if not all(worker.cordoned for worker in pod.workers):
        return Phase.CHOSEN
    # A task that was assigned before the cordon and never started stays assigned. Only heartbeats then show the end.
    finished = progress.quiet or all(worker.assigned == 0 for worker in pod.workers)
    return Phase.CORDONED if finished else Phase.FINISHING


def next_step(pod: WorkerPod, drain: Drain, inputs: DrainInputs) -> Step:
    phase, cause = phase_of(pod, inputs), drain.cause
    draining = _Draining(pod, cause, inputs.progress_of(pod), cause.deadline(drain, pod, inputs.policy), inputs)
    if inputs.awaits_restart(cause):
        return Wait(pod, blockers.CLIENT_RESTART)
    if phase is not Phase.EMPTY and cause.requested and inputs.lifo_is_due and not drain.called_off:
        return _fall_back_to_lifo(draining)
    # While the scheduler is unusable, the `fallback` setting decides whether the pod goes, and not the deadline.
    overdue = inputs.now >= draining.deadline and not inputs.scheduler_is_unusable
    before_deadline, after_deadline = _TRANSITIONS[phase]
    return after_deadline(draining) if overdue else before_deadline(draining)


class _Draining(NamedTuple):
    """One draining pod, with all that its next step depends on."""

    pod: WorkerPod
    cause: Cause
    progress: Progress
    deadline: float
    inputs: DrainInputs

    @property
    def snapshot(self) -> Snapshot:
        assert self.inputs.snapshot  # in every phase but UNSEEN
        return self.inputs.snapshot

    @property
    def recently_refused(self) -> bool:
        return self.progress.recently_refused(self.pod, self.inputs.now)


def _await_scheduler(draining: _Draining) -> Step:
    return Wait(draining.pod, blockers.no_answer(draining.inputs))


def _await_identity(draining: _Draining) -> Step:
    return Wait(draining.pod, blockers.UNIDENTIFIED)


def _await_reply(draining: _Draining) -> Step:
    return Wait(draining.pod, blockers.SILENT if draining.pod.silent else blockers.MOVING)


def _await_tasks(draining: _Draining) -> Step:
    return Wait(draining.pod, blockers.running_tasks(draining.pod))


def _cordon(draining: _Draining) -> Step:
    """The pod was chosen on an older snapshot, so it is checked again: a cordon would stall a shuffle begun since."""
    pod, cause, inputs = draining.pod, draining.cause, draining.inputs
    if pod.silent and cause.has_deadline:
        return _cordon_silent(draining)
    if pod.untransferable and cause.terminating:
        return _abandon_results(draining)
    blocker = (
        blockers.activity_blocker(pod, cause, inputs, draining.snapshot)
        or blockers.replacement_blocker(pod, cause, inputs)
        or blockers.results_blocker(pod, inputs.hand_over, blockers.fill_limit(pod, cause, inputs, COMFORTABLE))
        or (blockers.UNRANKED if blockers.scheduler_must_choose(draining.snapshot) else None)
    )
    if blocker:
        may_stay = pod.cancellable and not (cause.terminating or cause.starts_replacement)
        return Cancel(pod, blocker) if may_stay else Wait(pod, blocker)
    return Cordon(pod) if inputs.can_cordon else Retire(pod)


def _cordon_silent(draining: _Draining) -> Step:
    """A silent worker may only be holding the GIL, so it has until the deadline to wake. No other goes in its place."""
    pod, inputs = draining.pod, draining.inputs
    if blockers.is_protected(pod, draining.snapshot):
        return Wait(pod, blockers.PROTECTED)
    if not (pod.busy or pod.holds_results):
        return Retire(pod)
    may_cordon = inputs.can_cordon and draining.snapshot.ranking is not None
    if may_cordon and inputs.hand_over.recipients and not draining.recently_refused:
        return Cordon(pod)
    return Wait(pod, blockers.SILENT)


def _retire(draining: _Draining) -> Step:
    pod, inputs = draining.pod, draining.inputs
    share = blockers.fill_limit(pod, draining.cause, inputs, TOLERABLE)
    if blocker := blockers.untransferable(pod) or blockers.results_blocker(pod, inputs.hand_over, share):
        return Wait(pod, blocker)
    return Wait(pod, REFUSED) if draining.recently_refused else Retire(pod)


def _abandon_results(draining: _Draining) -> Step:
    """An evicted pod cannot stay for a result that cannot travel, so it goes as soon as that costs nothing else."""
    pod, inputs = draining.pod, draining.inputs
    if pod.busy:
        return _await_tasks(draining)
    if blockers.is_protected(pod, draining.snapshot):
        return Wait(pod, blockers.PROTECTED)
    share = blockers.fill_limit(pod, draining.cause, inputs, TOLERABLE)
    if blocker := blockers.results_blocker(pod, inputs.hand_over, share):
        return Wait(pod, blocker)
    return _save_results(draining)


def _remove(draining: _Draining) -> Step:
    return Remove(draining.pod, draining.cause)


def _save_results(draining: _Draining) -> Step:
    """Past the deadline tasks are given up, but results still go to any worker that can take them, headroom or not."""
    pod, progress, plan = draining.pod, draining.progress, draining.inputs.hand_over
    can_save = pod.joined and plan.can_save(pod)
    if draining.cause.terminating:
        # The kubelet sets the end, and until then a worker may yet arrive to take the results.
        if not can_save:
            return Wait(pod, blockers.only_copy(pod, plan))
        if blocker := blockers.awaits_loader(pod, draining.inputs):
            return Wait(pod, blocker)
        return Wait(pod, blockers.MOVING) if draining.recently_refused else Retire(pod, abandons=True)
    tried = progress.last_action if progress.called_at >= draining.deadline else None
    if not can_save or progress.force_retired or tried not in (None, Action.CORDON):
        return _time_out(draining)
    # The copy can take long. If it ends in a cordon, the request can still be withdrawn without any task being dropped.
    copies_first = tried is None and pod.cancellable and pod.holds_results and draining.inputs.can_cordon
    return Cordon(pod) if copies_first else Retire(pod, abandons=True)


def _await_last_reply(draining: _Draining) -> Step:
    moving = 0 if draining.pod.silent else seconds_to_move(draining.pod.held_bytes)
    last_chance_ends = max(draining.deadline, draining.progress.called_at) + LAST_CHANCE + moving
    gives_up = not draining.cause.terminating and draining.inputs.now >= last_chance_ends
    return _time_out(draining) if gives_up else _await_reply(draining)


def _give_up_on_slow_scheduler(draining: _Draining) -> Step:
    gives_up = not draining.cause.terminating and draining.inputs.scheduler_is_slow
    return _time_out(draining) if gives_up else _await_scheduler(draining)


def _time_out(draining: _Draining) -> Step:
    """The workers are dropped before their pod is deleted, so that the scheduler can say what was lost."""
    pod, snapshot = draining.pod, draining.inputs.snapshot
    transport = snapshot.transport if snapshot else Transport.LIFO
    if transport is Transport.RPC and pod.joined and not draining.progress.force_retired:
        return ForceRetire(pod)
    return Remove(pod, draining.cause, Outcome.TIMED_OUT, transport)


def _fall_back_to_lifo(draining: _Draining) -> Step:
    """Where any pod will do, the drain is cancelled so that the newest pod can be chosen in its place."""
    if draining.pod.cancellable and draining.cause.replica is Replica.SURPLUS:
        return Cancel(draining.pod)
    return Remove(draining.pod, draining.cause, Outcome.UNCONFIRMED, Transport.LIFO)


_Transition = Callable[[_Draining], Step]
# For each phase: the next step before the drain's deadline, and after it.
_TRANSITIONS: dict[Phase, tuple[_Transition, _Transition]] = {
    Phase.UNSEEN: (_await_scheduler, _give_up_on_slow_scheduler),
    Phase.UNIDENTIFIED: (_await_identity, _save_results),
    Phase.CHOSEN: (_cordon, _save_results),
    Phase.CALLING: (_await_reply, _await_last_reply),
    Phase.FINISHING: (_await_tasks, _save_results),
    Phase.CORDONED: (_retire, _save_results),
    Phase.EMPTY: (_remove, _remove),
}
