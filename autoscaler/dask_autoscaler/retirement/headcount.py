"""How many pods to add, and how many to remove for each cause."""

from collections.abc import Sequence
from dataclasses import dataclass

from dask_autoscaler.model.drain import Cause
from dask_autoscaler.model.worker_pod import Goal, Member


@dataclass(frozen=True)
class Headcount:
    # Members that fill the wanted places: not leaving, and not a rollout's extra pods that have yet to join.
    seated: Sequence[Member]
    # Members whose drain is no longer called for, and can still be called off.
    recalled: Sequence[Member]
    to_add: int
    ordered: int
    replaceable: int
    idle: int
    idle_with_results: int
    # The pods that stay, without a rollout's extra ones; and the idle ones that give up their place as they go.
    size: int
    released: int

    def wants_removal(self) -> bool:
        return bool(self.ordered or self.idle or any(member.outdated for member in self.seated))


def take_headcount(members: Sequence[Member], goal: Goal) -> Headcount:
    released, recalled = _review_drains(members, goal)
    staying = [member for member in members if member.staying] + recalled
    wanted = goal.replicas - released
    outdated = sum(member.outdated for member in staying)
    current = len(staying) - outdated
    lingering = sum(map(_takes_up_surge, members)) - sum(map(_takes_up_surge, recalled))

    surge = max(0, min(goal.max_surge, outdated, current, wanted, len(staying) - wanted))

    arriving = [member for member in staying if not member.outdated and not member.joined]
    extra = {member.uid for member in arriving[:surge]}
    filled = min(len(staying) - surge, wanted)
    # Only pods that have joined make an out-of-date one replaceable, and a recall may yet come too late.
    spare_joined = sum(member.joined and member.staying for member in members) - max(wanted - goal.max_unavailable, 0)
    return Headcount(
        seated=[member for member in staying if member.staying and member.uid not in extra],
        recalled=recalled,
        to_add=max(0, min(wanted - current, wanted + goal.max_surge - len(staying) - lingering)),
        ordered=max(0, len(staying) - surge - goal.replicas),
        replaceable=max(0, min(outdated, spare_joined)),
        idle=max(0, filled - goal.wish.size) if goal.wish else 0,
        idle_with_results=max(0, filled - goal.wish.size_with_results) if goal.wish else 0,
        size=len(staying) - surge,
        released=released,
    )


def _takes_up_surge(member: Member) -> bool:
    """A pod that a rollout is replacing, or one that is leaving and may yet be refused and stay."""
    return member.cause is Cause.ROLLOUT or (member.cause in (Cause.ORDER, Cause.IDLE) and not member.past_recall)


def _review_drains(members: Sequence[Member], goal: Goal) -> tuple[int, list[Member]]:
    """How many places the autoscaler's drains will give up, and which drains to call off."""
    idle = sorted((each for each in members if each.cause is Cause.IDLE), key=lambda each: not each.past_recall)
    staying = sum(member.staying for member in members)
    unneeded = goal.replicas - max(goal.wish.needed, staying) if goal.wish else 0
    released = max(0, min(len(idle), unneeded))

    reverted = [each for each in members if each.cause is Cause.ROLLOUT and not each.outdated]
    optional = [*(member for member in members if member.cause is Cause.ORDER), *idle[released:]]
    shortfall = max(0, goal.replicas - released - staying)
    recalled = [member for member in optional if not member.past_recall][:shortfall]
    return released, recalled + [member for member in reverted if not member.past_recall]
