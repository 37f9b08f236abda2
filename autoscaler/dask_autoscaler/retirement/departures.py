"""What to report of a pod that has left."""

from collections.abc import Sequence

from dask_autoscaler.model.departure import Departure, Outcome
from dask_autoscaler.model.drain import Cause
from dask_autoscaler.model.snapshot import Snapshot, Transport
from dask_autoscaler.model.worker_pod import WorkerPod
from dask_autoscaler.retirement.blockers import REFUSED
from dask_autoscaler.retirement.calls import CallLog
from dask_autoscaler.retirement.progress import Progress
from dask_autoscaler.retirement.steps import Cancel, Remove, Step

_NO_PROGRESS = Progress()


def of_removal(step: Remove, calls: CallLog) -> Departure:
    progress = calls.progress.get(step.pod.uid, _NO_PROGRESS)
    pod = step.pod if step.pod.joined else progress.as_called or step.pod
    saved = progress.retired_by is not None or not step.pod.joined
    return Departure(pod, step.cause, step.outcome, step.transport or calls.last_transport or Transport.RPC, saved)


def of_refusals(steps: Sequence[Step], snapshot: Snapshot | None) -> list[Departure]:
    refused = (step.pod for step in steps if isinstance(step, Cancel) and step.why == REFUSED)
    return [Departure(pod, pod.cause, Outcome.REFUSED, snapshot.transport) for pod in refused if pod.cause and snapshot]


def of_eviction(last_seen: WorkerPod, calls: CallLog) -> Departure | None:
    """An evicted pod has left when its workers have, with or without their results."""
    retired_by = calls.progress.get(last_seen.uid, _NO_PROGRESS).retired_by
    lost = last_seen.running_tasks > 0 or (last_seen.holds_results and not retired_by)
    if not (retired_by or lost):
        return None
    return of_removal(
        Remove(last_seen, Cause.EVICTION, Outcome.TIMED_OUT if lost else Outcome.RETIRED, retired_by), calls
    )
