"""What the Events about a drain say."""

from collections.abc import Iterator

from dask_autoscaler.model.calls import Reply
from dask_autoscaler.model.declared_shape import has_memory_limit
from dask_autoscaler.model.departure import Departure, Outcome
from dask_autoscaler.model.event import Event
from dask_autoscaler.model.text import count, format_bytes, format_duration, some_of
from dask_autoscaler.model.worker_pod import WorkerPod
from dask_autoscaler.retirement.blockers import REFUSED


def departure_event(departure: Departure) -> Event:
    pod, cause = departure.pod, departure.cause
    what = f"{_identify(pod)} via {departure.transport} ({cause})"
    match departure.outcome:
        case Outcome.RETIRED:
            return Event("WorkerRetired", f"Retired {what}")
        case Outcome.NEVER_JOINED:
            return Event("WorkerRemoved", f"Removed {_identify(pod)} ({cause}): no worker was connected from it")
        case Outcome.ALREADY_GONE:
            return Event("WorkerRemoved", f"Removed {_identify(pod)} ({cause}): its workers had already gone")
        case Outcome.REFUSED:
            why = pod.untransferable or REFUSED.message
            return Event("RetirementRefused", f"Kept {_identify(pod)}: {why}", warning=True)
        case Outcome.LOST:
            why = "not all of its results could move" if pod.untransferable else "it stopped before it was drained"
            message = f"Lost {_identify(pod)} ({cause}): {why}; dropped {_dropped(departure)}"
            return Event("WorkerLost", message, warning=True)
        case Outcome.UNCONFIRMED if not pod.running:
            message = f"Removed {_identify(pod)} ({cause}) without asking the scheduler, which could not be used"
            return Event("LifoFallback", f"{message}: the pod was not running", warning=True)
        case Outcome.UNCONFIRMED:
            risk = "its tasks and results may be lost"
            return Event("LifoFallback", f"Removed {what}: the scheduler could not be used; {risk}", warning=True)
        case Outcome.TIMED_OUT:
            length = f" of {format_duration(pod.drain.grace_period)}" if pod.drain and pod.terminating else ""
            message = f"Removed {what} when {cause.time_limit}{length} ran out; dropped {_dropped(departure)}"
            return Event("DrainTimedOut", message, warning=True)


def reply_events(reply: Reply) -> Iterator[Event]:
    pods = some_of([pod.name for pod in reply.call.pods])
    if reply.copy_error:
        message = f"Could not copy the results of {pods} to chosen workers, so Dask chose the recipients itself"
        yield Event("CopyFailed", f"{message}: {reply.copy_error}", warning=True)
    if reply.cordon_error:
        yield Event("CordonFailed", f"Could not cordon {pods}, and will try again: {reply.cordon_error}", warning=True)


def unlimited_memory(pod: WorkerPod) -> Event | None:
    if pod.object is None or has_memory_limit(pod.object.spec):
        return None
    message = (
        "The worker pods have no memory limit, so there is no telling whether moved results will fit: "
        "set resources.limits.memory or --memory-limit"
    )
    return Event("NoMemoryLimit", message, warning=True)


def _identify(pod: WorkerPod) -> str:
    links = [
        f"worker {some_of(pod.addresses)}" if pod.workers else "",
        f"pod {pod.name}" if pod.objects else "",
        f"Deployment {pod.deployment}" if pod.deployment else "",
    ]
    return " -> ".join(filter(None, links))


def _dropped(departure: Departure) -> str:
    pod, dropped = departure.pod, departure.dropped
    if dropped is None:
        return "whatever it was running and holding, which the scheduler did not say"
    size = f" ({format_bytes(pod.held_bytes)})" if dropped.results and dropped.results == pod.results else ""
    saved = f"; saved {count(departure.saved, 'result')} by copying" if departure.saved else ""
    why = f"; {pod.untransferable}" if pod.untransferable and dropped.results else ""
    return f"{count(dropped.tasks, 'running task')} and {count(dropped.results, 'result')}{size}{saved}{why}"
