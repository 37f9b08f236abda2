"""Detects that a scheduler has crashed, or its pod was deleted by someone else. Nothing here does I/O."""

from msgspec.structs import replace

from dask_autoscaler.model.command import find_command
from dask_autoscaler.model.objects import Condition, ContainerStatus, Pod, StateDetail, instant
from dask_autoscaler.model.snapshot import Snapshot
from dask_autoscaler.model.text import count, format_bytes
from dask_autoscaler.probe.clients import SHUTDOWN_MESSAGE
from dask_operator.controllers.shared.conditions import condition
from dask_operator.resources.cluster import SchedulerInstance

# The SchedulerLost condition stays for a day, because the Event expires after an hour.
REPORTED_FOR = 86400.0


def next_run(
    run: SchedulerInstance, pod: Pod | None, spec_hash: str, answers: bool, last: Snapshot | None, now: float
) -> SchedulerInstance:
    """Update `run` from the scheduler's pod. `last` is the last snapshot of the scheduler that `run` describes."""
    instance = _instance_of(pod)
    if now >= reported_until(run):
        run = replace(run, lost_time=None, loss="")
    if not run.instance:
        # A new scheduler is watched only from its first answer, since before that it has nothing to lose.
        return replace(run, instance=instance, spec_hash=spec_hash) if answers and instance else run
    if run.instance == instance:
        return run
    if spec_hash not in (run.spec_hash, "") or was_shut_down(run, pod):  # it was ended on purpose
        return replace(run, instance="", spec_hash="")
    return SchedulerInstance(lost_time=instant(now), loss=_describe(run, pod, last, now))


def was_shut_down(run: SchedulerInstance, pod: Pod | None) -> bool:
    """Whether the scheduler that `run` describes has ended, and at a client's request."""
    ended = _end_of(run, pod) if run.instance != _instance_of(pod) else None
    return ended is not None and SHUTDOWN_MESSAGE in ended.message


def reported_until(run: SchedulerInstance) -> float:
    return run.lost_time.timestamp() + REPORTED_FOR if run.lost_time else float("inf")


def loss_conditions(run: SchedulerInstance) -> list[Condition]:
    return [condition("SchedulerLost", True, "SchedulerLost", run.loss)] if run.lost_time else []


def _instance_of(pod: Pod | None) -> str:
    """Identifies one scheduler process. Empty if none is running."""
    status = _container_status(pod)
    return f"{pod.name}/{status.restart_count}" if pod and status and status.state.running else ""


def _container_status(pod: Pod | None) -> ContainerStatus | None:
    name = find_command(pod.spec, "scheduler").container.name if pod else None
    return next((each for each in (pod.status.container_statuses if pod else ()) if each.name == name), None)


def _end_of(run: SchedulerInstance, pod: Pod | None) -> StateDetail | None:
    status = _container_status(pod) if pod and pod.name == run.instance.partition("/")[0] else None
    return status.state.terminated or status.last_state.terminated if status else None


def _describe(run: SchedulerInstance, pod: Pod | None, last: Snapshot | None, now: float) -> str:
    name, ended = run.instance.partition("/")[0], _end_of(run, pod)
    how = f"stopped ({ended.reason}, exit code {ended.exit_code})" if ended else "was deleted or evicted"
    return (
        f"The scheduler in pod {name} {how}, seen at {instant(now)}; {_what_was_lost(last)}. Clients must connect again"
    )


def _what_was_lost(last: Snapshot | None) -> str:
    if last is None or not all(worker.described for worker in last.workers):
        return "whatever tasks and results it had are gone"
    if not last.has_work:
        return "it had no task and no result"
    results, size = sum(each.results for each in last.workers), sum(each.held_bytes for each in last.workers)
    running = sum(each.running for each in last.workers)
    tasks = f"{count(running, 'running task')} and all that were waiting" if last.busy else "no task"
    return f"this lost {count(results, 'result')} ({format_bytes(size)}) and {tasks}"
