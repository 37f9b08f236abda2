"""`dask-autoscaler status`: it reads the objects, makes a view of each, and prints the views as text or JSON."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any

import anyio
import click
import msgspec

from dask_autoscaler.kube.api import Permission, is_allowed
from dask_autoscaler.kube.cache import Cache
from dask_autoscaler.kube.kubeconfig import Source
from dask_autoscaler.kube.objects import Condition, Key, Model, Pod, find_condition
from dask_autoscaler.kube.resources import PODS
from dask_autoscaler.kube.workloads import GROUP_LABEL
from dask_autoscaler.problems import find_pod_problem
from dask_autoscaler.runtime.service import SetupError
from dask_autoscaler.text import format_duration, plain
from dask_operator.cli.common import Scope, kubeconfig_option, open_scope, run, scope_options
from dask_operator.resources.autoscaler import AUTOSCALERS, Autoscaler
from dask_operator.resources.cluster import CLUSTERS, Cluster
from dask_operator.resources.common import API_GROUP
from dask_operator.resources.job import JOBS, Job, JobUsage
from dask_operator.resources.workergroup import MOST_PODS_REPORTED, WORKER_GROUPS, WorkerGroup

REDRAW_INTERVAL = 0.25

# Condition reasons that are part of normal operation, and so are not listed as problems.
_IN_PROGRESS = ("Starting", "SchedulerStarting", "RollingOut", "Suspended")
# Conditions of these types report a problem when they are True. All others do when they are False.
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


@click.command(short_help="Show the state of clusters, jobs and pods, with reasons.")
@click.argument("cluster", required=False)
@scope_options
@click.option("-w", "--watch", is_flag=True, help="Print the status again whenever it changes.")
@click.option(
    "-o", "--output", type=click.Choice(["text", "json"]), default="text", help="With --watch, `json` is JSON Lines."
)
@kubeconfig_option
def status(
    cluster: str | None, namespace: str | None, all_namespaces: bool, watch: bool, output: str, kubeconfig: Source
) -> None:
    """Show the size of each worker group and the state of each pod and job, with the reason for each."""

    async def main() -> None:
        async with open_scope(kubeconfig, namespace, all_namespaces) as scope:
            # Each resource with its label selector, in the order of `_render`'s arguments.
            sources: list[tuple[Any, str]] = [
                (CLUSTERS, ""),
                (WORKER_GROUPS, ""),
                (AUTOSCALERS, ""),
                (PODS, GROUP_LABEL),
            ]
            if await is_allowed(scope.api, Permission(API_GROUP, JOBS.plural, ("list", "watch")), scope.namespace):
                sources.append((JOBS, ""))
            # List first even with --watch, to report a missing CRD or permission. A cache would retry for ever.
            listed = [await scope.list(resource, labels) for resource, labels in sources]
            render = partial(_render, only=cluster, output=output, scope=scope, watching=watch)
            if watch:
                caches = [Cache(scope.api, resource, [scope.namespace], labels=labels) for resource, labels in sources]
                await _follow(caches, render, clear=output == "text")
            else:
                click.echo(render(*listed))

    with suppress(KeyboardInterrupt):
        run(main)


async def _follow(caches: Sequence[Cache[Any]], render: Callable[..., str], clear: bool) -> None:
    async with anyio.create_task_group() as tasks:
        for cache in caches:
            tasks.start_soon(cache.run)
        for cache in caches:
            await cache.wait_until_listed()
        shown = None
        while True:
            if (text := render(*caches)) != shown:
                if clear:
                    click.clear()  # does nothing unless stdout is a terminal
                click.echo(shown := text)
            await anyio.sleep(REDRAW_INTERVAL)


def _render(
    clusters: Iterable[Cluster],
    groups: Iterable[WorkerGroup],
    autoscalers: Iterable[Autoscaler],
    pods: Iterable[Pod],
    jobs: Iterable[Job] = (),
    *,
    only: str | None,
    output: str,
    scope: Scope,
    watching: bool,
) -> str:
    shown_clusters, shown_jobs = cluster_views(clusters, groups, autoscalers, pods, only), job_views(jobs, only)
    if only and not (shown_clusters or shown_jobs or watching):
        raise SetupError(f"there is no DaskCluster {only!r} in {scope}, and no such job: check the name, or try -A")
    if output == "json":
        text = msgspec.json.encode({"clusters": shown_clusters, "jobs": shown_jobs})
        return msgspec.json.format(text, indent=-1 if watching else 2).decode()
    return as_text(shown_clusters, shown_jobs) or f"No DaskClusters in {scope}."


def cluster_views(
    clusters: Iterable[Cluster],
    groups: Iterable[WorkerGroup],
    autoscalers: Iterable[Autoscaler],
    pods: Iterable[Pod],
    only: str | None = None,
) -> list[ClusterView]:
    pods_by_group: dict[Key, list[Pod]] = defaultdict(list)
    for pod in sorted(pods, key=lambda pod: pod.name):
        pods_by_group[Key(pod.namespace, pod.metadata.labels[GROUP_LABEL])].append(pod)
    # Where several autoscalers name one group, only the accepted one has `status.workerGroup`. It sorts last, and wins.
    accepted_last = sorted(autoscalers, key=lambda autoscaler: autoscaler.status.worker_group)
    active = {autoscaler.group_key: autoscaler for autoscaler in accepted_last}
    groups_by_cluster: dict[Key, list[GroupView]] = defaultdict(list)
    for group in sorted(groups, key=lambda group: group.name):
        groups_by_cluster[group.cluster_key].append(_group_view(group, active.get(group.key), pods_by_group[group.key]))
    return [
        ClusterView(
            cluster.namespace,
            cluster.name,
            cluster.status.phase or "Unknown",
            ready=_is_ready(cluster),
            problems=_problems(cluster.status.conditions),
            groups=groups_by_cluster[cluster.key],
        )
        for cluster in sorted(clusters, key=lambda cluster: cluster.key)
        if only in (None, cluster.name)
    ]


def job_views(jobs: Iterable[Job], only: str | None = None) -> list[JobView]:
    return [
        JobView(*job.key, job.status.job_status or "Unknown", _problems(job.status.conditions), job.status.usage)
        for job in sorted(jobs, key=lambda job: job.key)
        if only in (None, job.name)
    ]


def _is_ready(cluster: Cluster) -> bool:
    return any(condition.type == "Ready" and condition.status == "True" for condition in cluster.status.conditions)


def _problems(conditions: Iterable[Condition]) -> list[str]:
    problems = []
    for condition in conditions:
        bad_status = "True" if condition.type in _BAD_IF_TRUE else "False"
        if condition.status == bad_status and condition.message and condition.reason not in _IN_PROGRESS:
            problems.append(f"{condition.reason}: {condition.message}")
    return list(dict.fromkeys(problems))


def _group_view(group: WorkerGroup, autoscaler: Autoscaler | None, pods: Sequence[Pod]) -> GroupView:
    replicas, draining = group.spec.worker.replicas, find_condition(group.status.conditions, "Draining")
    desired = autoscaler.status.desired_replicas if autoscaler else None
    reason = autoscaler.status.reason if autoscaler else (draining and draining.message) or "fixed size"
    if any(condition.reason == "Suspended" for condition in group.status.conditions):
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
    report = next((listed for listed in group.status.pods if listed.name == pod.name), None)
    if report and report.state != "Starting":
        return PodView(pod.name, report.state, report.reason)
    if pod.deleting:
        return PodView(pod.name, "Terminating")
    if problem := find_pod_problem(pod, time.time()):
        return PodView(pod.name, pod.status.phase, f"{problem.reason}: {problem.message}")
    if report:
        return PodView(pod.name, report.state, report.reason)
    # The group's status lists every running pod that has not joined, so a pod that is missing from it has joined.
    # That does not hold when the list was cut short, or when no scheduler answers and so nothing counts as joined.
    list_is_complete = group.status.joined_replicas and len(group.status.pods) < MOST_PODS_REPORTED
    return PodView(pod.name, "Joined" if pod.running and list_is_complete else pod.status.phase)


def as_text(clusters: Sequence[ClusterView], jobs: Sequence[JobView]) -> str:
    lines = chain(*map(_cluster_lines, clusters), *map(_job_lines, jobs))
    return "\n".join(plain(line, 2000).rstrip() for line in lines)


def _cluster_lines(cluster: ClusterView) -> Iterator[str]:
    yield f"{cluster.namespace}/{cluster.name}  {cluster.phase}, {'ready' if cluster.ready else 'not ready'}"
    yield from (f"  ! {problem}" for problem in cluster.problems)
    for group in cluster.groups:
        yield f"  {group.name}  size {group.replicas}, joined {group.joined}, desired {group.desired}  {group.reason}"
        width = max((len(pod.name) for pod in group.pods), default=0)
        yield from (f"    {pod.name:{width}}  {pod.state:11}  {pod.reason}" for pod in group.pods)


def _job_lines(job: JobView) -> Iterator[str]:
    heading = f"{job.namespace}/{job.name}  job, {job.status}"
    if job.usage:
        pod_time, task_time = format_duration(job.usage.worker_pod_seconds), format_duration(job.usage.task_seconds)
        heading += f", pod time {pod_time}, task time {task_time}"
    yield heading
    yield from (f"  ! {problem}" for problem in job.problems)
