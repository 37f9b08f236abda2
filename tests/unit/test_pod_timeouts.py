"""Which pods are replaced for having no worker, and when."""

import math

import pytest
from msgspec.structs import replace

from dask_autoscaler.kube.objects import PodSpec, instant
from dask_autoscaler.pod_tracker import PodTracker
from dask_autoscaler.problems import UNSCHEDULABLE, Problem
from dask_autoscaler.scheduler.snapshot import Outage, SchedulerView
from dask_operator.resources.workergroup import WorkerSpec
from harness.specs import sleeper
from tests.support.values import joined, observed, pod, track, unjoined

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


def backing_off(code, ran_from, ran_until):
    end = {"exitCode": code, "startedAt": instant(ran_from), "finishedAt": instant(ran_until)}
    status = {"name": "w", "restartCount": 2, "state": {"waiting": {"reason": "CrashLoopBackOff"}}}
    return replace(CRASHING, objects=(pod("bad", containerStatuses=[status | {"lastState": {"terminated": end}}]),))


@pytest.mark.parametrize(
    ("code", "ran_from", "is_busy", "wait"),
    [
        pytest.param(0, 90, True, 0, id="by design, and tasks wait"),
        pytest.param(0, 90, False, 30, id="by design, with nothing to do"),
        pytest.param(1, 90, True, 120, id="a crash"),
        pytest.param(0, 150, True, 120, id="a run that never had a worker"),
    ],
)
def test_only_an_end_with_code_0_of_a_run_that_had_a_worker_skips_the_back_off(code, ran_from, is_busy, wait):
    tracker, others = PodTracker(), [joined("other", tasks=int(is_busy), outdated=True)]
    review(tracker, [joined("bad"), *others], True, policy(), 100)
    review(tracker, [unjoined("bad", running=True), *others], True, policy(), 110)
    assert review(tracker, [backing_off(code, ran_from, 160), *others], True, policy(), 200)[1] == 200 + wait


@pytest.mark.parametrize(("ran_from", "ran_until", "wait"), [(100, 130, 0), (100, 101, 120), (210, 240, 120)])
def test_a_worker_that_gave_up_waiting_for_a_scheduler_is_started_again_as_soon_as_one_answers(
    ran_from, ran_until, wait
):
    tracker, waiting = PodTracker(), [unjoined("bad")]
    tracker.track(observed(waiting, now=50, view=SchedulerView(outage=Outage(50, "it has no pod", down=True))))
    review(tracker, waiting, True, policy(), 200)
    assert review(tracker, [backing_off(1, ran_from, ran_until)], True, policy(), 300)[1] == 300 + wait


def test_the_deletion_cost_follows_the_results_in_steps_and_only_once_they_have_lasted():
    tracker = PodTracker()
    history = {0: 2e7, 5: 0, 6: 2e7, 15: 3e7, 16: 9e7, 17: 0, 70: 2e7, 71: 0, 130: 0, 131: 0}
    costs = [track(tracker, [joined("a", held=int(held))], now).pods[0].deletion_cost for now, held in history.items()]
    assert [cost // 2**27 for cost in costs] == [0, 0, 0, 0, 2, 2, 2, 2, 2, 0]
