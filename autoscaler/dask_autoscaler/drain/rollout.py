"""Keeps a rollout moving, where no deadline will end a wait.

`count_replicas` keeps a rollout within `maxSurge` and `maxUnavailable`. Those bounds can leave it waiting for something
that need never happen, or make every pod wait for one long task. So they stretch, each time by as little as will do.
"""

import math

from msgspec.structs import replace

from dask_autoscaler.drain.causes import LONG_WAIT, ROLLOUT, Request
from dask_autoscaler.drain.headroom import Headroom
from dask_autoscaler.drain.selection import ReplicaCounts, count_replicas
from dask_autoscaler.kube.objects import PodSpec
from dask_autoscaler.kube.pod_resources import pod_limits, pod_requests
from dask_autoscaler.observed import Observed
from dask_autoscaler.problems import QUOTA_EXCEEDED


def is_rolling(observed: Observed) -> bool:
    return observed.fleet.rollout_is_held or any(pod.outdated for pod in observed.replica_pods)


def has_no_deadline(observed: Observed) -> bool:
    assert observed.config.drain
    return ROLLOUT.timeout(observed.config.drain) == math.inf


def counts_for_rollout(observed: Observed, counts: ReplicaCounts, request: Request | None) -> ReplicaCounts:
    """`counts`, with the room that a rollout needs. `request` is the one that stood at the last reconcile."""
    if not is_rolling(observed):
        return counts
    fleet, is_open_ended = observed.fleet, has_no_deadline(observed)
    if is_open_ended and not fleet.max_surge and _needs_a_recipient(observed, counts, request):
        counts = _recounted(observed, counts, 1, fleet.max_unavailable)
    max_surge = fleet.max_surge + (_slow_pods(observed, counts) if is_open_ended and fleet.max_surge else 0)
    max_unavailable = max(fleet.max_unavailable, _must_free_quota(observed, counts))
    if (max_surge, max_unavailable) != (fleet.max_surge, fleet.max_unavailable):
        # Only these two change, or the larger surge would hide a requested scale-down.
        stretched = _recounted(observed, counts, max_surge, max_unavailable)
        counts = replace(counts, to_add=stretched.to_add, replaceable=stretched.replaceable)
    return replace(counts, size=counts.size - _unrequested_surplus(counts, request))


def _recounted(observed: Observed, counts: ReplicaCounts, max_surge: int, max_unavailable: int) -> ReplicaCounts:
    fleet = replace(observed.fleet, max_surge=max_surge, max_unavailable=max_unavailable)
    return count_replicas(replace(observed, fleet=fleet), counts.goal, counts.target, counts.oversized)


def _needs_a_recipient(observed: Observed, counts: ReplicaCounts, request: Request | None) -> bool:
    """An only worker has nobody to hand its results to, and a stream of tasks would never leave it idle."""
    old = [pod for pod in counts.active if pod.outdated and pod.joined]
    if counts.goal != 1 or len(old) != 1:
        return False
    if len(counts.active) > 1:  # the extra pod has been started already, unless the count has been lowered
        return _was_not_lowered(request, counts.goal)
    has_recipient = bool(Headroom.of(observed.pods, observed.snapshot).adding(old[0]).recipients)
    return not has_recipient and (old[0].busy or old[0].holds_results)


def _slow_pods(observed: Observed, counts: ReplicaCounts) -> int:
    """How many of the draining pods no longer count against `maxSurge`."""
    waiting = [pod for pod in counts.active if pod.outdated and pod.joined]
    if observed.snapshot is None or not observed.snapshot.detailed:
        return 0  # only a detailed snapshot says how long tasks have run
    if all(pod.longest_task >= LONG_WAIT for pod in waiting):
        return 0  # their replacements would only stand beside them
    # As a terminating pod does in a Deployment, a pod that is slow to go stops counting.
    drained_for_long = (pod for pod in counts.leaving if pod.drain and observed.now >= pod.drain.since + LONG_WAIT)
    return sum(pod.cause is ROLLOUT and bool(pod.running_tasks or pod.silent) for pod in drained_for_long)


def _must_free_quota(observed: Observed, counts: ReplicaCounts) -> bool:
    """Whether a quota refuses a new pod that would fit in the place of any old one."""
    new = (pod for pod in observed.replica_pods if pod.staying and not pod.outdated)
    if observed.fleet.max_unavailable_is_set or not any(p.problem and p.problem.reason == QUOTA_EXCEEDED for p in new):
        return False
    old = (pod.object.spec for pod in counts.active if pod.outdated and pod.object)
    return all(_is_no_larger(observed.fleet.pod_spec, spec) for spec in old)


def _is_no_larger(new: PodSpec, old: PodSpec) -> bool:
    amounts = ((pod_requests(new), pod_requests(old)), (pod_limits(new), pod_limits(old)))
    return all(amount <= had.get(name, 0) for needs, had in amounts for name, amount in needs.items())


def _unrequested_surplus(counts: ReplicaCounts, request: Request | None) -> int:
    """The pods above `replicas` that the rollout itself started, which must not get a scale-down's deadline.

    They count as a surplus once a second edit has outdated them too, or when a pod that they replace stays after all.
    """
    return min(counts.surplus, counts.replicas) if _was_not_lowered(request, counts.replicas) else 0


def _was_not_lowered(request: Request | None, replicas: int) -> bool:
    return request is not None and request.cause is ROLLOUT and request.replicas <= replicas
