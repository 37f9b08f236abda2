"""The sidecar's reconcile loop, and what it needs of each kind of object that it can scale."""

import logging
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic

import anyio

from dask_autoscaler import events
from dask_autoscaler.events import Event
from dask_autoscaler.kube.api import Api, Permission
from dask_autoscaler.kube.cache import Cache
from dask_autoscaler.kube.events import Recorder
from dask_autoscaler.kube.objects import Key
from dask_autoscaler.kube.resources import Resource, T
from dask_autoscaler.observed import Autoscaling, GroupConfig, Protections
from dask_autoscaler.plan import Report
from dask_autoscaler.planner import Planner
from dask_autoscaler.ports import DrainedFleet, Fleet
from dask_autoscaler.problems import Problem
from dask_autoscaler.reconcile import Reconciler
from dask_autoscaler.report import GroupReporter
from dask_autoscaler.runtime.metrics import Series
from dask_autoscaler.runtime.queue import DONE, Result, WorkQueue
from dask_autoscaler.runtime.service import Health
from dask_autoscaler.scheduler.calls import MessageLevel, ProbeConfig
from dask_autoscaler.scheduler.monitor import Monitor, SchedulerPort
from dask_autoscaler.scheduler.transport import Endpoint
from dask_autoscaler.settings import AutoscalerSettings, InvalidSetting
from dask_autoscaler.sizing.decision import Decision

logger = logging.getLogger(__name__)

DEBOUNCE_SECONDS = 0.02
# The longest time between reconciles. They update the usage counters, and renew a scale-down target before it expires.
LONGEST_PAUSE = 10.0


@dataclass(frozen=True)
class TargetContext:
    """The dependencies that every target's constructor takes."""

    api: Api
    settings: AutoscalerSettings
    notify: Callable[[Event], None]


class Target(Fleet):
    """The object that `--target` names. A subclass is also a `DrainedFleet` or a `DelegatingFleet`."""

    # The caches that must be running. The first one holds the target object itself.
    caches: Sequence[Cache[Any]]

    @abstractmethod
    def conflicting_autoscaler(self) -> str:
        """The kind and name of another autoscaler that scales the target. Empty if there is none."""


@dataclass(frozen=True)
class TargetKind(Generic[T]):
    """One kind of object that `--target` can name, and the permissions that are needed to scale it."""

    resource: Resource[T]
    # The spellings that `--target` accepts. Error messages show the first.
    names: tuple[str, ...]
    reads: tuple[Permission, ...]
    writes: tuple[Permission, ...]
    open: Callable[[TargetContext, T], Target]


class Loop:
    """Reconciles one target. `run` returns when the target has been deleted."""

    def __init__(
        self,
        api: Api,
        kind: TargetKind[T],
        found: T,
        settings: AutoscalerSettings,
        messages: MessageLevel,
        protections: Protections,
    ) -> None:
        self._key, self._uid, self._protections = found.key, found.uid, protections
        self._settings, self._policy = settings, settings.sizing_policy()
        clock = self._clock = api.clock
        self._queue = WorkQueue(kind.resource.kind, clock)
        self._recorder = Recorder(api, clock, log_only=settings.recommends_only)
        self._notify = partial(self._recorder.post, kind.resource, found)
        self._target = kind.open(TargetContext(api, settings, self._notify), found)
        self._cluster_metrics = Series(found.namespace, found.name)
        self._group_metrics = Series(found.namespace, found.name, found.name)
        self._monitor = Monitor(self._cluster_metrics, clock, self._wake, self._wake)
        self._port = SchedulerPort(self._monitor, self._wake)
        self._reconciler = Reconciler(Planner(), self._port, clock)
        tell_clients = (lambda _: None) if self._policy.recommends_only else self._port.publish
        self._reporter = GroupReporter(self._group_metrics, f"{found.name}/adapt", tell_clients)
        self._publish_report = partial(self._reporter.publish, post=self._notify, client_messages=messages)
        self._stop = anyio.CancelScope()
        self._last_logged: object = None

    async def run(self, scheduler: Endpoint, health: Health) -> None:
        caches = health.watches = self._target.caches
        with self._stop:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._monitor.follow, scheduler)
                tasks.start_soon(self._recorder.run)
                for cache in caches:
                    cache.listen(self._wake)
                    tasks.start_soon(cache.run)
                for cache in caches:
                    await cache.wait_until_listed()
                if self._settings.maximum is None:
                    self._notify(events.default_maximum(self._policy.maximum))
                await self._queue.run(self._reconcile)
        health.watches = ()
        self._cluster_metrics.forget()
        self._group_metrics.forget()

    def _wake(self, *_: object) -> None:
        self._queue.add(self._key, DEBOUNCE_SECONDS)

    async def _reconcile(self, key: Key) -> Result:
        for cache in self._target.caches:
            await cache.refresh(key.namespace)
        target_cache = self._target.caches[0]
        current = target_cache.get(key)
        if current is None or current.uid != self._uid or current.deleting:
            self._stop.cancel()
            return DONE
        if unreadable := target_cache.unreadable(key):
            return self._stand_aside("Unreadable", f"adapt changes nothing until this is corrected: {unreadable.cause}")
        if not self._policy.recommends_only and (other := self._target.conflicting_autoscaler()):
            message = f"{other} already scales this object, so adapt changes nothing: remove one of the two"
            return self._stand_aside("AlreadyGoverned", message)
        drains = isinstance(self._target, DrainedFleet) and not self._policy.recommends_only
        config = GroupConfig(
            key.name,
            self._settings.drain_policy() if drains else None,
            Autoscaling("adapt", self._policy),
            protections=self._protections,
        )
        try:
            report = await self._reconciler.reconcile(self._target, config, self._publish_report)
        except InvalidSetting as error:
            return self._stand_aside("InvalidSpec", f"adapt changes nothing until this is corrected: {error}")
        if report.decision:
            self._publish(report, report.decision)
        self._reporter.accountant.observe(report, {}, self._clock())
        self._reporter.accountant.ledger.take_entry()  # discarded, because the sidecar stores no usage record
        return Result(min(report.requeue_at, self._clock() + LONGEST_PAUSE))

    def _stand_aside(self, reason: str, message: str) -> Result:
        """With its last configuration left in place, the probe would go on moving tasks and results."""
        self._port.configure(ProbeConfig())
        self._port.publish(None)
        self._reconciler = Reconciler(Planner(), self._port, self._clock)
        self._notify(events.warning_of(Problem(reason, message)))
        return DONE

    def _publish(self, report: Report, decision: Decision) -> None:
        """The sidecar has no status to write, so it posts Events, and logs the size when that or its reason changes."""
        for problem in filter(None, (decision.unservable, decision.without_probe)):
            self._notify(events.warning_of(problem))
        blockers = {wait.blocker.reason for wait in report.waits if wait.pod.staying}
        summary = (report.replicas, decision.desired, decision.reason, decision.recommendation.reason, blockers)
        if summary != self._last_logged:
            self._last_logged = summary
            logger.info("size %d, desired %d: %s", report.replicas, decision.desired, report.explanation)
