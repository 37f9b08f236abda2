"""A job's runner pod, cluster and autoscaler."""

from dask_autoscaler.kube.ownership import reference_to
from dask_autoscaler.model.objects import Json, Key
from dask_operator.manifests.metadata import (
    CLUSTER_LABEL,
    NO_ISTIO,
    SPEC_HASH,
    child_metadata,
    digest,
    identity,
    inherit,
)
from dask_operator.manifests.pins import pinned
from dask_operator.manifests.pods import SCHEDULER_ADDRESS, prepare_pod
from dask_operator.manifests.scheduler import scheduler_address
from dask_operator.resources.cluster import CLUSTERS, Cluster
from dask_operator.resources.common import ChildMetadata, as_json
from dask_operator.resources.job import JOBS, Job

_DEFAULT_CONTAINER = "kubectl.kubernetes.io/default-container"


def runner_key(job: Key) -> Key:
    return Key(job.namespace, f"{job.name}-runner")


def main_container(job: Job) -> str:
    """The container whose end is the job's end. The others are sidecars."""
    names: list[str] = [container.get("name", "") for container in job.spec.job.spec["containers"]]
    preferred = (job.spec.job.metadata.annotations.get(_DEFAULT_CONTAINER), "job", "runner")
    return next((name for name in preferred if name and name in names), names[0])


def runner_metadata(job: Job) -> ChildMetadata:
    return pinned(inherit(NO_ISTIO, job.metadata, job.spec.job.metadata, own=identity(job.name, "job-runner")))


def runner_pod(job: Job) -> Json:
    spec, address = job.spec.job.spec, scheduler_address(job.key, job.spec.cluster.spec.scheduler)
    return {
        "metadata": child_metadata(runner_key(job.key).name, job, reference_to(JOBS, job), runner_metadata(job), {}),
        "spec": prepare_pod(spec, spec.get("restartPolicy", "OnFailure"), {SCHEDULER_ADDRESS: str(address)}),
    }


def job_cluster_metadata(job: Job) -> ChildMetadata:
    return inherit(job.metadata, job.spec.cluster.metadata, own={CLUSTER_LABEL: job.name})


def job_cluster(job: Job) -> Json:
    # The runner decides when its cluster is done with.
    spec = as_json(job.spec.cluster.spec) | {"idleTimeout": 0}
    stamp = {SPEC_HASH: digest(spec)}
    metadata = child_metadata(job.name, job, reference_to(JOBS, job), job_cluster_metadata(job), stamp)
    return {"metadata": metadata, "spec": spec}


def job_autoscaler(job: Job, cluster: Cluster) -> Json:
    spec = as_json(job.spec.autoscaler) | {"cluster": job.name}
    wanted, stamp = inherit(own={CLUSTER_LABEL: job.name}), {SPEC_HASH: digest(spec)}
    return {"metadata": child_metadata(job.name, job, reference_to(CLUSTERS, cluster), wanted, stamp), "spec": spec}
