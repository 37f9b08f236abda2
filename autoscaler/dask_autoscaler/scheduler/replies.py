"""The shapes and limits that a scheduler's replies must keep to. Decoding skips every other field."""

from typing import Annotated

from msgspec import Meta, Struct, field

from dask_autoscaler.model.load import Demand, Load
from dask_autoscaler.model.snapshot import Worker

MOST_BYTES = 32 * 2**20
MOST_WORKERS = 50_000

Text = Annotated[str, Meta(max_length=1000)]
Count = Annotated[int, Meta(ge=0, le=2**62)]
Amount = Annotated[float, Meta(ge=0, le=1e30)]
Resources = Annotated[dict[Text, Amount], Meta(max_length=100)]
Addresses = Annotated[tuple[Text, ...], Meta(max_length=MOST_WORKERS)]
PER_WORKER = Meta(max_length=MOST_WORKERS)


class _TaskCounts(Struct):
    memory: Count = 0
    executing: Count = 0
    long_running: Count = field(default=0, name="long-running")


class _Metrics(Struct):
    task_counts: _TaskCounts = field(default_factory=_TaskCounts)
    managed_bytes: Amount = 0
    memory: Amount = 0


class WorkerIdentity(Struct):
    """One worker in the reply to `identity`."""

    nthreads: Annotated[int, Meta(ge=0, le=2**20)]
    name: Text | int | None = None
    status: Text = "running"
    memory_limit: Amount | None = None
    resources: Resources | None = None
    last_seen: Amount = 0
    metrics: _Metrics = field(default_factory=_Metrics)

    def as_worker(self, address: str, assigned: int | None) -> Worker:
        counts = self.metrics.task_counts
        return Worker(
            address=address,
            name=address if self.name is None else str(self.name),
            status=self.status,
            threads=max(self.nthreads, 1),
            memory_limit=int(self.memory_limit or 0),
            resources=self.resources or {},
            process_bytes=int(self.metrics.memory),
            held_bytes=int(self.metrics.managed_bytes),
            results=counts.memory,
            running=counts.executing + counts.long_running,
            assigned=assigned,
            last_heartbeat=self.last_seen,
        )


class _Services(Struct):
    dashboard: Annotated[int, Meta(ge=0, le=65535)] | None = None


class Identity(Struct):
    """The reply to `identity`, by RPC or HTTP."""

    workers: Annotated[dict[Text, WorkerIdentity], PER_WORKER]
    services: _Services = field(default_factory=_Services)


class Skipped(Struct):
    """A mapping whose contents we have no use for."""


Retired = Annotated[dict[Text, Skipped], PER_WORKER]


class _ProbedDemand(Struct):
    tasks: Count
    seconds: Amount
    resources: Resources


class ProbedLoad(Struct):
    demands: Annotated[list[_ProbedDemand], Meta(max_length=100)]
    clients: Count
    busy: Addresses
    stranded: Count
    http_prefix: Annotated[str, Meta(pattern=r"^(/[\w.~@%-]+){0,20}$")] | None = None

    def as_load(self) -> Load:
        demands = tuple(Demand(each.tasks, each.seconds, each.resources) for each in self.demands)
        return Load(demands, self.clients, frozenset(self.busy), self.stranded)


class HttpTarget(Struct):
    """The reply to `/api/v1/adaptive_target`."""

    workers: Count


class HttpIdle(Struct):
    """The reply to `/api/v1/check_idle`."""

    idle_since: Amount | None


class HandlerStatus(Struct):
    """How a handler says that it failed. The pickled exception beside these fields is never read."""

    status: Text = ""
    exception_text: str = ""
