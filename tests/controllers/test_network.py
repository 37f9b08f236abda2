"""A cluster is closed to other namespaces. No pod needs to run for that, so none does."""

import json
import time
from datetime import datetime

import pytest

from harness.space import Refused
from harness.specs import NOWHERE, sleeper, unplaced_scheduler, unplaced_workers
from harness.waiting import until
from tests.support import chart
from tests.support.network import admits, in_namespace, selecting

ISOLATED = ("daskclusters", "c", "NetworkIsolated")


def pod_of(space, labels):
    return until(f"a pod with {labels}", lambda: space.list("pods", labels))[0]


def head(space):
    return pod_of(space, "dask.org/component=scheduler")


def worker(space, group="c-default"):
    return pod_of(space, f"dask.org/workergroup-name={group}")


def reaches(space, pod, port, namespace, labels=None):
    return admits(space.list("networkpolicies"), pod, port, namespace, labels)


def test_with_the_charts_flags_it_admits_its_namespace_the_operator_and_the_peers_and_stays_so(
    space, operator, start_operator
):
    values = {
        "networkPolicy": {"ingress": [{"from": [in_namespace("hub")]}]},
        "metrics": {"scheduler": {"serviceMonitor": {"enabled": True}}},
    }
    (deployment,) = (each for each in chart.render("system", **values) if each["kind"] == "Deployment")
    template = deployment["spec"]["template"]
    flags = [each for each in template["spec"]["containers"][0]["args"] if each.startswith(("--operator", "--cluster"))]
    operator.kill()
    start_operator(*flags, home="system")

    scheduler = unplaced_scheduler()
    del scheduler["spec"]["containers"][0]["ports"]  # so that only the Service has their names
    dashboard = {"from": [in_namespace("ingress")], "ports": [{"port": "http-dashboard"}]}
    space.cluster(unplaced_workers(1), scheduler, networkPolicy={"ingress": [dashboard]})
    space.group("extra", unplaced_workers(1))
    space.wait_for(*ISOLATED, True, "Closed")
    scheduler_pod, policies = head(space), space.list("networkpolicies")
    doors = [(scheduler_pod, 8786), (scheduler_pod, 8787), (worker(space), 40000), (worker(space, "extra"), 40000)]

    def open_to(namespace, labels=None):
        return [admits(policies, pod, port, namespace, labels) for pod, port in doors]

    own_labels, prometheus = template["metadata"]["labels"], {"app.kubernetes.io/name": "prometheus"}
    assert open_to(space.name) == open_to("hub") == open_to("system", own_labels) == [True] * 4
    assert open_to("system") == open_to("other", own_labels | scheduler_pod["metadata"]["labels"]) == [False] * 4
    assert open_to("ingress") == open_to("monitoring", prometheus) == [False, True, False, False]
    created = [each["objectRef"]["resource"] for each in space.requests() if each["verb"] == "create"]
    assert created.index("networkpolicies") < created.index("deployments")

    def is_restored():
        return (space.find("networkpolicies", "c-isolation") or {}).get("spec") == policies[0]["spec"]

    space.patch("networkpolicies", "c-isolation", {"metadata": {"labels": None}, "spec": {"ingress": [{}]}})
    until("the edit to be undone", is_restored)
    space.delete("networkpolicies", "c-isolation")
    until("the policy to be back", is_restored)

    space.edit(networkPolicy={"ingress": [{"from": [{"ipBlock": {"cidr": "10.0.0.1"}}]}]})
    space.wait_for("daskclusters", "c", "Accepted", False, "InvalidSpec", "networkPolicy.ingress[0].from[0].ipBlock")
    assert is_restored()
    with pytest.raises(Refused, match="matchLabel"):
        space.edit(networkPolicy={"ingress": [{"from": [{"namespaceSelector": {"matchLabel": {"a": "b"}}}]}]})
    space.edit(networkPolicy={"enabled": False, "ingress": None})
    space.wait_for(*ISOLATED, False, "Disabled")
    assert space.list("networkpolicies") == []


