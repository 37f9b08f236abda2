"""The objects that guard a cluster's pods: its NetworkPolicies, and the PodDisruptionBudgets of pods that have work."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from dask_autoscaler.kube.objects import Json, Key, Object, Pod, Untyped
from dask_autoscaler.kube.resources import DISRUPTION_BUDGETS, NETWORK_POLICIES, PODS, Resource, reference_to
from dask_autoscaler.kube.workloads import GROUP_LABEL
from dask_operator.manifests.metadata import (
    CLUSTER_LABEL,
    COMPONENT_LABEL,
    WORKER_LABEL,
    child_metadata,
    identity,
    inherit,
)
from dask_operator.resources.cluster import CLUSTERS, Cluster
from dask_operator.resources.common import ChildMetadata, as_json
from dask_operator.resources.network import IngressRule, Port

# The ends of the names. They differ from the names that people give to policies and budgets of their own.
ALL_PODS, SCHEDULER_PORTS = "-isolation", "-scheduler-ports"
BUSY_SCHEDULER, BUSY_RUNNER = "-scheduler-busy", "-runner-busy"


@dataclass(frozen=True)
class GuardKind:
    """A kind of object that selects pods, and that others write too."""

    resource: Resource[Untyped]
    # The value of the label `dask.org/component` on ours.
    component: str
    owner_kind: str
    suffixes: tuple[str, ...]

    def parent_of(self, guard: Object) -> Key | None:
        """The cluster or job that we wrote it for. None for someone else's.

        Its label or its owner is enough, since an orphan has no owner and a label can be removed by hand.
        """
        has_our_owner = guard.controller is not None and guard.controller.kind == self.owner_kind
        if not (has_our_owner or guard.metadata.labels.get(COMPONENT_LABEL) == self.component):
            return None
        suffix = next(filter(guard.name.endswith, self.suffixes), None)
        return Key(guard.namespace, guard.name.removesuffix(suffix)) if suffix else None

    def metadata(self, parent: Object) -> ChildMetadata:
        return inherit(parent.metadata, own=identity(parent.name, self.component))


POLICIES = GuardKind(NETWORK_POLICIES, "network-policy", CLUSTERS.kind, (ALL_PODS, SCHEDULER_PORTS))
BUDGETS = GuardKind(DISRUPTION_BUDGETS, "disruption-budget", PODS.kind, (BUSY_SCHEDULER, BUSY_RUNNER))


def disruption_budget(parent: Object, suffix: str, pod: Pod, *, even_if_unready: bool = False) -> Json:
    """The pod owns its budget. So even with no operator, the budget goes with it and never holds its successor."""
    # Blocking the owner's deletion would need a permission on pods' finalizers.
    owner = reference_to(PODS, pod) | {"blockOwnerDeletion": False}
    return {
        "metadata": child_metadata(parent.name + suffix, parent, owner, BUDGETS.metadata(parent), {}),
        "spec": {
            # `maxUnavailable` and percentages need a controller that can be scaled, which a runner lacks.
            "minAvailable": 1,
            "selector": {"matchLabels": identity(parent.name, pod.metadata.labels.get(COMPONENT_LABEL, ""))},
            "unhealthyPodEvictionPolicy": "IfHealthyBudget" if even_if_unready else "AlwaysAllow",
        },
    }


def pods_selector(
    cluster: str, components: Iterable[str], but_groups: Iterable[str], but_workers: Iterable[str]
) -> Json:
    requirements = (
        (COMPONENT_LABEL, "In", sorted(components)),
        (GROUP_LABEL, "NotIn", sorted(but_groups)),
        (WORKER_LABEL, "NotIn", sorted(but_workers)),
    )
    expressions = [{"key": key, "operator": test, "values": values} for key, test, values in requirements if values]
    return {"matchLabels": {CLUSTER_LABEL: cluster}, "matchExpressions": expressions}


def network_policy(cluster: Cluster, suffix: str, selector: Json, rules: Sequence[IngressRule]) -> Json:
    """The spec is written as the API server stores it, so that a difference means an edit."""
    owner = reference_to(CLUSTERS, cluster)
    return {
        "metadata": child_metadata(cluster.name + suffix, cluster, owner, POLICIES.metadata(cluster), {}),
        "spec": {"podSelector": selector, "policyTypes": ["Ingress"], "ingress": [_rule(rule) for rule in rules]},
    }


def _rule(rule: IngressRule) -> Json:
    parts = {"from": as_json(rule.peers), "ports": [_port(port) for port in rule.ports]}
    return {name: part for name, part in parts.items() if part}


def _port(port: Port) -> Json:
    return {"protocol": port.protocol, **as_json(port)}
