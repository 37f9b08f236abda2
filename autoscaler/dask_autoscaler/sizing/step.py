"""The sizing step: (state, inputs, now) -> (state, decision, Events).

It forecasts the group's share of the load, takes the largest claim on pods, and applies the delays and step limits.
"""

import math
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from dask_autoscaler import events
from dask_autoscaler.events import Event
from dask_autoscaler.model.cause import Replica
from dask_autoscaler.model.load import ShuffleVerdict
from dask_autoscaler.model.problems import QUOTA_EXCEEDED, Problem
from dask_autoscaler.model.text import count, some_of
from dask_autoscaler.sizing.claims import Claim, make_claims, next_review
from dask_autoscaler.sizing.decision import TOO_MANY_REPLICAS, Decision, decide
from dask_autoscaler.sizing.forecast import Forecast, make_forecast
from dask_autoscaler.sizing.history import History
from dask_autoscaler.sizing.idle_pods import IdlePods
from dask_autoscaler.sizing.inputs import SizingInputs
from dask_autoscaler.sizing.limits import CAPACITY_UNAVAILABLE, Limit, find_limits
from dask_autoscaler.sizing.quotas import Appetite, Budgets
from dask_autoscaler.sizing.rounds import Rounds
from dask_autoscaler.sizing.shuffles import judge_shuffle
from dask_autoscaler.sizing.unmovable import count_unmovable, why_unmovable, with_unmovable_pinned

# The least time between two ScalingLimited Events, or two PodsIdle Events. Either may recur with every submit.
_LIMIT_EVENT_INTERVAL = 600.0


class SizingState(Struct, frozen=True):
    """What one autoscaler remembers from one step to the next. Losing it only restarts the delays."""

    history: History = History()
    rounds: Rounds = Rounds()
    budgets: Budgets = Budgets()
    idle_pods: IdlePods = IdlePods()
    verdict: ShuffleVerdict | None = None
    replicas: int | None = None
    # Someone else lowered `replicas`, and the surplus pods have not all left yet.
    following_request: bool = False
    # What the last InvalidRequest Event said, and when the last ScalingLimited and PodsIdle Events were sent.
    bad_request: str = ""
    limit_reported_at: float = -math.inf
    idle_reported_at: float = -math.inf
    # Whether the present lack of capacity has had its CapacityUnavailable Event.
    shortage_reported: bool = False


def size(state: SizingState, inputs: SizingInputs, now: float) -> tuple[SizingState, Decision, list[Event]]:
    state, news = _follow_replicas(state, inputs)
    answered = inputs.scheduler.load is not None and inputs.scheduler.snapshot is not None
    state, decision, of_load = _size_for_load(state, inputs, now) if answered else _keep_size(state, inputs, now)
    state, warnings = _warn_of_limit(state, decision.limit, inputs, now)
    if decision.idle_pods and now >= state.idle_reported_at + _LIMIT_EVENT_INTERVAL:
        state = replace(state, idle_reported_at=now)
        warnings.append(events.pods_idle(decision.idle_pods))
    return state, decision, news + warnings + of_load


def _warn_of_limit(
    state: SizingState, limit: Problem | None, inputs: SizingInputs, now: float
) -> tuple[SizingState, list[Event]]:
    if limit and limit.reason == CAPACITY_UNAVAILABLE:
        news = [] if state.shortage_reported else [events.capacity_unavailable(limit)]
        return replace(state, shortage_reported=True), news
    state = replace(state, shortage_reported=state.shortage_reported and inputs.supply.shortage is not None)
    if limit and now >= state.limit_reported_at + _LIMIT_EVENT_INTERVAL:
        return replace(state, limit_reported_at=now), [events.scaling_limited(limit)]
    return state, []


def _size_for_load(state: SizingState, inputs: SizingInputs, now: float) -> tuple[SizingState, Decision, list[Event]]:
    budgets, quotas = state.budgets.steadying(inputs.quotas, now) if inputs.quotas else (Budgets(), None)
    state, inputs = replace(state, budgets=budgets), replace(inputs, quotas=quotas)
    load, idle_pods, news = inputs.load, state.idle_pods.after(inputs, now), []
    as_pinned = replace(inputs.scheduler, load=with_unmovable_pinned(load))
    forecast = make_forecast(replace(inputs, scheduler=as_pinned), now)
    rounds = state.rounds.after(inputs, forecast, now)
    claims = make_claims(inputs, forecast, rounds, now)
    limits, appetite = find_limits(inputs, forecast, claims)
    decision, history = _decide(state, inputs, _with_notes(claims.largest, inputs, forecast), limits, now)
    quota_limits = (each for each in limits if each.why.reason == QUOTA_EXCEEDED)
    decision = replace(
        decision,
        quota_limit=min(quota_limits, key=lambda each: each.pods, default=None),
        appetite=appetite,
        review_at=min(
            next_review(inputs, forecast, now),
            *(each.review_at for each in (decision, inputs.supply, budgets, idle_pods)),
        ),
        unservable=_unservable(inputs, forecast),
        without_probe=load.without_probe,
        load=max(forecast.ready_width - forecast.outside, 0),
    )
    if idle_pods.problem:
        decision = _with_idle_pods(decision, idle_pods.problem, is_for_tasks=claims.largest == claims.for_tasks)
    adding = int(max(min(decision.replicas, inputs.supply.obtainable) - inputs.replicas, 0))
    verdict = judge_shuffle(state.verdict, inputs, forecast, adding)
    if verdict and verdict.seconds and verdict != state.verdict:
        news.append(events.shuffle_held(verdict.seconds))
    if load.bad_request and load.bad_request != state.bad_request:
        news.append(events.invalid_request(load.bad_request))
    state = replace(state, history=history, rounds=rounds, verdict=verdict, bad_request=load.bad_request)
    return replace(state, idle_pods=idle_pods), decision, news


