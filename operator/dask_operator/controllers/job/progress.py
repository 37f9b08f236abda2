"""Derives a job's next status from its runner pod. `jobStatus` only moves forward. Nothing here does I/O."""

from dataclasses import dataclass

from msgspec.structs import replace

from dask_autoscaler.kube.objects import EPOCH, ContainerStatus, Pod, instant
from dask_autoscaler.text import count
from dask_operator.controllers.shared.conditions import condition
from dask_operator.manifests.job import main_containers, own_containers, runner_key
from dask_operator.resources.job import STAGES, Job, JobStatus

FIRST_RETRY_DELAY, LONGEST_RETRY_DELAY = 10, 360


@dataclass(frozen=True)
class _RunnerFailure:
    reason: str
    message: str
    # False if the kubelet restarts the container in the same pod.
    final: bool = True


def advance(job: Job, runner: Pod | None, has_cluster: bool, now: float, *, is_lost: bool = False) -> JobStatus:
    """The job's next status. `runner` is None if there is no runner pod, or only a dismissed one.

    `is_lost` says that the runner has gone down with its node, which its status cannot show.
    """
    status = job.status
    if status.finished:
        return status
    status = _advance_to(replace(status, conditions=()), "JobCreated")
    main = _main_status(job, runner) if runner else None
    if runner and main and _succeeded(runner, main):
        return _finish(_with_runner(job, status, runner, main, has_cluster), "Successful", "Completed", "", now)
    if job.spec.suspend:
        return _dismiss(replace(status, active_since=None), runner)
    status = replace(status, active_since=status.active_since or instant(now))
    if runner:
        status = _with_runner(job, status, runner, main, has_cluster)
    if failure := _lost_with_node(runner) if runner and is_lost else _find_failure(job, runner, main):
        status = _count_failure(job, status, runner, main, failure, now)
    if not status.finished and now >= active_deadline(job, status):
        message = f"the job was active for more than {job.spec.active_deadline_seconds}s"
        return _finish(status, "Failed", "DeadlineExceeded", message, now)
    return status


def active_deadline(job: Job, status: JobStatus) -> float:
    limit = job.spec.active_deadline_seconds
    # The stored time is rounded down to the second.
    return status.active_since.timestamp() + 1 + limit if limit and status.active_since else float("inf")


def has_ended(job: Job, runner: Pod) -> bool:
    """Whether the main container has ended and will not be restarted, even if sidecars still run."""
    main = _main_status(job, runner)
    return runner.finished or (main is not None and _has_ended_for_good(runner, main))


def has_running_sidecar(job: Job, runner: Pod) -> bool:
    """Whether any of the user's containers has not ended. Proxies and injected containers do not count."""
    names = own_containers(job)
    own = (container for container in runner.status.container_statuses if container.name in names)
    return not all(_has_ended_for_good(runner, container) for container in own)


def _has_ended_for_good(runner: Pod, container: ContainerStatus) -> bool:
    ended = container.state.terminated
    return ended is not None and (not ended.exit_code or runner.spec.restart_policy == "Never")


def _main_status(job: Job, runner: Pod) -> ContainerStatus | None:
    """Of several main containers: one that has failed, else one that has not ended, else the last to end."""

    def precedence(container: ContainerStatus) -> tuple[int, float]:
        ended = container.state.terminated
        if ended and not ended.exit_code:
            return 2, -(ended.finished_at or EPOCH).timestamp()
        not_running = container.state.running is None
        return (0 if _has_just_failed(container) else 1), not_running

    names = main_containers(job)
    mains = (container for container in runner.status.container_statuses if container.name in names)
    return min(mains, key=precedence, default=None)


def _has_just_failed(container: ContainerStatus) -> bool:
    ended = container.state.terminated or (container.state.waiting and container.last_state.terminated)
    return bool(ended and ended.exit_code)


def _succeeded(runner: Pod, main: ContainerStatus) -> bool:
    ended = main.state.terminated
    if ended is None or ended.exit_code:
        return False
    # A program may exit 0 on SIGTERM without having done its work, so it must have ended before the deletion began.
    return ended.finished_at is None or ended.finished_at.timestamp() < runner.deletion_began


