"""Reaches a pod's port through the API server, for an operator that runs outside the cluster."""

import ipaddress
import socket
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager

import httpx

from dask_autoscaler.kube.api import REQUEST_TIMEOUT, Api
from dask_autoscaler.kube.objects import Key
from dask_autoscaler.kube.resources import PODS

LOOPBACK = "127.0.0.1"


def shares_network_with(pod_ip: str, node_ip: str) -> bool:
    """Whether this machine is the pod's node.

    Only the routing table is consulted. From outside the cluster, a packet for the pod's IP could reach another host.
    """
    address = ipaddress.ip_address(pod_ip)
    if address.is_loopback:
        return True
    prefix = 16 if address.version == 4 else 64
    try:
        own_network = ipaddress.ip_network((_own_address_towards(pod_ip), prefix), strict=False)
        has_node_ip = bool(node_ip) and _own_address_towards(node_ip) == node_ip
    except OSError:
        return False
    # Both must hold, because a home network may happen to use the same private addresses as the pods or the nodes.
    return address in own_network and has_node_ip


def _own_address_towards(ip: str) -> str:
    with socket.socket(socket.AF_INET6 if ":" in ip else socket.AF_INET, socket.SOCK_DGRAM) as route:
        route.connect((ip, 9))
        return str(route.getsockname()[0])


def forward_port(api: Api, pod: Key, port: int) -> AbstractAsyncContextManager[int]:
    """Yields a port on loopback whose connections reach `port` in the pod."""
    from httpx_ws import AsyncWebSocketSession, aconnect_ws

    from dask_autoscaler.kube.kr8s_adapter import PodPortForward

    @asynccontextmanager
    async def open_websocket() -> AsyncIterator[AsyncWebSocketSession]:
        websocket: AsyncWebSocketSession
        credentials = api.credentials
        url = f"{credentials.server}{PODS.path(*pod, 'portforward')}?ports={port}"
        transport = credentials.transport()
        async with (
            httpx.AsyncClient(transport=transport, headers=credentials.headers, timeout=REQUEST_TIMEOUT) as client,
            aconnect_ws(url, client, keepalive_ping_interval_seconds=None) as websocket,
        ):
            yield websocket

    return PodPortForward(pod, port, _free_port(), open_websocket)


def _free_port() -> int:
    """kr8s would pick a port at random, which an outgoing connection may be using."""
    with socket.create_server((LOOPBACK, 0)) as listener:
        return int(listener.getsockname()[1])
