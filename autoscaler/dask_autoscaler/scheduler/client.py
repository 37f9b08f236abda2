"""Reads a scheduler's workers and load, by RPC where it can and by HTTP otherwise."""

import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing, suppress
from typing import Annotated, TypeVar

import anyio
import msgspec
from msgspec.structs import replace

from dask_autoscaler.clock import Clock
from dask_autoscaler.scheduler.calls import Call, MessageSet, ProbeConfig, Reply
from dask_autoscaler.scheduler.isolation import IsolationReport
from dask_autoscaler.scheduler.load import Load, Stage, probe_unavailable
from dask_autoscaler.scheduler.probing import Probe, ProbeSync
from dask_autoscaler.scheduler.replies import (
    PER_WORKER,
    Addresses,
    Amount,
    Count,
    Identity,
    ProbedLoad,
    Text,
    read_requests,
)
from dask_autoscaler.scheduler.retiring import Retirement
from dask_autoscaler.scheduler.snapshot import SchedulerView, Snapshot, Transport
from dask_autoscaler.scheduler.transport import (
    Endpoint,
    HttpApi,
    NotListening,
    Rpc,
    SchedulerError,
    Slow,
    Unsupported,
    array_length,
    either_failed,
)
from dask_autoscaler.units import LONGEST_DURATION

R = TypeVar("R")

POLL_TIMEOUT = 10.0
# How long to use only HTTP after RPC has failed and HTTP has worked.
RPC_BACKOFF = 5.0
LOAD_WAIT = 30.0
_NOTHING = ProbeConfig()

_ONLY_HTTP = "only HTTP reaches the scheduler"
_Processing = Annotated[dict[Text, msgspec.Raw], PER_WORKER]


async def terminate(endpoint: Endpoint) -> None:
    """Asks a scheduler to close, if one is there. It may close before it replies."""
    async with aclosing(Rpc(endpoint, POLL_TIMEOUT)) as rpc:
        with suppress(SchedulerError):
            await rpc.call("terminate", msgspec.Raw)


