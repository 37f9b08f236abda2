"""One pass over a fleet: a step for each pod that is leaving or should."""

from collections.abc import Sequence
from dataclasses import dataclass

from dask_autoscaler.model.drain import Cause, Drain
from dask_autoscaler.model.snapshot import Transport
from dask_autoscaler.model.worker_pod import Member
from dask_autoscaler.retirement.candidates import choose
from dask_autoscaler.retirement.headcount import Headcount, take_headcount
from dask_autoscaler.retirement.lifecycle import next_step
from dask_autoscaler.retirement.room import Room
from dask_autoscaler.retirement.situation import Situation
from dask_autoscaler.retirement.steps import Abandon, Outcome, Remove, Step, Wait
from dask_autoscaler.runtime.concurrency import most_per_pass


@dataclass(frozen=True)
class Plan:
    steps: Sequence[Step]
    # The count to store once the removals among `steps` are made.
    replicas: int
    # Whether an order is still being carried out.
    ordered: bool


def make_plan(situation: Situation) -> Plan:
    heads = take_headcount(situation.members, situation.goal)
    steps = [*_continue_drains(situation, heads), *_begin_drains(situation, heads)]
    if frozen := situation.goal.frozen:
        steps = [step if _allowed_when_frozen(step) else Wait(step.member, frozen) for step in steps]
    ordered = any(member.cause and member.cause.ordered for member in situation.members)
    return Plan(steps, _replicas_after(steps, situation, heads), ordered or heads.ordered + heads.replaceable > 0)


def _continue_drains(situation: Situation, heads: Headcount) -> list[Step]:
    leaving = [member for member in situation.members if member.drain]
    room = Room.left_by(leaving, situation.survey) if situation.survey and leaving else None
    recalled = {member.uid for member in heads.recalled if not situation.progress_of(member).calling}

    def step_for(member: Member, drain: Drain) -> Step:
        if situation.survey and member.uid in recalled and not situation.progress_of(member).retired_by:
            return Abandon(member, "it is wanted again")
        return next_step(member, drain, situation, room)

    return [step_for(member, member.drain) for member in leaving if member.drain]


def _begin_drains(situation: Situation, heads: Headcount) -> list[Step]:
    """One cause a pass, the most pressing first."""
    if delegated := _follow_delegation(situation, heads.seated):
        return delegated
    if heads.ordered:
        return choose(heads.seated, heads.ordered, Cause.ORDER, situation)
    outdated = [member for member in heads.seated if member.outdated]
    if useless := _replace_unjoined(outdated, situation):
        return useless
    if heads.replaceable:
        return choose([each for each in outdated if each.joined], heads.replaceable, Cause.ROLLOUT, situation)
    return choose(heads.seated, heads.idle, Cause.IDLE, situation, heads.idle_with_results)


def _follow_delegation(situation: Situation, seated: Sequence[Member]) -> list[Step]:
    """While the scheduler chooses, nothing else begins; then the pods that it chose go."""
    steps: list[Step] = []
    for member in seated if situation.progress else ():
        progress = situation.progress_of(member)
        if progress.cause and progress.retired_by:
            steps.append(Remove(member, progress.cause, Outcome.RETIRED, progress.retired_by))
        elif progress.cause and progress.calling:
            steps.append(Wait(member, "the scheduler is choosing workers to retire"))
    return steps


def _replace_unjoined(outdated: Sequence[Member], situation: Situation) -> list[Step]:
    """An out-of-date pod that does no work need not wait for its replacement."""
    if survey := situation.survey:
        useless = [member for member in outdated if not member.joined and not member.unidentified]
        transport = survey.transport
    else:
        useless = [member for member in outdated if situation.unusable and not member.running]
        transport = Transport.LIFO
    going = useless[: most_per_pass(len(outdated))]
    return [Remove(member, Cause.ROLLOUT, Outcome.NEVER_JOINED, transport) for member in going]


def _allowed_when_frozen(step: Step) -> bool:
    return isinstance(step, Abandon) or step.member.cause is Cause.EVICTION


def _replicas_after(steps: Sequence[Step], situation: Situation, heads: Headcount) -> int:
    """Derived from who remains, so that lowering again after a crash changes nothing."""
    goal = situation.goal
    freed = [step.member for step in steps if isinstance(step, Remove) and step.cause is Cause.IDLE]
    if not goal.wish or not freed:
        return goal.replicas
    drained = sum(not member.staying for member in freed)
    remaining = heads.size - (len(freed) - drained) + max(heads.released - drained, 0)
    return min(goal.replicas, max(goal.wish.needed, remaining, goal.replicas - len(freed)))
