"""Limits, labels, delays and manifests, with no server."""

import math
import re

import msgspec
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as some
from traitlets.config import Config

from dask_operator.gateway.limits import Amount, OverLimit, admit, grant
from dask_operator.gateway.manifests import ClusterConfig, Manifests, autoscaler_bounds, new_record
from dask_operator.gateway.record import find_delay, user_label
from dask_operator.resources.cluster import Cluster
from harness.specs import ROOT

GB = 2**30


def record_of(**settings):
    return new_record("ada", {}, ClusterConfig(scheduler_memory=GB, worker_memory=2 * GB, **settings))


def cluster_of(**settings):
    config = ClusterConfig(**settings)
    return Manifests(gateway_instance="hub").cluster(new_record("ada", {}, config), config, [])


@given(some.lists(some.text() | some.text("u_-.a5f", max_size=70), min_size=2, max_size=2, unique=True))
def test_any_name_makes_a_label_of_its_own(names):
    first, second = map(user_label, names)
    assert first != second
    assert re.fullmatch(r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?", first)


def test_a_label_is_as_close_to_the_name_as_it_can_be():
    names = ["Ada.Lovelace-1", "ada@example.org", "a_b", "-a.", "é"]
    assert list(map(user_label, names)) == ["Ada.Lovelace-1", "ada_40example.org", "a_5fb", "u__-a_2e", "u___c3_a9"]


@given(some.lists(some.tuples(some.integers(0, 3), some.integers(0, 20)), max_size=12), some.booleans())
def test_no_order_of_requests_takes_a_user_past_a_limit(requests, larger_pods):
    own = {"cluster": {"worker": {"maxMemory": "8Gi"}}} if larger_pods else {}
    limits = {"user_max_clusters": 3, "user_max_cores": 2.2, "user_max_memory": 21 * GB}
    allowance, clusters = record_of(worker_cores=0.1, scheduler_cores=0.3, dask_autoscaler=own, **limits).allowance, {}
    for name, wanted in requests:
        others = [reserved for other, reserved in clusters.items() if other != name]
        try:
            if name not in clusters:
                admit(allowance, others)
        except OverLimit:
            continue
        granted = grant(allowance, wanted, others)
        clusters[name] = granted.reserved
        assert bool(granted.why_lowered) == (granted.workers < wanted)
        assert granted.reserved.memory >= GB + max(granted.workers * 2 * GB, granted.worker_memory or 0)
        assert (granted.worker_memory is not None) == (larger_pods and granted.workers > 0)
        assert len(clusters) <= 3
        assert sum(each.millicores for each in clusters.values()) <= 2200
        assert sum(each.memory for each in clusters.values()) <= 21 * GB


def test_tenths_of_a_core_add_up_and_the_tighter_limit_is_named():
    allowance = record_of(worker_cores=0.1, scheduler_cores=0.1, user_max_cores=0.7, user_max_memory=20 * GB).allowance
    assert grant(allowance, 6, []).why_lowered == ""
    assert "limit of 21.5 GB" in grant(allowance, 6, [Amount(100, 14 * GB)]).why_lowered


def test_larger_pods_and_further_groups_stay_within_the_limits_for_a_cluster():
    own = {"cluster": {"worker": {"maxMemory": "64Gi"}}, "groups": {"other": {}}}
    record = record_of(cluster_max_memory=9 * GB, worker_memory_limit=4 * GB, dask_autoscaler=own)
    record = msgspec.structs.replace(record, minimum=1, maximum=record.max_workers)
    shared = {"maximum": 4, "clusterMaximum": 4, "clusterMemory": 16 * GB}
    assert autoscaler_bounds("c", record, grant(record.allowance, 4, [])) == {
        "c": shared | {"minimum": 1},
        "c-other": shared,
    }


def test_pods_need_nothing_of_gateway_and_keep_what_a_site_adds():
    extra = {"readinessProbe": {"periodSeconds": 1}, "livenessProbe": {"tcpSocket": {"port": 8786}}}
    scheduler = cluster_of(scheduler_extra_container_config=extra)["spec"]["scheduler"]
    (container,) = scheduler["spec"]["containers"]
    assert "gateway" not in " ".join(container["args"])
    assert [key for key in container if key.endswith("Probe")] == ["livenessProbe"]
    assert scheduler["metadata"]["labels"]["app.kubernetes.io/name"] == "dask-gateway"


@pytest.mark.parametrize(
    ("reason", "message", "patience"),
    [
        ("SchedulerStarting", "", 600),
        ("SchedulerUnreachable", "connection refused", 600),
        ("SchedulerUnreachable", "the operator cannot read Secret {secret}: add it", 30),
        ("FailedCreate", "violates PodSecurity", 30),
        ("SchedulingGated", "", math.inf),
    ],
)
def test_only_a_wait_for_a_node_or_for_admission_has_no_end(reason, message, patience):
    cluster = cluster_of()
    message = message.format(secret=cluster["spec"]["scheduler"]["tls"]["secretName"])
    status = {"conditions": [{"type": "Ready", "status": "False", "reason": reason, "message": message}]}
    assert find_delay(msgspec.convert(cluster | {"status": status}, Cluster), 600, 30).patience == patience


def test_the_example_values_give_the_routes_that_the_charts_controller_would():
    values, c = yaml.safe_load((ROOT / "examples/gateway/values.yaml").read_text()), Config()
    c.KubeBackend.gateway_instance, c.KubeBackend.api_url = "hub", "http://api-hub.prod:8000/api"
    (code,) = values["gateway"]["extraConfig"].values()
    exec(code, {"c": c, "get_property": {"gateway.prefix": "/services/dask-gateway/"}.get})
    web, tcp = Manifests(config=c, gateway_instance="hub").routes({"metadata": {"name": "c", "namespace": "n"}})
    (route,) = web["spec"]["routes"]
    assert route["match"] == "PathPrefix(`/services/dask-gateway/clusters/n.c/`)"
    assert route["middlewares"] == [{"name": "clusters-prefix-hub", "namespace": "prod"}]
    assert (route["services"][0]["name"], tcp["spec"]["entryPoints"]) == ("c-scheduler", ["web"])
