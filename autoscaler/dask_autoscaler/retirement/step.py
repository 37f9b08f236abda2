"""The retirement step: (state, observed, goal) -> a plan. Every way that a worker leaves goes through it."""

import math
from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from dask_autoscaler import events
from dask_autoscaler.events import Event
from dask_autoscaler.model.calls import Call
from dask_autoscaler.model.cause import Cause, Replica
from dask_autoscaler.model.departure import Departure, Outcome
from dask_autoscaler.model.drain import Drain
from dask_autoscaler.model.goal import Goal, ReplicaCounts, Request
from dask_autoscaler.model.resize import Resize
from dask_autoscaler.model.text import count
from dask_autoscaler.model.worker_pod import WorkerPod
from dask_autoscaler.observed import Observed
from dask_autoscaler.retirement import departures
from dask_autoscaler.retirement.calls import CallLog
from dask_autoscaler.retirement.counts import count_replicas
from dask_autoscaler.retirement.inputs import DrainInputs
from dask_autoscaler.retirement.plan import make_plan, wants_removal
from dask_autoscaler.retirement.requests import current_request, request_without_snapshot
from dask_autoscaler.retirement.steps import Cancel, RecordDrain, Remove, Wait

# How soon to take the next snapshot while a pod drains, and while a pod should drain but none can yet.
DRAINING_INTERVAL = 0.5
WAITING_INTERVAL = 2.0
_REMEMBERED_REMOVALS = 1000


class RetirementState(Struct, frozen=True):
    """What is remembered between steps. Only `request` needs to survive a restart."""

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


class DrainPlan(Struct, frozen=True):
    """What to do now, and what to report."""

    # What to remember once the calls have begun.
    state: RetirementState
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


def retire(state: RetirementState, observed: Observed, goal: Goal) -> DrainPlan:
    counts, pods, replies = count_replicas(observed.pods, goal), observed.pods, observed.replies
    plan = _next_steps(state, observed, goal, counts)

    # Without a snapshot, any of the drains might still be cancelled, and its replacement would then be a surplus.
    undecided = 0 if observed.snapshot else sum(not pod.staying for pod in pods)
    lowered_from = state.lowered_from if any(pod.replica is Replica.RELEASED for pod in pods) else 0
    if plan.replicas < goal.replicas:
        lowered_from = max(state.lowered_from, goal.replicas)
    failures = [events.copy_failed(reply) for reply in replies if reply.copy_error]
    failures += [events.cordon_failed(reply) for reply in replies if reply.cordon_error]
    return replace(
        plan,
        state=replace(plan.state, lowered_from=lowered_from),
        to_add=max(counts.to_add - undecided, 0),
        vacated=observed.vacated,
        events=failures,
    )


def scale_down_by(
    gone: Sequence[Departure], plan: DrainPlan, pods: Sequence[WorkerPod], why: str, now: float
) -> Resize | None:
    """The scale-down that these removals complete, if any. `why` is the autoscaler's reason for its size.

    `replicas` may have been lowered in an earlier reconcile, so the sizes come from counting pods.
    """
    released = [each for each in gone if each.cause.replica is Replica.RELEASED]
    # A pod that was retired for a scale-down which then did not happen is removed too, but it is replaced.
    if not released or plan.replicas >= plan.state.lowered_from:
        return None
    before = sum(pod.counts_as_replica for pod in pods)
    if (after := before - len(released)) > plan.replicas:
        return None
    cause, never_joined = released[0].cause, all(each.outcome is Outcome.NEVER_JOINED for each in released)
    what = f"{count(len(released), 'pod')} {'had no worker' if never_joined else cause.resize_why}"
    return Resize(now, before, after, cause.resize_reason, f"{what}; {why}" if why else what)


