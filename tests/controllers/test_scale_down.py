"""An order removes the right pods, by the right way, and loses nothing."""

import pytest

from harness.specs import BLOCKED_HANDLERS, scheduler, sleeper, workers
from harness.waiting import until
from tests.support.work import lost, make_results

ONLY_HTTP = {BLOCKED_HANDLERS: '["retire_workers"]'}
NO_RANKING = {BLOCKED_HANDLERS: '["retire_workers", "workers_to_close", "processing", "check_idle"]'}


@pytest.mark.parametrize(
    ("worker", "per_pod", "scheduling", "transport"),
    [
        pytest.param(workers(3), 1, scheduler(), "rpc", id="defaults"),
        pytest.param(workers(2, nanny=True), 1, scheduler(httpApi=True), "http", id="http-api"),
        pytest.param(workers(2), 1, scheduler(httpApi=True, env=ONLY_HTTP), "http", id="only-http-retires"),
        pytest.param(workers(2), 1, scheduler(httpApi=True, env=NO_RANKING), "http", id="no-ranking"),
        pytest.param(workers(2, name=()), 1, scheduler(), "rpc", id="unnamed"),
        pytest.param(workers(2, "--nworkers", "2", nanny=True), 2, scheduler(), "rpc", id="two-processes"),
    ],
)
def test_shrinking_keeps_every_result(space, operator, worker, per_pod, scheduling, transport):
    # So long that a pod whose preStop hook does not let go fails the test.
    worker["spec"]["terminationGracePeriodSeconds"] = 600
    space.cluster(worker, scheduling)
    client = space.connect(worker["replicas"] * per_pod)
    results, pods = make_results(client), {each["metadata"]["name"] for each in space.pods()}
    space.scale(1)
    space.wait_for_size(1)

    assert lost(client, results) == 0
    assert len(client.nthreads()) == per_pod
    (kept,) = space.pods()
    assert kept["status"]["containerStatuses"][0]["restartCount"] == 0
    removed = pods - {kept["metadata"]["name"]}
    events = "\n".join(space.wait_for_events("WorkerRetired", len(removed)))
    for pod in removed:
        assert f"-> pod {pod} -> Deployment {pod.rsplit('-', 2)[0]} via {transport} (order)" in events
    assert operator.metric("retirements_total", transport=transport, outcome="retired") == len(removed)


def test_only_the_ordered_group_shrinks_though_another_is_emptier(space):
    space.cluster(workers(2))
    client = space.connect(2)
    results = make_results(client)
    space.group("extra", workers(1))
    until("3 workers", lambda: len(client.nthreads()) == 3)
    extra = space.deployments("extra")
    space.scale(1)
    space.wait_for_size(1)
    assert space.deployments("extra") == extra
    assert lost(client, results) == 0


def test_pods_that_never_started_go_before_any_worker(space):
    space.cluster(workers(1))
    client = space.connect(1)
    results, working = make_results(client), space.deployments()
    space.post("resourcequotas", {"metadata": {"name": "full"}, "spec": {"hard": {"pods": "2"}}})
    until("the quota", lambda: space.status("resourcequotas", "full").get("used"))
    space.scale(3)
    assert "exceeded quota" in space.wait_for("daskclusters", "c", "PodsHealthy", False, "QuotaExceeded")
    space.scale(1)
    until("the first alone", lambda: space.deployments() == working)
    assert lost(client, results) == 0
    assert len(space.wait_for_events("WorkerRemoved", 2)) == 2


def test_with_no_scheduler_the_newest_go_unless_the_fallback_is_off(space, operator):
    space.cluster({"replicas": 1, "spec": sleeper("worker")}, {"spec": sleeper("scheduler")})
    space.group("careful", {"replicas": 1, "spec": sleeper("worker"), "fallback": "Never"})
    oldest = until("a Deployment", space.deployments)
    space.wait_for("daskclusters", "c", "Ready", False, "SchedulerUnreachable")
    space.wait_until_quiet(1)  # creation times are whole seconds
    space.scale(3)
    until("3 running", lambda: [each["status"]["phase"] for each in space.pods()] == ["Running"] * 3)
    space.scale(0, "careful")
    space.scale(1)
    until("the oldest alone", lambda: space.deployments() == oldest)

    assert all("via lifo" in message for message in space.wait_for_events("LifoFallback", 2))
    assert operator.metric("retirements_total", transport="lifo") == 2
    space.wait_for("daskworkergroups", "careful", "Draining", True, saying="does not answer")
    assert len(space.deployments("careful")) == 1
