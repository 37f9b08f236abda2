"""Sizes a group.

Sizing asks one question: *if a pod were requested now, what would it have to do when it arrived?* A pod takes seconds
to start on a node that is there, and minutes on a new one. Work that ends sooner than that gains nothing from a pod,
and work that begins within that time needs its pod requested now. So nearly every threshold is a multiple of the
start-up time, which `stats.py` measures.

The answer takes five steps, which `GroupAutoscaler._size_for_load` follows:

1. **Allocate.** Each kind of task goes to the cluster's groups in a fixed order: those that waste no resources on it
   first, and then by priority. A group's share is what the groups ahead of it cannot take. (`allocation.py`)
2. **Forecast.** The unfinished tasks, those that wait for others too, are laid out over time as if threads were
   unlimited. The width at each moment bounds the pods that can help: a chain needs one, however long it is. What the
   present and the arriving pods will finish within the start-up time is taken off. (`forecast.py`, `demand.py`)
3. **Recommend.** Each reason to have pods names a number, with its figures: the work on arrival, the memory that
   results take, a client's request, the minimum. The largest wins. (`recommendations.py`)
4. **Limit.** The maximum, a lack of nodes, a share of a quota or a preferred group may cut that down. (`limits.py`)
5. **Delay.** A group grows at once, and shrinks only to the highest number within the delay. (`decision.py`)

The next submit cannot be known, so the delay is a bet of the rent-or-buy kind. An idle pod is kept for about as long
as a new one takes to start, and a pod is added once waiting has cost about as much as the pod would. A wrong guess
then costs at most about twice what the right one would have. `optimizeFor` shifts both thresholds.

A duration is a range until it has been measured, and says where it came from. (`estimates.py`)

The autoscaler never removes a pod, and lowers `replicas` only to a lowered maximum. It states a *target*. The drains
then retire the pods that can go at no cost, and lower `replicas` for each.

Tasks that have run out of memory get larger pods. Each size is a set of its own, which goes through steps 1 to 3 as
the ordinary pods do. The sets share the group's maximum. (`pod_set.py`, `larger_pods.py`)
"""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from dask_autoscaler import events
from dask_autoscaler.drain.causes import Replica
from dask_autoscaler.events import Event
from dask_autoscaler.problems import QUOTA_EXCEEDED, Problem
from dask_autoscaler.quota.division import QuotaDemand, QuotaDivision
from dask_autoscaler.scheduler.load import ShuffleVerdict
from dask_autoscaler.sizing.decision import Decision, SizeHistory, decide
from dask_autoscaler.sizing.forecast import Forecast, make_forecast
from dask_autoscaler.sizing.idle_pods import IdlePods, count_unmovable, why_unmovable
from dask_autoscaler.sizing.limits import CAPACITY_UNAVAILABLE, TOO_MANY_REPLICAS, Limit, find_limits
from dask_autoscaler.sizing.pod_set import PodSet
from dask_autoscaler.sizing.recommendations import Recommendation, Rounds, next_review, recommend
from dask_autoscaler.text import count, some_of

# The least time between two ScalingLimited Events, or two PodsIdle Events. Either may recur with every submit.
_WARNING_INTERVAL = 600.0
# A held shuffle also waits for late pods: for this fraction of the expected time, plus a number of seconds.
_LATE_FRACTION = 0.5
_LATE_SECONDS = 5.0


