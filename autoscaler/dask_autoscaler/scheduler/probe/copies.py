"""Copies the results of leaving workers to recipients of our choosing."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence, Set
from functools import partial
from typing import Any

_BATCH_BYTES = 100_000_000
_BATCH_KEYS = 1000
# How long the next batch waits for the last.
_BATCH_WAIT = 10.0
# How long paused recipients get to spill and resume.
_RESUME_WAIT = 3.0


async def copy_results(
    scheduler: Any, sources: Sequence[str], recipients: Sequence[str], silent: Sequence[str]
) -> None:
    """Copy whatever only `sources` and `silent` workers hold, each batch to the emptiest of `recipients`.

    `retire_workers` would send it to the emptiest worker of all, be that hung or about to leave as well.
    """
    unsafe = {*sources, *silent}
    _drop_spares_from(scheduler, unsafe, recipients)

    def is_safe_on(worker: Any) -> bool:
        return worker.address not in unsafe and (worker in scheduler.running or worker.address in recipients)

    def is_at_risk(task: Any) -> bool:
        return bool(task.who_has) and not task.actor and not any(map(is_safe_on, task.who_has))

    def able() -> list[Any]:
        return [scheduler.workers[each] for each in recipients if each in scheduler.workers]

    stays_paused = False
    for source in [scheduler.workers[each] for each in sources if each in scheduler.workers]:
        remaining = list(source.has_what)
        while remaining and able():
            if not stays_paused and any(map(is_at_risk, remaining[-_BATCH_KEYS:])):
                stays_paused = not await _within(_RESUME_WAIT, lambda: not scheduler.running.isdisjoint(able()))
            recipient = min(able(), key=lambda each: (each not in scheduler.running, each.nbytes), default=None)
            batch = _next_batch(remaining, is_at_risk)
            if recipient is None or not batch:
                await asyncio.sleep(0)
            elif recipient in scheduler.running:
                stays_paused = False
                remaining += await _have_fetched(scheduler, batch, source, recipient, is_at_risk)
            else:
                # A paused worker fetches nothing by itself, but spills what it is given.
                await scheduler.gather_on_worker(recipient.address, {task.key: [source.address] for task in batch})


def _next_batch(remaining: list[Any], is_at_risk: Callable[[Any], bool]) -> list[Any]:
    batch, size = [], 0
    for _ in range(_BATCH_KEYS):
        if remaining and size < _BATCH_BYTES and is_at_risk(task := remaining.pop()):
            batch.append(task)
            size += task.get_nbytes()
    return batch


async def _have_fetched(
    scheduler: Any, batch: list[Any], source: Any, recipient: Any, is_at_risk: Callable[[Any], bool]
) -> list[Any]:
    """Returns the tasks that need another recipient, if this one pauses or leaves.

    `gather_on_worker` goes round the worker's own transfers, and if one of the same key fails, the copy goes with it.
    `request_acquire_replicas` would offer every holder as a source, a hung one too.
    """
    order = {
        "op": "acquire-replicas",
        "who_has": {task.key: [source.address] for task in batch},
        "nbytes": {task.key: task.nbytes for task in batch},
        "stimulus_id": f"dask-autoscaler-copy-{time.time()}",
    }
    scheduler.worker_send(recipient.address, order)
    await _within(_BATCH_WAIT, lambda: recipient not in scheduler.running or not any(map(is_at_risk, batch)))
    return [] if recipient in scheduler.running else batch


async def _within(seconds: float, has_happened: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + seconds
    while not has_happened():
        if time.monotonic() > deadline:
            return False
        await asyncio.sleep(0.01)
    return True


def _drop_spares_from(scheduler: Any, unsafe: Set[str], recipients: Sequence[str]) -> None:
    """The Active Memory Manager drops a spare copy from a paused worker or the fullest, which is often the recipient.

    That undoes our work; and a copy made again before the worker has read the order is counted, and then dropped.
    """
    marked = vars(scheduler).setdefault("dask_autoscaler_unsafe", set())
    marked.update(unsafe)
    marked.intersection_update(scheduler.workers.keys() - recipients)

    def run(policy: Any) -> Iterator[Any]:
        for drop in type(policy).run(policy):
            holders = {each for each in drop.ts.who_has if each.address in marked}
            yield drop._replace(candidates=holders) if holders else drop

    for policy in getattr(scheduler.extensions.get("amm"), "policies", ()):
        if type(policy).__name__ == "ReduceReplicas":
            policy.run = partial(run, policy)
