"""The chart, installed by Helm into a real API server."""

import json

import pytest
import yaml

from harness.specs import CHART, pod, unplaced_scheduler, unplaced_workers
from harness.waiting import until
from tests.support import chart
from tests.support.network import in_namespace

MONITORS = {"operator": "serviceMonitor", "scheduler": "serviceMonitor", "worker": "podMonitor"}


def exercise(space):
    """Something of each kind, to its end."""
    cluster = {"spec": {"worker": unplaced_workers(1), "scheduler": unplaced_scheduler()}}
    space.create("DaskCluster", "c", cluster["spec"])
    space.autoscale(2, 2)
    space.create("DaskJob", "j", {"job": {"spec": pod("job", ["true"])}, "cluster": cluster})
    space.wait_for_size(2)
    space.wait_for("daskjobs", "j", "Complete", True)
    space.wait_for_events("ScaledUp")
    assert [each["requestURI"] for each in space.requests() if each["responseStatus"]["code"] == 403] == []


def test_helm_installs_a_working_operator_with_roles_only_under_the_restricted_level(space):
    home = f"{space.name}-system"
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    space.call("POST", "/api/v1/namespaces", {"metadata": {"name": home, "labels": labels}})
    where = (f"--namespace={home}", f"--kubeconfig={space.sandbox.kubeconfig}")
    space.callback(space.sandbox.kubectl, "delete", "deployments", "--all", f"--namespace={home}")
    values = {"watchNamespaces": [space.name], "logging": {"format": "json"}}
    installed = chart.helm("install", "roles", CHART, "--wait", *where, values=values)
    assert installed.returncode == 0, installed.stderr
    assert "NOTES" in installed.stdout

    exercise(space)
    assert space.sandbox.kubectl("get", "clusterroles", "-l", "app.kubernetes.io/instance=roles") == ""
    (log,) = (space.sandbox.directory / "pods" / home).glob("*/operator.log")
    assert {json.loads(line)["level"] for line in log.read_text().splitlines()} <= {"info", "warning"}


def test_cluster_wide_it_meets_no_refusal(shared_operator, space):
    exercise(space)


def test_the_usual_roles_take_in_the_dask_resources(space):
    def may(role, verb):
        attributes = {"namespace": space.name, "verb": verb, "group": "kubernetes.dask.org", "resource": "daskjobs"}
        review = {"spec": {"user": role, "resourceAttributes": attributes}}
        return space.call("POST", "/apis/authorization.k8s.io/v1/subjectaccessreviews", review)["status"]["allowed"]

    for role in ("view", "edit", "admin"):
        space.kubectl("create", "rolebinding", role, f"--clusterrole={role}", f"--user={role}")
    until("the roles", lambda: may("view", "list") and may("edit", "create") and may("admin", "delete"))
    assert not may("view", "create")


def test_no_secret_can_be_read_by_default():
    rules = [rule for each in chart.render() for rule in each.get("rules", ())]
    assert rules
    assert not any({"secrets", "*"} & set(rule["resources"]) for rule in rules)


def test_the_optional_parts_are_off_until_asked_for():
    optional = {"ServiceMonitor", "PodMonitor", "PrometheusRule", "ConfigMap", "PodDisruptionBudget"}
    metrics = {part: {kind: {"enabled": True}} for part, kind in MONITORS.items()}
    metrics |= {"alerts": {"enabled": True}, "dashboard": {"enabled": True}}
    assert optional.isdisjoint(each["kind"] for each in chart.render())
    assert optional <= {each["kind"] for each in chart.render(metrics=metrics, replicas=2)}


def operator_arguments(**values):
    (deployment,) = (each for each in chart.render(**values) if each["kind"] == "Deployment")
    return deployment["spec"]["template"]["spec"]["containers"][0]["args"]


@pytest.mark.parametrize("value", [True, None, False])
def test_quota_sharing_pins_and_budgets_are_on_until_turned_off(value):
    arguments = operator_arguments(quotaSharing=value, pinPods=value, disruptionBudgets=value, networkPolicy=None)
    off = ["--no-quota-sharing", "--no-pin-pods", "--no-disruption-budgets"] if value is False else []
    assert [each for each in arguments if each.startswith(("--no-", "--cluster-ingress"))] == off


def test_naming_the_scrapers_shuts_out_whatever_else_is_labelled_as_prometheus():
    scrapers, metrics = [in_namespace("monitoring")], {"worker": {"podMonitor": {"enabled": True}}}
    name, _, rules = operator_arguments(networkPolicy={"scrapers": scrapers}, metrics=metrics)[-1].partition("=")
    assert (name, json.loads(rules)) == (
        "--cluster-ingress",
        [{"from": scrapers, "ports": [{"port": "http-dashboard"}]}],
    )


MISSPELT_PEER = {"networkPolicy": {"ingress": [{"from": [{"namespaceSelector": {"matchLabel": {"a": "b"}}}]}]}}


WRONG_PRICES = [{"usage": {"prices": prices}} for prices in ({"gpu": 1}, {"cpu": "0,04"}, {"cpu": -1})]


@pytest.mark.parametrize(
    "values",
    [{"replica": 2}, {"replicas": "two"}, {"logging": {"format": "xml"}}, MISSPELT_PEER, *WRONG_PRICES],
    ids=str,
)
def test_a_wrong_value_is_refused_by_name(values):
    done = chart.helm("template", CHART, "--kube-version=1.34.0", values=values)
    assert done.returncode
    assert next(iter(values)) in done.stderr


ON_OPENSHIFT = "--api-versions=security.openshift.io/v1"


def security_contexts(directory, *flags, **values):
    done = chart.helm("template", directory, "--kube-version=1.34.0", *flags, values=values)
    (deployment,) = (each for each in yaml.safe_load_all(done.stdout) if each and each["kind"] == "Deployment")
    spec = deployment["spec"]["template"]["spec"]
    return spec["securityContext"] | spec["containers"][0]["securityContext"]


@pytest.mark.parametrize("name", ["dask-autoscaler", "dask-adapt"])
def test_openshift_chooses_the_user_and_elsewhere_even_an_image_that_names_none_runs_as_non_root(name):
    on_openshift, elsewhere = (security_contexts(CHART.with_name(name), *flags) for flags in ([ON_OPENSHIFT], []))
    assert on_openshift["runAsNonRoot"]
    assert on_openshift.keys().isdisjoint({"runAsUser", "runAsGroup", "fsGroup"})
    assert elsewhere == on_openshift | {"runAsUser": 65532, "runAsGroup": 65532}


def test_a_user_can_still_be_chosen_on_openshift():
    assert security_contexts(CHART, ON_OPENSHIFT, podSecurityContext={"runAsUser": 1000})["runAsUser"] == 1000
