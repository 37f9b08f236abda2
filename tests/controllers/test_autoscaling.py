"""The autoscaler follows load, says why, and costs no work."""

import json
import re
import subprocess

import pytest

from harness.program import COMMAND, Service, run
from harness.specs import BLOCKED_HANDLERS, scheduler, unplaced_scheduler, unplaced_workers, workers
from harness.waiting import until
from tests.support.work import finish, lost, wait_for_backups

QUICK = {"scaleDownDelay": 1, "dataScaleDownDelay": 1}


def test_it_follows_load_from_zero_and_back_and_keeps_the_last_copy(space, operator, gate):
    space.cluster(workers(0))
    space.autoscale(0, 2, **QUICK)
    client = space.connect(0)
    tasks = gate.submit(client, 40)
    until("two at work", lambda: gate.starts == 2)
    assert space.wait_for_reason("the maximum is 2")["desiredReplicas"] == 2
    finish(gate, tasks)

    space.wait_for_size(1)
    space.wait_for_reason("cannot go yet: it has the only copy of")
    assert (gate.starts, lost(client, tasks), space.replicas()) == (40, 0, 1)
    header, row = space.kubectl("get", "daskautoscalers").splitlines()
    assert header.split() == ["NAME", "CLUSTER", "MINIMUM", "MAXIMUM", "AGE", "CURRENT", "DESIRED", "REASON"]
    assert "cannot go yet" in row

    client.cancel(tasks)
    space.wait_for_size(0)
    assert space.replicas() == 0
    assert operator.metric("retirements_total", cause="idle", outcome="retired") == 2
    assert operator.metric("startup_seconds_count") == operator.metric("drain_seconds_count") == 2
    assert operator.metric("decisions_total", reason="Maximum") == 1
    assert space.events("ResizedByOrder") == []

    space.delete("daskclusters", "c")
    until("its series to go", lambda: not any("cluster" in each.labels for each in operator.samples()))


def test_held_results_wait_for_their_own_delay_and_status_says_so(space, tmp_path):
    space.cluster(workers(3))
    client = space.connect(3)
    holders = list(client.nthreads())[:2]
    results = [client.scatter(bytes(2_000), workers=[each], hash=False) for each in holders]
    wait_for_backups(client, results)  # which may make the third pod the fullest
    space.autoscale(0, 3, scaleDownDelay=2, dataScaleDownDelay="5m")
    space.wait_for_size(2)
    space.wait_for_reason("until dataScaleDownDelay has passed")
    assert (sorted(client.nthreads()), lost(client, results)) == (sorted(holders), 0)

    asking = ("status", "c", "-n", space.name, "--kubeconfig", space.sandbox.kubeconfig)
    space.wait_until_quiet(1)
    text = run(*asking).stdout
    assert re.search(r"c-default  size 2, joined 2, desired 0  pod \S+ cannot go yet: it holds 2.0 kB of results", text)
    (group,) = json.loads(run(*asking, "-o", "json").stdout)["clusters"][0]["groups"]
    assert [pod["state"] for pod in group["pods"]] == ["Held", "Held"]


def test_only_the_group_that_offers_a_resource_grows(space, gate):
    space.cluster(workers(0))
    space.group("gpu", workers(0, "--resources", "GPU=1"))
    space.autoscale(0, 3)
    space.autoscale(0, 1, name="gpu", workerGroup="gpu")
    client = space.connect(0)
    hopeless = client.submit(abs, -1, resources={"TPU": 1})
    space.wait_for("daskautoscalers", "c", "TasksRunnable", False, "NoGroupFits", "TPU=1 for 1 task")
    assert space.replicas("gpu") == 0
    tasks = gate.submit(client, 20, resources={"GPU": 1})
    finish(gate, tasks)
    assert (space.replicas(), space.replicas("gpu"), hopeless.done()) == (0, 1, False)

    space.autoscale(2, 2, name="second", workerGroup="gpu")
    space.wait_for("daskautoscalers", "second", "Accepted", False, "Duplicate", "DaskAutoscaler gpu")
    assert space.replicas("gpu") == 1


def test_tasks_that_need_a_pods_one_gpu_spread_over_the_pods_bought_for_them(space, gate):
    space.cluster(workers(1, "--nthreads", "8", "--resources", "GPU=1"))
    client = space.connect(1)
    tasks = gate.submit(client, 8, resources={"GPU": 1})
    space.autoscale(1, 2, optimizeFor="Speed", startupTime=1)
    until("two at work", lambda: gate.starts == 2)
    space.wait_for("daskautoscalers", "c", "PodsIdle", False, "PodsGetWork")
    finish(gate, tasks)
    assert gate.starts == 8


