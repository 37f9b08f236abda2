"""Plans one round of a group's drains: the next step of those under way, and the first step of new ones."""

import math
from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from dask_autoscaler import events
from dask_autoscaler.drain.causes import CAUSES, LONG_WAIT, ROLLOUT, Cause, Drain, Replica, Request
from dask_autoscaler.drain.progress import RETRY_INTERVAL, CallLog, Departure, Dropped, Outcome, departure_of
from dask_autoscaler.drain.rollout import counts_for_rollout, has_no_deadline, is_rolling
from dask_autoscaler.drain.selection import ReplicaCounts, begin_drains
from dask_autoscaler.drain.state_machine import (
    Cancel,
    Cordon,
    Delegate,
    ForceRetire,
    Phase,
    RecordDrain,
    Remove,
    Retire,
    StateMachine,
    Step,
    Wait,
    is_refusal,
)
from dask_autoscaler.events import Event, Resize
from dask_autoscaler.observed import Observed
from dask_autoscaler.pods import WorkerPod
from dask_autoscaler.scheduler.calls import Action, Call
from dask_autoscaler.scheduler.snapshot import Snapshot, Transport
from dask_autoscaler.text import count

# How soon to take the next snapshot while a pod drains, and while none can yet or all wait for long tasks.
DRAINING_INTERVAL = 0.5
WAITING_INTERVAL = 2.0
_REMEMBERED_REMOVALS = 1000
_ACTIONS = {Cordon: Action.CORDON, Retire: Action.RETIRE, ForceRetire: Action.FORCE_RETIRE}


class DrainState(Struct, frozen=True):
    """What is remembered between rounds. It is a value, so that a plan which is not carried out changes nothing.

    Only `request` needs to survive a restart.
    """

    request: Request | None = None
    calls: CallLog = CallLog()
    waits: Sequence[Wait] = ()
    # When the next fresh snapshot is due. It is due at once if the group no longer matches `planned_for`.
    snapshot_due: float = math.inf
    planned_for: object = None
    # Evicted pods as last seen, by UID.
    evicted: Mapping[str, WorkerPod] = {}
    # The pods that we deleted and reported, by UID, and whether each had workers then. They terminate as evicted pods
    # do. A worker that joins from one afterwards is drained, but is worth a second report only if it loses work.
    removed: Mapping[str, bool] = {}
    # What `replicas` was before we tried to lower it for pods that have yet to be removed. 0 if there are none.
    lowered_from: int = 0

    def after_removing(self, pod: WorkerPod, cause: Cause, now: float) -> "DrainState":
        removed = [*self.removed.items(), *((deleted.uid, pod.joined) for deleted in pod.objects)]
        # Where pods are replaced one after another, each gets the whole `drainTimeout`.
        request = self.request
        if request and request.cause is cause and cause.replica is Replica.REPLACED:
            request = replace(request, since=now)
        return replace(self, request=request, removed=dict(removed[-_REMEMBERED_REMOVALS:]))


class DrainPlan(Struct, frozen=True):
    """What to do now, and what to report."""

    # What to remember once the calls have begun.
    state: DrainState
    # The `replicas` to store before any removal.
    replicas: int
    to_add: int = 0
    calls: Sequence[Call] = ()
    # The drain to store on each of these pods, or None to erase it.
    annotations: Sequence[tuple[WorkerPod, Drain | None]] = ()
    # The pods to delete, each with what to report once it has been, and the Deployments that evictions have vacated.
    removals: Sequence[tuple[WorkerPod, Departure]] = ()
    vacated: Sequence[WorkerPod] = ()
    departures: Sequence[Departure] = ()
    events: Sequence[Event] = ()