def test_it_never_opens_what_another_policy_has_closed_and_closes_the_rest(space):
    def theirs(name, selector, kind="Ingress", **rules):
        spec = {"podSelector": {"matchLabels": selector}, "policyTypes": [kind], **rules}
        space.post("networkpolicies", {"metadata": {"name": name}, "spec": spec})

    def policies_on(*pods):
        policies = space.list("networkpolicies")
        return [len(selecting(policies, space.get("pods", each["metadata"]["name"]))) for each in pods]

    theirs("deny-all", {})
    theirs("egress", {}, "Egress")
    space.cluster(unplaced_workers(2), unplaced_scheduler())
    space.group("extra", unplaced_workers(1, metadata={"labels": {"tier": "secret"}}))
    space.wait_for(*ISOLATED, "Unknown", "OtherPolicy", "deny-all")
    assert space.names("networkpolicies") == {"deny-all", "egress"}

    space.delete("networkpolicies", "deny-all")
    space.wait_for(*ISOLATED, True)
    space.wait_for_size(2)
    pods = head(space), *space.pods(), worker(space, "extra")
    theirs("secret", {"tier": "secret"})
    space.wait_for(*ISOLATED, "Unknown", "OtherPolicy", "some of the cluster's pods is left to NetworkPolicy secret")
    assert policies_on(*pods) == [1, 1, 1, 1]
    space.patch("pods", pods[1]["metadata"]["name"], {"metadata": {"labels": {"tier": "secret"}}})
    until("one policy on each pod", lambda: policies_on(*pods) == [1, 1, 1, 1])

    space.edit(networkPolicy={"ingress": [{"from": []}]})
    space.wait_for("daskclusters", "c", "Accepted", False)
    theirs("head", {"dask.org/component": "scheduler"})
    space.wait_for(*ISOLATED, "Unknown", "OtherPolicy", "head")
    assert policies_on(*pods) == [1, 1, 1, 1]
    assert not reaches(space, pods[2], 40000, "other")

    ours = datetime.fromisoformat(space.get("networkpolicies", "c-isolation")["metadata"]["creationTimestamp"])
    until("a later second, since creation times have no fractions", lambda: time.time() > ours.timestamp() + 1)
    theirs("hub", {}, ingress=[{"from": [in_namespace("hub")]}])
    space.delete("networkpolicies", "head")
    until("the scheduler to be ours again", lambda: reaches(space, pods[0], 8786, space.name))
    assert [reaches(space, pods[0], 8786, namespace) for namespace in ("hub", "other")] == [True, False]
    space.delete("daskclusters", "c")
    until("ours to go", lambda: space.names("networkpolicies") == {"egress", "secret", "hub"})


def test_only_the_ports_that_a_service_exposes_are_open_and_only_on_the_scheduler(space):
    def open_ports():
        return [port for port in (8786, 8787) if reaches(space, head(space), port, "other")]

    service = {"type": "LoadBalancer", "ports": [{"name": "tcp-comm", "port": 443}]}
    space.cluster(unplaced_workers(1), unplaced_scheduler(service=service))
    space.wait_for(*ISOLATED, False, "Exposed", "Service c-scheduler (LoadBalancer)")
    assert (open_ports(), reaches(space, worker(space), 8786, "other")) == ([8786], False)

    own = {"type": "NodePort", "selector": {"dask.org/component": "scheduler"}}
    own["ports"] = [{"port": 80, "targetPort": "http-dashboard"}]
    space.post("services", {"metadata": {"name": "dashboard"}, "spec": own})
    space.edit(scheduler={"service": {"type": "ClusterIP"}})
    until("only the dashboard", lambda: open_ports() == [8787])
    space.delete("services", "dashboard")
    space.wait_for(*ISOLATED, True)
    assert open_ports() == []


