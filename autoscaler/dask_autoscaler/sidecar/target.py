"""What the `adapt` loop needs from the thing that it sizes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from dask_autoscaler.kube.cache import Cache
from dask_autoscaler.kube.resources import Resource
from dask_autoscaler.model.event import Event
from dask_autoscaler.model.objects import Model, Object, PodSpec
from dask_autoscaler.model.snapshot import Snapshot
from dask_autoscaler.model.worker_pod import Member, Wish
from dask_autoscaler.retirement.steps import Wait
from dask_autoscaler.scheduler.monitor import Monitor


@dataclass(frozen=True)
class Observation:
    replicas: int
    members: Sequence[Member]
    pod_spec: PodSpec
    # Whether it should take tasks that need no resources, whatever resources it has.
    is_default: bool = True


class Target(Protocol):
    @property
    def caches(self) -> Sequence[Cache[Any]]: ...

    def is_gone(self) -> bool:
        """Whether the object that was opened has been deleted, even if another has its name now."""

    def rival(self) -> str:
        """What else governs its size, if anything."""

    def observe(self, snapshot: Snapshot | None, now: float) -> Observation: ...

    def notify(self, event: Event) -> None: ...

    async def resize(self, replicas: int) -> None: ...

    async def shrink(self, wish: Wish, monitor: Monitor, expect: Callable[[int], None]) -> Sequence[Wait]:
        """Work towards the wish, and say what is waited for. `expect` is told each count that may be stored."""


class _ScaleTarget(Model, frozen=True):
    kind: str = ""
    name: str = ""


class _HpaSpec(Model, frozen=True):
    scale_target_ref: _ScaleTarget = _ScaleTarget()


class Hpa(Object, frozen=True):
    spec: _HpaSpec = _HpaSpec()


HPAS = Resource("autoscaling/v2", "HorizontalPodAutoscaler", "horizontalpodautoscalers", Hpa)


def governing_hpa(hpas: Cache[Hpa], kind: str, name: str) -> str:
    found = (hpa for hpa in hpas if hpa.spec.scale_target_ref == _ScaleTarget(kind=kind, name=name))
    return next((f"{HPAS.kind} {hpa.name}" for hpa in found), "")
