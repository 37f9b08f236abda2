"""The DaskAutoscaler controller. It accepts or refuses an autoscaler, and reports what its group's pass decided."""

from collections.abc import Callable

from dask_autoscaler.kube.cache import Cache
from dask_autoscaler.model.event import Event
from dask_autoscaler.model.load import describe_fallback
from dask_autoscaler.model.objects import Condition, Key
from dask_autoscaler.model.policy import SizingPolicy
from dask_autoscaler.runtime.queue import DONE, Result
from dask_autoscaler.sizing.decision import Decision
from dask_operator.controllers.shared.autoscalers import policy_of, senior_autoscalers
from dask_operator.controllers.shared.base import Context, Controller
from dask_operator.controllers.shared.children import set_finalizer
from dask_operator.controllers.shared.conditions import Blocked, accepted, checking_spec, condition, refused
from dask_operator.controllers.shared.membership import find_cluster, is_left_behind, join_cluster
from dask_operator.controllers.shared.summaries import GroupSummary, SizingSummary
from dask_operator.resources.autoscaler import Autoscaler, AutoscalerStatus
from dask_operator.resources.cluster import Cluster
from dask_operator.resources.workergroup import WorkerGroup


class AutoscalerController(Controller[Autoscaler]):
    """The only writer of an autoscaler's status. It changes no count."""

    def __init__(
        self,
        context: Context,
        autoscalers: Cache[Autoscaler],
        clusters: Cache[Cluster],
        groups: Cache[WorkerGroup],
        summary_of: Callable[[Key], GroupSummary | None],
        hpa_of: Callable[[WorkerGroup], str],
    ) -> None:
        super().__init__(context, autoscalers)
        self._clusters, self._groups, self._summary_of = clusters, groups, summary_of
        self._hpa_of = hpa_of

    async def reconcile(self, autoscaler: Autoscaler) -> Result:
        autoscaler = await set_finalizer(self.cache, autoscaler, False)
        if autoscaler.deleting:
            return DONE
        if is_left_behind(autoscaler, self._clusters, self._groups):
            await self.cache.delete(autoscaler, if_unchanged=True)
            return DONE
        try:
            cluster = find_cluster(self._clusters, autoscaler, autoscaler.spec.cluster)
            autoscaler = await join_cluster(self.cache, autoscaler, cluster, {})
            with checking_spec():
                policy = policy_of(autoscaler)
            self._check_group(autoscaler)
        except Blocked as blocked:
            conditions = (accepted(blocked), refused("Ready", blocked))
            self.statuses.publish(autoscaler, AutoscalerStatus(reason=conditions[0].message, conditions=conditions))
            return DONE
        summary = self._summary_of(autoscaler.group_key)
        if summary and summary.sizing and summary.sizing.made_for == (autoscaler.uid, autoscaler.metadata.generation):
            self._report(autoscaler, policy, summary.sizing)
        elif cluster.spec.suspend:
            ready = condition("Ready", False, "Suspended", "its cluster is suspended")
            status = AutoscalerStatus(
                worker_group=autoscaler.group_key.name, reason=ready.message, conditions=(accepted(None), ready)
            )
            self.statuses.publish(autoscaler, status)
        return DONE

    def _check_group(self, autoscaler: Autoscaler) -> None:
        key = autoscaler.group_key
        senior = senior_autoscalers(self.cache.under(autoscaler.cluster_key)).get(key, autoscaler)
        if senior.uid != autoscaler.uid:
            fix = "delete one of them, or give this one another spec.workerGroup"
            raise Blocked("Duplicate", f"DaskAutoscaler {senior.name} already sizes {key.name}: {fix}")
        group = self._groups.get(key)
        if group is None and not autoscaler.spec.worker_group:
            return  # the cluster has yet to make its default group
        if group is None or group.deleting or group.spec.cluster != autoscaler.spec.cluster:
            fix = "create it, or correct spec.workerGroup"
            raise Blocked("GroupNotFound", f"cluster {autoscaler.spec.cluster} has no group {key.name!r}: {fix}")
        if not autoscaler.spec.recommends_only and (hpa := self._hpa_of(group)):
            message = f"{hpa} also scales {key.name}, so this autoscaler changes nothing: remove one of the two"
            raise Blocked("AlreadyGoverned", message)

    def _report(self, autoscaler: Autoscaler, policy: SizingPolicy, sizing: SizingSummary) -> None:
        if autoscaler.spec.maximum is None and autoscaler.status.maximum != policy.maximum:
            self.notify(autoscaler, Event("DefaultMaximum", f"No maximum was given, so it is {policy.maximum}"))
        decision = sizing.decision
        ready = condition("Ready", True, "Recommending" if policy.recommends_only else "Sizing")
        runnable = "NoGroupFits" if decision.unservable else "TasksRunnable"
        status = AutoscalerStatus(
            worker_group=autoscaler.group_key.name,
            current_replicas=sizing.replicas,
            desired_replicas=decision.desired,
            maximum=policy.maximum,
            reason=sizing.explanation,
            conditions=(
                accepted(None),
                ready if decision.answered else condition("Ready", False, "SchedulerUnavailable", decision.why),
                condition("TasksRunnable", not decision.unservable, runnable, decision.unservable),
                _sees_graph(decision),
                condition("ScalingLimited", bool(decision.limit), *decision.limit or ("DesiredWithinRange", "")),
            ),
        )
        self.statuses.publish(autoscaler, status, urgent=sizing.replicas != autoscaler.status.current_replicas)


def _sees_graph(decision: Decision) -> Condition:
    if decision.without_probe:
        return condition("SeesGraph", False, "ProbeUnavailable", describe_fallback(decision.without_probe))
    if not decision.answered:
        return condition("SeesGraph", None, "SchedulerUnavailable")
    return condition("SeesGraph", True, "ProbeAnswers")
