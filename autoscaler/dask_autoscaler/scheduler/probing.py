"""Puts the probe into a scheduler, and calls it."""

import hashlib
import math
import pickle
import re
from collections.abc import Sequence
from contextlib import suppress
from importlib.resources import files
from typing import Any

import anyio
import msgspec
from msgspec.structs import replace

from dask_autoscaler.model.bulletin import Bulletin
from dask_autoscaler.model.memory import Death
from dask_autoscaler.model.snapshot import Snapshot
from dask_autoscaler.model.work import MeterReading
from dask_autoscaler.probe.clients import BULLETIN_LASTS
from dask_autoscaler.probe.contract import NAME_PREFIX
from dask_autoscaler.scheduler.replies import ProbedDeaths, ProbedMeter, Skipped
from dask_autoscaler.scheduler.transport import BadReply, Rpc, Unsupported

# How long to leave the probe alone after a call has failed even with a fresh install.
BACKOFF = 10.0
# For this long after a reply, the probe is assumed to be there. So one long poll follows another with no check.
_TRUSTED_FOR = 0.1

_FILES = (
    "contract",
    "feature",
    "tally",
    "shuffles",
    "stealing",
    "meter",
    "load",
    "spares",
    "exposure",
    "transfers",
    "copies",
    "retirements",
    "evacuation",
    "backups",
    "drains",
    "deaths",
    "reservations",
    "isolation",
    "clients",
    "plugin",
)
_OWN_IMPORT = re.compile(r"^from (__future__|dask_autoscaler\S*) import (\([^)]*\)|.*)$", re.MULTILINE)
# The probe and the preStop hook send this on to workers.
RECIPIENT_SOURCE = files("dask_autoscaler.probe").joinpath("recipient.py").read_text()
SOURCE = f"from __future__ import annotations\nRECIPIENT_SOURCE = {RECIPIENT_SOURCE!r}\n" + "".join(
    _OWN_IMPORT.sub("", files("dask_autoscaler.probe").joinpath(f"{name}.py").read_text()) for name in _FILES
)


def name_of(source: str) -> str:
    """Each version has its own name and handlers, so a caller only ever talks to the code that it came with."""
    return NAME_PREFIX + hashlib.sha256(source.encode()).hexdigest()[:8]


class Installer:
    """Unpickles, in the scheduler, to a function that installs the probe. Source text suits any Python version."""

    def __init__(self, source: str, name: str) -> None:
        self._script = f"{source}\ninstall(scheduler, {name!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return eval, (f"lambda dask_scheduler: exec({self._script!r}, dict(scheduler=dask_scheduler))",)


class Probe:
    """The probe's handlers, over one connection."""

    def __init__(self, rpc: Rpc, source: str = SOURCE) -> None:
        self._rpc, self._source, self._name = rpc, source, name_of(source)
        self._failure, self._backoff_until, self._replied_at = "", 0.0, -math.inf

    async def call(self, handler: str, shape: Any, longer_by: float = 0, /, **arguments: object) -> Any:
        """Installs the probe if it is missing or broken. Raises `Unsupported` if it cannot be used for now."""
        if anyio.current_time() < self._backoff_until and self._rpc.connected:
            raise Unsupported(self._failure)

        async def ask() -> Any:
            reply = await self._rpc.call(f"{self._name}_{handler}", shape, longer_by, **arguments)
            self._replied_at = anyio.current_time()
            return reply

        with suppress(Unsupported, BadReply):
            if anyio.current_time() < self._replied_at + _TRUSTED_FOR or await self._is_installed():
                return await ask()
        try:
            await self._rpc.call("run_function", Skipped, function=pickle.dumps(Installer(self._source, self._name), 4))
            if not await self._is_installed():
                raise Unsupported("the scheduler did not take the probe: it may be closing")
            return await ask()
        except (Unsupported, BadReply) as error:
            self._failure, self._backoff_until = str(error), anyio.current_time() + BACKOFF
            raise Unsupported(self._failure) from error

    async def _is_installed(self) -> bool:
        """Calling a handler that is missing would put a traceback in the scheduler's log."""
        try:
            return bool(await self._rpc.call("get_metadata", float | None, keys=[self._name], default=None))
        except Unsupported:  # `get_metadata` is blocked, so only a call can tell
            return True


# The meter closes a batch a moment after its last task, so it is read for this long after the last activity.
_SETTLING_SECONDS = 3.0
# The probe removes itself if nobody calls it for five minutes.
_LONGEST_SILENCE = 120.0


class MeterReader:
    """Reads an idle scheduler's meter only now and then. In between, snapshots carry the latest reading."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._meter: MeterReading | None = None
        self._deaths: tuple[Death, ...] = ()
        self._activity: object = None
        self._active_at = self._read_at = 0.0

    async def add_to(self, snapshot: Snapshot) -> Snapshot:
        now, meter = snapshot.taken_at, self._meter
        activity = snapshot.idle_since, [worker.address for worker in snapshot.workers]
        if snapshot.busy or activity != self._activity:
            self._activity, self._active_at = activity, now
        if self._read_at < self._active_at + _SETTLING_SECONDS or now > self._read_at + _LONGEST_SILENCE:
            self._read_at = now
            with suppress(Unsupported):
                seen = meter and (meter.started, meter.last_batch)
                probed: ProbedMeter = await self._probe.call("meter", ProbedMeter, seen=seen)
                self._meter = probed.as_meter(meter, now)
                deaths: ProbedDeaths = await self._probe.call("deaths", ProbedDeaths)
                self._deaths = deaths.as_deaths(self._deaths, now)
        return replace(snapshot, meter=self._meter, deaths=self._deaths)


class Teller:
    """For one scheduler process."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._sent: Sequence[Bulletin] = []
        self._due = 0.0

    async def tell(self, bulletins: Sequence[Bulletin]) -> None:
        now = anyio.current_time()
        if bulletins == self._sent and (now < self._due or not bulletins):
            return
        withdrawn = list({each.speaker for each in self._sent} - {each.speaker for each in bulletins})
        with suppress(Unsupported):
            is_pending = await self._probe.call(
                "tell", bool, bulletins=msgspec.to_builtins(bulletins), withdrawn=withdrawn
            )
            self._sent, self._due = bulletins, now if is_pending else now + BULLETIN_LASTS / 3
