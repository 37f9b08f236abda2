"""Holds the tasks of a worker that has died, and then keeps the autoscaler's verdict on how much memory they need.

The probe holds all of this state, so a restarted autoscaler goes on where the last one stopped. See docs/memory.md.
"""

from __future__ import annotations

import asyncio
import math
import pickle
from collections import deque
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import dask.config
from distributed.scheduler import KilledWorker

from dask_autoscaler.probe.contract import ANY_SIZE
from dask_autoscaler.probe.deaths import LONGEST_NAME, departing_worker, input_bytes, possibly_running
from dask_autoscaler.probe.feature import Feature
from dask_autoscaler.probe.meter import Meter
from dask_autoscaler.probe.reservations import (
    STIMULUS,
    WRAPPED_METHODS,
    Requirement,
    Reservations,
    limit_of,
    reschedule,
)
from dask_autoscaler.probe.tally import Need, Needs, is_barrier, is_pinned, kind_of, larger

MOST_KINDS = 100
MOST_USES = 48
MOST_FAILURES = 20
_TICK = 0.1
# How long orders last unless they are repeated, and how long tasks are held for a verdict. These are counted in ticks,
# so that a scheduler which was blocked for a while does not take the autoscaler for gone.
_ORDERS_LAST = 30.0
_HOLD_LASTS = 15.0


class _Kind:
    """What is known of the tasks of one function, since one of them was running when memory ran out."""

    def __init__(self) -> None:
        self.revision = self.eased = self.idle_bytes = 0
        # Its tasks that were found to need more memory than the others were given.
        self.outliers: set[Any] = set()
        # How much memory each of its latest tasks took while it ran alone.
        self.uses: deque[int] = deque(maxlen=MOST_USES)


class _Hold:
    """The tasks of one worker that has gone."""

    def __init__(self, worker: Any, alone: Any, needs: Needs, until: float) -> None:
        self.worker, self.until, self.assigned = worker, until, list(worker.processing)
        # A task that had the worker to itself shares it with others while it waits for tasks of its own.
        is_shared = alone is None or alone in worker.long_running
        others = [task for task in possibly_running(worker) if task is not alone] if is_shared else []
        self.suspects, self.was_alone = others or [alone], not others
        self.input_bytes = max(map(input_bytes, self.suspects), default=0)
        # The group that provides pods for the task which ran alone here, if one did.
        self.provider = need.group if self.was_alone and (need := needs.of(alone)) else None
        # The only suspect would get no larger pod, whatever the verdict.
        self.is_pinned = len(self.suspects) == 1 and is_pinned(self.suspects[0])


