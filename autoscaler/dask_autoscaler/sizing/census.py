"""What a group's pods have taught us: what each offers, and how long one takes to arrive."""

import statistics
from collections import deque
from collections.abc import Sequence

from dask_autoscaler.model.objects import PodSpec
from dask_autoscaler.model.problems import Problem
from dask_autoscaler.model.shape import Shape, shape_from_spec
from dask_autoscaler.model.snapshot import Snapshot
from dask_autoscaler.model.worker_pod import Member
from dask_autoscaler.runtime.metrics import Metrics

STARTUPS_REMEMBERED = 9
# While a pod has been running for less than this without joining, its arrival is watched for closely.
EXPECTED_WITHIN = 30.0
ARRIVAL_POLL_INTERVAL = 0.25


class Census:
    def __init__(self, metrics: Metrics) -> None:
        self.members: Sequence[Member] = ()
        self.shape = Shape()
        # Why Kubernetes would not take the last pod that was asked for, if so.
        self.refusal = ""
        self._metrics = metrics
        self._spec: PodSpec | None = None
        self._asked_at: dict[str, float] = {}
        self._known: set[str] = set()
        self._startups: deque[float] = deque(maxlen=STARTUPS_REMEMBERED)

    @property
    def startup(self) -> float | None:
        return statistics.median(self._startups) if self._startups else None

    @property
    def joined(self) -> int:
        return sum(member.joined and member.staying for member in self.members)

    @property
    def problem(self) -> Problem | None:
        """The gravest problem of the oldest pod that has one, so that it changes seldom."""
        troubled = [(member, member.problem) for member in self.members if member.problem and member.staying]
        worst = min(troubled, key=lambda each: (not each[1].blocks_growth, each[0].created, each[0].uid), default=None)
        return worst[1] if worst else None

    @property
    def cannot_grow(self) -> str:
        for member in self.members:
            if member.problem and member.problem.blocks_growth and not member.joined and not member.outdated:
                return f"pods fail ({member.problem.reason})"
        return f"pods are refused ({self.refusal})" if self.refusal else ""

    def expects_arrival(self, now: float) -> bool:
        return any(
            member.running and not member.joined and not member.problem and now - _started(member) < EXPECTED_WITHIN
            for member in self.members
        )

    def take(self, members: Sequence[Member], spec: PodSpec, snapshot: Snapshot | None, now: float) -> None:
        self.members = members
        if spec != self._spec:
            self._spec, self.shape = spec, shape_from_spec(spec)
        current = [member for member in members if member.joined and not member.outdated and member.staying]
        if current:
            self.shape = self.shape.as_seen(max(current, key=lambda member: len(member.workers)).workers)
        self._time_arrivals(members, snapshot, now)

    def publish(self, desired: int) -> None:
        leaving = sum(not member.staying for member in self.members)
        starting = len(self.members) - self.joined - leaving
        self._metrics.size(desired, joined=self.joined, starting=starting, leaving=leaving)

    def _time_arrivals(self, members: Sequence[Member], snapshot: Snapshot | None, now: float) -> None:
        """Only of pods that we saw from their start, and only while there was a scheduler to join."""
        waiting = {}
        for member in members if snapshot else ():
            asked_at = self._asked_at.get(member.uid)
            if member.joined and asked_at is not None:
                self._startups.append(now - asked_at)
                self._metrics.startup(now - asked_at)
            elif asked_at is not None or (member.uid not in self._known and not member.running):
                # A creation timestamp is rounded down to the second.
                waiting[member.uid] = asked_at or min(now, member.created + 1)
        self._asked_at = waiting
        self._known = {member.uid for member in members}


def _started(member: Member) -> float:
    statuses = member.pod.status.container_statuses if member.pod else ()
    starts = (status.state.running and status.state.running.started_at for status in statuses)
    return max((start.timestamp() for start in starts if start), default=member.created)
