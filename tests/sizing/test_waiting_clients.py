"""The pods that are started or kept for clients that have no task, and what the probe is told to expect."""

from datetime import UTC, datetime

import pytest
from msgspec.structs import replace

from dask_autoscaler.drain.causes import IDLE, Drain, ScaleDownTarget
from dask_autoscaler.messages import ClientNotifier
from dask_autoscaler.observed import GroupConfig, Sibling
from dask_autoscaler.planner import Planner
from dask_autoscaler.pods import WorkerPod
from dask_autoscaler.probe.contract import Advice
from dask_autoscaler.problems import Problem
from dask_autoscaler.scheduler.calls import MessageLevel
from dask_autoscaler.scheduler.load import Load
from dask_autoscaler.scheduler.snapshot import SchedulerView
from dask_autoscaler.settings import DrainPolicy, SizingPolicy
from dask_autoscaler.sizing.shape import Shape
from tests.support.values import NOW, autoscaled, joined, observed, reconcile, snapshot, unjoined

POLICY = SizingPolicy(0, 9)
TURNED_OFF = replace(POLICY, hold_for_clients=0)


def report_for(pods=(), policy=POLICY, threads=1, is_default=True, **load):
    group = Sibling("g", policy, Shape(threads=threads), is_default)
    return reconcile(Planner(), autoscaled(group, pods, Load(clients=1, **load), policy))[1]


def needed(*arguments, **options):
    return report_for(*arguments, **options).decision.target.needed


def test_joblib_gets_four_threads_within_the_maximum_and_wait_for_workers_one_pod():
    assert [needed(threads=each, awaits_threads=True) for each in (1, 3, 4, None)] == [4, 2, 1, 1]
    at_maximum = report_for(policy=SizingPolicy(0, 2), awaits_threads=True).decision
    assert (at_maximum.replicas, at_maximum.limit) == (2, None)
    assert [report_for(awaits_threads=each).outlook.knows_of_threads_request for each in (False, True)] == [False, True]
    assert needed(awaits_worker=True) == 1
    assert needed(policy=TURNED_OFF, awaits_threads=True, awaits_worker=True) == 0


def test_located_results_keep_pods_and_add_none():
    pods, located = [joined(name) for name in "abc"], frozenset({"a", "b", "of another group"})
    recommendation = report_for(pods, located_workers=located).decision.recommendation
    assert (recommendation.pods, recommendation.reason) == (2, "ResultsLocated")
    assert needed(pods, TURNED_OFF, located_workers=located) == 0


def test_the_located_pods_are_those_that_stay_unless_someone_asks_for_fewer():
    def drains(pods, replicas, size=None):
        view = SchedulerView(replace(snapshot(pods), located=frozenset("ab")))
        config = GroupConfig("g", DrainPolicy(), target=None if size is None else ScaleDownTarget(size, size, 0))
        return reconcile(Planner(), observed(pods, replicas, view=view, config=config))[0].drains

    def begun(plan):
        return {pod.uid for pod, drain in plan.annotations if drain}

    pods = [joined("a"), joined("b"), joined("c", held=1000)]
    assert begun(drains(pods, 3, size=2)) == begun(drains(pods, 2)) == {"c"}
    assert len(begun(drains(pods, 1))) == 2
    assert {wait.blocker.reason for wait in drains(pods[:2], 2, size=1).state.waits} == {"ResultsLocated"}
    chosen = joined("a", drain=Drain(IDLE, NOW))
    assert drains([chosen, *pods[1:]], 3, size=2).annotations[0] == (chosen, None)


NO_NODE = Problem("Unschedulable", "no node", blocks_growth=False)


@pytest.mark.parametrize(
    ("pods", "obstacle"),
    [
        ([unjoined("a", NOW)], None),
        ([unjoined("a", NOW - 100, problem=NO_NODE)], None),
        ([unjoined("a", NOW - 200, problem=NO_NODE)], "g cannot get a pod (Unschedulable: no node)"),
        ([unjoined("a", NOW, problem=Problem("ImagePullBackOff", "no image"))], "(ImagePullBackOff: no image)"),
        ([WorkerPod("a", "a", NOW, problem=Problem("QuotaExceeded", "full"))], "(QuotaExceeded: full)"),
    ],
)
def test_a_pod_is_on_its_way_until_it_fails_is_refused_or_is_overdue(pods, obstacle):
    pods = [replace(pod, objects=tuple(created_at(each, pod.created) for each in pod.objects)) for pod in pods]
    for report in (report_for(pods, waiting_scatters=1), reconcile(Planner(), observed(pods))[1]):
        assert report.outlook.is_starting == (obstacle is None)
        assert report.outlook.obstacle.endswith(obstacle) if obstacle else not report.outlook.obstacle


def created_at(pod, moment):
    return replace(pod, metadata=replace(pod.metadata, creation_timestamp=datetime.fromtimestamp(moment, UTC)))


def test_an_empty_group_says_whether_it_would_start_a_pod():
    assert (report_for().outlook.adapts, report_for().outlook.obstacle) == (True, "")
    assert "maximum of 0" in report_for(policy=SizingPolicy(0, 0)).outlook.obstacle
    assert "no replicas and no autoscaler" in reconcile(Planner(), observed([]))[1].outlook.obstacle
    assert "no autoscaler" in report_for(policy=replace(POLICY, recommends_only=True)).outlook.obstacle


def test_advice_names_the_group_and_obeys_client_messages():
    def advice(level):
        return ClientNotifier("g").message_set(report_for(threads=2, is_default=False), level).outlook.advice

    call = 'client.set_metadata("dask-autoscaler", {"pods": 2, "group": "g"}); client.wait_for_workers(2)'
    assert advice(MessageLevel.PROBLEMS)[Advice.JOBLIB_TIMEOUT].endswith(call)
    assert advice(MessageLevel.NONE) == {}
