"""What a scheduler says of its workers, and of the work that they have finished."""

import math
from collections.abc import Mapping
from enum import StrEnum
from functools import cached_property
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct
from msgspec.structs import replace

from dask_autoscaler.scheduler.isolation import Death, IsolationReport, Need
from dask_autoscaler.scheduler.load import Load
from dask_autoscaler.text import plain

_Count = Annotated[int, Meta(ge=0, le=10**12)]
_Seconds = Annotated[float, Meta(ge=0, le=1e12)]
# In place of a function's hash, where the tasks of several are counted together. No duration is remembered for it.
SEVERAL_FUNCTIONS = 0
# A worker that has sent no heartbeat for this long is hung, or in a task that holds the GIL.
SILENT_AFTER = 15.0
# Silence is counted only while the scheduler answers, since one that stalls hears no heartbeats either.
_LONGEST_GAP = 5.0
# Once a task has run for this long, node autoscalers are asked not to remove its node.
LONG_TASK = 120.0
# A cancelled task that has kept its thread for this long is not expected to end soon.
_LINGERING_AFTER = 5.0


class Batch(Struct, frozen=True, array_like=True):
    """Finished tasks of one task group that were submitted together. Stored as an array: add fields only at the end."""

    # Each scheduler process numbers its batches from 1.
    number: _Count
    since: _Seconds
    until: _Seconds
    tasks: _Count
    # The running time of all the tasks together, and of the longest one.
    seconds: _Seconds
    longest: _Seconds
    # How many of the tasks could run in parallel.
    width: _Count
    # Dask's estimate of one task's duration at submission, or -1 if it had never timed such a task.
    expected: Annotated[float, Meta(ge=-1, le=1e12)] = -1
    # Hashes of the names of the tasks' prefix and task group.
    function: _Count = SEVERAL_FUNCTIONS
    group: _Count = 0
    # The batches that this one depended on. Numbers repeat after a restart, so each means the latest earlier match.
    after: Annotated[tuple[_Count, ...], Meta(max_length=8)] = ()
    is_shuffle_barrier: bool = False
    # How many submissions were merged into this batch to shrink the record. A replay spreads them evenly.
    rounds: Annotated[int, Meta(ge=1, le=10**12)] = 1


class MeteredBatch(NamedTuple):
    """A batch, with the workers that ran its last few tasks."""

    batch: Batch
    workers: tuple[str, ...]


class MeterReading(Struct, frozen=True):
    """What the probe has counted since `started`, by worker address. It includes the last few hundred that left."""

    started: float
    task_seconds: Mapping[str, float] = {}
    # Tasks that are running, or wait only for a thread.
    runnable: int = 0
    # The latest few hundred batches, oldest first.
    batches: tuple[MeteredBatch, ...] = ()
    # Some of the resources and workers that tasks are restricted to, and that no running worker matches.
    unmet: tuple[str, ...] = ()
    # Only while the probe cannot count the load: the needs of isolated tasks, each with how many were seen to have it.
    isolated: tuple[tuple[Need, int], ...] = ()
    # When a client last gathered or scattered data, by the scheduler's clock. 0 if none has.
    last_transfer: float = 0.0

    @property
    def last_batch(self) -> int:
        return self.batches[-1].batch.number if self.batches else 0


class Transport(StrEnum):
    """How a removal was agreed with the scheduler; `LIFO` where it was not."""

    HTTP = "http"
    RPC = "rpc"
    LIFO = "lifo"


