"""The handlers that a drain uses."""

from __future__ import annotations

import itertools
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from dask_autoscaler.probe.backups import Backups
from dask_autoscaler.probe.contract import MOST_EXITS, MOST_HOLDER_SETS
from dask_autoscaler.probe.copies import copy_results
from dask_autoscaler.probe.evacuation import Evacuation
from dask_autoscaler.probe.exposure import Exposure
from dask_autoscaler.probe.feature import Feature, wrapping
from dask_autoscaler.probe.retirements import Retirements
from dask_autoscaler.probe.shuffles import SHUFFLE_HANDLER
from dask_autoscaler.probe.spares import restore_memory_policies
from dask_autoscaler.probe.transfers import Transfers

# The preStop hook reads this, to learn whether anyone else is draining its worker.
DRAINS_KEY = "dask-autoscaler-drains"
_MOST_REPLICATED_TASKS = 2000
_MOST_REPLICAS = 20_000


class Drains(Feature):
    """What these handlers leave on the scheduler is shared by all versions, so a drain outlasts a change of probe."""

    handlers = ("workers", "copy", "prepare")

    def __init__(
        self,
        exposure: Exposure,
        transfers: Transfers,
        evacuation: Evacuation,
        backups: Backups,
        retirements: Retirements,
    ) -> None:
        super().__init__(transfers.scheduler)
        self._exposure, self._transfers, self._evacuation = exposure, transfers, evacuation
        self._backups, self._retirements = backups, retirements
        self._restarts = 0

    def start(self) -> None:
        for handler in self.scheduler.handlers.keys() & {"restart", "restart_workers"}:
            self.on_stop.enter_context(wrapping(self, handler, self._restart))

    def workers(self, draining: Sequence[str]) -> dict[str, Any]:
        """Unlike the standard `processing` handler, this costs no more when there are more tasks."""
        workers, metadata = self.scheduler.workers, self.scheduler.task_metadata
        if draining or DRAINS_KEY in metadata:
            claims = metadata.get(DRAINS_KEY, {}) | dict.fromkeys(draining, time.time())
            metadata[DRAINS_KEY] = {address: claims[address] for address in claims if address in workers}
        return {
            "workers": {
                address: [len(ws.processing), len(ws.has_what), ws.nbytes, max(ws.executing.values(), default=0)]
                for address, ws in workers.items()
            },
            "replicated": _replicated_results(self.scheduler, self._backups.original_holders),
            "exits": _exits(self.scheduler, self._exposure.saved),
            "untransferable": self._transfers.untransferable(),
            "restarting": self._restarts > 0,
            "shuffles_avoid_cordons": hasattr(self.scheduler.handlers.get(SHUFFLE_HANDLER), "__wrapped__"),
        }

    async def copy(self, sources: Sequence[str], recipients: Sequence[str], silent: Sequence[str]) -> bool:
        for address in sources:
            await self._evacuation.first_pass(address)
        await copy_results(self._transfers, sources, recipients, silent)
        return True

    async def prepare(self, workers: Sequence[str], abandoned: Sequence[str], seconds: float) -> bool:
        """Comes just before a cordon or a retirement, and waits so many seconds at most for new backups."""
        await self._backups.replace_copies_on([each for each in workers if each not in abandoned], seconds)
        self._retirements.abandon(abandoned)
        return True

    async def _restart(self, proceed: Callable[[], Awaitable[Any]], arguments: dict[str, Any]) -> Any:
        self._restarts += 1
        try:
            return await proceed()
        finally:
            self._restarts -= 1


def copying_parts(scheduler: Any, exposure: Exposure) -> list[Feature]:
    transfers = Transfers(scheduler)
    evacuation, backups = Evacuation(scheduler, exposure, transfers), Backups(scheduler, exposure, transfers)
    retirements = Retirements(scheduler, transfers)
    return [transfers, evacuation, backups, retirements, Drains(exposure, transfers, evacuation, backups, retirements)]


def forget_drains(scheduler: Any) -> None:
    """For the last probe that leaves the scheduler."""
    scheduler.task_metadata.pop(DRAINS_KEY, None)
    restore_memory_policies(scheduler)


def _exits(scheduler: Any, saved: dict[str, int]) -> dict[str, tuple[int, int, int]]:
    """How many tasks and results went with each worker that left. Schedulers of early 2024 do not log that."""
    return {
        event["worker"]: (
            len(event["processing-tasks"]),
            len(event["lost-computed-tasks"] | event["lost-scattered-tasks"]),
            saved.get(event["worker"], 0),
        )
        for _, event in scheduler.get_events("all")[-MOST_EXITS:]
        if isinstance(event, dict) and "lost-scattered-tasks" in event
    }


def _replicated_results(scheduler: Any, holders_of: Callable[[Any], set[Any]]) -> list[tuple[list[str], int, int]]:
    """(holders, results, bytes) for each set of workers that hold the same results, the most bytes first.

    This is a bounded sample. The reader takes a result that is left out for an only copy, which is the safe mistake.
    """
    sizes: dict[frozenset[str], list[int]] = {}
    replicas = 0
    for task in itertools.islice(scheduler.replicated_tasks, _MOST_REPLICATED_TASKS):
        replicas += len(task.who_has)
        if replicas > _MOST_REPLICAS:
            break
        if len(holders := holders_of(task)) > 1:
            sizes.setdefault(frozenset(worker.address for worker in holders), []).append(task.get_nbytes())
    largest = sorted(sizes, key=lambda holders: sum(sizes[holders]), reverse=True)[:MOST_HOLDER_SETS]
    return [(sorted(holders), len(sizes[holders]), sum(sizes[holders])) for holders in largest]
