"""The reasons to have pods. Each function recommends a number of pods for one reason, and the largest wins."""

import bisect
import math
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from dask_autoscaler.kube.objects import instant
from dask_autoscaler.probe.contract import JOBLIB_THREADS
from dask_autoscaler.settings import MOST_REPLICAS
from dask_autoscaler.sizing.demand import ROUNDING, Demand
from dask_autoscaler.sizing.estimates import EstimateSource
from dask_autoscaler.sizing.forecast import Forecast
from dask_autoscaler.sizing.pod_set import PodSet
from dask_autoscaler.text import count, format_bytes, format_duration

# A new pod may join this early for its work: a number of seconds, plus a fraction of the start-up time.
_EARLY_SECONDS = 1.0
_EARLY_FRACTION = 0.1
# Tasks may be quicker than in an earlier run, so a pod must pay even if they take only this share of the time.
_REMEMBERED_SHARE = 0.75
# What each task takes of the scheduler's one thread, and of its worker's besides the task itself, on quick machines.
_SCHEDULER_SECONDS, _WORKER_SECONDS = 0.0005, 0.001


class Streak(Struct, frozen=True):
    """For how long something has been the case, summed over spells that follow each other closely."""

    seconds: float = 0.0
    holds: bool = False
    last_held_at: float = -math.inf

    def after(self, holds: bool, longest_pause: float, now: float) -> "Streak":
        if self.holds:
            return Streak(self.seconds + now - self.last_held_at, holds, now)
        seconds = self.seconds if now < self.last_held_at + longest_pause else 0
        return Streak(seconds, holds, now if holds else self.last_held_at)


class Rounds(Struct, frozen=True):
    """A streak ends with a pause in which an added pod would have been removed again."""

    # Tasks queue for lack of pods. This starts again from 0 while pods are on their way.
    queuing: Streak = Streak()
    # Groups of lower priority have pods for this group's work, and whether new work has come once that had lasted.
    stood_in_for: Streak = Streak()
    takes_over: bool = False
    # The scheduler's count of submissions, and whether it changed at the last step.
    submissions: int = 0
    has_new_work: bool = False

    def after(self, pod_set: PodSet, forecast: Forecast) -> "Rounds":
        now = pod_set.now
        startup, has_new_work = pod_set.startup, pod_set.load.submissions != self.submissions
        delay = pod_set.policy.delay(startup)
        queuing = self.queuing.after(forecast.ready_width > forecast.supply > 0, delay, now)
        stood_in_for = self.stood_in_for.after(forecast.stand_ins > 0 and forecast.ready_width > 0, delay, now)
        has_lasted = stood_in_for.seconds >= pod_set.policy.least_busy(startup)
        return Rounds(
            queuing=replace(queuing, seconds=0 if forecast.arriving else min(queuing.seconds, 2 * startup)),
            stood_in_for=stood_in_for,
            takes_over=has_lasted and (has_new_work or self.takes_over),
            submissions=pod_set.load.submissions,
            has_new_work=has_new_work,
        )


class Recommendation(Struct, frozen=True):
    """A number of pods, and the reason to have them."""

    pods: int
    # `reason` is one word, for metrics and Events. `why` is a sentence with the figures.
    reason: str
    why: str
    # When the recommendation expires even if nothing changes.
    until: float = math.inf


_NONE = Recommendation(0, "Idle", "no task needs a pod")


class Recommendations(NamedTuple):
    """The largest recommendation of each kind. Only `to_keep` is unable to add a pod."""

    for_tasks: Recommendation
    to_keep: Recommendation
    other: Recommendation

    @property
    def largest(self) -> Recommendation:
        """In a tie, the recommendation that is listed first gives the reason."""
        return _largest(*self)


def recommend(pod_set: PodSet, forecast: Forecast, rounds: Rounds) -> Recommendations:
    policy, load = pod_set.policy, pod_set.load
    for_tasks = _largest(
        _for_work_on_arrival(pod_set, forecast),
        _for_tasks_that_nobody_can_time(pod_set, forecast),
        _for_recurring_work(pod_set, forecast, rounds),
        _to_take_over(forecast, rounds),
    )
    to_keep = _largest(
        _keep_for_upcoming_work(pod_set, forecast), _keep_for_running_tasks(pod_set), _keep_asking(pod_set, forecast)
    )
    other = _largest(
        _for_memory(pod_set),
        _for_requests(pod_set),
        _for_waiting_clients(pod_set),
        _for_located_results(pod_set),
        _for_leaving_holders(pod_set),
        _for_costly_holders(pod_set),
        _to_learn_resources(pod_set, forecast),
        Recommendation(
            0 if load.clients == 0 else policy.minimum_while_connected, "ClientConnected", "a client is connected"
        ),
        Recommendation(policy.minimum, "Minimum", f"the minimum is {policy.minimum}"),
    )
    for_tasks = _within_scheduler_rate(for_tasks, forecast)
    for_tasks = _with_substitutes(_one_first_if_threads_unknown(for_tasks, pod_set, forecast), pod_set)
    # A rollout's surge pod is among those that could be kept, but is no replica: recommending it would add one more.
    return Recommendations(for_tasks, replace(to_keep, pods=min(to_keep.pods, pod_set.replicas)), other)


