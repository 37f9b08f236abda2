"""What the custom resources share."""

import re
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta

from dask_autoscaler.kube.objects import Condition, Json, Model, PodSpec
from dask_autoscaler.settings import InvalidSetting, doc

API_GROUP = "kubernetes.dask.org"
API_VERSION = f"{API_GROUP}/v1"

# Kubernetes' own limits. As with the other bounds in a schema, decoding does not check them.
OBJECT_NAME: dict[str, Any] = {"maxLength": 253}
_LabelValue = Annotated[str, Meta(extra_json_schema={"maxLength": 63})]
_AnnotationValue = Annotated[str, Meta(extra_json_schema={"maxLength": 256 * 1024})]


class NameRule(NamedTuple):
    """A restriction on `metadata.name`. The CRD enforces it on creation, and `check` for objects that predate that."""

    pattern: str
    message: str

    def check(self, name: str) -> None:
        if not re.fullmatch(self.pattern, name):
            raise InvalidSetting("metadata.name", self.message)


CLUSTER_NAME = NameRule(
    "^[a-z]([-a-z0-9]{0,51}[a-z0-9])?$",
    "the name must have at most 53 characters of a-z, 0-9 and '-' and start with a letter, "
    "because <name>-scheduler becomes a Service's name",
)
GROUP_NAME = NameRule("^.{1,63}$", "the name must have at most 63 characters, because it becomes a label's value")


def kubernetes_schema(name: str, description: str) -> Meta:
    """Marks a field whose CRD schema is that of the Kubernetes type `name`."""
    return Meta(description=description, extra={"kubernetes": name})


PodSpecJson = Annotated[Json, kubernetes_schema("PodSpec", "A Kubernetes pod spec.")]


class CrdModel(Model, frozen=True, omit_defaults=True):
    """A part of a spec or status. Fields that have their default value are left out when it is encoded."""


class ChildMetadata(CrdModel, frozen=True):
    """Labels and annotations for the objects that are made from a spec."""

    labels: Annotated[dict[str, _LabelValue], doc("Extra labels for those objects.")] = {}
    annotations: Annotated[dict[str, _AnnotationValue], doc("Extra annotations for those objects.")] = {}


class Status(CrdModel, frozen=True, kw_only=True):
    """The fields that every custom resource's status has."""

    observed_generation: Annotated[int, doc("The generation that this status describes.")] = 0
    conditions: Annotated[tuple[Condition, ...], doc("Standard Kubernetes conditions.")] = ()


def as_json(value: object) -> Any:
    return msgspec.json.decode(msgspec.json.encode(value))


def read_pod_spec(field: str, spec: Json) -> PodSpec:
    try:
        parsed = msgspec.convert(spec, PodSpec)
    except msgspec.ValidationError as error:
        raise InvalidSetting(field, str(error)) from None
    if not parsed.containers:
        raise InvalidSetting(f"{field}.containers", "give at least one container")
    return parsed
