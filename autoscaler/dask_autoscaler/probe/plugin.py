"""The probe as one `SchedulerPlugin`: its three handlers, and how it starts, takes over and removes itself."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from distributed.core import Status
from distributed.diagnostics.plugin import SchedulerPlugin

from .clients import MessageRelay
from .contract import NAME_PREFIX
from .copying import BackupKeeper, Evacuations, WorkerRows
from .drains import Drains, forget_drains
from .exits import WorkerExits
from .feature import EVENT_TOPIC, Feature
from .isolation import Isolation
from .load import LoadCounter, Metering
from .locations import Locations
from .meter import Meter
from .replicator import Replicator
from .retirements import Retirements
from .spilling import SpilledReads
from .starts import Starts
from .stealing import Stealing, may_need_stealing
from .transfers import Transfers
from .waits import WorkerWaits

_LONGEST_SILENCE = 300.0
# A version counts as in use for this long after a call. Its long polls last half as long.
_IN_USE_FOR = 60.0
_TICK = 0.1
_FORWARDED_HOOKS = ("log_event", "update_graph", "add_worker", "add_client", "remove_client")


def install(scheduler: Any, name: str, unload: Callable[[], None]) -> None:
    """Starts this version and stops the others. `unload` removes this version's modules."""
    if scheduler.status != Status.running:
        unload()
        return
    probes = _probes_in(scheduler)
    # Two versions that both have callers would otherwise replace each other at every call.
    if any(name in each.replaced and getattr(each, "is_in_use", False) for each in probes.values()):
        raise RuntimeError("another version of dask-autoscaler is using this scheduler: run one version everywhere")
    inherited = next((each.hand_over_meter() for each in probes.values()), None)
    meter = Meter(scheduler, inherited, is_first=not scheduler.get_events(EVENT_TOPIC))
    probe = ProbePlugin(scheduler, name, meter)
    probe.attach(unload)
    for each in probes.values():
        probe.locations.take_over(each.locations.hand_over() if hasattr(each, "locations") else {})
        probe.replaced |= {each.name, *each.replaced} - {name}
        each.stop(f"replaced by {name}")


def _probes_in(scheduler: Any) -> dict[str, ProbePlugin]:
    return {name: plugin for name, plugin in scheduler.plugins.items() if str(name).startswith(NAME_PREFIX)}


