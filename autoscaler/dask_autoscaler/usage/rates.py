"""What a group is using at one moment."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

from dask_autoscaler.model.snapshot import SchedulerView
from dask_autoscaler.model.units import parse_quantity
from dask_autoscaler.model.worker_pod import WorkerPod
from dask_autoscaler.usage.record import Use


def use_per_second(pods: Sequence[WorkerPod], scheduler: SchedulerView, slots: int, load: float | None) -> Use:
    """`load` is the autoscaler's figure, where there is one. A pod has `slots` threads."""
    if not pods:
        return Use()
    snapshot, joined = scheduler.snapshot, [pod for pod in pods if pod.joined]
    meter = snapshot.meter if snapshot else None
    running = sum(pod.running_tasks for pod in joined)
    if load is None:
        # Tasks that have no thread are shared among the groups by their threads.
        threads = sum(worker.threads for worker in snapshot.workers) if snapshot else 0
        share = min(len(joined) * slots / threads, 1) if threads else 1
        load = (meter.runnable * share if meter else running) / slots
    unserved = max(load - sum(pod.staying and not pod.silent for pod in joined), 0) * slots
    states = Counter(_state(pod, scheduler) for pod in pods if pod.objects)
    return Use(
        **states,
        tasks=0 if meter else running,  # the meter is exact, where heartbeats are only samples
        load=load,
        queuing=float(unserved >= 0.5),
        waiting=unserved,
        results=sum(pod.held_bytes for pod in joined) / 1e6,
    )


def _state(pod: WorkerPod, scheduler: SchedulerView) -> str:
    if pod.drain:
        return "draining"
    if not pod.joined:
        return "unknown" if pod.running and (scheduler.snapshot is None or pod.unidentified) else "starting"
    known = scheduler.load.busy_workers if scheduler.load else None
    if pod.busy if known is None else not known.isdisjoint(pod.addresses):
        return "busy"
    return "held" if pod.holds_results else "idle"


def requests_of(pods: Sequence[WorkerPod]) -> dict[str, float] | None:
    """Of the newest pod itself, so that defaults and injected containers count."""
    newest = max((pod.object for pod in pods if pod.object), key=lambda pod: pod.created, default=None)
    if newest is None:
        return None
    amounts: dict[str, float] = {}
    for container in newest.spec.containers:
        for name, quantity in container.resources.requests.items():
            with suppress(ValueError):
                amounts[name] = amounts.get(name, 0) + parse_quantity(quantity)
    return amounts
