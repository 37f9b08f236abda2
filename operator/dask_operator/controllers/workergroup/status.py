"""A worker group's status, derived in full from one pass."""

from dask_autoscaler.model.drain import Cause
from dask_autoscaler.model.objects import Condition, instant
from dask_autoscaler.model.text import count, plain
from dask_autoscaler.model.worker_pod import Member
from dask_autoscaler.scheduler.monitor import Monitor
from dask_operator.controllers.group_state import GroupState
from dask_operator.controllers.shared.conditions import (
    Blocked,
    accepted,
    condition,
    ignored_edits,
    pods_healthy,
    refused,
)
from dask_operator.controllers.workergroup.children import Roster
from dask_operator.manifests.adoption import has_ignored_edits
from dask_operator.manifests.metadata import group_selector
from dask_operator.manifests.workers import WorkerTemplate
from dask_operator.resources.workergroup import MOST_PODS_REPORTED, OrderStatus, PodReport, WorkerGroupStatus


def describe_refusal(deployments: int, blocked: Blocked) -> WorkerGroupStatus:
    return WorkerGroupStatus(replicas=deployments, conditions=(accepted(blocked), refused("WorkersReady", blocked)))


def describe(
    template: WorkerTemplate,
    state: GroupState,
    roster: Roster,
    monitor: Monitor,
    awaits_scheduler: bool,
    blocked: Blocked | None,
) -> WorkerGroupStatus:
    group, order = template.group, state.drainer.order
    reports = _pod_reports(state, monitor)
    return WorkerGroupStatus(
        replicas=len(roster.deployments),
        joined_replicas=state.census.joined,
        selector=group_selector(group.name),
        order=OrderStatus(order.replicas, instant(order.since)) if order else None,
        pods=tuple(reports[:MOST_PODS_REPORTED]),
        conditions=(
            accepted(blocked),
            _workers_ready(group.spec.worker.replicas, state, monitor, blocked),
            pods_healthy(state.census.problem),
            _up_to_date(template, state, roster, awaits_scheduler, blocked),
            _draining(state, reports),
        ),
    )


def _workers_ready(wanted: int, state: GroupState, monitor: Monitor, blocked: Blocked | None) -> Condition:
    census = state.census
    if census.joined + sum(member.cause is Cause.IDLE for member in census.members) >= wanted:
        return condition("WorkersReady", True, "AllJoined")
    if blocked:
        return refused("WorkersReady", blocked)
    if problem := census.problem:
        return condition("WorkersReady", False, problem.reason, problem.message)
    if monitor.snapshot is None:
        return condition("WorkersReady", False, "SchedulerUnavailable", "the scheduler does not answer")
    return condition("WorkersReady", False, "Starting", f"{census.joined} of {count(wanted, 'pod')} have joined")


def _up_to_date(
    template: WorkerTemplate, state: GroupState, roster: Roster, awaits_scheduler: bool, blocked: Blocked | None
) -> Condition:
    if awaits_scheduler:
        message = "the workers' image changed with the scheduler's, which must be replaced first"
        return condition("UpToDate", False, "WaitingForScheduler", message)
    members = state.census.members
    if outdated := sum(member.outdated for member in members):
        progress = f"{count(outdated, 'pod')} still to replace"
        problems = (each.problem for each in members if not each.outdated and not each.joined and each.problem)
        problem = next(problems, None)
        if cause := blocked or (problem and f"{problem.reason}: {problem.message}"):
            return condition("UpToDate", False, "RolloutStalled", f"{progress}; correct or revert the spec: {cause}")
        return condition("UpToDate", False, "RollingOut", progress)
    if any(has_ignored_edits(each, template.spec_hash) for each in roster.deployments.values()):
        return ignored_edits("a worker pod")
    return condition("UpToDate", True, "UpToDate")


def _draining(state: GroupState, reports: list[PodReport]) -> Condition:
    leaving = [report for report in reports if report.state == "Draining"]
    if leaving:
        first = leaving[0]
        return condition("Draining", True, "Draining", f"{count(len(leaving), 'pod')}; {first.name}: {first.reason}")
    if state.drainer.order and state.drainer.waits:
        wait = state.drainer.waits[0]
        return condition("Draining", True, "NoCandidate", f"no pod can go yet; {wait.member.name}: {wait.why}")
    return condition("Draining", False, "NotDraining")


def _pod_reports(state: GroupState, monitor: Monitor) -> list[PodReport]:
    waits = {wait.member.uid: wait.why for wait in state.drainer.waits}

    def report(member: Member) -> PodReport | None:
        why = plain(waits.get(member.uid, ""), 300)
        if member.drain:
            return PodReport(member.name, "Draining", f"{why or 'retiring'} ({member.drain.cause})")
        if why and member.running:
            return PodReport(member.name, "Held", why)
        if member.running and not member.joined and monitor.snapshot:
            return PodReport(member.name, "Starting", "no worker of its has joined")
        return None

    return sorted(filter(None, map(report, state.census.members)), key=lambda each: (each.state, each.name))
