"""The eviction API, which `kubectl drain` calls, waits for a scheduler that has work and for a job's runner."""

from harness.space import Refused
from harness.specs import pod, scheduler, sleeper, unplaced_scheduler, unplaced_workers, workers
from harness.waiting import until
from tests.support.work import finish


def refusal_to_evict(space, name):
    """Empty if the eviction is allowed. The pod stays either way."""
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
    try:
        space.call("POST", space.path("pods", f"{name}/eviction"), eviction, dryRun="All")
    except Refused as refusal:
        return str(refusal)
    return ""


def wait_until_protected(space, name):
    def is_counted():
        # Every eviction is refused until Kubernetes has counted the pods of a new or changed budget.
        budgets = space.list("poddisruptionbudgets")
        return all(each["status"].get("observedGeneration") == each["metadata"]["generation"] for each in budgets)

    until(f"{name} to be protected", lambda: is_counted() and "disruption budget" in refusal_to_evict(space, name))


def wait_until_evictable(space, name):
    until(f"{name} to be evictable", lambda: not refusal_to_evict(space, name))


def set_readiness(space, name, is_ready):
    space.patch("pods", f"{name}/status", {"status": {"conditions": [{"type": "Ready", "status": str(is_ready)}]}})


def test_a_scheduler_is_protected_while_its_work_is_wanted(space, operator, gate):
    space.cluster(workers(1))
    client = space.connect(1)
    name = space.scheduler_pods()[0]["metadata"]["name"]
    tasks = gate.occupy(client)
    wait_until_protected(space, name)

    set_readiness(space, name, False)
    wait_until_evictable(space, name)
    set_readiness(space, name, True)

    # With two budgets every eviction would fail, whatever they allow.
    theirs = {"maxUnavailable": 1, "selector": {}}
    space.post("poddisruptionbudgets", {"metadata": {"name": "theirs"}, "spec": theirs})
    wait_until_evictable(space, name)
    space.delete("poddisruptionbudgets", "theirs")
    wait_until_protected(space, name)

    def restart_operator():
        operator.restart()
        operator.wait_until_ready()

    (budget,) = space.list("poddisruptionbudgets")
    restart_operator()
    space.edit(networkPolicy={"ingress": [{"from": []}]})  # an invalid spec must not freeze the budget
    space.wait_for("daskclusters", "c", "Accepted", False)
    assert [each["metadata"]["uid"] for each in space.list("poddisruptionbudgets")] == [budget["metadata"]["uid"]]

    def let_an_hour_pass(dask_scheduler):
        has_result = any(each.metrics["managed_bytes"] for each in dask_scheduler.workers.values())
        if is_settled := has_result and dask_scheduler.idle_since is not None:
            dask_scheduler.idle_since -= 3601
        return is_settled

    finish(gate, tasks)
    until("an idle scheduler", lambda: client.run_on_scheduler(let_an_hour_pass))
    restart_operator()
    wait_until_evictable(space, name)
    client.gather(tasks)
    wait_until_protected(space, name)
    client.close()
    wait_until_evictable(space, name)
    space.evict(name)
    assert gate.starts == 1


def test_a_job_is_protected_from_its_start_to_the_end_of_its_upload(space, tmp_path):
    def until_told(name):
        return pod(name, ["sh", "-c", f"until [ -e {tmp_path / name} ]; do sleep 0.1; done"])["containers"]

    runner = {"containers": until_told("job") + until_told("upload") + pod("setup", ["true"])["containers"]}
    cluster = {"spec": {"worker": unplaced_workers(0), "scheduler": scheduler()}}
    space.create("DaskJob", "j", {"job": {"spec": runner}, "cluster": cluster})
    space.wait_for("daskclusters", "j", "Ready", True)
    # The scheduler has no task, and the runner is unready because one of its containers has ended.
    wait_until_protected(space, space.scheduler_pods("j")[0]["metadata"]["name"])
    wait_until_protected(space, "j-runner")

    (tmp_path / "job").touch()
    space.wait_for("daskjobs", "j", "Complete", True)
    until("only the runner's budget", lambda: space.names("poddisruptionbudgets") == {"j-runner-busy"})
    wait_until_protected(space, "j-runner")
    (tmp_path / "upload").touch()
    until("no budget", lambda: not space.list("poddisruptionbudgets"))


def test_no_budget_outlasts_its_pod_its_job_or_the_switch(space, operator):
    cluster = {"spec": {"worker": unplaced_workers(0), "scheduler": unplaced_scheduler()}}
    for name in ("deleted", "orphaned", "running", "crashing"):
        runner = pod("job", ["false"]) if name == "crashing" else sleeper("job")
        space.create("DaskJob", name, {"job": {"spec": runner}, "cluster": cluster})
    until("the budgets", lambda: len(space.list("poddisruptionbudgets")) == 4)
    wait_until_protected(space, "running-runner")
    until("a failure", lambda: any(each["restartCount"] for each in statuses_of(space, "crashing-runner")))
    wait_until_evictable(space, "crashing-runner")

    space.call("DELETE", space.path("daskjobs", "orphaned"), propagationPolicy="Orphan")
    until("the orphan's budget to go", lambda: not space.find("poddisruptionbudgets", "orphaned-runner-busy"))
    operator.kill()
    space.delete("pods", "deleted-runner")
    until("the budget to go with its pod", lambda: not space.find("poddisruptionbudgets", "deleted-runner-busy"))
    wait_until_protected(space, "running-runner")
    operator.start("--no-disruption-budgets")
    until("no budget", lambda: not space.list("poddisruptionbudgets"))


def statuses_of(space, name):
    return space.status("pods", name).get("containerStatuses", ())
