"""What one pod of a group offers: predicted from its spec until a worker has joined, and then as that reports."""

import ast
import base64
import dataclasses
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from dask_autoscaler.dask_command import Command, find_command
from dask_autoscaler.kube.objects import PodSpec
from dask_autoscaler.scheduler.snapshot import Worker
from dask_autoscaler.units import parse_bytes, parse_quantity

# The fraction of a worker's memory that results may fill. By default Dask spills when its process reaches 0.7.
COMFORTABLE = 0.6
_RESOURCES_SETTING = ["distributed", "worker", "resources"]
_CONFIG_FOLDER = re.compile(r"/(etc|\.config)/dask(/|$)")
_ACCELERATOR = re.compile(r"[^/]*/(gpu|tpu|mig-.*|neuron.*)")
# Matching begins only at the start of a name, or a long word with no `=` would be read once for each of its letters.
_RESOURCE_AMOUNT = re.compile(r"""(?<![^\s,="'])([^\s,="']+)=([^\s,="']+)""")
# No node has more, and `--nworkers auto` searches for the divisors of this number.
_MOST_CORES = 2**16
_UNREADABLE = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)


class ShapeOverride(Struct, frozen=True):
    """The parts of a shape that the user has set. They override what is detected."""

    processes: int | None = None
    threads: int | None = None
    memory: int | None = None
    resources: Mapping[str, float] | None = None


class Shape(Struct, frozen=True):
    """Threads, memory and resources are per process. None means that the value depends on the node."""

    processes: int = 1
    threads: int | None = None
    memory: int | None = None
    resources: Mapping[str, float] = {}
    # The GPUs and similar devices that Kubernetes gives the whole pod.
    accelerators: int = 0
    # Files or ConfigMaps may configure more resources, and no worker has joined yet to show whether they do.
    may_have_more_resources: bool = False

    @property
    def memory_for_results(self) -> float:
        return COMFORTABLE * self.processes * (self.memory or math.inf)

    def slots(self, needs: Mapping[str, float]) -> int:
        """How many tasks with these needs the pod can run at once."""
        return self.processes * slots_in(self.threads or 1, self.resources, needs)

    def costs_more_than(self, other: "Shape") -> bool:
        """Prices are unknown, so this takes extra accelerators or resources, or twice the memory or threads."""
        special = self.accelerators > other.accelerators or bool(self.resources.keys() - other.resources.keys())
        larger = self.memory is not None and self.memory_for_results >= 2 * other.memory_for_results
        return special or larger or self.slots({}) >= 2 * other.slots({})

    def as_seen(self, workers: Sequence[Worker]) -> "Shape":
        """The shape that one pod's workers report. They join one by one, so the process count is never lowered."""
        first, processes = workers[0], max(len(workers), self.processes)
        return Shape(processes, first.threads, first.memory_limit or None, first.resources, self.accelerators)

    def overridden(self, override: ShapeOverride) -> "Shape":
        stated = {name: value for name, value in msgspec.structs.asdict(override).items() if value is not None}
        return replace(
            self, **stated, may_have_more_resources=self.may_have_more_resources and "resources" not in stated
        )


def slots_in(threads: int, offered: Mapping[str, float], needs: Mapping[str, float]) -> int:
    # Without the 1e-9, floating-point error would round 0.3 / 0.1 down to 2.
    limits = (offered.get(name, 0) / amount + 1e-9 for name, amount in needs.items() if amount > 0)
    return int(min([threads, *limits]))


def shape_from_spec(spec: PodSpec) -> Shape:
    command = _worker_command(spec)
    read = {"cuda": _cuda_worker_shape, "spec": _dask_spec_shape}.get(command.program, _dask_worker_shape)
    shape = read(command)
    # In Dask, `--resources` replaces the configured resources as a whole, and is not merged with them.
    resources = shape.resources or _configured_resources(command.env)
    hidden = "--spec-file" in command.flags or (not shape.resources and _has_hidden_configuration(command))
    return replace(shape, resources=resources, accelerators=_accelerators(command), may_have_more_resources=hidden)


def has_memory_limit(spec: PodSpec) -> bool:
    """Without a limit, each worker reports the whole node's memory as its own, though it shares the node."""
    return shape_from_spec(spec).memory is not None


def worker_memory(spec: PodSpec) -> int | None:
    """The most that the workers' container may use: its limit, or failing that the sum of Dask's own limits."""
    shape = shape_from_spec(spec)
    return _memory(_worker_command(spec), None, 1) or (shape.memory and shape.memory * shape.processes)


def _worker_command(spec: PodSpec) -> Command:
    """The kubelet gives the pod-level limits to a container that has none of its own."""
    command = find_command(spec, "worker")
    resources = replace(command.container.resources, limits=spec.resources.limits | command.container.resources.limits)
    return dataclasses.replace(command, container=replace(command.container, resources=resources))


