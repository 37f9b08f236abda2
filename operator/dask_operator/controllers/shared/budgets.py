"""Keeps a PodDisruptionBudget for a pod while it has work, so that `kubectl drain` and node upgrades wait for it."""

import logging
from collections.abc import Callable

from dask_autoscaler.events import Event
from dask_autoscaler.kube.api import ApiError
from dask_autoscaler.kube.objects import Key, Object, Pod
from dask_autoscaler.runtime.queue import DONE, Result
from dask_operator import events
from dask_operator.controllers.shared.base import Context
from dask_operator.controllers.shared.guards import selects
from dask_operator.manifests.guards import disruption_budget
from dask_operator.manifests.job import main_containers
from dask_operator.resources.job import Job

logger = logging.getLogger(__name__)

_ERROR_RETRY = 2.0


class DisruptionBudgets:
    """The budgets of one role: those of schedulers, or those of runners."""

    def __init__(self, context: Context, suffix: str) -> None:
        self._guards, self._are_on, self._suffix = context.budgets, context.options.disruption_budgets, suffix
        self._clock = context.clock
        self._warned: set[Key] = set()

    def exists(self, parent: Key) -> bool:
        return self._guards.ours(parent, self._suffix) is not None

    async def protect(
        self, parent: Object, pod: Pod | None, notify: Callable[[Event], None], *, even_if_unready: bool = False
    ) -> Result:
        """Have a budget for `pod`, or none if that is None."""
        manifest = None
        if pod and self._are_on and not self._has_another_budget(pod):
            manifest = disruption_budget(parent, self._suffix, pod, even_if_unready=even_if_unready)
        try:
            refusal = await self._guards.sync(parent, self._suffix, manifest)
        except ApiError as error:  # the rest of the reconcile does not depend on the budget
            if not error.routine:
                logger.warning("cannot write the PodDisruptionBudget of %s: %s", parent.key, error)
            return Result(self._clock() + _ERROR_RETRY)
        if refusal and parent.key not in self._warned:
            self._warned.add(parent.key)
            notify(events.budget_not_written(refusal.message))
        elif manifest and not refusal:
            self._warned.discard(parent.key)
        return Result(refusal.retry_at) if refusal else DONE

    async def release(self, parent: Key) -> None:
        """A pod outlives a parent that is deleted with `--cascade=orphan`, and then nobody follows its work."""
        self._warned.discard(parent)
        await self._guards.remove(parent, self._suffix)

    def _has_another_budget(self, pod: Pod) -> bool:
        """The eviction API fails for a pod that has two budgets, whatever they allow."""
        others = self._guards.of_others(pod.namespace)
        return any(selects(budget.spec.get("selector"), pod.metadata.labels) for budget in others)


def is_at_work(job: Job, runner: Pod) -> bool:
    """Whether a main container is running. The pod's readiness does not tell, since any container can spoil that."""
    mains, statuses = main_containers(job), runner.status.container_statuses
    return not runner.disrupted and any(each.state.running for each in statuses if each.name in mains)
