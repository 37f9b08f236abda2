"""How many pods the work in hand could keep busy, from now on."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from msgspec import Struct

# Sums of fractions of pods are not exact.
_SLACK = 1e-6


class Span(NamedTuple):
    """Work for so many pods, from one time to another. Spans may overlap."""

    start: float
    end: float
    pods: float


class Segment(NamedTuple):
    """A stretch of the work that could use `width` pods. With fewer it takes longer in proportion."""

    width: float
    seconds: float

    def time_on(self, pods: float) -> float:
        return self.seconds * max(self.width / pods, 1) if pods > _SLACK else math.inf if self.width else self.seconds


class Profile(Struct, frozen=True):
    """The segments come one after another."""

    segments: tuple[Segment, ...] = ()

    @classmethod
    def of(cls, spans: Iterable[Span]) -> "Profile":
        changes: dict[float, float] = defaultdict(float)
        for start, end, pods in spans:
            changes[start] += pods
            changes[end] -= pods
        segments, width, since = [], 0.0, 0.0
        for moment in sorted(changes):
            if moment > since:
                segments.append(Segment(width if width > _SLACK else 0, moment - since))
            width, since = width + changes[moment], moment
        return cls(tuple(segments))

    @property
    def work(self) -> float:
        """In pod-seconds."""
        return sum(width * seconds for width, seconds in self.segments)

    @property
    def spans(self) -> Iterator[Span]:
        start = 0.0
        for width, seconds in self.segments:
            yield Span(start, start := start + seconds, width)

    def after(self, seconds: float, pods: float) -> "Profile":
        """What is left once so many pods have been at it for so long."""
        for place, segment in enumerate(self.segments):
            if (needed := segment.time_on(pods)) > seconds:
                left = 1 - seconds / needed
                # Tasks are done in waves, so those that are left are fewer, and not shorter.
                width = max(segment.width * left, min(segment.width, pods))
                rest = Segment(width, segment.seconds * left * (segment.width / width if width else 1))
                return Profile((rest, *self.segments[place + 1 :]))
            seconds -= needed
        return Profile()

    def widest_within(self, seconds: float, pods: float) -> float:
        widest = 0.0
        for segment in self.segments:
            widest, seconds = max(widest, segment.width), seconds - segment.time_on(pods)
            if seconds < 0:
                break
        return widest - _SLACK

    def use_of_last(self, pods: float, first_gap: float, later_gaps: float) -> float:
        """For how long the last of so many pods would be busy, until it first stood idle for longer than it may."""
        busy, may_idle = 0.0, first_gap
        for segment in self.segments:
            if segment.width > pods - 1 + _SLACK:
                busy, may_idle = busy + segment.time_on(pods), later_gaps
            elif (may_idle := may_idle - segment.seconds) < 0:
                break
        return busy
