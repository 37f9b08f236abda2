"""Which of a cluster's groups grows for which tasks."""

from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from dask_autoscaler.problems import Problem
from dask_autoscaler.scheduler.snapshot import Worker
from dask_autoscaler.sizing.allocation import Pool, allocate
from dask_autoscaler.sizing.shape import Shape

DEAR = Pool("dear", Shape(threads=1), is_default=True, maximum=3)
SPOT = Pool("spot", Shape(threads=2), maximum=2, priority=10)
GPU = Pool("gpu", Shape(threads=1, resources={"GPU": 1}), maximum=5, priority=99)
BIG_GPU = replace(GPU, name="big", shape=Shape(threads=1, resources={"GPU": 1, "BIG": 1}))


def short(pool, obtainable=0):
    return replace(pool, shortage=Problem("Unschedulable", ""), obtainable=obtainable)


def slots_ahead(*pools, needs=None, workers=()):
    """For each pool that takes part, how many slots come before its own."""
    shares = allocate(pools, workers, needs or {})
    return {name: share.expected_slots for name, share in shares.items() if share.slots_per_pod}


def test_the_higher_priority_grows_first_and_in_a_tie_the_default_group_does():
    assert slots_ahead(DEAR, SPOT) == {"spot": 0, "dear": 4}
    assert slots_ahead(DEAR, replace(SPOT, priority=0)) == {"dear": 0, "spot": 3}


def test_a_group_counts_only_for_the_pods_that_it_can_get_and_use():
    assert slots_ahead(DEAR, short(SPOT, 1))["dear"] == 2
    assert slots_ahead(DEAR, replace(SPOT, unusable=2))["dear"] == 0
    assert slots_ahead(short(replace(DEAR, minimum=2)), SPOT)["spot"] == 0


def test_plain_tasks_buy_no_gpu_pod_whatever_its_priority_and_whatever_else_is_short():
    assert slots_ahead(short(DEAR), GPU) == {"dear": 0}
    assert slots_ahead(GPU) == {"gpu": 0}


def test_a_more_wasteful_group_takes_tasks_with_resources_only_while_the_best_is_short():
    assert slots_ahead(GPU, BIG_GPU, needs={"GPU": 1}) == {"gpu": 0}
    assert slots_ahead(short(GPU), BIG_GPU, needs={"GPU": 1}) == {"gpu": 0, "big": 0}


def test_pods_are_added_beyond_expected_slots_but_kept_until_those_have_joined():
    pools = [replace(DEAR, addresses={"d"}), replace(SPOT, addresses={"s"})]
    shares = allocate(pools, [Worker("d"), Worker("s", threads=2)], {})
    assert (shares["dear"].expected_slots, shares["dear"].joined_slots) == (4, 2)
    assert (shares["spot"].stand_in_slots, shares["dear"].stand_in_slots) == (1, 0)


@given(st.permutations([DEAR, short(SPOT), GPU, BIG_GPU]), st.sampled_from([{}, {"GPU": 1}]))
def test_every_group_comes_to_the_same_allocation_whichever_it_lists_first(pools, needs):
    assert allocate(pools, (), needs) == allocate([DEAR, short(SPOT), GPU, BIG_GPU], (), needs)
