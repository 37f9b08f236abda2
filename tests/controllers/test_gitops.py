"""What GitOps tools and kubectl do to a cluster costs no work."""

import json

import pytest

from harness.program import Service
from harness.specs import unplaced_scheduler, unplaced_workers, workers
from harness.waiting import stays, until
from tests.support.work import lost, make_results


def apply(space, kind, name, spec, *flags, **metadata):
    manifest = {
        "apiVersion": "kubernetes.dask.org/v1",
        "kind": kind,
        "metadata": {"name": name, **metadata},
        "spec": spec,
    }
    space.kubectl("apply", "-f", "-", *flags, stdin=json.dumps(manifest))


@pytest.mark.parametrize("sidecar", [False, True])
def test_a_manifest_applied_again_drains_nothing_but_scaling_and_a_changed_count_do(space, tmp_path, sidecar):
    def apply_group(replicas, *flags):
        apply(space, "DaskWorkerGroup", "g", {"cluster": "c", "worker": unplaced_workers(replicas)}, *flags)

    space.cluster(workers(0))
    client = space.connect(0)
    apply_group(0)
    if sidecar:
        where = (f"--scheduler={space.scheduler_ip()}", f"--kubeconfig={space.sandbox.kubeconfig}", f"-n{space.name}")
        space.enter_context(Service(tmp_path / "adapt.log", "adapt", "--target=daskworkers/g", *where))
    else:
        space.autoscale(0, 5, workerGroup="g")
    client.set_metadata("dask-autoscaler", {"pods": 3, "group": "g"})
    space.wait_for_size(3, "g")
    space.wait_until_quiet(1)
    before = space.deployments("g")
    for flags in ((), ("--server-side", "--force-conflicts", "--field-manager=git")):
        apply_group(0, *flags)
        until("the count to come back", lambda: space.replicas("g") == 3)
    space.wait_for_events("ReplicasIgnored")
    assert space.deployments("g") == before

    space.kubectl("scale", "daskworkergroup/g", "--replicas=2")
    until("a pod to go", lambda: len(before & space.deployments("g")) == 2)
    space.wait_for_size(3, "g")
    before = space.deployments("g")
    apply_group(1)
    until("two pods to go", lambda: len(before & space.deployments("g")) == 1)


def test_what_argo_cd_manages_has_no_owner_and_still_goes_with_its_cluster(space):
    tracked = {"annotations": {"argocd.argoproj.io/tracking-id": "app:kubernetes.dask.org/DaskAutoscaler:n/c"}}
    space.cluster(unplaced_workers(0), unplaced_scheduler())
    group = {"cluster": "c", "worker": unplaced_workers(1)}
    apply(space, "DaskWorkerGroup", "g", group, "--field-manager=argocd-controller")
    apply(space, "DaskAutoscaler", "c", {"cluster": "c", "minimum": 1}, **tracked)
    space.wait_for_size(1, "g")
    space.wait_for("daskautoscalers", "c", "Accepted", True)
    assert not any(
        space.get(*each)["metadata"].get("ownerReferences")
        for each in (("daskworkergroups", "g"), ("daskautoscalers", "c"))
    )
    space.delete("daskclusters", "c")
    until("all to go", lambda: not any(map(space.list, ("daskworkergroups", "daskautoscalers", "deployments"))))


def test_foreground_deletion_says_that_it_skips_the_grace_period(space):
    space.cluster(unplaced_workers(1), unplaced_scheduler(), shutdownGracePeriod="1h")
    until("the finalizer", lambda: space.get("daskclusters", "c")["metadata"].get("finalizers"))
    space.kubectl("delete", "daskcluster/c", "--cascade=foreground", "--wait=false")
    assert "PrunePropagationPolicy=background" in space.wait_for_events("ShutdownGraceSkipped")[0]


