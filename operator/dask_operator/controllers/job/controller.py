"""The DaskJob controller. It stores each step in the status before deleting anything, so a crash loses no result."""

import math
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from dask_autoscaler.events import Event, node_lost
from dask_autoscaler.kube.cache import Cache
from dask_autoscaler.kube.objects import Condition, Json, Key, Object, Pod
from dask_autoscaler.kube.resources import T
from dask_autoscaler.kube.workloads import SPEC_HASH
from dask_autoscaler.problems import find_pod_problem
from dask_autoscaler.runtime.metrics import JOB_FAILED, Series
from dask_autoscaler.runtime.queue import DONE, Result
from dask_autoscaler.settings import InvalidSetting
from dask_autoscaler.text import some_of
from dask_operator import events
from dask_operator.controllers.job.admission import Admission
from dask_operator.controllers.job.progress import active_deadline, advance, has_ended, has_running_sidecar
from dask_operator.controllers.shared.base import Context, Controller, requeue_if_future
from dask_operator.controllers.shared.budgets import DisruptionBudgets, is_at_work
from dask_operator.controllers.shared.children import create_child, owned_child, set_finalizer, sync_metadata
from dask_operator.controllers.shared.conditions import (
    NotAccepted,
    accepted,
    checking_spec,
    condition,
    find_false,
    refused,
    writing_child,
)
from dask_operator.controllers.shared.monitors import SchedulerMonitors
from dask_operator.controllers.shared.usage_records import UsageRecords
from dask_operator.manifests import job as manifests
from dask_operator.manifests.guards import BUSY_RUNNER
from dask_operator.manifests.metadata import annotations_with
from dask_operator.resources.cluster import Cluster
from dask_operator.resources.job import JOBS, Job, JobStatus, JobUsage

# How long an injected proxy gets to exit by itself after the job has ended.
PROXY_GRACE = 10.0
# A refused job is retried at a fixed interval, because a backoff could overshoot its active deadline.
REFUSAL_RETRY = 2.0
# How often to look for signs of life from a runner whose node is down.
NODE_RECHECK = 2.0


