"""A worker group as the engine's fleet: one Deployment for each worker pod."""

from dataclasses import dataclass

from msgspec.structs import replace

from dask_autoscaler.engine.ports import DrainedFleet, Removal
from dask_autoscaler.kube.api import Api
from dask_autoscaler.kube.cache import Cache
from dask_autoscaler.kube.counts import SIZING_MANAGER
from dask_autoscaler.model.drain import DRAIN_ANNOTATION, Drain
from dask_autoscaler.model.fleet import FleetView
from dask_autoscaler.model.objects import Deployment, Key
from dask_autoscaler.model.worker_pod import WorkerPod
from dask_autoscaler.runtime.concurrency import for_each
from dask_operator.controllers.shared.workloads import Workloads
from dask_operator.controllers.workergroup.observe import observe_group
from dask_operator.controllers.workergroup.reapplied import count_change
from dask_operator.controllers.workergroup.workers import GroupWorkers
from dask_operator.manifests.workers import WorkerTemplate
from dask_operator.resources.autoscaler import AUTOSCALERS, Autoscaler
from dask_operator.resources.workergroup import WorkerGroup, WorkerPolicy

# So many Deployments are deleted on the strength of one last look at the scheduler.
DELETIONS_PER_LOOK = 32


@dataclass
class GroupFleet(DrainedFleet):
    """Made for one pass. Its writes to the group succeed only if nobody else has written since `group` was read."""

    api: Api
    groups: Cache[WorkerGroup]
    workloads: Workloads
    workers: GroupWorkers
    template: WorkerTemplate
    group: WorkerGroup
    policy: WorkerPolicy
    # None while the group's new image waits for the scheduler's.
    spec_hash: str | None
    # The one on whose behalf counts are stored, if it is a DaskAutoscaler.
    autoscaler: Autoscaler | None
    may_add: bool

    def observe(self, now: float) -> FleetView:
        view = observe_group(self.group, self.policy, self.spec_hash, self.workloads, now)
        if self.group.deleting:
            return replace(view, replicas=0, count_is_ours=False, max_surge=0)
        return replace(view, refusal=self.workers.refusal)

    async def scale(self, replicas: int) -> bool:
        """`KubeCluster.scale()` deletes the autoscaler, writes its own count, and waits for ever to see that count."""
        if seen := self.autoscaler:
            live = await self.api.get(AUTOSCALERS, seen.key)
            if (
                live is None
                or live.deleting
                or (live.uid, live.metadata.generation) != (seen.uid, seen.metadata.generation)
            ):
                return False
        change = count_change(self.group, replicas)
        self.group = await self.groups.patch(self.group, change, if_unchanged=True, manager=SIZING_MANAGER)
        return True

    async def add(self, pods: int) -> None:
        if self.may_add:
            await self.workers.add(self.template, pods)

    async def record(self, pod: WorkerPod, drain: Drain | None) -> None:
        if deployment := self._deployment_of(pod):
            change = {"metadata": {"annotations": {DRAIN_ANNOTATION: drain.annotation() if drain else None}}}
            await self.workloads.deployments.patch(deployment, change)

    async def remove(self, removal: Removal, replicas: int) -> None:
        # The count goes first: were we to stop after deleting, our successor would replace the pods.
        if replicas < self.group.spec.worker.replicas and not self.group.deleting:
            await self.scale(replicas)

        async def delete(pod: WorkerPod) -> None:
            if deployment := self._deployment_of(pod):
                await self.workloads.deployments.delete(deployment)
                removal.done(pod)

        for start in range(0, len(removal.pods), DELETIONS_PER_LOOK):
            batch = removal.pods[start : start + DELETIONS_PER_LOOK]
            if not await removal.confirm(batch):
                return
            await for_each(batch, delete)

    def _deployment_of(self, pod: WorkerPod) -> Deployment | None:
        deployment = self.workloads.deployments.get(Key(self.group.namespace, pod.deployment))
        return deployment if deployment and deployment.uid == pod.uid else None
