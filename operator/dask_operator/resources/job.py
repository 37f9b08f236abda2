"""DaskJob: a runner pod, with a cluster that is deleted when the runner ends."""

from datetime import datetime
from typing import Annotated

from dask_autoscaler.kube.objects import Object
from dask_autoscaler.kube.resources import Resource
from dask_autoscaler.settings import DURATION, AutoscalerSettings, InvalidSetting, doc, read_duration
from dask_operator.resources.cluster import ClusterSpec
from dask_operator.resources.common import (
    API_VERSION,
    CLUSTER_NAME,
    ChildMetadata,
    CrdModel,
    PodSpecJson,
    Status,
    read_pod_spec,
)

STAGES = ("JobCreated", "ClusterCreated", "Running", "Successful", "Failed")
_INT32 = 2**31 - 1


class RunnerSpec(CrdModel, frozen=True, kw_only=True):
    """A DaskJob's `spec.job`."""

    metadata: Annotated[ChildMetadata, doc("Added to the runner pod.")] = ChildMetadata()
    spec: PodSpecJson = {}
    sidecar_grace_period: Annotated[
        int | str, doc("How long the pod's other containers may run after the main one has ended.", **DURATION)
    ] = "5m"

    @property
    def sidecar_seconds(self) -> float:
        return read_duration("spec.job.sidecarGracePeriod", self.sidecar_grace_period)


class _CopiedStatus(CrdModel, frozen=True):
    phase: str = ""


class JobCluster(CrdModel, frozen=True, kw_only=True):
    """A DaskJob's `spec.cluster`."""

    metadata: Annotated[ChildMetadata, doc("Added to the DaskCluster.")] = ChildMetadata()
    spec: Annotated[ClusterSpec, doc("A DaskCluster's spec. Its `idleTimeout` is ignored.")]
    status: Annotated[_CopiedStatus | None, doc("Ignored. It is allowed because dask-kubernetes allows it.")] = None


class JobSpec(CrdModel, frozen=True, kw_only=True):
    """A DaskJob's `spec`."""

    job: Annotated[RunnerSpec, doc("The runner pod. Its `restartPolicy` is `OnFailure` if unset.")]
    cluster: Annotated[JobCluster, doc("The job's cluster.")]
    autoscaler: Annotated[AutoscalerSettings | None, doc("Autoscale the job's cluster with these settings.")] = None
    suspend: Annotated[bool, doc("While true, the job has no runner and no cluster.")] = False
    backoff_limit: Annotated[
        int | None,
        doc(
            "How many runner failures are retried. If unset: any number of container restarts, but no second pod.",
            minimum=0,
            maximum=_INT32,
        ),
    ] = None
    active_deadline_seconds: Annotated[
        int | None, doc("The job fails after being active for this long.", minimum=1, maximum=_INT32)
    ] = None
    ttl_seconds_after_finished: Annotated[
        int | None, doc("The job is deleted this long after it ends.", minimum=0, maximum=_INT32)
    ] = None


class JobUsage(CrdModel, frozen=True):
    """What a job's workers used, over all its attempts."""

    worker_pod_seconds: Annotated[int, doc("The lifetime of the worker pods, summed.")]
    task_seconds: Annotated[int, doc("The running time of the tasks, summed.")]


class JobStatus(Status, frozen=True, kw_only=True):
    """All of a job's progress. A step is stored here before any pod is deleted for it, so a crash loses nothing."""

    job_status: Annotated[
        str | None, doc("`JobCreated`, `ClusterCreated`, `Running`, then `Successful` or `Failed`.")
    ] = None
    cluster_name: Annotated[str | None, doc("The job's DaskCluster.")] = None
    job_runner_pod_name: Annotated[str | None, doc("The runner pod.")] = None
    workers: Annotated[int | None, doc("The number of pods, in all groups, whose workers have joined.")] = None
    start_time: Annotated[datetime | None, doc("When the runner first started.")] = None
    end_time: Annotated[datetime | None, doc("When the job ended.")] = None
    active_since: Annotated[datetime | None, doc("When the job was last started or resumed.")] = None
    failed: Annotated[int, doc("The number of failures of earlier runner pods.")] = 0
    retry_time: Annotated[datetime | None, doc("When the next runner pod is due.")] = None
    runner_uid: Annotated[str, doc("The UID of the current runner pod, so that its deletion is noticed.")] = ""
    dismissed_runner_uid: Annotated[str, doc("The UID of the runner pod that last failed or was suspended.")] = ""
    usage: Annotated[JobUsage | None, doc("What the job's workers used. Set when the job ends.")] = None

    @property
    def finished(self) -> bool:
        return self.job_status in ("Successful", "Failed")


class Job(Object, frozen=True, kw_only=True):
    """A DaskJob."""

    spec: JobSpec
    status: JobStatus = JobStatus()

    def check(self) -> None:
        CLUSTER_NAME.check(self.name)
        read_pod_spec("spec.job.spec", self.spec.job.spec)
        read_duration("spec.job.sidecarGracePeriod", self.spec.job.sidecar_grace_period)
        if self.spec.job.spec.get("restartPolicy") == "Always":
            raise InvalidSetting("spec.job.spec.restartPolicy", "Always would never end: use OnFailure or Never")
        self.spec.cluster.spec.check_at("spec.cluster.spec")
        try:
            if self.spec.autoscaler:
                self.spec.autoscaler.sizing_policy()
        except InvalidSetting as error:
            raise error.under("spec.autoscaler") from None


JOBS = Resource(API_VERSION, "DaskJob", "daskjobs", Job)
