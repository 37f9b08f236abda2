"""Reads NetworkPolicies as Kubernetes defines them, since the sandbox's network enforces none."""

import msgspec

from dask_autoscaler.kube.objects import LabelSelector
from dask_autoscaler.kube.resources import parse_selector, selector_text


def selects(selector, labels):
    return parse_selector(selector_text(msgspec.convert(selector, LabelSelector)))(labels)


def selecting(policies, pod):
    """The specs of the policies that decide who reaches this pod."""
    specs = (each["spec"] for each in policies if "Ingress" in each["spec"]["policyTypes"])
    return [spec for spec in specs if selects(spec["podSelector"], pod["metadata"]["labels"])]


def admits(policies, pod, port, namespace, labels=None):
    """Whether a pod of that namespace, with those labels, reaches a TCP port of `pod`."""
    declared = (each for container in pod["spec"]["containers"] for each in container.get("ports", ()))
    names = [each.get("name") for each in declared if each["containerPort"] == port]

    def is_peer(peer):
        own = {"matchLabels": {"kubernetes.io/metadata.name": pod["metadata"]["namespace"]}}
        is_in_namespace = selects(peer.get("namespaceSelector", own), {"kubernetes.io/metadata.name": namespace})
        return "ipBlock" not in peer and is_in_namespace and selects(peer.get("podSelector", {}), labels or {})

    def is_admitted_by(rule):
        has_port = "ports" not in rule or any(each["port"] in (port, *names) for each in rule["ports"])
        return has_port and ("from" not in rule or any(map(is_peer, rule["from"])))

    specs = selecting(policies, pod)
    return not specs or any(is_admitted_by(rule) for spec in specs for rule in spec.get("ingress", ()))


def in_namespace(name):
    return {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": name}}}
