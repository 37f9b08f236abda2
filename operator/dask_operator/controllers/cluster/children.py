"""Keeps a cluster's three children in being and in step: the scheduler's Deployment, its Service, the default group."""

from dataclasses import dataclass

from dask_autoscaler.kube.api import Api
from dask_autoscaler.kube.cache import Cache
from dask_autoscaler.model.objects import Deployment, Pod, Untyped
from dask_operator.controllers.shared.children import create_child, keep_deployment, owned_child, sync_metadata
from dask_operator.controllers.shared.conditions import writing_child
from dask_operator.controllers.shared.scheduler_update import address_in_force, awaits_scheduler
from dask_operator.controllers.shared.workloads import Workloads
from dask_operator.manifests import default_group, scheduler
from dask_operator.manifests.adoption import adoption_stamp, has_ignored_edits
from dask_operator.manifests.metadata import SPEC_HASH, annotations_with, digest
from dask_operator.resources.cluster import Cluster
from dask_operator.resources.common import read_pod_spec
from dask_operator.resources.workergroup import WorkerGroup


@dataclass(frozen=True)
class ClusterChildren:
    """Made for one run. The properties read the caches, so they show what the run has written."""

    _api: Api
    _workloads: Workloads
    _services: Cache[Untyped]
    _groups: Cache[WorkerGroup]
    _cluster: Cluster

    @property
    def deployment(self) -> Deployment | None:
        return self._workloads.scheduler_deployment(self._cluster)

    @property
    def service(self) -> Untyped | None:
        return owned_child(self._services, scheduler.scheduler_key(self._cluster.key), self._cluster)

    @property
    def group(self) -> WorkerGroup | None:
        """One that names this cluster is its own, even before its controller has given it an owner."""
        group = self._groups.get(default_group.default_group_key(self._cluster.key))
        if group and group.spec.cluster == self._cluster.name:
            return group if group.controller is None or group.is_controlled_by(self._cluster) else None
        return None

    @property
    def pod(self) -> Pod | None:
        return self._workloads.scheduler_pod(self._cluster)

    def with_ignored_edits(self) -> str:
        """The child, if any, that dask-kubernetes left behind its spec."""
        cluster = self._cluster
        candidates = (
            ("the scheduler pod", self.deployment, scheduler.scheduler_hash),
            ("the scheduler's Service", self.service, scheduler.service_hash),
            ("the default group", self.group, lambda _: digest(cluster.spec.worker.spec)),
        )
        return next((what for what, child, hash_of in candidates if has_ignored_edits(child, hash_of(cluster))), "")

    async def ensure(self, scheduler_replicas: int) -> None:
        with writing_child("spec.scheduler"):
            await self._ensure_deployment(scheduler_replicas)
        with writing_child("spec.scheduler.service"):
            await self._ensure_service()
        with writing_child("spec.worker"):
            await self._ensure_group()

    async def replace_scheduler(self, deployment: Deployment) -> None:
        wanted = scheduler.scheduler_deployment(self._cluster)["spec"]
        # An adopted Deployment's selector has the user's labels of that time, and cannot change.
        wanted["template"]["metadata"]["labels"] |= deployment.spec.selector.match_labels
        fields = {"/spec/template": wanted["template"], "/spec/strategy": wanted["strategy"]}
        stamp = annotations_with(deployment, {SPEC_HASH: scheduler.scheduler_hash(self._cluster)})
        with writing_child("spec.scheduler"):
            await self._workloads.deployments.replace(deployment, fields | stamp)
        await self.ensure(deployment.spec.replicas)

    async def _ensure_deployment(self, replicas: int) -> None:
        cluster, deployment = self._cluster, self.deployment
        if deployment is None:
            manifest = scheduler.scheduler_deployment(cluster)
            manifest["spec"]["replicas"] = replicas
            await create_child(self._api, self._workloads.deployments, manifest, cluster)
        else:
            spec_hash, wanted = scheduler.scheduler_hash(cluster), scheduler.scheduler_metadata(cluster)
            await keep_deployment(
                self._api,
                self._workloads.deployments,
                deployment,
                spec_hash,
                cluster.spec.scheduler.spec,
                wanted,
                replicas,
            )

    async def _ensure_service(self) -> None:
        cluster, service = self._cluster, self.service
        if service is None:
            await create_child(self._api, self._services, scheduler.scheduler_service(cluster), cluster)
            return
        spec_hash, stamped = scheduler.service_hash(cluster), service.metadata.annotations.get(SPEC_HASH)
        if stamped is None:
            await self._services.patch(service, adoption_stamp(spec_hash, cluster.spec.scheduler.service, service.spec))
        elif stamped != spec_hash and not address_in_force(cluster, self.deployment, service):
            spec = scheduler.keeping_allocations(scheduler.scheduler_service(cluster)["spec"], service.spec)
            await self._services.replace(service, {"/spec": spec} | annotations_with(service, {SPEC_HASH: spec_hash}))
        await sync_metadata(self._services, service, scheduler.service_metadata(cluster))

    async def _ensure_group(self) -> None:
        cluster, group = self._cluster, self.group
        if group is None:
            await create_child(self._api, self._groups, default_group.default_group(cluster), cluster)
        elif not group.deleting:
            if change := default_group.default_group_change(cluster, group, self.workers_await_scheduler()):
                group = await self._groups.replace(group, change)
            await sync_metadata(self._groups, group, default_group.default_group_metadata(cluster))

    def workers_await_scheduler(self) -> bool:
        """The default group keeps its old spec meanwhile, so that pods added now match the running scheduler."""
        group = self.group
        have = (read_pod_spec("spec.worker.spec", each.spec.worker.spec) for each in (group,) if each)
        wanted = read_pod_spec("spec.worker.spec", self._cluster.spec.worker.spec)
        return awaits_scheduler(self._cluster, self.deployment, wanted, have)