class JobController(Controller[Job]):
    """Creates a job's runner, cluster and autoscaler, and removes the cluster once the result is stored."""

    def __init__(self, context: Context, monitors: SchedulerMonitors, records: UsageRecords) -> None:
        super().__init__(context, context.jobs)
        self._clusters, self._pods = context.clusters, context.workloads.pods
        self._monitors, self._records, self._admission = monitors, records, Admission(context)
        self._budgets = DisruptionBudgets(context, BUSY_RUNNER)
        self._refusals: dict[Key, NotAccepted] = {}
        self._failure_metrics: dict[Key, Series] = {}

    def forget(self, key: Key) -> None:
        self._refusals.pop(key, None)
        if metrics := self._failure_metrics.pop(key, None):
            metrics.forget()

    async def release(self, key: Key) -> None:
        await self._budgets.release(key)

    async def reconcile(self, job: Job) -> Result:
        due = await self._advance(job)
        return min(due, await self._protect_runner(self.cache.get(job.key) or job))

    async def _protect_runner(self, job: Job) -> Result:
        """The budget is there from the pod's creation. Kubernetes ignores it while the pod is pending or unready."""
        runner, notify = self._runner(job), partial(self.notify, job)
        if runner is None or runner.finished or runner.deleting:
            return await self._budgets.protect(job, None, notify)
        if job.status.finished:
            # The pod is unready once its main container has ended, and `sidecarGracePeriod` bounds this wait.
            is_stopped = runner.spec.active_deadline_seconds == 1  # by `_stop_runner`
            has_work = has_running_sidecar(job, runner) and not is_stopped
            return await self._budgets.protect(job, runner if has_work else None, notify, even_if_unready=True)
        works_unready = is_at_work(job, runner) and not runner.ready
        return await self._budgets.protect(job, runner, notify, even_if_unready=works_unready)

    async def _advance(self, job: Job) -> Result:
        job, now = await set_finalizer(self.cache, job, False), self.context.clock()
        if job.deleting:
            return DONE
        if job.status.finished:
            return await self._clean_up(job, now)
        try:
            with checking_spec():
                job.check()
        except NotAccepted as invalid:
            conditions, stage = (accepted(invalid), refused("Ready", invalid)), job.status.job_status or "JobCreated"
            await self.statuses.write(job, replace(job.status, job_status=stage, conditions=conditions))
            return DONE

        job = await self._update_status(job, now)
        if job.status.finished:
            self.notify(job, _final_event(job.status))
            return await self._clean_up(await self._record_usage(job), now)
        try:
            await self._sync_children(job, now)
            self._refusals.pop(job.key, None)
        except NotAccepted as refusal:
            self._refusals[job.key] = refusal
        job = await self._update_status(job, now)
        retry_at = now + REFUSAL_RETRY if job.key in self._refusals else _next_runner_due(job)
        is_in_doubt = (runner := self._runner(job)) is not None and self.context.is_node_down(runner)
        node_due = Result(now + NODE_RECHECK) if is_in_doubt else DONE
        return min(Result(active_deadline(job, job.status)), requeue_if_future(retry_at, now), node_due)

    def _runner(self, job: Job) -> Pod | None:
        return owned_child(self._pods, manifests.runner_key(job.key), job)

    def _cluster(self, job: Job) -> Cluster | None:
        return owned_child(self._clusters, job.key, job)

    def _is_lost(self, job: Job, runner: Pod | None, now: float) -> bool:
        """A runner on a node that is down shows that it is alive only by its connection to the job's scheduler."""
        is_down = runner is not None and not has_ended(job, runner) and self.context.is_node_down(runner)
        if monitor := self._monitors.get(job.key):
            monitor.count_clients(JOBS.kind, is_down)
        if runner is None or not is_down:
            return False
        has_no_client = monitor is not None and monitor.view.load is not None and monitor.view.load.clients == 0
        return not runner.running or has_no_client or now >= self._monitors.silent_at(job.key)

    async def _update_status(self, job: Job, now: float) -> Job:
        runner, cluster = self._runner(job), self._cluster(job)
        if runner and runner.uid == job.status.dismissed_runner_uid:
            runner = None
        is_lost = self._is_lost(job, runner, now)
        status = advance(job, runner, cluster is not None, now, is_lost=is_lost)
        if runner and is_lost and status.job_status != "Failed":  # a job's failure is an Event in itself
            self.notify(job, node_lost(runner.spec.node_name, f"the runner pod {runner.name}"))
        joined = cluster.status.joined_replicas if cluster and not cluster.deleting and not status.finished else 0
        status = replace(status, workers=joined or 0)
        if not status.finished:
            refusal = self._refusals.get(job.key)
            suspended = condition("Suspended", job.spec.suspend, "Suspended" if job.spec.suspend else "Active")
            ready = refused("Ready", refusal) if refusal else _ready(job, runner, cluster, now)
            status = replace(status, conditions=(accepted(refusal), ready, suspended))
        return await self.statuses.write(job, status)

    async def _sync_children(self, job: Job, now: float) -> None:
        runner, cluster = self._runner(job), self._cluster(job)
        backing_off = now < _next_runner_due(job)
        if runner and runner.uid == job.status.dismissed_runner_uid:
            # A failed pod stays during the backoff, so that its log can be read.
            if not runner.deleting and (job.spec.suspend or not backing_off):
                await self._pods.delete(runner)
        elif runner:
            await sync_metadata(self._pods, runner, manifests.runner_metadata(job, self.context.options.pin_pods))
        if job.spec.suspend:
            await self._remove_cluster(job)
            return
        if runner is None:
            if job.status.runner_uid or backing_off:
                return
            await self._admission.check(job)
            await self._start_runner(job)
        with writing_child("spec.cluster"):
            cluster = await self._ensure(self._clusters, cluster, manifests.job_cluster(job), job)
            await sync_metadata(self._clusters, cluster, manifests.job_cluster_metadata(job))
        await self._ensure_autoscaler(job, cluster)

    async def _start_runner(self, job: Job) -> None:
        """The runner is created before the cluster, whose workers could otherwise use up the quota that it needs."""
        taken = self._clusters.get(job.key)
        if taken and not taken.is_controlled_by(job):
            # This raises with the reason. It comes first, so that the runner never uses someone else's cluster.
            await create_child(self.context.api, self._clusters, manifests.job_cluster(job), job)
        try:
            with writing_child("spec.job"):
                runner = manifests.runner_pod(job, self.context.options.pin_pods)
                await create_child(self.context.api, self._pods, runner, job)
        except NotAccepted as refusal:
            if refusal.reason == "QuotaExceeded":
                await self._remove_cluster(job)  # an earlier attempt's cluster may be using that quota
            raise

    async def _ensure_autoscaler(self, job: Job, cluster: Cluster) -> None:
        autoscalers = self.context.autoscalers
        existing = owned_child(autoscalers, job.key, cluster)
        if job.spec.autoscaler and not cluster.deleting:
            with writing_child("spec.autoscaler"):
                await self._ensure(autoscalers, existing, manifests.job_autoscaler(job, cluster), cluster)
        elif existing and SPEC_HASH in existing.metadata.annotations:  # without the hash, the runner created it
            await autoscalers.delete(existing)

    async def _ensure(self, cache: Cache[T], child: T | None, manifest: Json, owner: Object) -> T:
        if child is None:
            return await create_child(self.context.api, cache, manifest, owner)
        wanted, stamped = manifest["metadata"]["annotations"][SPEC_HASH], child.metadata.annotations.get(SPEC_HASH)
        if stamped == wanted or child.deleting:
            return child
        spec = {"/spec": manifest["spec"]} if stamped else {}  # an adopted child has no hash, and keeps its spec
        return await cache.replace(child, spec | annotations_with(child, {SPEC_HASH: wanted}))

    async def _remove_cluster(self, job: Job) -> None:
        if (cluster := self._cluster(job)) and not cluster.deleting:
            await self._clusters.delete(cluster)

    async def _record_usage(self, job: Job) -> Job:
        with self.queue.slot_released():
            used = await self._records.finalize(job)
        usage = JobUsage(round(used.pod_seconds), round(used.tasks))
        return await self.statuses.write(job, replace(job.status, usage=usage))

    async def _clean_up(self, job: Job, now: float) -> Result:
        if job.status.usage is None and self._cluster(job):
            job = await self._record_usage(job)
        await self._remove_cluster(job)
        ended = job.status.end_time.timestamp() if job.status.end_time else job.created
        if job.status.job_status == "Failed":
            self._failure_metrics.setdefault(job.key, Series(*job.key)).of(JOB_FAILED).set(ended)
        runner = self._runner(job)
        if runner and not runner.finished and has_ended(job, runner) and has_running_sidecar(job, runner):
            with suppress(InvalidSetting):
                if now < (grace_ends := ended + job.spec.job.sidecar_seconds):
                    return Result(grace_ends)
        ttl = job.spec.ttl_seconds_after_finished
        expires_at = math.inf if ttl is None else ended + ttl
        if now >= expires_at:
            await self.cache.delete(job, if_unchanged=True)
            return DONE
        already_stopped = runner is not None and runner.spec.active_deadline_seconds == 1  # by `_stop_runner`
        if runner is None or runner.finished or runner.deleting or already_stopped:
            return Result(expires_at)
        if has_ended(job, runner) and not has_running_sidecar(job, runner) and now < ended + PROXY_GRACE:
            return Result(min(expires_at, ended + PROXY_GRACE))
        await self._stop_runner(job, runner)
        return Result(expires_at)

    async def _stop_runner(self, job: Job, runner: Pod) -> None:
        """Setting activeDeadlineSeconds stops the pod and keeps its logs, but sets its phase to Failed.

        Flyte reads that phase as the job's result, so the pod of a successful Flyte job is deleted instead.
        """
        for_flyte = manifests.main_containers(job) == [manifests.FLYTE_CONTAINER]
        has_kubelet = runner.running and not self.context.is_node_down(runner)
        if has_kubelet and not (for_flyte and job.status.job_status == "Successful"):
            await self._pods.patch(runner, {"spec": {"activeDeadlineSeconds": 1}})
        else:
            await self._pods.delete(runner)


def _ready(job: Job, runner: Pod | None, cluster: Cluster | None, now: float) -> Condition:
    if job.spec.suspend:
        return condition("Ready", False, "Suspended")
    if runner and (problem := find_pod_problem(runner, now)):
        return condition("Ready", False, problem.reason, problem.message)
    for name in ("Accepted", "PodsHealthy"):
        if cluster and (found := find_false(cluster.status.conditions, name)):
            return condition("Ready", False, found.reason, f"the job's cluster: {found.message}")
    if runner is None or not runner.running:
        return condition("Ready", False, "Starting")
    mains = manifests.main_containers(job)
    fix = "to wait for only one, name it in the kubectl.kubernetes.io/default-container annotation"
    message = f"the job ends when all of {some_of(mains, 5)} have ended; {fix}" if len(mains) > 1 else ""
    return condition("Ready", True, "Running", message)


def _next_runner_due(job: Job) -> float:
    return job.status.retry_time.timestamp() if job.status.retry_time else -math.inf


def _final_event(status: JobStatus) -> Event:
    outcome = status.conditions[0]
    return events.job_ended(outcome.reason, outcome.message, failed=outcome.type == "Failed")
