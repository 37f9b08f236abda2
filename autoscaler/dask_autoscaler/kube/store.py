"""A cache's state: its objects, and whether each watch may resume or must list again. Nothing here does I/O."""

import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Generic, NamedTuple, TypeVar

from msgspec.structs import replace

from dask_autoscaler.kube.decoding import Unreadable
from dask_autoscaler.kube.objects import Key, Object
from dask_autoscaler.kube.resources import T

logger = logging.getLogger(__name__)

Argument = TypeVar("Argument", bound=Object)
Returned = TypeVar("Returned")


class _Tombstone(NamedTuple):
    """Marks an object that we deleted, so that a lagging watch cannot bring it back, or an older one of that name."""

    uid: str
    version: int


def log_unreadable(kind: str, found: Unreadable) -> None:
    logger.warning("%s %s cannot be read: %s", kind, found.key, found.cause)


class Store(Generic[T]):
    """Of a watch event and a write, the higher resource version wins.

    A list replaces everything, except the objects that we wrote after the API server took that list.

    An object that has become unreadable keeps its last readable version, with its current metadata.
    """

    def __init__(self, kind: str, *indexes: Callable[[T], Hashable]) -> None:
        self.objects: dict[Key, T] = {}
        self.unreadable: dict[Key, Unreadable] = {}
        # Each listener, and whether it is also called when only the status has changed.
        self.listeners: list[tuple[Callable[[T], None], bool]] = []
        self.unreadable_listeners: list[Callable[[Unreadable], None]] = []
        self._kind, self._indexes = kind, indexes
        self._index: dict[Hashable, dict[Key, T]] = {}
        self._tombstones: dict[Key, _Tombstone] = {}  # until the watch shows the deletion
        self._written_during_list: dict[str, set[Key]] = {}  # by the namespace that is being listed

    def known(self, key: Key) -> Object | None:
        """The latest version of an object, readable or not."""
        return self.unreadable.get(key) or self.objects.get(key)

    def under(self, value: Hashable) -> list[T]:
        return list(self._index.get(value, {}).values())

    def saw(self, found: T | Unreadable) -> None:
        tombstone = self._tombstones.get(found.key)
        if tombstone is None or found.version > tombstone.version:
            self._put_if_newer(found)

    def saw_deleted(self, gone: Object) -> None:
        known, tombstone = self.known(gone.key), self._tombstones.get(gone.key)
        if tombstone and tombstone.uid == gone.uid:
            del self._tombstones[gone.key]
        if known and known.version <= gone.version:
            self._drop(gone.key)

    def wrote(self, written: T | Unreadable, *, even_if_older: bool = False) -> None:
        self._note_write(written.key)
        if even_if_older:
            self._tombstones.pop(written.key, None)
            self._put(written)
        else:
            self._put_if_newer(written)

    def deleted(self, gone: Object) -> None:
        known = self.known(gone.key)
        if known and known.uid == gone.uid:
            self._note_write(gone.key)
            self._tombstones[gone.key] = _Tombstone(known.uid, known.version)
            self._drop(gone.key)

    def begin_list(self, namespace: str) -> None:
        """Call this before the request. The list then reflects every earlier write that etcd still has."""
        self._written_during_list[namespace] = set()

    def finish_list(self, namespace: str, listed: Sequence[T | Unreadable], version: int) -> None:
        present = {found.key: found for found in listed}
        ahead = {key for key in self._written_during_list.pop(namespace) if self._is_ahead(key, present, version)}
        for key in list(self._keys_in(namespace)):
            if key not in ahead:
                self._tombstones.pop(key, None)
                if key not in present:
                    self._drop(key)
            elif tombstone := self._tombstones.get(key):  # its version may predate a restore of etcd
                self._tombstones[key] = _Tombstone(tombstone.uid, min(tombstone.version, version))
        for found in listed:
            if found.key not in ahead:
                self._put(found)

    def _keys_in(self, namespace: str) -> Iterator[Key]:
        for held in (self.objects, self.unreadable, self._tombstones):
            yield from (key for key in held if namespace in ("", key.namespace))

    def _note_write(self, key: Key) -> None:
        for namespace, written in self._written_during_list.items():
            if namespace in ("", key.namespace):
                written.add(key)

    def _is_ahead(self, key: Key, present: dict[Key, T | Unreadable], version: int) -> bool:
        """Whether our last write to this key is newer than the list."""
        known, tombstone = self.known(key), self._tombstones.get(key)
        if known:
            return known.version > version
        if tombstone is None:
            return False
        return tombstone.version > version or (key in present and present[key].uid == tombstone.uid)

    def _put_if_newer(self, found: T | Unreadable) -> None:
        known, tombstone = self.known(found.key), self._tombstones.get(found.key)
        if (tombstone is None or tombstone.uid != found.uid) and (known is None or known.version < found.version):
            self._put(found)

    def _put(self, found: T | Unreadable) -> None:
        before = self.unreadable.pop(found.key, None)
        if not isinstance(found, Unreadable):
            self._set_readable(found, recovered=before is not None)
            return
        last_read = self.objects.get(found.key)
        if last_read and last_read.uid != found.uid:
            self._drop(found.key)
        self.unreadable[found.key] = found
        if last_read and last_read.uid == found.uid:
            self._set_readable(replace(last_read, metadata=found.metadata))
        if before is None or before.cause != found.cause:
            log_unreadable(self._kind, found)
        for listener in self.unreadable_listeners:
            self._call(listener, found)

    def _set_readable(self, found: T, recovered: bool = False) -> None:
        known, index_values = self.objects.get(found.key), self._index_values(found)
        if known and self._index_values(known) != index_values:
            self._remove_readable(known)
        self.objects[found.key] = found
        for value in index_values:
            self._index.setdefault(value, {})[found.key] = found
        changed = _changed_parts(known, found) if known and not recovered else {"metadata"}
        if changed:
            self._notify(found, only_status=changed == {"status"})

    def _drop(self, key: Key) -> None:
        self.unreadable.pop(key, None)
        if known := self.objects.get(key):
            self._remove_readable(known)

    def _remove_readable(self, known: T) -> None:
        del self.objects[known.key]
        for value in self._index_values(known):
            del self._index[value][known.key]
            if not self._index[value]:
                del self._index[value]
        self._notify(known)

    def _index_values(self, found: T) -> set[Hashable]:
        controller = found.controller
        return {controller and controller.uid, *(self._call(index, found) for index in self._indexes)} - {None}

    def _notify(self, changed: T, only_status: bool = False) -> None:
        for listener, to_status in self.listeners:
            if to_status or not only_status:
                self._call(listener, changed)

    def _call(self, callback: Callable[[Argument], Returned], about: Argument) -> Returned | None:
        """A callback that fails on one object must not stop the watch for all the others."""
        try:
            return callback(about)
        except Exception:
            logger.exception("%s %s: handling a change to this object failed", self._kind, about.key)
            return None


