"""Wires the controllers together, says which of them each change wakes, and runs them, alone or when elected."""

import gc
import logging
import socket
import uuid
from typing import Any

import anyio
from anyio.abc import TaskGroup

from dask_autoscaler.kube.api import Api
from dask_autoscaler.kube.cache import Cache
from dask_autoscaler.kube.events import Recorder
from dask_autoscaler.kube.hpa import HPAS, Hpa
from dask_autoscaler.kube.lease import Election
from dask_autoscaler.kube.quotas import QUOTAS, Quota
from dask_autoscaler.kube.resources import SERVICES
from dask_autoscaler.model.clock import Clock
from dask_autoscaler.model.objects import Deployment, Key, Object, find_condition
from dask_autoscaler.runtime.metrics import LEADING
from dask_autoscaler.runtime.service import Health
from dask_operator.controllers.autoscaler.controller import AutoscalerController
from dask_operator.controllers.cluster.controller import ClusterController
from dask_operator.controllers.job.controller import JobController
from dask_operator.controllers.shared.base import DEBOUNCE, Context, Controller
from dask_operator.controllers.shared.hpas import hpa_on_group
from dask_operator.controllers.shared.quota_retries import QuotaRetries
from dask_operator.controllers.shared.schedulers import Schedulers
from dask_operator.controllers.shared.stuck_pods import StuckPods
from dask_operator.controllers.shared.summaries import GroupSummary
from dask_operator.controllers.shared.unreadable import report_unreadable
from dask_operator.controllers.shared.usage_records import UsageRecords
from dask_operator.controllers.shared.workloads import Workloads
from dask_operator.controllers.workergroup.controller import WorkerGroupController
from dask_operator.controllers.workergroup.lingering import LingeringPods
from dask_operator.manifests.metadata import CLUSTER_LABEL, COMPONENT_LABEL, GROUP_LABEL, cluster_of
from dask_operator.options import Options
from dask_operator.preflight import OptionalRights, check_cluster, optional_rights
from dask_operator.resources.autoscaler import AUTOSCALERS, Autoscaler
from dask_operator.resources.cluster import CLUSTERS
from dask_operator.resources.job import JOBS
from dask_operator.resources.workergroup import WORKER_GROUPS, WorkerGroup

logger = logging.getLogger(__name__)


async def run_operator(options: Options, health: Health) -> None:
    # The caches are many small objects that live long, which the collector would keep going over.
    gc.set_threshold(10_000)
    async with Api.connect(options.kubeconfig) as api:
        await check_cluster(api, options)
        rights = await optional_rights(api, options)

        async def lead() -> None:
            async with anyio.create_task_group() as tasks:
                await Manager(api, options, rights, api.clock, tasks).run(health)

        if options.lease:
            health.ready = True  # a standby is ready too, or a rolling update could never finish
            # A pod keeps its name through a restart, so it can resume its own lease at once.
            identity = socket.gethostname() + ("" if api.credentials.in_pod else f"-{uuid.uuid4().hex[:8]}")
            await Election(api, Key(api.credentials.namespace, options.lease), identity).run(lead)
        else:
            await lead()


