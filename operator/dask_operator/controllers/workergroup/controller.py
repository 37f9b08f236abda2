"""The DaskWorkerGroup controller: the only one that sizes a group, and creates, drains or deletes its workers."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from dask_autoscaler.drain.causes import Request
from dask_autoscaler.events import Event
from dask_autoscaler.kube.objects import Key
from dask_autoscaler.kube.resources import reference_to
from dask_autoscaler.kube.workloads import deployments_of
from dask_autoscaler.observed import Protections
from dask_autoscaler.plan import Report
from dask_autoscaler.planner import Planner
from dask_autoscaler.reconcile import Reconciler
from dask_autoscaler.report import GroupReporter
from dask_autoscaler.runtime.metrics import Series
from dask_autoscaler.runtime.queue import DONE, Result, for_each
from dask_autoscaler.scheduler.monitor import Monitor, SchedulerPort
from dask_autoscaler.usage.accountant import ACCOUNTING_INTERVAL, Accountant
from dask_operator import events
from dask_operator.controllers.shared.base import (
    DEBOUNCE,
    PROBLEM_RECHECK,
    Context,
    Controller,
    GroupSummary,
    SizingSummary,
)
from dask_operator.controllers.shared.children import adopt, is_orphan, owned_child, set_finalizer
from dask_operator.controllers.shared.conditions import NotAccepted, checking_spec
from dask_operator.controllers.shared.membership import (
    delete_if_cluster_is_gone,
    join_cluster,
)
from dask_operator.controllers.shared.monitors import SchedulerMonitors
from dask_operator.controllers.shared.quotas import NamespaceQuotas
from dask_operator.controllers.shared.scheduler_update import awaits_scheduler, old_address
from dask_operator.controllers.shared.stuck_pods import StuckPods
from dask_operator.controllers.shared.usage_records import UsageRecords
from dask_operator.controllers.workergroup.counts import count_to_restore
from dask_operator.controllers.workergroup.fleet import GroupFleet, GroupWorkers
from dask_operator.controllers.workergroup.observe import GroupShapes, cluster_of_group, group_config, workload_key_of
from dask_operator.controllers.workergroup.status import (
    describe_group,
    describe_refusal,
    describe_suspension,
    stored_request,
)
from dask_operator.manifests.metadata import identity
from dask_operator.manifests.scheduler import SchedulerAddress, scheduler_address, scheduler_key
from dask_operator.manifests.workers import WorkerTemplate, is_worker_of
from dask_operator.resources.autoscaler import AUTOSCALERS, Autoscaler
from dask_operator.resources.cluster import Cluster
from dask_operator.resources.job import JOBS
from dask_operator.resources.workergroup import WORKER_GROUPS, WorkerGroup, WorkerPolicy

_DEBOUNCE_PER_POD = 0.0005


@dataclass(frozen=True)
class _GroupState:
    """What the controller keeps for one group between reconciles."""

    planner: Planner
    scheduler: SchedulerPort
    reconciler: Reconciler
    workers: GroupWorkers
    reporter: GroupReporter
    # As the group's status had it when this state was made.
    stored_request: Request | None


class WorkerGroupController(Controller[WorkerGroup]):
    """Reconciles each group with its cluster's planner, and publishes the outcome in `context.summaries`."""

    def __init__(
        self,
        context: Context,
        monitors: SchedulerMonitors,
        stuck_pods: StuckPods,
        records: UsageRecords,
        quotas: NamespaceQuotas,
        on_summary: Callable[[WorkerGroup, GroupSummary | None, GroupSummary], None],
    ) -> None:
        super().__init__(context, context.groups)
        self._workloads, self._summaries = context.workloads, context.summaries
        self._monitors, self._stuck_pods, self._records, self._on_summary = monitors, stuck_pods, records, on_summary
        self._quotas = quotas
        self._states: dict[Key, _GroupState] = {}
        self._shapes = GroupShapes()
        # A cluster's planner lasts for as long as its monitor does.
        self._planners: WeakKeyDictionary[Monitor, Planner] = WeakKeyDictionary()

    def wake(self, group: Key, *, urgent: bool = False) -> None:
        """A reconcile takes time in proportion to the size of the group, so a large group is debounced for longer."""
        summary = self._summaries.get(group)
        pods = (summary.status.replicas or 0) if summary and summary.status else 0
        self.queue.debounce(group, pods * _DEBOUNCE_PER_POD + (DEBOUNCE if summary and not urgent else 0))

    def wake_named(self, namespace: str, groups: Iterable[str]) -> None:
        for name in groups:
            self.wake(Key(namespace, name))

    def forget(self, key: Key) -> None:
        self._summaries.pop(key, None)
        self._shapes.forget(key)
        self._stop_planning(key)

    def _stop_planning(self, key: Key) -> None:
        if state := self._states.pop(key, None):
            self.wake_named(key.namespace, state.planner.forget(key.name, self.context.clock()))
            state.scheduler.configure(state.planner.probe_config)
            state.scheduler.publish(None)
            state.reporter.accountant.close(state.scheduler.monitor.last_snapshot, self.context.clock())
            self._records.release(key)
            state.reporter.metrics.forget()

    async def reconcile(self, group: WorkerGroup) -> Result:
        if await delete_if_cluster_is_gone(self.context, self.cache, group):
            return DONE
        try:
            cluster = cluster_of_group(self.context, group)
            with checking_spec():
                policy = group.policy()
                address = self._scheduler_address(cluster)
        except NotAccepted as refusal:
            if state := self._states.get(group.key):
                self.wake_named(group.namespace, state.planner.withdraw(group.name, self.context.clock()))
                state.scheduler.configure(state.planner.probe_config)
            await set_finalizer(self.cache, group, False)
            status = describe_refusal(group, len(deployments_of(group, self._workloads)), refusal)
            self._publish(group, GroupSummary(status))
            return DONE
        if (monitor := self._monitors.get(cluster.key)) is None:
            return DONE  # the cluster's first reconcile creates the monitor, which requeues this group
        has_scheduler = self._workloads.scheduler_pod(cluster) is not None
        if group.deleting and (not has_scheduler or "orphan" in group.metadata.finalizers):
            await set_finalizer(self.cache, group, False)
            return DONE
        if not group.deleting:
            group = await join_cluster(self.cache, group, cluster, identity(cluster.name, "workergroup"))
            await self._adopt_orphans(group)
        if self._workloads.is_suspended(cluster):
            await self._suspend(group)
            return DONE
        state = self._state_of(group, monitor)
        config, autoscaler = group_config(self.context, cluster, group, policy, self._shapes)
        drain = config.drain
        assert drain
        template = WorkerTemplate(cluster, group, address, drain.timeout)
        image_waits = self._awaits_scheduler(cluster, group, policy)
        for_job = cluster.controller is not None and cluster.controller.kind == JOBS.kind
        fleet = GroupFleet(
            context=self.context,
            workers=state.workers,
            template=template,
            group=group,
            policy=policy,
            spec_hash=None if image_waits else template.spec_hash,
            autoscaler=None if autoscaler and autoscaler.spec.recommends_only else autoscaler,
            may_add=has_scheduler or not for_job,  # workers must not use up the quota that a job's scheduler needs
        )
        if (fleet.autoscaler or config.target) and not await self._undo_reapplied_count(fleet):
            return DONE  # the autoscaler has changed, and its watch event requeues this group
        workload_key = workload_key_of(cluster, group, policy.pod)
        config = replace(
            config,
            workload_profile=self._records.history.workload_profile(group.namespace, workload_key),
            protections=Protections(group.spec.worker.backups, group.spec.worker.memory_recovery),
            cluster_adapts=group.metadata.count_is_ours or bool(self.context.autoscalers.under(cluster.key)),
            stored_request=state.stored_request,
        )

        def publish(report: Report) -> None:
            state.reporter.publish(report, partial(self._post, group, autoscaler), cluster.spec.messages)
            self.wake_named(group.namespace, report.affected_groups)

        report = await state.reconciler.reconcile(fleet, config, publish)
        result = min(
            Result(report.requeue_at),
            self._record_usage(cluster, fleet, report, state.reporter.accountant, workload_key),
            await self._sync_children(fleet, report, has_scheduler),
        )

        deployments, now = deployments_of(group, self._workloads).values(), self.context.clock()
        refused = state.workers.refusal
        status = describe_group(template, drain, report, deployments, image_waits, refused)
        summary = GroupSummary(None if report.scheduler.asking else status, _sizing_summary(autoscaler, report))
        self._publish(fleet.group, summary)
        if refused:
            refused.raise_if_retryable()
        return min(result, Result(now + PROBLEM_RECHECK)) if report.problem or report.deaths else result

    async def _adopt_orphans(self, group: WorkerGroup) -> None:
        deployments, labels = self._workloads.deployments, identity(group.spec.cluster, "worker")
        for deployment in deployments.under(group.cluster_key):
            if is_worker_of(group, deployment) and is_orphan(deployment, labels):
                await adopt(deployments, deployment, reference_to(WORKER_GROUPS, group))

    async def _suspend(self, group: WorkerGroup) -> None:
        """Delete the workers without a drain, since the scheduler is gone. `replicas` is kept for resuming."""
        self._stop_planning(group.key)
        await for_each(deployments_of(group, self._workloads).values(), self._workloads.deployments.delete)
        self._publish(await set_finalizer(self.cache, group, False), GroupSummary(describe_suspension(group)))

    async def _undo_reapplied_count(self, fleet: GroupFleet) -> bool:
        """Restore the autoscaler's count if a manifest overwrote it. Returns False if that could not be done."""
        applied = fleet.group.spec.worker.replicas
        if (size := count_to_restore(fleet.group, deployments_of(fleet.group, self._workloads).values())) is None:
            return True
        if restored := await fleet.scale(size):
            self.notify(fleet.group, events.replicas_ignored(applied))
        return restored

    def _scheduler_address(self, cluster: Cluster) -> SchedulerAddress:
        service = owned_child(self.context.services, scheduler_key(cluster.key), cluster)
        old = old_address(cluster, self._workloads.scheduler_deployment(cluster), service)
        return old or scheduler_address(cluster.key, cluster.spec.scheduler)

    def _awaits_scheduler(self, cluster: Cluster, group: WorkerGroup, policy: WorkerPolicy) -> bool:
        running = (deployment.spec.template.spec for deployment in self._workloads.deployments.under(group.uid))
        return awaits_scheduler(cluster, self._workloads.scheduler_deployment(cluster), policy.pod, running)

    def _state_of(self, group: WorkerGroup, monitor: Monitor) -> _GroupState:
        state = self._states.get(group.key)
        if state is None or state.scheduler.monitor is not monitor:
            self.forget(group.key)
            scheduler = self.open_port(group.key, monitor)
            metrics = Series(group.namespace, group.spec.cluster, group.name)
            planner = self._planners.setdefault(monitor, Planner(self._quotas.division_of(group.namespace)))
            state = self._states[group.key] = _GroupState(
                planner,
                scheduler,
                Reconciler(planner, scheduler, self.context.clock),
                GroupWorkers(self.context),
                GroupReporter(metrics, group.name, scheduler.publish),
                stored_request(group),
            )
        return state

    def _post(self, group: WorkerGroup, autoscaler: Autoscaler | None, event: Event) -> None:
        if event.about_sizing and autoscaler:
            self.context.recorder.post(AUTOSCALERS, autoscaler, event)
        else:
            self.notify(group, event)

    def _record_usage(
        self, cluster: Cluster, fleet: GroupFleet, report: Report, accountant: Accountant, workload_key: str
    ) -> Result:
        now = self.context.clock()
        accountant.observe(report, fleet.autoscaler.spec.settings if fleet.autoscaler else None, now, workload_key)
        self._records.track(fleet.group.key, cluster, accountant)
        return Result(now + ACCOUNTING_INTERVAL) if report.pods else DONE

    async def _sync_children(self, fleet: GroupFleet, report: Report, has_scheduler: bool) -> Result:
        """Sync the children's metadata, replace stuck pods, and add or remove the group's finalizer."""
        group, deployments = fleet.group, deployments_of(fleet.group, self._workloads)
        children = [(deployments[pod.uid], pod) for pod in report.pods if pod.uid in deployments]
        next_batch = await fleet.workers.sync(fleet.template, children)
        pods = (pod_object for _, pod in children for pod_object in pod.objects)
        next_stuck = await self._stuck_pods.replace(pods, partial(self.notify, group))
        # The group has the finalizer only while it has pods to drain, so that it seldom blocks a deletion.
        # The default group never has it: its cluster recreates it at once, and the old pods hand over to the new ones.
        if current := self.cache.get(group.key):
            drainable = has_scheduler and any(pod.running for pod in report.pods)
            await set_finalizer(self.cache, current, drainable and not group.is_default)
        return min(next_batch, next_stuck)

    def _publish(self, group: WorkerGroup, summary: GroupSummary) -> None:
        if summary.status:
            self.statuses.publish(group, summary.status)
        before, self._summaries[group.key] = self._summaries.get(group.key), summary
        if summary != before:
            self._on_summary(group, before, summary)


def _sizing_summary(autoscaler: Autoscaler | None, report: Report) -> SizingSummary | None:
    """None until the scheduler's load has been polled. Until then, the autoscaler's stored status is the better one."""
    polled = report.scheduler.load or report.scheduler.outage or report.scheduler.load_failure
    if autoscaler is None or report.decision is None or not polled:
        return None
    made_for = (autoscaler.uid, autoscaler.metadata.generation)
    return SizingSummary(made_for, report.replicas, report.decision, report.explanation)
