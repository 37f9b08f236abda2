"""The DaskWorkerGroup controller: the only one that creates, drains or deletes workers."""

import math
import time
from dataclasses import replace
from functools import partial

from dask_autoscaler.model.drain import DrainPolicy
from dask_autoscaler.model.objects import Key
from dask_autoscaler.model.worker_pod import Goal, Wish
from dask_autoscaler.retirement.drainer import RECHECK_INTERVAL, Drainer, Order
from dask_autoscaler.retirement.headcount import take_headcount
from dask_autoscaler.runtime.concurrency import for_each
from dask_autoscaler.runtime.metrics import Metrics
from dask_autoscaler.sizing.census import ARRIVAL_POLL_INTERVAL, Census
from dask_operator.controllers.group_state import Governor, GroupState
from dask_operator.controllers.shared.base import PROBLEM_RECHECK, Controller
from dask_operator.controllers.shared.children import find_cluster, join_cluster, owned_child, set_finalizer
from dask_operator.controllers.shared.conditions import Blocked, checking_spec
from dask_operator.controllers.shared.scheduler_update import awaits_scheduler
from dask_operator.controllers.shared.schedulers import Link
from dask_operator.controllers.shared.stuck_pods import StuckPods
from dask_operator.controllers.workergroup import status as group_status
from dask_operator.controllers.workergroup.children import Children, Roster
from dask_operator.controllers.workergroup.fleet import GroupFleet
from dask_operator.controllers.workergroup.published_target import PublishedWish
from dask_operator.controllers.workergroup.workers import GroupWorkers
from dask_operator.controllers.world import DEBOUNCE, World
from dask_operator.manifests.metadata import identity
from dask_operator.manifests.scheduler import scheduler_key
from dask_operator.manifests.workers import WorkerTemplate
from dask_operator.resources.cluster import CLUSTERS, Cluster
from dask_operator.resources.job import JOBS
from dask_operator.resources.workergroup import WorkerGroup, WorkerGroupStatus, WorkerPolicy


