"""A model of the worker pods' preStop hook, which is `dask_operator/manifests/prestop_script.py`."""

from collections.abc import Mapping

from dask_autoscaler.simulation.loop import Timeline, sleep
from dask_autoscaler.simulation.tasks import SimWorker
from dask_operator.manifests.prestop_script import FIRST_CLAIM, HEARTBEAT_TIMEOUT, NEXT_CLAIM, RECIPIENT_TIMEOUT
from harness.simulation.copying import CopyingDask
from harness.simulation.records import Ending


async def run_hook(
    timeline: Timeline, dask: CopyingDask, worker: SimWorker, seconds_for_tasks: float, claims: Mapping[str, float]
) -> None:
    """Waits while the operator drains the worker, and otherwise drains it. If the hook gives up, SIGTERM follows.

    `claims` has, by address, when the operator last told the scheduler that it is draining a worker.
    """
    began = progress_at = timeline.now
    deadline = began + seconds_for_tasks
    dask.evacuate(worker)
    while worker.address in dask.workers:
        now, claimed_at = timeline.now, claims.get(worker.address, 0)
        finishing_tasks = worker.cordoned and bool(worker.running) and now < deadline
        progress_at = now if finishing_tasks else max(progress_at, claimed_at)
        if now > max(began + FIRST_CLAIM, claimed_at + NEXT_CLAIM):
            heard_at = max(began, dask.last_heartbeat(worker))
            if now > min(heard_at + HEARTBEAT_TIMEOUT, progress_at + RECIPIENT_TIMEOUT):
                dask.remove(worker, Ending.TERMINATED)
            elif dask.is_in_first_pass(worker):
                progress_at = now
            elif dask.is_hung(worker) or finishing_tasks:
                pass
            elif worker.cordoned or now > deadline:
                await dask.retire(worker, close=True)
            elif dask.takes_part_in_a_shuffle(worker):
                progress_at = now  # a cordon would stall the shuffle
            else:
                await dask.retire(worker, close=False)
        await sleep(0.5)
