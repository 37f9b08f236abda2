"""Wires the controllers together, maps watch events to the objects to reconcile, and runs leader election."""

import gc
import logging
import socket
import uuid
from collections.abc import Callable, Coroutine, Iterable
from functools import partial
from typing import Any

import anyio
from anyio.abc import TaskGroup

from dask_autoscaler.kube.api import Api
from dask_autoscaler.kube.cache import Cache
from dask_autoscaler.kube.lease import Election
from dask_autoscaler.kube.objects import Deployment, Key, Object, Service
from dask_autoscaler.kube.resources import Hpa
from dask_autoscaler.kube.workloads import GROUP_LABEL
from dask_autoscaler.nodes import Node
from dask_autoscaler.quota.costs import Quota
from dask_autoscaler.runtime.metrics import LEADING
from dask_autoscaler.runtime.service import Health
from dask_operator.controllers.autoscaler import AutoscalerController
from dask_operator.controllers.cluster.controller import ClusterController
from dask_operator.controllers.grace_periods import GracePeriods
from dask_operator.controllers.job.controller import JobController
from dask_operator.controllers.shared.base import DEBOUNCE, Context, Controller, GroupSummary
from dask_operator.controllers.shared.conditions import find_false
from dask_operator.controllers.shared.guards import Guards
from dask_operator.controllers.shared.monitors import SchedulerMonitors
from dask_operator.controllers.shared.quotas import NamespaceQuotas
from dask_operator.controllers.shared.stuck_pods import StuckPods
from dask_operator.controllers.shared.unreadable import UnreadableReporter
from dask_operator.controllers.shared.usage_records import UsageRecords
from dask_operator.controllers.workergroup.controller import WorkerGroupController
from dask_operator.manifests.metadata import CLUSTER_LABEL, COMPONENT_LABEL, cluster_of
from dask_operator.options import Options
from dask_operator.preflight import Grants, check_cluster, find_grants
from dask_operator.resources.autoscaler import Autoscaler
from dask_operator.resources.cluster import CLUSTERS
from dask_operator.resources.job import JOBS
from dask_operator.resources.workergroup import WORKER_GROUPS, WorkerGroup

logger = logging.getLogger(__name__)


async def run_operator(options: Options, health: Health) -> None:
    # The caches hold many small, long-lived objects, which Python's garbage collector would keep rescanning.
    gc.set_threshold(10_000)
    async with Api.connect(options.kubeconfig) as api:
        await check_cluster(api, options)
        grants = await find_grants(api, options)

        async def lead() -> None:
            async with anyio.create_task_group() as tasks:
                await Manager(api, options, grants, tasks).run(health)

        if options.lease:
            health.ready = True  # a standby is ready too, or a rolling update could never finish
            # A pod keeps its name through a restart, so it can resume its own lease at once.
            identity = socket.gethostname() + ("" if api.credentials.in_pod else f"-{uuid.uuid4().hex[:8]}")
            await Election(api, Key(api.credentials.namespace, options.lease), identity).run(lead)
        else:
            await lead()


