"""The kinds of object that we read and write, and what we read in their fields. Nothing here does I/O.

First the kinds and their paths, then HorizontalPodAutoscalers, `managedFields` and label selectors.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar
from urllib.parse import quote

import msgspec
from msgspec import Struct

from dask_autoscaler.kube.objects import (
    ConfigMap,
    Deployment,
    Json,
    LabelSelector,
    Metadata,
    Model,
    Object,
    Pod,
    ReplicaSet,
    Secret,
    Untyped,
)

T = TypeVar("T", bound=Object)
U = TypeVar("U", bound=Object)


@dataclass(frozen=True)
class Resource(Generic[T]):
    """A kind of object: where the API server keeps it, and the model that it is read into."""

    api_version: str
    kind: str
    plural: str
    model: type[T]

    def read_as(self, model: type[U]) -> "Resource[U]":
        return Resource(self.api_version, self.kind, self.plural, model)

    def path(self, namespace: str = "", name: str = "", subresource: str = "") -> str:
        root = "apis" if "/" in self.api_version else "api"
        parts = [*(("namespaces", namespace) if namespace else ()), self.plural, name, subresource]
        return "/".join(["", root, self.api_version, *(quote(part, safe="") for part in parts if part)])


PODS = Resource("v1", "Pod", "pods", Pod)
SERVICES = Resource("v1", "Service", "services", Untyped)
SECRETS = Resource("v1", "Secret", "secrets", Secret)
CONFIG_MAPS = Resource("v1", "ConfigMap", "configmaps", ConfigMap)
NODES = Resource("v1", "Node", "nodes", Object)
EVENTS = Resource("v1", "Event", "events", Object)
DEPLOYMENTS = Resource("apps/v1", "Deployment", "deployments", Deployment)
REPLICA_SETS = Resource("apps/v1", "ReplicaSet", "replicasets", ReplicaSet)
LEASES = Resource("coordination.k8s.io/v1", "Lease", "leases", Untyped)
NETWORK_POLICIES = Resource("networking.k8s.io/v1", "NetworkPolicy", "networkpolicies", Untyped)
DISRUPTION_BUDGETS = Resource("policy/v1", "PodDisruptionBudget", "poddisruptionbudgets", Untyped)


def reference_to(resource: Resource[T], owner: T, *, controller: bool = True) -> Json:
    """An item for a child's `ownerReferences`."""
    return {
        "apiVersion": resource.api_version,
        "kind": resource.kind,
        "name": owner.name,
        "uid": owner.uid,
        "controller": controller,
        "blockOwnerDeletion": True,
    }


class _ScaleTarget(Model, frozen=True):
    kind: str = ""
    name: str = ""


class _HpaSpec(Model, frozen=True):
    scale_target_ref: _ScaleTarget = _ScaleTarget()


class Hpa(Object, frozen=True):
    """A HorizontalPodAutoscaler, reduced to the object that it scales. It would fight us over `replicas`."""

    spec: _HpaSpec = _HpaSpec()


HPAS = Resource("autoscaling/v2", "HorizontalPodAutoscaler", "horizontalpodautoscalers", Hpa)


def hpa_on(hpas: Iterable[Hpa], kind: str, name: str) -> str:
    """Names the HPA that scales this object, for a message. Empty if there is none."""
    found = (hpa for hpa in hpas if hpa.spec.scale_target_ref == _ScaleTarget(kind=kind, name=name))
    return next(map(_describe_hpa, found), "")


def _describe_hpa(hpa: Hpa) -> str:
    scaled_object = hpa.metadata.labels.get("scaledobject.keda.sh/name")
    return f"{HPAS.kind} {hpa.name}" + (f" (of KEDA's ScaledObject {scaled_object})" if scaled_object else "")


# The field manager under which the autoscaler writes `replicas`. No other write of ours uses it.
SIZING_MANAGER = "dask-autoscaler-sizing"

_ARGO_CD = "argocd"
# The field managers of tools that send whole manifests without server-side apply.
_APPLIERS = ("kubectl-client-side-apply", "kubectl-replace", "kubectl-create", "helm", _ARGO_CD)


