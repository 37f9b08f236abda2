"""The nodes that one group's pods can run on, with kube-scheduler and a node autoscaler."""

import math
from collections.abc import Callable

from dask_autoscaler.simulation.kubernetes import SimPod
from dask_autoscaler.simulation.loop import Timeline


class NodePool:
    """The counts are of places for pods, and by default there are places without end.

    `pods_per_node` says how many places make one Node object. By default all are on the same one.
    """

    def __init__(self, timeline: Timeline, on_bind: Callable[[SimPod], None], evict: Callable[[SimPod], None]) -> None:
        self._timeline, self._on_bind, self._evict = timeline, on_bind, evict
        self.most, self.provisioning_seconds = math.inf, 0.0
        self.pods_per_node = math.inf
        # The labels of nodes that are added from now on.
        self.labels: dict[str, str] = {}
        self.bound: list[SimPod] = []
        self.unschedulable: list[SimPod] = []
        self._standing, self._nodes, self._coming = math.inf, math.inf, 0

    def provide(self, standing: float, most: float = 0, provisioning_seconds: float = 0) -> None:
        """`standing` nodes are always there. More are added for unschedulable pods, up to `most`, and go once empty.

        Pods on nodes that are no longer there are evicted, as when spot capacity is reclaimed.
        """
        self._standing, self.most, self.provisioning_seconds = standing, max(standing, most), provisioning_seconds
        self._nodes = max(standing, min(len(self.bound), self.most))
        for pod in self.bound[int(min(self.most, len(self.bound))) :]:
            self._evict(pod)
        self._schedule()

    def add(self, pod: SimPod) -> None:
        self.unschedulable.append(pod)
        self._schedule()

    def remove(self, pod: SimPod) -> None:
        for pods in (self.bound, self.unschedulable):
            if pod in pods:
                pods.remove(pod)
        self._schedule()

    def _schedule(self) -> None:
        while self.unschedulable and len(self.bound) < self._nodes:
            self.bound.append(pod := self.unschedulable.pop(0))
            self._on_bind(pod)
        self._nodes = max(self._standing, min(self._nodes, len(self.bound)))
        while self._coming < len(self.unschedulable) and self._nodes + self._coming < self.most:
            self._coming += 1
            self._timeline.after(self.provisioning_seconds, self._add_node)

    def _add_node(self) -> None:
        self._coming -= 1
        self._nodes = min(self._nodes + 1, self.most)
        self._schedule()
