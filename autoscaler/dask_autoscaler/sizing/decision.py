"""From a target to a size: up at once, down only to the highest target seen within the delay."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from dask_autoscaler.model.goal import ScaleDownTarget
from dask_autoscaler.model.policy import LONGEST_AUTO_DELAY, SizingPolicy
from dask_autoscaler.model.resize import Resize
from dask_autoscaler.model.text import format_duration
from dask_autoscaler.sizing.claims import Claim
from dask_autoscaler.sizing.peaks import Peaks

STEP_SECONDS = 5.0


class History(Struct, frozen=True):
    """What the delays and the step limits look back on."""

    targets: Peaks = Peaks()
    sizes: Peaks = Peaks()
    negated_sizes: Peaks = Peaks()

    @classmethod
    def starting_from(cls, replicas: int) -> "History":
        """Pods that were there before we looked get the full delay too."""
        return cls(targets=Peaks(((replicas, math.inf),)))

    def with_target(self, target: int, now: float, keep_for: float) -> "History":
        return replace(self, targets=self.targets.after(target, now, keep_for))

    def with_size(self, size: int, now: float) -> "History":
        return History(
            self.targets, self.sizes.after(size, now, STEP_SECONDS), self.negated_sizes.after(-size, now, STEP_SECONDS)
        )


class Limit(NamedTuple):
    """What keeps a group from the size that it wants, as a condition's reason and message."""

    reason: str
    message: str


class Decision(Struct, frozen=True):
    """A size, and the reason for it."""

    # The count to store now: higher to grow, and lower only for a lowered maximum. Shrinking is by `target`.
    replicas: int
    target: ScaleDownTarget
    reason: str
    why: str
    claim: Claim
    # When the decision will change of itself.
    review_at: float = math.inf
    # Whether the scheduler has said what its load is, and what of that no group can run.
    answered: bool = True
    unservable: str = ""
    # Why the load is only Dask's own rough figure, if it is.
    without_probe: str = ""
    # How many pods the tasks that could run now would fill.
    load: float | None = None
    # Set while more pods are wanted than can be had.
    limit: Limit | None = None

    @property
    def desired(self) -> int:
        return self.target.size

    def resize_from(self, replicas: int, now: float) -> Resize:
        """The change that storing `self.replicas` makes."""
        if self.replicas < replicas:
            return Resize(now, replicas, self.replicas, "Maximum", f"the maximum is {self.replicas}")
        if self.reason in ("NoAnswer", "Blocked"):
            return Resize(now, replicas, self.replicas, "Minimum", f"the minimum is {self.replicas}")
        return Resize(now, replicas, self.replicas, self.reason, self.why)


def decide(
    now: float,
    policy: SizingPolicy,
    history: History,
    replicas: int,
    claim: Claim,
    *,
    startup: float,
    cannot_grow: str = "",
    data_delays: Sequence[float] = (),
) -> tuple[Decision, History]:
    """`data_delays` has each pod's own delay, in the order in which they would go."""
    delay = policy.delay(startup)
    longest_delay = max(delay, policy.data_scale_down_delay or 0, LONGEST_AUTO_DELAY)
    history = history.with_size(replicas, now).with_target(claim.pods, now, longest_delay)
    size, reason, why = _grow(now, policy, history, replicas, claim, cannot_grow)
    step_floor = history.sizes.highest(now, STEP_SECONDS) - (policy.max_step_down or math.inf)

    def floor_within(window: float) -> int:
        return int(min(size, max(history.targets.highest(now, window), step_floor, policy.minimum)))

    remaining, data_delay = len(data_delays), delay
    for data_delay in data_delays:
        if floor_within(data_delay) >= remaining:
            break
        remaining -= 1
    target = ScaleDownTarget(
        floor_within(delay), max(min(remaining, size), floor_within(delay)), min(claim.pods, size), policy.maximum
    )
    if target.size > claim.pods:
        capped = step_floor > history.targets.highest(now, delay)
        wait = (
            "maxStepDown lets no more pods go for now"
            if capped
            else f"spare pods are kept for {format_duration(delay)}"
        )
        reason, why = (reason, why) if size > replicas else ("Delay", f"{why}; {wait}")
    review_at = min(
        claim.until,
        history.targets.next_fall(now, delay),
        history.targets.next_fall(now, data_delay),
        history.sizes.next_fall(now, STEP_SECONDS),
        history.negated_sizes.next_fall(now, STEP_SECONDS),
    )
    return Decision(size, target, reason, why, claim, review_at), history


def _grow(
    now: float, policy: SizingPolicy, history: History, replicas: int, claim: Claim, cannot_grow: str
) -> tuple[int, str, str]:
    bounded = min(max(replicas, policy.minimum), policy.maximum)
    if claim.pods <= bounded:
        return bounded, claim.reason, claim.why
    if cannot_grow:
        return bounded, "Blocked", f"not growing while {cannot_grow}; {claim.why}"
    ceiling = -history.negated_sizes.highest(now, STEP_SECONDS) + (policy.max_step_up or claim.pods)
    if ceiling < claim.pods:
        return max(bounded, ceiling), claim.reason, f"growing by maxStepUp towards {claim.pods}; {claim.why}"
    return claim.pods, claim.reason, claim.why
