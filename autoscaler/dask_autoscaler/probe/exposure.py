"""Which workers may go without warning or are about to, and what has been copied from them."""

from __future__ import annotations

import time
import weakref
from collections import defaultdict
from typing import Any, NamedTuple

from dask_autoscaler.probe.spares import is_responsive

# What the autoscaler says of a worker holds for this long, unless it is said again.
EXPOSURE_LASTS = 30.0
# For a worker that has no memory limit.
_ASSUMED_LIMIT = 2 * 10**9
_MOST_REMEMBERED = 500


class Site(NamedTuple):
    """Where a preemptible worker runs."""

    pod: str
    node: str
    until: float


class Exposure:
    """Shared by the parts that copy. Workers are known by address. One that is not listed may be of either kind."""

    def __init__(self, scheduler: Any) -> None:
        self.leaving_until: dict[str, float] = {}
        self.sites: dict[str, Site] = {}
        self.steady_until: dict[str, float] = {}
        self.copied_from: dict[str, weakref.WeakSet[Any]] = defaultdict(weakref.WeakSet)
        # For the latest workers that have gone: how many of the results that were copied from each outlived it.
        self.saved: dict[str, int] = {}
        self._scheduler = scheduler

    def is_leaving(self, worker: Any) -> bool:
        return time.monotonic() < self.leaving_until.get(worker.address, 0)

    def is_steady(self, worker: Any) -> bool:
        return time.monotonic() < self.steady_until.get(worker.address, 0)

    def will_stay(self, worker: Any) -> bool:
        is_there = self._scheduler.workers.get(worker.address) is worker and worker.status.name in ("running", "paused")
        return is_there and not self.is_leaving(worker)

    def recipients(self) -> list[Any]:
        running = self._scheduler.running
        return [each for each in running if not self.is_leaving(each) and is_responsive(self._scheduler, each)]

    def note_departure(self, address: str) -> None:
        self.leaving_until.pop(address, None)
        self.sites.pop(address, None)
        self.steady_until.pop(address, None)
        if copied := self.copied_from.pop(address, None):
            saved = [*self.saved.items(), (address, sum(bool(task.who_has) for task in copied))]
            self.saved = dict(saved[-_MOST_REMEMBERED:])


def memory_limit_of(worker: Any) -> int:
    return int(worker.memory_limit or _ASSUMED_LIMIT)


def headroom_below(share: float, worker: Any) -> float:
    """A worker's memory is known only by heartbeat, so the results that it has got since the last are added."""
    arrived = max(worker.nbytes - worker.metrics.get("managed_bytes", 0), 0)
    return float(share * memory_limit_of(worker) - worker.metrics.get("memory", 0) - arrived)
