"""What holds a group below its recommendation: a lack of capacity, a quota, or the other pods of its cluster."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from dask_autoscaler.drain.causes import REBALANCE
from dask_autoscaler.problems import QUOTA_EXCEEDED, Problem
from dask_autoscaler.quota.division import QuotaDemand, QuotaDivision, QuotaShare
from dask_autoscaler.sizing.demand import ROUNDING
from dask_autoscaler.sizing.forecast import Forecast
from dask_autoscaler.sizing.pod_set import PodSet
from dask_autoscaler.sizing.recommendations import Recommendations, pods_to_keep
from dask_autoscaler.text import count, some_of

CAPACITY_UNAVAILABLE = "CapacityUnavailable"
TOO_MANY_REPLICAS = "TooManyReplicas"
# How many pods a group goes on asking for beyond those that it can get. They keep a node autoscaler trying, and show
# when pods can be had again.
SPARE_REQUESTS = 2
# The least time that a limit must hold before it cordons a pod, which cannot be undone. A quota's count lags, for one.
_SETTLING_SECONDS = 5.0
_RAISE_THE_QUOTA = "raise the quota, or delete something else that counts against it"


class Limit(NamedTuple):
    """The group can have `pods`, and may ask for `spare` more."""

    pods: int
    why: Problem
    spare: float = 0
    # Once the limit has held for this long, pods above it are drained even if they are busy.
    drains_after: float = math.inf
    # Whether it is worth a ScalingLimited condition. Making way for a preferred group is not: the work has its pods.
    is_problem: bool = True


def find_limits(
    pod_set: PodSet, forecast: Forecast, recommendations: Recommendations, quotas: QuotaDivision
) -> tuple[list[Limit], int]:
    """Also returns how many pods the set would ask for if there were no quotas."""
    limits = [
        *_for_shortage(pod_set, forecast),
        *_for_larger_pods(pod_set),
        *_for_cluster(pod_set, forecast),
        *_for_preferred_groups(pod_set, forecast, recommendations),
    ]
    wanted = int(
        min(recommendations.largest.pods, pod_set.policy.maximum, *(limit.pods + limit.spare for limit in limits))
    )
    share = pod_set.quota_share(quotas, _quota_demand(pod_set, forecast, wanted))
    return [*_for_quota_share(pod_set, share), *limits, *_for_quota_refusals(pod_set)], wanted


def _for_shortage(pod_set: PodSet, forecast: Forecast) -> Iterator[Limit]:
    supply, fallback = pod_set.supply, forecast.fallback
    if supply.shortage is None or supply.shortage.reason == QUOTA_EXCEEDED:
        return
    cause = f"{supply.shortage.reason}: {supply.shortage.message}"
    obtainable = f"only {count(round(supply.obtainable), 'pod')}" if supply.obtainable else "no pod"
    remedy = f"the remaining work passes to {fallback.name}" if fallback else "no other group can take the work"
    why = Problem(CAPACITY_UNAVAILABLE, f"the group can get {obtainable}, and {remedy} ({cause})")
    # A pod that waits for admission keeps its place in the queue. Pods that are refused help no node autoscaler.
    asks_for_few = fallback is not None or supply.refused > 0
    yield Limit(int(supply.obtainable), why, max(SPARE_REQUESTS, supply.gated) if asks_for_few else math.inf)


def _for_larger_pods(pod_set: PodSet) -> Iterator[Limit]:
    if taken := pod_set.places_taken:
        maximum = pod_set.policy.maximum
        why = Problem(TOO_MANY_REPLICAS, f"the maximum is {maximum}, which includes {count(taken, 'larger pod')}")
        yield Limit(max(maximum - taken, 0), why, drains_after=0)


def _for_cluster(pod_set: PodSet, forecast: Forecast) -> Iterator[Limit]:
    def limit_of(places: float, drains_after: float) -> Limit:
        why = f"clusterMaximum or clusterMemory leaves room for {count(int(places), 'pod')} beside the cluster's others"
        return Limit(int(places), Problem(TOO_MANY_REPLICAS, why), drains_after=drains_after)

    places, own_places = pod_set.places_in_cluster, pod_set.policy.maximum - pod_set.places_taken
    if places < own_places:
        yield limit_of(places, _SETTLING_SECONDS)
    # This group only grows for work that fills the groups ahead of it, which may not have asked for their pods yet.
    coming = sum(max(pool.capacity - pool.size, 0) for pool in forecast.ahead)
    if coming and (left := max(places - coming, len(pod_set.pods))) < own_places:
        yield limit_of(left, math.inf)


def _for_quota_refusals(pod_set: PodSet) -> Iterator[Limit]:
    """What the refusals show, which is all that is known where the quota cannot be read."""
    refused = sum(pod.problem.reason == QUOTA_EXCEEDED for pod in pod_set.pods if pod.problem and pod.staying)
    if refused or pod_set.observed.fleet.refusal == QUOTA_EXCEEDED:
        allowed = sum(pod.staying for pod in pod_set.pods) - refused
        yield Limit(
            allowed,
            Problem(QUOTA_EXCEEDED, f"a ResourceQuota allows only {allowed}: {_RAISE_THE_QUOTA}"),
            SPARE_REQUESTS,
        )


def _is_short_of_nodes(shortage: Problem | None) -> bool:
    """Or of pods that start. Unlike a lack of quota, that is nothing which another group could give up."""
    return shortage is not None and shortage.reason != QUOTA_EXCEEDED


def _quota_demand(pod_set: PodSet, forecast: Forecast, wanted: int) -> QuotaDemand:
    """Ask only for quota that can become running pods, so that no other group is drained in vain."""
    supply = pod_set.supply
    needed = min(wanted, math.ceil(forecast.ready_width - forecast.outside - ROUNDING))
    if _is_short_of_nodes(supply.shortage):
        # One pod is worth having to try for a node, but not before the group that stands in has one that works.
        may_try = forecast.fallback is None or forecast.fallback.joined > 0
        needed = min(needed, int(supply.obtainable) + may_try)
    # A group ahead that could grow is counted a little larger than it is, so that it takes this one's pods a few at a
    # time. If it took them all at once and then got no nodes, the cluster would be left with no workers.
    pods_ahead = sum(
        pool.joined if _is_short_of_nodes(pool.shortage) else min(pool.joined + SPARE_REQUESTS, pool.maximum)
        for pool in forecast.ahead
    )
    is_draining = any(pod.cause is REBALANCE for pod in pod_set.pods)
    return QuotaDemand(
        minimum=pod_set.policy.minimum,
        pods=_pods_that_can_run(pod_set),
        needed=max(needed, 0),
        wanted=wanted,
        pods_ahead=pods_ahead + pod_set.places_taken,
        is_making_way=is_draining and not pod_set.pool.drain_is_blocked,
    )


def _pods_that_can_run(pod_set: PodSet) -> int:
    supply = pod_set.supply
    return min(pod_set.created, int(supply.obtainable)) if _is_short_of_nodes(supply.shortage) else pod_set.created


def _for_quota_share(pod_set: PodSet, share: QuotaShare | None) -> Iterator[Limit]:
    if share is None:
        return
    pods, group = _pods_that_can_run(pod_set), pod_set.pool.name
    if group in share.recipients:
        why = f"ResourceQuota {share.quota} allows only {share.pods} beside the larger pod that tasks wait for"
        yield Limit(share.pods, Problem(QUOTA_EXCEEDED, why), drains_after=_SETTLING_SECONDS)
    elif share.recipients:
        waiting = f"{some_of(share.recipients)} has tasks waiting and fewer pods"
        outcome = f"this group goes down to {count(share.pods, 'pod')}"
        why = f"ResourceQuota {share.quota} is shared, and {waiting}, so {outcome}"
        yield Limit(share.pods, Problem(QUOTA_EXCEEDED, why), drains_after=_SETTLING_SECONDS)
    elif share.donors:
        why = f"a ResourceQuota is shared, and {some_of(share.donors)} will give up a pod once its tasks have ended"
        yield Limit(pods, Problem(QUOTA_EXCEEDED, why), spare=share.pods - pods)
    elif share.quota:
        allowed = max(share.pods, pods)
        shared = f", which is shared with {some_of(share.rivals)}," if share.rivals else ""
        why = f"ResourceQuota {share.quota}{shared} allows only {allowed}: {_RAISE_THE_QUOTA}"
        # A refused Deployment takes the next pod that fits, so only the group whose turn it is may keep any.
        yield Limit(allowed, Problem(QUOTA_EXCEEDED, why), spare=SPARE_REQUESTS if share.is_next else 0)


def _for_preferred_groups(pod_set: PodSet, forecast: Forecast, recommendations: Recommendations) -> Iterator[Limit]:
    """Pods are given up only for those of a preferred group that have joined, so work never moves to and fro."""
    preferred = [pool for pool in forecast.ahead if pool.priority > pod_set.pool.priority and pool.joined]
    if not preferred:
        return
    queuing = forecast.ready_width > forecast.available + forecast.joined_outside + ROUNDING
    # Such a group has all that it asked for and could have more, so it does not find the queue worth another pod.
    is_content = any(not pool.shortage and pool.joined == pool.size < pool.maximum for pool in preferred)
    beyond_preferred = math.ceil(forecast.ready_width - forecast.joined_outside - ROUNDING)
    standing_in = 0 if queuing and is_content else max(beyond_preferred, pods_to_keep(pod_set, forecast), 0)
    pods = max(standing_in + forecast.occupied, recommendations.for_tasks.pods, recommendations.other.pods)

    names = some_of([pool.name for pool in preferred])
    why = Problem("Preferred", f"{names} has a higher priority and takes over, which leaves {count(pods, 'pod')} here")
    policy, startup = pod_set.policy, pod_set.startup
    delay = max((policy.data_delay(startup, pod.held_bytes, pod.results) for pod in pod_set.pods), default=0)
    yield Limit(pods, why, drains_after=max(delay, _SETTLING_SECONDS), is_problem=False)