class Untransferable(NamedTuple):
    """The results that only one worker holds, and that no other could take. The rest describes one of them."""

    results: Annotated[int, Meta(ge=1, le=2**62)]
    key: Annotated[str, Meta(max_length=1000)]
    # If so, it was the recipients that could not load it, and a new worker might.
    can_be_pickled: bool
    error: Annotated[str, Meta(max_length=1000)]

    def __str__(self) -> str:
        why = "cannot be loaded by any other worker" if self.can_be_pickled else "cannot be pickled"
        others = f", and {self.results - 1} more cannot be copied either" if self.results > 1 else ""
        return f"the result {plain(self.key, 100)} {why} ({plain(self.error, 100)}){others}"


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
    # Its tasks that have their inputs, and wait for a thread or a resource.
    backlog: int = 0
    # The scheduler's own count of the tasks that it gave this worker, which is never late. Detailed snapshots only.
    assigned: int | None = None
    # By the scheduler's clock.
    last_heartbeat: float = 0.0
    # For how long its oldest running task has run. Only the probe tells this.
    longest_task: float | None = None
    # False where the scheduler gave only the worker's name. We then assume a running task and a result.
    described: bool = True
    # For how long the worker has been known to us, has sent no heartbeat, and has been running tasks.
    age: float = math.inf
    silent_for: float = 0.0
    busy_for: float = 0.0
    # The part of `held_bytes` that is on disk.
    spilled_bytes: int = 0
    # The cores that it is using. Since we first saw it: its core-seconds, and the most cores and bytes in a snapshot.
    cpu: float = 0.0
    cpu_seconds: float = 0.0
    peak_cpu: float = 0.0
    peak_bytes: int = 0
    # For a preemptible worker: the part of `held_bytes` that has no backup.
    bytes_at_risk: int = 0
    # How many of its results cannot be computed again, and have found no place for a backup.
    lacking_backup: int = 0
    # Known only once a copy has been tried. Detailed snapshots tell this, and those of a cluster that has backups.
    untransferable: Untransferable | None = None
    # Tasks that were cancelled and have yet to end, and for how long it has had any. The scheduler has forgotten them.
    cancelled: int = 0
    cancelled_for: float = 0.0
    # It has registered, and takes no task until it has set up the users' plugins. Only the probe tells this.
    is_setting_up: bool = False

    @property
    def host(self) -> str:
        return self.address.rpartition("://")[2].rpartition(":")[0].strip("[]")

    @property
    def accepting(self) -> bool:
        return self.status == "running" and not (self.silent or self.is_setting_up)

    @property
    def paused(self) -> bool:
        """A silent worker's status is too old to go by."""
        return self.status == "paused" and not self.silent

    @property
    def unmanaged_bytes(self) -> int:
        """The memory of its process that is not results."""
        return self.process_bytes - max(self.held_bytes - self.spilled_bytes, 0)

    @property
    def stalled(self) -> bool:
        """Whether it starts no task for now, unlike a worker that is only still starting."""
        is_blocked = self.silent or self.cancelled_threads >= self.threads
        return not self.is_setting_up and (self.status not in ("init", "running") or is_blocked)

    @property
    def cancelled_threads(self) -> int:
        """The threads that cancelled tasks keep. Dask cannot stop a task that has begun."""
        return max(min(self.cancelled, self.threads - self.running), 0) if self.cancelled_for >= _LINGERING_AFTER else 0

    @property
    def silent(self) -> bool:
        return self.silent_for >= SILENT_AFTER

    @property
    def runs_long_task(self) -> bool:
        return (self.busy_for if self.longest_task is None else self.longest_task) >= LONG_TASK

    @property
    def needs_backup(self) -> bool:
        return bool(self.bytes_at_risk or self.lacking_backup)

    @property
    def cordoned(self) -> bool:
        return self.status == "closing_gracefully"

    @property
    def busy(self) -> bool:
        return bool(self.running if self.assigned is None else self.assigned)

    @property
    def holds_results(self) -> bool:
        return bool(self.results or self.held_bytes)


class Exit(NamedTuple):
    """The scheduler's record of a worker that has gone."""

    assigned: int
    lost_results: int
    # Those that outlived it because we had copied them.
    saved_results: int = 0


class Holdings(NamedTuple):
    """A worker's own results, and the backups that it holds besides. Decisions are made as if there were no backups."""

    results: Annotated[int, Meta(ge=0, le=2**62)]
    held_bytes: Annotated[int, Meta(ge=0, le=2**62)]
    backup_bytes: Annotated[int, Meta(ge=0, le=2**62)]
    bytes_at_risk: Annotated[int, Meta(ge=0, le=2**62)]
    untransferable: Untransferable | None = None
    lacking_backup: Annotated[int, Meta(ge=0, le=2**62)] = 0

    def of(self, worker: Worker) -> Worker:
        return replace(
            worker,
            results=self.results,
            held_bytes=self.held_bytes,
            process_bytes=max(worker.process_bytes - self.backup_bytes, 0),
            bytes_at_risk=self.bytes_at_risk,
            untransferable=self.untransferable,
            lacking_backup=self.lacking_backup,
        )


class Replicated(NamedTuple):
    """All the results that are held by exactly these workers, of which there are several."""

    holders: frozenset[str]
    results: int
    nbytes: int


