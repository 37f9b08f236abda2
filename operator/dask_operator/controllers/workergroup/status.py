"""A worker group's status, derived in full from one reconcile."""

from collections import Counter
from collections.abc import Collection, Iterable

from dask_autoscaler.drain.causes import ROLLOUT, SCALE_DOWN, Replica, Request
from dask_autoscaler.kube.objects import Condition, Deployment, find_condition, instant
from dask_autoscaler.plan import Report
from dask_autoscaler.pods import WorkerPod
from dask_autoscaler.problems import GATED
from dask_autoscaler.sizing.stats import GroupStats
from dask_autoscaler.text import count, format_memory, plain
from dask_operator.controllers.shared.conditions import (
    NotAccepted,
    accepted,
    condition,
    ignored_edits,
    pods_healthy,
    refused,
)
from dask_operator.manifests.metadata import digest, group_selector, has_ignored_edits
from dask_operator.manifests.workers import WorkerTemplate
from dask_operator.resources.workergroup import (
    MOST_PODS_REPORTED,
    ObservedShape,
    PodReport,
    RequestStatus,
    WorkerGroup,
    WorkerGroupStatus,
)


def describe_refusal(group: WorkerGroup, deployments: int, refusal: NotAccepted) -> WorkerGroupStatus:
    return WorkerGroupStatus(
        replicas=deployments,
        startup_seconds=group.status.startup_seconds,
        shape=group.status.shape,
        conditions=(accepted(refusal), refused("WorkersReady", refusal)),
    )


def describe_suspension(group: WorkerGroup) -> WorkerGroupStatus:
    return WorkerGroupStatus(
        replicas=0,
        joined_replicas=0,
        selector=group_selector(group.name),
        startup_seconds=group.status.startup_seconds,
        shape=group.status.shape,
        conditions=(accepted(None), condition("WorkersReady", False, "Suspended", "its cluster is suspended")),
    )


def describe_group(
    template: WorkerTemplate,
    report: Report,
    deployments: Collection[Deployment],
    awaits_scheduler: bool,
    refusal: NotAccepted | None,
) -> WorkerGroupStatus:
    pods, times = _pod_reports(report), report.stats.startup_times
    startup = times.inferred if times.measured is None else times.measured
    return WorkerGroupStatus(
        replicas=len(deployments),
        joined_replicas=report.joined,
        selector=group_selector(template.group.name),
        startup_seconds=None if startup is None else max(round(startup), 1),
        shape=_seen_shape(template.group, report.stats),
        order=_order(report),
        pods=tuple(pods[:MOST_PODS_REPORTED]),
        conditions=(
            accepted(refusal),
            _workers_ready(report, refusal),
            pods_healthy(report.problem or report.join_problem or next(iter(report.deaths.values()), None)),
            _up_to_date(template, report, deployments, awaits_scheduler, refusal),
            _draining(report, pods),
            *([_recovers_memory(report)] if template.group.spec.worker.max_memory else []),
        ),
    )


def stored_request(group: WorkerGroup) -> Request | None:
    """The request that was under way before the operator restarted, unless the spec has changed since."""
    status = group.status
    if status.order is None or status.observed_generation != group.metadata.generation:
        return None
    # The status does not name the request's cause. A scale-down takes precedence over a rollout.
    has_surplus = (status.replicas or 0) > status.order.replicas + group.policy().max_surge
    outdated = find_condition(status.conditions, "UpToDate")
    rolling = outdated is not None and outdated.reason in ("RollingOut", "RolloutStalled")
    return Request(
        ROLLOUT if rolling and not has_surplus else SCALE_DOWN, status.order.replicas, status.order.since.timestamp()
    )


def _seen_shape(group: WorkerGroup, stats: GroupStats) -> ObservedShape | None:
    shape, memory = stats.shape, stats.shape.memory and min(stats.shape.memory, 2**62)
    seen = ObservedShape(digest(group.spec.worker.spec), shape.processes, shape.threads, memory, dict(shape.resources))
    return seen if stats.seen else None


