"""A larger pod: the user's spec, with its memory request, its limit and Dask's own limit raised by one factor."""

import math
import re
from contextlib import suppress

import msgspec

from dask_autoscaler.model.command import find_command
from dask_autoscaler.model.declared_shape import shape_from_spec, worker_memory
from dask_autoscaler.model.objects import Deployment, Json, Pod, ResourceRequirements
from dask_autoscaler.model.pod_resources import with_default_memory
from dask_autoscaler.model.text import format_memory
from dask_autoscaler.model.units import parse_quantity
from dask_operator.manifests.pods import container_named
from dask_operator.resources.common import read_pod_spec

# On a larger pod and its Deployment: the bytes of its worker's container.
RAISED_MEMORY = "autoscaler.dask.org/memory"
# On the Deployment: the LimitRange's defaults from which it was raised, since its own pod does not show them.
DEFAULT_MEMORY = "autoscaler.dask.org/default-memory"
NO_DEFAULTS = ResourceRequirements()

_FLAG = "--memory-limit"
# Dask's limit within one word: a `--flag=value`, a shell script, or the JSON of `dask spec`.
# The search for a closing bracket is bounded, or each unclosed one would be followed to the end of the text.
_LIMIT_IN_TEXT = re.compile(
    r"""(?P<name>--memory-limit(?:=|(?:\s|\\\n)+)|\\?"memory_limit\\?"\s*:\s*)"""
    r"""(?P<value>\\?"[^"]*"|'[^']*'|\$\(\([^\n]{0,500}?\)\)|\$\([^)]{0,500}+\)|\$\{[^}]{0,500}+\}"""
    r"""|(?<==)[0-9.]+ \w+$|[^\s,;&|}]+)"""
)
# These values follow the container's limit by themselves, or turn Dask's limit off.
_FOLLOWS_CONTAINER = re.compile(r"auto|none|null|0|0?\.[0-9]+|1\.0*", re.IGNORECASE)


def raised_memory(child: Deployment | Pod) -> int:
    """0 for an ordinary pod."""
    stored = child.metadata.annotations.get(RAISED_MEMORY, "")
    return int(stored) if re.fullmatch("[0-9]{1,19}", stored) else 0


def larger_pod_stamps(memory: int, defaults: ResourceRequirements) -> dict[str, str]:
    stamps = {RAISED_MEMORY: str(memory)}
    if defaults != NO_DEFAULTS:
        stamps[DEFAULT_MEMORY] = msgspec.json.encode(defaults).decode()
    return stamps


def stored_defaults(deployment: Deployment) -> ResourceRequirements:
    try:
        return msgspec.json.decode(deployment.metadata.annotations.get(DEFAULT_MEMORY, "{}"), type=ResourceRequirements)
    except (msgspec.DecodeError, RecursionError):
        return NO_DEFAULTS


def raise_memory(pod: Json, memory: int, defaults: ResourceRequirements = NO_DEFAULTS) -> None:
    """Gives the worker's container `memory` bytes. `defaults` are what a LimitRange would give it if left alone."""
    spec = with_default_memory(read_pod_spec("spec.worker.spec", pod), defaults)
    ordinary, worker = worker_memory(spec) or memory, find_command(spec, "worker").container
    container = container_named(pod, worker.name)
    for section, quantities in (("requests", worker.resources.requests), ("limits", worker.resources.limits)):
        if quantities:
            container.setdefault("resources", {})[section] = dict(quantities)
        _raise_quantity(container, section, factor=memory / ordinary)
        _raise_quantity(pod, section, increase=memory - ordinary)  # pod-level resources cover other containers too
    dask_limit = (shape_from_spec(spec).memory or 0) * memory // ordinary

    def raised(value: str) -> str:
        return value if _FOLLOWS_CONTAINER.fullmatch(value.strip("\\\"'")) else str(dask_limit)

    def with_raised_limit(text: str) -> str:
        return _LIMIT_IN_TEXT.sub(lambda match: match["name"] + raised(match["value"]), text)

    previous = ""
    for words in (container.get("command") or [], container.get("args") or []):
        for index, word in enumerate(words):
            words[index], previous = raised(word) if previous == _FLAG else with_raised_limit(word), word
    for variable in container.get("env", ()):
        if "value" in variable:
            variable["value"] = with_raised_limit(variable["value"])


def _raise_quantity(holder: Json, section: str, factor: float = 1, increase: int = 0) -> None:
    with suppress(KeyError, TypeError, ValueError):
        amounts = holder["resources"][section]
        amounts["memory"] = format_memory(math.floor(parse_quantity(amounts["memory"]) * factor + 0.5) + increase)
