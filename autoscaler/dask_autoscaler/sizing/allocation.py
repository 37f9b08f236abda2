"""Shares each kind of task out among a cluster's autoscaled groups.

Every group runs this same function on the same published facts, and takes its own share. None guesses at the others.
"""

import math
from collections.abc import Mapping, Sequence, Set
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from dask_autoscaler.model.policy import SizingPolicy
from dask_autoscaler.model.problems import UNSCHEDULABLE, Problem
from dask_autoscaler.model.shape import Shape, slots_in
from dask_autoscaler.model.snapshot import Worker
from dask_autoscaler.model.worker_pod import WorkerPod
from dask_autoscaler.sizing.supply import Supply

Needs = Mapping[str, float]


class Pool(Struct, frozen=True):
    """An autoscaled group, as the cluster's other groups see it."""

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
    # The bytes that the workers' container of an ordinary pod may use.
    pod_memory: int = 0

    def with_pods(self, pods: Sequence[WorkerPod], supply: Supply) -> "Pool":
        staying = [pod for pod in pods if pod.staying]
        stalled = sum(pod.joined and all(worker.stalled for worker in pod.workers) for pod in staying)
        return replace(
            self,
            addresses=frozenset(address for pod in pods for address in pod.addresses),
            size=len(staying),
            joined=sum(pod.joined for pod in staying),
            unusable=supply.substitutes + stalled,
            shortage=supply.shortage,
            obtainable=supply.obtainable - stalled,
            waits_for_node=any(pod.problem and pod.problem.reason == UNSCHEDULABLE for pod in staying),
            needs_recipient=any(not pod.counts_as_replica and (pod.holds_results or pod.busy) for pod in pods),
        )

    def under(self, policy: SizingPolicy) -> "Pool":
        shape = self.shape.overridden(policy.shape)
        return replace(self, shape=shape, minimum=policy.minimum, maximum=policy.maximum, priority=policy.priority)

    @property
    def capacity(self) -> int:
        """The most usable pods that it can have."""
        return int(max(min(self.maximum - self.unusable, self.obtainable), 0))

    @property
    def can_start_a_pod_now(self) -> bool:
        return self.maximum > 0 and not (self.shortage or self.waits_for_node)

    def rank(self, needs: Needs) -> tuple[int, int, bool, str]:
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


def allocate(pools: Sequence[Pool], workers: Sequence[Worker], needs: Needs, alone: bool = False) -> dict[str, Share]:
    """Each pool's share, by its name, of the tasks that need these Dask resources, and perhaps a worker each."""

    def slots(pool: Pool) -> int:
        return min(pool.shape.slots(needs), pool.shape.processes) if alone else pool.shape.slots(needs)

    owners = {address: pool.name for pool in pools for address in pool.addresses}
    joined = dict.fromkeys([None, *(pool.name for pool in pools)], 0)
    for worker in (each for each in workers if each.accepting):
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


def _suited_pools(pools: Sequence[Pool], needs: Needs, has_fixed_workers: bool) -> list[Pool]:
    """In order: the pools that waste least on these tasks, and more wasteful ones while all of those are short."""
    able = sorted((pool for pool in pools if pool.maximum and pool.shape.slots(needs)), key=lambda p: p.rank(needs))
    suited: list[Pool] = []
    for pool in able:
        waste = pool.rank(needs)[0]
        # Tasks that need no resources start no GPU pod if anything else is meant to run them.
        if waste and not needs and (has_fixed_workers or able[0].rank(needs)[0] == 0):
            break
        if all(each.shortage or each.rank(needs)[0] == waste for each in suited):
            suited.append(pool)
    return suited
