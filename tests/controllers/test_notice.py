"""Workers that go with no notice, on a node that is marked as going, while they start, or in a restart."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from dask_autoscaler.scheduler.snapshot import LONG_TASK
from dask_sandbox.kubelet import NODE
from harness.specs import workers
from harness.waiting import PATIENCE, stays, until
from tests.support.marks import in_soak
from tests.support.printing import printed
from tests.support.work import finish, holders, lost, make_results, wait_for_backups

GROUP = ("daskworkergroups", "c-default")


def test_with_nothing_set_scattered_data_outlives_its_worker_and_a_lack_of_backups_is_told_once(space, capfd):
    space.cluster(workers(1))
    client, lines = space.connect(1), []
    ((address, process),) = client.run(os.getpid).items()
    data = client.scatter([b"first", b"second"])
    printed(capfd, "2 results that cannot be computed again", lines)
    assert len(space.deployments()) == 1

    space.scale(2)
    wait_for_backups(client, data)
    os.kill(process, signal.SIGKILL)
    until("the worker to go", lambda: address not in client.nthreads())
    assert client.gather(data) == [b"first", b"second"]

    wait_for_backups(client, data)
    space.edit(worker={"backups": False})
    until("the backups to go", lambda: all(len(each) == 1 for each in holders(client, data).values()))


@pytest.mark.parametrize("with_its_pod", [False, True], ids=["alone", "with its pod"])
def test_a_preemptible_worker_that_vanishes_loses_nothing_that_was_scattered(space, with_its_pod):
    space.cluster(workers(2, preemptible=True))
    client = space.connect(2)
    results = [client.scatter(os.urandom(1000), workers=[each], hash=False) for each in [*client.nthreads()] * 3]
    wait_for_backups(client, results)
    address, process = next(iter(client.run(os.getpid).items()))
    (pod,) = (each for each in space.pods() if f"//{each['status']['podIP']}:" in address)
    os.kill(process, signal.SIGKILL)
    if with_its_pod:
        space.call("DELETE", space.path("pods", pod["metadata"]["name"]), gracePeriodSeconds=0)
    # Even that pod is terminating for a moment. If the operator sees it so, it reports an eviction that lost nothing.
    (report,) = until("an Event", lambda: space.events("WorkerLost") or space.events("WorkerRetired"))
    was_evicted = with_its_pod and report.endswith("(eviction)")
    assert was_evicted or "dropped 0 running tasks and 0 results; saved 3 results by copying" in report
    assert lost(client, results) == 0


def test_backups_move_to_a_steady_pod_though_the_holder_of_the_originals_is_deaf(space):
    space.cluster(workers(2, preemptible=True))
    client = space.connect(2)
    processes = client.run(os.getpid)
    deaf = next(iter(processes))
    results = [client.scatter(os.urandom(1000), workers=[deaf], hash=False) for _ in range(5)]
    wait_for_backups(client, results)
    os.kill(processes[deaf], signal.SIGSTOP)
    try:
        space.group("c-steady", workers(1))

        def are_on_the_steady_pod():
            places = holders(client, results).values()
            assert all(len(each) >= 2 for each in places)
            return all(set(each) - set(processes) for each in places)

        until("the backups to move", are_on_the_steady_pod)
    finally:
        os.kill(processes[deaf], signal.SIGKILL)
    until("the worker to go", lambda: deaf not in client.nthreads())
    assert lost(client, results) == 0


@pytest.fixture
def taint(space):
    """Taints a node that is named after the namespace. The sandbox's kubelet runs a pod that names any node."""
    node = f"/api/v1/nodes/{space.name}"
    space.call("POST", "/api/v1/nodes", {"metadata": {"name": space.name}})
    yield lambda key: space.call(
        "PATCH", node, {"spec": {"unschedulable": True, "taints": [{"key": key, "effect": "NoSchedule"}]}}
    )
    space.call("DELETE", node)


def test_a_node_that_is_marked_as_going_starts_the_copying_and_a_cordoned_one_does_not(space, taint):
    space.cluster(workers(1, pod_fields={"nodeName": space.name}))
    client = space.connect(1)
    results, (going,) = make_results(client), client.nthreads()
    space.group("c-other", workers(1, pod_fields={"nodeName": NODE}))
    client.wait_for_workers(2)

    def are_elsewhere():
        return all(set(holders) - {going} for holders in client.who_has(results).values())

    taint("node.kubernetes.io/unschedulable")
    stays("the results", lambda: not are_elsewhere(), seconds=1)
    taint("karpenter.sh/disrupted")
    until("the copies", are_elsewhere)
    assert len(client.nthreads()) == 2


