"""What the Events about a drain say."""

from dask_autoscaler.model.drain import Cause
from dask_autoscaler.model.event import Event
from dask_autoscaler.model.shape import has_memory_limit
from dask_autoscaler.model.snapshot import Transport
from dask_autoscaler.model.text import count, format_bytes, some_of
from dask_autoscaler.model.worker_pod import Member
from dask_autoscaler.retirement import objections
from dask_autoscaler.retirement.steps import Outcome


def chain(member: Member) -> str:
    links = [
        f"worker {some_of(member.addresses)}" if member.workers else "",
        f"pod {member.pod.name}" if member.pod else "",
        f"Deployment {member.deployment}" if member.deployment else "",
    ]
    return " -> ".join(filter(None, links))


def removal(member: Member, cause: Cause, outcome: Outcome, transport: Transport, results_saved: bool) -> Event:
    what = f"{chain(member)} via {transport} ({cause})"
    if outcome is Outcome.RETIRED:
        return Event("WorkerRetired", f"Retired {what}")
    if outcome is Outcome.NEVER_JOINED:
        return Event("WorkerRemoved", f"Removed {what}: it had not joined")
    if outcome is Outcome.UNCONFIRMED:
        risk = "its tasks and results may be lost" if member.running else "it was not running"
        return Event("LifoFallback", f"Removed {what}: the scheduler could not be used; {risk}", warning=True)
    limit = "its termination grace period" if cause is Cause.EVICTION else "drainTimeout"
    dropped = _dropped(member, results_saved)
    return Event("DrainTimedOut", f"Removed {what} when {limit} ran out; dropped {dropped}", warning=True)


def refusal(member: Member) -> Event:
    return Event("RetirementRefused", f"Kept {chain(member)}: {objections.REFUSED}", warning=True)


def unlimited_memory(member: Member) -> Event | None:
    if member.pod is None or has_memory_limit(member.pod.spec):
        return None
    message = (
        "The worker pods have no memory limit, so there is no telling whether moved results will fit: "
        "set resources.limits.memory or --memory-limit"
    )
    return Event("NoMemoryLimit", message, warning=True)


def _dropped(member: Member, results_saved: bool) -> str:
    if not member.workers:
        return "whatever it was running and holding, which the scheduler did not say"
    results = 0 if results_saved else sum(worker.results for worker in member.workers)
    size = f" ({format_bytes(member.held_bytes)})" if results else ""
    return f"{count(member.running_tasks, 'running task')} and {count(results, 'result')}{size}"
