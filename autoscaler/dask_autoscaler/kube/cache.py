"""A watched copy of one kind of object, which also shows our own writes at once.

A `Cache` has one `Watch` for each namespace, which lists and then follows changes. This file makes the requests;
`store.py` decides what their replies mean.
"""

import logging
import random
from collections.abc import AsyncIterator, Callable, Hashable, Iterator, Sequence
from typing import Generic, NamedTuple, NoReturn

import anyio
import msgspec

from dask_autoscaler.kube.api import Api, ApiError, Params, UnreadableError
from dask_autoscaler.kube.decoding import Unreadable, decode_envelope, decode_object
from dask_autoscaler.kube.objects import Json, Key, Model, Object
from dask_autoscaler.kube.resources import Resource, T
from dask_autoscaler.kube.store import Store, WatchEnd, WatchPhase, WatchState, log_unreadable

logger = logging.getLogger(__name__)

PAGE_SIZE = 250
# The API server is asked to end each watch after this long. One that outlasts the grace too has a dead connection.
WATCH_SECONDS = 40
WATCH_GRACE = 5
SHORTEST_WATCH = 1
FAILURES_BEFORE_WARNING = 3


class _PageMetadata(Model, frozen=True):
    resource_version: str = "0"
    next_page: str = msgspec.field(default="", name="continue")


class _Page(Model, frozen=True):
    metadata: _PageMetadata
    items: list[msgspec.Raw] | None = None


class _WatchEvent(Model, frozen=True):
    type: str
    object: msgspec.Raw


async def list_everything(
    api: Api, resource: Resource[T], namespace: str = "", labels: str = "", fields: str = ""
) -> tuple[list[T | Unreadable], int]:
    """Every matching object, from a consistent list, and that list's resource version."""
    found: list[T | Unreadable] = []
    params: dict[str, str | int] = {"labelSelector": labels, "fieldSelector": fields, "limit": PAGE_SIZE}
    while True:
        page = decode_envelope(await api.request("GET", resource.path(namespace), params=params), _Page)
        found += (decode_object(item, resource.model) for item in page.items or ())
        if not page.metadata.next_page:
            return found, int(page.metadata.resource_version)
        params["continue"] = page.metadata.next_page


async def list_objects(api: Api, resource: Resource[T], namespace: str, labels: str) -> tuple[list[T], int]:
    """As `list_everything`, but what cannot be read is logged and left out."""
    found, version = await list_everything(api, resource, namespace, labels)
    for item in found:
        if isinstance(item, Unreadable):
            log_unreadable(resource.kind, item)
    return [item for item in found if not isinstance(item, Unreadable)], version


class Watch(Generic[T]):
    """Keeps a store current with one kind in one namespace ("" for all). Failed requests are retried for ever."""

    def __init__(
        self, api: Api, resource: Resource[T], namespace: str, labels: str, fields: str, store: Store[T]
    ) -> None:
        self.listed = anyio.Event()
        self.lists_begun = 0
        self._api, self._resource, self._store = api, resource, store
        self._namespace, self._labels, self._fields = namespace, labels, fields
        self._state = WatchState()
        self._request = anyio.CancelScope()

    @property
    def version(self) -> int:
        """The store has every change up to this one."""
        return self._state.version

    def seconds_failing(self) -> float:
        return self._state.seconds_failing(anyio.current_time())

    def relist(self) -> None:
        """Call when resource versions have gone backwards. Cancels the request in flight, and lists again."""
        if self._state.version:  # at 0 a list is already due, and cancelling it each time would starve it
            self._end(WatchEnd.WENT_BACK, "resource versions went backwards, as after a restore of etcd")
            self._request.cancel()

    async def run(self) -> NoReturn:
        while True:
            with anyio.CancelScope() as self._request:
                try:
                    await (self._list() if self._state.phase is WatchPhase.LIST else self._follow())
                except TimeoutError:
                    self._end(WatchEnd.SILENT, "the API server stopped sending")
                except ApiError as error:
                    self._end(WatchEnd.TRY_AGAIN if error.status in (401, 429) else WatchEnd.FAILED, str(error))
                except (msgspec.DecodeError, ValueError) as error:
                    self._end(WatchEnd.FAILED, f"the reply is not a Kubernetes list or watch event: {error}")
            await anyio.sleep(self._state.backoff * random.uniform(0.5, 1))

    def _end(self, end: WatchEnd, why: str = "") -> None:
        self._state.ended(end, anyio.current_time())
        if end is WatchEnd.WENT_BACK or self._state.failures == FAILURES_BEFORE_WARNING:
            logger.warning("cannot watch %s: %s", self._resource.plural, why)

    async def _list(self) -> None:
        self.lists_begun += 1
        self._store.begin_list(self._namespace)
        found, version = await list_everything(self._api, self._resource, self._namespace, self._labels, self._fields)
        if self._request.cancel_called:  # `relist` was called, so this reply may predate a restore of etcd
            return
        self._state.listed(version)
        self._store.finish_list(self._namespace, found, version)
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
                self._state.opened()
                async for line in _lines(chunks):
                    if not self._request.cancel_called:  # cancellation takes effect only between chunks
                        self._apply(decode_envelope(line, _WatchEvent))
        lasted = anyio.current_time() - began
        if lasted < SHORTEST_WATCH:
            raise ApiError(0, "the watch was closed at once")
        self._end(WatchEnd.ON_TIME if lasted > WATCH_SECONDS - WATCH_GRACE else WatchEnd.EARLY)

    def _apply(self, event: _WatchEvent) -> None:
        if event.type == "ERROR":
            status = msgspec.json.decode(event.object, type=Json)
            raise ApiError(status.get("code", 500), status.get("message", ""))
        found = None if event.type == "BOOKMARK" else decode_object(event.object, self._resource.model)
        version = (found or decode_object(event.object, Object)).version
        if not self._state.advance(version):
            self.relist()
        elif found and event.type == "DELETED":
            self._store.saw_deleted(found)
        elif found:
            self._store.saw(found)


