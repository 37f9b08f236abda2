"""The work that a scheduler has in hand."""

from collections.abc import Mapping
from typing import NamedTuple

from msgspec import Struct


class Stage(Struct, frozen=True):
    """The unfinished tasks of one task group that need about the same of a worker."""

    # For other tasks; for a thread; and in a thread.
    waiting: int = 0
    ready: int = 0
    running: int = 0
    # For particular workers that are not there. No new pod would help them.
    stranded: int = 0
    # How long one takes, where any has been timed; and for how long the running ones have been at it.
    seconds: float | None = None
    elapsed: float = 0.0
    resources: Mapping[str, float] = {}
    # Only particular workers may run them.
    pinned: bool = False
    # The places, among the load's stages, of those that it depends on. A chain depends on itself.
    after: tuple[int, ...] = ()
    # It lies behind a chain of calls of one function, whose first call is running and will show how long they take.
    speculative: bool = False

    @property
    def tasks(self) -> int:
        return self.waiting + self.ready + self.running


class CapacityRequest(Struct, frozen=True):
    """A client's wish for pods ahead of its work."""

    pods: int
    # By our own clock.
    until: float
    # Empty for the default group.
    group: str = ""


class Load(Struct, frozen=True):
    """Without the probe there is at most one stage, and the optional parts are None."""

    stages: tuple[Stage, ...] = ()
    clients: int | None = None
    busy_workers: frozenset[str] | None = None
    # Workers that are running tasks which no other may.
    pinned_workers: frozenset[str] = frozenset()
    # Each rises for as long as the scheduler lives.
    submissions: int = 0
    task_seconds: float = 0.0
    # The number of the shuffle that waits for our word to start, or 0.
    waiting_shuffle: int = 0
    requests: tuple[CapacityRequest, ...] = ()
    # Why a client's request cannot be understood, if so.
    bad_request: str = ""
    # Why this comes from `adaptive_target` and not from the probe, if it does.
    without_probe: str = ""


class ShuffleVerdict(NamedTuple):
    """For how many seconds in all the waiting shuffle with this number may be held."""

    shuffle: int
    seconds: float


def describe_fallback(without_probe: str) -> str:
    return f"sizing by Dask's adaptive_target, which ignores resources and tasks that wait for others: {without_probe}"
