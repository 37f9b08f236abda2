"""ResourceQuotas, and how much of one a pod uses."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from dask_autoscaler.kube.objects import Json, Model, Object, Pod, PodAffinity, PodSpec
from dask_autoscaler.kube.pod_resources import HUGE_PAGES, Amounts, pod_limits, pod_requests
from dask_autoscaler.kube.resources import Resource
from dask_autoscaler.pods import WorkerPod
from dask_autoscaler.units import parse_quantity

_COMPUTE = ("cpu", "memory", "ephemeral-storage")
_REFUSAL = re.compile(r"exceeded quota: (?P<quota>\S+), requested: (?P<requested>\S+), used: ")


class _ScopeRequirement(Model, frozen=True):
    scope_name: str
    operator: str = "Exists"
    values: tuple[str, ...] = ()


class _ScopeSelector(Model, frozen=True):
    match_expressions: tuple[_ScopeRequirement, ...] = ()


class _QuotaSpec(Model, frozen=True):
    hard: dict[str, str] = {}
    scopes: tuple[str, ...] = ()
    scope_selector: _ScopeSelector = _ScopeSelector()


class _QuotaStatus(Model, frozen=True):
    hard: dict[str, str] = {}
    used: dict[str, str] = {}


class Quota(Object, frozen=True):
    """A ResourceQuota, with one name for each amount: `pods`, `requests.cpu`, `limits.memory` and so on."""

    spec: _QuotaSpec = _QuotaSpec()
    status: _QuotaStatus = _QuotaStatus()

    @property
    def hard(self) -> Amounts:
        """The limits in the status, which the API server enforces. They follow the spec a moment later."""
        return _amounts(self.status.hard, if_named_twice=min)

    @property
    def used(self) -> Amounts:
        return _amounts(self.status.used)

    @property
    def free(self) -> Amounts:
        """Negative for a limit that has been lowered below what is in use."""
        used = self.used
        return {name: hard - used[name] for name, hard in self.hard.items() if name in used}

    def covers(self, pod: PodSpec) -> bool:
        scopes = (*map(_ScopeRequirement, self.spec.scopes), *self.spec.scope_selector.match_expressions)
        return all(_is_in_scope(pod, scope) for scope in scopes)


QUOTAS = Resource("v1", "ResourceQuota", "resourcequotas", Quota)


def taken_by(pod: PodSpec) -> Amounts:
    """The quota that a pod with this spec uses."""
    requests = {f"requests.{name}": amount for name, amount in pod_requests(pod).items()}
    # Huge pages and extended resources, such as GPUs, count only as requests.
    limits = {f"limits.{name}": amount for name, amount in pod_limits(pod).items() if name in _COMPUTE}
    return requests | limits | {"pods": 1}


class PodsToCharge(NamedTuple):
    """A group's pods of one size, each of which has `memory_factor` times the memory that `template` states."""

    template: PodSpec
    memory_factor: float
    pods: Sequence[WorkerPod]


class PodCost(NamedTuple):
    """What one pod that is made from `template` uses. Admission adds to a template: LimitRange defaults, for one."""

    template: PodSpec
    admitted: PodSpec
    taken: Amounts
    # The quotas that have refused such a pod, and so cover it even if their scopes do not match `admitted`.
    refused_by: frozenset[str] = frozenset()


def learn_cost(known: PodCost | None, to_charge: PodsToCharge) -> PodCost:
    """Goes by the newest up-to-date pod, or else by the template and the refusals. Both may have gone since `known`."""
    template, memory_factor, pods = to_charge
    if known is None or known.template != template:
        stated = taken_by(template).items()
        raised = {name: amount * (memory_factor if name.endswith(".memory") else 1) for name, amount in stated}
        known = PodCost(template, template, raised)
    current = [pod for pod in pods if not (pod.outdated or pod.terminating)]
    if newest := max((pod.object for pod in current if pod.object), key=lambda pod: pod.created, default=None):
        return known if newest.spec is known.admitted else PodCost(template, newest.spec, taken_by(newest.spec))
    for quota, requested in filter(None, (read_refusal(pod.problem.message) for pod in current if pod.problem)):
        known = known._replace(taken=known.taken | requested, refused_by=known.refused_by | {quota})
    return known


def is_charged(pod: Pod, now: float) -> bool:
    """A terminating pod uses quota until it is gone, or has overstayed its deletion time by another grace period."""
    deleted_at, grace = pod.metadata.deletion_timestamp, pod.metadata.deletion_grace_period_seconds
    return not pod.finished and (deleted_at is None or now <= deleted_at.timestamp() + grace)


def read_refusal(message: str) -> tuple[str, Amounts] | None:
    """The quota that refused a pod, and what the pod asked of it. Only the amounts that did not fit are listed."""
    if (refusal := _REFUSAL.search(message)) is None:
        return None
    return refusal["quota"], _amounts(dict(re.findall(r"(?<![^,])([^,=]+)=([^,]+)", refusal["requested"])))


def _amounts(quantities: Json, if_named_twice: Callable[[float, float], float] = max) -> Amounts:
    amounts: Amounts = {}
    for written, quantity in quantities.items():
        is_request = written in _COMPUTE or written.startswith(HUGE_PAGES)
        name = f"requests.{written}" if is_request else "pods" if written == "count/pods" else written
        with suppress(ValueError):
            amount = parse_quantity(quantity)
            amounts[name] = if_named_twice(amount, amounts.get(name, amount))
    return amounts


def _is_in_scope(pod: PodSpec, scope: _ScopeRequirement) -> bool:
    match scope.scope_name:
        case "PriorityClass":
            name = pod.priority_class_name
            listed = name in scope.values
            return {"In": listed, "NotIn": not listed, "Exists": bool(name)}.get(scope.operator, not name)
        case "Terminating" | "NotTerminating":
            return (pod.active_deadline_seconds is not None) == (scope.scope_name == "Terminating")
        case "BestEffort" | "NotBestEffort":
            return _is_best_effort(pod) == (scope.scope_name == "BestEffort")
        case "CrossNamespacePodAffinity":
            return any(map(_crosses_namespaces, (pod.affinity.pod_affinity, pod.affinity.pod_anti_affinity)))
    return False


def _is_best_effort(pod: PodSpec) -> bool:
    taken = taken_by(replace(pod, overhead=None))
    return not any(taken.get(f"{section}.{name}") for section in ("requests", "limits") for name in ("cpu", "memory"))


def _crosses_namespaces(affinity: PodAffinity) -> bool:
    preferred = (
        weighted.pod_affinity_term for weighted in affinity.preferred_during_scheduling_ignored_during_execution
    )
    terms = (*affinity.required_during_scheduling_ignored_during_execution, *preferred)
    return any(term.namespaces or term.namespace_selector is not None for term in terms)