def _with_idle_pods(decision: Decision, problem: Problem, is_for_tasks: bool) -> Decision:
    """While the tasks do not reach the pods that are there, the maximum is not what holds them back."""
    if is_for_tasks and decision.limit and decision.limit.reason == TOO_MANY_REPLICAS:
        decision = replace(decision, limit=None, why=problem.message)
    return replace(decision, idle_pods=problem)


def _keep_size(state: SizingState, inputs: SizingInputs, now: float) -> tuple[SizingState, Decision, list[Event]]:
    policy, scheduler = inputs.policy, inputs.scheduler
    cause = scheduler.outage.cause if scheduler.outage else scheduler.load_failure
    why = f"the size is kept while the scheduler does not answer ({cause})" if cause else "the load is not known yet"
    decision, history = _decide(state, inputs, Claim(policy.within_bounds(inputs.replicas), "NoAnswer", why), (), now)
    target = replace(decision.target, needed=policy.minimum)  # so that drains which have begun are not cancelled
    state = replace(state, history=history, rounds=Rounds(), idle_pods=IdlePods(), verdict=None)
    pods = sum(pod.staying and bool(pod.objects) for pod in inputs.pods)
    appetite = Appetite(minimum=pods, pods=pods)  # without its scheduler the group can give up none of its pods
    return state, replace(decision, answered=False, target=target, appetite=appetite), []


def _with_notes(claim: Claim, inputs: SizingInputs, forecast: Forecast) -> Claim:
    """Adds what a reader of the claim's reason would otherwise wonder about."""
    notes = [claim.why]
    if pinned := sum(stage.tasks for stage in inputs.load.stages if stage.pinned):
        notes.append(f"more pods would not help the {count(pinned, 'task')} pinned to particular workers")
    if isolated := sum(stage.tasks for stage in inputs.load.stages if stage.need not in inputs.needs):
        notes.append(f"other pods are sized for the {count(isolated, 'task')} that may need more memory")
    if unmovable := count_unmovable(inputs.load.stages):
        why = why_unmovable(inputs.load).message
        notes.append(f"more pods would not help the {count(unmovable, 'task')} already assigned, because {why}")
    if forecast.tasks and claim.pods and (short := [pool.name for pool in forecast.ahead if pool.shortage]):
        notes.append(f"this group stands in for {some_of(short)}, which cannot get more pods")
    elif forecast.tasks and not claim.pods and (able := [pool.name for pool in forecast.ahead if pool.capacity]):
        notes = [f"{count(forecast.tasks, 'task')} will run on {some_of(able)}, which grows before this group"]
    return replace(claim, why="; ".join(notes))


def _decide(
    state: SizingState, inputs: SizingInputs, claim: Claim, limits: Sequence[Limit], now: float
) -> tuple[Decision, History]:
    policy, startup = inputs.policy, max(inputs.startup, inputs.replacement_time)
    in_order_of_removal = sorted((pod for pod in inputs.pods if pod.staying), key=lambda p: (p.busy, p.held_bytes))
    return decide(
        now,
        policy,
        state.history,
        inputs.replicas,
        claim,
        startup=startup,
        growth_blocker=_growth_blocker(state, inputs),
        data_delays=[policy.data_delay(startup, pod.held_bytes, pod.results) for pod in in_order_of_removal],
        limits=limits,
        obtainable=inputs.supply.obtainable,
    )


def _follow_replicas(state: SizingState, inputs: SizingInputs) -> tuple[SizingState, list[Event]]:
    """Restarts the delays when someone else changes `replicas`, and tracks a scale-down that they requested."""
    replicas, news = inputs.replicas, []
    if state.replicas is None:
        requested = not inputs.count_is_ours and any(pod.replica is Replica.SURPLUS for pod in inputs.pods)
        state = SizingState(History.starting_from(replicas), following_request=requested)
    elif replicas != state.replicas and not inputs.count_is_ours:
        news.append(events.resized_by_someone_else(replicas))
        state = replace(state, history=History.starting_from(replicas), following_request=replicas < state.replicas)
    remaining = sum(pod.replica in (None, Replica.SURPLUS) for pod in inputs.pods)
    return replace(state, replicas=replicas, following_request=state.following_request and remaining > replicas), news


def _growth_blocker(state: SizingState, inputs: SizingInputs) -> Problem | None:
    if state.following_request:
        return Problem("ScaleDownRequested", "pods are leaving because someone else lowered replicas")
    if failure := inputs.supply.failure:
        return Problem(failure.reason, f"pods fail to start ({failure.reason})")
    if inputs.refusal:
        return Problem(inputs.refusal, f"Kubernetes refuses to create workers ({inputs.refusal})")
    return None


def _unservable(inputs: SizingInputs, forecast: Forecast) -> Problem | None:
    causes = []
    if stages := forecast.unservable:
        needs = (" ".join(f"{name}={amount:g}" for name, amount in stage.resources.items()) for stage in stages)
        tasks = count(sum(stage.tasks for stage in stages), "task")
        causes.append(f"no group offers {some_of(list(dict.fromkeys(needs)))} for {tasks}")
    if stranded := sum(stage.stranded for stage in inputs.load.stages):
        causes.append(f"no worker matches the worker restrictions of {count(stranded, 'task')}")
    return Problem("NoGroupFits", "; ".join(causes)) if causes else None
