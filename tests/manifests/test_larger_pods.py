"""The sizes that `maxMemory` allows, and the pod spec for each."""

import json

import msgspec
import pytest

from dask_autoscaler.kube.objects import PodSpec, ResourceRequirements
from dask_autoscaler.kube.pod_resources import memory_added, with_default_memory
from dask_autoscaler.sizing.larger_pods import pod_sizes
from dask_autoscaler.sizing.shape import shape_from_spec
from dask_operator.manifests.workers import raise_memory

GI = 2**30
NATIVE = {"restartPolicy": "Always"}
SPEC = {"cls": "distributed.Nanny", "opts": {"nthreads": 1, "memory_limit": "1GiB"}}


def pod(*args, memory="1Gi", request=None, beside=(), **container):
    resources = {"requests": {"memory": request or memory}, "limits": {"memory": memory}} if memory else {}
    return {"containers": [{"name": "worker", "args": list(args), "resources": resources, **container}, *beside]}


def sidecar(memory):
    return {"name": "proxy", "args": ["envoy"], "resources": {"limits": {"memory": memory}}}


def doubled(spec):
    raise_memory(spec, 2 * GI)
    return spec


@pytest.mark.parametrize(
    "spec",
    [
        pod("dask", "worker"),
        pod("dask", "worker", "--memory-limit", "auto"),
        pod("dask", "worker", "--memory-limit", "1GiB"),
        pod("dask", "worker", "--memory-limit", "1 GiB", memory=None),
        pod("dask", "worker", "--memory-limit=900MiB"),
        pod("dask", "worker", "--memory-limit=0.9 GiB"),
        pod("dask", "worker", "--memory-limit", "0.5"),
        pod("dask", "worker", "--nworkers", "2", "--memory-limit", "512MiB", memory=None),
        pod("dask", "worker", "--memory-limit", "$(LIMIT)", env=[{"name": "LIMIT", "value": "1GiB"}]),
        pod("1GiB", command=["dask", "worker", "--memory-limit"]),
        pod("sh", "-c", "setup && exec dask worker --memory-limit '1 GiB' --nthreads 1; echo done"),
        pod("sh", "-c", "dask worker --memory-limit \\\n  1GiB"),
        pod("sh", "-c", 'dask worker --memory-limit "${LIMIT}"', env=[{"name": "LIMIT", "value": "1GiB"}]),
        pod("dask", "spec", "tcp://scheduler:8786", "--spec", json.dumps(SPEC)),
    ],
    ids=lambda spec: " ".join(spec["containers"][0]["args"]),
)
def test_dasks_limit_doubles_with_the_pod_wherever_it_is_set(spec):
    before = shape_from_spec(msgspec.convert(spec, PodSpec))
    after = shape_from_spec(msgspec.convert(doubled(spec), PodSpec))
    assert after == msgspec.structs.replace(before, memory=2 * before.memory)


def test_the_request_keeps_its_share_and_other_containers_keep_their_size():
    spec = pod("dask", "worker", request="512Mi", beside=[sidecar("1Gi")])
    spec["resources"] = {"limits": {"memory": "3Gi"}}
    worker, proxy = doubled(spec)["containers"]
    assert worker["resources"] == {"requests": {"memory": "1Gi"}, "limits": {"memory": "2Gi"}}
    assert (proxy, spec["resources"]) == (sidecar("1Gi"), {"limits": {"memory": "4Gi"}})


@pytest.mark.parametrize(
    ("spec", "most", "sizes", "reason"),
    [
        (pod("dask", "worker"), 0, [], None),
        (pod("dask", "worker"), 1, [1], None),
        (pod("dask", "worker"), 4, [1, 2, 4], None),
        (pod("dask", "worker"), 5, [1, 2, 4, 5], None),
        (pod("dask", "worker", beside=[sidecar("1Gi")]), 4, [1, 2, 3], None),
        (pod("dask", "worker", memory="2Gi"), 1, [], "MaxMemoryTooLow"),
        (pod("dask", "worker", beside=[sidecar("1Gi")]), 1, [], "MaxMemoryTooLow"),
        (pod("dask", "worker", memory=None), 4, [], "NoMemoryLimit"),
        (pod("dask", "worker") | {"initContainers": [sidecar("1Gi") | NATIVE, sidecar("2Gi")]}, 4, [1, 2, 3], None),
        (pod("dask", "worker") | {"resources": {"limits": {"memory": "2Gi"}}}, 4, [1, 2, 3], None),
        (pod("dask", "worker") | {"resources": {"requests": {"memory": "2Gi"}}}, 4, [1, 2, 3], None),
        (pod("dask", "worker", memory=None) | {"resources": {"limits": {"memory": "1Gi"}}}, 4, [1, 2, 4], None),
    ],
)
def test_sizes_double_up_to_max_memory_which_covers_the_whole_pod(spec, most, sizes, reason):
    found, problem = pod_sizes(msgspec.convert(spec, PodSpec), most * GI)
    assert ([size / GI for size in found], problem and problem.reason) == (sizes, reason)


DEFAULTS = ResourceRequirements(limits={"memory": "1Gi"}, requests={"memory": "256Mi"})


@pytest.mark.parametrize(
    ("written", "raised"),
    [
        ({}, {"requests": {"memory": "512Mi"}, "limits": {"memory": "2Gi"}}),
        ({"requests": {"memory": "1Gi"}}, {"requests": {"memory": "2Gi"}, "limits": {"memory": "2Gi"}}),
        ({"limits": {"cpu": 1, "memory": "512Mi"}}, {"limits": {"cpu": 1, "memory": "2Gi"}}),
    ],
)
def test_a_larger_pod_states_what_a_limit_range_would_have_kept_small(written, raised):
    spec = pod("dask", "worker", resources=written)
    raise_memory(spec, 2 * GI, DEFAULTS)
    assert spec["containers"][0]["resources"] == raised


def test_a_limit_ranges_default_counts_for_each_container_but_what_only_one_was_given_is_no_default():
    template = msgspec.convert(pod("dask", "worker", memory=None, beside=[{"name": "proxy"}]), PodSpec)
    admitted = with_default_memory(template, DEFAULTS)
    assert memory_added(template, admitted) == DEFAULTS
    assert pod_sizes(admitted, 4 * GI) == ((GI, 2 * GI, 3 * GI), None)
    by_webhook = msgspec.convert(pod("dask", "worker", memory=None, beside=[sidecar("1Gi")]), PodSpec)
    assert memory_added(template, by_webhook) == ResourceRequirements()
