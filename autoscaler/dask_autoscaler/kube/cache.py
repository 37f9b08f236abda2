"""A watched copy of one kind of object, which also shows our own writes at once."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Generic

import anyio
import msgspec

from dask_autoscaler.kube.api import Api, ApiError
from dask_autoscaler.kube.resources import Resource, T
from dask_autoscaler.kube.watch import Watch, list_objects
from dask_autoscaler.model.objects import Json, Key, Object

ALL_NAMESPACES = ("",)


class Cache(Generic[T]):
    """Reads cost no request. Writes go through the cache, so a lagging watch cannot make us act twice.

    `under` finds objects by the UID of their controller, and by the value that `index` gives them.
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
        self._api, self._labels, self._index_of = api, labels, index
        self._objects: dict[Key, T] = {}
        self._index: dict[Hashable, dict[Key, T]] = {}
        self._listeners: list[tuple[Callable[[T], None], bool]] = []
        self._tombstones: dict[Key, str] = {}  # deleted by us, and the watch has yet to say so
        self._dirty: set[Key] = set()
        self._watches = {
            namespace: Watch(api, resource, namespace, labels, fields, self._swap_in, self._observe)
            for namespace in namespaces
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
        self._listeners.append((listener, to_status))

    def __iter__(self) -> Iterator[T]:
        return iter(list(self._objects.values()))

    def get(self, key: Key) -> T | None:
        return self._objects.get(key)

    def under(self, value: Hashable) -> list[T]:
        return list(self._index.get(value, {}).values())

    async def create(self, manifest: Json) -> T:
        with self._writing(Key(manifest["metadata"].get("namespace", ""), manifest["metadata"]["name"])):
            return self._remember(await self._api.create(self.resource, manifest))

    async def patch(self, target: T, change: Json, *, if_unchanged: bool = False, manager: str = "") -> T:
        """Merge `change` into this very object, never into a later one of the same name."""
        change = change | {"metadata": change.get("metadata", {}) | _guard(target, if_unchanged)}
        with self._writing(target.key):
            return self._remember(await self._api.patch(self.resource, target.key, change, manager=manager))

    async def replace(self, target: T, fields: Json, *, subresource: str = "") -> T:
        """Set whole the fields at these JSON pointers, where a merge would keep what they no longer have."""
        operations = [{"op": "test", "path": "/metadata/uid", "value": target.uid}]
        if not subresource:
            fields = fields | {"/metadata/resourceVersion": target.metadata.resource_version}
        operations += [{"op": "add", "path": path, "value": value} for path, value in fields.items()]
        with self._writing(target.key):
            return self._remember(await self._api.patch(self.resource, target.key, operations, subresource))

    async def delete(self, target: T, *, if_unchanged: bool = False) -> None:
        """Delete this very object. One that is already gone is no error."""
        body = {"preconditions": _guard(target, if_unchanged), "propagationPolicy": "Background"}
        try:
            with self._writing(target.key):
                reply = await self._api.request("DELETE", self.resource.path(*target.key), body)
        except ApiError as error:
            if error.status != 404:
                raise
        else:
            if msgspec.json.decode(reply, type=Json).get("kind") != "Status":
                lingering = msgspec.json.decode(reply, type=self.resource.model)
                if lingering.deleting:
                    self._remember(lingering)
                    return
        self._tombstone(target)

    def mark_dirty(self, key: Key) -> None:
        """Have `refresh` read this object back, after a write that went round the cache."""
        self._dirty.add(key)

    async def refresh(self, namespace: str) -> None:
        """Read back whatever a failed write may have changed: its reply, not the write, may have been lost."""
        for key in [key for key in self._dirty if key.namespace == namespace]:
            known = self._objects.get(key)
            fields = f"metadata.name={key.name}"
            found, _ = await list_objects(self._api, self.resource, namespace, self._labels, fields)
            if found:
                self._remember(found[0])
            elif known:
                self._tombstone(known)
            self._dirty.discard(key)

    @contextmanager
    def _writing(self, key: Key) -> Iterator[None]:
        try:
            yield
        except ApiError as error:
            if not error.rejected:
                self._dirty.add(key)
            raise

    def _remember(self, written: T) -> T:
        watch = self._watches.get(written.namespace) or self._watches[""]
        # Once the watch has passed this version it has the last word, which may be that the object is gone.
        if written.version > watch.version:
            self._put(written)
        return written

    def _tombstone(self, gone: T) -> None:
        known = self._objects.get(gone.key)
        if known and known.uid == gone.uid:
            self._tombstones[gone.key] = gone.uid
            self._drop(known)

    def _observe(self, seen: T, deleted: bool) -> None:
        if not deleted:
            self._put(seen)
            return
        if self._tombstones.get(seen.key) == seen.uid:
            del self._tombstones[seen.key]
        known = self._objects.get(seen.key)
        if known and known.version <= seen.version:
            self._drop(known)

    def _swap_in(self, namespace: str, listed: list[T], version: int) -> None:
        present = {found.key for found in listed}
        for known in self:
            if namespace in ("", known.namespace) and known.key not in present and known.version <= version:
                self._drop(known)
        for key in [key for key in self._tombstones if namespace in ("", key.namespace) and key not in present]:
            del self._tombstones[key]
        for found in listed:
            self._put(found)

    def _put(self, found: T) -> None:
        known = self._objects.get(found.key)
        if self._tombstones.get(found.key) == found.uid or (known and known.version >= found.version):
            return
        if known and self._filings(known) != self._filings(found):
            self._drop(known)
        self._objects[found.key] = found
        for value in self._filings(found):
            self._index.setdefault(value, {})[found.key] = found
        changed = _changed_parts(known, found) if known else {"metadata"}
        if changed:
            self._announce(found, only_status=changed == {"status"})

    def _drop(self, known: T) -> None:
        del self._objects[known.key]
        for value in self._filings(known):
            del self._index[value][known.key]
            if not self._index[value]:
                del self._index[value]
        self._announce(known)

    def _filings(self, found: T) -> set[Hashable]:
        controller = found.controller
        return {controller and controller.uid, self._index_of(found)} - {None}

    def _announce(self, changed: T, only_status: bool = False) -> None:
        for listener, to_status in self._listeners:
            if to_status or not only_status:
                listener(changed)


def _changed_parts(before: Object, after: Object) -> set[str]:
    metadata = msgspec.structs.replace(before.metadata, resource_version=after.metadata.resource_version)
    before = msgspec.structs.replace(before, metadata=metadata)
    return {part for part in after.__struct_fields__ if getattr(before, part) != getattr(after, part)}


def _guard(target: Object, if_unchanged: bool) -> Json:
    return {"uid": target.uid} | ({"resourceVersion": target.metadata.resource_version} if if_unchanged else {})
