"""examples/replica-cap.yaml. The other examples are run with the guides that show them."""

import pytest

from harness.space import Refused
from harness.specs import ROOT, sleeper, unplaced_scheduler, unplaced_workers
from harness.waiting import until
from tests.support import chart

CAP_LABEL = "dask.org/max-replicas"


def refusal_of(write):
    try:
        write()
    except Refused as refusal:
        return str(refusal)
    return ""


def create_job(space, name, replicas=1, autoscaler=None, **cluster):
    parts = {"scheduler": unplaced_scheduler(), "worker": unplaced_workers(replicas), **cluster}
    spec = {"job": {"spec": sleeper("job")}, "cluster": {"spec": parts}, "autoscaler": autoscaler, "suspend": True}
    space.create("DaskJob", name, spec)


def test_the_cap_refuses_every_way_of_asking_for_more_and_nothing_else(space, start_operator):
    def label(cap):
        space.call("PATCH", f"/api/v1/namespaces/{space.name}", {"metadata": {"labels": {CAP_LABEL: cap}}})

    def scale(plural, name, replicas):
        space.patch(plural, f"{name}/scale", {"spec": {"replicas": replicas}})

    def edit(plural, name, **spec):
        space.patch(plural, name, {"spec": spec})

    space.cluster(unplaced_workers(5), unplaced_scheduler(), name="old")
    space.autoscale(6, None, name="old", cluster="old")
    space.create("DaskWorkerGroup", "old", {"cluster": "old", "worker": unplaced_workers(5)}, finalizers=["a.b/c"])
    create_job(space, "old-job", 5, {})
    # The policy binds only namespaces that have the label, so other tests do not notice it.
    policy = (ROOT / "examples/replica-cap.yaml").read_text()
    policy = policy.replace(
        f"serviceaccount:dask-autoscaler:{chart.RELEASE}", f"serviceaccount:default:{chart.RELEASE}"
    )
    space.sandbox.kubectl("apply", "-f", "-", stdin=policy)
    space.callback(space.sandbox.kubectl, "delete", "-f", "-", stdin=policy)
    label("3")
    too_many = {"apiVersion": "kubernetes.dask.org/v1", "kind": "DaskAutoscaler", "metadata": {"name": "trial"}}
    too_many["spec"] = {"cluster": "c"}

    def trial():
        return refusal_of(lambda: space.call("POST", space.path("daskautoscalers"), too_many, dryRun="All"))

    assert f"namespace {space.name} allows a worker group at most 3 pods" in until("the policy", trial)

    # KubeCluster sends null for what the user has left out.
    space.cluster(unplaced_workers(None), unplaced_scheduler())
    space.group("extra", unplaced_workers(3))
    space.autoscale(None, 3)
    create_job(space, "job", 3, {"maximum": 3})
    create_job(space, "fixed-job")
    refused = [
        ("replicas is 4", lambda: space.cluster(unplaced_workers(4), name="new")),
        ("replicas is 4", lambda: space.group("new", unplaced_workers(4))),
        ("replicas is 4", lambda: create_job(space, "new", 4)),
        ("replicas is 4", lambda: space.edit(worker={"replicas": 4})),
        ("replicas is 4", lambda: space.scale(4, "extra")),
        ("replicas is 4", lambda: scale("daskclusters", "c", 4)),
        ("replicas is 4", lambda: scale("daskworkergroups", "extra", 4)),
        ("replicas is 6", lambda: space.scale(6, "old")),
        ("scale is 4", lambda: space.edit(scale=4)),
        ("scale is 4", lambda: create_job(space, "new", scale=4)),
        ("maximum is 4", lambda: space.autoscale(0, 4, name="new")),
        ("maximum is 4", lambda: edit("daskjobs", "job", autoscaler={"maximum": 4})),
        ("maximum is unset, which means 100", lambda: space.autoscale(None, None, name="new")),
        ("maximum is unset, which means 100", lambda: edit("daskautoscalers", "c", maximum=None)),
        ("maximum is unset, which means 100", lambda: edit("daskjobs", "fixed-job", autoscaler={})),
        ("maximum is unset, which means 100", lambda: edit("daskautoscalers", "old", workerGroup="extra")),
        ("maximum is unset, which means 101", lambda: edit("daskautoscalers", "old", minimum=101)),
    ]
    for cause, write in refused:
        with pytest.raises(Refused, match=f"{cause}, but namespace"):
            write()

    scale("daskclusters", "c", 3)
    scale("daskworkergroups", "extra", 0)
    scale("daskworkergroups", "old", 4)
    edit("daskclusters", "old", idleTimeout="1h")
    edit("daskautoscalers", "old", scaleDownDelay="1m")
    edit("daskjobs", "old-job", backoffLimit=1)

    start_operator()
    space.wait_for_size(3)
    space.wait_for_size(6, "old-default")

    label("ten")
    until("the new label", lambda: 'is "ten": ask an administrator to set it to a whole number' in trial())
    space.delete("daskworkergroups", "old")
    space.patch("daskworkergroups", "old", {"metadata": {"finalizers": None}})
    assert not space.find("daskworkergroups", "old")
    label(None)
    until("no cap", lambda: not trial())
