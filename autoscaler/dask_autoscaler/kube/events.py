"""Kubernetes Events, posted in the background so that they cannot delay or fail a reconcile."""

import logging
import uuid
from collections import deque
from dataclasses import dataclass
from typing import NoReturn

import anyio

from dask_autoscaler.clock import Clock
from dask_autoscaler.events import Event
from dask_autoscaler.kube.api import Api, ApiError
from dask_autoscaler.kube.objects import Json, Key, instant
from dask_autoscaler.kube.resources import EVENTS, Resource, T
from dask_autoscaler.text import plain

logger = logging.getLogger(__name__)

BACKLOG = 5000
REPEAT_AFTER = 600.0
ATTEMPTS = 3


@dataclass
class _EventSeries:
    """Repeats of one Event: when the latest was posted and what it said, and the Event object that counts them."""

    message: str = ""
    posted_at: float = 0.0
    stored_as: Key | None = None
    count: int = 0


class Recorder:
    """`post` returns at once. An Event that cannot be sent after a few attempts is dropped.

    Repeats are counted in one object: the Events of one series, or else consecutive ones with the same message.
    As with Kubernetes' own components, a restarted process begins new objects.
    """

    def __init__(self, api: Api, clock: Clock, *, log_only: bool = False) -> None:
        self._api, self._clock, self._log_only = api, clock, log_only
        self._backlog: deque[tuple[_EventSeries, Json]] = deque(maxlen=BACKLOG)
        self._arrived = anyio.Event()
        # By object UID, reason and series, the least recently used first.
        self._series: dict[tuple[str, str, str], _EventSeries] = {}

    def post(self, resource: Resource[T], about: T, event: Event) -> None:
        """Log the Event and post it, unless it has no series and only repeats a recent message."""
        message, now, key = plain(event.message), self._clock(), (about.uid, event.reason, event.series)
        last = self._series.pop(key, None)
        is_repeat = last is not None and (bool(event.series) or last.message == message)
        series = self._series[key] = last if last and is_repeat else _EventSeries()
        if len(self._series) > BACKLOG:
            del self._series[next(iter(self._series))]
        if is_repeat and not event.series and now < series.posted_at + REPEAT_AFTER:
            return
        series.message, series.posted_at = message, now
        logger.log(logging.WARNING if event.warning else logging.INFO, "%s %s: %s", resource.kind, about.key, message)
        if not self._log_only:
            self._backlog.append((series, _manifest(resource, about, event, now)))
            self._arrived.set()

    async def run(self) -> NoReturn:
        while True:
            await self._arrived.wait()
            self._arrived = anyio.Event()
            while self._backlog:
                await self._send(*self._backlog.popleft())

    async def _send(self, series: _EventSeries, manifest: Json) -> None:
        for attempt in range(ATTEMPTS):
            try:
                if not await self._increment(series, manifest):
                    await self._create(series, manifest)
                return
            except ApiError as error:
                if _is_final(error):
                    logger.debug("an Event was not posted: %s", error)
                    return
                await anyio.sleep(attempt)

    async def _increment(self, series: _EventSeries, manifest: Json) -> bool:
        """Returns False if the series has no object yet, if that has expired, or if our Role may not patch it."""
        if series.stored_as is None:
            return False
        change = {field: manifest[field] for field in ("type", "message", "lastTimestamp")}
        try:
            await self._api.patch(EVENTS, series.stored_as, change | {"count": series.count + 1})
        except ApiError as error:
            if _is_final(error):
                return False
            raise
        series.count += 1
        return True

    async def _create(self, series: _EventSeries, manifest: Json) -> None:
        try:
            await self._api.create(EVENTS, manifest)
        except ApiError as error:
            if error.reason != "AlreadyExists":  # which means that only the reply to an earlier attempt was lost
                raise
        series.stored_as, series.count = Key(**manifest["metadata"]), 1


def _is_final(error: ApiError) -> bool:
    return error.rejected or error.status == 404


def _manifest(resource: Resource[T], about: T, event: Event, now: float) -> Json:
    return {
        "metadata": {"namespace": about.namespace, "name": f"{about.name[:200].rstrip('.-')}.{uuid.uuid4().hex[:16]}"},
        "involvedObject": {
            "apiVersion": resource.api_version,
            "kind": resource.kind,
            "namespace": about.namespace,
            "name": about.name,
            "uid": about.uid,
        },
        "type": "Warning" if event.warning else "Normal",
        "reason": event.reason,
        "message": plain(event.message),
        "source": {"component": "dask-autoscaler"},
        "firstTimestamp": instant(now),
        "lastTimestamp": instant(now),
        "count": 1,
    }
