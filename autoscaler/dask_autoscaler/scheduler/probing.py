"""Puts the probe into a scheduler, and keeps it in step with what the planner wants."""

import hashlib
import json
import math
import pickle
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.resources import files
from typing import Any

import anyio
from msgspec.structs import replace

from dask_autoscaler.probe.clients import MESSAGES_LAST
from dask_autoscaler.probe.contract import LEASE, NAME_PREFIX
from dask_autoscaler.scheduler.calls import MessageSet, ProbeConfig, Site
from dask_autoscaler.scheduler.isolation import Death, IsolationReport
from dask_autoscaler.scheduler.replies import (
    ProbedDeaths,
    ProbedHoldings,
    ProbedMeter,
    ProbedSettingUp,
    ProbedWorkers,
    Skipped,
    SyncReply,
)
from dask_autoscaler.scheduler.snapshot import Exit, Holdings, MeterReading, Replicated, Snapshot
from dask_autoscaler.scheduler.transport import BadReply, Rpc, Unsupported, decoder_for, decoding
from dask_autoscaler.text import plain

# How long to leave the probe alone after a call has failed even with a fresh install.
BACKOFF = 10.0
# For this long after a reply, the probe is assumed to be there. So one long poll follows another with no check.
_TRUSTED_FOR = 0.1
# The meter closes a batch a moment after its last task, so it is read for this long after the last activity.
_SETTLING_SECONDS = 3.0
# The probe removes itself if nobody calls it for five minutes.
_LONGEST_SILENCE = 120.0
# Only the meter tells that a client is still gathering an idle scheduler's results.
_WHILE_RESULTS_ARE_HELD = 10.0

# The text of each of the probe's modules, by name.
SOURCES: Mapping[str, str] = {
    each.name.removesuffix(".py"): each.read_text()
    for each in files("dask_autoscaler.probe").iterdir()
    if each.name.endswith(".py")
}
# The preStop hook sends this on to workers, as the probe does.
RECIPIENT_SOURCE = SOURCES["recipient"]


class ProbeVersion:
    """Unpickles, in the scheduler, to a function that installs the probe. Source text suits any version of Python."""

    def __init__(self, sources: Mapping[str, str]) -> None:
        text = json.dumps(sources, sort_keys=True).encode()
        # Each version has its own name and handlers, so a caller only ever talks to the code that it came with.
        self.name = NAME_PREFIX + hashlib.sha256(text).hexdigest()[:8]
        # A restarted operator may send this to hundreds of schedulers at once.
        self._loader, self._packed = sources["loader"], zlib.compress(text)

    def __reduce__(self) -> tuple[Any, ...]:
        call = f"load(scheduler, {self.name!r}, json.loads(zlib.decompress(packed)))"
        script = f"{self._loader}\nimport json, zlib\n{call}"
        scope = "dict(scheduler=dask_scheduler, packed=packed)"
        return eval, (f"lambda dask_scheduler: exec({script!r}, {scope})", {"packed": self._packed})


OUR_VERSION = ProbeVersion(SOURCES)


class Probe:
    """The probe's handlers, over one connection."""

    def __init__(self, rpc: Rpc, version: ProbeVersion = OUR_VERSION) -> None:
        self._rpc, self._version, self._name = rpc, version, version.name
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
            await self._rpc.call("run_function", Skipped, function=pickle.dumps(self._version, 4))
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


