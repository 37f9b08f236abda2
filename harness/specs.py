"""Parts of manifests, for pods that the sandbox runs as local processes."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from dask_autoscaler.kube.objects import Json

ROOT = Path(__file__).parents[1]
CHART = ROOT / "charts/dask-autoscaler"
IMAGE = "ghcr.io/dask/dask:latest"
MISSING_IMAGE = "registry.invalid/dask:none"
NAMED = ("--name", "$(DASK_WORKER_NAME)")
# No node has this label, so no process is started.
NOWHERE = {"nodeSelector": {"nowhere": "true"}}
BLOCKED_HANDLERS = "DASK_DISTRIBUTED__SCHEDULER__BLOCKED_HANDLERS"
ROUTES = "DASK_DISTRIBUTED__SCHEDULER__HTTP__ROUTES"
# Settings that lower the CPU use of an idle Dask process.
LOW_IDLE_CPU = {
    "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
    "DASK_DISTRIBUTED__ADMIN__TICK__INTERVAL": "500ms",
    "OPENBLAS_NUM_THREADS": "1",
}


def other_release(name: str) -> Path:
    """Where `make test` has put another release of a package."""
    path = Path(sys.prefix) / "others" / name
    assert path.is_dir(), f"{path} is missing: run the tests with `make test`"
    return path


def pod(
    name: str, args: Iterable[str], env: dict[str, str] | None = None, image: str = IMAGE, **container: object
) -> Json:
    variables = [{"name": key, "value": value} for key, value in (LOW_IDLE_CPU | (env or {})).items()]
    return {"containers": [{"name": name, "image": image, "args": list(args), "env": variables, **container}]}


def workers(
    replicas: int,
    *flags: str,
    name: Iterable[str] = NAMED,
    env: dict[str, str] | None = None,
    image: str = IMAGE,
    nanny: bool = False,
    pod_fields: Json | None = None,
    **settings: object,
) -> Json:
    args = ["dask", "worker", "--nthreads", "1", "--memory-limit", "1GB", "--no-dashboard", *name, *flags]
    spec = pod("worker", args + ([] if nanny else ["--no-nanny"]), env, image)
    return {"replicas": replicas, "spec": spec | (pod_fields or {}), **settings}


def scheduler(
    *flags: str,
    env: dict[str, str] | None = None,
    image: str = IMAGE,
    pod_fields: Json | None = None,
    **settings: object,
) -> Json:
    ports = [{"name": "tcp-comm", "containerPort": 8786}, {"name": "http-dashboard", "containerPort": 8787}]
    spec = pod("scheduler", ["dask", "scheduler", "--no-dashboard", *flags], env, image, ports=ports)
    return {"spec": spec | (pod_fields or {}), **settings}


def unplaced_workers(replicas: int, **settings: Any) -> Json:
    return workers(replicas, pod_fields=NOWHERE, **settings)


def unplaced_scheduler(**settings: Any) -> Json:
    return scheduler(pod_fields=NOWHERE, **settings)


def proxied_scheduler(mode: Path) -> Json:
    """A scheduler that the operator reaches through scheduler_proxy.py, which obeys `mode`. Others use port 8785."""
    mode.write_text("")
    # The shell arithmetic hides the real ports from the operator, which therefore calls the default ones.
    real = pod("scheduler", ["sh", "-c", "exec dask scheduler --port $((8785)) --dashboard-address :$((8788))"])
    proxy = pod("proxy", ["python", str(ROOT / "harness/scheduler_proxy.py"), "8786", "8785", str(mode)])
    ports = [{"name": "tcp-comm", "port": 8786}, {"name": "direct", "port": 8785}]
    return {"spec": {"containers": real["containers"] + proxy["containers"]}, "service": {"ports": ports}}


def sleeper(name: str) -> Json:
    """A pod that runs, but neither listens nor connects."""
    return pod(name, ["sleep", "600"])


def env_of(manifest: Json) -> dict[str, str | None]:
    """The first container's environment, from a pod or a Deployment."""
    spec = manifest["spec"].get("template", manifest)["spec"]
    return {each["name"]: each.get("value") for each in spec["containers"][0].get("env", ())}
