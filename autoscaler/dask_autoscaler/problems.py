"""Problems as values, and those of pods in Kubernetes' own words."""

from msgspec import Struct

from dask_autoscaler.dask_command import old_program_role
from dask_autoscaler.kube.objects import Container, ContainerStatus, Deployment, Pod, StateDetail, find_condition
from dask_autoscaler.text import some_of

UNSCHEDULABLE, GATED, QUOTA_EXCEEDED = "Unschedulable", "SchedulingGated", "QuotaExceeded"
CRASH_LOOP, PLUGIN_FAILED = "CrashLoopBackOff", "PluginFailed"
OOM_REPORTED_FOR = 600.0
_ON_ITS_WAY = ("", "ContainerCreating", "PodInitializing")
_COMMAND_NOT_FOUND = 127


class Problem(Struct, frozen=True):
    """`reason` is one stable word, which code may compare. `message` is only for people."""

    reason: str
    message: str
    # For a pod: whether more pods would only fail in the same way. Unschedulable pods do not block growth, since they
    # are what makes a node autoscaler add nodes.
    blocks_growth: bool = True


def find_problem(deployment: Deployment, pod: Pod | None, now: float) -> Problem | None:
    if pod is None:
        failure = find_condition(deployment.status.conditions, "ReplicaFailure")
        if failure is None or failure.status != "True":
            return None
        return Problem(QUOTA_EXCEEDED if "exceeded quota" in failure.message else "FailedCreate", failure.message)
    return find_pod_problem(pod, now)


def find_pod_problem(pod: Pod, now: float) -> Problem | None:
    if gates := [str(gate.get("name")) for gate in pod.spec.scheduling_gates]:
        message = f"pod {pod.name} is waiting for admission, held by the scheduling gate {some_of(gates)}"
        return Problem(GATED, message, blocks_growth=False)
    scheduled = find_condition(pod.status.conditions, "PodScheduled")
    if scheduled and scheduled.status == "False" and scheduled.reason == UNSCHEDULABLE:
        return Problem(UNSCHEDULABLE, scheduled.message, blocks_growth=False)
    statuses = (*pod.status.init_container_statuses, *pod.status.container_statuses)
    return next(filter(None, (_container_problem(pod, status, now) for status in statuses)), None)


def _container_problem(pod: Pod, status: ContainerStatus, now: float) -> Problem | None:
    where = f"container {status.name} of pod {pod.name}"
    waiting, ended = status.state.waiting, status.last_end
    since_end = now - ended.finished_at.timestamp() if ended and ended.finished_at else OOM_REPORTED_FOR
    backing_off = waiting is not None and waiting.reason == CRASH_LOOP
    if ended and ended.reason == "OOMKilled" and (backing_off or since_end < OOM_REPORTED_FOR):
        return Problem("OOMKilled", f"{where} ran out of memory: raise its limit", status.restart_count > 1)
    # Between two back-offs a crashing container is briefly running or terminated.
    if backing_off or (ended and ended.exit_code and status.restart_count > 1 and since_end < 60):
        cause = f"exit code {ended.exit_code} {ended.message}".strip() if ended else "no exit code"
        detail = f": {waiting.message}" if waiting and waiting.message else ""
        advice = _old_program_advice(pod, status.name, ended)
        return Problem(CRASH_LOOP, f"{advice}{where} keeps stopping ({cause}){detail}")
    if waiting and waiting.reason not in _ON_ITS_WAY:
        reason = "ImagePullBackOff" if waiting.reason == "ErrImagePull" else waiting.reason
        advice = _old_program_advice(pod, status.name, ended) if ended else ""
        return Problem(reason, f"{advice}{where}: {waiting.message or waiting.reason}")
    return None


def _old_program_advice(pod: Pod, name: str, ended: StateDetail | None) -> str:
    """This goes first in a message, because the container's own words can be so long that the end is cut off."""
    container = next((container for container in pod.spec.containers if container.name == name), Container())
    is_command_missing = ended is not None and ended.exit_code == _COMMAND_NOT_FOUND
    role = old_program_role(container, is_command_missing, pod.metadata.labels.get("dask.org/component", ""))
    return f"if the pod runs `dask-{role}`, which Dask 2026.6.0 removed, write `dask {role}` instead; " if role else ""