def test_a_cluster_and_a_group_that_are_made_again_adopt_their_orphans(space):
    def make():
        space.cluster(workers(1), shutdownGracePeriod="1h")
        space.group("g", unplaced_workers(1))

    make()
    client = space.connect(1)
    apply(space, "DaskAutoscaler", "c", {"cluster": "c", "minimum": 1}, labels={"argocd.argoproj.io/instance": "app"})
    space.wait_for("daskautoscalers", "c", "Accepted", True)
    results, pods = make_results(client), space.names("pods")
    space.kubectl("delete", "daskworkergroup/g", "daskcluster/c", "--cascade=orphan")
    make()
    space.wait_for("daskclusters", "c", "Ready", True)
    children = ("deployments", "services", "daskworkergroups")
    until(
        "owners", lambda: all(each["metadata"].get("ownerReferences") for kind in children for each in space.list(kind))
    )
    assert (space.names("pods"), space.names("daskautoscalers"), lost(client, results)) == (pods, {"c"}, 0)


def test_restarted_at_rolls_the_workers_through_the_drain(space):
    space.cluster(workers(1))
    client = space.connect(1)
    results, before = make_results(client), space.deployments()
    space.edit(worker={"restartedAt": "2030-01-01T00:00:00Z"})
    until("new workers only", lambda: not before & space.deployments())
    assert lost(client, results) == 0


def test_a_suspension_waits_for_tasks_leaves_no_pod_and_keeps_the_size(space, gate):
    space.cluster(workers(1), shutdownGracePeriod="1h")
    space.group("g", unplaced_workers(2))
    client = space.connect(1)
    tasks = gate.occupy(client)
    space.edit(suspend=True)
    space.wait_for("daskclusters", "c", "Suspended", False, "WaitingForTasks")
    stays("the worker", lambda: len(space.deployments()) == 1, seconds=1)
    gate.open()
    until("no pod", lambda: not space.list("pods"))
    assert gate.starts == len(tasks)
    space.wait_for("daskclusters", "c", "Ready", False, "Suspended")
    space.edit(suspend=False)
    space.connect(1)
    space.wait_for_size(2, "g")
    assert space.events("SchedulerLost") == []


def test_an_idle_cluster_can_be_suspended_in_place_of_being_deleted(space):
    space.cluster(unplaced_workers(1), idleTimeout=1, idleAction="Suspend")
    space.wait_for("daskclusters", "c", "Suspended", True)
    until("no pod", lambda: not space.list("pods"))


def test_scaling_a_cluster_takes_effect_whatever_sized_its_group_and_its_manifest_stays_its_own(space):
    def scale():
        return space.get("daskclusters", "c/scale")["spec"].get("replicas", 0)

    spec = {"worker": unplaced_workers(1), "scheduler": unplaced_scheduler()}
    apply(space, "DaskCluster", "c", spec, "--server-side")
    space.wait_for_size(1)
    space.scale(3)
    until("the true count", lambda: space.kubectl("get", "daskcluster/c", "--no-headers").split()[1] == "3")
    apply(space, "DaskCluster", "c", spec, "--server-side")
    assert scale() == space.replicas() == 3
    for replicas in (1, 2):
        space.kubectl("scale", "daskcluster/c", f"--replicas={replicas}")
        until("the group's count", lambda replicas=replicas: space.replicas() == replicas)
    until("the cluster's own count", lambda: space.get("daskclusters", "c")["spec"]["worker"]["replicas"] == 2)


def test_a_replica_set_that_a_quota_refused_is_made_to_try_again_when_that_changes(space):
    def retried():
        return [
            each["metadata"]["annotations"].get("autoscaler.dask.org/retried")
            for each in space.list("replicasets", "dask.org/component=worker")
        ]

    space.post("resourcequotas", {"metadata": {"name": "q"}, "spec": {"hard": {"pods": "0"}}})
    until("the quota", lambda: space.status("resourcequotas", "q").get("used"))
    space.cluster(unplaced_workers(1), unplaced_scheduler())
    space.wait_for("daskworkergroups", "c-default", "PodsHealthy", False, "QuotaExceeded")
    before = retried()
    space.patch("resourcequotas", "q", {"spec": {"hard": {"services": "9"}}})
    until("a change to the ReplicaSet", lambda: retried() != before)
