"""Derives a cluster's whole status from its current state, so that the order of past events never matters."""

from collections.abc import Mapping

from msgspec.structs import replace

from dask_autoscaler.kube.objects import Condition, instant
from dask_autoscaler.problems import Problem, find_problem
from dask_autoscaler.scheduler.snapshot import SchedulerView
from dask_autoscaler.text import plain
from dask_operator.controllers.cluster.children import ClusterChildren
from dask_operator.controllers.cluster.lifecycle import backs_off_after_shutdown, shutdown_deadline
from dask_operator.controllers.shared.conditions import (
    NotAccepted,
    accepted,
    condition,
    find_false,
    pods_healthy,
    refused,
)
from dask_operator.manifests.metadata import group_selector
from dask_operator.resources.cluster import Cluster, ClusterStatus
from dask_operator.resources.workergroup import WorkerGroupStatus, default_group_name

# By name. None for a group that has not been reconciled yet.
Groups = Mapping[str, WorkerGroupStatus | None]

_SUSPENDED = condition("Ready", False, "Suspended", "set spec.suspend to false to resume")


def cluster_status(
    cluster: Cluster,
    children: ClusterChildren,
    scheduler: SchedulerView,
    groups: Groups,
    refusal: NotAccepted | None,
    up_to_date: Condition | None,
    idle_deadline: float | None,
    now: float,
) -> ClusterStatus:
    is_restarting = children.pod is not None and backs_off_after_shutdown(children.pod)
    problem = (
        find_problem(children.deployment, children.pod, now) if children.deployment and not is_restarting else None
    )
    default_name = default_group_name(cluster.name)
    default = groups.get(default_name)
    suspended = cluster.spec.suspend and not (children.deployment and children.deployment.spec.replicas)
    conditions = [
        accepted(refusal) if refusal else _first_false("Accepted", {default_name: default}) or accepted(None),
        _SUSPENDED if suspended else _ready(children, scheduler, problem, refusal),
        _first_false("WorkersReady", groups) or _workers_ready(groups),
        (None if problem else _first_false("PodsHealthy", groups)) or pods_healthy(problem),
        up_to_date or _first_false("UpToDate", groups) or condition("UpToDate", True, "UpToDate"),
    ]
    if no_recovery := _first_false("MemoryRecovery", groups):
        conditions.append(no_recovery)
    if cluster.deleting and not refusal:
        message = f"waiting for running tasks, until {instant(shutdown_deadline(cluster))} at the latest"
        conditions.append(condition("ShuttingDown", True, "WaitingForTasks", message))
    if cluster.spec.suspend:
        conditions.append(condition("Suspended", suspended, "Suspended" if suspended else "WaitingForTasks"))
    return ClusterStatus(
        phase=_phase(children, refusal),
        replicas=(default and default.replicas) or 0,
        joined_replicas=sum(status.joined_replicas or 0 for status in groups.values() if status),
        selector=group_selector(default_name),
        idle_deletion_time=instant(idle_deadline) if idle_deadline else None,
        conditions=tuple(conditions),
    )


def _phase(children: ClusterChildren, refusal: NotAccepted | None) -> str:
    """`Running` must not wait for the scheduler's pod: KubeCluster deletes a cluster that is not Running within 60s."""
    if refusal and refusal.reason in ("InvalidSpec", "NameTaken"):
        return "Error"
    return "Running" if children.deployment and children.group and not _service_problem(children) else "Pending"


def _service_problem(children: ClusterChildren) -> str:
    service = children.service
    if service is None:
        return "the scheduler has no Service"
    if service.spec.get("type") == "LoadBalancer" and not service.status.get("loadBalancer", {}).get("ingress"):
        return "the LoadBalancer has no ingress yet"
    return ""


def _ready(
    children: ClusterChildren, scheduler: SchedulerView, problem: Problem | None, refusal: NotAccepted | None
) -> Condition:
    if scheduler.snapshot:
        return condition("Ready", True, "SchedulerAnswers", _service_problem(children))
    if refusal:
        return refused("Ready", refusal)
    if problem:
        return condition("Ready", False, problem.reason, problem.message)
    if children.pod is None or not children.pod.running or scheduler.outage is None:
        return condition("Ready", False, "SchedulerStarting", "the scheduler is starting")
    reason = "SchedulerSlow" if scheduler.outage.slow else "SchedulerUnreachable"
    return condition("Ready", False, reason, scheduler.outage.cause)


def _workers_ready(groups: Groups) -> Condition:
    if groups and all(groups.values()):
        return condition("WorkersReady", True, "AllJoined")
    return condition("WorkersReady", False, "Starting", "the operator has not reconciled every worker group yet")


def _first_false(name: str, groups: Groups) -> Condition | None:
    for group, status in sorted(groups.items()):
        if status and (found := find_false(status.conditions, name)):
            return replace(found, message=plain(f"{group}: {found.message}"))
    return None
