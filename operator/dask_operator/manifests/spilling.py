"""Where a worker spills results, and how much it may. The kubelet evicts a pod that writes more than its limit."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import PurePosixPath

from dask_autoscaler.dask_command import Command, find_command
from dask_autoscaler.kube.objects import Json, PodSpec
from dask_autoscaler.sizing.shape import shape_from_spec
from dask_autoscaler.units import parse_quantity
from dask_operator.manifests.pods import container_named

MAX_SPILL = "DASK_DISTRIBUTED__WORKER__MEMORY__MAX_SPILL"
# The cluster autoscaler removes no node with an emptyDir on its disk, unless this annotation names the volume.
SAFE_TO_EVICT_VOLUMES = "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes"
# The rest of a limit is left for logs, and for what tasks write.
_SHARE_FOR_SPILLING = 0.8
# In the order in which Dask and Python's `tempfile` read them.
_DIRECTORY_VARIABLES = ("DASK_TEMPORARY_DIRECTORY", "TMPDIR", "TEMP", "TMP")


def limit_spilling(pod: Json, spec: PodSpec) -> None:
    """Keeps spilling below the limits that `pod` shows, unless the user has set Dask's `max-spill`."""
    command = find_command(spec, "worker")
    container = container_named(pod, command.container.name)
    is_set = any(variable["name"].upper().replace("-", "_") == MAX_SPILL for variable in container.get("env", ()))
    if not is_set and (limit := min(_disk_limits(pod, command), default=0)):
        for_each_process = int(_SHARE_FOR_SPILLING * limit / shape_from_spec(spec).processes)
        container.setdefault("env", []).append({"name": MAX_SPILL, "value": str(for_each_process)})


def spill_volume_annotations(pod: Json, spec: PodSpec) -> dict[str, str]:
    """A drain moves what has been spilled, so the volume that holds it need not keep a node."""
    volume = _spill_volume(pod, find_command(spec, "worker"))
    return {SAFE_TO_EVICT_VOLUMES: volume["name"]} if "emptyDir" in volume else {}


def _disk_limits(pod: Json, command: Command) -> Iterator[float]:
    """`ephemeral-storage` covers a container's own files, and the emptyDirs that are not in memory."""
    volume = _spill_volume(pod, command)
    empty_dir = volume.get("emptyDir") or {}
    limits = [empty_dir.get("sizeLimit")]
    if not volume or ("emptyDir" in volume and not empty_dir.get("medium")):
        limits.append(command.container.resources.limits.get("ephemeral-storage"))
    for limit in filter(None, limits):
        with suppress(ValueError):
            yield parse_quantity(limit)


def _spill_volume(pod: Json, command: Command) -> Json:
    """The volume that holds the worker's local directory. Empty if that is in the container's own file system."""
    container = container_named(pod, command.container.name)
    settings = (command.flags.get("--local-directory"), *map(command.env.get, _DIRECTORY_VARIABLES), "/tmp")
    directory = PurePosixPath(container.get("workingDir", "/"), next(filter(None, settings)))
    mounts = (each for each in container.get("volumeMounts", ()) if directory.is_relative_to(each.get("mountPath", "")))
    innermost: Json = max(mounts, key=lambda mount: len(mount.get("mountPath", "")), default={})
    return next((volume for volume in pod.get("volumes", ()) if volume.get("name", "") == innermost.get("name")), {})
