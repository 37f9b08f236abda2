"""What a drain must know of each worker, at a cost that does not grow with its tasks."""

from __future__ import annotations

from typing import Any


def count_tasks(scheduler: Any) -> dict[str, int]:
    """The standard `processing` handler lists every task."""
    return {address: len(worker.processing) for address, worker in scheduler.workers.items()}
