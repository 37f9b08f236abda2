"""Rewrites the generated files: `make generate`. With --kubernetes, the pod and Service schemas too."""

import json
import sys
from pathlib import Path

from dask_autoscaler.kube.objects import Json
from dask_autoscaler.scheduler.calls import MessageLevel
from dask_autoscaler.settings import AutoscalerSettings
from dask_operator.resources.crds import DEFINITIONS, KUBERNETES_SCHEMAS, schema_of
from dask_sandbox.control_plane import open_sandbox
from tools import reference

ROOT = Path(__file__).parent.parent
ANY_SCALAR = {"x-kubernetes-preserve-unknown-fields": True}


def structural(schema: Json, known: Json) -> Json:
    """Inline references and keep only the structure. Enums would go stale, and defaults would be stored in objects."""
    if reference := schema.get("$ref") or schema.get("allOf", [{}])[0].get("$ref"):
        name = reference.rpartition("/")[2]
        if name.endswith((".Quantity", ".FieldsV1")):
            return ANY_SCALAR  # `cpu: 0.5` is neither an integer nor a string
        if name.endswith(".IntOrString"):
            return {"x-kubernetes-int-or-string": True}
        inlined = structural(known[name], known)
        if name.endswith(".EnvVar"):
            inlined["properties"]["value"] = ANY_SCALAR  # the operator turns numbers and booleans into text
        return inlined
    kept: Json = {key: schema[key] for key in ("type", "format", "required") if key in schema}
    if "properties" in schema:
        kept["properties"] = {name: structural(field, known) for name, field in schema["properties"].items()}
    return kept | {key: structural(schema[key], known) for key in ("items", "additionalProperties") if key in schema}


def kubernetes_schemas(openapi: Json) -> Json:
    known = openapi["components"]["schemas"]
    return {name: structural(known[f"io.k8s.api.core.v1.{name}"], known) for name in ("PodSpec", "ServiceSpec")}


def adapt_values_schema() -> Json:
    """The dask-adapt chart's schema. It checks only the types of `settings`, because `adapt` checks their values."""

    def only(**properties: Json) -> Json:
        return {"type": "object", "additionalProperties": False, "properties": properties}

    text, mapping, array = ({"type": kind} for kind in ("string", "object", "array"))
    fields = schema_of(AutoscalerSettings)["properties"]
    settings = {name: {"type": field.get("type", ["integer", "string"])} for name, field in fields.items()}
    return only(
        daskRelease=text | {"minLength": 1},
        scheduler=text,
        workers=text,
        settings=only(**settings),
        clientMessages=text | {"enum": [each.value for each in MessageLevel]},
        tls=only(secretName=text),
        extraEnv=array,
        volumes=array,
        volumeMounts=array,
        image=only(repository=text, tag={"type": ["string", "number"]}, pullPolicy=text),
        imagePullSecrets=array,
        resources=mapping,
        nodeSelector=mapping,
        tolerations=array,
        **{"global": mapping},
    )


def generated_files() -> dict[Path, str]:
    chart, pages = ROOT / "charts/dask-autoscaler", ROOT / "docs/reference"
    adapt = ROOT / "charts/dask-adapt"
    return {chart / f"crds/{each.resource.plural}.yaml": each.as_yaml() for each in DEFINITIONS} | {
        pages / "resources.md": reference.resources_page(),
        pages / "commands.md": reference.commands_page(),
        pages / "chart.md": reference.chart_page([chart, adapt]),
        adapt / "values.schema.json": json.dumps(adapt_values_schema(), indent=2) + "\n",
        pages / "metrics.md": reference.metrics_page(),
    }


def main() -> None:
    if "--kubernetes" in sys.argv:
        with open_sandbox(crds=False) as sandbox, sandbox.client() as client:
            schemas = kubernetes_schemas(client.get("/openapi/v3/api/v1").json())
        stored = ROOT / "operator/dask_operator/resources" / KUBERNETES_SCHEMAS
        stored.write_text(json.dumps(schemas, separators=(",", ":")) + "\n")
    for path, text in generated_files().items():
        path.write_text(text)


if __name__ == "__main__":
    main()
