"""Turns a recommendation into a size. A group grows at once, and shrinks only to the highest within the delay."""

import math
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from dask_autoscaler.drain.causes import ScaleDownTarget
from dask_autoscaler.events import Resize
from dask_autoscaler.problems import Problem
from dask_autoscaler.settings import LONGEST_AUTO_DELAY, MOST_REPLICAS, SizingPolicy
from dask_autoscaler.sizing.limits import TOO_MANY_REPLICAS, Limit
from dask_autoscaler.sizing.recommendations import Recommendation
from dask_autoscaler.text import count, format_duration

# `maxStepUp` and `maxStepDown` limit the change within this time.
STEP_SECONDS = 5.0


class Peaks(Struct, frozen=True):
    """Tells the highest that a value has been within a window of time."""

    # In falling order, each with the last time at which it was the value. The final one is the current value.
    values: tuple[tuple[int, float], ...] = ()

    def after(self, value: int, now: float, keep_for: float) -> "Peaks":
        ended = ((past, min(until, now)) for past, until in self.values)
        kept = ((past, until) for past, until in ended if past > value and until + keep_for > now)
        return Peaks((*kept, (value, math.inf)))

    def highest(self, now: float, window: float) -> int:
        return next(value for value, until in self.values if until + window > now)

    def next_fall(self, now: float, window: float) -> float:
        """When `highest` will next drop, if the value stays as it is."""
        return next(until + window for _, until in self.values if until + window > now)


class SizeHistory(Struct, frozen=True):
    """The peaks of the recommended pods, of the limits that drain, and of `replicas`.

    Negating the sizes makes their peak the lowest size.
    """

    recommendations: Peaks = Peaks()
    limits: Peaks = Peaks()
    sizes: Peaks = Peaks()
    negated_sizes: Peaks = Peaks()

    @classmethod
    def starting_from(cls, replicas: int) -> "SizeHistory":
        """Pods that existed before the autoscaler started get the full delay too."""
        return cls(recommendations=Peaks(((replicas, math.inf),)))

    def after(self, recommended: int, limit: int, size: int, now: float, longest_delay: float) -> "SizeHistory":
        return SizeHistory(
            self.recommendations.after(recommended, now, longest_delay),
            self.limits.after(limit, now, longest_delay),
            self.sizes.after(size, now, STEP_SECONDS),
            self.negated_sizes.after(-size, now, STEP_SECONDS),
        )


class Decision(Struct, frozen=True):
    """A size, and the reason for it."""

    # The count to write now. It falls only when the maximum is lowered: otherwise the group shrinks by `target`.
    replicas: int
    target: ScaleDownTarget
    reason: str
    why: str
    recommendation: Recommendation
    # When the decision may change even if its inputs do not.
    review_at: float = math.inf
    # Why no pod may be added for now, if that is so.
    growth_blocker: Problem | None = None
    # Whether the scheduler has reported its load.
    answered: bool = True
    # Set while there are tasks that no group can run.
    unservable: Problem | None = None
    # Set while pods stay idle beside waiting tasks.
    idle_pods: Problem | None = None
    # Set while the load comes from Dask's `adaptive_target`, and not from the probe.
    without_probe: Problem | None = None
    # How many pods the ready and running tasks would fill.
    load: float | None = None
    # Set while more pods are wanted than the maximum, a quota or the nodes allow.
    limit: Problem | None = None
    # How many pods the group would ask for if there were no quotas, and the tightest limit that those set.
    wanted: int = 0
    quota_limit: Limit | None = None
    # The minimum is the maximum, as after Dask Gateway's `cluster.scale`, so the user expects no growth.
    has_one_size: bool = False

    @property
    def desired(self) -> int:
        return self.target.size

    def resize_from(self, replicas: int, now: float) -> Resize:
        """The change that writing `self.replicas` makes."""
        if self.replicas < replicas:
            return Resize(now, replicas, self.replicas, "Maximum", f"the maximum is {self.replicas}")
        held_back = self.growth_blocker is not None and self.replicas < self.recommendation.pods
        if held_back or not self.answered:  # then only the minimum can have raised the count
            return Resize(now, replicas, self.replicas, "Minimum", f"the minimum is {self.replicas}")
        return Resize(now, replicas, self.replicas, self.reason, self.why)


