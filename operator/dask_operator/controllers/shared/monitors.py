"""Keeps a monitor for each cluster, which connects only to the scheduler pod that the cluster owns."""

import logging
import math
import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

import anyio
from anyio.abc import TaskGroup

from dask_autoscaler.kube.api import Api, ApiError
from dask_autoscaler.kube.objects import Key, Pod
from dask_autoscaler.kube.portforward import LOOPBACK, forward_port, shares_network_with
from dask_autoscaler.kube.resources import SECRETS
from dask_autoscaler.runtime.metrics import Series
from dask_autoscaler.runtime.tls import client_context
from dask_autoscaler.scheduler.client import terminate
from dask_autoscaler.scheduler.monitor import Monitor
from dask_autoscaler.scheduler.snapshot import SILENT_AFTER, Transport
from dask_autoscaler.scheduler.transport import Endpoint
from dask_operator.controllers.shared.base import Context
from dask_operator.manifests.scheduler import SchedulerPorts, scheduler_ports, trial_key
from dask_operator.resources.cluster import Cluster, SchedulerSpec

logger = logging.getLogger(__name__)

RECONNECT_DELAY = 5.0
CERTIFICATE_CHECK_INTERVAL = 30.0
_KEYS = ("ca.crt", "tls.crt", "tls.key")


@dataclass(frozen=True)
class _Route:
    """How to reach a scheduler. A change in any field causes a new connection."""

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


