"""Where a cluster's scheduler listens, read from a spec whose ports may be unnamed, missing or moved."""

import re
from dataclasses import dataclass

from dask_autoscaler.model.command import Command, find_command
from dask_autoscaler.model.objects import Json, PodSpec
from dask_operator.resources.cluster import SchedulerSpec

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
            port["targetPort"] = targets.get(target or "") or targets.get(port["name"]) or target or port["port"]
    return ports


def comm_service_port(scheduler: SchedulerSpec, pod: PodSpec) -> int:
    """The Service port named tcp-comm, or else one that leads to the scheduler's comm port."""
    ports, listening = service_ports(scheduler, pod), scheduler_ports(pod, scheduler.service).comm
    names = {port.name for each in pod.containers for port in each.ports if port.container_port == listening}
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
