"""What stays of a cluster that has gone, and what the next one makes of it."""

import json
import re
import time

import msgspec
from distributed import Event
from msgspec.structs import replace

from dask_autoscaler.usage.record import Use
from dask_operator.controllers.shared.usage_history import MOST_DETAILED
from dask_operator.resources.usage import HISTORY_NAME
from harness.program import run
from harness.specs import pod, scheduler, unplaced_workers, workers
from harness.waiting import until
from tests.support.usage import short_run
from tests.support.work import wait_for_orders


def report(space, *flags):
    where = (f"--kubeconfig={space.sandbox.kubeconfig}", f"--namespace={space.name}")
    return json.loads(run("report", "-ojson", *where, *flags).stdout)


def store(space, name, record, **metadata):
    spec = {"cluster": name, "record": msgspec.to_builtins(record)}
    space.create("DaskUsageRecord", f"{name}-default", spec, labels={"dask.org/cluster-name": name}, **metadata)


def test_a_deleted_cluster_stays_in_the_report_and_informs_the_next_of_its_name(space):
    def naps(client, count):
        return client.map(time.sleep, [0.5] * count, pure=False)

    def start(worker):
        labels = {"team": "ocean", "app.kubernetes.io/instance": "argo", "autoscaler.dask.org/workload": "nightly"}
        space.create("DaskCluster", "c", {"worker": worker, "scheduler": scheduler()}, labels=labels)

    def end(client, records):
        client.close()
        space.delete("daskclusters", "c")
        until("its record", lambda: not space.list("pods") and len(space.list("daskusagerecords")) == records)

    start(workers(1))
    client = space.connect(1)
    space.wait_for("daskworkergroups", "c-default", "WorkersReady", True)
    client.gather(naps(client, 4))
    end(client, records=1)

    start(unplaced_workers(0))
    client = space.connect(0)
    space.autoscale(0, 3)
    tasks = naps(client, 100)
    reason = space.wait_for_reason("(as remembered from an earlier run)")["reason"]
    # 50s, and more on a busy machine, where naps run over.
    assert re.search(r"100 tasks would take one pod 5\ds \(as remembered from an earlier run\)", reason)
    # A pod's time counts from when the operator sees it, which is later than when the API server has it.
    space.wait_for("daskworkergroups", "c-default", "PodsHealthy", False, "Unschedulable")
    end(client, records=2)

    found = report(space, "--by=team", "--price=cpu=1")
    (cluster,), (team,) = found["clusters"], found["labels"]
    assert (cluster["totals"]["runs"], round(cluster["totals"]["taskSeconds"]), len(tasks)) == (2, 2, 100)
    assert (team["key"], team["value"], team["totals"]) == ("team", "ocean", cluster["totals"])
    assert cluster["totals"]["schedulerSeconds"] > 0
    assert cluster["totals"]["unscheduledSeconds"] > 0
    assert 30e6 < cluster["groups"][0]["memory"]["peakBytes"] < 400e6
    for record in space.list("daskusagerecords"):
        assert not {"team", "app.kubernetes.io/instance"} & record["metadata"]["labels"].keys()


def test_old_runs_are_folded_once_and_a_record_of_the_first_release_loses_its_owner(space, operator):
    operator.kill()
    now, runs = int(time.time()), MOST_DETAILED + 1
    for number in range(runs):
        store(space, f"run-{number}", short_run(f"run-{number}", now - 200 * (number + 1)))
    store(space, "expired", short_run("expired", now - 100 * 86400))
    live = space.cluster(unplaced_workers(0), scheduler(pod_fields={"nodeSelector": {"nowhere": "true"}}))
    owner = {"apiVersion": live["apiVersion"], "kind": "DaskCluster", "name": "c", "uid": live["metadata"]["uid"]}
    first_release = {"format": 1, "until": now, "periods": [[now - 10, now, [0, 10, 0, 0, 0, 0, 7]]]}
    store(space, "c", first_release, ownerReferences=[owner | {"controller": True}])
    operator.start()

    until("the fold", lambda: len(space.list("daskusagerecords")) == MOST_DETAILED // 2 + 2)
    assert space.find("daskusagerecords", HISTORY_NAME)
    assert space.find("daskusagerecords", "run-0-default")
    assert "ownerReferences" not in space.get("daskusagerecords", "c-default")["metadata"]
    assert report(space, "--since=365d")["namespaces"][0]["totals"]["taskSeconds"] == 55 * runs + 7


def test_a_damaged_record_stays_and_holds_up_neither_a_jobs_end_nor_its_accounting(space):
    damaged = replace(short_run("j", time.time()), totals=Use(busy=1e30))
    store(space, "j", damaged)
    script = "import distributed; c = distributed.Client(timeout=90); distributed.Event('done').wait()"
    cluster = {"spec": {"worker": workers(1), "scheduler": scheduler()}}
    space.create("DaskJob", "j", {"job": {"spec": pod("job", ["python", "-c", script])}, "cluster": cluster})
    with space.connect(1, cluster="j") as client:
        wait_for_orders(client)  # a job that ends before the operator has reached its scheduler has no task time
        client.submit(time.sleep, 1).result()
        Event("done", client).set()
    assert until("its usage", lambda: space.status("daskjobs", "j").get("usage"))["taskSeconds"] == 1
    until("its cluster to go", lambda: not space.list("daskclusters") and not space.list("deployments"))
    assert "is damaged" in space.wait_for_events("UsageNotRecorded")[0]
    assert space.get("daskusagerecords", "j-default")["spec"]["record"]["totals"][1] == 1e30
    until("a record beside it", lambda: len(space.list("daskusagerecords")) == 2)

    space.delete("daskjobs", "j")
    (job,) = report(space)["clusters"]
    assert (job["kind"], round(job["totals"]["taskSeconds"]), job["totals"]["runnerSeconds"] > 1) == (
        "DaskJob",
        1,
        True,
    )
