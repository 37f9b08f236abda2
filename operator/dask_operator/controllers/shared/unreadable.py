"""Reports objects that cannot be decoded, and removes our finalizer from them when they are deleted."""

from contextlib import suppress
from typing import Any, NoReturn

from msgspec.structs import replace

from dask_autoscaler.events import warning_of
from dask_autoscaler.kube.api import UnreadableError
from dask_autoscaler.kube.cache import Cache
from dask_autoscaler.kube.decoding import Unreadable
from dask_autoscaler.kube.objects import Condition, Key, Object, find_condition, instant
from dask_autoscaler.problems import Problem
from dask_autoscaler.runtime.queue import DONE, Result, WorkQueue
from dask_operator.controllers.shared.base import Context
from dask_operator.controllers.shared.children import set_finalizer
from dask_operator.controllers.shared.conditions import condition
from dask_operator.resources.common import API_VERSION

REASON = "Unreadable"
# Once an object is corrected, its controller normally rewrites the status. A finished job's status is never rewritten,
# so after this delay the condition is cleared here.
CLEARING_DELAY = 2.0


class UnreadableReporter:
    """The only writer of an unreadable object's status, since the cache refuses its controller's writes."""

    def __init__(self, context: Context, cache: Cache[Any]) -> None:
        self._context, self._cache = context, cache
        self._is_custom_resource = cache.resource.api_version == API_VERSION
        self._queue = WorkQueue(f"unreadable {cache.resource.kind}", context.clock, at_once=1)

    async def run(self) -> NoReturn:
        self._cache.listen_to_unreadable(lambda found: self._queue.add(found.key))
        if self._is_custom_resource:
            self._cache.listen(self._on_readable)
            for found in self._cache:
                self._on_readable(found)
        await self._queue.run(self._reconcile)

    def _on_readable(self, found: Object) -> None:
        if _unreadable_condition(found):
            self._queue.add(found.key, CLEARING_DELAY)

    async def _reconcile(self, key: Key) -> Result:
        await self._cache.refresh(key.namespace)
        with suppress(UnreadableError):  # the write succeeded; only the object in its reply cannot be decoded
            if unreadable := self._cache.unreadable(key):
                await self._report(unreadable)
            elif self._is_custom_resource and (corrected := self._cache.get(key)) and _unreadable_condition(corrected):
                await self._set_accepted(corrected, ())
        return DONE

    async def _report(self, found: Unreadable) -> None:
        if self._is_custom_resource and found.deleting:
            await set_finalizer(self._cache, found, False)
            return
        message = f"this object cannot be read, so edits have no effect: {found.cause}; correct or delete the object"
        wanted = replace(condition("Accepted", False, REASON, message), observed_generation=found.metadata.generation)
        current = _unreadable_condition(found)
        if current is None or current.message != wanted.message:
            self._context.recorder.post(self._cache.resource, found, warning_of(Problem(REASON, message)))
        since = current.last_transition_time if current else instant(self._context.clock())
        wanted = replace(wanted, last_transition_time=since)
        if self._is_custom_resource and wanted != current:
            await self._set_accepted(found, (wanted,))

    async def _set_accepted(self, found: Object, accepted: tuple[Condition, ...]) -> None:
        """Leaves the rest of the status alone, because a job that lost its status would run again."""
        conditions = (*accepted, *(other for other in _conditions_of(found) if other.type != "Accepted"))
        has_status = getattr(found, "status", None) is not None
        change = {"/status/conditions": conditions} if has_status else {"/status": {"conditions": conditions}}
        guard = {"/metadata/resourceVersion": found.metadata.resource_version}
        await self._cache.replace(found, guard | change, subresource="status")


def _conditions_of(found: Object) -> tuple[Condition, ...]:
    status = getattr(found, "status", None)
    return status.conditions if status else ()


def _unreadable_condition(found: Object) -> Condition | None:
    accepted = find_condition(_conditions_of(found), "Accepted")
    return accepted if accepted and accepted.reason == REASON else None
