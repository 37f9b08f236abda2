"""What a node's taints, labels and conditions say of its end."""

import msgspec
import pytest

from dask_autoscaler.kube.objects import instant
from dask_autoscaler.nodes import Node
from tests.support.values import pod


@pytest.mark.parametrize(
    ("taint", "labels", "is_going", "is_interrupted"),
    [
        ("karpenter.sh/disrupted", {"karpenter.sh/capacity-type": "on-demand"}, True, False),
        ("karpenter.sh/disruption", {"karpenter.sh/capacity-type": "reserved"}, True, False),
        ("karpenter.sh/disrupted", {}, True, False),
        ("karpenter.sh/disrupted", {"karpenter.sh/capacity-type": "spot"}, True, True),
        ("karpenter.sh/disrupted", {"kubernetes.azure.com/scalesetpriority": "spot"}, True, True),
        ("aws-node-termination-handler/scheduled-maintenance", {}, True, True),
        ("node.kubernetes.io/unschedulable", {"karpenter.sh/capacity-type": "spot"}, False, False),
    ],
)
def test_karpenters_taint_is_an_interruption_only_on_a_spot_node(taint, labels, is_going, is_interrupted):
    node = msgspec.convert({"metadata": {"labels": labels}, "spec": {"taints": [{"key": taint}]}}, Node)
    assert (node.state.is_going, node.state.is_interrupted) == (is_going, is_interrupted)


def node_with(*conditions, **metadata):
    return msgspec.convert({"metadata": metadata, "status": {"conditions": conditions}}, Node)


@pytest.mark.parametrize(
    ("status", "message", "is_notice"),
    [("True", "Preempt Scheduled", True), ("True", "Freeze Scheduled", False), ("False", "Preempt Scheduled", False)],
)
def test_aks_gives_notice_by_a_condition_that_it_also_sets_for_a_freeze(status, message, is_notice):
    state = node_with({"type": "VMEventScheduled", "status": status, "message": message}).state
    assert (state.is_going, state.is_interrupted) == (is_notice, is_notice)


def test_a_change_that_says_nothing_of_the_pods_leaves_a_node_as_it_was():
    ready = {"type": "Ready", "status": "True", "lastHeartbeatTime": "2026-01-01T00:00:00Z"}
    busy = node_with(ready, {"type": "DiskPressure", "status": "True"}, labels={"zone": "a"}, annotations={"a": "b"})
    assert busy == node_with()
    assert not busy.state.is_preemptible


@pytest.mark.parametrize(
    ("status", "scheduled_at", "is_down"),
    [("Unknown", 9, True), ("False", 9, True), ("True", 9, False), ("Unknown", 11, False)],
)
def test_a_node_goes_down_only_under_the_pods_that_were_on_it(status, scheduled_at, is_down):
    node = node_with({"type": "Ready", "status": status, "lastTransitionTime": instant(10)})
    assert node.state.went_down_under(pod("a", metadata={"creationTimestamp": instant(scheduled_at)})) == is_down
