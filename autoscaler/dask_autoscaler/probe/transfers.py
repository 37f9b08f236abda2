"""The replicator's `Cluster` on a real scheduler: how results travel, and the record of those that could not."""

from __future__ import annotations

import asyncio
import itertools
import logging
import math
import time
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, cast

from distributed.core import ConnectionPool

from . import recipient as recipient_module
from .exits import WorkerExit
from .feature import Feature
from .remote import pickled_function, run_through
from .replicator import BATCH_BYTES, BATCH_WAIT, GONE, next_batch
from .spares import doubtful_workers, is_responsive

# In a scheduler the module has no file, so only its loader has its text.
_RECIPIENT_SOURCE: str = cast(Any, recipient_module.__spec__.loader).get_source(recipient_module.__name__)
# For a worker that has no memory limit.
_ASSUMED_LIMIT = 2 * 10**9
_INPUTS_CHECKED = 10
_SMALLEST_BATCH = 10**5
# How long results that did not arrive wait before they are asked for again.
_RETRY_WAIT = 1.0
# How long a worker takes to spill again what it has read back.
_SPILL_WAIT = 0.15
# The share of its memory limit that a worker fetches at once, as in Dask's own transfers.
_INCOMING_SHARE = 0.1
# A result that could not travel is tried again after this long, since a missing module may have been installed.
_FAILURE_LASTS = 300.0
# Once so many workers of one kind could not load a result, it is not offered to the others of that kind.
_TRIES_PER_KIND = 3
# A result is given up once so many workers have died while they fetched it, since loading it may be what kills them.
_MOST_DEATHS = 3


class _Route:
    """What one worker has been asked to fetch from another."""

    job: asyncio.Future[None]

    def __init__(self) -> None:
        # Each of the tasks is in the queue, whose end goes first, or was taken from it for the batch that is in flight.
        self.tasks: set[Any] = set()
        self.queue: list[Any] = []
        self.batch: list[Any] = []
        self.bytes_in_flight = 0


class _TransferFailure:
    """Why a result did not travel, and to whom."""

    def __init__(self, can_be_pickled: bool, error: str) -> None:
        self.can_be_pickled, self.error = can_be_pickled, error
        self.until = time.monotonic() + _FAILURE_LASTS
        self.recipients: set[str] = set()
        self.tries_by_kind: Counter[Any] = Counter()


class DaskCluster(Feature):
    """The half of `replicator.Cluster` that only reads the scheduler, or passes an order on to it."""

    def workers(self) -> Mapping[str, Any]:
        return cast("Mapping[str, Any]", self.scheduler.workers)

    def status(self, worker: Any) -> str:
        return str(worker.status.name) if self.scheduler.workers.get(worker.address) is worker else GONE

    def is_responsive(self, worker: Any) -> bool:
        return is_responsive(self.scheduler, worker)

    def memory_limit(self, worker: Any) -> int:
        return int(worker.memory_limit or _ASSUMED_LIMIT)

    def used_bytes(self, worker: Any) -> int:
        """A worker's memory is known only by heartbeat, so the results that it has got since the last are added."""
        arrived = max(worker.nbytes - worker.metrics.get("managed_bytes", 0), 0)
        return int(worker.metrics.get("memory", 0) + arrived)

    def held_bytes(self, worker: Any) -> int:
        return int(worker.nbytes)

    def results(self, worker: Any) -> Collection[Any]:
        return worker.has_what or ()

    def holders(self, task: Any) -> Collection[Any]:
        return task.who_has or ()

    def is_actor(self, task: Any) -> bool:
        return bool(task.actor)

    def seconds_to_recompute(self, task: Any, measured: float | None = None) -> float:
        if task.run_spec is None or task.has_lost_dependencies:
            return math.inf
        for each in itertools.islice(task.dependencies, _INPUTS_CHECKED):
            if each.run_spec is None and not each.who_wants:  # scattered data that is about to be forgotten
                return math.inf
        return measured or float(max(task.prefix.duration_average, 0))

    def most_bytes_at_once(self, source: Any) -> float:
        """A worker pickles results to send them, or reads them back, and its nanny kills it at 95% of its limit."""
        if not source.memory_limit:
            return BATCH_BYTES
        return float(min(max((0.95 * source.memory_limit - source.memory.process) / 4, _SMALLEST_BATCH), BATCH_BYTES))

    def drop(self, task: Any, holder: Any) -> None:
        if not any(each.processing_on is holder for each in task.waiters or ()):
            self.scheduler.request_remove_replicas(holder.address, [task.key], stimulus_id="dask-autoscaler-backups")

    def doubtful(self) -> set[str]:
        return doubtful_workers(self.scheduler)

    async def wait_until(self, seconds: float, has_happened: Callable[[], bool]) -> bool:
        deadline = time.monotonic() + seconds
        while not has_happened():
            if time.monotonic() >= deadline:
                return False
            await asyncio.sleep(0.01)
        return True

    async def pace(self, source: Any, batch: Sequence[Any]) -> None:
        """Lets the scheduler run between two batches, and the source spill again what it has read back."""
        await asyncio.sleep(_SPILL_WAIT if batch and source.memory.spilled else 0)


