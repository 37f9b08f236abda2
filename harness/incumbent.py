"""The real dask-kubernetes, which `make` installs beside the project's own packages."""

import os
import sys
from pathlib import Path

from dask_autoscaler.kube.objects import Json
from dask_sandbox.network import pod_environment
from harness.space import Space
from harness.specs import other_release

RELEASE = "dask-kubernetes-2026.3.0"
COMMAND = [sys.executable, "-m", "kopf", "run", "-m", "dask_kubernetes.operator.controller", "--all-namespaces"]


def environment(space: Space) -> dict[str, str]:
    """The environment for running dask-kubernetes, which needs the pod network to resolve Service names."""
    env = pod_environment(space.sandbox.directory, f"{space.sandbox.network}.255.1", space.name)
    path = os.pathsep.join([env["PYTHONPATH"], str(other_release(RELEASE))])
    return env | {"PYTHONPATH": path, "KUBECONFIG": str(space.sandbox.kubeconfig)}


def crds() -> Path:
    return other_release(RELEASE) / "dask_kubernetes/operator/deployment/helm/dask-kubernetes-operator/crds"


def service(cluster: str) -> Json:
    """A complete spec for the scheduler's Service, because dask-kubernetes supplies no defaults."""
    ports = [{"name": "tcp-comm", "port": 8786}, {"name": "http-dashboard", "port": 8787}]
    return {
        "type": "ClusterIP",
        "selector": {"dask.org/cluster-name": cluster, "dask.org/component": "scheduler"},
        "ports": ports,
    }
