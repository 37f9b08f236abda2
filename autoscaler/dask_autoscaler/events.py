"""Every Kubernetes Event about a worker group, each with one constructor. docs/troubleshooting.md lists the reasons."""

from typing import Literal

from msgspec import Struct

from dask_autoscaler.drain.progress import REFUSED, Departure, Outcome
from dask_autoscaler.kube.objects import Pod
from dask_autoscaler.pods import Timeout, WorkerPod
from dask_autoscaler.problems import Problem
from dask_autoscaler.scheduler.calls import Reply
from dask_autoscaler.scheduler.isolation import Death
from dask_autoscaler.text import count, format_bytes, format_duration, format_memory, plain, some_of
from dask_autoscaler.units import Count, Name, Time

REQUESTED = "Resized"


class Event(Struct, frozen=True):
    """`reason` is one stable word for users' programs, and `message` is for people. Our own code reads the flags."""

    reason: str
    message: str
    warning: bool = False
    # An object's Events with the same reason and series are counted in one Kubernetes Event, with the latest message.
    # Each is an occurrence and costs a request, so a state that is reported at every reconcile must have no series.
    series: str = ""
    # It is posted on the group's DaskAutoscaler, if there is one.
    about_sizing: bool = False
    # It tells of work that was lost or failed, or of what was done about that, so the scheduler's clients get it too.
    tells_clients: bool = False
    # The kind of incident that the usage records count it as, if any.
    incident: Literal["", "fallbacks", "memory_failures"] = ""


def warning_of(problem: Problem) -> Event:
    """For a problem that is also a condition, or would be one if the object had a status."""
    return Event(problem.reason, problem.message, warning=True)


# Sizing


class Resize(Struct, frozen=True, array_like=True, omit_defaults=True):
    """`reason` is one word, and `why` has the figures. It is stored: add fields only at the end."""

    time: Time
    before: Count
    after: Count
    reason: Name
    why: Name = ""
    # How many changes this one stands for. Old changes are merged to keep the stored record small.
    changes: Count = 1


def scaled(resize: Resize) -> Event:
    way = "up" if resize.after > resize.before else "down"
    message = f"Scaled {way} from {resize.before} to {count(resize.after, 'pod')}: {resize.why}"
    return Event(f"Scaled{way.title()}", message, about_sizing=True)


def recommendation(replicas: int, desired: int, why: str) -> Event:
    return Event("Recommendation", f"Would go from {replicas} to {count(desired, 'pod')}: {why}", about_sizing=True)


def resized_by_someone_else(replicas: int) -> Event:
    message = f"Someone else set replicas to {replicas}; autoscaling continues from that size"
    return Event("ResizedByOrder", message, about_sizing=True)


def default_maximum(maximum: int) -> Event:
    return Event("DefaultMaximum", f"No maximum is set, so the group may grow to {maximum} pods", about_sizing=True)


def scaling_limited(limit: Problem) -> Event:
    return Event("ScalingLimited", limit.message, warning=True, about_sizing=True)


def capacity_unavailable(limit: Problem) -> Event:
    return Event("CapacityUnavailable", limit.message, warning=True, about_sizing=True, incident="fallbacks")


def pods_idle(problem: Problem) -> Event:
    return Event("PodsIdle", problem.message, warning=True, about_sizing=True)


def shuffle_held(seconds: float) -> Event:
    message = f"A shuffle waits up to {format_duration(seconds)} for new pods, so that it can use them too"
    return Event("ShuffleHeld", f"{message}; set shuffleWait: 0 to start shuffles at once", about_sizing=True)


def invalid_request(why: str) -> Event:
    return Event("InvalidRequest", why, warning=True, about_sizing=True, tells_clients=True)


# Workers that die or stay paused


