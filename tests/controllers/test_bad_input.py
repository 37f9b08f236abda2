"""Bad input is refused when applied, or becomes a condition that correcting it clears."""

import pytest

from harness.space import Refused
from harness.specs import pod, sleeper, unplaced_scheduler, unplaced_workers, workers
from harness.waiting import until


def test_the_schema_refuses_what_it_can_tell_is_wrong(space):
    misspelt = {"spec": pod("worker", ["dask"], imagePulPolicy="Never")}
    attempts = {
        "becomes a Service's name": lambda: space.cluster(workers(0), name="my.cluster"),
        "at most 53 characters": lambda: space.cluster(workers(0), name="c" * 54),
        "becomes a label's value": lambda: space.group("g" * 64, workers(0)),
        "minimum must not be above maximum": lambda: space.autoscale(3, 2),
        "spec.worker.replicas.*greater than or equal to 0": lambda: space.cluster(workers(-1)),
        "spec.worker.replicas.*less than or equal to 10000": lambda: space.cluster(workers(10_001)),
        "spec.scaleDownDelay.*like 90, 90s, 5m": lambda: space.autoscale(0, 2, scaleDownDelay="5 minutes"),
        "spec.worker.maxSurge.*a percentage like": lambda: space.cluster(workers(0, maxSurge="half")),
        "spec.worker.fallback": lambda: space.cluster(workers(0, fallback="FIFO")),
        "imagePulPolicy": lambda: space.cluster(misspelt),
    }
    for cause, attempt in attempts.items():
        with pytest.raises(Refused, match=cause):
            attempt()


def test_a_group_and_an_autoscaler_wait_for_their_cluster(space):
    space.group("extra", unplaced_workers(1))
    space.autoscale(2, 2)
    for plural, name in (("daskworkergroups", "extra"), ("daskautoscalers", "c")):
        space.wait_for(plural, name, "Accepted", False, "ClusterNotFound", "correct spec.cluster")
    space.cluster(unplaced_workers(0), unplaced_scheduler())
    space.wait_for_size(1, "extra")
    space.wait_for_size(2)


def test_a_child_that_kubernetes_rejects_is_a_condition_until_corrected(space):
    mounts = {"volumeMounts": [{"name": "absent", "mountPath": "/data"}]}
    space.cluster(unplaced_workers(1), {"spec": pod("scheduler", ["dask", "scheduler"], **mounts)})
    space.cluster({"spec": pod("worker", ["dask", "worker"], **mounts)}, unplaced_scheduler(), name="other")
    assert "spec.scheduler" in space.wait_for("daskclusters", "c", "Accepted", False, "InvalidSpec", "absent")
    assert space.status()["phase"] == "Error"
    assert "spec.worker" in space.wait_for("daskclusters", "other", "Accepted", False, "InvalidSpec", "absent")

    space.edit(scheduler=unplaced_scheduler())
    space.edit("other", worker=unplaced_workers(1))
    for name in ("c", "other"):
        space.wait_for("daskclusters", name, "Accepted", True)
        space.wait_for_size(1, f"{name}-default")


def test_an_invalid_cluster_can_be_deleted(space):
    space.cluster(unplaced_workers(1), unplaced_scheduler(), shutdownGracePeriod="1h")
    until("the finalizer", lambda: space.get("daskclusters", "c")["metadata"].get("finalizers"))
    space.edit(worker={"maxSurge": 0})
    space.wait_for("daskclusters", "c", "Accepted", False, "InvalidSpec", "spec.worker.maxSurge")
    space.delete("daskclusters", "c")
    until("it to go", lambda: not space.list("daskclusters"))


def test_someone_elses_service_is_reported_and_left_alone(space):
    theirs = space.post("services", {"metadata": {"name": "c-scheduler"}, "spec": {"ports": [{"port": 80}]}})
    space.cluster(workers(0), unplaced_scheduler())
    space.wait_for("daskclusters", "c", "Accepted", False, "NameTaken", "Service c-scheduler")
    assert space.get("services", "c-scheduler") == theirs
    space.delete("services", "c-scheduler")
    until("Running", lambda: space.status()["phase"] == "Running")


def test_a_jobs_old_command_is_rewritten_and_one_that_cannot_be_says_what_to_write(space):
    parts = {
        "scheduler": {"spec": pod("scheduler", ["sh", "-c", "true && exec dask-scheduler --no-dashboard"])},
        "worker": {"spec": pod("worker", ["sh", "-c", "program=dask-worker; exec $program"])},
    }
    space.create("DaskJob", "j", {"job": {"spec": sleeper("job")}, "cluster": {"spec": parts}})
    space.wait_for("daskclusters", "j", "Ready", True)
    space.wait_for("daskjobs", "j", "Ready", False, "CrashLoopBackOff", "write `dask worker`")
