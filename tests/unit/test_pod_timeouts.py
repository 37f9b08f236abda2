"""Which pods are replaced for having no worker, and when."""

import math

import pytest
from msgspec.structs import replace

from dask_autoscaler.kube.objects import PodSpec
from dask_autoscaler.pod_tracker import PodTracker
from dask_autoscaler.problems import UNSCHEDULABLE, Problem
from dask_operator.resources.workergroup import WorkerSpec
from harness.specs import sleeper
from tests.support.values import joined, pod, track, unjoined

CRASH = Problem("CrashLoopBackOff", "it keeps stopping")
CRASHING, HEALTHY = unjoined("bad", running=True, problem=CRASH), joined("good")


def policy(**settings):
    return WorkerSpec(spec=sleeper("worker"), **settings).policy_at("worker")


def review(tracker, pods, answers, settings, now):
    tracked = track(tracker, pods, now, answers, settings.pending_timeout, settings.join_timeout)
    return tracked.overdue, tracked.review_at


def wait_and_replace(tracker, pods, name):
    """Gives the first Deployment a new pod, and returns how long that pod is left before it is replaced."""
    first = replace(pods[0], objects=(pod(name, phase=pods[0].object.status.phase),))
    pods = [first, *pods[1:]]
    overdue, deadline = review(tracker, pods, True, policy(), 0)
    assert not overdue
    (timer,), _ = review(tracker, pods, True, policy(), deadline)
    tracker.note_replaced(timer)
    return deadline


def test_the_wait_for_a_failing_pod_doubles_up_to_a_limit_until_a_worker_joins():
    tracker = PodTracker()
    assert [wait_and_replace(tracker, [CRASHING, HEALTHY], name) for name in "abcde"] == [30, 60, 120, 240, 240]
    review(tracker, [joined("bad"), HEALTHY], True, policy(), 0)
    assert wait_and_replace(tracker, [CRASHING, HEALTHY], "f") == 30


@pytest.mark.parametrize(
    "pods",
    [
        pytest.param([CRASHING], id="all fail"),
        pytest.param([CRASHING, replace(HEALTHY, outdated=True)], id="only an old spec works"),
        pytest.param([CRASHING, replace(HEALTHY, problem=CRASH)], id="the other pod crashes too"),
    ],
)
def test_a_failing_pod_gets_longer_where_nothing_shows_that_its_spec_works(pods):
    assert wait_and_replace(PodTracker(), pods, "a") == 120


@pytest.mark.parametrize(
    "pods",
    [
        pytest.param([joined("bad", problem=CRASH), HEALTHY], id="it has a worker"),
        pytest.param([replace(CRASHING, unidentified=True), HEALTHY], id="it may have a worker"),
        pytest.param([replace(CRASHING, objects=()), HEALTHY], id="it was never created"),
    ],
)
def test_a_failing_pod_is_left_alone(pods):
    assert review(PodTracker(), pods, True, policy(), 0) == ([], math.inf)


def test_a_failing_pod_is_left_alone_without_the_scheduler_or_with_join_timeout_off():
    assert review(PodTracker(), [CRASHING, HEALTHY], False, policy(), 0) == ([], math.inf)
    assert review(PodTracker(), [CRASHING, HEALTHY], True, policy(join_timeout=0), 0) == ([], math.inf)


def test_a_pending_pod_is_timed_from_its_admission_and_again_from_getting_a_node():
    def pending(problem=None, **spec):
        return replace(unjoined("new", problem=problem), objects=(pod("new", spec=PodSpec(**spec), phase="Pending"),))

    tracker, no_node = PodTracker(), Problem(UNSCHEDULABLE, "0/1 nodes", blocks_growth=False)
    history = {0: pending(scheduling_gates=({"name": "queue"},)), 5000: pending(no_node), 5500: pending(node_name="n")}
    reviews = [review(tracker, [each, HEALTHY], True, policy(), now) for now, each in history.items()]
    assert reviews == [([], math.inf), ([], 5600), ([], 6100)]
