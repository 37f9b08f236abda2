"""Counts the unfinished tasks as they change state, so that reading the load never has to visit them."""

from __future__ import annotations

import hashlib
import itertools
import math
import statistics
from collections.abc import Iterable
from typing import Any

from .needs import BARRIER, Needs

UNFINISHED = ("waiting", "queued", "no-worker", "processing")
# Further task groups are counted together, so that a reading stays small and quick.
MOST_COHORTS = 400
MOST_DEPENDENCIES = 50
_MOST_RUNNING = _MOST_FUNCTIONS = 2000
_UNCOUNTED = None, ""
# Resizing one dictionary of a million tasks would block the scheduler. So would a few large ones, which fill at
# the same rate and so are resized together.
_SHARDS = 512
_DURATIONS_AVERAGED = 20
# Dask puts all calls of one function in one task group, even calls that depend on each other. Such a group is counted
# by level: a task's depth within the group. The last level includes all deeper tasks.
_LAST_LEVEL = 32
_PARENTS_SAMPLED = 10
# Stored records can have hashes below this range, which many names shared. No name may match one of those.
_HASHES = range(10_000, 10**12)


def short_hash(name: Any) -> int:
    """Durations are stored under this hash of their function's name, so it must never change."""
    digest = hashlib.blake2b(str(name).encode(errors="replace"), digest_size=8).digest()
    return _HASHES[int.from_bytes(digest, "big") % len(_HASHES)]


class Timing:
    """The mean duration of the latest tasks, and how many have been timed in all."""

    def __init__(self) -> None:
        self.seconds: float | None = None
        self.tasks = 0

    def add(self, seconds: float, unfinished: int) -> None:
        """The more tasks are left, the more are averaged, or one slow task would be multiplied by thousands."""
        self.tasks += 1
        mean = self.seconds or 0
        self.seconds = mean + (seconds - mean) / min(
            self.tasks, max(_DURATIONS_AVERAGED, unfinished / _DURATIONS_AVERAGED)
        )


class Cohort:
    """The unfinished tasks of one task group that have about the same restrictions, and the same depth in it."""

    def __init__(self, key: tuple[Any, ...], task: Any, function_timing: Timing) -> None:
        self.key, self.group, self.prefix = key, task.group, task.prefix
        # The name is None where many task groups are counted together.
        self.name, self.pinned, _, self.level, self.need = key
        self.counts = dict.fromkeys(UNFINISHED, 0)
        # Shared by all its tasks in a state, so that the tally allocates no tuple for each task.
        self.marks = {state: (self, state) for state in UNFINISHED}
        self.resources: dict[str, float] = {}
        self.timing, self.function_timing = Timing(), function_timing
        # A task that began before this time waited in a held shuffle, so its duration is not used.
        self.held_until = -math.inf

    @property
    def function(self) -> int:
        """The hash of its tasks' function, or 0 if they may be of several."""
        return 0 if self.name is None else short_hash(self.prefix.name)

    @property
    def may_hold_a_chain(self) -> bool:
        return bool(self.level == _LAST_LEVEL)


