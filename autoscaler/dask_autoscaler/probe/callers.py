"""Tells who has called a handler. It needs `distributed`, which `clients.py` must not load into the operator."""

from __future__ import annotations

from typing import Any

from distributed.comm.addressing import get_address_host

from .clients import connected_users


def client_hosts(scheduler: Any) -> dict[str, str]:
    """Most calls do not name their client, so only where they come from tells whose they are."""
    comms = {client: scheduler.client_comms[client].comm for client in connected_users(scheduler)}
    return {client: host_of(comm) for client, comm in comms.items() if comm is not None}


def host_of(comm: Any) -> str:
    return str(get_address_host(comm.peer_address))


def is_from_dask(comm: Any) -> bool:
    """Dask greets with the highest pickle protocol, 5 or more. The autoscaler and its preStop hooks greet with 4."""
    return bool(comm.remote_info.get("pickle-protocol") != 4)
