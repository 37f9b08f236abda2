"""The sizes that a group's pods can have: the spec's own, and each time twice that, up to `maxMemory`."""

import math

from msgspec.structs import replace

from dask_autoscaler.model.command import find_command
from dask_autoscaler.model.declared_shape import worker_memory
from dask_autoscaler.model.objects import PodSpec
from dask_autoscaler.model.pod_resources import pod_limits, pod_requests
from dask_autoscaler.model.problems import Problem
from dask_autoscaler.model.text import format_memory


def pod_sizes(spec: PodSpec, max_memory: int) -> tuple[tuple[int, ...], Problem | None]:
    """The sizes of the worker's container, smallest first. There are none if `maxMemory` is unset or cannot work."""
    if not max_memory:
        return (), None
    if not (ordinary := worker_memory(spec)):
        fix = "set the worker container's resources.limits.memory, or Dask's --memory-limit"
        return (), Problem("NoMemoryLimit", f"maxMemory has no effect, since the pod has no limit to raise: {fix}")
    others = _memory_beside_worker(spec, ordinary)
    if (largest := max_memory - others) < ordinary:
        below = f"{format_memory(max_memory)} is below the pod's own {format_memory(ordinary + others)}"
        return (), Problem("MaxMemoryTooLow", f"maxMemory has no effect, since {below}: raise it to that or more")
    doublings = math.ceil(math.log2(largest / ordinary))
    return (*(ordinary * 2**step for step in range(doublings)), largest), None


def _memory_beside_worker(spec: PodSpec, worker_bytes: int) -> int:
    """The part of the pod that keeps its size. Init containers that end before the worker starts add nothing to it."""
    pod_level = _most_memory(replace(spec, containers=(), init_containers=()))
    if "memory" in spec.resources.limits:
        return max(pod_level - worker_bytes, 0)
    worker = find_command(spec, "worker").container
    beside = PodSpec(
        containers=tuple(container for container in spec.containers if container is not worker),
        init_containers=tuple(container for container in spec.init_containers if container.is_sidecar),
    )
    return max(_most_memory(beside), pod_level - worker_bytes)


def _most_memory(spec: PodSpec) -> int:
    return math.ceil(max(pod_requests(spec).get("memory", 0), pod_limits(spec).get("memory", 0)))
