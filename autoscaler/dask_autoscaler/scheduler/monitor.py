"""Keeps the latest word from one scheduler, so that no decision has to wait for it."""

import logging
import math
import time
from collections.abc import Callable, Hashable
from contextlib import aclosing
from typing import NoReturn

import anyio

from dask_autoscaler.model.snapshot import Load, Outage, Snapshot
from dask_autoscaler.runtime.metrics import Metrics
from dask_autoscaler.scheduler.client import SchedulerClient
from dask_autoscaler.scheduler.endpoint import Endpoint
from dask_autoscaler.scheduler.errors import NotListening, SchedulerError, Slow

logger = logging.getLogger(__name__)

LOAD_INTERVAL = 0.125
UNATTENDED_LOAD_INTERVAL = 1.0
SNAPSHOT_INTERVAL = 2.0
# Past this many schedulers, each is polled proportionally less often.
SCHEDULERS_AT_FULL_RATE = 16
LONGEST_INTERVAL = 20.0
# A poll is followed by a rest this many times as long, which spares a scheduler that is struggling.
REST_FACTOR = 4


class Monitor:
    def __init__(
        self,
        metrics: Metrics,
        on_change: Callable[[], None],
        on_load: Callable[[], None],
        crowd: Callable[[], int] = lambda: 1,
    ) -> None:
        self.client: SchedulerClient | None = None
        # Before the first poll there is neither a snapshot nor an outage; afterwards, exactly one.
        self.snapshot: Snapshot | None = None
        self.outage: Outage | None = None
        self.heard_at = 0.0
        self.load: Load | None = None
        self.load_failure = ""
        self._metrics, self._on_change, self._on_load, self._crowd = metrics, on_change, on_load, crowd
        self._target_durations: dict[Hashable, float] = {}
        self._waiting: dict[Hashable, Callable[[], None]] = {}
        self._survey_wanted = False
        self._snapshot_due = self._load_due = self._rested_at = 0.0
        self._alarm = anyio.CancelScope()

    @property
    def asking(self) -> bool:
        """Whether the first poll has yet to end, so that nothing is known either way."""
        return self.snapshot is None and self.outage is None

    def want_load(self, asker: Hashable, target_duration: float | None) -> None:
        """Poll the load for `asker` from now on, or with None stop doing so."""
        if target_duration is None:
            self._target_durations.pop(asker, None)
            self.load = self.load if self._target_durations else None
        elif self._target_durations.get(asker) != target_duration:
            self._target_durations[asker] = target_duration
            self._load_due = 0.0
            self._alarm.cancel()

    def refresh(self, asker: Hashable, then: Callable[[], None], within: float, survey: bool = False) -> None:
        """Take a snapshot within so many seconds, and `then` call back whether or not anything changed."""
        self._waiting[asker] = then
        self._survey_wanted |= survey
        due = max(anyio.current_time() + within, self._rested_at)
        if due < self._snapshot_due and not self.outage:
            self._snapshot_due = due
            self._alarm.cancel()

    def lose(self, cause: str, *, slow: bool = False, down: bool = False) -> None:
        before = self.outage
        self.outage = Outage(before.since if before and before.slow == slow else time.time(), cause, slow, down)
        self.snapshot = self.load = None
        if self.outage != before:
            self._on_change()

    async def follow(self, endpoint: Endpoint) -> NoReturn:
        async with aclosing(SchedulerClient(endpoint)) as client:
            self.client, self._snapshot_due = client, 0.0
            failures = 0
            while True:
                try:
                    await self._poll(client)
                    failures = 0
                except SchedulerError as error:
                    self._fail(error)
                    failures += 1
                    await anyio.sleep(min(0.25 * failures, self._spread(SNAPSHOT_INTERVAL)))
                    continue
                due = min(self._snapshot_due, self._load_due if self._target_durations else math.inf)
                with anyio.CancelScope(deadline=due) as self._alarm:
                    await anyio.sleep_forever()

    def _fail(self, error: SchedulerError) -> None:
        self._metrics.scheduler_error(error.kind)
        if self.snapshot:
            logger.warning("lost the scheduler of %s: %s", self._metrics.subject, error)
        self.lose(str(error), slow=isinstance(error, Slow), down=isinstance(error, NotListening))

    async def _poll(self, client: SchedulerClient) -> None:
        if self.snapshot is None or anyio.current_time() >= self._snapshot_due:
            await self._poll_snapshot(client)
        if self.snapshot and self._target_durations and anyio.current_time() >= self._load_due:
            await self._poll_load(client, self.snapshot)

    async def _poll_snapshot(self, client: SchedulerClient) -> None:
        # Requests that arrive during the poll are for the next one.
        waiting, self._waiting = self._waiting, {}
        survey, self._survey_wanted = self._survey_wanted, False
        began, self._snapshot_due = anyio.current_time(), math.inf
        try:
            snapshot = await client.snapshot(survey)
            before, self.snapshot, self.outage, self.heard_at = self.snapshot, snapshot, None, time.time()
            if before is None or _gist(before) != _gist(snapshot):
                self._on_change()
        finally:
            for call_back in waiting.values():
                call_back()
        self._rested_at = _rested_after(began)
        self._snapshot_due = max(min(self._snapshot_due, self._next_tick(SNAPSHOT_INTERVAL)), self._rested_at)

    async def _poll_load(self, client: SchedulerClient, snapshot: Snapshot) -> None:
        began, before = anyio.current_time(), (self.load, self.load_failure)
        try:
            self.load = await client.load(min(self._target_durations.values()), snapshot)
            self.load_failure = ""
        except SchedulerError as error:
            # Only a failed snapshot is an outage: a scheduler that will not size can still retire.
            self._metrics.scheduler_error(error.kind)
            self.load, self.load_failure = None, str(error)
        if (self.load, self.load_failure) != before:
            self._on_load()
        attended = self.load is not None and self.load.clients != 0
        interval = LOAD_INTERVAL if attended else UNATTENDED_LOAD_INTERVAL
        self._load_due = max(self._next_tick(interval), _rested_after(began))

    def _next_tick(self, interval: float) -> float:
        """On a grid that all monitors share: waking together costs half as much CPU."""
        interval = self._spread(interval)
        return (anyio.current_time() // interval + 1) * interval

    def _spread(self, interval: float) -> float:
        return min(interval * math.ceil(max(self._crowd(), 1) / SCHEDULERS_AT_FULL_RATE), LONGEST_INTERVAL)


def _rested_after(began: float) -> float:
    now = anyio.current_time()
    return now + min(REST_FACTOR * (now - began), SNAPSHOT_INTERVAL)


def _gist(snapshot: Snapshot) -> object:
    """What a decision could turn on; the rest changes with every heartbeat."""
    workers = [(each.address, each.status, each.held_bytes, each.running > 0) for each in snapshot.workers]
    return snapshot.transport, snapshot.busy, snapshot.idle_since, workers
