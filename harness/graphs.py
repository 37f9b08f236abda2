"""Task graphs for the simulation: plain shapes, and those of real Dask collections."""

from collections.abc import Mapping, Sequence
from random import Random
from typing import Any

from dask.base import collections_to_expr
from dask.core import get_dependencies
from dask.order import order
from dask.utils import key_split
from distributed.utils import key_split_group

from dask_autoscaler.simulation.tasks import SimShuffle, SimTask


def flat(
    name: str, count: int, seconds: float, spread: float = 0, kept: bool = False, nbytes: int = 30
) -> list[SimTask]:
    """With a `spread`, the durations are log-normal."""
    chance = Random(count)
    return [SimTask(name, seconds * chance.lognormvariate(0, spread), nbytes, wanted=kept) for _ in range(count)]


def chain(
    length: int, seconds: float, names: Sequence[str] = ("step",), after: Sequence[SimTask] = ()
) -> list[SimTask]:
    tasks: list[SimTask] = []
    for index in range(length):
        tasks.append(SimTask(names[index % len(names)], seconds, dependencies=tasks[-1:] or after))
    return tasks


def layers(*shapes: tuple[str, int, float]) -> list[SimTask]:
    """Each layer is (name, tasks, seconds).

    A task depends on its counterpart in the layer before if the two are equally wide, and otherwise on all of it.
    """
    tasks: list[SimTask] = []
    before: list[SimTask] = []
    for name, count, seconds in shapes:
        paired = len(before) == count
        before = [SimTask(name, seconds, dependencies=[before[i]] if paired else before) for i in range(count)]
        tasks += before
    return depth_first(tasks)


def tree(leaves: int, leaf_seconds: float, seconds: float) -> list[SimTask]:
    level = flat("leaf", leaves, leaf_seconds)
    tasks = list(level)
    while len(level) > 1:
        level = [SimTask("combine", seconds, dependencies=level[i : i + 2]) for i in range(0, len(level), 2)]
        tasks += level
    return depth_first(tasks)


def shuffle(partitions: int, before: float, after: float) -> list[SimTask]:
    state, cleaned = SimShuffle(), layers(("read", partitions, 0.008), ("clean", partitions, before))
    transfers = [SimTask("transfer", 0.03, 30, [each], transfers_for=state) for each in cleaned if each.name == "clean"]
    barrier = SimTask("shuffle-barrier", 0.05, 30, transfers)
    state.outputs = [SimTask("unpack", 0.02 + after, 30, [barrier]) for _ in range(partitions)]
    return depth_first([*cleaned, *transfers, barrier, *state.outputs])


def depth_first(tasks: Sequence[SimTask]) -> list[SimTask]:
    """Sort the tasks by the priorities that Dask would give them."""
    ranks = order({f"t{task.key}": (print, *(f"t{each.key}" for each in task.dependencies)) for task in tasks})
    return sorted(tasks, key=lambda task: ranks[f"t{task.key}"])


def of_collection(
    collection: Any, seconds: Mapping[str, float], default: float = 0.02, optimize: bool = True
) -> list[SimTask]:
    """The graph that Dask would run. A task takes the `seconds` of each word that its name contains."""
    graph = dict(collections_to_expr([collection], optimize).optimize().__dask_graph__())
    ranks, made = order(graph), dict[Any, SimTask]()
    for key in sorted(graph, key=ranks.__getitem__):
        name = key_split(key)
        needs = [made[each] for each in sorted(get_dependencies(graph, key), key=ranks.__getitem__)]
        duration = sum(time for word, time in seconds.items() if word in name) or default
        made[key] = SimTask(name, duration, 30, needs, layer=key_split_group(key))
    return list(made.values())
