"""The DaskCluster controller."""

import math
from functools import partial

from msgspec.structs import replace

from dask_autoscaler.events import node_lost
from dask_autoscaler.kube.objects import Condition, Key, Pod, find_condition
from dask_autoscaler.kube.workloads import SPEC_HASH
from dask_autoscaler.problems import find_problem
from dask_autoscaler.runtime.metrics import SCHEDULERS_LOST
from dask_autoscaler.runtime.queue import DONE, Result
from dask_operator import events
from dask_operator.controllers.cluster import lifecycle
from dask_operator.controllers.cluster.children import (
    UPDATE_FAILED,
    UPDATE_PENDING,
    ClusterChildren,
    SchedulerTrials,
    sync_scale,
)
from dask_operator.controllers.cluster.lifecycle import ClusterState
from dask_operator.controllers.cluster.network import ISOLATED
from dask_operator.controllers.cluster.protection import Protection
from dask_operator.controllers.cluster.status import cluster_status
from dask_operator.controllers.shared.base import PROBLEM_RECHECK, Context, Controller, requeue_if_future
from dask_operator.controllers.shared.budgets import DisruptionBudgets, is_at_work
from dask_operator.controllers.shared.children import (
    deletion_waits_for_tasks,
    owned_child,
    set_finalizer,
    sync_metadata,
)
from dask_operator.controllers.shared.conditions import NotAccepted, checking_spec, condition, writing_child
from dask_operator.controllers.shared.monitors import SchedulerMonitors
from dask_operator.controllers.shared.scheduler_update import is_broken, is_outdated, reason_to_keep
from dask_operator.controllers.shared.stuck_pods import StuckPods
from dask_operator.manifests.guards import BUSY_SCHEDULER, POLICIES
from dask_operator.manifests.job import runner_key
from dask_operator.manifests.metadata import DO_NOT_DISRUPT, with_do_not_disrupt
from dask_operator.manifests.scheduler import scheduler_metadata
from dask_operator.resources.cluster import CLUSTERS, Cluster, SchedulerInstance
from dask_operator.resources.job import JOBS

RECHECK_INTERVAL = 2.0


