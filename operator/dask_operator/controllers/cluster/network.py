"""Decides which NetworkPolicies close a cluster to other namespaces, and what its condition says. No I/O is done here.

Policies only add up: a pod that several select admits whoever any of them admits. So ours would open a pod that
someone else's has closed, and it selects only the pods that no other policy does. The exception is a policy that was
written beside ours to admit someone more: without ours, that would cut the running cluster's pods off from each other.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import msgspec
from msgspec.structs import replace

from dask_autoscaler.kube.objects import Condition, Json, LabelSelector, Pod, Service, ServiceSpec, Untyped
from dask_autoscaler.kube.workloads import GROUP_LABEL
from dask_autoscaler.text import some_of
from dask_operator.controllers.shared.conditions import condition
from dask_operator.manifests.guards import ALL_PODS, SCHEDULER_PORTS, network_policy, pods_selector
from dask_operator.manifests.metadata import COMPONENT_LABEL, NO_ISTIO, WORKER_LABEL, identity, inherit
from dask_operator.manifests.scheduler import scheduler_key, scheduler_metadata, scheduler_pod_spec, scheduler_service
from dask_operator.resources.cluster import Cluster
from dask_operator.resources.job import Job
from dask_operator.resources.network import IngressRule, Peer, Port, Selector
from dask_operator.resources.workergroup import WorkerGroup, default_group_name

ISOLATED = "NetworkIsolated"
_SCHEDULER, _TRIAL, _WORKER = "scheduler", "scheduler-trial", "worker"
_OWN_NAMESPACE = IngressRule((Peer(pod_selector=Selector()),))
_TO_CLOSE = "set spec.networkPolicy.enabled to true"

Labels = Mapping[str, str]


@dataclass(frozen=True)
class Network:
    """All that the decision may know."""

    cluster: Cluster
    # False for a cluster that was running before any operator closed it.
    closed_by_default: bool = True
    job: Job | None = None
    groups: Sequence[WorkerGroup] = ()
    pods: Sequence[Pod] = ()
    # The scheduler's own Service, and any other that is reachable from outside Kubernetes.
    services: Sequence[Service] = ()
    policies_of_others: Sequence[Untyped] = ()
    # Those that the operator adds to every cluster's, starting with the one that admits itself.
    site_rules: Sequence[IngressRule] = ()
    # When our policy was created, if it exists.
    closed_since: float = math.inf


@dataclass(frozen=True)
class NetworkPlan:
    """The policies that the cluster should have, by the end of their names, and its condition once it has them."""

    condition: Condition
    policies: Mapping[str, Json] = field(default_factory=dict)


def plan_network(network: Network) -> NetworkPlan:
    cluster, settings = network.cluster, network.cluster.spec.network_policy
    if settings.enabled is False:
        return NetworkPlan(condition(ISOLATED, False, "Disabled"))
    coverage, on_host = _find_coverage(network), _on_host_network(network)
    if not coverage.components:
        return NetworkPlan(_left_to_others(coverage))
    if not (settings.enabled or network.closed_by_default):
        why = "the cluster was running before it had a NetworkPolicy, so other namespaces can run code on it"
        fix = f"list any clients from there in spec.networkPolicy.ingress, and {_TO_CLOSE}"
        return NetworkPlan(condition(ISOLATED, False, "AlreadyRunning", f"{why}: {fix}"))
    if on_host and not settings.enabled:
        why = f"a NetworkPolicy would shut out the cluster's own pods that use the host network ({some_of(on_host)})"
        fix = f"admit the nodes' addresses in spec.networkPolicy.ingress, and {_TO_CLOSE}"
        return NetworkPlan(condition(ISOLATED, False, "HostNetwork", f"{why}, so it is open to all: {fix}"))

    rules = [_OWN_NAMESPACE, *network.site_rules, *settings.ingress]
    selectors = coverage.selectors(cluster.name)
    policies = {ALL_PODS: network_policy(cluster, ALL_PODS, selectors[ALL_PODS], rules)}
    exposed: dict[str, list[Port]] = {}
    if only_scheduler := selectors.get(SCHEDULER_PORTS):
        # A rule holds for every pod that its policy selects, so those for the scheduler alone need a second policy.
        services = _scheduler_services(network)
        exposed = _exposed_ports(cluster, services)
        own_rules = [IngressRule((), tuple(ports)) for ports in exposed.values()]
        own_rules += _with_service_ports(cluster, rules, services[scheduler_key(cluster.key).name])
        if own_rules:
            policies[SCHEDULER_PORTS] = network_policy(cluster, SCHEDULER_PORTS, only_scheduler, own_rules)
    return NetworkPlan(_condition(network, coverage, exposed, on_host), policies)


def plan_selectors(network: Network, written: Mapping[str, Untyped], last: Condition) -> NetworkPlan:
    """For an invalid spec. The `written` policies keep their rules, but still leave out the pods that others select."""
    coverage, policies = _find_coverage(network), {}
    for suffix, selector in coverage.selectors(network.cluster.name).items():
        if suffix in written:
            spec = written[suffix].spec | {"podSelector": selector}
            policies[suffix] = network_policy(network.cluster, suffix, selector, ()) | {"spec": spec}
    return NetworkPlan(_left_to_others(coverage) if coverage.others and written else last, policies)


@dataclass
class _Coverage:
    """The pods that are ours to close, and the policies that select the rest."""

    components: set[str] = field(default_factory=set)
    but_groups: set[str] = field(default_factory=set)
    but_workers: set[str] = field(default_factory=set)
    others: set[str] = field(default_factory=set)

    def selectors(self, cluster: str) -> dict[str, Json]:
        """For each policy that has a pod left to select."""
        selectors = {}
        if self.components:
            selectors[ALL_PODS] = pods_selector(cluster, self.components, self.but_groups, self.but_workers)
        if _SCHEDULER in self.components:
            selectors[SCHEDULER_PORTS] = {"matchLabels": identity(cluster, _SCHEDULER)}
        return selectors


def _find_coverage(network: Network) -> _Coverage:
    """Looks at the labels that new pods will get, and at those that pods have: a webhook or a person may add some."""
    selectors = {
        policy.name: msgspec.convert(policy.spec.get("podSelector", {}), LabelSelector)
        for policy in network.policies_of_others
        if "Ingress" in policy.spec.get("policyTypes", ())
        and not (policy.spec.get("ingress") and policy.created > network.closed_since)
    }
    if not selectors:
        return _Coverage({_SCHEDULER, _TRIAL, _WORKER})
    coverage = _Coverage()

    def is_taken(labels: Labels) -> bool:
        names = {name for name, selector in selectors.items() if selector.matches(labels)}
        coverage.others |= names
        return bool(names)

    by_component: dict[str, list[Labels]] = defaultdict(list)
    by_group: dict[str, list[Labels]] = defaultdict(list)
    for labels in (pod.metadata.labels for pod in network.pods if not pod.finished):
        by_component[labels.get(COMPONENT_LABEL, "")].append(labels)
        if labels.get(COMPONENT_LABEL) == _WORKER and GROUP_LABEL in labels:
            by_group[labels[GROUP_LABEL]].append(labels)

    for component in (_SCHEDULER, _TRIAL):
        template = scheduler_metadata(network.cluster).labels | {COMPONENT_LABEL: component}
        is_needed = component == _SCHEDULER or _SCHEDULER in coverage.components or by_component[component]
        if is_needed and not any(map(is_taken, (template, *by_component[component]))):
            coverage.components.add(component)

    templates = _worker_labels(network)
    for group in templates.keys() | by_group.keys():
        taken = [labels.get(WORKER_LABEL) for labels in by_group[group] if is_taken(labels)]
        # If all of a group's pods are selected, the next will be too. And an adopted pod has no ID to be left out by.
        is_whole_group = taken and (len(taken) == len(by_group[group]) or None in taken)
        if is_whole_group or (group in templates and is_taken(templates[group])):
            coverage.but_groups.add(group)
        else:
            coverage.components.add(_WORKER)
            coverage.but_workers.update(filter(None, taken))
    return coverage


def _worker_labels(network: Network) -> dict[str, Labels]:
    """By group. The default group is among them even before it exists."""
    cluster = network.cluster
    sources = {default_group_name(cluster.name): inherit(cluster.spec.worker.metadata, own={})}
    sources |= {group.name: inherit(group.metadata, group.spec.worker.metadata, own={}) for group in network.groups}
    return {
        name: inherit(NO_ISTIO, cluster.metadata, source, own=identity(cluster.name, _WORKER, name)).labels
        | {WORKER_LABEL: "new"}
        for name, source in sources.items()
    }


def _on_host_network(network: Network) -> list[str]:
    """Such a pod connects from its node's address, which no pod selector matches."""
    cluster = network.cluster
    specs = [("the scheduler", cluster.spec.scheduler.spec)]
    specs += [(f"group {default_group_name(cluster.name)}", cluster.spec.worker.spec)]
    specs += [(f"group {group.name}", group.spec.worker.spec) for group in network.groups]
    specs += [("the runner", network.job.spec.job.spec)] if network.job else []
    wanted = {name for name, spec in specs if spec.get("hostNetwork")}
    # The old pods of a rollout still need to be admitted.
    old = (pod.name for pod in network.pods if pod.spec.host_network and not pod.finished)
    return sorted(wanted or old)


