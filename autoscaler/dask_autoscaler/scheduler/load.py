"""A scheduler's unfinished work and waiting clients, and the autoscaler's answers to those that wait."""

from collections.abc import Mapping
from typing import NamedTuple

from msgspec import Struct

from dask_autoscaler.problems import Problem
from dask_autoscaler.scheduler.isolation import Need


class Stage(Struct, frozen=True):
    """The unfinished tasks of one task group that need about the same resources."""

    # Tasks that wait for their dependencies, tasks that wait for a thread, and tasks that have one.
    waiting: int = 0
    ready: int = 0
    running: int = 0
    # Tasks that are restricted to workers which are absent. No new pod would help them.
    stranded: int = 0
    # The measured duration of one task, if any, and how long the running tasks have run so far.
    seconds: float | None = None
    elapsed: float = 0.0
    resources: Mapping[str, float] = {}
    # Only particular workers may run them.
    pinned: bool = False
    # The indexes in `Load.stages` of the stages that it depends on. A chain depends on itself.
    after: tuple[int, ...] = ()
    # It is far down a chain of calls of one function, and the chain's first call has not been timed yet.
    speculative: bool = False
    # Set if the tasks are isolated for their memory.
    need: Need | None = None
    # How many of the ready tasks are assigned to a worker from which work stealing will not move them.
    unmovable: int = 0
    # A hash of the tasks' function, as in a `Batch`.
    function: int = -1
    # How many tasks of this function have been timed in the present work. 0 if `seconds` is from before that.
    timed: int = 0
    # Set if `seconds` is from an earlier run: how long the longest such task took then.
    longest_remembered: float | None = None

    @property
    def tasks(self) -> int:
        return self.waiting + self.ready + self.running


class CapacityRequest(Struct, frozen=True):
    """A client's request for pods, ahead of its work."""

    pods: int
    # By the autoscaler's clock, not the scheduler's.
    until: float
    # Empty for the default group.
    group: str = ""


class Load(Struct, frozen=True):
    """Without the probe there is at most one stage, and the optional parts are None."""

    stages: tuple[Stage, ...] = ()
    clients: int | None = None
    busy_workers: frozenset[str] | None = None
    # The workers that have tasks which may run nowhere else.
    pinned_workers: frozenset[str] = frozenset()
    # The workers that have `unmovable` tasks, and whether the scheduler's work stealing is on.
    unmovable_workers: frozenset[str] = frozenset()
    work_stealing: bool = True
    # Why the probe could not move tasks when it was asked to, if so.
    steal_failure: str = ""
    # Running totals, which restart only with the scheduler.
    submissions: int = 0
    # Calls of `scatter` that wait for a first worker.
    waiting_scatters: int = 0
    # On a cluster that was empty: joblib is about to count the threads, and a client is in `wait_for_workers`.
    awaits_threads: bool = False
    awaits_worker: bool = False
    # The workers that a client has been told hold its results, while it holds those.
    located_workers: frozenset[str] = frozenset()
    # The number of the shuffle that waits for the autoscaler's verdict before it starts, or 0.
    waiting_shuffle: int = 0
    requests: tuple[CapacityRequest, ...] = ()
    # Why a client's request cannot be understood, if so.
    bad_request: str = ""
    # Why this comes from `adaptive_target` and not from the probe, if it does.
    without_probe: Problem | None = None


class ShuffleVerdict(NamedTuple):
    """The shuffle with this number may be held for up to `seconds`, counted from when it began to wait."""

    shuffle: int
    seconds: float


class Outlook(Struct, frozen=True):
    """Tells the probe whether a client that waits for one of a group's workers will get one."""

    # A pod is on its way. This holds for a lease.
    is_starting: bool = False
    # Why no pod can come, if none can.
    obstacle: str = ""
    # An autoscaler would start a pod.
    adapts: bool = False
    is_default: bool = True
    # It was made from a load with `awaits_threads`, so `is_starting` is the answer to that.
    knows_of_threads_request: bool = False
    # `holdForClients`.
    hold: float = 0.0
    # The line to print on each of the occasions in `probe.contract.Advice`.
    advice: Mapping[str, str] = {}


def probe_unavailable(cause: str) -> Problem:
    fallback = "sizing by Dask's adaptive_target, which ignores resources and tasks that wait for others"
    return Problem("ProbeUnavailable", f"{fallback}: {cause}")