@pytest.mark.soak
def test_without_work_stealing_assigned_tasks_buy_no_pod_and_an_idle_one_is_explained(space, gate):
    space.cluster(workers(1), scheduler(env={"DASK_DISTRIBUTED__SCHEDULER__WORK_STEALING": "False"}))
    client = space.connect(1)
    tasks = client.map(gate.task(), client.scatter(list(range(20))))
    until("one at work", lambda: gate.starts == 1)
    space.autoscale(1, 3, optimizeFor="Speed", startupTime=1)
    assert space.wait_for_reason("19 tasks already assigned, because work stealing is off")["desiredReplicas"] == 1

    space.patch("daskautoscalers", "c", {"spec": {"minimum": 2}})
    space.wait_for("daskautoscalers", "c", "PodsIdle", True, "WorkStealingOff", "1 pod idle")
    assert space.replicas() == 2
    finish(gate, tasks)
    space.wait_for("daskautoscalers", "c", "PodsIdle", False)


def test_a_connected_client_gets_a_worker_to_scatter_to(space):
    space.cluster(workers(0))
    space.autoscale(0, 2, minimumWhileConnected=1, **QUICK)
    space.wait_for_reason("no task needs a pod")
    client = space.connect(0)
    assert client.scatter(1, timeout=90).result() == 1
    client.close()
    space.wait_for_size(0)


