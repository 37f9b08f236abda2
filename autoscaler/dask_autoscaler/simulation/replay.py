"""Turns a group's recorded work back into task graphs, and plays them through the real planner under other settings."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, takewhile
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from dask_autoscaler.kube.objects import Json
from dask_autoscaler.scheduler.snapshot import Batch
from dask_autoscaler.settings import AutoscalerSettings
from dask_autoscaler.simulation.kubernetes import SimPodSpec
from dask_autoscaler.simulation.tasks import SimShuffle, SimTask
from dask_autoscaler.simulation.world import SimWorkerGroup, World
from dask_autoscaler.sizing.shape import ShapeOverride
from dask_autoscaler.usage.record import Record, Setup

# A larger batch is played as fewer and longer tasks.
MOST_TASKS_IN_BATCH = 2000
_MOST_ROUNDS = 200
# Work that came within this many seconds was submitted together.
_TOGETHER = 1.0
# Only the latest work is played, up to so many seconds of it and so many tasks. A single burst may last longer.
MOST_SECONDS = 2 * 3600
MOST_TASKS = 30_000
# A replay gives up on a burst after this many times its recorded length, plus ten minutes.
_MOST_SLOWDOWN = 30
# The ledger learns of the start and the end of work by polling.
_LEDGER_ERROR = 4.0


@dataclass
class Burst:
    """A stretch of time in which the scheduler had work throughout."""

    since: float
    until: float
    batches: list[Batch] = field(default_factory=list)

    @property
    def tasks(self) -> int:
        return sum(min(batch.tasks, MOST_TASKS_IN_BATCH) for batch in self.batches)

    def submissions(self) -> list[tuple[float, list[SimTask]]]:
        """Each graph with the seconds after the burst's start at which it came. Tasks follow their dependencies."""
        graphs: dict[float, list[SimTask]] = {}
        made: dict[int, tuple[float, list[SimTask]]] = {}
        shuffles: dict[int, SimShuffle] = {}
        for batch in self.batches:
            parents = [made[number] for number in batch.after if number in made]
            offset = max([(batch.since - self.since) // _TOGETHER * _TOGETHER, *(at for at, _ in parents)])
            tasks = _tasks_of(batch, [tasks for _, tasks in parents])
            if batch.is_shuffle_barrier:
                shuffle = shuffles[batch.number] = SimShuffle()
                for transfer in (task for _, transfers in parents for task in transfers):
                    transfer.transfers_for = shuffle
            for number in shuffles.keys() & batch.after:
                shuffles[number].outputs += tasks
            made[batch.number] = offset, tasks
            graphs.setdefault(offset, []).extend(tasks)
        return [(offset, _depth_first(graphs[offset])) for offset in sorted(graphs)]


def bursts_of(batches: Sequence[Batch]) -> list[Burst]:
    bursts: list[Burst] = []
    for batch in sorted((each for merged in batches for each in _rounds_of(merged)), key=lambda each: each.since):
        if not bursts or batch.since >= bursts[-1].until:
            bursts.append(Burst(batch.since, batch.until))
        bursts[-1].batches.append(batch)
        bursts[-1].until = max(bursts[-1].until, batch.until)
    for burst in bursts:
        burst.batches.sort(key=lambda batch: (batch.until, batch.number))
    return bursts


def _rounds_of(batch: Batch) -> Iterator[Batch]:
    rounds = min(batch.rounds, _MOST_ROUNDS)
    step, share = (batch.until - batch.since) / rounds, max(batch.tasks // rounds, 1)
    one = replace(batch, tasks=share, seconds=batch.seconds / rounds)
    # Each round keeps the batch's end, so all fall in one burst and start on time, however long the one before takes.
    return (replace(one, since=batch.since + step * index) for index in range(rounds))


def _tasks_of(batch: Batch, parents: Sequence[Sequence[SimTask]]) -> list[SimTask]:
    """Each task depends on its share of each parent batch. Chains keep the batch as narrow as it was recorded."""
    number = min(max(batch.tasks, 1), MOST_TASKS_IN_BATCH)
    longest = min(max(batch.longest, batch.seconds / number), batch.seconds)
    usual = (batch.seconds - longest) / max(number - 1, 1)
    name = "shuffle-barrier" if batch.is_shuffle_barrier else "group"
    tasks: list[SimTask] = []
    for index in range(number):
        needs = [task for parent in parents for task in _share_of(parent, index, number)]
        needs += [tasks[index - batch.width]] if 0 < batch.width <= index else []
        seconds = longest if index == number // 2 else usual
        tasks.append(SimTask(str(batch.function), seconds, dependencies=needs, layer=f"{name}-{batch.group}"))
    return tasks


def _share_of(tasks: Sequence[SimTask], index: int, parts: int) -> Sequence[SimTask]:
    first = index * len(tasks) // parts
    return tasks[first : max((index + 1) * len(tasks) // parts, first + 1)]


def _depth_first(tasks: Sequence[SimTask]) -> list[SimTask]:
    """Orders tasks as Dask does, so that each result is used before the next is computed."""
    unplaced, ordered = set(tasks), []
    needed = {dependency for task in tasks for dependency in task.dependencies}
    pending = [(task, False) for task in reversed(tasks) if task not in needed]
    while pending:
        task, has_its_inputs = pending.pop()
        if has_its_inputs:
            ordered.append(task)
        elif task in unplaced:
            unplaced.remove(task)
            pending += [(task, True), *((dependency, False) for dependency in reversed(task.dependencies))]
    return ordered


class ReplayResult(NamedTuple):
    """`seconds_waited` is the elapsed time, from each submit until the scheduler has no work left."""

    seconds_waited: float
    pod_seconds: float
    finished: bool = True


class Replay:
    """The record from `since` to `until`. A pause between bursts is the user's thinking, so it keeps its length."""

    def __init__(self, record: Record, since: float, until: float) -> None:
        self._record = record
        since = max([since, *(each.since for each in record.setups[:1]), *(each.since for each in record.periods[:1])])
        bursts = [burst for burst in bursts_of(record.batches) if burst.until > since]
        self._bursts = _latest(bursts)
        start = since if self._bursts == bursts else math.inf
        self.since = min([start, *(burst.since for burst in self._bursts[:1])])
        self.until = max([until, *(burst.until for burst in self._bursts[-1:])])

    @property
    def has_work(self) -> bool:
        return bool(self._bursts)

    @property
    def recorded(self) -> ReplayResult:
        """Batches have only the tasks that finished, and only their last attempt. The ledger has the rest."""
        use, in_batches = self._record.use_within(self.since, self.until), sum(b.until - b.since for b in self._bursts)
        is_incomplete = use.working > in_batches + _LEDGER_ERROR * len(self._bursts)
        return ReplayResult(use.working if is_incomplete else in_batches, use.pod_seconds)

    def play(self, changes: Json) -> ReplayResult:
        """`changes` are DaskAutoscaler fields. Raises `InvalidSetting` if they do not go with the recorded ones."""
        world = World.healthy()
        group = self._add_group(world, changes)
        timeline, paid_before, waited = world.timeline, group.fleet.pod_seconds, 0.0
        held: list[SimTask] = []
        time = self.since
        for burst in self._bursts:
            self._pause(group, time, burst.since, changes, held)
            began, submissions = timeline.now, burst.submissions()
            self._schedule_setups(group, burst.since, burst.until, changes)
            for offset, tasks in submissions:
                timeline.run(max(began + offset - timeline.now, 0))
                _submit(world, tasks, burst)
            if world.dask.unfinished:
                time_limit = _MOST_SLOWDOWN * (burst.until - burst.since) + 600
                timeline.run(time_limit, until=lambda: not world.dask.unfinished)
            waited, time = waited + timeline.now - began, burst.until
            if world.dask.unfinished:
                return ReplayResult(waited, group.fleet.pod_seconds - paid_before, finished=False)
        self._pause(group, time, self.until, changes, held)
        return ReplayResult(waited, group.fleet.pod_seconds - paid_before)

    def _add_group(self, world: World, changes: Json) -> SimWorkerGroup:
        """The group as it was at `since`, with its pods running."""
        record = self._record
        startup, threads = max(record.startup_seconds, 1), max(record.threads, 1)
        group = world.add_group("replayed", SimPodSpec(startup, threads, record.memory or 2**50))
        before = record.use_within(self.since - 1, self.since)
        group.fleet.set_replicas(round(before.pod_seconds - before.starting))
        world.timeline.run(startup + 5)
        _apply(group, record.setup_at(self.since), changes)
        return group

    def _pause(self, group: SimWorkerGroup, since: float, until: float, changes: Json, held: list[SimTask]) -> None:
        """Lets a pause go by, in which the workers hold as many bytes as was recorded, and for as long."""
        dask, timeline = group.world.dask, group.world.timeline
        dask.release(held)
        later = (period for period in self._record.periods if since <= period.since and period.until <= until)
        holding = list(takewhile(lambda period: period.use.held, later))
        if holding and dask.workers:
            size = holding[0].use.results * 1e6 / (holding[0].until - holding[0].since)
            held[:] = [dask.scatter(worker, max(int(size / len(dask.workers)), 1)) for worker in dask.workers.values()]
            period = holding[-1].until - holding[-1].since
            if holding[-1].until < until - period:  # they were released before the pause ended
                timeline.after(holding[-1].until - since, partial(dask.release, list(held)))
        self._schedule_setups(group, since, until, changes)
        timeline.run(max(until - since, 0))

    def _schedule_setups(self, group: SimWorkerGroup, since: float, until: float, changes: Json) -> None:
        for setup in self._record.setups:
            if since < setup.since <= until:
                group.world.timeline.after(setup.since - since, partial(_apply, group, setup, changes))


def _apply(group: SimWorkerGroup, setup: Setup, changes: Json) -> None:
    if setup.settings is None and not changes:
        group.autoscale(None)
        group.fleet.set_replicas(setup.replicas)
        return
    policy = settings_of(setup, changes).sizing_policy()
    # A modelled pod has one process whatever the user declared, and the planner has not timed a pod's start yet.
    group.autoscale(replace(policy, startup=group.fleet.spec.startup, shape=ShapeOverride(), recommends_only=False))


def settings_of(setup: Setup, changes: Json) -> AutoscalerSettings:
    """A fixed size becomes the maximum. If a change makes the bounds cross, the other bound moves to meet it."""
    settings = ({"maximum": setup.replicas} if setup.settings is None else setup.settings) | changes
    if settings.get("maximum") is not None and settings.get("minimum", 0) > settings["maximum"]:
        settings = settings | {"maximum": settings["minimum"], "minimum": settings["maximum"]} | changes
    return msgspec.convert(settings, AutoscalerSettings)


def _submit(world: World, tasks: Sequence[SimTask], burst: Burst) -> None:
    for batch in burst.batches:
        world.dask.remember(str(batch.function), batch.expected if batch.since < burst.since + 1 else -1)
    for task in tasks:  # an input that has been computed and forgotten here is not computed again
        task.dependencies = [
            dependency
            for dependency in task.dependencies
            if not dependency.starts or dependency in world.dask.unfinished
        ]
    world.dask.submit(tasks)


def _latest(bursts: Sequence[Burst]) -> list[Burst]:
    kept: list[Burst] = []
    if bursts and (last := bursts[-1]).tasks > MOST_TASKS:  # an endless stream
        totals = accumulate(min(batch.tasks, MOST_TASKS_IN_BATCH) for batch in reversed(last.batches))
        tail = last.batches[-sum(total <= MOST_TASKS for total in totals) :]
        return [Burst(min(batch.since for batch in tail), last.until, tail)]
    seconds = tasks = 0.0
    for burst in reversed(bursts):
        seconds, tasks = seconds + burst.until - burst.since, tasks + burst.tasks
        if kept and (seconds > MOST_SECONDS or tasks > MOST_TASKS):
            break
        kept.append(burst)
    return kept[::-1]
