"""Groups that cannot get pods, because no node takes them, they fail, or they wait for admission."""

import json
import re
import time

from harness.program import run
from harness.specs import MISSING_IMAGE, NOWHERE, pod, scheduler, sleeper, workers
from harness.waiting import stays, until
from tests.support.work import Gate, finish, lost

QUICK = {"scaleDownDelay": 1, "dataScaleDownDelay": 1}
GATED = {"schedulingGates": [{"name": "example.org/queue"}]}


def admit(space, gated):
    space.patch("pods", gated["metadata"]["name"], {"spec": {"schedulingGates": None}})


def test_the_preferred_group_grows_first_and_the_other_takes_what_is_beyond_its_maximum(space, gate):
    space.cluster(workers(0))
    space.group("spot", workers(0))
    space.autoscale(0, 1)
    space.autoscale(0, 2, name="spot", workerGroup="spot", priority=1)
    client = space.connect(0)
    tasks = gate.submit(client, 1)
    space.wait_for_size(1, "spot")
    space.wait_for_reason("will run on spot")
    assert space.replicas() == 0

    tasks += gate.submit(client, 100)
    space.wait_for_size(2, "spot")
    space.wait_for_size(1)


def test_work_passes_on_when_no_node_comes_and_moves_back_at_no_cost(space, gate, tmp_path):
    space.cluster(workers(0))
    space.group("spot", workers(0, pod_fields=space.on_scarce_node))
    space.autoscale(0, 1, **QUICK)
    space.autoscale(0, 4, name="spot", workerGroup="spot", priority=1, provisionTimeout=3, **QUICK)
    client = space.connect(0)
    tasks = gate.submit(client, 100)
    space.wait_for_size(4, "spot")
    (warning,) = space.wait_for_events("CapacityUnavailable")
    assert "passes to c-default" in warning
    assert "Unschedulable: 0/1 nodes are available" in warning
    space.wait_for("daskautoscalers", "spot", "ScalingLimited", True, "CapacityUnavailable")
    until("a task to start", lambda: gate.starts)
    space.wait_for_size(2, "spot")

    # From here on, a chain of tasks that never ends and never queues. Dask alone would leave it where its inputs are.
    steady = Gate(tmp_path)
    finish(gate, tasks)
    steady.open()
    start, stream = steady.task(), []

    def has_moved_back():
        if sum(not task.done() for task in stream) < 2:
            stream.append(client.submit(lambda _: time.sleep(start(0.5)), stream[-1:], pure=False))
        return not space.deployments()

    has_moved_back()
    space.provide_node()
    until("the work to move back", has_moved_back)
    finish(steady, stream)
    assert (gate.starts, steady.starts, lost(client, tasks + stream)) == (100, len(stream), 0)
    until("a start-up time", lambda: "startupSeconds" in space.status("daskworkergroups", "spot"))


def test_a_failed_pull_or_a_crash_passes_work_on_with_no_timeout(space, gate):
    failing = {
        "pull": workers(0, image=MISSING_IMAGE),
        "crash": {"replicas": 0, "spec": pod("worker", ["false", "worker", "--nthreads=1"])},
    }
    space.cluster(workers(0))
    for priority, (name, worker) in enumerate(failing.items(), 1):
        space.group(name, worker)
        space.autoscale(0, 2, name=name, workerGroup=name, priority=priority, provisionTimeout=0)
    space.autoscale(0, 1)
    finish(gate, gate.submit(space.connect(0), 1))
    warnings = " ".join(space.wait_for_events("CapacityUnavailable", 2))
    assert "ImagePullBackOff" in warnings
    assert "CrashLoopBackOff" in warnings


def test_a_group_grows_beside_a_crashing_pod_and_replaces_it(space, gate, tmp_path):
    worker = workers(1, joinTimeout="1h")
    container = worker["spec"]["containers"][0]
    # A pod's HOME is its own. The first pod's is noted, and only that pod fails.
    first_pod_fails = 'test -e "$0" || echo $HOME >"$0"; test "$(cat "$0")" != $HOME && exec "$@"'
    container["command"] = ["sh", "-c", first_pod_fails, str(tmp_path / "first")]
    space.cluster(worker)
    client = space.connect(0)
    space.wait_for("daskworkergroups", "c-default", "PodsHealthy", False, "CrashLoopBackOff")
    crashing = space.pods()[0]["metadata"]["name"]
    space.autoscale(2, 3)
    tasks = gate.submit(client, 100)
    until("two pods at work", lambda: gate.starts == 2)
    assert space.find("pods", crashing)

    space.edit(worker={"joinTimeout": 5})
    (warning,) = space.wait_for_events("FailingPodReplaced")
    assert re.search(f"{crashing} on node sandbox.*CrashLoopBackOff.*exit code 1", warning)
    until("three pods at work", lambda: gate.starts == 3)
    assert not any(task.done() for task in tasks)


def test_a_gated_pod_is_said_to_wait_for_admission_and_is_timed_only_from_then(space):
    space.cluster(workers(1, pod_fields=GATED | NOWHERE, pendingTimeout=3), scheduler(pod_fields=GATED))
    space.group("rolling", workers(1))
    cluster = {"spec": {"scheduler": scheduler(pod_fields=NOWHERE), "worker": workers(0)}}
    space.create("DaskJob", "job", {"job": {"spec": sleeper("job") | GATED}, "cluster": cluster, "backoffLimit": 0})
    waiting = (False, "SchedulingGated", "waiting for admission, held by the scheduling gate example.org/queue")
    space.wait_for("daskclusters", "c", "Ready", *waiting)
    space.wait_for("daskworkergroups", "c-default", "WorkersReady", *waiting)
    space.wait_for("daskjobs", "job", "Ready", *waiting)
    (held,) = space.pods()
    name = held["metadata"]["name"]

    admit(space, *space.scheduler_pods())
    space.wait_for("daskclusters", "c", "Ready", True)
    shown = run("status", "c", "-o", "json", f"--kubeconfig={space.sandbox.kubeconfig}", "-n", space.name)
    (view,) = json.loads(shown.stdout)["clusters"][0]["groups"][0]["pods"]
    assert (view["name"], view["state"], view["reason"].split(":")[0]) == (name, "Pending", "SchedulingGated")
    stays("the gated pod", lambda: space.find("pods", name), seconds=3)

    admit(space, held)
    stays("the admitted pod", lambda: space.find("pods", name), seconds=1.5)
    assert name in space.wait_for_events("PendingTimeout")[0]

    space.wait_for("daskworkergroups", "rolling", "WorkersReady", True)
    space.patch("daskworkergroups", "rolling", {"spec": {"worker": {"spec": GATED}}})
    space.edit(scheduler=scheduler(env={"EDITED": "1"}, pod_fields=GATED))
    space.wait_for("daskworkergroups", "rolling", "UpToDate", False, "RollingOut", "waiting for admission")
    space.wait_for("daskclusters", "c", "UpToDate", False, "SchedulerUpdatePending", "waiting for admission")
    assert space.status("daskjobs", "job")["jobStatus"] != "Failed"
    assert space.events("SchedulingGated") == []
