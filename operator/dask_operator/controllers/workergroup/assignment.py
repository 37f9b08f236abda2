"""What a group's pass is to do: who sizes the group, beside which others, and how it drains."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

from msgspec.structs import replace

from dask_autoscaler.engine.values import Assignment, Autoscaling
from dask_autoscaler.kube.cache import Cache
from dask_autoscaler.model.declared_shape import shape_from_spec
from dask_autoscaler.model.objects import Key
from dask_autoscaler.model.policy import SizingPolicy
from dask_autoscaler.model.settings import InvalidSetting
from dask_autoscaler.sizing.pools import Pool
from dask_operator.controllers.shared.autoscalers import active_autoscalers
from dask_operator.controllers.shared.summaries import GroupSummary
from dask_operator.controllers.workergroup.observe import stored_shape
from dask_operator.controllers.workergroup.published_target import PublishedTarget
from dask_operator.resources.autoscaler import Autoscaler
from dask_operator.resources.cluster import Cluster
from dask_operator.resources.workergroup import WorkerGroup, WorkerPolicy


@dataclass(frozen=True)
class Assigner:
    """It reads the caches and the other groups' summaries, and writes nothing."""

    _groups: Cache[WorkerGroup]
    _autoscalers: Cache[Autoscaler]
    _summary_of: Callable[[Key], GroupSummary | None]
    _hpa_of: Callable[[WorkerGroup], str]

    def assign(
        self, cluster: Cluster, group: WorkerGroup, policy: WorkerPolicy, now: float
    ) -> tuple[Assignment, Autoscaler | None]:
        if group.deleting:
            return Assignment(group.name, replace(policy.drain, lifo=True)), None  # deletion must come to an end
        active = active_autoscalers(self._autoscalers, cluster)
        autoscaler, autoscaling = None, None
        if (own := active.pop(group.key, None)) and (own[1].recommends_only or not self._hpa_of(group)):
            autoscaler, sizing = own
            autoscaling = Autoscaling(autoscaler.uid, sizing, list(self._other_pools(cluster, active)))
            if not sizing.recommends_only:
                return Assignment(group.name, autoscaler.spec.drain_policy(policy.drain), autoscaling), autoscaler
        if published := PublishedTarget.standing_on(group, now):
            drain = published.drain_policy(policy.drain)
            return Assignment(group.name, drain, autoscaling, published.target), autoscaler
        return Assignment(group.name, policy.drain, autoscaling), autoscaler

    def _other_pools(self, cluster: Cluster, active: Mapping[Key, tuple[Autoscaler, SizingPolicy]]) -> Iterator[Pool]:
        """From the specs where need be: work must not land on one group for want of another's first pass."""
        for key, (_, sizing) in active.items():
            group, summary = self._groups.get(key), self._summary_of(key)
            if group is None or group.deleting or group.cluster_key != cluster.key:
                continue
            if sizing.recommends_only or self._hpa_of(group):
                continue
            if summary is None:
                with suppress(InvalidSetting):
                    shape = stored_shape(group) or shape_from_spec(group.policy().pod)
                    yield Pool.of(group.name, shape, (), group.is_default).under(sizing)
            elif summary.pool:
                yield summary.pool.under(sizing)
