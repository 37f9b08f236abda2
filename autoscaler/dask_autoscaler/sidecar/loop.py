"""The `adapt` loop: observe, decide, act and report, for one target."""

import logging
import math
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic

from anyio.abc import TaskGroup

from dask_autoscaler.kube.access import Permission
from dask_autoscaler.kube.api import Api
from dask_autoscaler.kube.events import Recorder
from dask_autoscaler.kube.resources import Resource, T
from dask_autoscaler.model.event import Event
from dask_autoscaler.model.policy import SizingPolicy
from dask_autoscaler.model.settings import AutoscalerSettings
from dask_autoscaler.retirement.drainer import RECHECK_INTERVAL
from dask_autoscaler.retirement.steps import Wait
from dask_autoscaler.runtime.metrics import Metrics
from dask_autoscaler.scheduler.monitor import Monitor
from dask_autoscaler.sidecar.target import Target
from dask_autoscaler.sizing.census import ARRIVAL_POLL_INTERVAL, Census
from dask_autoscaler.sizing.decision import Decision
from dask_autoscaler.sizing.sizer import Sizer, announce, explain, pool_of

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Surroundings:
    api: Api
    recorder: Recorder
    metrics: Metrics
    tasks: TaskGroup
    settings: AutoscalerSettings
    policy: SizingPolicy
    wake: Callable[[], None]


@dataclass(frozen=True)
class TargetKind(Generic[T]):
    resource: Resource[T]
    # As `--target` may spell it; the first is the usual one.
    names: tuple[str, ...]
    reads: tuple[Permission, ...]
    writes: tuple[Permission, ...]
    open: Callable[[Surroundings, T], Target]


class Loop:
    def __init__(self, around: Surroundings, target: Target, monitor: Monitor) -> None:
        self._around, self._target, self._monitor = around, target, monitor
        self._census = Census(around.metrics)
        self._sizer = Sizer(around.metrics, target.notify)
        self._last_logged: object = None

    async def run_pass(self) -> float:
        """Returns the time at which to run again though nothing changes."""
        target, monitor, policy, now = self._target, self._monitor, self._around.policy, time.time()
        seen, acting = target.observe(monitor.snapshot, now), not self._around.settings.recommends_only
        if acting and (rival := target.rival()):
            message = f"{rival} already governs its size, so adapt changes nothing: remove one of the two"
            target.notify(Event("AlreadyGoverned", message, warning=True))
            self._sizer = Sizer(self._around.metrics, target.notify)
            return math.inf
        census, sizer = self._census, self._sizer
        census.take(seen.members, seen.pod_spec, monitor.snapshot, now)
        before, pool = sizer.decision, pool_of("target", policy, census, seen.is_default)
        decision = sizer.decide(now, policy, seen.replicas, census, monitor, pool)

        waits: Sequence[Wait] = ()
        if acting and decision.replicas != seen.replicas:
            sizer.expect(decision.replicas)
            await target.resize(decision.replicas)
            self._around.wake()
        elif acting:
            waits = await target.shrink(decision.wish, monitor, sizer.expect)

        census.publish(decision.desired)
        if notice := announce(before, decision, seen.replicas, acting):
            target.notify(notice)
        if sizer.unservable:
            target.notify(Event("NoGroupFits", sizer.unservable, warning=True))
        self._log(seen.replicas, decision, waits)
        if monitor.snapshot and census.expects_arrival(now):
            monitor.refresh(self, self._around.wake, ARRIVAL_POLL_INTERVAL)
        shrinking = decision.desired < len(seen.members)
        return min(decision.review_at, now + RECHECK_INTERVAL if shrinking else math.inf)

    def _log(self, replicas: int, decision: Decision, waits: Sequence[Wait]) -> None:
        """When the kind of reason changes, and not with each new figure in it."""
        why = explain(decision, replicas, waits)
        if (gist := (replicas, decision.desired, re.sub(r"[0-9.]+", "", why))) != self._last_logged:
            self._last_logged = gist
            logger.info("size %d, desired %d: %s", replicas, decision.desired, why)
