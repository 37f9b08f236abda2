"""What the controllers have in common."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Generic

import anyio

from dask_autoscaler.kube.api import Api
from dask_autoscaler.kube.cache import Cache
from dask_autoscaler.kube.events import Recorder
from dask_autoscaler.kube.resources import T
from dask_autoscaler.model.clock import Clock
from dask_autoscaler.model.event import Event
from dask_autoscaler.model.objects import Key
from dask_autoscaler.runtime.queue import DONE, Result, WorkQueue
from dask_operator.controllers.shared.status import StatusWriter

# A pod's problem can lapse with no change to the pod, as an old out-of-memory kill does.
PROBLEM_RECHECK = 30.0
# Changes come in bursts, and one run serves for all that arrive within this long.
DEBOUNCE = 0.05


@dataclass(frozen=True)
class Context:
    """What every controller needs, whatever its kind."""

    api: Api
    recorder: Recorder
    clock: Clock
    # Reads back, in one namespace, whatever a failed write may have changed.
    refresh: Callable[[str], Awaitable[None]]


class Controller(ABC, Generic[T]):
    """Runs `reconcile` for each key that is queued, one run for a key at a time. A failure stays with that key."""

    def __init__(self, context: Context, cache: Cache[T]) -> None:
        self.context, self.cache = context, cache
        self.queue = WorkQueue(cache.resource.kind, context.clock)
        self.statuses = StatusWriter(cache, context.recorder, context.clock)
        self._uids: dict[Key, str] = {}

    async def run(self) -> None:
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self.statuses.run)
                await self.queue.run(self._run_key)
        finally:
            for key in self._uids:
                self.forget(key)

    @abstractmethod
    async def reconcile(self, target: T) -> Result:
        """Read the present state and make it right. Raise to be run again with backoff."""

    def forget(self, key: Key) -> None:
        """Drop whatever is remembered of an object that has gone."""

    def notify(self, target: T, event: Event) -> None:
        self.context.recorder.post(self.cache.resource, target, event)

    async def _run_key(self, key: Key) -> Result:
        await self.context.refresh(key.namespace)
        target = self.cache.get(key)
        if key in self._uids and (target is None or target.uid != self._uids[key]):
            del self._uids[key]
            self.forget(key)
        if target is None or self.cache.unreadable(key):  # its last readable spec may not be what the user wants
            return DONE
        self._uids[key] = target.uid
        return await self.reconcile(target)
