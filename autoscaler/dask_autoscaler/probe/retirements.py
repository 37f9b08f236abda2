"""Keeps Dask's own `retire_workers` from hanging on a result that cannot travel, whoever has called it."""

from __future__ import annotations

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from .feature import Feature, wrapping_method
from .spares import is_responsive, is_retiring
from .transfers import Transfers, has_other_copy

# For how long the retirement that `abandon` is meant for may take to begin.
_ABANDONMENT_LASTS = 10.0
_RETIREMENT_STIMULUS = "dask-autoscaler-retirement"


class Retirements(Feature):
    """Dask still chooses the recipients, but the copies are ours, so we learn of those that cannot be made.

    Once all else has been copied, the retirement is refused, as it is for an actor, and the worker runs again.
    """

    def __init__(self, scheduler: Any, transfers: Transfers) -> None:
        super().__init__(scheduler)
        self._transfers = transfers
        self._abandoned_until: dict[str, float] = {}
        self._repairs: set[asyncio.Future[None]] = set()

    def start(self) -> None:
        self.on_stop.enter_context(wrapping_method(self, self.scheduler, "request_acquire_replicas", self._acquire))
        self.on_stop.callback(lambda: [repair.cancel() for repair in self._repairs])

    def abandon(self, addresses: Sequence[str]) -> None:
        """The retirement of these workers that is about to begin succeeds without the results that cannot travel."""
        self._abandoned_until.update(dict.fromkeys(addresses, time.monotonic() + _ABANDONMENT_LASTS))

    def tick(self) -> None:
        for address, until in list(self._abandoned_until.items()):
            if time.monotonic() > until and not _retirement_policies(self.scheduler, address):
                del self._abandoned_until[address]
        if len(self.scheduler.running) < len(self.scheduler.workers):
            for worker, stranded in self._transfers.stranded().items():
                if is_retiring(worker):
                    self._end_retirement(worker, set(stranded))

    def _acquire(self, proceed: Callable[..., None], addr: str, keys: Iterable[Any], **options: Any) -> None:
        chosen, unrelated = self.scheduler.workers[addr], []
        batches = defaultdict(list)
        for task in map(self.scheduler.tasks.__getitem__, keys):
            if not any(map(is_retiring, task.who_has)):
                unrelated.append(task.key)
            elif recipient := self._recipient_for(task, chosen):
                batches[max(task.who_has, key=partial(is_responsive, self.scheduler)), recipient].append(task)
        for (source, recipient), batch in batches.items():
            self._transfers.request(batch, source, recipient)
        if unrelated:
            proceed(addr, unrelated, **options)

    def _recipient_for(self, task: Any, chosen: Any) -> Any:
        """Dask would choose the same worker for ever, even one that cannot load the result."""
        if self._transfers.may_take(chosen, task):
            return chosen
        return min(self._transfers.takers(task), key=lambda each: each.nbytes, default=None)

    def _end_retirement(self, worker: Any, stranded: set[Any]) -> None:
        """A worker that was cordoned before it had such a result has no policy, and so no copying to wait for."""
        policies = _retirement_policies(self.scheduler, worker.address)
        others = (task for task in worker.has_what if task not in stranded and not task.actor)
        if policies and not all(has_other_copy(task, besides=worker) for task in others):
            return
        # While the worker took no tasks, those that need its results went to workers that cannot get them.
        waiters = {waiter for task in stranded for waiter in task.waiters or ()}
        misplaced = [each for each in waiters if each.processing_on not in (None, worker)]
        if worker.address not in self._abandoned_until:
            _end_policies(policies, refused=True)
            self._start_repairs(misplaced, worker)
            self._uncordon(worker)
            self.scheduler.transitions({each.key: "released" for each in misplaced}, _RETIREMENT_STIMULUS)
        elif policies:
            _end_policies(policies, refused=False)
            self._start_repairs(misplaced, worker)
            self.abandon([worker.address])  # so that it stays cordoned in the moment that Dask takes to remove it

    def _uncordon(self, worker: Any) -> None:
        """The scheduler's own record changes at once, so that the next task can go to the worker."""
        order = {"op": "worker-status-change", "status": "running", "stimulus_id": _RETIREMENT_STIMULUS}
        self.scheduler.worker_send(worker.address, order)
        self.scheduler.handle_worker_status_change("running", worker, _RETIREMENT_STIMULUS)

    def _start_repairs(self, misplaced: Iterable[Any], source: Any) -> None:
        for worker in {task.processing_on for task in misplaced}:
            repair = asyncio.ensure_future(self._repair(worker, source))
            self._repairs.add(repair)
            repair.add_done_callback(self._repairs.discard)

    async def _repair(self, worker: Any, source: Any) -> None:
        """Dask never tries again the inputs that failed in one transfer with a result that cannot travel."""
        with suppress(Exception):  # the worker has gone, or does not take `run`
            failed = await self._transfers.run_on(worker, "reset_transfers", source.address)
            for task in filter(None, map(self.scheduler.tasks.get, failed)):
                if task.who_has:
                    holder = min(task.who_has, key=is_retiring)
                    self._transfers.request([task], holder, worker)


def _end_policies(policies: Iterable[Any], refused: bool) -> None:
    """`retire_workers` waits for each worker's policy to leave its manager, and then reads `no_recipients`."""
    for policy in policies:
        policy.no_recipients = refused
        policy.manager.policies.remove(policy)


def _retirement_policies(scheduler: Any, address: str) -> list[Any]:
    """Where the Active Memory Manager is off, a retirement runs one of its own, which shows only as a callback."""
    callbacks = scheduler.periodic_callbacks.items()
    managers = [each.callback.__self__ for name, each in callbacks if name.startswith("amm-")]
    policies = (policy for manager in managers for policy in manager.policies)
    return [each for each in policies if type(each).__name__ == "RetireWorker" and each.address == address]
