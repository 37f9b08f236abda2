"""The DaskAutoscaler controller. It grows a group by raising its count; to shrink it, it only says what it wishes."""

import math
import time
from collections.abc import Iterator
from functools import partial

from dask_autoscaler.model.event import Event
from dask_autoscaler.model.objects import Key
from dask_autoscaler.model.policy import SizingPolicy
from dask_autoscaler.model.settings import InvalidSetting
from dask_autoscaler.scheduler.monitor import Monitor
from dask_autoscaler.sizing.decision import Decision
from dask_autoscaler.sizing.demand import Pool
from dask_autoscaler.sizing.sizer import Sizer, announce, explain, pool_of
from dask_operator.controllers.group_state import Governor, GroupState
from dask_operator.controllers.shared.base import Controller
from dask_operator.controllers.shared.children import find_cluster, join_cluster, set_finalizer
from dask_operator.controllers.shared.conditions import Blocked, accepted, checking_spec, condition, refused
from dask_operator.controllers.workergroup.fleet import resize_group
from dask_operator.controllers.world import World
from dask_operator.resources.autoscaler import Autoscaler, AutoscalerStatus
from dask_operator.resources.workergroup import WorkerGroup


class AutoscalerController(Controller[Autoscaler]):
    def __init__(self, world: World) -> None:
        super().__init__(world, world.autoscalers, world.autoscaler_queue)
        self._engaged: dict[Key, tuple[GroupState, Monitor, Sizer]] = {}

    def forget(self, key: Key) -> None:
        if engaged := self._engaged.pop(key, None):
            state, monitor, sizer = engaged
            monitor.want_load(key, None)
            if state.governor and state.governor.sizer is sizer:
                state.governor = None

    async def reconcile(self, autoscaler: Autoscaler) -> float:
        autoscaler = await set_finalizer(self.cache, autoscaler, False)
        if autoscaler.deleting:
            self.forget(autoscaler.key)
            return math.inf
        try:
            cluster = find_cluster(self.world.clusters, autoscaler, autoscaler.spec.cluster)
            autoscaler = await join_cluster(self.cache, autoscaler, cluster, {})
            with checking_spec():
                policy = _policy_of(autoscaler)
            group = self._group_of(autoscaler)
        except Blocked as blocked:
            self.forget(autoscaler.key)
            conditions = (accepted(blocked), refused("Ready", blocked))
            self.statuses.publish(autoscaler, AutoscalerStatus(reason=conditions[0].message, conditions=conditions))
            return math.inf
        state, link = self.world.group_states.get(autoscaler.group_key), self.world.schedulers.get(cluster.key)
        if group is None or state is None or link is None:
            return math.inf  # their controllers wake us once they have looked
        return await self._size(autoscaler, policy, group, state, link.monitor)

    async def _size(
        self, autoscaler: Autoscaler, policy: SizingPolicy, group: WorkerGroup, state: GroupState, monitor: Monitor
    ) -> float:
        sizer, replicas = self._engage(autoscaler, state, monitor), group.spec.worker.replicas
        monitor.want_load(autoscaler.key, policy.target_duration)
        before, own = sizer.decision, pool_of(group.name, policy, state.census, group.is_default)
        decision = sizer.decide(
            time.time(), policy, replicas, state.census, monitor, own, list(self._other_pools(group))
        )
        acting = not autoscaler.spec.recommends_only
        if acting:
            state.governor = Governor(autoscaler, policy, sizer)
            if before is None or before.wish != decision.wish:
                self.world.wake_group(group.key)
            if decision.replicas != replicas:
                await resize_group(self.world, group, decision.replicas, state.governor)
        elif state.governor and state.governor.sizer is sizer:
            state.governor = None
        if event := announce(before, decision, replicas, acting):
            self.notify(autoscaler, event)
        if autoscaler.spec.maximum is None and autoscaler.status.maximum != policy.maximum:
            self.notify(autoscaler, Event("DefaultMaximum", f"No maximum was given, so it is {policy.maximum}"))
        if sizer.has_answer or monitor.outage or monitor.load_failure:
            self._report(autoscaler, policy, group, state, sizer, decision)
        return decision.review_at

    def _engage(self, autoscaler: Autoscaler, state: GroupState, monitor: Monitor) -> Sizer:
        engaged = self._engaged.get(autoscaler.key)
        if engaged is None or engaged[0] is not state or engaged[1] is not monitor:
            self.forget(autoscaler.key)
            engaged = (state, monitor, Sizer(state.metrics, partial(self.notify, autoscaler)))
            self._engaged[autoscaler.key] = engaged
        return engaged[2]

    def _group_of(self, autoscaler: Autoscaler) -> WorkerGroup | None:
        """None while the cluster has yet to make its default group."""
        key = autoscaler.group_key
        rivals = [
            each for each in self.cache.under(autoscaler.cluster_key) if each.group_key == key and not each.deleting
        ]
        first = min(rivals, key=_seniority, default=autoscaler)
        if first.uid != autoscaler.uid:
            fix = "delete one of them, or give this one another spec.workerGroup"
            raise Blocked("Duplicate", f"DaskAutoscaler {first.name} already sizes {key.name}: {fix}")
        group = self.world.groups.get(key)
        if group is None and not autoscaler.spec.worker_group:
            return None
        if group is None or group.deleting or group.spec.cluster != autoscaler.spec.cluster:
            fix = "create it, or correct spec.workerGroup"
            raise Blocked("GroupNotFound", f"cluster {autoscaler.spec.cluster} has no group {key.name!r}: {fix}")
        return group

    def _other_pools(self, own: WorkerGroup) -> Iterator[Pool]:
        """From the specs, and not from who has run first: work must not land on us for want of a sibling's pass."""
        seen = {own.key}
        for sibling in sorted(self.cache.under(own.cluster_key), key=_seniority):
            group, state = self.world.groups.get(sibling.group_key), self.world.group_states.get(sibling.group_key)
            if group is None or state is None or group.key in seen or group.cluster_key != own.cluster_key:
                continue
            seen.add(group.key)
            try:
                if not sibling.spec.recommends_only:
                    yield pool_of(group.name, _policy_of(sibling), state.census, group.is_default)
            except InvalidSetting:
                continue

    def _report(
        self,
        autoscaler: Autoscaler,
        policy: SizingPolicy,
        group: WorkerGroup,
        state: GroupState,
        sizer: Sizer,
        decision: Decision,
    ) -> None:
        replicas, answers = group.spec.worker.replicas, sizer.has_answer
        reason = explain(decision, replicas, state.drainer.waits)
        ready = condition("Ready", True, "Recommending" if autoscaler.spec.recommends_only else "Sizing")
        runnable = "NoGroupFits" if sizer.unservable else "TasksRunnable"
        conditions = (
            accepted(None),
            ready if answers else condition("Ready", False, "SchedulerUnavailable", decision.why),
            condition("TasksRunnable", not sizer.unservable, runnable, sizer.unservable),
        )
        status = AutoscalerStatus(
            worker_group=group.name,
            current_replicas=replicas,
            desired_replicas=decision.desired,
            maximum=policy.maximum,
            reason=reason,
            conditions=conditions,
        )
        self.statuses.publish(autoscaler, status, urgent=replicas != autoscaler.status.current_replicas)


def _policy_of(autoscaler: Autoscaler) -> SizingPolicy:
    try:
        autoscaler.spec.drain_policy()
        return autoscaler.spec.sizing_policy()
    except InvalidSetting as error:
        raise error.under("spec") from None


def _seniority(autoscaler: Autoscaler) -> tuple[float, bool, str]:
    """The oldest has the group. Creation times are whole seconds, so one that has it already wins a tie."""
    return autoscaler.created, autoscaler.status.worker_group != autoscaler.group_key.name, autoscaler.name
