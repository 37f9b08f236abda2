"""Works out a group's configuration: who sizes it, which groups share its work, and how it drains."""

from collections.abc import Iterator, Mapping
from contextlib import suppress

from msgspec.structs import replace

from dask_autoscaler.model.declared_shape import shape_from_spec
from dask_autoscaler.model.objects import Key
from dask_autoscaler.model.policy import SizingPolicy
from dask_autoscaler.model.settings import InvalidSetting
from dask_autoscaler.observed import Autoscaling, GroupConfig
from dask_autoscaler.sizing.allocation import Pool
from dask_autoscaler.sizing.quotas import QuotaView
from dask_operator.controllers.shared.base import Context
from dask_operator.controllers.shared.membership import active_autoscalers, hpa_on_group
from dask_operator.controllers.workergroup.observe import stored_shape
from dask_operator.controllers.workergroup.published_target import PublishedTarget
from dask_operator.manifests.scheduler import scheduler_address
from dask_operator.manifests.workers import WorkerTemplate
from dask_operator.resources.autoscaler import Autoscaler
from dask_operator.resources.cluster import Cluster
from dask_operator.resources.workergroup import WorkerGroup, WorkerPolicy


def group_config(
    context: Context, cluster: Cluster, group: WorkerGroup, policy: WorkerPolicy
) -> tuple[GroupConfig, Autoscaler | None]:
    if group.deleting:
        # With the LIFO fallback, the deletion finishes even if the scheduler never answers.
        return GroupConfig(group.name, replace(policy.drain, lifo=True)), None
    active = active_autoscalers(context.autoscalers, cluster)
    autoscaler, autoscaling = None, None
    if (own := active.pop(group.key, None)) and (own[1].recommends_only or not hpa_on_group(context.hpas, group)):
        autoscaler, sizing = own
        quotas = None if sizing.recommends_only else _quota_view(context, cluster, group, policy)
        autoscaling = Autoscaling(autoscaler.uid, sizing, list(_other_pools(context, cluster, active)), quotas)
        if not sizing.recommends_only:
            return GroupConfig(group.name, autoscaler.spec.drain_policy(policy.drain), autoscaling), autoscaler
    if published := PublishedTarget.valid_at(group, context.clock()):
        drain = published.drain_policy(policy.drain)
        return GroupConfig(group.name, drain, autoscaling, published.target), autoscaler
    return GroupConfig(group.name, policy.drain, autoscaling), autoscaler


def _quota_view(context: Context, cluster: Cluster, group: WorkerGroup, policy: WorkerPolicy) -> QuotaView | None:
    if not context.quotas.under(group.namespace):
        return None
    template = WorkerTemplate(cluster, group, scheduler_address(cluster.key, cluster.spec.scheduler), drain_timeout=0)
    context.quota_views.learn_cost(group, policy.pod, template.spec_hash)
    return context.quota_views.view(group)


def _other_pools(
    context: Context, cluster: Cluster, active: Mapping[Key, tuple[Autoscaler, SizingPolicy]]
) -> Iterator[Pool]:
    for key, (_, sizing) in active.items():
        group, summary = context.groups.get(key), context.summaries.get(key)
        if group is None or group.deleting or group.cluster_key != cluster.key:
            continue
        if sizing.recommends_only or hpa_on_group(context.hpas, group):
            continue
        if summary is None:
            # Not reconciled yet. Go by its spec, or the group that is reconciled first would grow for all the work.
            with suppress(InvalidSetting):
                shape = stored_shape(group) or shape_from_spec(group.policy().pod)
                yield Pool(group.name, shape, group.is_default).under(sizing)
        elif summary.pool:
            yield summary.pool.under(sizing)