class GroupAutoscaler:
    """Sizes a group's ordinary pods. Losing what it remembers only restarts the delays."""

    def __init__(self, uid: str, quotas: QuotaDivision) -> None:
        self.uid, self._quotas = uid, quotas
        self.decision: Decision | None = None
        # None while shuffles may start without asking.
        self.shuffle_verdict: ShuffleVerdict | None = None
        self._history, self._rounds, self._idle_pods = SizeHistory(), Rounds(), IdlePods()
        self._replicas: int | None = None
        # Someone else lowered `replicas`, and the surplus pods have not all left yet.
        self._follows_request = False
        # What has been reported, so that it is not reported again at each step.
        self._bad_request, self._shortage_reported = "", False
        self._limit_reported_at = self._idle_pods_reported_at = -math.inf

    def size(self, pod_set: PodSet, news: list[Event]) -> Decision:
        self._follow_replicas(pod_set, news)
        scheduler = pod_set.observed.scheduler
        has_answered = scheduler.load is not None and scheduler.snapshot is not None
        self.decision = self._size_for_load(pod_set, news) if has_answered else self._keep_size(pod_set)
        self._warn(pod_set, self.decision, news)
        return self.decision

    def _size_for_load(self, pod_set: PodSet, news: list[Event]) -> Decision:
        forecast = make_forecast(pod_set)
        self._rounds = self._rounds.after(pod_set, forecast)
        recommendations = recommend(pod_set, forecast, self._rounds)
        limits, wanted = find_limits(pod_set, forecast, recommendations, self._quotas)
        decision = self._decide(pod_set, _with_notes(recommendations.largest, pod_set, forecast), limits)

        self._judge_shuffle(pod_set, forecast, decision, news)
        self._idle_pods = self._idle_pods.after(pod_set)
        idle_pods, is_at_maximum = (
            self._idle_pods.problem,
            decision.limit and decision.limit.reason == TOO_MANY_REPLICAS,
        )
        if idle_pods and is_at_maximum and recommendations.largest == recommendations.for_tasks:
            # While the tasks do not reach the pods that are there, the maximum is not what holds them back.
            decision = replace(decision, limit=None, why=idle_pods.message)
        quota_limits = (limit for limit in limits if limit.why.reason == QUOTA_EXCEEDED)
        timers = (next_review(pod_set, forecast), pod_set.supply.review_at, self._idle_pods.review_at)
        return replace(
            decision,
            review_at=min(decision.review_at, *timers),
            unservable=_unservable(pod_set, forecast),
            idle_pods=idle_pods,
            without_probe=pod_set.load.without_probe,
            load=max(forecast.ready_width - forecast.outside, 0),
            wanted=wanted,
            has_one_size=0 < pod_set.policy.minimum == pod_set.policy.maximum,
            quota_limit=min(quota_limits, key=lambda limit: limit.pods, default=None),
        )

    def _keep_size(self, pod_set: PodSet) -> Decision:
        policy, scheduler = pod_set.policy, pod_set.observed.scheduler
        self._rounds, self._idle_pods, self.shuffle_verdict = Rounds(), IdlePods(), None
        # Without its scheduler the group can give up none of its pods to another.
        pod_set.quota_share(self._quotas, QuotaDemand(minimum=pod_set.created, pods=pod_set.created))
        cause = scheduler.outage.cause if scheduler.outage else scheduler.load_failure
        why = (
            f"the size is kept while the scheduler does not answer ({cause})" if cause else "the load is not known yet"
        )
        decision = self._decide(pod_set, Recommendation(policy.within_bounds(pod_set.replicas), "NoAnswer", why), ())
        target = replace(decision.target, needed=policy.minimum)  # so that drains which have begun are not cancelled
        return replace(decision, answered=False, target=target)

    def _decide(self, pod_set: PodSet, recommendation: Recommendation, limits: Sequence[Limit]) -> Decision:
        policy, startup = pod_set.policy, max(pod_set.startup, pod_set.replacement_time)
        in_order_of_removal = sorted((pod for pod in pod_set.pods if pod.staying), key=lambda p: (p.busy, p.held_bytes))
        decision, self._history = decide(
            pod_set.now,
            policy,
            self._history,
            pod_set.replicas,
            recommendation,
            startup=startup,
            growth_blocker=self._growth_blocker(pod_set),
            data_delays=[policy.data_delay(startup, pod.held_bytes, pod.results) for pod in in_order_of_removal],
            limits=limits,
            obtainable=pod_set.supply.obtainable,
        )
        return decision

    def _follow_replicas(self, pod_set: PodSet, news: list[Event]) -> None:
        """Restarts the delays when someone else changes `replicas`, and tracks a scale-down that they requested."""
        before, replicas, is_ours = self._replicas, pod_set.replicas, pod_set.observed.fleet.count_is_ours
        if before is None:
            self._history = SizeHistory.starting_from(replicas)
            self._follows_request = not is_ours and any(pod.replica is Replica.SURPLUS for pod in pod_set.pods)
        elif replicas != before and not is_ours:
            news.append(events.resized_by_someone_else(replicas))
            self._history, self._follows_request = SizeHistory.starting_from(replicas), replicas < before
        self._replicas = replicas
        if sum(pod.replica in (None, Replica.SURPLUS) for pod in pod_set.pods) <= replicas:
            self._follows_request = False

    def _growth_blocker(self, pod_set: PodSet) -> Problem | None:
        if self._follows_request:
            return Problem("ScaleDownRequested", "pods are leaving because someone else lowered replicas")
        if failure := pod_set.supply.failure:
            return Problem(failure.reason, f"pods fail to start ({failure.reason})")
        if refusal := pod_set.observed.fleet.refusal:
            return Problem(refusal, f"Kubernetes refuses to create workers ({refusal})")
        return None

    def _judge_shuffle(self, pod_set: PodSet, forecast: Forecast, decision: Decision, news: list[Event]) -> None:
        """A P2P shuffle uses only the workers that it begins with, so it may pay to wait for pods that are starting."""
        policy, shuffle, before = pod_set.policy, pod_set.load.waiting_shuffle, self.shuffle_verdict
        adding = int(max(min(decision.replicas, pod_set.supply.obtainable) - pod_set.replicas, 0))
        arriving = [*forecast.arriving, *[pod_set.startup] * adding]
        may_grow = bool(arriving) or forecast.available < policy.maximum
        if not policy.shuffle_wait or policy.recommends_only or not may_grow:
            self.shuffle_verdict = None
        elif not shuffle or not arriving:
            self.shuffle_verdict = ShuffleVerdict(shuffle, 0)
        elif before is None or before.shuffle != shuffle:
            seconds = _seconds_to_hold_shuffle(arriving, forecast, policy.shuffle_wait)
            self.shuffle_verdict = ShuffleVerdict(shuffle, seconds)
            news += [events.shuffle_held(seconds)] if seconds else []

    def _warn(self, pod_set: PodSet, decision: Decision, news: list[Event]) -> None:
        limit, now = decision.limit, pod_set.now
        if limit and limit.reason == CAPACITY_UNAVAILABLE:
            news += [] if self._shortage_reported else [events.capacity_unavailable(limit)]
            self._shortage_reported = True
        else:
            self._shortage_reported &= pod_set.supply.shortage is not None
            if limit and now >= self._limit_reported_at + _WARNING_INTERVAL:
                self._limit_reported_at = now
                news.append(events.scaling_limited(limit))
        if decision.idle_pods and now >= self._idle_pods_reported_at + _WARNING_INTERVAL:
            self._idle_pods_reported_at = now
            news.append(events.pods_idle(decision.idle_pods))
        if decision.answered and (bad_request := pod_set.load.bad_request) != self._bad_request:
            self._bad_request = bad_request
            news += [events.invalid_request(bad_request)] if bad_request else []


