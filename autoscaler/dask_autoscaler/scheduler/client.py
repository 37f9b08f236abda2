"""Reads a scheduler's workers and load, by RPC where it can and by HTTP otherwise."""

import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from typing import Annotated, TypeVar

import anyio
import msgspec
from msgspec.structs import replace

from dask_autoscaler.model.calls import Call, Interest, Reply, Site
from dask_autoscaler.model.clock import Clock
from dask_autoscaler.model.load import Load, Stage, probe_unavailable
from dask_autoscaler.model.memory import IsolationReport, Orders
from dask_autoscaler.model.snapshot import Exit, Holdings, Replicated, SchedulerView, Snapshot, Transport
from dask_autoscaler.model.units import LONGEST_DURATION
from dask_autoscaler.scheduler.probing import MeterReader, Probe, Teller
from dask_autoscaler.scheduler.replies import (
    PER_WORKER,
    Addresses,
    Amount,
    Count,
    Identity,
    ProbedLoad,
    ProbedWorkers,
    Text,
    read_requests,
)
from dask_autoscaler.scheduler.retiring import Retirement
from dask_autoscaler.scheduler.transport import (
    Endpoint,
    HttpApi,
    NotListening,
    Rpc,
    SchedulerError,
    Unsupported,
    array_length,
    either_failed,
)

R = TypeVar("R")

POLL_TIMEOUT = 10.0
# How long to use only HTTP after RPC has failed and HTTP has worked.
RPC_BACKOFF = 5.0
LOAD_WAIT = 30.0

_ONLY_HTTP = "only HTTP reaches the scheduler"
_Held = Annotated[dict[Text, Holdings], PER_WORKER]
_Processing = Annotated[dict[Text, msgspec.Raw], PER_WORKER]


