"""A worker's start, from when it registers until it gets its first tasks.

Dask lists a worker as running, and assigns it tasks, while it is still setting up plugins. Its heartbeats begin only
afterwards. One that cannot load a plugin hangs while it closes, and would keep those tasks until `worker-ttl`.
"""

from __future__ import annotations

import asyncio
import re
from typing import Any

from .feature import Feature

# The stimulus with which a worker that failed to start is removed.
FAILED_START = "failure-to-start"
_DASKS_OWN_PLUGINS = {"shuffle"}


def user_plugins(scheduler: Any) -> dict[str, int]:
    """The worker plugins that users have registered, the newest first, each with a hash of its pickle."""
    plugins = reversed(scheduler.worker_plugins.items())
    return {str(name): hash(bytes(plugin)) for name, plugin in plugins if name not in _DASKS_OWN_PLUGINS}


def start_error(closing_event: dict[str, Any]) -> str:
    """The class of the exception that kept a closing worker from starting, or nothing if it did start."""
    found = re.match(FAILED_START + r"-<class '([\w.]{1,200})", str(closing_event.get("reason")))
    return found[1] if found else ""


class Starts(Feature):
    """Reports the workers that are setting up, removes those that fail to, and offers the rest what Dask overlooks."""

    def __init__(self, scheduler: Any) -> None:
        super().__init__(scheduler)
        # By address: the `last_seen` that registering gave each worker.
        self._registered_at: dict[str, float] = {}
        self._removals: set[asyncio.Future[None]] = set()

    def setting_up(self) -> dict[str, float]:
        """The workers that have sent no heartbeat yet, each with its `last_seen`."""
        workers, known = self.scheduler.workers, self._registered_at.items()
        self._registered_at = {each: at for each, at in known if each in workers and workers[each].last_seen == at}
        return dict(self._registered_at)

    def add_worker(self, scheduler: Any, worker: str) -> None:
        if scheduler.worker_plugins.keys() - _DASKS_OWN_PLUGINS:
            self._registered_at[worker] = scheduler.workers[worker].last_seen

    def log_event(self, topic: Any, msg: Any) -> None:
        action = msg.get("action") if isinstance(msg, dict) else None
        if action == "worker-status-change" and msg["status"] == "running" and self.scheduler.unrunnable:
            asyncio.get_running_loop().call_soon(self.attempt, self._place_loosely_restricted_tasks)
        elif action == "closing-worker" and start_error(msg):
            removal = asyncio.ensure_future(self._remove(topic))
            self._removals.add(removal)
            removal.add_done_callback(self._removals.discard)

    def _place_loosely_restricted_tasks(self) -> None:
        """A task with `allow_other_workers=True` that found no worker at all would wait for the one that it prefers."""
        waiting = (task for task in self.scheduler.unrunnable if task.loose_restrictions)
        last_first = sorted(waiting, key=lambda task: task.priority, reverse=True)
        self.scheduler.transitions({task.key: "processing" for task in last_first}, "dask-autoscaler-worker-started")

    async def _remove(self, address: str) -> None:
        """Retiring the worker, unlike dropping it, holds nothing against the tasks that it was given."""
        try:
            await self.scheduler.retire_workers(workers=[address], remove=True, stimulus_id=FAILED_START)
        except Exception as error:
            self.fail(error)
