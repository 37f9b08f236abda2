"""A DaskWorkerGroup as the target of `adapt`. The sidecar decides the size; the operator does the draining."""

from msgspec.structs import replace

from dask_autoscaler.drain.causes import ScaleDownTarget
from dask_autoscaler.kube.api import READ, Permission
from dask_autoscaler.kube.cache import Cache
from dask_autoscaler.kube.objects import instant
from dask_autoscaler.kube.resources import HPAS, SIZING_MANAGER
from dask_autoscaler.kube.workloads import deployments_of
from dask_autoscaler.observed import FleetView
from dask_autoscaler.ports import DelegatingFleet
from dask_autoscaler.sidecar.loop import Target, TargetContext, TargetKind
from dask_operator.controllers.shared.children import WorkloadCaches
from dask_operator.controllers.shared.membership import hpa_on_group
from dask_operator.controllers.workergroup.counts import (
    MANIFEST_REPLICAS,
    TARGET_ANNOTATION,
    PublishedTarget,
    count_change,
    count_to_restore,
)
from dask_operator.controllers.workergroup.observe import observe_group
from dask_operator.resources.autoscaler import AUTOSCALERS
from dask_operator.resources.common import API_GROUP
from dask_operator.resources.workergroup import WORKER_GROUPS, WorkerGroup

TARGET_LIFETIME = 30.0


class GroupTarget(Target, DelegatingFleet):
    """Writes only to the group: `replicas` to grow it, and an annotation that asks the operator to shrink it."""

    def __init__(self, context: TargetContext, group: WorkerGroup) -> None:
        api, namespaces = context.api, [group.namespace]
        self._settings, self._group = context.settings, group
        self._groups = Cache(api, WORKER_GROUPS, namespaces, fields=f"metadata.name={group.name}")
        self._autoscalers = Cache(api, AUTOSCALERS, namespaces)
        self._hpas = Cache(api, HPAS, namespaces, index=lambda hpa: hpa.namespace)
        self._workloads = WorkloadCaches(api, namespaces)
        self.caches = (self._groups, self._autoscalers, self._hpas, *self._workloads.caches)

    def conflicting_autoscaler(self) -> str:
        group = self._group
        for autoscaler in self._autoscalers:
            if autoscaler.group_key == group.key and not autoscaler.spec.recommends_only:
                return f"{AUTOSCALERS.kind} {autoscaler.name}"
        return hpa_on_group(self._hpas, group)

    def observe(self, now: float) -> FleetView:
        group = self._group = self._groups.get(self._group.key) or self._group
        fleet = observe_group(group, group.policy(), None, self._workloads, now)
        # If a manifest was applied again, the operator is about to restore the count. Ignore the manifest's count.
        restored = count_to_restore(group, deployments_of(group, self._workloads).values())
        return fleet if restored is None else replace(fleet, replicas=restored, count_is_ours=True)

    async def scale(self, replicas: int) -> bool:
        change = count_change(self._group, replicas)
        change["metadata"].setdefault("annotations", {})[TARGET_ANNOTATION] = None
        self._group = await self._groups.patch(self._group, change, if_unchanged=True, manager=SIZING_MANAGER)
        return True

    async def ask_for(self, target: ScaleDownTarget, now: float) -> None:
        group, wanted = self._group, None
        # Keep the target until surplus pods are gone, or the operator would treat the lower count as a user's request.
        shrinking = target.size < max(group.spec.worker.replicas, len(deployments_of(group, self._workloads)))
        # If a manifest may be applied again, the target also tells the operator that the group is autoscaled.
        if shrinking or MANIFEST_REPLICAS in group.metadata.annotations:
            wanted = PublishedTarget(
                size=target.size,
                size_with_results=target.size_with_results,
                needed=target.needed,
                maximum=target.maximum,
                until=instant(now + TARGET_LIFETIME),
                drain_timeout=self._settings.drain_timeout,
                fallback=self._settings.fallback,
            )
        # An unchanged target is written again only once half its lifetime is over.
        published = PublishedTarget.valid_at(group, now + TARGET_LIFETIME / 2)
        current = published and wanted and replace(published, until=wanted.until) == wanted
        if not current and (wanted or TARGET_ANNOTATION in group.metadata.annotations):
            annotations = {TARGET_ANNOTATION: wanted.annotation() if wanted else None}
            await self._groups.patch(group, {"metadata": {"annotations": annotations}})


WORKER_GROUP = TargetKind(
    WORKER_GROUPS,
    names=("daskworkergroup", "daskworkergroups", "daskworkers", f"daskworkergroup.{API_GROUP}"),
    reads=(
        Permission(API_GROUP, "daskworkergroups", READ),
        Permission(API_GROUP, "daskautoscalers", ("list", "watch")),
        *(Permission("apps", resource, ("list", "watch")) for resource in ("deployments", "replicasets")),
        Permission("", "pods", ("list", "watch")),
        Permission("autoscaling", "horizontalpodautoscalers", ("list", "watch")),
    ),
    writes=(Permission(API_GROUP, "daskworkergroups", ("patch",)), Permission("", "events", ("create",))),
    open=GroupTarget,
)
