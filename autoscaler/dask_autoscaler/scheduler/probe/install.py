"""Adds the handlers. Nothing is counted or held until the load or the meter is first asked for."""

from __future__ import annotations

from typing import Any

from dask_autoscaler.scheduler.probe.copies import copy_results
from dask_autoscaler.scheduler.probe.drains import describe_workers
from dask_autoscaler.scheduler.probe.load import LoadWatch


def install(scheduler: Any, name: str) -> None:
    """Installing again repairs the handlers, and keeps the counts."""
    watches = vars(scheduler).setdefault("dask_autoscaler_watches", {})

    def watch() -> LoadWatch:
        found: LoadWatch = watches.get(name) or watches.setdefault(name, LoadWatch(scheduler, name))
        return found

    async def load(**arguments: Any) -> dict[str, Any]:
        return await watch().load(**arguments)

    async def copy(**arguments: Any) -> bool:
        await copy_results(scheduler, **arguments)
        return True

    scheduler.handlers[f"{name}_load"] = load
    scheduler.handlers[f"{name}_workers"] = lambda draining: describe_workers(scheduler, draining)
    scheduler.handlers[f"{name}_meter"] = lambda seen: watch().meter(seen)
    scheduler.handlers[f"{name}_copy"] = copy