def worker_died(death: Death, pod: WorkerPod, how: str, limit: int, remedy: str) -> Event:
    """Deaths of one cause and the same functions are one series."""
    had = f"a limit of {format_bytes(limit)}" if limit else "no limit"
    running = f"{count(death.running, 'task')} of {some_of(death.functions)}" if death.running else "no task"
    facts = f"It had {had}, was last seen using {format_bytes(death.process_bytes)}, and was running {running}"
    lost = f". It had the only copy of {count(death.lost_results, 'result')}" if death.lost_results else ""
    message = f"Worker {death.address} in pod {pod.name} died: {how}. {facts}{lost}. {remedy}"
    return Event(
        "WorkerDied", message, warning=True, series=" ".join((death.killer, *death.functions)), tells_clients=True
    )


def worker_vanished(death: Death, pod: WorkerPod, cause: str) -> Event:
    why = f"it went with no notice ({cause})" if cause else "it went with no notice"
    return _worker_lost(f"worker {death.address} -> pod {pod.name}", why, _dropped_with(death))


def worker_shut_down(death: Death, pod: WorkerPod) -> Event:
    why = "it shut down by itself, as at the end of a --lifetime or on SIGTERM"
    return _worker_lost(f"worker {death.address} -> pod {pod.name}", why, _dropped_with(death))


def _dropped_with(death: Death) -> str:
    lost = "whatever only it held" if death.lost_results is None else count(death.lost_results, "result")
    return f"{count(death.running, 'running task')} and {lost}; saved {count(death.saved_results, 'result')} by copying"


def pod_evicted(pod: Pod) -> Event:
    cause = plain(pod.eviction_by_kubelet, 400).rstrip(". ")
    is_disk = any(words in cause for words in ("ephemeral", "EmptyDir"))
    fix = ". Workers spill results to disk: give the pods more ephemeral-storage, or more memory" if is_disk else ""
    return Event("PodEvicted", f"The kubelet evicted pod {pod.name}: {cause}{fix}", warning=True, tells_clients=True)


def pod_replaced(why: Problem, timeout: Timeout) -> Event:
    if timeout is Timeout.BACK_OFF:
        return Event(why.reason, why.message, series="back-off")
    return warning_of(why)


def worker_paused(problem: Problem, is_leak: bool) -> Event:
    series = "leak" if is_leak else "results"
    return Event("WorkerPaused", problem.message, warning=True, series=series, tells_clients=True)


def memory_raised(task: str, before: int, after: int, for_similar_tasks: bool) -> Event:
    who = "it and similar tasks get pods" if for_similar_tasks else "it gets a pod"
    message = f"{_ran_out_alone(task, before)}, so {who} with {format_memory(after)}"
    return Event("MemoryRaised", message, tells_clients=True)


def memory_raised_for_inputs(function: str, size: int) -> Event:
    too_large = f"The inputs of a task of {plain(function, 200)} are more than its worker can hold"
    return Event("MemoryRaised", f"{too_large}, so it gets a pod with {format_memory(size)}", tells_clients=True)


def task_exceeds_max_memory(task: str, max_memory: int) -> Event:
    why = f"it does not fit in the maxMemory of {format_memory(max_memory)}: raise that, or split the task"
    return _memory_exhausted(f"Task {plain(task, 200)} failed, because {why}")


def task_exceeds_pod(task: str, remedy: str) -> Event:
    return _memory_exhausted(
        f"Task {plain(task, 200)} failed, because it does not fit in a worker even alone: {remedy}"
    )


def larger_pod_did_not_come(task: str, why: str) -> Event:
    return _memory_exhausted(f"Task {plain(task, 200)} failed, because it needs more memory, and {why}")


def pinned_task_out_of_memory(task: str, size: int) -> Event:
    why = "It cannot move to a larger pod, because workers= or a shuffle pins it to its worker"
    return _memory_exhausted(f"{_ran_out_alone(task, size)}. {why}: raise the workers' memory limit, or split it")


def _memory_exhausted(message: str) -> Event:
    return Event("MemoryExhausted", message, warning=True, tells_clients=True, incident="memory_failures")


