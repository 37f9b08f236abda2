"""`dask-autoscaler status`."""

from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import anyio
import click
import msgspec

from dask_autoscaler.kube.api import Api, ApiError
from dask_autoscaler.kube.cache import Cache
from dask_autoscaler.kube.resources import PODS
from dask_autoscaler.kube.watch import list_objects
from dask_autoscaler.runtime.errors import SetupError
from dask_operator.cli.common import checked_name, kubeconfig_option, run
from dask_operator.cli.overview import ClusterView, as_text, overview
from dask_operator.manifests.metadata import GROUP_LABEL
from dask_operator.resources.autoscaler import AUTOSCALERS
from dask_operator.resources.cluster import CLUSTERS
from dask_operator.resources.workergroup import WORKER_GROUPS

_SOURCES: tuple[tuple[Any, str], ...] = ((CLUSTERS, ""), (WORKER_GROUPS, ""), (AUTOSCALERS, ""), (PODS, GROUP_LABEL))
REDRAW_INTERVAL = 0.25


@click.command()
@click.argument("cluster", required=False)
@click.option("-n", "--namespace", help="The namespace. If unset: the kubeconfig's.")
@click.option("-A", "--all-namespaces", is_flag=True, help="Every namespace.")
@click.option("-w", "--watch", is_flag=True, help="Show it again whenever it changes.")
@click.option("-o", "--output", type=click.Choice(["text", "json"]), default="text", help="With --watch, a line each.")
@kubeconfig_option
def status(
    cluster: str | None, namespace: str | None, all_namespaces: bool, watch: bool, output: str, kubeconfig: Path | None
) -> None:
    """Show each group's size, each pod's state, and why."""
    if namespace and all_namespaces:
        raise click.ClickException("give --namespace or --all-namespaces, not both")

    async def main() -> None:
        async with Api.connect(kubeconfig) as api:
            scope = "" if all_namespaces else checked_name("--namespace", namespace or api.credentials.namespace)
            clusters, groups, autoscalers, pods = [
                await _list(api, resource, scope, labels) for resource, labels in _SOURCES
            ]
            views = overview(clusters, groups, autoscalers, pods, cluster)
            where = f"namespace {scope}" if scope else "any namespace"
            if cluster and not views and not watch:
                raise SetupError(f"there is no DaskCluster {cluster!r} in {where}: check the name, or try -A")
            render = partial(_render, output=output, where=where, compact=watch)
            if watch:
                await _follow(api, scope, cluster, render, clear=output == "text")
            else:
                click.echo(render(views))

    with suppress(KeyboardInterrupt):
        run(main)


async def _list(api: Api, resource: Any, namespace: str, labels: str) -> Any:
    try:
        return (await list_objects(api, resource, namespace, labels))[0]
    except ApiError as error:
        if error.status == 404:
            raise SetupError(f"this cluster has no {resource.kind} CRD: install the chart first") from error
        raise


async def _follow(api: Api, namespace: str, cluster: str | None, render: partial[str], clear: bool) -> None:
    clusters, groups, autoscalers, pods = caches = [
        Cache(api, resource, [namespace], labels=labels) for resource, labels in _SOURCES
    ]
    async with anyio.create_task_group() as tasks:
        for cache in caches:
            tasks.start_soon(cache.run)
        for cache in caches:
            await cache.wait_until_listed()
        shown = None
        while True:
            if (text := render(overview(clusters, groups, autoscalers, pods, cluster))) != shown:
                if clear:
                    click.clear()  # only on a terminal
                click.echo(shown := text)
            await anyio.sleep(REDRAW_INTERVAL)


def _render(views: list[ClusterView], output: str, where: str, compact: bool) -> str:
    if output == "json":
        return msgspec.json.format(msgspec.json.encode({"clusters": views}), indent=-1 if compact else 2).decode()
    return as_text(views) or f"No DaskClusters in {where}."
