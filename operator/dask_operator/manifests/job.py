"""A job's runner pod, cluster and autoscaler."""

from dask_autoscaler.kube.objects import Json, Key
from dask_autoscaler.kube.resources import reference_to
from dask_autoscaler.kube.workloads import SPEC_HASH
from dask_operator.manifests.metadata import (
    CLUSTER_LABEL,
    NO_ISTIO,
    child_metadata,
    digest,
    identity,
    inherit,
    with_do_not_disrupt,
)
from dask_operator.manifests.pods import SCHEDULER_ADDRESS, prepare_pod
from dask_operator.manifests.scheduler import scheduler_address
from dask_operator.resources.cluster import CLUSTERS, Cluster
from dask_operator.resources.common import ChildMetadata, as_json
from dask_operator.resources.job import JOBS, Job

FLYTE_CONTAINER = "job-runner"
_MAIN_CONTAINER_ANNOTATIONS = ("kubectl.kubernetes.io/default-container", "primary_container_name")
_MAIN_CONTAINER_NAMES = ("job", "runner", FLYTE_CONTAINER, "polyaxon-main")
# Proxies are usually injected, but `istioctl kube-inject` and the like write them into the user's manifest.
_PROXIES = (
    "istio-proxy",
    "linkerd-proxy",
    "kuma-sidecar",
    "consul-dataplane",
    "cloud-sql-proxy",
    "cloudsql-proxy",
    "vault-agent",
)


def runner_key(job: Key) -> Key:
    return Key(job.namespace, f"{job.name}-runner")


def own_containers(job: Job) -> list[str]:
    """The containers in the user's manifest, without proxies. Only these can have work to finish."""
    names: list[str] = [container.get("name", "") for container in job.spec.job.spec.get("containers", ())]
    return [name for name in names if name not in _PROXIES] or names


def main_containers(job: Job) -> list[str]:
    """The job ends when these containers do: the one that an annotation or a usual name picks, or else all."""
    names, annotations = own_containers(job), job.metadata.annotations | job.spec.job.metadata.annotations
    preferred = (*map(annotations.get, _MAIN_CONTAINER_ANNOTATIONS), *_MAIN_CONTAINER_NAMES)
    return next(([name] for name in preferred if name and name in names), names)


def _restart_policy(job: Job) -> str:
    """The last attempt gets `Never`: the kubelet would restart a failed container before we could stop the pod."""
    limit = job.spec.backoff_limit
    is_last = limit is not None and job.status.failed >= limit
    return "Never" if is_last else str(job.spec.job.spec.get("restartPolicy", "OnFailure"))


def runner_metadata(job: Job, pinned: bool) -> ChildMetadata:
    wanted = inherit(NO_ISTIO, job.metadata, job.spec.job.metadata, own=identity(job.name, "job-runner"))
    return with_do_not_disrupt(wanted) if pinned else wanted


def runner_pod(job: Job, pinned: bool) -> Json:
    spec, address = job.spec.job.spec, scheduler_address(job.key, job.spec.cluster.spec.scheduler)
    wanted = runner_metadata(job, pinned)
    return {
        "metadata": child_metadata(runner_key(job.key).name, job, reference_to(JOBS, job), wanted, {}),
        "spec": prepare_pod(spec, _restart_policy(job), {SCHEDULER_ADDRESS: str(address)}),
    }


def job_cluster_metadata(job: Job) -> ChildMetadata:
    return inherit(job.metadata, job.spec.cluster.metadata, own={CLUSTER_LABEL: job.name})


def job_cluster(job: Job) -> Json:
    # A job's cluster must last as long as the runner, even while it is idle.
    spec = as_json(job.spec.cluster.spec) | {"idleTimeout": 0}
    stamp = {SPEC_HASH: digest(spec)}
    metadata = child_metadata(job.name, job, reference_to(JOBS, job), job_cluster_metadata(job), stamp)
    return {"metadata": metadata, "spec": spec}


def job_autoscaler(job: Job, cluster: Cluster) -> Json:
    spec = as_json(job.spec.autoscaler) | {"cluster": job.name}
    wanted, stamp = inherit(own={CLUSTER_LABEL: job.name}), {SPEC_HASH: digest(spec)}
    return {"metadata": child_metadata(job.name, job, reference_to(CLUSTERS, cluster), wanted, stamp), "spec": spec}
