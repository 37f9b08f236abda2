"""Keeps one scheduler's latest snapshot and load, and owns every task that talks to that scheduler."""

import logging
import math
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, aclosing, nullcontext
from dataclasses import dataclass
from typing import NoReturn

import anyio
from anyio.abc import TaskGroup
from msgspec.structs import replace

from dask_autoscaler.clock import Clock
from dask_autoscaler.runtime.metrics import SCHEDULER_ERRORS, Series
from dask_autoscaler.runtime.queue import Alarm
from dask_autoscaler.scheduler.calls import Call, MessageSet, ProbeConfig, Reply
from dask_autoscaler.scheduler.client import SchedulerClient
from dask_autoscaler.scheduler.load import Load
from dask_autoscaler.scheduler.snapshot import LONG_TASK, Outage, SchedulerView, Snapshot
from dask_autoscaler.scheduler.transport import Endpoint, NotListening, SchedulerError, Slow

logger = logging.getLogger(__name__)

# How often the probe reports the load when tasks have only progressed.
PROGRESS_INTERVAL = 0.5
LONGEST_PROGRESS_INTERVAL = 4.0
# How often the load is polled where there is no probe.
LOAD_POLL_INTERVAL = 0.125
# The least time between two long polls, however quickly a scheduler answers them.
LEAST_LOAD_INTERVAL = 0.02
SNAPSHOT_INTERVAL = 2.0
# The snapshot interval while workers are expected to join.
ARRIVAL_INTERVAL = 0.25
# Past this many schedulers, each is polled proportionally less often.
SCHEDULERS_AT_FULL_RATE = 16
LONGEST_INTERVAL = 20.0
# Each poll is followed by a pause this many times as long as it took, which spares an overloaded scheduler.
PAUSE_FACTOR = 4
RESTART_DELAY = 5.0


