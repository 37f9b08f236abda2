"""Shortens the grace period of a terminating pod that has no worker left to drain.

That is the long one which we set for a drain, or all of it on a node that is down. No kubelet would ever finish the
deletion there, and the pod would keep its name and its quota, and hold up its Deployment's next rollout.
"""

from typing import NoReturn

from dask_autoscaler.kube.objects import Key, Pod
from dask_autoscaler.kube.resources import PODS
from dask_autoscaler.kube.workloads import GROUP_LABEL, node_state_of
from dask_autoscaler.nodes import Node
from dask_autoscaler.placement import place_workers
from dask_autoscaler.runtime.queue import DONE, Result, WorkQueue
from dask_autoscaler.sizing.stats import started_at
from dask_operator.controllers.shared.base import Context
from dask_operator.controllers.shared.monitors import SchedulerMonitors
from dask_operator.manifests.metadata import COMPONENT_LABEL, cluster_of
from dask_operator.manifests.prestop import LONG_GRACE, USUAL_GRACE_PERIOD

# A pod usually exits this soon after its worker has left. Waiting that long saves a request for each pod.
USUAL_EXIT = 5
# Where the preStop hook could not run, a worker may join this long after its container started, and will need its time.
_MAY_YET_JOIN = 60


class GracePeriods:
    """Watches pods and not groups, because the group and the cluster may already have been deleted."""

    def __init__(self, context: Context, monitors: SchedulerMonitors) -> None:
        self._context, self._pods, self._monitors = context, context.workloads.pods, monitors
        self._queue = WorkQueue("terminating pod", context.clock, at_once=2)
        self._empty_since: dict[Key, float] = {}
        self._had_workers: set[Key] = set()
        self._pods.listen(self._on_pod)
        context.nodes.listen(self._on_node)

    async def run(self) -> NoReturn:
        await self._queue.run(self._reconcile)

    def _on_pod(self, pod: Pod) -> None:
        if _has_long_grace(pod) or self._is_stranded(pod):
            self._queue.add(pod.key, 1)

    def _on_node(self, node: Node) -> None:
        for pod in self._pods.under(node.key):
            self._on_pod(pod)

    def _is_stranded(self, pod: Pod) -> bool:
        is_down = node_state_of(pod, self._context.nodes).is_not_ready
        return is_down and pod.metadata.deletion_grace_period_seconds > 0

    async def _reconcile(self, key: Key) -> Result:
        pod, now = self._pods.get(key), self._context.clock()
        since = self._empty_since.pop(key, now)
        if pod is None or not (_has_long_grace(pod) or self._is_stranded(pod)):
            self._had_workers.discard(key)
            return DONE
        if GROUP_LABEL in pod.metadata.labels and self._may_have_a_worker(pod):
            self._had_workers.add(key)
            return Result(now + 1)
        if self._is_stranded(pod):
            return await self._shorten(pod, 0)
        is_new = key not in self._had_workers and now < (started_at(pod) or pod.created) + _MAY_YET_JOIN
        if is_new and self._has_a_scheduler(pod):
            return Result(now + 1)
        if now < since + USUAL_EXIT:
            self._empty_since[key] = since
            return Result(since + USUAL_EXIT)
        return await self._shorten(pod, USUAL_GRACE_PERIOD - USUAL_EXIT)

    async def _shorten(self, pod: Pod, seconds: int) -> Result:
        body = {"preconditions": {"uid": pod.uid}, "gracePeriodSeconds": seconds}
        await self._context.api.request("DELETE", PODS.path(*pod.key), body)
        return DONE

    def _may_have_a_worker(self, pod: Pod) -> bool:
        monitor, neighbours = self._monitors.get(cluster_of(pod)), self._pods.under(cluster_of(pod))
        if monitor is None or monitor.view.snapshot is None:
            return self._has_a_scheduler(pod)
        others = {ip: other for other in neighbours if other.uid != pod.uid for ip in other.own_ips}
        placement = place_workers(monitor.view.snapshot.workers, [pod], others)
        return bool(placement.workers_in(pod)) or placement.may_have_worker_in(pod)

    def _has_a_scheduler(self, pod: Pod) -> bool:
        neighbours = self._pods.under(cluster_of(pod))
        schedulers = (other for other in neighbours if other.metadata.labels.get(COMPONENT_LABEL) == "scheduler")
        return any(scheduler.running and not scheduler.deleting for scheduler in schedulers)


def _has_long_grace(pod: Pod) -> bool:
    """Only the grace period that we set counts. One that a user gave when deleting the pod is left alone."""
    grace_period = pod.metadata.deletion_grace_period_seconds
    return grace_period > USUAL_GRACE_PERIOD and pod.metadata.annotations.get(LONG_GRACE) == str(grace_period)
