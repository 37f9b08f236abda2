"""Seeded histories of autoscaled groups whose nodes, images, admission and quota come and go under a steady load."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from random import Random

from dask_autoscaler.settings import SizingPolicy
from dask_autoscaler.simulation.kubernetes import SimPodSpec
from dask_autoscaler.simulation.loop import sleep
from dask_autoscaler.simulation.tasks import SimTask
from harness.simulation.conditions import Conditions
from harness.simulation.dask import GpuTask
from harness.simulation.kubernetes import GpuPodSpec
from harness.simulation.statuses import StartFailure
from harness.simulation.world import FaultyWorkerGroup, FaultyWorld
from tests.simulation.capacity_judge import CapacityJudge
from tests.simulation.judge import Breach

_LONGEST_TASK = 30.0
# For what is left of the work once all is mended, which may have to wait out the kubelet's longest backoff.
_SETTLING_TIME = 2000.0


@dataclass
class Stream:
    """A client that keeps `width` tasks under way."""

    world: FaultyWorld
    kind: type[SimTask]
    width: int = 0
    seconds: float = 0


class CapacityHistory:
    """Even seeds have one cluster of several groups. Odd ones have several clusters under a quota."""

    def __init__(self, seed: int) -> None:
        chance = self._chance = Random(seed)
        conditions = Conditions(
            startup_spread=0.3, watch_lag=chance.choice([0, 1]), queue_delay=chance.choice([0, 0, 1])
        )
        self.world = FaultyWorld(conditions, seed)
        self.setup = [repr(conditions)]
        self.steps: list[tuple[float, str]] = []
        self._streams: list[Stream] = []
        self._shares_quota, self._active = seed % 2 == 1, True
        for name in "abc"[: chance.choice([2, 2, 3]) if self._shares_quota else 1]:
            cluster = self.world if name == "a" else FaultyWorld(conditions, seed, beside=self.world)
            self._add_groups(cluster, name, chance.choice([1, 1, 2] if self._shares_quota else [2, 2, 3]))
        self.judge = CapacityJudge(self.world, _LONGEST_TASK)

    def play(self, phases: int = 3) -> list[Breach]:
        timeline, chance = self.world.timeline, self._chance
        timeline.spawn(self._submit_tasks())
        self._take(CapacityHistory.set_quota if self._shares_quota else CapacityHistory.set_nodes)
        for stream in self._streams:
            timeline.run(chance.choice([1, 20]))
            self.steps.append((timeline.now, self._set_load(stream)))
        weights = _WEIGHTS | {CapacityHistory.set_quota: 2 * self._shares_quota}
        for step in chance.choices(list(weights), list(weights.values()), k=phases):
            timeline.run(chance.choice([10, 60, 150]) * chance.uniform(0.7, 1))
            self._take(step)
        timeline.run(150)
        self._take(CapacityHistory.mend_everything)
        timeline.run(_SETTLING_TIME)
        return self.judge.verdict()

    def _take(self, step: "_Step") -> None:
        self.steps.append((self.world.timeline.now, step(self)))
        self.judge.note_setback()

    def _add_groups(self, cluster: FaultyWorld, name: str, count: int) -> None:
        chance = self._chance
        for index in range(count):
            kind = GpuPodSpec if index and chance.random() < 0.25 else SimPodSpec
            spec = kind(chance.choice([3, 8]), chance.choice([1, 1, 2]), grace_period=chance.choice([90, 630]))
            policy = SizingPolicy(
                minimum=chance.choice([0, 0, 0, 1]),
                maximum=chance.choice([2, 4, 8]),
                priority=chance.choice([0, 0, 5, 10]),
                provision_timeout=chance.choice([20, 20, 40, 40, 180, 0]),
            )
            cluster.add_group(f"{name}{index}", spec).autoscale(policy)
            settings = f"priority {policy.priority}, provisionTimeout {policy.provision_timeout}"
            self.setup.append(f"{name}{index}: {policy.minimum} to {policy.maximum} of {spec}, {settings}")
        self._streams.append(Stream(cluster, SimTask))
        if any(isinstance(group.fleet.spec, GpuPodSpec) for group in cluster.groups):
            self._streams.append(Stream(cluster, GpuTask))

    async def _submit_tasks(self) -> None:
        while self._active:
            for stream in self._streams:
                missing = stream.width - sum(type(task) is stream.kind for task in stream.world.dask.unfinished)
                if missing < 0:  # what is left of an earlier load is still running out
                    self.judge.note_change()
                elif missing:
                    durations = (stream.seconds * self._chance.uniform(0.7, 1) for _ in range(missing))
                    name = f"{stream.kind.__name__}-{stream.seconds}"
                    stream.world.dask.submit([stream.kind(name, seconds) for seconds in durations])
            await sleep(0.5)

    def _some_group(self) -> FaultyWorkerGroup:
        """More often a preferred one, whose troubles are those that move work."""
        groups = self.world.groups_in_namespace
        return self._chance.choices(groups, [2 + (group.policy.priority if group.policy else 0) for group in groups])[0]

    def set_load(self) -> str:
        return self._set_load(self._chance.choice(self._streams))

    def _set_load(self, stream: Stream) -> str:
        loads = [(0, 0), (1, 10), (3, 4), (5, _LONGEST_TASK), (60, 15), (60, 15)]
        stream.width, stream.seconds = self._chance.choice(loads)
        self.judge.note_change()
        return (
            f"{stream.world.groups[0].name[0]} keeps {stream.width} {stream.kind.__name__}s of {stream.seconds}s going"
        )

    def scatter(self) -> str:
        dask = self._some_group().world.dask
        workers = [worker for worker in dask.workers.values() if not worker.cordoned]
        for worker in workers:
            dask.scatter(worker, 1000)
        return f"scatter to {[worker.address for worker in workers]}"

    def set_nodes(self) -> str:
        group = self._some_group()
        nodes = self._chance.choice([(0, 0, 0), (0, 0, 0), (1, 0, 0), (2, 0, 0), (0, 3, 15), (1, math.inf, 30)])
        group.fleet.nodes.provide(*nodes)
        return f"give {group.name} nodes (standing, most, seconds to add one) {nodes}"

    def fail_starts(self) -> str:
        fleet = (group := self._some_group()).fleet
        fleet.start_failure = self._chance.choice(list(StartFailure))
        return f"every start in {group.name} ends in {fleet.start_failure}"

    def spoil_node(self) -> str:
        (group := self._some_group()).fleet.bad_nodes = 1
        return f"the next pod of {group.name} crashes for good"

    def gate_pods(self) -> str:
        (group := self._some_group()).fleet.gates_pods = True
        return f"gate the new pods of {group.name}"

    def mend_groups(self) -> str:
        for fleet in (group.fleet for group in self.world.groups_in_namespace):
            fleet.start_failure, fleet.bad_nodes, fleet.gates_pods = None, 0, False
            fleet.nodes.provide(math.inf)
            fleet.admit(len(fleet.gated))
        return "let every group start pods"

    def set_quota(self) -> str:
        self.world.namespace.set_quota({"pods": (pods := self._chance.choice([3, 4, 6, 9]))})
        return f"set the quota to {pods} pods"

    def kill_operator(self) -> str:
        self.world.kill_operator(down_for := self._chance.choice([1, 15]))
        return f"kill the operator for {down_for}s"

    def mend_everything(self) -> str:
        self._active = self.judge.watching = False
        self.mend_groups()
        self.world.namespace.set_quota({})
        for cluster in self.world.clusters:
            cluster.dask.release([task for worker in cluster.dask.workers.values() for task in worker.results])
            for pod in [pod for pod in cluster.kubernetes.pods if cluster.kubernetes.logs[pod].doomed]:
                cluster.kubernetes.evict(pod)
        return "stop submitting, release everything, lift the quota and let every group start pods"


_Step = Callable[[CapacityHistory], str]
_WEIGHTS: dict[_Step, float] = {
    CapacityHistory.set_load: 3,
    CapacityHistory.scatter: 1,
    CapacityHistory.set_nodes: 3,
    CapacityHistory.fail_starts: 1,
    CapacityHistory.spoil_node: 1,
    CapacityHistory.gate_pods: 0.7,
    CapacityHistory.mend_groups: 2.5,
    CapacityHistory.kill_operator: 1,
}
