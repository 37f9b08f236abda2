"""Which of the pods that are staying should go."""

import math
from collections.abc import Sequence

from dask_autoscaler.model.drain import Cause, Drain
from dask_autoscaler.model.snapshot import Snapshot, Transport
from dask_autoscaler.model.text import format_bytes
from dask_autoscaler.model.worker_pod import Member
from dask_autoscaler.retirement import objections
from dask_autoscaler.retirement.room import Room
from dask_autoscaler.retirement.situation import Situation
from dask_autoscaler.retirement.steps import Begin, Delegate, Outcome, Remove, Step, Wait
from dask_autoscaler.runtime.concurrency import most_per_pass


def choose(
    pool: Sequence[Member], wanted: int, cause: Cause, situation: Situation, may_hold_results: float = math.inf
) -> list[Step]:
    """Steps for up to `wanted` members of `pool`. Where none can go, a `Wait` says why."""
    wanted = min(wanted, most_per_pass(len(pool)))
    if not wanted or not pool:
        return []
    if situation.survey is None or (cause.ordered and situation.falls_back):
        return _choose_blind(pool, wanted, cause, situation)
    steps = _Selection(cause, situation, situation.survey, may_hold_results).run(pool, wanted)
    if cause.ordered and situation.order_overdue and not situation.unusable:
        assert situation.ordered_at is not None
        overdue = Drain(cause, situation.ordered_at)
        return [Begin(step.member, overdue) if isinstance(step, Wait) else step for step in steps]
    return steps


def leaving_order(pool: Sequence[Member], survey: Snapshot) -> list[Member]:
    def precedence(member: Member) -> tuple[float, ...]:
        if not member.joined:
            return member.tier, 0, member.running, member.unidentified, -member.created
        rank = max(survey.ranks.get(address, math.inf) for address in member.addresses)
        return member.tier, 1, not member.outdated, rank, member.busy, member.held_bytes, -member.created

    return sorted(pool, key=precedence)


def _choose_blind(pool: Sequence[Member], wanted: int, cause: Cause, situation: Situation) -> list[Step]:
    victims = sorted(pool, key=lambda each: (each.tier, each.running, -each.created, each.name))[:wanted]
    if cause.ordered and situation.falls_back:
        return [Remove(member, cause, Outcome.UNCONFIRMED, Transport.LIFO) for member in victims]
    if cause.ordered and situation.outage and situation.outage.slow and situation.order_overdue:
        return [Remove(member, cause, Outcome.TIMED_OUT, Transport.LIFO) for member in victims]
    return [Wait(member, situation.silence) for member in victims]


class _Selection:
    """Goes down the leaving order. Each pod that is chosen leaves less room for the next."""

    def __init__(self, cause: Cause, situation: Situation, survey: Snapshot, may_hold_results: float) -> None:
        self._cause, self._situation, self._survey = cause, situation, survey
        self._may_hold_results = may_hold_results
        self._room = Room.left_by([member for member in situation.members if not member.staying], survey)
        self._chosen: list[Step] = []
        self._smallest_misfit = math.inf

    def run(self, pool: Sequence[Member], wanted: int) -> list[Step]:
        kept: list[Wait] = []
        for member in leaving_order(pool, self._survey):
            if len(self._chosen) == wanted or (kept and member.tier > kept[0].member.tier):
                break
            if member.unidentified:
                # It keeps its turn: it may never have joined, and then no working pod should go for it.
                self._chosen.append(Wait(member, objections.UNIDENTIFIED))
            elif not member.joined:
                self._chosen.append(Remove(member, self._cause, Outcome.NEVER_JOINED, self._survey.transport))
            elif why := self._objection(member):
                if len(kept) < wanted:
                    kept.append(Wait(member, why))
            else:
                self._take(member)
        return [*self._chosen, *kept][:wanted]

    def _objection(self, member: Member) -> str:
        if why := objections.to_disturbing(member, self._cause, self._situation, self._survey):
            return why
        if objections.scheduler_must_choose(self._survey) and (member.busy or not self._can_delegate()):
            return "tasks are running, and without RPC the scheduler cannot say which workers they need"
        # Checking the room is the costly part, and a larger load will not fit where a smaller one did not.
        if member.held_bytes >= self._smallest_misfit:
            return objections.too_large(member)
        if why := objections.to_moving_results(member, self._room.without(member)):
            self._smallest_misfit = member.held_bytes or math.inf
            return why
        if member.holds_results and len(self._chosen) >= self._may_hold_results:
            return f"it holds {format_bytes(member.held_bytes)} of results, and waits for dataScaleDownDelay"
        return ""

    def _take(self, member: Member) -> None:
        self._room = self._room.without(member)
        if objections.scheduler_must_choose(self._survey):
            self._chosen.append(Delegate(member, self._cause))
        else:
            self._chosen.append(Begin(member, Drain(self._cause, self._situation.now)))

    def _can_delegate(self) -> bool:
        """Only where any worker that the scheduler might choose is a whole pod that we may remove."""
        joined = [member for member in self._situation.members if member.joined]
        return (
            self._cause is not Cause.ROLLOUT
            and len(joined) == len(self._survey.workers)
            and all(member.staying and member.tier == joined[0].tier for member in joined)
        )
