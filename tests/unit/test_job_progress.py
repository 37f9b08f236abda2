"""How a job's status follows its runner pod."""

import msgspec
import pytest
from msgspec.structs import replace

from dask_autoscaler.kube.objects import Pod, instant
from dask_operator.controllers.job.progress import LONGEST_RETRY_DELAY, advance, has_ended
from dask_operator.resources.job import Job

NOW = 10_000
RUNNING = {"running": {"startedAt": instant(NOW - 60)}}
WAITING = {"waiting": {"reason": "CrashLoopBackOff"}}


def exited(code, at=NOW - 1):
    return {"terminated": {"exitCode": code, "startedAt": instant(NOW - 60), "finishedAt": instant(at)}}


def job(status=None, **spec):
    pod = {"spec": {"containers": [{"name": "proxy"}, {"name": "job"}]}}
    parts = {"job": pod, "cluster": {"spec": {"scheduler": pod, "worker": pod}}}
    return msgspec.convert({"metadata": {"name": "j"}, "spec": parts | spec, "status": status or {}}, Job)


def runner(state=None, *, last=None, restarts=0, sidecar=RUNNING, policy="OnFailure", metadata=None, **status):
    main = {"name": "job", "state": state, "lastState": last or {}, "restartCount": restarts}
    containers = [{"name": "proxy", "state": sidecar}, main] if state else []
    body = {
        "metadata": {"name": "j-runner", "uid": "runner"} | (metadata or {}),
        "spec": {"restartPolicy": policy},
        "status": {"phase": "Running" if state else "Pending", "containerStatuses": containers} | status,
    }
    return msgspec.convert(body, Pod)


def after(start, *runners, has_cluster=True, now=NOW):
    """The job after a reconcile with each of these runner pods in turn."""
    for each in runners:
        start = replace(start, status=advance(start, each, has_cluster, now))
    return start


def outcome(ended):
    return ended.status.job_status, ended.status.conditions[0].reason


def test_a_job_passes_through_the_stages_and_fields_that_flyte_reads():
    seen = [None, runner(), runner(RUNNING), runner(exited(0))]
    stages = [after(job(), *seen[: count + 1]).status.job_status for count in range(len(seen))]
    assert stages == ["JobCreated", "ClusterCreated", "Running", "Successful"]
    status = after(job(), *seen).status
    assert (status.cluster_name, status.job_runner_pod_name) == ("j", "j-runner")
    assert (status.start_time, status.end_time) == (instant(NOW - 60), instant(NOW))


def test_the_stage_never_moves_backwards():
    assert after(after(job(), runner(RUNNING)), runner(), has_cluster=False).status.job_status == "Running"


@pytest.mark.parametrize("code", [0, 1])
def test_a_finished_job_never_changes(code):
    ended = after(job(), runner(exited(code), policy="Never"))
    assert ended.status.finished
    assert after(ended, None, runner(RUNNING), runner(exited(1 - code)), now=NOW + 100) == ended


def test_only_the_main_container_ends_a_job():
    for code in (0, 1):
        assert not after(job(), runner(RUNNING, sidecar=exited(code), policy="Never")).status.finished
    assert outcome(after(job(), runner(exited(0), sidecar=RUNNING))) == ("Successful", "Completed")


@pytest.mark.parametrize(
    ("ended_at", "expected"), [(NOW - 11, ("Successful", "Completed")), (NOW - 9, ("Failed", "RunnerDeleted"))]
)
def test_exiting_0_is_success_only_before_the_pod_was_told_to_stop(ended_at, expected):
    deleted_ten_seconds_ago = {"deletionTimestamp": instant(NOW + 20), "deletionGracePeriodSeconds": 30}
    assert outcome(after(job(), runner(exited(0, ended_at), metadata=deleted_ten_seconds_ago))) == expected


def test_without_a_backoff_limit_a_runner_may_restart_but_gets_no_second_pod():
    assert not after(job(), runner(WAITING, last=exited(1), restarts=50)).status.finished
    assert outcome(after(job(), runner(exited(3), policy="Never"))) == ("Failed", "RunnerFailed")
    assert outcome(after(job(), runner(RUNNING), None)) == ("Failed", "RunnerDeleted")


def test_an_evicted_runner_fails_the_job_with_the_kubelets_message():
    ended = after(job(), runner(phase="Failed", message="The node was low on memory"))
    assert ended.status.conditions[0].message == "The node was low on memory"


def test_deleting_a_runner_that_dask_kubernetes_made_also_fails_the_job():
    adopted = job({"jobStatus": "Running", "jobRunnerPodName": "j-runner"})
    assert outcome(after(adopted, None)) == ("Failed", "RunnerDeleted")


