"""Clients that wait for workers and have no task to show for it: `scatter`, joblib and `wait_for_workers`.

The load tells the autoscaler of each. Where a client would give up or count the workers too soon, its call is held
while a pod is on its way. Only the autoscaler knows that, so it says so in each group's `scheduler.load.Outlook`.
"""

from __future__ import annotations

import asyncio
import math
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

import dask
from dask.utils import parse_timedelta
from distributed.core import Status, error_message

from .callers import client_hosts, host_of, is_from_dask
from .clients import MessageRelay
from .contract import JOBLIB_THREADS, LEASE, Advice
from .feature import Feature, wrapping

_POLL = 0.05
_JOBLIB_TASK = "_joblib_probe_task"
# joblib gives up after 10 s, which may end its program, so the advice comes just before.
_JOBLIB_ADVICE_AFTER = 8.0
# From the first worker on: for how long a call waits for more threads, and for the second, without which joblib runs
# everything in the client.
_WAIT_FOR_MORE_THREADS, _WAIT_FOR_SECOND_THREAD = 10.0, 60.0
# From the first worker on: for how long the pods are kept for joblib's second try.
_KEPT_FOR_SECOND_TRY = 300.0
# `wait_for_workers` is known by so many seconds of quick polling, and gets its advice after so many.
_POLLING_SEEN_AFTER, _POLLING_ADVICE_AFTER = 3, 5


class _ThreadsRequest:
    """One client is about to count the cluster's threads, or to broadcast to them."""

    def __init__(self, since: float, advice: Iterable[str] = ()) -> None:
        self.since, self.first_worker_at = since, math.inf
        # What the client has yet to be told, if it comes to that.
        self.advice = set(advice)


class _Polling:
    """One host has been calling `identity` as quickly as `wait_for_workers` does."""

    def __init__(self, since: float) -> None:
        self.since, self.seconds = since, 0
        self.needs_a_pod = self.was_told = False