def next_review(pod_set: PodSet, forecast: Forecast) -> float:
    """While pods start, later stages draw nearer with no change in the load, so only a timer gets them their pods."""
    return pod_set.now + _earliest(pod_set.startup) if forecast.arriving and forecast.on_arrival.segments else math.inf


def _earliest(startup: float) -> float:
    return _EARLY_SECONDS + _EARLY_FRACTION * startup


def _largest(*recommendations: Recommendation) -> Recommendation:
    return max((_NONE, *recommendations), key=lambda recommendation: recommendation.pods)


def _describe_work(pod_set: PodSet, forecast: Forecast) -> str:
    if pod_set.load.without_probe:
        return f"the scheduler asks for {count(forecast.tasks, 'thread')}"
    work = format_duration(forecast.demand.work) if forecast.demand.work >= 1 else "under 1s"
    return f"{count(forecast.tasks, 'task')} would take one pod {work} ({forecast.source.value})"


def _for_work_on_arrival(pod_set: PodSet, forecast: Forecast) -> Recommendation:
    """As many pods as would each be busy for long enough, counting from when a new pod would join."""
    objective, startup = forecast.objective, pod_set.startup
    early, delay = _earliest(startup), pod_set.policy.delay(startup)
    trusted = _REMEMBERED_SHARE if forecast.source is EstimateSource.REMEMBERED else 1

    def is_too_many(pods: int) -> bool:
        supply = forecast.outside + pods
        least_busy = objective.least_busy if supply > 1 else 0  # any work at all justifies the first pod
        return trusted * forecast.on_arrival.busy_time_of_last(supply, early, delay) <= least_busy

    useful = bisect.bisect(range(1, MOST_REPLICAS + 1), False, key=is_too_many) if forecast.on_arrival.segments else 0
    justified = objective.most_to_add(forecast.demand.work) - forecast.outside
    pods = max(math.ceil(min(useful, justified) - ROUNDING), int(forecast.indispensable))
    if pods == 0:
        return _NONE
    why = f"{_describe_work(pod_set, forecast)}, which calls for {count(pods, 'pod')} {objective.description}"
    if forecast.occupied:
        causes = "paused, unresponsive, or full of pinned or cancelled tasks"
        why += f"; {count(forecast.occupied, 'other pod')} cannot help ({causes})"
    paused = any(worker.status == "paused" for pod in pod_set.pods for worker in pod.workers)
    return Recommendation(pods + forecast.occupied, "MemoryPressure" if paused else "Load", why)


def _for_tasks_that_nobody_can_time(pod_set: PodSet, forecast: Forecast) -> Recommendation:
    """The estimates cannot improve before a new pod joins, so `optimizeFor` picks a point in their range of pods.

    The tasks need one pod at the low end, and N at the high end. Halfway is the square root of N, which is wrong
    by the same factor either way: too few pods cost a second start-up, and too many are paid for in vain.
    """
    if forecast.can_time_tasks or not forecast.uncertain_width:
        return _NONE
    guess = forecast.uncertain_width**pod_set.policy.profile.guess.value
    still_to_join = forecast.outside - forecast.joined_outside
    pods = math.ceil(min(guess - still_to_join, forecast.ready_width - forecast.outside) - ROUNDING)
    tasks = count(forecast.tasks, "task")
    return Recommendation(pods, "Load", f"the {tasks} cannot be timed yet, so the first guess is {count(pods, 'pod')}")


def _for_recurring_work(pod_set: PodSet, forecast: Forecast, rounds: Rounds) -> Recommendation:
    """When new work arrives while tasks keep queuing, expect as much work again as was done while they queued."""
    queued_long_enough = rounds.queuing.seconds >= pod_set.policy.profile.least_queuing * pod_set.startup
    if not (rounds.has_new_work and rounds.queuing.holds and queued_long_enough):
        return _NONE
    justified = forecast.objective.most_for_recurring(forecast.demand.work, rounds.queuing.seconds * forecast.supply)
    why = f"new tasks keep arriving, and tasks have been queuing for {format_duration(rounds.queuing.seconds)}"
    return Recommendation(math.ceil(min(forecast.ready_width, justified) - forecast.outside), "RecurringLoad", why)


