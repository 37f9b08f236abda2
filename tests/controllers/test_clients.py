"""What someone sees and can do who has only a Dask client."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from distributed import Client

from harness.program import Service
from harness.specs import MISSING_IMAGE, workers
from harness.waiting import PATIENCE, stays, until
from tests.support.marks import in_soak
from tests.support.printing import printed


def wait_for_autoscaler(client):
    def is_known():
        groups = client.get_metadata("dask-autoscaler-status", {"groups": []})["groups"]
        return any(group["desired"] is not None for group in groups)

    until("the probe to know of the autoscaler", is_known)


def test_a_scatter_on_a_fixed_cluster_says_that_no_pod_is_coming_or_waits_for_the_one_that_is(space):
    def status():
        return client.get_metadata("dask-autoscaler-status", {"groups": [{}]})["groups"][0]

    space.cluster(workers(0, pod_fields=space.on_scarce_node))
    client = space.connect(0)
    until("the status", status)
    with pytest.raises(TimeoutError, match="c-default has no replicas and no autoscaler"):
        client.scatter(1, timeout=0.1)
    space.scale(1)
    until("the pod to wait for a node", lambda: status()["problems"])
    with ThreadPoolExecutor(1) as thread:
        scatter = thread.submit(client.scatter, 1, timeout=0.1)
        space.provide_node()
        assert scatter.result().result() == 1


def test_wait_for_workers_gets_a_pod_and_its_advice_gets_more_which_stay_for_located_results(space, capfd):
    space.cluster(workers(0))
    space.autoscale(0, 2, scaleDownDelay=1, dataScaleDownDelay=1)
    client = space.connect(0)
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(client.wait_for_workers, 2, timeout=PATIENCE)
        printed(capfd, 'up to 2, call this before it: client.set_metadata("dask-autoscaler", {"pods": N})', [])
        until("the first worker", client.nthreads)
        client.set_metadata("dask-autoscaler", {"pods": 2})
        waiting.result()
    noted, other = client.nthreads()
    located, kept = (client.submit(os.urandom, size, workers=[at]) for size, at in ((1, noted), (10**5, other)))
    client.gather([located, kept])
    client.who_has([located])
    client.set_metadata("dask-autoscaler", None)
    space.wait_for_size(1)
    space.wait_for_reason("a client has asked where its results are")
    assert list(client.nthreads()) == [noted]


@pytest.mark.soak
def test_scatters_outwait_dasks_default_timeout_and_a_restart_of_the_operator(space, operator):
    space.cluster(workers(0, pod_fields=space.on_scarce_node))
    space.autoscale(0, 2)
    with Client(space.connect(0).scheduler.address, set_as_default=False) as client:
        wait_for_autoscaler(client)
        with ThreadPoolExecutor(2) as threads:
            scatters = [threads.submit(client.scatter, each, direct=each) for each in (False, True)]
            space.wait_for_size(1)
            operator.kill()
            operator.start()
            stays("the waits", lambda: not any(each.done() for each in scatters), 40)
            space.provide_node()
            assert [each.result().result() for each in scatters] == [False, True]


@pytest.mark.soak
def test_a_scatter_fails_with_kubernetes_own_words_for_a_missing_image(space):
    space.cluster(workers(0, image=MISSING_IMAGE))
    space.autoscale(0, 2)
    wait_for_autoscaler(client := space.connect(0))
    with pytest.raises(TimeoutError, match=r"c-default cannot get a pod \(ImagePullBackOff"):
        client.scatter(1, timeout=0.1)


@pytest.mark.soak
def test_adapt_starts_a_pod_for_a_scatter_and_the_operator_keeps_the_one_that_is_located(space, tmp_path):
    space.cluster(workers(0))
    client = space.connect(0)
    flags = "--target=daskworkergroup/c-default", "--maximum=2", "--scale-down-delay=1", "--data-scale-down-delay=1"
    where = f"--scheduler={space.scheduler_ip()}", f"--kubeconfig={space.sandbox.kubeconfig}", f"-n{space.name}"
    space.enter_context(Service(tmp_path / "adapt.log", "adapt", *flags, *where))
    wait_for_autoscaler(client)
    located = client.scatter(1, timeout=0.1)
    ((noted,),) = client.who_has([located]).values()
    client.set_metadata("dask-autoscaler", {"pods": 2})
    (other,) = until("a second worker", lambda: client.nthreads().keys() - {noted})
    larger = client.scatter(os.urandom(10**5), workers=[other])
    client.set_metadata("dask-autoscaler", None)
    space.wait_for_size(1)
    assert (list(client.nthreads()), len(larger.result())) == ([noted], 10**5)


def test_a_client_is_told_of_a_quota_once_and_again_when_it_clears(space, capfd):
    space.cluster(workers(0))
    client, lines = space.connect(0), []
    space.post("resourcequotas", {"metadata": {"name": "full"}, "spec": {"hard": {"pods": "1"}}})
    until("the quota", lambda: space.status("resourcequotas", "full").get("used"))
    space.autoscale(0, 1)
    task = client.submit(abs, -1)
    printed(capfd, "a quota holds back the worker pods of c-default", lines)
    (group,) = client.get_metadata("dask-autoscaler-status")["groups"]
    assert (group["name"], group["joined"], group["problems"][0]["reason"]) == ("c-default", 0, "QuotaExceeded")

    space.delete("resourcequotas", "full")
    printed(capfd, "the quota no longer holds back c-default", lines)
    assert (task.result(), len(lines)) == (1, 2)


def test_a_scatter_gets_a_pod_and_a_client_is_warned_of_the_idle_timeout(space, capfd):
    space.cluster(workers(0), clientMessages="All")
    space.autoscale(0, 2)
    space.wait_for_reason("no task needs a pod")
    client, lines = space.connect(0), []
    wait_for_autoscaler(client)
    data = client.scatter(1, timeout=0.1)
    printed(capfd, "goes from 0 to 1 pod: a client is waiting for a worker to scatter data to; they should be", lines)
    assert client.submit(abs, data).result() == 1
    space.edit(idleTimeout=6)
    printed(capfd, "its idleTimeout it will be deleted", lines)


@pytest.mark.parametrize("action", ["Suspend", "Delete", in_soak("Restart")])
def test_a_shutdown_does_what_the_cluster_says_and_is_no_loss(space, action):
    space.cluster(workers(0), onShutdown=action)
    client = space.connect(0)
    until("the operator to know it", lambda: space.status().get("scheduler", {}).get("instance"))
    # A scheduler's first answer can come over HTTP, before the probe that notes a shutdown is in.
    until("the probe", lambda: client.get_events("dask-autoscaler"))
    client.shutdown()
    space.wait_for_events("ShutDown")
    if action == "Restart":
        until("the next", lambda: space.status().get("scheduler", {}).get("instance", "").endswith("/1"))
    else:
        until("no pod", lambda: not space.list("pods"))
    assert [each["spec"].get("suspend") for each in space.list("daskclusters")] == {
        "Suspend": [True],
        "Delete": [],
        "Restart": [None],
    }[action]
    assert space.events("SchedulerLost") == []


def test_a_scheduler_that_is_told_to_stop_and_exits_well_is_not_taken_for_a_shutdown(space):
    space.cluster(workers(0), onShutdown="Delete")
    client = space.connect(0)
    until("the operator to know it", lambda: space.status().get("scheduler", {}).get("instance"))
    os.kill(client.run_on_scheduler(os.getpid), signal.SIGTERM)
    assert "exit code 0" in space.wait_for_events("SchedulerLost")[0]
    assert (space.events("ShutDown"), len(space.list("daskclusters"))) == ([], 1)
