"""Prometheus metrics. Each series belongs to a cluster or a group, and is removed when that is deleted."""

from typing import TypeVar

from prometheus_client import Counter, Gauge, Histogram, disable_created_metrics

M = TypeVar("M", Counter, Gauge, Histogram)

disable_created_metrics()  # type: ignore[no-untyped-call]

_CLUSTER = ("namespace", "cluster")
_GROUP = (*_CLUSTER, "group")
_SECONDS = (1, 2.5, 5, 10, 30, 60, 120, 300, 600, 1800)

DESIRED_PODS = Gauge("dask_autoscaler_desired_pods", "Pods that the group should have.", _GROUP)
PODS_BY_STATE = Gauge(
    "dask_autoscaler_pods", "Pods that the group has: joined, silent, starting or leaving.", (*_GROUP, "state")
)
DECISIONS = Counter("dask_autoscaler_decisions", "Changes of the desired size, by reason.", (*_GROUP, "reason"))
STARTUP = Histogram(
    "dask_autoscaler_startup_seconds", "Time from requesting a pod until its worker joins.", _GROUP, buckets=_SECONDS
)
DRAIN = Histogram(
    "dask_autoscaler_drain_seconds", "Time from the start of a drain to the pod's removal.", _GROUP, buckets=_SECONDS
)
RETIREMENTS = Counter(
    "dask_autoscaler_retirements",
    "Attempts to remove a pod. Transport: http, rpc or lifo. Outcome: retired, never_joined, already_gone, refused, "
    "timed_out, lost or unconfirmed. Cause: idle, rebalance, order, rollout, paused, oversized or eviction.",
    (*_GROUP, "transport", "outcome", "cause"),
)
SCHEDULER_ERRORS = Counter(
    "dask_autoscaler_scheduler_errors",
    "Failed requests to a scheduler: not_listening, unreachable, slow, bad_reply or unsupported.",
    (*_CLUSTER, "kind"),
)
POD_SECONDS = Counter(
    "dask_autoscaler_pod_seconds",
    "Worker pod time by state: starting, busy, idle, held (idle with results), draining, restarting or unknown.",
    (*_GROUP, "state"),
)
TASK_SECONDS = Counter("dask_autoscaler_task_seconds", "The time that the group's workers spent in tasks.", _GROUP)
THREADS = Gauge("dask_autoscaler_threads_per_pod", "How many tasks one of the group's pods can run at once.", _GROUP)
QUEUING_SECONDS = Counter("dask_autoscaler_queuing_seconds", "The time in which tasks waited for a worker.", _GROUP)
WORKER_DEATHS = Counter("dask_autoscaler_worker_deaths", "Worker processes that died.", _GROUP)
BYTES_AT_RISK = Gauge(
    "dask_autoscaler_bytes_at_risk", "The size of the results on preemptible workers that have no backup.", _GROUP
)
SCHEDULERS_LOST = Counter("dask_autoscaler_schedulers_lost", "Schedulers that stopped unexpectedly.", _CLUSTER)
JOB_FAILED = Gauge(
    "dask_autoscaler_job_failure_time_seconds", "When a failed DaskJob ended. `cluster` is its name.", _CLUSTER
)
LEADING = Gauge("dask_autoscaler_operator_leading", "1 in the operator that runs the controllers, and 0 elsewhere.")
WATCH_FAILURE = Gauge("dask_autoscaler_watch_failing_seconds", "The longest time for which any watch has been failing.")

ALL = tuple(metric for metric in globals().values() if isinstance(metric, Counter | Gauge | Histogram))


class Series:
    """The metric series of one cluster or one group. It remembers them, so that `forget` can remove them all."""

    def __init__(self, *labels: str) -> None:
        self.subject = f"{labels[0]}/{labels[-1]}"
        self._labels = labels
        self._created: set[tuple[Counter | Gauge | Histogram, tuple[str, ...]]] = set()

    def of(self, metric: M, *more_labels: str) -> M:
        labels = (*self._labels, *more_labels)
        self._created.add((metric, labels))
        return metric.labels(*labels)

    def forget(self) -> None:
        while self._created:
            metric, labels = self._created.pop()
            metric.remove(*labels)
