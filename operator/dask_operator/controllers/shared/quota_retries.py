"""Has ReplicaSets try again when a quota changes. By themselves they back off for up to a quarter of an hour."""

from typing import NoReturn

from dask_autoscaler.kube.cache import Cache
from dask_autoscaler.kube.quotas import Quota
from dask_autoscaler.model.objects import Deployment, Key, instant
from dask_autoscaler.model.problems import find_problem
from dask_autoscaler.runtime.concurrency import for_each
from dask_autoscaler.runtime.queue import DONE, Result, WorkQueue
from dask_operator.controllers.shared.base import Context
from dask_operator.manifests.metadata import COMPONENT_LABEL
from dask_operator.resources.common import API_VERSION

RETRIED = "autoscaler.dask.org/retried"
_DEBOUNCE = 2.0
# Those that get their pod change the quota, which starts the next round.
_AT_A_TIME = 32


class QuotaRetries:
    """A Deployment's annotations are copied to its ReplicaSet, and any change to that has it looked at."""

    def __init__(self, context: Context, quotas: Cache[Quota], deployments: Cache[Deployment]) -> None:
        self._context, self._deployments = context, deployments
        self._queue = WorkQueue("quota", context.clock, at_once=1)
        quotas.listen(lambda quota: self._queue.add(Key(quota.namespace, ""), _DEBOUNCE))

    async def run(self) -> NoReturn:
        await self._queue.run(self._reconcile)

    async def _reconcile(self, key: Key) -> Result:
        stamp = instant(self._context.clock()).isoformat()
        refused = [each for each in self._deployments if each.namespace == key.namespace and self._is_refused(each)]
        refused.sort(
            key=lambda each: (
                each.metadata.labels.get(COMPONENT_LABEL) != "scheduler",
                each.metadata.annotations.get(RETRIED, ""),
                each.created,
            )
        )

        async def retry(deployment: Deployment) -> None:
            await self._deployments.patch(deployment, {"metadata": {"annotations": {RETRIED: stamp}}})

        await for_each(refused[:_AT_A_TIME], retry)
        return DONE

    def _is_refused(self, deployment: Deployment) -> bool:
        problem = find_problem(deployment, None, self._context.clock())
        ours = deployment.controller is not None and deployment.controller.api_version == API_VERSION
        return ours and problem is not None and problem.reason == "QuotaExceeded"
