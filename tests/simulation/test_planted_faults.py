"""The judge fails a product that has any one of these faults, and names the promise that the fault breaks."""

import math
from typing import NamedTuple

import pytest
from msgspec.structs import replace

from dask_autoscaler.drain.causes import CAUSES, ROLLOUT, Drain
from dask_autoscaler.drain.progress import Dropped
from dask_autoscaler.drain.state_machine import Retire
from dask_autoscaler.planner import _probe_config_for
from dask_autoscaler.problems import Problem
from dask_autoscaler.scheduler.isolation import Verdict
from dask_autoscaler.sizing.decision import decide
from dask_autoscaler.sizing.limits import Limit
from dask_autoscaler.sizing.supply import Supply
from harness.specs import ROOT
from tests.simulation.capacity_histories import CapacityHistory
from tests.simulation.excuses import Excuse
from tests.simulation.histories import SeededHistory, seeds_with_theme
from tests.simulation.memory_histories import MemoryHistory

DRAIN, SIZING = "dask_autoscaler.drain", "dask_autoscaler.sizing"


class Fault(NamedTuple):
    """`target` is replaced by `replacement`. `monkeypatch` raises if there is no such target any more."""

    target: str
    replacement: object
    promise: str
    theme: str = "rollouts"
    # A second guard that would make up for the fault, and what replaces it.
    backstop: tuple[str, object] | None = None


def always(value):
    return lambda *_: value


def hurried_deadline(drain, pod, policy, deadline=Drain.deadline):
    return deadline(drain, pod, replace(policy, rollout_timeout=15) if policy.rollout_timeout == math.inf else policy)


FAULTS = {
    "the last save is removed": Fault(
        f"{DRAIN}.headroom.Headroom.can_save", always(False), "results lost", "full workers"
    ),
    "headroom is ignored": Fault(
        f"{DRAIN}.headroom.Headroom._fits_in", always(True), "recipients overfilled", "full workers"
    ),
    "busy workers are retired without a cordon": Fault(f"{DRAIN}.state_machine.Cordon", Retire, "tasks lost"),
    "a cordoned worker's tasks are not waited for": Fault(f"{DRAIN}.progress.Progress.quiet", True, "tasks lost"),
    "an evicted pod's tasks get no time": Fault(f"{DRAIN}.causes.time_for_tasks", always(0), "tasks lost", "anything"),
    "shuffles are not protected": Fault(
        f"{DRAIN}.state_machine.StateMachine._is_protected",
        always(False),
        "shuffle lost",
        "shuffles",
        backstop=("harness.simulation.scheduler.FaultyScheduler._now_protected", always(frozenset())),
    ),
    "a paused worker is given no results": Fault(
        f"{DRAIN}.headroom._can_receive", lambda worker: worker.accepting, "results lost", "paused workers"
    ),
    "LIFO is used as soon as the scheduler is unreachable": Fault(
        f"{DRAIN}.state_machine.LIFO_AFTER", 0, "results lost", "outages"
    ),
    "what was dropped is not reported": Fault(
        f"{DRAIN}.progress._recorded_loss", always(Dropped(0, 0)), "false report", "full workers"
    ),
    "no backups are ordered": Fault(
        "dask_autoscaler.planner._probe_config_for",
        lambda *arguments: replace(_probe_config_for(*arguments), sites={}),
        "results lost",
        "preemptions",
    ),
    "a rollout has a deadline with nothing set": Fault(
        f"{DRAIN}.causes.Drain.deadline", hurried_deadline, "tasks lost"
    ),
    "a rollout never begins": Fault(
        f"{DRAIN}.selection.CAUSES", [cause for cause in CAUSES if cause is not ROLLOUT], "goal not reached"
    ),
}


def broken_promises(seed, kind=SeededHistory):
    return {breach.promise for breach in kind(seed).play()}