def plan_drains(state: DrainState, observed: Observed, counts: ReplicaCounts) -> DrainPlan:
    calls, replies = state.calls, observed.replies
    for reply in replies:
        calls = calls.after_reply(reply, observed.now)
    counts = counts_for_rollout(observed, counts, state.request)
    request = _current_request(state.request, observed, counts) or _standing_rollout(state.request, observed, counts)
    plan = _plan_round(replace(state, calls=calls, request=request), observed, counts)

    lowered_from = state.lowered_from if any(pod.replica is Replica.RELEASED for pod in observed.pods) else 0
    if plan.replicas < counts.goal:
        lowered_from = max(state.lowered_from, counts.goal)
    # Without a snapshot, any of the drains might still be cancelled, and its replacement would then be a surplus.
    undecided = 0 if observed.snapshot else sum(not pod.staying for pod in observed.pods)
    failures = [events.copy_failed(reply) for reply in replies if reply.copy_error]
    failures += [events.cordon_failed(reply) for reply in replies if reply.cordon_error]
    return replace(
        plan,
        state=replace(plan.state, lowered_from=lowered_from),
        to_add=max(counts.to_add - undecided, 0),
        vacated=observed.vacated,
        events=failures,
    )


def _plan_round(state: DrainState, observed: Observed, counts: ReplicaCounts) -> DrainPlan:
    snapshot, now = observed.snapshot, observed.now
    if not _has_work(state, observed, counts):
        return DrainPlan(replace(state, waits=(), snapshot_due=math.inf, planned_for=None), counts.replicas)

    # Drains advance only on a fresh, detailed snapshot. Asking for one now brings another reconcile at once.
    situation = _situation(observed, counts)
    if not observed.is_fresh and situation == state.planned_for:
        return DrainPlan(state, counts.replicas)
    if not observed.is_fresh or (snapshot and not snapshot.detailed):
        return DrainPlan(replace(state, snapshot_due=now), counts.replicas)

    state, evictions = _follow_evictions(state, observed)
    machine = StateMachine(observed, state.calls, counts.goal)
    steps = [*_continue_drains(machine, counts), *begin_drains(machine, counts, state.request)]
    if frozen := observed.fleet.frozen:
        steps = [step if isinstance(step, Cancel) or step.pod.terminating else Wait(step.pod, frozen) for step in steps]

    log, calls = _calls_for(steps, machine)
    annotations = [
        (step.pod, step.drain if isinstance(step, RecordDrain) else None)
        for step in steps
        if isinstance(step, RecordDrain | Cancel)
    ]
    removals = [
        (step.pod, _departure(step, log, machine))
        for step in steps
        if isinstance(step, Remove) and not step.cause.terminating
    ]
    is_draining = snapshot and (state.evicted or any(_may_soon_end(step.pod, machine) for step in steps))
    interval = 0 if annotations or removals else DRAINING_INTERVAL if is_draining else WAITING_INTERVAL
    waits = [step for step in steps if isinstance(step, Wait)]
    return DrainPlan(
        replace(state, calls=log, waits=waits, snapshot_due=now + interval, planned_for=situation),
        _replicas_after(steps, counts),
        calls=calls,
        annotations=annotations,
        removals=removals,
        departures=[*evictions, *_refusals(steps, snapshot)],
    )


def _has_work(state: DrainState, observed: Observed, counts: ReplicaCounts) -> bool:
    return (
        bool(state.evicted)
        or any(pod.drain for pod in observed.pods)
        or any(drains.pods or drains.expendable for drains in (cause.wanted(counts) for cause in CAUSES))
        or any(pod.delegated and (pod.calling or pod.retired_by) for pod in state.calls.progress.values())
    )


def _situation(observed: Observed, counts: ReplicaCounts) -> object:
    """If any of this changes, the next round does not wait for its time."""
    wishes = counts.goal, counts.target, counts.follows_load, {pod.uid for pod in counts.oversized}
    pods = len(observed.pods), [pod.uid for pod in observed.pods if pod.drain], counts.replaceable
    return wishes, pods, observed.fleet.frozen, observed.snapshot is None


