"""What the controllers have in common."""

import math
from abc import ABC, abstractmethod
from typing import Generic

import anyio

from dask_autoscaler.kube.cache import Cache
from dask_autoscaler.kube.resources import T
from dask_autoscaler.model.event import Event
from dask_autoscaler.model.objects import Key
from dask_autoscaler.runtime.queue import WorkQueue
from dask_operator.controllers.shared.status import StatusWriter
from dask_operator.controllers.world import World

# A pod's problem can lapse with no change to the pod, as an old out-of-memory kill does.
PROBLEM_RECHECK = 30.0


class Controller(ABC, Generic[T]):
    def __init__(self, world: World, cache: Cache[T], queue: WorkQueue) -> None:
        self.world, self.cache, self.queue = world, cache, queue
        self.statuses = StatusWriter(cache, world.recorder)
        self._uids: dict[Key, str] = {}

    async def run(self) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self.statuses.run)
            await self.queue.run(self._run_key)

    @abstractmethod
    async def reconcile(self, target: T) -> float:
        """Make things right. Returns the time at which to run again though nothing changes, or infinity."""

    @abstractmethod
    def forget(self, key: Key) -> None:
        """Drop whatever is remembered of an object that has gone."""

    def notify(self, target: T, event: Event) -> None:
        self.world.recorder.post(self.cache.resource, target, event)

    async def _run_key(self, key: Key) -> float:
        for cache in self.world.caches:
            await cache.refresh(key.namespace)
        target = self.cache.get(key)
        if key in self._uids and (target is None or target.uid != self._uids[key]):
            del self._uids[key]
            self.forget(key)
        if target is None:
            return math.inf
        self._uids[key] = target.uid
        return await self.reconcile(target)
