"""One monitor for each cluster, connected to the scheduler pod that the cluster owns and to nothing else."""

import logging
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass, field

import anyio
from anyio.abc import TaskGroup

from dask_autoscaler.kube.api import Api
from dask_autoscaler.kube.portforward import LOOPBACK, forward_port, shares_network_with
from dask_autoscaler.model.objects import Key, Pod
from dask_autoscaler.model.snapshot import Transport
from dask_autoscaler.runtime.metrics import Metrics
from dask_autoscaler.scheduler.endpoint import Endpoint
from dask_autoscaler.scheduler.monitor import Monitor
from dask_operator.controllers.shared.certificates import NoCertificate, read_client_certificate
from dask_operator.manifests.ports import SchedulerPorts, scheduler_ports
from dask_operator.resources.cluster import Cluster

logger = logging.getLogger(__name__)

SECRET_RETRY = 5.0
SECRET_REREAD = 30.0


@dataclass(frozen=True)
class _Route:
    pod: Key
    ip: str
    ports: SchedulerPorts
    secret: str


@dataclass
class Link:
    monitor: Monitor
    metrics: Metrics
    # The scheduler's pod, unless it has none or that is terminating.
    pod: Pod | None = None
    route: _Route | None = None
    connection: anyio.CancelScope = field(default_factory=anyio.CancelScope)


class Schedulers:
    def __init__(
        self, api: Api, access: str, tasks: TaskGroup, on_change: Callable[[Key], None], on_load: Callable[[Key], None]
    ) -> None:
        self._api, self._access, self._tasks = api, access, tasks
        self._on_change, self._on_load = on_change, on_load
        self._links: dict[Key, Link] = {}
        self._connected = 0

    def get(self, cluster: Key) -> Link | None:
        """None until the cluster's controller has first looked at it."""
        return self._links.get(cluster)

    def point(self, cluster: Cluster, pod: Pod | None) -> Link:
        key = cluster.key
        if (link := self._links.get(key)) is None:
            metrics = Metrics(*key)
            monitor = Monitor(
                metrics, lambda: self._on_change(key), lambda: self._on_load(key), lambda: self._connected
            )
            link = self._links[key] = Link(monitor, metrics)
            self._on_change(key)
        link.pod, route = pod, _route_to(cluster, pod)
        if route != link.route:
            link.connection.cancel()
            if link.route:
                link.monitor.lose("its pod was replaced")
            link.route, link.connection = route, anyio.CancelScope()
            if route:
                self._tasks.start_soon(self._connect, link.monitor, route, link.connection)
        if route is None:
            link.monitor.lose("its pod is not running" if pod else "it has no pod", down=True)
        return link

    def forget(self, cluster: Key) -> None:
        if link := self._links.pop(cluster, None):
            link.connection.cancel()
            link.metrics.forget()

    def forget_all(self) -> None:
        for cluster in list(self._links):
            self.forget(cluster)

    async def _connect(self, monitor: Monitor, route: _Route, scope: anyio.CancelScope) -> None:
        self._connected += 1
        with scope:
            while True:
                try:
                    await self._follow(monitor, route)
                except NoCertificate as error:
                    monitor.lose(str(error))
                    await anyio.sleep(SECRET_RETRY)
                except Exception as error:  # whatever one tenant's scheduler provokes must not stop the rest
                    logger.exception("monitoring the scheduler in pod %s failed", route.pod)
                    monitor.lose(f"monitoring it failed: {error!r}")
                    await anyio.sleep(SECRET_RETRY)
        self._connected -= 1

    async def _follow(self, monitor: Monitor, route: _Route) -> None:
        """Returns when the certificate is worth reading again, since it may have been rotated."""
        tls = await read_client_certificate(self._api, Key(route.pod.namespace, route.secret)) if route.secret else None
        host, comm, dashboard = route.ip, route.ports.comm, route.ports.dashboard
        async with AsyncExitStack() as stack:
            if self._must_forward(route.ip):
                host = LOOPBACK
                comm = await stack.enter_async_context(forward_port(self._api, route.pod, comm))
                dashboard = await stack.enter_async_context(forward_port(self._api, route.pod, dashboard))
            tasks = await stack.enter_async_context(anyio.create_task_group())
            tasks.start_soon(monitor.follow, Endpoint(host, comm, dashboard, route.ports.http_prefix, tls))
            if tls:
                await anyio.sleep(SECRET_REREAD)
                while monitor.snapshot and monitor.snapshot.transport is Transport.RPC:  # noqa: ASYNC110
                    await anyio.sleep(SECRET_REREAD)
                tasks.cancel_scope.cancel()

    def _must_forward(self, pod_ip: str) -> bool:
        if self._access == "auto":
            return not (self._api.credentials.in_pod or shares_network_with(pod_ip))
        return self._access == "port-forward"


def _route_to(cluster: Cluster, pod: Pod | None) -> _Route | None:
    """From the pod's spec, not the cluster's, which may describe a scheduler that has yet to replace it."""
    if pod is None or not pod.running or not pod.ips:
        return None
    scheduler = cluster.spec.scheduler
    secret = scheduler.tls.secret_name if scheduler.tls else ""
    return _Route(pod.key, pod.ips[0], scheduler_ports(pod.spec, scheduler.service), secret)
