"""Shares each kind of task out among a cluster's autoscaled groups, and among the sizes of each group's pods."""

import math
from collections.abc import Hashable, Mapping, Sequence, Set
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from dask_autoscaler.observed import Observed
from dask_autoscaler.pods import ORDINARY
from dask_autoscaler.probe.contract import ANY_SIZE
from dask_autoscaler.problems import UNSCHEDULABLE, Problem
from dask_autoscaler.scheduler.isolation import Need
from dask_autoscaler.scheduler.snapshot import Worker
from dask_autoscaler.settings import SizingPolicy
from dask_autoscaler.sizing.shape import Shape, slots_in
from dask_autoscaler.sizing.supply import Supply

Resources = Mapping[str, float]


class Pool(Struct, frozen=True):
    """A group, as the allocation sees it."""

    name: str
    shape: Shape
    # The default group runs tasks that need no resources, even if its pods offer some.
    is_default: bool = False
    minimum: int = 0
    maximum: int = 0
    priority: int = 0
    addresses: Set[str] = frozenset()
    # The pods that it has asked for and that are staying, and those among them whose worker has joined.
    size: int = 0
    joined: int = 0
    # Its pods that count towards the maximum and can run nothing, because they are failing, paused or silent.
    unusable: int = 0
    # Why it cannot get more than `obtainable` usable pods, if that is so.
    shortage: Problem | None = None
    obtainable: float = math.inf
    # The bytes of results in its pods, if those pods are kept only for their results.
    parked_bytes: int | None = None
    # Whether one of its pods is being made to leave, and has tasks or results to hand over.
    needs_recipient: bool = False
    waits_for_node: bool = False
    # Whether a pod of it should leave, and waits for more than the end of its tasks and of its copies.
    drain_is_blocked: bool = False
    # The bytes that the workers' container of an ordinary pod may use, and the larger sizes on offer, smallest first.
    pod_memory: int = 0
    larger_sizes: Sequence[int] = ()
    # The size of each larger pod that it has.
    larger_pods: Sequence[int] = ()

    def with_pods(self, observed: Observed, supply: Supply) -> "Pool":
        staying = [pod for pod in observed.replica_pods if pod.staying]
        evicted = (pod for pod in observed.larger_pods if pod.terminating)
        being_replaced = (pod for pod in (*observed.replica_pods, *evicted) if not pod.keeps_its_place)
        stalled = sum(pod.joined and all(worker.stalled for worker in pod.workers) for pod in staying)
        return replace(
            self,
            addresses=frozenset(address for pod in observed.pods for address in pod.addresses),
            size=len(staying),
            larger_pods=tuple(pod.size for pod in observed.larger_pods if not pod.terminating),
            joined=sum(pod.has_started for pod in staying),
            unusable=supply.substitutes + stalled,
            shortage=supply.shortage,
            obtainable=supply.obtainable - stalled,
            waits_for_node=any(pod.problem and pod.problem.reason == UNSCHEDULABLE for pod in staying),
            needs_recipient=any(pod.holds_results or pod.busy for pod in being_replaced),
        )

    def under(self, policy: SizingPolicy) -> "Pool":
        shape = self.shape.overridden(policy.shape)
        return replace(self, shape=shape, minimum=policy.minimum, maximum=policy.maximum, priority=policy.priority)

    @property
    def capacity(self) -> int:
        """The most usable pods that it can have."""
        return int(max(min(self.maximum - self.unusable, self.obtainable), 0))

    @property
    def pod_sizes(self) -> list[int]:
        """The memory of each pod that it has, or is likely to get."""
        return [*[self.pod_memory] * int(max(min(self.size, self.obtainable + self.unusable), 0)), *self.larger_pods]

    @property
    def can_start_a_pod_now(self) -> bool:
        return self.maximum > 0 and not (self.shortage or self.waits_for_node)

    def size_with(self, memory: int) -> int | None:
        """The smallest of its sizes that has this much memory."""
        if memory <= self.pod_memory:
            return ORDINARY
        return next((size for size in self.larger_sizes if size >= memory), None)

    def rank(self, needs: Resources) -> tuple[int, int, bool, str]:
        """Pools grow in this order. The first figure counts the resources that such tasks would leave idle."""
        waste = 0 if self.is_default and not needs else len(self.shape.resources.keys() - needs.keys())
        return waste, -self.priority, not self.is_default, self.name


class Share(NamedTuple):
    """One pool's part in running one kind of task. A slot can run one such task at a time."""

    # 0 if the pool should not run these tasks.
    slots_per_pod: int
    # The slots to use before this pool's: fixed workers, the pools ahead of it, and the minimum of those behind it.
    # Pods are added beyond the slots that are expected, but are given up only for slots that have joined.
    expected_slots: int
    joined_slots: int
    # Whether any worker or pool at all can run these tasks.
    servable: bool
    # The pools that grow before this one, and those that grow after it.
    ahead: Sequence[Pool] = ()
    behind: Sequence[Pool] = ()
    # The joined slots, above their minimums, of pools with a lower priority. Lasting work should move off them.
    stand_in_slots: int = 0


