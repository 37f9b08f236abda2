"""How many pods a group needs at this moment, and why."""

import math
from collections.abc import Sequence

from msgspec import Struct

from dask_autoscaler.model.load import Load
from dask_autoscaler.model.policy import SizingPolicy
from dask_autoscaler.model.shape import COMFORTABLE
from dask_autoscaler.model.text import count, format_bytes, format_duration
from dask_autoscaler.model.worker_pod import WorkerPod
from dask_autoscaler.sizing.demand import Pool, Shares


class Claim(Struct, frozen=True):
    """One reason to have so many pods."""

    pods: int
    # One word, for metrics and Events; `why` is for people.
    reason: str
    why: str


def largest_claim(pool: Pool, policy: SizingPolicy, members: Sequence[WorkerPod], load: Load, shares: Shares) -> Claim:
    """The largest of the claims on the group, within its bounds. The earlier claim wins a tie."""
    staying = [pod for pod in members if pod.staying and pod.joined]
    claims = (
        Claim(0, "Idle", "no task needs a pod"),
        _for_tasks(pool, policy, staying, shares),
        _for_running_tasks(staying, load),
        _for_memory(pool, members),
        Claim(policy.minimum_while_connected if load.clients != 0 else 0, "ClientConnected", "a client is connected"),
        Claim(policy.minimum, "Minimum", "at the minimum"),
    )
    target = max(claims, key=lambda claim: claim.pods)
    if target.pods > policy.maximum:
        return Claim(policy.maximum, "Maximum", f"at the maximum; {target.why}")
    return target


def _for_tasks(pool: Pool, policy: SizingPolicy, staying: Sequence[WorkerPod], shares: Shares) -> Claim:
    pods, tasks = shares.pods.get(pool.name, 0), count(shares.tasks.get(pool.name, 0), "task")
    if pods > 1 and pool.shape.threads is None:
        return Claim(1, "Learning", f"{tasks} to run; one pod starts first, to learn how many threads it has")
    if paused := sum(any(worker.status == "paused" for worker in pod.workers) for pod in staying):
        return Claim(pods and pods + paused, "MemoryPressure", f"{count(paused, 'pod')} paused for lack of memory")
    return Claim(pods, "Load", f"{tasks} to run within {format_duration(policy.target_duration)}")


def _for_running_tasks(staying: Sequence[WorkerPod], load: Load) -> Claim:
    """Estimates fall as work runs out, but a pod's delay should start only when it has nothing to do."""
    known = load.busy_workers
    busy = sum(pod.busy if known is None else not known.isdisjoint(pod.addresses) for pod in staying)
    return Claim(busy, "Load", f"{count(busy, 'pod')} running tasks")


def _for_memory(pool: Pool, members: Sequence[WorkerPod]) -> Claim:
    held = sum(pod.held_bytes for pod in members)
    capacity = COMFORTABLE * pool.shape.processes * (pool.shape.memory or math.inf)
    pods = math.ceil(held / capacity)
    # Results that fit in one pod may fit in another group; the drain keeps a last holder by itself.
    return Claim(pods if pods > 1 else 0, "MemoryPressure", f"{format_bytes(held)} of results need the memory")
