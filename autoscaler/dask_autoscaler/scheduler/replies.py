"""The shapes and limits that a scheduler's replies must keep to. Decoding skips every other field."""

import math
from collections.abc import Sequence
from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta, Struct, field
from msgspec.structs import replace

from dask_autoscaler.probe.contract import MOST_DEATHS, MOST_EXITS, MOST_HOLDER_SETS
from dask_autoscaler.probe.meter import MOST_BATCHES, WORKERS_SAMPLED
from dask_autoscaler.probe.tally import MOST_COHORTS, MOST_DEPENDENCIES
from dask_autoscaler.scheduler.isolation import Death, Need
from dask_autoscaler.scheduler.load import CapacityRequest, Load, Stage
from dask_autoscaler.scheduler.snapshot import Batch, Holdings, MeteredBatch, MeterReading, Untransferable, Worker
from dask_autoscaler.settings import MOST_REPLICAS
from dask_autoscaler.text import format_duration, plain
from dask_autoscaler.units import parse_duration

MOST_BYTES = 32 * 2**20
MOST_WORKERS = 50_000

Text = Annotated[str, Meta(max_length=1000)]
Count = Annotated[int, Meta(ge=0, le=2**62)]
Amount = Annotated[float, Meta(ge=0, le=1e30)]
Resources = Annotated[dict[Text, Amount], Meta(max_length=100)]
Addresses = Annotated[tuple[Text, ...], Meta(max_length=MOST_WORKERS)]
_Requests = Annotated[str, Meta(max_length=4000)]
PER_WORKER = Meta(max_length=MOST_WORKERS)


class _TaskCounts(Struct):
    memory: Count = 0
    ready: Count = 0
    constrained: Count = 0
    executing: Count = 0
    cancelled: Count = 0
    long_running: Count = field(default=0, name="long-running")


class _Spilled(Struct):
    # The size that the results had in memory, which is how `managed_bytes` counts them.
    memory: Amount = 0


class _Metrics(Struct):
    task_counts: _TaskCounts = field(default_factory=_TaskCounts)
    managed_bytes: Amount = 0
    spilled_bytes: _Spilled = field(default_factory=_Spilled)
    memory: Amount = 0
    # In percent of a core.
    cpu: Annotated[float, Meta(ge=-1e6, le=1e6)] = 0


class WorkerDetails(NamedTuple):
    """From the probe. The counts are the scheduler's own, so they are never a heartbeat late."""

    assigned: Count
    results: Count
    held_bytes: Count
    longest_task: Annotated[float, Meta(le=1e30)]


class SyncReply(Struct):
    """Its sections are decoded one by one, so that a bad one does not cost us the others. A missing one is empty."""

    # By section: why its feature has stopped.
    failures: Annotated[dict[Text, str], Meta(max_length=20)]
    isolation: msgspec.Raw = msgspec.Raw()
    deaths: msgspec.Raw = msgspec.Raw()
    setting_up: msgspec.Raw = msgspec.Raw()
    holdings: msgspec.Raw = msgspec.Raw()
    workers: msgspec.Raw = msgspec.Raw()
    meter: msgspec.Raw = msgspec.Raw()
    has_lines_pending: bool | None = None


# By address: the `last_seen` of each worker that has sent no heartbeat yet.
ProbedSettingUp = Annotated[dict[Text, Amount], PER_WORKER]
ProbedHoldings = Annotated[dict[Text, Holdings], PER_WORKER]


class ProbedWorkers(Struct):
    """The section "workers" of the reply to `sync`."""

    workers: Annotated[dict[Text, WorkerDetails], PER_WORKER]
    exits: Annotated[dict[Text, tuple[Count, Count, Count]], Meta(max_length=MOST_EXITS)]
    # (holders, results, bytes) for a sample of the results that have more than one holder.
    replicated: Annotated[list[tuple[Addresses, Count, Count]], Meta(max_length=MOST_HOLDER_SETS)]
    untransferable: Annotated[dict[Text, Untransferable], PER_WORKER] = {}
    restarting: bool = False
    located: Addresses = ()
    shuffles_avoid_cordons: bool = False


class WorkerIdentity(Struct):
    """One worker in the reply to `identity`."""

    nthreads: Annotated[int, Meta(ge=0, le=2**20)]
    name: Text | int | None = None
    status: Text = "running"
    memory_limit: Amount | None = None
    resources: Resources | None = None
    last_seen: Amount = 0
    metrics: _Metrics = field(default_factory=_Metrics)

    def as_worker(self, address: str) -> Worker:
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
            spilled_bytes=int(self.metrics.spilled_bytes.memory),
            cpu=max(self.metrics.cpu, 0) / 100,
            results=counts.memory,
            running=counts.executing + counts.long_running,
            backlog=counts.ready + counts.constrained,
            last_heartbeat=self.last_seen,
            cancelled=counts.cancelled,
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


class _ProbedStage(Struct):
    """The fields of `Stage`, in their order, with limits."""

    waiting: Count
    ready: Count
    running: Count
    stranded: Count
    seconds: Amount | None
    elapsed: Amount
    resources: Resources
    pinned: bool
    after: Annotated[tuple[Count, ...], Meta(max_length=MOST_DEPENDENCIES)]
    speculative: bool = False
    need: Need | None = None
    unmovable: Count = 0
    function: Count = 0
    timed: Count = 0


