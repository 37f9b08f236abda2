"""The scheduler's Deployment and Service, and its ports, which a spec may leave unnamed, omit or move."""

import ast
import re
from dataclasses import dataclass

from dask_autoscaler.dask_command import Command, find_command
from dask_autoscaler.kube.objects import Json, Key, PodSpec
from dask_autoscaler.kube.resources import reference_to
from dask_autoscaler.kube.workloads import SPEC_HASH
from dask_operator.manifests.metadata import NO_ISTIO, child_metadata, digest, identity, inherit, template_metadata
from dask_operator.manifests.pods import container_named, prepare_pod, single_pod_deployment
from dask_operator.resources.cluster import CLUSTERS, Cluster, SchedulerSpec
from dask_operator.resources.common import ChildMetadata, read_pod_spec

_ROUTES_VARIABLE = "DASK_DISTRIBUTED__SCHEDULER__HTTP__ROUTES"
_API_ROUTE = "distributed.http.scheduler.api"
# Setting the variable replaces Dask's whole list.
_DEFAULT_ROUTES = [
    f"distributed.http.{route}"
    for route in ("scheduler.prometheus", "scheduler.info", "scheduler.json", "health", "proxy", "statics")
]


@dataclass(frozen=True)
class SchedulerAddress:
    """Where workers and runners find the scheduler: its Service."""

    scheme: str
    host: str
    port: int
    # The Service's target port. With some network plugins, a worker's connection shows this one in /proc/net/tcp.
    pod_port: int

    def __str__(self) -> str:
        return f"{self.scheme}://{self.host}:{self.port}"


def scheduler_key(cluster: Key) -> Key:
    return Key(cluster.namespace, f"{cluster.name}-scheduler")


def scheduler_pod_spec(scheduler: SchedulerSpec) -> PodSpec:
    return read_pod_spec("spec.scheduler.spec", scheduler.spec)


def scheduler_address(cluster: Key, scheduler: SchedulerSpec, pod: PodSpec | None = None) -> SchedulerAddress:
    """Pass `pod` for the address of a running scheduler whose pod differs from the spec."""
    pod = pod or scheduler_pod_spec(scheduler)
    listening = scheduler_ports(pod, scheduler.service)
    tls = scheduler.tls is not None or listening.tls
    # The pod's DNS search list completes the name, whatever the cluster's domain.
    host = f"{scheduler_key(cluster).name}.{cluster.namespace}.svc"
    return SchedulerAddress("tls" if tls else "tcp", host, comm_service_port(scheduler, pod), listening.comm)


def scheduler_hash(cluster: Cluster) -> str:
    scheduler = cluster.spec.scheduler
    return digest(scheduler.spec, *(["httpApi"] if scheduler.http_api else []))


def scheduler_metadata(cluster: Cluster) -> ChildMetadata:
    own = identity(cluster.name, "scheduler")
    return inherit(NO_ISTIO, cluster.metadata, cluster.spec.scheduler.metadata, own=own)


def scheduler_deployment(cluster: Cluster) -> Json:
    wanted = scheduler_metadata(cluster)
    return single_pod_deployment(
        _metadata(cluster, wanted, scheduler_hash(cluster)),
        identity(cluster.name, "scheduler"),
        {"metadata": template_metadata(wanted), "spec": _pod_manifest(cluster.spec.scheduler)},
    )


def trial_key(cluster: Key) -> Key:
    return Key(cluster.namespace, f"{cluster.name}-scheduler-trial")


def trial_pod(cluster: Cluster) -> Json:
    wanted = scheduler_metadata(cluster)
    wanted = ChildMetadata(wanted.labels | identity(cluster.name, "scheduler-trial"), wanted.annotations)
    metadata = _metadata(cluster, wanted, scheduler_hash(cluster)) | {"name": trial_key(cluster.key).name}
    return {"metadata": metadata, "spec": _pod_manifest(cluster.spec.scheduler) | {"terminationGracePeriodSeconds": 1}}


def _pod_manifest(scheduler: SchedulerSpec) -> Json:
    pod = prepare_pod(scheduler.spec, "Always", {})
    if scheduler.http_api:
        command = find_command(scheduler_pod_spec(scheduler), "scheduler")
        _turn_on_http_api(container_named(pod, command.container.name))
    return pod


def service_hash(cluster: Cluster) -> str:
    scheduler = cluster.spec.scheduler
    ports = scheduler_ports(scheduler_pod_spec(scheduler), scheduler.service)
    return digest(scheduler.service, ports.comm, ports.dashboard)


def service_metadata(cluster: Cluster) -> ChildMetadata:
    return inherit(cluster.metadata, cluster.spec.scheduler.metadata, own=identity(cluster.name, "scheduler"))


def scheduler_service(cluster: Cluster) -> Json:
    scheduler = cluster.spec.scheduler
    # The user's selector is ignored, because this Service must select the scheduler's pod.
    spec = scheduler.service | {
        "selector": identity(cluster.name, "scheduler"),
        "ports": service_ports(scheduler, scheduler_pod_spec(scheduler)),
    }
    return {"metadata": _metadata(cluster, service_metadata(cluster), service_hash(cluster)), "spec": spec}