def _continue_drains(machine: StateMachine, counts: ReplicaCounts) -> list[Step]:
    draining = [(pod, pod.drain) for pod in machine.observed.pods if pod.drain]
    cancelled = {pod.uid for pod in counts.cancelled if not machine.calls.progress_of(pod).calling}
    revised: dict[str, Drain] = {}
    for cause in CAUSES:
        if cause.revise:
            own = [(pod, drain) for pod, drain in draining if drain.cause is cause]
            revised |= cause.revise(own, counts, machine.now)

    def step_for(pod: WorkerPod, drain: Drain) -> Step:
        if pod.uid in cancelled:
            return Cancel(pod)
        return RecordDrain(pod, revised[pod.uid]) if pod.uid in revised else machine.next_step(pod, drain)

    return [step_for(pod, drain) for pod, drain in draining]


def _may_soon_end(pod: WorkerPod, machine: StateMachine) -> bool:
    """Whether the pod's drain is worth following closely. With no deadline, it may wait hours for a task."""
    if (drain := pod.drain) is None:
        return False
    is_lasting = machine.now >= drain.since + LONG_WAIT and drain.deadline(pod, machine.policy) == math.inf
    return not (is_lasting and machine.phase_of(pod) is Phase.FINISHING)


def _calls_for(steps: Sequence[Step], machine: StateMachine) -> tuple[CallLog, list[Call]]:
    """The calls to make, and the log once they have begun. There are none if a call has only just failed."""
    log, now = machine.calls, machine.now
    if machine.snapshot is None or now < log.failed_at + RETRY_INTERVAL:
        return log, []
    calls, silent = [], machine.snapshot.silent_workers
    abandoning = {step.pod.uid for step in steps if isinstance(step, Retire) and step.abandons}
    for kind, action in _ACTIONS.items():
        pods = [step.pod for step in steps if isinstance(step, kind)]
        # A call returns only when all of its workers are done, so each silent pod gets a call of its own.
        batches = [[pod for pod in pods if not pod.silent], *([pod] for pod in pods if pod.silent)]
        for batch in filter(None, batches):
            moves_results = kind is not ForceRetire and any(pod.holds_results or pod.busy for pod in batch)
            recipients = machine.headroom.destinations(batch) if moves_results else ()
            abandoned = tuple(address for pod in batch if pod.uid in abandoning for address in pod.addresses)
            calls.append(Call(action, tuple(batch), recipients=recipients, silent=silent, abandoned=abandoned))
            log = log.after_calling(calls[-1], now)
    if delegated := [step.cause for step in steps if isinstance(step, Delegate)]:
        joined = tuple(pod for pod in machine.observed.pods if pod.joined)
        calls.append(Call(Action.CHOOSE, joined, len(delegated), silent=silent))
        log = log.after_calling(calls[-1], now, delegated[0])
    return log, calls


def _replicas_after(steps: Sequence[Step], counts: ReplicaCounts) -> int:
    """Derived from the pods that remain, so that repeating the step after a crash lowers `replicas` no further."""
    removed = [step.pod for step in steps if isinstance(step, Remove) and step.cause.replica is Replica.RELEASED]
    if not counts.target or not removed:
        return counts.replicas
    drained = sum(not pod.staying for pod in removed)
    never_joined, still_draining = len(removed) - drained, max(counts.released - drained, 0)
    remaining = counts.size - never_joined + still_draining
    return min(counts.replicas, max(counts.target.needed, remaining, counts.replicas - len(removed)))


def _current_request(before: Request | None, observed: Observed, counts: ReplicaCounts) -> Request | None:
    """The clock of a requested removal runs while pods are still to be chosen, or a chosen pod may yet stay."""
    for cause in (cause for cause in CAUSES if cause.requested):
        undecided = (pod for pod in counts.leaving if pod.cause is cause and pod.cancellable)
        if not (cause.wanted(counts).pods or any(pod not in counts.cancelled for pod in undecided)):
            continue
        if before is None or before.cause is not cause:
            return Request(cause, counts.replicas, observed.now)
        lowered_further = cause.replica is Replica.SURPLUS and counts.replicas < before.replicas
        return Request(cause, counts.replicas, observed.now if lowered_further else before.since)
    if before is None or observed.snapshot:
        return None
    # Without a snapshot no pod seems to have joined, which must not be taken for the request having been met.
    if before.cause.replica is Replica.SURPLUS:
        still_stands = counts.replicas == before.replicas and any(pod.cause is before.cause for pod in observed.pods)
    else:
        still_stands = any(map(before.cause.applies_to, observed.pods))
    return before if still_stands else None