def _changed_parts(before: Object, after: Object) -> set[str]:
    metadata = replace(before.metadata, resource_version=after.metadata.resource_version)
    before = replace(before, metadata=metadata)
    return {part for part in after.__struct_fields__ if getattr(before, part) != getattr(after, part)}


FIRST_BACKOFF = 0.2
LONGEST_BACKOFF = 5.0


class WatchPhase(Enum):
    """The request that is being made, or is next."""

    LIST = auto()
    WATCH = auto()


class WatchEnd(Enum):
    """How a watch ended, or how a list failed."""

    ON_TIME = auto()  # the server ended the watch when we had asked it to
    EARLY = auto()  # the server ended it sooner, as it does when it shuts down
    TRY_AGAIN = auto()  # 401 or 429
    FAILED = auto()  # no answer, a broken connection, an expired version (410), or any other error
    SILENT = auto()  # the watch outlasted its timeout
    WENT_BACK = auto()  # a resource version went backwards


_RESUMABLE = (WatchEnd.ON_TIME, WatchEnd.TRY_AGAIN)
_NOT_FAILURES = (WatchEnd.ON_TIME, WatchEnd.EARLY)


@dataclass
class WatchState:
    """When a watch may resume, and when it must list again.

    The store has every change up to `version`, which is 0 before the first list and after a restore of etcd.

    Restoring etcd from a backup takes resource versions backwards, and the API server does not report it: a watch from
    a version that the server has yet to reach stays silent, and misses every change up to that version. But a restore
    takes the API server down. So a watch is resumed only if the server was up: it ended on time, or with a 401 or 429.
    """

    phase: WatchPhase = WatchPhase.LIST
    version: int = 0
    failures: int = 0
    # The longest wait before the next request.
    backoff: float = 0
    _failing_since: float | None = None
    _open: bool = False
    _went_silent: bool = False

    def listed(self, version: int) -> None:
        """A list does not reset `failures`, because lists may work while watches keep failing."""
        self.phase, self.version, self.backoff = WatchPhase.WATCH, version, 0

    def opened(self) -> None:
        self._open = True

    def advance(self, version: int) -> bool:
        """Record the version of a watch event or a bookmark. Returns False if the version went backwards."""
        if version < self.version:
            return False
        self.version, self._failing_since = version, None
        return True

    def ended(self, end: WatchEnd, now: float) -> None:
        self._open, self._went_silent = False, end is WatchEnd.SILENT
        if end not in _RESUMABLE:
            self.phase = WatchPhase.LIST
        if end is WatchEnd.WENT_BACK:
            self.version = 0
        if end in _NOT_FAILURES:
            self.failures, self.backoff, self._failing_since = 0, 0, None
            return
        self.backoff = min(FIRST_BACKOFF * 2 ** min(self.failures, 10), LONGEST_BACKOFF)
        self.failures += 1
        if self._failing_since is None:
            self._failing_since = now

    def seconds_failing(self, now: float) -> float:
        """An open watch counts as working. After a silent one, the next counts only once it has sent an event."""
        if self._failing_since is None or (self._open and not self._went_silent):
            return 0
        return now - self._failing_since
