"""A cluster's scale subresource, which stands for its default group's.

Scaling to the count that is already stored is no write, and nobody hears of it. So the stored count must follow the
group's. That cannot be `spec.worker.replicas`, which belongs to the user's manifest: it is `spec.scale`.
"""

from dask_autoscaler.kube.cache import Cache
from dask_autoscaler.model.objects import Json
from dask_operator.resources.cluster import Cluster
from dask_operator.resources.workergroup import WorkerGroup

# What we last wrote to `spec.scale`. Any other value there is a request.
MIRRORED = "autoscaler.dask.org/scale"


async def sync_scale(
    clusters: Cache[Cluster], groups: Cache[WorkerGroup], cluster: Cluster, group: WorkerGroup
) -> Cluster:
    asked, replicas = cluster.spec.scale, group.spec.worker.replicas
    spec: Json = {"scale": replicas}
    if asked is not None and str(asked) != cluster.metadata.annotations.get(MIRRORED):
        # The group first: if we stop in between, the request still stands.
        spec = {"scale": asked, "worker": {"replicas": asked}}
        await groups.patch(group, {"spec": {"worker": spec["worker"]}})
    elif asked == replicas:
        return cluster
    change = {"metadata": {"annotations": {MIRRORED: str(spec["scale"])}}, "spec": spec}
    return await clusters.patch(cluster, change, if_unchanged=True)
