"""The sandbox's pod network."""

import json
import os
import socket
import sys
from collections.abc import Iterable
from pathlib import Path

from dask_autoscaler.kube.objects import Json, Untyped


def pod_address(network: str, number: int) -> str:
    return f"{network}.{number // 250}.{number % 250 + 2}"


def pod_environment(sandbox: Path, ip: str, namespace: str) -> dict[str, str]:
    """What a process needs to be on the pod network, and to find the programs in our Python environment."""
    return {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)]),
        "PYTHONPATH": str(Path(__file__).parent),
        "SANDBOX_POD_IP": ip,
        "SANDBOX_SERVICES": str(sandbox / "services"),
        "SANDBOX_NAMESPACE": namespace,
    }


def publish_service(sandbox: Path, service: Untyped, pods: Iterable[Untyped]) -> None:
    """Write the file through which `sitecustomize` resolves the Service's name to one of its running pods."""
    record = sandbox / "services" / f"{service.name}.{service.namespace}"
    selector = service.spec.get("selector")
    serving = (pod for pod in pods if pod.status.get("phase") == "Running" and not pod.deleting)
    pod = next((pod for pod in serving if selector and selector.items() <= pod.metadata.labels.items()), None)
    if pod is None:
        record.unlink(missing_ok=True)
        return
    ports = {port["port"]: port_number(pod.spec, port["targetPort"]) for port in service.spec.get("ports", ())}
    endpoint = json.dumps({"ip": pod.status["podIP"], "ports": ports})
    if record.exists() and record.read_text() == endpoint:
        return
    record.parent.mkdir(exist_ok=True)
    draft = record.with_name(f"{record.name}.new")
    draft.write_text(endpoint)
    draft.replace(record)


def port_number(pod: Json, port: int | str) -> int:
    ports = (each for container in pod["containers"] for each in container.get("ports", ()))
    named = {each.get("name"): each["containerPort"] for each in ports}
    return port if isinstance(port, int) else int(named.get(port, 0))


def connections_of(ip: str) -> str:
    """/proc/net/tcp as a pod with a network namespace of its own would see it."""
    local = f"{int.from_bytes(socket.inet_aton(ip), sys.byteorder):08X}:"
    lines = Path("/proc/net/tcp").read_text().splitlines(keepends=True)
    return "".join(line for line in lines if line.split()[1].startswith(local))
