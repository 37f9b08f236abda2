"""HTTP and RPC behind one client."""

import hashlib
import inspect
import pickle
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing, suppress
from typing import Annotated, Any, TypeVar

import msgspec

from dask_autoscaler.model.snapshot import Demand, Load, Snapshot, Transport
from dask_autoscaler.scheduler import probe
from dask_autoscaler.scheduler.endpoint import Endpoint
from dask_autoscaler.scheduler.errors import BadReply, NotListening, SchedulerError, Slow, Unsupported
from dask_autoscaler.scheduler.frames import array_length
from dask_autoscaler.scheduler.http import HttpApi
from dask_autoscaler.scheduler.replies import (
    PER_WORKER,
    Addresses,
    Amount,
    Count,
    Identity,
    ProbedLoad,
    Retired,
    Skipped,
    Text,
)
from dask_autoscaler.scheduler.rpc import Rpc

R = TypeVar("R")

POLL_TIMEOUT = 10.0
# How long to leave RPC alone after it failed while HTTP worked.
RPC_RESPITE = 5.0

_PROBE_SOURCE = inspect.getsource(probe)
_PROBE_HANDLER = "dask_autoscaler_load_" + hashlib.sha256(_PROBE_SOURCE.encode()).hexdigest()[:8]
_Processing = Annotated[dict[Text, msgspec.Raw], PER_WORKER]


class _ProbeInstaller:
    """Unpickles, in the scheduler, to a function that installs the probe. Text suits any Python version."""

    def __reduce__(self) -> tuple[Any, ...]:
        script = f"{_PROBE_SOURCE}\ninstall(scheduler, {_PROBE_HANDLER!r})"
        return eval, (f"lambda dask_scheduler: exec({script!r}, dict(scheduler=dask_scheduler))",)


