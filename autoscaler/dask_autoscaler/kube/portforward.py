"""Reaches a pod's port through the API server, for an operator that runs outside the cluster."""

import ipaddress
import logging
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio
import httpx
import httpx_ws
from anyio.abc import SocketAttribute, SocketStream

from dask_autoscaler.kube.api import Api
from dask_autoscaler.kube.resources import PODS
from dask_autoscaler.model.objects import Key

logger = logging.getLogger(__name__)

LOOPBACK = "127.0.0.1"
_DATA, _ERROR = 0, 1


def shares_network_with(pod_ip: str, node_ip: str) -> bool:
    """Whether this machine is the pod's node. It sends nothing: elsewhere, the pod's address may be a stranger's."""
    address = ipaddress.ip_address(pod_ip)
    if address.is_loopback:
        return True
    prefix = 16 if address.version == 4 else 64
    try:
        # Either could be chance, on a home network that uses the same private addresses.
        on_its_network = address in ipaddress.ip_network((_own_address_towards(pod_ip), prefix), strict=False)
        return on_its_network and bool(node_ip) and _own_address_towards(node_ip) == node_ip
    except OSError:
        return False


def _own_address_towards(ip: str) -> str:
    with socket.socket(socket.AF_INET6 if ":" in ip else socket.AF_INET, socket.SOCK_DGRAM) as route:
        route.connect((ip, 9))
        return str(route.getsockname()[0])


@asynccontextmanager
async def forward_port(api: Api, pod: Key, port: int) -> AsyncIterator[int]:
    """Yields a port on loopback whose connections reach `port` in the pod."""

    async def handle(local: SocketStream) -> None:
        async with local:
            try:
                await _relay(api, pod, port, local)
            except Exception as error:  # whichever side broke, the caller sees its connection close
                logger.debug("the port-forward to %s ended: %r", pod, error)

    listener = await anyio.create_tcp_listener(local_host=LOOPBACK)
    async with listener, anyio.create_task_group() as tasks:
        tasks.start_soon(listener.serve, handle)
        yield listener.extra(SocketAttribute.local_port)
        tasks.cancel_scope.cancel()


async def _relay(api: Api, pod: Key, port: int, local: SocketStream) -> None:
    remote: httpx_ws.AsyncWebSocketSession
    credentials = api.credentials
    async with (
        httpx.AsyncClient(transport=credentials.open_connection(), headers=credentials.headers, timeout=None) as client,
        httpx_ws.aconnect_ws(
            credentials.server + PODS.path(*pod, "portforward"),
            client,
            params={"ports": port},
            extensions=credentials.request_extensions(),
            keepalive_ping_interval_seconds=None,
        ) as remote,
        anyio.create_task_group() as tasks,
    ):

        async def send() -> None:
            async for chunk in local:
                await remote.send_bytes(bytes([_DATA]) + chunk)
            tasks.cancel_scope.cancel()

        tasks.start_soon(send)
        # Each message starts with its channel, and the first on each channel only repeats the port.
        opened = set()
        while True:
            message = await remote.receive_bytes()
            if message[0] not in opened:
                opened.add(message[0])
            elif message[0] == _ERROR:
                raise ConnectionError(message[1:].decode(errors="replace"))
            elif len(message) > 1:
                await local.send(message[1:])
