"""Shares a cluster's work out among the groups that can adapt to it."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass

from msgspec import Struct
from msgspec.structs import replace

from dask_autoscaler.model.load import Demand
from dask_autoscaler.model.policy import SizingPolicy
from dask_autoscaler.model.shape import Shape, slots_in
from dask_autoscaler.model.snapshot import Worker
from dask_autoscaler.model.worker_pod import WorkerPod


class Pool(Struct, frozen=True):
    """A group that an autoscaler sizes."""

    name: str
    shape: Shape
    minimum: int
    maximum: int
    addresses: Set[str] = frozenset()
    # The default group takes ordinary tasks whatever resources it has.
    is_default: bool = False

    @classmethod
    def of(cls, name: str, shape: Shape, pods: Sequence[WorkerPod], is_default: bool) -> "Pool":
        return cls(name, shape, 0, 0, frozenset(address for pod in pods for address in pod.addresses), is_default)

    def under(self, policy: SizingPolicy) -> "Pool":
        return replace(self, shape=self.shape.overridden(policy.shape), minimum=policy.minimum, maximum=policy.maximum)


@dataclass(frozen=True)
class Shares:
    pods: Mapping[str, int]
    tasks: Mapping[str, int]
    unservable: Sequence[Demand]


def share_out(
    demands: Sequence[Demand], pools: Sequence[Pool], workers: Sequence[Worker], target_duration: float
) -> Shares:
    adaptive = {address for pool in pools for address in pool.addresses}
    fixed = [worker for worker in workers if worker.accepting and worker.address not in adaptive]
    free_threads = [worker.threads for worker in fixed]
    pods: dict[str, float] = defaultdict(float)
    tasks: dict[str, int] = defaultdict(int)
    unservable = []
    # The choosiest tasks first, so that others do not use up the only workers that suit them.
    for demand in sorted(demands, key=lambda demand: -len(demand.resources)):
        slots = _slots_wanted(demand, target_duration)
        for position, worker in enumerate(fixed):
            taken = min(slots, slots_in(free_threads[position], worker.resources, demand.resources))
            free_threads[position] -= taken
            slots -= taken
        suited = _suited_pools(demand, pools, bool(fixed))
        _fill(suited, demand, slots, pods)
        for pool in suited:
            tasks[pool.name] += demand.tasks
        if demand.resources and not suited and not any(slots_in(1, w.resources, demand.resources) for w in workers):
            unservable.append(demand)
    return Shares({name: math.ceil(round(share, 6)) for name, share in pods.items()}, tasks, unservable)


def _slots_wanted(demand: Demand, target_duration: float) -> int:
    """Enough to finish in the target duration, and never more than there are tasks."""
    return math.ceil(min(demand.tasks, max(demand.seconds / target_duration, 1)))


def _suited_pools(demand: Demand, pools: Sequence[Pool], has_fixed_workers: bool) -> list[Pool]:
    """Those that can run the tasks while leaving the fewest resources idle: no GPU pod for plain work."""

    def waste(pool: Pool) -> int:
        unused = pool.shape.resources.keys() - demand.resources.keys()
        return 0 if pool.is_default and not demand.resources else len(unused)

    able = [pool for pool in pools if pool.maximum and pool.shape.slots(demand.resources)]
    least = min(map(waste, able), default=0)
    if least and has_fixed_workers and not demand.resources:
        return []
    return sorted((pool for pool in able if waste(pool) == least), key=lambda pool: (not pool.is_default, pool.name))


def _fill(pools: Sequence[Pool], demand: Demand, slots: float, pods: dict[str, float]) -> None:
    """Use the pods that are paid for anyway, then grow each pool in turn. The first shows what is left over."""
    limits = [
        *((pool, pool.minimum) for pool in pools),
        *((pool, pool.maximum) for pool in pools),
        *((pool, math.inf) for pool in pools[:1]),
    ]
    for pool, limit in limits:
        per_pod = pool.shape.slots(demand.resources)
        added = max(0, min(slots / per_pod, limit - pods[pool.name]))
        pods[pool.name] += added
        slots -= added * per_pod