def _next_steps(state: RetirementState, observed: Observed, goal: Goal, counts: ReplicaCounts) -> DrainPlan:
    pods, snapshot, now = observed.pods, observed.snapshot, observed.now
    leaving = [pod.uid for pod in pods if pod.drain]
    calls = state.calls
    for reply in observed.replies:
        calls = calls.after_reply(reply, now)
    request = current_request(state.request, pods, counts, goal, now)
    if request is None and snapshot is None:
        request = request_without_snapshot(state.request, pods, counts)
    state = replace(state, calls=calls, request=request)
    delegating = any(each.delegated and (each.calling or each.retired_by) for each in calls.progress.values())
    if not (leaving or wants_removal(counts, goal) or delegating or state.evicted):
        return DrainPlan(replace(state, waits=(), snapshot_due=math.inf, planned_for=None), counts.replicas)

    group = (goal, len(pods), leaving, counts.replaceable, snapshot is None)
    if not observed.is_fresh:
        return DrainPlan(state if group == state.planned_for else replace(state, snapshot_due=now), counts.replicas)
    if snapshot and not snapshot.detailed:  # the scheduler has only just come back from an outage
        return DrainPlan(replace(state, snapshot_due=now), counts.replicas)
    state, evictions = _follow_evictions(state, _drain_inputs(state, observed, goal))
    plan = _plan(replace(state, planned_for=group), _drain_inputs(state, observed, goal), counts)
    return replace(plan, departures=[*evictions, *plan.departures])


def after_removal(state: RetirementState, pod: WorkerPod, cause: Cause) -> RetirementState:
    removed = dict([*state.removed.items(), *((each.uid, pod.joined) for each in pod.objects)][-_REMEMBERED_REMOVALS:])
    # Where pods are replaced one after another, each gets the whole `drainTimeout`.
    restarts_clock = cause.requested and cause.replica is Replica.REPLACED
    return replace(state, request=None if restarts_clock else state.request, removed=removed)


def _drain_inputs(state: RetirementState, observed: Observed, goal: Goal) -> DrainInputs:
    now = observed.now
    assert observed.config.drain  # or this process would not drain the group
    return DrainInputs(
        now=now,
        pods=observed.pods,
        goal=goal,
        policy=observed.config.drain,
        snapshot=observed.snapshot,
        outage=observed.scheduler.outage or state.calls.outage(now),
        progress=state.calls.progress,
        requested_at=state.request.since if state.request else math.inf,
        cordoning_suspended=now < state.calls.cordoning_suspended_until,
    )


def _follow_evictions(state: RetirementState, inputs: DrainInputs) -> tuple[RetirementState, list[Departure]]:
    """Kubernetes removes an evicted pod, so its departure is reported as soon as its workers have gone."""
    if inputs.snapshot is None:
        scheduler_is_down = inputs.outage and inputs.outage.down  # its successor will know nothing of their workers
        return replace(state, evicted={}) if scheduler_is_down else state, []
    evicted = {
        # The pod's Deployment is deleted before the pod has gone, and the Event should still name it.
        pod.uid: replace(pod, deployment=state.evicted.get(pod.uid, pod).deployment)
        for pod in inputs.pods
        if pod.terminating and not state.removed.get(pod.uid)
    }
    reports = []
    for pod in [pod for uid, pod in state.evicted.items() if uid not in evicted]:
        if inputs.progress_of(pod).retired and inputs.progress_of(pod).calling:
            evicted[pod.uid] = pod  # until the reply says whether it was retired by HTTP or by RPC
        elif pod.cause:
            departure = departures.of_emptied(pod, pod.cause, state.calls, inputs)
            if pod.uid not in state.removed or departure.outcome in (Outcome.LOST, Outcome.TIMED_OUT):
                reports.append(departure)
    calls = state.calls.after_seeing(inputs.pods, inputs.snapshot, evicted)
    return replace(state, evicted=evicted, calls=calls), reports


def _plan(state: RetirementState, inputs: DrainInputs, counts: ReplicaCounts) -> DrainPlan:
    plan = make_plan(inputs, counts)
    log, calls = state.calls.after_calling(plan.steps, inputs)
    annotations = [
        (step.pod, step.drain if isinstance(step, RecordDrain) else None)
        for step in plan.steps
        if isinstance(step, RecordDrain | Cancel)
    ]
    removals = [
        (step.pod, departures.of_removal(step, log, inputs))
        for step in plan.steps
        if isinstance(step, Remove) and not step.cause.terminating
    ]
    draining = inputs.snapshot and (state.evicted or any(step.pod.drain for step in plan.steps))
    interval = 0 if annotations or removals else DRAINING_INTERVAL if draining else WAITING_INTERVAL
    waits = [step for step in plan.steps if isinstance(step, Wait)]
    return DrainPlan(
        replace(state, calls=log, waits=waits, snapshot_due=inputs.now + interval),
        plan.replicas,
        calls=calls,
        annotations=annotations,
        removals=removals,
        departures=departures.of_refusals(plan.steps, inputs.snapshot),
    )
