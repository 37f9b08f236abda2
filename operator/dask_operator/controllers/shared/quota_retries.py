"""Makes ReplicaSets retry when a ResourceQuota changes. On their own they back off for up to 15 minutes."""

from typing import NoReturn

from dask_autoscaler.model.objects import Deployment, Key, instant
from dask_autoscaler.model.problems import find_problem
from dask_autoscaler.runtime.queue import DONE, Result, WorkQueue, for_each
from dask_operator.controllers.shared.base import Context
from dask_operator.manifests.metadata import COMPONENT_LABEL, GROUP_LABEL
from dask_operator.resources.common import API_VERSION

RETRIED = "autoscaler.dask.org/retried"
_DEBOUNCE = 2.0
# Each pod that is created changes the quota's status, which triggers the next batch.
_BATCH_SIZE = 32


class QuotaRetries:
    """Annotates the Deployment. Kubernetes copies the annotation to the ReplicaSet, which makes it sync at once."""

    def __init__(self, context: Context) -> None:
        self._context, self._deployments = context, context.workloads.deployments
        self._queue = WorkQueue("quota", context.clock, at_once=1)
        context.quotas.listen(lambda quota: self._queue.add(Key(quota.namespace, ""), _DEBOUNCE))

    async def run(self) -> NoReturn:
        await self._queue.run(self._reconcile)

    async def _reconcile(self, key: Key) -> Result:
        stamp = instant(self._context.clock()).isoformat()
        refused = [each for each in self._deployments if each.namespace == key.namespace and self._is_refused(each)]
        if division := self._context.quota_views.divisions.get(key.namespace):
            refused = [each for each in refused if each.metadata.labels.get(GROUP_LABEL) not in division.yielding]

        async def retry(deployment: Deployment) -> None:
            await self._deployments.patch(deployment, {"metadata": {"annotations": {RETRIED: stamp}}})

        await for_each(sorted(refused, key=_retry_order)[:_BATCH_SIZE], retry)
        return DONE

    def _is_refused(self, deployment: Deployment) -> bool:
        problem = find_problem(deployment, None, self._context.clock())
        ours = deployment.controller is not None and deployment.controller.api_version == API_VERSION
        return ours and problem is not None and problem.reason == "QuotaExceeded"


def _retry_order(deployment: Deployment) -> tuple[bool, str, float]:
    """Schedulers first, then the Deployments that were retried longest ago, then the oldest."""
    metadata = deployment.metadata
    is_worker = metadata.labels.get(COMPONENT_LABEL) != "scheduler"
    return is_worker, metadata.annotations.get(RETRIED, ""), deployment.created
