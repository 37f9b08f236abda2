"""What a scheduler reports, as values."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property


class Transport(StrEnum):
    """The way that a removal was decided."""

    HTTP = "http"
    RPC = "rpc"
    LIFO = "lifo"


@dataclass(frozen=True, slots=True)
class Worker:
    """One worker process. Its counts and sizes come by heartbeat, so they may be seconds old."""

    address: str
    name: str = ""
    status: str = "running"
    threads: int = 1
    memory_limit: int = 0
    resources: Mapping[str, float] = field(default_factory=dict)
    process_bytes: int = 0
    held_bytes: int = 0
    results: int = 0
    running: int = 0
    # The scheduler's own count of the tasks that it gave this worker, which is never late. Surveys only.
    assigned: int | None = None
    last_heartbeat: float = 0.0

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


@dataclass(frozen=True)
class Snapshot:
    """The scheduler's workers at one time. A survey adds what a drain must know."""

    taken_at: float
    workers: tuple[Worker, ...]
    transport: Transport = Transport.RPC
    busy: bool = False
    # When the last task ended, by the scheduler's clock; None while busy, or where it will not say.
    idle_since: float | None = None
    surveyed: bool = False
    # Addresses of the workers that no shuffle or seceded task protects, the best to close first.
    ranking: tuple[str, ...] | None = None

    @property
    def holds_results(self) -> bool:
        return any(worker.holds_results for worker in self.workers)

    @property
    def has_work(self) -> bool:
        return self.busy or self.holds_results

    @cached_property
    def ranks(self) -> Mapping[str, int]:
        return {address: rank for rank, address in enumerate(self.ranking or ())}


@dataclass(frozen=True)
class Demand:
    """The tasks, running or ready to run, that need the same Dask resources."""

    tasks: int
    seconds: float
    resources: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Load:
    """The work in hand. The optional parts are None where the scheduler blocks the load probe."""

    demands: tuple[Demand, ...] = ()
    clients: int | None = None
    busy_workers: frozenset[str] | None = None
    # Tasks restricted to particular workers that are not there; no new pod would help them.
    stranded: int = 0


@dataclass(frozen=True)
class Outage:
    since: float
    cause: str
    # It accepts connections but does not reply, as a scheduler does while it digests a large graph.
    slow: bool = False
    # The port is closed: the fault is the scheduler's, and not in the way to it.
    down: bool = False
