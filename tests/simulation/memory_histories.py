"""Seeded histories in which tasks run out of memory, and the promises about `maxMemory` and `maximum`."""

import math
from collections.abc import Iterator
from random import Random

from dask_autoscaler.scheduler.isolation import Killer
from dask_autoscaler.settings import SizingPolicy
from dask_autoscaler.simulation.kubernetes import SimPodSpec
from dask_autoscaler.simulation.scheduler import IDLE_PROCESS_BYTES, POLL_INTERVAL
from harness.simulation.conditions import Conditions
from harness.simulation.isolation import ALLOWED_FAILURES, KILL_SHARE, ORDERS_LAST, HungryTask
from harness.simulation.world import FaultyWorld
from tests.simulation.judge import Breach, Judge

GB = 10**9
_SETTLING_TIME = 7200.0


class MemoryHistory:
    """One group of 1 GB pods, autoscaled or of fixed size. It is played and read as a `SeededHistory` is."""

    def __init__(self, seed: int) -> None:
        chance = self._chance = Random(seed)
        conditions = Conditions(
            startup_spread=0.3, queue_delay=chance.choice([0, 2]), write_failures=chance.choice([0, 0, 0.2])
        )
        self.world = FaultyWorld(conditions, seed)
        spec = SimPodSpec(startup=chance.choice([3, 20]), threads=chance.choice([1, 4]), memory=GB)
        self._group = self.world.add_group("default", spec)
        self._fleet, self._size = self._group.fleet, chance.choice([1, 2, 5])
        self._fleet.max_memory = chance.choice([0, 3 * GB, 8 * GB])
        self._fleet.on_create = self._check_bounds
        self._fleet.set_replicas(self._size)
        self._group.autoscale(SizingPolicy(chance.choice([0, 1]), self._size) if seed % 3 else None)
        self.setup = [repr(each) for each in (conditions, spec, self._size, self._group.policy, self._fleet.max_memory)]
        self.judge = Judge(self.world)
        self.steps: list[tuple[float, str]] = []
        self._tasks: list[HungryTask] = []
        self._breaches: list[Breach] = []
        self._segfaults = 0
        self._results_released_at = -math.inf
        self._was_left_to_dask = False

    def play(self, steps: int = 6) -> list[Breach]:
        timeline, chance = self.world.timeline, self._chance
        timeline.run(2 * self._fleet.spec.startup)
        others = (self._submit, self._evict, self._segfault, self._kill_operator, self._edit)
        for step in (self._submit, *chance.choices(others, (4, 1, 1, 1, 0.5), k=steps)):
            self.steps.append((timeline.now, step()))
            timeline.run(chance.choice([1, 10, 60]) * chance.random())
        timeline.run(_SETTLING_TIME, until=lambda: not self.world.dask.unfinished)
        if any(worker.results for worker in self.world.dask.workers.values()):
            self._results_released_at = timeline.now
        self.world.dask.release(self._tasks)
        timeline.run(_SETTLING_TIME)
        return [*self._breaches, *self._needless_failures(), *self.judge.verdict()]

    def _submit(self) -> str:
        chance = self._chance
        name, seconds, kept = chance.choice("abc"), chance.choice([1, 5, 40]), chance.random() < 0.5
        usual, rare = chance.choices([0.01, 0.01, 0.4, 1.5, 2.5, 20], k=2)
        appetites = [rare if chance.random() < 0.2 else usual for _ in range(chance.choice([1, 4, 12]))]
        tasks = [HungryTask(name, seconds, wanted=kept, appetite=int(each * GB)) for each in appetites]
        self._tasks += tasks
        self.world.dask.submit(tasks)
        return f"submit {name} of {seconds}s with gigabytes {appetites}, {'kept' if kept else 'not kept'}"

    def _evict(self) -> str:
        pods = self._chance.sample(self._fleet.pods, min(len(self._fleet.pods), 1))
        for pod in pods:
            self.world.kubernetes.evict(pod)
        return f"evict {[pod.ip for pod in pods]}"

    def _segfault(self) -> str:
        for worker in (workers := list(self.world.dask.workers.values())[:1]):
            self._segfaults += 1
            self.world.dask.crash(worker, Killer.OTHER)
        return f"segfault {[worker.address for worker in workers]}"

    def _kill_operator(self) -> str:
        self.world.kill_operator(down_for := self._chance.choice([1, 1, 10, 2 * ORDERS_LAST]))
        self._was_left_to_dask |= down_for > ORDERS_LAST
        return f"kill the operator for {down_for}s"

    def _edit(self) -> str:
        self._fleet.set_revision(self._fleet.revision + 1)
        self.judge.requests[self._fleet].review()
        return "edit the spec"

    def _check_bounds(self) -> None:
        """One pod may go beyond the size to break a deadlock, one for a rollout, and one in a group of fixed size."""
        now, deployments = self.world.timeline.now, self._fleet.deployments.values()
        if (largest := max(each.size for each in deployments)) > self._fleet.max_memory:
            self._breaches.append(Breach("maxMemory exceeded", now, f"a pod has {largest} bytes"))
        has_work = any(worker.results or worker.running for worker in self.world.dask.workers.values())
        has_work |= now < self._results_released_at + POLL_INTERVAL  # the operator's snapshot still shows them
        is_rolling_out = any(each.revision != self._fleet.revision for each in deployments)
        if len(deployments) > self._size + has_work + is_rolling_out + (self._group.policy is None):
            self._breaches.append(Breach("maximum exceeded", now, f"there are {len(deployments)} Deployments"))

    def _needless_failures(self) -> Iterator[Breach]:
        if self._was_left_to_dask or self._segfaults > ALLOWED_FAILURES:
            return
        most = KILL_SHARE * (self._fleet.max_memory or GB) - IDLE_PROCESS_BYTES
        for task in self._tasks:
            if task.state == "erred" and task.appetite < most:
                yield Breach("task failed", self.world.timeline.now, f"{task.name} needs only {task.appetite} bytes")
