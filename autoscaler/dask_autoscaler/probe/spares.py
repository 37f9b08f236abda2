"""Steers the Active Memory Manager's choice of which spare copies to drop. Every version of the probe shares this."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from .feature import report_failure

# The scheduler's attributes with the addresses of leaving and silent workers, with each task's backup holder, and with
# a function that gives the workers whose copies of a task's result must stay.
_DOUBTFUL_WORKERS = "dask_autoscaler_unsafe"
_BACKUP_HOLDERS = "dask_autoscaler_backups"
_COPIES_TO_KEEP = "dask_autoscaler_copies_to_keep"


def doubtful_workers(scheduler: Any) -> set[str]:
    """Spare copies are dropped first from the addresses that are added to this set.

    By itself Dask drops them from a paused worker or the fullest, which is often the recipient. A copy that was then
    made again, before the recipient had read the order to drop it, would be counted as safe and still be dropped.
    """
    _steer(scheduler)
    addresses: set[str] = vars(scheduler).setdefault(_DOUBTFUL_WORKERS, set())
    addresses.difference_update([each for each in addresses if each not in scheduler.workers])
    return addresses


@contextmanager
def protecting_backups(scheduler: Any, holders: dict[Any, Any], to_keep: Callable[[Any], set[Any]]) -> Iterator[None]:
    """The manager asks `to_keep` at each drop. `holders` is there for the next probe to take over."""
    vars(scheduler).update({_BACKUP_HOLDERS: holders, _COPIES_TO_KEEP: to_keep})
    _steer(scheduler)
    try:
        yield
    finally:
        if vars(scheduler).get(_COPIES_TO_KEEP) is to_keep:
            delattr(scheduler, _COPIES_TO_KEEP)


def existing_backups(scheduler: Any) -> dict[Any, Any]:
    """The worker that has each task's backup, as the probe before this one knows them."""
    return dict(vars(scheduler).get(_BACKUP_HOLDERS, {}))


def is_responsive(scheduler: Any, worker: Any) -> bool:
    """Dask's heartbeats come every half second, and a second later for each 200 workers; at least 2 s apart from 50."""
    return bool(time.time() < worker.last_seen + 3 + len(scheduler.workers) / 25)


def is_retiring(worker: Any) -> bool:
    return bool(worker.status.name == "closing_gracefully")


def restore_memory_policies(scheduler: Any) -> None:
    for name in (_DOUBTFUL_WORKERS, _BACKUP_HOLDERS):
        if vars(scheduler).pop(name, None) is not None:
            for policy in _reduce_replicas_policies(scheduler):
                vars(policy).pop("run", None)


def _steer(scheduler: Any) -> None:
    for policy in _reduce_replicas_policies(scheduler):
        policy.run = partial(_steered_drops, scheduler, policy)


def _steered_drops(scheduler: Any, policy: Any, *args: Any, **kwargs: Any) -> Iterator[Any]:
    """If steering fails, the policy is Dask's own again until the next drain or backup."""
    dasks_drops = partial(type(policy).run, policy, *args, **kwargs)
    try:
        with _without_backed_up_results(scheduler):
            drops = list(dasks_drops())
        drops = list(_steered(scheduler, drops))
    except Exception as error:
        report_failure(scheduler, "ReduceReplicas", error)
        del policy.run
        drops = list(dasks_drops())
    # The manager sends its choice back, which `yield from` would pass on to the list.
    for drop in drops:  # noqa: UP028
        yield drop


@contextmanager
def _without_backed_up_results(scheduler: Any) -> Iterator[None]:
    """Hides the results whose only second copy is a backup. Dask would propose to drop each of them every 2 s."""
    replicated, backups = scheduler.replicated_tasks, vars(scheduler).get(_BACKUP_HOLDERS)
    if backups and _count_extra_copies(scheduler) == len(backups):
        scheduler.replicated_tasks = set()
    elif backups:
        with_spares = [task for task in replicated if len(task.who_has) > 2]
        scheduler.replicated_tasks = replicated.difference(backups).union(with_spares)
    try:
        yield
    finally:
        scheduler.replicated_tasks = replicated


def _count_extra_copies(scheduler: Any) -> int:
    """All copies but the first of each result. Visiting the results would be most of our cost to an idle scheduler."""
    copies = sum(len(worker.has_what) for worker in scheduler.workers.values())
    return int(copies - sum(group.states["memory"] for group in scheduler.task_groups.values()))


def _steered(scheduler: Any, drops: list[Any]) -> Iterator[Any]:
    marked, workers = vars(scheduler).get(_DOUBTFUL_WORKERS, ()), scheduler.workers.values() if drops else ()
    doubtful = {each for each in workers if each.address in marked or not is_responsive(scheduler, each)}
    copies_to_keep = vars(scheduler).get(_COPIES_TO_KEEP, lambda task: set())
    for drop in drops:
        holders, kept = drop.ts.who_has, copies_to_keep(drop.ts)
        if not kept and doubtful.isdisjoint(holders):
            yield drop
            continue
        spare = holders - kept
        # While no holder is sound, there is no telling which copy will last.
        if spare and spare & doubtful != holders:
            yield drop._replace(candidates=spare & doubtful or spare)


def _reduce_replicas_policies(scheduler: Any) -> list[Any]:
    policies = getattr(scheduler.extensions.get("amm"), "policies", ())
    return [each for each in policies if type(each).__name__ == "ReduceReplicas"]
