"""Lets jobs that share a quota start in order of age, each only when all that it needs is there."""

import msgspec

from dask_autoscaler.kube.api import Api, ApiError
from dask_autoscaler.kube.cache import Cache
from dask_autoscaler.kube.quotas import Quota
from dask_autoscaler.kube.resources import PODS
from dask_autoscaler.model.objects import Json, Key, Pod, Untyped, find_condition
from dask_autoscaler.model.settings import InvalidSetting
from dask_autoscaler.model.text import count, some_of
from dask_operator.controllers.job.room import Needs, Tenant, can_never_fit, shortages
from dask_operator.controllers.shared.children import owned_child
from dask_operator.controllers.shared.conditions import Blocked
from dask_operator.manifests.job import runner_key, runner_metadata
from dask_operator.manifests.metadata import COMPONENT_LABEL, NO_ISTIO, inherit
from dask_operator.manifests.pods import prepare_pod
from dask_operator.resources.cluster import Cluster
from dask_operator.resources.common import ChildMetadata
from dask_operator.resources.job import Job


class Admission:
    """A job is in from its first runner or cluster on. It is never sent back, so no script starts twice."""

    def __init__(
        self, api: Api, jobs: Cache[Job], clusters: Cache[Cluster], pods: Cache[Pod], quotas: Cache[Quota]
    ) -> None:
        self._api, self._jobs, self._clusters, self._pods, self._quotas = api, jobs, clusters, pods, quotas
        self._needs: dict[Key, tuple[int, Needs]] = {}
        # Creation times are whole seconds. The version at which we first saw a job tells those apart.
        self._arrivals: dict[Key, int] = {}
        jobs.listen(self._on_job)

    async def reason_to_wait(self, job: Job) -> str:
        quotas = self._quotas.under(job.namespace)
        if not quotas or self._is_in(job):
            return ""
        if why := self._obstacle(job, quotas):
            return why
        await self._learn_needs(job)
        return self._obstacle(job, self._quotas.under(job.namespace))

    def _obstacle(self, job: Job, quotas: list[Quota]) -> str:
        others = [each for each in self._jobs.under(job.namespace) if each.uid != job.uid and _is_active(each)]
        older = [each for each in others if self._age(each) < self._age(job) and self._is_queued(each, quotas)]
        if older and not can_never_fit(self._needs_of(job), quotas):
            names = some_of([each.name for each in sorted(older, key=self._age)])
            return f"it waits its turn for the namespace's quota, behind {count(len(older), 'older job')}: {names}"
        tenants = {each.name: self._as_tenant(each) for each in others if self._is_in(each)}
        if short := next(shortages(self._needs_of(job), quotas, list(tenants.values())), None):
            return f"it waits for {short}" + (f"; running now: {some_of(sorted(tenants))}" if tenants else "")
        return ""

    def _on_job(self, job: Job) -> None:
        if self._jobs.get(job.key):
            self._arrivals.setdefault(job.key, job.version)
        else:
            self._arrivals.pop(job.key, None)
            self._needs.pop(job.key, None)

    def _age(self, job: Job) -> tuple[float, int, str]:
        return job.created, self._arrivals.get(job.key, 0), job.name

    def _is_in(self, job: Job) -> bool:
        cluster, runner = owned_child(self._clusters, job.key, job), owned_child(self._pods, runner_key(job.key), job)
        return any(each and not each.deleting for each in (cluster, runner))

    def _is_queued(self, job: Job, quotas: list[Quota]) -> bool:
        """One that could not start in any case holds up no other."""
        accepted = find_condition(job.status.conditions, "Accepted")
        stuck = accepted is not None and accepted.status == "False" and accepted.reason != "QuotaExceeded"
        return not (stuck or self._is_in(job) or can_never_fit(self._needs_of(job), quotas))

    def _as_tenant(self, job: Job) -> Tenant:
        parts = [
            pod.metadata.labels.get(COMPONENT_LABEL)
            for pod in self._pods.under(job.key)
            if not (pod.finished or pod.deleting)
        ]
        return Tenant(self._needs_of(job), "job-runner" in parts, "scheduler" in parts, parts.count("worker"))

    def _needs_of(self, job: Job) -> Needs:
        generation, needs = self._needs.get(job.key, (None, None))
        return needs if needs and generation == job.metadata.generation else Needs.of(job)

    async def _learn_needs(self, job: Job) -> None:
        """A dry run shows the defaults and the containers that admission adds."""

        async def as_admitted(spec: Json, wanted: ChildMetadata) -> Json:
            metadata = {"generateName": f"{job.name}-", "labels": wanted.labels, "annotations": wanted.annotations}
            pod = {"metadata": metadata, "spec": prepare_pod(spec, "Never", {})}
            reply = await self._api.request("POST", PODS.path(job.namespace), pod, {"dryRun": "All"})
            return msgspec.json.decode(reply, type=Untyped).spec

        if self._needs.get(job.key, (None,))[0] != job.metadata.generation:
            written, cluster = Needs.of(job), job.spec.cluster.spec
            try:
                self._needs[job.key] = (
                    job.metadata.generation,
                    Needs(
                        await as_admitted(written.runner, runner_metadata(job)),
                        await as_admitted(written.scheduler, inherit(NO_ISTIO, cluster.scheduler.metadata, own={})),
                        await as_admitted(written.worker, inherit(NO_ISTIO, cluster.worker.metadata, own={})),
                        written.workers,
                    ),
                )
            except ApiError as error:
                # Any other refusal is reported when the real pod meets it.
                if "exceeded quota" in str(error):
                    raise Blocked(
                        "QuotaExceeded", f"it waits for room for one of its pods: {_without_name(error)}"
                    ) from error


def _without_name(error: ApiError) -> str:
    """A dry run's pod has another name each time."""
    return str(error).partition(" is forbidden: ")[2] or str(error)


def _is_active(job: Job) -> bool:
    if job.status.finished or job.deleting or job.spec.suspend:
        return False
    try:
        job.check()
    except InvalidSetting:
        return False
    return True
