"""What is learnt from starting pods: how long a start takes, and how many pods a group can get."""

import math

import pytest
from msgspec.structs import replace

from dask_autoscaler.pod_tracker import PodTracker
from dask_autoscaler.pods import Arrival, WorkerPod
from dask_autoscaler.problems import GATED, QUOTA_EXCEEDED, UNSCHEDULABLE, Problem
from dask_autoscaler.sizing.stats import StartupTimes
from dask_autoscaler.sizing.supply import Supply, assess_supply
from tests.support.values import joined, track, unjoined

NO_NODE = Problem(UNSCHEDULABLE, "0/1 nodes are available", blocks_growth=False)
HELD = Problem(GATED, "waiting for admission", blocks_growth=False)
CRASHING = Problem("CrashLoopBackOff", "it keeps stopping")


def measured(*arrivals):
    times = StartupTimes()
    for arrival in arrivals:
        times = times.after(arrival)
    return times


def on_a_node(at, seconds):
    return Arrival(at, at, at + seconds, waited_for_node=False)


def after_waiting(at, seconds):
    """It takes 5 s more once it has a node."""
    return Arrival(at, at + seconds, at + seconds + 5, waited_for_node=True)


def test_a_measured_start_up_time_comes_before_a_stated_one_and_that_before_a_guess():
    inferred = StartupTimes(inferred=9)
    assert [times.estimate(60, False, 5) for times in (measured(on_a_node(0, 5)), inferred)] == [5, 60]
    assert [times.estimate(None, False, 5) for times in (inferred, StartupTimes())] == [9, 10]


def test_one_wait_for_nodes_counts_only_while_a_pod_is_waiting_again():
    times = measured(after_waiting(0, 300), after_waiting(1, 310), after_waiting(2, 320))
    assert [times.estimate(None, waiting, 330) for waiting in (False, True)] == [5, 305]
    assert times.estimate(20, False, 330) == 20


def test_scale_ups_that_keep_waiting_for_nodes_set_the_start_up_time_until_that_is_old_or_disproved():
    waits = after_waiting(0, 600), after_waiting(700, 85)
    assert [measured(*waits).estimate(None, False, now) for now in (800, 1700)] == [90, 5]
    assert measured(*waits, on_a_node(800, 7)).estimate(None, False, 810) == 7


@pytest.mark.parametrize(("stated", "expected"), [(None, [400, 200, 100, 100]), (20, [400, 200, 100, 20])])
def test_an_old_measurement_halves_each_hour_down_to_a_floor(stated, expected):
    times = measured(on_a_node(0, 400))
    assert [times.estimate(stated, False, 400 + hours * 3600) for hours in (0.9, 1, 2, 9)] == expected


def test_a_new_measurement_replaces_old_ones():
    assert measured(*[on_a_node(0, 400)] * 5, on_a_node(9000, 7)).estimate(None, False, 9010) == 7


def follow(*moments, timeout=180):
    """The arrivals, and the supply at each moment, for pairs of a time and the group's pods."""
    tracker, supply, arrivals, supplies = PodTracker(), Supply(), [], []
    for now, pods in moments:
        tracked = track(tracker, pods, now)
        supply = assess_supply(supply, tracked.pods, "", timeout, now)
        arrivals, supplies = arrivals + tracked.arrivals, [*supplies, supply]
    return arrivals, supplies


@pytest.mark.parametrize(
    "held", [unjoined("a", problem=HELD), WorkerPod("a", "a", 0, problem=Problem(QUOTA_EXCEEDED, ""))]
)
def test_a_wait_for_admission_or_for_a_quota_is_no_part_of_the_start_up_time(held):
    (arrival,), _ = follow((0, [held]), (500, [unjoined("a", running=True)]), (507, [joined("a")]))
    assert (arrival.seconds, arrival.waited_for_node) == (7, False)


def test_a_pod_with_no_node_stops_counting_at_the_timeout_unless_that_is_zero():
    pods = [joined("a"), unjoined("b", problem=NO_NODE)]
    _, (early, late) = follow((0, pods), (180, pods))
    assert (early.obtainable, early.review_at) == (math.inf, 180)
    assert (late.obtainable, late.shortage) == (1, NO_NODE)
    assert follow((0, pods), (9999, pods), timeout=0)[1][-1].shortage is None


def test_replacing_a_stuck_pod_does_not_make_it_count_again():
    stuck = unjoined("a", problem=NO_NODE)
    _, supplies = follow((0, [stuck]), (600, [stuck]), (601, [replace(stuck, objects=(), problem=None)]))
    assert [supply.obtainable for supply in supplies] == [math.inf, 0, 0]


def test_a_pod_that_has_a_node_may_take_longer_than_the_timeout_but_not_for_ever():
    pods = [unjoined("a", running=True)]
    assert [each.obtainable for each in follow((0, pods), (599, pods), (600, pods))[1]] == [math.inf, math.inf, 0]


def test_a_failing_pod_gets_a_substitute_only_beside_a_healthy_one():
    def supply(healthy, failing):
        pods = [
            *(joined(f"ok{n}") for n in range(healthy)),
            *(unjoined(str(n), problem=CRASHING) for n in range(failing)),
        ]
        found = follow((0, pods))[1][0]
        return found.substitutes, found.obtainable, found.failure

    assert supply(1, 1) == (1, math.inf, None)
    assert supply(1, 2) == (1, 1, None)
    assert supply(0, 1) == (0, 0, CRASHING)


def test_a_crashing_pod_does_not_count_between_its_crashes():
    _, supplies = follow(
        (0, [unjoined("a", problem=CRASHING)]), (9, [unjoined("a", running=True)]), (12, [joined("a")])
    )
    assert [supply.shortage for supply in supplies] == [CRASHING, CRASHING, None]


def test_one_wait_for_a_node_keeps_idle_pods_longer_until_a_pod_starts_without_one():
    times = measured(after_waiting(0, 60))
    assert (times.estimate(None, False, 70), times.to_replace(None, 70)) == (5, 65)
    assert times.after(on_a_node(80, 7)).to_replace(None, 90) == 7


def test_a_pod_that_is_called_off_while_it_waits_for_a_node_confirms_the_last_wait_but_no_outage():
    times = measured(after_waiting(0, 60))
    assert times.after_abandoning(300, 330).estimate(None, False, 1100) == 65
    assert times.after_abandoning(100, 700).estimate(None, False, 710) == 5


@pytest.mark.parametrize(("answers_at", "timed"), [(3, [20]), (15, []), (20, [])])
def test_a_pod_that_starts_beside_its_scheduler_is_timed_unless_it_may_have_waited_for_that(answers_at, timed):
    tracker = PodTracker()
    track(tracker, [unjoined("first")], 0, answers=False)
    if answers_at < 20:
        track(tracker, [unjoined("first", running=True)], answers_at)
    assert [each.seconds for each in track(tracker, [joined("first")], 20).arrivals] == timed
