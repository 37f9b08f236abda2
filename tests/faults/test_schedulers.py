"""One tenant's scheduler misbehaves."""

import os

import psutil
import pytest

from harness.specs import proxied_scheduler, unplaced_workers, workers
from harness.waiting import until
from tests.support.work import lost, make_results

ERRORS = {
    "reset": "unreachable",
    "garbage": "bad_reply",
    "wrong-shape": "bad_reply",
    "gigabyte": "bad_reply",
    "hang": "slow",
}


@pytest.fixture
def mode(space, tmp_path):
    """Cluster c, whose scheduler the operator reaches only through a proxy that obeys this file."""
    path = tmp_path / "mode"
    space.cluster(workers(2, "c-scheduler:8785"), proxied_scheduler(path))
    return path


def test_it_harms_no_other_cluster_and_loses_nothing_of_its_own(space, operator, mode):
    space.cluster(unplaced_workers(0), name="other")
    space.autoscale(0, 9, name="other", cluster="other", minimumWhileConnected=1)
    client = space.connect(2, address="tcp://{}:8785")
    results = make_results(client)
    space.connect(0, "other")
    # Only the scheduler's reply that a client is connected keeps these two pods.
    space.autoscale(0, 2, minimumWhileConnected=2, scaleDownDelay=0, dataScaleDownDelay=0)

    for size, (fault, kind) in enumerate(ERRORS.items(), start=2):
        space.wait_for("daskclusters", "c", "Ready", True)
        before = operator.metric("scheduler_errors_total", cluster="c", kind=kind)
        mode.write_text(fault)
        space.patch("daskautoscalers", "other", {"spec": {"minimumWhileConnected": size}})
        space.wait_for_size(size, "other-default")
        until(kind, lambda: operator.metric("scheduler_errors_total", cluster="c", kind=kind) > before)  # noqa: B023
        space.wait_for_reason("the size is kept while the scheduler does not answer")
        assert space.replicas() == len(space.deployments()) == 2
        mode.write_text("")

    mode.write_text("absurd-target")
    space.patch("daskautoscalers", "c", {"spec": {"maximum": 3}})
    assert space.wait_for_reason("the maximum is 3")["desiredReplicas"] == 3
    assert lost(client, results) == 0
    assert operator.metric("scheduler_errors_total", cluster="other", kind="slow") == 0


def test_it_restarts_in_the_middle_of_a_drain(space, operator, gate):
    space.cluster(workers(2))
    client = space.connect(2)
    tasks, before = gate.occupy(client), space.deployments()
    space.scale(1)
    space.wait_for("daskworkergroups", "c-default", "Draining", True, "Draining", "running 1 task")
    psutil.Process(client.run_on_scheduler(os.getpid)).kill()
    client.close()
    gate.open()

    until("one of the two", lambda: len(space.deployments()) == 1)
    assert space.connect(1).submit(abs, -len(tasks)).result(timeout=90) == 2
    assert space.deployments() < before
    assert space.events("LifoFallback") == []
