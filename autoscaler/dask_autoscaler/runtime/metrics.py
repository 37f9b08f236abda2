"""Prometheus metrics. Each series belongs to a cluster or a group, and goes when that does."""

from typing import TypeVar

from prometheus_client import Counter, Gauge, Histogram, disable_created_metrics

M = TypeVar("M", Counter, Gauge, Histogram)

disable_created_metrics()  # type: ignore[no-untyped-call]

_CLUSTER = ("namespace", "cluster")
_GROUP = (*_CLUSTER, "group")
_SECONDS = (1, 2.5, 5, 10, 30, 60, 120, 300, 600, 1800)

DESIRED_PODS = Gauge("dask_autoscaler_desired_pods", "Pods that the group should have.", _GROUP)
PODS_BY_STATE = Gauge(
    "dask_autoscaler_pods", "Pods that the group has: joined, starting or leaving.", (*_GROUP, "state")
)
DECISIONS = Counter("dask_autoscaler_decisions", "Changes of the desired size, by reason.", (*_GROUP, "reason"))
STARTUP = Histogram(
    "dask_autoscaler_startup_seconds", "From asking for a pod until its worker joined.", _GROUP, buckets=_SECONDS
)
DRAIN = Histogram("dask_autoscaler_drain_seconds", "From choosing a pod until its removal.", _GROUP, buckets=_SECONDS)
RETIREMENTS = Counter(
    "dask_autoscaler_retirements",
    "Attempts to remove a pod. Transport: http, rpc or lifo. Outcome: retired, never_joined, refused, timed_out or "
    "unconfirmed. Cause: idle, order, rollout or eviction.",
    (*_GROUP, "transport", "outcome", "cause"),
)
SCHEDULER_ERRORS = Counter(
    "dask_autoscaler_scheduler_errors",
    "Failed requests to a scheduler: not_listening, unreachable, slow, bad_reply or unsupported.",
    (*_CLUSTER, "kind"),
)
WATCH_FAILURE = Gauge("dask_autoscaler_watch_failing_seconds", "How long the worst watch has been failing.")

ALL = (DESIRED_PODS, PODS_BY_STATE, DECISIONS, STARTUP, DRAIN, RETIREMENTS, SCHEDULER_ERRORS, WATCH_FAILURE)


class Metrics:
    """The series of one cluster, or of one group in it."""

    def __init__(self, namespace: str, cluster: str, group: str = "") -> None:
        self.subject = f"{namespace}/{group or cluster}"
        self._cluster = (namespace, cluster)
        self._group = (namespace, cluster, group)
        self._made: set[tuple[Counter | Gauge | Histogram, tuple[str, ...]]] = set()

    def size(self, desired: int, **by_state: int) -> None:
        self._series(DESIRED_PODS, *self._group).set(desired)
        for state, pods in by_state.items():
            self._series(PODS_BY_STATE, *self._group, state).set(pods)

    def decision(self, reason: str) -> None:
        self._series(DECISIONS, *self._group, reason).inc()

    def startup(self, seconds: float) -> None:
        self._series(STARTUP, *self._group).observe(seconds)

    def drain(self, seconds: float) -> None:
        self._series(DRAIN, *self._group).observe(seconds)

    def retirement(self, transport: str, outcome: str, cause: str) -> None:
        self._series(RETIREMENTS, *self._group, transport, outcome, cause).inc()

    def scheduler_error(self, kind: str) -> None:
        self._series(SCHEDULER_ERRORS, *self._cluster, kind).inc()

    def forget(self) -> None:
        while self._made:
            metric, labels = self._made.pop()
            metric.remove(*labels)

    def _series(self, metric: M, *labels: str) -> M:
        self._made.add((metric, labels))
        return metric.labels(*labels)