class Isolation(Feature):
    """It changes nothing in the scheduler except while some group's orders have a ceiling."""

    handlers = ("isolate",)

    def __init__(self, scheduler: Any, meter: Meter, needs: Needs) -> None:
        super().__init__(scheduler)
        self._meter, self._needs = meter, needs
        self._reservations = Reservations(self, self._requirement_of, self._diverts_for_inputs)
        self._installed = ExitStack()
        self._clock = 0.0
        # By group: its latest orders, and when they lapse.
        self._orders: dict[str, tuple[Mapping[str, Any], float]] = {}
        # By group, with or without a ceiling: the size of each worker's pod.
        self._sizes: dict[str, Mapping[str, int]] = {}
        # By group: the least memory that it has had to leave to another group. No such need is passed back to it.
        self._gave_up_at: dict[str, float] = {}
        self._workers: dict[str, Any] = {}
        self._holds: dict[str, _Hold] = {}
        self._held: set[Any] = set()
        self._kinds: dict[str, _Kind] = {}
        # By task key: the workers that ran out of memory while it was running.
        self._victims: dict[Any, list[Any]] = {}
        # By kind: the largest pod that the inputs of any of its tasks have called for.
        self._large_inputs: dict[str, Need] = {}
        self._failures: deque[list[Any]] = deque(maxlen=MOST_FAILURES)
        # By worker: the least unmanaged memory that it has had, and the most while its present task has run alone.
        self._lowest: dict[Any, int] = {}
        self._highest: dict[Any, int] = {}

    def start(self) -> None:
        self._workers = dict(self.scheduler.workers)
        self.on_stop.callback(self._withdraw_all)

    def isolate(self, orders: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
        """`orders` has a `model.memory.Orders` for each group. Repeating them is safe."""
        if missing := [name for name in WRAPPED_METHODS if not hasattr(self.scheduler, name)]:
            return {"unsupported": f"this version of Dask's scheduler has no {missing[0]}"}
        for group, own in orders.items():
            self._note_sizes(group, own["workers"])
            if own["ceiling"]:
                self._renew(group, own)
            for name, memory in own.get("remembered", {}).items():
                if name not in self._kinds and len(self._kinds) < MOST_KINDS:
                    self._kinds[name] = _Kind()
                    self._needs.remembered.add(name)
                    self._set_kind(name, Need(group, memory))
            for address, (task_memory, kind_memory) in own["verdicts"].items():
                # A verdict of no memory is for a death of another cause, which Dask counts against the tasks as usual.
                if address in self._holds and task_memory:
                    self._judge(self._holds[address], Need(group, own["ceiling"]), task_memory, kind_memory)
                self._release(address)
            for name, (revision, memory) in own["eased"].items():
                if name in self._kinds and self._kinds[name].revision == revision:
                    self._kinds[name].eased += 1
                    self._set_kind(name, Need(group, memory) if memory else None)
            if own["ceiling"]:
                self._pass_on(group, own)
                self._keep_within(group, own["ceiling"])
            else:
                self._withdraw(group)
        self._reservations.dispatch()
        return self._report()

    def add_worker(self, scheduler: Any, worker: str) -> None:
        self._workers[worker] = scheduler.workers[worker]
        self._reservations.note_worker(scheduler.workers[worker])

    def log_event(self, topic: Any, msg: Any) -> None:
        if self._orders and (address := departing_worker(topic, msg)) and self._workers[address].processing:
            worker = self._workers[address]
            alone = self._reservations.alone.get(worker)
            hold = self._holds[address] = _Hold(worker, alone, self._needs, self._clock + _HOLD_LASTS)
            self._held.update(hold.assigned)

    def remove_worker(self, scheduler: Any, worker: str, **kwargs: Any) -> None:
        self._lowest.pop(self._workers.pop(worker), None)
        if not self._meter.has_died(worker):
            self._release(worker)

    def transition(self, key: Any, start: Any, finish: Any, *args: Any, **kwargs: Any) -> None:
        if not self._orders or (task := self.scheduler.tasks.get(key)) is None:
            return
        if finish == "forgotten":
            self._forget(key)
        if worker := self._reservations.note_transition(task):
            peak, idle = self._highest.pop(worker, 0), self._lowest.get(worker, 0)
            if finish == "memory" and (kind := self._kinds.get(kind_of(task))):
                kind.uses.append(max(peak - idle, task.get_nbytes()) + input_bytes(task))
                kind.idle_bytes = idle
            asyncio.get_running_loop().call_soon(self._run_safely, self._reservations.dispatch)

    def _requirement_of(self, task: Any) -> Requirement | None:
        if task in self._held:
            return Requirement(math.inf)
        need = self._needs.of(task)
        return Requirement(need.memory, task.key in self._victims) if need and not task.actor else None

    def _diverts_for_inputs(self, task: Any, worker: Any) -> bool:
        """Dask fails a task whose inputs exceed its worker's limit without trying it, so no death would tell of it."""
        limit, inputs = limit_of(worker), input_bytes(task)
        if inputs <= limit or task.actor or not dask.config.get("distributed.worker.memory.terminate"):
            return False
        for group, (orders, _) in self._orders.items():
            if (size := orders["workers"].get(worker.address)) and self._needs.can_move(task, group):
                need, known = Need(group, math.ceil(size * inputs / limit)), self._needs.of_task.get(task.key)
                if need.memory > orders["ceiling"]:
                    self._note_failure(task.key, need)
                elif known is None or known.memory < need.memory:
                    self._needs.of_task[task.key], name = need, kind_of(task)
                    if name in self._large_inputs or len(self._large_inputs) < MOST_KINDS:
                        self._large_inputs[name] = larger(self._large_inputs.get(name), need)
                    asyncio.get_running_loop().call_soon(reschedule, self.scheduler, [task])
                    return True
        return False

    def _renew(self, group: str, orders: Mapping[str, Any]) -> None:
        if not self._orders:
            self._installed.enter_context(self._reservations.installed())
            self._installed.callback(asyncio.ensure_future(self._keep_ticking()).cancel)
        self._orders[group] = orders, self._clock + _ORDERS_LAST
        self._needs.offers[group] = orders.get("resources")

    def _note_sizes(self, group: str, sizes: Mapping[str, int]) -> None:
        if self._sizes.get(group) != sizes:
            self._sizes[group] = sizes
            self._reservations.sizes = {address: each[address] for each in self._sizes.values() for address in each}

    def _judge(self, hold: _Hold, ceiling: Need, task_memory: int, kind_memory: int) -> None:
        """For a death from lack of memory. It is forgiven only to tasks whose next try will differ from this one."""
        if not ceiling.memory:  # the worker's own group has no larger pods
            if hold.provider not in self._orders:
                return
            ceiling = Need(hold.provider, self._orders[hold.provider][0]["ceiling"])
        needs, group, kinds_before = self._needs, ceiling.group, dict(self._needs.of_kind)
        remaining = {task for task in hold.suspects if self.scheduler.tasks.get(task.key) is task}
        unchanged = set()
        for task in hold.suspects:
            if task in remaining:
                self._victims.setdefault(task.key, []).append(hold.worker)
                known = needs.of_task.get(task.key)
                needs.of_task[task.key] = larger(known, Need(group, task_memory))
                if hold.is_pinned or task.actor or (known and known.memory >= task_memory):
                    unchanged.add(task)
            # A subtask is forgotten when its parent's client dies, so only its kind can keep what it needs.
            memory = kind_memory if task in remaining else min(task_memory, ceiling.memory)
            self._raise_kind(task, Need(group, memory), is_outlier=task_memory > memory)
        if remaining or needs.of_kind != kinds_before:
            for task in set(hold.assigned) - unchanged:
                task.suspicious = max(task.suspicious - 1, 0)

    def _raise_kind(self, task: Any, need: Need, is_outlier: bool) -> None:
        name = kind_of(task)
        if not need.memory or is_barrier(task) or (name not in self._kinds and len(self._kinds) >= MOST_KINDS):
            return
        self._kinds.setdefault(name, _Kind()).outliers.update([task.key] if is_outlier else [])
        raised = larger(self._needs.of_kind.get(name), need)
        if raised == need:
            self._needs.remembered.discard(name)
        self._set_kind(name, raised)

    def _release(self, address: str) -> None:
        if hold := self._holds.pop(address, None):
            self._held.difference_update(hold.assigned)
            reschedule(self.scheduler, hold.assigned)

    def _set_kind(self, name: str, need: Need | None) -> None:
        scheduler, kind, before = self.scheduler, self._kinds[name], self._needs.of_kind.pop(name, None)
        kind.revision += 1
        kind.uses.clear()
        if need:
            self._needs.of_kind[name] = need
        if need == before:
            return
        if need:  # take back the tasks that workers have been given and have not begun
            given = (each.processing.difference(possibly_running(each)) for each in scheduler.workers.values())
            similar = [task for tasks in given for task in tasks if kind_of(task) == name]
            scheduler.transitions({task.key: "released" for task in similar if self._requirement_of(task)}, STIMULUS)
        reschedule(scheduler, [task for task in (*scheduler.queued, *scheduler.unrunnable) if kind_of(task) == name])

    def _pass_on(self, group: str, orders: Mapping[str, Any]) -> None:
        """Finds other pods for the needs that the group cannot meet, or has been too slow to."""
        stalled = orders.get("stalled", ())

        def passed_on(need: Need) -> Need:
            if need.group != group or (need.memory <= orders["ceiling"] and need.memory not in stalled):
                return need
            if need.memory <= orders.get("ordinary", 0):
                return Need(group, ANY_SIZE)  # nothing has shown that such a task needs as much as an ordinary pod
            if (heir := self._heir_to(need)) is None:
                return need
            self._gave_up_at[group] = min(need.memory, self._gave_up_at.get(group, math.inf))
            return Need(heir, need.memory)

        for name, need in list(self._needs.of_kind.items()):
            if (new := passed_on(need)) != need:
                self._set_kind(name, new)
        changed = {key: new for key, need in self._needs.of_task.items() if (new := passed_on(need)) != need}
        self._needs.of_task.update(changed)
        reschedule(self.scheduler, filter(None, map(self.scheduler.tasks.get, changed)))

    def _heir_to(self, need: Need) -> str | None:
        """Another group with the same Dask resources, so that plain tasks never start a GPU pod."""
        resources = set(self._needs.offers[need.group] or ())
        for group, (orders, _) in sorted(self._orders.items()):
            can_provide = need.memory <= orders["ceiling"] and need.memory < self._gave_up_at.get(group, math.inf)
            if group != need.group and can_provide and set(self._needs.offers[group] or ()) == resources:
                return group
        return None

    def _keep_within(self, group: str, ceiling: int) -> None:
        """A task that is known to need more fails. Those that only followed it may yet fit.

        So may a task with one death, for which a leak or the task after it may have been to blame.
        """
        for name, need in list(self._needs.of_kind.items()):
            if need.group == group and need.memory > ceiling:
                self._set_kind(name, Need(group, ceiling))
        for key, need in list(self._needs.of_task.items()):
            task = self.scheduler.tasks.get(key)
            if not (need.group == group and need.memory > ceiling and task and task.state == "no-worker"):
                continue
            if len(victims := self._victims.get(key, [])) <= 1:
                self._needs.of_task[key] = Need(group, ceiling)
                reschedule(self.scheduler, [task])
            else:
                error = KilledWorker(task=key, last_worker=victims[-1].clean(), allowed_failures=len(victims) - 1)
                self._note_failure(key, need)
                self._forget(key)
                self._reservations.fail(task, victims[-1], pickle.dumps(error))

    def _note_failure(self, key: Any, need: Need) -> None:
        number = self._failures[-1][0] + 1 if self._failures else 1
        self._failures.append([number, need.group, str(key)[:LONGEST_NAME], need.memory])

    def _forget(self, key: Any) -> None:
        self._needs.of_task.pop(key, None)
        self._victims.pop(key, None)

    def _withdraw(self, group: str) -> None:
        if self._orders.pop(group, None) is None:
            return
        self._gave_up_at.pop(group, None)
        own_tasks = [key for key, need in self._needs.of_task.items() if need.group == group]
        for key in own_tasks:
            self._forget(key)
        for name in [name for name, need in self._needs.of_kind.items() if need.group == group]:
            self._set_kind(name, None)
        reschedule(self.scheduler, filter(None, map(self.scheduler.tasks.get, own_tasks)))
        if not self._orders:
            self._holds, self._held, self._kinds, self._large_inputs = {}, set(), {}, {}
            self._sizes.clear()
            self._needs.remembered.clear()
            self._installed.close()

    def _withdraw_all(self) -> None:
        with self._installed:
            for group in list(self._orders):
                self._withdraw(group)

    async def _keep_ticking(self) -> None:
        while True:
            await asyncio.sleep(_TICK)
            self._run_safely(self._tick)

    def _tick(self) -> None:
        self._clock += _TICK
        for address in [address for address, hold in self._holds.items() if self._clock > hold.until]:
            self._release(address)
        for group in [group for group, (_, until) in self._orders.items() if self._clock > until]:
            self._withdraw(group)
        for worker in self._reservations.alone:
            unmanaged = worker.memory.unmanaged
            self._lowest[worker] = min(self._lowest.get(worker, unmanaged), unmanaged)
            self._highest[worker] = max(self._highest.get(worker, 0), unmanaged)
        self._reservations.dispatch()

    def _run_safely(self, step: Any) -> None:
        try:
            step()
        except Exception as error:
            self.fail(error)

    def _report(self) -> dict[str, Any]:
        """The fields of `model.memory.IsolationReport`."""
        remembered = self._needs.remembered
        kinds = [
            [name, *need, kind.revision, kind.eased, kind.idle_bytes, list(kind.uses), name in remembered]
            for name, kind in self._kinds.items()
            if (need := self._needs.of_kind.get(name))
        ]
        return {
            "holds": {address: self._describe(hold) for address, hold in self._holds.items()},
            "kinds": kinds,
            "large_inputs": {name: list(need) for name, need in self._large_inputs.items()},
            "failures": list(self._failures),
            "groups": list(self._orders),
        }

    def _describe(self, hold: _Hold) -> dict[str, Any]:
        task = hold.suspects[0]
        kind = self._kinds.get(kind_of(task))
        return {
            "task": str(task.key)[:LONGEST_NAME],
            "suspects": len(hold.suspects),
            "input_bytes": hold.input_bytes,
            "was_retry": hold.was_alone and task.key in self._victims,
            "was_isolated": hold.provider is not None,
            "is_pinned": hold.is_pinned,
            "like_tasks_finished": task.prefix.duration_average >= 0,
            "other_outliers": len(kind.outliers - {task.key}) if kind else 0,
        }
