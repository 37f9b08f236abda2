from contextlib import asynccontextmanager

import anyio
import pytest

from dask_autoscaler.kube.api import Api
from dask_autoscaler.kube.cache import Cache
from dask_autoscaler.kube.kubeconfig import Source
from dask_operator.resources.workergroup import WORKER_GROUPS
from tests.support.api_proxy import ApiProxy


@pytest.fixture
def proxy(space):
    with ApiProxy(space.sandbox) as made:
        yield made


@pytest.fixture
def cached(space, proxy, tmp_path):
    """Runs a cache of the namespace, whose requests pass through the proxy."""
    kubeconfig = space.sandbox.write_kubeconfig(tmp_path / "kubeconfig", space.sandbox.token, server=proxy.url)

    @asynccontextmanager
    async def run(resource=WORKER_GROUPS, **options):
        async with Api.connect(Source(kubeconfig)) as api, anyio.create_task_group() as tasks:
            cache = Cache(api, resource, [space.name], **options)
            tasks.start_soon(cache.run)
            await cache.wait_until_listed()
            yield cache
            tasks.cancel_scope.cancel()

    return run