class _Replicas(Struct, frozen=True):
    replicas: dict[str, Any] | None = msgspec.field(default=None, name="f:replicas")


class _Spec(_Replicas, frozen=True):
    worker: _Replicas = msgspec.field(default=_Replicas(), name="f:worker")


class _Fields(Struct, frozen=True):
    spec: _Spec = msgspec.field(default=_Spec(), name="f:spec")


class ManagedFieldsEntry(Model, frozen=True):
    """An entry of `managedFields`, reduced to whether it covers `replicas`."""

    manager: str = ""
    operation: str = ""
    subresource: str = ""
    fields_v1: _Fields = _Fields()

    @property
    def owns_replicas(self) -> bool:
        spec = self.fields_v1.spec
        return spec.replicas is not None or spec.worker.replicas is not None

    @property
    def applies_manifests(self) -> bool:
        return not self.subresource and (self.operation == "Apply" or self.manager.startswith(_APPLIERS))


class CountedMetadata(Metadata, frozen=True):
    """Metadata that tells who set `replicas`, and whether Argo CD manages the object."""

    managed_fields: tuple[ManagedFieldsEntry, ...] = ()

    def __post_init__(self) -> None:
        # The other entries change with each status write, and would make the cache announce a change of metadata.
        kept = tuple(
            entry for entry in self.managed_fields if entry.owns_replicas or entry.manager.startswith(_ARGO_CD)
        )
        msgspec.structs.force_setattr(self, "managed_fields", kept)

    @property
    def count_is_ours(self) -> bool:
        return any(entry.manager == SIZING_MANAGER for entry in self.managed_fields)

    @property
    def count_is_from_manifest(self) -> bool:
        """Whether `replicas` was set by applying a manifest, and not by someone who scaled the object."""
        owners = [entry for entry in self.managed_fields if entry.owns_replicas]
        return bool(owners) and all(entry.applies_manifests for entry in owners)

    @property
    def is_managed_by_argo_cd(self) -> bool:
        tracked = "argocd.argoproj.io/tracking-id" in self.annotations or "argocd.argoproj.io/instance" in self.labels
        return tracked or any(entry.manager.startswith(_ARGO_CD) for entry in self.managed_fields)


LABEL_KEY = r"[A-Za-z0-9][-\w./]*"
_TERM = re.compile(
    rf"(?P<absent>!)?\s*(?P<key>{LABEL_KEY})"
    r"(\s*(?P<equals>==|!=|=)\s*(?P<value>[-\w.]*)|\s+(?P<in>in|notin)\s*\((?P<values>[-\w.,\s]*)\))?"
)


def selector_text(selector: LabelSelector) -> str:
    """The API server has validated these keys and values, so none can hold selector syntax."""
    terms = [f"{key}={value}" for key, value in selector.match_labels.items()]
    for requirement in selector.match_expressions:
        key, values = requirement.key, ",".join(requirement.values)
        forms = {
            "In": f"{key} in ({values})",
            "NotIn": f"{key} notin ({values})",
            "Exists": key,
            "DoesNotExist": f"!{key}",
        }
        terms.append(forms[requirement.operator])
    return ",".join(terms)


def parse_selector(text: str) -> Callable[[Mapping[str, str]], bool]:
    """Reads a selector as `kubectl -l` takes it, and returns the test of an object's labels."""
    tests = [_parse_term(term.strip()) for term in re.split(r",(?![^(]*\))", text) if term.strip()]
    return lambda labels: all(test(labels) for test in tests)


def _parse_term(term: str) -> Callable[[Mapping[str, str]], bool]:
    if (match := _TERM.fullmatch(term)) is None or (match["absent"] and (match["equals"] or match["in"])):
        raise ValueError(f"{term!r} is not a label selector: write it like team=ocean, team!=ocean or 'team in (a,b)'")
    key, is_negated = match["key"], bool(match["absent"]) or match["equals"] == "!=" or match["in"] == "notin"
    if not (match["equals"] or match["in"]):
        return lambda labels: (key in labels) != is_negated
    values = {value.strip() for value in (match["value"] or match["values"] or "").split(",")}
    return lambda labels: (labels.get(key) in values) != is_negated
