"""A group has one set of pods for each size. Every set is sized by the same forecast, under the same quotas."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from dask_autoscaler.observed import Observed
from dask_autoscaler.pods import ORDINARY, WorkerPod
from dask_autoscaler.quota.costs import PodsToCharge
from dask_autoscaler.quota.division import QuotaDemand, QuotaDivision, QuotaShare, SetName
from dask_autoscaler.scheduler.isolation import Need
from dask_autoscaler.scheduler.load import Load, Stage
from dask_autoscaler.scheduler.snapshot import Worker
from dask_autoscaler.settings import SizingPolicy
from dask_autoscaler.sizing.allocation import Allocation, Pool, Resources, Share
from dask_autoscaler.sizing.supply import Supply


class Room(NamedTuple):
    """What `clusterMaximum` and `clusterMemory` leave to a group."""

    pods: float = math.inf
    memory: float = math.inf


class PodSet(Struct, frozen=True):
    """An autoscaled group's pods of one size, and their place in the cluster."""

    observed: Observed
    size: int
    pods: Sequence[WorkerPod]
    # How many pods have been asked for.
    replicas: int
    policy: SizingPolicy
    pool: Pool
    allocation: Allocation
    # With the durations that earlier runs remember. Empty until the scheduler has reported it.
    load: Load
    # The seconds from requesting a pod until its worker joins.
    startup: float
    # How long it may take to get a removed pod back, if that is longer than `startup`.
    replacement_time: float
    supply: Supply
    # How much of the group's maximum its larger sets take.
    places_taken: int = 0
    # How many of these pods fit in the group's `room`, beside its larger sets.
    places_in_cluster: float = math.inf

    @property
    def now(self) -> float:
        return self.observed.now

    @property
    def workers(self) -> Sequence[Worker]:
        """All of the scheduler's workers, including those of other groups."""
        return self.allocation.workers

    @property
    def siblings(self) -> list[Pool]:
        """The cluster's other autoscaled groups."""
        return [pool for pool in self.allocation.pools if pool.name != self.pool.name]

    @property
    def room(self) -> Room:
        """Groups of lower priority are not counted, since it is they that make way."""
        room = Room(self.policy.cluster_maximum, self.policy.cluster_memory)
        if room == Room():
            return room
        taken = [size for pool in self.siblings if pool.priority >= self.pool.priority for size in pool.pod_sizes]
        return Room(max(room.pods - len(taken), 0), max(room.memory - sum(taken), 0))

    @property
    def created(self) -> int:
        """The pods that exist and are staying."""
        return sum(pod.staying and bool(pod.objects) for pod in self.pods)

    def runs(self, stage: Stage) -> bool:
        """Whether these pods are of the right size for the stage's tasks."""
        return self.allocation.size_for(self.pool, stage.need) == self.size

    def share_of(self, resources: Resources, need: Need | None = None) -> Share:
        return self.allocation.share(self.pool, self.size, resources, need)

    def quota_share(self, quotas: QuotaDivision, demand: QuotaDemand) -> QuotaShare | None:
        """Puts the set's demand to its namespace's division. None if no quota covers these pods, or in a dry run."""
        if self.policy.recommends_only:
            return None
        memory_factor = self.size / self.pool.pod_memory if self.size != ORDINARY else 1
        pods = PodsToCharge(self.observed.fleet.pod_spec, memory_factor, self.pods)
        return quotas.share_for(SetName(self.pool.name, self.size), pods, demand, self.now)
