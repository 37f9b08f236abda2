"""Works out what a pod's departure cost. The scheduler's record of each worker's exit decides, where it has one."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from dask_autoscaler.model.cause import Cause
from dask_autoscaler.model.departure import Departure, Dropped, Outcome
from dask_autoscaler.model.snapshot import Exit, Snapshot, Transport
from dask_autoscaler.model.worker_pod import WorkerPod
from dask_autoscaler.retirement.blockers import is_refusal
from dask_autoscaler.retirement.calls import CallLog
from dask_autoscaler.retirement.inputs import DrainInputs
from dask_autoscaler.retirement.progress import Progress
from dask_autoscaler.retirement.steps import Cancel, Remove, Step


def of_removal(step: Remove, calls: CallLog, inputs: DrainInputs) -> Departure:
    pod = step.pod
    if step.outcome is None:
        return of_emptied(pod, step.cause, calls, inputs)
    dropped = Dropped(pod.running_tasks, pod.results) if pod.joined and pod.described else None
    return Departure(pod, step.cause, step.outcome, step.transport or calls.last_transport or Transport.RPC, dropped)


def of_emptied(pod: WorkerPod, cause: Cause, calls: CallLog, inputs: DrainInputs) -> Departure:
    """For a pod that was draining, and has no worker left."""
    progress = calls.progress.get(pod.uid, Progress())
    exits = inputs.snapshot.exits if inputs.snapshot else {}
    earlier_with_losses = [each for each in progress.earlier_workers if any(exits.get(each.address, ())[:2])]
    last_seen = replace(pod, workers=(*earlier_with_losses, *(progress.last_seen or pod).workers))
    overdue = pod.drain is not None and inputs.now >= pod.drain.cause.deadline(pod.drain, last_seen, inputs.policy)
    dropped = _recorded_loss(last_seen, progress, exits) or _presumed_loss(last_seen, progress, overdue)
    if dropped == Dropped(0, 0) or (dropped is None and progress.retired and not overdue):
        outcome = Outcome.RETIRED
    # A drain that timed out may have been called off since, and then has no deadline any more.
    elif last_seen.joined and (overdue or progress.timed_out):
        outcome = Outcome.TIMED_OUT
    else:
        outcome = Outcome.LOST if dropped else Outcome.ALREADY_GONE
    saved = sum(exits[address].saved_results for address in last_seen.addresses if address in exits)
    transport = progress.retired_by or calls.last_transport or Transport.RPC
    return Departure(last_seen, cause, outcome, transport, dropped, saved)


def of_refusals(steps: Sequence[Step], snapshot: Snapshot | None) -> list[Departure]:
    refused = (step.pod for step in steps if isinstance(step, Cancel) and is_refusal(step.blocker))
    return [Departure(pod, pod.cause, Outcome.REFUSED, snapshot.transport) for pod in refused if pod.cause and snapshot]


def _recorded_loss(pod: WorkerPod, progress: Progress, exits: Mapping[str, Exit]) -> Dropped | None:
    if not pod.joined or not all(address in exits for address in pod.addresses):
        return None
    tasks = 0
    for worker in pod.workers:
        # Tasks that were assigned and had not started are no loss, and a cordoned worker starts none.
        count_is_current = progress.heard_since_cordon and worker.cordoned and not worker.silent
        could_run = worker.running if count_is_current else max(worker.running, worker.threads)
        tasks += min(exits[worker.address].assigned, could_run)
    return Dropped(tasks, sum(exits[address].lost_results for address in pod.addresses))


def _presumed_loss(pod: WorkerPod, progress: Progress, overdue: bool) -> Dropped | None:
    """From the pod's last snapshot. Before the deadline that proves no loss: its preStop hook may have retired it."""
    if not (pod.joined and pod.described):
        return None
    if progress.retired:
        return Dropped(pod.running_tasks if overdue else 0, pod.untransferable.results if pod.untransferable else 0)
    return Dropped(pod.running_tasks, pod.results) if overdue else None
