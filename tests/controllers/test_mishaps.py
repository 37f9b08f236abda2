"""What went wrong is reported, as a Warning and as a condition."""

import os
import re
import signal
import threading
import time

from harness.program import run
from harness.specs import scheduler, sleeper, unplaced_scheduler, unplaced_workers, workers
from harness.waiting import until
from tests.support.work import make_results


def status_text(space):
    return run("status", f"--kubeconfig={space.sandbox.kubeconfig}", f"-n{space.name}").stdout


def test_a_lost_scheduler_is_told_with_what_it_held_and_also_if_no_operator_saw_it_go(space, operator):
    def known_scheduler():
        return until("the scheduler", lambda: space.status().get("scheduler", {}).get("instance")).partition("/")[0]

    space.cluster(workers(1))
    results = make_results(space.connect(1))
    until(
        "the operator to see the results",
        lambda: "karpenter.sh/do-not-disrupt" in space.scheduler_pods()[0]["metadata"]["annotations"],
    )
    space.delete("pods", known_scheduler())
    assert "this lost" in space.wait_for_events("SchedulerLost")[0]
    assert "kB" in space.wait_for("daskclusters", "c", "SchedulerLost", True)
    space.wait_for("daskclusters", "c", "Ready", True)
    assert "! SchedulerLost" in status_text(space)
    del results

    second = known_scheduler()
    operator.kill()
    space.delete("pods", second)
    operator.start()
    space.wait_for("daskclusters", "c", "SchedulerLost", True, saying="whatever tasks and results it had")


def test_a_scheduler_that_is_replaced_for_an_edit_is_not_lost(space):
    def instance():
        return space.status().get("scheduler", {}).get("instance")

    space.cluster(workers(0))
    first = until("the scheduler", instance)
    space.edit(scheduler=scheduler(env={"EDITED": "yes"}))
    until("the next scheduler", lambda: instance() not in (None, first))
    assert space.events("SchedulerLost") == []


def test_a_worker_that_dies_under_its_nanny_is_told_and_one_that_is_restarted_is_not(space, operator):
    space.cluster(workers(1, nanny=True))
    client = space.connect(1)
    space.wait_for("daskclusters", "c", "WorkersReady", True)
    client.restart()
    (address,) = until("a worker", client.nthreads)
    client.submit(time.sleep, 0.01).result()
    until("the new worker to be known", lambda: operator.metric("task_seconds_total"))
    client.run(lambda: threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGKILL)).start())
    assert address in space.wait_for("daskclusters", "c", "PodsHealthy", False, "WorkerDied")
    assert [address in message for message in space.wait_for_events("WorkerDied")] == [True]


def test_a_pod_that_never_joins_is_replaced_with_a_wait_that_doubles(space):
    stuck = {"joinTimeout": 2, "handOverOnEviction": False, "spec": sleeper("worker")}
    space.cluster(stuck)
    space.wait_for("daskclusters", "c", "PodsHealthy", False, "JoinTimeout")
    waits = sorted(int(re.search(r"ran for (\d+)s", each)[1]) for each in space.wait_for_events("JoinTimeout", 2))
    assert waits[0] >= 2
    assert waits[1] >= 4


def test_scaling_that_the_maximum_or_a_quota_limits_says_how_many_pods_were_wanted(space):
    space.post("resourcequotas", {"metadata": {"name": "q"}, "spec": {"hard": {"pods": "3"}}})
    until("the quota", lambda: space.status("resourcequotas", "q").get("used"))
    space.cluster(unplaced_workers(0))
    client = space.connect(0)
    space.autoscale(0, 2)
    space.wait_for("daskautoscalers", "c", "ScalingLimited", False, "DesiredWithinRange")
    client.set_metadata("dask-autoscaler", {"pods": 5})
    space.wait_for(
        "daskautoscalers", "c", "ScalingLimited", True, "TooManyReplicas", "5 pods wanted, but the maximum is 2"
    )
    space.wait_for_events("ScalingLimited")
    space.patch("daskautoscalers", "c", {"spec": {"maximum": 9}})
    space.wait_for("daskautoscalers", "c", "ScalingLimited", True, "QuotaExceeded", "allows only 2")


def test_an_autoscaler_does_not_fight_an_hpa(space):
    target = {"apiVersion": "kubernetes.dask.org/v1", "kind": "DaskWorkerGroup", "name": "c-default"}
    metadata = {"name": "keda-hpa-queue", "labels": {"scaledobject.keda.sh/name": "queue"}}
    space.cluster(unplaced_workers(1), unplaced_scheduler())
    space.autoscale(1, 1)
    space.wait_for("daskautoscalers", "c", "Accepted", True)
    space.post("horizontalpodautoscalers", {"metadata": metadata, "spec": {"scaleTargetRef": target, "maxReplicas": 5}})
    space.wait_for("daskautoscalers", "c", "Accepted", False, "AlreadyGoverned", "ScaledObject queue")
    space.wait_for_events("AlreadyGoverned")
    space.scale(3)
    space.wait_for_size(3)
    space.delete("horizontalpodautoscalers", metadata["name"])
    until("the autoscaler's count", lambda: space.replicas() == 1)
    assert space.wait_for_events("ScaledDown") == ["Scaled down from 3 to 1 pod: the maximum is 1"]
    assert "! Starting" not in status_text(space)