def _scheduler_services(network: Network) -> dict[str, ServiceSpec]:
    """By name. The scheduler's own is among them even before it exists."""
    cluster = network.cluster
    pods = (pod.metadata.labels for pod in network.pods if pod.metadata.labels.get(COMPONENT_LABEL) == _SCHEDULER)
    label_sets, own = [scheduler_metadata(cluster).labels, *pods], scheduler_key(cluster.key).name
    services = {
        service.name: service.spec
        for service in sorted(network.services, key=lambda service: service.name)
        if service.spec.selector and any(service.spec.selector.items() <= labels.items() for labels in label_sets)
    }
    if own not in services:
        services[own] = msgspec.convert(scheduler_service(cluster)["spec"], ServiceSpec)
    return services


def _exposed_ports(cluster: Cluster, services: Mapping[str, ServiceSpec]) -> dict[str, list[Port]]:
    """The scheduler's ports that the user has opened to the outside, by what opens them.

    They must admit everyone, since such traffic often arrives from a node's or a proxy's address, not its sender's.
    """
    exposed = {
        f"Service {name} ({'externalIPs' if spec.type == 'ClusterIP' else spec.type})": [
            Port(port.target_port, protocol=port.protocol) for port in spec.ports
        ]
        for name, spec in services.items()
        if spec.is_exposed
    }
    declared = (port for container in cluster.spec.scheduler.spec["containers"] for port in container.get("ports", ()))
    exposed["a hostPort"] = [
        Port(port["containerPort"], protocol=port.get("protocol", "TCP")) for port in declared if port.get("hostPort")
    ]
    return {way: ports for way, ports in exposed.items() if ports}  # a rule with no ports would open them all


