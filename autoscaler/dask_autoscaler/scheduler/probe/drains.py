"""What a drain must know of each worker."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

# The preStop hook reads this, to learn whether anyone else is draining its worker.
DRAINS_KEY = "dask-autoscaler-drains"
MOST_EXITS = 500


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