class WorkerWaits(Feature):
    """Every wait here ends with its client, with the lease of the outlook, or at `holdForClients`."""

    def __init__(self, relay: MessageRelay, on_change: Callable[[], None]) -> None:
        super().__init__(relay.scheduler)
        self._relay, self._clock, self._on_change = relay, relay.clock, on_change
        self._is_started, self._held_scatters = False, 0
        self._threads_requests: dict[str, _ThreadsRequest] = {}
        # By host, since a client's calls take turns among its connections.
        self._identity_calls: Counter[str] = Counter()
        self._pollings: dict[str, _Polling] = {}
        self._polls_counted_at = 0.0
        self._announced = self.read()

    def start(self) -> None:
        self._is_started = True
        self.on_stop.callback(self._stop)
        self.on_stop.enter_context(wrapping(self, "scatter", self._scatter))
        self.on_stop.enter_context(wrapping(self, "ncores_running", self._direct_scatter, needs_comm=True))
        self.on_stop.enter_context(wrapping(self, "ncores", self._count_threads))
        self.on_stop.enter_context(wrapping(self, "identity", self._identity, needs_comm=True))

    def read(self) -> dict[str, Any]:
        """This feature's part of the load."""
        scatters = self._held_scatters
        if not scatters and not self.scheduler.running:  # these began before the probe was there
            scatters = sum(operation == "scatter" for operation in self.scheduler._comms.values())
        return {
            "waiting_scatters": scatters,
            "awaits_threads": bool(self._threads_requests),
            "awaits_worker": any(polling.needs_a_pod for polling in self._pollings.values()),
        }

    def tick(self) -> None:
        if self._threads_requests:
            self._follow_threads_requests()
        if self._clock() >= self._polls_counted_at + 1:
            self._polls_counted_at = self._clock()
            self._follow_pollings()
            self._announce()

    def update_graph(self, scheduler: Any, *, client: str, keys: Iterable[Any], **details: Any) -> None:
        """With no worker, joblib submits one task, waits 10 s for it, and then counts the threads for good."""
        key = next(iter(keys), None)
        if isinstance(key, str) and key.startswith(_JOBLIB_TASK) and self._relay.longest_hold:
            advice = Advice.JOBLIB_TIMEOUT, Advice.JOBLIB_ONE_THREAD
            self._threads_requests[client] = _ThreadsRequest(self._clock(), advice)
            self._announce()
        elif scheduler.running and self._threads_requests.pop(client, None):
            self._announce()  # from now on its tasks speak for it

    def _stop(self) -> None:
        self._is_started = False
        self._threads_requests.clear()
        self._pollings.clear()

    def _announce(self) -> None:
        if (waits := self.read()) != self._announced:
            self._announced = waits
            self._on_change()

    # scatter

    async def _scatter(self, proceed: Callable[[], Awaitable[Any]], arguments: dict[str, Any]) -> Any:
        client, timeout, clients = arguments.get("client"), arguments.get("timeout"), self.scheduler.clients
        is_usual = client in clients and isinstance(timeout, (int, float)) and arguments.get("workers") is None
        if self.scheduler.running or not is_usual:
            return await proceed()
        # This is how joblib sends its `scatter=` argument, just before it counts the threads.
        wants_threads = arguments.get("broadcast") and self._relay.longest_hold
        if wants_threads:
            self._threads_requests[arguments["client"]] = _ThreadsRequest(self._clock())
        if error := await self._await_worker(arguments["timeout"], lambda: client in clients):
            self._threads_requests.pop(arguments["client"], None)
            return error
        if wants_threads:
            await self._await_threads(_WAIT_FOR_MORE_THREADS)
        return await proceed() if client in clients else _timeout_error("the client has left")

    async def _direct_scatter(self, proceed: Callable[[], Awaitable[Any]], arguments: dict[str, Any]) -> Any:
        """The client polls this, and looks at its timeout only between calls. It does not say what that is."""
        if self.scheduler.running or arguments.get("workers") is not None or not self._relay.longest_hold:
            return await proceed()
        default_timeout = parse_timedelta(dask.config.get("distributed.comm.timeouts.connect"))
        return await self._await_worker(default_timeout, lambda: not arguments["comm"].closed()) or await proceed()

    async def _await_worker(self, timeout: float, is_connected: Callable[[], bool]) -> Any:
        """Returns an error reply if no worker has come. That is never before `timeout`: a user may yet add one."""
        began, timeout_at = self._clock(), time.monotonic() + timeout
        self._held_scatters += 1
        try:
            self._announce()
            while self._is_started and not self.scheduler.running:
                if not is_connected():
                    return _timeout_error("the client has left")
                if time.monotonic() > timeout_at and not self._is_worker_coming(began):
                    return _timeout_error(self._why_no_worker(began))
                await asyncio.sleep(_POLL)
            return None
        finally:
            self._held_scatters -= 1
            self._announce()

    def _is_worker_coming(self, waiting_since: float) -> bool:
        relay, waited = self._relay, self._clock() - waiting_since
        if waited >= relay.longest_hold:
            return False
        # The autoscaler has one lease's time to notice the wait, and to say that it has asked for a pod.
        is_about_to_ask = waited < LEASE and any(each["adapts"] and not each["obstacle"] for each in relay.outlooks)
        return relay.is_pod_starting or is_about_to_ask or self._is_worker_registering()

    def _is_worker_registering(self) -> bool:
        """Dask counts such a worker's threads, but leaves it out of a scatter."""
        return any(worker.status == Status.init for worker in self.scheduler.workers.values())

    def _why_no_worker(self, waiting_since: float) -> str:
        relay = self._relay
        if not relay.longest_hold:
            return ""
        if self._clock() >= waiting_since + relay.longest_hold:
            return f"no worker has joined in {relay.longest_hold:g}s, which is the autoscaler's holdForClients"
        causes = [each["obstacle"] for each in relay.outlooks if each["obstacle"]][:3]
        if self.scheduler.workers:
            causes.insert(0, "every worker is paused or leaving")
        elif not relay.is_lease_held and not all(each["obstacle"] for each in relay.outlooks):
            causes.insert(
                0, "dask-autoscaler has stopped calling the scheduler: check that its operator or sidecar is running"
            )
        return "; ".join(causes)

    # joblib

    async def _count_threads(self, proceed: Callable[[], Awaitable[Any]], arguments: dict[str, Any]) -> Any:
        """joblib counts as soon as the first worker has joined. Unlike its wait for that, this call has no timeout."""
        if self._threads_requests and self.scheduler.workers and arguments.get("workers") is None:
            await self._await_threads(_WAIT_FOR_SECOND_THREAD)
            for client in self._threads_requests if self.scheduler.total_nthreads == 1 else ():
                self._advise_once(client, Advice.JOBLIB_ONE_THREAD)
        return await proceed()

    async def _await_threads(self, wait_for_second: float) -> None:
        while threads := self.scheduler.total_nthreads:
            if not (self._is_worker_registering() or (threads < JOBLIB_THREADS and self._may_get_threads())):
                return
            since = max((each.first_worker_at for each in self._threads_requests.values()), default=-math.inf)
            if self._clock() >= since + (wait_for_second if threads == 1 else _WAIT_FOR_MORE_THREADS):
                return
            await asyncio.sleep(_POLL)

    def _may_get_threads(self) -> bool:
        """A quick first pod can join before the autoscaler has said that more are starting."""
        is_recent = any(self._clock() < request.since + LEASE for request in self._threads_requests.values())
        unanswered = (each["adapts"] and not each["knows_of_threads_request"] for each in self._relay.outlooks)
        return self._relay.is_pod_starting or (is_recent and any(unanswered))

    def _follow_threads_requests(self) -> None:
        now = self._clock()
        for client, request in list(self._threads_requests.items()):
            if self.scheduler.workers:
                request.first_worker_at = min(request.first_worker_at, now)
            elif now >= request.since + _JOBLIB_ADVICE_AFTER:
                self._advise_once(client, Advice.JOBLIB_TIMEOUT)
            ends_at = min(request.since + self._relay.longest_hold, request.first_worker_at + _KEPT_FOR_SECOND_TRY)
            if now >= ends_at or client not in self.scheduler.clients:
                del self._threads_requests[client]

    def _advise_once(self, client: str, advice: str) -> None:
        if advice in (untold := self._threads_requests[client].advice):
            untold.remove(advice)
            self._relay.advise(advice, {client})

    # wait_for_workers

    async def _identity(self, proceed: Callable[[], Awaitable[Any]], arguments: dict[str, Any]) -> Any:
        """`wait_for_workers` asks for all the workers, ten times a second. It never says how many it waits for."""
        if arguments.get("n_workers", -1) == -1 and is_from_dask(arguments["comm"]):
            self._identity_calls[host_of(arguments["comm"])] += 1
        return await proceed()

    def _follow_pollings(self) -> None:
        """Once a second."""
        calls, self._identity_calls = self._identity_calls, Counter()
        hosts = client_hosts(self.scheduler) if calls else {}
        # In older versions of Dask every client makes the same call once in 2 s, to keep its `scheduler_info` fresh.
        clients_on = Counter(hosts.values())
        quick = [host for host, number in calls.items() if number > 2 + clients_on[host] / 2]
        self._pollings = {host: self._pollings.get(host) or _Polling(self._clock()) for host in quick}
        for host, polling in self._pollings.items():
            polling.seconds += 1
            if self._clock() >= polling.since + self._relay.longest_hold:
                polling.needs_a_pod = False
            elif polling.seconds >= _POLLING_SEEN_AFTER:
                self._help(polling, {client for client in hosts if hosts[client] == host} or set(hosts))

    def _help(self, polling: _Polling, clients: set[str]) -> None:
        """Only the first pod is started. A loop that merely watches `scheduler_info` would otherwise get them all."""
        workers, is_pod_starting = self.scheduler.workers.values(), self._relay.is_pod_starting
        polling.needs_a_pod |= not (workers or is_pod_starting)
        may_never_end = polling.needs_a_pod or not (is_pod_starting or any(worker.processing for worker in workers))
        if may_never_end and polling.seconds >= _POLLING_ADVICE_AFTER and not polling.was_told:
            polling.was_told = self._relay.advise(Advice.WAIT_FOR_WORKERS, clients)


def _timeout_error(cause: str) -> Any:
    """The reply for which a client raises Dask's own error. Raising it here would put a traceback in the log."""
    message = f"No valid workers found: {cause}" if cause else "No valid workers found"
    return error_message(TimeoutError(message), status="uncaught-error")