def _with_service_ports(cluster: Cluster, rules: Sequence[IngressRule], service: ServiceSpec) -> list[IngressRule]:
    """Kubernetes looks a port's name up in the pod. A name that only the scheduler's Service has must work too."""
    containers = scheduler_pod_spec(cluster.spec.scheduler).containers
    in_pod = {port.name: port.container_port for container in containers for port in container.ports}
    targets: dict[object, int | str] = {
        port.name: port.target_port
        for port in service.ports
        if port.target_port not in (port.name, in_pod.get(port.name))
    }
    translated = (
        replace(
            rule, ports=tuple(replace(port, port=targets[port.port]) for port in rule.ports if port.port in targets)
        )
        for rule in rules
    )
    return [rule for rule in translated if rule.ports]


def _condition(
    network: Network, coverage: _Coverage, exposed: Mapping[str, list[Port]], on_host: list[str]
) -> Condition:
    if exposed:
        ports = list(dict.fromkeys(str(port.port) for ports in exposed.values() for port in ports))
        message = (
            f"because of {some_of(list(exposed))}, these ports of the scheduler are open to all, in any namespace too: "
            f"{some_of(ports, 10)}. Whoever reaches Dask's own port can run code, unless the scheduler requires TLS"
        )
        return condition(ISOLATED, False, "Exposed", message)
    if on_host:
        message = f"no NetworkPolicy protects the pods that use the host network ({some_of(on_host)})"
        return condition(ISOLATED, False, "HostNetwork", message)
    if coverage.others:
        return _left_to_others(coverage)
    return condition(ISOLATED, True, "Closed", f"NetworkPolicy {network.cluster.name}{ALL_PODS} lists who is admitted")


def _left_to_others(coverage: _Coverage) -> Condition:
    """Unknown, since those policies may admit anyone."""
    pods = "some of the cluster's pods" if coverage.components else "the cluster's pods"
    message = (
        f"access to {pods} is left to NetworkPolicy {some_of(sorted(coverage.others))}, because ours would add to "
        "what that admits. It must admit the cluster's own pods and the operator"
    )
    return condition(ISOLATED, None, "OtherPolicy", message)
