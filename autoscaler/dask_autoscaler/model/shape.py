"""What one pod of a group offers: read from its spec, until its workers have joined and can say."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from dask_autoscaler.model.command import Command, find_command
from dask_autoscaler.model.objects import PodSpec
from dask_autoscaler.model.snapshot import Worker
from dask_autoscaler.model.units import parse_bytes, parse_cores

# The share of a worker's memory that results may fill. By default Dask spills when its process reaches 0.7.
COMFORTABLE = 0.6

_RESOURCE_VARIABLE = "DASK_DISTRIBUTED__WORKER__RESOURCES__"


@dataclass(frozen=True)
class ShapeOverride:
    processes: int | None = None
    threads: int | None = None
    memory: int | None = None
    resources: Mapping[str, float] | None = None


@dataclass(frozen=True)
class Shape:
    """Threads, memory and resources are each process's. None is what only the node will decide."""

    processes: int = 1
    threads: int | None = None
    memory: int | None = None
    resources: Mapping[str, float] = field(default_factory=dict)

    def slots(self, needs: Mapping[str, float]) -> int:
        """How many tasks with these needs the pod can run at once."""
        return self.processes * slots_in(self.threads or 1, self.resources, needs)

    def as_seen(self, workers: Sequence[Worker]) -> "Shape":
        """A pod's processes join one by one, so fewer than expected proves nothing."""
        first = workers[0]
        return Shape(max(len(workers), self.processes), first.threads, first.memory_limit or None, first.resources)

    def overridden(self, override: ShapeOverride) -> "Shape":
        return replace(self, **{name: value for name, value in vars(override).items() if value is not None})


def slots_in(threads: int, offered: Mapping[str, float], needs: Mapping[str, float]) -> int:
    # The addend keeps 1 / 0.1 from coming out as 9.
    limits = (offered.get(name, 0) / amount + 1e-9 for name, amount in needs.items() if amount > 0)
    return int(min([threads, *limits]))


def shape_from_spec(spec: PodSpec) -> Shape:
    """Follows the defaults of `dask worker`."""
    command = find_command(spec, "worker")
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
    return Shape(processes, threads, _memory(command, share), _resources(command))


def has_memory_limit(spec: PodSpec) -> bool:
    """Without one, each worker claims the whole of a node that it shares."""
    return _memory(find_command(spec, "worker"), 1) is not None


def _cores(command: Command) -> int | None:
    try:
        return math.ceil(parse_cores(command.container.resources.limits["cpu"])) or None
    except (KeyError, ValueError):
        return None


def _split_cores(cores: int) -> tuple[int, int]:
    if cores <= 4:
        return cores, 1
    threads = max(divisor for divisor in range(1, math.isqrt(cores) + 1) if cores % divisor == 0)
    return cores // threads, threads


def _memory(command: Command, share: float) -> int | None:
    limit = None
    with suppress(KeyError, ValueError):
        limit = parse_bytes(command.container.resources.limits["memory"])
    flag = command.flags.get("--memory-limit", "auto")
    if re.fullmatch(r"0?\.[0-9]+|1\.0*", flag):
        share = float(flag)
    else:
        with suppress(ValueError):
            if stated := parse_bytes(flag):
                return min(stated, limit or stated)
    return int(limit * share) or None if limit else None


def _resources(command: Command) -> dict[str, float]:
    # Dask lower-cases names that come from the environment.
    pairs = [
        (name.removeprefix(_RESOURCE_VARIABLE).lower(), value)
        for name, value in command.env.items()
        if name.startswith(_RESOURCE_VARIABLE)
    ]
    if flag := command.flags.get("--resources"):
        pairs = re.findall(r"([^\s,=\"']+)=([^\s,=\"']+)", flag)
    resources = {}
    for name, value in pairs:
        with suppress(ValueError):
            if 0 <= float(value) < math.inf:
                resources[name] = float(value)
    return resources
