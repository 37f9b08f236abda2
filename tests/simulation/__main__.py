"""`python -m tests.simulation SEED` prints one history. `... FIRST LAST` plays a range, and counts its losses.

A word before the seeds, one of `capacity`, `memory`, `leaks` and `rollouts`, chooses another kind of history.
"""

import sys
from collections import Counter

from dask_autoscaler.simulation.world import START
from harness.simulation.world import FaultyWorld
from tests.simulation.capacity_histories import CapacityHistory
from tests.simulation.excuses import Excuse
from tests.simulation.histories import LeakingHistory, RolloutHistory, SeededHistory
from tests.simulation.memory_histories import MemoryHistory

History = SeededHistory | CapacityHistory | MemoryHistory
KINDS = {"capacity": CapacityHistory, "memory": MemoryHistory, "leaks": LeakingHistory, "rollouts": RolloutHistory}


def print_history(history: History) -> None:
    breaches = history.play()
    lines = [
        *history.steps,
        *(line for cluster in history.world.clusters for line in _what_happened_in(cluster)),
        *((loss.at, f"  LOSS {loss}: {_listed(excuses)}") for loss, excuses in history.judge.inquiries()),
    ]
    past = sorted((line for line in lines if line[0] <= history.world.timeline.now), key=lambda line: line[0])
    print(*history.setup, *(f"{at - START:.2f}: {text}" for at, text in past), *breaches, sep="\n")


def _what_happened_in(world: FaultyWorld) -> list[tuple[float, str]]:
    lines = [
        *((worker.joined_at, f"  {worker.address} joins") for worker in world.dask.logs),
        *((log.left_at, f"  {worker.address} leaves") for worker, log in world.dask.logs.items()),
        *(
            (each.at, f"  {each.call.action} {[w.address for w in each.sources]}")
            for each in world.scheduler.hand_overs
        ),
        *((at, f"  Event {event.reason}: {event.message}") for at, event in world.journal.events),
    ]
    cluster = f"  [{world.groups[0].name}]" if len(world.clusters) > 1 else ""
    return [(at, cluster + text) for at, text in lines]


def play(kind: type[History], seeds: range) -> None:
    failed, losses = 0, Counter[str]()
    for seed in seeds:
        history = kind(seed)
        if breaches := history.play():
            failed += 1
            for breach in breaches:
                print(f"seed {seed}: {breach}")
        for _, excuses in history.judge.inquiries():
            losses.update(["workers left with a loss", *{excuse or "no excuse" for excuse in excuses.values()}])
    print(*(f"{count:6} {excuse}" for excuse, count in losses.most_common()), sep="\n")
    sys.exit(f"{failed} of {len(seeds)} histories broke a promise" if failed else 0)


def _listed(excuses: dict[str, Excuse | None]) -> str:
    return "; ".join(f"{part}: {excuse or 'no excuse'}" for part, excuse in excuses.items())


chosen = next((KINDS[argument] for argument in sys.argv if argument in KINDS), SeededHistory)
match [int(argument) for argument in sys.argv[1:] if argument not in KINDS]:
    case [only]:
        print_history(chosen(only))
    case [first, last]:
        play(chosen, range(first, last + 1))
    case _:
        sys.exit(__doc__)