class ProbeSync:
    """Calls `sync` with each snapshot, unless the scheduler is idle and there is nothing new to tell it."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        # Between two readings, snapshots carry the latest.
        self._meter: MeterReading | None = None
        self._deaths: tuple[Death, ...] = ()
        self._setting_up: Mapping[str, float] = {}
        self._activity: object = None
        self._active_at = self._meter_read_at = 0.0
        self._message_sets_sent: Sequence[MessageSet] = ()
        self._message_sets_due = 0.0
        # The last reply, the state of the scheduler if that was idle, and until when the reply holds for that state.
        self._idle_reply: tuple[SyncReply, object, float] = SyncReply({}), None, 0.0

    async def sync(self, snapshot: Snapshot, wanted: ProbeConfig, message_sets: Sequence[MessageSet]) -> Snapshot:
        """Tells the probe what is wanted, and adds to the snapshot whatever of its reply can be had."""
        now, reply, why_no_reply = snapshot.taken_at, SyncReply({}), ""
        try:
            reply = await self._reply(snapshot, wanted, self._arguments(snapshot, wanted, message_sets))
        except Unsupported as error:
            why_no_reply = str(error)

        if reply.has_lines_pending is not None:
            self._message_sets_sent = message_sets
            self._message_sets_due = now if reply.has_lines_pending else now + MESSAGES_LAST / 3
        if meter := _section(reply, "meter", ProbedMeter):
            self._meter = meter.as_meter(self._meter, now)
        if deaths := _section(reply, "deaths", ProbedDeaths):
            self._deaths = deaths.as_deaths(self._deaths, now)
        snapshot = replace(snapshot, meter=self._meter, deaths=self._deaths)
        if (setting_up := _section(reply, "setting_up", ProbedSettingUp)) is not None:
            self._setting_up = setting_up
        if self._setting_up:
            snapshot = _with_setting_up(snapshot, self._setting_up)
        if wanted.orders:
            report = _section(reply, "isolation", IsolationReport)
            why_not = why_no_reply or plain(f"the probe failed: {reply.failures.get('isolation')}", 400)
            snapshot = replace(snapshot, isolation=report or IsolationReport(unsupported=why_not))
        if details := _section(reply, "workers", ProbedWorkers):
            snapshot = _with_details(snapshot, details)
        if wanted.sites:
            snapshot = _without_backups(snapshot, _section(reply, "holdings", ProbedHoldings), wanted.sites)
        return snapshot

    async def _reply(self, snapshot: Snapshot, wanted: ProbeConfig, arguments: Mapping[str, object]) -> SyncReply:
        """While nothing happens, the standing orders are repeated only often enough to keep their lease."""
        standing: dict[str, object] = {"sites": wanted.sites} if wanted.sites else {}
        if wanted.orders:
            standing["orders"] = {each.group: each for each in wanted.orders}
        last, state_then, until = self._idle_reply
        state = None if snapshot.busy else (standing, snapshot.summary)
        if not arguments and (not standing or (state and state == state_then and snapshot.taken_at < until)):
            return last if standing else SyncReply({})
        self._idle_reply = last, None, 0.0
        reply: SyncReply = await self._probe.call("sync", SyncReply, **arguments, **standing)
        kept = SyncReply(reply.failures, isolation=reply.isolation, holdings=reply.holdings)
        isolation = _section(kept, "isolation", IsolationReport)
        is_lease_needed = snapshot.workers or (isolation and isolation.is_active)
        self._idle_reply = kept, state, snapshot.taken_at + LEASE / 4 if is_lease_needed else math.inf
        return reply

    def _arguments(
        self, snapshot: Snapshot, wanted: ProbeConfig, message_sets: Sequence[MessageSet]
    ) -> dict[str, object]:
        arguments: dict[str, object] = {}
        if wanted.going:
            arguments["terminating"] = wanted.going
        if snapshot.detailed:
            arguments["draining"] = wanted.draining
        if self._is_meter_due(snapshot):
            self._meter_read_at = snapshot.taken_at
            arguments["meter_seen"] = (self._meter.started, self._meter.last_batch) if self._meter else ()
        is_renewal_due = message_sets and snapshot.taken_at >= self._message_sets_due
        if message_sets != self._message_sets_sent or is_renewal_due:
            withdrawn = {each.speaker for each in self._message_sets_sent} - {each.speaker for each in message_sets}
            arguments |= {"message_sets": message_sets, "withdrawn": list(withdrawn)}
        return arguments

    def _is_meter_due(self, snapshot: Snapshot) -> bool:
        now, activity = snapshot.taken_at, (snapshot.idle_since, [worker.address for worker in snapshot.workers])
        if snapshot.busy or activity != self._activity:
            self._activity, self._active_at = activity, now
        is_settling = self._meter_read_at < self._active_at + _SETTLING_SECONDS
        interval = _WHILE_RESULTS_ARE_HELD if snapshot.holds_results else _LONGEST_SILENCE
        return is_settling or now > self._meter_read_at + interval


def _section(reply: SyncReply, name: str, shape: Any) -> Any:
    """None for a section that is missing or unreadable. The reason for the second joins the reply's `failures`."""
    try:
        with decoding(f"the probe's {name}"):
            return decoder_for(shape).decode(packed) if (packed := getattr(reply, name)) else None
    except BadReply as error:
        reply.failures[name] = str(error)
        return None


def _with_setting_up(snapshot: Snapshot, registered_at: Mapping[str, float]) -> Snapshot:
    """A worker's first heartbeat ends that, however old the probe's reply is."""
    workers = (
        replace(each, is_setting_up=True) if registered_at.get(each.address) == each.last_heartbeat else each
        for each in snapshot.workers
    )
    return replace(snapshot, workers=tuple(workers))


def _with_details(snapshot: Snapshot, probed: ProbedWorkers) -> Snapshot:
    workers = (
        replace(each, **probed.workers[each.address]._asdict(), untransferable=probed.untransferable.get(each.address))
        for each in snapshot.workers
        if each.address in probed.workers
    )
    return replace(
        snapshot,
        workers=tuple(workers),
        exits={address: Exit(*counts) for address, counts in probed.exits.items()},
        replicated=tuple(Replicated(frozenset(holders), *sizes) for holders, *sizes in probed.replicated),
        restarting=probed.restarting,
        located=frozenset(probed.located),
        shuffles_avoid_cordons=probed.shuffles_avoid_cordons,
    )


def _without_backups(snapshot: Snapshot, held: Mapping[str, Holdings] | None, sites: Mapping[str, Site]) -> Snapshot:
    if held is None:  # nobody keeps backups, so all that a spot worker holds is at risk
        exposed = (each for each in snapshot.workers if each.address in sites and sites[each.address].is_preemptible)
        held = {each.address: Holdings(each.results, each.held_bytes, 0, each.held_bytes) for each in exposed}
    workers = (held[each.address].of(each) if each.address in held else each for each in snapshot.workers)
    return replace(snapshot, workers=tuple(workers))
