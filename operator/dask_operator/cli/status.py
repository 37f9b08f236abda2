"""`dask-autoscaler status`."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any

import anyio
import click
import msgspec

from dask_autoscaler.kube.access import Permission, is_allowed
from dask_autoscaler.kube.api import Api
from dask_autoscaler.kube.cache import Cache
from dask_autoscaler.kube.kubeconfig import Source
from dask_autoscaler.kube.resources import PODS
from dask_autoscaler.model.objects import Pod
from dask_autoscaler.runtime.errors import SetupError
from dask_operator.cli.common import kubeconfig_option, run
from dask_operator.cli.overview import as_text, job_views, overview
from dask_operator.cli.scope import Scope, check_scope, scope_options
from dask_operator.manifests.metadata import GROUP_LABEL
from dask_operator.resources.autoscaler import AUTOSCALERS, Autoscaler
from dask_operator.resources.cluster import CLUSTERS, Cluster
from dask_operator.resources.common import API_GROUP
from dask_operator.resources.job import JOBS, Job
from dask_operator.resources.workergroup import WORKER_GROUPS, WorkerGroup

_SOURCES: tuple[tuple[Any, str], ...] = ((CLUSTERS, ""), (WORKER_GROUPS, ""), (AUTOSCALERS, ""), (PODS, GROUP_LABEL))
REDRAW_INTERVAL = 0.25


@click.command(short_help="Show clusters, jobs and pods, and why they are as they are.")
@click.argument("cluster", required=False)
@scope_options
@click.option("-w", "--watch", is_flag=True, help="Show it again whenever it changes.")
@click.option("-o", "--output", type=click.Choice(["text", "json"]), default="text", help="With --watch, a line each.")
@kubeconfig_option
def status(
    cluster: str | None, namespace: str | None, all_namespaces: bool, watch: bool, output: str, kubeconfig: Source
) -> None:
    """Show each group's size, each pod's state and each job's, and why."""
    check_scope(namespace, all_namespaces)

    async def main() -> None:
        async with Api.connect(kubeconfig) as api:
            scope = Scope.chosen(api, namespace, all_namespaces)
            may_list_jobs = await is_allowed(
                api, Permission(API_GROUP, JOBS.plural, ("list", "watch")), scope.namespace
            )
            sources = (*_SOURCES, *([(JOBS, "")] if may_list_jobs else []))
            found: list[Any] = [await scope.list(resource, labels) for resource, labels in sources]
            render = partial(_render, only=cluster, output=output, scope=scope, compact=watch)
            if watch:
                caches = [Cache(api, resource, [scope.namespace], labels=labels) for resource, labels in sources]
                await _follow(caches, render, clear=output == "text")
            elif cluster and not any(each.name == cluster for each in chain(found[0], *found[len(_SOURCES) :])):
                raise SetupError(
                    f"there is no DaskCluster {cluster!r} in {scope}, and no such job: check the name, or try -A"
                )
            else:
                click.echo(render(*found))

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
                    click.clear()  # only on a terminal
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
    compact: bool,
) -> str:
    of_clusters, of_jobs = overview(clusters, groups, autoscalers, pods, only), job_views(jobs, only)
    if output == "json":
        text = msgspec.json.encode({"clusters": of_clusters, "jobs": of_jobs})
        return msgspec.json.format(text, indent=-1 if compact else 2).decode()
    return as_text(of_clusters, of_jobs) or f"No DaskClusters in {scope}."