def _order(report: Report) -> RequestStatus | None:
    drains = (pod.drain for pod in report.pods if pod.drain and not pod.drain.called_off)
    begun = (drain.since for drain in drains if drain.cause.requested)
    since = report.request.since if report.request else max(begun, default=None)
    return None if since is None else RequestStatus(report.replicas, instant(since))


def _workers_ready(report: Report, refusal: NotAccepted | None) -> Condition:
    if report.joined + sum(pod.replica is Replica.RELEASED for pod in report.pods) >= report.replicas:
        return condition("WorkersReady", True, "AllJoined")
    if refusal:
        return refused("WorkersReady", refusal)
    if problem := report.problem:
        return condition("WorkersReady", False, problem.reason, problem.message)
    if report.scheduler.snapshot is None:
        return condition("WorkersReady", False, "SchedulerUnavailable", "the scheduler does not answer")
    return condition(
        "WorkersReady", False, "Starting", f"{report.joined} of {count(report.replicas, 'pod')} have joined"
    )


def _up_to_date(
    template: WorkerTemplate,
    report: Report,
    deployments: Iterable[Deployment],
    awaits_scheduler: bool,
    refusal: NotAccepted | None,
) -> Condition:
    if awaits_scheduler:
        message = "the workers' image changed with the scheduler's, which must be replaced first"
        return condition("UpToDate", False, "WaitingForScheduler", message)
    if outdated := sum(pod.outdated for pod in report.pods):
        progress = f"{count(outdated, 'pod')} still to replace"
        problems = [pod.problem for pod in report.pods if pod.problem and not (pod.outdated or pod.joined)]
        problem = next((found for found in problems if found.reason != GATED), None)
        if cause := refusal or (problem and f"{problem.reason}: {problem.message}"):
            return condition("UpToDate", False, "RolloutStalled", f"{progress}; correct or revert the spec: {cause}")
        return condition(
            "UpToDate", False, "RollingOut", f"{progress}; {problems[0].message}" if problems else progress
        )
    if any(has_ignored_edits(deployment, template.spec_hash) for deployment in deployments):
        return ignored_edits("a worker pod")
    return condition("UpToDate", True, "UpToDate")


def _recovers_memory(report: Report) -> Condition:
    if problem := report.memory_problem:
        return condition("MemoryRecovery", False, problem.reason, problem.message)
    sizes = Counter(pod.size for pod in report.pods if pod.is_larger)
    larger = ", ".join(f"{count(pods, 'pod')} with {format_memory(size)}" for size, pods in sorted(sizes.items()))
    return condition("MemoryRecovery", True, "LargerPods" if larger else "Ready", larger)


def _draining(report: Report, pods: list[PodReport]) -> Condition:
    if leaving := [pod for pod in pods if pod.state == "Draining"]:
        first = leaving[0]
        return condition("Draining", True, "Draining", f"{count(len(leaving), 'pod')}; {first.name}: {first.reason}")
    if report.request and report.waits:
        wait = report.waits[0]
        return condition("Draining", True, "NoCandidate", f"no pod can go yet; {wait.pod.name}: {wait.blocker.message}")
    return condition("Draining", False, "NotDraining")


def _pod_reports(report: Report) -> list[PodReport]:
    waits = {wait.pod.uid: wait.blocker.message for wait in report.waits}

    def describe(pod: WorkerPod) -> PodReport | None:
        why = plain(waits.get(pod.uid, ""), 300)
        if pod.drain:
            return PodReport(pod.name, "Draining", f"{why or 'retiring'} ({pod.drain.cause})")
        if why and pod.running:
            return PodReport(pod.name, "Held", why)
        if pod.silent:
            return PodReport(pod.name, "Silent", "its worker has stopped sending heartbeats")
        if pod.name in report.deaths and not pod.joined:
            return PodReport(pod.name, "Restarting", "its worker died")
        if pod.running and not pod.joined and report.scheduler.snapshot:
            return PodReport(
                pod.name, "Starting", "its container is running, but no worker has joined the scheduler yet"
            )
        return None

    return sorted(filter(None, map(describe, report.pods)), key=lambda pod: (pod.state, pod.name))
