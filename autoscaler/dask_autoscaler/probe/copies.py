"""Copies the results of leaving workers to recipients of our choosing."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from dask_autoscaler.probe.spares import is_responsive, unsafe_workers
from dask_autoscaler.probe.transfers import (
    BATCH_KEYS,
    BATCH_WAIT,
    Transfers,
    most_bytes_at_once,
    next_batch,
    pace,
    within,
)

# How long paused recipients get to spill and resume.
_RESUME_WAIT = 3.0
# How long a drain waits while no recipient sends heartbeats. By then the operator sees that, and chooses others.
_HEARTBEAT_WAIT = 20.0
_INPUTS_CHECKED = 10


async def copy_results(
    transfers: Transfers,
    sources: Sequence[str],
    recipients: Sequence[str],
    silent: Sequence[str],
    heartbeat_wait: float = _HEARTBEAT_WAIT,
) -> None:
    """Copy whatever only `sources` and `silent` workers hold, each batch to the emptiest of `recipients`.

    `retire_workers` would send it to the emptiest worker of all, even one that is hung or is about to leave too.
    """
    scheduler, unsafe = transfers.scheduler, {*sources, *silent}
    unsafe_workers(scheduler).update(unsafe)
    unsafe_workers(scheduler).difference_update(recipients)

    def is_safe_on(worker: Any) -> bool:
        return worker.address not in unsafe and (worker in scheduler.running or worker.address in recipients)

    def is_at_risk(task: Any) -> bool:
        return bool(task.who_has) and not task.actor and not any(map(is_safe_on, task.who_has))

    def present(addresses: Sequence[str]) -> list[Any]:
        return [scheduler.workers[each] for each in addresses if each in scheduler.workers]

    def responsive_recipients() -> list[Any]:
        return [each for each in present(recipients) if is_responsive(scheduler, each)]

    def any_recipient_runs() -> bool:
        return not scheduler.running.isdisjoint(present(recipients))

    def running_then_emptiest(worker: Any) -> tuple[bool, int]:
        return worker not in scheduler.running, worker.nbytes

    stays_paused = False
    for source in present(sources):
        remaining = sorted(filter(is_at_risk, source.has_what), key=worth)
        while remaining and source.address in scheduler.workers:
            if not stays_paused and present(recipients) and any(map(is_at_risk, remaining[-BATCH_KEYS:])):
                stays_paused = not await within(_RESUME_WAIT, any_recipient_runs)
            await within(heartbeat_wait, lambda: bool(responsive_recipients()) or not present(recipients))
            if not (candidates := responsive_recipients()):
                return
            if takers := takers_of_next(transfers, remaining, candidates):
                recipient = min(takers, key=running_then_emptiest)
                stays_paused = stays_paused and recipient not in scheduler.running
                can_travel = partial(transfers.may_take, recipient)
                batch = next_batch(remaining, is_at_risk, most_bytes_at_once(source), can_travel=can_travel)
                remaining += await send_batch(transfers, batch, source, recipient, is_at_risk)


def worth(task: Any, seconds: float | None = None) -> float:
    """The seconds of work in each byte of a result. It is infinite for one that could not be computed again."""
    inputs = itertools.islice(task.dependencies, _INPUTS_CHECKED)
    loses_an_input = any(each.run_spec is None and not each.who_wants for each in inputs)
    if task.run_spec is None or task.has_lost_dependencies or loses_an_input:
        return math.inf
    return float((seconds or max(task.prefix.duration_average, 0)) / max(task.get_nbytes(), 1))


def takers_of_next(transfers: Transfers, remaining: list[Any], candidates: Sequence[Any]) -> list[Any]:
    """The candidates that can take the last task of the list. Tasks that none can take are removed from its end."""
    while remaining:
        if takers := [each for each in candidates if transfers.may_take(each, remaining[-1])]:
            return takers
        remaining.pop()
    return []


async def send_batch(
    transfers: Transfers, batch: list[Any], source: Any, recipient: Any, is_at_risk: Callable[[Any], bool]
) -> list[Any]:
    """Has the recipient fetch the batch. Returns the tasks that need another recipient."""
    scheduler, status = transfers.scheduler, recipient.status

    def has_failed() -> bool:
        has_changed = recipient.status != status and recipient not in scheduler.running
        return has_changed or not is_responsive(scheduler, recipient)

    def is_awaited(task: Any) -> bool:
        return is_at_risk(task) and transfers.is_under_way(task, source, recipient)

    if batch:
        transfers.request(batch, source, recipient)
        await within(BATCH_WAIT, lambda: has_failed() or not any(map(is_awaited, batch)))
    await pace(source, batch)
    needs_another = batch if has_failed() else [task for task in batch if not transfers.may_take(recipient, task)]
    return needs_another[::-1]