class Manager:
    """One term as the leader, with caches of its own. No controller knows of another, or of this."""

    def __init__(self, api: Api, options: Options, rights: OptionalRights, clock: Clock, tasks: TaskGroup) -> None:
        namespaces = self._namespaces = options.namespaces
        clusters = Cache(api, CLUSTERS, namespaces)
        groups = Cache(api, WORKER_GROUPS, namespaces, index=lambda group: group.cluster_key)
        autoscalers = Cache(api, AUTOSCALERS, namespaces, index=lambda autoscaler: autoscaler.cluster_key)
        jobs = Cache(api, JOBS, namespaces, index=lambda job: job.namespace)
        services = Cache(api, SERVICES, namespaces, labels=CLUSTER_LABEL)
        workloads = Workloads.watched_in(api, namespaces)
        self._caches: tuple[Cache[Any], ...] = (clusters, groups, autoscalers, jobs, services, *workloads.caches)
        hpas = Cache(api, HPAS, namespaces, index=lambda hpa: hpa.namespace)
        quotas = Cache(api, QUOTAS, namespaces, index=lambda quota: quota.namespace)
        self._caches += (hpas,) * rights.reads_hpas + (quotas,) * rights.reads_quotas

        def hpa_of(group: WorkerGroup) -> str:
            return hpa_on_group(hpas.under(group.namespace), group)

        self._tasks = tasks
        context = self._context = Context(api, Recorder(api, clock), clock, self._refresh)
        schedulers = Schedulers(
            context, options.scheduler_access, tasks, self._wake_cluster, self._wake_adaptive_groups
        )
        stuck_pods = StuckPods(context, workloads.pods, rights.reads_nodes)
        self._records = UsageRecords(context, clusters, jobs, schedulers.get)
        self._groups = WorkerGroupController(
            context,
            groups,
            clusters,
            autoscalers,
            services,
            workloads,
            schedulers.get,
            hpa_of,
            stuck_pods,
            self._records,
            options,
            self._on_summary,
        )
        summary_of = self._groups.summary_of
        self._clusters = ClusterController(
            context, clusters, groups, services, workloads, schedulers, stuck_pods, summary_of
        )
        self._autoscalers = AutoscalerController(context, autoscalers, clusters, groups, summary_of, hpa_of)
        self._lingering = LingeringPods(context, workloads, schedulers.get)
        self._jobs = JobController(context, jobs, clusters, autoscalers, workloads.pods, quotas, self._records)
        self._quota_retries = QuotaRetries(context, quotas, workloads.deployments)

        # We write these statuses ourselves, so only a job has anything to learn from them.
        clusters.listen(lambda cluster: self._wake_cluster(cluster.key), to_status=False)
        clusters.listen(lambda cluster: self._wake_job(cluster.key))
        groups.listen(self._on_group, to_status=False)
        autoscalers.listen(self._on_autoscaler, to_status=False)
        hpas.listen(self._on_hpa)
        quotas.listen(self._on_quota)
        jobs.listen(lambda job: self._jobs.queue.add(job.key))
        for children in (services, *workloads.caches):
            children.listen(self._on_child)

    async def run(self, health: Health) -> None:
        health.watches = self._caches
        try:
            for cache in self._caches:
                self._tasks.start_soon(cache.run)
            for cache in self._caches:
                await cache.wait_until_listed()
            for part in (
                self._context.recorder,
                self._clusters,
                self._groups,
                self._autoscalers,
                self._jobs,
                self._lingering,
                self._records,
                self._quota_retries,
            ):
                self._tasks.start_soon(part.run)
            self._tasks.start_soon(report_unreadable, self._caches, self._context.recorder, self._context.clock)
            health.ready = True
            LEADING.set(1)
            logger.info("watching %s", ", ".join(self._namespaces) or "all namespaces")
            await anyio.sleep_forever()
        finally:
            health.watches = ()
            LEADING.set(0)

    async def _refresh(self, namespace: str) -> None:
        for cache in self._caches:
            await cache.refresh(namespace)

    def _wake_cluster(self, cluster: Key) -> None:
        """Run the cluster and everything that belongs to it."""
        self._clusters.queue.add(cluster)
        for group in self._groups.cache.under(cluster):
            self._groups.wake(group.key)
        self._wake_autoscalers(cluster)

    def _wake_autoscalers(self, cluster: Key) -> None:
        for autoscaler in self._autoscalers.cache.under(cluster):
            self._autoscalers.queue.add(autoscaler.key)

    def _wake_adaptive_groups(self, cluster: Key) -> None:
        for autoscaler in self._autoscalers.cache.under(cluster):
            self._groups.wake(autoscaler.group_key, urgent=True)

    def _wake_job(self, job: Key) -> None:
        if self._jobs.cache.get(job):
            self._jobs.queue.add(job)

    def _on_summary(self, group: WorkerGroup, before: GroupSummary | None, summary: GroupSummary) -> None:
        if before is None or before.status != summary.status:
            self._clusters.queue.debounce(group.cluster_key, DEBOUNCE)
        if before is None or before.sizing != summary.sizing:
            self._wake_autoscalers(group.cluster_key)
        if before is None or before.pool != summary.pool:
            for autoscaler in self._autoscalers.cache.under(group.cluster_key):
                if autoscaler.group_key != group.key:
                    self._groups.wake(autoscaler.group_key)

    def _on_group(self, group: WorkerGroup) -> None:
        self._groups.queue.add(group.key)
        self._clusters.queue.debounce(group.cluster_key, DEBOUNCE)
        self._wake_autoscalers(group.cluster_key)
        self._wake_adaptive_groups(group.cluster_key)
        if group.is_default and self._clusters.cache.get(group.cluster_key) is None:
            self._wake_cluster(group.cluster_key)

    def _on_autoscaler(self, autoscaler: Autoscaler) -> None:
        self._autoscalers.queue.add(autoscaler.key)
        self._wake_autoscalers(autoscaler.cluster_key)
        for group in self._groups.cache.under(autoscaler.cluster_key):  # it may have left one group for another
            self._groups.wake(group.key)
        self._wake_job(autoscaler.cluster_key)

    def _on_hpa(self, hpa: Hpa) -> None:
        """It may have left one target for another."""
        for autoscaler in self._autoscalers.cache:
            if autoscaler.namespace == hpa.namespace:
                self._on_autoscaler(autoscaler)

    def _on_quota(self, quota: Quota) -> None:
        controllers: tuple[Controller[Any], ...] = (self._clusters, self._groups, self._jobs)
        for controller in controllers:
            for each in (each for each in controller.cache if each.namespace == quota.namespace):
                if (
                    accepted := find_condition(each.status.conditions, "Accepted")
                ) and accepted.reason == "QuotaExceeded":
                    controller.queue.debounce(each.key, 10 * DEBOUNCE)

    def _on_child(self, child: Object) -> None:
        labels, owner = child.metadata.labels, child.controller
        if owner and owner.kind == WORKER_GROUPS.kind:
            self._groups.wake(Key(child.namespace, owner.name))
        elif owner and owner.kind == CLUSTERS.kind and isinstance(child, Deployment) and not child.spec.replicas:
            self._wake_cluster(Key(child.namespace, owner.name))  # its suspension has taken effect
        elif owner and owner.kind == CLUSTERS.kind:
            self._clusters.queue.debounce(Key(child.namespace, owner.name), DEBOUNCE)
        elif owner and owner.kind == JOBS.kind:
            self._jobs.queue.add(Key(child.namespace, owner.name))
        elif GROUP_LABEL in labels:
            self._groups.wake(Key(child.namespace, labels[GROUP_LABEL]))
        elif labels.get(COMPONENT_LABEL) == "scheduler":
            self._clusters.queue.debounce(cluster_of(child), DEBOUNCE)
