"""What a sizing decision is based on."""

from collections.abc import Sequence

from msgspec import Struct

from dask_autoscaler.model.load import Load
from dask_autoscaler.model.memory import Need
from dask_autoscaler.model.policy import SizingPolicy
from dask_autoscaler.model.snapshot import SchedulerView, Worker
from dask_autoscaler.model.worker_pod import WorkerPod
from dask_autoscaler.sizing.allocation import Pool
from dask_autoscaler.sizing.quotas import QuotaView
from dask_autoscaler.sizing.supply import Supply


class SizingInputs(Struct, frozen=True):
    """Everything that one sizing step knows about a group and its cluster."""

    policy: SizingPolicy
    replicas: int
    # Whether the autoscaler, and not a person or a tool, set `replicas`.
    count_is_ours: bool
    pods: Sequence[WorkerPod]
    pool: Pool
    # The cluster's other autoscaled groups.
    others: Sequence[Pool]
    scheduler: SchedulerView
    # The seconds from requesting a pod until its worker joins.
    startup: float
    # The reason, such as QuotaExceeded, if the API server refused to create the last worker.
    refusal: str = ""
    # How long it may take to get a removed pod back, if that is longer than `startup`.
    replacement_time: float = 0.0
    supply: Supply = Supply()
    # None where no quota covers the group, or quotas cannot be read.
    quotas: QuotaView | None = None
    # The needs of the tasks that these pods are for. None stands for the tasks that are not isolated.
    needs: frozenset[Need | None] = frozenset([None])
    # How much of the maximum is taken by the group's larger pods, which are not among `pods`.
    larger_pods: int = 0
    # If a quota refuses a larger pod that tasks wait for: how many times an ordinary pod's memory it has. Otherwise 0.
    refused_larger_pod: float = 0

    @property
    def load(self) -> Load:
        return self.scheduler.load or Load()

    @property
    def workers(self) -> Sequence[Worker]:
        """All of the scheduler's workers, including those of other groups."""
        return self.scheduler.snapshot.workers if self.scheduler.snapshot else ()
