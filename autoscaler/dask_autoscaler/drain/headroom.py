"""Whether the results of leaving workers can move, and to whom. Dask itself never checks that they will fit."""

import math
from collections.abc import Sequence, Set
from functools import cached_property

from msgspec import Struct
from msgspec.structs import replace

from dask_autoscaler.pods import WorkerPod
from dask_autoscaler.scheduler.snapshot import Replicated, Snapshot, Worker

# The share of its memory limit to which a recipient may be filled once a drain can no longer be cancelled. By default
# Dask pauses a worker whose process reaches 0.8.
TOLERABLE = 0.75
# A recipient that gains no more than this share is no worse off, however full it is.
_NEGLIGIBLE = 0.01
# About the share that a worker's process takes besides its results.
_OVERHEAD = 0.15


class Headroom(Struct, frozen=True, dict=True):
    """What must move if the `leaving` workers go, and who can take it.

    Only a result with no copy on a recipient must move, and it moves once however many leaving workers hold it.
    """

    # All of the scheduler's workers, of every group, the emptiest first.
    workers: Sequence[Worker] = ()
    # The addresses of this group's leaving workers. Those that other groups drain are known by being cordoned.
    leaving: Set[str] = frozenset()
    # The addresses of workers that a rollout will drain next.
    outdated: Set[str] = frozenset()
    replicated: Sequence[Replicated] = ()

    @classmethod
    def of(cls, pods: Sequence[WorkerPod], snapshot: Snapshot | None) -> "Headroom":
        if snapshot is None:
            return cls()
        return cls(
            workers=sorted(snapshot.workers, key=_used_bytes),
            leaving={address for pod in pods if pod.drain for address in pod.addresses},
            outdated={address for pod in pods if pod.outdated for address in pod.addresses},
            replicated=snapshot.replicated,
        )

    def adding(self, pod: WorkerPod) -> "Headroom":
        """What is left if `pod` leaves too."""
        return replace(self, leaving={*self.leaving, *pod.addresses})

    @cached_property
    def recipients(self) -> dict[str, Worker]:
        """The healthy workers that stay, by address."""
        return {
            worker.address: worker for worker in self.workers if worker.accepting and worker.address not in self.leaving
        }

    @cached_property
    def _donors(self) -> list[Worker]:
        """Nothing can be fetched from a silent worker, so its results need no headroom."""
        return [
            worker
            for worker in self.workers
            if (worker.cordoned or worker.address in self.leaving) and not worker.silent
        ]

    def bytes_to_move(self, workers: Sequence[Worker]) -> int:
        """The size of the results that these leaving workers hold and no recipient does."""
        addresses, total = {worker.address for worker in workers}, sum(worker.held_bytes for worker in workers)
        for shared in self.replicated:
            if copies := len(addresses & shared.holders):
                total -= shared.nbytes * (copies if self._is_safe(shared) else copies - 1)
        return max(total, 0)

    def has_only_copies(self, pod: WorkerPod) -> bool:
        safe = filter(self._is_safe, self.replicated)
        safe_copies = sum(shared.results * len(shared.holders.intersection(pod.addresses)) for shared in safe)
        return pod.results > safe_copies if safe_copies else pod.holds_results

    def shares_results(self, pod: WorkerPod) -> bool:
        return any(not shared.holders.isdisjoint(pod.addresses) for shared in self.replicated)

    def fits(self, share: float) -> bool:
        """Whether all that must move leaves each recipient within `share` of its memory limit."""
        if not self.recipients:
            return not any(donor.busy or donor.holds_results for donor in self._donors)
        return self._fits_in(list(self.recipients.values()), share)

    def can_save(self, pod: WorkerPod) -> bool:
        """Whether anyone at all could take the pod's results, by spilling them if need be."""
        others = (worker for worker in self.workers if worker.address not in pod.addresses)
        return not pod.holds_results or any(map(_can_receive, others))

    def destinations(self, pods: Sequence[WorkerPod]) -> tuple[str, ...]:
        """To whom to copy the results of `pods`, which are leaving. Empty where Dask's own choice will do.

        Dask chooses the emptiest running worker, even if that is silent, is about to leave, or pauses on the way. It
        also fetches as fast as it can, which kills a donor that must read results back into nearly full memory.
        """
        up_to_date = [worker for worker in self.recipients.values() if worker.address not in self.outdated]
        if 0 < len(up_to_date) < len(self.recipients) and self._fits_in(up_to_date, TOLERABLE):
            return tuple(worker.address for worker in up_to_date)
        others_leave = self.leaving - {address for pod in pods for address in pod.addresses}
        needs_care = any(worker.silent or worker.is_setting_up for worker in self.workers) or any(
            worker.spilled_bytes for worker in self._donors
        )
        is_being_evacuated = any(pod.terminating for pod in pods)
        if self.fits(TOLERABLE) and not (others_leave or needs_care or is_being_evacuated):
            return ()
        return tuple(
            worker.address for worker in self.workers if _can_receive(worker) and worker.address not in self.leaving
        )

    def _is_safe(self, shared: Replicated) -> bool:
        return any(holder in self.recipients for holder in shared.holders)

    def _fits_in(self, recipients: Sequence[Worker], share: float) -> bool:
        if not (incoming := self.bytes_to_move(self._donors)):
            return True
        level = _fill_level(recipients, incoming)
        return all(
            level <= share * worker.memory_limit or level - _used_bytes(worker) <= _NEGLIGIBLE * worker.memory_limit
            for worker in recipients
            if worker.memory_limit
        )


def memory_share_of(pod: WorkerPod) -> float:
    """How full the pod is, counting what it has spilled. A recipient can cope with being as full."""
    shares = (worker.held_bytes / worker.memory_limit + _OVERHEAD for worker in pod.workers if worker.memory_limit)
    return max(shares, default=0)


def _fill_level(recipients: Sequence[Worker], incoming: int) -> float:
    """Dask gives each result to the worker that uses least memory, whatever its limit, so recipients fill evenly."""
    total, level = incoming, math.inf
    for filled, worker in enumerate(recipients, start=1):
        if _used_bytes(worker) >= level:
            break
        total += _used_bytes(worker)
        level = total / filled
    return level


def _can_receive(worker: Worker) -> bool:
    """A paused worker still spills what it is given, which is better than a loss."""
    return worker.status in ("running", "paused") and not (worker.silent or worker.is_setting_up)


def _used_bytes(worker: Worker) -> int:
    return max(worker.process_bytes, worker.held_bytes)