class ProbedLoad(Struct):
    """The reply of the probe's `load` handler."""

    version: tuple[Count, Count, bool, _Requests]
    time: Amount
    stages: Annotated[list[_ProbedStage], Meta(max_length=2 * MOST_COHORTS)]
    clients: Count
    busy: Addresses
    pinned: Addresses
    submissions: Count
    worker_changes: Count
    waiting_shuffle: Count
    requests: _Requests
    http_prefix: Annotated[str, Meta(pattern=r"^(/[\w.~@%-]+){0,20}$")] | None = None
    unmovable: Addresses = ()
    work_stealing: bool = True
    steal_failure: Text = ""
    waiting_scatters: Count = 0
    awaits_threads: bool = False
    awaits_worker: bool = False
    located: Addresses = ()

    def __post_init__(self) -> None:
        if any(index >= len(self.stages) for stage in self.stages for index in stage.after):
            raise ValueError("a stage depends on one that is not there")

    def as_load(self, requests: tuple[CapacityRequest, ...], bad_request: str) -> Load:
        return Load(
            stages=tuple(Stage(*msgspec.structs.astuple(each)) for each in self.stages),
            clients=self.clients,
            busy_workers=frozenset(self.busy),
            pinned_workers=frozenset(self.pinned),
            unmovable_workers=frozenset(self.unmovable),
            work_stealing=self.work_stealing,
            submissions=self.submissions,
            waiting_scatters=self.waiting_scatters,
            awaits_threads=self.awaits_threads,
            awaits_worker=self.awaits_worker,
            located_workers=frozenset(self.located),
            waiting_shuffle=self.waiting_shuffle,
            requests=requests,
            bad_request=bad_request,
            steal_failure=plain(self.steal_failure, 400),
        )


class ProbedMeter(Struct):
    """The section "meter" of the reply to `sync`."""

    started: Amount
    time: Amount
    task_seconds: Annotated[dict[Text, Annotated[float, Meta(ge=0, le=1e12)]], PER_WORKER]
    runnable: Count
    batches: Annotated[
        list[tuple[Batch, Annotated[tuple[Text, ...], Meta(max_length=WORKERS_SAMPLED)]]], Meta(max_length=MOST_BATCHES)
    ]
    unmet: Annotated[tuple[Text, ...], Meta(max_length=100)] = ()
    isolated: Annotated[tuple[tuple[Need, Count], ...], Meta(max_length=MOST_COHORTS)] = ()
    last_transfer: Amount = 0

    def as_meter(self, before: MeterReading | None, now: float) -> MeterReading:
        """Adds the new batches to those of the previous reading, with their times converted to our clock."""

        def ours(moment: float) -> float:
            return min(max(moment + now - self.time, 0), now)

        earlier = before.batches if before and before.started == self.started else ()
        new = (
            MeteredBatch(replace(batch, since=ours(batch.since), until=ours(batch.until)), workers)
            for batch, workers in self.batches
        )
        batches = (*earlier, *new)[-MOST_BATCHES:]
        reading = MeterReading(self.started, self.task_seconds, self.runnable, batches, self.unmet, self.isolated)
        return replace(reading, last_transfer=self.last_transfer)


class ProbedDeaths(Struct):
    """The section "deaths" of the reply to `sync`."""

    time: Amount
    deaths: Annotated[list[Death], Meta(max_length=MOST_DEATHS)]

    def as_deaths(self, before: Sequence[Death], now: float) -> tuple[Death, ...]:
        """With their times converted to our clock, once for each."""
        times = {(each.address, each.number): min(each.time + now - self.time, now) for each in self.deaths}
        times |= {(each.address, each.number): each.time for each in before}
        return tuple(replace(each, time=times[each.address, each.number]) for each in self.deaths)


class _NamedWorker(Struct):
    address: Text
    name: Text | int | None = None


class HttpWorkers(Struct):
    """The reply to `/api/v1/get_workers`."""

    workers: Annotated[list[_NamedWorker], PER_WORKER]

    def as_workers(self) -> tuple[Worker, ...]:
        """Only names are known, so each worker is assumed to be busy and to hold results."""
        return tuple(
            Worker(each.address, str(each.name), running=1, results=1, described=False) for each in self.workers
        )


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


LONGEST_REQUEST = 3600.0
# The probe dates each request by the scheduler's clock, which may have been set back a little since.
_CLOCK_STEP = 1.0
_EXAMPLE = '{"pods": 10, "for": "10m"}'


class _RequestedCapacity(Struct, forbid_unknown_fields=True):
    pods: Annotated[int, Meta(ge=0, le=MOST_REPLICAS)]
    since: float
    duration: str | float = msgspec.field(default="10m", name="for")
    group: Annotated[str, Meta(max_length=253)] = ""
    # The probe ends any other request when the last client has left.
    detach: bool = False


def read_requests(text: str, scheduler_time: float, now: float) -> tuple[tuple[CapacityRequest, ...], str]:
    """The requests that have not expired, and a message for the user if the metadata is invalid."""
    unexpired = []
    try:
        for request in msgspec.json.decode(text, type=list[_RequestedCapacity]):
            if (seconds := parse_duration(request.duration)) > LONGEST_REQUEST:
                raise ValueError(f"{request.duration!r} is longer than {format_duration(LONGEST_REQUEST)}")
            if request.since > scheduler_time + _CLOCK_STEP:
                raise ValueError("its `since` is in the future")
            if (left := seconds - max(scheduler_time - request.since, 0)) > 0:
                unexpired.append(CapacityRequest(request.pods, math.ceil(now + left), request.group))
    except (msgspec.DecodeError, RecursionError, ValueError) as error:
        return (), plain(f'the "dask-autoscaler" metadata is ignored ({error}): write it like {_EXAMPLE}', 400)
    return tuple(unexpired), ""
