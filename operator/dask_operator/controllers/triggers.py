"""Which keys run when an object changes."""

from dask_autoscaler.model.objects import Key, Object
from dask_operator.controllers.world import DEBOUNCE, World
from dask_operator.manifests.metadata import COMPONENT_LABEL, GROUP_LABEL, cluster_of
from dask_operator.resources.autoscaler import Autoscaler
from dask_operator.resources.cluster import CLUSTERS, Cluster
from dask_operator.resources.job import JOBS
from dask_operator.resources.workergroup import WORKER_GROUPS, WorkerGroup


def connect_triggers(world: World) -> None:
    def wake_job(cluster: Cluster) -> None:
        if world.jobs.get(cluster.key):
            world.job_queue.add(cluster.key)

    def on_group(group: WorkerGroup) -> None:
        world.group_queue.add(group.key)
        world.cluster_queue.debounce(group.cluster_key, DEBOUNCE)
        world.wake_autoscalers(group.cluster_key)

    def on_autoscaler(autoscaler: Autoscaler) -> None:
        world.autoscaler_queue.add(autoscaler.key)
        world.wake_autoscalers(autoscaler.cluster_key)
        world.wake_group(autoscaler.group_key)
        if world.jobs.get(autoscaler.cluster_key):
            world.job_queue.add(autoscaler.cluster_key)

    def on_child(child: Object) -> None:
        labels, owner = child.metadata.labels, child.controller
        if owner and owner.kind == WORKER_GROUPS.kind:
            world.wake_group(Key(child.namespace, owner.name))
        elif owner and owner.kind == CLUSTERS.kind:
            world.cluster_queue.debounce(Key(child.namespace, owner.name), DEBOUNCE)
        elif owner and owner.kind == JOBS.kind:
            world.job_queue.add(Key(child.namespace, owner.name))
        elif GROUP_LABEL in labels:
            world.wake_group(Key(child.namespace, labels[GROUP_LABEL]))
        elif labels.get(COMPONENT_LABEL) == "scheduler":
            world.cluster_queue.debounce(cluster_of(child), DEBOUNCE)

    # We write these statuses ourselves, so only a job has anything to learn from them.
    world.clusters.listen(lambda cluster: world.wake_cluster(cluster.key), to_status=False)
    world.clusters.listen(wake_job)
    world.groups.listen(on_group, to_status=False)
    world.autoscalers.listen(on_autoscaler)
    world.jobs.listen(lambda job: world.job_queue.add(job.key))
    for children in (world.deployments, world.replica_sets, world.services, world.pods):
        children.listen(on_child)
