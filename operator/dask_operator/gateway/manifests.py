"""Turns a cluster's Gateway configuration into a DaskCluster, and into the objects that the DaskCluster owns."""

import math
import uuid
from collections.abc import Iterator
from typing import Any

import msgspec
from dask_gateway_server.backends.kubernetes.backend import KubeClusterConfig
from dask_gateway_server.backends.kubernetes.controller import KubeController
from dask_gateway_server.backends.kubernetes.utils import merge_json_objects
from dask_gateway_server.traitlets import MemoryLimit
from traitlets import Dict, Float, Integer

from dask_autoscaler.kube.objects import Json, Key
from dask_autoscaler.settings import InvalidSetting, read_bytes
from dask_operator.gateway.limits import Allowance, Amount, Grant
from dask_operator.gateway.record import RECORD, USER_LABEL, OwnFields, Record, user_label
from dask_operator.manifests.scheduler import scheduler_key
from dask_operator.resources.autoscaler import AUTOSCALERS, AutoscalerSpec
from dask_operator.resources.cluster import CLUSTERS, ClusterSpec
from dask_operator.resources.common import API_VERSION
from dask_operator.resources.workergroup import WORKER_GROUPS, WorkerSpec

_COMM_PORT, _DASHBOARD_PORT = 8786, 8787
# Gateway's scheduler preload served this port, and nothing does now.
_PRELOAD_PORT = (8788, "api")


class ClusterConfig(KubeClusterConfig):
    """Our settings. They are written as `c.KubeClusterConfig.NAME`, and an option handler can set them for a user."""

    user_max_clusters = Integer(None, min=0, allow_none=True, config=True, help="The most clusters for one user.")
    user_max_cores = Float(None, min=0, allow_none=True, config=True, help="The most cores, across a user's clusters.")
    user_max_memory = MemoryLimit(None, min=0, allow_none=True, config=True, help="The most memory, across those.")
    dask_autoscaler: Any = Dict(config=True, help="Our own fields, under `cluster`, `autoscaler` and `groups`.")


def new_record(username: str, options: Json, config: ClusterConfig) -> Record:
    try:
        own_fields = msgspec.convert(config.dask_autoscaler, OwnFields)
    except msgspec.ValidationError as error:
        raise InvalidSetting("dask_autoscaler", str(error)) from None
    workers = [own_fields.cluster.get("worker", {}), *(group.worker for group in own_fields.groups.values())]
    largest = max(read_bytes("maxMemory", worker.get("maxMemory")) or 0 for worker in workers)
    ratio = config.worker_memory_limit / config.worker_memory if config.worker_memory else 1
    allowance = Allowance(
        scheduler=Amount(round(config.scheduler_cores * 1000), config.scheduler_memory),
        worker=Amount(round(config.worker_cores * 1000), config.worker_memory),
        largest_worker_memory=math.ceil(largest / (ratio or 1)),
        cluster_memory=config.cluster_max_memory,
        user_clusters=config.user_max_clusters,
        user_millicores=None if config.user_max_cores is None else round(config.user_max_cores * 1000),
        user_memory=config.user_max_memory,
    )
    return Record(
        username=username,
        options=options,
        own_fields=own_fields,
        allowance=allowance,
        max_workers=config.cluster_max_workers,
        memory_limit_ratio=ratio,
        reserved=allowance.scheduler,
    )


