"""One monitor for each cluster, connected to the scheduler pod that the cluster owns and to nothing else."""

import logging
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from functools import partial

import anyio
from anyio.abc import TaskGroup

from dask_autoscaler.kube.portforward import LOOPBACK, forward_port, shares_network_with
from dask_autoscaler.model.objects import Key, Pod
from dask_autoscaler.model.snapshot import Transport
from dask_autoscaler.runtime.metrics import Series
from dask_autoscaler.scheduler.endpoint import Endpoint
from dask_autoscaler.scheduler.monitor import Monitor
from dask_operator.controllers.shared.base import Context
from dask_operator.controllers.shared.certificates import NoCertificate, read_client_certificate
from dask_operator.manifests.ports import SchedulerPorts, scheduler_ports
from dask_operator.manifests.scheduler import trial_key
from dask_operator.resources.cluster import Cluster

logger = logging.getLogger(__name__)

SECRET_RETRY = 5.0
SECRET_REREAD = 30.0


@dataclass(frozen=True)
class _Route:
    pod: Key
    ip: str
    node_ip: str
    ports: SchedulerPorts
    secret: str


@dataclass
class _Link:
    monitor: Monitor
    metrics: Series
    route: _Route | None = None
    connection: anyio.CancelScope = field(default_factory=anyio.CancelScope)


class Schedulers:
    """Everything that talks to one scheduler runs in one scope, which ends when its pod does and lets no error out."""

    def __init__(
        self,
        context: Context,
        access: str,
        tasks: TaskGroup,
        on_change: Callable[[Key], None],
        on_load: Callable[[Key], None],
    ) -> None:
        self._api, self._clock, self._access, self._tasks = context.api, context.clock, access, tasks
        self._on_change, self._on_load = on_change, on_load
        self._links: dict[Key, _Link] = {}
        self._trials: dict[Key, _Link] = {}
        self._connected = 0

    def get(self, cluster: Key) -> Monitor | None:
        """None until the cluster's controller has first looked at it."""
        link = self._links.get(cluster)
        return link.monitor if link else None

    def metrics_of(self, cluster: Key) -> Series:
        """For a cluster that has been pointed at its scheduler."""
        return self._links[cluster].metrics

    def point(self, cluster: Cluster, pod: Pod | None, *, trial: bool = False) -> Monitor:
        """A trial's monitor is apart from the cluster's own, and its errors are counted under the trial pod's name."""
        key, links = cluster.key, self._trials if trial else self._links
        if (link := links.get(key)) is None:
            metrics, callbacks = (
                Series(*trial_key(key) if trial else key),
                (partial(self._on_change, key), partial(self._on_load, key)),
            )
            link = links[key] = _Link(Monitor(metrics, self._clock, *callbacks, lambda: self._connected), metrics)
            self._on_change(key)
        route = _route_to(cluster, pod)
        if route != link.route:
            link.connection.cancel()
            if link.route:
                link.monitor.lose("its pod was replaced")
            link.route, link.connection = route, anyio.CancelScope()
            if route:
                self._tasks.start_soon(self._connect, link.monitor, route, link.connection)
        if route is None:
            link.monitor.lose("its pod is not running" if pod else "it has no pod", down=True)
        return link.monitor

    def forget(self, cluster: Key, *, only_trial: bool = False) -> None:
        links = (self._trials.pop(cluster, None), None if only_trial else self._links.pop(cluster, None))
        for link in filter(None, links):
            link.connection.cancel()
            link.monitor.lose("it is followed no longer", down=True)
            link.metrics.forget()

    async def _connect(self, monitor: Monitor, route: _Route, scope: anyio.CancelScope) -> None:
        self._connected += 1
        with scope:
            while True:
                try:
                    await self._follow(monitor, route)
                except NoCertificate as error:
                    monitor.lose(str(error))
                    await anyio.sleep(SECRET_RETRY)
                except Exception as error:  # one tenant's ports or Secret must not stop the rest
                    logger.exception("connecting to the scheduler in pod %s failed", route.pod)
                    monitor.lose(f"connecting to it failed: {error!r}")
                    await anyio.sleep(SECRET_RETRY)
        self._connected -= 1

    async def _follow(self, monitor: Monitor, route: _Route) -> None:
        """Returns when the certificate is worth reading again, since it may have been rotated."""
        tls = await read_client_certificate(self._api, Key(route.pod.namespace, route.secret)) if route.secret else None
        host, comm, dashboard = route.ip, route.ports.comm, route.ports.dashboard
        async with AsyncExitStack() as stack:
            if self._must_forward(route):
                host = LOOPBACK
                comm = await stack.enter_async_context(forward_port(self._api, route.pod, comm))
                dashboard = await stack.enter_async_context(forward_port(self._api, route.pod, dashboard))
            tasks = await stack.enter_async_context(anyio.create_task_group())
            tasks.start_soon(monitor.follow, Endpoint(host, comm, dashboard, route.ports.http_prefix, tls))
            if tls:
                await anyio.sleep(SECRET_REREAD)
                while (snapshot := monitor.view.snapshot) and snapshot.transport is Transport.RPC:  # noqa: ASYNC110
                    await anyio.sleep(SECRET_REREAD)
                tasks.cancel_scope.cancel()

    def _must_forward(self, route: _Route) -> bool:
        if self._access == "auto":
            return not (self._api.credentials.in_pod or shares_network_with(route.ip, route.node_ip))
        return self._access == "port-forward"


def _route_to(cluster: Cluster, pod: Pod | None) -> _Route | None:
    """From the pod's spec, not the cluster's, which may describe a scheduler that has yet to replace it."""
    if pod is None or not pod.running or not pod.ips:
        return None
    scheduler = cluster.spec.scheduler
    secret = scheduler.tls.secret_name if scheduler.tls else ""
    return _Route(pod.key, pod.ips[0], pod.status.host_ip, scheduler_ports(pod.spec, scheduler.service), secret)
