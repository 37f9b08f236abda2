"""Detects work that keeps coming in short rounds, each of which would end before a new pod could join."""

import math

from msgspec import Struct
from msgspec.structs import replace

from dask_autoscaler.sizing.forecast import Forecast
from dask_autoscaler.sizing.pod_set import PodSet


class Streak(Struct, frozen=True):
    """For how long something has been the case, summed over spells that follow each other closely."""

    seconds: float = 0.0
    holds: bool = False
    last_held_at: float = -math.inf

    def after(self, holds: bool, longest_pause: float, now: float) -> "Streak":
        if self.holds:
            return Streak(self.seconds + now - self.last_held_at, holds, now)
        seconds = self.seconds if now < self.last_held_at + longest_pause else 0
        return Streak(seconds, holds, now if holds else self.last_held_at)


class Rounds(Struct, frozen=True):
    """A streak ends with a pause in which an added pod would have been removed again."""

    # Tasks queue for lack of pods. This starts again from 0 while pods are on their way.
    queuing: Streak = Streak()
    # Groups of lower priority have pods for this group's work, and whether new work has come once that had lasted.
    stood_in_for: Streak = Streak()
    takes_over: bool = False
    # The scheduler's count of submissions, and whether it changed at the last step.
    submissions: int = 0
    has_new_work: bool = False

    def after(self, pod_set: PodSet, forecast: Forecast) -> "Rounds":
        now = pod_set.now
        startup, has_new_work = pod_set.startup, pod_set.load.submissions != self.submissions
        delay = pod_set.policy.delay(startup)
        queuing = self.queuing.after(forecast.ready_width > forecast.supply > 0, delay, now)
        stood_in_for = self.stood_in_for.after(forecast.stand_ins > 0 and forecast.ready_width > 0, delay, now)
        has_lasted = stood_in_for.seconds >= pod_set.policy.least_busy(startup)
        return Rounds(
            queuing=replace(queuing, seconds=0 if forecast.arriving else min(queuing.seconds, 2 * startup)),
            stood_in_for=stood_in_for,
            takes_over=has_lasted and (has_new_work or self.takes_over),
            submissions=pod_set.load.submissions,
            has_new_work=has_new_work,
        )
