"""A pod's way from being requested until its worker joins."""

import math
from typing import NamedTuple

from msgspec import Struct

from dask_autoscaler.model.problems import Problem


class Start(Struct, frozen=True):
    """A pod whose worker has yet to join. It outlasts the replacement of a stuck pod by its ReplicaSet."""

    # When the pod was requested. For one that a scheduling gate or a quota held, when it was let through.
    since: float
    scheduled_at: float | None = None
    waited_for_node: bool = False
    held: bool = False
    # Why the pod failed to start. This is kept until a worker joins, since a crashing pod looks well between crashes.
    failure: Problem | None = None
    # Whether the time until it joins will say how long a start takes.
    timed: bool = True
    # Since when there has been a scheduler to join.
    could_join_since: float = -math.inf

    def arrival(self, now: float) -> "Arrival | None":
        # If a pod that waited was never seen with a node, its wait cannot be told from its start.
        if not self.timed or (self.scheduled_at is None and (self.held or self.waited_for_node)):
            return None
        # A worker that joins soon after its scheduler has come up may have been waiting for it.
        if self.could_join_since > (self.since + now) / 2:
            return None
        return Arrival(self.since, self.scheduled_at or self.since, now, self.waited_for_node)


class Arrival(NamedTuple):
    """A pod whose worker has just joined."""

    requested_at: float
    scheduled_at: float
    joined_at: float
    waited_for_node: bool

    @property
    def seconds(self) -> float:
        return self.joined_at - self.requested_at
