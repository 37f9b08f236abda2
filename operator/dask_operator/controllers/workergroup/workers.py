"""Creates a group's worker Deployments and syncs their metadata. It never edits a template, so no pod restarts."""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from dask_autoscaler.drain.selection import most_per_reconcile
from dask_autoscaler.kube.workloads import NO_DEFAULTS
from dask_autoscaler.model.objects import Deployment
from dask_autoscaler.model.worker_pod import WorkerPod
from dask_autoscaler.runtime.queue import DONE, Result, for_each
from dask_operator.controllers.shared.base import Context
from dask_operator.controllers.shared.children import sync_deployment, sync_metadata
from dask_operator.controllers.shared.conditions import NotAccepted, writing_child
from dask_operator.manifests.metadata import with_do_not_disrupt
from dask_operator.manifests.workers import WorkerTemplate


class GroupWorkers:
    """For one group. A write that Kubernetes rejects is noted and not raised, so that the reconcile can finish."""

    def __init__(self, context: Context) -> None:
        self._context = context
        # Why the last finished reconcile could not create or change a Deployment; and the same for the current one.
        self.refusal: NotAccepted | None = None
        self._new_refusal: NotAccepted | None = None
        self._next_batch_at, self._wants_more = 0.0, False
        # What a LimitRange gives a container that states no memory. It is kept while there is no pod to show it.
        self.default_memory = NO_DEFAULTS

    async def add(self, template: WorkerTemplate, wanted: int, size: int) -> None:
        options, now, deployments = self._context.options, self._context.clock(), self._context.workloads.deployments
        batch = min(wanted, options.worker_batch_size or most_per_reconcile(len(deployments.under(template.group.uid))))
        self._wants_more = now < self._next_batch_at or batch < wanted
        if now >= self._next_batch_at:
            self._next_batch_at = now + (options.worker_batch_delay if options.worker_batch_size else 0)
            with self._noting_refusal("spec.worker"):
                new = [template.deployment(secrets.token_hex(5), size, self.default_memory) for _ in range(batch)]
                await for_each(new, deployments.create)

    async def sync(self, template: WorkerTemplate, pods: Sequence[tuple[Deployment, WorkerPod]]) -> Result:
        """Call at the end of each reconcile. Returns when the next batch of workers is due, if more are wanted."""
        workloads, wanted, spec = self._context.workloads, template.metadata, template.group.spec.worker.spec
        # Karpenter does not evict a pinned pod even when its node is being taken, so the worker would get no notice.
        may_pin = self._context.options.pin_pods and not template.group.spec.worker.preemptible
        interrupted = self._context.interrupted_nodes

        async def sync_one(entry: tuple[Deployment, WorkerPod]) -> None:
            deployment, pod = entry
            await sync_deployment(self._context.api, workloads.deployments, deployment, template.spec_hash, spec)
            await sync_metadata(workloads.deployments, deployment, wanted)
            is_pinned = may_pin and pod.node not in interrupted and any(each.runs_long_task for each in pod.workers)
            of_pod = with_do_not_disrupt(wanted) if is_pinned else wanted
            for each in pod.objects:
                await sync_metadata(workloads.pods, each, of_pod, deployment.spec.selector.match_labels)

        with self._noting_refusal("the workers' metadata"):
            await for_each(pods, sync_one)
        self.refusal, self._new_refusal = self._new_refusal, None
        wants_more, self._wants_more = self._wants_more, False
        return Result(self._next_batch_at) if wants_more else DONE

    @contextmanager
    def _noting_refusal(self, field: str) -> Iterator[None]:
        try:
            with writing_child(field):
                yield
        except NotAccepted as refusal:
            self._new_refusal = self._new_refusal or refusal
