"""Puts the probe into a scheduler, and calls it."""

import hashlib
import math
import pickle
import re
from contextlib import suppress
from importlib.resources import files
from typing import Any

import anyio

from dask_autoscaler.scheduler.errors import BadReply, Unsupported
from dask_autoscaler.scheduler.probe.contract import NAME_PREFIX
from dask_autoscaler.scheduler.replies import Skipped
from dask_autoscaler.scheduler.rpc import Rpc

# How long to leave the probe alone after a call has failed even with a fresh install.
BACKOFF = 10.0
# For this long after a reply, the probe is assumed to be there. So one long poll follows another with no check.
_TRUSTED_FOR = 0.1

_FILES = (
    "contract",
    "part",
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
RECIPIENT_SOURCE = files(__package__).joinpath("probe", "recipient.py").read_text()
SOURCE = f"from __future__ import annotations\nRECIPIENT_SOURCE = {RECIPIENT_SOURCE!r}\n" + "".join(
    _OWN_IMPORT.sub("", files(__package__).joinpath("probe", f"{name}.py").read_text()) for name in _FILES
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
