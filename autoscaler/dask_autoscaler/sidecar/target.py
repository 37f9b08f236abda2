"""The interface between `adapt` and the kinds of object that it can scale."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic

from dask_autoscaler.events import Event
from dask_autoscaler.kube.api import Api, Permission
from dask_autoscaler.kube.cache import Cache
from dask_autoscaler.kube.resources import Resource, T
from dask_autoscaler.model.settings import AutoscalerSettings
from dask_autoscaler.ports import Fleet


@dataclass(frozen=True)
class TargetContext:
    """The dependencies that every target's constructor takes."""

    api: Api
    settings: AutoscalerSettings
    notify: Callable[[Event], None]


class Target(Fleet):
    """The object that `--target` names. A subclass is also a `DrainedFleet` or a `DelegatingFleet`."""

    # The caches that must be running. The first one holds the target object itself.
    caches: Sequence[Cache[Any]]

    @abstractmethod
    def conflicting_autoscaler(self) -> str:
        """The kind and name of another autoscaler that scales the target. Empty if there is none."""


@dataclass(frozen=True)
class TargetKind(Generic[T]):
    """One kind of object that `--target` can name, and the permissions that are needed to scale it."""

    resource: Resource[T]
    # The spellings that `--target` accepts. Error messages show the first.
    names: tuple[str, ...]
    reads: tuple[Permission, ...]
    writes: tuple[Permission, ...]
    open: Callable[[TargetContext, T], Target]
