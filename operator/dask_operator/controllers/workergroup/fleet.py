"""A worker group as the engine's fleet: one Deployment for each member."""

from collections.abc import Sequence

from dask_autoscaler.model.drain import DRAIN_ANNOTATION, Drain
from dask_autoscaler.model.worker_pod import Member
from dask_autoscaler.runtime.concurrency import for_each
from dask_operator.controllers.group_state import Governor
from dask_operator.controllers.workergroup.children import Roster
from dask_operator.controllers.world import World
from dask_operator.resources.autoscaler import AUTOSCALERS
from dask_operator.resources.workergroup import WorkerGroup


async def resize_group(world: World, group: WorkerGroup, replicas: int, governor: Governor | None) -> None:
    """Store a count for an autoscaler, unless anyone has had a later word.

    `KubeCluster.scale()` deletes the autoscaler, writes its own count, and waits for ever to see that count.
    """
    if governor:
        seen = governor.autoscaler
        live = await world.api.get(AUTOSCALERS, seen.key)
        if (
            live is None
            or live.deleting
            or (live.uid, live.metadata.generation) != (seen.uid, seen.metadata.generation)
        ):
            return
        governor.sizer.expect(replicas)
    await world.groups.patch(group, {"spec": {"worker": {"replicas": replicas}}}, if_unchanged=True)


class GroupFleet:
    def __init__(self, world: World, group: WorkerGroup, roster: Roster, governor: Governor | None) -> None:
        self._world, self._group, self._roster, self._governor = world, group, roster, governor

    async def record(self, member: Member, drain: Drain | None) -> None:
        change = {"metadata": {"annotations": {DRAIN_ANNOTATION: drain.annotation() if drain else None}}}
        await self._world.deployments.patch(self._roster.deployments[member.uid], change)

    async def remove(self, members: Sequence[Member], replicas: int) -> Sequence[Member]:
        # The count goes first: were we to stop after deleting, our successor would replace the pods.
        if replicas < self._group.spec.worker.replicas and not self._group.deleting:
            await resize_group(self._world, self._group, replicas, self._governor)
        await for_each((self._roster.deployments[member.uid] for member in members), self._world.deployments.delete)
        return members
