"""Admits jobs that share a ResourceQuota oldest first, each only once the quota can hold its pods."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec

from dask_autoscaler.kube.api import ApiError
from dask_autoscaler.kube.objects import Json, Key, Pod, PodSpec
from dask_autoscaler.kube.pod_resources import Amounts, summed
from dask_autoscaler.kube.resources import PODS
from dask_autoscaler.quota.costs import Quota, taken_by
from dask_autoscaler.settings import InvalidSetting
from dask_autoscaler.text import count, format_bytes, some_of
from dask_operator.controllers.shared.base import Context
from dask_operator.controllers.shared.children import owned_child
from dask_operator.controllers.shared.conditions import NotAccepted, exceeds_quota, find_false
from dask_operator.manifests.job import runner_key, runner_metadata
from dask_operator.manifests.metadata import COMPONENT_LABEL, NO_ISTIO, inherit
from dask_operator.manifests.pods import prepare_pod
from dask_operator.resources.common import ChildMetadata
from dask_operator.resources.job import Job

# Amounts are floats, so an exact fit can be off by a rounding error.
_TOLERANCE = 1e-9


class JobPods(NamedTuple):
    """The specs of a job's pods, and how many workers it starts with."""

    runner: PodSpec
    scheduler: PodSpec
    worker: PodSpec
    workers: int

    @classmethod
    def of(cls, job: Job) -> "JobPods":
        """An autoscaled job counts as having at least one worker, because it will need one."""
        cluster, autoscaler = job.spec.cluster.spec, job.spec.autoscaler
        workers = cluster.worker.replicas
        if autoscaler and not autoscaler.recommends_only:
            workers = min(max(workers, autoscaler.minimum, 1), autoscaler.sizing_policy().maximum)
        written = (job.spec.job.spec, cluster.scheduler.spec, cluster.worker.spec)
        runner, scheduler, worker = (msgspec.convert(spec, PodSpec) for spec in written)
        return cls(runner, scheduler, worker, workers)

    def with_one_worker(self) -> "JobPods":
        return self._replace(workers=min(self.workers, 1))

    def usage_of(self, quota: Quota) -> Amounts:
        return _usage_of(quota, (self.runner, 1), (self.scheduler, 1), (self.worker, self.workers))


class AdmittedJob(NamedTuple):
    """An admitted job's pods, and which of them exist so far."""

    pods: JobPods
    has_runner: bool
    has_scheduler: bool
    workers: int

    def outstanding(self, quota: Quota) -> Amounts:
        """What the pods that do not exist yet will use of the quota."""
        runner, scheduler, worker, workers = self.pods
        missing = (runner, not self.has_runner), (scheduler, not self.has_scheduler), (worker, workers - self.workers)
        return _usage_of(quota, *missing)


def shortages(pods: JobPods, quotas: Sequence[Quota], admitted: Sequence[AdmittedJob]) -> Iterator[str]:
    """Describes each amount that the job needs and a quota cannot give now."""
    # Beside other jobs it needs all its workers, or two jobs could each wait for quota that the other holds.
    needed = pods if admitted else pods.with_one_worker()
    for quota in quotas:
        reserved = summed(job.pods.usage_of(quota) for job in admitted)
        # The quota's status may be behind or ahead of our cache of pods, so the larger figure counts.
        expected = summed([quota.used, *(job.outstanding(quota) for job in admitted)])
        for name, amount in needed.usage_of(quota).items():
            taken = max(reserved.get(name, 0), expected.get(name, 0))
            if amount and (hard := quota.hard.get(name)) is not None and amount > hard - taken + _TOLERANCE:
                allows = f"ResourceQuota {quota.name}, which allows {_format_amount(name, hard)} in all"
                yield f"{_format_amount(name, amount)} of {name} under {allows}"


def can_never_fit(pods: JobPods, quotas: Sequence[Quota]) -> bool:
    return any(
        name in quota.hard and amount > quota.hard[name] + _TOLERANCE
        for quota in quotas
        for name, amount in pods.with_one_worker().usage_of(quota).items()
    )


def _usage_of(quota: Quota, *pods: tuple[PodSpec, int]) -> Amounts:
    """`pods` are pairs of a pod spec and a number of such pods."""
    covered = ((taken_by(pod), number) for pod, number in pods if number > 0 and quota.covers(pod))
    return summed({name: amount * number for name, amount in taken.items()} for taken, number in covered)


def _format_amount(name: str, amount: float) -> str:
    return format_bytes(amount) if name.endswith(("memory", "storage")) else f"{amount:g}"


