"""An object that the operator cannot read says so, and disturbs nothing else."""

from harness.program import run
from harness.specs import NOWHERE, sleeper, unplaced_scheduler, unplaced_workers
from harness.waiting import until
from tests.kube.objects import create_deep, deep_workers, make_deep

FINALIZER = "autoscaler.dask.org/drain"


def status_writes(space, name):
    written = (each["objectRef"] for each in space.requests() if each["responseStatus"]["code"] == 200)
    return sum((each.get("name"), each.get("subresource")) == (name, "status") for each in written)


def test_unreadable_objects_are_reported_once_stop_no_other_and_can_be_deleted(space, start_operator):
    spec = {"worker": deep_workers(1), "scheduler": unplaced_scheduler()}
    create_deep(space, "DaskCluster", "listed", spec, finalizers=[FINALIZER])
    operator = start_operator()
    operator.wait_until_ready()
    create_deep(space, "DaskWorkerGroup", "watched", {"cluster": "c", "worker": deep_workers(1)}, depth=1200)
    space.cluster(unplaced_workers(1), unplaced_scheduler())
    space.wait_for_size(1)
    for plural, name in (("daskclusters", "listed"), ("daskworkergroups", "watched")):
        space.wait_for(plural, name, "Accepted", False, "Unreadable", "env[3].value is nested")

    shown = run("status", f"--kubeconfig={operator.kubeconfig}", f"--namespace={space.name}")
    assert shown.returncode == 0, shown.stderr
    assert f"{space.name}/c " in shown.stdout
    assert "listed cannot be read" in shown.stderr

    space.delete("daskclusters", "listed")
    until("it to go", lambda: not space.find("daskclusters", "listed"))
    assert len(space.wait_for_events("Unreadable", 2)) == 2
    assert (status_writes(space, "listed"), status_writes(space, "watched")) == (1, 1)


def test_objects_that_turn_unreadable_keep_their_children_and_their_record_until_corrected(space, start_operator):
    cluster = {"worker": unplaced_workers(1), "scheduler": unplaced_scheduler()}
    space.create("DaskJob", "done", {"job": {"spec": sleeper("job") | NOWHERE}, "cluster": {"spec": cluster}})
    record = {"jobStatus": "Successful", "conditions": [{"type": "Complete", "status": "True"}]}
    space.patch("daskjobs", "done/status", {"status": record})
    make_deep(space, "daskjobs", "done", {"cluster": {"spec": {"worker": deep_workers(1)}}}, depth=300)
    start_operator()
    space.create("DaskCluster", "c", cluster)
    space.wait_for_size(1)
    space.wait_for("daskjobs", "done", "Accepted", False, "Unreadable")
    space.patch("daskjobs", "done", {"spec": {"cluster": {"spec": cluster}}})
    children = {each["metadata"]["uid"] for each in space.list("deployments")}

    edited = {"daskclusters": "c", "daskworkergroups": "c-default"}
    for plural, name in edited.items():
        make_deep(space, plural, name, {"worker": deep_workers(0)}, depth=300)
        space.wait_for(plural, name, "Accepted", False, "Unreadable")
    for plural, name in edited.items():
        space.patch(plural, name, {"spec": {"worker": unplaced_workers(1)}})
    for plural, name in edited.items():
        space.wait_for(plural, name, "Accepted", True)
    until("the job's record as it was", lambda: space.status("daskjobs", "done") == record)
    assert {each["metadata"]["uid"] for each in space.list("deployments")} == children
    assert space.names("pods", "dask.org/component=job-runner") == set()
