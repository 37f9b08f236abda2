"""Starts the controllers, alone or when elected."""

import gc
import logging
import socket
import uuid

import anyio

from dask_autoscaler.kube.access import Permission, is_allowed
from dask_autoscaler.kube.api import Api
from dask_autoscaler.kube.lease import Election
from dask_autoscaler.model.objects import Key
from dask_autoscaler.runtime.clock import wall_clock
from dask_autoscaler.runtime.service import Health
from dask_operator.controllers.autoscaler.controller import AutoscalerController
from dask_operator.controllers.cluster.controller import ClusterController
from dask_operator.controllers.job.controller import JobController
from dask_operator.controllers.shared.unreadable import report_unreadable
from dask_operator.controllers.triggers import connect_triggers
from dask_operator.controllers.workergroup.controller import WorkerGroupController
from dask_operator.controllers.world import World
from dask_operator.options import Options
from dask_operator.preflight import check_cluster

logger = logging.getLogger(__name__)


async def run_operator(options: Options, health: Health) -> None:
    # The caches are many small objects that live long, which the collector would keep going over.
    gc.set_threshold(10_000)
    async with Api.connect(options.kubeconfig) as api:
        await check_cluster(api, options)
        reads_nodes = await is_allowed(api, Permission("", "nodes", ("get",)))

        async def lead() -> None:
            await _run_controllers(api, options, reads_nodes, health)

        if options.lease:
            health.ready = True  # a standby is ready too, or a rolling update could never finish
            # A pod keeps its name through a restart, so it can resume its own lease at once.
            identity = socket.gethostname() + ("" if api.credentials.in_pod else f"-{uuid.uuid4().hex[:8]}")
            await Election(api, Key(api.credentials.namespace, options.lease), identity).run(lead)
        else:
            await lead()


async def _run_controllers(api: Api, options: Options, reads_nodes: bool, health: Health) -> None:
    async with anyio.create_task_group() as tasks:
        world = World(api, options, tasks, reads_nodes)
        try:
            connect_triggers(world)
            health.caches = world.caches
            for cache in world.caches:
                tasks.start_soon(cache.run)
            for cache in world.caches:
                await cache.wait_until_listed()
            tasks.start_soon(world.recorder.run)
            tasks.start_soon(report_unreadable, world.caches, world.recorder, wall_clock)
            for controller in (ClusterController, WorkerGroupController, AutoscalerController, JobController):
                tasks.start_soon(controller(world).run)
            health.ready = True
            logger.info("watching %s", ", ".join(options.namespaces) or "all namespaces")
            await anyio.sleep_forever()
        finally:
            health.caches = ()
            world.forget_metrics()
