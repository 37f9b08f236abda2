"""The child objects that are built from a spec, and the preStop hook in them."""

import ast
import os
import socket

import dask
import distributed  # noqa: F401 (it loads Dask's default settings)
import msgspec
import pytest

from dask_autoscaler.sizing.shape import Shape, shape_from_spec
from dask_operator.manifests.job import runner_pod
from dask_operator.manifests.metadata import adoption_stamp
from dask_operator.manifests.prestop import USUAL_GRACE_PERIOD
from dask_operator.manifests.scheduler import (
    scheduler_address,
    scheduler_deployment,
    scheduler_ports,
    scheduler_service,
)
from dask_operator.manifests.workers import WorkerTemplate, default_group
from dask_operator.resources.cluster import Cluster
from dask_operator.resources.job import Job
from dask_operator.resources.workergroup import WorkerGroup
from dask_sandbox.processes import running
from harness.program import COMMAND
from harness.specs import ROUTES, env_of, scheduler, sleeper, workers
from harness.waiting import stays
from tests.support.values import pod_spec


def cluster(worker=None, scheduling=None, **metadata):
    spec = {"worker": worker or workers(1), "scheduler": scheduling or scheduler()}
    return msgspec.convert({"metadata": {"name": "c", "namespace": "n", "uid": "u", **metadata}, "spec": spec}, Cluster)


def worker_deployment(of):
    group = msgspec.convert(default_group(of), WorkerGroup)
    return WorkerTemplate(of, group, scheduler_address(of.key, of.spec.scheduler), 600).deployment("0123456789")


def lifecycle_of(worker, scheduling=None):
    return worker_deployment(cluster(worker, scheduling))["spec"]["template"]["spec"]["containers"][0].get("lifecycle")


def test_a_worker_has_the_names_labels_and_variables_of_dask_kubernetes():
    made = worker_deployment(cluster(labels={"team": "a", "helm.sh/chart": "x"}))
    assert made["metadata"]["name"] == "c-default-worker-0123456789"
    ours = {"dask.org/cluster-name": "c", "dask.org/workergroup-name": "c-default", "dask.org/component": "worker"}
    ours["dask.org/worker-id"] = "0123456789"
    assert made["spec"]["selector"]["matchLabels"] == ours
    assert made["spec"]["template"]["metadata"]["labels"] == ours | {"team": "a", "sidecar.istio.io/inject": "false"}
    assert list(env_of(made).items())[-2:] == [
        ("DASK_WORKER_NAME", "c-default-worker-0123456789"),
        ("DASK_SCHEDULER_ADDRESS", "tcp://c-scheduler.n.svc:8786"),
    ]


def test_the_users_own_variables_and_labels_win():
    worker = workers(1, env={"DASK_WORKER_NAME": "mine"}, metadata={"labels": {"sidecar.istio.io/inject": "true"}})
    made = worker_deployment(cluster(worker))
    assert env_of(made)["DASK_WORKER_NAME"] == "mine"
    assert made["spec"]["template"]["metadata"]["labels"]["sidecar.istio.io/inject"] == "true"


def test_the_hand_over_hook_can_be_turned_off_and_never_replaces_a_users_hook():
    assert "preStop" in lifecycle_of(workers(1))
    assert lifecycle_of(workers(1, handOverOnEviction=False)) is None
    worker, own = workers(1), {"preStop": {"httpGet": {"port": 80}}}
    worker["spec"]["containers"][0]["lifecycle"] = own
    assert lifecycle_of(worker) == own


def test_the_hook_waits_while_the_worker_is_connected_even_if_new_connections_time_out(tmp_path):
    """The address of a deleted Service drops packets. So does a listener whose queue is full."""
    with socket.create_server(("127.0.0.1", 0), backlog=0) as listener:
        host, port = listener.getsockname()
        command = lifecycle_of(workers(1), scheduler(f"--port={port}"))["preStop"]["exec"]["command"]
        env = {"DASK_SCHEDULER_ADDRESS": f"tcp://{host}:{port}", "PATH": f"{os.path.dirname(COMMAND)}:{os.defpath}"}
        with socket.create_connection((host, port)) as worker, running(command, tmp_path / "log", env) as hook:
            stays("the hook", lambda: hook.poll() is None, seconds=3)
            worker.close()
            assert hook.wait(USUAL_GRACE_PERIOD) == 0
    assert (tmp_path / "log").read_text() == ""


