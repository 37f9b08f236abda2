"""A watched copy of one kind of object, which also shows our own writes at once."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Generic, NamedTuple

import anyio

from dask_autoscaler.kube.api import Api, ApiError, UnreadableError
from dask_autoscaler.kube.credentials import Params
from dask_autoscaler.kube.decoding import Unreadable, decode_envelope, decode_object
from dask_autoscaler.kube.resources import Resource, T
from dask_autoscaler.kube.store import Store
from dask_autoscaler.kube.watch import Watch, list_everything
from dask_autoscaler.model.objects import Json, Key, Model, Object

ALL_NAMESPACES = ("",)


class _Kind(Model, frozen=True):
    kind: str = ""


class _Before(NamedTuple):
    """What we knew when a request about one object was sent."""

    known: Object | None
    # The server had reached this version.
    version: int
    lists_begun: int

    def rules_out(self, found: Object) -> bool:
        """We had every change up to `version`, so a reply that is no newer must be the very one that we had."""
        return found.version <= self.version and (self.known is None or found.version != self.known.version)


class Cache(Generic[T]):
    """Reads cost no request. Writes go through the cache, so a lagging watch cannot make us act twice.

    `under` finds objects by the UID of their controller, and by the value that `index` gives them.

    An object that has become unreadable does not look deleted: reads give it as it was last read, with its present
    metadata. One that we have never read is known only to `unreadable`. Writes to either raise `UnreadableError`.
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
    ) -> None:
        self.resource = resource
        self._api, self._labels = api, labels
        self._store = Store(resource.kind, index)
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
        """Call `listener` with each object that cannot be read: those there now, and each new version of any."""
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
        """Set if the object exists and cannot be read. A write that has this as its target is let through."""
        return self._store.unreadable.get(key)

    async def create(self, manifest: Json) -> T:
        key = Key(manifest["metadata"].get("namespace", ""), manifest["metadata"]["name"])
        if found := self.unreadable(key):
            raise UnreadableError(self.resource.kind, found)
        body = {"apiVersion": self.resource.api_version, "kind": self.resource.kind} | manifest
        return await self._write(key, "POST", self.resource.path(key.namespace), body)

    async def patch(self, target: T, change: Json, *, if_unchanged: bool = False, manager: str = "") -> T:
        """Merge `change` into this very object, never into a later one of the same name."""
        self._require_readable(target)
        change = change | {"metadata": change.get("metadata", {}) | _guard(target, if_unchanged)}
        params = {"fieldManager": manager} if manager else None
        return await self._write(target.key, "PATCH", self.resource.path(*target.key), change, params)

    async def replace(self, target: T, fields: Json, *, subresource: str = "") -> T:
        """Set whole the fields at these JSON pointers, where a merge would keep what they no longer have."""
        self._require_readable(target)
        operations = [{"op": "test", "path": "/metadata/uid", "value": target.uid}]
        if not subresource:
            fields = fields | {"/metadata/resourceVersion": target.metadata.resource_version}
        operations += [{"op": "add", "path": path, "value": value} for path, value in fields.items()]
        return await self._write(target.key, "PATCH", self.resource.path(*target.key, subresource), operations)

    async def delete(self, target: T, *, if_unchanged: bool = False) -> None:
        """Delete this very object. One that is already gone is no error."""
        self._require_readable(target)
        body = {"preconditions": _guard(target, if_unchanged), "propagationPolicy": "Background"}
        before = self._before(target.key)
        try:
            reply = await self._send(target.key, "DELETE", self.resource.path(*target.key), body)
        except ApiError as error:
            if error.status != 404:
                raise
        else:
            if decode_envelope(reply, _Kind).kind != "Status":
                lingering = decode_object(reply, self.resource.model)
                if lingering.deleting:
                    self._remember(lingering, before)
                    return
        self._store.deleted(target)

    def mark_dirty(self, key: Key) -> None:
        """Have `refresh` read this object back, after a write that went round the cache."""
        self._dirty.add(key)

    async def refresh(self, namespace: str) -> None:
        """Read back whatever a failed write may have changed: its reply, not the write, may have been lost."""
        for key in [key for key in self._dirty if key.namespace == namespace]:
            before, fields = self._before(key), f"metadata.name={key.name}"
            found, version = await list_everything(self._api, self.resource, namespace, self._labels, fields)
            self._dirty.discard(key)
            if version < before.version:
                self._watch_of(key).start_over()
            if found:
                self._remember(found[0], before)
            elif before.known:
                self._store.deleted(before.known)

    def _require_readable(self, target: Object) -> None:
        """A write that rests on an earlier version could undo what the user has asked for since."""
        found = self.unreadable(target.key)
        if found and found.uid == target.uid and not isinstance(target, Unreadable):
            raise UnreadableError(self.resource.kind, found)

    async def _write(self, key: Key, method: str, path: str, body: object, params: Params | None = None) -> T:
        before = self._before(key)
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

    def _before(self, key: Key) -> _Before:
        known, watch = self._store.known(key), self._watch_of(key)
        return _Before(known, max(watch.version, known.version if known else 0), watch.lists_begun)

    def _remember(self, reply: T | Unreadable, before: _Before) -> None:
        watch = self._watch_of(reply.key)
        if before.rules_out(reply):
            watch.start_over()
            self._store.wrote(reply, whatever_its_version=self._store.known(reply.key) is before.known)
        # Once the watch has passed this version it has the last word, which may be that the object is gone.
        elif reply.version > watch.version:
            self._store.wrote(reply)
            if watch.lists_begun != before.lists_begun:  # a restore may lie between the request and that list
                self._dirty.add(reply.key)


def _guard(target: Object, if_unchanged: bool) -> Json:
    return {"uid": target.uid} | ({"resourceVersion": target.metadata.resource_version} if if_unchanged else {})
