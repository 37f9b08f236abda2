"""When a changed scheduler may be replaced. Replacing a scheduler loses all its tasks and results."""

from collections.abc import Iterable

from msgspec.structs import replace

from dask_autoscaler.drain.state_machine import LIFO_AFTER
from dask_autoscaler.kube.objects import Deployment, Pod, PodSpec, Untyped
from dask_autoscaler.kube.workloads import SPEC_HASH
from dask_autoscaler.scheduler.snapshot import Outage, SchedulerView
from dask_operator.manifests.scheduler import (
    SchedulerAddress,
    scheduler_address,
    scheduler_hash,
    scheduler_pod_spec,
    scheduler_ports,
)
from dask_operator.resources.cluster import Cluster


def is_outdated(cluster: Cluster, scheduler: Deployment) -> bool:
    return scheduler.metadata.annotations.get(SPEC_HASH) not in (None, scheduler_hash(cluster))


def awaits_scheduler(cluster: Cluster, scheduler: Deployment | None, wanted: PodSpec, have: Iterable[PodSpec]) -> bool:
    """Whether the workers' new image must wait until the scheduler has its new one, since Dask versions must match."""
    if scheduler is None or not is_outdated(cluster, scheduler):
        return False
    images = [container.get("image", "") for container in cluster.spec.scheduler.spec["containers"]]
    return images != _images(scheduler.spec.template.spec) and any(_images(pod) != _images(wanted) for pod in have)


def old_address(cluster: Cluster, scheduler: Deployment | None, service: Untyped | None) -> SchedulerAddress | None:
    """The running scheduler's address, if the spec has changed its ports and it has not been replaced yet.

    Until it is replaced, the Service and the address that new workers get must not change either.
    """
    if scheduler is None or service is None or not is_outdated(cluster, scheduler):
        return None
    wanted, running = cluster.spec.scheduler, scheduler.spec.template.spec
    if scheduler_ports(running, service.spec) == scheduler_ports(scheduler_pod_spec(wanted), wanted.service):
        return None
    return scheduler_address(cluster.key, replace(wanted, service=service.spec, tls=None), running)


def is_broken(pod: Pod | None, outage: Outage | None, now: float) -> bool:
    """Unreachable is not enough: the operator may only lack a certificate or a route to a scheduler that is working."""
    if pod is None or not pod.running:
        return True
    if outage is None or outage.slow:
        return False
    if outage.down and any(status.state.running is None for status in pod.status.container_statuses):
        return True
    return now >= outage.since + LIFO_AFTER and (outage.down or not pod.ready)


def reason_to_keep(policy: str, scheduler: SchedulerView) -> str:
    """Why `updatePolicy` forbids replacing the scheduler now. Empty if it allows that."""
    snapshot, load = scheduler.snapshot, scheduler.load
    if snapshot is None:
        state = "it does not answer, since it may have work"
    elif snapshot.busy:
        state = "tasks are running"
    elif snapshot.holds_results:
        state = "results are held"
    elif policy == "WhenDisconnected" and (load is None or load.clients != 0):
        state = "a client is connected" if load and load.clients else "the number of connected clients is unknown"
    else:
        return ""
    return f"the scheduler is not replaced while {state}"


def _images(pod: PodSpec) -> list[str]:
    return [container.image for container in pod.containers]
