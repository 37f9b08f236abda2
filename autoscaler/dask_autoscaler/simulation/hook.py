"""What a worker pod's preStop hook does, on the modelled Dask."""

from collections.abc import Callable

from dask_autoscaler.model.drain import time_for_tasks
from dask_autoscaler.simulation.dask import SimDask
from dask_autoscaler.simulation.loop import Timeline, sleep
from dask_autoscaler.simulation.tasks import SimWorker

_FIRST_CLAIM, _NEXT_CLAIM, _SILENCE, _NO_RECIPIENT = 2, 5, 15, 30


async def hand_over(
    timeline: Timeline, dask: SimDask, worker: SimWorker, grace_period: float, is_claimed: Callable[[str], bool]
) -> None:
    """Waits while the operator drains the worker, and otherwise drains it itself. Then the worker gets SIGTERM."""
    useful_at, deadline = timeline.now, timeline.now + time_for_tasks(grace_period, 0)
    await sleep(_FIRST_CLAIM)
    while worker.address in dask.workers:
        now = timeline.now
        if is_claimed(worker.address):
            useful_at = now
            await sleep(_NEXT_CLAIM)
            continue
        if worker.cordoned and worker.running and now < deadline:
            useful_at = now
        if now > min(worker.hung_since + _SILENCE, useful_at + _NO_RECIPIENT):
            dask.remove(worker, "stopped")
        elif not worker.hung and (finished := now > deadline or (worker.cordoned and not worker.running)):
            await dask.retire(worker, close=finished)
        elif not worker.hung and not worker.cordoned:
            await dask.retire(worker, close=False)
        await sleep(1)
