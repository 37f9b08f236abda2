"""A monitor as the engine's `Scheduler`."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from dask_autoscaler.scheduler.calls import Bulletin, Call, Interest, Reply
from dask_autoscaler.scheduler.monitor import Monitor
from dask_autoscaler.scheduler.snapshot import SchedulerView


@dataclass(frozen=True, eq=False)
class SchedulerPort:
    """One group's access to the monitor that its cluster's groups share. Close it when the group goes."""

    monitor: Monitor
    # Queues a reconcile of the group.
    wake: Callable[[], None]
    # Entered while a reconcile waits for the scheduler, so that other clusters' reconciles can run meanwhile.
    waiting: Callable[[], AbstractContextManager[object]] = nullcontext

    @property
    def view(self) -> SchedulerView:
        return self.monitor.view

    async def fresh_view(self) -> SchedulerView:
        with self.waiting():
            return await self.monitor.fresh_view()

    def want(self, interest: Interest) -> None:
        self.monitor.want(self, interest)

    def start(self, call: Call, on_end: Callable[[Reply], None]) -> None:
        def end(reply: Reply) -> None:
            on_end(reply)
            self.wake()

        self.monitor.start(call, end)

    def publish(self, bulletin: Bulletin | None) -> None:
        """Replaces what the scheduler's clients are told through this port."""
        self.monitor.want((self, "bulletin"), Interest(bulletin=bulletin))

    def close(self) -> None:
        self.want(Interest())
        self.publish(None)