class SchedulerMonitors:
    """All traffic to one scheduler runs in one cancel scope, which ends with the pod. No exception escapes it."""

    def __init__(
        self, context: Context, tasks: TaskGroup, on_change: Callable[[Key], None], on_load: Callable[[Key], None]
    ) -> None:
        self._api, self._clock, self._access = context.api, context.clock, context.options.scheduler_access
        self._tasks, self._on_change, self._on_load = tasks, on_change, on_load
        self._links: dict[Key, _Link] = {}
        self._trials: dict[Key, _Link] = {}
        self._connected = 0
        # For each pod that a cluster has owned, until the pod is gone. It may outlast its cluster.
        self._specs: dict[Key, SchedulerSpec] = {}
        self._pods = context.workloads.pods
        self._pods.listen(self._on_pod)

    def get(self, cluster: Key) -> Monitor | None:
        """None until the cluster's first reconcile has called `connect`."""
        link = self._links.get(cluster)
        return link.monitor if link else None

    def metrics_of(self, cluster: Key) -> Series:
        """Only valid after `connect`."""
        return self._links[cluster].metrics

    def silent_at(self, cluster: Key) -> float:
        """When the scheduler will have been out of reach for long enough to count as silent, if it is out of reach.

        A slow scheduler is there. And a port-forward needs the kubelet, so its failure says nothing of the scheduler.
        """
        link = self._links.get(cluster)
        outage = link.monitor.view.outage if link else None
        if link is None or outage is None or outage.slow or (link.route and self._must_forward(link.route)):
            return math.inf
        return outage.since + SILENT_AFTER

    def connect(self, cluster: Cluster, pod: Pod | None, *, trial: bool = False) -> Monitor:
        """Reconnects only if the route to `pod` has changed. A trial pod gets a monitor and metrics of its own."""
        key, links = cluster.key, self._trials if trial else self._links
        if (link := links.get(key)) is None:
            metrics = Series(*trial_key(key) if trial else key)
            on_change, on_load = partial(self._on_change, key), partial(self._on_load, key)
            monitor = Monitor(metrics, self._clock, on_change, on_load, lambda: self._connected)
            link = links[key] = _Link(monitor, metrics)
            on_change()
        if pod and self._pods.get(pod.key):
            self._specs[pod.key] = cluster.spec.scheduler
        route = _route_to(cluster.spec.scheduler, pod)
        if route != link.route:
            link.connection.cancel()
            if link.route:
                link.monitor.lose("the scheduler's pod was replaced")
            link.route, link.connection = route, anyio.CancelScope()
            if route:
                self._tasks.start_soon(self._stay_connected, link.monitor, route, link.connection)
        if route is None:
            link.monitor.lose("the scheduler's pod is not running" if pod else "the scheduler has no pod", down=True)
        return link.monitor

    def disconnect(self, cluster: Key, *, trial: bool = False) -> None:
        if link := (self._trials if trial else self._links).pop(cluster, None):
            link.connection.cancel()
            link.monitor.lose("the scheduler is no longer monitored", down=True)
            link.metrics.forget()

    async def terminate(self, pod: Pod) -> None:
        """Asks the scheduler in a deleted pod to close, if it can be reached. No monitor follows such a pod."""
        if (spec := self._specs.get(pod.key)) and (route := _route_to(spec, pod)):
            with suppress(NoCertificate):
                async with self._reach(route) as endpoint:
                    await terminate(endpoint)

    def _on_pod(self, pod: Pod) -> None:
        if self._pods.get(pod.key) is None:
            self._specs.pop(pod.key, None)

    async def _stay_connected(self, monitor: Monitor, route: _Route, scope: anyio.CancelScope) -> None:
        self._connected += 1
        with scope:
            while True:
                try:
                    await self._follow(monitor, route)
                except NoCertificate as error:
                    monitor.lose(str(error))
                    await anyio.sleep(RECONNECT_DELAY)
                except Exception as error:  # a bad port or Secret in one cluster must not stop the operator
                    logger.exception("connecting to the scheduler in pod %s failed", route.pod)
                    monitor.lose(f"connecting to the scheduler failed: {error!r}")
                    await anyio.sleep(RECONNECT_DELAY)
        self._connected -= 1

    async def _follow(self, monitor: Monitor, route: _Route) -> None:
        """Returns if RPC over TLS stops working, so that the certificate is read again: it may have been rotated."""
        async with self._reach(route) as endpoint, anyio.create_task_group() as tasks:
            tasks.start_soon(monitor.follow, endpoint)
            if endpoint.tls:
                await anyio.sleep(CERTIFICATE_CHECK_INTERVAL)
                while (snapshot := monitor.view.snapshot) and snapshot.transport is Transport.RPC:  # noqa: ASYNC110
                    await anyio.sleep(CERTIFICATE_CHECK_INTERVAL)
                tasks.cancel_scope.cancel()

    @asynccontextmanager
    async def _reach(self, route: _Route) -> AsyncIterator[Endpoint]:
        tls = await read_client_certificate(self._api, Key(route.pod.namespace, route.secret)) if route.secret else None
        host, comm, dashboard = route.ip, route.ports.comm, route.ports.dashboard
        async with AsyncExitStack() as stack:
            if self._must_forward(route):
                host = LOOPBACK
                comm = await stack.enter_async_context(forward_port(self._api, route.pod, comm))
                dashboard = await stack.enter_async_context(forward_port(self._api, route.pod, dashboard))
            yield Endpoint(host, comm, dashboard, route.ports.http_prefix, tls)

    def _must_forward(self, route: _Route) -> bool:
        if self._access == "auto":
            return not (self._api.credentials.in_pod or shares_network_with(route.ip, route.node_ip))
        return self._access == "port-forward"


def _route_to(scheduler: SchedulerSpec, pod: Pod | None) -> _Route | None:
    """Ports come from the pod's spec, because the cluster's spec may already describe the next scheduler."""
    if pod is None or not pod.running or not pod.ips:
        return None
    secret = scheduler.tls.secret_name if scheduler.tls else ""
    return _Route(pod.key, pod.ips[0], pod.status.host_ip, scheduler_ports(pod.spec, scheduler.service), secret)


class NoCertificate(Exception):
    """The message says what is wrong with the Secret, and the fix."""


async def read_client_certificate(api: Api, key: Key) -> ssl.SSLContext:
    try:
        secret = await api.get(SECRETS, key)
    except ApiError as error:
        fix = "add it to the chart's rbac.tlsSecretNames, or its namespace to rbac.tlsSecretNamespaces"
        detail = fix if error.status == 403 else str(error)
        raise NoCertificate(f"the operator cannot read Secret {key.name}: {detail}") from error
    if secret is None or not secret.data.keys() >= set(_KEYS):
        raise NoCertificate(f"Secret {key.name} must exist and have the keys {', '.join(_KEYS)}")
    try:
        return client_context(*(secret.data[name] for name in _KEYS))
    except (OSError, ValueError) as error:
        raise NoCertificate(f"Secret {key.name} does not hold a usable certificate: {error}") from error