class Snapshot(Struct, frozen=True, dict=True):
    """The scheduler's workers at one time. A detailed snapshot adds what a drain must know."""

    taken_at: float
    workers: tuple[Worker, ...]
    transport: Transport = Transport.RPC
    busy: bool = False
    # When the last task ended, by the scheduler's clock. None while it is busy, or if `check_idle` is blocked.
    idle_since: float | None = None
    detailed: bool = False
    # Addresses of the workers that no shuffle or seceded task protects, the best to close first.
    ranking: tuple[str, ...] | None = None
    # By address, for the last few hundred workers that have gone. Only the probe tells these.
    exits: Mapping[str, Exit] = {}
    # A result that is not counted here is taken to have only one copy.
    replicated: tuple[Replicated, ...] = ()
    # A client's `restart` is waiting for its workers to come back. Only the probe tells this.
    restarting: bool = False
    # The workers that a client has been told hold its results, and may come back to. Only the probe tells these.
    located: frozenset[str] = frozenset()
    # The probe keeps new shuffles off cordoned workers.
    shuffles_avoid_cordons: bool = False
    meter: MeterReading | None = None
    # Those of the last minute or so.
    deaths: tuple[Death, ...] = ()
    # Set while any group has orders for the probe.
    isolation: IsolationReport | None = None

    @property
    def holds_results(self) -> bool:
        return any(worker.holds_results for worker in self.workers)

    @property
    def has_work(self) -> bool:
        return self.busy or self.holds_results

    @cached_property
    def ranks(self) -> Mapping[str, int]:
        return {address: rank for rank, address in enumerate(self.ranking or ())}

    @cached_property
    def silent_workers(self) -> tuple[str, ...]:
        return tuple(worker.address for worker in self.workers if worker.silent)

    @property
    def summary(self) -> object:
        """The parts whose change calls for a reconcile. The rest changes with every heartbeat."""
        workers = [
            (w.address, w.status, w.held_bytes, w.bytes_at_risk, w.running > 0, w.silent, w.runs_long_task)
            for w in self.workers
        ]
        meter = self.meter and (self.meter.runnable, self.meter.last_batch, self.meter.unmet, self.meter.last_transfer)
        has_backlog = any(each.backlog for each in self.workers)
        without_backup = [(w.untransferable, w.lacking_backup) for w in self.workers if w.needs_backup]
        held_up = [
            (w.address, w.cancelled_threads, w.backlog > 0)
            for w in self.workers
            if w.is_setting_up or w.cancelled_threads
        ]
        tasks = self.busy, self.idle_since, has_backlog, meter, held_up
        return self.transport, workers, without_backup, tasks, self.deaths, self.isolation

    def following(self, before: "Snapshot | None") -> "Snapshot":
        """This snapshot, with each worker's age, silence, use and peaks counted on from the snapshot `before`."""
        gap = self.taken_at - before.taken_at if before else 0
        known = {worker.address: worker for worker in before.workers} if before else {}
        newest = max((worker.last_heartbeat for worker in self.workers), default=0)
        # Dask slows its heartbeats by a second for each 200 workers.
        interval = len(self.workers) / 200

        def followed(worker: Worker) -> Worker:
            last = known.get(worker.address)
            silent_for = newest - worker.last_heartbeat - interval
            if last and last.last_heartbeat == worker.last_heartbeat:
                silent_for = max(silent_for, last.silent_for + min(gap, _LONGEST_GAP) / (1 + interval / SILENT_AFTER))
            return replace(
                worker,
                age=last.age + gap if last else 0,
                silent_for=max(silent_for, 0) if worker.described else 0,
                busy_for=last.busy_for + gap if last and last.running and worker.running else 0,
                cancelled_for=last.cancelled_for + gap if last and last.cancelled and worker.cancelled else 0,
                cpu_seconds=last.cpu_seconds + worker.cpu * gap if last else 0,
                peak_cpu=max(worker.cpu, last.peak_cpu if last else 0),
                peak_bytes=max(worker.process_bytes, last.peak_bytes if last else 0),
            )

        return replace(self, workers=tuple(map(followed, self.workers)))


class Outage(Struct, frozen=True):
    """A time in which the scheduler has given no usable answer."""

    since: float
    cause: str
    # The scheduler accepts connections but does not reply, as happens while it takes in a large graph.
    slow: bool = False
    # The scheduler's port is closed, so its process has ended: the network is not to blame.
    down: bool = False


class SchedulerView(Struct, frozen=True):
    """The latest news of a scheduler: a snapshot or an outage, or neither before the first poll has ended."""

    snapshot: Snapshot | None = None
    outage: Outage | None = None
    # Set only while an autoscaler asks for the load.
    load: Load | None = None
    load_failure: str = ""

    @property
    def asking(self) -> bool:
        return self.snapshot is None and self.outage is None

    @property
    def isolates_tasks(self) -> bool:
        return bool(self.snapshot and self.snapshot.isolation and self.snapshot.isolation.is_active)
