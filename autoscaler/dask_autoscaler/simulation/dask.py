"""A Dask scheduler and its workers: tasks run, results are held, and whatever is lost is written down."""

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

from dask_autoscaler.model.calls import Call
from dask_autoscaler.model.snapshot import Exit
from dask_autoscaler.simulation.conditions import Conditions
from dask_autoscaler.simulation.loop import Timeline, sleep
from dask_autoscaler.simulation.tasks import SimGroup, SimPrefix, SimShuffle, SimTask, SimWorker

UNFINISHED = ("waiting", "queued", "processing")
WORKER_TTL = 300.0
# Long enough for any observer to have noticed a worker's arrival or its silence, and to have acted.
NOTICEABLE = 40.0


class Loss(NamedTuple):
    """What went with a worker. Work that a client no longer wanted does not count."""

    at: float
    address: str
    how: str
    tasks: int
    results: int
    shuffle: bool
    # Results whose other copies are all on workers that have long been hung.
    stranded: int
    # Whether a healthy worker had been there for long enough to take its results.
    had_recipient: bool


class SimDask:
    """A free thread takes the first task that is ready, as perfect work stealing would arrange."""

    def __init__(self, timeline: Timeline, conditions: Conditions) -> None:
        self.workers: dict[str, SimWorker] = {}
        self.unfinished: dict[SimTask, None] = {}
        self.shuffles: dict[SimShuffle, None] = {}
        self.losses: list[Loss] = []
        # Each worker that hung, with the start and the end.
        self.hangs: list[tuple[str, float, float]] = []
        self.crashes: list[float] = []
        self.exits: dict[str, Exit] = {}
        # The name of each worker that was retired or expelled.
        self.dismissed: set[str] = set()
        self.task_seconds = 0.0
        self.on_worker_change: Callable[[], None] = lambda: None
        self.on_transition: Callable[[SimTask], None] = lambda _: None
        self.on_exit: Callable[[SimWorker], None] = lambda _: None
        self.on_submit: Callable[[], None] = lambda: None
        self.may_start_shuffle: Callable[[SimTask], bool] = lambda _: True
        self._groups: dict[str, SimGroup] = {}
        self._prefixes: dict[str, SimPrefix] = defaultdict(SimPrefix)
        self._timeline, self._conditions = timeline, conditions
        self._ready: list[tuple[int, int, SimTask]] = []
        self._order = itertools.count()

    def submit(self, tasks: Sequence[SimTask]) -> None:
        """`tasks` come in the order in which they should run, each after its dependencies."""
        for task in tasks:
            name, task.priority = task.layer or task.name, next(self._order)
            task.group, task.prefix = self._groups.setdefault(name, SimGroup(name)), self._prefixes[task.name]
            for dependency in task.dependencies:
                dependency.dependents.append(task)
                task.group.dependencies[dependency.group] = None
        for task in tasks:
            self._schedule(task)
        self.on_submit()
        self._fill_threads()

    def remember(self, name: str, average: float) -> None:
        """As if tasks of this name had been timed, unless they have."""
        if self._prefixes[name].duration_average < 0:
            self._prefixes[name].duration_average = average

    def scatter(self, worker: SimWorker, nbytes: int) -> SimTask:
        task = SimTask("scattered", None, nbytes, wanted=True, state="memory")
        self._store(task, worker)
        return task

    def release(self, tasks: Iterable[SimTask]) -> None:
        for task in tasks:
            task.wanted = False
            self._forget_if_unneeded(task)

    def join(self, address: str, name: str) -> SimWorker:
        worker = self.workers[address] = SimWorker(address, name, self._timeline.now)
        self.on_worker_change()
        self._fill_threads()
        return worker

    def hang(self, worker: SimWorker, seconds: float) -> None:
        """It sends no heartbeat, ends no task, and neither sends nor takes a result."""

        def wake() -> None:
            worker.hung_since = math.inf
            self._note(worker)

        if not worker.hung:
            now = worker.hung_since = self._timeline.now
            self.hangs.append((worker.address, now, now + min(seconds, WORKER_TTL)))
            ending = wake if seconds < WORKER_TTL else partial(self.remove, worker, "crashed")
            self._timeline.after(min(seconds, WORKER_TTL), ending)
            self.on_worker_change()

    def remove(self, worker: SimWorker, how: str) -> None:
        if self.workers.pop(worker.address, None) is None:
            return
        if how in ("retired", "expelled"):
            self.dismissed.add(worker.name)
        elif how == "crashed":
            self.crashes.append(self._timeline.now)
        lost = [task for task in worker.results if len(task.holders) == 1]
        shuffling = self.takes_part_in_a_shuffle(worker)
        self.exits[worker.address] = Exit(len(worker.running) + len(worker.pinned), len(lost))
        now, long_ago = self._timeline.now, self._timeline.now - NOTICEABLE
        copied = (task.holders.keys() - {worker} for task in worker.results if len(task.holders) > 1)
        stranded = sum(all(each.hung_since < long_ago for each in others) for others in copied)
        begun = sum(task.started_at < worker.hung_since for task in worker.running)  # a hung worker begins none
        if lost or stranded or begun or shuffling:
            healthy = (each for each in self.workers.values() if not (each.cordoned or each.hung or each.stopping))
            able = any(each.joined_at < long_ago for each in healthy)
            self.losses.append(Loss(now, worker.address, how, begun, len(lost), shuffling, stranded, able))
        for task in worker.results:
            del task.holders[worker]
        for task in (*lost, *worker.running, *worker.pinned):
            self._set_state(task, "released")
        for task in (*lost, *worker.running, *worker.pinned):
            self._schedule(task)
        worker.running.clear()
        self.on_worker_change()
        self.on_exit(worker)
        self._fill_threads()

    async def retire(self, worker: SimWorker, close: bool, call: Call | None = None) -> bool:
        """As `retire_workers` does: it copies results, ignores running tasks, and refuses if there is no recipient.

        It picks the emptiest worker, hung or not, unless the probe does the copying for `call`.
        """
        worker.cordoned = True
        self.on_worker_change()
        preferred, silent = (call.recipients, call.silent) if call and call.recipients else ((), ())
        while worker.address in self.workers:
            worker.cordoned = True  # another call for it may have been refused meanwhile
            able = [each for each in self.workers.values() if not each.cordoned]
            steered = [each for each in able if each.address in preferred]
            if not (only_copies := [task for task in worker.results if _is_only_copy(task, silent if steered else ())]):
                if close:
                    self.remove(worker, "retired")
                return True
            if not able:
                worker.cordoned = False
                self.on_worker_change()
                self._fill_threads()
                return False
            await self._copy(only_copies, worker, steered or able)
        return False

    async def _copy(self, tasks: Sequence[SimTask], source: SimWorker, recipients: Sequence[SimWorker]) -> None:
        await sleep(0.05 + sum(task.nbytes for task in tasks) / self._conditions.bytes_per_second)
        for task in tasks:
            recipient = min(recipients, key=lambda each: each.held_bytes)
            if source.hung or recipient.hung:
                await sleep(3)
                return
            if source in task.holders and recipient.address in self.workers:
                self._store(task, recipient)

    def takes_part_in_a_shuffle(self, worker: SimWorker) -> bool:
        return any(worker in shuffle.participants for shuffle in self.shuffles)

    def _schedule(self, task: SimTask) -> None:
        """Also whatever it needs that has been lost or released."""
        pending = [task]
        while pending:
            if (task := pending.pop()).state != "released" or task.seconds is None:
                continue
            # A task whose scattered input has gone would fail. That input's loss is on record, so it may as well run.
            task.waiting_on = {
                each: None for each in task.dependencies if not each.holders and each.seconds is not None
            }
            pending += task.waiting_on
            self._set_state(task, "waiting")
            self._queue_if_ready(task)

    def _queue_if_ready(self, task: SimTask) -> None:
        if task.state != "waiting" or task.waiting_on:
            return
        self._set_state(task, "queued")
        if home := next((self.workers[each] for each in task.worker_restrictions if each in self.workers), None):
            home.pinned.append(task)
        else:
            heapq.heappush(self._ready, (task.priority, next(self._order), task))

    def _fill_threads(self) -> None:
        for worker in self.workers.values():
            while (
                (worker.pinned or self._ready)
                and not worker.cordoned
                and len(worker.running) < self._conditions.threads
            ):
                self._start(worker.pinned.popleft() if worker.pinned else heapq.heappop(self._ready)[2], worker)

    def _start(self, task: SimTask, worker: SimWorker) -> None:
        task.starts += 1
        task.started_at = self._timeline.now
        worker.running[task] = None
        self._note(worker)
        self._set_state(task, "processing")
        self._run(task, worker)

    def _run(self, task: SimTask, worker: SimWorker) -> None:
        if (shuffle := task.transfers_for) and not shuffle.participants and task in worker.running:
            if not self.may_start_shuffle(task):
                self._timeline.after(0.1, partial(self._run, task, worker))
                return
            self.shuffles[shuffle] = None
            shuffle.participants = list(self.workers.values())
            for output, home in zip(shuffle.outputs, itertools.cycle(shuffle.participants)):
                output.worker_restrictions = (home.address,)
        self._timeline.after(task.seconds or 0, partial(self._finish, task, worker))

    def _finish(self, task: SimTask, worker: SimWorker) -> None:
        if task not in worker.running:
            return
        if worker.hung:
            self._timeline.after(5, partial(self._finish, task, worker))
            return
        del worker.running[task]
        seconds, average = task.seconds or 0, task.prefix.duration_average
        task.prefix.duration_average = seconds if average < 0 else (seconds + average) / 2
        self.task_seconds += seconds
        self._store(task, worker)
        self._set_state(task, "memory")
        for dependent in task.dependents:
            dependent.waiting_on.pop(task, None)
            self._queue_if_ready(dependent)
        if task.worker_restrictions:
            self.shuffles = {
                each: None for each in self.shuffles if any(t in self.unfinished for t in reversed(each.outputs))
            }
        for each in (task, *task.dependencies):
            self._forget_if_unneeded(each)
        self._fill_threads()

    def _store(self, task: SimTask, worker: SimWorker) -> None:
        if task not in worker.results:
            task.holders[worker] = worker.results[task] = None
            worker.held_bytes += task.nbytes
            self._note(worker)

    def _forget_if_unneeded(self, task: SimTask) -> None:
        if task.state != "memory" or task.wanted or any(each.state in UNFINISHED for each in reversed(task.dependents)):
            return
        for worker in task.holders:
            del worker.results[task]
            worker.held_bytes -= task.nbytes
            self._note(worker)
        task.holders.clear()
        task.state = "released"

    def _set_state(self, task: SimTask, state: str) -> None:
        task.state = state
        if state in UNFINISHED:
            self.unfinished[task] = None
        else:
            self.unfinished.pop(task, None)
        self.on_transition(task)

    def _note(self, worker: SimWorker) -> None:
        past, now = worker.past, self._timeline.now
        past.append((now, len(worker.running), len(worker.results), worker.held_bytes))
        while past[1][0] < min(now, worker.hung_since) - self._conditions.heartbeat_interval:
            past.popleft()
        self.on_worker_change()


def _is_only_copy(task: SimTask, silent: Sequence[str]) -> bool:
    return all(holder.cordoned or holder.address in silent for holder in task.holders)