def test_a_cluster_that_was_running_is_closed_only_when_asked_and_then_for_good(space, operator):
    def recreate(plural):
        space.delete(plural, "c-scheduler")
        until(f"the {plural} to be back", lambda: space.find(plural, "c-scheduler"))

    # An earlier operator left the same children, without the mark.
    space.cluster(unplaced_workers(0), unplaced_scheduler(), networkPolicy={"enabled": False})
    space.wait_for(*ISOLATED, False, "Disabled")
    operator.kill()
    unmarked = {"metadata": {"annotations": {"autoscaler.dask.org/closed-by-default": None}}}
    for plural in ("deployments", "services"):
        space.patch(plural, "c-scheduler", unmarked)
    space.edit(networkPolicy=None, suspend=True)
    space.cluster(unplaced_workers(0), unplaced_scheduler(), name="new")
    operator.start()
    space.wait_for(*ISOLATED, False, "AlreadyRunning", "set spec.networkPolicy.enabled to true")
    space.wait_for("daskclusters", "new", "NetworkIsolated", True)
    recreate("deployments")
    recreate("services")
    space.edit(suspend=False)
    space.wait_for("daskclusters", "c", "Ready", False, "Unschedulable")
    assert space.names("networkpolicies") == {"new-isolation"}

    space.edit(networkPolicy={"enabled": True})
    space.wait_for(*ISOLATED, True)
    operator.kill()
    space.edit(networkPolicy=None)
    for name in space.names("networkpolicies"):
        space.delete("networkpolicies", name)
    operator.start()
    until("both policies", lambda: space.names("networkpolicies") == {"c-isolation", "new-isolation"})


def test_a_refused_policy_or_budget_is_reported_and_retried_and_stops_nothing(space):
    kinds = ("networkpolicies.networking.k8s.io", "poddisruptionbudgets.policy")
    space.post("resourcequotas", {"metadata": {"name": "q"}, "spec": {"hard": {f"count/{k}": "0" for k in kinds}}})
    until("the quota", lambda: len(space.status("resourcequotas", "q").get("used", ())) == 2)
    start_job(space)
    space.wait_for(*ISOLATED, False, "PolicyNotWritten", "exceeded quota")
    assert "exceeded quota" in space.wait_for_events("BudgetNotWritten")[0]
    space.wait_for("daskjobs", "c", "Accepted", True)
    space.wait_for_size(1)
    space.delete("resourcequotas", "q")
    space.wait_for(*ISOLATED, True)
    until("the budget", lambda: space.list("poddisruptionbudgets"))
    runner = space.get("pods", "c-runner")["metadata"]
    assert reaches(space, head(space), 8786, runner["namespace"], runner["labels"])


def test_an_operator_whose_role_predates_policies_and_budgets_says_so_and_works(space, operator, start_operator):
    operator.kill()
    token = chart.grant(space.sandbox, space.name, watchNamespaces=[space.name])
    left_out = {"networkpolicies", "poddisruptionbudgets"}
    rules = [rule for rule in space.get("roles", chart.RELEASE)["rules"] if left_out.isdisjoint(rule["resources"])]
    space.kubectl("patch", "role", chart.RELEASE, "--type=merge", f"--patch={json.dumps({'rules': rules})}")
    limited = start_operator(token=token)
    start_job(space)
    space.wait_for(*ISOLATED, False, "PolicyNotWritten", "no permission to manage networkpolicies")
    assert "no permission to manage poddisruptionbudgets" in space.wait_for_events("BudgetNotWritten")[0]
    space.wait_for_events("PolicyNotWritten")
    space.wait_for_size(1)
    assert f"networkpolicies in {space.name}, so clusters are open" in limited.log


def start_job(space):
    cluster = {"spec": {"worker": unplaced_workers(1), "scheduler": unplaced_scheduler()}}
    space.create("DaskJob", "c", {"job": {"spec": sleeper("job") | NOWHERE}, "cluster": cluster})
