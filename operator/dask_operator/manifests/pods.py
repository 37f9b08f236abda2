"""Turns a user's pod spec into a valid one, and wraps it in a Deployment."""

import copy
import json
from collections.abc import Mapping

from dask_autoscaler.model.objects import Json
from dask_operator.manifests.old_commands import rewrite_old_commands

SCHEDULER_ADDRESS = "DASK_SCHEDULER_ADDRESS"
WORKER_NAME = "DASK_WORKER_NAME"


def prepare_pod(spec: Json, restart_policy: str, env: Mapping[str, str]) -> Json:
    """A copy of `spec` with today's Dask commands, and with `env` appended in each container.

    The user's own variables win, and become strings.
    """
    pod = copy.deepcopy(spec) | {"restartPolicy": restart_policy}
    for container in (*pod.get("initContainers", ()), *pod["containers"]):
        rewrite_old_commands(container)
        own = container.get("env", [])
        for variable in own:
            if not isinstance(variable.get("value", ""), str):
                variable["value"] = json.dumps(variable["value"])
        names = {variable["name"] for variable in own}
        if variables := own + [{"name": name, "value": value} for name, value in env.items() if name not in names]:
            container["env"] = variables
    return pod


def container_named(pod: Json, name: str) -> Json:
    containers: list[Json] = pod["containers"]
    return next(container for container in containers if container.get("name", "") == name)


def single_pod_deployment(metadata: Json, selector: Mapping[str, str], template: Json) -> Json:
    # Recreate: a second scheduler must never serve beside the first, and a worker's name cannot be used twice.
    spec = {"replicas": 1, "strategy": {"type": "Recreate"}, "selector": {"matchLabels": selector}}
    return {"metadata": metadata, "spec": spec | {"template": template}}
