"""The workloads that sizing is tuned on, in the simulation."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from random import Random
from typing import Any

import dask.array
import dask.datasets
from msgspec.structs import replace

from dask_autoscaler.settings import OPTIMIZE_FOR, SizingPolicy
from dask_autoscaler.simulation.kubernetes import SimPodSpec
from dask_autoscaler.simulation.tasks import SimTask
from harness import graphs
from harness.simulation.conditions import Conditions
from harness.simulation.workloads import Graph, Workload

Steps = Callable[[], Iterable[Graph | float]]

# Each has one warm pod unless its minimum says otherwise, at most six pods, and pods that take 20 s to start.
_SLOW, _WARM, _COLD = SimPodSpec(startup=20), SizingPolicy(1, 6), SizingPolicy(0, 6)


def _stages() -> list[Graph]:
    """The steps are calls of one function, and so have one name."""
    loads = graphs.chain(8, 4, ["step"])
    fits = [SimTask("step", 2, dependencies=loads[-1:]) for _ in range(72)]
    return [[*loads, *fits, SimTask("step", 0, dependencies=fits)]]


# The models of `benchmarks/workloads.py`, which runs the same for real.
BENCHMARKS = {
    "dataframe": Workload(
        _SLOW,
        _WARM,
        lambda: [graphs.layers(("read", 96, 0.008), ("clean", 96, 1.5), ("chunk", 96, 0.01), ("mean", 1, 0.05))],
    ),
    "shuffle": Workload(_SLOW, _WARM, lambda: [graphs.shuffle(96, 1.5, 0)]),
    "stages": Workload(_SLOW, _WARM, _stages, lambda: graphs.layers(("step", 1, 4), ("step", 1, 2), ("step", 1, 0))),
    "brief": Workload(_SLOW, _WARM, lambda: [graphs.flat("nap", 28, 0.5)]),
    "straggler": Workload(
        _SLOW, _WARM, lambda: [graphs.flat("long", 1, 80, kept=True) + graphs.flat("nap", 100, 1, kept=True)]
    ),
    "cold": Workload(_SLOW, _COLD, lambda: [graphs.flat("nap", 12, 20)]),
    "cold_speed": Workload(_SLOW, replace(_COLD, profile=OPTIMIZE_FOR["Speed"]), lambda: [graphs.flat("nap", 12, 20)]),
}


def _frame() -> Any:
    frame = dask.datasets.timeseries(start="2000-01-01", end="2000-06-01", freq="1h", seed=1)
    return frame.map_partitions(_clean, meta=frame._meta)


def _clean(part: Any) -> Any:
    return part


def _array() -> Any:
    return dask.array.random.default_rng(1).random((120, 120), chunks=10)


def _stencil() -> Any:
    array = _array()[:60, :60]
    for _ in range(6):
        array = array.map_overlap(_clean, depth=1, boundary="none")
    return array.sum()


def _climatology(x: float) -> Steps:
    """68,000 tasks of a millisecond, in hundreds of task groups. Each function's first call is slow, as are a few."""

    def steps() -> list[Graph]:
        days = dask.array.random.default_rng(0).random((1464, 60, 60), chunks=(-1, 10, 10))
        total = dask.array.stack([days[day::366].mean(axis=0) for day in range(366)]).sum()
        tasks, chance, calls = graphs.of_collection(total, {}, optimize=False), Random(0), Counter[str]()
        for task in tasks:
            calls[task.name] += 1
            is_slow = calls[task.name] == 1 or chance.random() < 0.0005
            task.seconds = 1.2 if is_slow else 0.001 * chance.lognormvariate(0, 0.5)
        return [tasks]

    return steps


def _real(make: Callable[[], Any], **seconds: float) -> Callable[[float], Steps]:
    return lambda x: lambda: [graphs.of_collection(make(), {word: each * x for word, each in seconds.items()})]


def _notebook(x: float) -> Iterator[Graph | float]:
    for cell, (tasks, seconds, pause) in enumerate(
        [(60, 2, 15), (4, 0.2, 40), (120, 1, 200), (30, 0.3, 8), (80, 3, 0)]
    ):
        yield from (graphs.flat(f"cell{cell}", tasks, seconds * x, 0.3, kept=cell == 0, nbytes=2_000_000), pause)


# Each takes a factor for the length of its tasks.
SHAPES: dict[str, Callable[[float], Steps]] = {
    "short map": lambda x: lambda: [graphs.flat("f", 30, 0.1 * x)],
    "map": lambda x: lambda: [graphs.flat("f", 300, 1.5 * x, 0.3)],
    "long tasks": lambda x: lambda: [graphs.flat("f", 20, 40 * x, 0.2)],
    "skewed map": lambda x: lambda: [graphs.flat("f", 200, x, 1.3, kept=True)],
    "chain": lambda x: lambda: [graphs.chain(60, 2 * x, ["a", "b", "c"])],
    "three chains": lambda x: lambda: [[task for _ in range(3) for task in graphs.chain(40, 2 * x)]],
    "tree": lambda x: lambda: [graphs.tree(128, 2 * x, x)],
    "hourglass": lambda x: lambda: [graphs.layers(("a", 100, 3 * x), ("neck", 1, 8), ("b", 100, 3 * x))],
    "iterations": lambda x: lambda: [graphs.layers(*[("fit", 24, x), ("merge", 1, 0.5)] * 20)],
    "rounds": lambda x: lambda: [step for _ in range(40) for step in (graphs.flat("f", 24, 0.4 * x), 0.5)],
    "notebook": lambda x: partial(_notebook, x),
    "shuffle": lambda x: lambda: [graphs.shuffle(100, x, 2 * x)],
    "groupby": _real(lambda: _frame().groupby("name").x.mean(split_out=1), clean=2, chunk=0.1),
    "cumsum": _real(lambda: _frame().x.cumsum(), clean=1, finalize=0.1),
    "matmul": _real(lambda: (_array()[:70, :70] @ _array()[:70, :70].T).sum(), matmul=1, random=0.2),
    "std": _real(lambda: (_array() - _array().mean(axis=0)).std(), random=1, moment=0.5, mean=0.2),
    "stencil": _real(_stencil, clean=1, overlap=0.1),
    "climatology": _climatology,
}
# Start-up time, threads, minimum, maximum, and the factor for the length of tasks.
CLUSTERS = [(3, 1, 0, 10, 0.5), (20, 1, 1, 6, 1), (20, 4, 0, 20, 4), (60, 2, 1, 30, 3), (180, 8, 1, 8, 15)]


def varied(policy: SizingPolicy) -> dict[str, Workload]:
    """Every shape on every cluster, under `policy` with the cluster's bounds."""
    return {
        f"{name}, {startup}s, {threads} threads": Workload(
            SimPodSpec(startup, threads),
            replace(policy, minimum=minimum, maximum=maximum),
            shape(factor),
            conditions=Conditions(startup_spread=0.1),
        )
        for name, shape in SHAPES.items()
        for startup, threads, minimum, maximum, factor in CLUSTERS
    }
