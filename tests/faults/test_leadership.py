"""Of two replicas, only one writes."""

import signal

import pytest

from harness.specs import unplaced_scheduler, unplaced_workers
from tests.support.api_proxy import fail
from tests.support.chart import RELEASE


@pytest.fixture
def replicas(space, start_operator, proxy):
    first = start_operator(f"--leader-lease={RELEASE}", server=proxy.url)
    first.wait_for_log("leading as")
    second = start_operator(f"--leader-lease={RELEASE}")
    second.wait_until_ready()
    space.cluster(unplaced_workers(1), unplaced_scheduler())
    space.wait_for_size(1)
    assert "leading as" not in second.log
    yield first, second
    space.call("DELETE", f"/apis/coordination.k8s.io/v1/namespaces/default/leases/{RELEASE}")


def test_a_leader_that_is_stopped_hands_over(space, replicas):
    first, second = replicas
    first.process.send_signal(signal.SIGTERM)
    assert first.process.wait(60) == 0
    space.scale(2)
    space.wait_for_size(2)
    assert "leading as" in second.log


def test_a_leader_that_cannot_renew_stops_writing_before_the_other_starts(space, proxy, replicas):
    first, second = replicas
    writes = []

    def fault_for(request):
        if "/leases" in request.path:
            return fail(500)
        writes.extend([request.path] * request.is_write)
        return None

    proxy.fault_for = fault_for
    second.wait_for_log("leading as")
    assert "lost the leader lease" in first.log
    writes.clear()
    space.scale(3)
    space.wait_for_size(3)
    assert writes == []
