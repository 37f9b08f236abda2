"""List, then watch: the loop that keeps a copy of the API server's objects current."""

import logging
import random
from collections.abc import AsyncIterator, Callable
from typing import Generic, NoReturn

import anyio
import msgspec

from dask_autoscaler.kube.api import Api, ApiError
from dask_autoscaler.kube.resources import Resource, T
from dask_autoscaler.model.objects import Json, Model, Object

logger = logging.getLogger(__name__)

PAGE_SIZE = 250
# The server ends each watch after this long, so one that outlasts it has gone silent.
WATCH_SECONDS = 40
WATCH_GRACE = 5
LONGEST_BACKOFF = 5.0


class _PageMetadata(Model, frozen=True):
    resource_version: str = "0"
    next_page: str = msgspec.field(default="", name="continue")


class _Page(Model, frozen=True):
    metadata: _PageMetadata
    items: list[msgspec.Raw] | None = None


class _Notice(Model, frozen=True):
    type: str
    object: msgspec.Raw


async def list_objects(
    api: Api, resource: Resource[T], namespace: str = "", labels: str = "", fields: str = ""
) -> tuple[list[T], int]:
    """Every matching object, read consistently, and the version of that reading."""
    found: list[T] = []
    params: dict[str, str | int] = {"labelSelector": labels, "fieldSelector": fields, "limit": PAGE_SIZE}
    while True:
        body = await api.request("GET", resource.path(namespace), params=params)
        page = msgspec.json.decode(body, type=_Page)
        found += filter(None, (_decode(resource, item) for item in page.items or ()))
        if not page.metadata.next_page:
            return found, int(page.metadata.resource_version)
        params["continue"] = page.metadata.next_page


class Watch(Generic[T]):
    """Follows one kind in one namespace ("" for all), and hands over what it learns."""

    def __init__(
        self,
        api: Api,
        resource: Resource[T],
        namespace: str,
        labels: str,
        fields: str,
        on_list: Callable[[str, list[T], int], None],
        on_change: Callable[[T, bool], None],
    ) -> None:
        self.version = 0
        self.listed = anyio.Event()
        self._failing_since: float | None = None
        self._open = self._went_silent = False
        self._api, self._resource = api, resource
        self._namespace, self._labels, self._fields = namespace, labels, fields
        self._on_list, self._on_change = on_list, on_change

    def seconds_failing(self) -> float:
        """An open watch is taken to work, unless the last one went silent."""
        if self._failing_since is None or (self._open and not self._went_silent):
            return 0
        return anyio.current_time() - self._failing_since

    async def run(self) -> NoReturn:
        must_list, failures = True, 0
        while True:
            try:
                if must_list:
                    await self._list()
                    must_list = False
                await self._follow()
                failures = 0
            except (ApiError, TimeoutError, msgspec.DecodeError) as error:
                # Only a broken connection leaves the version good: the server may have forgotten it (410),
                # or never have heard of it (504, after a restore).
                must_list = must_list or not (isinstance(error, ApiError) and error.status in (0, 401, 429))
                failures += 1
                if failures == 3:
                    logger.warning("cannot watch %s: %s", self._resource.plural, str(error) or "it is silent")
                self._failing_since = self._failing_since or anyio.current_time()
                self._open, self._went_silent = False, isinstance(error, TimeoutError)
                await anyio.sleep(min(0.1 * 2 ** min(failures, 9), LONGEST_BACKOFF) * random.uniform(0.5, 1))

    async def _list(self) -> None:
        objects, version = await list_objects(self._api, self._resource, self._namespace, self._labels, self._fields)
        self.version = version
        self._on_list(self._namespace, objects, version)
        self.listed.set()

    async def _follow(self) -> None:
        params: dict[str, str | int] = {
            "watch": "true",
            "allowWatchBookmarks": "true",
            "labelSelector": self._labels,
            "fieldSelector": self._fields,
            "resourceVersion": self.version,
            "timeoutSeconds": WATCH_SECONDS,
        }
        began = anyio.current_time()
        with anyio.fail_after(WATCH_SECONDS + WATCH_GRACE):
            async with self._api.stream(self._resource.path(self._namespace), params) as chunks:
                self._open = True
                async for line in _lines(chunks):
                    self._take(msgspec.json.decode(line, type=_Notice))
                    self._failing_since = None
        if anyio.current_time() - began < 1:
            raise ApiError(0, "the watch was closed at once")
        self._failing_since = None

    def _take(self, notice: _Notice) -> None:
        if notice.type == "ERROR":
            status = msgspec.json.decode(notice.object, type=Json)
            raise ApiError(status.get("code", 500), status.get("message", ""))
        found = None if notice.type == "BOOKMARK" else _decode(self._resource, notice.object)
        self.version = (found or msgspec.json.decode(notice.object, type=Object)).version
        if found:
            self._on_change(found, notice.type == "DELETED")


def _decode(resource: Resource[T], raw: msgspec.Raw) -> T | None:
    """One object that does not fit its model must not blind us to the others."""
    try:
        return msgspec.json.decode(raw, type=resource.model)
    except msgspec.ValidationError as error:
        key = msgspec.json.decode(raw, type=Object).key
        logger.error("ignoring %s %s, which cannot be read: %s", resource.kind, key, error)
        return None


async def _lines(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    # httpx's own line reader also splits on Unicode line breaks, which JSON strings may hold.
    rest = b""
    async for chunk in chunks:
        *lines, rest = (rest + chunk).split(b"\n")
        for line in filter(None, lines):
            yield line
