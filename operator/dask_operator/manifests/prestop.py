"""Adds the preStop hook and the grace period that let a worker be drained before it gets SIGTERM."""

import ast
import functools
import json
import math
import re
from collections.abc import Collection, Iterable
from importlib.resources import files

from dask_autoscaler.dask_command import Command
from dask_autoscaler.drain.causes import time_for_tasks
from dask_autoscaler.kube.objects import Json
from dask_autoscaler.scheduler.probing import RECIPIENT_SOURCE
from dask_operator.manifests.pods import container_named

# Marks a pod whose grace period we lengthened, so that we can shorten it again once its worker has left.
LONG_GRACE = "autoscaler.dask.org/long-grace"
USUAL_GRACE_PERIOD = 30


def add_hand_over(pod: Json, command: Command, ports: Collection[int], drain_timeout: float) -> bool:
    """`ports` are the scheduler's, at its Service and at its pod. Returns whether the grace period was lengthened."""
    container = container_named(pod, command.container.name)
    lifecycle = container.setdefault("lifecycle", {})
    own = lifecycle.get("preStop") or {}
    own_command = own.get("exec", {}).get("command", [])
    if own and not own_command:
        return False
    lengthened = "terminationGracePeriodSeconds" not in pod
    if lengthened:
        pod["terminationGracePeriodSeconds"] = math.ceil(drain_timeout) + USUAL_GRACE_PERIOD
        for probe in filter(None, (container.get("livenessProbe"), container.get("startupProbe"))):
            probe.setdefault("terminationGracePeriodSeconds", USUAL_GRACE_PERIOD)
    shares_address = pod.get("hostNetwork") or "--contact-address" in command.flags
    settings = {
        "seconds": time_for_tasks(pod["terminationGracePeriodSeconds"], 0),
        "name": command.flags.get("--name", "?") if shares_address else "",
        "tls": [command.flags.get(flag, "") for flag in ("--tls-ca-file", "--tls-cert", "--tls-key")],
        "ports": sorted(set(ports)),
    }
    # Everything is passed as arguments, so that the shell never interprets the user's text.
    lifecycle["preStop"] = {
        "exec": {"command": ["sh", "-c", _shell(ports), "sh", _script(), json.dumps(settings), *own_command]}
    }
    return lengthened


def _shell(ports: Iterable[int]) -> str:
    """Runs the user's own hook and then the script. That order matters, because the container exits with the worker.

    If the script cannot run or cannot reach the scheduler, the hook waits for the operator to retire the worker, which
    closes the pod's connection to the scheduler. In /proc/net/tcp the remote port, in hex, comes just before the state,
    and state 01 is ESTABLISHED.
    """
    connected = " ".join(f"-e ':{port:04X} 01 '" for port in sorted(set(ports)))
    wait = f"while grep -qs {connected} /proc/net/tcp /proc/net/tcp6; do sleep 0.5 || sleep 1; done"
    run = '"$(command -v python || echo python3)" -c "$script" "$settings"'
    return f'script=$1 settings=$2; shift 2; "$@"; {run} || {wait}'


@functools.cache
def _script() -> str:
    """prestop_script.py, with the text that it imports from us written in."""
    script = files(__package__).joinpath("prestop_script.py").read_text()
    assignment = f"RECIPIENT_SOURCE = {_minified(RECIPIENT_SOURCE)!r}"
    return _minified(re.sub(r"(?m)^from \S+ import RECIPIENT_SOURCE.*$", lambda _: assignment, script))


def _minified(source: str) -> str:
    """Every worker's Deployment, ReplicaSet and pod holds a copy of the script."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef) and ast.get_docstring(
            node
        ):
            del node.body[0]
    return re.sub(r"(?m)^( {4})+", lambda indent: " " * (len(indent[0]) // 4), ast.unparse(tree))
