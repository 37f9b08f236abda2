"""Starts `adapt`, and keeps it going through whatever restarts around it."""

import logging
import math
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import anyio

from dask_autoscaler.kube.access import require
from dask_autoscaler.kube.api import Api, ApiError
from dask_autoscaler.kube.events import Recorder
from dask_autoscaler.model.event import Event
from dask_autoscaler.model.objects import Key, Object
from dask_autoscaler.model.settings import AutoscalerSettings
from dask_autoscaler.runtime.errors import SetupError
from dask_autoscaler.runtime.metrics import Metrics
from dask_autoscaler.runtime.queue import WorkQueue
from dask_autoscaler.runtime.service import Health
from dask_autoscaler.scheduler.endpoint import Endpoint
from dask_autoscaler.scheduler.monitor import Monitor
from dask_autoscaler.sidecar.loop import Loop, Surroundings, TargetKind

logger = logging.getLogger(__name__)

# The target is usually applied together with us, and may come a moment later.
TARGET_GRACE = 5.0
RETRY_INTERVAL = 1.0


@dataclass(frozen=True)
class Assignment:
    scheduler: Endpoint
    kind: TargetKind[Any]
    name: str
    namespace: str | None
    settings: AutoscalerSettings
    kubeconfig: Path | None = None


async def run_sidecar(assignment: Assignment, health: Health) -> None:
    health.ready = True  # or the scheduler's pod, which we share, would be unready while we wait
    async with Api.connect(assignment.kubeconfig, connections=4) as api:
        key = Key(assignment.namespace or api.credentials.namespace, assignment.name)
        found = await _find_target(api, assignment, key, first=True)
        while True:
            await _adapt(api, assignment, found, health)
            logger.warning("%s %s was deleted; waiting for it to come back", assignment.kind.resource.kind, key)
            found = await _find_target(api, assignment, key, first=False)


async def _find_target(api: Api, assignment: Assignment, key: Key, first: bool) -> Object:
    """A fault in the set-up ends us at the start. Later, exiting would only make the scheduler's pod unready."""
    kind, missing_since, complaint = assignment.kind, math.inf, ""
    needed = kind.reads + (() if assignment.settings.recommends_only else kind.writes)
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
            missing_since = min(missing_since, time.monotonic())
            if first and time.monotonic() > missing_since + TARGET_GRACE:
                fix = "create it, or correct --target or --namespace"
                raise SetupError(f"there is no {kind.resource.kind} {key.name!r} in namespace {key.namespace}: {fix}")
        await anyio.sleep(RETRY_INTERVAL)


async def _adapt(api: Api, assignment: Assignment, found: Object, health: Health) -> None:
    """Returns when the target has been deleted."""
    settings, queue = assignment.settings, WorkQueue(assignment.kind.resource.kind)
    policy, metrics = settings.sizing_policy(), Metrics(found.namespace, found.name, found.name)

    def wake(*_: object) -> None:
        queue.add(found.key, after=0.02)

    async with anyio.create_task_group() as tasks:
        recorder, monitor = Recorder(api, log_only=settings.recommends_only), Monitor(metrics, wake, wake)
        around = Surroundings(api, recorder, metrics, tasks, settings, policy, wake)
        target = assignment.kind.open(around, found)
        loop = Loop(around, target, monitor)

        async def reconcile(key: Key) -> float:
            for cache in target.caches:
                await cache.refresh(key.namespace)
            if target.is_gone():
                tasks.cancel_scope.cancel()
                return math.inf
            return await loop.run_pass()

        health.caches = target.caches
        monitor.want_load(loop, policy.target_duration)
        tasks.start_soon(monitor.follow, assignment.scheduler)
        tasks.start_soon(recorder.run)
        for cache in target.caches:
            cache.listen(wake)
            tasks.start_soon(cache.run)
        for cache in target.caches:
            await cache.wait_until_listed()
        if settings.maximum is None:
            target.notify(Event("DefaultMaximum", f"No maximum was given, so it is {policy.maximum}"))
        await queue.run(reconcile)
    health.caches = ()
    metrics.forget()