class Transfers(DaskCluster):
    """The replicator and Dask's own retirements both copy through `request`.

    A result that is on its way is not asked for again, so a caller may repeat itself as often as it likes.
    """

    def __init__(self, scheduler: Any) -> None:
        super().__init__(scheduler)
        # By recipient, and then by source.
        self._routes: dict[Any, dict[Any, _Route]] = {}
        self._failures: dict[Any, _TransferFailure] = {}
        self._deaths: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._has_warned = False

    def start(self) -> None:
        # A call lasts as long as its source is hung, so it must not take up one of the scheduler's own connections.
        self._pool = ConnectionPool(connection_args=self.scheduler.connection_args)
        self._pool_started = asyncio.ensure_future(self._pool.start())
        self.on_stop.callback(lambda: asyncio.ensure_future(self._pool.close()))
        self.on_stop.callback(self._cancel_routes, lambda worker: True)

    def worker_left(self, record: WorkerExit) -> None:
        worker = record.address
        for recipient in [each for each in self._routes if each.address == worker]:
            self._note_death(recipient)
        self._cancel_routes(lambda each: each.address == worker)
        self._pool.remove(worker)

    def request(self, tasks: Iterable[Any], source: Any, recipient: Any) -> None:
        """Has the recipient fetch the results, in this order. One that is paused does so too, and spills them."""
        routes = self._routes.setdefault(recipient, {})
        if source not in routes:
            routes[source] = _Route()
            routes[source].job = asyncio.ensure_future(self._serve(routes[source], source, recipient))
        route = routes[source]
        new = [task for task in tasks if task not in route.tasks]
        route.tasks.update(new)
        route.queue[:0] = reversed(new)

    def is_under_way(self, task: Any, source: Any, recipient: Any) -> bool:
        route = self._routes.get(recipient, {}).get(source)
        return route is not None and task in route.tasks

    def may_take(self, worker: Any, task: Any) -> bool:
        """False if the result is known not to travel to this worker."""
        failure = self._failures.get(task)
        if failure is None or time.monotonic() > failure.until:
            return True
        is_untried = worker.address not in failure.recipients
        return failure.can_be_pickled and is_untried and failure.tries_by_kind[_kind_of(worker)] < _TRIES_PER_KIND

    def takers(self, task: Any) -> Iterable[Any]:
        """The workers that could be asked for a copy now."""
        able = (each for each in self.scheduler.running if self.may_take(each, task) and each not in task.who_has)
        return (each for each in able if is_responsive(self.scheduler, each))

    def stranded(self) -> dict[Any, list[Any]]:
        """By worker, the results that have failed to travel, and that would be lost with it: nobody is left to try."""
        now, failures = time.monotonic(), self._failures.items()
        self._failures = {task: failure for task, failure in failures if task.who_has and now < failure.until}
        by_holder: dict[Any, list[Any]] = {}
        for task, failure in self._failures.items():
            if not (failure.can_be_pickled and any(self.takers(task))):
                for holder in task.who_has:
                    if not has_other_copy(task, besides=holder):
                        by_holder.setdefault(holder, []).append(task)
        return by_holder

    def untransferable(self) -> dict[str, tuple[int, str, bool, str]]:
        """A `scheduler.snapshot.Untransferable` for each worker that has stranded results."""
        summaries = {}
        for holder, tasks in self.stranded().items():
            # One that a new worker might yet load is named first, since that is a reason to wait.
            named = max(tasks, key=lambda task: self._failures[task].can_be_pickled)
            failure = self._failures[named]
            summaries[holder.address] = len(tasks), str(named.key)[:200], failure.can_be_pickled, failure.error
        return summaries

    async def run_on(self, worker: Any, function: str, *arguments: Any) -> Any:
        """Calls a function of `recipient.py`."""
        await self._pool_started
        return await run_through(self._pool(worker.address), pickled_function(_RECIPIENT_SOURCE, function), *arguments)

    def _note_death(self, recipient: Any) -> None:
        for source, route in self._routes[recipient].items():
            for task in route.batch if is_responsive(self.scheduler, source) else ():
                self._deaths[task] = self._deaths.get(task, 0) + 1
                if self._deaths[task] >= _MOST_DEATHS:
                    failure = self._failure_of(task, True, f"{_MOST_DEATHS} workers died while they fetched it")
                    failure.until, failure.tries_by_kind[_kind_of(recipient)] = math.inf, _TRIES_PER_KIND

    def _failure_of(self, task: Any, can_be_pickled: bool, error: str) -> _TransferFailure:
        """The record that still holds, or else a new one."""
        if task not in self._failures or time.monotonic() > self._failures[task].until:
            self._failures[task] = _TransferFailure(can_be_pickled, error)
        return self._failures[task]

    def _cancel_routes(self, is_affected: Callable[[Any], bool]) -> None:
        for recipient, routes in list(self._routes.items()):
            for source in [each for each in routes if is_affected(each) or is_affected(recipient)]:
                routes.pop(source).job.cancel()
            if not routes:
                del self._routes[recipient]

    async def _serve(self, route: _Route, source: Any, recipient: Any) -> None:
        def is_due(task: Any) -> bool:
            return task in source.has_what and task not in recipient.has_what and self.may_take(recipient, task)

        try:
            while route.queue:
                await self.wait_until(math.inf, lambda: self._has_bandwidth(recipient))
                taken = self._take_batch(route, source)
                route.batch = list(filter(is_due, taken))
                if route.batch:
                    route.bytes_in_flight = sum(task.get_nbytes() for task in route.batch)
                    await self._fetch(route.batch, source, recipient)
                    route.bytes_in_flight = 0
                    await self.wait_until(_RETRY_WAIT, lambda: not any(map(is_due, route.batch)))
                route.tasks.difference_update(taken)
                route.batch = []
                await self.pace(source, taken)
        except Exception as error:
            self._warn(error)
        del self._routes[recipient][source]

    def _take_batch(self, route: _Route, source: Any) -> list[Any]:
        """A result whose recipient has died goes alone, so that a second death casts no doubt on any other."""
        if route.queue[-1] in self._deaths:
            return [route.queue.pop()]
        most_bytes = self.most_bytes_at_once(source)
        return next_batch(route.queue, lambda task: True, most_bytes, can_travel=lambda task: task not in self._deaths)

    def _has_bandwidth(self, recipient: Any) -> bool:
        """A source that is hung sends nothing, so it holds up no other."""
        routes = self._routes[recipient].items()
        incoming = sum(route.bytes_in_flight for source, route in routes if is_responsive(self.scheduler, source))
        return incoming < _INCOMING_SHARE * self.memory_limit(recipient)

    async def _fetch(self, batch: list[Any], source: Any, recipient: Any) -> None:
        tasks = {task.key: task for task in batch}
        try:
            failures = await self.run_on(recipient, "fetch_copies", source.address, list(tasks))
        except OSError:
            return
        except Exception as error:  # the worker blocks `run`, or its release of Dask has changed what we rely on
            self._warn(error)
            await self._fetch_as_dask_does(batch, source, recipient)
            return
        for key, can_be_pickled, error_text in failures:
            failure = self._failure_of(tasks[key], can_be_pickled, error_text)
            failure.recipients.add(recipient.address)
            failure.tries_by_kind[_kind_of(recipient)] += 1

    async def _fetch_as_dask_does(self, batch: list[Any], source: Any, recipient: Any) -> None:
        who_has = {task.key: [source.address] for task in batch}
        if recipient not in self.scheduler.running:  # a paused worker fetches nothing by itself
            await self.scheduler.gather_on_worker(recipient.address, who_has)
            return
        order = {"op": "acquire-replicas", "who_has": who_has, "nbytes": {task.key: task.nbytes for task in batch}}
        self.scheduler.worker_send(recipient.address, {**order, "stimulus_id": f"dask-autoscaler-copy-{time.time()}"})
        await self.wait_until(BATCH_WAIT, lambda: all(task in recipient.has_what or not task.who_has for task in batch))

    def _warn(self, error: Exception) -> None:
        if not self._has_warned:
            self._has_warned = True
            message = "dask-autoscaler could not copy results in its own way, and falls back on Dask's: %r"
            logging.getLogger("distributed.scheduler").warning(message, error)


def _kind_of(worker: Any) -> tuple[str, frozenset[str]]:
    """The workers of one group have one image, and so can load the same results. Their names begin with the group's."""
    return str(worker.name).rpartition("-worker-")[0], frozenset(worker.resources or ())


def has_other_copy(task: Any, besides: Any) -> bool:
    """Whether a worker that is not being retired holds the result."""
    return any(each is not besides and each.status.name in ("running", "paused") for each in task.who_has)
