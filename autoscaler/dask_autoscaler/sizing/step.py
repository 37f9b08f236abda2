"""The sizing step: (state, inputs, now) -> (state, decision, Events)."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from dask_autoscaler.model.drain import Cause
from dask_autoscaler.model.event import Event
from dask_autoscaler.model.load import Demand
from dask_autoscaler.model.policy import SizingPolicy
from dask_autoscaler.model.snapshot import SchedulerView
from dask_autoscaler.model.text import count, some_of
from dask_autoscaler.model.worker_pod import WorkerPod
from dask_autoscaler.sizing.claims import Claim, largest_claim
from dask_autoscaler.sizing.decision import Decision, History, decide
from dask_autoscaler.sizing.demand import Pool, share_out


class SizingInputs(Struct, frozen=True):
    """All that one step may know."""

    policy: SizingPolicy
    replicas: int
    # Whether the autoscaler, and not a person or a tool, set `replicas`.
    count_is_ours: bool
    pods: Sequence[WorkerPod]
    pool: Pool
    # The cluster's other groups that adapt.
    others: Sequence[Pool]
    scheduler: SchedulerView
    startup: float | None
    # Why Kubernetes would not take the last pod that was asked for, if so.
    refusal: str = ""


class SizingState(Struct, frozen=True):
    """One autoscaler's memory from one step to the next. Losing it only restarts the delays."""

    history: History = History()
    replicas: int | None = None
    # Someone else has lowered the count, and pods are still leaving for that.
    following_request: bool = False


def size(state: SizingState, inputs: SizingInputs, now: float) -> tuple[SizingState, Decision, list[Event]]:
    state, events = _review_count(state, inputs)
    claim, unservable = _find_claim(inputs)
    cannot_grow = "a requested scale-down is carried out" if state.following_request else _cannot_grow(inputs)
    decision, history = decide(
        now, inputs.policy, state.history, inputs.replicas, claim, startup=inputs.startup, cannot_grow=cannot_grow
    )
    decision = replace(decision, unservable=unservable)
    if inputs.scheduler.load is None:
        # Drains that have begun go on.
        decision = replace(decision, answered=False, target=replace(decision.target, needed=inputs.policy.minimum))
    return replace(state, history=history), decision, events


def _review_count(state: SizingState, inputs: SizingInputs) -> tuple[SizingState, list[Event]]:
    replicas, events = inputs.replicas, []
    if state.replicas is None:
        requested = not inputs.count_is_ours and any(pod.cause is Cause.ORDER for pod in inputs.pods)
        state = SizingState(History.starting_from(replicas), following_request=requested)
    elif replicas != state.replicas and not inputs.count_is_ours:
        events.append(Event("ResizedByOrder", f"Someone else set the count to {replicas}; going on from there"))
        state = SizingState(History.starting_from(replicas), following_request=replicas < state.replicas)
    remaining = sum(pod.cause in (None, Cause.ORDER) for pod in inputs.pods)
    return replace(state, replicas=replicas, following_request=state.following_request and remaining > replicas), events


def _cannot_grow(inputs: SizingInputs) -> str:
    for pod in inputs.pods:
        if pod.problem and pod.problem.blocks_growth and not pod.joined and not pod.outdated:
            return f"pods fail ({pod.problem.reason})"
    return f"pods are refused ({inputs.refusal})" if inputs.refusal else ""


def _find_claim(inputs: SizingInputs) -> tuple[Claim, str]:
    policy, scheduler = inputs.policy, inputs.scheduler
    if scheduler.load is None or scheduler.snapshot is None:
        held = min(max(inputs.replicas, policy.minimum), policy.maximum)
        cause = scheduler.outage.cause if scheduler.outage else scheduler.load_failure
        why = f"holding {held}: the scheduler does not answer ({cause})" if cause else "asking the scheduler"
        return Claim(held, "NoAnswer", why), ""
    load, pools = scheduler.load, [inputs.pool, *inputs.others]
    shares = share_out(load.demands, pools, scheduler.snapshot.workers, policy.target_duration)
    claim = largest_claim(inputs.pool, policy, inputs.pods, load, shares)
    return claim, _describe_unservable(shares.unservable, load.stranded)


def _describe_unservable(demands: Sequence[Demand], stranded: int) -> str:
    needs = [" ".join(f"{name}={amount:g}" for name, amount in each.resources.items()) for each in demands]
    parts = [
        f"no group offers {some_of(needs)} for {count(sum(each.tasks for each in demands), 'task')}" if needs else "",
        f"no worker matches the worker restrictions of {count(stranded, 'task')}" if stranded else "",
    ]
    return "; ".join(filter(None, parts))