class ClusterController(Controller[Cluster]):
    """Syncs a cluster's children, replaces its outdated scheduler, and handles idleTimeout, suspend and deletion."""

    def __init__(self, context: Context, monitors: SchedulerMonitors, stuck_pods: StuckPods) -> None:
        super().__init__(context, context.clusters)
        self._workloads, self._monitors, self._stuck_pods = context.workloads, monitors, stuck_pods
        self._trials = SchedulerTrials(context, monitors)
        self._budgets = DisruptionBudgets(context, BUSY_SCHEDULER)
        self._states: dict[Key, ClusterState] = {}

    def forget(self, key: Key) -> None:
        self._states.pop(key, None)
        self._monitors.disconnect(key, trial=True)
        self._monitors.disconnect(key)
        for suffix in POLICIES.suffixes:
            self.context.policies.forget(key, suffix)

    async def release(self, key: Key) -> None:
        await self._budgets.release(key)

    async def reconcile(self, cluster: Cluster) -> Result:
        children, now = ClusterChildren(self.context, cluster), self.context.clock()
        monitor = self._monitors.connect(cluster, children.pod)
        if (state := self._states.get(cluster.key)) is None:
            port = self.open_port(cluster.key, monitor)
            state = self._states[cluster.key] = ClusterState(port, cluster.status.scheduler)
            state.isolation = find_condition(cluster.status.conditions, ISOLATED)
        if (who := lifecycle.who_shut_down(state.process, children.pod)) and not cluster.deleting:
            await self._obey_shutdown(cluster, who)
        self._detect_loss(cluster, state, now)
        node_due = await self._leave_lost_node(cluster, children.pod, state, now)
        # This comes before the spec is checked, since an invalid edit must neither end the protection nor prolong it.
        is_protected, protection_due = await self._protect_scheduler(cluster, children, state, now)
        pod_due = min(protection_due, node_due)
        up_to_date, idle_deadline = None, None
        try:
            with checking_spec():
                cluster.check()
                if cluster.deleting:
                    return await self._shut_down(cluster, state, now)
                cluster = await set_finalizer(self.cache, cluster, cluster.spec.shutdown_seconds > 0)
                suspends_at = self._suspension_time(cluster, state, now)
                state.isolation, policies_due = await children.sync_policies()
                await children.sync(scheduler_replicas=int(now < suspends_at))
                if (group := children.group) and not group.deleting:
                    cluster = await sync_scale(self.context, cluster, group)
                pending_update = await self._update_scheduler(cluster, children, state, now)
                up_to_date = pending_update or children.ignored_edits()
                idle_deadline = lifecycle.idle_deadline(cluster, monitor.view.snapshot)
            result = min(
                pod_due,
                policies_due,
                await self._sync_scheduler_pod(cluster, is_protected, now),
                await self._apply_idle_timeout(cluster, state, idle_deadline, now),
                Result(lifecycle.reported_until(state.process)),
                requeue_if_future(suspends_at, now),
                Result(now + RECHECK_INTERVAL) if pending_update else DONE,
            )
        except NotAccepted as refusal:
            if cluster.deleting or refusal.reason == "InvalidSpec":
                await set_finalizer(self.cache, cluster, deletion_waits_for_tasks(cluster) and not cluster.deleting)
            policies_due = DONE
            if refusal.reason == "InvalidSpec" and state.isolation and not cluster.deleting:
                state.isolation, policies_due = await children.sync_policy_selectors(state.isolation)
            await self._report(cluster, state, refusal, up_to_date, idle_deadline)
            refusal.raise_if_retryable()
            return min(pod_due, policies_due)
        await self._report(cluster, state, None, up_to_date, idle_deadline)
        return result

    async def _obey_shutdown(self, cluster: Cluster, who: str) -> None:
        """Applies `onShutdown`. A job's cluster always restarts, because the job would only create it again."""
        of_job = cluster.controller is not None and cluster.controller.kind == JOBS.kind
        action = "Restart" if of_job else cluster.spec.on_shutdown
        await self._end(cluster, action)
        self.notify(cluster, events.shut_down(who, action))

    async def _end(self, cluster: Cluster, action: str) -> None:
        if action == "Suspend":
            await self.cache.patch(cluster, {"spec": {"suspend": True}}, if_unchanged=True)
        elif action == "Delete":
            await self.cache.delete(cluster, if_unchanged=True)

    def _detect_loss(self, cluster: Cluster, state: ClusterState, now: float) -> None:
        deployment, pod = self._workloads.scheduler_deployment(cluster), self._workloads.scheduler_pod(cluster)
        spec_hash = deployment.metadata.annotations.get(SPEC_HASH, "") if deployment else ""
        answers = bool(state.scheduler.view.snapshot and spec_hash)
        if cluster.deleting or cluster.spec.suspend:
            process = replace(state.process, instance="", spec_hash="")
        else:
            process = lifecycle.next_process(state.process, pod, spec_hash, answers, state.last_snapshot, now)
        self._follow_process(cluster, state, process)

    async def _leave_lost_node(self, cluster: Cluster, pod: Pod | None, state: ClusterState, now: float) -> Result:
        """Kubernetes would wait for five minutes. A scheduler that has never answered us may yet be working."""
        if pod is None or not self.context.is_node_down(pod) or (pod.running and not state.process.instance):
            return DONE
        if now < (silent_at := self._monitors.silent_at(cluster.key)):
            return Result(silent_at)
        await self._workloads.pods.delete(pod)
        self.notify(cluster, node_lost(pod.spec.node_name, f"the scheduler's pod {pod.name}"))
        lost = lifecycle.lost_with_node(state.process, pod.spec.node_name, state.last_snapshot, now)
        self._follow_process(cluster, state, lost)
        return DONE

    def _follow_process(self, cluster: Cluster, state: ClusterState, process: SchedulerInstance) -> None:
        before, state.process, snapshot = state.process, process, state.scheduler.view.snapshot
        state.last_snapshot = (snapshot or state.last_snapshot) if state.process.instance else None
        losses = self._monitors.metrics_of(cluster.key).of(SCHEDULERS_LOST)  # exports the counter even while it is 0
        if state.process.lost_time not in (None, before.lost_time):
            losses.inc()
            self.notify(cluster, events.scheduler_lost(state.process.loss))

    def _suspension_time(self, cluster: Cluster, state: ClusterState, now: float) -> float:
        """When to scale the scheduler to 0. Like a deletion, a suspension waits `shutdownGracePeriod` for tasks."""
        if not cluster.spec.suspend:
            state.suspension_seen_at = math.inf
            return math.inf
        state.suspension_seen_at = min(state.suspension_seen_at, now)
        if not self._may_have_tasks(cluster, state, state.suspension_seen_at, now):
            return now
        state.request_snapshot(within=0.5)
        return state.suspension_seen_at + cluster.spec.shutdown_seconds

    def _may_have_tasks(self, cluster: Cluster, state: ClusterState, since: float, now: float) -> bool:
        broken = is_broken(self._workloads.scheduler_pod(cluster), state.scheduler.view.outage, now)
        return not broken and not state.is_idle_after(since)

    async def _update_scheduler(
        self, cluster: Cluster, children: ClusterChildren, state: ClusterState, now: float
    ) -> Condition | None:
        """Replace the scheduler if its spec has changed. Returns `UpToDate=False` if that has to wait."""
        deployment, policy = children.deployment, cluster.spec.scheduler.update_policy
        outdated = deployment is not None and is_outdated(cluster, deployment)
        state.scheduler.monitor.count_clients(CLUSTERS.kind, outdated and policy == "WhenDisconnected")
        await self._trials.end(cluster, unless_current=outdated)
        if deployment is None or not outdated:
            state.replaceable_since = None
            return None
        broken = is_broken(children.pod, state.scheduler.view.outage, now)
        if not broken and (obstacle := await self._obstacle_to_replacing(cluster, state, now)):
            return obstacle
        await self._trials.end(cluster)
        state.replaceable_since = None
        # A task may have arrived since the last snapshot, however recent that is.
        must_recheck = not broken and policy != "Immediate"
        if must_recheck and (why := reason_to_keep(policy, await state.scheduler.fresh_view())):
            return _update_pending(why)
        await children.replace_scheduler(deployment)
        self.notify(cluster, events.scheduler_replaced(cluster.metadata.generation))
        return None

    async def _obstacle_to_replacing(self, cluster: Cluster, state: ClusterState, now: float) -> Condition | None:
        """The trial pod starts only once `updatePolicy` is met, since that may take hours and the pod uses quota."""
        policy = cluster.spec.scheduler.update_policy
        if policy == "Immediate":
            return await self._trials.run(cluster, optional=True)
        if not (why := state.reason_to_keep_scheduler(policy, now)):
            return await self._trials.run(cluster)
        # Work may have arrived after a trial began. A failure of that trial is still the more useful thing to report.
        trial = await self._trials.run(cluster) if self._trials.pod_of(cluster) else None
        return trial if trial and trial.reason == UPDATE_FAILED else _update_pending(why)

    async def _protect_scheduler(
        self, cluster: Cluster, children: ClusterChildren, state: ClusterState, now: float
    ) -> tuple[bool, Result]:
        """Decide whether the scheduler's pod is protected from eviction now, and sync its PodDisruptionBudget."""
        pod, job, view, until = children.pod, children.job, state.scheduler.view, -math.inf
        if pod:
            if state.protection is None or state.protection.pod_uid != pod.uid:
                was_protected = state.protection is None and self._has_protection(cluster, pod)
                state.protection = Protection(pod.uid, was_protected)
            runner = owned_child(self._workloads.pods, runner_key(job.key), job) if job else None
            has_runner = bool(job and runner and is_at_work(job, runner))
            until = state.protection.until(view, now, broken=is_broken(pod, view.outage, now), has_runner=has_runner)
        retry = await self._budgets.protect(cluster, pod if now < until else None, partial(self.notify, cluster))
        return now < until, min(retry, requeue_if_future(until, now))

    def _has_protection(self, cluster: Cluster, pod: Pod) -> bool:
        not_set_by_user = DO_NOT_DISRUPT.keys() - scheduler_metadata(cluster).annotations.keys()
        return self._budgets.exists(cluster.key) or not not_set_by_user.isdisjoint(pod.metadata.annotations)

    async def _sync_scheduler_pod(self, cluster: Cluster, is_protected: bool, now: float) -> Result:
        """Update the pod's metadata, keep node autoscalers away while it has work, and replace it if it is stuck."""
        deployment, pod = self._workloads.scheduler_deployment(cluster), self._workloads.scheduler_pod(cluster)
        if deployment is None or pod is None:
            return DONE
        if lifecycle.backs_off_after_shutdown(pod):
            await self._workloads.pods.delete(pod, if_unchanged=True)
            return DONE
        wanted = scheduler_metadata(cluster)
        if is_protected and self.context.options.pin_pods:
            wanted = with_do_not_disrupt(wanted)
        with writing_child("the scheduler's metadata"):
            pod = await sync_metadata(self._workloads.pods, pod, wanted, deployment.spec.selector.match_labels)
        return min(
            await self._stuck_pods.replace([pod], partial(self.notify, cluster)),
            Result(now + PROBLEM_RECHECK) if pod.running and find_problem(deployment, pod, now) else DONE,
        )

    async def _apply_idle_timeout(self, cluster: Cluster, state: ClusterState, due: float | None, now: float) -> Result:
        snapshot = state.scheduler.view.snapshot
        state.scheduler.publish(lifecycle.idle_messages(cluster, due, now))
        if due is None or snapshot is None or cluster.spec.suspend:
            return DONE
        notice_period = lifecycle.idle_notice_period(cluster)
        if now < due - notice_period:
            return Result(due - notice_period)
        if snapshot.holds_results and state.warned_of_deadline != due:
            # Even a late Warning must come before the cluster ends.
            state.warned_of_deadline, state.postponed_until = due, now + min(notice_period, RECHECK_INTERVAL)
            self.notify(cluster, events.idle_with_results(due))
        if now < (ends_at := max(due, state.postponed_until)):
            return Result(ends_at)
        if lifecycle.idle_deadline(cluster, (await state.scheduler.fresh_view()).snapshot) != due:
            # A task has arrived since the last snapshot, or the scheduler did not answer.
            return Result(now + RECHECK_INTERVAL)
        await self._end(cluster, cluster.spec.idle_action)
        self.notify(cluster, events.idle_timeout(cluster.spec.idle_action, cluster.spec.idle_seconds))
        return DONE

    async def _shut_down(self, cluster: Cluster, state: ClusterState, now: float) -> Result:
        """Keep a deleted cluster's finalizer until its tasks are done, or `shutdownGracePeriod` is over."""
        seen_at = state.deletion_seen_at = min(state.deletion_seen_at, now)
        deadline = lifecycle.shutdown_deadline(cluster)
        working = deletion_waits_for_tasks(cluster) and self._may_have_tasks(cluster, state, seen_at, now)
        if cluster.spec.shutdown_seconds and "foregroundDeletion" in cluster.metadata.finalizers:
            self.notify(cluster, events.shutdown_grace_skipped())
        if working and now < deadline:
            state.request_snapshot(within=0.5 if state.snapshot_after(seen_at) else 0)
            await set_finalizer(self.cache, cluster, True)
            await self._report(cluster, state, None, None, None)
            return Result(min(deadline, now + RECHECK_INTERVAL))
        if working and cluster.spec.shutdown_seconds:
            self.notify(cluster, events.shutdown_timed_out())
        await set_finalizer(self.cache, cluster, False)
        return DONE

    async def _report(
        self,
        cluster: Cluster,
        state: ClusterState,
        refusal: NotAccepted | None,
        up_to_date: Condition | None,
        idle_deadline: float | None,
    ) -> None:
        summaries = {
            group.name: self.context.summaries.get(group.key) for group in self.context.groups.under(cluster.key)
        }
        groups = {name: summary.status if summary else None for name, summary in summaries.items()}
        children, view = ClusterChildren(self.context, cluster), state.scheduler.view
        status = cluster_status(
            cluster, children, view, groups, refusal, up_to_date, idle_deadline, self.context.clock()
        )
        remembered = (*filter(None, [state.isolation]), *lifecycle.loss_conditions(state.process))
        status = replace(status, scheduler=state.process, conditions=(*status.conditions, *remembered))
        new_phase = status.phase != cluster.status.phase
        # After the operator starts, the stored status is the better one until the scheduler and all groups are seen.
        catching_up = view.asking or not all(groups.values())
        if new_phase or refusal or not catching_up:
            self.statuses.publish(cluster, status)
        if new_phase:  # KubeCluster waits only 60s for the phase, so this write must not queue behind others
            await self.statuses.write(cluster, status)


def _update_pending(why: str) -> Condition:
    message = f"{why}; to replace it now, set spec.scheduler.updatePolicy: Immediate"
    return condition("UpToDate", False, UPDATE_PENDING, message)
