"""How many pods a group needs at this moment, and why."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from dask_autoscaler.model.policy import SizingPolicy
from dask_autoscaler.model.snapshot import Load
from dask_autoscaler.model.text import count, format_bytes, format_duration
from dask_autoscaler.model.worker_pod import Member
from dask_autoscaler.retirement.room import COMFORTABLE
from dask_autoscaler.sizing.demand import Pool, Shares


@dataclass(frozen=True)
class Target:
    pods: int
    # One word, for metrics and Events; `why` is for people.
    reason: str
    why: str


def find_target(pool: Pool, policy: SizingPolicy, members: Sequence[Member], load: Load, shares: Shares) -> Target:
    """The largest of the claims on the group, within its bounds. The earlier claim wins a tie."""
    staying = [member for member in members if member.staying and member.joined]
    claims = (
        Target(0, "Idle", "no task needs a pod"),
        _for_tasks(pool, policy, staying, shares),
        _for_running_tasks(staying, load),
        _for_memory(pool, members),
        Target(policy.minimum_while_connected if load.clients != 0 else 0, "ClientConnected", "a client is connected"),
        Target(policy.minimum, "Minimum", "at the minimum"),
    )
    target = max(claims, key=lambda claim: claim.pods)
    if target.pods > policy.maximum:
        return Target(policy.maximum, "Maximum", f"at the maximum; {target.why}")
    return target


def _for_tasks(pool: Pool, policy: SizingPolicy, staying: Sequence[Member], shares: Shares) -> Target:
    pods, tasks = shares.pods.get(pool.name, 0), count(shares.tasks.get(pool.name, 0), "task")
    if pods > 1 and pool.shape.threads is None:
        return Target(1, "Learning", f"{tasks} to run; one pod starts first, to learn how many threads it has")
    if paused := sum(any(worker.status == "paused" for worker in member.workers) for member in staying):
        return Target(pods and pods + paused, "MemoryPressure", f"{count(paused, 'pod')} paused for lack of memory")
    return Target(pods, "Load", f"{tasks} to run within {format_duration(policy.target_duration)}")


def _for_running_tasks(staying: Sequence[Member], load: Load) -> Target:
    """Estimates fall as work runs out, but a pod's delay should start only when it has nothing to do."""
    known = load.busy_workers
    busy = sum(member.busy if known is None else not known.isdisjoint(member.addresses) for member in staying)
    return Target(busy, "Load", f"{count(busy, 'pod')} running tasks")


def _for_memory(pool: Pool, members: Sequence[Member]) -> Target:
    held = sum(member.held_bytes for member in members)
    capacity = COMFORTABLE * pool.shape.processes * (pool.shape.memory or math.inf)
    pods = math.ceil(held / capacity)
    # Results that fit in one pod may fit in another group; the drain keeps a last holder by itself.
    return Target(pods if pods > 1 else 0, "MemoryPressure", f"{format_bytes(held)} of results need the memory")
