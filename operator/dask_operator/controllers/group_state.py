"""What is remembered of a worker group between passes, and read by its cluster and its autoscaler."""

from dataclasses import dataclass

from dask_autoscaler.model.policy import SizingPolicy
from dask_autoscaler.retirement.drainer import Drainer
from dask_autoscaler.runtime.metrics import Metrics
from dask_autoscaler.sizing.census import Census
from dask_autoscaler.sizing.sizer import Sizer
from dask_operator.resources.autoscaler import Autoscaler
from dask_operator.resources.workergroup import WorkerGroupStatus


@dataclass(frozen=True)
class Governor:
    """The autoscaler that sizes a group, as its controller last saw it."""

    autoscaler: Autoscaler
    policy: SizingPolicy
    sizer: Sizer


@dataclass
class GroupState:
    metrics: Metrics
    census: Census
    drainer: Drainer
    # As last derived, which may not have been written yet.
    status: WorkerGroupStatus | None = None
    governor: Governor | None = None
    next_batch_at: float = 0.0