def _lost_with_node(runner: Pod) -> _RunnerFailure:
    return _RunnerFailure("NodeLost", f"the runner was lost with its node {runner.spec.node_name}, which is NotReady")


def _find_failure(job: Job, runner: Pod | None, main: ContainerStatus | None) -> _RunnerFailure | None:
    status = job.status
    # dask-kubernetes stores only the runner's name, with no UID and no observedGeneration.
    had_runner = status.runner_uid or (status.job_runner_pod_name and not status.observed_generation)
    if runner is None or runner.deleting:
        return _RunnerFailure("RunnerDeleted", "the runner pod was deleted") if had_runner or runner else None
    ended = main and (main.state.terminated or main.last_state.terminated)
    how = f"container {main.name} exited with code {ended.exit_code} ({ended.reason})" if main and ended else ""
    if has_ended(job, runner):
        return _RunnerFailure("RunnerFailed", runner.status.message or how or "the runner pod failed")
    if _restarts(runner, main):
        return _RunnerFailure("RunnerFailed", how or "a sidecar container failed", final=False)
    return None


def _restarts(runner: Pod | None, main: ContainerStatus | None) -> int:
    """Restarts of all the pod's containers, plus one if the main container has failed and not been restarted yet.

    With `restartPolicy: Never` only native sidecars restart, and a Kubernetes Job does not count that.
    """
    if runner is None or main is None or runner.spec.restart_policy == "Never":
        return 0
    failing_inits = runner.status.init_container_statuses if runner.status.phase == "Pending" else ()
    restarted = (*runner.status.container_statuses, *failing_inits)
    return sum(container.restart_count for container in restarted) + _has_just_failed(main)


def _count_failure(
    job: Job, status: JobStatus, runner: Pod | None, main: ContainerStatus | None, failure: _RunnerFailure, now: float
) -> JobStatus:
    limit = job.spec.backoff_limit
    failures = status.failed + max(_restarts(runner, main), 1)
    if limit is not None and failures > limit:
        message = f"{failure.message}; {count(failures, 'failure')} in all"
        return _finish(replace(status, failed=failures), "Failed", "BackoffLimitExceeded", message, now)
    if not failure.final:
        return status
    if limit is None:
        return _finish(replace(status, failed=failures), "Failed", failure.reason, failure.message, now)
    retry_time = instant(now + min(FIRST_RETRY_DELAY * 2 ** min(failures - 1, 10), LONGEST_RETRY_DELAY))
    return _dismiss(replace(status, failed=failures, retry_time=retry_time), runner)


def _with_runner(
    job: Job, status: JobStatus, runner: Pod, main: ContainerStatus | None, has_cluster: bool
) -> JobStatus:
    status = replace(status, runner_uid=runner.uid, job_runner_pod_name=runner_key(job.key).name, retry_time=None)
    if has_cluster:
        status = _advance_to(replace(status, cluster_name=job.name), "ClusterCreated")
    began = main and (main.state.running or main.state.terminated or main.last_state.terminated)
    if began:
        status = _advance_to(replace(status, start_time=status.start_time or began.started_at), "Running")
    return status


def _dismiss(status: JobStatus, runner: Pod | None) -> JobStatus:
    """Marks the runner as one that we will delete, so that its deletion is not counted as another failure."""
    return replace(status, runner_uid="", dismissed_runner_uid=runner.uid if runner else status.dismissed_runner_uid)


def _advance_to(status: JobStatus, stage: str) -> JobStatus:
    reached = STAGES.index(status.job_status) if status.job_status in STAGES else -1
    return replace(status, job_status=stage) if STAGES.index(stage) > reached else status


def _finish(status: JobStatus, stage: str, reason: str, message: str, now: float) -> JobStatus:
    outcome = condition("Complete" if stage == "Successful" else "Failed", True, reason, message)
    conditions = (outcome, condition("Ready", False, reason, message))
    return replace(status, job_status=stage, end_time=instant(now), conditions=conditions)
