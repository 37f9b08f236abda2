"""What holds a group below the pods that it claims: a lack of capacity, a quota, or a group of higher priority."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from dask_autoscaler.model.problems import QUOTA_EXCEEDED, Problem
from dask_autoscaler.model.text import count, some_of
from dask_autoscaler.sizing.claims import Claims, pods_to_keep
from dask_autoscaler.sizing.demand import ROUNDING
from dask_autoscaler.sizing.forecast import Forecast
from dask_autoscaler.sizing.inputs import SizingInputs
from dask_autoscaler.sizing.quotas import Appetite, share_quotas

CAPACITY_UNAVAILABLE = "CapacityUnavailable"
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


def find_limits(inputs: SizingInputs, forecast: Forecast, claims: Claims) -> tuple[list[Limit], Appetite]:
    """Also returns what the group asks of the quotas that it shares."""
    limits = [
        *_for_shortage(inputs, forecast),
        *_for_larger_pods(inputs),
        *_for_preferred_groups(inputs, forecast, claims),
    ]
    wanted = min(claims.largest.pods, inputs.policy.maximum, *(each.pods + each.spare for each in limits))
    appetite = _appetite(inputs, forecast, int(wanted))
    by_quota = [*_for_quota_share(inputs, appetite), *_for_refused_larger_pod(inputs)]
    return [*by_quota, *limits, *_for_quota_refusals(inputs)], appetite


def _for_shortage(inputs: SizingInputs, forecast: Forecast) -> Iterator[Limit]:
    supply, fallback = inputs.supply, forecast.fallback
    if supply.shortage is None or supply.shortage.reason == QUOTA_EXCEEDED:
        return
    cause = f"{supply.shortage.reason}: {supply.shortage.message}"
    obtainable = f"only {supply.obtainable:.0f}" if supply.obtainable else "none"
    remedy = f"the remaining work passes to {fallback.name}" if fallback else "no other group can take the work"
    why = Problem(CAPACITY_UNAVAILABLE, f"{obtainable} can be had, and {remedy} ({cause})")
    # A pod that waits for admission keeps its place in the queue. Pods that are refused help no node autoscaler.
    asks_for_few = fallback is not None or supply.refused > 0
    yield Limit(int(supply.obtainable), why, max(SPARE_REQUESTS, supply.gated) if asks_for_few else math.inf)


def _for_larger_pods(inputs: SizingInputs) -> Iterator[Limit]:
    if taken := inputs.larger_pods:
        maximum = inputs.policy.maximum
        why = Problem("TooManyReplicas", f"the maximum is {maximum}, which includes {count(taken, 'larger pod')}")
        yield Limit(max(maximum - taken, 0), why, drains_after=0)


def _for_refused_larger_pod(inputs: SizingInputs) -> Iterator[Limit]:
    """Ordinary pods leave it enough of each quota, unless it would not fit even if all of them went."""
    if not (inputs.refused_larger_pod and (quotas := inputs.quotas)):
        return

    def pods_beside_it(key: tuple[str, str]) -> int:
        its_share = inputs.refused_larger_pod if key[1].endswith("memory") else 1
        return math.floor(quotas.free[key] / quotas.own.cost[key] + quotas.own.charged - its_share + ROUNDING)

    tightest = min(quotas.own.cost.keys() & quotas.free.keys(), key=pods_beside_it, default=None)
    if tightest and (allowed := pods_beside_it(tightest)) >= 0:
        why = f"ResourceQuota {tightest[0]} allows only {allowed} beside the larger pod that tasks wait for"
        yield Limit(allowed, Problem(QUOTA_EXCEEDED, why), drains_after=_SETTLING_SECONDS)


def _for_quota_refusals(inputs: SizingInputs) -> Iterator[Limit]:
    """What the refusals show, which is all that is known where the quota cannot be read."""
    refused = sum(pod.problem.reason == QUOTA_EXCEEDED for pod in inputs.pods if pod.problem and pod.staying)
    if refused or inputs.refusal == QUOTA_EXCEEDED:
        allowed = sum(pod.staying for pod in inputs.pods) - refused
        yield Limit(
            allowed,
            Problem(QUOTA_EXCEEDED, f"a ResourceQuota allows only {allowed}: {_RAISE_THE_QUOTA}"),
            SPARE_REQUESTS,
        )


def _is_short_of_nodes(shortage: Problem | None) -> bool:
    """Or of pods that start. Unlike a lack of quota, that is nothing which another group could give up."""
    return shortage is not None and shortage.reason != QUOTA_EXCEEDED


def _appetite(inputs: SizingInputs, forecast: Forecast, wanted: int) -> Appetite:
    """Pods that cannot start are taken from nobody."""
    supply, created = inputs.supply, sum(pod.staying and bool(pod.objects) for pod in inputs.pods)
    needed = min(wanted, math.ceil(forecast.ready_width - forecast.outside - ROUNDING))
    if _is_short_of_nodes(supply.shortage):
        # One pod is worth having to try for a node, but not before the group that stands in has one that works.
        may_try = forecast.fallback is None or forecast.fallback.joined > 0
        created, needed = min(created, int(supply.obtainable)), min(needed, int(supply.obtainable) + may_try)
    if inputs.refused_larger_pod:  # or the quota that its own pods give up would go to another group
        needed = max(needed, created + math.ceil(inputs.refused_larger_pod))
    # A group ahead that could grow is counted a little larger than it is, so that it takes this one's pods a few at a
    # time. If it took them all at once and then got no nodes, the cluster would be left with no workers.
    pods_ahead = sum(
        pool.joined if _is_short_of_nodes(pool.shortage) else min(pool.joined + SPARE_REQUESTS, pool.maximum)
        for pool in forecast.ahead
    )
    return Appetite(inputs.policy.minimum, created, max(needed, 0), wanted, pods_ahead + inputs.larger_pods)


def _for_quota_share(inputs: SizingInputs, appetite: Appetite) -> Iterator[Limit]:
    if (quotas := inputs.quotas) is None:
        return
    share = share_quotas(quotas.free, [replace(quotas.own, appetite=appetite), *quotas.others])[quotas.own.name]
    # A refused Deployment takes the next pod that fits, so only the group whose turn it is may keep any.
    spare = SPARE_REQUESTS if share.is_next else 0
    if share.recipients:
        message = f"ResourceQuota {share.quota} is shared, and {some_of(share.recipients)} has tasks waiting and fewer"
        why = Problem(QUOTA_EXCEEDED, f"{message} pods, so this group goes down to {count(share.pods, 'pod')}")
        yield Limit(share.pods, why, drains_after=_SETTLING_SECONDS)
    elif share.donors:
        message = f"a ResourceQuota is shared, and {some_of(share.donors)} will give up a pod once its tasks have ended"
        yield Limit(appetite.pods, Problem(QUOTA_EXCEEDED, message), share.pods - appetite.pods)
    elif share.quota:
        allowed = max(share.pods, appetite.pods)
        rivals = [user.name for user in quotas.others if any(quota == share.quota for quota, _ in user.cost)]
        shared = f", which is shared with {some_of(rivals)}," if rivals else ""
        message = f"ResourceQuota {share.quota}{shared} allows only {allowed}: {_RAISE_THE_QUOTA}"
        yield Limit(allowed, Problem(QUOTA_EXCEEDED, message), spare)


def _for_preferred_groups(inputs: SizingInputs, forecast: Forecast, claims: Claims) -> Iterator[Limit]:
    """Pods are given up only for those of a preferred group that have joined, so work never moves to and fro."""
    preferred = [pool for pool in forecast.ahead if pool.priority > inputs.pool.priority and pool.joined]
    if not preferred:
        return
    queuing = forecast.ready_width > forecast.available + forecast.joined_outside + ROUNDING
    # Such a group has all that it asked for and could have more, so it does not find the queue worth another pod.
    is_content = any(not pool.shortage and pool.joined == pool.size < pool.maximum for pool in preferred)
    beyond_preferred = math.ceil(forecast.ready_width - forecast.joined_outside - ROUNDING)
    standing_in = 0 if queuing and is_content else max(beyond_preferred, pods_to_keep(inputs, forecast), 0)
    pods = max(standing_in + forecast.occupied, claims.for_tasks.pods, claims.other.pods)

    names = some_of([pool.name for pool in preferred])
    why = Problem("Preferred", f"{names} has a higher priority and takes over, which leaves {count(pods, 'pod')} here")
    policy, startup = inputs.policy, inputs.startup
    delay = max((policy.data_delay(startup, pod.held_bytes, pod.results) for pod in inputs.pods), default=0)
    yield Limit(pods, why, drains_after=max(delay, _SETTLING_SECONDS), is_problem=False)
