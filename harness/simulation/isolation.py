"""A Dask whose tasks run out of memory, with a model of the probe's `isolation.py` and `reservations.py` in it."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from dask_autoscaler.model.memory import Death, Failure, Hold, IsolationReport, Killer, Kind, Orders
from dask_autoscaler.probe.tally import Need, Needs, kind_of
from dask_autoscaler.simulation.loop import Timeline
from dask_autoscaler.simulation.scheduler import IDLE_PROCESS_BYTES
from dask_autoscaler.simulation.tasks import SimTask, SimWorker
from harness.simulation.dask import FaultyDask
from harness.simulation.records import Ending

# Dask's defaults: the share of its limit at which a nanny kills a worker, and how many deaths a task may be part of.
KILL_SHARE = 0.95
ALLOWED_FAILURES = 3
# As in the probe.
ORDERS_LAST, _HOLD_LASTS, _DEATH_KEPT_FOR = 30.0, 15.0, 60.0
_SECONDS_TO_ALLOCATE = 0.5


@dataclass(eq=False)
class HungryTask(SimTask):
    """A task that takes `appetite` bytes while it runs."""

    appetite: int = 0


@dataclass
class _KindRecord:
    revision: int = 0
    eased: int = 0
    outliers: set[SimTask] = field(default_factory=set)
    uses: list[int] = field(default_factory=list)


class _Held(NamedTuple):
    suspects: list[SimTask]
    was_retry: bool


class IsolatingDask(FaultyDask):
    """A task that has failed is in the state "erred". Nothing here depends on such a task."""

    def __init__(self, timeline: Timeline, heartbeat_interval: float) -> None:
        super().__init__(timeline, heartbeat_interval)
        self.needs = Needs()
        self.deaths: list[Death] = []
        self._orders: dict[str, Orders] = {}
        self._sizes: dict[str, Mapping[str, int]] = {}
        self._ordered_at = 0.0
        self._holds: dict[str, _Held] = {}
        self._kinds: dict[str, _KindRecord] = defaultdict(_KindRecord)
        self._failures: list[Failure] = []
        self._suspicious: Counter[SimTask] = Counter()
        self._deaths_by_memory: Counter[SimTask] = Counter()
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
        if self._orders and suspects:
            was_retry = worker in self._alone and suspects[0].key in self.needs.of_task
            self._holds[worker.address] = _Held(suspects, was_retry)
            self._timeline.after(_HOLD_LASTS, partial(self._release, worker.address))
        self.remove(worker, Ending.CRASHED)

    def isolate(self, orders: Sequence[Orders]) -> IsolationReport:
        self._ordered_at = self._timeline.now
        for own in orders:
            self._orders[own.group], self._sizes[own.group] = own, own.workers
            for address, verdict in own.verdicts.items():
                self._judge(address, own.group, *verdict)
            for name, (revision, memory) in own.eased.items():
                if self._kinds[name].revision == revision:
                    self._kinds[name].eased += 1
                    self._set_kind(name, Need(own.group, memory) if memory else None)
            if own.ceiling:
                self._keep_within(own.group, own.ceiling)
            else:
                self._withdraw(own.group)
        self._fill_threads()
        kinds = ((name, need, self._kinds[name]) for name, need in self.needs.of_kind.items())
        return IsolationReport(
            holds={address: self._describe(held) for address, held in self._holds.items()},
            kinds=tuple(Kind(n, *need, k.revision, k.eased, IDLE_PROCESS_BYTES, tuple(k.uses)) for n, need, k in kinds),
            failures=tuple(self._failures),
            groups=tuple(self._orders),
        )

    def lapse_unless_ordered(self) -> None:
        """The modelled operator polls only after a change, so it says when it has stopped repeating its orders."""

        def lapse(since: float) -> None:
            for group in list(self._orders) if self._ordered_at <= since else ():
                self._withdraw(group)

        self._timeline.after(ORDERS_LAST, partial(lapse, self._timeline.now))

    def _judge(self, address: str, group: str, task_memory: int, kind_memory: int) -> None:
        for task in self._holds[address].suspects if address in self._holds and task_memory else ():
            self._suspicious[task] -= 1
            self._deaths_by_memory[task] += 1
            name, unknown = kind_of(task), Need(group, 0)
            self.needs.of_task[task.key] = max(self.needs.of_task.get(task.key, unknown), Need(group, task_memory))
            self._kinds[name].outliers.update([task] if task_memory > kind_memory else [])
            self._set_kind(name, max(self.needs.of_kind.get(name, unknown), Need(group, kind_memory)))
        self._release(address)

    def _release(self, address: str) -> None:
        if self._holds.pop(address, None):
            self._place_anew()

    def _set_kind(self, name: str, need: Need | None) -> None:
        self._kinds[name].revision += 1
        self._kinds[name].uses.clear()
        self.needs.of_kind.pop(name, None)
        if need:
            self.needs.of_kind[name] = need
        self._place_anew()

    def _keep_within(self, group: str, ceiling: int) -> None:
        for name, need in list(self.needs.of_kind.items()):
            if need.group == group and need.memory > ceiling:
                self._set_kind(name, Need(group, ceiling))
        for task in list(self._isolated):
            if not ((own := self.needs.of_task.get(task.key)) and own.group == group and own.memory > ceiling):
                continue
            if self._deaths_by_memory[task] == 1:
                self.needs.of_task[task.key] = Need(group, ceiling)
            else:
                del self._isolated[task]
                self._failures.append(Failure(len(self._failures) + 1, group, task.name, own.memory))
                self._set_state(task, "erred")

    def _withdraw(self, group: str) -> None:
        del self._orders[group]
        self.needs.of_task = {key: need for key, need in self.needs.of_task.items() if need.group != group}
        self.needs.of_kind = {name: need for name, need in self.needs.of_kind.items() if need.group != group}
        self._holds = self._holds if self._orders else {}
        self._place_anew()

    def _describe(self, held: _Held) -> Hold:
        task = held.suspects[0]
        others = len(self._kinds[kind_of(task)].outliers - {task})
        finished = task.prefix.duration_average >= 0
        return Hold(
            task.name, len(held.suspects), 0, held.was_retry, like_tasks_finished=finished, other_outliers=others
        )

    def _is_held(self, task: SimTask) -> bool:
        return any(task in held.suspects for held in self._holds.values())

    def _place_anew(self) -> None:
        tasks = [*self._isolated, *(task for *_, task in self._ready if self.needs.of(task))]
        self._isolated, self._ready = {}, [entry for entry in self._ready if not self.needs.of(entry[-1])]
        heapq.heapify(self._ready)
        for task in tasks:
            self._set_state(task, "released")
        for task in tasks:
            self._schedule(task)
        self._fill_threads()

    def _queue_if_ready(self, task: SimTask) -> None:
        if task.state != "waiting" or task.waiting_on:
            return
        if self._suspicious[task] > ALLOWED_FAILURES:
            self._set_state(task, "erred")
        elif self._is_held(task) or self.needs.of(task):
            self._isolated[task] = None
            self._set_state(task, "queued")
        else:
            super()._queue_if_ready(task)

    def _fill_threads(self) -> None:
        self._alone = {worker: task for worker, task in self._alone.items() if task in worker.running}
        self._reserved = set(self._alone)
        waiting = [(need, task) for task in self._isolated if not self._is_held(task) and (need := self.needs.of(task))]
        sizes = {address: size for each in self._sizes.values() for address, size in each.items()}
        for need, task in sorted(waiting, key=lambda each: (-each[0].memory, each[1].priority)):
            free = (each for each in self.workers.values() if self._is_running(each) and each not in self._reserved)
            suitable = (each for each in free if sizes.get(each.address, 0) >= need.memory)
            if worker := min(suitable, key=lambda each: (len(each.running), each.memory), default=None):
                self._reserved.add(worker)
                if not worker.running:
                    del self._isolated[task]
                    self._alone[worker] = task
                    self._start(task, worker)
        super()._fill_threads()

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
            self._kinds[kind_of(task)].uses.append(_bytes_in_use(worker) - IDLE_PROCESS_BYTES)
        super()._finish(task, worker, attempt)


def _bytes_in_use(worker: SimWorker) -> int:
    """Results are left out, since a worker spills them."""
    return IDLE_PROCESS_BYTES + sum(task.appetite for task in worker.running if isinstance(task, HungryTask))