class WorkerGroupController(Controller[WorkerGroup]):
    def __init__(self, world: World) -> None:
        super().__init__(world, world.groups, world.group_queue)
        self._children = Children(world.deployments, world.replica_sets, world.pods)
        self._stuck_pods = StuckPods(world)

    def forget(self, key: Key) -> None:
        if state := self.world.group_states.pop(key, None):
            state.metrics.forget()

    async def reconcile(self, group: WorkerGroup) -> float:
        try:
            cluster = self._cluster_of(group)
            with checking_spec():
                policy = group.policy()
                template = WorkerTemplate(cluster, group)
                spec_hash = template.spec_hash
        except Blocked as blocked:
            await set_finalizer(self.cache, group, False)
            self._report_refusal(group, blocked)
            return math.inf
        if (link := self.world.schedulers.get(cluster.key)) is None:
            return math.inf
        if group.deleting and (link.pod is None or "orphan" in group.metadata.finalizers):
            await set_finalizer(self.cache, group, False)
            return math.inf
        if not group.deleting:
            group = await join_cluster(self.cache, group, cluster, identity(cluster.name, "workergroup"))
        held = self._awaits_scheduler(cluster, group, policy)
        template = template if group is template.group else replace(template, group=group)
        return await self._run_pass(template, policy, link, None if held else spec_hash)

    async def _run_pass(
        self, template: WorkerTemplate, policy: WorkerPolicy, link: Link, spec_hash: str | None
    ) -> float:
        group, now = template.group, time.time()
        state, monitor = self._state_of(group), link.monitor
        governor = self._governor_of(group, state)
        goal, drain_policy = self._goal(group, policy, governor, now)

        roster = self._children.roster(group, spec_hash, monitor.snapshot, now)
        state.census.take(roster.members, policy.pod, monitor.snapshot, now)
        to_add = self._pods_to_add(template.cluster, roster, goal, link)
        fleet, workers = (
            GroupFleet(self.world, group, roster, governor),
            GroupWorkers(self.world, template, state, roster),
        )
        await state.drainer.step(fleet, roster.members, goal, drain_policy, monitor)
        await for_each(roster.vacated, self.world.deployments.delete)  # first, to free their quota
        blocked, next_batch_at = None, math.inf
        try:
            next_batch_at = await workers.add(to_add, now)
            await workers.tend()
        except Blocked as error:
            blocked = error
        notify = partial(self.notify, group)
        again_at = min(
            next_batch_at, await self._stuck_pods.replace(workers.pods(), policy.pending_timeout, notify, now)
        )
        await self._keep_finalizer(group, roster, link)

        state.census.refusal = blocked.reason if blocked else ""
        state.census.publish(goal.wish.size if goal.wish else goal.replicas)
        if not monitor.asking:  # just after our own start, the stored status knows more than we do
            status = group_status.describe(template, state, roster, monitor, spec_hash is None, blocked)
            self._report(group, state, status)
        if monitor.snapshot and state.census.expects_arrival(now):
            monitor.refresh(group.key, partial(self.world.wake_group, group.key), ARRIVAL_POLL_INTERVAL)
        if blocked:
            blocked.retry_if_worthwhile()
        if state.drainer.active:
            return min(again_at, now + RECHECK_INTERVAL)
        return min(again_at, now + PROBLEM_RECHECK if state.census.problem else math.inf)

    def _cluster_of(self, group: WorkerGroup) -> Cluster:
        for owner in group.metadata.owner_references:
            if owner.kind == CLUSTERS.kind and owner.name != group.spec.cluster:
                fix = f"set spec.cluster back to {owner.name}, and create another group for {group.spec.cluster}"
                raise Blocked("ClusterChanged", f"workers cannot move between clusters: {fix}")
        return find_cluster(self.world.clusters, group, group.spec.cluster)

    def _awaits_scheduler(self, cluster: Cluster, group: WorkerGroup, policy: WorkerPolicy) -> bool:
        scheduler = owned_child(self.world.deployments, scheduler_key(cluster.key), cluster)
        running = (each.spec.template.spec for each in self.world.deployments.under(group.uid))
        return awaits_scheduler(cluster, scheduler, policy.pod, running)

    def _state_of(self, group: WorkerGroup) -> GroupState:
        if group.key not in self.world.group_states:
            metrics = Metrics(group.namespace, group.spec.cluster, group.name)
            drainer = Drainer(
                self.world.tasks, metrics, partial(self.notify, group), partial(self.queue.add, group.key)
            )
            if order := group.status.order:
                drainer.order = Order(order.replicas, order.since.timestamp())
            self.world.group_states[group.key] = GroupState(metrics, Census(metrics), drainer)
        return self.world.group_states[group.key]

    def _governor_of(self, group: WorkerGroup, state: GroupState) -> Governor | None:
        """The autoscaler's controller may not yet have seen that it was deleted or edited."""
        governor = state.governor
        current = governor and self.world.autoscalers.get(governor.autoscaler.key)
        if governor and current and current.uid == governor.autoscaler.uid and not current.deleting:
            return governor if current.group_key == group.key and not current.spec.recommends_only else None
        return None

    def _goal(
        self, group: WorkerGroup, policy: WorkerPolicy, governor: Governor | None, now: float
    ) -> tuple[Goal, DrainPolicy]:
        if group.deleting:
            return Goal(0), replace(policy.drain, lifo=True)  # deletion must come to an end
        goal = Goal(group.spec.worker.replicas, None, policy.max_surge, policy.max_unavailable)
        if governor and governor.sizer.decision:
            return replace(goal, wish=governor.sizer.decision.wish), governor.autoscaler.spec.drain_policy(policy.drain)
        if any(each.is_sizing(group.key) for each in self.world.autoscalers.under(group.cluster_key)):
            # We have only just started. Until it has decided, its drains go on and no new one begins.
            return replace(goal, wish=Wish(goal.replicas, goal.replicas, needed=0)), policy.drain
        if published := PublishedWish.standing_on(group, now):
            return replace(goal, wish=published.wish), published.drain_policy(policy.drain)
        return goal, policy.drain

    def _pods_to_add(self, cluster: Cluster, roster: Roster, goal: Goal, link: Link) -> int:
        owner = cluster.controller
        if owner and owner.kind == JOBS.kind and link.pod is None:
            return 0  # workers must not use up the quota that a job's scheduler needs
        to_add = take_headcount(roster.members, goal).to_add
        if link.monitor.snapshot is None:
            # Without the scheduler there is no telling which drains could be called off.
            to_add -= sum(not member.staying for member in roster.members)
        return max(to_add, 0)

    async def _keep_finalizer(self, group: WorkerGroup, roster: Roster, link: Link) -> None:
        """Held only while there is something to drain, so that it is seldom there to be in anyone's way.

        The default group never has it: it comes straight back, and its old pods hand over to the new ones.
        """
        drainable = link.pod is not None and any(member.running for member in roster.members)
        if current := self.cache.get(group.key):
            await set_finalizer(self.cache, current, drainable and not group.is_default)

    def _report_refusal(self, group: WorkerGroup, blocked: Blocked) -> None:
        status = group_status.describe_refusal(len(self.world.deployments.under(group.uid)), blocked)
        self._report(group, self.world.group_states.get(group.key), status)

    def _report(self, group: WorkerGroup, state: GroupState | None, status: WorkerGroupStatus) -> None:
        self.statuses.publish(group, status)
        # All that the cluster reads of a group is in its status.
        if state is None or state.status != status:
            self.world.cluster_queue.debounce(group.cluster_key, DEBOUNCE)
        if state:
            state.status = status
        self.world.wake_autoscalers(group.cluster_key)
