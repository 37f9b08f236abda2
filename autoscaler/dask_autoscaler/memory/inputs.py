"""What a decision about memory is based on."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from dask_autoscaler.model.fleet import FleetView
from dask_autoscaler.model.memory import MemoryPolicy
from dask_autoscaler.model.shape import Shape
from dask_autoscaler.model.snapshot import SchedulerView
from dask_autoscaler.model.worker_pod import WorkerPod
from dask_autoscaler.sizing.inputs import SizingInputs


class MemoryInputs(Struct, frozen=True):
    """One group at one moment."""

    group: str
    fleet: FleetView
    # Ordinary and larger pods alike, with their workers.
    pods: Sequence[WorkerPod]
    scheduler: SchedulerView
    # Of an ordinary pod.
    shape: Shape
    ordinary_size: int
    startup: float
    # None for a group of fixed size, or one that another process sizes.
    sizing: SizingInputs | None = None
    # How many ordinary pods the ready and running tasks would fill.
    ordinary_load: float = 0.0
    # Some pod should leave, and waits for more than the end of its tasks.
    drain_is_blocked: bool = False
    # By kind of task: the size of pod in which it had to run alone, in an earlier run.
    remembered: Mapping[str, int] = {}

    @property
    def policy(self) -> MemoryPolicy:
        return self.fleet.memory or MemoryPolicy()

    @property
    def larger_pods(self) -> list[WorkerPod]:
        """Without those that are being evicted, whose replacements need not wait for them to go."""
        return [pod for pod in self.pods if pod.memory and not pod.terminating]

    @property
    def ordinary_pods(self) -> int:
        return max(sum(not pod.memory and not pod.terminating for pod in self.pods), self.fleet.replicas)
