"""Cordons and retirements in flight. They can take minutes, so they run beside the passes that start them."""

import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from anyio.abc import TaskGroup

from dask_autoscaler.model.drain import Cause
from dask_autoscaler.model.snapshot import Outage
from dask_autoscaler.model.worker_pod import Member
from dask_autoscaler.retirement.progress import Progress
from dask_autoscaler.runtime.metrics import Metrics
from dask_autoscaler.scheduler.client import SchedulerClient
from dask_autoscaler.scheduler.errors import SchedulerError, Slow

# The scheduler carries on when we hang up, and asking again is safe.
PATIENCE = 300.0
RETRY_INTERVAL = 2.0
# A failure says nothing of the present once this long has passed without another.
FAILURE_LIFETIME = 10.0

Call = Callable[[], Awaitable[frozenset[str] | None]]


class Calls:
    def __init__(self, tasks: TaskGroup, metrics: Metrics, on_end: Callable[[], None]) -> None:
        self.progress: dict[str, Progress] = {}
        self.last_ended = 0.0
        self._outage: Outage | None = None
        self._failed_at = 0.0
        self._tasks, self._metrics, self._on_end = tasks, metrics, on_end

    def outage(self, now: float) -> Outage | None:
        """Set while these calls keep failing, even if the scheduler answers everything else."""
        return self._outage if now < self._failed_at + FAILURE_LIFETIME else None

    def may_retry(self, now: float) -> bool:
        return now >= self._failed_at + RETRY_INTERVAL

    def cordon(self, client: SchedulerClient, members: Sequence[Member]) -> None:
        self._start(members, None, lambda: client.cordon(_addresses(members), PATIENCE), None)

    def retire(self, client: SchedulerClient, members: Sequence[Member]) -> None:
        self._start(members, None, lambda: client.retire(_addresses(members), PATIENCE), client)

    def delegate(self, client: SchedulerClient, pool: Sequence[Member], count: int, cause: Cause) -> None:
        """Have the scheduler retire `count` workers from `pool`, which must be all that it has."""
        self._start(pool, cause, lambda: client.retire(count, PATIENCE), client)

    def expel(self, client: SchedulerClient, members: Sequence[Member]) -> None:
        async def best_effort() -> None:
            with suppress(SchedulerError):  # the pods go at the end of their grace period in any case
                await client.expel(_addresses(members))

        self._tasks.start_soon(best_effort)

    def _start(
        self, members: Sequence[Member], delegated: Cause | None, call: Call, retiring: SchedulerClient | None
    ) -> None:
        now = time.time()
        for member in members:
            before = self.progress.get(member.uid, Progress())
            self.progress[member.uid] = replace(before, calling=True, called_at=now, as_called=member, cause=delegated)
        self._tasks.start_soon(self._run, members, call, retiring)

    async def _run(self, members: Sequence[Member], call: Call, retiring: SchedulerClient | None) -> None:
        accepted = None
        try:
            accepted = await call()
            self._outage = None
        except SchedulerError as error:
            self._fail(error)
        self.last_ended = time.time()
        for member in members:
            if before := self.progress.get(member.uid):
                self.progress[member.uid] = self._after(replace(before, calling=False), member, accepted, retiring)
        self._on_end()

    def _after(
        self, progress: Progress, member: Member, accepted: frozenset[str] | None, retiring: SchedulerClient | None
    ) -> Progress:
        if accepted is None or (progress.cause and accepted and accepted.isdisjoint(member.addresses)):
            return progress
        if not accepted.issuperset(member.addresses):
            # Or already gone, which looks the same; the next survey tells.
            return replace(progress, refusals=progress.refusals + 1, refused_at=self.last_ended)
        return replace(progress, retired_by=retiring.retirement_transport if retiring else None)

    def _fail(self, error: SchedulerError) -> None:
        self._metrics.scheduler_error(error.kind)
        now = time.time()
        before = self.outage(now)
        self._outage = None if isinstance(error, Slow) else Outage(before.since if before else now, str(error))
        self._failed_at = now


def _addresses(members: Sequence[Member]) -> list[str]:
    return [address for member in members for address in member.addresses]
