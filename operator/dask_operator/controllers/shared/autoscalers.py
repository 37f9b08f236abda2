"""Which autoscaler sizes a group. This depends only on stored objects, so all controllers get the same answer."""

from collections.abc import Iterable
from contextlib import suppress

from dask_autoscaler.kube.cache import Cache
from dask_autoscaler.kube.hpa import Hpa, hpa_on
from dask_autoscaler.model.objects import Key
from dask_autoscaler.model.policy import SizingPolicy
from dask_autoscaler.model.settings import InvalidSetting
from dask_operator.controllers.shared.membership import belongs_to_earlier_cluster
from dask_operator.resources.autoscaler import Autoscaler
from dask_operator.resources.cluster import CLUSTERS, Cluster
from dask_operator.resources.workergroup import WORKER_GROUPS, WorkerGroup


def policy_of(autoscaler: Autoscaler) -> SizingPolicy:
    try:
        return autoscaler.spec.sizing_policy()
    except InvalidSetting as error:
        raise error.under("spec") from None


def oldest_autoscalers(autoscalers: Iterable[Autoscaler]) -> dict[Key, Autoscaler]:
    """For each group, the only autoscaler that may size it. Younger ones are refused as duplicates."""
    return {each.group_key: each for each in sorted(autoscalers, key=_precedence, reverse=True) if not each.deleting}


def active_autoscalers(autoscalers: Cache[Autoscaler], cluster: Cluster) -> dict[Key, tuple[Autoscaler, SizingPolicy]]:
    """For each of the cluster's groups, the oldest autoscaler and its policy, if that autoscaler is valid."""
    active = {}
    for group, autoscaler in oldest_autoscalers(autoscalers.under(cluster.key)).items():
        if not belongs_to_earlier_cluster(autoscaler, cluster):
            with suppress(InvalidSetting):
                active[group] = autoscaler, policy_of(autoscaler)
    return active


def hpa_on_group(hpas: Cache[Hpa], group: WorkerGroup) -> str:
    """Names the HorizontalPodAutoscaler that scales the group, directly or through its cluster. Empty if none does."""
    candidates = hpas.under(group.namespace)
    through_cluster = hpa_on(candidates, CLUSTERS.kind, group.spec.cluster) if group.is_default else ""
    return hpa_on(candidates, WORKER_GROUPS.kind, group.name) or through_cluster


def _precedence(autoscaler: Autoscaler) -> tuple[float, bool, str]:
    """Creation times are whole seconds, so ties happen. The autoscaler that already sizes the group wins those."""
    return autoscaler.created, autoscaler.status.worker_group != autoscaler.group_key.name, autoscaler.name