class Monitor:
    """Polls a scheduler, and replaces `view` with what it learns.

    It calls `on_change` when the snapshot's summary or the outage has changed, and `on_load` when the load has.
    """

    def __init__(
        self,
        metrics: Series,
        clock: Clock,
        on_change: Callable[[], None],
        on_load: Callable[[], None],
        count_schedulers: Callable[[], int] = lambda: 1,
    ) -> None:
        self.view = SchedulerView()
        # Unlike the view's, this outlasts an outage.
        self.last_snapshot: Snapshot | None = None
        self._metrics, self._clock, self._count_schedulers = metrics, clock, count_schedulers
        self._on_change, self._on_load = on_change, on_load
        self._session: tuple[SchedulerClient, TaskGroup] | None = None
        self._config, self._counting_clients_for = ProbeConfig(), set[Hashable]()
        self._message_sets: dict[Hashable, MessageSet] = {}
        # The callbacks that wait for the next snapshot, and whether any of them needs a detailed one.
        self._waiting: dict[Hashable, Callable[[], None]] = {}
        self._detail_wanted = False
        # Cancelled when the load is dropped from the view: a long poll would wait for a change before refilling it.
        self._load_wait = anyio.CancelScope()
        self._snapshot_alarm, self._load_alarm = Alarm(), Alarm()

    def configure(self, config: ProbeConfig) -> None:
        before, wanted_load, self._config = self._config, self._wants_load, config
        self._start_or_stop_load(wanted_load)
        if config.load and not before.load:  # a poll that is under way was made for less
            self._load_wait.cancel()
        if config.urgent != before.urgent:
            self._snapshot_alarm.ring_within(0)
        if config.arrivals_until > max(before.arrivals_until, self._clock()):
            self._snapshot_alarm.ring_within(ARRIVAL_INTERVAL)

    def count_clients(self, asker: Hashable, is_wanted: bool) -> None:
        """Only the load tells how many clients there are, so this follows it even where no group does."""
        wanted_load, askers = self._wants_load, self._counting_clients_for
        self._counting_clients_for = askers | {asker} if is_wanted else askers - {asker}
        self._start_or_stop_load(wanted_load)

    def publish(self, publisher: Hashable, message_set: MessageSet | None) -> None:
        """Replaces what `publisher` tells the scheduler's clients."""
        before = self._message_sets.pop(publisher, None)
        if message_set:
            self._message_sets[publisher] = message_set
        if _urgent(message_set) != _urgent(before):
            self._snapshot_alarm.ring_within(0)

    def refresh(self, asker: Hashable, then: Callable[[], None], within: float) -> None:
        """Take a snapshot within so many seconds, and `then` call back whether or not anything changed."""
        self._waiting[asker] = then
        self._snapshot_alarm.ring_within(within)

    async def fresh_view(self) -> SchedulerView:
        """Waits for a detailed snapshot that was begun after this call. In an outage, returns at once."""
        if self.view.snapshot:
            answered, self._detail_wanted = anyio.Event(), True
            self.refresh(answered, answered.set, within=0)
            await answered.wait()
        return self.view

    def start(self, call: Call, on_end: Callable[[Reply], None]) -> None:
        """`on_end` is called exactly once, whatever becomes of the call or the scheduler."""
        if self._session:
            client, tasks = self._session
            tasks.start_soon(self._call, client, call, on_end)
        else:
            on_end(Reply(call))

    def lose(self, cause: str, *, slow: bool = False, down: bool = False) -> None:
        """Records an outage, and wakes whoever waits for a snapshot."""
        before = self.view.outage
        outage = Outage(before.since if before and before.slow == slow else self._clock(), cause, slow, down)
        self.view = SchedulerView(outage=outage)
        self._load_wait.cancel()
        for call_back in self._take_waiting():
            call_back()
        if outage != before:
            self._on_change()

    async def follow(self, endpoint: Endpoint) -> NoReturn:
        """Polls until cancelled, which also ends the calls in flight. Any exception becomes an outage."""
        while True:
            try:
                await self._run_session(endpoint)
            except Exception as error:  # whatever one tenant's scheduler provokes must not stop the rest
                logger.exception("monitoring the scheduler of %s failed", self._metrics.subject)
                self.lose(f"monitoring the scheduler failed: {error!r}")
                await anyio.sleep(RESTART_DELAY)

    async def _run_session(self, endpoint: Endpoint) -> None:
        async with aclosing(SchedulerClient(endpoint, self._clock)) as client, anyio.create_task_group() as tasks:
            session = self._session = (client, tasks)
            try:
                tasks.start_soon(self._follow_load, client)
                await self._poll_snapshots(client)
            finally:
                if self._session is session:
                    self._session = None

    async def _call(self, client: SchedulerClient, call: Call, on_end: Callable[[Reply], None]) -> None:
        reply = Reply(call)
        try:
            reply = await client.make(call)
        except SchedulerError as error:
            self._count_error(error)
            reply = Reply(call, error="" if isinstance(error, Slow) else str(error))
        finally:
            on_end(reply)

    async def _poll_snapshots(self, client: SchedulerClient) -> NoReturn:
        failures = 0
        while True:
            began = anyio.current_time()
            try:
                await self._take_snapshot(client)
            except SchedulerError:
                failures += 1
                await anyio.sleep(min(0.25 * failures, self._scaled(SNAPSHOT_INTERVAL)))
                continue
            failures = 0
            expecting = self._clock() < self._config.arrivals_until
            self._snapshot_alarm.ring_within(ARRIVAL_INTERVAL if expecting else self._until_tick(SNAPSHOT_INTERVAL))
            await self._snapshot_alarm.wait(at_least=_pause_after(began))

    async def _take_snapshot(self, client: SchedulerClient) -> None:
        # Requests that arrive during the poll are for the next one.
        waiting, detailed, self._detail_wanted = self._take_waiting(), self._detail_wanted, False
        try:
            # Only a detailed snapshot renews our claim on evicted workers, and their reconcile may be stuck in a write.
            in_detail = detailed or bool(self._config.draining) or _may_have_long_task(self.view.snapshot)
            message_sets = sorted(self._message_sets.values(), key=lambda message_set: message_set.speaker)
            snapshot = await client.snapshot(in_detail, self._config, tuple(message_sets))
            before = self.view.snapshot
            snapshot = self.last_snapshot = snapshot.following(before)
            self.view = replace(self.view, snapshot=snapshot, outage=None)
            if before is None:
                self._load_alarm.ring_within(0)
            if before is None or before.summary != snapshot.summary:
                self._on_change()
        except SchedulerError as error:
            self._count_error(error)
            if self.view.snapshot:
                logger.warning("lost the scheduler of %s: %s", self._metrics.subject, error)
            self.lose(str(error), slow=isinstance(error, Slow), down=isinstance(error, NotListening))
            raise
        except BaseException:
            self._waiting |= dict(enumerate(waiting))  # for `lose` or the next session to answer
            self._detail_wanted, waiting = self._detail_wanted or detailed, []
            raise
        finally:
            for call_back in waiting:
                call_back()

    async def _follow_load(self, client: SchedulerClient) -> NoReturn:
        while True:
            began = anyio.current_time()
            if self.view.snapshot and self._wants_load:
                load = None
                with anyio.CancelScope() as self._load_wait:
                    load = await self._take_load(client)
                if self._load_wait.cancel_called or (load and not load.without_probe):
                    await anyio.sleep_until(began + LEAST_LOAD_INTERVAL)
                    continue
                interval = LOAD_POLL_INTERVAL if load and self._needs_load else SNAPSHOT_INTERVAL
                self._load_alarm.ring_within(self._until_tick(interval))
            await self._load_alarm.wait(at_least=_pause_after(began))

    async def _take_load(self, client: SchedulerClient) -> Load | None:
        load, failure, worker_changes = None, "", client.worker_changes
        try:
            interval = min(self._scaled(PROGRESS_INTERVAL) if self._needs_load else math.inf, LONGEST_PROGRESS_INTERVAL)
            load = await client.load(self._config, interval, lambda: self.view)
        except SchedulerError as error:
            # This is no outage: a scheduler that cannot report its load may still be able to retire workers.
            self._count_error(error)
            failure = str(error)
        if failure or client.worker_changes != worker_changes:
            self._snapshot_alarm.ring_within(0)
        is_still_wanted = self.view.snapshot and self._wants_load
        if is_still_wanted and (load, failure) != (self.view.load, self.view.load_failure):
            self.view = replace(self.view, load=load, load_failure=failure)
            self._on_load()
        return load

    @property
    def _needs_load(self) -> bool:
        return self._config.load or bool(self._counting_clients_for)

    @property
    def _wants_load(self) -> bool:
        """The long poll also tells at once that a worker has gone, however seldom snapshots are taken."""
        return self._needs_load or self._config.awaits_deaths

    def _start_or_stop_load(self, was_wanted: bool) -> None:
        if self._wants_load != was_wanted:
            self._load_alarm.ring_within(0)
        if was_wanted and not self._wants_load:
            self.view = replace(self.view, load=None, load_failure="")
            self._load_wait.cancel()

    def _take_waiting(self) -> list[Callable[[], None]]:
        waiting, self._waiting = self._waiting, {}
        return list(waiting.values())

    def _count_error(self, error: SchedulerError) -> None:
        self._metrics.of(SCHEDULER_ERRORS, error.kind).inc()

    def _until_tick(self, interval: float) -> float:
        """The time to the next multiple of the interval. Monitors that wake together use half as much CPU."""
        interval = self._scaled(interval)
        return interval - anyio.current_time() % interval

    def _scaled(self, interval: float) -> float:
        return min(interval * math.ceil(max(self._count_schedulers(), 1) / SCHEDULERS_AT_FULL_RATE), LONGEST_INTERVAL)


