"""A DaskWorkerGroup as the target of `adapt`. The sidecar decides the size; the operator does the draining."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from msgspec.structs import replace

from dask_autoscaler.kube.access import READ, Permission
from dask_autoscaler.kube.cache import Cache
from dask_autoscaler.kube.resources import DEPLOYMENTS, PODS, REPLICA_SETS
from dask_autoscaler.model.event import Event
from dask_autoscaler.model.objects import instant
from dask_autoscaler.model.snapshot import Snapshot
from dask_autoscaler.model.worker_pod import Wish
from dask_autoscaler.retirement.steps import Wait
from dask_autoscaler.scheduler.monitor import Monitor
from dask_autoscaler.sidecar.loop import Surroundings, TargetKind
from dask_autoscaler.sidecar.target import HPAS, Observation, governing_hpa
from dask_operator.controllers.workergroup.children import Children
from dask_operator.controllers.workergroup.published_target import WISH_ANNOTATION, PublishedWish
from dask_operator.manifests.metadata import CLUSTER_LABEL, cluster_of
from dask_operator.resources.autoscaler import AUTOSCALERS
from dask_operator.resources.cluster import CLUSTERS
from dask_operator.resources.common import API_GROUP, read_pod_spec
from dask_operator.resources.workergroup import WORKER_GROUPS, WorkerGroup

WISH_LIFETIME = 30.0


class GroupTarget:
    def __init__(self, around: Surroundings, group: WorkerGroup) -> None:
        api, namespaces = around.api, [group.namespace]
        self._around, self._group = around, group
        self._groups = Cache(api, WORKER_GROUPS, namespaces, fields=f"metadata.name={group.name}")
        self._autoscalers = Cache(api, AUTOSCALERS, namespaces)
        self._hpas = Cache(api, HPAS, namespaces)
        self._children = Children(
            Cache(api, DEPLOYMENTS, namespaces, labels=CLUSTER_LABEL),
            Cache(api, REPLICA_SETS, namespaces, labels=CLUSTER_LABEL),
            Cache(api, PODS, namespaces, labels=CLUSTER_LABEL, index=cluster_of),
        )
        self.caches: Sequence[Cache[Any]] = (
            self._groups,
            self._autoscalers,
            self._hpas,
            *vars(self._children).values(),
        )

    def is_gone(self) -> bool:
        current = self._groups.get(self._group.key)
        return current is None or current.uid != self._group.uid or current.deleting

    def rival(self) -> str:
        group = self._group
        for autoscaler in self._autoscalers:
            if autoscaler.group_key == group.key and not autoscaler.spec.recommends_only:
                return f"{AUTOSCALERS.kind} {autoscaler.name}"
        through_cluster = governing_hpa(self._hpas, CLUSTERS.kind, group.spec.cluster) if group.is_default else ""
        return governing_hpa(self._hpas, WORKER_GROUPS.kind, group.name) or through_cluster

    def notify(self, event: Event) -> None:
        self._around.recorder.post(WORKER_GROUPS, self._group, event)

    def observe(self, snapshot: Snapshot | None, now: float) -> Observation:
        group = self._group = self._groups.get(self._group.key) or self._group
        members, worker = self._children.roster(group, None, snapshot, now).members, group.spec.worker
        return Observation(worker.replicas, members, read_pod_spec("spec.worker.spec", worker.spec), group.is_default)

    async def resize(self, replicas: int) -> None:
        change = {"metadata": {"annotations": {WISH_ANNOTATION: None}}, "spec": {"worker": {"replicas": replicas}}}
        await self._groups.patch(self._group, change, if_unchanged=True)

    async def shrink(self, wish: Wish, monitor: Monitor, expect: Callable[[int], None]) -> Sequence[Wait]:
        group, now, settings = self._group, time.time(), self._around.settings
        for replicas in range(wish.size, group.spec.worker.replicas):
            expect(replicas)
        wanted = None
        if wish.size < group.spec.worker.replicas:
            wanted = PublishedWish(
                **vars(wish),
                until=instant(now + WISH_LIFETIME),
                drain_timeout=settings.drain_timeout,
                fallback=settings.fallback,
            )
        standing = PublishedWish.standing_on(group, now + WISH_LIFETIME / 2)
        current = standing and wanted and replace(standing, until=wanted.until) == wanted
        if not current and (wanted or WISH_ANNOTATION in group.metadata.annotations):
            annotations = {WISH_ANNOTATION: wanted.annotation() if wanted else None}
            await self._groups.patch(group, {"metadata": {"annotations": annotations}})
        return ()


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
