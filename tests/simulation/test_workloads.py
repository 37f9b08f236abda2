"""What whole workloads cost, in simulated time."""

import math

import pytest
from msgspec.structs import replace

from dask_autoscaler.probe.tally import short_hash
from dask_autoscaler.settings import SizingPolicy
from dask_autoscaler.simulation.kubernetes import SimPodSpec
from dask_autoscaler.simulation.world import World
from dask_autoscaler.sizing.profile import Duration, WorkloadProfile
from harness import graphs
from harness.modelled import BENCHMARKS, SHAPES, varied
from harness.simulation.workloads import Workload, play

# The most seconds and pod-seconds that are accepted for each on a real cluster.
LIMITS = {
    "dataframe": (56, 380),
    "shuffle": (62, 420),
    "stages": (63, 380),
    "brief": (15, 25),
    "straggler": (84, 350),
    "cold": (86, 520),
    "cold_speed": (68, math.inf),
}
SLOW, WARM = SimPodSpec(startup=20), SizingPolicy(1, 6)


@pytest.mark.parametrize("name", LIMITS)
def test_a_benchmark_stays_within_its_limits(name):
    bill, (seconds, pod_seconds) = play(BENCHMARKS[name]), LIMITS[name]
    assert bill.seconds <= seconds
    assert bill.pod_seconds <= pod_seconds
    assert bill.busiest_share <= 0.3


def test_a_chain_is_timed_by_its_own_calls_and_not_by_earlier_graphs():
    fresh = BENCHMARKS["stages"]._replace(warm_up=lambda: graphs.flat("step", 1, 4))
    misled = fresh._replace(warm_up=lambda: graphs.flat("step", 1, 0.5))
    assert play(misled).pod_seconds == pytest.approx(play(fresh).pod_seconds, abs=5)


def opening_then_wide(opening, **settings):
    """On an empty cluster, with every task timed beforehand. Returns the seconds beyond the least possible."""
    steps = [graphs.layers(("open", 1, opening), ("wide", 8, 50))]
    warm_up = graphs.layers(("open", 1, opening), ("wide", 1, 50))
    workload = Workload(SimPodSpec(startup=60), SizingPolicy(0, 8, **settings), lambda: steps, lambda: warm_up)
    return play(workload).seconds - (60 + opening + 50)


def test_pods_for_a_later_stage_are_requested_in_time_although_the_load_stands_still_until_the_first_has_joined():
    assert opening_then_wide(25) < 3


def test_pods_that_are_starting_for_a_later_stage_are_not_taken_for_spare():
    assert opening_then_wide(5, scale_down_delay=1) < 3


def test_a_pod_that_would_only_just_pay_is_added_on_a_measurement_but_not_on_a_memory():
    cold = Workload(SimPodSpec(startup=60), SizingPolicy(0, 8), lambda: [graphs.flat("f", 8, 50)])
    measured = cold._replace(warm_up=lambda: graphs.flat("f", 1, 50))
    remembered = cold._replace(workload_profile=WorkloadProfile(durations=(Duration(short_hash("f"), 50, 50),)))
    assert (play(measured).peak, play(remembered).peak) == (8, 6)


def test_short_rounds_get_pods_only_if_they_keep_coming():
    def peak(rounds, pause):
        return play(
            Workload(SLOW, WARM, lambda: [s for _ in range(rounds) for s in (graphs.flat("f", 24, 0.5), pause)])
        ).peak

    assert (peak(1, 1), peak(10, 60), peak(10, 1)) == (1, 1, 6)


def test_a_shuffle_is_not_held_where_that_is_turned_off_or_would_not_pay():
    def share(policy, seconds):
        return play(Workload(SLOW, policy, lambda: [graphs.shuffle(96, seconds, 0)])).busiest_share

    assert (share(WARM, 1.5), share(replace(WARM, shuffle_wait=0), 1.5), share(WARM, 0.01)) == (1 / 6, 1, 1)


def test_the_output_of_a_shuffle_that_has_begun_buys_no_pod():
    world = World.healthy()
    group = world.add_group("workers", SLOW)
    group.fleet.set_replicas(1)
    world.timeline.run(30)
    world.dask.submit(graphs.shuffle(50, 0.01, 5))
    world.timeline.run(20)
    group.autoscale(WARM)
    world.timeline.run(60)
    assert group.fleet.replicas == 1
    assert "pinned" in group.report.decision.why


@pytest.mark.parametrize("name", [name for name in varied(WARM) if "20s, 1 threads" in name and "clima" not in name])
def test_no_shape_of_work_takes_much_longer_than_it_must(name):
    workload = varied(WARM)[name]
    assert play(workload).seconds <= play(workload, at_maximum=True).seconds + 2.5 * workload.pods.startup


@pytest.mark.parametrize("minimum", [0, 3])
def test_tasks_of_a_millisecond_in_hundreds_of_groups_buy_few_pods(minimum):
    """Its 120 s of work is worth about ten pods that take 4 s to start. Dask's order of the tasks varies by run."""
    assert play(Workload(SimPodSpec(startup=4), SizingPolicy(minimum, 100), SHAPES["climatology"](1))).peak <= 20


def test_no_pod_is_bought_that_the_scheduler_could_not_feed():
    def peak(tasks, seconds):
        def graph():
            return graphs.flat("f", tasks, seconds)

        return play(Workload(SimPodSpec(startup=1), SizingPolicy(1, 100, target_duration=1), lambda: [graph()])).peak

    assert peak(20_000, 0.002) <= 7 < 30 <= peak(400, 0.1)
