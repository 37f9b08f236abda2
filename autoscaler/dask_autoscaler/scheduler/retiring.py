"""Cordons and retires workers, after copying their results to the recipients that the engine chose."""

from collections.abc import Callable, Sequence
from contextlib import aclosing
from typing import Any

import anyio
import msgspec
from msgspec.structs import replace

from dask_autoscaler.scheduler.calls import Action, Call, Reply
from dask_autoscaler.scheduler.probing import Probe
from dask_autoscaler.scheduler.replies import MOST_WORKERS, Addresses, Retired
from dask_autoscaler.scheduler.snapshot import Transport
from dask_autoscaler.scheduler.transport import (
    BadReply,
    Endpoint,
    HttpApi,
    Rpc,
    SchedulerError,
    Unsupported,
    either_failed,
)

COPY_INTERVAL = 0.5
COPY_ATTEMPTS = 3
# The scheduler carries on when we hang up, and asking again is safe.
CALL_TIMEOUT = 300.0
# How long a drain waits for the backups on its workers to be made again elsewhere, without a deadline and with one.
BACKUP_WAIT, HURRIED_BACKUP_WAIT = 120.0, 10.0


class Retirement:
    """One call to the scheduler, on connections of its own."""

    def __init__(
        self, call: Call, endpoint: Endpoint, http: Callable[[], HttpApi], timeout: float, has_backups: bool
    ) -> None:
        self._call, self._endpoint, self._http, self._timeout = call, endpoint, http, timeout
        is_gentle = call.action in (Action.CORDON, Action.RETIRE)
        self._abandoned = call.abandoned if is_gentle else ()
        self._backup_wait = 0.0
        if is_gentle and has_backups:
            is_hurried = any(pod.cause and pod.cause.has_deadline for pod in call.pods)
            self._backup_wait = HURRIED_BACKUP_WAIT if is_hurried else BACKUP_WAIT
        self._copy_error = ""

    async def run(self) -> Reply:
        async with aclosing(Rpc(self._endpoint, CALL_TIMEOUT)) as rpc:
            if self._call.recipients or self._backup_wait or self._abandoned:
                await self._copy_first(rpc)
            protected = await self._now_protected() if self._call.action is Action.CORDON else frozenset()
            addresses = [each for each in self._call.addresses if each not in protected]
            if protected and not addresses:
                reply = Reply(self._call, frozenset())
            else:
                reply = await self._call_while_copying(addresses, Probe(rpc))
        return replace(reply, protected=protected, copy_error=self._copy_error)

    async def _copy_first(self, rpc: Rpc) -> None:
        """If every attempt fails, the call goes ahead: Dask's own choice of recipients is the next best thing."""
        for attempt in range(COPY_ATTEMPTS):
            await anyio.sleep(COPY_INTERVAL if attempt else 0)
            probe = Probe(rpc)  # a new one, since one that has failed backs off for longer than a drain can wait
            await self._copy(probe, abandoned=self._abandoned, backup_wait=self._backup_wait)
            if not self._copy_error:
                break

    async def _copy(self, probe: Probe, **options: object) -> None:
        call = self._call
        workers = {"sources": call.addresses, "recipients": call.recipients, "silent": call.silent}
        try:
            await probe.call("copy", bool, self._backup_wait, **workers, **options)
            self._copy_error = ""
        except SchedulerError as error:
            # With no probe there are no backups to replace either, so only a copy that was asked for is missed.
            self._copy_error = str(error) if call.recipients else ""

    async def _now_protected(self) -> frozenset[str]:
        """A shuffle may have begun since the plan, during a slow write or a long copy. A cordon would stall it."""
        try:
            unprotected = set(await self._rpc_call("workers_to_close", Addresses, n=MOST_WORKERS))
        except Unsupported:
            return frozenset()
        pods = (pod for pod in self._call.pods if not unprotected.issuperset(pod.addresses))
        return frozenset(address for pod in pods for address in pod.addresses)

    async def _call_while_copying(self, addresses: Sequence[str], probe: Probe) -> Reply:
        """Copying goes on during the call, since running tasks give new results and recipients may pause."""

        async def keep_copying() -> None:
            while self._call.recipients:
                await anyio.sleep(COPY_INTERVAL)
                await self._copy(probe)

        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(keep_copying)
                reply = await self._make_call(addresses)
                tasks.cancel_scope.cancel()
        except* SchedulerError as errors:
            raise errors.exceptions[0] from None
        return reply

    async def _make_call(self, addresses: Sequence[str]) -> Reply:
        match self._call.action:
            case Action.CORDON:
                return await self._cordon(addresses)
            case Action.RETIRE:
                return await self._retire(addresses)
            case Action.CHOOSE:
                return await self._retire_by_http(self._call.count)
            case Action.FORCE_RETIRE:
                return await self._force_retire(addresses)

    async def _cordon(self, addresses: Sequence[str]) -> Reply:
        try:
            return await self._retire_by_rpc(addresses, close_workers=False, remove=False)
        except (Unsupported, BadReply) as error:
            return Reply(self._call, cordon_error=str(error))

    async def _retire(self, addresses: Sequence[str]) -> Reply:
        try:
            return await self._retire_by_http(addresses)
        except SchedulerError as http_error:
            try:
                # Without `close_workers`, an older nanny starts the worker again.
                return await self._retire_by_rpc(addresses, close_workers=True, remove=True)
            except SchedulerError as rpc_error:
                raise either_failed(rpc_error, http_error) from rpc_error

    async def _force_retire(self, addresses: Sequence[str]) -> Reply:
        async with aclosing(Rpc(self._endpoint, self._timeout)) as rpc:
            for address in addresses:
                await rpc.call("unregister", msgspec.Raw, address=address, stimulus_id="drain-timeout")
        return Reply(self._call, frozenset(addresses))

    async def _retire_by_http(self, choice: Sequence[str] | int) -> Reply:
        http = self._http()
        await http.require_api()
        try:
            retired = await http.retire(choice, CALL_TIMEOUT)
        except Unsupported:
            # A scheduler of early 2024 retires a worker that has just completed a task, and then replies with an error.
            retired = frozenset(self._call.addresses).difference(worker.address for worker in await http.workers())
            if not retired:
                raise
        return Reply(self._call, retired, Transport.HTTP)

    async def _retire_by_rpc(self, addresses: Sequence[str], **options: bool) -> Reply:
        retired = await self._rpc_call("retire_workers", Retired, workers=addresses, **options)
        return Reply(self._call, frozenset(retired))

    async def _rpc_call(self, operation: str, shape: Any, **arguments: object) -> Any:
        async with aclosing(Rpc(self._endpoint, CALL_TIMEOUT)) as rpc:
            return await rpc.call(operation, shape, **arguments)
