"""Makes a group's worker Deployments and keeps them in step. No template is edited, so nothing restarts."""

import math
import secrets

from dask_autoscaler.model.objects import Deployment, Pod
from dask_autoscaler.runtime.concurrency import for_each, most_per_pass
from dask_operator.controllers.group_state import GroupState
from dask_operator.controllers.shared.children import adopt_deployment, sync_metadata
from dask_operator.controllers.shared.conditions import writing_child
from dask_operator.controllers.workergroup.children import Roster
from dask_operator.controllers.world import World
from dask_operator.manifests.metadata import SPEC_HASH, metadata_change
from dask_operator.manifests.workers import WorkerTemplate


class GroupWorkers:
    def __init__(self, world: World, template: WorkerTemplate, state: GroupState, roster: Roster) -> None:
        self._world, self._template, self._state, self._roster = world, template, state, roster

    def pods(self) -> list[tuple[Deployment, Pod]]:
        return [(deployment, pod) for deployment in self._remaining() for pod in self._roster.pods[deployment.uid]]

    async def add(self, wanted: int, now: float) -> float:
        """Returns when the next batch is due, if more are wanted."""
        state, options = self._state, self._world.options
        if not wanted:
            return math.inf
        if now < state.next_batch_at:
            return state.next_batch_at
        batch = min(wanted, options.worker_batch_size or most_per_pass(len(self._roster.members)))
        state.next_batch_at = now + (options.worker_batch_delay if options.worker_batch_size else 0)
        with writing_child("spec.worker"):
            manifests = [self._template.deployment(secrets.token_hex(5)) for _ in range(batch)]
            await for_each(manifests, self._world.deployments.create)
        return state.next_batch_at if batch < wanted else math.inf

    async def tend(self) -> None:
        """Adopt, and hand down labels and annotations."""
        with writing_child("the workers' metadata"):
            await for_each(filter(self._is_out_of_step, self._remaining()), self._bring_in_step)

    def _is_out_of_step(self, deployment: Deployment) -> bool:
        wanted, fixed = self._template.metadata, deployment.spec.selector.match_labels
        return (
            SPEC_HASH not in deployment.metadata.annotations
            or deployment.spec.replicas != 1
            or metadata_change(deployment, wanted) is not None
            or any(metadata_change(pod, wanted, fixed) for pod in self._roster.pods[deployment.uid])
        )

    async def _bring_in_step(self, deployment: Deployment) -> None:
        world, template = self._world, self._template
        if SPEC_HASH not in deployment.metadata.annotations:
            pod_spec = template.group.spec.worker.spec
            await adopt_deployment(world.api, world.deployments, deployment, template.spec_hash, pod_spec)
        if deployment.spec.replicas != 1:
            await world.deployments.patch(deployment, {"spec": {"replicas": 1}})
        await sync_metadata(world.deployments, deployment, template.metadata)
        for pod in self._roster.pods[deployment.uid]:
            await sync_metadata(world.pods, pod, template.metadata, deployment.spec.selector.match_labels)

    def _remaining(self) -> list[Deployment]:
        """Of the roster, which was taken before this pass removed any."""
        current = (self._world.deployments.get(each.key) for each in self._roster.deployments.values())
        return [each for each in current if each and each.uid in self._roster.deployments]
