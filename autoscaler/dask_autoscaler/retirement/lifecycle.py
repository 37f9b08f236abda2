"""The next step of a drain that has begun: cordon, wait, retire, remove."""

from dask_autoscaler.model.drain import Cause, Drain
from dask_autoscaler.model.snapshot import Snapshot, Transport
from dask_autoscaler.model.worker_pod import Member
from dask_autoscaler.retirement import objections
from dask_autoscaler.retirement.room import TOLERABLE, Room
from dask_autoscaler.retirement.situation import Situation
from dask_autoscaler.retirement.steps import Abandon, Cordon, Outcome, Remove, Retire, Step, Wait

# How long a last attempt to move results may outlast the drain timeout.
LAST_CHANCE = 15.0
MOVING = "its results are being moved"


def next_step(member: Member, drain: Drain, situation: Situation, room: Room | None) -> Step:
    """`room` is what all the leaving members leave, and is given whenever there is a survey."""
    progress, survey = situation.progress_of(member), situation.survey
    overdue = situation.now >= drain.deadline(situation.policy)
    if progress.retired_by or (survey and not member.joined and not member.unidentified):
        cut_short = progress.as_called is not None and _interrupts(progress.as_called, drain, situation)
        return Remove(member, drain.cause, Outcome.TIMED_OUT if cut_short else Outcome.RETIRED, progress.retired_by)
    if drain.cause.ordered and situation.falls_back:
        if survey and not member.past_recall and drain.cause is Cause.ORDER:
            return Abandon(member, "the scheduler cannot retire workers, so the newest pods go")
        return Remove(member, drain.cause, Outcome.UNCONFIRMED, Transport.LIFO)
    if survey is None or room is None:
        if overdue and drain.cause.ordered and situation.outage and situation.outage.slow:
            return Remove(member, drain.cause, Outcome.TIMED_OUT, Transport.LIFO)
        return Wait(member, situation.silence)
    if overdue and not situation.unusable:
        return _when_overdue(member, drain, situation, survey, room)
    if progress.calling:
        return Wait(member, MOVING)
    if member.unidentified:
        return Wait(member, objections.UNIDENTIFIED)
    if all(worker.cordoned for worker in member.workers):
        return _when_cordoned(member, situation, room)
    return _before_cordon(member, drain, situation, survey, room)


def _before_cordon(member: Member, drain: Drain, situation: Situation, survey: Snapshot, room: Room) -> Step:
    # Checked again because the choice is older than this survey, and a cordon would stall a shuffle.
    why = objections.to_disturbing(member, drain.cause, situation, survey)
    why = why or objections.to_moving_results(member, room)
    if not why and objections.scheduler_must_choose(survey):
        why = "tasks are running"
    if why:
        return Wait(member, why) if member.past_recall or drain.cause is Cause.EVICTION else Abandon(member, why)
    return Cordon(member) if objections.cordons(situation, survey) else Retire(member)


def _when_cordoned(member: Member, situation: Situation, room: Room) -> Step:
    progress = situation.progress_of(member)
    # Tasks that were assigned and never started stay assigned, so then only heartbeats can show the end.
    if not (progress.quiet or all(worker.assigned == 0 for worker in member.workers)):
        return Wait(member, objections.running_tasks(member))
    if why := objections.to_moving_results(member, room, TOLERABLE):
        return Wait(member, why)
    return Wait(member, objections.REFUSED) if progress.recently_refused(member, situation.now) else Retire(member)


def _when_overdue(member: Member, drain: Drain, situation: Situation, survey: Snapshot, room: Room) -> Step:
    """Tasks are waited for no longer, but results are still saved if they can be."""
    progress, deadline = situation.progress_of(member), drain.deadline(situation.policy)
    why = objections.to_moving_results(member, room, TOLERABLE) if member.holds_results else ""
    if drain.cause is Cause.EVICTION:
        # The kubelet sets the end; until then a worker may yet arrive to take the results.
        if progress.calling or why or progress.recently_refused(member, situation.now):
            return Wait(member, why or MOVING)
        return Retire(member)
    if progress.calling and situation.now < max(deadline, progress.called_at) + LAST_CHANCE:
        return Wait(member, MOVING)
    if member.joined and not progress.calling and not why and progress.called_at < deadline:
        return Retire(member)
    return Remove(member, drain.cause, Outcome.TIMED_OUT, survey.transport)


def _interrupts(as_called: Member, drain: Drain, situation: Situation) -> bool:
    called_late = situation.progress_of(as_called).called_at >= drain.deadline(situation.policy)
    return called_late and as_called.running_tasks > 0
