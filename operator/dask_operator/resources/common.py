"""What the custom resources share."""

import re
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from dask_autoscaler.model.objects import Condition, Json, Model, PodSpec
from dask_autoscaler.model.settings import InvalidSetting, doc

API_GROUP = "kubernetes.dask.org"
API_VERSION = f"{API_GROUP}/v1"

# A cluster's name, with "-scheduler", must be a Service's; a group's must fit in a label.
CLUSTER_NAME_PATTERN = "^[a-z]([-a-z0-9]{0,51}[a-z0-9])?$"
CLUSTER_NAME_RULE = (
    "the name must have at most 53 characters of a-z, 0-9 and '-' and start with a letter, "
    "because <name>-scheduler becomes a Service's name"
)
GROUP_NAME_PATTERN = "^.{1,63}$"
GROUP_NAME_RULE = "the name must have at most 63 characters, because it becomes a label's value"


def kubernetes_schema(name: str, description: str) -> Meta:
    return Meta(description=description, extra={"kubernetes": name})


PodSpecJson = Annotated[Json, kubernetes_schema("PodSpec", "A Kubernetes pod spec.")]


class Part(Model, frozen=True, omit_defaults=True):
    """A part of a spec or status, written back without the fields that are unset."""


class ChildMetadata(Part, frozen=True):
    """Labels and annotations for the objects that are made from a spec."""

    labels: Annotated[dict[str, str], doc("Added to the children's labels.")] = {}
    annotations: Annotated[dict[str, str], doc("Added to the children's annotations.")] = {}


class Status(Part, frozen=True, kw_only=True):
    """What every kind's status has."""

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


def check_name(name: str, pattern: str, rule: str) -> None:
    if not re.fullmatch(pattern, name):
        raise InvalidSetting("metadata.name", rule)