def with_live_allocations(wanted: Json, live: Json) -> Json:
    """Keeps the node ports of renamed ports. Kubernetes itself keeps cluster IPs and the other node ports."""
    kind = wanted.get("type", "ClusterIP")
    if kind not in ("NodePort", "LoadBalancer"):
        return wanted
    claimed = {port.get("nodePort") for port in wanted["ports"]} | {None}
    names = {port["name"] for port in wanted["ports"]}
    of_renamed = {
        port["port"]: {"nodePort": port["nodePort"]}
        for port in live.get("ports", ())
        if port.get("name") not in names and port.get("nodePort") not in claimed
    }
    # A cloud provider's webhook may have set loadBalancerClass, which is immutable.
    kept = {key: live[key] for key in ("loadBalancerClass",) if key in live and kind == "LoadBalancer"}
    return kept | wanted | {"ports": [of_renamed.pop(port["port"], {}) | port for port in wanted["ports"]]}


def _metadata(cluster: Cluster, wanted: ChildMetadata, spec_hash: str) -> Json:
    name, owner = scheduler_key(cluster.key).name, reference_to(CLUSTERS, cluster)
    return child_metadata(name, cluster, owner, wanted, {SPEC_HASH: spec_hash})


def _turn_on_http_api(container: Json) -> None:
    env = container.setdefault("env", [])
    own = next((variable for variable in env if variable["name"] == _ROUTES_VARIABLE), None)
    if own is None:
        env.append({"name": _ROUTES_VARIABLE, "value": repr([*_DEFAULT_ROUTES, _API_ROUTE])})
        return
    try:
        routes = list(ast.literal_eval(own.get("value", "")[:10_000]))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return  # the value is not a literal list (it may come from a ConfigMap), so the user must add the route
    if _API_ROUTE not in routes:
        own["value"] = repr([*routes, _API_ROUTE])


COMM, DASHBOARD = "tcp-comm", "http-dashboard"
_DEFAULTS = {COMM: 8786, DASHBOARD: 8787}


@dataclass(frozen=True)
class SchedulerPorts:
    """The ports in the scheduler's pod. `service_ports` gives the Service's."""

    comm: int
    dashboard: int
    http_prefix: str
    tls: bool


def scheduler_ports(pod: PodSpec, service: Json) -> SchedulerPorts:
    command = find_command(pod, "scheduler")
    prefix = command.flags.get("--dashboard-prefix", "").strip("/")
    return SchedulerPorts(
        comm=command.number("--port") or _port_in(command, "--host") or _declared_port(COMM, pod, service),
        dashboard=_port_in(command, "--dashboard-address") or _declared_port(DASHBOARD, pod, service),
        http_prefix=f"/{prefix}" if prefix else "",
        tls=command.flags.get("--protocol", "").startswith("tls") or "--tls-cert" in command.flags,
    )


def service_ports(scheduler: SchedulerSpec, pod: PodSpec) -> list[Json]:
    """The user's ports, each with a name, and among them always one for Dask's own protocol."""
    listening = scheduler_ports(pod, scheduler.service)
    targets = {COMM: listening.comm, DASHBOARD: listening.dashboard}
    named_in_pod = _named_ports(pod)
    ports: list[Json] = [dict(port) for port in scheduler.service.get("ports", ())]
    ports = ports or [{"name": name, "port": number} for name, number in targets.items()]

    def container_port_of(port: Json) -> object:
        target = port.get("targetPort", port["port"])
        return (named_in_pod.get(target) or targets.get(target)) if isinstance(target, str) else target

    # Give Dask's port names to the user's unnamed ports that lead to them, and add the comm port if none does.
    for name, number in targets.items():
        if not any(port.get("name") == name for port in ports):
            match = next((port for port in ports if container_port_of(port) == number), None)
            if match is not None:
                match.setdefault("name", name)
            elif name == COMM and not any(port["port"] == number for port in ports):
                ports.append({"name": name, "port": number})
    # Name the other ports, and replace a targetPort that is missing or names no container port.
    for port in ports:
        port.setdefault("name", f"{port.get('protocol', 'TCP').lower()}-{port['port']}")
        target = port.get("targetPort")
        if target is None or (isinstance(target, str) and target not in named_in_pod):
            dask_port = targets.get(target or "") or targets.get(port["name"])
            port["targetPort"] = dask_port or target or port["port"]
    return ports


def comm_service_port(scheduler: SchedulerSpec, pod: PodSpec) -> int:
    """The Service port named tcp-comm, or else one that leads to the scheduler's comm port."""
    ports, listening = service_ports(scheduler, pod), scheduler_ports(pod, scheduler.service).comm
    names = {port.name for container in pod.containers for port in container.ports if port.container_port == listening}
    targets = {listening, *names}
    best = min(ports, key=lambda port: (port["name"] != COMM, port["targetPort"] not in targets))
    return int(best["port"])


def _port_in(command: Command, flag: str) -> int | None:
    """The port of `8787`, `:8787` or `host:8787`; of the first, where several are given."""
    address = command.flags.get(flag, "").partition(",")[0]
    match = re.fullmatch(r"(?:(?:\w+://)?(?:\[.*\]|[^:]*):)?([0-9]{1,5})", address)
    return int(match[1]) if match else None


def _declared_port(name: str, pod: PodSpec, service: Json) -> int:
    target = next((port.get("targetPort") for port in service.get("ports", ()) if port.get("name") == name), None)
    return target if isinstance(target, int) else _named_ports(pod).get(target or name, _DEFAULTS[name])


def _named_ports(pod: PodSpec) -> dict[str, int]:
    return {port.name: port.container_port for container in pod.containers for port in container.ports}
