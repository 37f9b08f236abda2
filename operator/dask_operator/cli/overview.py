"""Clusters, their groups and their pods as `dask-autoscaler status` shows them. Nothing here does I/O."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from dask_autoscaler.model.objects import Condition, Key, Model, Pod, find_condition
from dask_autoscaler.model.problems import find_pod_problem
from dask_autoscaler.model.text import format_duration, plain
from dask_operator.manifests.metadata import GROUP_LABEL
from dask_operator.resources.autoscaler import Autoscaler
from dask_operator.resources.cluster import Cluster
from dask_operator.resources.job import Job, JobUsage
from dask_operator.resources.workergroup import MOST_PODS_REPORTED, WorkerGroup

# What is only on its way is no problem.
_IN_PROGRESS = ("Starting", "SchedulerStarting", "RollingOut", "Suspended")
_BAD_IF_TRUE = ("SchedulerLost", "Failed")


class PodView(Model, frozen=True):
    """One pod in `status -o json`, whose fields are stable."""

    name: str
    state: str
    reason: str = ""


class GroupView(Model, frozen=True):
    """One group in `status -o json`, whose fields are stable."""

    name: str
    replicas: int
    joined: int
    desired: int
    autoscaler: str | None
    reason: str
    pods: list[PodView]


class ClusterView(Model, frozen=True):
    """One cluster in `status -o json`, whose fields are stable."""

    namespace: str
    name: str
    phase: str
    ready: bool
    problems: list[str]
    groups: list[GroupView]


class JobView(Model, frozen=True):
    """One job in `status -o json`, whose fields are stable."""

    namespace: str
    name: str
    status: str
    problems: list[str]
    usage: JobUsage | None


def job_views(jobs: Iterable[Job], only: str | None = None) -> list[JobView]:
    return [
        JobView(*job.key, job.status.job_status or "Unknown", _problems(job.status.conditions), job.status.usage)
        for job in sorted(jobs, key=lambda job: job.key)
        if only in (None, job.name)
    ]


def overview(
    clusters: Iterable[Cluster],
    groups: Iterable[WorkerGroup],
    autoscalers: Iterable[Autoscaler],
    pods: Iterable[Pod],
    only: str | None = None,
) -> list[ClusterView]:
    pods_by_group: dict[Key, list[Pod]] = defaultdict(list)
    for pod in sorted(pods, key=lambda pod: pod.name):
        pods_by_group[Key(pod.namespace, pod.metadata.labels[GROUP_LABEL])].append(pod)
    # Of several on one group, the one that was accepted comes last and stays.
    active = {each.group_key: each for each in sorted(autoscalers, key=lambda each: each.status.worker_group)}
    groups_by_cluster: dict[Key, list[GroupView]] = defaultdict(list)
    for group in sorted(groups, key=lambda group: group.name):
        groups_by_cluster[group.cluster_key].append(_group_view(group, active.get(group.key), pods_by_group[group.key]))
    return [
        ClusterView(
            cluster.namespace,
            cluster.name,
            cluster.status.phase or "Unknown",
            ready=any(each.type == "Ready" and each.status == "True" for each in cluster.status.conditions),
            problems=_problems(cluster.status.conditions),
            groups=groups_by_cluster[cluster.key],
        )
        for cluster in sorted(clusters, key=lambda cluster: cluster.key)
        if only in (None, cluster.name)
    ]


def as_text(clusters: Sequence[ClusterView], jobs: Sequence[JobView]) -> str:
    return "\n".join(
        plain(line, 2000).rstrip() for lines in (*map(_lines, clusters), *map(_job_lines, jobs)) for line in lines
    )


def _job_lines(job: JobView) -> Iterator[str]:
    usage = job.usage
    used = (
        f", {format_duration(usage.worker_pod_seconds)} of pods for {format_duration(usage.task_seconds)} of tasks"
        if usage
        else ""
    )
    yield f"{job.namespace}/{job.name}  job, {job.status}{used}"
    yield from (f"  ! {problem}" for problem in job.problems)


def _lines(cluster: ClusterView) -> Iterator[str]:
    yield f"{cluster.namespace}/{cluster.name}  {cluster.phase}, {'ready' if cluster.ready else 'not ready'}"
    yield from (f"  ! {problem}" for problem in cluster.problems)
    for group in cluster.groups:
        yield f"  {group.name}  size {group.replicas}, joined {group.joined}, desired {group.desired}  {group.reason}"
        width = max((len(pod.name) for pod in group.pods), default=0)
        yield from (f"    {pod.name:{width}}  {pod.state:11}  {pod.reason}" for pod in group.pods)


def _problems(conditions: Iterable[Condition]) -> list[str]:
    bad = (each for each in conditions if each.status == str(each.type in _BAD_IF_TRUE) and each.message)
    return list(dict.fromkeys(f"{each.reason}: {each.message}" for each in bad if each.reason not in _IN_PROGRESS))


def _group_view(group: WorkerGroup, autoscaler: Autoscaler | None, pods: Sequence[Pod]) -> GroupView:
    replicas, draining = group.spec.worker.replicas, find_condition(group.status.conditions, "Draining")
    desired = autoscaler.status.desired_replicas if autoscaler else None
    reason = autoscaler.status.reason if autoscaler else (draining and draining.message) or "fixed size"
    if any(each.reason == "Suspended" for each in group.status.conditions):
        reason = "its cluster is suspended"
    if autoscaler and autoscaler.spec.recommends_only:
        reason = f"recommendation only: {reason}"
    return GroupView(
        name=group.name,
        replicas=replicas,
        joined=group.status.joined_replicas or 0,
        desired=replicas if desired is None else desired,
        autoscaler=autoscaler.name if autoscaler else None,
        reason=reason,
        pods=[_pod_view(pod, group) for pod in pods],
    )


def _pod_view(pod: Pod, group: WorkerGroup) -> PodView:
    report = next((each for each in group.status.pods if each.name == pod.name), None)
    if report and report.state != "Starting":
        return PodView(pod.name, report.state, report.reason)
    if pod.deleting:
        return PodView(pod.name, "Terminating")
    if problem := find_pod_problem(pod, time.time()):
        return PodView(pod.name, pod.status.phase, f"{problem.reason}: {problem.message}")
    if report:
        return PodView(pod.name, report.state, report.reason)
    # The status lists the running pods that have not joined, unless there are too many or no scheduler to ask.
    known = pod.running and group.status.joined_replicas and len(group.status.pods) < MOST_PODS_REPORTED
    return PodView(pod.name, "Joined" if known else pod.status.phase)