def decide(
    now: float,
    policy: SizingPolicy,
    history: SizeHistory,
    replicas: int,
    recommendation: Recommendation,
    *,
    startup: float,
    growth_blocker: Problem | None = None,
    data_delays: Sequence[float] = (),
    limits: Sequence[Limit] = (),
    obtainable: float = math.inf,
) -> tuple[Decision, SizeHistory]:
    """`data_delays` has each pod's scale-down delay given the results that it holds, in the order of removal."""
    delay = policy.delay(startup)
    recommendation, limited_by = _within_limits(recommendation, limits, policy)
    # The tightest of the limits for which busy pods are drained too.
    draining = min((limit for limit in limits if limit.drains_after < math.inf), key=_most_pods, default=None)
    longest_delay = max(delay, policy.data_scale_down_delay or 0, LONGEST_AUTO_DELAY)
    history = history.after(
        recommendation.pods, draining.pods if draining else MOST_REPLICAS, replicas, now, longest_delay
    )
    size, reason, why = _grow(now, policy, history, replicas, recommendation, growth_blocker)
    step_floor = history.sizes.highest(now, STEP_SECONDS) - (policy.max_step_down or math.inf)

    def floor_within(window: float) -> int:
        """The size to which pods may go that have a delay of `window`."""
        return int(min(size, max(history.recommendations.highest(now, window), step_floor, policy.minimum)))

    # Pods with results: count down through them, up to the first whose own delay has not passed yet.
    remaining, data_delay = len(data_delays), delay
    for data_delay in data_delays:
        if floor_within(data_delay) >= remaining:
            break
        remaining -= 1
    # Busy pods: they go only for a limit that has held for its whole time.
    drains_after = draining.drains_after if draining else 0
    size_with_tasks = int(max(history.limits.highest(now, drains_after), step_floor, policy.minimum))
    # Pods that cannot be had: they go without the delay, down to the few that the limits allow a group to ask for.
    worth_requesting = max(min(map(_most_pods, limits), default=math.inf), obtainable, policy.minimum)
    target = ScaleDownTarget(
        size=int(min(floor_within(delay), worth_requesting, size_with_tasks)),
        size_with_results=max(min(remaining, size), floor_within(delay)),
        size_with_tasks=size_with_tasks if size_with_tasks < size else None,
        needed=min(recommendation.pods, size),
        maximum=policy.maximum,
    )
    is_making_way = draining is not None and draining.pods == recommendation.pods
    if target.size > recommendation.pods and size <= replicas and not is_making_way:
        reason = "Delay"
        if step_floor > history.recommendations.highest(now, delay):
            why += f"; maxStepDown limits how many pods are removed every {format_duration(STEP_SECONDS)}"
        else:
            why += f"; spare pods are kept for {format_duration(delay)}"
    review_at = min(
        recommendation.until,
        history.recommendations.next_fall(now, delay),
        history.recommendations.next_fall(now, data_delay),
        history.limits.next_fall(now, drains_after),
        history.sizes.next_fall(now, STEP_SECONDS),
        history.negated_sizes.next_fall(now, STEP_SECONDS),
    )
    return Decision(size, target, reason, why, recommendation, review_at, growth_blocker, limit=limited_by), history


def _most_pods(limit: Limit) -> float:
    return limit.pods + limit.spare


def _within_limits(
    recommendation: Recommendation, limits: Sequence[Limit], policy: SizingPolicy
) -> tuple[Recommendation, Problem | None]:
    """The recommendation as the limits and the maximum cut it down, and the problem to report if they do."""
    maximum = Limit(policy.maximum, Problem(TOO_MANY_REPLICAS, f"the maximum is {policy.maximum}"))
    binding = [limit for limit in limits if min(recommendation.pods, policy.maximum) > limit.pods]
    binding += [maximum] if recommendation.pods > policy.maximum else []
    if not binding:
        return recommendation, None
    tightest = min(binding, key=lambda limit: limit.pods)
    pods = int(max(min(recommendation.pods, *map(_most_pods, binding)), policy.minimum))
    reason = "Maximum" if tightest is maximum else tightest.why.reason
    problem = replace(tightest.why, message=f"{count(recommendation.pods, 'pod')} wanted, but {tightest.why.message}")
    limited = Recommendation(pods, reason, f"{recommendation.why}; {tightest.why.message}", recommendation.until)
    return limited, problem if tightest.is_problem else None


def _grow(
    now: float,
    policy: SizingPolicy,
    history: SizeHistory,
    replicas: int,
    recommendation: Recommendation,
    blocker: Problem | None,
) -> tuple[int, str, str]:
    """The new count, with its `reason` and `why`."""
    bounded = policy.within_bounds(replicas)
    if recommendation.pods <= bounded:
        return bounded, recommendation.reason, recommendation.why
    if blocker:
        return bounded, "Blocked", f"not growing while {blocker.message}; {recommendation.why}"
    lowest_recent_size = -history.negated_sizes.highest(now, STEP_SECONDS)
    ceiling = lowest_recent_size + (policy.max_step_up or recommendation.pods)
    if ceiling < recommendation.pods:
        why = f"growing towards {count(recommendation.pods, 'pod')} as fast as maxStepUp allows; {recommendation.why}"
        return max(bounded, ceiling), recommendation.reason, why
    return recommendation.pods, recommendation.reason, recommendation.why