def test_the_http_api_is_off_unless_asked_for_and_keeps_the_other_routes():
    def routes(**settings):
        return env_of(scheduler_deployment(cluster(scheduling=scheduler(**settings)))).get(ROUTES)

    api = "distributed.http.scheduler.api"
    assert routes() is None
    assert ast.literal_eval(routes(httpApi=True)) == [*dask.config.get("distributed.scheduler.http.routes"), api]
    assert ast.literal_eval(routes(httpApi=True, env={ROUTES: '["mine"]'})) == ["mine", api]


@pytest.mark.parametrize(
    ("flags", "ports"),
    [
        ((), (8786, 8787, "")),
        (("--port=9000", "--dashboard-address", ":9001", "--dashboard-prefix", "dask/"), (9000, 9001, "/dask")),
        (("--host", "tcp://[::]:9000", "--dashboard-address", "[::]:9001"), (9000, 9001, "")),
    ],
)
def test_the_schedulers_ports_come_from_its_command(flags, ports):
    found = scheduler_ports(pod_spec("dask", "scheduler", *flags), {})
    assert (found.comm, found.dashboard, found.http_prefix) == ports


def test_a_service_always_has_a_port_for_dasks_protocol():
    made = scheduler_service(cluster(scheduling=scheduler(service={"ports": [{"port": 80, "targetPort": 8787}]})))
    assert [(port["name"], port["port"]) for port in made["spec"]["ports"]] == [
        ("http-dashboard", 80),
        ("tcp-comm", 8786),
    ]


def test_a_worker_gets_time_for_its_drain_unless_the_user_set_a_grace_period_and_a_failed_probe_gets_no_more():
    def periods(**pod_fields):
        worker = workers(1, pod_fields=pod_fields)
        worker["spec"]["containers"][0]["livenessProbe"] = {"tcpSocket": {"port": 1}}
        made = worker_deployment(cluster(worker))["spec"]["template"]["spec"]
        probe = made["containers"][0]["livenessProbe"]
        return made["terminationGracePeriodSeconds"], probe.get("terminationGracePeriodSeconds")

    assert periods() == (630, 30)
    assert periods(terminationGracePeriodSeconds=5) == (5, None)


def test_a_runner_keeps_node_autoscalers_away_unless_the_user_says_otherwise():
    runner = {"metadata": {"annotations": {"karpenter.sh/do-not-disrupt": "false"}}, "spec": sleeper("job")}
    spec = {"job": runner, "cluster": {"spec": {"worker": workers(1), "scheduler": scheduler()}}}
    annotations = runner_pod(msgspec.convert({"metadata": {"name": "j"}, "spec": spec}, Job), pinned=True)["metadata"][
        "annotations"
    ]
    assert annotations["karpenter.sh/do-not-disrupt"] == "false"
    assert annotations["cluster-autoscaler.kubernetes.io/safe-to-evict"] == "false"


@pytest.mark.parametrize(("manager", "inherited"), [("polyaxon", "polyaxon"), ("Helm", None)])
def test_a_platforms_managed_by_label_reaches_its_pods(manager, inherited):
    made = worker_deployment(cluster(labels={"app.kubernetes.io/managed-by": manager}))
    assert made["spec"]["template"]["metadata"]["labels"].get("app.kubernetes.io/managed-by") == inherited


def test_a_quantity_in_thousandths_is_the_one_that_was_written():
    stored = {"limits": {"memory": "1181116006400m", "cpu": "2000m"}}
    assert shape_from_spec(pod_spec("dask", "worker", **stored)) == Shape(threads=2, memory=1181116007)
    stamp = adoption_stamp("hash", {"limits": {"memory": "1.1Gi", "cpu": 2}}, stored)
    assert not any("ignored" in name for name in stamp["metadata"]["annotations"])