@pytest.mark.soak
def test_a_worker_with_a_long_task_is_pinned_unless_its_node_will_not_wait_or_it_is_preemptible(space, gate, taint):
    def set_capacity_type(value):
        labels = {"karpenter.sh/capacity-type": value}
        space.call("PATCH", f"/api/v1/nodes/{space.name}", {"metadata": {"labels": labels}})

    def is_pinned():
        return "karpenter.sh/do-not-disrupt" in space.pods()[0]["metadata"]["annotations"]

    def toggles(lift, restore):
        lift()
        until("the pin to be lifted", lambda: not is_pinned())
        restore()
        until("the pin to return", is_pinned)

    def set_preemptible(value):
        space.patch("daskclusters", "c", {"spec": {"worker": {"preemptible": value}}})

    set_capacity_type("on-demand")
    taint("karpenter.sh/disrupted")
    space.cluster(workers(1, pod_fields={"nodeName": space.name}))
    tasks = gate.occupy(space.connect(1))
    assert not is_pinned()
    until("the pin", is_pinned, seconds=LONG_TASK + PATIENCE, every=1)
    toggles(lambda: set_capacity_type("spot"), lambda: set_capacity_type("on-demand"))
    toggles(lambda: taint("aws-node-termination-handler/spot-itn"), lambda: taint("karpenter.sh/disrupted"))
    toggles(lambda: set_preemptible(True), lambda: set_preemptible(False))
    finish(gate, tasks)
    until("the pin to go", lambda: not is_pinned())


@pytest.mark.parametrize(
    ("moment", "nanny"), [("worker", True), in_soak("worker", False), in_soak("nanny", True), in_soak("shell", True)]
)
def test_a_pod_that_is_deleted_while_it_starts_takes_no_task(space, gate, tmp_path, moment, nanny):
    """Its start is held at one moment until its preStop hook has looked for workers, and does not heed SIGTERM."""
    held, go = tmp_path / "held", tmp_path / "go"
    script = tmp_path / "hold.py"
    script.write_text(
        f"import os, time\nopen({str(held)!r}, 'w').close()\nwhile not os.path.exists({str(go)!r}): time.sleep(0.05)\n"
    )
    flags = {"worker": ("--preload", str(script)), "nanny": ("--preload-nanny", str(script)), "shell": ()}[moment]
    worker = workers(1, *flags, nanny=nanny)
    if moment == "shell":
        (container,) = worker["spec"]["containers"]
        container["args"] = ["sh", "-c", f'trap "" TERM; python {script}; exec "$@"', "sh", *container["args"]]
    space.cluster(worker)
    client = space.connect(0)
    tasks = gate.submit(client, 2)
    until("the start to be held", held.exists)
    space.wait_for("daskclusters", "c", "Ready", True)
    deleted = until("the pod's address", lambda: next((p for p in space.pods() if p["status"].get("podIP")), None))
    space.delete("pods", deleted["metadata"]["name"])
    until("the hook", lambda: len(client.get_events("dask-autoscaler-leaving")) > 2)
    go.touch()
    until("the pod to go", lambda: not space.find("pods", deleted["metadata"]["name"]))
    finish(gate, tasks)
    joins = [event["worker"] for _, event in client.get_events("all") if event.get("action") == "add-worker"]
    assert not any(f"//{deleted['status']['podIP']}:" in address for address in joins)
    assert gate.starts == 2


def test_no_pod_is_removed_as_idle_while_a_client_restarts_the_workers(space, tmp_path):
    held = tmp_path / "held"
    hold = f"import os, time\nwhile os.path.exists({str(held)!r}): time.sleep(0.05)"
    space.cluster(workers(2, "--preload", hold, nanny=True))
    client = space.connect(2)
    space.autoscale(2, 2, scaleDownDelay=0)
    space.wait_for_reason("the minimum is 2")
    held.touch()
    with ThreadPoolExecutor() as pool:
        restart = pool.submit(client.restart, timeout=PATIENCE)
        try:
            until("the workers to go", lambda: not client.nthreads())
            space.patch("daskautoscalers", "c", {"spec": {"minimum": 1}})
            space.wait_for_reason("a client is restarting the workers")
        finally:
            held.unlink()
        restart.result()
    space.wait_for_size(1)