class Manifests(KubeController):
    """Gateway's controller is never run. It is only asked for its pods, Secrets and routes, as a site has set it up."""

    def make_service_name(self, cluster_name: str) -> str:
        return scheduler_key(Key("", cluster_name)).name

    def get_scheduler_command(self, namespace: str, cluster_name: str, config: ClusterConfig) -> list[str]:
        listening = ["--protocol", "tls", "--port", str(_COMM_PORT), "--dashboard-address", f":{_DASHBOARD_PORT}"]
        return [*config.scheduler_cmd, *listening]

    def cluster(self, record: Record, config: ClusterConfig, proxy_peers: list[Json]) -> Json:
        """Raises `InvalidSetting` if the site's fields would make it, or what it owns, invalid."""
        name = f"d{uuid.uuid4().hex[1:]}"  # as Gateway's own, but a Service's name must begin with a letter
        spec = {
            "scheduler": self._pod(name, config, is_worker=False)
            | {"tls": {"secretName": self.make_secret_name(name)}},
            "worker": self._pod(name, config, is_worker=True) | {"replicas": 0},
            "idleTimeout": math.ceil(config.idle_timeout),
            "onShutdown": "Delete",
        }
        if proxy_peers:
            ports = [{"port": _COMM_PORT}, {"port": _DASHBOARD_PORT}]
            spec["networkPolicy"] = {"ingress": [{"from": proxy_peers, "ports": ports}]}
        metadata = {
            "name": name,
            "namespace": config.namespace,
            "labels": self.get_labels(name) | {USER_LABEL: user_label(record.username)},
            "annotations": self.common_annotations | {RECORD: record.annotation()},
        }
        cluster = _manifest(CLUSTERS.kind, metadata, merge_json_objects(spec, record.own_fields.cluster))
        _check(cluster)
        return cluster

    def routes(self, cluster: Json) -> list[Json]:
        name, namespace = cluster["metadata"]["name"], cluster["metadata"]["namespace"]
        return [self.make_ingressroute(name, namespace), self.make_ingressroutetcp(name, namespace)]

    def secret(self, cluster: Json) -> Json:
        """One self-signed pair is the authority, the server and the client. The operator reads it under other keys."""
        secret: Json = self.make_secret(cluster["metadata"]["name"])
        certificate, key = secret["data"]["dask.crt"], secret["data"]["dask.pem"]
        secret["data"] |= {"ca.crt": certificate, "tls.crt": certificate, "tls.key": key}
        return secret

    def _pod(self, name: str, config: ClusterConfig, is_worker: bool) -> Json:
        pod = self.make_pod(config.namespace, name, config, is_worker)
        del pod["spec"]["restartPolicy"]
        container = pod["spec"]["containers"][0]
        for probe in ("readinessProbe", "livenessProbe", "startupProbe"):
            if container.get(probe, {}).get("httpGet", {}).get("port") in _PRELOAD_PORT:
                del container[probe]
        return {"metadata": {part: pod["metadata"][part] for part in ("labels", "annotations")}, "spec": pod["spec"]}


def groups_and_autoscalers(cluster: Json) -> Iterator[Json]:
    """Every group is autoscaled: `cluster.scale(n)` is a minimum and a maximum of n. All begin with none."""
    name, own_fields = cluster["metadata"]["name"], Record.of(cluster).own_fields
    settings = own_fields.autoscaler | {"cluster": name}
    no_pods = {"minimum": 0, "maximum": 0}
    yield _manifest(AUTOSCALERS.kind, {"name": name}, settings | no_pods)
    for place, (suffix, group) in enumerate(own_fields.groups.items(), 1):
        group_name, worker = f"{name}-{suffix}", merge_json_objects(cluster["spec"]["worker"], group.worker)
        yield _manifest(WORKER_GROUPS.kind, {"name": group_name}, {"cluster": name, "worker": worker | {"replicas": 0}})
        own = {"priority": settings.get("priority", 0) - place} | group.autoscaler | {"workerGroup": group_name}
        yield _manifest(AUTOSCALERS.kind, {"name": group_name}, settings | own | no_pods)


def autoscaler_bounds(name: str, record: Record, grant: Grant) -> dict[str, Json]:
    """By autoscaler. The user's maximum is for all groups together, and their minimum for the default one."""
    shared = {"maximum": record.maximum, "clusterMaximum": record.maximum}
    if grant.worker_memory is not None:
        shared["clusterMemory"] = int(grant.worker_memory * record.memory_limit_ratio)
    return {name: shared | {"minimum": record.minimum}} | {
        f"{name}-{each}": shared for each in record.own_fields.groups
    }


def owned_by(cluster: Json, child: Json) -> Json:
    """Kubernetes then deletes the child with the cluster, even while no Gateway server runs."""
    metadata = cluster["metadata"]
    owner = {"apiVersion": API_VERSION, "kind": CLUSTERS.kind, "name": metadata["name"], "uid": metadata["uid"]}
    return child | {"metadata": {"labels": metadata["labels"]} | child["metadata"] | {"ownerReferences": [owner]}}


def _manifest(kind: str, metadata: Json, spec: Json) -> Json:
    return {"apiVersion": API_VERSION, "kind": kind, "metadata": metadata, "spec": spec}


def _check(cluster: Json) -> None:
    """The operator would only report these in a status, which a Gateway's user never sees."""
    try:
        msgspec.convert(cluster["spec"], ClusterSpec).check_at("cluster")
        for member in groups_and_autoscalers(cluster):
            if member["kind"] == AUTOSCALERS.kind:
                msgspec.convert(member["spec"], AutoscalerSpec).sizing_policy()
            else:
                msgspec.convert(member["spec"]["worker"], WorkerSpec).policy_at("groups.worker")
    except msgspec.ValidationError as error:
        raise InvalidSetting("dask_autoscaler", str(error)) from None