class Manager:
    """Lasts for one term as leader. The controllers know neither each other nor the manager."""

    def __init__(self, api: Api, options: Options, grants: Grants, tasks: TaskGroup) -> None:
        context = self._context = Context(api, options, grants.policies, grants.budgets)
        self._tasks = tasks
        self._caches: tuple[Cache[Any], ...] = (*context.required_caches, context.hpas, context.quotas)
        if grants.reads_nodes:
            self._caches += (context.nodes,)

        monitors = self._monitors = SchedulerMonitors(context, tasks, self._wake_cluster, self._on_load)
        stuck_pods, records = StuckPods(context, grants.reads_nodes), UsageRecords(context, monitors)
        quotas = NamespaceQuotas(context, self._wake_groups)
        self._groups = WorkerGroupController(context, monitors, stuck_pods, records, quotas, self._on_summary)
        self._clusters = ClusterController(context, monitors, stuck_pods)
        self._autoscalers = AutoscalerController(context, context.autoscalers)
        self._jobs = JobController(context, monitors, records)
        self._loops: list[Callable[[], Coroutine[Any, Any, None]]] = [
            context.recorder.run,
            *(controller.run for controller in (self._clusters, self._groups, self._autoscalers, self._jobs)),
            records.run,
            records.history.run,
            GracePeriods(context, monitors).run,
            quotas.run,
            *(UnreadableReporter(context, cache).run for cache in self._caches),
        ]

        # We write these statuses ourselves, so a change to one is news only to the job that owns the cluster.
        context.clusters.listen(lambda cluster: self._wake_cluster(cluster.key), to_status=False)
        context.clusters.listen(lambda cluster: self._wake_job(cluster.key))
        context.groups.listen(self._on_group, to_status=False)
        context.autoscalers.listen(self._on_autoscaler, to_status=False)
        context.nodes.listen(self._on_node)
        context.hpas.listen(self._on_hpa)
        context.quotas.listen(self._on_quota)
        context.jobs.listen(lambda job: self._jobs.queue.add(job.key))
        for children in (context.services, *context.workloads.caches):
            children.listen(self._on_child)
        for guards in (context.policies, context.budgets):
            guards.cache.listen(partial(self._on_guard, guards), to_status=False)
        context.all_services.listen(self._on_any_service)
        context.workloads.pods.listen(self._on_pod_labels, to_status=False)

    async def run(self, health: Health) -> None:
        health.watches = self._caches
        try:
            for cache in self._caches:
                self._tasks.start_soon(cache.run)
            for cache in self._caches:
                await cache.wait_until_listed()
            for loop in self._loops:
                self._tasks.start_soon(loop)
            health.ready = True
            LEADING.set(1)
            logger.info("watching %s", ", ".join(self._context.options.namespaces) or "all namespaces")
            await anyio.sleep_forever()
        finally:
            health.watches = ()
            LEADING.set(0)

    def _wake_cluster(self, cluster: Key) -> None:
        """Queue the cluster, its groups and its autoscalers."""
        self._clusters.queue.add(cluster)
        for group in self._groups.cache.under(cluster):
            self._groups.wake(group.key)
        self._wake_autoscalers(cluster)

    def _wake_groups(self, namespace: str, names: Iterable[str]) -> None:
        self._groups.wake_named(namespace, names)

    def _wake_autoscalers(self, cluster: Key) -> None:
        for autoscaler in self._autoscalers.cache.under(cluster):
            self._autoscalers.queue.add(autoscaler.key)

    def _wake_adaptive_groups(self, cluster: Key) -> None:
        for autoscaler in self._autoscalers.cache.under(cluster):
            self._groups.wake(autoscaler.group_key, urgent=True)

    def _on_load(self, cluster: Key) -> None:
        """The load shows which tasks wait to run alone, so it can be news to a group of fixed size too."""
        self._wake_adaptive_groups(cluster)
        if (monitor := self._monitors.get(cluster)) and monitor.view.isolates_tasks:
            for group in self._groups.cache.under(cluster):
                self._groups.wake(group.key, urgent=True)

    def _wake_job(self, job: Key) -> None:
        if self._jobs.cache.get(job):
            self._jobs.queue.add(job)

    def _on_summary(self, group: WorkerGroup, before: GroupSummary | None, summary: GroupSummary) -> None:
        if before is None or before.status != summary.status:
            self._clusters.queue.debounce(group.cluster_key, DEBOUNCE)
        if before is None or before.sizing != summary.sizing:
            self._wake_autoscalers(group.cluster_key)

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
        for group in self._groups.cache.under(autoscaler.cluster_key):  # spec.workerGroup may have changed
            self._groups.wake(group.key)
        self._wake_job(autoscaler.cluster_key)

    def _on_node(self, node: Node) -> None:
        for pod in self._context.workloads.pods.under(node.key):
            self._on_child(pod)

    def _on_hpa(self, hpa: Hpa) -> None:
        """The HPA's target may have changed, so any autoscaler in its namespace can be affected."""
        for autoscaler in self._autoscalers.cache:
            if autoscaler.namespace == hpa.namespace:
                self._on_autoscaler(autoscaler)

    def _on_quota(self, quota: Quota) -> None:
        controllers: tuple[Controller[Any], ...] = (self._clusters, self._groups, self._jobs)
        for controller in controllers:
            for target in controller.cache:
                refusal = target.namespace == quota.namespace and find_false(target.status.conditions, "Accepted")
                if refusal and refusal.reason == "QuotaExceeded":
                    controller.queue.debounce(target.key, 10 * DEBOUNCE)

    def _on_guard(self, guards: Guards, guard: Object) -> None:
        """Someone else's policy or budget may select the pods of any cluster or job in its namespace."""
        parent = guards.kind.parent_of(guard)
        controllers: tuple[Controller[Any], ...] = (self._clusters, self._jobs)
        for controller in controllers:
            for key in [parent] if parent else [target.key for target in controller.cache.under(guard.namespace)]:
                controller.queue.debounce(key, DEBOUNCE)

    def _on_any_service(self, service: Service) -> None:
        if name := service.spec.selector.get(CLUSTER_LABEL):
            self._clusters.queue.debounce(Key(service.namespace, name), DEBOUNCE)
        elif service.spec.is_exposed:
            for cluster in self._clusters.cache.under(service.namespace):
                self._clusters.queue.debounce(cluster.key, DEBOUNCE)

    def _on_pod_labels(self, pod: Object) -> None:
        """Our policy must leave out a pod that someone else's has come to select."""
        if self._context.policies.of_others(pod.namespace):
            self._clusters.queue.debounce(cluster_of(pod), DEBOUNCE)

    def _on_child(self, child: Object) -> None:
        labels, owner = child.metadata.labels, child.controller
        if owner and owner.kind == WORKER_GROUPS.kind:
            self._groups.wake(Key(child.namespace, owner.name))
        elif owner and owner.kind == CLUSTERS.kind and isinstance(child, Deployment) and not child.spec.replicas:
            self._wake_cluster(Key(child.namespace, owner.name))  # the cluster's suspension has taken effect
        elif owner and owner.kind == CLUSTERS.kind:
            self._clusters.queue.debounce(Key(child.namespace, owner.name), DEBOUNCE)
        elif owner and owner.kind == JOBS.kind:
            self._jobs.queue.add(Key(child.namespace, owner.name))
            self._clusters.queue.debounce(Key(child.namespace, owner.name), DEBOUNCE)  # a runner protects its scheduler
        elif GROUP_LABEL in labels:
            self._groups.wake(Key(child.namespace, labels[GROUP_LABEL]))
        elif labels.get(COMPONENT_LABEL) == "scheduler":
            self._clusters.queue.debounce(cluster_of(child), DEBOUNCE)