def _dask_worker_shape(command: Command) -> Shape:
    cores = _cores(command)
    threads = max(command.number("--nthreads") or 0, 0) or None
    processes = command.number("--nworkers", "--nprocs") or 1
    if "auto" in (command.flags.get("--nworkers"), command.flags.get("--nprocs")):
        processes, threads = _split_cores(cores) if cores else (1, None)
    elif processes < 0:
        processes = max(cores + 1 + processes, 1) if cores else 1
    if threads is None and cores:
        threads = max(cores // processes, 1)
    share = min(1, threads / cores) if threads and cores else 1 / processes
    memory = _memory(command, command.flags.get("--memory-limit"), share)
    return Shape(processes, threads, memory, _flag_resources(command))


def _cuda_worker_shape(command: Command) -> Shape:
    """One process for each GPU, with one thread unless told otherwise."""
    visible = command.env.get("CUDA_VISIBLE_DEVICES")
    processes = len(visible.split(",")) if visible else _accelerators(command) or 1
    memory = _memory(command, command.flags.get("--memory-limit"), 1 / processes)
    return Shape(processes, max(command.number("--nthreads") or 1, 1), memory, _flag_resources(command))


def _dask_spec_shape(command: Command) -> Shape:
    """`--spec` is JSON: one worker's class and options, or a mapping of names to those."""
    try:
        spec = msgspec.json.decode(command.flags.get("--spec", ""), type=dict[str, Any])
        workers = msgspec.convert([spec] if "cls" in spec else list(spec.values()), list[_SpecWorker])
        options = workers[0].opts
    except (msgspec.DecodeError, RecursionError, IndexError):
        return Shape(memory=_memory(command, None, 1))
    cores = _cores(command)
    threads = options.nthreads or cores
    share = min(1, threads / cores) if threads and cores else 1
    return Shape(len(workers), threads, _memory(command, str(options.memory_limit), share), _amounts(options.resources))


class _SpecOptions(Struct, frozen=True):
    nthreads: Annotated[int, Meta(ge=0, le=2**20)] | None = None
    memory_limit: str | int | float | None = None
    resources: Any = None


class _SpecWorker(Struct):
    opts: _SpecOptions = _SpecOptions()


def _cores(command: Command) -> int | None:
    try:
        return min(math.ceil(parse_quantity(command.container.resources.limits["cpu"])), _MOST_CORES) or None
    except (KeyError, ValueError):
        return None


def _split_cores(cores: int) -> tuple[int, int]:
    """The processes and threads that `--nworkers auto` gives."""
    if cores <= 4:
        return cores, 1
    threads = max(divisor for divisor in range(1, math.isqrt(cores) + 1) if cores % divisor == 0)
    return cores // threads, threads


def _accelerators(command: Command) -> int:
    limits = command.container.resources.limits
    try:
        return sum(int(parse_quantity(limits[name])) for name in limits if _ACCELERATOR.fullmatch(name))
    except ValueError:
        return 0


def _memory(command: Command, setting: str | None, share: float) -> int | None:
    """One process's memory limit. `share` is its part of the container's limit, where `setting` is unset or `auto`."""
    limit = None
    with suppress(KeyError, ValueError):
        limit = math.ceil(parse_quantity(command.container.resources.limits["memory"]))
    if setting and re.fullmatch(r"0?\.[0-9]+|1\.0*", setting):
        share = float(setting)
    else:
        with suppress(ValueError):
            if stated := parse_bytes(setting or "auto"):
                return min(stated, limit or stated)
    return int((limit or 0) * share) or None


def _flag_resources(command: Command) -> dict[str, float]:
    return _amounts(dict(_RESOURCE_AMOUNT.findall(command.flags.get("--resources", ""))))


def _configured_resources(env: Mapping[str, str]) -> dict[str, float]:
    """`distributed.worker.resources`. A `DASK_*` variable can set one resource, all of them, or a parent section."""
    resources: dict[str, float] = {}
    with suppress(*_UNREADABLE):
        inherited = msgspec.json.decode(base64.urlsafe_b64decode(env.get("DASK_INTERNAL_INHERIT_CONFIG", "")))
        resources = _amounts(_section(inherited, _RESOURCES_SETTING))
    for name, text in env.items():
        path = name.lower().removeprefix("dask_").split("__") if name.startswith("DASK_") else [""]
        if path[:3] == _RESOURCES_SETTING[: len(path)]:
            with suppress(*_UNREADABLE):
                value = ast.literal_eval(text)
                mapping = {path[3]: value} if path[3:] else _section(value, _RESOURCES_SETTING[len(path) :])
                resources |= _amounts(mapping)
    return resources


def _section(config: object, path: Sequence[str]) -> object:
    for name in path:
        config = config.get(name) if isinstance(config, dict) else None
    return config


def _amounts(mapping: object) -> dict[str, float]:
    amounts = {}
    for name, value in mapping.items() if isinstance(mapping, dict) else ():
        with suppress(ValueError, TypeError, OverflowError):
            if 0 <= float(value) < math.inf:
                amounts[str(name)] = float(value)
    return amounts


def _has_hidden_configuration(command: Command) -> bool:
    """Whether Dask's configuration may come from files, ConfigMaps or shell variables that the spec does not show."""
    container = command.container
    return (
        bool(container.env_from)
        or not command.env.keys().isdisjoint(("DASK_CONFIG", "DASK_ROOT_CONFIG"))
        or any(variable.value_from and variable.name.startswith("DASK_DISTRIBUTED") for variable in container.env)
        or any(_CONFIG_FOLDER.search(mount.mount_path) for mount in container.volume_mounts)
        or "$" in command.flags.get("--resources", "")
    )
