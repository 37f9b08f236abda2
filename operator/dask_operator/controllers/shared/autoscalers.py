"""Which autoscaler sizes a group, from the specs alone, so that every controller comes to the same answer."""

from collections.abc import Iterable
from contextlib import suppress

from dask_autoscaler.kube.cache import Cache
from dask_autoscaler.model.objects import Key
from dask_autoscaler.model.policy import SizingPolicy
from dask_autoscaler.model.settings import InvalidSetting
from dask_operator.controllers.shared.membership import has_outlived
from dask_operator.resources.autoscaler import Autoscaler
from dask_operator.resources.cluster import Cluster


def policy_of(autoscaler: Autoscaler) -> SizingPolicy:
    try:
        autoscaler.spec.drain_policy()
        return autoscaler.spec.sizing_policy()
    except InvalidSetting as error:
        raise error.under("spec") from None


def senior_autoscalers(autoscalers: Iterable[Autoscaler]) -> dict[Key, Autoscaler]:
    """For each group, the one autoscaler that may size it. Any others conflict with that one."""
    return {each.group_key: each for each in sorted(autoscalers, key=_seniority, reverse=True) if not each.deleting}


def active_autoscalers(autoscalers: Cache[Autoscaler], cluster: Cluster) -> dict[Key, tuple[Autoscaler, SizingPolicy]]:
    """Those of the senior ones that are valid."""
    active = {}
    for group, autoscaler in senior_autoscalers(autoscalers.under(cluster.key)).items():
        if not has_outlived(autoscaler, cluster):
            with suppress(InvalidSetting):
                active[group] = autoscaler, policy_of(autoscaler)
    return active


def _seniority(autoscaler: Autoscaler) -> tuple[float, bool, str]:
    """The oldest has the group. Creation times are whole seconds, so one that has it already wins a tie."""
    return autoscaler.created, autoscaler.status.worker_group != autoscaler.group_key.name, autoscaler.name
