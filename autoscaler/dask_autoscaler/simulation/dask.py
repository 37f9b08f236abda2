"""A model of a Dask cluster: workers run tasks, hold results, and hand them over when they retire."""

import heapq
import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from dask_autoscaler.simulation.loop import Timeline, sleep
from dask_autoscaler.simulation.tasks import SimGroup, SimPrefix, SimShuffle, SimTask, SimWorker, WorkerCounts

UNFINISHED = ("waiting", "queued", "processing")


class SimDask:
    """A free thread takes the first task that is ready, as perfect work stealing would arrange."""

    heartbeat_interval = 0.5

    def __init__(self, timeline: Timeline) -> None:
        self.workers: dict[str, SimWorker] = {}
        self.unfinished: dict[SimTask, None] = {}
        self.shuffles: dict[SimShuffle, None] = {}
        self.task_seconds = 0.0
        self.has_probe = True
        self.on_worker_change: Callable[[], None] = lambda: None
        self.on_transition: Callable[[SimTask], None] = lambda _: None
        self.on_exit: Callable[[SimWorker], None] = lambda _: None
        self.on_submit: Callable[[], None] = lambda: None
        self.may_start_shuffle: Callable[[SimTask], bool] = lambda _: True
        self._groups: dict[str, SimGroup] = {}
        self._prefixes: dict[str, SimPrefix] = {}
        self._timeline = timeline
        self._ready: list[tuple[int, int, SimTask]] = []
        self._order = itertools.count()

    def submit(self, tasks: Sequence[SimTask]) -> None:
        """`tasks` come in the order in which they should run, each after its dependencies."""
        for task in tasks:
            name, task.priority = task.layer or task.name, next(self._order)
            task.group, task.prefix = self._groups.setdefault(name, SimGroup(name)), self._prefix(task.name)
            for dependency in task.dependencies:
                dependency.dependents.append(task)
                task.group.dependencies[dependency.group] = None
        for task in tasks:
            self._schedule(task)
        self.on_submit()
        self._fill_threads()

    def remember(self, name: str, average: float) -> None:
        """Set the average duration of tasks of this name, unless one has been measured."""
        if (prefix := self._prefix(name)).duration_average < 0:
            prefix.duration_average = average

    def scatter(self, worker: SimWorker, nbytes: int) -> SimTask:
        task = SimTask("scattered", None, nbytes, wanted=True, state="memory")
        self._store(task, worker)
        return task

    def release(self, tasks: Iterable[SimTask]) -> None:
        for task in tasks:
            task.wanted = False
            self._forget_if_unneeded(task)

    def join(self, address: str, name: str, threads: int, memory: int) -> SimWorker:
        worker = self.workers[address] = SimWorker(address, name, threads, memory, self._timeline.now)
        self.on_worker_change()
        self._fill_threads()
        return worker

    def remove(self, worker: SimWorker) -> None:
        """The worker's tasks, and the results that only it held, are computed again."""
        if self.workers.pop(worker.address, None) is None:
            return
        for task in worker.results:
            del task.holders[worker]
        lost = [*(task for task in worker.results if not task.holders), *worker.running, *worker.pinned]
        for task in lost:
            self._set_state(task, "released")
        for task in lost:
            self._schedule(task)
        worker.running.clear()
        self.on_worker_change()
        self.on_exit(worker)
        self._fill_threads()

    def cordon(self, worker: SimWorker) -> None:
        worker.cordoned = True
        self.on_worker_change()

    async def retire(self, worker: SimWorker, close: bool) -> bool:
        """As `retire_workers` does, this copies results and ignores running tasks. Returns False if Dask refuses."""
        while worker.address in self.workers:
            self.cordon(worker)  # each time, since another call for this worker may have been refused meanwhile
            only_copies = [task for task in worker.results if all(holder.cordoned for holder in task.holders)]
            if not only_copies:
                if close:
                    self.remove(worker)
                return True
            if not (recipients := list(filter(self._is_running, self.workers.values()))):
                self._uncordon(worker)
                return False
            await self._copy(only_copies, worker, recipients)
        return False

    def last_heartbeat(self, worker: SimWorker) -> float:
        now = self._timeline.now
        return now - (now - worker.joined_at) % self.heartbeat_interval

    def takes_part_in_a_shuffle(self, worker: SimWorker) -> bool:
        return any(worker in shuffle.participants for shuffle in self.shuffles)

    def _prefix(self, name: str) -> SimPrefix:
        return self._prefixes.setdefault(name, SimPrefix(name))

    def _has_free_thread(self, worker: SimWorker) -> bool:
        return len(worker.running) < worker.threads and self._is_running(worker)

    def _is_running(self, worker: SimWorker) -> bool:
        """Whether the scheduler gives the worker tasks and results."""
        return not worker.cordoned

    def _uncordon(self, worker: SimWorker) -> None:
        worker.cordoned = False
        self.on_worker_change()
        self._fill_threads()

    async def _copy(self, tasks: Sequence[SimTask], source: SimWorker, recipients: Sequence[SimWorker]) -> None:
        await sleep(seconds_to_copy(tasks))
        for task in tasks:
            recipient = min(recipients, key=lambda each: each.held_bytes)
            if source in task.holders and recipient.address in self.workers:
                self._store(task, recipient)

    def _schedule(self, task: SimTask) -> None:
        """Schedules the task, and those of its dependencies that have been lost or released."""
        pending = [task]
        while pending:
            if (task := pending.pop()).state != "released" or task.seconds is None:
                continue
            # In Dask a task fails if its scattered input is lost. The model has no failed tasks, so here it runs.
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
            while (worker.pinned or self._ready) and self._has_free_thread(worker):
                self._start(worker.pinned.popleft() if worker.pinned else heapq.heappop(self._ready)[2], worker)

    def _start(self, task: SimTask, worker: SimWorker) -> None:
        task.starts += 1
        task.started_at = self._timeline.now
        worker.running[task] = None
        self._note_counts(worker)
        self._set_state(task, "processing")
        self._run(task, worker, task.starts)

    def _run(self, task: SimTask, worker: SimWorker, attempt: int) -> None:
        if (shuffle := task.transfers_for) and shuffle not in self.shuffles and task in worker.running:
            if not self.may_start_shuffle(task):
                self._timeline.after(0.1, partial(self._run, task, worker, attempt))
                return
            self.shuffles[shuffle] = None
            uncordoned = [each for each in self.workers.values() if not each.cordoned] if self.has_probe else []
            shuffle.participants = uncordoned or list(self.workers.values())
            for output, home in zip(shuffle.outputs, itertools.cycle(shuffle.participants)):
                output.worker_restrictions = (home.address,)
        self._timeline.after(task.seconds or 0, partial(self._finish, task, worker, attempt))

    def _finish(self, task: SimTask, worker: SimWorker, attempt: int) -> None:
        if task not in worker.running or attempt != task.starts:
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
        if task.worker_restrictions:  # it is a shuffle's output, and may have been the last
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
            self._note_counts(worker)

    def _forget_if_unneeded(self, task: SimTask) -> None:
        if task.state != "memory" or task.wanted or any(each.state in UNFINISHED for each in reversed(task.dependents)):
            return
        for worker in task.holders:
            del worker.results[task]
            worker.held_bytes -= task.nbytes
            self._note_counts(worker)
        task.holders.clear()
        task.state = "released"

    def _set_state(self, task: SimTask, state: str) -> None:
        task.state = state
        if state in UNFINISHED:
            self.unfinished[task] = None
        else:
            self.unfinished.pop(task, None)
        self.on_transition(task)

    def _note_counts(self, worker: SimWorker) -> None:
        recent, last_heartbeat = worker.recent_counts, self.last_heartbeat(worker)
        recent.append(WorkerCounts(self._timeline.now, len(worker.running), len(worker.results), worker.held_bytes))
        while recent[1].since < last_heartbeat - self.heartbeat_interval:
            recent.popleft()
        self.on_worker_change()


def seconds_to_copy(tasks: Iterable[SimTask]) -> float:
    return 0.05 + sum(task.nbytes for task in tasks) / 100e6