def test_recommend_changes_nothing_and_a_missing_maximum_is_announced(space):
    space.cluster(unplaced_workers(0))
    space.autoscale(None, None, mode="Recommend", targetDuration=5)
    tasks = space.connect(0).map(abs, range(30))
    assert space.wait_for_reason("30 tasks")["desiredReplicas"] == 3
    assert "Would go from 0 to 3" in space.wait_for_events("Recommendation")[-1]
    assert space.events("DefaultMaximum") == ["No maximum is set, so the group may grow to 100 pods"]
    assert space.replicas() == 0

    space.patch("daskautoscalers", "c", {"spec": {"mode": "Auto"}})
    space.wait_for_size(len(tasks) // 10)


def test_orders_win_over_the_autoscaler_and_deleting_it_keeps_the_size(space):
    space.cluster(unplaced_workers(4))
    space.autoscale(0, 4, scaleDownDelay="1h")
    space.wait_for_reason("spare pods are kept for 1h")
    space.scale(3)
    assert "set replicas to 3" in space.wait_for_events("ResizedByOrder")[0]
    space.wait_for_size(3)
    space.patch("daskautoscalers", "c", {"spec": {"maximum": 2}})
    space.wait_for_size(2)
    space.delete("daskautoscalers", "c")
    space.wait_until_quiet(1)
    assert space.replicas() == len(space.deployments()) == 2


def test_it_still_sizes_when_the_scheduler_blocks_the_probe(space, gate):
    space.cluster(workers(0), scheduler(env={BLOCKED_HANDLERS: '["run_function"]'}))
    space.autoscale(0, 1, **QUICK)
    client = space.connect(0)
    tasks = gate.submit(client, 2)
    finish(gate, tasks)
    client.cancel(tasks)
    space.wait_for_size(0)
    assert gate.starts == 2
    space.wait_for("daskautoscalers", "c", "SeesGraph", False, "ProbeUnavailable", "run_function")


def test_adapt_sizes_a_group_from_outside_and_yields_to_an_autoscaler(space, gate, tmp_path):
    space.cluster(workers(0))
    client = space.connect(0)
    flags = ("--maximum=2", "--scale-down-delay=1", "--data-scale-down-delay=1", f"--namespace={space.name}")
    where = (f"--scheduler={space.scheduler_ip()}", f"--kubeconfig={space.sandbox.kubeconfig}")
    space.enter_context(Service(tmp_path / "adapt.log", "adapt", "--target=daskworkergroup/c-default", *flags, *where))
    tasks = gate.submit(client, 40)
    until("two at work", lambda: gate.starts == 2)
    finish(gate, tasks)
    space.wait_for_size(1)
    assert (gate.starts, lost(client, tasks), space.replicas()) == (40, 0, 1)

    space.autoscale(1, 1)
    assert "DaskAutoscaler c already scales" in space.wait_for_events("AlreadyGoverned")[0]


def test_adapt_knows_a_users_count_from_one_that_it_once_wrote(space, tmp_path):
    space.cluster(unplaced_workers(0))
    client = space.connect(0)
    where = (f"--scheduler={space.scheduler_ip()}", f"--kubeconfig={space.sandbox.kubeconfig}", f"-n{space.name}")
    flags = ("--target=daskworkergroup/c-default", "--maximum=4", "--scale-down-delay=0")
    space.enter_context(Service(tmp_path / "adapt.log", "adapt", *flags, *where))
    tasks = client.map(abs, range(100))
    space.wait_for_size(4)
    client.cancel(tasks)
    space.wait_for_size(0)
    tasks = client.map(abs, range(100, 200))
    space.wait_for_size(4)
    assert space.events("ResizedByOrder") == []
    space.scale(2)
    assert "set replicas to 2" in space.wait_for_events("ResizedByOrder")[0]


def test_what_was_learnt_of_pods_survives_a_restart_and_a_costly_holder_hands_over(space, operator, tmp_path):
    (tmp_path / "dask.yaml").write_text("distributed: {worker: {resources: {GPU: 1}}}")
    space.cluster(workers(0))
    space.group("gpu", workers(0, env={"DASK_CONFIG": str(tmp_path / "dask.yaml")}))
    space.autoscale(0, 1, scaleDownDelay=1)
    space.autoscale(0, 3, name="gpu", workerGroup="gpu", scaleDownDelay=1)
    client = space.connect(0)
    result = client.submit(abs, -1, resources={"GPU": 1})
    assert (
        "to take over"
        in until("the default group to grow", lambda: [m for m in space.events("ScaledUp") if "gpu" in m])[0]
    )
    space.wait_for_size(0, "gpu")
    assert (lost(client, [result]), len(client.nthreads())) == (0, 1)

    learnt = space.status("daskworkergroups", "gpu")
    assert (learnt["shape"]["resources"], learnt["startupSeconds"] > 0) == ({"GPU": 1}, True)
    operator.kill()
    space.patch("daskworkergroups", "gpu/status", {"status": {"startupSeconds": 77}})
    space.patch("daskautoscalers", "gpu", {"spec": {"mode": "Recommend", "optimizeFor": "Speed"}})
    tasks = client.map(hex, range(3), resources={"GPU": 1})  # never timed
    operator.start()
    assert space.wait_for_reason("takes 1m17s to start", "gpu")["desiredReplicas"] == len(tasks)


def test_a_client_gets_pods_ahead_of_its_work_for_as_long_as_it_asked(space):
    space.cluster(unplaced_workers(0))
    space.autoscale(0, 3, scaleDownDelay=0)
    client = space.connect(0)
    client.set_metadata("dask-autoscaler", {"pods": "many"})
    assert "Expected `int`" in space.wait_for_events("InvalidRequest")[0]
    client.set_metadata("dask-autoscaler", {"pods": 5, "for": "3s"})
    assert "Scaled up from 0 to 3 pods: a client asked for 5 pods" in space.wait_for_events("ScaledUp")[0]
    until("the request to lapse", lambda: space.replicas() == 0)


def test_status_can_be_watched_across_namespaces(space):
    command = [COMMAND, "status", "c", "-A", "--watch", "-o", "json", f"--kubeconfig={space.sandbox.kubeconfig}"]
    with subprocess.Popen(["timeout", "90", *command], stdout=subprocess.PIPE) as watching:
        space.cluster(unplaced_workers(1), unplaced_scheduler())
        shown = (each for line in watching.stdout for each in json.loads(line)["clusters"])
        shown = (each for each in shown if each["namespace"] == space.name)
        pods = (pod for cluster in shown for group in cluster["groups"] for pod in group["pods"])
        assert any(pod["state"] == "Pending" and pod["reason"].startswith("Unschedulable") for pod in pods)
        watching.terminate()


def test_adapt_says_so_when_its_groups_spec_is_invalid_and_goes_on_once_that_is_corrected(space, tmp_path):
    space.cluster(workers(0))
    where = (f"--kubeconfig={space.sandbox.kubeconfig}", f"--namespace={space.name}")
    flags = ("--target=daskworkergroup/c-default", "--minimum=1", f"--scheduler={space.scheduler_ip()}")
    space.patch("daskworkergroups", "c-default", {"spec": {"worker": {"maxSurge": 0}}})
    adapt = space.enter_context(Service(tmp_path / "adapt.log", "adapt", *flags, *where))
    adapt.wait_for_log("adapt changes nothing until this is corrected: spec.worker.maxSurge")
    space.patch("daskworkergroups", "c-default", {"spec": {"worker": {"maxSurge": 1}}})
    space.wait_for_size(1)
