"""Which pods the kubelet has evicted, and why."""

import pytest

from tests.support.values import pod

LOW_ON_MEMORY = "The node was low on resource: memory. Threshold quantity: 100Mi, available: 90Mi."
SHUTDOWN = "Pod was terminated in response to imminent node shutdown."


def ended_by_kubelet(message):
    condition = {"type": "DisruptionTarget", "status": "True", "reason": "TerminationByKubelet", "message": message}
    return pod("a", phase="Succeeded", conditions=[condition])


@pytest.mark.parametrize(
    ("evicted", "cause"),
    [
        (pod("a", phase="Failed", reason="Evicted", message=LOW_ON_MEMORY), LOW_ON_MEMORY),
        (pod("a", phase="Failed", reason="Evicted"), "no reason"),
        (ended_by_kubelet(LOW_ON_MEMORY), LOW_ON_MEMORY),
        (pod("a", phase="Succeeded"), "ephemeral-storage"),
    ],
)
def test_an_eviction_has_a_cause_whatever_the_exit_code(evicted, cause):
    assert cause in evicted.eviction_by_kubelet


@pytest.mark.parametrize(
    "other",
    [
        pod("running"),
        pod("refused", phase="Failed", reason="OutOfcpu"),
        pod("deleted", phase="Succeeded", metadata={"deletionTimestamp": "2026-01-01T00:00:00Z"}),
        ended_by_kubelet(SHUTDOWN),
    ],
)
def test_a_pod_that_ended_otherwise_was_not_evicted(other):
    assert other.eviction_by_kubelet == ""