class Allocation:
    """Every pool's share of every kind of task, from one snapshot. Each kind is worked out once, when first needed."""

    def __init__(self, pools: Sequence[Pool], workers: Sequence[Worker]) -> None:
        self.pools, self.workers = pools, workers
        self._shares: dict[Hashable, dict[str, Share]] = {}

    def size_for(self, pool: Pool, need: Need | None) -> int | None:
        """Which of the pool's sets runs the tasks that have this need. None if no set does."""
        if need is None:
            return ORDINARY
        if need.group == pool.name:
            return pool.size_with(need.memory)
        # Tasks that only have to run alone are shared among groups, and fall back, as ordinary tasks do.
        own_memory = next((other.pod_memory for other in self.pools if other.name == need.group), ANY_SIZE)
        return ORDINARY if need.memory <= min(own_memory, pool.pod_memory) else None

    def share(self, pool: Pool, size: int, resources: Resources, need: Need | None = None) -> Share:
        """The share of the pool's pods of this size."""
        of_plain_tasks = self._shares_of(resources, None)[pool.name]
        if self.size_for(pool, need) != size:
            return Share(0, expected_slots=1, joined_slots=0, servable=of_plain_tasks.servable)
        if need is None:
            return of_plain_tasks
        return self._shares_of(resources, need)[pool.name]._replace(servable=of_plain_tasks.servable)

    def _shares_of(self, resources: Resources, need: Need | None) -> dict[str, Share]:
        kind = tuple(resources.items()), need
        if kind not in self._shares:
            pools, workers = self.pools, self.workers
            if need:
                pools = [pool for pool in pools if self.size_for(pool, need) is not None]
                workers = [worker for worker in workers if any(worker.address in pool.addresses for pool in pools)]
            self._shares[kind] = allocate(pools, workers, resources, alone=need is not None)
        return self._shares[kind]


def allocate(
    pools: Sequence[Pool], workers: Sequence[Worker], needs: Resources, alone: bool = False
) -> dict[str, Share]:
    """Each pool's share, by its name, of the tasks that need these Dask resources, and perhaps a worker each."""

    def slots(pool: Pool) -> int:
        return min(pool.shape.slots(needs), pool.shape.processes) if alone else pool.shape.slots(needs)

    owners = {address: pool.name for pool in pools for address in pool.addresses}
    joined = dict.fromkeys([None, *(pool.name for pool in pools)], 0)
    for worker in (worker for worker in workers if worker.accepting):
        joined[owners.get(worker.address)] += slots_in(1 if alone else worker.threads, worker.resources, needs)
    fixed = joined[None]
    suited = _suited_pools(pools, needs, has_fixed_workers=fixed > 0)
    servable = bool(suited) or not needs or any(slots_in(1, worker.resources, needs) for worker in workers)

    def guaranteed(pool: Pool) -> int:
        return min(pool.minimum, pool.capacity) * slots(pool)

    def share_of(own: Pool) -> Share:
        index = suited.index(own) if own in suited else len(suited)
        ahead, behind = suited[:index], suited[index + 1 :]
        base = fixed + sum(map(guaranteed, behind))
        stand_ins = (pool for pool in behind if pool.priority < own.priority)
        return Share(
            slots_per_pod=slots(own) if own in suited else 0,
            expected_slots=base + sum(pool.capacity * slots(pool) for pool in ahead),
            joined_slots=base + sum(joined[pool.name] for pool in ahead),
            servable=servable,
            ahead=ahead,
            behind=behind,
            stand_in_slots=sum(max(joined[pool.name] - guaranteed(pool), 0) for pool in stand_ins),
        )

    return {pool.name: share_of(pool) for pool in pools}


def _suited_pools(pools: Sequence[Pool], needs: Resources, has_fixed_workers: bool) -> list[Pool]:
    """In order: the pools that waste least on these tasks, and more wasteful ones while all of those are short."""
    able = sorted((pool for pool in pools if pool.maximum and pool.shape.slots(needs)), key=lambda p: p.rank(needs))
    suited: list[Pool] = []
    for pool in able:
        waste = pool.rank(needs)[0]
        # Tasks that need no resources start no GPU pod if anything else is meant to run them.
        if waste and not needs and (has_fixed_workers or able[0].rank(needs)[0] == 0):
            break
        if all(ahead.shortage or ahead.rank(needs)[0] == waste for ahead in suited):
            suited.append(pool)
    return suited
