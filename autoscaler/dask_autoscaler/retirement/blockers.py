"""Why a pod cannot leave just now. Each message follows the pod's name, as in "pod X cannot go yet: ..."."""

import math

from dask_autoscaler.model.cause import Cause
from dask_autoscaler.model.departure import REFUSED
from dask_autoscaler.model.drain import seconds_to_move
from dask_autoscaler.model.problems import Problem
from dask_autoscaler.model.snapshot import Snapshot
from dask_autoscaler.model.text import count, format_bytes
from dask_autoscaler.model.worker_pod import WorkerPod
from dask_autoscaler.retirement.hand_over import HandOverPlan, memory_share_of
from dask_autoscaler.retirement.inputs import DrainInputs

UNIDENTIFIED = Problem(
    "UnidentifiedWorker",
    "a worker that maps to no pod may be running in it; pass --name $(DASK_WORKER_NAME) to the workers",
)
SILENT = Problem("WorkerSilent", "its worker has stopped sending heartbeats, but may only be holding the GIL")
PROTECTED = Problem("Protected", "it takes part in a shuffle or runs a seceded task")
NEEDED = Problem("NeededAsRecipient", "it is needed to take the results of workers that are leaving")
UNREPLACED = Problem("AwaitingReplacement", "it still takes tasks, and its replacement has yet to join")
RETURNING = Problem("WorkerRestarting", "its worker is restarting")
CLIENT_RESTART = Problem("WorkerRestarting", "a client is restarting the workers, and waits for all of them")
MOVING = Problem("MovingResults", "its results are being moved")
UNRANKED = Problem("Unranked", "tasks are running, and without RPC the scheduler cannot say which workers they need")
DELEGATED = Problem("SchedulerChoosing", "the scheduler is choosing workers to retire")
UNTRANSFERABLE = "UntransferableResult"


def scheduler_must_choose(snapshot: Snapshot) -> bool:
    """Without the scheduler's ranking, a worker that we name could be one that a shuffle needs."""
    return snapshot.ranking is None and snapshot.busy


def activity_blocker(pod: WorkerPod, cause: Cause, inputs: DrainInputs, snapshot: Snapshot) -> Problem | None:
    """What the pod is doing that a cordon would disturb."""
    if blocker := untransferable(pod):
        return blocker
    if inputs.progress_of(pod).recently_refused(pod, inputs.now):
        return REFUSED
    if pod.busy and not _may_cordon_while_busy(pod, cause, inputs, snapshot):
        return running_tasks(pod)
    return PROTECTED if is_protected(pod, snapshot) else None


def _may_cordon_while_busy(pod: WorkerPod, cause: Cause, inputs: DrainInputs, snapshot: Snapshot) -> bool:
    """Without the probe, a later shuffle would wait for the pod's tasks. It waits for a paused worker in any case."""
    takes_tasks = any(worker.accepting for worker in pod.workers)
    is_harmless = snapshot.shuffles_avoid_cordons or not takes_tasks
    return cause.takes_busy_pods and inputs.can_cordon and (cause.has_deadline or is_harmless)


def untransferable(pod: WorkerPod) -> Problem | None:
    """Such a pod is not cordoned either: the tasks that need its result would go to workers that cannot get it."""
    return pod.untransferable and Problem(UNTRANSFERABLE, str(pod.untransferable))


def awaits_loader(pod: WorkerPod, inputs: DrainInputs) -> Problem | None:
    """A pod of the same group that is on its way can probably load what the workers of other groups could not."""
    could_travel = pod.untransferable is not None and pod.untransferable.can_be_pickled
    return untransferable(pod) if could_travel and any(each.arriving for each in inputs.pods) else None


def is_refusal(blocker: Problem | None) -> bool:
    """Whether the scheduler will not let the pod go, however much headroom other workers have."""
    return blocker is not None and blocker.reason in (REFUSED.reason, UNTRANSFERABLE)


def replacement_blocker(pod: WorkerPod, cause: Cause, inputs: DrainInputs) -> Problem | None:
    """A pod that takes no task need not wait for its replacement, which may need that pod's quota or node."""
    takes_tasks = any(worker.accepting for worker in pod.workers)
    return UNREPLACED if cause.starts_replacement and takes_tasks and not inputs.all_replicas_joined else None


def is_protected(pod: WorkerPod, snapshot: Snapshot) -> bool:
    return snapshot.ranking is not None and not snapshot.ranks.keys() >= set(pod.addresses)


def results_blocker(pod: WorkerPod, plan: HandOverPlan, share: float) -> Problem | None:
    """Why results could not be handed over without `pod`, which `plan` counts as leaving."""
    if plan.has_only_copies(pod):
        if not plan.recipients:
            return only_copy(pod, plan)
        return None if plan.fits(share) else too_large(pod, plan)
    # A pod that is already draining is no recipient, so keeping it would help no other.
    return NEEDED if pod.staying and not plan.fits(share) else None


def fill_limit(pod: WorkerPod, cause: Cause, inputs: DrainInputs, usual: float) -> float:
    """To what share of their memory recipients may be filled for this pod. There is a limit only if waiting helps."""
    if cause.starts_replacement and inputs.all_replicas_joined:
        return math.inf  # the replacement can hold or spill whatever the pod did
    if not cause.has_deadline:
        return usual
    killed_at = pod.drain.since + pod.drain.grace_period if pod.drain and cause.terminating else math.inf
    has_time = inputs.now + seconds_to_move(pod.held_bytes) < killed_at
    if cause.insists_on_headroom or (has_time and any(each.arriving for each in inputs.pods)):
        return max(usual, memory_share_of(pod))
    return math.inf


def no_answer(inputs: DrainInputs) -> Problem:
    if inputs.outage is None:
        return Problem("SchedulerUnavailable", "the scheduler has yet to answer")
    return Problem("SchedulerUnavailable", f"the scheduler does not answer ({inputs.outage.cause})")


def running_tasks(pod: WorkerPod) -> Problem:
    return (
        Problem("RunningTasks", f"it is running {count(pod.running_tasks or 1, 'task')}") if pod.described else UNRANKED
    )


def only_copy(pod: WorkerPod, plan: HandOverPlan) -> Problem:
    return Problem("OnlyCopy", f"it has the only copy of {format_bytes(plan.bytes_to_move(pod.workers))}")


def too_large(pod: WorkerPod, plan: HandOverPlan) -> Problem:
    size = format_bytes(plan.bytes_to_move(pod.workers))
    return Problem("NoHeadroom", f"its {size} of results would not fit in the workers that stay")


def data_delay(pod: WorkerPod) -> Problem:
    return Problem("DataDelay", f"it holds {format_bytes(pod.held_bytes)} of results, and waits for dataScaleDownDelay")
