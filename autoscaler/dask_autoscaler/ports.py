"""What a reconcile needs from the world: Kubernetes and Dask, or their models in `simulation/`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Protocol

from dask_autoscaler.drain.causes import Drain, ScaleDownTarget
from dask_autoscaler.observed import FleetView
from dask_autoscaler.pods import ORDINARY, WorkerPod
from dask_autoscaler.scheduler.calls import Call, ProbeConfig, Reply
from dask_autoscaler.scheduler.snapshot import SchedulerView


class Fleet(ABC):
    """A set of worker pods with a `replicas` count. A write that fails raises, and the reconcile is run again."""

    @abstractmethod
    def observe(self, now: float) -> FleetView:
        """Costs no request, and shows every write that has been made through this fleet."""

    @abstractmethod
    async def scale(self, replicas: int) -> bool:
        """Stores `replicas` as the autoscaler's. Returns False on a conflict: someone else made a change first."""


class Removal(Protocol):
    """Pods that are to be deleted, and the check to make first."""

    @property
    def pods(self) -> Sequence[WorkerPod]: ...

    async def confirm(self, pods: Sequence[WorkerPod]) -> bool:
        """Whether these pods may still go. Ask after any preparing write, just before the one that removes them."""

    def done(self, pod: WorkerPod) -> None:
        """Call this as soon as the pod has been removed."""


class DrainedFleet(Fleet):
    """A fleet whose pods this process drains itself."""

    @abstractmethod
    async def add(self, pods: int, size: int = ORDINARY) -> None:
        """Creates up to so many pods, if raising `replicas` does not do that by itself."""

    @abstractmethod
    async def record(self, pod: WorkerPod, drain: Drain | None) -> None:
        """Stores or erases a drain on the pod's Kubernetes object."""

    @abstractmethod
    async def remove(self, removal: Removal, replicas: int) -> None:
        """Removes those pods that can go, and leaves the count at `replicas`."""

    async def replace(self, pod: WorkerPod) -> None:
        """Deletes the pod, for its ReplicaSet to make another. Only a fleet whose view has timeouts is asked to."""
        raise NotImplementedError


class DelegatingFleet(Fleet):
    """A fleet that another process drains, such as a DaskWorkerGroup that the sidecar sizes."""

    @abstractmethod
    async def ask_for(self, target: ScaleDownTarget, now: float) -> None:
        """Hands the target to that process. A target lapses unless it is handed over again every few seconds."""


class Scheduler(Protocol):
    """One group's access to its Dask scheduler. A change in `view` triggers a reconcile."""

    @property
    def view(self) -> SchedulerView:
        """The scheduler's latest replies, which may be seconds old."""

    async def fresh_view(self) -> SchedulerView:
        """Waits for a detailed snapshot that is begun after this call. During an outage it returns at once."""

    def configure(self, config: ProbeConfig) -> None:
        """For the whole cluster."""

    def start(self, call: Call, on_end: Callable[[Reply], None]) -> None:
        """`on_end` is called exactly once, whatever becomes of the call or the scheduler. A reconcile follows."""