def _to_take_over(forecast: Forecast, rounds: Rounds) -> Recommendation:
    """A stream of tasks that never queues, because groups of lower priority run it, should still move here."""
    width = forecast.ready_width - forecast.outside - ROUNDING
    if not (rounds.takes_over and forecast.stand_ins and width <= forecast.available + forecast.stand_ins):
        return _NONE
    pods = count(math.ceil(width), "pod")
    why = f"new tasks keep arriving, and {pods} would take them over from a group of lower priority"
    return Recommendation(math.ceil(width), "Preferred", why)


def _within_scheduler_rate(recommendation: Recommendation, forecast: Forecast) -> Recommendation:
    """No number of pods finishes the tasks sooner than the scheduler can hand them out."""
    work = forecast.high_demand.work + forecast.tasks * _WORKER_SECONDS
    fed = work / (forecast.tasks * _SCHEDULER_SECONDS) if forecast.tasks else math.inf
    if recommendation.pods <= (most := max(fed - forecast.outside, 0) + forecast.occupied + 1):
        return recommendation
    why = f"{recommendation.why}; the scheduler cannot hand out such short tasks to more than {count(int(most), 'pod')}"
    return replace(recommendation, pods=int(most), why=why)


def _with_substitutes(recommendation: Recommendation, pod_set: PodSet) -> Recommendation:
    if not recommendation.pods or not (substitutes := pod_set.supply.substitutes):
        return recommendation
    why = f"{recommendation.why}; {count(substitutes, 'other pod')} failed to start"
    return replace(recommendation, pods=recommendation.pods + substitutes, why=why)


def _one_first_if_threads_unknown(
    recommendation: Recommendation, pod_set: PodSet, forecast: Forecast
) -> Recommendation:
    if recommendation.pods > 1 and pod_set.pool.shape.threads is None:
        why = "one pod starts first, because the pod spec does not say how many threads a worker has"
        return Recommendation(1, "Learning", f"the scheduler has {count(forecast.tasks, 'task')}; {why}")
    return recommendation


def pods_to_keep(pod_set: PodSet, forecast: Forecast) -> int:
    """How many pods could be used by work that begins before a replacement could join.

    A pod that is removed by mistake costs a whole start-up, so the high end of each estimate counts here too.
    """

    def useful_for(demand: Demand) -> int:
        widest = demand.widest_within(pod_set.startup * (1 + _EARLY_FRACTION), forecast.supply + len(forecast.arriving))
        return math.ceil(min(widest, forecast.objective.most_to_keep(demand.work)) - forecast.joined_outside)

    return max(useful_for(forecast.demand), useful_for(forecast.high_demand))


def _keep_for_upcoming_work(pod_set: PodSet, forecast: Forecast) -> Recommendation:
    pods = min(pods_to_keep(pod_set, forecast), sum(pod.staying for pod in pod_set.pods), pod_set.replicas)
    too_late = f"another would take {format_duration(pod_set.startup)} to start, by when most of it would be done"
    return Recommendation(
        pods, "Load", f"{_describe_work(pod_set, forecast)}, which keeps {count(pods, 'pod')} busy; {too_late}"
    )


def _keep_for_running_tasks(pod_set: PodSet) -> Recommendation:
    """The forecast shrinks as work runs out, but a pod's scale-down delay should start only once the pod is idle."""
    busy_workers, staying = pod_set.load.busy_workers, (pod for pod in pod_set.pods if pod.staying)
    busy = sum(pod.busy if busy_workers is None else not busy_workers.isdisjoint(pod.addresses) for pod in staying)
    return Recommendation(busy, "Load", f"tasks are running on {count(busy, 'pod')}")


def _keep_asking(pod_set: PodSet, forecast: Forecast) -> Recommendation:
    """While other groups do this one's work, its waiting pods stay, or nothing would show that nodes are back."""
    if not (pod_set.supply.shortage and forecast.fallback):
        return _NONE
    pods = math.ceil(forecast.ready_width - forecast.outside - ROUNDING)
    return Recommendation(pods, "Load", f"the ready and running tasks would fill {count(pods, 'pod')}")


def _for_memory(pod_set: PodSet) -> Recommendation:
    held = sum(pod.held_bytes for pod in pod_set.pods)
    pods = math.ceil(held / pod_set.pool.shape.memory_for_results)
    why = f"the workers hold {format_bytes(held)} of results, which need the memory of {count(pods, 'pod')}"
    # One pod's worth of results may fit in another group. If not, the drain keeps the last holder anyway.
    return Recommendation(pods, "MemoryPressure", why) if pods > 1 else _NONE


