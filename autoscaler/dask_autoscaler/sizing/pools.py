"""Which of a cluster's groups each stage falls to."""

from collections.abc import Mapping, Sequence, Set
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from dask_autoscaler.model.policy import SizingPolicy
from dask_autoscaler.model.shape import Shape, slots_in
from dask_autoscaler.model.snapshot import Worker
from dask_autoscaler.model.worker_pod import WorkerPod


class Pool(Struct, frozen=True):
    """A group that an autoscaler sizes."""

    name: str
    shape: Shape
    minimum: int = 0
    maximum: int = 0
    addresses: Set[str] = frozenset()
    # The default group takes ordinary tasks whatever resources it has.
    is_default: bool = False
    # What it holds, if that is all that keeps its last pods.
    parked_bytes: int | None = None

    @classmethod
    def of(cls, name: str, shape: Shape, pods: Sequence[WorkerPod], is_default: bool) -> "Pool":
        return cls(name, shape, 0, 0, frozenset(address for pod in pods for address in pod.addresses), is_default)

    def under(self, policy: SizingPolicy) -> "Pool":
        return replace(self, shape=self.shape.overridden(policy.shape), minimum=policy.minimum, maximum=policy.maximum)


class Share(NamedTuple):
    """How tasks with certain needs concern one pool. A slot is room for one such task."""

    # In one of its pods; 0 where the tasks are not its to run.
    slots_per_pod: int
    # Those that come before its own: in fixed workers, in pools that grow first, and in the minimum of the others.
    outside_slots: int
    # Whether any worker or pool at all can run them.
    servable: bool


def share_of(own: Pool, others: Sequence[Pool], workers: Sequence[Worker], needs: Mapping[str, float]) -> Share:
    pools = [own, *others]
    fixed = [each for each in workers if each.accepting and not any(each.address in pool.addresses for pool in pools)]
    outside = sum(slots_in(worker.threads, worker.resources, needs) for worker in fixed)
    suited = _suited_pools(needs, pools, has_fixed_workers=outside > 0)
    ahead = suited[: suited.index(own)] if own in suited else suited
    for pool in suited:
        if pool is not own:
            outside += pool.shape.slots(needs) * (pool.maximum if pool in ahead else pool.minimum)
    servable = bool(suited) or not needs or any(slots_in(1, worker.resources, needs) for worker in workers)
    return Share(own.shape.slots(needs) if own in suited else 0, outside, servable)


def _suited_pools(needs: Mapping[str, float], pools: Sequence[Pool], has_fixed_workers: bool) -> list[Pool]:
    """Those that can run the tasks while leaving the fewest resources idle: no GPU pod for plain work."""

    def waste(pool: Pool) -> int:
        return 0 if pool.is_default and not needs else len(pool.shape.resources.keys() - needs.keys())

    able = [pool for pool in pools if pool.maximum and pool.shape.slots(needs)]
    least = min(map(waste, able), default=0)
    if least and has_fixed_workers and not needs:
        return []
    return sorted((pool for pool in able if waste(pool) == least), key=lambda pool: (not pool.is_default, pool.name))
