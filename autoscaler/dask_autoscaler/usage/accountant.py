"""Tracks one group's usage from each reconcile to the next, in its ledger and in Prometheus counters."""

from collections.abc import Sequence

from msgspec.structs import replace

from dask_autoscaler.kube.objects import Json, Pod
from dask_autoscaler.placement import place_workers
from dask_autoscaler.plan import Report
from dask_autoscaler.pods import WorkerPod
from dask_autoscaler.runtime.metrics import POD_SECONDS, QUEUING_SECONDS, TASK_SECONDS, THREADS, Series
from dask_autoscaler.scheduler.snapshot import Snapshot
from dask_autoscaler.sizing.profile import MOST_NEEDS, WorkloadProfile
from dask_autoscaler.sizing.stats import UNLIMITED
from dask_autoscaler.usage.ledger import Ledger
from dask_autoscaler.usage.rates import (
    MeterBaseline,
    MeterDelta,
    ordinary_requests,
    ordinary_requests_from_larger,
    read_meter,
    requests_of_pod,
    use_per_second,
)
from dask_autoscaler.usage.record import Companion, Setup, Use

# How often the counters are brought up to date, while a group has pods and nothing changes.
ACCOUNTING_INTERVAL = 30.0


class Accountant:
    """Call `observe` after each reconcile."""

    def __init__(self, metrics: Series) -> None:
        self.ledger = Ledger()
        self._metrics = metrics
        self._baseline = MeterBaseline()
        self._last: Report | None = None
        self._requests: dict[str, float] = {}
        # Each worker's core-seconds when it was last seen, and the companions that still had their nodes then.
        self._cpu_seconds: dict[str, float] = {}
        self._running_companions: list[Companion] = []
        self._needs: tuple[tuple[str, int], ...] = ()

    def observe(self, report: Report, settings: Json | None, now: float, workload_key: str = "") -> None:
        """`settings` are those of the autoscaler that sizes the group, if one does."""
        self._last = report
        requests = ordinary_requests(report.pods)
        if requests is None:
            requests = self._requests or ordinary_requests_from_larger(report.pods, report.stats.spec)
        self._requests = requests
        replicas = report.replicas if settings is None else 0
        setup = Setup(round(now, 1), settings, replicas, self._requests, min(report.max_memory, 2**62))
        self.ledger.note_setup(setup, report.stats.shape, report.stats.startup_times.typical)
        self.ledger.note_learnt(self._learnt(report, workload_key))
        self.catch_up(report.scheduler.snapshot, now)

    def note_companions(self, pods: Sequence[tuple[str, Pod]], now: float) -> None:
        """`pods` are the scheduler's and the runner's, by component. A pod that has since gone counts until `now`."""
        for companion in self._running_companions:
            self.ledger.note_companion(replace(companion, until=round(now, 1)))
        self._running_companions = []
        for component, pod in pods:
            if not pod.spec.node_name:
                continue
            companion = Companion(component, pod.scheduled_at, _ran_until(pod, round(now, 1)), requests_of_pod(pod))
            self.ledger.note_companion(companion)
            if not pod.finished:
                self._running_companions.append(companion)

    def catch_up(self, snapshot: Snapshot | None, now: float) -> None:
        """Account for the time up to `now`, assuming that the pods are still as the last reconcile saw them."""
        if (report := self._last) is None:
            return
        pods, slots, delta = report.pods, report.stats.shape.slots({}), MeterDelta()
        metered = _with_new_workers(pods, snapshot) if snapshot and snapshot is not report.scheduler.snapshot else pods
        if snapshot and snapshot.meter:
            is_first = self._baseline.started is None
            self._baseline, delta = read_meter(self._baseline, metered, snapshot.meter)
            self.ledger.note_meter(self._baseline.task_seconds_of(metered), delta.batches, is_first)
        load = report.decision.load if report.decision else None
        rate = use_per_second(pods, report.scheduler, slots, self._requests, load)
        counted = Use(tasks=delta.task_seconds, cpu=self._measure(metered, snapshot) if snapshot else 0)
        used = self.ledger.note_use(rate, counted, [pod.object.created for pod in pods if pod.object], now)
        for state, seconds in used.by_state.items():
            self._metrics.of(POD_SECONDS, state).inc(seconds)
        self._metrics.of(TASK_SECONDS).inc(used.tasks)
        self._metrics.of(QUEUING_SECONDS).inc(used.queuing)
        self._metrics.of(THREADS).set(slots)

    def close(self, snapshot: Snapshot | None, now: float) -> None:
        """Stop accounting, because the group has been deleted."""
        self.catch_up(snapshot, now)
        self.note_companions((), now)
        self.ledger.note_use(Use(), Use(), (), now)
        self._last = None

    def _measure(self, pods: Sequence[WorkerPod], snapshot: Snapshot) -> float:
        """Notes the pods' peaks, and returns the core-seconds that they have used since the last call."""
        latest, before = {worker.address: worker for worker in snapshot.workers}, self._cpu_seconds
        addresses = (address for pod in pods for address in pod.addresses if address in latest)
        self._cpu_seconds = {address: latest[address].cpu_seconds for address in addresses}
        for pod in pods:
            if not pod.is_larger:
                workers = [latest.get(worker.address, worker) for worker in pod.workers]
                peak_bytes = sum(worker.peak_bytes for worker in workers)
                self.ledger.note_peaks(peak_bytes, sum(worker.peak_cpu for worker in workers))
        return sum(max(seconds - before.get(address, 0), 0) for address, seconds in self._cpu_seconds.items())

    def _learnt(self, report: Report, workload_key: str) -> WorkloadProfile:
        stats, snapshot = report.stats, report.scheduler.snapshot
        if snapshot and snapshot.isolation and not snapshot.isolation.unsupported:
            kinds = (
                kind for kind in snapshot.isolation.kinds if kind.group == report.pool.name and kind.memory < UNLIMITED
            )
            self._needs = tuple((kind.name, kind.memory) for kind in kinds if len(kind.name) < 200)[:MOST_NEEDS]
        if not stats.seen:
            return WorkloadProfile(workload_key)
        return WorkloadProfile(
            workload_key,
            startup_seconds=round(stats.startup_times.typical, 1),
            processes=min(stats.shape.processes, 10_000),
            threads=stats.shape.threads,
            memory=stats.shape.memory and min(stats.shape.memory, 2**62),
            resources=tuple((name, min(amount, 1e18)) for name, amount in stats.shape.resources.items()),
            needs=self._needs,
        )


def _with_new_workers(pods: Sequence[WorkerPod], snapshot: Snapshot) -> list[WorkerPod]:
    """A short job can end before any reconcile has seen its workers join."""
    placement = place_workers(snapshot.workers, [pod_object for pod in pods for pod_object in pod.objects])
    return [replace(pod, workers=placement.workers_in(*pod.objects) or pod.workers) for pod in pods]


def _ran_until(pod: Pod, now: float) -> float:
    """When a finished pod's last container ended. For any other pod, `now`."""
    ends = (container.state.terminated for container in pod.status.container_statuses if pod.finished)
    last_end = max((end.finished_at.timestamp() for end in ends if end and end.finished_at), default=now)
    return min(last_end, now)
