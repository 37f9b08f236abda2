"""The probe as one `SchedulerPlugin`: how it starts, takes over from another version, and removes itself."""

from __future__ import annotations

import asyncio
import inspect
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from distributed.core import Status
from distributed.diagnostics.plugin import SchedulerPlugin

from dask_autoscaler.probe.clients import Clients
from dask_autoscaler.probe.contract import NAME_PREFIX
from dask_autoscaler.probe.deaths import Deaths
from dask_autoscaler.probe.drains import copying_parts, forget_drains
from dask_autoscaler.probe.exposure import Exposure
from dask_autoscaler.probe.feature import EVENT_TOPIC, Feature
from dask_autoscaler.probe.isolation import Isolation
from dask_autoscaler.probe.load import LoadCounter, Metering
from dask_autoscaler.probe.meter import Meter
from dask_autoscaler.probe.stealing import Stealing

_LONGEST_SILENCE = 300.0
# A version counts as in use for this long after a call. Its long polls last half as long.
_IN_USE_FOR = 60.0
_CHECK_INTERVAL = 0.2
_HOOKS = (
    "transition",
    "log_event",
    "update_graph",
    "add_worker",
    "remove_worker",
    "add_client",
    "remove_client",
)


def install(scheduler: Any, name: str) -> None:
    """Starts this version and stops the others. Does nothing if this version is already there and intact."""
    probes = _probes_in(scheduler)
    if scheduler.status != Status.running or (name in probes and probes[name].is_intact()):
        return
    # Two versions that both have callers would otherwise replace each other at every call.
    if any(name in each.replaced and getattr(each, "is_in_use", False) for each in probes.values()):
        raise RuntimeError("another version of dask-autoscaler is using this scheduler: run one version everywhere")
    inherited = next((each.hand_over_meter() for each in probes.values()), None)
    meter = Meter(scheduler, inherited, is_first=not scheduler.get_events(EVENT_TOPIC))

    counter = LoadCounter(scheduler, meter)  # it comes first, since the later parts read what it has noted
    exposure = Exposure(scheduler)
    copying = copying_parts(scheduler, exposure)
    memory = [
        Metering(scheduler, counter),
        Deaths(scheduler, meter, exposure),
        Isolation(scheduler, meter, counter.needs),
    ]
    probe = ProbePlugin(scheduler, name, [counter, Stealing(scheduler), *copying, *memory, Clients(scheduler)])
    probe.attach()
    for each in probes.values():
        probe.replaced |= {each.name, *each.replaced} - {name}
        each.stop(f"replaced by {name}")


def _probes_in(scheduler: Any) -> dict[str, ProbePlugin]:
    return {name: plugin for name, plugin in scheduler.plugins.items() if str(name).startswith(NAME_PREFIX)}


class ProbePlugin(SchedulerPlugin):
    """Runs the parts. Other versions use `name`, `replaced`, `is_in_use`, `hand_over_meter` and `stop`: keep them."""

    def __init__(self, scheduler: Any, name: str, parts: list[Feature]) -> None:
        self.name = name
        # The versions that this one took over from, directly or not.
        self.replaced: set[str] = set()
        self._scheduler, self._parts = scheduler, parts
        self._on_stop = ExitStack()
        self._called_at, self._stopped = time.monotonic(), False
        handlers = {f"{name}_{each}": self._handler(part, each) for part in parts for each in part.handlers}
        # What we add to the scheduler's dictionaries. The metadata lets a caller see that the probe is there:
        # calling a handler that is missing would put a traceback in the scheduler's log.
        self._entries = [
            (scheduler.plugins, name, self),
            (scheduler.task_metadata, name, time.time()),
            *((scheduler.handlers, key, handler) for key, handler in handlers.items()),
        ]
        for hook in _HOOKS:
            setattr(self, hook, self._forwarder(hook))

    def attach(self) -> None:
        """If a part cannot start, the scheduler is left as it was."""
        with ExitStack() as on_stop:
            for part in self._parts:
                on_stop.enter_context(part.on_stop)
                part.start()
            on_stop.callback(asyncio.ensure_future(self._stop_when_unwanted()).cancel)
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
        return next(part for part in self._parts if isinstance(part, LoadCounter)).usage.hand_over()

    async def close(self) -> None:
        self.stop("closed")

    def restart(self, scheduler: Any) -> None:
        self._add_entries()  # `client.restart()` has cleared the metadata
        self._forwarder("restart")(scheduler)

    def _add_entries(self) -> None:
        for dictionary, key, value in self._entries:
            dictionary[key] = value

    async def _stop_when_unwanted(self) -> None:
        while not self._has_stopped():
            if time.monotonic() > self._called_at + _LONGEST_SILENCE:
                self.stop("no longer called")
            await asyncio.sleep(_CHECK_INTERVAL)

    def _has_stopped(self) -> bool:
        """Dask does not tell a plugin that it has been unregistered, so this is where the probe finds out."""
        if self._scheduler.plugins.get(self.name) is not self:
            self.stop("unregistered")
        return self._stopped

    def _handler(self, part: Feature, method: str) -> Callable[..., Any]:
        """A probe that has stopped replies None, on which the caller installs it again."""

        async def handle(**arguments: Any) -> Any:
            self._called_at, reply = time.monotonic(), None
            if self._has_stopped():
                return None
            part.restart_if_due()
            if not part.failure:
                reply = getattr(part, method)(**arguments)
                reply = await reply if inspect.isawaitable(reply) else reply
            if self._has_stopped():
                return None
            return {"status": "error", "exception_text": part.failure} if part.failure else reply

        return handle

    def _forwarder(self, hook: str) -> Callable[..., None]:
        listeners = [(part, getattr(part, hook)) for part in self._parts if hasattr(part, hook)]

        def forward(*args: Any, **kwargs: Any) -> None:
            for part, listener in listeners:
                try:
                    if not part.failure:
                        listener(*args, **kwargs)
                except Exception as error:
                    part.fail(error)

        return forward
