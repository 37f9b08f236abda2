"""What a drain needs from the probe: the workers' exact state, and the copies that come before a cordon."""

from __future__ import annotations

import itertools
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from .contract import MOST_HOLDER_SETS
from .copying import BackupKeeper, Evacuations
from .exits import WorkerExits
from .feature import Feature, wrapping
from .replicator import Replicator
from .retirements import Retirements
from .shuffles import SHUFFLE_HANDLER
from .spares import restore_memory_policies
from .transfers import Transfers

# The preStop hook reads this, to learn whether anyone else is draining its worker.
DRAINS_KEY = "dask-autoscaler-drains"
_MOST_REPLICATED_TASKS = 2000
_MOST_REPLICAS = 20_000


class Drains(Feature):
    """What this leaves on the scheduler is shared by all versions, so a drain outlasts a change of probe."""

    def __init__(
        self,
        replicator: Replicator,
        transfers: Transfers,
        evacuations: Evacuations,
        backups: BackupKeeper,
        retirements: Retirements,
        exits: WorkerExits,
    ) -> None:
        super().__init__(transfers.scheduler)
        self._replicator, self._transfers, self._evacuations = replicator, transfers, evacuations
        self._backups, self._retirements, self._exits = backups, retirements, exits
        self._restarts = 0

    def start(self) -> None:
        for handler in self.scheduler.handlers.keys() & {"restart", "restart_workers"}:
            self.on_stop.enter_context(wrapping(self, handler, self._restart))

    def describe_workers(self, draining: Sequence[str], located: Sequence[str]) -> dict[str, Any]:
        """Also claims the `draining` workers. Unlike Dask's `processing`, it costs no more with more tasks."""
        workers, metadata = self.scheduler.workers, self.scheduler.task_metadata
        if draining or DRAINS_KEY in metadata:
            claims = metadata.get(DRAINS_KEY, {}) | dict.fromkeys(draining, time.time())
            metadata[DRAINS_KEY] = {address: claims[address] for address in claims if address in workers}
        return {
            "workers": {
                address: [len(ws.processing), len(ws.has_what), ws.nbytes, max(ws.executing.values(), default=0)]
                for address, ws in workers.items()
            },
            "located": located,
            "replicated": _replicated_results(self.scheduler, self._backups.original_holders),
            "exits": self._exits.losses(),
            "untransferable": self._transfers.untransferable(),
            "restarting": self._restarts > 0,
            "shuffles_avoid_cordons": hasattr(self.scheduler.handlers.get(SHUFFLE_HANDLER), "__wrapped__"),
        }

    async def copy(
        self,
        sources: Sequence[str],
        recipients: Sequence[str],
        silent: Sequence[str] = (),
        abandoned: Sequence[str] = (),
        backup_wait: float = 0,
    ) -> bool:
        """Makes the sources ready for a cordon or a retirement. With no `recipients`, Dask will choose them.

        It waits `backup_wait` seconds at most for their backups to be made again elsewhere. Those that are `abandoned`
        may then be retired without the results that cannot travel.
        """
        if recipients:
            for address in sources:
                await self._evacuations.first_pass(address)
            await self._replicator.drain(sources, recipients, silent)
        if backup_wait:
            await self._backups.replace_copies_on([each for each in sources if each not in abandoned], backup_wait)
        self._retirements.abandon(abandoned)
        return True

    async def _restart(self, proceed: Callable[[], Awaitable[Any]], arguments: dict[str, Any]) -> Any:
        self._restarts += 1
        try:
            return await proceed()
        finally:
            self._restarts -= 1


def forget_drains(scheduler: Any) -> None:
    """For the last probe that leaves the scheduler."""
    scheduler.task_metadata.pop(DRAINS_KEY, None)
    restore_memory_policies(scheduler)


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
