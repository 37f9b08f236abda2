"""Starts `adapt`, and keeps it running when the API server restarts or its target is recreated."""

import logging
import math
from dataclasses import dataclass
from typing import Any

import anyio

from dask_autoscaler.kube.access import require
from dask_autoscaler.kube.api import Api, ApiError
from dask_autoscaler.kube.kubeconfig import Source
from dask_autoscaler.model.bulletin import ClientMessages
from dask_autoscaler.model.objects import Key, Object
from dask_autoscaler.model.settings import AutoscalerSettings
from dask_autoscaler.runtime.errors import SetupError
from dask_autoscaler.runtime.service import Health
from dask_autoscaler.scheduler.transport import Endpoint
from dask_autoscaler.sidecar.loop import Loop
from dask_autoscaler.sidecar.target import TargetKind

logger = logging.getLogger(__name__)

# How long to wait for the target at start-up. It is usually in the same manifest, and may be created a moment later.
TARGET_GRACE = 5.0
RETRY_INTERVAL = 1.0


@dataclass(frozen=True)
class AdaptOptions:
    """The `adapt` command's options, parsed."""

    scheduler: Endpoint
    kind: TargetKind[Any]
    name: str
    namespace: str | None
    settings: AutoscalerSettings
    kubeconfig: Source
    messages: ClientMessages


async def run_sidecar(options: AdaptOptions, health: Health) -> None:
    health.ready = True  # from the start, because an unready sidecar would make the scheduler's pod unready
    async with Api.connect(options.kubeconfig, connections=4) as api:
        key = Key(options.namespace or api.credentials.namespace, options.name)
        found = await _find_target(api, options, key, first=True)
        while True:
            await Loop(api, options.kind, found, options.settings, options.messages).run(options.scheduler, health)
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
