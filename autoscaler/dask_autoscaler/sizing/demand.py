"""How many pods the unfinished tasks could keep busy over time, and when each stage would run."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from msgspec import Struct

from dask_autoscaler.scheduler.load import Stage

# The tolerance for floating-point error in sums of fractions of pods.
ROUNDING = 1e-6


class Span(NamedTuple):
    """Work that fills `pods` pods from `start` to `end`. Spans may overlap."""

    start: float
    end: float
    pods: float
    # Whether its tasks have already started.
    running: bool = False


class Segment(NamedTuple):
    """Work that takes `seconds` on `width` pods, proportionally longer on fewer, and no less time on more."""

    width: float
    seconds: float

    def time_on(self, pods: float) -> float:
        if pods <= ROUNDING:
            return math.inf if self.width else self.seconds
        return self.seconds * max(self.width / pods, 1)


class Demand(Struct, frozen=True):
    """Segments that run one after another."""

    segments: tuple[Segment, ...] = ()

    @classmethod
    def of(cls, spans: Iterable[Span]) -> "Demand":
        changes: dict[float, float] = defaultdict(float)
        for span in spans:
            changes[span.start] += span.pods
            changes[span.end] -= span.pods
        segments, width, since = [], 0.0, 0.0
        for moment in sorted(changes):
            if moment > since:
                segments.append(Segment(width if width > ROUNDING else 0, moment - since))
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

    def after(self, seconds: float, pods: float) -> "Demand":
        """What is left after `pods` pods have worked for `seconds`."""
        for index, segment in enumerate(self.segments):
            if (needed := segment.time_on(pods)) > seconds:
                left = 1 - seconds / needed
                # Tasks finish in waves, so what remains is fewer tasks of the same length: a narrower segment.
                width = max(segment.width * left, min(segment.width, pods))
                rest = Segment(width, segment.seconds * left * (segment.width / width if width else 1))
                return Demand((rest, *self.segments[index + 1 :]))
            seconds -= needed
        return Demand()

    def widest_within(self, seconds: float, pods: float) -> float:
        """The width of the widest segment that `pods` pods would reach within `seconds`."""
        widest = 0.0
        for segment in self.segments:
            widest, seconds = max(widest, segment.width), seconds - segment.time_on(pods)
            if seconds < 0:
                break
        return widest - ROUNDING

    def busy_time_of_last(self, pods: float, first_gap: float, later_gaps: float) -> float:
        """How long the last of `pods` pods would be busy, up to the first time that it is idle for too long.

        It may be idle for `first_gap` seconds before its first task, and for `later_gaps` between tasks.
        """
        busy, may_idle = 0.0, first_gap
        for segment in self.segments:
            if segment.width > pods - 1 + ROUNDING:
                busy, may_idle = busy + segment.time_on(pods), later_gaps
            elif (may_idle := may_idle - segment.seconds) < 0:
                break
        return busy


class Block(NamedTuple):
    """From `start` to `end`, `width` tasks of the stage with index `stage` run at once."""

    stage: int
    start: float
    end: float
    width: float
    # Whether these tasks have already started.
    running: bool


def lay_out(stages: Sequence[Stage], durations: Sequence[float], limits: Sequence[float]) -> list[Block]:
    """For each stage, `durations` has the seconds that one task takes, and `limits` the most that can run at once.

    A stage with an infinite duration or a limit of 0 never ends, so it is left out with all that depends on it.
    """
    blocks: list[Block] = []
    ends = [0.0] * len(stages)

    def add(index: int, start: float, tasks: int, width: float, seconds: float, running: bool = False) -> float:
        """Adds a block for these tasks, and returns when the last of them ends."""
        width = min(tasks, width, limits[index])
        if not tasks or not width:
            return math.inf if tasks else start
        end = start + seconds * tasks / width
        if start < end < math.inf:
            blocks.append(Block(index, start, end, width, running))
        return end

    for loop in _loops_in_order(stages):
        for index in loop:
            stage, seconds = stages[index], durations[index]
            # A task that is N seconds overdue is expected to need N more.
            remaining = max(seconds - stage.elapsed, stage.elapsed - (stage.seconds or 0))
            running_end = add(index, 0, stage.running, math.inf, remaining, running=True)
            if stage.stranded:
                ends[index] = math.inf
            else:
                ends[index] = max(running_end, add(index, 0, stage.ready, math.inf, seconds))
        waiting = [index for index in loop if stages[index].waiting]
        start = max((ends[parent] for index in waiting for parent in stages[index].after), default=0.0)
        widths = _widths(loop, stages)
        # The stages of a loop take turns. The widest goes first, because it recurs in every iteration.
        for index in sorted(waiting, key=lambda index: -widths[index]):
            start = add(index, start, stages[index].waiting, widths[index], durations[index])
        for index in loop if waiting else ():
            ends[index] = max(ends[index], start)
    return blocks


def _widths(loop: Sequence[int], stages: Sequence[Stage]) -> dict[int, float]:
    """How many tasks of each stage in a loop can run at once.

    Tasks of one name share a stage, so a chain or an iterative algorithm appears as a loop of stages. The size of
    its smallest stage bounds the number of iterations, and the ready and running tasks show how wide one is.
    """
    if len(loop) == 1 and loop[0] not in stages[loop[0]].after:
        return {loop[0]: math.inf}
    sizes = {index: max(stages[index].tasks, 1) for index in loop}
    in_this_iteration = max((stages[index].ready + stages[index].running) / sizes[index] for index in loop)
    fraction = max(in_this_iteration, 1 / min(sizes.values()))
    return {index: max(size * fraction // 1, 1) for index, size in sizes.items()}


def _loops_in_order(stages: Sequence[Stage]) -> list[list[int]]:
    """The stages' strongly connected components, dependencies first, by Gabow's path-based algorithm."""
    loops: list[list[int]] = []
    depth_of: dict[int, float] = {}
    path: list[int] = []
    boundaries: list[int] = []
    pending = [(index, False) for index in reversed(range(len(stages)))]
    while pending:
        index, finished = pending.pop()
        if finished:
            if boundaries[-1] == depth_of[index]:
                depth = boundaries.pop()
                loops.append(path[depth:])
                depth_of.update(dict.fromkeys(path[depth:], math.inf))
                del path[depth:]
        elif index in depth_of:
            while boundaries and boundaries[-1] > depth_of[index]:
                boundaries.pop()
        else:
            depth_of[index] = len(path)
            boundaries.append(len(path))
            path.append(index)
            pending.append((index, True))
            pending += ((parent, False) for parent in stages[index].after if stages[index].waiting)
    return loops
