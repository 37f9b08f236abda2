"""Keeps each namespace's division of its ResourceQuotas up to date, and has the pods that they refused tried again."""

from collections.abc import Callable, Iterable
from typing import NoReturn
from weakref import WeakValueDictionary

import anyio

from dask_autoscaler.kube.objects import Deployment, Key, Object, instant
from dask_autoscaler.kube.workloads import GROUP_LABEL, count_charged, size_of
from dask_autoscaler.problems import QUOTA_EXCEEDED, find_problem
from dask_autoscaler.quota.division import QuotaDivision, SetName
from dask_autoscaler.runtime.queue import DONE, Result, WorkQueue, for_each
from dask_operator.controllers.shared.base import Context
from dask_operator.manifests.metadata import COMPONENT_LABEL
from dask_operator.resources.common import API_VERSION

RETRIED = "autoscaler.dask.org/retried"
# Long enough for a pod and the change that it makes to a quota's status to be seen together, as a rule.
_READ_DEBOUNCE = 0.5
_RETRY_DEBOUNCE = 2.0
# Each pod that is created changes the quota's status, which triggers the next batch.
_RETRIES_AT_ONCE = 32


class NamespaceQuotas:
    """`wake` is called with a namespace, and the groups in it whose share has changed."""

    def __init__(self, context: Context, wake: Callable[[str, Iterable[str]], None]) -> None:
        self._context, self._wake = context, wake
        # A division lasts for as long as a planner uses it.
        self._divisions: WeakValueDictionary[str, QuotaDivision] = WeakValueDictionary()
        self._reads = WorkQueue("quota sharing", context.clock, at_once=1)
        self._retries = WorkQueue("quota", context.clock, at_once=1)
        context.quotas.listen(self._on_quota)
        context.workloads.pods.listen(self._on_pod)

    async def run(self) -> NoReturn:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._reads.run, self._update_division)
            await self._retries.run(self._retry_refused)
        raise AssertionError("unreachable")

    def division_of(self, namespace: str) -> QuotaDivision:
        if (division := self._divisions.get(namespace)) is None:
            division = self._divisions[namespace] = QuotaDivision(is_shared=self._context.options.quota_sharing)
            self._read_into(division, namespace)
        return division

    def _on_quota(self, quota: Object) -> None:
        self._reads.debounce(Key(quota.namespace, ""), _READ_DEBOUNCE)
        self._retries.add(Key(quota.namespace, ""), _RETRY_DEBOUNCE)

    def _on_pod(self, pod: Object) -> None:
        if self._context.quotas.under(pod.namespace):
            self._reads.debounce(Key(pod.namespace, ""), _READ_DEBOUNCE)

    async def _update_division(self, key: Key) -> Result:
        if (division := self._divisions.get(key.namespace)) is None:
            return DONE
        self._read_into(division, key.namespace)
        self._wake(key.namespace, division.take_affected())
        return Result(division.review_at)

    def _read_into(self, division: QuotaDivision, namespace: str) -> None:
        context, now = self._context, self._context.clock()
        clusters = context.clusters.under(namespace)
        pods = (pod for cluster in clusters for pod in context.workloads.pods.under(cluster.key))
        division.observe(context.quotas.under(namespace), count_charged(pods, context.workloads, now), now)

    async def _retry_refused(self, key: Key) -> Result:
        """A ReplicaSet backs off for up to 15 minutes. An annotation on its Deployment makes it try again at once."""
        deployments, stamp = self._context.workloads.deployments, instant(self._context.clock()).isoformat()
        due = [
            deployment
            for deployment in deployments
            if deployment.namespace == key.namespace and self._should_retry(deployment)
        ]

        async def retry(deployment: Deployment) -> None:
            await deployments.patch(deployment, {"metadata": {"annotations": {RETRIED: stamp}}})

        await for_each(sorted(due, key=_retry_order)[:_RETRIES_AT_ONCE], retry)
        return DONE

    def _should_retry(self, deployment: Deployment) -> bool:
        problem = find_problem(deployment, None, self._context.clock())
        is_ours = deployment.controller is not None and deployment.controller.api_version == API_VERSION
        if not (is_ours and problem and problem.reason == QUOTA_EXCEEDED):
            return False
        division = self._divisions.get(deployment.namespace)
        name = SetName(deployment.metadata.labels.get(GROUP_LABEL, ""), size_of(deployment))
        share = division.shares.get(name) if division else None
        return not (share and share.yields)


def _retry_order(deployment: Deployment) -> tuple[bool, str, float]:
    """Schedulers first, then the Deployments that were retried longest ago, then the oldest."""
    metadata = deployment.metadata
    is_worker = metadata.labels.get(COMPONENT_LABEL) != "scheduler"
    return is_worker, metadata.annotations.get(RETRIED, ""), deployment.created
