"""What a node's taints and labels say of its end."""

import msgspec
import pytest

from dask_autoscaler.kube.resources import Node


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
    assert (node.is_going, node.is_interrupted) == (is_going, is_interrupted)
