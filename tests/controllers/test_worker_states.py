"""Workers and schedulers that are not what they seem: not free, not hung, or not crashing."""

import os
import signal
import time

import pytest
from distributed import WorkerPlugin

from dask_autoscaler.scheduler.client import POLL_TIMEOUT
from harness import specs
from harness.specs import scheduler, workers
from harness.waiting import stays, until
from tests.support.marks import in_soak
from tests.support.printing import printed
from tests.support.work import ended, make_results, wait_for_orders, wait_for_polls

GROUP = ("daskworkergroups", "c-default")


def warnings(space):
    ours = (event for event in space.list("events") if event["involvedObject"]["kind"].startswith("Dask"))
    return {event["reason"] for event in ours if event["type"] == "Warning"}


def test_a_cancelled_task_that_keeps_the_only_thread_is_told_of_and_a_pod_comes_for_the_others(space, gate, capfd):
    space.cluster(workers(1))
    client = space.connect(1)
    (blocked,) = client.nthreads()
    space.autoscale(1, 1, scaleDownDelay=0, dataScaleDownDelay=0)
    client.cancel(gate.occupy(client))
    tasks = client.map(abs, range(20))
    printed(capfd, f"still run on 1 of the 1 thread of worker {blocked}", [])

    space.patch("daskautoscalers", "c", {"spec": {"maximum": 2}})
    assert ended(tasks) == {"finished"}
    until(
        "the blocked worker to be the one that goes",
        lambda: len(found := client.nthreads()) == 1 and blocked not in found,
    )


def test_a_worker_that_sets_up_a_plugin_is_still_starting_and_that_counts_in_the_start_up_time(space, tmp_path):
    go = tmp_path / "go"

    class Slow(WorkerPlugin):
        def setup(self, worker):
            while not go.exists():
                time.sleep(0.05)

    space.cluster(workers(0))
    client = space.connect(0)
    client.register_plugin(Slow())
    space.autoscale(0, 4)
    space.wait_for_reason("no task")
    task = client.submit(abs, -1)
    until("the set-up", lambda: "setting up plugins" in str(space.status(*GROUP).get("pods")))
    wait_for_polls(client, 1)
    stays("one pod that is starting", lambda: (space.replicas(), space.status(*GROUP)["joinedReplicas"]) == (1, 0), 4)
    go.touch()
    assert task.result() == 1
    assert (
        until(
            "a start-up time",
            lambda: space.status(*GROUP).get("joinedReplicas") and space.status(*GROUP).get("startupSeconds"),
        )
        >= 4
    )
    assert warnings(space) == set()


@pytest.mark.parametrize("nanny", [True, in_soak(False)])
def test_a_plugin_that_new_workers_cannot_load_is_named_stops_growth_and_can_be_withdrawn(space, capfd, nanny):
    class Unloadable(WorkerPlugin):
        def __setstate__(self, state):
            if "DASK_WORKER_NAME" in os.environ:
                raise ModuleNotFoundError("No module named 'only_on_my_laptop'")

    plugin = Unloadable()
    plugin.setting = 1
    space.cluster(workers(0, nanny=nanny))
    client = space.connect(0)
    client.register_plugin(plugin, name="mine")
    space.autoscale(0, 4)
    space.wait_for_reason("no task")
    tasks = [client.submit(abs, -1)]
    printed(capfd, "could not load the plugin mine (ModuleNotFoundError)", [])
    space.wait_for(*GROUP, "PodsHealthy", False, "PluginFailed")
    tasks += client.map(time.sleep, [0.01] * 200, pure=False)
    assert space.wait_for_reason("PluginFailed")["currentReplicas"] == 1

    client.unregister_worker_plugin("mine")
    assert ended(tasks) == {"finished"}
    assert not {"FailingPodReplaced", "WorkerDied", "WorkerLost"} & warnings(space)


def test_a_task_that_a_silent_worker_was_just_given_buys_no_pod(space):
    space.cluster(workers(1))
    client = space.connect(1)
    space.autoscale(1, 3)
    (process,) = client.run(os.getpid).values()
    os.kill(process, signal.SIGSTOP)
    try:
        task = client.submit(abs, -1)
        space.wait_for(*GROUP, "PodsHealthy", False, "WorkerSilent")
        space.wait_for_reason("sends no heartbeats")
        assert (space.replicas(), space.events("ScaledUp")) == (1, [])
    finally:
        os.kill(process, signal.SIGCONT)
    assert task.result() == 1


def test_a_worker_that_ends_by_design_is_no_crash_has_its_losses_counted_and_sits_out_no_back_off(space, operator):
    def end_lifetime(dask_worker):
        dask_worker.loop.call_later(0.2, dask_worker.close_gracefully, reason="worker-lifetime-reached")

    space.cluster(workers(1, backups=False))
    client = space.connect(1)
    (first_pod,) = space.names("pods", "dask.org/component=worker")
    for _ in range(2):
        (address,) = until("a worker", client.nthreads)
        wait_for_orders(client)
        results = make_results(client)  # they can be computed nowhere else, and so go on waiting for a worker
        client.run(end_lifetime)
        until("the worker to go", lambda address=address: address not in client.nthreads())
    assert first_pod in space.wait_for_events("BackOffSkipped")[0]
    assert all(f"and {len(results)} results" in message for message in space.wait_for_events("WorkerLost", 2))
    until("a worker", client.nthreads)
    assert warnings(space) <= {"WorkerLost"}
    assert not operator.metric("worker_deaths_total")


