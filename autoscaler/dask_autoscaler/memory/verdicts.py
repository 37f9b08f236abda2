"""How much memory tasks get after a death, and when they can do with less again."""

from collections.abc import Sequence

from dask_autoscaler.model.memory import Death, Hold, Kind, Verdict
from dask_autoscaler.model.shape import Shape

# The share of its limit at which a nanny kills a worker, by default.
_KILLED_AT = 0.95
# Heartbeats miss short peaks, so tasks move back only if they would leave a worker this far from its limit.
_SAFE_SHARE = 0.7
# How many tasks in a row must be small. It doubles each time, so a kind whose tasks vary does not go to and fro.
_SMALL_IN_A_ROW = 3
_MOST_DOUBLINGS = 4


def judge(hold: Hold, death: Death, size: int, sizes: Sequence[int]) -> Verdict:
    """For a worker that ran out of memory in a pod of `size`. A task that gets more than any of `sizes` fails."""
    if hold.suspects > 1 or hold.is_pinned:
        return Verdict(sizes[0], sizes[0])
    share_needed = max(death.process_bytes, hold.input_bytes) / (_KILLED_AT * death.memory_limit or size)
    larger = [each for each in sizes if each > size]
    if not larger:
        # At a first death another task, or a leak, may have been to blame.
        return Verdict(2 * size if hold.was_retry else sizes[-1], sizes[-1])
    raised = next((each for each in larger if each >= share_needed * size), larger[-1])
    is_lone_outlier = hold.like_tasks_finished and not hold.other_outliers
    return Verdict(raised, sizes[0] if is_lone_outlier else raised)


def ease(kind: Kind, shape: Shape, sizes: Sequence[int]) -> int | None:
    """The smaller size that the kind's latest tasks call for, if any. 0 if they can share ordinary workers."""
    evidence = _SMALL_IN_A_ROW * 2 ** min(kind.eased, _MOST_DOUBLINGS)
    if len(kind.uses) < evidence:
        return None
    use, headroom = max(kind.uses[-evidence:]), _SAFE_SHARE * (shape.memory or sizes[0])
    if kind.idle_bytes + use * (shape.threads or 1) <= headroom:
        return 0
    smaller = (size for size in sizes if size < kind.memory)
    return next((size for size in smaller if kind.idle_bytes + use <= headroom * size / sizes[0]), None)
