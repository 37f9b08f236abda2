"""What a drain must know of each worker, and a way to choose who takes their results."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence
from typing import Any

# The preStop hook reads this, to learn whether anyone else is draining its worker.
DRAINS_KEY = "dask-autoscaler-drains"
MOST_EXITS = 500
_BATCH_BYTES = 100_000_000
_BATCH_KEYS = 1000


def describe_workers(scheduler: Any, draining: Sequence[str]) -> dict[str, Any]:
    """Its cost does not grow with the tasks, as that of the standard `processing` handler does."""
    if draining or DRAINS_KEY in scheduler.task_metadata:
        claims = scheduler.task_metadata.get(DRAINS_KEY, {}) | dict.fromkeys(draining, time.time())
        scheduler.task_metadata[DRAINS_KEY] = {each: claims[each] for each in claims if each in scheduler.workers}
    return {
        "workers": {
            address: [
                len(worker.processing),
                len(worker.has_what),
                worker.nbytes,
                max(worker.executing.values(), default=0),
            ]
            for address, worker in scheduler.workers.items()
        },
        # Schedulers of early 2024 do not log what was lost.
        "exits": {
            event["worker"]: [
                len(event["processing-tasks"]),
                len(event["lost-computed-tasks"] | event["lost-scattered-tasks"]),
            ]
            for _, event in scheduler.get_events("all")[-MOST_EXITS:]
            if isinstance(event, dict) and "lost-scattered-tasks" in event
        },
    }


async def copy_results(
    scheduler: Any, sources: Sequence[str], recipients: Sequence[str], silent: Sequence[str]
) -> None:
    """Copy whatever only `sources` and `silent` workers hold, each batch to the emptiest of `recipients`.

    `retire_workers` would send it to the emptiest worker of all, be that hung or about to leave as well.
    """
    unsafe = {*sources, *silent}

    def is_at_risk(task: Any) -> bool:
        return not task.actor and all(each.address in unsafe or each not in scheduler.running for each in task.who_has)

    async def copy_from(source: Any) -> None:
        remaining = list(source.has_what)
        while remaining and (able := [scheduler.workers[each] for each in recipients if each in scheduler.workers]):
            batch, size = {}, 0
            for _ in range(_BATCH_KEYS):
                if remaining and size < _BATCH_BYTES and (task := remaining.pop()).who_has and is_at_risk(task):
                    batch[task.key], size = [source.address], size + task.get_nbytes()
            recipient = min(able, key=lambda each: (each not in scheduler.running, each.nbytes))
            await (scheduler.gather_on_worker(recipient.address, batch) if batch else asyncio.sleep(0))

    for address in sources:
        if address in scheduler.workers:
            await copy_from(scheduler.workers[address])
