"""A worker group as the engine's fleet: one Deployment for each worker pod."""

from dataclasses import dataclass

from msgspec.structs import replace

from dask_autoscaler.drain.causes import DRAIN_ANNOTATION, Drain
from dask_autoscaler.kube.resources import SIZING_MANAGER
from dask_autoscaler.model.fleet import FleetView
from dask_autoscaler.model.objects import Deployment, Key
from dask_autoscaler.model.worker_pod import ORDINARY, WorkerPod
from dask_autoscaler.ports import DrainedFleet, Removal
from dask_autoscaler.runtime.queue import for_each
from dask_operator.controllers.shared.base import Context
from dask_operator.controllers.workergroup.observe import observe_group
from dask_operator.controllers.workergroup.reapplied import count_change
from dask_operator.controllers.workergroup.workers import GroupWorkers
from dask_operator.manifests.workers import WorkerTemplate
from dask_operator.resources.autoscaler import AUTOSCALERS, Autoscaler
from dask_operator.resources.workergroup import WorkerGroup, WorkerPolicy

# At most this many pods are deleted before they are checked against a fresh snapshot again.
DELETIONS_PER_SNAPSHOT = 32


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
        view = replace(view, going_nodes=self.context.going_nodes)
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