class SchedulerClient:
    """One task may call `snapshot`, and one `load`; each call to `make` uses a connection of its own."""

    def __init__(self, endpoint: Endpoint, clock: Clock = time.time, timeout: float = POLL_TIMEOUT) -> None:
        self._endpoint, self._clock, self._timeout = endpoint, clock, timeout
        self._http_port, self._http_prefix = endpoint.http_port, endpoint.http_prefix
        self._rpc, self._load_rpc = Rpc(endpoint, timeout), Rpc(endpoint, timeout)
        self._rpc_retry_at = 0.0
        self._probe, self._load_probe = Probe(self._rpc), Probe(self._load_rpc)
        # Each `Probe` backs off by itself, so a failure to move tasks or results does not cost us the rest.
        self._steal_probe, self._copy_probe = Probe(self._load_rpc), Probe(self._rpc)
        self._meter, self._teller = MeterReader(Probe(self._rpc)), Teller(Probe(self._rpc))
        self._load_version: object = None
        self._has_backups = False
        # Rises whenever the load shows that a worker has joined or left.
        self.worker_changes = 0

    async def aclose(self) -> None:
        await self._rpc.aclose()
        await self._load_rpc.aclose()

    async def snapshot(self, detailed: bool = False, interests: Sequence[Interest] = ()) -> Snapshot:
        """Also gives the probe its orders. Only a detailed snapshot tells preStop hooks which workers we drain."""
        orders = [each.orders for each in interests if each.orders]
        draining = [address for each in interests for address in each.draining]
        bulletins = [each.bulletin for each in interests if each.bulletin]
        going = [address for each in interests for address in each.going]
        preemptible = {address: site for each in interests for address, site in each.preemptible.items()}
        steady = [address for each in interests for address in each.steady]
        self._has_backups = bool(preemptible)

        async def by_rpc() -> Snapshot:
            if going:
                with suppress(Unsupported):
                    await self._copy_probe.call("evacuate", bool, workers=going)
            # The orders go first, so that the snapshot shows their effect, and has a death for each hold.
            isolation = await self._isolate(orders) if orders else None
            snapshot = replace(await self._snapshot_by_rpc(detailed, draining), isolation=isolation)
            await self._teller.tell(sorted(bulletins, key=lambda each: each.speaker))
            return await self._without_backups(snapshot, preemptible, steady) if preemptible else snapshot

        async def by_http() -> Snapshot:
            isolation = IsolationReport(unsupported=_ONLY_HTTP) if orders else None
            return replace(await self._snapshot_by_http(detailed), isolation=isolation)

        return await self._read(self._rpc, by_rpc, by_http)

    async def load(self, interest: Interest, interval: float, view: Callable[[], SchedulerView]) -> Load:
        """If the view has a load from the probe, this waits until that has changed, or for `LOAD_WAIT`."""
        if view().load is None:
            self._load_version = None

        async def by_rpc() -> Load:
            try:
                return await self._probe_load(interest, interval)
            except Unsupported as error:
                target = await self._load_rpc.call("adaptive_target", Count, target_duration=interest.target_duration)
                return _load_from_target(target, view().snapshot, str(error))

        async def by_http() -> Load:
            return _load_from_target(await self._http().adaptive_target(), view().snapshot, _ONLY_HTTP)

        return await self._read(self._load_rpc, by_rpc, by_http)

    async def _probe_load(self, interest: Interest, interval: float) -> Load:
        seen, self._load_version = self._load_version, None
        arguments = {"seen": seen, "interval": interval, "timeout": LOAD_WAIT, "verdict": interest.verdict}
        probed: ProbedLoad = await self._load_probe.call("load", ProbedLoad, LOAD_WAIT, **arguments)
        self._load_version, self.worker_changes = probed.version, probed.worker_changes
        if self._endpoint.http_port is None:
            self._http_prefix = probed.http_prefix or ""
        load = probed.as_load(*read_requests(probed.requests, probed.time, self._clock()))
        if interest.steals and probed.may_need_stealing:
            try:
                await self._steal_probe.call("steal", Count, spared=interest.spared)
            except Unsupported as error:
                return replace(load, steal_failure=str(error))
        return load

    async def _isolate(self, orders: Sequence[Orders]) -> IsolationReport:
        try:
            by_group = {each.group: msgspec.to_builtins(each) for each in orders}
            report: IsolationReport = await self._probe.call("isolate", IsolationReport, orders=by_group)
        except Unsupported as error:
            return IsolationReport(unsupported=str(error))
        return report

    async def _without_backups(
        self, snapshot: Snapshot, preemptible: Mapping[str, Site], steady: Sequence[str]
    ) -> Snapshot:
        try:
            held: dict[str, Holdings] = await self._copy_probe.call(
                "backups", _Held, workers=preemptible, steady=steady
            )
        except Unsupported:
            exposed = (each for each in snapshot.workers if each.address in preemptible)
            held = {each.address: Holdings(each.results, each.held_bytes, 0, each.held_bytes) for each in exposed}
        workers = (held[each.address].of(each) if each.address in held else each for each in snapshot.workers)
        return replace(snapshot, workers=tuple(workers))

    async def make(self, call: Call) -> Reply:
        return await Retirement(call, self._endpoint, self._http, self._timeout, self._has_backups).run()

    async def _read(self, rpc: Rpc, by_rpc: Callable[[], Awaitable[R]], by_http: Callable[[], Awaitable[R]]) -> R:
        """Reads prefer RPC, which is cheaper and tells more."""
        if anyio.current_time() < self._rpc_retry_at:
            with suppress(SchedulerError):
                return await by_http()
        try:
            return await by_rpc()
        except SchedulerError as rpc_error:
            try:
                answer = await by_http()
            except SchedulerError as http_error:
                raise either_failed(rpc_error, http_error) from rpc_error
            # A closed port costs nothing to try again, and a starting scheduler opens it just after the HTTP one.
            if not rpc.connected and not isinstance(rpc_error, NotListening):
                self._rpc_retry_at = anyio.current_time() + RPC_BACKOFF
            return answer

    async def _snapshot_by_rpc(self, detailed: bool, draining: Sequence[str]) -> Snapshot:
        taken_at = self._clock()
        identity: Identity = await self._rpc.call("identity", Identity)
        if self._endpoint.http_port is None:
            self._http_port = identity.services.dashboard
        workers = tuple(each.as_worker(address) for address, each in identity.workers.items())
        snapshot = Snapshot(taken_at, workers, Transport.RPC, detailed=detailed)
        if detailed:
            # These come after `identity`, so a worker that was cordoned there cannot have been given a task since.
            with suppress(Unsupported):
                snapshot = await self._with_details(snapshot, identity, draining)
            with suppress(Unsupported):
                ranking = await self._rpc.call("workers_to_close", Addresses, n=len(snapshot.workers))
                snapshot = replace(snapshot, ranking=ranking)
        snapshot = await _with_idleness(snapshot, self._rpc.call("check_idle", Amount | None))
        return await self._meter.add_to(snapshot)

    async def _with_details(self, snapshot: Snapshot, identity: Identity, draining: Sequence[str]) -> Snapshot:
        try:
            probed: ProbedWorkers = await self._probe.call("workers", ProbedWorkers, draining=draining)
        except Unsupported:
            tasks = await self._rpc.call("processing", _Processing)
            workers = (each for each in snapshot.workers if each.address in tasks)
            counted = (replace(each, assigned=array_length(tasks[each.address])) for each in workers)
            return replace(snapshot, workers=tuple(counted))
        known = ((address, each) for address, each in identity.workers.items() if address in probed.workers)
        workers = (each.as_worker(address, probed.workers[address]) for address, each in known)
        return replace(
            snapshot,
            workers=tuple(replace(each, untransferable=probed.untransferable.get(each.address)) for each in workers),
            exits={address: Exit(*counts) for address, counts in probed.exits.items()},
            replicated=tuple(Replicated(frozenset(holders), *sizes) for holders, *sizes in probed.replicated),
            restarting=probed.restarting,
            shuffles_avoid_cordons=probed.shuffles_avoid_cordons,
        )

    async def _snapshot_by_http(self, detailed: bool) -> Snapshot:
        taken_at = self._clock()
        snapshot = Snapshot(taken_at, await self._http().workers(), Transport.HTTP, detailed=detailed)
        return await _with_idleness(snapshot, self._http().idle_since())

    def _http(self) -> HttpApi:
        if not self._http_port:
            raise Unsupported("the scheduler's HTTP port is not known")
        return HttpApi(f"http://{self._endpoint.authority(self._http_port)}{self._http_prefix}", self._timeout)


async def _with_idleness(snapshot: Snapshot, check_idle: Awaitable[float | None]) -> Snapshot:
    try:
        idle_since = await check_idle
    except Unsupported:
        return replace(snapshot, busy=any(worker.busy for worker in snapshot.workers))
    return replace(snapshot, busy=idle_since is None, idle_since=idle_since)


def _load_from_target(target: int, last: Snapshot | None, why: str) -> Load:
    """`adaptive_target` counts threads when there are no workers, and worker processes otherwise."""
    threads = target
    if last and last.workers and all(worker.described for worker in last.workers):
        threads = -(-target * sum(worker.threads for worker in last.workers) // len(last.workers))
        if not last.busy and target <= len(last.workers):
            threads = 0  # Dask is counting the holders of results, which the drain keeps by itself
        elif not any(worker.accepting for worker in last.workers):
            threads = max(threads, 1)  # Dask counts cordoned workers as if they could run tasks
    stages = [Stage(ready=threads, seconds=LONGEST_DURATION)] if threads else []
    if last and last.meter:
        stages += [Stage(ready=tasks, need=need) for need, tasks in last.meter.isolated]
    return Load(tuple(stages), without_probe=probe_unavailable(why))
