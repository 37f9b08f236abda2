"""What a scheduler says of its workers."""

import math
from collections.abc import Mapping
from enum import StrEnum
from functools import cached_property

from msgspec import Struct
from msgspec.structs import replace

from dask_autoscaler.model.load import Load


class Transport(StrEnum):
    """The way that a removal was decided."""

    HTTP = "http"
    RPC = "rpc"
    LIFO = "lifo"


class Worker(Struct, frozen=True):
    """One worker process. Its counts and sizes come by heartbeat, so they may be seconds old."""

    address: str
    name: str = ""
    status: str = "running"
    threads: int = 1
    memory_limit: int = 0
    resources: Mapping[str, float] = {}
    process_bytes: int = 0
    held_bytes: int = 0
    results: int = 0
    running: int = 0
    # The scheduler's own count of the tasks that it gave this worker, which is never late. Detailed snapshots only.
    assigned: int | None = None
    # By the scheduler's clock.
    last_heartbeat: float = 0.0
    # For how long we have known of it.
    age: float = math.inf

    @property
    def host(self) -> str:
        return self.address.rpartition("://")[2].rpartition(":")[0].strip("[]")

    @property
    def accepting(self) -> bool:
        return self.status == "running"

    @property
    def cordoned(self) -> bool:
        return self.status == "closing_gracefully"

    @property
    def busy(self) -> bool:
        return bool(self.running if self.assigned is None else self.assigned)

    @property
    def holds_results(self) -> bool:
        return bool(self.results or self.held_bytes)


class Snapshot(Struct, frozen=True, dict=True):
    """The scheduler's workers at one time. A detailed one adds what a drain must know."""

    taken_at: float
    workers: tuple[Worker, ...]
    transport: Transport = Transport.RPC
    busy: bool = False
    # When the last task ended, by the scheduler's clock; None while busy, or where it will not say.
    idle_since: float | None = None
    detailed: bool = False
    # Addresses of the workers that no shuffle or seceded task protects, the best to close first.
    ranking: tuple[str, ...] | None = None
    can_cordon: bool = True

    @property
    def holds_results(self) -> bool:
        return any(worker.holds_results for worker in self.workers)

    @property
    def has_work(self) -> bool:
        return self.busy or self.holds_results

    @cached_property
    def ranks(self) -> Mapping[str, int]:
        return {address: rank for rank, address in enumerate(self.ranking or ())}

    @property
    def gist(self) -> object:
        """What a decision could turn on; the rest changes with every heartbeat."""
        workers = [(each.address, each.status, each.held_bytes, each.running > 0) for each in self.workers]
        return self.transport, self.busy, self.idle_since, workers

    def following(self, before: "Snapshot | None") -> "Snapshot":
        """This snapshot with what only a series of them can tell."""
        gap = self.taken_at - before.taken_at if before else 0
        ages = {worker.address: worker.age + gap for worker in before.workers} if before else {}
        return replace(self, workers=tuple(replace(each, age=ages.get(each.address, 0)) for each in self.workers))


class Outage(Struct, frozen=True):
    """A time in which the scheduler has given no usable answer."""

    since: float
    cause: str
    # It accepts connections but does not reply, as a scheduler does while it digests a large graph.
    slow: bool = False
    # The port is closed: the fault is the scheduler's, and not in the way to it.
    down: bool = False


class SchedulerView(Struct, frozen=True):
    """The latest word from a scheduler: a snapshot or an outage, or neither before the first poll has ended."""

    snapshot: Snapshot | None = None
    outage: Outage | None = None
    # Only while someone wants it.
    load: Load | None = None
    load_failure: str = ""

    @property
    def asking(self) -> bool:
        return self.snapshot is None and self.outage is None
