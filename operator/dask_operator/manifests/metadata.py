"""The labels and annotations of children: our own, the inherited ones, and those that mark an adoption."""

import hashlib
import math
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import msgspec

from dask_autoscaler.kube.objects import Json, Key, Metadata, Object
from dask_autoscaler.kube.workloads import GROUP_LABEL, SPEC_HASH
from dask_autoscaler.units import parse_quantity
from dask_operator.manifests.pods import SCHEDULER_ADDRESS, WORKER_NAME
from dask_operator.resources.common import ChildMetadata

CLUSTER_LABEL = "dask.org/cluster-name"
COMPONENT_LABEL = "dask.org/component"
WORKER_LABEL = "dask.org/worker-id"
NO_ISTIO = ChildMetadata(labels={"sidecar.istio.io/inject": "false"})
# These tell Karpenter and Cluster Autoscaler not to drain the pod's node.
DO_NOT_DISRUPT = {"karpenter.sh/do-not-disrupt": "true", "cluster-autoscaler.kubernetes.io/safe-to-evict": "false"}

INHERITED = "autoscaler.dask.org/inherited"

_BOOKKEEPING = re.compile(
    r"([^/]*\.)?(kubectl\.kubernetes\.io|applyset\.kubernetes\.io|kopf\.zalando\.org|argocd\.argoproj\.io"
    r"|fluxcd\.io|helm\.sh|autoscaler\.dask\.org)/.*"
)
_IDENTITY = (CLUSTER_LABEL, GROUP_LABEL, COMPONENT_LABEL, WORKER_LABEL)


class _Inherited(msgspec.Struct, omit_defaults=True):
    """The keys that a child inherited, so that we later remove only those, and no key that someone else set."""

    labels: list[str] = []
    annotations: list[str] = []


def digest(*values: object) -> str:
    """Stored on children to detect a changed spec. If the result for a given spec ever changed, pods would restart."""
    return hashlib.sha256(msgspec.json.encode(values, order="sorted")).hexdigest()[:16]


def identity(cluster: str, component: str, group: str = "") -> dict[str, str]:
    return {CLUSTER_LABEL: cluster, COMPONENT_LABEL: component} | ({GROUP_LABEL: group} if group else {})


def inherit(*sources: Metadata | ChildMetadata, own: Mapping[str, str]) -> ChildMetadata:
    """Later sources win, and `own` labels win over all. What deployment tools put on a parent is not inherited."""
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    for source in sources:
        of_parent = isinstance(source, Metadata)
        for merged, entries in ((labels, source.labels), (annotations, source.annotations)):
            merged |= {key: value for key, value in entries.items() if not (of_parent and _is_bookkeeping(key, value))}
    return ChildMetadata({key: labels[key] for key in labels if key not in _IDENTITY} | dict(own), annotations)


def _is_bookkeeping(key: str, value: str) -> bool:
    """`managed-by` is inherited, since platforms find their pods by it; but not Helm's, since Helm made no child."""
    return bool(_BOOKKEEPING.fullmatch(key)) or (key, value) == ("app.kubernetes.io/managed-by", "Helm")


def with_do_not_disrupt(wanted: ChildMetadata) -> ChildMetadata:
    """The user's own values for these annotations win."""
    return ChildMetadata(wanted.labels, DO_NOT_DISRUPT | wanted.annotations)


def template_metadata(wanted: ChildMetadata) -> Json:
    inherited = _Inherited(sorted(wanted.labels.keys() - _IDENTITY), sorted(wanted.annotations))
    record = {INHERITED: msgspec.json.encode(inherited).decode()} if inherited != _Inherited() else {}
    return {"labels": dict(wanted.labels), "annotations": wanted.annotations | record}


def child_metadata(name: str, parent: Object, owner: Json, wanted: ChildMetadata, stamps: Mapping[str, str]) -> Json:
    metadata = template_metadata(wanted)
    metadata["annotations"] |= stamps
    return {"name": name, "namespace": parent.namespace, "ownerReferences": [owner], **metadata}


def metadata_change(child: Object, wanted: ChildMetadata, fixed: Collection[str] = ()) -> Json | None:
    """The merge patch that brings a child's metadata to `wanted`, leaving alone the `fixed` labels."""
    have, target = child.metadata, template_metadata(wanted)
    try:
        before = msgspec.json.decode(have.annotations.get(INHERITED, "{}"), type=_Inherited)
    except msgspec.DecodeError:
        before = _Inherited()
    labels = _difference(have.labels, target["labels"], before.labels)
    labels = {key: value for key, value in labels.items() if key not in fixed}
    annotations = _difference(have.annotations, target["annotations"], [*before.annotations, INHERITED])
    return {"metadata": {"labels": labels, "annotations": annotations}} if labels or annotations else None


def annotations_with(child: Object, stamps: Mapping[str, str]) -> Json:
    """For `Cache.replace`, so that a hash is stored in the same write as the spec that it describes."""
    return {"/metadata/annotations": child.metadata.annotations | dict(stamps)}


def _difference(have: Mapping[str, str], wanted: Mapping[str, str], ours: list[str]) -> dict[str, str | None]:
    removed: dict[str, str | None] = {key: None for key in ours if key in have and key not in wanted}
    return removed | {key: value for key, value in wanted.items() if have.get(key) != value}


def cluster_of(child: Object) -> Key:
    return Key(child.namespace, child.metadata.labels.get(CLUSTER_LABEL, ""))


def group_selector(group: str) -> str:
    return f"{GROUP_LABEL}={group},{COMPONENT_LABEL}=worker"


# Holds the hash of the spec that the child does not match; the annotation has no effect once the spec changes again.
IGNORED_EDITS = "autoscaler.dask.org/ignored-edits"


def adoption_stamp(spec_hash: str, wanted: Json, live: Json) -> Json:
    """The patch that marks a child of dask-kubernetes as up to date, and notes if an edit was never applied to it."""
    ignored = {} if _satisfies(live, wanted) else {IGNORED_EDITS: spec_hash}
    return {"metadata": {"annotations": {SPEC_HASH: spec_hash} | ignored}}


def has_ignored_edits(child: Object | None, spec_hash: str) -> bool:
    return child is not None and child.metadata.annotations.get(IGNORED_EDITS) == spec_hash


def _satisfies(live: Any, wanted: Any, field: str = "") -> bool:
    """Whether `live` is `wanted` plus Kubernetes' defaults."""
    if live is None:
        return not wanted
    if isinstance(wanted, dict) and isinstance(live, dict):
        return all(_satisfies(live.get(key), value, key) for key, value in wanted.items())
    if isinstance(wanted, list) and isinstance(live, list):
        if field == "env":
            added = {WORKER_NAME, SCHEDULER_ADDRESS} - {variable["name"] for variable in wanted}
            live = [variable for variable in live if variable["name"] not in added]
        return len(live) == len(wanted) and all(map(_satisfies, live, wanted))
    with suppress(ValueError):
        if field in ("cpu", "memory", "ephemeral-storage", "storage", "sizeLimit"):
            return math.isclose(parse_quantity(live), parse_quantity(wanted), rel_tol=1e-12, abs_tol=0.000999)
    if isinstance(wanted, str):
        return bool(live == wanted)
    return str(live).lower() == str(wanted).lower()  # a number or a boolean may have been stored as a string
