"""Connects `verdicts.py` to the scheduler: it follows the tasks and workers, and moves tasks as a verdict says."""

from __future__ import annotations

import asyncio
import pickle
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import dask.config
from distributed.scheduler import KilledWorker

from .exits import WorkerExit, possibly_running
from .feature import Feature
from .needs import Needs, kind_of
from .reservations import STIMULUS, WRAPPED_METHODS, Reservations, input_bytes, limit_of, reschedule
from .verdicts import Verdicts


class Isolation(Feature):
    """It changes nothing in the scheduler except while the verdicts are active, so a healthy run pays nothing."""

    def __init__(self, scheduler: Any, needs: Needs, clock: Callable[[], float]) -> None:
        super().__init__(scheduler)
        self._verdicts = Verdicts(self, needs, clock)
        self._reservations = Reservations(self, self._verdicts, self._diverts_for_inputs)
        self._installed = ExitStack()
        # By address: the least unmanaged memory that a worker has had, and the most while its present task ran alone.
        self._lowest: dict[str, int] = {}
        self._highest: dict[str, int] = {}

    def start(self) -> None:
        self.on_stop.callback(self._installed.close)
        self.on_stop.callback(self._verdicts.withdraw_all)
        self._reservations.note_workers(self.scheduler.workers.values())

    def isolate(self, orders: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
        """Takes a `scheduler.isolation.Orders` for each group, and returns a `scheduler.isolation.IsolationReport`."""
        if missing := [name for name in WRAPPED_METHODS if not hasattr(self.scheduler, name)]:
            return {"unsupported": f"this version of Dask's scheduler has no {missing[0]}"}
        self._verdicts.apply(orders)
        self._dispatch()
        return self._verdicts.report()

    def add_worker(self, scheduler: Any, worker: str) -> None:
        self._reservations.note_workers([scheduler.workers[worker]])

    def worker_leaving(self, worker: Any, running: Sequence[Any]) -> None:
        # No verdict would come on a worker that belongs to no group.
        may_get_verdict = worker.address in self._verdicts.sizes or self._reservations.is_newcomer(worker)
        if self._verdicts.is_in_force and worker.processing and may_get_verdict:
            self._install()
            alone = self._reservations.alone.get(worker)
            # A task that had the worker to itself shares it while it, or a task before it, waits for others.
            is_shared = alone is None or alone in worker.long_running or self._reservations.has_blocked_task(worker)
            others = [task for task in running if task is not alone] if is_shared else []
            self._verdicts.hold(worker, list(worker.processing), others, alone)

    def worker_left(self, record: WorkerExit) -> None:
        self._lowest.pop(record.address, None)
        if not record.died:
            self._verdicts.release(record.address)

    def transition(self, task: Any, start: str, finish: str, seconds: float | None, worker: str) -> None:
        if finish == "forgotten":
            self._verdicts.forget(task.key)
        if reserved := self._reservations.note_transition(task):
            peak, idle = self._highest.pop(reserved.address, 0), self._lowest.get(reserved.address, 0)
            if finish == "memory":
                self._verdicts.note_use(task, max(peak - idle, task.get_nbytes()) + input_bytes(task), idle)
            asyncio.get_running_loop().call_soon(self.attempt, self._reservations.dispatch)

    def tick(self) -> None:
        self._verdicts.expire()
        for worker in self._reservations.alone:
            address, unmanaged = worker.address, worker.memory.unmanaged
            self._lowest[address] = min(self._lowest.get(address, unmanaged), unmanaged)
            self._highest[address] = max(self._highest.get(address, 0), unmanaged)
        self._dispatch()

    def _dispatch(self) -> None:
        if self._verdicts.is_active:
            self._install()
            self._reservations.dispatch()
        elif self.hears_transitions:
            self._installed.close()

    def _install(self) -> None:
        if not self.hears_transitions:
            self._installed.enter_context(self.hearing_transitions())
            self._installed.enter_context(self._reservations.installed())

    def _diverts_for_inputs(self, task: Any, worker: Any) -> bool:
        """Dask fails a task whose inputs exceed its worker's limit without trying it, so no death would tell of it."""
        limit, inputs = limit_of(worker), input_bytes(task)
        if inputs <= limit or task.actor or not dask.config.get("distributed.worker.memory.terminate"):
            return False
        if is_diverted := self._verdicts.raise_for_inputs(task, worker.address, inputs, limit):
            asyncio.get_running_loop().call_soon(self.reschedule, [task])
        return is_diverted

    # The rest is `verdicts.Scheduling`.

    def task(self, key: Any) -> Any:
        return self.scheduler.tasks.get(key)

    def is_actor(self, task: Any) -> bool:
        return bool(task.actor)

    def is_waiting_for_worker(self, task: Any) -> bool:
        return bool(task.state == "no-worker")

    def input_bytes(self, task: Any) -> int:
        return input_bytes(task)

    def allowed_failures(self) -> int:
        return int(self.scheduler.allowed_failures)

    def reschedule(self, tasks: Iterable[Any]) -> None:
        reschedule(self.scheduler, tasks)

    def reschedule_kind(self, name: str, is_isolated: bool) -> None:
        scheduler = self.scheduler
        if is_isolated:  # take back the tasks that workers have been given and have not begun
            self._install()
            given = (each.processing.difference(possibly_running(each)) for each in scheduler.workers.values())
            similar = [task for tasks in given for task in tasks if kind_of(task) == name]
            isolated = filter(self._verdicts.requirement_of, similar)
            scheduler.transitions({task.key: "released" for task in isolated}, STIMULUS)
        self.reschedule([task for task in (*scheduler.queued, *scheduler.unrunnable) if kind_of(task) == name])

    def forgive(self, task: Any) -> None:
        task.suspicious = max(task.suspicious - 1, 0)

    def fail_task(self, task: Any, victims: Sequence[Any]) -> None:
        error = KilledWorker(task=task.key, last_worker=victims[-1].clean(), allowed_failures=len(victims) - 1)
        self._reservations.fail(task, victims[-1], pickle.dumps(error))
