"""The real planner keeps its promises over seeded histories. `python -m tests.simulation SEED` prints one."""

import pytest

from tests.simulation.capacity_histories import CapacityHistory
from tests.simulation.histories import LeakingHistory, RolloutHistory, SeededHistory
from tests.simulation.memory_histories import MemoryHistory
from tests.support.marks import in_soak


def batches(quick, soak, size):
    return [range(quick), *(in_soak(range(at, min(at + size, soak))) for at in range(quick, soak, size))]


@pytest.mark.parametrize("seeds", batches(quick=100, soak=2000, size=500), ids=str)
def test_the_promises_hold(seeds):
    assert [f"seed {seed}: {breach}" for seed in seeds for breach in SeededHistory(seed).play()] == []


@pytest.mark.parametrize("seeds", batches(quick=2, soak=150, size=50), ids=str)
def test_the_promises_hold_where_pods_are_scarce(seeds):
    assert [f"seed {seed}: {breach}" for seed in seeds for breach in CapacityHistory(seed).play()] == []


@pytest.mark.parametrize("seeds", batches(quick=12, soak=400, size=200), ids=str)
def test_the_promises_hold_where_tasks_run_out_of_memory(seeds):
    assert [f"seed {seed}: {breach}" for seed in seeds for breach in MemoryHistory(seed).play()] == []


@pytest.mark.parametrize("seeds", batches(quick=10, soak=400, size=200), ids=str)
def test_the_promises_hold_where_workers_leak(seeds):
    assert [f"seed {seed}: {breach}" for seed in seeds for breach in LeakingHistory(seed).play()] == []


@pytest.mark.parametrize("seeds", batches(quick=2, soak=60, size=30), ids=str)
def test_the_promises_hold_where_rollouts_have_no_deadline(seeds):
    assert [f"seed {seed}: {breach}" for seed in seeds for breach in RolloutHistory(seed).play()] == []


def test_a_seed_always_gives_the_same_history():
    def told(seed):
        history = SeededHistory(seed)
        return list(map(str, history.play())), history.world.journal.events

    first, second = ([told(seed) for seed in range(5)] for _ in range(2))
    assert first == second
    assert any(events for _, events in first)