class SchedulerClient:
    """One task may call `snapshot`, and one `load`; each call to `make` uses a connection of its own."""

    def __init__(self, endpoint: Endpoint, clock: Clock = time.time, timeout: float = POLL_TIMEOUT) -> None:
        self._endpoint, self._clock, self._timeout = endpoint, clock, timeout
        self._http_port, self._http_prefix = endpoint.http_port, endpoint.http_prefix
        self._rpc, self._load_rpc = Rpc(endpoint, timeout), Rpc(endpoint, timeout)
        self._rpc_retry_at = 0.0
        # The connections that have answered since they were last slow while HTTP was not.
        self._working: set[Rpc] = set()
        self._probe_sync, self._load_probe = ProbeSync(Probe(self._rpc)), Probe(self._load_rpc)
        self._load_version: object = None
        self._has_backups = False
        # Rises whenever the load shows that a worker has joined or left.
        self.worker_changes = 0

    async def aclose(self) -> None:
        await self._rpc.aclose()
        await self._load_rpc.aclose()

    async def snapshot(
        self, detailed: bool = False, config: ProbeConfig = _NOTHING, message_sets: Sequence[MessageSet] = ()
    ) -> Snapshot:
        """Also gives the probe its orders. Only a detailed snapshot tells preStop hooks which workers we drain."""
        self._has_backups = bool(config.sites)

        async def by_rpc() -> Snapshot:
            return await self._snapshot_by_rpc(detailed, config, message_sets)

        async def by_http() -> Snapshot:
            isolation = IsolationReport(unsupported=_ONLY_HTTP) if config.orders else None
            return replace(await self._snapshot_by_http(detailed), isolation=isolation)

        return await self._read(self._rpc, by_rpc, by_http)

    async def load(self, config: ProbeConfig, interval: float, view: Callable[[], SchedulerView]) -> Load:
        """If the view has a load from the probe, this waits until that has changed, or for `LOAD_WAIT`."""
        if view().load is None:
            self._load_version = None

        async def by_rpc() -> Load:
            try:
                return await self._probe_load(config, interval)
            except Unsupported as error:
                target = await self._load_rpc.call("adaptive_target", Count, target_duration=config.target_duration)
                return _load_from_target(target, view().snapshot, str(error))

        async def by_http() -> Load:
            return _load_from_target(await self._http().adaptive_target(), view().snapshot, _ONLY_HTTP)

        return await self._read(self._load_rpc, by_rpc, by_http)

    async def _probe_load(self, config: ProbeConfig, interval: float) -> Load:
        seen, self._load_version = self._load_version, None
        arguments = {"seen": seen, "interval": interval, "timeout": LOAD_WAIT, "verdict": config.verdict}
        spared = config.spared if config.steals else None
        probed: ProbedLoad = await self._load_probe.call("load", ProbedLoad, LOAD_WAIT, spared=spared, **arguments)
        self._load_version, self.worker_changes = probed.version, probed.worker_changes
        if self._endpoint.http_port is None:
            self._http_prefix = probed.http_prefix or ""
        return probed.as_load(*read_requests(probed.requests, probed.time, self._clock()))

    async def make(self, call: Call) -> Reply:
        return await Retirement(call, self._endpoint, self._http, self._timeout, self._has_backups).run()

    async def _read(self, rpc: Rpc, by_rpc: Callable[[], Awaitable[R]], by_http: Callable[[], Awaitable[R]]) -> R:
        """Reads prefer RPC, which is cheaper and tells more."""
        if anyio.current_time() < self._rpc_retry_at:
            with suppress(SchedulerError):
                return await by_http()
        try:
            answer = await by_rpc()
        except SchedulerError as rpc_error:
            try:
                answer = await by_http()
            except SchedulerError as http_error:
                raise either_failed(rpc_error, http_error) from rpc_error
            # A scheduler that was blocked, as by a large submit, may have woken between the two. RPC is not at fault.
            if isinstance(rpc_error, Slow) and rpc in self._working:
                self._working.remove(rpc)
                return await self._read(rpc, by_rpc, by_http)
            # A closed port costs nothing to try again, and a starting scheduler opens it just after the HTTP one.
            if not rpc.connected and not isinstance(rpc_error, NotListening):
                self._rpc_retry_at = anyio.current_time() + RPC_BACKOFF
        else:
            self._working.add(rpc)
        return answer

    async def _snapshot_by_rpc(
        self, detailed: bool, config: ProbeConfig, message_sets: Sequence[MessageSet]
    ) -> Snapshot:
        taken_at = self._clock()
        identity: Identity = await self._rpc.call("identity", Identity)
        if self._endpoint.http_port is None:
            self._http_port = identity.services.dashboard
        workers = tuple(each.as_worker(address) for address, each in identity.workers.items())
        snapshot = Snapshot(taken_at, workers, Transport.RPC, detailed=detailed)
        snapshot = await _with_idleness(snapshot, self._rpc.call("check_idle", Amount | None))
        # This comes after `identity`, so a worker that was cordoned there cannot have been given a task since.
        snapshot = await self._probe_sync.sync(snapshot, config, message_sets)
        if detailed:
            if any(worker.assigned is None for worker in snapshot.workers):
                with suppress(Unsupported):
                    snapshot = await self._with_dasks_task_counts(snapshot)
            if any(worker.assigned for worker in snapshot.workers):  # these counts are newer than `check_idle`
                snapshot = replace(snapshot, busy=True, idle_since=None)
            with suppress(Unsupported):
                ranking = await self._rpc.call("workers_to_close", Addresses, n=len(snapshot.workers))
                snapshot = replace(snapshot, ranking=_without_backups(ranking, snapshot) if config.sites else ranking)
        return snapshot

    async def _with_dasks_task_counts(self, snapshot: Snapshot) -> Snapshot:
        """With no probe. This reply lists every assigned task, so it is far more costly."""
        tasks = await self._rpc.call("processing", _Processing)
        workers = (each for each in snapshot.workers if each.address in tasks)
        counted = (replace(each, assigned=array_length(tasks[each.address])) for each in workers)
        return replace(snapshot, workers=tuple(counted))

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


def _without_backups(ranking: Sequence[str], snapshot: Snapshot) -> tuple[str, ...]:
    """Dask ranks idle workers first, and then the emptiest. It counts backups, and the snapshot does not."""
    precedence = {worker.address: (worker.busy, worker.held_bytes) for worker in snapshot.workers}
    return tuple(sorted(ranking, key=lambda address: precedence.get(address, (False, 0))))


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
