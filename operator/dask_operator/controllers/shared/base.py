"""The base class of the controllers, and the context that they share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any, Generic

import anyio
from msgspec import Struct

from dask_autoscaler.events import Event
from dask_autoscaler.kube.api import Api
from dask_autoscaler.kube.cache import Cache
from dask_autoscaler.kube.events import Recorder
from dask_autoscaler.kube.objects import Key, Pod, Service
from dask_autoscaler.kube.resources import HPAS, SERVICES, T
from dask_autoscaler.kube.workloads import node_state_of
from dask_autoscaler.nodes import WATCHED_NODES
from dask_autoscaler.quota.costs import QUOTAS
from dask_autoscaler.runtime.queue import DONE, Result, WorkQueue
from dask_autoscaler.scheduler.monitor import Monitor, SchedulerPort
from dask_autoscaler.sizing.decision import Decision
from dask_operator.controllers.shared.children import WorkloadCaches
from dask_operator.controllers.shared.guards import Guards
from dask_operator.controllers.shared.status import StatusWriter
from dask_operator.manifests.guards import BUDGETS, POLICIES
from dask_operator.manifests.metadata import CLUSTER_LABEL
from dask_operator.options import Options
from dask_operator.resources.autoscaler import AUTOSCALERS
from dask_operator.resources.cluster import CLUSTERS
from dask_operator.resources.job import JOBS
from dask_operator.resources.workergroup import WORKER_GROUPS, WorkerGroupStatus

# A pod's problem can expire with no change to the pod, as an old out-of-memory kill does, so it is polled.
PROBLEM_RECHECK = 30.0
# Changes come in bursts. Those that arrive within this many seconds share one reconcile.
DEBOUNCE = 0.05
_LAST_SNAPSHOT_TIMEOUT = 1.0


class SizingSummary(Struct, frozen=True):
    """What an autoscaler decided for its group."""

    # The UID and generation of the autoscaler.
    made_for: tuple[str, int]
    replicas: int
    decision: Decision
    explanation: str


class GroupSummary(Struct, frozen=True):
    """A group as of its last reconcile."""

    # May be newer than the stored status. None from the operator's start until its first poll of the scheduler ends.
    status: WorkerGroupStatus | None
    sizing: SizingSummary | None = None


class Context:
    """The API client, the caches and the Event recorder, shared by all controllers for one term as leader."""

    def __init__(self, api: Api, options: Options, policies_in: Sequence[str], budgets_in: Sequence[str]) -> None:
        """The last two are the namespaces in which the operator may manage NetworkPolicies and budgets."""
        self.api, self.options, self.clock = api, options, api.clock
        self.recorder = Recorder(api, api.clock)
        namespaces = options.namespaces
        self.clusters = Cache(api, CLUSTERS, namespaces, index=lambda cluster: cluster.namespace)
        self.groups = Cache(api, WORKER_GROUPS, namespaces, index=lambda group: group.cluster_key)
        self.autoscalers = Cache(api, AUTOSCALERS, namespaces, index=lambda autoscaler: autoscaler.cluster_key)
        self.jobs = Cache(api, JOBS, namespaces, index=lambda job: job.namespace)
        self.services = Cache(api, SERVICES, namespaces, labels=CLUSTER_LABEL)
        self.workloads = WorkloadCaches(api, namespaces)
        self.policies, self.budgets = Guards(api, POLICIES, policies_in), Guards(api, BUDGETS, budgets_in)
        # Anyone's Service can expose a scheduler, so this has them all.
        self.all_services = Cache(api, SERVICES.read_as(Service), policies_in, index=_exposed_cluster)
        # These three are only read. The first stays empty if the operator has no permission to watch nodes.
        self.nodes = Cache(api, WATCHED_NODES)
        self.hpas = Cache(api, HPAS, namespaces, index=lambda hpa: hpa.namespace)
        self.quotas = Cache(api, QUOTAS, namespaces, index=lambda quota: quota.namespace)
        # By worker group. Only the worker-group controller writes to this.
        self.summaries: dict[Key, GroupSummary] = {}

    def is_node_down(self, pod: Pod) -> bool:
        """Whether the pod's node has turned NotReady under it. The pod itself may be working all the same."""
        return node_state_of(pod, self.nodes).went_down_under(pod)

    @property
    def required_caches(self) -> tuple[Cache[Any], ...]:
        permitted: list[Cache[Any]] = [self.policies.cache, self.all_services] if self.policies.namespaces else []
        permitted += [self.budgets.cache] if self.budgets.namespaces else []
        children: list[Cache[Any]] = [self.services, *self.workloads.caches, *permitted]
        return self.clusters, self.groups, self.autoscalers, self.jobs, *children


def _exposed_cluster(service: Service) -> Key | None:
    """The name is empty if the selector gives no cluster, so that it may select the scheduler of any."""
    return Key(service.namespace, service.spec.selector.get(CLUSTER_LABEL, "")) if service.spec.is_exposed else None


class Controller(ABC, Generic[T]):
    """Reconciles each queued object, never twice at once. A failed reconcile affects only its own object."""

    def __init__(self, context: Context, cache: Cache[T]) -> None:
        self.context, self.cache = context, cache
        self.queue = WorkQueue(cache.resource.kind, context.clock)
        self.statuses = StatusWriter(cache, context.recorder, context.clock)
        self._uids: dict[Key, str] = {}
        self._ports: dict[Key, SchedulerPort] = {}

    async def run(self) -> None:
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self.statuses.run)
                await self.queue.run(self._reconcile_key)
        finally:
            for key in self._uids:
                self.forget(key)

    @abstractmethod
    async def reconcile(self, target: T) -> Result:
        """Bring the current state in line with the spec. An exception causes a retry with backoff."""

    def forget(self, key: Key) -> None:
        """Drop the in-memory state of an object that has been deleted."""

    async def release(self, key: Key) -> None:
        """Undo whatever must not outlast the reconciles of an object, which is gone or cannot be read."""

    def notify(self, target: T, event: Event) -> None:
        self.context.recorder.post(self.cache.resource, target, event)

    def open_port(self, key: Key, monitor: Monitor) -> SchedulerPort:
        """The scheduler's replies requeue `key`, and other objects are reconciled while `key` waits for one."""
        self._ports[key] = SchedulerPort(monitor, partial(self.queue.add, key), self.queue.slot_released)
        return self._ports[key]

    async def _reconcile_key(self, key: Key) -> Result:
        for cache in self.context.required_caches:
            await cache.refresh(key.namespace)
        target = self.cache.get(key)
        if key in self._uids and (target is None or target.uid != self._uids[key]):
            await self._take_last_snapshot(key)
            del self._uids[key]
            self.forget(key)
            target = self.cache.get(key)
        # For an unreadable object the cache has the last readable spec, which the user may no longer want.
        if target is None or self.cache.unreadable(key):
            await self.release(key)
            return DONE
        self._uids[key] = target.uid
        return await self.reconcile(target)

    async def _take_last_snapshot(self, key: Key) -> None:
        """A deletion often comes right after the last task, whose usage can be read until the scheduler is stopped."""
        if port := self._ports.pop(key, None):
            with anyio.move_on_after(_LAST_SNAPSHOT_TIMEOUT):
                await port.fresh_view()


def requeue_if_future(moment: float, now: float) -> Result:
    return Result(moment) if now < moment else DONE
