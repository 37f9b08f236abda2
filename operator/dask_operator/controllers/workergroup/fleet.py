"""A worker group's fleet: one Deployment for each worker pod. No template is ever edited, so no pod restarts."""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from msgspec.structs import replace

from dask_autoscaler.drain.causes import DRAIN_ANNOTATION, Drain
from dask_autoscaler.drain.selection import most_per_reconcile
from dask_autoscaler.kube.objects import DELETION_COST, Deployment, Key
from dask_autoscaler.kube.resources import SIZING_MANAGER
from dask_autoscaler.kube.workloads import NO_DEFAULTS, with_nodes
from dask_autoscaler.observed import FleetView
from dask_autoscaler.pod_tracker import DELETIONS_PER_SNAPSHOT
from dask_autoscaler.pods import ORDINARY, WorkerPod
from dask_autoscaler.ports import DrainedFleet, Removal
from dask_autoscaler.runtime.queue import DONE, Result, for_each
from dask_operator.controllers.shared.base import Context
from dask_operator.controllers.shared.children import sync_deployment, sync_metadata
from dask_operator.controllers.shared.conditions import NotAccepted, writing_child
from dask_operator.controllers.workergroup.counts import count_change
from dask_operator.controllers.workergroup.observe import observe_group
from dask_operator.manifests.metadata import with_do_not_disrupt
from dask_operator.manifests.workers import WorkerTemplate
from dask_operator.resources.autoscaler import AUTOSCALERS, Autoscaler
from dask_operator.resources.common import ChildMetadata
from dask_operator.resources.workergroup import WorkerGroup, WorkerPolicy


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

        async def sync_one(entry: tuple[Deployment, WorkerPod]) -> None:
            deployment, pod = entry
            await sync_deployment(self._context.api, workloads.deployments, deployment, template.spec_hash, spec)
            await sync_metadata(workloads.deployments, deployment, wanted)
            of_pod = with_do_not_disrupt(wanted) if self._is_pinned(pod) else wanted
            if pod.deletion_cost:
                of_pod = ChildMetadata(of_pod.labels, {DELETION_COST: str(pod.deletion_cost)} | of_pod.annotations)
            for pod_object in pod.objects:
                await sync_metadata(workloads.pods, pod_object, of_pod, deployment.spec.selector.match_labels)

        with self._noting_refusal("the workers' metadata"):
            await for_each(pods, sync_one)
        self.refusal, self._new_refusal = self._new_refusal, None
        wants_more, self._wants_more = self._wants_more, False
        return Result(self._next_batch_at) if wants_more else DONE

    def _is_pinned(self, pod: WorkerPod) -> bool:
        """Karpenter does not evict a pinned pod even when its node is being taken, so it would get no notice."""
        may_pin = self._context.options.pin_pods and not (
            pod.node_state.is_preemptible or pod.node_state.is_interrupted
        )
        return may_pin and any(worker.runs_long_task for worker in pod.workers)

    @contextmanager
    def _noting_refusal(self, field: str) -> Iterator[None]:
        try:
            with writing_child(field):
                yield
        except NotAccepted as refusal:
            self._new_refusal = self._new_refusal or refusal


@dataclass
class GroupFleet(DrainedFleet):
    """Lasts for one reconcile. A write to the group fails with a conflict if `group` is no longer current."""

    context: Context
    workers: GroupWorkers
    template: WorkerTemplate
    group: WorkerGroup
    policy: WorkerPolicy
    # None while the group's new image waits for the scheduler's.
    spec_hash: str | None
    # The DaskAutoscaler that sizes the group, if one does.
    autoscaler: Autoscaler | None
    may_add: bool

    def observe(self, now: float) -> FleetView:
        known_defaults = self.workers.default_memory
        view = observe_group(self.group, self.policy, self.spec_hash, self.context.workloads, now, known_defaults)
        self.workers.default_memory = view.default_memory
        pods = with_nodes(
            view.pods, self.context.nodes, self.context.workloads.pods, self.group.spec.worker.preemptible
        )
        view = replace(view, pods=pods, rollout_is_held=self.spec_hash is None)
        view = replace(view, pending_timeout=self.policy.pending_timeout, join_timeout=self.policy.join_timeout)
        if self.group.deleting:
            return replace(view, replicas=0, count_is_ours=False, max_surge=0)
        return replace(view, refusal=self.workers.refusal.reason if self.workers.refusal else "")

    async def scale(self, replicas: int) -> bool:
        # `KubeCluster.scale()` deletes the autoscaler, writes its own count, and waits for ever to see that count.
        # So a count must not be written for an autoscaler that only our cache still has.
        if cached := self.autoscaler:
            live = await self.context.api.get(AUTOSCALERS, cached.key)
            if live is None or live.deleting or live.uid != cached.uid:
                return False
            if live.metadata.generation != cached.metadata.generation:
                return False
        change = count_change(self.group, replicas)
        self.group = await self.context.groups.patch(self.group, change, if_unchanged=True, manager=SIZING_MANAGER)
        return True

    async def add(self, pods: int, size: int = ORDINARY) -> None:
        if self.may_add:
            await self.workers.add(self.template, pods, size)

    async def record(self, pod: WorkerPod, drain: Drain | None) -> None:
        if deployment := self._deployment_of(pod):
            change = {"metadata": {"annotations": {DRAIN_ANNOTATION: drain.annotation() if drain else None}}}
            await self.context.workloads.deployments.patch(deployment, change)

    async def remove(self, removal: Removal, replicas: int) -> None:
        # Lower the count first. If the operator stopped after only deleting, the next one would replace the pods.
        lowers_count = replicas < self.group.spec.worker.replicas and not self.group.deleting
        if lowers_count and not await self.scale(replicas):
            return  # the autoscaler has changed, and its watch event requeues this group

        async def delete(pod: WorkerPod) -> None:
            if deployment := self._deployment_of(pod):
                await self.context.workloads.deployments.delete(deployment)
                removal.done(pod)

        for start in range(0, len(removal.pods), DELETIONS_PER_SNAPSHOT):
            batch = removal.pods[start : start + DELETIONS_PER_SNAPSHOT]
            if not await removal.confirm(batch):
                return
            await for_each(batch, delete)

    async def replace(self, pod: WorkerPod) -> None:
        # The pod may have started since it was cached, and must then stay.
        await self.context.workloads.pods.delete(pod.objects[0], if_unchanged=True)

    def _deployment_of(self, pod: WorkerPod) -> Deployment | None:
        deployment = self.context.workloads.deployments.get(Key(self.group.namespace, pod.deployment))
        return deployment if deployment and deployment.uid == pod.uid else None
