"""A DaskJob runs to a result, whatever its runner does."""

import pytest

from dask_operator.controllers.job.controller import PROXY_GRACE
from harness.specs import pod, scheduler, sleeper, unplaced_scheduler, unplaced_workers, workers
from harness.waiting import stays, until

JOB = ("daskjobs", "j")


def start_job(space, runner, cluster=None, **fields):
    cluster = cluster or {"worker": unplaced_workers(1), "scheduler": unplaced_scheduler()}
    space.create("DaskJob", "j", {"job": {"spec": runner}, "cluster": {"spec": cluster}, **fields})


def wait_for_stage(space, stage, name="j"):
    until(stage, lambda: space.status("daskjobs", name).get("jobStatus") == stage)
    return space.status("daskjobs", name)


def wait_for_clean_up(space):
    until("the cluster to go", lambda: not space.list("daskclusters") and not space.list("deployments"))


def test_kubectl_shows_the_workers_that_run(space, tmp_path):
    def column():
        return space.kubectl("get", "daskjobs", "--no-headers").split()[2]

    runner = pod("job", ["sh", "-c", f"until [ -e {tmp_path}/go ]; do sleep 0.1; done"])
    start_job(space, runner, {"worker": workers(0), "scheduler": scheduler()}, autoscaler={"minimum": 1})
    until("a worker", lambda: space.status(*JOB).get("workers"))
    assert column() == "1"
    (tmp_path / "go").touch()
    wait_for_stage(space, "Successful")
    assert column() == "0"


def test_a_runner_that_ends_at_once_succeeds_and_the_ttl_removes_the_job(space):
    start_job(space, pod("job", ["true"]))
    wait_for_stage(space, "Successful")
    wait_for_clean_up(space)
    space.patch(*JOB, {"spec": {"ttlSecondsAfterFinished": 1}})
    until("the job and its runner to go", lambda: not space.list("daskjobs") and not space.list("pods"))


def containers(**commands):
    return {"containers": [pod(name.replace("_", "-"), args)["containers"][0] for name, args in commands.items()]}


def test_an_uploader_may_finish_and_a_proxy_is_not_waited_for(space, tmp_path):
    upload = ["sh", "-c", 'until [ -e "$0/go" ]; do sleep 0.1; done; touch "$0/uploaded"', str(tmp_path)]
    start_job(space, containers(istio_proxy=["sleep", "600"], job=["true"], upload=upload), ttlSecondsAfterFinished=0)
    wait_for_stage(space, "Successful")
    wait_for_clean_up(space)
    stays("the uploader", lambda: space.status("pods", "j-runner")["phase"] == "Running", seconds=PROXY_GRACE + 2)
    (tmp_path / "go").touch()
    until("the job to go", lambda: not space.list("daskjobs"))
    assert (tmp_path / "uploaded").exists()


@pytest.mark.parametrize(("main", "phase"), [("job", "Failed"), ("job-runner", None)])
def test_a_sidecar_that_outlasts_its_grace_is_stopped_and_flyte_is_left_no_failed_pod(space, main, phase):
    start_job(space, None, job={"spec": containers(log=["sleep", "600"], **{main: ["true"]}), "sidecarGracePeriod": 1})
    wait_for_stage(space, "Successful")
    until("the sidecar to stop", lambda: space.status("pods", "j-runner").get("phase") == phase)


def test_with_no_retries_a_script_runs_once(space, tmp_path):
    runs = tmp_path / "runs"
    start_job(
        space, pod("job", ["sh", "-c", f"echo >> {runs}; exit 3"]) | {"restartPolicy": "OnFailure"}, backoffLimit=0
    )
    wait_for_stage(space, "Failed")
    until("the pod to end", lambda: space.status("pods", "j-runner")["phase"] == "Failed")
    assert (runs.read_text(), space.get("pods", "j-runner")["spec"]["restartPolicy"]) == ("\n", "Never")