class ProbePlugin(SchedulerPlugin):
    """Other versions use `name`, `replaced`, `is_in_use`, `hand_over_meter`, `locations.hand_over` and `stop`."""

    def __init__(self, scheduler: Any, name: str, meter: Meter) -> None:
        self.name = name
        # The versions that this one took over from, directly or not.
        self.replaced: set[str] = set()
        # The lease's clock counts ticks, so a scheduler that was blocked does not take the autoscaler for gone.
        self.now = 0.0
        self._scheduler, self._on_stop = scheduler, ExitStack()
        self._called_at, self._stopped = time.monotonic(), False

        self.counter, self.exits = LoadCounter(scheduler, meter), WorkerExits(scheduler, self._notify)
        self.metering, self.stealing = Metering(scheduler, self.counter, self.exits), Stealing(scheduler)
        transfers = Transfers(scheduler)
        replicator, retirements = Replicator(transfers, self._clock), Retirements(scheduler, transfers)
        self.evacuations, self.backups = Evacuations(scheduler, replicator), BackupKeeper(transfers, replicator)
        self.clients = MessageRelay(scheduler, self._clock)
        self.waits = WorkerWaits(self.clients, self.counter.announce)
        self.locations = Locations(self.clients, self.backups.rank_copy, self.counter.announce)
        self.drains = Drains(replicator, transfers, self.evacuations, self.backups, retirements, self.exits)
        self.isolation = Isolation(scheduler, self.counter.needs, self._clock)
        self.starts = Starts(scheduler)
        counting = self.counter, self.exits, self.starts, self.metering
        copying = transfers, WorkerRows(scheduler, replicator), self.evacuations, self.backups, retirements, self.drains
        self._features: list[Feature] = [*counting, self.stealing, *copying, self.isolation, self.clients]
        self._features += self.waits, self.locations, SpilledReads(scheduler)
        self._transition_listeners: tuple[Feature, ...] = self.counter, self.isolation
        self._result_listeners = *self._transition_listeners, self.backups
        self._listeners: dict[str, list[tuple[Feature, Callable[..., None]]]] = {}
        for hook in _FORWARDED_HOOKS:
            setattr(self, hook, partial(self._notify, hook))

        handlers: dict[str, Callable[..., Awaitable[Any]]] = {
            "sync": self.sync,
            "load": self.load,
            "copy": self.drains.copy,
        }
        # What we add to the scheduler's dictionaries. The metadata lets a caller see that the probe is there:
        # calling a handler that is missing would put a traceback in the scheduler's log.
        self._entries = [
            (scheduler.plugins, name, self),
            (scheduler.task_metadata, name, time.time()),
            *((scheduler.handlers, f"{name}_{key}", self._as_handler(each)) for key, each in handlers.items()),
        ]

    async def sync(
        self,
        terminating: Sequence[str] = (),
        sites: Mapping[str, Sequence[Any]] | None = None,
        orders: Mapping[str, Mapping[str, Any]] | None = None,
        draining: Sequence[str] | None = None,
        message_sets: Sequence[Mapping[str, Any]] | None = None,
        withdrawn: Sequence[str] = (),
        meter_seen: Sequence[Any] | None = None,
    ) -> dict[str, Any]:
        """Takes the state that the autoscaler wants, and replies with a section for each argument that is not None.

        A section whose feature has failed is left out, and the reason is under "failures".
        """
        reply: dict[str, Any] = {"failures": {}}

        def add(section: str, feature: Feature, step: Callable[..., Any], *arguments: Any) -> None:
            if (value := feature.attempt(step, *arguments)) is not None:
                reply[section] = value
            if feature.failure:
                reply["failures"][section] = feature.failure

        add("evacuations", self.evacuations, self.evacuations.evacuate, terminating)
        # The orders go first, so that the rest shows their effect, and has a death for each hold.
        if orders is not None:
            add("isolation", self.isolation, self.isolation.isolate, orders)
        await self.exits.wait_for_nannies()
        if self._stopped:
            return reply
        add("deaths", self.exits, self.exits.deaths)
        add("setting_up", self.starts, self.starts.setting_up)
        if sites is not None:
            add("holdings", self.backups, self.backups.back_up, sites)
        if draining is not None:
            add("workers", self.drains, self.drains.describe_workers, draining, self.locations.to_keep())
        if meter_seen is not None:
            add("meter", self.metering, self.metering.read, meter_seen)
        if message_sets is not None:
            add("has_lines_pending", self.clients, self.clients.tell, message_sets, withdrawn)
        return reply

    async def load(
        self, seen: Any, interval: float, timeout: float, verdict: Any, spared: Sequence[str] | None = None
    ) -> dict[str, Any] | None:
        """The long poll for the load. Unless `spared` is None, it first moves waiting tasks to any other free worker.

        By the end of the poll its caller may have gone, or stood aside for another autoscaler, so nothing moves then.
        """
        if spared is not None and self.stealing.attempt(may_need_stealing, self._scheduler):
            self.stealing.attempt(self.stealing.steal, spared)
        load = None if self.counter.failure else await self.counter.load(seen, interval, timeout, verdict)
        if self.counter.failure:
            # As Dask replies when a handler has raised, but with no traceback in its log.
            return {"status": "error", "exception_text": self.counter.failure}
        if load:
            load |= (self.waits.attempt(self.waits.read) or {}) | (self.locations.attempt(self.locations.read) or {})
        if load and spared is not None:
            load["steal_failure"] = self.stealing.failure[:300]
        return load

    def attach(self, unload: Callable[[], None]) -> None:
        """If a feature cannot start, the scheduler is left as it was."""
        with ExitStack() as on_stop:
            on_stop.callback(unload)
            for feature in self._features:
                on_stop.enter_context(feature.on_stop)
                feature.start()
            on_stop.callback(asyncio.ensure_future(self._keep_ticking()).cancel)
            self._on_stop = on_stop.pop_all()
        self._add_entries()
        self._scheduler.log_event(EVENT_TOPIC, {"action": "add-probe", "name": self.name})

    def stop(self, reason: str) -> None:
        if self._stopped:
            return
        self._stopped, scheduler = True, self._scheduler
        for dictionary, key, value in self._entries:
            if dictionary.get(key) is value:
                del dictionary[key]
        self._on_stop.close()
        if not _probes_in(scheduler):
            forget_drains(scheduler)
        scheduler.log_event(EVENT_TOPIC, {"action": "remove-probe", "name": self.name, "reason": reason})

    def is_intact(self) -> bool:
        return all(dictionary.get(key) is value for dictionary, key, value in self._entries)

    @property
    def is_in_use(self) -> bool:
        return time.monotonic() < self._called_at + _IN_USE_FOR

    def hand_over_meter(self) -> dict[str, Any]:
        """Earlier versions expect the workers that died among the meter's figures."""
        self.counter.catch_up()
        return self.counter.usage.hand_over() | {"died": [each.address for each in self.exits.records if each.died]}

    async def before_close(self) -> None:
        self.clients.attempt(self.clients.note_idle_timeout)

    async def close(self) -> None:
        self.stop("closed")

    def restart(self, scheduler: Any) -> None:
        self._add_entries()  # `client.restart()` has cleared the metadata
        self._notify("restart", scheduler)

    def remove_worker(self, scheduler: Any, worker: str, *, stimulus_id: str, **kwargs: Any) -> None:
        self.exits.note_removal(worker, str(stimulus_id))

    def transition(self, key: Any, start: str, finish: str, *args: Any, stimulus_id: str = "", **details: Any) -> None:
        """This is most of what we cost a busy scheduler, so it does not go through `_notify`."""
        # Dask makes these two for nearly every task. No feature needs the first, and only backups need the second.
        is_release = start == "memory" and finish == "released"
        if start == finish == "waiting" or (is_release and not self.backups.has_precious_results):
            return
        if (task := self._scheduler.tasks.get(key)) is None:
            return
        seconds, worker = None, ""
        listeners = self._result_listeners if finish in ("memory", "forgotten") else self._transition_listeners
        for feature in (self.backups,) if is_release else listeners:
            if feature.hears_transitions:
                try:
                    if details and seconds is None:
                        seconds, worker = _compute_seconds(details), str(details.get("worker"))
                    feature.transition(task, start, finish, seconds, worker)
                except Exception as error:
                    feature.fail(error)

    def _notify(self, hook: str, *arguments: Any, **keywords: Any) -> None:
        if hook not in self._listeners:
            self._listeners[hook] = [(each, getattr(each, hook)) for each in self._features if hasattr(each, hook)]
        for feature, listener in self._listeners[hook]:
            feature.attempt(listener, *arguments, **keywords)

    def _clock(self) -> float:
        return self.now

    def _add_entries(self) -> None:
        for dictionary, key, value in self._entries:
            dictionary[key] = value

    async def _keep_ticking(self) -> None:
        while not self._has_stopped():
            self.now += _TICK
            self._notify("tick")
            if time.monotonic() > self._called_at + _LONGEST_SILENCE:
                self.stop("no longer called")
            await asyncio.sleep(_TICK)

    def _has_stopped(self) -> bool:
        """Dask does not tell a plugin that it has been unregistered, so this is where the probe finds out."""
        if self._scheduler.plugins.get(self.name) is not self:
            self.stop("unregistered")
        return self._stopped

    def _as_handler(self, method: Callable[..., Awaitable[Any]]) -> Callable[..., Any]:
        """A probe that has stopped replies None, on which the caller installs it again."""

        async def handle(**arguments: Any) -> Any:
            self._called_at = time.monotonic()
            if self._has_stopped():
                return None
            for feature in self._features:
                feature.restart_if_due()
            reply = await method(**arguments)
            return None if self._has_stopped() else reply

        return handle


def _compute_seconds(details: Mapping[str, Any]) -> float | None:
    """For how long a task ran, if the details of its transition say."""
    if not (startstops := details.get("startstops")):
        return None
    seconds = 0.0
    for each in startstops:
        if each["action"] == "compute":
            seconds += each["stop"] - each["start"]
    return seconds if seconds > 0 else 0.0
