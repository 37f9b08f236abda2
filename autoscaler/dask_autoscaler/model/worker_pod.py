"""What the engine needs from a set of worker pods. The operator and the sidecar differ only in this."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from dask_autoscaler.model.drain import Cause, Drain
from dask_autoscaler.model.objects import Pod
from dask_autoscaler.model.problems import Problem
from dask_autoscaler.model.snapshot import Worker


@dataclass(frozen=True, slots=True)
class Member:
    """One worker pod, or the place for one: the unit that is counted, drained and removed."""

    uid: str
    deployment: str
    created: float
    pod: Pod | None = None
    workers: tuple[Worker, ...] = ()
    # It runs and has no known worker, but a worker that maps to no pod might be its.
    unidentified: bool = False
    outdated: bool = False
    drain: Drain | None = None
    problem: Problem | None = None
    # Where the fleet cannot pick its pods freely, a member can go only after all those of a lower tier.
    tier: int = 0

    @property
    def name(self) -> str:
        return self.pod.name if self.pod else self.deployment

    @property
    def running(self) -> bool:
        return self.pod is not None and self.pod.running

    @property
    def joined(self) -> bool:
        return bool(self.workers)

    @property
    def staying(self) -> bool:
        return self.drain is None

    @property
    def cause(self) -> Cause | None:
        return self.drain.cause if self.drain else None

    @property
    def addresses(self) -> tuple[str, ...]:
        return tuple(worker.address for worker in self.workers)

    @property
    def busy(self) -> bool:
        return any(worker.busy for worker in self.workers)

    @property
    def running_tasks(self) -> int:
        return sum(worker.running for worker in self.workers)

    @property
    def holds_results(self) -> bool:
        return any(worker.holds_results for worker in self.workers)

    @property
    def held_bytes(self) -> int:
        return sum(worker.held_bytes for worker in self.workers)

    @property
    def past_recall(self) -> bool:
        """Whether its drain can only go forward, because a cordon cannot be undone."""
        return not self.workers or any(worker.cordoned for worker in self.workers)


@dataclass(frozen=True)
class Wish:
    """How far an autoscaler would like the fleet to shrink, where that costs no work."""

    size: int
    size_with_results: int
    # What the load calls for right now, without the delays.
    needed: int


@dataclass(frozen=True)
class Goal:
    replicas: int
    wish: Wish | None = None
    max_surge: int = 0
    max_unavailable: int = 0
    # Why no pod can be removed for now, if that is so.
    frozen: str = ""


class Fleet(Protocol):
    async def record(self, member: Member, drain: Drain | None) -> None:
        """Store or erase a drain on the member's Kubernetes object, for a successor to resume."""

    async def remove(self, members: Sequence[Member], replicas: int) -> Sequence[Member]:
        """Lower the stored count to `replicas` and delete these pods. Returns those that could go."""