@pytest.mark.parametrize("name", FAULTS)
def test_the_judge_catches_a_planted_fault(name, monkeypatch):
    target, replacement, promise, theme, backstop = FAULTS[name]
    with monkeypatch.context() as patch:
        patch.setattr(target, replacement)
        if backstop:
            patch.setattr(*backstop)
        seed = next((seed for seed in seeds_with_theme(theme, 300) if promise in broken_promises(seed)), None)
    assert seed is not None
    assert promise not in broken_promises(seed)  # so it was the fault that broke it


MEMORY_FAULTS = {
    "maxMemory is ignored": ("sizing.larger_pods.pod_sizes", always(((10**9, 10**11), None)), "maxMemory exceeded"),
    "larger pods are not counted": ("sizing.larger_pods._places_of_ordinary_pods", always(-5), "maximum exceeded"),
    "no task gets more memory": ("memory.recovery.judge", always(Verdict()), "task failed"),
    "larger pods stay": ("sizing.larger_pods._spare_pods", always([]), "goal not reached"),
}


@pytest.mark.parametrize("name", MEMORY_FAULTS)
def test_the_judge_of_memory_catches_a_planted_fault(name, monkeypatch):
    target, replacement, promise = MEMORY_FAULTS[name]
    with monkeypatch.context() as patch:
        patch.setattr(f"dask_autoscaler.{target}", replacement)
        seed = next((seed for seed in range(100) if promise in broken_promises(seed, MemoryHistory)), None)
    assert seed is not None
    assert promise not in broken_promises(seed, MemoryHistory)


def decide_with_a_higher_maximum(now, policy, *arguments, **keywords):
    return decide(now, replace(policy, maximum=policy.maximum + 1), *arguments, **keywords)


def always_make_way(pod_set, forecast, recommendations):
    """A group gives up one of its busy pods whenever another group is ahead of it, and then needs the pod again."""
    if forecast.ahead and pod_set.pool.joined > 1:
        yield Limit(pod_set.pool.joined - 1, Problem("Preferred", "planted"), drains_after=5)


def every_able_pool(pools, needs, has_fixed_workers):
    return [pool for pool in pools if pool.shape.slots(needs)]


# The target, its replacement, the promise, and the seed from which to search, since these histories are costly.
CAPACITY_FAULTS = {
    "a shortage is ignored": ("dask_autoscaler.planner.assess_supply", always(Supply()), "work waited", 4),
    "a quota is not shared": (f"{SIZING}.limits._for_quota_share", always(()), "quota not shared", 1),
    "a quota limits nothing": (f"{SIZING}.autoscaler.find_limits", always(([], 0)), "many refused", 1),
    "the maximum is ignored": (f"{SIZING}.autoscaler.decide", decide_with_a_higher_maximum, "maximum exceeded", 6),
    "a fallback always makes way": (f"{SIZING}.limits._for_preferred_groups", always_make_way, "to and fro", 4),
    "GPU groups suit plain tasks": (f"{SIZING}.allocation._suited_pools", every_able_pool, "GPU for plain tasks", 2),
    "a group makes way without a cordon": (f"{DRAIN}.state_machine.Cordon", Retire, "tasks lost", 1),
}


@pytest.mark.soak
@pytest.mark.parametrize("name", CAPACITY_FAULTS)
def test_the_judge_of_capacity_catches_a_planted_fault(name, monkeypatch):
    target, replacement, promise, first_seed = CAPACITY_FAULTS[name]
    with monkeypatch.context() as patch:
        patch.setattr(target, replacement)
        seeds = range(first_seed, 200, 2)  # odd seeds have a quota, and even ones do not
        seed = next((seed for seed in seeds if promise in broken_promises(seed, CapacityHistory)), None)
    assert seed is not None
    assert promise not in broken_promises(seed, CapacityHistory)


def test_each_excuse_of_the_judge_is_a_limit_that_the_docs_state():
    limits = (ROOT / "docs/reference/draining.md").read_text().partition("## What a drain cannot save")[2]
    assert [excuse for excuse in Excuse if excuse not in " ".join(limits.split())] == []
