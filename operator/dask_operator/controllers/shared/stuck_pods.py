"""Replaces pending pods that are nominated to a node that is gone, and so may never start by themselves."""

import math
from collections.abc import Callable, Iterable

from dask_autoscaler.events import Event
from dask_autoscaler.kube.objects import Key, Pod
from dask_autoscaler.kube.resources import NODES
from dask_autoscaler.runtime.queue import Result
from dask_operator import events
from dask_operator.controllers.shared.base import Context

NODE_RECHECK = 10.0


class StuckPods:
    """For scheduler and worker pods. Without permission to read nodes, this does nothing."""

    def __init__(self, context: Context, reads_nodes: bool) -> None:
        self._context, self._pods, self._reads_nodes = context, context.workloads.pods, reads_nodes
        self._node_seen_at: dict[str, float] = {}

    async def replace(self, pods: Iterable[Pod], notify: Callable[[Event], None]) -> Result:
        """Delete the stuck pods, which their ReplicaSets then replace. Returns when to check again."""
        now, again_at = self._context.clock(), math.inf
        for pod in pods if self._reads_nodes else ():
            node = pod.status.nominated_node_name
            if not node or pod.spec.node_name or pod.spec.scheduling_gates:
                continue
            if await self._node_exists(node, now):
                again_at = now + NODE_RECHECK
            else:
                # The pod may have got a node since it was cached, and must then stay.
                await self._pods.delete(pod, if_unchanged=True)
                notify(events.stale_nomination(pod.name, node))
        return Result(again_at)

    async def _node_exists(self, name: str, now: float) -> bool:
        if now >= self._node_seen_at.get(name, -math.inf) + NODE_RECHECK:
            if await self._context.api.get(NODES, Key("", name)) is None:
                return False
            recent = {node: at for node, at in self._node_seen_at.items() if now < at + NODE_RECHECK}
            self._node_seen_at = recent | {name: now}
        return True
