"""The Events that only the operator posts, each with one constructor. A reconcile has its own."""

from dask_autoscaler.events import Event
from dask_autoscaler.kube.objects import instant
from dask_autoscaler.text import format_duration, plain


def shut_down(who: str, action: str) -> Event:
    outcome = {"Suspend": "it is suspended", "Delete": "it is deleted"}.get(action, "a new scheduler starts")
    return Event("ShutDown", f"{who} shut the cluster down, so {outcome}")


def scheduler_lost(how: str) -> Event:
    return Event("SchedulerLost", how, warning=True)


def scheduler_replaced(generation: int) -> Event:
    return Event("SchedulerReplaced", f"Replacing the scheduler for generation {generation}")


def idle_with_results(due: float) -> Event:
    message = f"A client still holds results, which idleTimeout will drop with the cluster at {instant(due)}"
    return Event("IdleWithResults", message, warning=True)


def idle_timeout(action: str, seconds: float) -> Event:
    idle = f"after {format_duration(seconds)} idle"
    suspended = f"Suspended {idle}; set spec.suspend to false to resume"
    return Event("IdleTimeout", suspended if action == "Suspend" else f"Deleted {idle}")


def shutdown_grace_skipped() -> Event:
    message = (
        "Foreground deletion removes the pods at once, so shutdownGracePeriod does not apply. In Argo CD, set the sync "
        "option PrunePropagationPolicy=background, and give the Application the finalizer "
        "resources-finalizer.argocd.argoproj.io/background"
    )
    return Event("ShutdownGraceSkipped", message, warning=True)


def shutdown_timed_out() -> Event:
    message = "shutdownGracePeriod ran out; the tasks that were still running are dropped"
    return Event("ShutdownTimedOut", message, warning=True)


def replicas_ignored(applied: int) -> Event:
    fix = "leave it out of the manifest, and use kubectl scale to ask for a size"
    return Event(
        "ReplicasIgnored", f"The group is autoscaled, so the manifest's replicas: {applied} was ignored: {fix}"
    )


def stale_nomination(pod: str, node: str) -> Event:
    return Event("StaleNomination", f"Replaced pod {pod}: its nominated node {node} is gone", warning=True)


def budget_not_written(why: str) -> Event:
    message = f"No PodDisruptionBudget makes a node's drain wait for this work: {why}"
    return Event("BudgetNotWritten", plain(message), warning=True)


def job_ended(reason: str, message: str, failed: bool) -> Event:
    return Event(reason, message or "The runner succeeded", warning=failed)


def usage_not_recorded(why: str) -> Event:
    return Event("UsageNotRecorded", why, warning=True)
