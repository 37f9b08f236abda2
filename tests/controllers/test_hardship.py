"""Drains where pods start slowly, workers are full or hung, and the kubelet or the operator is not on our side."""

import os
import signal
import threading

from harness import specs
from harness.specs import workers
from harness.waiting import stays, until
from tests.support.work import finish, lost, make_results, wait_for_polls


def pod_of(space, client, address):
    name = client.scheduler_info()["workers"][address]["name"]
    return next(each["metadata"]["name"] for each in space.pods() if each["metadata"]["name"].startswith(name))


def freeze(space, client, address):
    client.run(lambda: threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGSTOP)).start(), workers=[address])
    space.wait_for("daskworkergroups", "c-default", "PodsHealthy", False, "WorkerSilent")


def test_an_evicted_last_holder_gets_a_recipient_though_the_autoscaler_wants_no_pod(space):
    slow = {"initContainers": specs.pod("pull", ["sleep", "4"])["containers"]}
    space.cluster(workers(1, pod_fields=slow, drainTimeout="5m"))
    client = space.connect(1)
    results, (evicted,) = make_results(client), space.pods()
    assert evicted["spec"]["terminationGracePeriodSeconds"] > 300
    space.autoscale(0, 5, scaleDownDelay=0, dataScaleDownDelay=0)
    space.wait_for_reason("only copy")
    space.evict(evicted["metadata"]["name"])
    until("the pod to go", lambda: not space.find("pods", evicted["metadata"]["name"]))
    assert lost(client, results) == 0
    assert "(eviction)" in space.wait_for_events("WorkerRetired")[0]


def test_a_worker_that_is_fuller_than_its_twin_should_get_still_hands_over(space):
    space.cluster(workers(1, "--memory-limit=400MB"))
    client = space.connect(1)
    results, evicted = make_results(client, each=32, size=10_000_000), space.pods()[0]["metadata"]["name"]
    space.evict(evicted)
    until("the pod to go", lambda: not space.find("pods", evicted))
    assert lost(client, results) == 0


def test_a_silent_worker_is_no_recipient_and_goes_first(space):
    space.cluster(workers(3, drainTimeout=5))
    client = space.connect(3)
    leaving, hung, healthy = client.nthreads()
    results = [client.scatter(os.urandom(1000), workers=[leaving]), client.scatter(bytes(10**7), workers=[healthy])]
    evicted = pod_of(space, client, leaving)
    freeze(space, client, hung)
    space.evict(evicted)
    until("the pod to go", lambda: not space.find("pods", evicted))
    assert all(set(holders) - {hung} for holders in client.who_has(results).values())

    until("the replacement", lambda: len(client.nthreads()) == 3)
    space.scale(2)
    until("two workers", lambda: len(client.nthreads()) == 2)
    assert hung not in client.nthreads()


def test_a_worker_that_the_kubelet_stops_hands_over_by_itself(space, tmp_path):
    worker = workers(2)
    check = ["sh", "-c", '! rm "$0/$DASK_WORKER_NAME"', str(tmp_path)]
    worker["spec"]["containers"][0]["livenessProbe"] = {"exec": {"command": check}}
    space.cluster(worker, specs.scheduler(service={"ports": [{"name": "tcp-comm", "port": 9786, "targetPort": 8786}]}))
    client = space.connect(2)
    results, (sick, details) = make_results(client), next(iter(client.scheduler_info()["workers"].items()))
    (tmp_path / details["name"]).touch()
    until("the worker to go", lambda: sick not in client.nthreads())
    assert lost(client, results) == 0


def test_with_no_operator_an_evicted_worker_finishes_its_task_hands_over_and_goes(space, operator, gate):
    space.cluster(workers(2))
    client = space.connect(2)
    results, tasks, evicted = make_results(client), gate.occupy(client), space.pods()[0]["metadata"]["name"]
    operator.kill()
    space.evict(evicted)
    until("a cordon", lambda: client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.running)) == 1)
    finish(gate, tasks)
    until("the pod to go", lambda: not space.find("pods", evicted))
    assert (gate.starts, lost(client, results + tasks)) == (2, 0)


def test_the_long_grace_period_does_not_hold_up_the_deletion_of_a_busy_cluster(space, gate):
    space.cluster(workers(1))
    tasks = gate.occupy(space.connect(1))
    space.delete("daskclusters", "c")
    until("every pod to go", lambda: not space.list("pods"))
    assert gate.starts == len(tasks)


def test_a_worker_that_dies_during_its_drain_is_not_called_retired(space, gate):
    space.cluster(workers(1))
    client = space.connect(1)
    results, tasks = make_results(client), gate.occupy(client)
    (process,) = client.run(os.getpid).values()
    # No replacement may start, or the results could be copied to it before the worker dies.
    space.post("resourcequotas", {"metadata": {"name": "full"}, "spec": {"hard": {"pods": "0"}}})
    until("the quota", lambda: space.status("resourcequotas", "full").get("used"))
    space.evict(space.pods()[0]["metadata"]["name"])
    space.wait_for("daskworkergroups", "c-default", "Draining", True)
    wait_for_polls(client, 3)  # so that the operator has a snapshot of the worker while it drains
    os.kill(process, signal.SIGKILL)
    assert f"{len(tasks)} running task and {len(results)} results" in space.wait_for_events("WorkerLost")[0]
    assert space.events("WorkerRetired") == []


def test_a_scheduler_that_cannot_start_does_not_replace_one_that_works(space):
    space.cluster(workers(0))
    client = space.connect(0)
    (working,) = space.names("pods")
    space.edit(scheduler=specs.scheduler(image=specs.MISSING_IMAGE))
    assert "does not start" in space.wait_for_events("SchedulerUpdateFailed")[0]
    stays("the working scheduler", lambda: space.find("pods", working), seconds=1)
    assert client.run_on_scheduler(lambda: 1) == 1
    space.edit(scheduler=specs.scheduler())
    until("the trial to end", lambda: space.names("pods") == {working})


def test_the_service_keeps_its_port_until_the_scheduler_is_replaced(space):
    def ports():
        return [each["targetPort"] for each in space.get("services", "c-scheduler")["spec"]["ports"]]

    space.cluster(workers(0))
    client = space.connect(0)
    waiting, before = client.submit(abs, -1), ports()
    until("the task to wait", lambda: client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)))
    space.edit(scheduler=specs.scheduler("--port=9000"))
    space.wait_for("daskclusters", "c", "UpToDate", False, "SchedulerUpdatePending")
    stays("the ports", lambda: ports() == before, seconds=2)
    client.cancel(waiting)
    until("the new port", lambda: 9000 in ports())
