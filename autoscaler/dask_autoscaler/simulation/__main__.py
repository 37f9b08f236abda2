"""`python -m dask_autoscaler.simulation SEED` tells one history in full, and `... FIRST LAST` plays a range of them."""

import sys

from dask_autoscaler.simulation.histories import SeededHistory
from dask_autoscaler.simulation.world import START


def tell(seed: int) -> None:
    history = SeededHistory(seed)
    broken = history.play()
    world = history.world
    told = [f"{at - START:.2f}: {event.reason}: {event.message}" for at, event in world.journal.events]
    lost = [f"{loss.at - START:.2f}: {loss}" for loss in world.dask.losses]
    settings, steps = history.log[:2], [*history.log[2:], *told, *lost]
    print(*settings, *sorted(steps, key=lambda line: float(line.partition(":")[0])), *broken, sep="\n")


def play(seeds: range) -> None:
    failed = 0
    for seed in seeds:
        if broken := SeededHistory(seed).play():
            failed += 1
            print(f"seed {seed}: {broken[0]}")
    sys.exit(f"{failed} of {len(seeds)} histories broke a promise" if failed else 0)


match [int(argument) for argument in sys.argv[1:]]:
    case [only]:
        tell(only)
    case [first, last]:
        play(range(first, last + 1))
    case _:
        sys.exit(__doc__)
