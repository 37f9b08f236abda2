"""Turns a model into the structural OpenAPI schema that a CRD takes."""

import functools
import json
from importlib.resources import files

import msgspec.inspect as inspect

from dask_autoscaler.model.objects import Json
from dask_autoscaler.model.settings import AutoscalerSettings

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