def has_restarted(pod):
    (container,) = pod["status"]["containerStatuses"]
    return container["restartCount"] and container["ready"]


EVICTED = {"phase": "Failed", "reason": "Evicted", "message": "Pod ephemeral local storage usage exceeds 100M."}


@pytest.mark.parametrize(
    ("status", "cause"), [(EVICTED, "exceeds 100M"), ({"phase": "Succeeded"}, "emptyDir")], ids=["killed", "exit-0"]
)
def test_an_eviction_for_disk_is_named_with_what_was_lost_and_spilling_has_a_limit(space, capfd, status, cause):
    worker = workers(1, backups=False)
    worker["spec"]["containers"][0]["resources"] = {"limits": {"ephemeral-storage": "100M"}}
    space.cluster(worker)
    client, lines = space.connect(1), []
    assert list(client.run(lambda dask_worker: dask_worker.memory_manager.max_spill).values()) == [80_000_000]
    results, (pod,), (process,) = make_results(client), space.pods(), client.run(os.getpid).values()
    wait_for_orders(client)

    # The sandbox's kubelet evicts nothing. A real one stops the worker, and only then says why.
    os.kill(process, signal.SIGTERM)
    printed(capfd, f"and {len(results)} results", lines)
    # The sandbox's kubelet restarts the container, and its report of that would overwrite the status below.
    until("the restart", lambda: has_restarted(*space.pods()))
    space.patch("pods", f"{pod['metadata']['name']}/status", {"status": status})
    printed(capfd, f"{cause}. Workers spill results to disk", lines)


def test_a_scheduler_that_ends_by_its_own_idle_timeout_has_shut_down(space):
    space.cluster(workers(0), scheduler(), onShutdown="Suspend")
    client = space.connect(0)
    until("the scheduler to be known", lambda: space.status().get("scheduler", {}).get("instance"))
    # What `--idle-timeout` sets. As a flag it could run out before a slow machine had started the cluster.
    client.run_on_scheduler(lambda dask_scheduler: setattr(dask_scheduler, "idle_timeout", 1))
    client.close()
    space.wait_for("daskclusters", "c", "Suspended", True)
    assert "--idle-timeout" in space.wait_for_events("ShutDown")[0]
    assert warnings(space) == set()


def scheduler_deaf_to_sigterm(first=":"):
    """As PID 1, a process ignores SIGTERM until it has a handler. This shell stands in for that."""
    script = f"trap '' TERM; {first}; dask scheduler --no-dashboard"
    return {"spec": specs.pod("scheduler", ["sh", "-c", script]) | {"terminationGracePeriodSeconds": 3600}}


def is_terminating(space):
    return any("deletionTimestamp" in pod["metadata"] for pod in space.list("pods"))


@pytest.mark.parametrize("action", ["suspend", in_soak("delete")])
def test_a_scheduler_that_starts_as_its_pod_is_deleted_does_not_sit_out_the_grace_period(space, tmp_path, action):
    deaf, deleted = tmp_path / "deaf", tmp_path / "deleted"
    space.cluster(workers(0), scheduler_deaf_to_sigterm(f"touch {deaf}; until [ -e {deleted} ]; do sleep 0.1; done"))
    until("the container to start", deaf.exists)
    until("the operator to see its pod", lambda: "nothing listens" in str(space.status()))
    if action == "suspend":
        space.edit(suspend=True)
    else:
        space.delete("daskclusters", "c")
    until("the deletion", lambda: is_terminating(space))
    deleted.touch()
    until("no pod", lambda: not space.list("pods"))
    assert warnings(space) == set()


@pytest.mark.soak
def test_a_scheduler_that_started_long_ago_may_use_its_grace_period(space):
    space.cluster(workers(0), scheduler_deaf_to_sigterm())
    client = space.connect(0)
    started = client.scheduler_info()["started"]
    until("the scheduler to be old", lambda: time.time() > started + 31)
    space.edit(suspend=True)
    until("the deletion", lambda: is_terminating(space))
    stays("the scheduler", lambda: client.run_on_scheduler(lambda: True), seconds=4)
    client.shutdown()


@pytest.mark.soak
def test_a_scheduler_that_keeps_timing_out_is_not_left_in_a_back_off(space):
    space.cluster(specs.unplaced_workers(0), scheduler("--idle-timeout=8s"))
    (first,) = until("the scheduler", space.scheduler_pods)
    until("a new pod", lambda: not space.find("pods", first["metadata"]["name"]))
    assert warnings(space) == set()


def test_a_task_that_only_prefers_a_worker_which_has_gone_runs_on_the_first_that_comes(space):
    space.cluster(workers(0))
    client = space.connect(0)
    task = client.submit(abs, -1, workers=["tcp://127.0.0.1:1"], allow_other_workers=True)
    space.autoscale(0, 1)
    assert ended([task]) == {"finished"}


def test_a_scheduler_that_a_large_submit_blocks_causes_no_warning(space):
    space.cluster(workers(0), scheduler(httpApi=True))
    client = space.connect(0)
    space.autoscale(0, 0)
    space.wait_for("daskautoscalers", "c", "SeesGraph", True)
    client.run_on_scheduler(time.sleep, POLL_TIMEOUT + 4)
    wait_for_polls(client, 2)
    assert warnings(space) == set()
