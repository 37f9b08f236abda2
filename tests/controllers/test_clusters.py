"""A cluster's children: made, healed, labelled and edited."""

from harness.specs import env_of, unplaced_scheduler, unplaced_workers, workers
from harness.waiting import until


def test_a_cluster_becomes_ready_and_then_costs_no_request_even_across_a_restart(space, operator):
    space.cluster(workers(1))
    space.autoscale(1, 2)
    assert space.connect(1).submit(abs, -1).result() == 1
    space.wait_for("daskclusters", "c", "WorkersReady", True)
    space.wait_for_reason("the minimum is")
    assert space.status()["phase"] == "Running"
    assert space.status()["observedGeneration"] == space.get("daskclusters", "c")["metadata"]["generation"]
    space.wait_until_quiet()

    before = len(space.requests())
    operator.restart()
    operator.wait_until_ready()
    space.wait_until_quiet()
    assert [each["requestURI"] for each in space.requests()[before:] if each["verb"] != "list"] == []


def test_clusters_made_at_once_are_running_without_waiting_for_pods(space):
    for number in range(12):
        space.cluster(unplaced_workers(1), unplaced_scheduler(), name=f"c{number}")
    until(
        "all Running",
        lambda: all(each.get("status", {}).get("phase") == "Running" for each in space.list("daskclusters")),
    )
    assert "didn't match" in space.wait_for("daskclusters", "c0", "Ready", False, "Unschedulable")
    until("24 Deployments", lambda: len(space.list("deployments")) == 24)


def test_a_load_balancer_is_pending_until_it_has_an_ip_or_a_host_name(space):
    for name, ingress in {"a": {"ip": "192.0.2.1"}, "b": {"hostname": "lb.example.org"}}.items():
        space.cluster(workers(0), unplaced_scheduler(service={"type": "LoadBalancer"}), name=name)
        space.wait_for("daskclusters", name, "Ready", False, "Unschedulable")
        assert space.status(name=name)["phase"] == "Pending"
        space.patch("services", f"{name}-scheduler/status", {"status": {"loadBalancer": {"ingress": [ingress]}}})
        until("Running", lambda name=name: space.status(name=name)["phase"] == "Running")


def test_deleted_children_come_back_and_go_with_their_cluster(space):
    space.cluster(unplaced_workers(1), unplaced_scheduler())
    space.autoscale(1, 1)
    (worker,) = until("a worker", space.deployments)
    space.delete("deployments", worker)
    until("another worker", lambda: len(space.deployments() - {worker}) == 1)
    for plural, name in (
        ("deployments", "c-scheduler"),
        ("services", "c-scheduler"),
        ("daskworkergroups", "c-default"),
    ):
        uid = space.get(plural, name)["metadata"]["uid"]
        space.delete(plural, name)
        until(f"{plural} back", lambda: uid not in str(space.find(plural, name) or uid))  # noqa: B023

    assert "finalizers" not in space.get("daskclusters", "c")["metadata"]
    space.delete("daskclusters", "c")
    kinds = ("deployments", "services", "daskworkergroups", "daskautoscalers")
    until("everything gone", lambda: not any(map(space.list, kinds)))


def test_a_lookalike_deployment_is_neither_counted_nor_deleted(space):
    labels = {"dask.org/cluster-name": "c", "dask.org/workergroup-name": "c-default", "dask.org/component": "worker"}
    template = {"metadata": {"labels": labels | {"own": "yes"}}, "spec": unplaced_workers(1)["spec"]}
    spec = {"selector": {"matchLabels": {"own": "yes"}}, "template": template}
    space.post("deployments", {"metadata": {"name": "lookalike", "labels": labels}, "spec": spec})
    space.cluster(unplaced_workers(1))
    space.wait_for_size(2)
    space.scale(0)
    until("only the lookalike", lambda: space.deployments() == {"lookalike"})


def test_the_clusters_count_is_copied_only_when_it_changes(space):
    space.cluster(unplaced_workers(1), unplaced_scheduler())
    space.wait_for_size(1)
    space.kubectl("scale", "daskworkers/c-default", "--replicas=3")
    space.edit(worker={"pendingTimeout": "5m"})
    until("the edit", lambda: "pendingTimeout" in space.get("daskworkergroups", "c-default")["spec"]["worker"])
    assert space.replicas() == 3
    space.kubectl("scale", "dsk/c", "--replicas=4")
    space.wait_for_size(4)


def test_labels_and_annotations_reach_live_pods_and_restart_nothing(space):
    bookkeeping = {"argocd.argoproj.io/tracking-id": "x"}
    metadata = {"labels": {"team": "a", "old": "yes"}, "annotations": bookkeeping}
    space.cluster(unplaced_workers(1), unplaced_scheduler(), metadata=metadata)
    pods = until("both pods", lambda: len(space.names("pods")) == 2 and space.names("pods"))
    change = {"labels": {"team": "b", "old": None}, "annotations": {"note": "hello"}}
    space.patch("daskclusters", "c", {"metadata": change})

    def children():
        return [each["metadata"] for plural in ("pods", "deployments", "services") for each in space.list(plural)]

    until("the new label", lambda: all(each["labels"].get("team") == "b" for each in children()))
    for child in children():
        assert child["annotations"]["note"] == "hello"
        assert "old" not in child["labels"]
        assert child["annotations"].keys().isdisjoint(bookkeeping)
    assert space.names("pods") == pods
    assert len(space.list("replicasets")) == 2


def test_a_service_edit_applies_in_place_and_keeps_node_ports(space):
    ports = [{"name": "tcp-comm", "port": 8786}]
    space.cluster(workers(0), unplaced_scheduler(service={"type": "NodePort", "ports": ports}))
    before = until("the Service", lambda: space.find("services", "c-scheduler"))
    space.edit(scheduler={"service": {"ports": [*ports, {"name": "http-dashboard", "port": 80}]}})
    until("two ports", lambda: len(space.get("services", "c-scheduler")["spec"]["ports"]) == 2)
    after = space.get("services", "c-scheduler")
    assert after["metadata"]["uid"] == before["metadata"]["uid"]
    assert after["spec"]["ports"][0] == before["spec"]["ports"][0]
    assert after["spec"]["ports"][1]["targetPort"] == 8787

    space.edit(scheduler={"service": {"type": "ClusterIP"}})
    until("ClusterIP", lambda: space.get("services", "c-scheduler")["spec"]["type"] == "ClusterIP")


def test_manifests_work_as_people_write_them(space):
    careless = workers(1, env={"COUNT": 3, "DEBUG": True}, pod_fields={"restartPolicy": "Never"})
    service = {"selector": {"app": "wrong"}, "ports": [{"port": 9000, "targetPort": 8786}, {"port": 8787}]}
    scheduler = {"spec": {"containers": [{"name": "main", "image": "dask", "args": ["dask", "scheduler"]}]}}
    space.cluster(careless, scheduler | {"service": service})
    space.connect(1)
    env = env_of(space.pods()[0])
    assert (env["COUNT"], env["DEBUG"]) == ("3", "true")
    assert env["DASK_SCHEDULER_ADDRESS"] == f"tcp://c-scheduler.{space.name}.svc:9000"


def test_workers_are_made_in_batches_when_paced(space, operator, start_operator):
    operator.kill()
    start_operator("--worker-batch-size=2", "--worker-batch-delay=1h")
    space.cluster(unplaced_workers(5), unplaced_scheduler())
    space.wait_for("daskworkergroups", "c-default", "PodsHealthy", False)
    space.wait_until_quiet(1)
    assert len(space.deployments()) == 2
