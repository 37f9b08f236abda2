"""What has been released stays: fields, commands, flags, variables, chart values and metrics.

released_surface.txt has one fact a line. Never remove or change one. At a release, add the new ones with
`python -m tests.unit.test_released_surface`.
"""

import json
from pathlib import Path

import click
import pytest

from dask_autoscaler.runtime import metrics
from dask_operator.cli import main
from dask_operator.resources.crds import DEFINITIONS
from harness.specs import CHART

PINNED = Path(__file__).with_name("released_surface.txt")
# Kubernetes' own schemas, which follow its releases.
EMBEDDED = ("scheduler.spec", "scheduler.service", "worker.spec", "job.spec")


def schema_facts(path, schema):
    """A line for each type and each choice that is allowed, so that allowing more removes none."""
    types = ["integer", "string"] if schema.get("x-kubernetes-int-or-string") else schema.get("type", "string")
    if "enum" in schema:
        yield from (f"{path} = {choice}" for choice in schema["enum"])
    yield from (f"{path} {each}" for each in ([types] if isinstance(types, str) else types))
    if path.endswith(EMBEDDED):
        return
    for name, child in schema.get("properties", {}).items():
        yield from schema_facts(f"{path}.{name}", child)
    for keyword, suffix in (("items", "[]"), ("additionalProperties", ".*")):
        if isinstance(schema.get(keyword), dict):
            yield from schema_facts(path + suffix, schema[keyword])


def fields():
    for definition in DEFINITIONS:
        yield from schema_facts(definition.resource.kind, definition.schema())


def commands():
    for name, command in main.commands.items():
        yield name
        for parameter in command.params:
            if isinstance(parameter, click.Argument):
                yield f"{name} {parameter.name.upper()}"
                continue
            takes = "nothing" if parameter.is_flag else kind_of_value(parameter)
            yield from (f"{name} {flag} takes {takes}" for flag in parameter.opts)
            subject = f"{name} {max(parameter.opts, key=len)}"
            yield from (f"{subject} = {choice}" for choice in getattr(parameter.type, "choices", ()))
            if parameter.multiple:
                yield f"{subject} repeats"
            if parameter.envvar:
                yield f"{subject} ${parameter.envvar}"


def kind_of_value(option):
    """Not by the type's name, which for a parsing function is that function's."""
    return "integer" if isinstance(option.type, click.types.IntParamType) else "text"


def chart_values():
    yield from schema_facts("values", json.loads((CHART / "values.schema.json").read_text()))


def metric_series():
    """With all its labels on one line: one more would split the series that a query expects."""
    for metric in metrics.ALL:
        for family in metric.describe():
            yield f"{family.name} {family.type} {{{','.join(sorted(metric._labelnames))}}}"


SURFACE = {"field": fields, "command": commands, "chart": chart_values, "metric": metric_series}


def present(part):
    return {f"{part} {fact}" for fact in SURFACE[part]()}


@pytest.mark.parametrize("part", SURFACE)
def test_nothing_released_is_removed_or_changes_its_type(part):
    released = {line for line in PINNED.read_text().splitlines() if line.startswith(f"{part} ")}
    assert released
    assert sorted(released - present(part)) == []


if __name__ == "__main__":
    facts = set(PINNED.read_text().splitlines()).union(*map(present, SURFACE))
    PINNED.write_text("".join(f"{fact}\n" for fact in sorted(facts)))
