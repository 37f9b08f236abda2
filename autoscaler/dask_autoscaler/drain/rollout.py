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
    fleet = observed.fleet
    max_surge = fleet.max_surge + (_extra_surge(observed, counts) if has_no_deadline(observed) else 0)
    max_unavailable = max(fleet.max_unavailable, _must_free_quota(observed, counts))
    if (max_surge, max_unavailable) != (fleet.max_surge, fleet.max_unavailable):
        stretched = replace(observed, fleet=replace(fleet, max_surge=max_surge, max_unavailable=max_unavailable))
        recounted = count_replicas(stretched, counts.goal, counts.target, counts.oversized)
        counts = replace(counts, to_add=recounted.to_add, replaceable=recounted.replaceable)
    return replace(counts, size=counts.size - _unrequested_surplus(counts, request))


def _extra_surge(observed: Observed, counts: ReplicaCounts) -> int:
    """How many pods beyond `maxSurge` the rollout may start."""
    snapshot = observed.snapshot
    waiting = [pod for pod in counts.active if pod.outdated and pod.joined]
    if snapshot is None or not snapshot.detailed or not waiting:
        return 0
    if not observed.fleet.max_surge:
        # An only worker has nobody to hand its results to, and a stream of tasks would never leave it idle.
        is_alone = len(observed.pods) == 1 and not Headroom.of(observed.pods, snapshot).adding(waiting[0]).recipients
        return int(is_alone and (waiting[0].busy or waiting[0].holds_results))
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
    was_not_lowered = request is not None and request.cause is ROLLOUT and request.replicas <= counts.replicas
    return min(counts.surplus, counts.replicas) if was_not_lowered else 0
