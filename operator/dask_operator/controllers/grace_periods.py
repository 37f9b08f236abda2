"""Sees that a terminating pod does not stay for a grace period that it has no use for.

- The long grace period that we set for a drain is shortened once the pod has no worker left.
- On a node that is down, no kubelet would ever finish the deletion. The pod would keep its name and its quota, and hold
  up its Deployment's next rollout, so it is deleted by force. Its scheduler is first told to close, or it would serve
  beside the next.
- A scheduler that is PID 1 misses SIGTERM while it starts, so it is told to close too. One that has ended by
  `client.shutdown()` or its own `--idle-timeout` is being restarted by the kubelet just as we delete its pod.
"""

import math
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
# A scheduler may take this long to install its handler for SIGTERM.
_MAY_BE_STARTING = 30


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
        if _has_long_grace(pod) or self._is_stranded(pod) or _may_have_missed_sigterm(pod):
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
        if pod and self._must_be_told_to_close(pod, now):
            with self._queue.slot_released():
                await self._monitors.terminate(pod)
            if not self._is_stranded(pod):
                return Result(now + 1)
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

    def _must_be_told_to_close(self, pod: Pod, now: float) -> bool:
        """The address of a pod that was deleted long ago may be another scheduler's by now."""
        is_recent = now < pod.deletion_began + _MAY_BE_STARTING
        return is_recent and (_may_have_missed_sigterm(pod) or (_is_scheduler(pod) and self._is_stranded(pod)))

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
        return any(_is_scheduler(other) and other.running and not other.deleting for other in neighbours)


def _is_scheduler(pod: Pod) -> bool:
    return pod.metadata.labels.get(COMPONENT_LABEL) == "scheduler"


def _may_have_missed_sigterm(pod: Pod) -> bool:
    """An older scheduler may be using its grace period. On the host network, the port may already be the next one's."""
    if not (_is_scheduler(pod) and pod.own_ips):
        return False
    return pod.deletion_began < (started_at(pod) or -math.inf) + _MAY_BE_STARTING


def _has_long_grace(pod: Pod) -> bool:
    """Only the grace period that we set counts. One that a user gave when deleting the pod is left alone."""
    grace_period = pod.metadata.deletion_grace_period_seconds
    return grace_period > USUAL_GRACE_PERIOD and pod.metadata.annotations.get(LONG_GRACE) == str(grace_period)
