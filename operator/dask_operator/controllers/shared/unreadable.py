"""Says on an object that it cannot be read, and lets it be deleted."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NoReturn

import anyio
from msgspec.structs import replace

from dask_autoscaler.kube.api import UnreadableError
from dask_autoscaler.kube.cache import Cache
from dask_autoscaler.kube.decoding import Unreadable
from dask_autoscaler.kube.events import Recorder
from dask_autoscaler.model.clock import Clock
from dask_autoscaler.model.event import Event
from dask_autoscaler.model.objects import Condition, Key, Object, find_condition, instant
from dask_autoscaler.runtime.queue import DONE, Result, WorkQueue
from dask_operator.controllers.shared.children import set_finalizer
from dask_operator.controllers.shared.conditions import condition
from dask_operator.resources.common import API_VERSION

REASON = "Unreadable"
# A corrected object's own controller has this long to write its status. A finished job's never does.
CLEARING_DELAY = 2.0


async def report_unreadable(caches: Sequence[Cache[Any]], recorder: Recorder, clock: Clock) -> None:
    async with anyio.create_task_group() as tasks:
        for cache in caches:
            tasks.start_soon(_Reporter(cache, recorder, clock).run)


class _Reporter:
    """The one writer of an unreadable object's status: the cache turns away the writes of its controller."""

    def __init__(self, cache: Cache[Any], recorder: Recorder, clock: Clock) -> None:
        self._cache, self._recorder, self._clock = cache, recorder, clock
        self._is_ours = cache.resource.api_version == API_VERSION
        self._queue = WorkQueue(f"unreadable {cache.resource.kind}", clock, at_once=1)

    async def run(self) -> NoReturn:
        self._cache.listen_to_unreadable(lambda found: self._queue.add(found.key))
        if self._is_ours:
            self._cache.listen(self._on_readable)
            for found in self._cache:
                self._on_readable(found)
        await self._queue.run(self._reconcile)

    def _on_readable(self, found: Object) -> None:
        if _report_on(found):
            self._queue.add(found.key, CLEARING_DELAY)

    async def _reconcile(self, key: Key) -> Result:
        await self._cache.refresh(key.namespace)
        with suppress(UnreadableError):  # the write was made, and its reply is as unreadable as the object
            if unreadable := self._cache.unreadable(key):
                await self._report(unreadable)
            elif self._is_ours and (corrected := self._cache.get(key)) and _report_on(corrected):
                await self._set_accepted(corrected, ())
        return DONE

    async def _report(self, found: Unreadable) -> None:
        if self._is_ours and found.deleting:
            await set_finalizer(self._cache, found, False)
            return
        message = f"it cannot be read, so no change to it takes effect: {found.cause}; correct that, or delete it"
        wanted = replace(condition("Accepted", False, REASON, message), observed_generation=found.metadata.generation)
        standing = _report_on(found)
        if standing is None or standing.message != wanted.message:
            self._recorder.post(self._cache.resource, found, Event(REASON, message, warning=True))
        since = standing.last_transition_time if standing else instant(self._clock())
        wanted = replace(wanted, last_transition_time=since)
        if self._is_ours and wanted != standing:
            await self._set_accepted(found, (wanted,))

    async def _set_accepted(self, found: Object, accepted: tuple[Condition, ...]) -> None:
        """The rest of the status stays: a job that lost its record would run again."""
        conditions = (*accepted, *(each for each in _conditions_of(found) if each.type != "Accepted"))
        has_status = getattr(found, "status", None) is not None
        change = {"/status/conditions": conditions} if has_status else {"/status": {"conditions": conditions}}
        guard = {"/metadata/resourceVersion": found.metadata.resource_version}
        await self._cache.replace(found, guard | change, subresource="status")


def _conditions_of(found: Object) -> tuple[Condition, ...]:
    status = getattr(found, "status", None)
    return status.conditions if status else ()


def _report_on(found: Object) -> Condition | None:
    accepted = find_condition(_conditions_of(found), "Accepted")
    return accepted if accepted and accepted.reason == REASON else None
