"""The DaskCluster controller."""

import math
import time
from functools import partial

from dask_autoscaler.model.event import Event
from dask_autoscaler.model.objects import Condition, Key, instant
from dask_autoscaler.model.problems import find_problem
from dask_autoscaler.model.text import format_duration
from dask_autoscaler.scheduler.monitor import Monitor
from dask_operator.controllers.cluster import activity
from dask_operator.controllers.cluster.activity import PINS, Activity
from dask_operator.controllers.cluster.children import ClusterChildren
from dask_operator.controllers.cluster.status import describe
from dask_operator.controllers.shared import scheduler_update
from dask_operator.controllers.shared.base import PROBLEM_RECHECK, Controller
from dask_operator.controllers.shared.children import is_lingering, set_finalizer, sync_metadata
from dask_operator.controllers.shared.conditions import Blocked, checking_spec, condition, ignored_edits, writing_child
from dask_operator.controllers.shared.stuck_pods import StuckPods
from dask_operator.controllers.world import World
from dask_operator.manifests.scheduler import scheduler_metadata
from dask_operator.resources.cluster import Cluster
from dask_operator.resources.common import ChildMetadata

RECHECK = 2.0


class ClusterController(Controller[Cluster]):
    def __init__(self, world: World) -> None:
        super().__init__(world, world.clusters, world.cluster_queue)
        self._activities: dict[Key, Activity] = {}
        self._stuck_pods = StuckPods(world)

    def forget(self, key: Key) -> None:
        self._activities.pop(key, None)
        self.world.schedulers.forget(key)

    async def reconcile(self, cluster: Cluster) -> float:
        children, now = ClusterChildren(self.world, cluster), time.time()
        monitor = self.world.schedulers.point(cluster, children.pod).monitor
        blocked, again_at, up_to_date, idle_due = None, math.inf, None, None
        try:
            with checking_spec():
                cluster.check()
                if cluster.deleting:
                    return await self._shut_down(cluster, children, monitor, now)
                cluster = await set_finalizer(self.cache, cluster, cluster.spec.shutdown_seconds > 0)
                await children.ensure()
                up_to_date = await self._update_scheduler(cluster, children, monitor, now)
                idle_due = activity.idle_deletion_time(cluster, monitor.snapshot)
            again_at = min(
                await self._tend_pod(cluster, children, monitor, now),
                await self._expire(cluster, idle_due, monitor, now),
                now + RECHECK if up_to_date and up_to_date.reason == "SchedulerUpdatePending" else math.inf,
            )
        except Blocked as error:
            blocked = error
            if cluster.deleting or error.reason == "InvalidSpec":
                await set_finalizer(self.cache, cluster, is_lingering(cluster) and not cluster.deleting)
        await self._report(cluster, children, monitor, blocked, up_to_date, idle_due)
        if blocked:
            blocked.retry_if_worthwhile()
        return again_at

    async def _update_scheduler(
        self, cluster: Cluster, children: ClusterChildren, monitor: Monitor, now: float
    ) -> Condition | None:
        """Returns `UpToDate=False` if the scheduler or another child is behind the spec."""
        deployment, policy = children.deployment, cluster.spec.scheduler.update_policy
        state = self._activities.setdefault(cluster.key, Activity())
        outdated = deployment is not None and scheduler_update.is_outdated(cluster, deployment)
        monitor.want_load(self, 5.0 if outdated and policy == "WhenDisconnected" else None)
        if deployment is None or not outdated:
            state.replaceable_since = None
            return ignored_edits(what) if (what := children.with_ignored_edits()) else None
        urgent = policy == "Immediate" or scheduler_update.is_broken(children.pod, monitor.outage, now)
        if not urgent and (delay := self._reason_to_keep_scheduler(cluster, monitor, now)):
            fix = "spec.scheduler.updatePolicy: Immediate replaces it now"
            return condition("UpToDate", False, "SchedulerUpdatePending", f"{delay}; {fix}")
        await children.replace_scheduler(deployment)
        state.replaceable_since = None
        message = f"Replacing the scheduler for generation {cluster.metadata.generation}"
        self.notify(cluster, Event("SchedulerReplaced", message))
        self.world.wake_cluster(cluster.key)
        return None

    def _reason_to_keep_scheduler(self, cluster: Cluster, monitor: Monitor, now: float) -> str:
        state, policy = self._activities[cluster.key], cluster.spec.scheduler.update_policy
        if why := scheduler_update.objection_to_replacing(policy, monitor.snapshot, monitor.load):
            state.replaceable_since = None
            return f"the scheduler is not replaced while {why}"
        state.replaceable_since = state.replaceable_since or now
        if activity.heard_since(monitor, state.replaceable_since + activity.QUIET_CONFIRMATION):
            return ""
        self._look_again(cluster, monitor, within=0.5)
        return "the scheduler is about to be replaced"

    def _look_again(self, cluster: Cluster, monitor: Monitor, within: float) -> None:
        monitor.refresh(self, partial(self.queue.add, cluster.key), within)

    async def _tend_pod(self, cluster: Cluster, children: ClusterChildren, monitor: Monitor, now: float) -> float:
        deployment, pod = children.deployment, children.pod
        if deployment is None or pod is None:
            return math.inf
        wanted = scheduler_metadata(cluster)
        was_pinned = any(key in pod.metadata.annotations for key in PINS.keys() - wanted.annotations.keys())
        pinned_until = self._activities[cluster.key].pinned_until(monitor.snapshot, was_pinned, now)
        if now < pinned_until:
            wanted = ChildMetadata(wanted.labels, PINS | wanted.annotations)
        with writing_child("the scheduler's metadata"):
            pod = await sync_metadata(self.world.pods, pod, wanted, deployment.spec.selector.match_labels)
        return min(
            await self._stuck_pods.replace([(deployment, pod)], math.inf, partial(self.notify, cluster), now),
            pinned_until if now < pinned_until else math.inf,
            now + PROBLEM_RECHECK if pod.running and find_problem(deployment, pod, now) else math.inf,
        )

    async def _expire(self, cluster: Cluster, due: float | None, monitor: Monitor, now: float) -> float:
        if due is None or monitor.snapshot is None:
            return math.inf
        state, notice_period = self._activities[cluster.key], activity.idle_notice_period(cluster)
        if now < due - notice_period:
            return due - notice_period
        if monitor.snapshot.holds_results and state.warned_of != due:
            state.warned_of = due
            message = f"A client still holds results; idleTimeout deletes them with the cluster at {instant(due)}"
            self.notify(cluster, Event("IdleWithResults", message, warning=True))
            state.spared_until = now + min(notice_period, RECHECK)  # where the Warning comes late, it still comes first
        if now < (due := max(due, state.spared_until)):
            return due
        # Only on a look taken just now: the last one may be seconds old.
        if not activity.heard_since(monitor, max(due, now - 0.5)):
            self._look_again(cluster, monitor, within=0)
            return now + RECHECK
        await self.cache.delete(cluster, if_unchanged=True)
        self.notify(cluster, Event("IdleTimeout", f"Deleted after {format_duration(cluster.spec.idle_seconds)} idle"))
        return math.inf

    async def _shut_down(self, cluster: Cluster, children: ClusterChildren, monitor: Monitor, now: float) -> float:
        state, deadline = self._activities.setdefault(cluster.key, Activity()), activity.shutdown_deadline(cluster)
        state.deletion_seen_at = min(state.deletion_seen_at, now)
        snapshot = activity.heard_since(monitor, state.deletion_seen_at)
        broken = scheduler_update.is_broken(children.pod, monitor.outage, now)
        working = is_lingering(cluster) and not broken and not activity.is_idle(snapshot, state.deletion_seen_at)
        if working and now < deadline:
            await set_finalizer(self.cache, cluster, True)
            self._look_again(cluster, monitor, within=0.5 if snapshot else 0)
            await self._report(cluster, children, monitor, None, None, None)
            return min(deadline, now + RECHECK)
        if working and cluster.spec.shutdown_seconds:
            message = "shutdownGracePeriod ran out; the tasks that were still running are dropped"
            self.notify(cluster, Event("ShutdownTimedOut", message, warning=True))
        await set_finalizer(self.cache, cluster, False)
        return math.inf

    async def _report(
        self,
        cluster: Cluster,
        children: ClusterChildren,
        monitor: Monitor,
        blocked: Blocked | None,
        up_to_date: Condition | None,
        idle_due: float | None,
    ) -> None:
        states = {group.name: self.world.group_states.get(group.key) for group in self.world.groups.under(cluster.key)}
        groups = {name: state.status if state else None for name, state in states.items()}
        status = describe(cluster, children, monitor, groups, blocked, up_to_date, idle_due)
        new_phase = status.phase != cluster.status.phase
        # Just after our own start, the stored status knows more than we do.
        catching_up = monitor.asking or any(state and not state.status for state in states.values())
        if new_phase or blocked or not catching_up:
            self.statuses.publish(cluster, status)
        if new_phase:  # KubeCluster gives it 60s, so it must not queue behind other statuses
            await self.statuses.write(cluster, status)
