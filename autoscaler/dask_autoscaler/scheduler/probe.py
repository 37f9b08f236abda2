"""Runs inside the scheduler: a read-only handler that says what the waiting work needs.

`adaptive_target` ignores resources, and no cheap handler counts clients. This file is sent as source text,
so it may use only the standard library, and only what Python 3.9 has.
"""

from __future__ import annotations

import itertools
import time
from typing import Any

UNMEASURED_TASK_SECONDS = 0.5
QUEUE_SAMPLE = 100
MOST_DEMANDS = 100
# A report is reused for this many times as long as it took, which caps our share of the scheduler at 2%.
REUSE_FACTOR = 50


def install(scheduler: Any, handler_name: str) -> None:
    prefix = _http_prefix(scheduler)
    report: dict[str, Any] = {}
    stale_at = 0.0

    def handler() -> dict[str, Any]:
        nonlocal report, stale_at
        began = time.monotonic()
        if began >= stale_at:
            report = {**_measure(scheduler), "http_prefix": prefix}
            stale_at = began + REUSE_FACTOR * (time.monotonic() - began)
        return report

    scheduler.handlers[handler_name] = handler


def _measure(scheduler: Any) -> dict[str, Any]:
    totals: dict[tuple[tuple[str, float], ...], list[float]] = {}

    def add(task: Any, weight: float = 1) -> None:
        needs = {} if task.loose_restrictions else task.resource_restrictions or {}
        total = totals.setdefault(tuple(sorted(needs.items())), [0, 0])
        total[0] += weight
        total[1] += weight * _expected_seconds(task.prefix)

    sample = list(itertools.islice(scheduler.queued, QUEUE_SAMPLE))
    for task in sample:
        add(task, len(scheduler.queued) / len(sample))
    stranded = 0
    for task in scheduler.unrunnable:
        if _is_pinned(task):
            stranded += 1
        else:
            add(task)
    for worker in scheduler.workers.values():
        for task in worker.processing:
            if task not in worker.long_running and not _is_pinned(task):
                add(task)
    return {
        "demands": [
            {"tasks": round(tasks), "seconds": seconds, "resources": {str(k): float(v) for k, v in needs}}
            for needs, (tasks, seconds) in itertools.islice(totals.items(), MOST_DEMANDS)
        ],
        "clients": sum(not name.startswith("Client-worker-") for name in scheduler.client_comms),
        "busy": [address for address, worker in scheduler.workers.items() if worker.processing],
        "stranded": stranded,
    }


def _is_pinned(task: Any) -> bool:
    return bool(task.worker_restrictions or task.host_restrictions) and not task.loose_restrictions


def _expected_seconds(prefix: Any) -> float:
    """The scheduler's own estimate: the average so far, or else twice the longest that one has been running."""
    if prefix.duration_average >= 0:
        return float(prefix.duration_average)
    return max(2 * float(prefix.max_exec_time), UNMEASURED_TASK_SECONDS)


def _http_prefix(scheduler: Any) -> str | None:
    for rule in scheduler.http_application.wildcard_router.rules:
        prefix, found, _ = rule.matcher.regex.pattern.partition("/api/v1")
        if found:
            return str(prefix)
    return None
