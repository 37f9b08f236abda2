"""Lays a load's stages out in time, as they would run with all the threads that they could use."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from dask_autoscaler.model.load import Stage


class Block(NamedTuple):
    """So many tasks of one stage, side by side for a while."""

    stage: int
    start: float
    end: float
    width: float
    # Whether they already have their threads.
    running: bool


def task_durations(stages: Sequence[Stage], longest_guess: float, trust_neighbours: bool) -> list[float]:
    """Tasks that were never timed count as `longest_guess`, or as the graph's others if those are quicker."""
    known = [_evidence(stage) for stage in stages]
    guess = longest_guess
    if trust_neighbours:
        timed = [(seconds, stage.tasks) for seconds, stage in zip(known, stages, strict=True) if seconds is not None]
        guess = min(guess, sum(seconds * tasks for seconds, tasks in timed) / max(sum(tasks for _, tasks in timed), 1))
    return [
        guess if seconds is None else seconds if stage.seconds is not None else max(seconds, guess)
        for seconds, stage in zip(known, stages, strict=True)
    ]


def _evidence(stage: Stage) -> float | None:
    """Running tasks that have far outlasted what we know of their kind show the least that such a task takes."""
    return stage.elapsed if stage.running and stage.elapsed > 2 * (stage.seconds or 0) else stage.seconds


def lay_out(stages: Sequence[Stage], durations: Sequence[float], limits: Sequence[float]) -> list[Block]:
    """`limits` has the most tasks of each stage that can run at once. With 0, nothing that follows it is laid out."""
    blocks: list[Block] = []
    ends = [0.0] * len(stages)

    def add(place: int, start: float, tasks: int, width: float, seconds: float, running: bool = False) -> float:
        width = min(tasks, width, limits[place])
        if not tasks or not width:
            return math.inf if tasks else start
        end = start + seconds * tasks / width
        if start < end < math.inf:
            blocks.append(Block(place, start, end, width, running))
        return end

    for loop in _loops_in_order(stages):
        start = 0.0
        for place in loop:
            stage, seconds = stages[place], durations[place]
            # A task that is late is taken to need as long again as it is late.
            remaining = max(seconds - stage.elapsed, stage.elapsed - (stage.seconds or 0))
            left = add(place, 0, stage.running, math.inf, remaining, running=True)
            ends[place] = math.inf if stage.stranded else max(left, add(place, 0, stage.ready, math.inf, seconds))
        waiting = [place for place in loop if stages[place].waiting]
        start = max((ends[parent] for place in waiting for parent in stages[place].after), default=start)
        widths = _widths(loop, stages)
        # The stages of a loop take turns. The widest is put first, since its turn will come again and again.
        for place in sorted(waiting, key=lambda place: -widths[place]):
            start = add(place, start, stages[place].waiting, widths[place], durations[place])
        for place in loop if waiting else ():
            ends[place] = max(ends[place], start)
    return blocks


def _widths(loop: Sequence[int], stages: Sequence[Stage]) -> dict[int, float]:
    """Tasks of one name share a stage, so a chain, or a round that repeats, shows as stages that depend on themselves.

    The smallest stage of such a loop counts its turns, and the tasks that are ready show how many run in each.
    """
    if len(loop) == 1 and loop[0] not in stages[loop[0]].after:
        return {loop[0]: math.inf}
    sizes = {place: max(stages[place].tasks, 1) for place in loop}
    in_this_turn = max((stages[place].ready + stages[place].running) / sizes[place] for place in loop)
    share = max(in_this_turn, 1 / min(sizes.values()))
    return {place: max(size * share // 1, 1) for place, size in sizes.items()}


def _loops_in_order(stages: Sequence[Stage]) -> list[list[int]]:
    """The strongly connected components, each after those that it depends on (the path-based algorithm)."""
    loops: list[list[int]] = []
    depth_of: dict[int, float] = {}
    path: list[int] = []
    boundaries: list[int] = []
    pending = [(place, False) for place in reversed(range(len(stages)))]
    while pending:
        place, finished = pending.pop()
        if finished:
            if boundaries[-1] == depth_of[place]:
                depth = boundaries.pop()
                loops.append(path[depth:])
                depth_of.update(dict.fromkeys(path[depth:], math.inf))
                del path[depth:]
        elif place in depth_of:
            while boundaries and boundaries[-1] > depth_of[place]:
                boundaries.pop()
        else:
            depth_of[place] = len(path)
            boundaries.append(len(path))
            path.append(place)
            pending.append((place, True))
            pending += ((parent, False) for parent in stages[place].after if stages[place].waiting)
    return loops
