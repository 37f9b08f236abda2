"""Reads a group's worker pods from its Deployments, one for each pod, by following ownerReferences. No I/O is done."""

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeVar

import msgspec
from msgspec.structs import replace

from dask_autoscaler.drain.causes import eviction_of, recorded_drain
from dask_autoscaler.kube.objects import Deployment, Key, Object, Pod, ReplicaSet, ResourceRequirements
from dask_autoscaler.kube.pod_resources import memory_added
from dask_autoscaler.kube.resources import T
from dask_autoscaler.nodes import Node, NodeState
from dask_autoscaler.pods import ORDINARY, WorkerPod
from dask_autoscaler.problems import find_problem
from dask_autoscaler.quota.costs import is_charged
from dask_autoscaler.quota.division import SetName

GROUP_LABEL = "dask.org/workergroup-name"
SPEC_HASH = "autoscaler.dask.org/spec-hash"
# On a larger pod and its Deployment: the bytes of its worker's container.
RAISED_MEMORY = "autoscaler.dask.org/memory"
# On the Deployment: the LimitRange's defaults from which it was raised, since its own pod does not show them.
DEFAULT_MEMORY = "autoscaler.dask.org/default-memory"
NO_DEFAULTS = ResourceRequirements()

T_co = TypeVar("T_co", bound=Object, covariant=True)


class Index(Protocol[T_co]):
    """The objects of one kind, as a `Cache` has them."""

    def get(self, key: Key) -> T_co | None: ...

    def under(self, value: Hashable) -> Sequence[T_co]:
        """Those whose controller has this UID. Pods are also listed under their cluster's key, and their node's."""


class Workloads(Protocol):
    """Deployments, their ReplicaSets and their pods."""

    @property
    def deployments(self) -> Index[Deployment]: ...

    @property
    def replica_sets(self) -> Index[ReplicaSet]: ...

    @property
    def pods(self) -> Index[Pod]: ...


class GroupPods(NamedTuple):
    """Fields of a `FleetView`."""

    pods: Sequence[WorkerPod]
    foreign: Mapping[str, Pod]
    finished: Sequence[Pod]


def controller_of(child: Object | None, owners: Index[T]) -> T | None:
    """By controller reference and UID. A matching name or label is never enough."""
    if child is None or (reference := child.controller) is None:
        return None
    owner = owners.get(Key(child.namespace, reference.name))
    return owner if owner and owner.uid == reference.uid else None


def pods_of(deployment: Deployment, replica_sets: Index[ReplicaSet], pods: Index[Pod]) -> list[Pod]:
    """Deployment -> ReplicaSet -> Pod, oldest first, without pods that have finished."""
    found = [pod for replica_set in replica_sets.under(deployment.uid) for pod in pods.under(replica_set.uid)]
    return sorted((pod for pod in found if not pod.finished), key=lambda pod: (pod.created, pod.name))


def deployments_of(group: Object, workloads: Workloads) -> dict[str, Deployment]:
    """By UID. A `WorkerPod` has its Deployment's UID."""
    return {
        deployment.uid: deployment for deployment in workloads.deployments.under(group.uid) if not deployment.deleting
    }


def read_pods(group: Object, cluster: Key, workloads: Workloads, spec_hash: str | None, now: float) -> GroupPods:
    """With `spec_hash` None, no pod is out of date."""
    pods, owned = [], set[str]()
    for deployment in deployments_of(group, workloads).values():
        objects = pods_of(deployment, workloads.replica_sets, workloads.pods)
        owned.update(pod.uid for pod in objects)
        pods += [_terminating(pod, deployment) for pod in objects if pod.deleting]
        live = sorted((pod for pod in objects if not pod.deleting), key=lambda pod: not pod.running)
        made_from = deployment.metadata.annotations.get(SPEC_HASH, spec_hash)
        pods.append(
            WorkerPod(
                uid=deployment.uid,
                deployment=deployment.name,
                created=deployment.created,
                objects=tuple(live),
                outdated=spec_hash is not None and made_from != spec_hash,
                drain=recorded_drain(deployment),
                problem=find_problem(deployment, live[0] if live else None, now),
                size=size_of(deployment),
            )
        )
    foreign: dict[str, Pod] = {}
    of_cluster = workloads.pods.under(cluster)
    for other in (pod for pod in of_cluster if pod.uid not in owned and not pod.finished):
        if other.metadata.labels.get(GROUP_LABEL) != group.name:
            foreign.update((ip, other) for ip in other.own_ips if ip not in foreign or foreign[ip].deleting)
        elif _outlives_its_deployment(other, workloads):
            pods.append(_terminating(other, None))
    return GroupPods(pods, foreign, [pod for pod in of_cluster if pod.finished])


