"""Several nodes: which are emptied, which are spot, and what becomes of the pods of one that is lost."""

import os
import signal
import sys
import time

import pytest

from dask_autoscaler.kube.objects import DELETION_COST
from harness import specs
from harness.specs import scheduler, workers
from harness.waiting import stays, until
from tests.support.marks import in_soak
from tests.support.work import finish, lost, make_results, wait_for_backups, wait_for_polls


def nodes_of(pods):
    return {pod["spec"].get("nodeName") for pod in pods}


def test_a_scale_down_empties_the_node_that_no_other_cluster_keeps(space):
    shared, _, _ = (space.add_node(name, pods=2) for name in "abc")
    space.cluster(specs.unplaced_workers(0), {"spec": specs.sleeper("s") | space.on_own_nodes}, name="other")
    until("the other cluster's pod", lambda: nodes_of(space.scheduler_pods("other")) == {shared})
    space.cluster(workers(3, pod_fields=space.on_own_nodes))
    client = space.connect(3)
    (beside,) = (
        pod["status"]["podIP"]
        for pod in until("the addresses", lambda: with_addresses(space))
        if nodes_of([pod]) == {shared}
    )
    # Dask would close the worker on the shared node first, since it is the emptiest.
    results = [
        client.submit(os.urandom, 1000, workers=[each], pure=False)
        for each in client.nthreads()
        if f"/{beside}:" not in each
    ]
    until("the results", lambda: all(result.done() for result in results))
    space.scale(1)
    space.wait_for_size(1)
    assert (nodes_of(space.pods()), lost(client, results)) == ({shared}, 0)


def with_addresses(space):
    pods = space.pods()
    return all("podIP" in pod["status"] for pod in pods) and pods


def test_a_costly_result_has_a_backup_on_a_node_that_says_it_is_spot_unless_the_group_says_otherwise(space):
    space.add_node("a", labels={"cloud.google.com/gke-spot": "true"})
    space.cluster(workers(2, pod_fields=space.on_own_nodes))
    client = space.connect(2)
    result = client.submit(time.sleep, 1.05)
    wait_for_backups(client, [result])
    space.edit(worker={"preemptible": False})
    until("the backup to go", lambda: sum(map(len, client.has_what().values())) == 1)


def test_node_autoscalers_are_told_what_a_pod_holds_and_that_its_spill_volume_may_go(space):
    worker = workers(1, pod_fields={"volumes": [{"name": "scratch", "emptyDir": {}}]})
    worker["spec"]["containers"][0]["volumeMounts"] = [{"name": "scratch", "mountPath": "/tmp"}]
    space.cluster(worker)
    results = make_results(space.connect(1), size=5_000_000)
    annotations = until(
        "a cost", lambda: DELETION_COST in (found := space.pods()[0]["metadata"]["annotations"]) and found
    )
    assert annotations[DELETION_COST] == str(2 * 2**27)
    assert annotations["cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes"] == "scratch"
    del results


@pytest.mark.parametrize("ending", [signal.SIGKILL, in_soak(signal.SIGSTOP)], ids=["dropped by Dask", "kept by Dask"])
def test_a_worker_goes_on_while_its_node_only_looks_lost_and_is_replaced_once_it_has_stopped_too(space, gate, ending):
    first, second = space.add_node("a"), space.add_node("b")
    space.cluster(workers(1, pod_fields=space.on_own_nodes))
    client = space.connect(1)
    space.wait_for("daskclusters", "c", "WorkersReady", True)
    ((_, process),), tasks, pods = client.run(os.getpid).items(), gate.occupy(client), space.names("pods")
    space.silence_kubelet(first)
    wait_for_polls(client, 2)
    assert (space.names("pods"), gate.starts) == (pods, 1)

    os.kill(process, ending)
    until("one pod, on the other node", lambda: nodes_of(space.pods()) == {second})
    finish(gate, tasks)
    assert first in space.wait_for_events("NodeLost")[0]
    until(
        "the loss", lambda: "dropped 1 running task" in " ".join(space.events("NodeLost") + space.events("WorkerLost"))
    )
    assert space.events("WorkerDied") == []


def test_a_scheduler_is_replaced_once_it_has_gone_with_its_node_and_its_pod_blocks_no_update(space):
    first, second = space.add_node("a"), space.add_node("b")
    space.cluster(workers(1), scheduler(pod_fields=space.on_own_nodes))
    client = space.connect(1)
    until("the scheduler to be known", lambda: space.status().get("scheduler", {}).get("instance"))
    process = client.run_on_scheduler(os.getpid)
    space.silence_kubelet(first)
    wait_for_polls(client, 2)
    assert nodes_of(space.scheduler_pods()) == {first}

    client.close()
    os.kill(process, signal.SIGKILL)
    until("one scheduler, on the other node", lambda: nodes_of(space.scheduler_pods()) == {second})
    assert f"lost with its node {first}" in space.wait_for("daskclusters", "c", "SchedulerLost", True)
    assert space.connect(1).submit(abs, -1).result() == 1

    (before,) = space.scheduler_pods()
    space.edit(scheduler=scheduler(env={"EDITED": "yes"}, pod_fields=space.on_own_nodes))
    until("the update", lambda: any("EDITED" in specs.env_of(pod) for pod in space.scheduler_pods()))
    assert not space.find("pods", before["metadata"]["name"])


def test_a_scheduler_that_kubernetes_evicts_from_a_silent_node_is_told_to_stop(space, operator):
    first, _ = space.add_node("a"), space.add_node("b")
    space.cluster(workers(0), scheduler(pod_fields=space.on_own_nodes))
    client = space.connect(0)
    space.wait_for("daskclusters", "c", "Ready", True)
    space.silence_kubelet(first)
    wait_for_polls(client, 1)
    log = space.sandbox.directory / "pods" / space.name / (pod := space.scheduler_pods()[0]["metadata"]["name"])
    client.close()
    space.delete("pods", pod)
    until("the scheduler to close", lambda: "Closing scheduler" in (log / "scheduler.log").read_text())
    until("its pod to go", lambda: not space.find("pods", pod))


@pytest.mark.parametrize("backoff_limit", [None, in_soak(1)])
def test_a_job_whose_runner_has_gone_with_its_node_ends_or_is_tried_again(space, tmp_path, backoff_limit):
    first, second = space.add_node("a"), space.add_node("b")
    connected = tmp_path / "connected"
    note = f"os.symlink(str(os.getpid()), '{connected}')"
    script = f"import distributed, os, time; client = distributed.Client(); {note}; time.sleep(600)"
    runner = {"spec": specs.pod("job", [sys.executable, "-c", script]) | space.on_own_nodes}
    cluster = {"spec": {"worker": workers(0), "scheduler": scheduler()}}
    space.create("DaskJob", "j", {"job": runner, "cluster": cluster, "backoffLimit": backoff_limit})
    until("the runner to connect", connected.is_symlink)
    space.wait_for("daskjobs", "j", "Ready", True)
    space.wait_for("daskclusters", "j", "Ready", True)
    space.silence_kubelet(first)
    stays("the job", lambda: space.status("daskjobs", "j")["jobStatus"] == "Running", seconds=3)

    process = int(connected.readlink().name)
    connected.unlink()
    os.kill(process, signal.SIGKILL)
    if backoff_limit:
        until("another runner", connected.is_symlink)
        assert nodes_of([space.get("pods", "j-runner")]) == {second}
        assert first in space.wait_for_events("NodeLost")[0]
    else:
        assert first in space.wait_for("daskjobs", "j", "Failed", True, "NodeLost")
        until("no pod", lambda: not space.list("pods"))
