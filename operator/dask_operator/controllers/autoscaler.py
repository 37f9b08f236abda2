"""The DaskAutoscaler controller. Sizing itself happens in the worker-group controller."""

from dask_autoscaler import events
from dask_autoscaler.kube.objects import Condition
from dask_autoscaler.problems import Problem
from dask_autoscaler.runtime.queue import DONE, Result
from dask_autoscaler.settings import SizingPolicy
from dask_autoscaler.sizing.decision import Decision
from dask_operator.controllers.shared.base import Controller, SizingSummary
from dask_operator.controllers.shared.children import set_finalizer
from dask_operator.controllers.shared.conditions import NotAccepted, accepted, checking_spec, condition, refused
from dask_operator.controllers.shared.membership import (
    delete_if_cluster_is_gone,
    find_cluster,
    hpa_on_group,
    join_cluster,
    oldest_autoscalers,
    policy_of,
)
from dask_operator.resources.autoscaler import Autoscaler, AutoscalerStatus


class AutoscalerController(Controller[Autoscaler]):
    """Accepts or refuses an autoscaler, and writes its status. It never changes a replica count."""

    async def reconcile(self, autoscaler: Autoscaler) -> Result:
        autoscaler = await set_finalizer(self.cache, autoscaler, False)
        if autoscaler.deleting or await delete_if_cluster_is_gone(self.context, self.cache, autoscaler):
            return DONE
        try:
            cluster = find_cluster(self.context.clusters, autoscaler)
            autoscaler = await join_cluster(self.cache, autoscaler, cluster, {})
            with checking_spec():
                policy = policy_of(autoscaler)
            self._check_group(autoscaler)
        except NotAccepted as refusal:
            conditions = (accepted(refusal), refused("Ready", refusal))
            self.statuses.publish(autoscaler, AutoscalerStatus(reason=conditions[0].message, conditions=conditions))
            return DONE
        summary = self.context.summaries.get(autoscaler.group_key)
        if summary and summary.sizing and summary.sizing.made_for == (autoscaler.uid, autoscaler.metadata.generation):
            self._report(autoscaler, policy, summary.sizing)
        elif cluster.spec.suspend:
            ready = condition("Ready", False, "Suspended", "the cluster is suspended")
            status = AutoscalerStatus(
                worker_group=autoscaler.group_key.name, reason=ready.message, conditions=(accepted(None), ready)
            )
            self.statuses.publish(autoscaler, status)
        return DONE

    def _check_group(self, autoscaler: Autoscaler) -> None:
        key = autoscaler.group_key
        oldest = oldest_autoscalers(self.cache.under(autoscaler.cluster_key)).get(key, autoscaler)
        if oldest.uid != autoscaler.uid:
            fix = "delete one of them, or give this one another spec.workerGroup"
            raise NotAccepted("Duplicate", f"DaskAutoscaler {oldest.name} already sizes {key.name}: {fix}")
        group = self.context.groups.get(key)
        if group is None and not autoscaler.spec.worker_group:
            return  # the cluster's controller has not created the default group yet
        if group is None or group.deleting or group.spec.cluster != autoscaler.spec.cluster:
            fix = "create it, or correct spec.workerGroup"
            raise NotAccepted("GroupNotFound", f"cluster {autoscaler.spec.cluster} has no group {key.name!r}: {fix}")
        if not autoscaler.spec.recommends_only and (hpa := hpa_on_group(self.context.hpas, group)):
            message = f"{hpa} also scales {key.name}, so this autoscaler changes nothing: remove one of the two"
            raise NotAccepted("AlreadyGoverned", message)

    def _report(self, autoscaler: Autoscaler, policy: SizingPolicy, sizing: SizingSummary) -> None:
        if autoscaler.spec.maximum is None and autoscaler.status.maximum != policy.maximum:
            self.notify(autoscaler, events.default_maximum(policy.maximum))
        decision = sizing.decision
        ready = condition("Ready", True, "Recommending" if policy.recommends_only else "Sizing")
        status = AutoscalerStatus(
            worker_group=autoscaler.group_key.name,
            current_replicas=sizing.replicas,
            desired_replicas=decision.desired,
            maximum=policy.maximum,
            reason=sizing.explanation,
            conditions=(
                accepted(None),
                ready if decision.answered else condition("Ready", False, "SchedulerUnavailable", decision.why),
                _from_problem("TasksRunnable", decision.unservable, otherwise=(True, "TasksRunnable")),
                _sees_graph(decision),
                _from_problem("PodsIdle", decision.idle_pods, otherwise=(False, "PodsGetWork")),
                _from_problem("ScalingLimited", decision.limit, otherwise=(False, "DesiredWithinRange")),
            ),
        )
        self.statuses.publish(autoscaler, status, urgent=sizing.replicas != autoscaler.status.current_replicas)


def _sees_graph(decision: Decision) -> Condition:
    if not decision.answered:
        return condition("SeesGraph", None, "SchedulerUnavailable")
    return _from_problem("SeesGraph", decision.without_probe, otherwise=(True, "ProbeAnswers"))


def _from_problem(name: str, problem: Problem | None, otherwise: tuple[bool, str]) -> Condition:
    """`otherwise` has the condition's status and reason when all is well."""
    holds, reason = otherwise
    if problem:
        return condition(name, not holds, problem.reason, problem.message)
    return condition(name, holds, reason)
