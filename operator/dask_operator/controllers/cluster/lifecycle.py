"""What is known of a cluster's scheduler from one reconcile to the next: whether it is busy, idle or lost.

That decides when it may be replaced or stopped.
"""

import math
from dataclasses import dataclass

from msgspec.structs import replace

from dask_autoscaler.dask_command import find_command
from dask_autoscaler.kube.objects import Condition, ContainerStatus, Pod, StateDetail, instant
from dask_autoscaler.probe.clients import IDLE_TIMEOUT_MESSAGE, SHUTDOWN_MESSAGE
from dask_autoscaler.scheduler.calls import ClientMessage, MessageLevel, MessageSet
from dask_autoscaler.scheduler.monitor import SchedulerPort
from dask_autoscaler.scheduler.snapshot import Snapshot
from dask_autoscaler.text import count, format_bytes, format_duration
from dask_autoscaler.units import LONGEST_DURATION
from dask_operator.controllers.cluster.protection import Protection
from dask_operator.controllers.shared.conditions import condition
from dask_operator.controllers.shared.scheduler_update import reason_to_keep
from dask_operator.resources.cluster import Cluster, SchedulerInstance

LONGEST_IDLE_NOTICE = 60.0
# Workers report tasks and results by heartbeat, so a scheduler must look idle for this long before we believe it.
HEARTBEAT_DELAY = 1.5
# By the message that the probe leaves in the container's status.
_SHUTDOWNS = {SHUTDOWN_MESSAGE: "A client", IDLE_TIMEOUT_MESSAGE: "The scheduler's own --idle-timeout"}


@dataclass
class ClusterState:
    """What the cluster controller remembers about one cluster between reconciles."""

    scheduler: SchedulerPort
    # The scheduler process that is being watched for a loss. This may be newer than the stored status.
    process: SchedulerInstance
    last_snapshot: Snapshot | None = None
    protection: Protection | None = None
    # The `NetworkIsolated` condition, which stands while the spec is invalid or the cluster is being deleted.
    isolation: Condition | None = None
    # Since when `updatePolicy` has allowed replacing an outdated scheduler.
    replaceable_since: float | None = None
    deletion_seen_at: float = math.inf
    suspension_seen_at: float = math.inf
    # The idle deadline that IdleWithResults was posted for, and the earliest that the cluster may end after that.
    warned_of_deadline: float | None = None
    postponed_until: float = -math.inf

    def request_snapshot(self, within: float) -> None:
        """The cluster is reconciled again when the snapshot arrives, even if nothing has changed."""
        self.scheduler.monitor.refresh(self.scheduler, self.scheduler.wake, within)

    def snapshot_after(self, moment: float) -> Snapshot | None:
        snapshot = self.scheduler.view.snapshot
        return snapshot if snapshot and snapshot.taken_at >= moment else None

    def is_idle_after(self, moment: float) -> bool:
        """If the scheduler does not report its idle time, heartbeats must have had time to show a new task."""
        snapshot = self.snapshot_after(moment)
        if snapshot is None or snapshot.busy:
            return False
        return snapshot.idle_since is not None or snapshot.taken_at >= moment + HEARTBEAT_DELAY

    def reason_to_keep_scheduler(self, policy: str, now: float) -> str:
        """Empty once `policy` has allowed a replacement for long enough to rule out a late heartbeat."""
        if why := reason_to_keep(policy, self.scheduler.view):
            self.replaceable_since = None
            return why
        self.replaceable_since = self.replaceable_since or now
        if self.snapshot_after(self.replaceable_since + HEARTBEAT_DELAY):
            return ""
        self.request_snapshot(within=0.5)
        return "the scheduler is about to be replaced"


def idle_deadline(cluster: Cluster, snapshot: Snapshot | None) -> float | None:
    if not cluster.spec.idle_seconds or snapshot is None or snapshot.idle_since is None:
        return None
    # The scheduler's clock may be wrong. It cannot have been idle since before the cluster was created.
    idle_since = min(max(snapshot.idle_since, cluster.created), cluster.created + LONGEST_DURATION)
    return idle_since + cluster.spec.idle_seconds


def idle_notice_period(cluster: Cluster) -> float:
    return min(cluster.spec.idle_seconds / 2, LONGEST_IDLE_NOTICE)


def idle_messages(cluster: Cluster, due: float | None, now: float) -> MessageSet | None:
    if due is None or now < due - idle_notice_period(cluster) or cluster.spec.messages is MessageLevel.NONE:
        return None
    fate = "suspended" if cluster.spec.idle_action == "Suspend" else "deleted"
    what = (
        f"the cluster is idle, so because of its idleTimeout it will be {fate} in {format_duration(max(due - now, 1))}"
    )
    line = f"{what}, with any results that it holds. Submit a task to keep it"
    return MessageSet(
        "", [ClientMessage.of("idle timeout", line, cleared="the cluster is no longer about to time out")]
    )


