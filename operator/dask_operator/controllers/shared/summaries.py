"""What the worker-group controller publishes about each group, for the other controllers to read."""

from msgspec import Struct

from dask_autoscaler.sizing.decision import Decision
from dask_operator.resources.workergroup import WorkerGroupStatus


class SizingSummary(Struct, frozen=True):
    """What an autoscaler decided for its group."""

    # The UID and generation of the autoscaler.
    made_for: tuple[str, int]
    replicas: int
    decision: Decision
    explanation: str


class GroupSummary(Struct, frozen=True):
    """A group as of its last reconcile."""

    # May be newer than the stored status. None from the operator's start until its first poll of the scheduler ends.
    status: WorkerGroupStatus | None
    sizing: SizingSummary | None = None
