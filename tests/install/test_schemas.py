"""The CRDs' schemas agree with the operator's own checks, bound all text, and let stored objects be updated."""

import copy
import functools
import json

import msgspec
import pytest

from dask_autoscaler.settings import InvalidSetting
from dask_operator.controllers.shared.membership import policy_of
from dask_operator.resources.crds import DEFINITIONS
from dask_operator.resources.job import JOBS
from dask_operator.resources.workergroup import WorkerGroup
from harness.space import Refused
from harness.specs import sleeper, unplaced_scheduler, unplaced_workers
from harness.waiting import until

CLUSTER = {"worker": unplaced_workers(0, maxUnavailable=1), "scheduler": unplaced_scheduler()}
SPECS = {
    "DaskCluster": CLUSTER,
    "DaskWorkerGroup": {"cluster": "c", "worker": CLUSTER["worker"]},
    "DaskAutoscaler": {"cluster": "c"},
    "DaskJob": {"job": {"spec": sleeper("job")}, "cluster": {"spec": CLUSTER}, "autoscaler": {}},
}
CHECKS = {"DaskWorkerGroup": WorkerGroup.policy, "DaskAutoscaler": policy_of}
# Kubernetes' own schemas. It checks those fields itself, when a child is created.
EMBEDDED = {("scheduler", "spec"), ("scheduler", "service"), ("worker", "spec"), ("job", "spec")}
VALUES = [
    *(-1, 90, 10_001, 10**9, "", "90", "auto", "1.5", "0.5", ".5", "1.2.3", "0" * 200 + "1"),
    *("1h30m", "1.5h", ".5h", "1.h", "1m30", "90s\n", "25%", "1000%", "4 GiB", ".5Gi", "4e9", "0.5B", "4 gigs"),
]
BY_KIND = {each.resource.kind: each for each in DEFINITIONS}


def own_fields(schema, path=()):
    yield path, schema
    if path[-2:] not in EMBEDDED:
        inner = {name: schema[name] for name in ("items", "additionalProperties") if name in schema}
        for name, child in (schema.get("properties", {}) | inner).items():
            yield from own_fields(child, (*path, name))


def manifest(kind, path=(), value=None):
    made = {"apiVersion": JOBS.api_version, "kind": kind, "metadata": {"name": "c"}, "spec": copy.deepcopy(SPECS[kind])}
    if path:
        functools.reduce(dict.get, path[:-1], made)[path[-1]] = value
    return made


def passes_our_checks(made):
    parsed = msgspec.convert(made, BY_KIND[made["kind"]].resource.model)
    try:
        CHECKS.get(made["kind"], lambda each: each.check())(parsed)
    except InvalidSetting:
        return False
    return True


def settings_of(kind):
    """The counts, durations and sizes. A rule's port is a number or text too, but is Kubernetes' own kind of value."""
    fields = own_fields(BY_KIND[kind].schema())
    return [path for path, field in fields if field.get("x-kubernetes-int-or-string") and "ports" not in path]


def passes_the_schema(space, made):
    try:
        space.call("POST", space.path(f"{made['kind'].lower()}s"), made, dryRun="All")
    except Refused:
        return False
    return True


@pytest.mark.parametrize("kind", SPECS)
def test_every_setting_is_checked_on_the_object_that_the_user_wrote(kind):
    assert passes_our_checks(manifest(kind))
    assert [path for path in settings_of(kind) if passes_our_checks(manifest(kind, path, ".5h"))] == []


def test_the_schema_refuses_the_spellings_that_the_operator_does_and_no_others(space):
    """A job has every setting of the other kinds."""
    attempts = [(path, value, manifest("DaskJob", path, value)) for path in settings_of("DaskJob") for value in VALUES]
    assert len(attempts) > 15 * len(VALUES)
    disagreements = [
        (path[-1], value) for path, value, made in attempts if passes_the_schema(space, made) != passes_our_checks(made)
    ]
    assert disagreements == []


@pytest.mark.parametrize("kind", BY_KIND)
def test_all_text_is_bounded(kind):
    def is_free_text(field):
        is_text = field.get("type") == "string" or field.get("x-kubernetes-int-or-string")
        return is_text and not {"enum", "format"} & field.keys()

    fields = own_fields(BY_KIND[kind].schema())
    assert [path for path, field in fields if is_free_text(field) and "maxLength" not in field] == []


def without(schema, *keywords):
    return json.loads(json.dumps(schema), object_hook=lambda each: {k: each[k] for k in each.keys() - set(keywords)})


def test_what_a_looser_schema_let_in_is_reported_and_can_be_edited_and_corrected(control_plane, space, operator):
    def install(crd, settled):
        control_plane.kubectl("replace", "-f", "-", stdin=json.dumps(crd | {"metadata": current_metadata(crd)}))
        until("the schema to apply", settled)

    def current_metadata(crd):
        path = f"/apis/apiextensions.k8s.io/v1/customresourcedefinitions/{crd['metadata']['name']}"
        return space.call("GET", path)["metadata"]

    crd, stored = BY_KIND["DaskJob"].manifest(), manifest("DaskJob", ("spec", "autoscaler", "drainTimeout"), ".5h")
    stored["spec"]["cluster"]["spec"]["worker"]["maxMemory"] = "1" * 16_000
    # Older API servers ignore `maxLength` when they estimate a rule's cost, and must accept the rules all the same.
    control_plane.kubectl("create", "--dry-run=server", "-f", "-", stdin=json.dumps(renamed(without(crd, "maxLength"))))
    install(without(crd, "maxLength", "x-kubernetes-validations"), lambda: passes_the_schema(space, stored))
    space.post("daskjobs", stored)
    install(crd, lambda: not passes_the_schema(space, stored | {"metadata": {"name": "other"}}))

    space.wait_for("daskjobs", "c", "Accepted", False, "InvalidSpec", "spec.cluster.spec.worker.maxMemory")
    space.patch("daskjobs", "c", {"spec": {"cluster": {"spec": {"worker": {"replicas": 1}}}}})
    space.patch("daskjobs", "c", {"spec": {"cluster": {"spec": {"worker": {"maxMemory": "4Gi"}}}}})
    space.wait_for("daskjobs", "c", "Accepted", False, "InvalidSpec", "spec.autoscaler.drainTimeout: '.5h'")
    space.patch("daskjobs", "c", {"spec": {"autoscaler": {"drainTimeout": "0.5h"}}})
    space.wait_for("daskautoscalers", "c", "Accepted", True)


def renamed(crd):
    return crd | {"metadata": {"name": "daskjobs.example.org"}, "spec": crd["spec"] | {"group": "example.org"}}