@dataclass(frozen=True, eq=False)
class SchedulerPort:
    """One object's access to its cluster's monitor: the `Scheduler` of a reconcile."""

    monitor: Monitor
    # Queues a reconcile of the object.
    wake: Callable[[], None]
    # Entered while a reconcile waits for the scheduler, so that other clusters' reconciles can run meanwhile.
    waiting: Callable[[], AbstractContextManager[object]] = nullcontext

    @property
    def view(self) -> SchedulerView:
        return self.monitor.view

    async def fresh_view(self) -> SchedulerView:
        with self.waiting():
            return await self.monitor.fresh_view()

    def configure(self, config: ProbeConfig) -> None:
        self.monitor.configure(config)

    def start(self, call: Call, on_end: Callable[[Reply], None]) -> None:
        def end(reply: Reply) -> None:
            on_end(reply)
            self.wake()

        self.monitor.start(call, end)

    def publish(self, message_set: MessageSet | None) -> None:
        """Replaces what the scheduler's clients are told through this port."""
        self.monitor.publish(self, message_set)


def _urgent(message_set: MessageSet | None) -> object:
    """The parts whose change should reach the probe at once. An obstacle's wording may change with every pod."""
    topics = [notice.topic for notice in message_set.notices] if message_set else []
    outlook = message_set and message_set.outlook
    return topics, outlook and (outlook.is_starting, outlook.adapts, outlook.knows_of_threads_request, outlook.hold)


def _may_have_long_task(snapshot: Snapshot | None) -> bool:
    """Only a detailed snapshot tells one long task from many short ones."""
    return snapshot is not None and any(worker.busy_for >= LONG_TASK / 2 for worker in snapshot.workers)


def _pause_after(began: float) -> float:
    return min(PAUSE_FACTOR * (anyio.current_time() - began), SNAPSHOT_INTERVAL)