class Admission:
    """A job counts as admitted once it has a runner or a cluster. It is never preempted, so no script starts twice."""

    def __init__(self, context: Context) -> None:
        self._context, self._jobs, self._pods = context, context.jobs, context.workloads.pods
        # The job's generation at its last dry run, and the pods which that returned.
        self._dry_runs: dict[Key, tuple[int, JobPods]] = {}
        # Creation times are whole seconds. The resourceVersion at which a job was first seen breaks ties.
        self._first_versions: dict[Key, int] = {}
        self._jobs.listen(self._on_job)

    async def check(self, job: Job) -> None:
        """Raises `NotAccepted` if the job must wait for quota."""
        if self._context.quotas.under(job.namespace) and not self._is_admitted(job):
            self._check_quotas(job)  # first with the pods as written, which costs no request
            await self._dry_run(job)
            self._check_quotas(job)

    def _check_quotas(self, job: Job) -> None:
        quotas = self._context.quotas.under(job.namespace)
        others = [other for other in self._jobs.under(job.namespace) if other.uid != job.uid and _is_active(other)]
        older = [other for other in others if self._rank(other) < self._rank(job) and self._is_queued(other, quotas)]
        if older and not can_never_fit(self._pods_of(job), quotas):
            names = some_of([other.name for other in sorted(older, key=self._rank)])
            message = f"the job waits for the namespace's quota, behind {count(len(older), 'older job')}: {names}"
            raise NotAccepted("QuotaExceeded", message)
        admitted = {other.name: self._as_admitted(other) for other in others if self._is_admitted(other)}
        if shortage := next(shortages(self._pods_of(job), quotas, list(admitted.values())), None):
            running = f"; running now: {some_of(sorted(admitted))}" if admitted else ""
            raise NotAccepted("QuotaExceeded", f"the job waits for {shortage}{running}")

    def _on_job(self, job: Job) -> None:
        if self._jobs.get(job.key):
            self._first_versions.setdefault(job.key, job.version)
        else:
            self._first_versions.pop(job.key, None)
            self._dry_runs.pop(job.key, None)

    def _rank(self, job: Job) -> tuple[float, int, str]:
        return job.created, self._first_versions.get(job.key, 0), job.name

    def _is_admitted(self, job: Job) -> bool:
        cluster = owned_child(self._context.clusters, job.key, job)
        runner = owned_child(self._pods, runner_key(job.key), job)
        return any(child and not child.deleting for child in (cluster, runner))

    def _is_queued(self, job: Job, quotas: list[Quota]) -> bool:
        """A job that could not start even with the quota free is not in the queue, so it holds up no younger job."""
        refusal = find_false(job.status.conditions, "Accepted")
        stuck = refusal is not None and refusal.reason != "QuotaExceeded"
        return not (stuck or self._is_admitted(job) or can_never_fit(self._pods_of(job), quotas))

    def _as_admitted(self, job: Job) -> AdmittedJob:
        live = (pod for pod in self._pods.under(job.key) if not (pod.finished or pod.deleting))
        roles = [pod.metadata.labels.get(COMPONENT_LABEL) for pod in live]
        return AdmittedJob(self._pods_of(job), "job-runner" in roles, "scheduler" in roles, roles.count("worker"))

    def _pods_of(self, job: Job) -> JobPods:
        return self._last_dry_run(job) or JobPods.of(job)

    def _last_dry_run(self, job: Job) -> JobPods | None:
        generation, pods = self._dry_runs.get(job.key, (None, None))
        return pods if generation == job.metadata.generation else None

    async def _dry_run(self, job: Job) -> None:
        """Learn which defaults and containers admission controllers add to the job's pods: those use quota too."""

        async def mutated(spec: Json, wanted: ChildMetadata) -> PodSpec:
            metadata = {"generateName": f"{job.name}-", "labels": wanted.labels, "annotations": wanted.annotations}
            pod = {"metadata": metadata, "spec": prepare_pod(spec, "Never", {})}
            reply = await self._context.api.request("POST", PODS.path(job.namespace), pod, {"dryRun": "All"})
            return msgspec.json.decode(reply, type=Pod).spec

        if self._last_dry_run(job):
            return
        cluster = job.spec.cluster.spec
        try:
            runner = await mutated(job.spec.job.spec, runner_metadata(job, self._context.options.pin_pods))
            scheduler = await mutated(cluster.scheduler.spec, inherit(NO_ISTIO, cluster.scheduler.metadata, own={}))
            worker = await mutated(cluster.worker.spec, inherit(NO_ISTIO, cluster.worker.metadata, own={}))
        except ApiError as error:
            if not exceeds_quota(error):
                return  # any other rejection is reported when the real pod is created
            # Leave out the pod's name, which differs in each dry run and would rewrite the status each time.
            cause = str(error).partition(" is forbidden: ")[2] or str(error)
            raise NotAccepted("QuotaExceeded", f"the job waits for quota for one of its pods: {cause}") from error
        self._dry_runs[job.key] = job.metadata.generation, JobPods(runner, scheduler, worker, JobPods.of(job).workers)


def _is_active(job: Job) -> bool:
    if job.status.finished or job.deleting or job.spec.suspend:
        return False
    try:
        job.check()
    except InvalidSetting:
        return False
    return True