def shutdown_deadline(cluster: Cluster) -> float:
    deleted = cluster.metadata.deletion_timestamp
    return deleted.timestamp() + cluster.spec.shutdown_seconds if deleted else math.inf


# The SchedulerLost condition stays for a day, because the Event expires after an hour.
REPORTED_FOR = 86400.0


def next_process(
    process: SchedulerInstance, pod: Pod | None, spec_hash: str, answers: bool, last: Snapshot | None, now: float
) -> SchedulerInstance:
    """Updates `process` from the scheduler's pod, and notes a loss if it crashed or someone else deleted the pod.

    `last` is the last snapshot that was taken of that process.
    """
    instance = _instance_of(pod)
    if now >= reported_until(process):
        process = replace(process, lost_time=None, loss="")
    if not process.instance:
        # A new scheduler is watched only from its first answer, since before that it has nothing to lose.
        return replace(process, instance=instance, spec_hash=spec_hash) if answers and instance else process
    if process.instance == instance:
        return process
    if spec_hash not in (process.spec_hash, "") or who_shut_down(process, pod):  # it was ended on purpose
        return replace(process, instance="", spec_hash="")
    ended = _end_of(process, pod)
    how = f"stopped ({ended.reason}, exit code {ended.exit_code})" if ended else "was deleted or evicted"
    return SchedulerInstance(lost_time=instant(now), loss=_describe_loss(process, how, last, now))


def lost_with_node(process: SchedulerInstance, node: str, last: Snapshot | None, now: float) -> SchedulerInstance:
    """For a scheduler whose pod is given up, because its node is down."""
    if not process.instance:
        return process
    how = f"was lost with its node {node}, which is NotReady"
    return SchedulerInstance(lost_time=instant(now), loss=_describe_loss(process, how, last, now))


def who_shut_down(process: SchedulerInstance, pod: Pod | None) -> str:
    """Empty unless the scheduler that `process` describes has ended, and on purpose."""
    return _ended_by(_end_of(process, pod)) if process.instance != _instance_of(pod) else ""


def backs_off_after_shutdown(pod: Pod) -> bool:
    """The kubelet takes repeated shutdowns for crashes, and waits for up to five minutes before it restarts."""
    status = _container_status(pod)
    return status is not None and status.is_backing_off and bool(_ended_by(status.last_end))


def _ended_by(ended: StateDetail | None) -> str:
    return next((who for mark, who in _SHUTDOWNS.items() if ended and mark in ended.message), "")


def reported_until(process: SchedulerInstance) -> float:
    return process.lost_time.timestamp() + REPORTED_FOR if process.lost_time else float("inf")


def loss_conditions(process: SchedulerInstance) -> list[Condition]:
    return [condition("SchedulerLost", True, "SchedulerLost", process.loss)] if process.lost_time else []


def _instance_of(pod: Pod | None) -> str:
    """Identifies one scheduler process. Empty if none is running."""
    status = _container_status(pod)
    return f"{pod.name}/{status.restart_count}" if pod and status and status.state.running else ""


def _container_status(pod: Pod | None) -> ContainerStatus | None:
    if pod is None:
        return None
    name = find_command(pod.spec, "scheduler").container.name
    return next((container for container in pod.status.container_statuses if container.name == name), None)


def _end_of(process: SchedulerInstance, pod: Pod | None) -> StateDetail | None:
    """How the process ended, if its pod is still there to say."""
    pod_name = process.instance.partition("/")[0]
    status = _container_status(pod) if pod and pod.name == pod_name else None
    return status.last_end if status else None


def _describe_loss(process: SchedulerInstance, how: str, last: Snapshot | None, now: float) -> str:
    name = process.instance.partition("/")[0]
    return (
        f"The scheduler in pod {name} {how}, seen at {instant(now)}; {_what_was_lost(last)}. Clients must connect again"
    )


def _what_was_lost(last: Snapshot | None) -> str:
    if last is None or not all(worker.described for worker in last.workers):
        return "whatever tasks and results it had are gone"
    if not last.has_work:
        return "it had no task and no result"
    results, size = sum(worker.results for worker in last.workers), sum(worker.held_bytes for worker in last.workers)
    running = sum(worker.running for worker in last.workers)
    tasks = f"{count(running, 'running task')} and all that were waiting" if last.busy else "no task"
    return f"this lost {count(results, 'result')} ({format_bytes(size)}) and {tasks}"
