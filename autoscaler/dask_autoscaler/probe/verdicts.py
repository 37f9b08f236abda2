"""Holds the tasks of a worker that has died, and then keeps the autoscaler's verdict on how much memory they need.

The probe holds all of this state, so a restarted autoscaler goes on where the last one stopped. This module has no
I/O: it acts through `Scheduling`, which `isolation.py` implements, and so does the simulation.
See docs/reference/memory.md.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from .contract import ANY_SIZE, LEASE, LONGEST_NAME
from .needs import Need, Needs, Requirement, is_barrier, is_pinned, kind_of, larger

MOST_KINDS = 100
MOST_USES = 48
MOST_FAILURES = 20
# How long a dead worker's tasks wait for a verdict.
HOLD_LASTS = 15.0


class Scheduling(Protocol):
    """What keeping a verdict needs from Dask."""

    def task(self, key: Any) -> Any:
        """None if it has been forgotten."""

    def is_actor(self, task: Any) -> bool: ...

    def is_waiting_for_worker(self, task: Any) -> bool: ...

    def input_bytes(self, task: Any) -> int: ...

    def allowed_failures(self) -> int:
        """How many deaths of its workers Dask would let a task survive."""

    def reschedule(self, tasks: Iterable[Any]) -> None:
        """Places anew those of these tasks that have no worker."""

    def reschedule_kind(self, name: str, is_isolated: bool) -> None:
        """Places anew the tasks of this kind that have not begun."""

    def forgive(self, task: Any) -> None:
        """Takes back one of the deaths that Dask counts against the task."""

    def fail_task(self, task: Any, victims: Sequence[Any]) -> None:
        """Fails it as Dask fails a task that has killed these workers."""


class _KindHistory:
    """What is known of the tasks of one function, since one of them was running when memory ran out."""

    def __init__(self) -> None:
        self.revision = self.eased = self.idle_bytes = 0
        # Its tasks that were found to need more memory than the others were given.
        self.outliers: set[Any] = set()
        # How much memory each of its latest tasks took while it ran alone.
        self.uses: deque[int] = deque(maxlen=MOST_USES)


class _HeldTasks(NamedTuple):
    """The tasks of one worker that has gone."""

    worker: Any
    until: float
    assigned: Sequence[Any]
    suspects: Sequence[Any]
    was_alone: bool
    input_bytes: int
    # The group that provides pods for the task which ran alone here, if one did.
    provider: str | None
    # The only suspect would get no larger pod, whatever the verdict.
    is_pinned: bool


class Verdicts:
    """Turns the groups' orders into `needs`. While no group's orders have a ceiling, no task has a requirement."""

    def __init__(self, dask: Scheduling, needs: Needs, clock: Callable[[], float]) -> None:
        self._dask, self._needs, self._clock = dask, needs, clock
        # By address: the size of the pod of each worker that may run isolated tasks.
        self.sizes: Mapping[str, int] = {}
        # By group: its latest orders, and when they lapse.
        self._orders: dict[str, tuple[Mapping[str, Any], float]] = {}
        # By group, with or without a ceiling: the size of each worker's pod.
        self._sizes: dict[str, Mapping[str, int]] = {}
        # By group: the least memory that it has had to leave to another group. No such need is passed back to it.
        self._gave_up_at: dict[str, float] = {}
        self._holds: dict[str, _HeldTasks] = {}
        self._held: set[Any] = set()
        self._kinds: dict[str, _KindHistory] = {}
        # By task key: the workers that ran out of memory while it was running.
        self._victims: dict[Any, list[Any]] = {}
        # By kind: the largest pod that the inputs of any of its tasks have called for.
        self._large_inputs: dict[str, Need] = {}
        self._failures: deque[list[Any]] = deque(maxlen=MOST_FAILURES)

    @property
    def is_in_force(self) -> bool:
        return bool(self._orders)

    @property
    def is_active(self) -> bool:
        """Whether any task may have to be placed by us. Until a worker dies, only larger pods make that so."""
        has_requirements = self._holds or self._needs.of_task or self._needs.of_kind
        has_larger_pods = (orders["ceiling"] > orders["ordinary"] for orders, _ in self._orders.values())
        return self.is_in_force and (bool(has_requirements) or any(has_larger_pods))

    def apply(self, orders: Mapping[str, Mapping[str, Any]]) -> None:
        """`orders` has a `scheduler.isolation.Orders` for each group. Repeating them is safe."""
        for group, own in orders.items():
            self._note_sizes(group, own["workers"])
            if own["ceiling"]:
                self._orders[group] = own, self._clock() + LEASE
                self._needs.offers[group] = own.get("resources")
            for name, memory in own.get("remembered", {}).items():
                if name not in self._kinds and len(self._kinds) < MOST_KINDS:
                    self._kinds[name] = _KindHistory()
                    self._needs.remembered.add(name)
                    self._set_kind(name, Need(group, memory))
            for address, (task_memory, kind_memory) in own["verdicts"].items():
                # A verdict of no memory is for a death of another cause, which Dask counts against the tasks as usual.
                if address in self._holds and task_memory:
                    self._judge(self._holds[address], Need(group, own["ceiling"]), task_memory, kind_memory)
                self.release(address)
            for name, (revision, memory) in own["eased"].items():
                if name in self._kinds and self._kinds[name].revision == revision:
                    self._kinds[name].eased += 1
                    self._set_kind(name, Need(group, memory) if memory else None)
            if own["ceiling"]:
                self._pass_on(group, own)
                self._keep_within(group, own["ceiling"])
            else:
                self._withdraw(group)

    def expire(self) -> None:
        now = self._clock()
        for address in [address for address, hold in self._holds.items() if now > hold.until]:
            self.release(address)
        for group in [group for group, (_, until) in self._orders.items() if now > until]:
            self._withdraw(group)

    def withdraw_all(self) -> None:
        for group in list(self._orders):
            self._withdraw(group)

    def hold(self, worker: Any, assigned: Sequence[Any], others: Sequence[Any], alone: Any) -> None:
        """For a worker that is leaving. `alone` had it to itself, or is None, and `others` may have run there too."""
        # With a fixed port, a worker can die before its predecessor's verdict has come. One verdict is then for both.
        if earlier := self._holds.get(worker.address):
            assigned, others = [*earlier.assigned, *assigned], [*earlier.suspects, *(others or [alone])]
        suspects = others or [alone]
        need = None if others else self._needs.of(alone)
        self._held.update(assigned)
        self._holds[worker.address] = _HeldTasks(
            worker,
            until=self._clock() + HOLD_LASTS,
            assigned=assigned,
            suspects=suspects,
            was_alone=not others,
            input_bytes=max(map(self._dask.input_bytes, suspects)),
            provider=need.group if need else None,
            is_pinned=len(suspects) == 1 and is_pinned(suspects[0]),
        )

    def release(self, address: str) -> None:
        if hold := self._holds.pop(address, None):
            self._held.difference_update(hold.assigned)
            self._dask.reschedule(hold.assigned)

    def requirement_of(self, task: Any) -> Requirement | None:
        if task in self._held:
            return Requirement(math.inf)
        need = self._needs.of(task)
        return Requirement(need.memory, task.key in self._victims) if need and not self._dask.is_actor(task) else None

    def deaths_beside(self, task: Any) -> int:
        """How many workers have run out of memory while the task was running."""
        return len(self._victims.get(task.key, ()))

    def note_use(self, task: Any, used_bytes: int, idle_bytes: int) -> None:
        """For a task that has finished alone, on a worker that takes `idle_bytes` with no task."""
        if kind := self._kinds.get(kind_of(task)):
            kind.uses.append(used_bytes)
            kind.idle_bytes = idle_bytes

    def raise_for_inputs(self, task: Any, address: str, inputs: int, limit: float) -> bool:
        """For a task whose inputs exceed the limit of its worker. Returns whether it now needs a larger pod."""
        for group, (orders, _) in self._orders.items():
            if (size := orders["workers"].get(address)) and self._needs.can_move(task, group):
                need, known = Need(group, math.ceil(size * inputs / limit)), self._needs.of_task.get(task.key)
                if need.memory > orders["ceiling"]:
                    self._note_failure(task.key, need)
                elif known is None or known.memory < need.memory:
                    self._needs.of_task[task.key], name = need, kind_of(task)
                    if name in self._large_inputs or len(self._large_inputs) < MOST_KINDS:
                        self._large_inputs[name] = larger(self._large_inputs.get(name), need)
                    return True
        return False

    def forget(self, key: Any) -> None:
        self._needs.of_task.pop(key, None)
        self._victims.pop(key, None)

    def report(self) -> dict[str, Any]:
        """The fields of `scheduler.isolation.IsolationReport`."""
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
            "is_active": self.is_active,
        }

    def _note_sizes(self, group: str, sizes: Mapping[str, int]) -> None:
        if self._sizes.get(group) != sizes:
            self._sizes[group] = sizes
            self.sizes = {address: each[address] for each in self._sizes.values() for address in each}

    def _judge(self, hold: _HeldTasks, ceiling: Need, task_memory: int, kind_memory: int) -> None:
        """For a death from lack of memory. It is forgiven only to tasks whose next try will differ from this one."""
        if not ceiling.memory:  # the worker's own group does not recover from such deaths
            if hold.provider not in self._orders:
                return
            ceiling = Need(hold.provider, self._orders[hold.provider][0]["ceiling"])
        needs, group, kinds_before = self._needs, ceiling.group, dict(self._needs.of_kind)
        remaining = {task for task in hold.suspects if self._dask.task(task.key) is task}
        unchanged = set()
        for task in hold.suspects:
            if task in remaining:
                self._victims.setdefault(task.key, []).append(hold.worker)
                known = needs.of_task.get(task.key)
                needs.of_task[task.key] = larger(known, Need(group, task_memory))
                if hold.is_pinned or self._dask.is_actor(task) or (known and known.memory >= task_memory):
                    unchanged.add(task)
            # A subtask is forgotten when its parent's client dies, so only its kind can keep what it needs.
            memory = kind_memory if task in remaining else min(task_memory, ceiling.memory)
            self._raise_kind(task, Need(group, memory), is_outlier=task_memory > memory)
        if remaining or needs.of_kind != kinds_before:
            for task in set(hold.assigned) - unchanged:
                self._dask.forgive(task)

    def _raise_kind(self, task: Any, need: Need, is_outlier: bool) -> None:
        name = kind_of(task)
        if not need.memory or is_barrier(task) or (name not in self._kinds and len(self._kinds) >= MOST_KINDS):
            return
        self._kinds.setdefault(name, _KindHistory()).outliers.update([task.key] if is_outlier else [])
        raised = larger(self._needs.of_kind.get(name), need)
        if raised == need:
            self._needs.remembered.discard(name)
        self._set_kind(name, raised)

    def _set_kind(self, name: str, need: Need | None) -> None:
        kind, before = self._kinds[name], self._needs.of_kind.pop(name, None)
        kind.revision += 1
        kind.uses.clear()
        if need:
            self._needs.of_kind[name] = need
        if need != before:
            self._dask.reschedule_kind(name, is_isolated=need is not None)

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
        self._dask.reschedule(filter(None, map(self._dask.task, changed)))

    def _heir_to(self, need: Need) -> str | None:
        """Another group with the same Dask resources, so that plain tasks never start a GPU pod."""

        def resources_of(group: str) -> set[str] | None:
            offered = self._needs.offers[group]
            return None if offered is None else set(offered)

        for group, (orders, _) in sorted(self._orders.items()):
            can_provide = need.memory <= orders["ceiling"] and need.memory < self._gave_up_at.get(group, math.inf)
            if group != need.group and can_provide and resources_of(group) == resources_of(need.group):
                return group
        return None

    def _keep_within(self, group: str, ceiling: int) -> None:
        """A task that is known to need more fails. Those that only followed it may yet fit.

        A leak or the worker's results may be to blame for a death, so a task first gets as many tries as Dask gives.
        """
        most_deaths = max(self._dask.allowed_failures(), 1)
        for name, need in list(self._needs.of_kind.items()):
            if need.group == group and need.memory > ceiling:
                self._set_kind(name, Need(group, ceiling))
        for key, need in list(self._needs.of_task.items()):
            task = self._dask.task(key)
            if not (need.group == group and need.memory > ceiling and task and self._dask.is_waiting_for_worker(task)):
                continue
            if len(victims := self._victims.get(key, [])) <= most_deaths:
                self._needs.of_task[key] = Need(group, ceiling)
                self._dask.reschedule([task])
            else:
                self._note_failure(key, need)
                self.forget(key)
                self._dask.fail_task(task, victims)

    def _note_failure(self, key: Any, need: Need) -> None:
        number = self._failures[-1][0] + 1 if self._failures else 1
        self._failures.append([number, need.group, str(key)[:LONGEST_NAME], min(need.memory, 2**62)])

    def _withdraw(self, group: str) -> None:
        if self._orders.pop(group, None) is None:
            return
        self._gave_up_at.pop(group, None)
        own_tasks = [key for key, need in self._needs.of_task.items() if need.group == group]
        for key in own_tasks:
            self.forget(key)
        for name in [name for name, need in self._needs.of_kind.items() if need.group == group]:
            self._set_kind(name, None)
        self._dask.reschedule(filter(None, map(self._dask.task, own_tasks)))
        if not self._orders:
            for address in list(self._holds):
                self.release(address)
            self._kinds, self._large_inputs = {}, {}
            self._sizes.clear()
            self._needs.remembered.clear()

    def _describe(self, hold: _HeldTasks) -> dict[str, Any]:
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
