"""Starts `adapt`, and keeps it running when the API server restarts or its target is recreated."""

import logging
import math
import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import anyio

from dask_autoscaler.kube.api import Api, ApiError, require
from dask_autoscaler.kube.kubeconfig import Source
from dask_autoscaler.kube.objects import Key, Object
from dask_autoscaler.observed import Protections
from dask_autoscaler.runtime.service import Health, SetupError
from dask_autoscaler.runtime.tls import client_context
from dask_autoscaler.scheduler.calls import MessageLevel
from dask_autoscaler.scheduler.transport import Endpoint
from dask_autoscaler.settings import AutoscalerSettings
from dask_autoscaler.sidecar.loop import Loop, TargetKind

logger = logging.getLogger(__name__)

# How long to wait for the target at start-up. It is usually in the same manifest, and may be created a moment later.
TARGET_GRACE = 5.0
RETRY_INTERVAL = 1.0
DEFAULT_PORT = 8786


@dataclass(frozen=True)
class AdaptOptions:
    """The `adapt` command's options, parsed."""

    scheduler: Endpoint
    kind: TargetKind[Any]
    name: str
    namespace: str | None
    settings: AutoscalerSettings
    kubeconfig: Source
    messages: MessageLevel
    protections: Protections


async def run_sidecar(options: AdaptOptions, health: Health) -> None:
    health.ready = True  # from the start, because an unready sidecar would make the scheduler's pod unready
    async with Api.connect(options.kubeconfig, connections=4) as api:
        key = Key(options.namespace or api.credentials.namespace, options.name)
        found = await _find_target(api, options, key, first=True)
        while True:
            loop = Loop(api, options.kind, found, options.settings, options.messages, options.protections)
            await loop.run(options.scheduler, health)
            logger.warning("%s %s was deleted; waiting for it to come back", options.kind.resource.kind, key)
            found = await _find_target(api, options, key, first=False)


async def _find_target(api: Api, options: AdaptOptions, key: Key, first: bool) -> Object:
    """Wait for the target. A set-up error is fatal only at start-up: later, exiting would disrupt the scheduler."""
    kind, missing_since, warned = options.kind, math.inf, False
    needed = kind.reads + (() if options.settings.recommends_only else kind.writes)
    while True:
        try:
            if first and missing_since == math.inf:
                await require(api, needed, key.namespace, "add it to the Role of this pod's service account")
            found: Object | None = await api.get(kind.resource, key)
        except ApiError as error:
            if first and error.status == 401:
                raise SetupError(f"the API server refused our credentials ({error}): renew them") from error
            if not warned:
                logger.warning("waiting for the API server: %s", error)
                warned = True
        else:
            if found and not found.deleting:
                return found
            missing_since = min(missing_since, anyio.current_time())
            if first and anyio.current_time() > missing_since + TARGET_GRACE:
                fix = "create it, or correct --target or --namespace"
                raise SetupError(f"there is no {kind.resource.kind} {key.name!r} in namespace {key.namespace}: {fix}")
        await anyio.sleep(RETRY_INTERVAL)


def endpoint_at(address: str) -> Endpoint:
    try:
        url = urlsplit(address if "://" in address else f"tcp://{address}")
        host, port = url.hostname, url.port or DEFAULT_PORT
        if url.scheme not in ("tcp", "tls") or not host or not host.encode("idna"):
            raise ValueError
    except ValueError:
        raise SetupError(f"--scheduler {address!r} is not an address: write it like tcp://localhost:8786") from None
    return Endpoint(host, port, tls=_dask_client_context() if url.scheme == "tls" else None)


def _dask_client_context() -> ssl.SSLContext:
    import dask.config  # imported late, and in place of `distributed.Security`, whose import takes 25 MB

    names = ("ca-file", "client.cert", "client.key", "ciphers")
    authority, certificate, key, ciphers = (dask.config.get(f"distributed.comm.tls.{name}", None) for name in names)
    fix = "set DASK_DISTRIBUTED__COMM__TLS__CA_FILE, ..._TLS__CLIENT__CERT and ..._TLS__CLIENT__KEY"
    if not (authority and certificate):
        raise SetupError(f"a tls:// scheduler needs a client certificate: {fix}")
    try:
        context = client_context(_pem(authority), _pem(certificate), _pem(key) if key else b"")
        if ciphers:
            context.set_ciphers(str(ciphers))
    except (OSError, ValueError) as error:
        raise SetupError(f"Dask's TLS settings are unusable ({error}): {fix}") from error
    return context


def _pem(setting: object) -> bytes:
    """Dask's TLS settings hold either the PEM text itself or the name of a file."""
    text = str(setting)
    return text.encode() if "\n" in text else Path(text).read_bytes()
