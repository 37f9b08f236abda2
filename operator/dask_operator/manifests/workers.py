"""A worker's Deployment."""

import re
from dataclasses import dataclass
from functools import cached_property

from dask_autoscaler.kube.ownership import reference_to
from dask_autoscaler.model.command import find_command
from dask_autoscaler.model.objects import Deployment, Json, ResourceRequirements
from dask_operator.manifests.larger_pods import NO_DEFAULTS, RAISED_MEMORY, larger_pod_stamps, raise_memory
from dask_operator.manifests.metadata import (
    GROUP_LABEL,
    NO_ISTIO,
    SPEC_HASH,
    WORKER_LABEL,
    child_metadata,
    digest,
    identity,
    inherit,
    template_metadata,
)
from dask_operator.manifests.pods import SCHEDULER_ADDRESS, WORKER_NAME, prepare_pod, single_pod_deployment
from dask_operator.manifests.prestop import LONG_GRACE, add_hand_over
from dask_operator.manifests.scheduler import SchedulerAddress
from dask_operator.resources.cluster import Cluster
from dask_operator.resources.common import ChildMetadata, read_pod_spec
from dask_operator.resources.workergroup import WORKER_GROUPS, WorkerGroup


@dataclass(frozen=True)
class WorkerTemplate:
    """Makes a group's Deployments, which differ only in their worker ID."""

    cluster: Cluster
    group: WorkerGroup
    address: SchedulerAddress
    drain_timeout: float

    @cached_property
    def spec_hash(self) -> str:
        """Covers the user's spec and not the generated pod, so that a new operator version restarts nothing."""
        worker, address = self.group.spec.worker, self.address
        restart = filter(None, [worker.restarted_at])
        return digest(worker.spec, worker.hand_over_on_eviction, address.scheme, address.port, *restart)

    @cached_property
    def metadata(self) -> ChildMetadata:
        sources = (NO_ISTIO, self.cluster.metadata, self.group.metadata, self.group.spec.worker.metadata)
        return inherit(*sources, own=self._identity)

    def deployment(self, worker_id: str, memory: int = 0, defaults: ResourceRequirements = NO_DEFAULTS) -> Json:
        """With `memory`, the pod is a larger one. `defaults` are the memory that a LimitRange gives an ordinary one."""
        worker, name = self.group.spec.worker, f"{self.group.name}-worker-{worker_id}"
        pod = prepare_pod(worker.spec, "Always", {WORKER_NAME: name, SCHEDULER_ADDRESS: str(self.address)})
        stamps, own_stamps = {}, {SPEC_HASH: self.spec_hash}
        if memory:
            raise_memory(pod, memory, defaults)
            own_stamps |= larger_pod_stamps(memory, defaults)
            stamps[RAISED_MEMORY] = str(memory)  # an evicted pod outlives its Deployment
        if worker.hand_over_on_eviction:
            command = find_command(read_pod_spec("spec.worker.spec", pod), "worker")
            if add_hand_over(pod, command, (self.address.port, self.address.pod_port), self.drain_timeout):
                stamps[LONG_GRACE] = str(pod["terminationGracePeriodSeconds"])
        own = {WORKER_LABEL: worker_id}
        wanted = ChildMetadata(self.metadata.labels | own, self.metadata.annotations)
        owner = reference_to(WORKER_GROUPS, self.group)
        pod_metadata = template_metadata(wanted)
        pod_metadata["annotations"] |= stamps
        return single_pod_deployment(
            child_metadata(name, self.group, owner, wanted, own_stamps),
            self._identity | own,
            {"metadata": pod_metadata, "spec": pod},
        )

    @property
    def _identity(self) -> dict[str, str]:
        return identity(self.cluster.name, "worker", self.group.name)


def is_worker_of(group: WorkerGroup, deployment: Deployment) -> bool:
    """Whether we or dask-kubernetes named it as a worker of this group. Labels alone may have been copied."""
    is_labelled = deployment.metadata.labels.get(GROUP_LABEL) == group.name
    return is_labelled and re.fullmatch(rf"{re.escape(group.name)}-worker-[0-9a-f]{{10}}", deployment.name) is not None
