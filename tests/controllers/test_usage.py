"""The usage record against what the test has counted itself, and the report that is made from it."""

import json
import time

import msgspec
import pytest

from dask_operator.cli.prices import SITE_PRICES
from harness.bill import PodBill
from harness.program import complaint, run
from harness.specs import pod, scheduler, workers
from harness.waiting import until
from tests.support import chart
from tests.support.usage import short_run


def viewer(space, tmp_path):
    """The flags of someone who has the `view` role in this namespace, and nothing else."""
    space.kubectl("create", "serviceaccount", "viewer")
    space.kubectl("create", "rolebinding", "viewer", "--clusterrole=view", f"--serviceaccount={space.name}:viewer")
    token = space.kubectl("create", "token", "viewer").strip()
    return [f"--kubeconfig={space.sandbox.write_kubeconfig(tmp_path / 'viewer', token, space.name)}"]


def stop(operator):
    operator.process.terminate()
    until("the operator to stop", lambda: operator.process.poll() is not None)


def test_the_totals_are_those_that_the_test_counts_through_a_stop_and_a_crash(space, operator, tmp_path):
    def timed_nap(seconds):
        began = time.time()
        time.sleep(seconds)
        return time.time() - began

    def compute(count):
        seconds = sum(client.gather(client.map(timed_nap, [0.5] * count, pure=False)))
        counted.append(seconds)
        return seconds

    def metered(seconds):
        until("the task-seconds", lambda: operator.metric("task_seconds_total") >= 0.95 * seconds)

    counted, flags = [], viewer(space, tmp_path)
    worker = workers(2, pod_fields=space.on_scarce_node)
    worker["spec"]["containers"][0]["resources"] = {"requests": {"cpu": "500m", "memory": "2Gi"}}
    with PodBill(space) as bill:
        space.cluster(worker)
        # Or the pods could start between two reconciles, and none would see them starting.
        space.wait_for("daskworkergroups", "c-default", "PodsHealthy", False, "Unschedulable")
        space.provide_node()
        client = space.connect(2)
        space.wait_for("daskclusters", "c", "WorkersReady", True)
        metered(compute(8))
        stop(operator)
        compute(6)
        operator.start()
        operator.wait_until_ready()
        compute(4)
        operator.restart()
        operator.wait_until_ready()
        until("both pods", lambda: operator.metric("pods", state="joined") == 2)
        metered(compute(8))
        space.autoscale(0, 2, scaleDownDelay=0)
        until("no Deployment", lambda: not space.deployments())
    assert "had nothing to do" in space.wait_for_events("ScaledDown")[0]
    stop(operator)

    report = json.loads(run("report", "c", "-ojson", "--price=cpu=3600,memory=1800", *flags).stdout)
    (group,) = report["clusters"][0]["groups"]
    totals = group["totals"]
    assert totals["taskSeconds"] == pytest.approx(sum(counted), rel=0.03)
    assert totals["podSeconds"] == pytest.approx(bill.worker_seconds, rel=0.1, abs=5)
    assert totals["cost"] == pytest.approx(1.5 * (totals["podSeconds"] - totals["unscheduledSeconds"]), rel=0.01)
    states = {state for state, seconds in totals["podSecondsByState"].items() if seconds}
    assert states >= {"starting", "busy", "idle", "unknown"}
    assert (group["decisions"][-1]["after"], group["decisions"][-1]["reason"]) == (0, "Idle")
    assert (
        len([each for each in space.requests(for_records=True) if each["verb"] in ("create", "patch")])
        <= 2 + bill.worker_seconds // 120
    )

    text = run("report", "c", "--what-if=maximum=1", *flags).stdout
    assert "replayed with maximum=1" in text
    assert "A replay cannot know" in text
    assert "<svg" in run("report", "c", "-ohtml", *flags).stdout
    assert f"{space.name}  c     DaskCluster" in run("report", *flags).stdout
    assert "forbidden" in complaint("report", "-A", *flags)
    assert "nothing is recorded of 'other'" in complaint("report", "other", *flags)


