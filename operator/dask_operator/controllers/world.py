"""What the controllers share: the caches, the queues, and what is known of each scheduler and group."""

from typing import Any

from anyio.abc import TaskGroup

from dask_autoscaler.kube.api import Api
from dask_autoscaler.kube.cache import Cache
from dask_autoscaler.kube.events import Recorder
from dask_autoscaler.kube.resources import DEPLOYMENTS, PODS, REPLICA_SETS, SERVICES
from dask_autoscaler.model.objects import Key
from dask_autoscaler.runtime.queue import WorkQueue
from dask_operator.controllers.group_state import GroupState
from dask_operator.controllers.shared.schedulers import Schedulers
from dask_operator.manifests.metadata import CLUSTER_LABEL, cluster_of
from dask_operator.options import Options
from dask_operator.resources.autoscaler import AUTOSCALERS
from dask_operator.resources.cluster import CLUSTERS
from dask_operator.resources.job import JOBS
from dask_operator.resources.workergroup import WORKER_GROUPS

# Changes come in bursts, and one pass serves for all that arrive within this long.
DEBOUNCE = 0.05


class World:
    def __init__(self, api: Api, options: Options, tasks: TaskGroup, reads_nodes: bool) -> None:
        self.api, self.options, self.tasks, self.reads_nodes = api, options, tasks, reads_nodes
        self.recorder = Recorder(api)

        namespaces = options.namespaces
        self.clusters = Cache(api, CLUSTERS, namespaces)
        self.groups = Cache(api, WORKER_GROUPS, namespaces, index=lambda group: group.cluster_key)
        self.autoscalers = Cache(api, AUTOSCALERS, namespaces, index=lambda autoscaler: autoscaler.cluster_key)
        self.jobs = Cache(api, JOBS, namespaces)
        self.deployments = Cache(api, DEPLOYMENTS, namespaces, labels=CLUSTER_LABEL)
        self.replica_sets = Cache(api, REPLICA_SETS, namespaces, labels=CLUSTER_LABEL)
        self.services = Cache(api, SERVICES, namespaces, labels=CLUSTER_LABEL)
        self.pods = Cache(api, PODS, namespaces, labels=CLUSTER_LABEL, index=cluster_of)
        self.caches: tuple[Cache[Any], ...] = (
            *(self.clusters, self.groups, self.autoscalers, self.jobs),
            *(self.deployments, self.replica_sets, self.services, self.pods),
        )

        self.cluster_queue = WorkQueue(CLUSTERS.kind)
        self.group_queue = WorkQueue(WORKER_GROUPS.kind)
        self.autoscaler_queue = WorkQueue(AUTOSCALERS.kind)
        self.job_queue = WorkQueue(JOBS.kind)

        self.schedulers = Schedulers(api, options.scheduler_access, tasks, self.wake_cluster, self.wake_autoscalers)
        self.group_states: dict[Key, GroupState] = {}

    def wake_cluster(self, cluster: Key) -> None:
        """Run the cluster and everything that belongs to it."""
        self.cluster_queue.add(cluster)
        for group in self.groups.under(cluster):
            self.wake_group(group.key)
        self.wake_autoscalers(cluster)

    def wake_group(self, group: Key) -> None:
        """A pass costs time in proportion to the group, so the changes to a large one are gathered for longer."""
        state = self.group_states.get(group)
        self.group_queue.debounce(group, DEBOUNCE + len(state.census.members) / 2000 if state else 0)

    def wake_autoscalers(self, cluster: Key) -> None:
        for autoscaler in self.autoscalers.under(cluster):
            self.autoscaler_queue.add(autoscaler.key)

    def forget_metrics(self) -> None:
        for state in self.group_states.values():
            state.metrics.forget()
        self.schedulers.forget_all()
