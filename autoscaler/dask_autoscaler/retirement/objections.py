"""Why a pod cannot leave just now. Each function returns the reason in words, or "" for none."""

from dask_autoscaler.model.drain import Cause
from dask_autoscaler.model.snapshot import Snapshot, Transport
from dask_autoscaler.model.text import count, format_bytes
from dask_autoscaler.model.worker_pod import Member
from dask_autoscaler.retirement.room import COMFORTABLE, Room
from dask_autoscaler.retirement.situation import Situation

UNIDENTIFIED = "a worker that maps to no pod may be its own; pass --name $(DASK_WORKER_NAME) to the workers"
REFUSED = "the scheduler refused to retire it: it hosts an actor, or no worker could take its results"


def cordons(situation: Situation, survey: Snapshot) -> bool:
    return situation.can_cordon and survey.transport is Transport.RPC


def scheduler_must_choose(survey: Snapshot) -> bool:
    """Without a ranking, naming an address could take a worker from under a shuffle."""
    return survey.ranking is None and survey.busy


def to_disturbing(member: Member, cause: Cause, situation: Situation, survey: Snapshot) -> str:
    """Reasons that lie in what the pod is doing."""
    if situation.progress_of(member).recently_refused(member, situation.now):
        return REFUSED
    if member.busy and (cause is Cause.IDLE or not cordons(situation, survey)):
        return running_tasks(member)
    if survey.ranking is not None and not all(address in survey.ranks for address in member.addresses):
        return "it takes part in a shuffle or runs a seceded task"
    return ""


def to_moving_results(member: Member, room: Room, share: float = COMFORTABLE) -> str:
    """`room` is what would be left without this member."""
    if member.holds_results and not room.recipients:
        return f"it has the only copy of {format_bytes(member.held_bytes)}"
    if room.fits(share):
        return ""
    if member.holds_results:
        return too_large(member)
    return "its memory is needed for the results of workers that are leaving"


def running_tasks(member: Member) -> str:
    return f"it is running {count(member.running_tasks or 1, 'task')}"


def too_large(member: Member) -> str:
    return f"its {format_bytes(member.held_bytes)} of results would not fit in the workers that stay"
