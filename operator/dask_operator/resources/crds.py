"""The CustomResourceDefinitions, with the structural OpenAPI schemas that are made from the models."""

import functools
import json
from dataclasses import dataclass
from importlib.resources import files
from typing import Any, get_type_hints

import msgspec.inspect as inspect
import yaml

from dask_autoscaler.kube.objects import Json
from dask_autoscaler.kube.resources import Resource
from dask_autoscaler.settings import AutoscalerSettings
from dask_operator.resources.autoscaler import AUTOSCALERS
from dask_operator.resources.cluster import CLUSTERS
from dask_operator.resources.common import API_GROUP, CLUSTER_NAME, GROUP_NAME, NameRule
from dask_operator.resources.job import JOBS
from dask_operator.resources.usage import USAGE_RECORDS
from dask_operator.resources.workergroup import WORKER_GROUPS

_SCALE = {"statusReplicasPath": ".status.replicas", "labelSelectorPath": ".status.selector"}


def _column(name: str, kind: str, path: str) -> Json:
    return {"name": name, "type": kind, "jsonPath": path}


def _condition_column(name: str, condition: str, field: str) -> Json:
    return _column(name, "string", f'.status.conditions[?(@.type=="{condition}")].{field}')


_AGE = _column("Age", "date", ".metadata.creationTimestamp")
_JOINED = _column("Joined", "integer", ".status.joinedReplicas")


@dataclass(frozen=True)
class Definition:
    """One CRD, whose schema comes from its resource's model."""

    resource: Resource[Any]
    description: str
    # dask-kubernetes' columns come first, for the scripts that read them.
    columns: tuple[Json, ...]
    short_names: tuple[str, ...] = ()
    name_rule: NameRule | None = None
    # The field that `kubectl scale` sets. Empty for a kind with no scale subresource.
    scaled_field: str = ""

    @property
    def name(self) -> str:
        return f"{self.resource.plural}.{API_GROUP}"

    @property
    def has_status(self) -> bool:
        """True for the kinds that users write, which are also those that `kubectl get dask` lists."""
        return "status" in self.resource.model.__struct_fields__

    def schema(self) -> Json:
        parts = get_type_hints(self.resource.model)
        schema: Json = {
            "type": "object",
            "description": self.description,
            "required": ["spec"],
            "properties": {name: schema_of(parts[name]) for name in ("spec", "status") if name in parts},
        }
        if self.name_rule:
            # Checked only on creation, so that an existing object with a bad name can get a status and be deleted.
            rule = f"oldSelf.hasValue() || self.metadata.name.matches('{self.name_rule.pattern}')"
            validation = {"rule": rule, "message": self.name_rule.message, "optionalOldSelf": True}
            schema["x-kubernetes-validations"] = [validation]
        return schema

    def manifest(self) -> Json:
        kind = self.resource.kind
        names: Json = {"kind": kind, "plural": self.resource.plural, "singular": kind.lower()}
        subresources: Json = {}
        if self.has_status:
            names["categories"] = ["dask"]
            subresources["status"] = {}
        if self.short_names:
            names["shortNames"] = list(self.short_names)
        if self.scaled_field:
            subresources["scale"] = {"specReplicasPath": self.scaled_field} | _SCALE
        version = {
            "name": "v1",
            "served": True,
            "storage": True,
            "additionalPrinterColumns": list(self.columns),
            "subresources": subresources,
            "schema": {"openAPIV3Schema": self.schema()},
        }
        return {
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": self.name},
            "spec": {"group": API_GROUP, "scope": "Namespaced", "names": names, "versions": [version]},
        }

    def as_yaml(self) -> str:
        header = "# Generated from the models in dask_operator.resources by `make generate`.\n"
        body = yaml.dump(self.manifest(), Dumper=_Dumper, sort_keys=False, default_flow_style=None, width=120)
        return f"---\n{header}{body}"


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