def _for_requests(pod_set: PodSet) -> Recommendation:
    pool, recommendations = pod_set.pool, []
    for request in pod_set.load.requests:
        is_for_this_group = request.group == pool.name if request.group else pool.is_default
        if is_for_this_group and pod_set.now < request.until:
            why = f"a client asked for {count(request.pods, 'pod')} until {instant(request.until)}"
            recommendations.append(Recommendation(request.pods, "Requested", why, request.until))
    return _largest(*recommendations)


def _for_waiting_clients(pod_set: PodSet) -> Recommendation:
    """Clients that wait for workers with no task get them from the group that plain tasks would grow first."""
    load, own = pod_set.load, pod_set.pool
    if not (load.waiting_scatters or load.awaits_worker or load.awaits_threads):
        return _NONE
    pools = [own, *(pool for pool in pod_set.siblings if pool.can_start_a_pod_now)]
    if min(pools, key=lambda pool: pool.rank({})) is not own:
        return _NONE
    recommendations = []
    if load.waiting_scatters:  # a paused or silent worker takes no data
        why = "a client is waiting for a worker to scatter data to"
        recommendations.append(Recommendation(1 + own.unusable, "Scatter", why))
    if load.awaits_worker and pod_set.policy.hold_for_clients:
        recommendations.append(Recommendation(1, "WaitForWorkers", "a client is waiting for workers"))
    if load.awaits_threads and pod_set.policy.hold_for_clients:
        elsewhere = sum(worker.threads for worker in pod_set.workers if worker.address not in own.addresses)
        # A pod whose spec does not show its threads gets all of its node's, so one starts first.
        pods = math.ceil((JOBLIB_THREADS - elsewhere) / own.shape.slots({})) if own.shape.threads else 1
        why = f"joblib or a broadcast needs its workers first, so {JOBLIB_THREADS} threads are started"
        recommendations.append(Recommendation(min(pods, own.maximum), "Threads", why))
    return _largest(*recommendations)


def _for_located_results(pod_set: PodSet) -> Recommendation:
    """This adds no pod, since no other could stand in. The drains see to it that these very pods are kept."""
    located, hold = pod_set.load.located_workers, pod_set.policy.hold_for_clients
    if not (located and hold):
        return _NONE
    pods = min(sum(pod.staying and not located.isdisjoint(pod.addresses) for pod in pod_set.pods), pod_set.replicas)
    why = (
        f"a client has asked where its results are, as XGBoost does, which keeps {count(pods, 'pod')} until it "
        f"releases them, or has not used them for {format_duration(hold)}"
    )
    return Recommendation(pods, "ResultsLocated", why)


def _for_leaving_holders(pod_set: PodSet) -> Recommendation:
    """A pod that has to leave needs a worker to hand its results to: in its own group, if that can get one now.

    An eviction may not leave the time to wait for `provisionTimeout`.
    """
    pool, pools = pod_set.pool, [pod_set.pool, *pod_set.siblings]
    next_in_line = min((p for p in pools if p.can_start_a_pod_now), key=lambda p: p.rank({}), default=None)
    for giver in (giver for giver in pools if giver.needs_recipient):
        is_our_turn = giver is pool or (next_in_line is pool and not (giver.can_start_a_pod_now or giver.joined))
        elsewhere = (worker for worker in pod_set.workers if worker.address not in giver.addresses | pool.addresses)
        if is_our_turn and not any(worker.accepting for worker in elsewhere):
            return Recommendation(
                1, "HandOver", f"a pod of {giver.name} is leaving, and another is needed to take over its results"
            )
    return _NONE


def _for_costly_holders(pod_set: PodSet) -> Recommendation:
    """One pod of the default group, to relieve a costlier group's pod that is kept only for its results."""
    pool = pod_set.pool
    for other in pod_set.siblings if pool.is_default else ():
        if other.parked_bytes is None or other.parked_bytes > pool.shape.memory_for_results:
            continue
        elsewhere = (worker for worker in pod_set.workers if worker.address not in other.addresses | pool.addresses)
        if other.shape.costs_more_than(pool.shape) and not any(worker.accepting for worker in elsewhere):
            results = f"{format_bytes(other.parked_bytes)} of results from {other.name}, whose pods cost more"
            return Recommendation(1, "HandOver", f"a pod is needed to take over {results}")
    return _NONE


def _to_learn_resources(pod_set: PodSet, forecast: Forecast) -> Recommendation:
    if forecast.unservable and pod_set.pool.shape.may_have_more_resources:
        why = "tasks need resources that the pod spec does not show; one pod starts, in case its Dask config has them"
        return Recommendation(1, "Learning", why)
    return _NONE
