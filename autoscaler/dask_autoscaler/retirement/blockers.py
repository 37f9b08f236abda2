"""Why a pod cannot leave just now. Each function returns the reason in words, or "" for none."""

from dask_autoscaler.model.shape import COMFORTABLE
from dask_autoscaler.model.snapshot import Snapshot
from dask_autoscaler.model.text import count, format_bytes
from dask_autoscaler.model.worker_pod import WorkerPod
from dask_autoscaler.retirement.headroom import Headroom
from dask_autoscaler.retirement.situation import Situation

UNIDENTIFIED = "a worker that maps to no pod may be its own; pass --name $(DASK_WORKER_NAME) to the workers"
REFUSED = "the scheduler refused to retire it: it hosts an actor, or no worker could take its results"


def scheduler_must_choose(snapshot: Snapshot) -> bool:
    """Without a ranking, naming an address could take a worker from under a shuffle."""
    return snapshot.ranking is None and snapshot.busy


def to_disturbing(pod: WorkerPod, may_be_busy: bool, situation: Situation, snapshot: Snapshot) -> str:
    """Reasons that lie in what the pod is doing."""
    if situation.progress_of(pod).recently_refused(pod, situation.now):
        return REFUSED
    if pod.busy and not (may_be_busy and snapshot.can_cordon):
        return running_tasks(pod)
    if snapshot.ranking is not None and not all(address in snapshot.ranks for address in pod.addresses):
        return "it takes part in a shuffle or runs a seceded task"
    return ""


def to_moving_results(pod: WorkerPod, headroom: Headroom, share: float = COMFORTABLE) -> str:
    """`headroom` is what would be left without this pod."""
    if pod.holds_results and not headroom.recipients:
        return f"it has the only copy of {format_bytes(pod.held_bytes)}"
    if headroom.fits(share):
        return ""
    if pod.holds_results:
        return too_large(pod)
    return "its memory is needed for the results of workers that are leaving"


def running_tasks(pod: WorkerPod) -> str:
    return f"it is running {count(pod.running_tasks or 1, 'task')}"


def too_large(pod: WorkerPod) -> str:
    return f"its {format_bytes(pod.held_bytes)} of results would not fit in the workers that stay"
