"""What a group is using: its rate from the state of its pods, and its share of the probe's usage meter."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from dask_autoscaler.kube.objects import Pod, PodSpec
from dask_autoscaler.kube.pod_resources import Amounts, pod_requests
from dask_autoscaler.pods import WorkerPod
from dask_autoscaler.scheduler.snapshot import Batch, MeteredBatch, MeterReading, SchedulerView
from dask_autoscaler.usage.record import Use

# Figures from a scheduler are capped at this, so that their sum over years still fits in a record.
_MOST_PER_SECOND = 1e9
# A pod's requests are capped for the same reason.
_MOST_REQUESTED = 1e15


def use_per_second(
    pods: Sequence[WorkerPod], scheduler: SchedulerView, slots: int, requests: Mapping[str, float], load: float | None
) -> Use:
    """`slots` and `requests` are an ordinary pod's. `load` is the autoscaler's, in pods, if there is an autoscaler."""
    if not pods:
        return Use()
    snapshot, joined = scheduler.snapshot, [pod for pod in pods if pod.joined]
    meter = snapshot.meter if snapshot else None
    running = sum(pod.running_tasks for pod in joined)
    if load is None:
        # The meter counts runnable tasks for the whole cluster. Each group gets a share in proportion to its threads.
        threads = sum(worker.threads for worker in snapshot.workers) if snapshot else 0
        share = min(len(joined) * slots / threads, 1) if threads else 1
        load = (meter.runnable * share if meter else running) / slots
    waiting_tasks = max(load - sum(pod.staying and not pod.silent for pod in joined), 0) * slots
    states = Counter(_state(pod, scheduler) for pod in pods if pod.objects)
    larger = [pod for pod in pods if pod.is_larger]
    idle_larger = [pod for pod in larger if _state(pod, scheduler) in ("idle", "held")]
    return Use(
        **states,
        unscheduled=sum(bool(pod.objects) and pod.staying and not pod.scheduled for pod in pods),
        working=float(load > 0 or bool(larger and snapshot and snapshot.busy)),
        memory=min(sum(worker.process_bytes for pod in joined for worker in pod.workers) / 1e6, _MOST_PER_SECOND),
        extra_memory=sum(_extra_gib(pod, requests) for pod in larger),
        idle_extra_memory=sum(_extra_gib(pod, requests) for pod in idle_larger),
        tasks=0 if meter else min(running, _MOST_PER_SECOND),  # heartbeats are only samples, so a meter comes first
        load=min(load, _MOST_PER_SECOND),
        queuing=float(waiting_tasks >= 0.5),
        waiting=min(waiting_tasks, _MOST_PER_SECOND),
        results=min(sum(pod.held_bytes for pod in joined) / 1e6, _MOST_PER_SECOND),
    )


def _state(pod: WorkerPod, scheduler: SchedulerView) -> str:
    # No worker can have joined a scheduler that is known not to be running.
    is_unseen = scheduler.snapshot is None and not (scheduler.outage and scheduler.outage.down)
    if pod.staying and pod.running and not pod.joined and (is_unseen or pod.unidentified):
        return "unknown"
    if usage := pod.phase.usage:
        return usage
    busy_workers = scheduler.load.busy_workers if scheduler.load else None
    busy = pod.busy if busy_workers is None else not busy_workers.isdisjoint(pod.addresses)
    if busy:
        return "busy"
    return "held" if pod.holds_results else "idle"


def ordinary_requests(pods: Sequence[WorkerPod]) -> Amounts | None:
    """The requests of a typical ordinary pod. Unlike the template's, they include a sidecar that admission added."""
    ordinary = [pod.object for pod in pods if pod.object and not pod.is_larger]
    # Only pods that have a node are paid for.
    candidates = [pod for pod in ordinary if pod.spec.node_name] or ordinary
    if not candidates:
        return None
    # During a rollout, the pod in the middle has the spec that most of them have.
    by_age = sorted(candidates, key=lambda pod: pod.created)
    return requests_of_pod(by_age[len(by_age) // 2])


def ordinary_requests_from_larger(pods: Sequence[WorkerPod], spec: PodSpec | None) -> Amounts:
    """An ordinary pod's requests, in a group that has had only larger pods. The two differ only in their memory."""
    larger = next((pod.object for pod in pods if pod.is_larger and pod.object), None)
    if larger is None or spec is None:
        return {}
    requests = requests_of_pod(larger)
    if "memory" in requests:
        requests["memory"] = min(requests["memory"], pod_requests(spec).get("memory", 0))
    return requests


def _extra_gib(larger: WorkerPod, ordinary: Mapping[str, float]) -> float:
    own = requests_of_pod(larger.object) if larger.object and larger.scheduled else {}
    return max(own.get("memory", 0) - ordinary.get("memory", 0), 0) / 2**30


def requests_of_pod(pod: Pod) -> Amounts:
    return {name: min(amount, _MOST_REQUESTED) for name, amount in pod_requests(pod.spec).items()}


class MeterBaseline(Struct, frozen=True):
    """The last meter reading, reduced to what the next reading is compared with."""

    started: float | None = None
    # For each of the group's workers: the name of its pod, and its task-seconds.
    workers: Mapping[str, tuple[str, float]] = {}
    last_batch: int = 0

    def task_seconds_of(self, pods: Sequence[WorkerPod]) -> float:
        return sum(self.workers[address][1] for pod in pods for address in pod.addresses if address in self.workers)


class MeterDelta(Struct, frozen=True):
    """What has happened in the group between two meter readings."""

    task_seconds: float = 0.0
    batches: Sequence[Batch] = ()


def read_meter(
    before: MeterBaseline, pods: Sequence[WorkerPod], meter: MeterReading
) -> tuple[MeterBaseline, MeterDelta]:
    """The first reading yields no task-seconds, because the previous operator process may already have counted them."""
    first = before.started is None
    if meter.started != before.started:  # the scheduler or the probe has restarted, and counts from zero
        before = MeterBaseline()
    counted = meter.task_seconds
    # Workers that have left keep their pod for as long as the meter lists them, so that their last tasks count.
    pod_names = {address: pod for address, (pod, _) in before.workers.items() if address in counted}
    pod_names |= {address: pod.name for pod in pods for address in pod.addresses}
    workers = {address: (pod, counted.get(address, 0.0)) for address, pod in pod_names.items()}
    seconds_before = {address: seconds for address, (_, seconds) in before.workers.items()}
    added = sum(max(seconds - seconds_before.get(address, 0), 0) for address, (_, seconds) in workers.items())
    new_batches = (metered for metered in meter.batches if metered.batch.number > before.last_batch)
    delta = MeterDelta(0 if first else added, list(_group_share(new_batches, pod_names)))
    return MeterBaseline(meter.started, workers, meter.last_batch), delta


def _group_share(batches: Iterator[MeteredBatch], pod_names: Mapping[str, str]) -> Iterator[Batch]:
    """Scale each batch by the fraction of its sampled workers that are in this group."""
    for batch, workers in batches:
        if share := sum(address in pod_names for address in workers) / max(len(workers), 1):
            yield replace(
                batch,
                since=round(batch.since, 1),
                until=round(batch.until, 1),
                tasks=max(round(batch.tasks * share), 1),
                seconds=round(batch.seconds * share, 3),
                longest=round(batch.longest, 3),
                expected=round(batch.expected, 3),
            )
