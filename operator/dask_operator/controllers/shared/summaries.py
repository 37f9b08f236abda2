"""What the group controller tells the others. It alone publishes, and they only read."""

from msgspec import Struct

from dask_autoscaler.sizing.decision import Decision
from dask_autoscaler.sizing.pools import Pool
from dask_operator.resources.workergroup import WorkerGroupStatus


class SizingSummary(Struct, frozen=True):
    """What an autoscaler decided for its group."""

    # The UID and generation of the autoscaler.
    made_for: tuple[str, int]
    replicas: int
    decision: Decision
    explanation: str


class GroupSummary(Struct, frozen=True):
    """One group after its last pass."""

    # As last derived, which may not have been written yet. None just after our start, when the stored one knows more.
    status: WorkerGroupStatus | None
    # What it offers and holds, for sharing out work among a cluster's groups.
    pool: Pool | None = None
    sizing: SizingSummary | None = None
