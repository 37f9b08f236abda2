"""Pods that will not start are replaced or reported."""

from harness.specs import MISSING_IMAGE, NOWHERE, pod, scheduler, unplaced_scheduler, unplaced_workers, workers
from harness.waiting import until

UNSCHEDULED = {"schedulerName": "absent"}


def test_a_pod_nominated_to_a_node_that_is_gone_is_replaced(space):
    space.cluster(workers(2, pod_fields=UNSCHEDULED), scheduler(pod_fields=UNSCHEDULED))
    until("3 pods", lambda: len(space.names("pods")) == 3)
    sound, *stale = (each["metadata"]["name"] for each in (*space.pods(), *space.scheduler_pods()))
    space.patch("pods", f"{sound}/status", {"status": {"nominatedNodeName": "sandbox"}})
    for name in stale:
        space.patch("pods", f"{name}/status", {"status": {"nominatedNodeName": "gone"}})
    until("two new pods", lambda: len(space.names("pods") - set(stale)) == 3)
    assert sound in space.names("pods")
    assert len(space.wait_for_events("StaleNomination", 2)) == 2


def test_a_pod_that_is_pending_too_long_is_replaced_unless_it_is_gated(space):
    gated = NOWHERE | {"schedulingGates": [{"name": "example.org/hold"}]}
    space.cluster(unplaced_workers(1, pendingTimeout=2), unplaced_scheduler())
    space.group("gated", workers(1, pod_fields=gated, pendingTimeout=1))
    (held,) = until("the gated pod", lambda: space.pods("gated"))
    assert all("c-default" in message for message in space.wait_for_events("PendingTimeout", 2))
    assert space.find("pods", held["metadata"]["name"])


def test_failing_pods_are_conditions_and_stop_growth_but_unschedulable_ones_do_not(space):
    space.cluster(workers(0))
    client = space.connect(0)
    groups = {
        "pull": workers(1, "--resources", "pull=1", image=MISSING_IMAGE),
        "crash": {"spec": pod("worker", ["false", "worker", "--nthreads=1", "--resources=crash=1"])},
        "full": workers(1, "--resources", "full=1", pod_fields=NOWHERE),
    }
    for name, worker in groups.items():
        space.group(name, worker)
        space.autoscale(1, 3, name=name, workerGroup=name)
    space.wait_for("daskworkergroups", "pull", "PodsHealthy", False, "ImagePullBackOff", MISSING_IMAGE)
    space.wait_for("daskworkergroups", "crash", "PodsHealthy", False, "CrashLoopBackOff", "exit code 1")
    space.wait_for("daskworkergroups", "full", "PodsHealthy", False, "Unschedulable", "0/1 nodes")
    space.wait_for("daskclusters", "c", "PodsHealthy", False, "CrashLoopBackOff", "crash: ")

    tasks = [client.map(abs, range(100), resources={name: 1}, pure=False) for name in groups]
    space.wait_for_size(3, "full")
    for name in ("pull", "crash"):
        assert space.wait_for_reason("not growing while pods fail", name)["currentReplicas"] == 1
    assert not any(task.done() for each in tasks for task in each)


def test_an_out_of_memory_kill_is_a_condition(space):
    space.cluster(workers(1, pod_fields=UNSCHEDULED), unplaced_scheduler())
    (victim,) = until("a pod", space.pods)
    killed = {"terminated": {"exitCode": 137, "reason": "OOMKilled"}}
    container = {"name": "worker", "image": "", "imageID": "", "ready": False, "restartCount": 2, "lastState": killed}
    status = {"containerStatuses": [container | {"state": {"waiting": {"reason": "CrashLoopBackOff"}}}]}
    space.patch("pods", f"{victim['metadata']['name']}/status", {"status": status})
    assert "raise its limit" in space.wait_for("daskworkergroups", "c-default", "PodsHealthy", False, "OOMKilled")