class Tally:
    """Call `note` after each transition. Noting a task twice does no harm."""

    def __init__(self) -> None:
        # A task whose need has changed is counted under the new one once it has been released.
        self.needs = Needs()
        self.clear()

    def clear(self) -> None:
        self.cohorts: dict[tuple[Any, ...], Cohort] = {}
        self._levels: dict[Any, int] = {}
        # For a group whose tasks depend on each other: how long those of its latest level have taken.
        self._chain_seconds: dict[Any, float | None] = {}
        # By prefix, until the work runs out. Dask's own average is mostly the last task's, and one slow task erases it.
        self._function_timings: dict[Any, Timing] = {}
        self._shards: list[dict[Any, tuple[Cohort, str]]] = [{} for _ in range(_SHARDS)]

    def note(
        self, task: Any, seconds: float | None = None, now: float = 0, state: str = ""
    ) -> tuple[Cohort | None, Cohort | None]:
        """Give `seconds` for a task that has just been computed. Returns the task's previous and present cohorts.

        Give the `state` where the task is noted late, and may have gone on to another since.
        """
        key, state = task.key, state or task.state
        shard = self._shards[hash(key) % _SHARDS]
        before, state_before = shard.get(key, _UNCOUNTED)
        after = None
        if state in UNFINISHED:
            if before is None:
                group = task.group
                after = self._cohort_for(task, self._level_of(task) if group in group.dependencies else 0)
            elif state_before == "waiting":  # a shuffle restricts its output tasks while they wait
                after = self._cohort_for(task, before.level)
            else:
                after = before
            after.counts[state] += 1
            shard[key] = after.marks[state]
        elif before is not None:
            del shard[key]
        elif state == "forgotten":
            self._levels.pop(key, None)
        if before is not None:
            before.counts[state_before] -= 1
            if after is not before or seconds is not None:
                self._note_exit(before, seconds, now)
        return before, after

    def cohort_of(self, key: Any) -> Cohort | None:
        mark = self._shards[hash(key) % _SHARDS].get(key)
        return mark[0] if mark else None

    def read(
        self,
        running: Iterable[tuple[Any, float | None]],
        shuffling: bool,
        now: float,
        assignments: Iterable[tuple[Any, bool]] = (),
    ) -> list[dict[str, Any]]:
        """One entry for each cohort. `running` gives a task's key and its time so far, or None if it has seceded.

        `assignments` is a sample of the assigned tasks that have not begun, each with whether it could be moved.
        """
        movable: dict[Cohort | None, list[bool]] = {}
        for task, is_movable in assignments:
            movable.setdefault(self.cohort_of(task.key), []).append(is_movable)
        elapsed: dict[Cohort | None, list[float | None]] = {}
        for key, seconds in itertools.islice(running, _MOST_RUNNING):
            elapsed.setdefault(self.cohort_of(key), []).append(seconds)
        cohorts = list(itertools.islice(self.cohorts.values(), 2 * MOST_COHORTS))
        indexes: dict[Any, dict[int, int]] = {}
        for index, cohort in enumerate(cohorts):
            indexes.setdefault(cohort.name, {})[index] = cohort.level
        # From the counts, because `running` lacks a task until its worker's next heartbeat.
        assigned = {cohort.name for cohort in cohorts if cohort.counts["processing"]}
        being_timed = assigned - self._chain_seconds.keys() - {None}
        # A cohort that the sample missed is taken to be like the others.
        any_moves = not movable or any(map(any, movable.values()))
        return [
            _describe(cohort, elapsed.get(cohort, []), indexes, shuffling, now)
            | {"seconds": self._seconds_of(cohort), "speculative": cohort.level > 1 and cohort.name in being_timed}
            | {"unmovable": _unmovable(cohort, len(elapsed.get(cohort, ())), movable.get(cohort, [any_moves]))}
            for cohort in cohorts
        ]

    def _note_exit(self, cohort: Cohort, seconds: float | None, now: float) -> None:
        unfinished = sum(cohort.counts.values())
        if seconds is not None and now - seconds > cohort.held_until:
            cohort.timing.add(seconds, unfinished)
            cohort.function_timing.add(seconds, unfinished)
            if cohort.group in cohort.group.dependencies:
                self._chain_seconds[cohort.name] = cohort.timing.seconds
        if unfinished:
            return
        del self.cohorts[cohort.key]
        if cohort.name in self._chain_seconds and all(each.name != cohort.name for each in self.cohorts.values()):
            del self._chain_seconds[cohort.name]
        if not self.cohorts:
            self._levels.clear()
            self._function_timings.clear()

    def _seconds_of(self, cohort: Cohort) -> float | None:
        """The most specific duration known. Dask's average comes last, because it includes earlier graphs."""
        own, chain = cohort.timing.seconds, self._chain_seconds.get(cohort.name)
        evidence = (own, chain, cohort.function_timing.seconds, cohort.prefix.duration_average)
        return next((float(each) for each in evidence if each is not None and each >= 0), None)

    def _level_of(self, task: Any) -> int:
        """For a task of a group that depends on itself. It follows one line of parents.

        Those that have not been noted yet have their levels kept until they are.
        """
        group, key = task.group, task.key
        path: list[Any] = []
        while task and (level := self._known_level(task.key)) is None and len(path) < 2 * _LAST_LEVEL:
            path.append(task.key)
            parents = itertools.islice(task.dependencies, _PARENTS_SAMPLED)
            task = next((each for each in parents if each.group is group and each.state != "memory"), None)
        if level is None:
            level, path = (_LAST_LEVEL, path[:_LAST_LEVEL]) if task else (-1, path)
        for each in reversed(path):
            level = self._levels[each] = min(level + 1, _LAST_LEVEL)
        self._levels.pop(key, None)
        return level if len(self.cohorts) < MOST_COHORTS / 2 else _LAST_LEVEL

    def _known_level(self, key: Any) -> int | None:
        cohort = self.cohort_of(key)
        return cohort.level if cohort else self._levels.get(key)

    def _timing_of(self, function: Any) -> Timing:
        if len(self._function_timings) >= _MOST_FUNCTIONS:  # the work may never run out
            self._function_timings.clear()
        return self._function_timings.setdefault(function, Timing())

    def _cohort_for(self, task: Any, level: int) -> Cohort:
        is_restricted = task.resource_restrictions or task.worker_restrictions or task.host_restrictions
        is_plain = not (is_restricted or self.needs.of_task or self.needs.of_kind)
        if is_plain and (cohort := self.cohorts.get((task.group.name, False, (), level, None))):
            return cohort  # the short way, for nearly every task
        strict = not task.loose_restrictions
        needs, pinned = task.resource_restrictions, strict and bool(task.worker_restrictions or task.host_restrictions)
        amounts, need = _rounded(needs) if needs and strict else (), self.needs.of(task)
        key = (task.group.name, pinned, amounts, level, need)
        if key not in self.cohorts and len(self.cohorts) >= MOST_COHORTS:
            key = (None, pinned, amounts, _LAST_LEVEL, need)
        cohort = self.cohorts.get(key)
        if cohort is None:
            cohort = self.cohorts[key] = Cohort(key, task, self._timing_of(task.prefix.name if key[0] else None))
        for name, _ in amounts:
            cohort.resources[name] = max(cohort.resources.get(name, 0), min(float(needs[name]), 1e30))
        return cohort