def node_key(pod: Pod) -> Key | None:
    return Key("", pod.spec.node_name) if pod.spec.node_name else None


def node_state_of(pod: Pod, nodes: Index[Node]) -> NodeState:
    node = nodes.get(key) if (key := node_key(pod)) else None
    return node.state if node else NodeState()


def with_nodes(
    pods: Sequence[WorkerPod], nodes: Index[Node], all_pods: Index[Pod], preemptible: bool | None
) -> list[WorkerPod]:
    """Gives each pod its node's state. The group's `preemptible`, if that is set, overrides the nodes' labels."""

    def state_for(pod: Pod) -> NodeState:
        state, neighbours = node_state_of(pod, nodes), all_pods.under(node_key(pod))
        return state._replace(
            is_preemptible=state.is_preemptible if preemptible is None else preemptible,
            dask_pods=sum(not (each.deleting or each.finished) for each in neighbours),
        )

    one_for_each_node = {pod.node: pod.objects[0] for pod in pods if pod.objects}
    states = {node: state_for(pod) for node, pod in one_for_each_node.items()}
    return [replace(pod, node_state=states[pod.node]) if pod.objects else pod for pod in pods]


def _terminating(pod: Pod, deployment: Deployment | None) -> WorkerPod:
    name, uid = (deployment.name, deployment.uid) if deployment else ("", "")
    size = size_of(deployment or pod)
    return WorkerPod(pod.uid, name, pod.created, (pod,), drain=eviction_of(pod), vacates=uid, size=size)


def _outlives_its_deployment(pod: Pod, workloads: Workloads) -> bool:
    """Such a pod is tied to its group only by a label. That is safe enough, because the pod is terminating anyway."""
    if not pod.deleting or pod.controller is None:
        return False
    deployment = _deployment_of(pod, workloads)
    return deployment is None or deployment.deleting


def _deployment_of(pod: Pod, workloads: Workloads) -> Deployment | None:
    return controller_of(controller_of(pod, workloads.replica_sets), workloads.deployments)


def size_of(child: Deployment | Pod) -> int:
    stored = child.metadata.annotations.get(RAISED_MEMORY, "")
    return int(stored) if stored and re.fullmatch("[0-9]{1,19}", stored) else ORDINARY


def count_charged(pods: Iterable[Pod], workloads: Workloads, now: float) -> Counter[SetName]:
    """The worker pods that quotas count. They go by label, since a pod is charged after its Deployment has gone."""
    charged: Counter[SetName] = Counter()
    for pod in pods:
        if (group := pod.metadata.labels.get(GROUP_LABEL)) and is_charged(pod, now):
            charged[SetName(group, size_of(_deployment_of(pod, workloads) or pod))] += 1
    return charged


def read_default_memory(
    group: Object, scheduler: Deployment | None, workloads: Workloads, known: ResourceRequirements
) -> ResourceRequirements:
    """What the namespace's LimitRanges give a container that states no memory. `known` is the last answer.

    Pods show that, so we need no right to read LimitRanges. The group's newest ordinary pod is the best evidence.
    """

    def shown_by(deployment: Deployment) -> ResourceRequirements | None:
        pods = pods_of(deployment, workloads.replica_sets, workloads.pods)
        return memory_added(deployment.spec.template.spec, pods[-1].spec) if pods else None

    newest_first = sorted(
        deployments_of(group, workloads).values(), key=lambda deployment: deployment.created, reverse=True
    )
    for deployment in newest_first:
        if size_of(deployment) == ORDINARY and (shown := shown_by(deployment)):
            return shown
    for defaults in (known, *map(stored_defaults, newest_first)):
        if defaults != NO_DEFAULTS:
            return defaults
    return (scheduler and shown_by(scheduler)) or NO_DEFAULTS


def stored_defaults(deployment: Deployment) -> ResourceRequirements:
    try:
        return msgspec.json.decode(deployment.metadata.annotations.get(DEFAULT_MEMORY, "{}"), type=ResourceRequirements)
    except (msgspec.DecodeError, RecursionError):
        return NO_DEFAULTS