DEFINITIONS = (
    Definition(
        CLUSTERS,
        "A Dask scheduler, its Service, and a default group of workers.",
        (
            _column("Workers", "integer", ".status.replicas"),
            _column("Status", "string", ".status.phase"),
            _AGE,
            _condition_column("Ready", "Ready", "status"),
            _JOINED,
        ),
        short_names=("daskcluster", "dsk"),
        name_rule=CLUSTER_NAME,
        scaled_field=".spec.scale",
    ),
    Definition(
        WORKER_GROUPS,
        "A set of identical Dask worker pods.",
        (
            _column("Workers", "integer", ".spec.worker.replicas"),
            _AGE,
            _JOINED,
            _condition_column("Reason", "WorkersReady", "reason"),
        ),
        short_names=("daskworkers",),
        name_rule=GROUP_NAME,
        scaled_field=".spec.worker.replicas",
    ),
    Definition(
        AUTOSCALERS,
        "Sizes one worker group to its load.",
        (
            _column("Cluster", "string", ".spec.cluster"),
            _column("Minimum", "integer", ".spec.minimum"),
            _column("Maximum", "integer", ".spec.maximum"),
            _AGE,
            _column("Current", "integer", ".status.currentReplicas"),
            _column("Desired", "integer", ".status.desiredReplicas"),
            _column("Reason", "string", ".status.reason"),
        ),
    ),
    Definition(
        JOBS,
        "A runner pod, with a Dask cluster that is deleted when the runner ends.",
        (
            _column("Status", "string", ".status.jobStatus"),
            _column("Number Of Workers", "integer", ".status.workers"),
            _AGE,
            _condition_column("Reason", "Ready", "reason"),
        ),
        short_names=("djb",),
        name_rule=CLUSTER_NAME,
    ),
    Definition(
        USAGE_RECORDS,
        "What one worker group has used, and why its size changed. The operator writes it.",
        (_column("Cluster", "string", ".spec.cluster"), _AGE),
    ),
)

KUBERNETES_SCHEMAS = "kubernetes_schemas.json"

# For text whose field sets no bound of its own. It is Kubernetes' limit on a condition's message.
_LONGEST_TEXT = 32768

_SCALARS: dict[type, Json] = {
    inspect.BoolType: {"type": "boolean"},
    inspect.IntType: {"type": "integer"},
    inspect.FloatType: {"type": "number"},
    inspect.StrType: {"type": "string", "maxLength": _LONGEST_TEXT},
    inspect.DateTimeType: {"type": "string", "format": "date-time"},
}
_BOUNDS_RULE = {
    "rule": "!has(self.minimum) || !has(self.maximum) || self.minimum <= self.maximum",
    "message": "minimum must not be above maximum",
}


def schema_of(model: type) -> Json:
    return _schema(inspect.type_info(model))


def _schema(info: inspect.Type) -> Json:
    if isinstance(info, inspect.Metadata):
        kubernetes_type = (info.extra or {}).get("kubernetes")
        base = _kubernetes_schemas()[kubernetes_type] if kubernetes_type else _schema(info.type)
        own = info.extra_json_schema or {}
        return ({"type": "string"} if "enum" in own else base) | own
    if isinstance(info, inspect.UnionType):
        options = [option for option in info.types if not isinstance(option, inspect.NoneType)]
        return _schema(options[0]) if len(options) == 1 else {"x-kubernetes-int-or-string": True}
    if isinstance(info, inspect.StructType):
        return _object_schema(info)
    if isinstance(info, inspect.VarTupleType):
        return {"type": "array", "items": _schema(info.item_type)}
    if isinstance(info, inspect.DictType) and isinstance(info.value_type, inspect.AnyType):
        return {"type": "object"}
    if isinstance(info, inspect.DictType):
        return {"type": "object", "additionalProperties": _schema(info.value_type)}
    return _SCALARS[type(info)]


def _object_schema(info: inspect.StructType) -> Json:
    schema: Json = {"type": "object", "properties": {field.encode_name: _field_schema(field) for field in info.fields}}
    if required := [field.encode_name for field in info.fields if field.required]:
        schema["required"] = required
    if issubclass(info.cls, AutoscalerSettings):
        schema["x-kubernetes-validations"] = [_BOUNDS_RULE]
    return schema


def _field_schema(field: inspect.Field) -> Json:
    """A default goes in the description. As a schema `default`, it would be stored in every object for good."""
    schema = _schema(field.type)
    if "description" in schema and isinstance(field.default, str | int) and field.default:
        default = field.default if isinstance(field.default, str) else json.dumps(field.default)
        return schema | {"description": f"{schema['description']} Default: `{default}`."}
    return schema


@functools.cache
def _kubernetes_schemas() -> dict[str, Json]:
    schemas: dict[str, Json] = json.loads(files(__package__).joinpath(KUBERNETES_SCHEMAS).read_text())
    return schemas
