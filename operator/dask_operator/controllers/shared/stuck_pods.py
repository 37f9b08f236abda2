"""Replaces pending pods that will never start by themselves."""

import math
from collections.abc import Callable, Iterable

from dask_autoscaler.kube.cache import Cache
from dask_autoscaler.kube.resources import NODES
from dask_autoscaler.model.event import Event
from dask_autoscaler.model.objects import Deployment, Key, Pod, find_condition
from dask_autoscaler.model.text import format_duration
from dask_autoscaler.runtime.queue import Result
from dask_operator.controllers.shared.base import Context

NODE_RECHECK = 10.0
LONGEST_BACKOFF = 8


def pending_deadline(deployment: Deployment, pod: Pod, timeout: float) -> float:
    """A pod waits as long as all those before it did, plus the timeout: a doubling that needs no counter."""
    available = find_condition(deployment.status.conditions, "Available")
    changed = available.last_transition_time if available and available.status == "False" else None
    waited = max(pod.created - changed.timestamp(), 0) if changed else 0
    # A pod that was gated has been waiting only since the scheduler first saw it.
    scheduled = find_condition(pod.status.conditions, "PodScheduled")
    since = scheduled.last_transition_time if scheduled else None
    return max(pod.created, since.timestamp() if since else 0) + min(timeout + waited, LONGEST_BACKOFF * timeout)


class StuckPods:
    """Serves schedulers and workers alike. Without the right to read nodes, only the timeout applies."""

    def __init__(self, context: Context, pods: Cache[Pod], reads_nodes: bool) -> None:
        self._context, self._pods, self._reads_nodes = context, pods, reads_nodes
        self._node_seen_at: dict[str, float] = {}

    async def replace(
        self, pods: Iterable[tuple[Deployment, Pod]], timeout: float, notify: Callable[[Event], None]
    ) -> Result:
        """Delete those that are stuck, for their ReplicaSets to replace. Returns when to look again."""
        now, again_at = self._context.clock(), math.inf
        for deployment, pod in pods:
            if pod.status.phase != "Pending" or pod.spec.scheduling_gates:
                continue
            deadline = pending_deadline(deployment, pod, timeout)
            node = pod.status.nominated_node_name if self._reads_nodes and not pod.spec.node_name else ""
            if node and not await self._node_exists(node, now):
                why = Event("StaleNomination", f"Replaced pod {pod.name}: its nominated node {node} is gone", True)
            elif now >= deadline:
                waited = format_duration(now - pod.created)
                why = Event("PendingTimeout", f"Replaced pod {pod.name}: it was pending for {waited}", True)
            else:
                again_at = min(again_at, deadline, now + NODE_RECHECK if node else math.inf)
                continue
            # Only as we saw it: it may have started since.
            await self._pods.delete(pod, if_unchanged=True)
            notify(why)
        return Result(again_at)

    async def _node_exists(self, name: str, now: float) -> bool:
        if now >= self._node_seen_at.get(name, -math.inf) + NODE_RECHECK:
            if await self._context.api.get(NODES, Key("", name)) is None:
                return False
            recent = {node: at for node, at in self._node_seen_at.items() if now < at + NODE_RECHECK}
            self._node_seen_at = recent | {name: now}
        return True