def test_a_restart_counts_once_however_often_it_is_seen():
    first_failure = [runner(exited(1)), runner(WAITING, last=exited(1)), runner(RUNNING, last=exited(1), restarts=1)]
    retried = after(job(backoffLimit=1), *first_failure, *first_failure[-1:])
    assert not retried.status.finished
    ended = after(retried, runner(exited(1), restarts=1))
    assert (*outcome(ended), ended.status.failed) == ("Failed", "BackoffLimitExceeded", 2)


def test_a_failing_init_container_counts_against_the_limit():
    stuck = runner({"waiting": {}}, phase="Pending", initContainerStatuses=[{"name": "init", "restartCount": 3}])
    assert outcome(after(job(backoffLimit=2), stuck)) == ("Failed", "BackoffLimitExceeded")


def test_a_failed_pod_is_dismissed_and_its_deletion_is_not_a_second_failure():
    status = after(job({"observedGeneration": 1}, backoffLimit=1), runner(exited(1), policy="Never"), None).status
    assert (status.finished, status.failed, status.dismissed_runner_uid) == (False, 1, "runner")


@pytest.mark.parametrize(("earlier", "delay"), [(0, 10), (3, 80), (5000, LONGEST_RETRY_DELAY)])
def test_the_wait_for_the_next_pod_doubles_up_to_a_limit(earlier, delay):
    failed = after(job({"failed": earlier}, backoffLimit=10_000), runner(exited(1), policy="Never"))
    assert failed.status.retry_time == instant(NOW + delay)


def test_the_active_deadline_never_comes_early():
    started = after(job(activeDeadlineSeconds=10), runner(RUNNING), now=NOW + 0.9)
    assert not after(started, runner(RUNNING), now=NOW + 10.8).status.finished
    assert outcome(after(started, runner(RUNNING), now=NOW + 11)) == ("Failed", "DeadlineExceeded")


def test_suspending_is_no_failure_and_resuming_starts_the_deadline_afresh():
    active = after(job({"observedGeneration": 1}, activeDeadlineSeconds=10), runner(RUNNING))
    suspended = after(replace(active, spec=replace(active.spec, suspend=True)), runner(RUNNING), None, now=NOW + 100)
    assert suspended.status.dismissed_runner_uid == "runner"
    resumed = after(replace(suspended, spec=active.spec), None, now=NOW + 200).status
    assert (resumed.finished, resumed.failed, resumed.active_since) == (False, 0, instant(NOW + 200))


@pytest.mark.parametrize("spec", [{"suspend": True}, {"activeDeadlineSeconds": 1}])
def test_work_that_is_done_counts_though_the_job_is_suspended_or_late(spec):
    late = job({"activeSince": instant(NOW - 100)}, **spec)
    assert outcome(after(late, runner(exited(0)))) == ("Successful", "Completed")


def test_a_container_that_will_be_restarted_has_not_ended():
    assert not has_ended(job(), runner(exited(1)))
    assert has_ended(job(), runner(exited(1), policy="Never"))
    assert has_ended(job(), runner(exited(0)))


def job_of(*names, **annotations):
    pod = {"metadata": {"annotations": annotations}, "spec": {"containers": [{"name": name} for name in names]}}
    return job(job=pod)


def pod_where(**states):
    statuses = [{"name": name.replace("_", "-"), "state": state} for name, state in states.items()]
    return runner(RUNNING, policy="Never", containerStatuses=statuses)


@pytest.mark.parametrize("main", ["job-runner", "polyaxon-main"])
def test_a_platforms_container_is_the_main_one_even_if_it_is_not_listed_first(main):
    start = job_of("helper", main)
    assert not after(start, pod_where(helper=exited(0), **{main: RUNNING})).status.finished
    assert after(start, pod_where(helper=RUNNING, **{main: exited(0)})).status.job_status == "Successful"


def test_where_nothing_names_the_main_container_all_but_proxies_must_succeed():
    def stage(**states):
        pod = pod_where(istio_proxy=RUNNING, injected=RUNNING, **states)
        return after(job_of("first", "second", "istio-proxy"), pod).status.job_status

    assert stage(first=exited(0), second=RUNNING) == "Running"
    assert stage(first=exited(0), second=exited(1)) == stage(first=exited(1), second=RUNNING) == "Failed"
    assert stage(first=exited(0), second=exited(0)) == "Successful"


def test_an_annotation_names_the_main_container():
    named = job_of("job", "work", **{"kubectl.kubernetes.io/default-container": "work"})
    assert after(named, pod_where(job=RUNNING, work=exited(0))).status.job_status == "Successful"


def test_a_native_sidecars_restart_is_no_failure_where_nothing_else_restarts():
    restarted = [{"name": "log", "state": RUNNING, "restartCount": 1}]
    initializing = {"waiting": {"reason": "PodInitializing"}}
    pod = runner(initializing, sidecar=initializing, policy="Never", phase="Pending", initContainerStatuses=restarted)
    assert after(job(backoffLimit=0), pod, runner(exited(0), policy="Never")).status.job_status == "Successful"
