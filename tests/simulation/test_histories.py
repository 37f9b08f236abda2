"""The real pass keeps its promises over seeded histories. `python -m dask_autoscaler.simulation SEED` tells one."""

import pytest

from dask_autoscaler.retirement.steps import Retire
from dask_autoscaler.simulation.histories import SeededHistory

QUICK, SOAK, BATCH = 500, 100_000, 5_000


def broken_promises(seeds):
    return ((seed, broken) for seed in seeds if (broken := SeededHistory(seed).play()))


@pytest.mark.parametrize(
    "seeds",
    [range(QUICK), *(pytest.param(range(at, at + BATCH), marks=pytest.mark.soak) for at in range(0, SOAK, BATCH))],
    ids=str,
)
def test_the_promises_hold(seeds):
    assert dict(broken_promises(seeds)) == {}


def test_a_seed_always_gives_the_same_history():
    def told(seed):
        history = SeededHistory(seed)
        return history.play(), history.world.journal.events

    first, second = ([told(seed) for seed in range(5)] for _ in range(2))
    assert first == second
    assert any(events for _, events in first)


def test_the_judge_notices_an_engine_that_retires_busy_pods(monkeypatch):
    monkeypatch.setattr("dask_autoscaler.retirement.phases.Cordon", Retire)
    assert next(broken_promises(range(QUICK)), None)
