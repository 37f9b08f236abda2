"""Pods that someone else removes, and clusters that end."""

from harness.specs import workers
from harness.waiting import stays, until
from tests.support.work import finish, lost, make_results, wait_for_polls

PATIENT = {"terminationGracePeriodSeconds": 600}


def test_the_only_worker_hands_over_when_evicted_and_the_users_hook_still_runs(space, tmp_path):
    worker = workers(1, nanny=True, pod_fields=PATIENT)
    mark = tmp_path / "the user's hook; $(ran)"
    worker["spec"]["containers"][0]["lifecycle"] = {"preStop": {"exec": {"command": ["touch", str(mark)]}}}
    space.cluster(worker)
    client = space.connect(1)
    results, evicted = make_results(client), space.pods()[0]["metadata"]["name"]
    space.evict(evicted)
    until("the pod to go", lambda: not space.find("pods", evicted))
    assert lost(client, results) == 0
    assert mark.exists()
    assert "(eviction)" in space.wait_for_events("WorkerRetired")[0]
    space.wait_for_size(1)


def test_a_deleted_pod_finishes_its_task_within_the_grace_period(space, gate):
    space.cluster(workers(1, pod_fields=PATIENT))
    client = space.connect(1)
    tasks, deleted = gate.occupy(client), space.pods()[0]["metadata"]["name"]
    space.delete("pods", deleted)
    space.wait_for("daskworkergroups", "c-default", "Draining", True, saying="running 1 task")
    finish(gate, tasks)
    until("the pod to go", lambda: not space.find("pods", deleted))
    assert (gate.starts, lost(client, tasks)) == (1, 0)


def test_a_scheduler_pins_its_node_only_while_there_is_work(space):
    def pins():
        annotations = space.scheduler_pods()[0]["metadata"]["annotations"]
        names = ("karpenter.sh/do-not-disrupt", "cluster-autoscaler.kubernetes.io/safe-to-evict")
        return [annotations[name] for name in names if name in annotations]

    space.cluster(workers(0))
    client = space.connect(0)
    space.wait_for("daskclusters", "c", "Ready", True)
    assert pins() == []
    waiting = client.submit(abs, -1)
    until("the pins", lambda: pins() == ["true", "false"])
    client.cancel(waiting)
    until("no pins", lambda: not pins())


def test_a_grace_period_makes_deletion_wait_for_running_work(space, gate):
    space.cluster(workers(1), shutdownGracePeriod="10m")
    client = space.connect(1)
    tasks = gate.occupy(client)
    space.delete("daskclusters", "c")
    space.wait_for("daskclusters", "c", "ShuttingDown", True)
    stays("the worker", lambda: len(space.deployments()) == 1, seconds=1)
    finish(gate, tasks)
    until("the cluster to go", lambda: not space.list("daskclusters") and not space.list("pods"))
    assert gate.starts == 1
    assert space.events("ShutdownTimedOut") == []


def test_the_grace_period_is_a_limit(space):
    space.cluster(workers(0), shutdownGracePeriod=2)
    client = space.connect(0)
    waiting = client.submit(abs, -1)
    until(
        "the task to wait",
        lambda: client.run_on_scheduler(
            lambda dask_scheduler: len(dask_scheduler.unrunnable) + len(dask_scheduler.queued)
        ),
    )
    space.delete("daskclusters", "c")
    until("the cluster to go", lambda: not space.list("daskclusters"))
    assert "ran out" in space.wait_for_events("ShutdownTimedOut")[0]
    assert waiting.status != "finished"


def test_the_idle_timeout_spares_a_busy_cluster_and_warns_of_held_results(space, gate):
    space.cluster(workers(1))
    client = space.connect(1)
    wait_for_polls(client, 3)  # which find it idle for longer than the timeout to come
    tasks = gate.occupy(client)
    space.edit(idleTimeout=1)
    stays("the cluster", lambda: space.list("daskclusters"), seconds=3)
    assert "idleDeletionTime" not in space.status()
    assert client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.idle_timeout) is None

    space.edit(idleTimeout="1h")
    finish(gate, tasks)
    until("the time to be shown", lambda: "idleDeletionTime" in space.status())
    space.edit(idleTimeout=4)
    until("the cluster to go", lambda: not space.list("daskclusters"))
    space.wait_for_events("IdleTimeout")
    assert "still holds results" in space.events("IdleWithResults")[0]
