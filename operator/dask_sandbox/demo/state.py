"""Reads the state of the demo's cluster from the API server."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Generic

import httpx
import msgspec

from dask_autoscaler.kube.objects import Object, Pod
from dask_autoscaler.kube.resources import EVENTS, PODS, REPLICA_SETS, Resource, T
from dask_autoscaler.placement import place_workers
from dask_autoscaler.scheduler.snapshot import Worker
from dask_operator.cli.status import GroupView, cluster_views
from dask_operator.manifests.metadata import COMPONENT_LABEL
from dask_operator.resources.autoscaler import AUTOSCALERS
from dask_operator.resources.cluster import CLUSTERS
from dask_operator.resources.workergroup import WORKER_GROUPS

NAMESPACE = "default"


class _Event(Object, frozen=True):
    message: str = ""
    source: dict[str, str] = {}


class _List(msgspec.Struct, Generic[T]):
    items: list[T]


@dataclass(frozen=True)
class Row:
    """One line of the demo's table."""

    worker: str
    pod: str
    deployment: str
    state: str


@dataclass(frozen=True)
class ClusterState:
    """Every field is empty until the cluster has a worker group."""

    # The scheduler pod's IP, once the cluster is ready.
    scheduler: str = ""
    group: GroupView | None = None
    rows: list[Row] = field(default_factory=list)
    events: list[str] = field(default_factory=list)

    @property
    def size(self) -> int:
        return self.group.replicas if self.group else 0


def read_state(kubernetes: httpx.Client, worker_addresses: Iterable[str]) -> ClusterState:
    def read(resource: Resource[T]) -> list[T]:
        reply = kubernetes.get(resource.path(NAMESPACE)).raise_for_status()
        return msgspec.json.decode(reply.content, type=_List[resource.model]).items  # type: ignore[name-defined]

    pods = read(PODS)
    workers = {pod.name: pod for pod in pods if pod.metadata.labels[COMPONENT_LABEL] == "worker"}
    clusters = cluster_views(read(CLUSTERS), read(WORKER_GROUPS), read(AUTOSCALERS), workers.values())
    if not clusters or not clusters[0].groups:
        return ClusterState()
    placement = place_workers(map(Worker, worker_addresses), workers.values())
    deployments = {each.uid: each.controller.name for each in read(REPLICA_SETS) if each.controller}

    def row(pod: Pod, state: str) -> Row:
        addresses = ", ".join(worker.address for worker in placement.workers_in(pod))
        return Row(addresses, pod.name, deployments.get(pod.controller.uid, "") if pod.controller else "", state)

    events = sorted(read(EVENTS.read_as(_Event)), key=lambda event: event.version)
    return ClusterState(
        scheduler=next((pod.ips[0] for pod in pods if pod.name not in workers and clusters[0].ready), ""),
        group=clusters[0].groups[0],
        rows=[row(workers[pod.name], pod.state) for pod in clusters[0].groups[0].pods],
        events=[event.message for event in events if event.source.get("component") == "dask-autoscaler"],
    )
