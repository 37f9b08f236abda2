"""How long a pod that is requested now will take to join.

A start on a node that is there takes seconds, and one that waits for a new node takes minutes. An estimate that is too
long stops pods from being requested, and so would never be corrected. So the quicker kind is assumed unless there is
fresh evidence against it, and every measurement ages.
"""

import math
import statistics
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from dask_autoscaler.model.start import Arrival

DEFAULT_STARTUP = 10.0
LONGEST_STARTUP = 600.0
_REMEMBERED = 9
# Measurements on existing nodes are trusted for this long, and then halve each time that it passes again.
_HALF_LIFE = 3600.0
_LEAST_SHARE_KEPT = 0.25
# For how long a wait for a node says anything about the next pod.
_NEW_NODE_MEMORY = 900.0
_OVERRUN = 30.0


class Sample(NamedTuple):
    """One start-up time, and when it was measured."""

    seconds: float
    at: float


class StartupTimes(Struct, frozen=True):
    """One group's measurements, the oldest first."""

    on_existing_node: tuple[Sample, ...] = ()
    # One for each scale-up that had to wait for a node, and how many of the latest scale-ups in a row had to.
    on_new_node: tuple[Sample, ...] = ()
    waits_in_a_row: int = 0
    # From getting a node until joining, for pods that were not timed on an existing node.
    inferred: float | None = None
    # From like groups of earlier runs.
    remembered: float | None = None

    @property
    def measured(self) -> float | None:
        """On a node that is there."""
        return statistics.median(each.seconds for each in self.on_existing_node) if self.on_existing_node else None

    @property
    def typical(self) -> float:
        """What starts have taken, of whichever kind, for replaying them."""
        samples = [each.seconds for each in (*self.on_existing_node, *self.on_new_node)]
        return min(statistics.median(samples or [self.inferred or DEFAULT_STARTUP]), LONGEST_STARTUP)

    def after(self, arrival: Arrival) -> "StartupTimes":
        sample = Sample(arrival.seconds, arrival.joined_at)
        if not arrival.waited_for_node:
            trusted = (each for each in self.on_existing_node if sample.at < each.at + _HALF_LIFE)
            return replace(self, on_existing_node=(*trusted, sample)[-_REMEMBERED:], waits_in_a_row=0)
        times = replace(self, inferred=arrival.joined_at - arrival.scheduled_at)
        recent = self._recent_waits(sample.at)
        if recent and arrival.requested_at < recent[-1].at:  # pods that waited together are one piece of evidence
            return times
        in_a_row = self.waits_in_a_row + 1 if recent else 1
        return replace(times, on_new_node=(*recent, sample)[-_REMEMBERED:], waits_in_a_row=in_a_row)

    def after_abandoning(self, requested_at: float, now: float) -> "StartupTimes":
        """A pod was removed while it still waited for a node. Otherwise pods that come too late would teach nothing."""
        recent = self._recent_waits(now)
        # A wait that was longer than the last may be an outage, which says nothing of the next scale-up.
        if not recent or requested_at < recent[-1].at or now - requested_at > recent[-1].seconds + _OVERRUN:
            return self
        confirmed = (*recent[:-1], Sample(recent[-1].seconds, now))
        return replace(self, on_new_node=confirmed, waits_in_a_row=self.waits_in_a_row + 1)

    def to_replace(self, stated: float | None, now: float) -> float:
        """What it may take to get a removed pod back. Guessing too long stalls no work, so one wait is believed."""
        return self.estimate(stated, self.waits_in_a_row > 0, now)

    def estimate(self, stated: float | None, waiting_for_node: bool, now: float) -> float:
        """`stated` is the user's `startupTime`. `waiting_for_node` says that some pod is unschedulable right now."""
        waits = self._recent_waits(now)
        if waits and (waiting_for_node or self.waits_in_a_row > 1):
            return min(statistics.median_low(each.seconds for each in waits), LONGEST_STARTUP)
        guesses = (self._aged(stated, now), stated, self.inferred, self.remembered, DEFAULT_STARTUP)
        return min(next(each for each in guesses if each is not None), LONGEST_STARTUP)

    def _recent_waits(self, now: float) -> list[Sample]:
        return [each for each in self.on_new_node if now < each.at + _NEW_NODE_MEMORY]

    def _aged(self, stated: float | None, now: float) -> float | None:
        if (measured := self.measured) is None:
            return None
        halvings = max(now - self.on_existing_node[-1].at, 0) // _HALF_LIFE
        floor = max(measured * _LEAST_SHARE_KEPT, DEFAULT_STARTUP) if stated is None else stated
        return max(measured * math.exp2(-halvings), min(floor, measured))