def _rounded(needs: dict[str, float]) -> tuple[tuple[str, int], ...]:
    """Amounts within about a fifth of each other count as one."""
    return tuple((name, math.ceil(4 * math.log2(min(each, 1e30)))) for name, each in sorted(needs.items()) if each > 0)


def _unmovable(cohort: Cohort, begun: int, movable: list[bool]) -> int:
    return round(max(cohort.counts["processing"] - begun, 0) * movable.count(False) / len(movable))


def _describe(
    cohort: Cohort, elapsed: list[float | None], indexes: dict[Any, dict[int, int]], shuffling: bool, now: float
) -> dict[str, Any]:
    name, pinned, level, counts = cohort.name, cohort.pinned, cohort.level, cohort.counts
    running = [min(seconds, max(now - cohort.held_until, 0)) for seconds in elapsed if seconds is not None]
    stranded = counts["no-worker"] if pinned else 0
    parents = [None] if name is None else [each.name for each in itertools.islice(cohort.group.dependencies, 200)]
    # A shuffle's output is tied to its workers from the first transfer on, though Dask restricts the tasks only later.
    pinned = pinned or (shuffling and any(str(parent).startswith(BARRIER) for parent in parents))
    after = (
        index
        for parent in parents
        for index, parent_level in indexes.get(parent, {}).items()
        if parent != name or level == _LAST_LEVEL or parent_level == level - 1
    )
    runnable = counts["queued"] + counts["no-worker"] + counts["processing"] - stranded
    return {
        "waiting": counts["waiting"],
        "ready": max(runnable - len(elapsed), 0),
        "running": len(running),
        "stranded": stranded,
        "elapsed": statistics.median_low(running) if running else 0.0,
        "resources": {str(resource): amount for resource, amount in cohort.resources.items()},
        "pinned": pinned,
        "need": cohort.need,
        "function": cohort.function,
        "timed": cohort.function_timing.tasks,
        "after": sorted(after)[-MOST_DEPENDENCIES:],
    }
