"""What a user has asked of one group. Only such a request, once it is overdue, lets the operator drop work."""

import math
from dataclasses import dataclass

from harness.simulation.world import FaultyWorkerGroup


@dataclass
class UserRequest:
    """A request for fewer pods or newer ones. It ends when it is met or taken back."""

    since: float
    # For a scale-down: the number of pods to come to, and that from which it began.
    to: int | None = None
    origin: int = 0
    until: float = math.inf
    # The generation of the group's spec with which it was taken back.
    called_off_in: int = 0


class UserRequests:
    """Call the `note_` methods just before the user's edit, and `review` after it and whenever time has passed."""

    def __init__(self, group: FaultyWorkerGroup) -> None:
        self._group, self._fleet, self._timeline = group, group.fleet, group.world.timeline
        self._requests: list[UserRequest] = []
        # Each count that the user set, and when.
        self._counts: list[tuple[float, int]] = []

    def note_count(self, replicas: int) -> None:
        now, policy = self._timeline.now, self._group.policy
        self._counts.append((now, replicas))
        allowed = min(replicas, policy.maximum) if policy else replicas
        self.note_maximum(replicas)
        for request in self._requests:
            if request.to is not None and allowed >= request.origin and request.until == math.inf:
                request.until, request.called_off_in = now, self._fleet.generation + 1

    def note_maximum(self, maximum: int) -> None:
        if maximum < self._size:
            self._renew_unheard_requests()
            self._requests.append(UserRequest(self._timeline.now, maximum, self._size))

    def review(self) -> None:
        """Ends the requests that have been met, and begins one if pods are out of date."""
        fleet, now = self._fleet, self._timeline.now
        revisions = {*(each.revision for each in fleet.deployments.values()), *fleet.being_created}
        outdated = bool(revisions - {fleet.revision})
        # Workers count too, because an evicted pod's Deployment goes a moment before its replacement's comes.
        workers = [pod.worker for pod in fleet.pods if pod.worker]
        # Neither a cordon nor a call in flight can be undone, so such a pod has still to go.
        leaving = any(each.cordoned or self._group.world.dask.logs[each].called.ongoing for each in workers)
        size = math.inf if leaving else max(self._size, len(workers))
        standing = [request for request in self._requests if request.until == math.inf]
        for request in standing:
            met = not outdated if request.to is None else size <= request.to
            request.until = now if met else math.inf
        if outdated and not any(request.to is None for request in standing):
            self._requests.append(UserRequest(now))

    def standing_at(self, time: float) -> list[UserRequest]:
        in_flight = 2 * self._group.world.conditions.write_delay + 0.1  # a removal may be under way when a request ends
        return [each for each in self._requests if each.since <= time <= each.until + in_flight]

    def deadline_at(self, time: float) -> float:
        """The first deadline of the requests that stood at `time`. A rollout has one only if `drainTimeout` is set."""
        policy = self._group.drain
        deadlines = (
            each.since + (policy.rollout_timeout if each.to is None else policy.timeout)
            for each in self.standing_at(time)
        )
        return min(deadlines, default=math.inf)

    def allowed_a_pod(self, since: float, until: float) -> bool:
        """Whether no count of 0 was in force between these times."""
        in_force = [count for at, count in self._counts if at <= since][-1:]
        later = [count for at, count in self._counts if since < at <= until]
        return 0 not in in_force + later

    @property
    def _size(self) -> int:
        return max(len(self._fleet.deployments) + len(self._fleet.being_created), self._fleet.replicas)

    def _renew_unheard_requests(self) -> None:
        """A count that is raised and lowered again before the operator could see or record that calls nothing off."""
        conditions = self._group.world.conditions
        drains = (each.drain for each in self._fleet.deployments.values() if each.drain)
        unstored = (conditions.write_failures or conditions.write_delay) and not all(each.called_off for each in drains)
        for request in self._requests:
            if request.called_off_in and (unstored or request.called_off_in > self._fleet.observed_generation):
                request.until = math.inf
            request.called_off_in = 0
