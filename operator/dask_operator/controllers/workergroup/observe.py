"""Reads from the caches what a group's reconcile needs: who sizes the group, how it drains, and its pods."""

from collections.abc import Iterator, Mapping
from contextlib import suppress

from msgspec.structs import replace

from dask_autoscaler.dask_command import find_command
from dask_autoscaler.kube.objects import Key, PodSpec, ResourceRequirements
from dask_autoscaler.kube.pod_resources import with_default_memory
from dask_autoscaler.kube.workloads import NO_DEFAULTS, read_default_memory, read_pods
from dask_autoscaler.observed import Autoscaling, FleetView, GroupConfig, Sibling
from dask_autoscaler.settings import InvalidSetting, SizingPolicy
from dask_autoscaler.sizing.shape import Shape, shape_from_spec
from dask_operator.controllers.shared.base import Context
from dask_operator.controllers.shared.children import WorkloadCaches
from dask_operator.controllers.shared.conditions import NotAccepted
from dask_operator.controllers.shared.membership import (
    active_autoscalers,
    check_cluster_unchanged,
    find_cluster,
    hpa_on_group,
)
from dask_operator.controllers.workergroup.counts import PublishedTarget
from dask_operator.manifests.metadata import digest
from dask_operator.manifests.scheduler import scheduler_key
from dask_operator.resources.autoscaler import Autoscaler
from dask_operator.resources.cluster import Cluster
from dask_operator.resources.workergroup import WorkerGroup, WorkerPolicy

WORKLOAD_LABEL = "autoscaler.dask.org/workload"
_SHAPING_FLAGS = ("--nthreads", "--nworkers", "--memory-limit", "--resources")


class GroupShapes:
    """The shape of each group's pods. Every reconcile needs its siblings', so a spec is parsed only when it changes."""

    def __init__(self) -> None:
        self._known: dict[Key, tuple[object, Shape | None]] = {}

    def of(self, group: WorkerGroup) -> Shape | None:
        """None if the group's spec is invalid."""
        version = group.uid, group.metadata.generation, group.status.shape
        if group.key not in self._known or self._known[group.key][0] != version:
            self._known[group.key] = version, _shape_of(group)
        return self._known[group.key][1]

    def forget(self, group: Key) -> None:
        self._known.pop(group, None)


def group_config(
    context: Context, cluster: Cluster, group: WorkerGroup, policy: WorkerPolicy, shapes: GroupShapes
) -> tuple[GroupConfig, Autoscaler | None]:
    if group.deleting:
        # With the LIFO fallback, the deletion finishes even if the scheduler never answers.
        return GroupConfig(group.name, replace(policy.drain, lifo=True)), None
    active = active_autoscalers(context.autoscalers, cluster)
    autoscaler, autoscaling = None, None
    if (own := active.pop(group.key, None)) and (own[1].recommends_only or not hpa_on_group(context.hpas, group)):
        autoscaler, sizing = own
        autoscaling = Autoscaling(autoscaler.uid, sizing, list(_siblings(context, cluster, active, shapes)))
        if not sizing.recommends_only:
            return GroupConfig(group.name, autoscaler.spec.drain_policy(policy.drain), autoscaling), autoscaler
    if published := PublishedTarget.valid_at(group, context.clock()):
        drain = published.drain_policy(policy.drain)
        return GroupConfig(group.name, drain, autoscaling, published.target), autoscaler
    return GroupConfig(group.name, policy.drain, autoscaling), autoscaler


def _siblings(
    context: Context, cluster: Cluster, active: Mapping[Key, tuple[Autoscaler, SizingPolicy]], shapes: GroupShapes
) -> Iterator[Sibling]:
    for key, (_, sizing) in active.items():
        group = context.groups.get(key)
        if group is None or group.deleting or group.cluster_key != cluster.key:
            continue
        if not (sizing.recommends_only or hpa_on_group(context.hpas, group)):
            with suppress(NotAccepted):  # a group that is refused runs nothing new
                cluster_of_group(context, group)
                if shape := shapes.of(group):
                    yield Sibling(group.name, sizing, shape, group.is_default)


def cluster_of_group(context: Context, group: WorkerGroup) -> Cluster:
    """Raises `NotAccepted` unless the group may work for the cluster that it names."""
    check_cluster_unchanged(group)
    return find_cluster(context.clusters, group)


def _shape_of(group: WorkerGroup) -> Shape | None:
    try:
        pod = group.policy().pod
    except InvalidSetting:
        return None
    return _stored_shape(group) or shape_from_spec(pod)


def observe_group(
    group: WorkerGroup,
    policy: WorkerPolicy,
    spec_hash: str | None,
    workloads: WorkloadCaches,
    now: float,
    known_defaults: ResourceRequirements = NO_DEFAULTS,
) -> FleetView:
    """With `spec_hash` None, no pod is out of date. `known_defaults` is the last view's `default_memory`."""
    pods, foreign, finished = read_pods(group, group.cluster_key, workloads, spec_hash, now)
    scheduler = workloads.deployments.get(scheduler_key(group.cluster_key))
    defaults = read_default_memory(group, scheduler, workloads, known_defaults)
    return FleetView(
        replicas=group.spec.worker.replicas,
        count_is_ours=group.metadata.count_is_ours,
        pod_spec=with_default_memory(policy.pod, defaults),
        pods=pods,
        foreign=foreign,
        is_default=group.is_default,
        max_surge=policy.max_surge,
        max_unavailable=policy.max_unavailable,
        max_unavailable_is_set=group.spec.worker.max_unavailable is not None,
        paused_timeout=policy.paused_timeout,
        stored_startup=group.status.startup_seconds,
        stored_shape=_stored_shape(group),
        finished=finished,
        max_memory=policy.max_memory,
        default_memory=defaults,
    )


def _stored_shape(group: WorkerGroup) -> Shape | None:
    seen = group.status.shape
    if seen is None or seen.spec_hash != digest(group.spec.worker.spec):
        return None
    return Shape(max(seen.processes, 1), seen.threads, seen.memory, seen.resources)


def workload_key_of(cluster: Cluster, group: WorkerGroup, pod: PodSpec) -> str:
    """Groups with one key learn from each other's runs. Empty if the group neither learns nor teaches.

    Names and image tags differ from run to run, so neither counts.
    """
    worker = group.spec.worker
    if not worker.use_history:
        return ""
    if workload := (cluster.metadata.labels | group.metadata.labels).get(WORKLOAD_LABEL):
        return digest(workload, group.name.removeprefix(cluster.name))
    command = find_command(pod, "worker")
    # A colon before the last slash is a registry's port.
    registry, slash, name = command.container.image.partition("@")[0].rpartition("/")
    repository = registry + slash + name.partition(":")[0]
    flags = [command.flags.get(flag) for flag in _SHAPING_FLAGS]
    return digest(repository, command.container.resources, flags, worker.spec.get("nodeSelector"))
