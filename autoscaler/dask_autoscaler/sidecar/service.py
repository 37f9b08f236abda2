"""Starts `adapt`, and keeps it going through whatever restarts around it."""

import logging
import math
from dataclasses import dataclass
from typing import Any

import anyio

from dask_autoscaler.kube.access import require
from dask_autoscaler.kube.api import Api, ApiError
from dask_autoscaler.kube.kubeconfig import Source
from dask_autoscaler.model.objects import Key, Object
from dask_autoscaler.model.settings import AutoscalerSettings
from dask_autoscaler.runtime.errors import SetupError
from dask_autoscaler.runtime.service import Health
from dask_autoscaler.scheduler.endpoint import Endpoint
from dask_autoscaler.sidecar.loop import Loop
from dask_autoscaler.sidecar.target import TargetKind

logger = logging.getLogger(__name__)

# The target is usually applied together with us, and may come a moment later.
TARGET_GRACE = 5.0
RETRY_INTERVAL = 1.0


@dataclass(frozen=True)
class AdaptOptions:
    """How `adapt` was asked to run."""

    scheduler: Endpoint
    kind: TargetKind[Any]
    name: str
    namespace: str | None
    settings: AutoscalerSettings
    kubeconfig: Source


async def run_sidecar(options: AdaptOptions, health: Health) -> None:
    health.ready = True  # or the scheduler's pod, which we share, would be unready while we wait
    async with Api.connect(options.kubeconfig, connections=4) as api:
        key = Key(options.namespace or api.credentials.namespace, options.name)
        found = await _find_target(api, options, key, first=True)
        while True:
            await Loop(api, options.kind, found, options.settings, api.clock).run(options.scheduler, health)
            logger.warning("%s %s was deleted; waiting for it to come back", options.kind.resource.kind, key)
            found = await _find_target(api, options, key, first=False)


async def _find_target(api: Api, options: AdaptOptions, key: Key, first: bool) -> Object:
    """A fault in the set-up ends us at the start. Later, exiting would only make the scheduler's pod unready."""
    kind, missing_since, complaint = options.kind, math.inf, ""
    needed = kind.reads + (() if options.settings.recommends_only else kind.writes)
    while True:
        try:
            if first and missing_since == math.inf:
                await require(api, needed, key.namespace, "add it to the Role of this pod's service account")
            found: Object | None = await api.get(kind.resource, key)
        except ApiError as error:
            if first and error.status == 401:
                raise SetupError(f"the API server refused our credentials ({error}): renew them") from error
            if not complaint:
                logger.warning("waiting for the API server: %s", complaint := str(error))
        else:
            if found and not found.deleting:
                return found
            missing_since = min(missing_since, anyio.current_time())
            if first and anyio.current_time() > missing_since + TARGET_GRACE:
                fix = "create it, or correct --target or --namespace"
                raise SetupError(f"there is no {kind.resource.kind} {key.name!r} in namespace {key.namespace}: {fix}")
        await anyio.sleep(RETRY_INTERVAL)