def _standing_rollout(before: Request | None, observed: Observed, counts: ReplicaCounts) -> Request | None:
    """With no clock to stop, the request stands throughout. Its count tells a scale-down from the rollout's surge."""
    if not (is_rolling(observed) and has_no_deadline(observed)):
        return None
    return Request(ROLLOUT, counts.replicas, before.since if before and before.cause is ROLLOUT else observed.now)


# What to report


def _follow_evictions(state: DrainState, observed: Observed) -> tuple[DrainState, list[Departure]]:
    """Kubernetes removes an evicted pod, so its departure is reported as soon as its workers have gone."""
    snapshot, outage, policy = observed.snapshot, observed.scheduler.outage, observed.config.drain
    assert policy
    if snapshot is None:
        scheduler_is_down = outage and outage.down  # its successor will know nothing of their workers
        return replace(state, evicted={}) if scheduler_is_down else state, []
    evicted = {
        # The pod's Deployment is deleted before the pod has gone, and the Event should still name it.
        pod.uid: replace(pod, deployment=state.evicted.get(pod.uid, pod).deployment)
        for pod in observed.pods
        if pod.terminating and not state.removed.get(pod.uid)
    }
    departures = []
    for pod in [pod for uid, pod in state.evicted.items() if uid not in evicted]:
        progress = state.calls.progress_of(pod)
        if progress.retired and progress.calling:
            evicted[pod.uid] = pod  # until the reply says whether it was retired by HTTP or by RPC
        elif pod.cause:
            departure = departure_of(pod, pod.cause, state.calls, snapshot, policy, observed.now)
            if pod.uid not in state.removed or departure.outcome in (Outcome.LOST, Outcome.TIMED_OUT):
                departures.append(departure)
    return replace(state, evicted=evicted, calls=state.calls.after_seeing(observed.pods, snapshot, evicted)), departures


def _departure(step: Remove, calls: CallLog, machine: StateMachine) -> Departure:
    pod = step.pod
    if step.outcome is None:
        return departure_of(pod, step.cause, calls, machine.snapshot, machine.policy, machine.now)
    dropped = Dropped(pod.running_tasks, pod.results) if pod.joined and pod.described else None
    return Departure(pod, step.cause, step.outcome, step.transport or calls.last_transport or Transport.RPC, dropped)


def _refusals(steps: Sequence[Step], snapshot: Snapshot | None) -> list[Departure]:
    refused = (step.pod for step in steps if isinstance(step, Cancel) and is_refusal(step.blocker))
    return [Departure(pod, pod.cause, Outcome.REFUSED, snapshot.transport) for pod in refused if pod.cause and snapshot]


def scale_down_by(
    gone: Sequence[Departure], plan: DrainPlan, replica_pods: Sequence[WorkerPod], why: str, now: float
) -> Resize | None:
    """The scale-down that these removals complete, if any. `why` is the autoscaler's reason for its size.

    `replicas` may have been lowered in an earlier reconcile, so the sizes come from counting pods.
    """
    released = [departure for departure in gone if departure.cause.replica is Replica.RELEASED]
    # A pod that was retired for a scale-down which then did not happen is removed too, but it is replaced.
    if not released or plan.replicas >= plan.state.lowered_from:
        return None
    before = sum(pod.keeps_its_place for pod in replica_pods)
    if (after := before - len(released)) > plan.replicas:
        return None
    cause, never_joined = released[0].cause, all(departure.outcome is Outcome.NEVER_JOINED for departure in released)
    what = f"{count(len(released), 'pod')} {'had no worker' if never_joined else cause.resize_why}"
    return Resize(now, before, after, cause.resize_reason, f"{what}; {why}" if why else what)
