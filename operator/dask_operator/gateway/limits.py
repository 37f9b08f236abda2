"""What a user may have across their clusters, and so how many workers a request gets.

A cluster counts with all that it may grow to. So a limit holds with nobody watching the pods, and no cluster is ever
shrunk for another.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dask_autoscaler.kube.objects import Model
from dask_autoscaler.text import count, format_bytes

_MAKE_ROOM = "To make room, shut another cluster down, scale it down, or lower its maximum"


class OverLimit(Exception):
    """The message is for the user, and has the figures."""


class Amount(Model, frozen=True):
    """What pods request. Cores are counted in thousandths, so that they add up exactly."""

    millicores: int = 0
    memory: int = 0


class Allowance(Model, frozen=True, kw_only=True):
    """What a cluster's pods request, and the limits that were in force when it was created. None is no limit."""

    scheduler: Amount
    worker: Amount
    # What the largest pod that `maxMemory` allows would request.
    largest_worker_memory: int = 0
    cluster_memory: int | None = None
    user_clusters: int | None = None
    user_millicores: int | None = None
    user_memory: int | None = None


class Grant(NamedTuple):
    """The answer to a request for workers."""

    workers: int
    # What the cluster counts for from now on, with its scheduler.
    reserved: Amount
    # The most that its workers may request in all. None if their number bounds that well enough.
    worker_memory: int | None
    # Empty if the request was granted in full.
    why_lowered: str


class _UserLimit(NamedTuple):
    """One resource: what is left of it for a cluster's workers, and what one of them takes."""

    left: int
    per_worker: int
    figures: str


def admit(allowance: Allowance, others: Sequence[Amount]) -> None:
    """Raises `OverLimit` unless a user who has the `others` may have this cluster too."""
    if allowance.user_clusters is not None and len(others) >= allowance.user_clusters:
        have = f"You have {count(len(others), 'cluster')}, and your limit is {allowance.user_clusters}"
        raise OverLimit(f"{have}. gateway.list_clusters() shows them, to connect to or shut down")
    for limit in _user_limits(allowance, others):
        if limit.left < 0:
            raise OverLimit(f"A new cluster would exceed {limit.figures}" + (f". {_MAKE_ROOM}" if others else ""))


def grant(allowance: Allowance, wanted: int, others: Sequence[Amount]) -> Grant:
    workers, why, scheduler, worker = wanted, "", allowance.scheduler, allowance.worker
    for limit in _user_limits(allowance, others):
        if limit.per_worker and (fitting := max(limit.left // limit.per_worker, 0)) < workers:
            workers = fitting
            why = f"{count(wanted, 'worker')} would exceed {limit.figures}. Using {workers} instead"
            why += f". {_MAKE_ROOM}" if others else ""

    reserved_memory, bound = workers * worker.memory, math.inf
    if (extra := allowance.largest_worker_memory - worker.memory) > 0:
        if allowance.cluster_memory is not None:
            bound = allowance.cluster_memory - scheduler.memory
        if allowance.user_memory is not None and workers:
            # Room is reserved for one pod of the largest size. Further ones take the place of ordinary pods.
            left = allowance.user_memory - scheduler.memory - sum(other.memory for other in others)
            bound = reserved_memory = int(min(bound, left, reserved_memory + extra))
    reserved = Amount(scheduler.millicores + workers * worker.millicores, scheduler.memory + reserved_memory)
    return Grant(workers, reserved, None if bound == math.inf else int(bound), why)


def _user_limits(allowance: Allowance, others: Sequence[Amount]) -> Iterator[_UserLimit]:
    resources = (
        ("millicores", allowance.user_millicores, _format_cores),
        ("memory", allowance.user_memory, format_bytes),
    )
    for name, limit, written in resources:
        if limit is not None:
            elsewhere = sum(getattr(other, name) for other in others)
            scheduler, worker = getattr(allowance.scheduler, name), getattr(allowance.worker, name)
            figures = (
                f"your limit of {written(limit)}: your other clusters have or may grow to {written(elsewhere)}, "
                f"a scheduler takes {written(scheduler)}, and each worker {written(worker)}"
            )
            yield _UserLimit(limit - elsewhere - scheduler, worker, figures)


def _format_cores(millicores: float) -> str:
    return "1 core" if millicores == 1000 else f"{millicores / 1000:g} cores"
