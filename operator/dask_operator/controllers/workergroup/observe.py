"""Reads a group's worker pods from the caches: its Deployments, and their pods by ownerReference."""

from dask_autoscaler.kube.cache import controller_of
from dask_autoscaler.model.fleet import FleetView
from dask_autoscaler.model.memory import MemoryPolicy
from dask_autoscaler.model.objects import Deployment, Pod, ResourceRequirements
from dask_autoscaler.model.pod_resources import memory_added, with_default_memory
from dask_autoscaler.model.problems import find_problem
from dask_autoscaler.model.shape import Shape
from dask_autoscaler.model.worker_pod import WorkerPod
from dask_autoscaler.retirement.causes import recorded_drain
from dask_autoscaler.retirement.causes.eviction import EVICTION
from dask_operator.controllers.shared.children import Workloads
from dask_operator.manifests.metadata import GROUP_LABEL, SPEC_HASH, digest
from dask_operator.manifests.scheduler import scheduler_key
from dask_operator.manifests.workers import NO_DEFAULTS, raised_memory, stored_defaults
from dask_operator.resources.workergroup import WorkerGroup, WorkerPolicy


def deployments_of(group: WorkerGroup, workloads: Workloads) -> dict[str, Deployment]:
    """By UID. A `WorkerPod` has its Deployment's UID."""
    return {each.uid: each for each in workloads.deployments.under(group.uid) if not each.deleting}


def observe_group(
    group: WorkerGroup,
    policy: WorkerPolicy,
    spec_hash: str | None,
    workloads: Workloads,
    now: float,
    known_defaults: ResourceRequirements = NO_DEFAULTS,
) -> FleetView:
    """With `spec_hash` None, no pod is out of date. `known_defaults` is the last view's `default_memory`."""
    pods, owned = [], set[str]()
    for deployment in deployments_of(group, workloads).values():
        objects = workloads.pods_of(deployment)
        owned.update(each.uid for each in objects)
        pods += [_terminating(each, deployment) for each in objects if each.deleting]
        live = sorted((each for each in objects if not each.deleting), key=lambda each: not each.running)
        stamp = deployment.metadata.annotations.get(SPEC_HASH, spec_hash)
        pods.append(
            WorkerPod(
                uid=deployment.uid,
                deployment=deployment.name,
                created=deployment.created,
                objects=tuple(live),
                outdated=spec_hash is not None and stamp != spec_hash,
                drain=recorded_drain(deployment),
                problem=find_problem(deployment, live[0] if live else None, now),
                memory=raised_memory(deployment),
            )
        )
    foreign: dict[str, Pod] = {}
    of_cluster = list(workloads.pods.under(group.cluster_key))
    for other in of_cluster:
        if other.uid in owned or other.finished:
            continue
        if other.metadata.labels.get(GROUP_LABEL) != group.name:
            foreign.update((ip, other) for ip in other.own_ips if ip not in foreign or foreign[ip].deleting)
        elif _outlives_its_deployment(other, workloads):
            pods.append(_terminating(other, None))
    defaults = _default_memory(group, workloads, known_defaults)
    return FleetView(
        replicas=group.spec.worker.replicas,
        count_is_ours=group.metadata.count_is_ours,
        pod_spec=with_default_memory(policy.pod, defaults),
        pods=pods,
        foreign=foreign,
        is_default=group.is_default,
        max_surge=policy.max_surge,
        max_unavailable=policy.max_unavailable,
        preemptible=group.spec.worker.preemptible,
        paused_timeout=policy.paused_timeout,
        stored_startup=group.status.startup_seconds,
        stored_shape=stored_shape(group),
        finished=[each for each in of_cluster if each.finished],
        memory=MemoryPolicy(policy.max_memory, policy.pending_timeout),
        default_memory=defaults,
    )


def _default_memory(group: WorkerGroup, workloads: Workloads, known: ResourceRequirements) -> ResourceRequirements:
    """What the namespace's LimitRanges give a container that states no memory.

    Pods show that, so we need no right to read LimitRanges. The group's newest ordinary pod is the best evidence.
    """
    deployments = sorted(deployments_of(group, workloads).values(), key=lambda each: each.created, reverse=True)
    for deployment in deployments:
        if not raised_memory(deployment) and (pods := workloads.pods_of(deployment)):
            return memory_added(deployment.spec.template.spec, pods[-1].spec)
    for defaults in (known, *map(stored_defaults, deployments)):
        if defaults != NO_DEFAULTS:
            return defaults
    scheduler = workloads.deployments.get(scheduler_key(group.cluster_key))
    if scheduler and (pods := workloads.pods_of(scheduler)):
        return memory_added(scheduler.spec.template.spec, pods[-1].spec)
    return NO_DEFAULTS


def stored_shape(group: WorkerGroup) -> Shape | None:
    seen = group.status.shape
    if seen is None or seen.spec_hash != digest(group.spec.worker.spec):
        return None
    return Shape(max(seen.processes, 1), seen.threads, seen.memory, seen.resources)


def _terminating(pod: Pod, deployment: Deployment | None) -> WorkerPod:
    name, uid = (deployment.name, deployment.uid) if deployment else ("", "")
    memory = raised_memory(deployment or pod)
    return WorkerPod(pod.uid, name, pod.created, (pod,), drain=EVICTION.drain_of(pod), vacates=uid, memory=memory)


def _outlives_its_deployment(pod: Pod, workloads: Workloads) -> bool:
    """Such a pod is tied to its group only by a label. That is safe enough, because the pod is terminating anyway."""
    if not pod.deleting or pod.controller is None:
        return False
    deployment = controller_of(controller_of(pod, workloads.replica_sets), workloads.deployments)
    return deployment is None or deployment.deleting
