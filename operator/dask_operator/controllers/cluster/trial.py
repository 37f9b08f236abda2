"""Finds out whether a changed scheduler can start, before the working one is given up for it."""

from typing import NamedTuple

from dask_autoscaler.kube.cache import Cache
from dask_autoscaler.model.objects import Pod
from dask_autoscaler.model.problems import find_pod_problem
from dask_operator.controllers.shared.base import Context
from dask_operator.controllers.shared.children import create_child, owned_child
from dask_operator.controllers.shared.conditions import Blocked, writing_child
from dask_operator.controllers.shared.schedulers import Schedulers
from dask_operator.manifests.metadata import SPEC_HASH
from dask_operator.manifests.scheduler import scheduler_hash, trial_key, trial_pod
from dask_operator.resources.cluster import Cluster

# One that is ready, but that we cannot reach for want of a route or a certificate, passes after this long.
UNREACHABLE_FOR = 30.0


class Obstacle(NamedTuple):
    """Why the working scheduler stays for now, as a condition's reason and message."""

    reason: str
    message: str


_STARTING = Obstacle("SchedulerUpdatePending", "a trial pod is finding out whether the new scheduler starts")


class SchedulerTrials:
    """A trial is a bare pod of the new spec, which the Service does not select, so nothing connects to it but us."""

    def __init__(self, context: Context, pods: Cache[Pod], schedulers: Schedulers) -> None:
        self._context, self._pods, self._schedulers = context, pods, schedulers

    def pod_of(self, cluster: Cluster) -> Pod | None:
        return owned_child(self._pods, trial_key(cluster.key), cluster)

    async def obstacle(self, cluster: Cluster, *, insist: bool) -> Obstacle | None:
        """Starts the trial if need be. With `insist`, only a trial that runs and fails is an obstacle."""
        pod = self.pod_of(cluster)
        if pod is None:
            try:
                with writing_child("spec.scheduler"):
                    await create_child(self._context.api, self._pods, trial_pod(cluster), cluster)
            except Blocked as blocked:
                if blocked.reason != "QuotaExceeded":
                    raise
                return None if insist else _untried(str(blocked))
            return _STARTING
        if not _is_current(pod, cluster):
            return _STARTING
        now = self._context.clock()
        view = self._schedulers.point(cluster, pod, trial=True).view
        if problem := find_pod_problem(pod, now):
            if problem.reason == "Unschedulable":
                return None if insist else _untried(problem.message)
            return _failed(f"{problem.reason}: {problem.message}")
        if pod.finished or any(status.restart_count for status in pod.status.container_statuses):
            return _failed(f"pod {pod.name} has stopped: see its log")
        unreachable = view.outage and not view.outage.down and now >= view.outage.since + UNREACHABLE_FOR
        return None if pod.ready and (view.snapshot or unreachable) else _STARTING

    async def end(self, cluster: Cluster, *, only_if_outdated: bool = False) -> None:
        pod = self.pod_of(cluster)
        if pod and only_if_outdated and _is_current(pod, cluster):
            return
        self._schedulers.forget(cluster.key, only_trial=True)
        if pod and not pod.deleting:
            await self._pods.delete(pod)


def _is_current(pod: Pod, cluster: Cluster) -> bool:
    return not pod.deleting and pod.metadata.annotations.get(SPEC_HASH) == scheduler_hash(cluster)


def _failed(why: str) -> Obstacle:
    return Obstacle(
        "SchedulerUpdateFailed",
        f"the new scheduler does not start, so the old one stays; correct or revert the spec: {why}",
    )


def _untried(why: str) -> Obstacle:
    fix = "make room, correct the spec, or set spec.scheduler.updatePolicy: Immediate to replace it untried"
    return Obstacle("SchedulerUpdateFailed", f"the new scheduler cannot be tried beside the old one; {fix}: {why}")