class SchedulerClient:
    """One task may call `snapshot` and `load`; the other calls each use a connection of their own."""

    def __init__(self, endpoint: Endpoint, timeout: float = POLL_TIMEOUT) -> None:
        self.can_cordon = True
        self.retirement_transport: Transport | None = None
        self._endpoint, self._timeout = endpoint, timeout
        self._http_port, self._http_prefix = endpoint.http_port, endpoint.http_prefix
        self._rpc = Rpc(endpoint, timeout)
        self._rpc_rests_until = 0.0
        self._has_probe: bool | None = None

    async def aclose(self) -> None:
        await self._rpc.aclose()

    async def snapshot(self, survey: bool = False) -> Snapshot:
        return await self._read(lambda: self._snapshot_by_rpc(survey), lambda: self._snapshot_by_http(survey))

    async def load(self, target_duration: float, last: Snapshot) -> Load:
        async def by_rpc() -> Load:
            if probed := await self._ask_probe():
                return probed
            target = await self._rpc.call("adaptive_target", Count, target_duration=target_duration)
            return _load_from_target(target, last)

        async def by_http() -> Load:
            return _load_from_target(await self._http().adaptive_target(), last)

        return await self._read(by_rpc, by_http)

    async def cordon(self, addresses: Sequence[str], timeout: float) -> frozenset[str] | None:
        """Copy these workers' results elsewhere and give them nothing new.

        Returns those that were not refused, or None if this scheduler cannot cordon.
        """
        try:
            return await self._retire_by_rpc(addresses, timeout, close_workers=False, remove=False)
        except (Unsupported, BadReply):
            self.can_cordon = False
            return None

    async def retire(self, choice: Sequence[str] | int, timeout: float) -> frozenset[str]:
        """Retire these addresses, or over HTTP this many workers. Returns those that the scheduler confirms."""
        try:
            await self._http().require_api()
            self.retirement_transport = Transport.HTTP
            return await self._http().retire(choice, timeout)
        except SchedulerError as error:
            if isinstance(choice, int):
                raise
            self.retirement_transport = Transport.RPC
            try:
                # Without `close_workers`, an older nanny starts the worker again.
                return await self._retire_by_rpc(choice, timeout, close_workers=True, remove=True)
            except SchedulerError as rpc_error:
                raise _both(rpc_error, error) from rpc_error

    async def expel(self, addresses: Sequence[str]) -> None:
        """Drop workers whatever they hold, so that their pods' preStop hooks do not wait for them."""
        async with aclosing(Rpc(self._endpoint, self._timeout)) as rpc:
            for address in addresses:
                await rpc.call("unregister", msgspec.Raw, address=address, stimulus_id="drain-timeout")

    async def _retire_by_rpc(self, addresses: Sequence[str], timeout: float, **options: bool) -> frozenset[str]:
        async with aclosing(Rpc(self._endpoint, timeout)) as rpc:
            return frozenset(await rpc.call("retire_workers", Retired, workers=list(addresses), **options))

    async def _read(self, by_rpc: Callable[[], Awaitable[R]], by_http: Callable[[], Awaitable[R]]) -> R:
        """Reads prefer RPC, which is cheaper and tells more."""
        if time.monotonic() < self._rpc_rests_until:
            with suppress(SchedulerError):
                return await by_http()
        if not self._rpc.connected:
            self._has_probe, self.can_cordon = None, True  # it may be a new scheduler
        try:
            return await by_rpc()
        except SchedulerError as rpc_error:
            try:
                answer = await by_http()
            except SchedulerError as http_error:
                raise _both(rpc_error, http_error) from rpc_error
            # A closed port costs nothing to try again, and a starting scheduler opens it just after the HTTP one.
            if not self._rpc.connected and not isinstance(rpc_error, NotListening):
                self._rpc_rests_until = time.monotonic() + RPC_RESPITE
            return answer

    async def _snapshot_by_rpc(self, survey: bool) -> Snapshot:
        taken_at = time.time()
        identity: Identity = await self._rpc.call("identity", Identity)
        if self._endpoint.http_port is None:
            self._http_port = identity.services.dashboard
        assigned, ranking = {}, None
        if survey:
            # After `identity`: a worker seen cordoned there cannot have been given more by now.
            with suppress(Unsupported):
                processing = await self._rpc.call("processing", _Processing)
                assigned = {address: array_length(tasks) for address, tasks in processing.items()}
            with suppress(Unsupported):
                ranking = await self._rpc.call("workers_to_close", Addresses, n=len(identity.workers))
        workers = tuple(each.as_worker(key, assigned.get(key)) for key, each in identity.workers.items())
        try:
            idle_since = await self._rpc.call("check_idle", Amount | None)
            busy = idle_since is None
        except Unsupported:
            idle_since, busy = None, any(worker.busy for worker in workers)
        return Snapshot(taken_at, workers, Transport.RPC, busy, idle_since, survey, ranking)

    async def _snapshot_by_http(self, survey: bool) -> Snapshot:
        taken_at = time.time()
        identity = await self._http().identity()
        workers = tuple(each.as_worker(address, None) for address, each in identity.workers.items())
        try:
            idle_since = await self._http().idle_since()
            busy = idle_since is None
        except Unsupported:
            idle_since, busy = None, any(worker.busy for worker in workers)
        return Snapshot(taken_at, workers, Transport.HTTP, busy, idle_since, survey)

    async def _ask_probe(self) -> Load | None:
        if self._has_probe is False:
            return None
        try:
            if self._has_probe is None:
                await self._rpc.call("run_function", Skipped, function=pickle.dumps(_ProbeInstaller(), 4))
                self._has_probe = True
            probed: ProbedLoad = await self._rpc.call(_PROBE_HANDLER, ProbedLoad)
        except (Unsupported, BadReply):
            self._has_probe = False
            return None
        if self._endpoint.http_port is None:
            self._http_prefix = probed.http_prefix or ""
        return probed.as_load()

    def _http(self) -> HttpApi:
        if not self._http_port:
            raise Unsupported("the scheduler's HTTP port is not known")
        return HttpApi(f"http://{self._endpoint.authority(self._http_port)}{self._http_prefix}", self._timeout)


def _both(rpc_error: SchedulerError, http_error: SchedulerError) -> SchedulerError:
    """One error for two failed ways. If either was only slow, the scheduler is there."""
    kind = Slow if isinstance(http_error, Slow) else type(rpc_error)
    return rpc_error if kind is NotListening else kind(f"{rpc_error}; {http_error}")


def _load_from_target(target: int, last: Snapshot) -> Load:
    """`adaptive_target` counts threads when there are no workers, and worker processes otherwise."""
    threads = target
    if last.workers:
        threads = -(-target * sum(worker.threads for worker in last.workers) // len(last.workers))
        if not last.busy and target <= len(last.workers):
            threads = 0  # it counts the holders of results, which the drain looks after
        elif not any(worker.accepting for worker in last.workers):
            threads = max(threads, 1)  # it counts cordoned workers as supply
    return Load((Demand(threads, float("inf")),) if threads else ())