def _ran_out_alone(task: str, size: int) -> str:
    return f"Task {plain(task, 200)} ran out of memory although it had a worker of {format_memory(size)} to itself"


# Drains


def departed(departure: Departure) -> Event:
    pod, cause = departure.pod, departure.cause
    who = _identify(pod)
    how = f"{who} via {departure.transport} ({cause})"
    if pod.is_lost:
        return node_lost(pod.node, who, f"; dropped {_dropped(departure)}" if pod.joined else "")
    match departure.outcome:
        case Outcome.RETIRED:
            return Event("WorkerRetired", f"Retired {how}")
        case Outcome.NEVER_JOINED | Outcome.ALREADY_GONE:
            never_joined = departure.outcome is Outcome.NEVER_JOINED
            why = "no worker was connected from it" if never_joined else "its workers had already gone"
            return Event("WorkerRemoved", f"Removed {who} ({cause}): {why}")
        case Outcome.REFUSED:
            return Event("RetirementRefused", f"Kept {who}: {pod.untransferable or REFUSED.message}", warning=True)
        case Outcome.LOST:
            why = "not all of its results could move" if pod.untransferable else "it stopped before it was drained"
            return _worker_lost(f"{who} ({cause})", why, _dropped(departure))
        case Outcome.UNCONFIRMED:
            at_risk = f"{how}: the scheduler could not be used; its tasks and results may be lost"
            harmless = f"{who} ({cause}) without asking the scheduler, which could not be used: the pod was not running"
            message = f"Removed {at_risk if pod.running else harmless}"
            return Event("LifoFallback", message, warning=True, tells_clients=True)
        case Outcome.TIMED_OUT:
            length = f" of {format_duration(pod.drain.grace_period)}" if pod.drain and pod.terminating else ""
            time_limit = f"its termination grace period{length}" if cause.terminating else "drainTimeout"
            message = f"Removed {how} when {time_limit} ran out; dropped {_dropped(departure)}"
            return Event("DrainTimedOut", message, warning=True, tells_clients=True)


def node_lost(node: str, who: str, losses: str = "") -> Event:
    message = f"Gave up on {who}, which does not answer, and whose node {node} is NotReady{losses}"
    return Event("NodeLost", message, warning=True, tells_clients=True)


def copy_failed(reply: Reply) -> Event:
    message = f"Could not copy the results of {_pods_of(reply)} to chosen workers, so Dask chose the recipients itself"
    return Event("CopyFailed", f"{message}: {reply.copy_error}", warning=True)


def cordon_failed(reply: Reply) -> Event:
    message = f"Could not cordon {_pods_of(reply)}, and will try again: {reply.cordon_error}"
    return Event("CordonFailed", message, warning=True)


def no_memory_limit() -> Event:
    why = "The worker pods have no memory limit, so a drain cannot check that the results which it moves will fit"
    return Event("NoMemoryLimit", f"{why}: set resources.limits.memory or --memory-limit", warning=True)


def wrong_pod_removed(survivors: list[str]) -> Event:
    message = f"Kubernetes removed another pod in place of {some_of(survivors)}; its tasks and results may be lost"
    return Event("WrongPodRemoved", message, warning=True)


def no_pre_stop_hook(container: str) -> Event:
    risk = (
        "so a rollout, `kubectl scale` or an eviction stops its worker without a drain, and loses its tasks and results"
    )
    fix = "add the hook and the grace period of examples/sidecar.yaml"
    return Event(
        "NoPreStopHook", f"Container {container} has no preStop hook, {risk}: {fix}", warning=True, series="hook"
    )


def _worker_lost(who: str, why: str, dropped: str) -> Event:
    return Event("WorkerLost", f"Lost {who}: {why}; dropped {dropped}", warning=True, tells_clients=True)


def _pods_of(reply: Reply) -> str:
    return some_of([pod.name for pod in reply.call.pods])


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