async def _lines(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    # httpx's own line reader also splits on Unicode line breaks, which JSON strings may hold.
    rest = b""
    async for chunk in chunks:
        *lines, rest = (rest + chunk).split(b"\n")
        for line in filter(None, lines):
            yield line


ALL_NAMESPACES = ("",)


class _TypeMeta(Model, frozen=True):
    kind: str = ""


class _Baseline(NamedTuple):
    """What the cache held for an object when a request about that object was sent."""

    known: Object | None
    # The API server had reached at least this resource version.
    version: int
    lists_begun: int

    def shows_restore(self, reply: Object) -> bool:
        """Whether etcd has been restored: the reply has a version that is new to us, but below one we have seen."""
        is_the_known_one = self.known is not None and reply.version == self.known.version
        return reply.version <= self.version and not is_the_known_one


class Cache(Generic[T]):
    """Reads cost no request. Writes go through the cache, so a lagging watch cannot make us act twice.

    `under` finds objects by the UID of their controller, and by the values that `index` and `other_index` give them.

    An object that has become unreadable does not look deleted: `get` returns its last readable version, with its
    current metadata. An object that was never readable is only in `unreadable`. Writing to either raises
    `UnreadableError`.
    """

    def __init__(
        self,
        api: Api,
        resource: Resource[T],
        namespaces: Sequence[str] = ALL_NAMESPACES,
        *,
        labels: str = "",
        fields: str = "",
        index: Callable[[T], Hashable] = lambda _: None,
        other_index: Callable[[T], Hashable] = lambda _: None,
    ) -> None:
        self.resource = resource
        self._api, self._labels = api, labels
        self._store = Store(resource.kind, index, other_index)
        self._dirty: set[Key] = set()
        self._watches = {
            namespace: Watch(api, resource, namespace, labels, fields, self._store) for namespace in namespaces
        }

    async def run(self) -> None:
        async with anyio.create_task_group() as tasks:
            for watch in self._watches.values():
                tasks.start_soon(watch.run)

    async def wait_until_listed(self) -> None:
        for watch in self._watches.values():
            await watch.listed.wait()

    def seconds_failing(self) -> float:
        return max(watch.seconds_failing() for watch in self._watches.values())

    def listen(self, listener: Callable[[T], None], *, to_status: bool = True) -> None:
        """Call `listener` with each object that appears, goes, or changes in a field that its model has."""
        self._store.listeners.append((listener, to_status))

    def listen_to_unreadable(self, listener: Callable[[Unreadable], None]) -> None:
        """Call `listener` with each object that is unreadable now, and with each unreadable version that arrives."""
        self._store.unreadable_listeners.append(listener)
        for found in list(self._store.unreadable.values()):
            listener(found)

    def __iter__(self) -> Iterator[T]:
        return iter(list(self._store.objects.values()))

    def get(self, key: Key) -> T | None:
        return self._store.objects.get(key)

    def under(self, value: Hashable) -> list[T]:
        return self._store.under(value)

    def unreadable(self, key: Key) -> Unreadable | None:
        """The object, if it exists and cannot be read. Pass the result as a write's `target` to write to it anyway."""
        return self._store.unreadable.get(key)

    async def create(self, manifest: Json) -> T:
        key = Key(manifest["metadata"].get("namespace", ""), manifest["metadata"]["name"])
        if found := self.unreadable(key):
            raise UnreadableError(self.resource.kind, found)
        body = {"apiVersion": self.resource.api_version, "kind": self.resource.kind} | manifest
        return await self._write(key, "POST", self.resource.path(key.namespace), body)

    async def patch(self, target: T, change: Json, *, if_unchanged: bool = False, manager: str = "") -> T:
        """Merge-patch `target`. Fails if it has been replaced by another object of the same name."""
        self._require_readable(target)
        change = change | {"metadata": change.get("metadata", {}) | _preconditions(target, if_unchanged)}
        params = {"fieldManager": manager} if manager else None
        return await self._write(target.key, "PATCH", self.resource.path(*target.key), change, params)

    async def replace(self, target: T, fields: Json, *, subresource: str = "") -> T:
        """Overwrite the fields at these JSON pointers. A merge patch would keep keys that the new values lack."""
        self._require_readable(target)
        operations = [{"op": "test", "path": "/metadata/uid", "value": target.uid}]
        if not subresource:
            fields = fields | {"/metadata/resourceVersion": target.metadata.resource_version}
        operations += [{"op": "add", "path": path, "value": value} for path, value in fields.items()]
        return await self._write(target.key, "PATCH", self.resource.path(*target.key, subresource), operations)

    async def delete(self, target: T, *, if_unchanged: bool = False) -> None:
        """Delete `target`, and never another object of the same name. It is no error if it is already gone."""
        self._require_readable(target)
        body = {"preconditions": _preconditions(target, if_unchanged), "propagationPolicy": "Background"}
        before = self._baseline(target.key)
        try:
            reply = await self._send(target.key, "DELETE", self.resource.path(*target.key), body)
        except ApiError as error:
            if error.status != 404:
                raise
        else:
            if decode_envelope(reply, _TypeMeta).kind != "Status":
                terminating = decode_object(reply, self.resource.model)
                if terminating.deleting:
                    self._remember(terminating, before)
                    return
        self._store.deleted(target)

    def mark_dirty(self, key: Key) -> None:
        """Have `refresh` read this object back, after a write that bypassed the cache."""
        self._dirty.add(key)

    async def refresh(self, namespace: str) -> None:
        """Read back the objects whose writes failed. A write may have been applied even though its reply was lost."""
        for key in [key for key in self._dirty if key.namespace == namespace]:
            before, fields = self._baseline(key), f"metadata.name={key.name}"
            found, version = await list_everything(self._api, self.resource, namespace, self._labels, fields)
            self._dirty.discard(key)
            if version < before.version:
                self._watch_of(key).relist()
            if found:
                self._remember(found[0], before)
            elif before.known:
                self._store.deleted(before.known)

    def _require_readable(self, target: Object) -> None:
        """A write based on the last readable version could undo an edit that the user has made since."""
        found = self.unreadable(target.key)
        if found and found.uid == target.uid and not isinstance(target, Unreadable):
            raise UnreadableError(self.resource.kind, found)

    async def _write(self, key: Key, method: str, path: str, body: object, params: Params | None = None) -> T:
        before = self._baseline(key)
        written = decode_object(await self._send(key, method, path, body, params), self.resource.model)
        self._remember(written, before)
        if isinstance(written, Unreadable):
            raise UnreadableError(self.resource.kind, written)
        return written

    async def _send(self, key: Key, method: str, path: str, body: object, params: Params | None = None) -> bytes:
        try:
            return await self._api.request(method, path, body, params)
        except ApiError as error:
            if not error.rejected:
                self._dirty.add(key)
            raise

    def _watch_of(self, key: Key) -> Watch[T]:
        return self._watches.get(key.namespace) or self._watches[""]

    def _baseline(self, key: Key) -> _Baseline:
        known, watch = self._store.known(key), self._watch_of(key)
        return _Baseline(known, max(watch.version, known.version if known else 0), watch.lists_begun)

    def _remember(self, reply: T | Unreadable, before: _Baseline) -> None:
        watch = self._watch_of(reply.key)
        if before.shows_restore(reply):
            watch.relist()
            self._store.wrote(reply, even_if_older=self._store.known(reply.key) is before.known)
        # If the watch has passed the reply's version, the store is already newer: the object may even be deleted.
        elif reply.version > watch.version:
            self._store.wrote(reply)
            if watch.lists_begun != before.lists_begun:  # etcd may have been restored since the request
                self._dirty.add(reply.key)


def _preconditions(target: Object, if_unchanged: bool) -> Json:
    return {"uid": target.uid} | ({"resourceVersion": target.metadata.resource_version} if if_unchanged else {})
