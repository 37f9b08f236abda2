"""Says which worker groups are alike, so that a new one can begin with what the others have learnt."""

from dask_autoscaler.model.command import find_command
from dask_autoscaler.model.objects import PodSpec
from dask_operator.manifests.metadata import digest
from dask_operator.resources.cluster import Cluster
from dask_operator.resources.workergroup import WorkerGroup

WORKLOAD_LABEL = "autoscaler.dask.org/workload"
_SHAPING_FLAGS = ("--nthreads", "--nworkers", "--memory-limit", "--resources")


def likeness_of(cluster: Cluster, group: WorkerGroup, pod: PodSpec) -> str:
    """Empty if the group neither learns nor teaches. Names and image tags differ from run to run, so neither counts."""
    worker = group.spec.worker
    if not worker.use_history:
        return ""
    if workload := (cluster.metadata.labels | group.metadata.labels).get(WORKLOAD_LABEL):
        return digest(workload, group.name.removeprefix(cluster.name))
    command = find_command(pod, "worker")
    # A colon before the last slash is a registry's port.
    registry, slash, name = command.container.image.partition("@")[0].rpartition("/")
    repository = registry + slash + name.partition(":")[0]
    flags = [command.flags.get(flag) for flag in _SHAPING_FLAGS]
    return digest(repository, command.container.resources, flags, worker.spec.get("nodeSelector"))