def test_with_no_retention_a_jobs_record_lasts_as_long_as_it_does(space, operator, tmp_path):
    operator.kill()
    operator.start("--usage-retention=0")
    script = "import time, distributed; c = distributed.Client(timeout=90); c.gather(c.map(time.sleep, [1, 2]))"
    cluster = {"spec": {"worker": workers(1, pod_fields=space.on_scarce_node), "scheduler": scheduler()}}
    space.create("DaskJob", "j", {"job": {"spec": pod("job", ["python", "-c", script])}, "cluster": cluster})
    # The pod's time counts from when the operator sees it, which must be before its tasks begin.
    space.wait_for("daskworkergroups", "j-default", "PodsHealthy", False, "Unschedulable")
    space.provide_node()
    usage = until("its usage", lambda: space.status("daskjobs", "j").get("usage"))
    assert 3 == usage["taskSeconds"] < usage["workerPodSeconds"]
    until("its cluster to go", lambda: not space.list("daskclusters") and not space.list("deployments"))
    until("its record", lambda: space.list("daskusagerecords"))

    flags = viewer(space, tmp_path)
    (reported,) = json.loads(run("report", "j", "-ojson", *flags).stdout)["clusters"]
    assert reported["kind"] == "DaskJob"
    assert reported["totals"]["podSeconds"] == pytest.approx(usage["workerPodSeconds"], abs=1)
    assert "job, Successful" in run("status", "j", *flags).stdout
    space.delete("daskjobs", "j")
    until("its record to go", lambda: not space.list("daskusagerecords"))


def test_a_viewer_gets_the_sites_prices_from_the_chart_and_can_override_one(
    control_plane, operator_token, space, tmp_path
):
    def cost(*more):
        done = run("report", "-ojson", *flags, *more)
        return json.loads(done.stdout)["clusters"][0]["totals"]["cost"], done.stderr

    flags, record = viewer(space, tmp_path), short_run("c", time.time() - 200)
    space.create("DaskUsageRecord", "c-default", {"cluster": "c", "record": msgspec.to_builtins(record)})
    until("the viewer's role", lambda: run("report", *flags).returncode == 0)
    assert cost() == (None, "")

    # Helm's --set gives a fraction as text.
    prices = {"cpu": 36, "memory": "0.9", "example.com/fpga": 1e-5, "ephemeral-storage": 0}
    public = [each for each in chart.render(usage={"prices": prices}) if each["metadata"]["name"] == SITE_PRICES.name]
    for manifest in public:
        space.call("POST", chart.path_of(manifest).rpartition("/")[0], manifest)
    assert until("the prices", lambda: cost()[0]) == 1.1
    assert cost("--price=cpu=72") == (2.1, "")

    space.call("PATCH", chart.path_of(public[0]), {"data": {"prices": "cpu=4 cents"}})
    without_theirs, warning = cost("--price=cpu=72")
    assert without_theirs == 2
    assert "ConfigMap kube-public/dask-autoscaler-prices: '4 cents' for cpu is not an amount" in warning


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--price=cpu"], "NAME=VALUE"),
        (["--price=cpu=$1"], "not an amount"),
        (["--price=gpu=1"], "nvidia.com/gpu"),
        (["--since=a week"], "not a duration"),
        (["--what-if=maximum=3"], "give its name"),
        (["c", "--what-if=maximun=3"], "choose from minimum"),
        (["c", "--what-if=maximum=many"], "whole number"),
        (["c", "--what-if=optimizeFor=Fast"], "choose Cost or"),
        (["-l", "team=a b"], "not a label selector"),
        (["--by=team=ocean"], "not the key of a label"),
        (["c,d"], "not a Kubernetes name"),
    ],
)
def test_a_wrong_flag_is_one_line(arguments, cause):
    assert cause in complaint("report", *arguments)
