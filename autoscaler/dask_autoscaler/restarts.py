"""Tells a pod that is failing from one whose worker has ended for another reason. Kubernetes sees no difference.

The kubelet backs off from restarting any container that keeps ending, for up to five minutes, even if each run ended
by design. And it sees nothing wrong with a pod whose worker has given up on a plugin and hangs.
"""

from enum import StrEnum

from msgspec.structs import replace

from dask_autoscaler.kube.objects import ContainerStatus
from dask_autoscaler.observed import Observed
from dask_autoscaler.placement import place_workers
from dask_autoscaler.pods import WorkerPod
from dask_autoscaler.problems import CRASH_LOOP, PLUGIN_FAILED, Problem
from dask_autoscaler.scheduler.isolation import Death, PluginFailure
from dask_autoscaler.scheduler.snapshot import Worker
from dask_autoscaler.sizing.stats import started_at
from dask_autoscaler.text import plain, some_of

# A worker that finds no scheduler goes on trying for longer than this. A quicker end has another cause.
_LEAST_WAIT_FOR_SCHEDULER = 5.0


class Excuse(StrEnum):
    """Why a worker's end is not held against its pod."""

    BY_DESIGN = "its last worker ended with exit code 0, as at the end of a --lifetime"
    NO_SCHEDULER = "its last worker ended because it could not reach the scheduler"
    PLUGIN_WITHDRAWN = "the plugins that its last worker could not load have changed"


def find_plugin_failures(observed: Observed) -> dict[str, PluginFailure]:
    """By the UID of each pod whose latest worker could not load a plugin."""
    deaths = observed.snapshot.deaths if observed.snapshot else ()
    failed = {death.address: death for death in deaths if death.plugin_failure}
    if not failed:
        return {}
    workers = (Worker(death.address, death.name) for death in failed.values())
    placement = place_workers(workers, observed.fleet.objects, observed.fleet.foreign)
    return {
        pod.uid: death.plugin_failure
        for pod in observed.pods
        for death in (failed[worker.address] for worker in placement.workers_in(*pod.objects))
        if death.plugin_failure and not pod.joined and _is_of_latest_run(death, pod)
    }


def _is_of_latest_run(death: Death, pod: WorkerPod) -> bool:
    """A pod's replacement has the same worker name, and a restarted container the same address."""
    return death.time > (started_at(pod.object) or pod.objects[0].created)


def find_excuse(
    pod: WorkerPod, failure: PluginFailure | None, worker_seen_at: float, scheduler_missed_at: float
) -> Excuse | None:
    """The last two are when the pod last had a worker, and when workers last had no scheduler to join."""
    if failure:
        return Excuse.PLUGIN_WITHDRAWN if failure.is_withdrawn else None
    if pod.problem and pod.problem.reason != CRASH_LOOP:
        return None

    def excuse_for(status: ContainerStatus) -> Excuse | None:
        end = status.last_end
        if not (end and end.started_at):
            return None
        if end.started_at.timestamp() <= scheduler_missed_at and end.seconds_run >= _LEAST_WAIT_FOR_SCHEDULER:
            return Excuse.NO_SCHEDULER
        return Excuse.BY_DESIGN if end.exit_code == 0 and end.started_at.timestamp() <= worker_seen_at else None

    excuses = [excuse_for(status) for status in _statuses(pod) if status.restart_count]
    return excuses[0] if excuses and all(excuses) else None


def as_explained(pod: WorkerPod, excuse: Excuse | None, failure: PluginFailure | None) -> WorkerPod:
    """The pod with the problem that it really has."""
    if excuse:
        is_stuck = excuse is Excuse.PLUGIN_WITHDRAWN or any(status.is_backing_off for status in _statuses(pod))
        return replace(pod, problem=None, backing_off=is_stuck and not pod.joined)
    if failure:
        which = "the plugin" if len(failure.plugins) == 1 else "one of the plugins"
        what = f"{which} {some_of(failure.plugins, 5)} ({plain(failure.error, 200)})"
        message = f"the worker in pod {pod.name} could not load {what}; the pod's log has the traceback"
        return replace(pod, problem=Problem(PLUGIN_FAILED, message))
    return pod


def _statuses(pod: WorkerPod) -> tuple[ContainerStatus, ...]:
    return pod.objects[0].status.container_statuses if pod.objects else ()
