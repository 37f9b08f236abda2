"""Whether the results of leaving workers fit in those that stay. Dask itself does not check."""

from collections.abc import Sequence

from msgspec import Struct

from dask_autoscaler.model.shape import COMFORTABLE
from dask_autoscaler.model.snapshot import Worker
from dask_autoscaler.model.worker_pod import WorkerPod

# Shares of a worker's memory limit, beside `COMFORTABLE`. By default Dask pauses when its process reaches 0.8.
TOLERABLE = 0.75
NEGLIGIBLE = 0.01
# What a worker's process takes besides its results, about.
_OVERHEAD = 0.15


class Headroom(Struct, frozen=True):
    """The workers that would take results, emptiest first, and how much is coming to them."""

    recipients: Sequence[Worker]
    incoming_bytes: int
    # Whether a leaving pod holds results, or runs tasks that will give some.
    needed: bool = False

    @classmethod
    def left_by(cls, leaving: Sequence[WorkerPod], workers: Sequence[Worker]) -> "Headroom":
        """Counts the workers that other groups are draining, too."""
        going = {address for pod in leaving for address in pod.addresses}
        recipients = [worker for worker in workers if worker.accepting and worker.address not in going]
        givers = [each for each in workers if (each.cordoned or each.address in going) and not each.silent]
        needed = any(each.busy or each.holds_results for each in givers)
        return cls(sorted(recipients, key=_used), sum(each.held_bytes for each in givers), needed)

    def without(self, pod: WorkerPod) -> "Headroom":
        going = pod.addresses
        uncounted = sum(worker.held_bytes for worker in pod.workers if not worker.cordoned)
        recipients = [worker for worker in self.recipients if worker.address not in going]
        return Headroom(recipients, self.incoming_bytes + uncounted, self.needed)

    def fits(self, share: float = COMFORTABLE) -> bool:
        if not self.recipients:
            return not (self.incoming_bytes or self.needed)
        if not self.incoming_bytes:
            return True
        level = self._level()
        return all(
            level <= share * worker.memory_limit or level - _used(worker) <= NEGLIGIBLE * worker.memory_limit
            for worker in self.recipients
            if worker.memory_limit
        )

    def _level(self) -> float:
        """Dask gives each result to the worker that uses least memory, whatever its limit: they fill evenly."""
        total, level = self.incoming_bytes, float("inf")
        for filled, worker in enumerate(self.recipients, start=1):
            if _used(worker) >= level:
                break
            total += _used(worker)
            level = total / filled
        return level


def as_full_as(pod: WorkerPod) -> float:
    """The share of its memory that this pod manages with, spilling if it must. A recipient can do the same."""
    return max(
        (each.held_bytes / each.memory_limit + _OVERHEAD for each in pod.workers if each.memory_limit), default=0
    )


def _used(worker: Worker) -> int:
    return max(worker.process_bytes, worker.held_bytes)
