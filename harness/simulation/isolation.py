"""A Dask whose tasks run out of memory. The probe's own `Verdicts` and `choose_workers` isolate them."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import msgspec

from dask_autoscaler.probe.contract import LEASE
from dask_autoscaler.probe.needs import Candidate, Line, Needs, Requirement, choose_workers
from dask_autoscaler.probe.verdicts import HOLD_LASTS, Verdicts
from dask_autoscaler.scheduler.isolation import Death, IsolationReport, Killer, Orders
from dask_autoscaler.simulation.loop import Timeline
from dask_autoscaler.simulation.scheduler import IDLE_PROCESS_BYTES
from dask_autoscaler.simulation.tasks import SimTask, SimWorker
from harness.simulation.dask import FaultyDask
from harness.simulation.records import Ending

# Dask's defaults: the share of its limit at which a nanny kills a worker, and how many deaths a task may be part of.
KILL_SHARE = 0.95
ALLOWED_FAILURES = 3
ORDERS_LAST, _DEATH_KEPT_FOR = LEASE, 60.0
_SECONDS_TO_ALLOCATE = 0.5


@dataclass(eq=False)
class HungryTask(SimTask):
    """A task that takes `appetite` bytes while it runs."""

    appetite: int = 0


class IsolatingDask(FaultyDask):
    """A task that has failed is in the state "erred". Nothing here depends on such a task."""

    def __init__(self, timeline: Timeline, heartbeat_interval: float) -> None:
        super().__init__(timeline, heartbeat_interval)
        self.needs = Needs()
        self.deaths: list[Death] = []
        self._verdicts = Verdicts(self, self.needs, timeline.clock)
        self._ordered_at = 0.0
        self._suspicious: Counter[SimTask] = Counter()
        # The tasks that were running when a worker died, by key.
        self._suspects: dict[int, SimTask] = {}
        # Ready tasks that are held, or that wait to have a worker to themselves.
        self._isolated: dict[SimTask, None] = {}
        self._alone: dict[SimWorker, SimTask] = {}
        self._reserved: set[SimWorker] = set()

    @property
    def recent_deaths(self) -> tuple[Death, ...]:
        return tuple(each for each in self.deaths if self._timeline.now < each.time + _DEATH_KEPT_FOR)

    def crash(self, worker: SimWorker, killer: Killer) -> None:
        now, suspects = self._timeline.now, list(worker.running)
        functions = tuple(sorted({task.name for task in suspects}))
        use = int(KILL_SHARE * worker.memory) if killer is Killer.NANNY else _bytes_in_use(worker)
        death = Death(worker.address, worker.name, now, False, killer, worker.memory, use, len(suspects), functions)
        self.deaths.append(death)
        self._suspicious.update(suspects)
        if self._verdicts.is_in_force and suspects:
            alone = self._alone.get(worker)
            self._suspects.update({task.key: task for task in suspects})
            self._verdicts.hold(worker, suspects, [task for task in suspects if task is not alone], alone)
            self._timeline.after(HOLD_LASTS, lambda: self._verdicts.release(worker.address))
        self.remove(worker, Ending.CRASHED)

    def isolate(self, orders: Sequence[Orders]) -> IsolationReport:
        self._ordered_at = self._timeline.now
        self._verdicts.apply({each.group: msgspec.structs.asdict(each) for each in orders})
        self._fill_threads()
        return msgspec.convert(self._verdicts.report(), IsolationReport)

    def lapse_unless_ordered(self) -> None:
        """The modelled operator polls only after a change, so it says when it has stopped repeating its orders."""
        since = self._timeline.now
        self._timeline.after(LEASE, lambda: self._verdicts.withdraw_all() if self._ordered_at <= since else None)

    # From here to `fail_task` is the probe's `Scheduling`.

    def task(self, key: int) -> SimTask | None:
        task = self._suspects.get(key)
        return task if task and task.state != "erred" else None

    def is_actor(self, task: SimTask) -> bool:
        return False

    def is_waiting_for_worker(self, task: SimTask) -> bool:
        return task in self._isolated

    def input_bytes(self, task: SimTask) -> int:
        return sum(each.nbytes for each in task.dependencies)

    def allowed_failures(self) -> int:
        return ALLOWED_FAILURES

    def reschedule(self, tasks: Iterable[SimTask]) -> None:
        if any(task.state == "queued" for task in tasks):
            self._place_anew()

    def reschedule_kind(self, name: str, is_isolated: bool) -> None:
        self._place_anew()

    def forgive(self, task: SimTask) -> None:
        self._suspicious[task] -= 1

    def fail_task(self, task: SimTask, victims: Sequence[SimWorker]) -> None:
        del self._isolated[task]
        self._set_state(task, "erred")

    def _place_anew(self) -> None:
        is_isolated = self._verdicts.requirement_of
        tasks = [*self._isolated, *(task for *_, task in self._ready if is_isolated(task))]
        self._isolated, self._ready = {}, [entry for entry in self._ready if not is_isolated(entry[-1])]
        heapq.heapify(self._ready)
        for task in tasks:
            self._set_state(task, "released")
        for task in tasks:
            self._schedule(task)
        # As in the probe, no task is given a worker of its own until all of the orders have been applied.
        self._timeline.after(0, self._fill_threads)

    def _queue_if_ready(self, task: SimTask) -> None:
        if task.state != "waiting" or task.waiting_on:
            return
        if self._suspicious[task] > ALLOWED_FAILURES:
            self._set_state(task, "erred")
        elif self._verdicts.requirement_of(task):
            self._isolated[task] = None
            self._set_state(task, "queued")
        else:
            super()._queue_if_ready(task)

    def _fill_threads(self) -> None:
        self._alone = {worker: task for worker, task in self._alone.items() if task in worker.running}
        self._reserved = set(self._alone)
        if self._isolated:
            self._start_isolated_tasks()
        super()._fill_threads()

    def _start_isolated_tasks(self) -> None:
        # The most urgent task of each list is at its end.
        waiting: dict[Requirement, list[SimTask]] = defaultdict(list)
        for task in sorted(self._isolated, key=lambda task: -task.priority):
            if requirement := self._verdicts.requirement_of(task):
                waiting[requirement].append(task)
        free = (each for each in self.workers.values() if self._is_running(each) and each not in self._alone)
        sizes = self._verdicts.sizes
        candidates = [Candidate(each, len(each.running), sizes.get(each.address, 0), each.held_bytes) for each in free]
        lines = {requirement: Line(requirement, len(tasks)) for requirement, tasks in waiting.items()}
        # The model's tasks never become overdue, so they must not wait for a worker with no scattered data.
        for worker, requirement in choose_workers(lines, candidates, 0, lambda worker: False).items():
            self._reserved.add(worker)
            if not worker.running:
                task = self._alone[worker] = waiting[requirement].pop()
                del self._isolated[task]
                self._start(task, worker)

    def _has_free_thread(self, worker: SimWorker) -> bool:
        return worker not in self._reserved and super()._has_free_thread(worker)

    def _run(self, task: SimTask, worker: SimWorker, attempt: int) -> None:
        if isinstance(task, HungryTask):
            self._timeline.after(_SECONDS_TO_ALLOCATE, partial(self._watch_memory, worker))
        super()._run(task, worker, attempt)

    def _watch_memory(self, worker: SimWorker) -> None:
        if _bytes_in_use(worker) > KILL_SHARE * worker.memory:
            self.crash(worker, Killer.NANNY)

    def _finish(self, task: SimTask, worker: SimWorker, attempt: int) -> None:
        if self._alone.get(worker) is task and task in worker.running and attempt == task.starts:
            self._verdicts.note_use(task, _bytes_in_use(worker) - IDLE_PROCESS_BYTES, IDLE_PROCESS_BYTES)
        super()._finish(task, worker, attempt)


def _bytes_in_use(worker: SimWorker) -> int:
    """Results are left out, since a worker spills them."""
    return IDLE_PROCESS_BYTES + sum(task.appetite for task in worker.running if isinstance(task, HungryTask))