def test_jobs_under_one_quota_run_in_order_of_age_and_hold_nothing_while_they_wait(space, tmp_path):
    def start(name, **container):
        script = f"echo {name} >> {tmp_path}/starts; until [ -e {tmp_path}/{name} ]; do sleep 0.1; done"
        cluster = {"spec": {"worker": unplaced_workers(1), "scheduler": unplaced_scheduler()}}
        space.create(
            "DaskJob", name, {"job": {"spec": pod("job", ["sh", "-c", script], **container)}, "cluster": cluster}
        )

    def owners():
        return {
            each["metadata"]["labels"]["dask.org/cluster-name"]
            for each in space.list("pods")
            if each["status"]["phase"] != "Succeeded"
        }

    defaults = {"type": "Container", "defaultRequest": {"cpu": "1"}}
    space.post("limitranges", {"metadata": {"name": "defaults"}, "spec": {"limits": [defaults]}})
    space.post("resourcequotas", {"metadata": {"name": "q"}, "spec": {"hard": {"cpu": "5"}}})
    until("the quota", lambda: space.status("resourcequotas", "q").get("used"))
    start("huge", resources={"requests": {"cpu": "6"}})
    for name in "cba":
        start(name)
    space.wait_for("daskjobs", "huge", "Ready", False, "QuotaExceeded", "6 of requests.cpu")
    space.wait_for("daskjobs", "b", "Ready", False, "QuotaExceeded", "3 of requests.cpu under ResourceQuota q")
    space.wait_for("daskjobs", "a", "Ready", False, "QuotaExceeded", "behind 1 older job: b")
    for name in "cba":
        wait_for_stage(space, "Running", name)
        until(f"only {name} to have pods", lambda name=name: owners() == {name})
        (tmp_path / name).touch()
    assert (tmp_path / "starts").read_text().split() == list("cba")


def test_a_deleted_runner_fails_the_job(space):
    start_job(space, sleeper("job"))
    wait_for_stage(space, "Running")
    space.delete("pods", "j-runner")
    space.wait_for(*JOB, "Failed", True, "RunnerDeleted")
    wait_for_clean_up(space)


@pytest.mark.parametrize("policy", ["Never", "OnFailure"])
def test_failures_are_retried_up_to_the_backoff_limit(space, tmp_path, policy):
    runs = tmp_path / "runs"
    start_job(space, pod("job", ["sh", "-c", f"echo >> {runs}; exit 3"]) | {"restartPolicy": policy}, backoffLimit=1)
    space.wait_for(*JOB, "Failed", True, "BackoffLimitExceeded", "code 3")
    assert wait_for_stage(space, "Failed")["failed"] == 2
    assert len(runs.read_text()) >= 2


def test_a_job_can_be_suspended_resumed_and_given_a_deadline(space):
    start_job(space, sleeper("job"), suspend=True)
    space.wait_for(*JOB, "Suspended", True)
    assert space.list("pods") == space.list("daskclusters") == []
    space.patch(*JOB, {"spec": {"suspend": False}})
    wait_for_stage(space, "Running")
    space.patch(*JOB, {"spec": {"suspend": True}})
    until("the runner and the cluster to go", lambda: not space.list("pods") and not space.list("daskclusters"))
    assert space.status(*JOB)["jobStatus"] == "Running"
    space.patch(*JOB, {"spec": {"suspend": False, "activeDeadlineSeconds": 2}})
    space.wait_for(*JOB, "Failed", True, "DeadlineExceeded")
    wait_for_clean_up(space)


def test_the_runner_and_the_scheduler_get_the_quota_before_the_workers(space):
    space.post("resourcequotas", {"metadata": {"name": "tight"}, "spec": {"hard": {"pods": "3"}}})
    until("the quota", lambda: space.status("resourcequotas", "tight").get("used"))
    start_job(space, sleeper("job"), {"worker": unplaced_workers(5), "scheduler": scheduler()})
    space.wait_for(*JOB, "Ready", False, "QuotaExceeded")
    components = sorted(each["metadata"]["labels"]["dask.org/component"] for each in space.list("pods"))
    assert components == ["job-runner", "scheduler", "worker"]
