"""Which pods a cluster's NetworkPolicies select, and which rules are refused."""

import re

import msgspec
import pytest

from dask_autoscaler.kube.objects import Untyped
from dask_autoscaler.settings import InvalidSetting
from dask_operator.controllers.cluster.network import Network, plan_network
from dask_operator.manifests.scheduler import trial_pod
from dask_operator.resources.cluster import Cluster
from dask_operator.resources.job import Job
from dask_operator.resources.workergroup import WorkerGroup
from tests.support.network import admits, in_namespace

POD = {"containers": [{"name": "dask", "image": "dask:1"}]}
ON_HOST = POD | {"hostNetwork": True}
METADATA = {"name": "c", "namespace": "n"}


def spec(scheduler=POD, worker=POD, **policy):
    return {"scheduler": {"spec": scheduler}, "worker": {"spec": worker}, "networkPolicy": policy}


def cluster(**parts):
    return msgspec.convert({"metadata": METADATA, "spec": spec(**parts)}, Cluster)


def policy_on(*components):
    selector = {"matchExpressions": [{"key": "dask.org/component", "operator": "In", "values": components}]}
    theirs = {"podSelector": selector, "policyTypes": ["Ingress"]}
    return msgspec.convert({"metadata": {"name": "theirs"}, "spec": theirs}, Untyped)


def is_open(plan, component, port=8786, namespace="other"):
    labels = {"dask.org/cluster-name": "c", "dask.org/component": component}
    return admits(plan.policies.values(), {"metadata": METADATA | {"labels": labels}, "spec": POD}, port, namespace)


def test_the_trial_pod_is_closed_and_a_users_pod_with_the_clusters_label_is_left_alone():
    plan = plan_network(Network(cluster()))
    assert not admits(plan.policies.values(), trial_pod(cluster()), 8786, "other")
    assert is_open(plan, "notebook")


def test_a_scheduler_that_is_someone_elses_to_close_is_not_opened_even_for_a_host_port():
    exposed = {"containers": [POD["containers"][0] | {"ports": [{"containerPort": 8786, "hostPort": 9000}]}]}
    alone = plan_network(Network(cluster(scheduler=exposed)))
    assert alone.condition.reason == "Exposed"
    assert (is_open(alone, "scheduler"), is_open(alone, "scheduler", 8787)) == (True, False)

    beside = plan_network(Network(cluster(scheduler=exposed), policies_of_others=[policy_on("scheduler")]))
    (ours,) = beside.policies.values()
    assert ours["spec"]["podSelector"]["matchExpressions"][0]["values"] == ["worker"]
    assert plan_network(Network(cluster(), policies_of_others=[policy_on("scheduler", "worker")])).policies == {}


def test_a_cluster_is_not_cut_off_from_its_own_pods_on_the_host_network():
    group = msgspec.convert(
        {"metadata": {"name": "g"}, "spec": {"cluster": "c", "worker": {"spec": ON_HOST}}}, WorkerGroup
    )
    job = msgspec.convert({"metadata": METADATA, "spec": {"job": {"spec": ON_HOST}, "cluster": {"spec": spec()}}}, Job)
    networks = {
        "the scheduler": Network(cluster(scheduler=ON_HOST)),
        "group c-default": Network(cluster(worker=ON_HOST)),
        "group g": Network(cluster(), groups=[group]),
        "the runner": Network(cluster(), job=job),
    }
    for culprit, network in networks.items():
        plan = plan_network(network)
        assert (plan.policies, plan.condition.reason) == ({}, "HostNetwork")
        assert culprit in plan.condition.message
    asked = plan_network(Network(cluster(worker=ON_HOST, enabled=True)))
    assert (is_open(asked, "scheduler"), asked.condition.reason) == (False, "HostNetwork")


def peer(**fields):
    return {"from": [fields]}


def port(**fields):
    return {"from": [in_namespace("hub")], "ports": [fields]}


def requirement(**fields):
    return peer(namespaceSelector={"matchExpressions": [{"key": "a", **fields}]})


@pytest.mark.parametrize(
    ("rule", "complaint"),
    [
        ({"from": []}, "from: give a peer"),
        (peer(), "from[0]: give either"),
        (peer(podSelector={}, ipBlock={"cidr": "10.0.0.0/8"}), "from[0]: give either"),
        (peer(ipBlock={"cidr": "10.0.0.1/8"}), "from[0].ipBlock.cidr: 10.0.0.1/8 has host bits set"),
        (peer(ipBlock={"cidr": "10.0.0.0/8", "except": ["::/64"]}), "from[0].ipBlock.except: ::/64 is not a part"),
        (peer(namespaceSelector={"matchLabels": {"a": "hub-*"}}), "from[0].namespaceSelector.matchLabels: 'hub-*'"),
        (peer(podSelector={"matchLabels": {"a b": ""}}), "from[0].podSelector.matchLabels: 'a b' is not"),
        (requirement(operator="in", values=["b"]), "from[0].namespaceSelector.matchExpressions[0].operator"),
        (requirement(operator="In"), "from[0].namespaceSelector.matchExpressions[0].values"),
        (port(port="8786"), "ports[0].port: '8786' is not a port: write a number without quotes"),
        (port(port=0), "ports[0].port: 0 is out of range"),
        (port(port="tcp-comm", endPort=9000), "ports[0].endPort"),
        (port(port=80, protocol="tcp"), "ports[0].protocol"),
    ],
)
def test_a_bad_rule_is_refused_by_its_path(rule, complaint):
    with pytest.raises(InvalidSetting, match=re.escape(f"spec.networkPolicy.ingress[0].{complaint}")):
        cluster(ingress=[rule]).check()
