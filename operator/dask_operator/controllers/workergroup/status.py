"""A worker group's status, derived in full from one reconcile."""

import math
from collections import Counter
from collections.abc import Collection, Iterable

from dask_autoscaler.drain.causes import ROLLOUT, SCALE_DOWN, Replica, Request
from dask_autoscaler.kube.objects import Condition, Deployment, find_condition, instant
from dask_autoscaler.plan import Report
from dask_autoscaler.pods import PodPhase, WorkerPod
from dask_autoscaler.problems import GATED, QUOTA_EXCEEDED
from dask_autoscaler.settings import DrainPolicy
from dask_autoscaler.sizing.stats import GroupStats
from dask_autoscaler.text import count, format_duration, format_memory, plain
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
    policy: DrainPolicy,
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
            _up_to_date(template, policy, report, deployments, awaits_scheduler, refusal),
            _draining(report, pods),
            *([_recovers_memory(report)] if template.group.spec.worker.max_memory else []),
        ),
    )


def stored_request(group: WorkerGroup) -> Request | None:
    """The request that was under way before the operator restarted. An edit since then ends only a scale-down."""
    if (order := group.status.order) is None:
        return None
    if order.cause == ROLLOUT.name or (not order.cause and _seems_to_be_rollout(group, order)):
        return Request(ROLLOUT, order.replicas, order.since.timestamp())
    is_current = group.status.observed_generation == group.metadata.generation
    return Request(SCALE_DOWN, order.replicas, order.since.timestamp()) if is_current else None


def _seems_to_be_rollout(group: WorkerGroup, order: RequestStatus) -> bool:
    """For a request that was stored without its cause. A scale-down takes precedence over a rollout."""
    has_surplus = (group.status.replicas or 0) > order.replicas + group.policy().max_surge
    outdated = find_condition(group.status.conditions, "UpToDate")
    return outdated is not None and outdated.reason in ("RollingOut", "RolloutStalled") and not has_surplus


def _seen_shape(group: WorkerGroup, stats: GroupStats) -> ObservedShape | None:
    shape, memory = stats.shape, stats.shape.memory and min(stats.shape.memory, 2**62)
    seen = ObservedShape(digest(group.spec.worker.spec), shape.processes, shape.threads, memory, dict(shape.resources))
    return seen if stats.seen else None


def _order(report: Report) -> RequestStatus | None:
    drains = (pod.drain for pod in report.pods if pod.drain and not pod.drain.called_off)
    begun = (drain for drain in drains if drain.cause.requested)
    latest = report.request or max(begun, key=lambda drain: drain.since, default=None)
    return None if latest is None else RequestStatus(report.replicas, instant(latest.since), latest.cause.name)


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
    policy: DrainPolicy,
    report: Report,
    deployments: Iterable[Deployment],
    awaits_scheduler: bool,
    refusal: NotAccepted | None,
) -> Condition:
    if awaits_scheduler:
        message = "the workers' image changed with the scheduler's, which must be replaced first"
        return condition("UpToDate", False, "WaitingForScheduler", message)
    if any(pod.outdated for pod in report.pods):
        return _rolling_out(report, policy, refusal)
    if any(has_ignored_edits(deployment, template.spec_hash) for deployment in deployments):
        return ignored_edits("a worker pod")
    return condition("UpToDate", True, "UpToDate")


def _rolling_out(report: Report, policy: DrainPolicy, refusal: NotAccepted | None) -> Condition:
    """Says what the rollout waits for: an old pod's work, or else a new pod."""
    progress = f"{count(sum(pod.outdated for pod in report.pods), 'pod')} still to replace"
    waits = sorted(
        (wait for wait in report.waits if wait.pod.outdated), key=lambda wait: (wait.pod.staying, wait.pod.name)
    )
    new = [pod for pod in report.pods if pod.staying and not (pod.outdated or pod.has_started)]
    # A quota is no obstacle while an old pod is making room, or a new one is starting in that room.
    is_making_room = bool(waits) or any(pod.drain or (pod.object and pod in new) for pod in report.pods)
    passing = (GATED, QUOTA_EXCEEDED) if is_making_room else (GATED,)
    problem = next((pod.problem for pod in new if pod.problem and pod.problem.reason not in passing), None)
    if cause := refusal or (problem and f"{problem.reason}: {problem.message}"):
        fix = "raise the quota" if problem and problem.reason == QUOTA_EXCEEDED else "correct or revert the spec"
        return condition("UpToDate", False, "RolloutStalled", f"{progress}; {fix}: {cause}")

    held_up = next((pod.problem.message for pod in new if pod.problem), "")
    if waits:
        which = f"pod {waits[0].pod.name}" + (f" and {len(waits) - 1} more" if len(waits) > 1 else "")
        timeout = ROLLOUT.timeout(policy)
        limit = "with no deadline, since drainTimeout is unset"
        if timeout < math.inf:
            limit = f"up to the drainTimeout of {format_duration(timeout)}"
        awaited = f"waiting for {which}, {limit}: {plain(waits[0].blocker.message, 300)}"
        awaited += f"; a new pod is held up too: {held_up}" if held_up else ""
    elif report.scheduler.snapshot is None:
        awaited = "waiting for the scheduler to answer"
    elif new:
        awaited = f"waiting for {count(len(new), 'new pod')} to join" + (f": {held_up}" if held_up else "")
    else:
        awaited = ""
    return condition("UpToDate", False, "RollingOut", f"{progress}; {awaited}" if awaited else progress)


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
        if pod.phase is PodPhase.SETTING_UP:
            return PodReport(pod.name, "Starting", "its worker is setting up plugins")
        if pod.phase is PodPhase.BACKING_OFF:
            return PodReport(pod.name, "Restarting", "its worker has ended, and the kubelet has yet to start another")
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