def _seconds_to_hold_shuffle(arriving: Sequence[float], forecast: Forecast, longest: float) -> float:
    """The existing pods are idle during the wait, so the new ones must be numerous, and must find work left."""
    wait = max(arriving)
    pays_off = len(arriving) >= forecast.supply / 2 and forecast.demand.after(wait, forecast.supply).work > 0
    return min(wait * (1 + _LATE_FRACTION) + _LATE_SECONDS, longest) if pays_off and wait <= longest else 0


def _with_notes(recommendation: Recommendation, pod_set: PodSet, forecast: Forecast) -> Recommendation:
    """Adds what a reader of the recommendation's reason would otherwise wonder about."""
    notes = [recommendation.why]
    if pinned := sum(stage.tasks for stage in pod_set.load.stages if stage.pinned):
        notes.append(f"more pods would not help the {count(pinned, 'task')} pinned to particular workers")
    if isolated := sum(stage.tasks for stage in pod_set.load.stages if not pod_set.runs(stage)):
        notes.append(f"the {count(isolated, 'task')} that may need more memory will run on separate pods")
    if unmovable := count_unmovable(pod_set.load.stages):
        why = why_unmovable(pod_set).message
        notes.append(f"more pods would not help the {count(unmovable, 'task')} already assigned, because {why}")
    if forecast.tasks and recommendation.pods and (short := [pool.name for pool in forecast.ahead if pool.shortage]):
        notes.append(f"this group takes the work of {some_of(short)}, which cannot get more pods")
    elif (
        forecast.tasks and not recommendation.pods and (able := [pool.name for pool in forecast.ahead if pool.capacity])
    ):
        notes = [f"{count(forecast.tasks, 'task')} will run on {some_of(able)}, which grows before this group"]
    return replace(recommendation, why="; ".join(notes))


def _unservable(pod_set: PodSet, forecast: Forecast) -> Problem | None:
    causes = []
    if stages := forecast.unservable:
        needs = (" ".join(f"{name}={amount:g}" for name, amount in stage.resources.items()) for stage in stages)
        tasks = count(sum(stage.tasks for stage in stages), "task")
        causes.append(f"no group offers {some_of(list(dict.fromkeys(needs)))} for {tasks}")
    if stranded := sum(stage.stranded for stage in pod_set.load.stages):
        causes.append(f"no worker matches the worker restrictions of {count(stranded, 'task')}")
    return Problem("NoGroupFits", "; ".join(causes)) if causes else None
