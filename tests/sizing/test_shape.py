"""A worker pod's processes, threads, memory and resources, as read from its spec."""

import json

import dask.config
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dask_autoscaler.scheduler.snapshot import Worker
from dask_autoscaler.sizing.shape import Shape, ShapeOverride, shape_from_spec
from tests.support.values import GB, pod_spec

FOUR, ONE_GPU = Shape(threads=4), Shape(resources={"GPU": 1})
TWO_GPUS = {"cpu": 16, "memory": "8G", "nvidia.com/gpu": 2}
NANNY = {"cls": "distributed.Nanny", "opts": {"nthreads": 2, "memory_limit": "3GB", "resources": {"GPU": 1}}}
INHERITED = dask.config.serialize({"distributed": {"worker": {"resources": {"GPU": 1}}}})


@pytest.mark.parametrize(
    ("spec", "shape"),
    [
        (pod_spec("dask", "worker", "--nthreads", "4"), FOUR),
        (pod_spec("/opt/conda/bin/dask-worker", "--nthreads=4"), FOUR),
        (pod_spec("worker", "--nthreads", "4"), FOUR),
        (pod_spec("--nthreads", "4", command=["python", "-m", "distributed.cli.dask_worker"]), FOUR),
        (pod_spec("sh", "-c", "pip install x --nthreads 9 && exec dask worker \\\n --nthreads 4; echo"), FOUR),
        (pod_spec("bash", "-lc", "dask worker --nthreads ${N:-4}"), FOUR),
        (pod_spec("sh", "-c", 'dask worker --nthreads "$N"', env={"N": 4}), FOUR),
        (pod_spec("dask", "worker", "--nthreads", "$(N)", env={"N": "4"}), FOUR),
        (pod_spec("dask", "worker", limits={"cpu": "3500m"}), FOUR),
        (pod_spec("dask", "worker"), Shape()),
        (pod_spec("dask", "worker", "--nworkers", "2", limits={"cpu": 8, "memory": "8G"}), Shape(2, 4, 4 * GB)),
        (pod_spec("dask", "worker", "--nworkers", "auto", limits={"cpu": 8}), Shape(4, 2)),
        (pod_spec("dask", "worker", "--memory-limit", "9GB", limits={"memory": "2G"}), Shape(memory=2 * GB)),
        (pod_spec("dask", "worker", "--resources", "GPU=2 RAM=1e9"), Shape(resources={"GPU": 2, "RAM": 1e9})),
        (pod_spec("dask", "worker", env={"DASK_DISTRIBUTED__WORKER__RESOURCES__GPU": 1}), Shape(resources={"gpu": 1})),
        (pod_spec("dask", "worker", env={"DASK_DISTRIBUTED__WORKER__RESOURCES": "{'GPU': 1}"}), ONE_GPU),
        (pod_spec("dask", "worker", env={"DASK_DISTRIBUTED": '{"worker": {"resources": {"GPU": 1}}}'}), ONE_GPU),
        (pod_spec("dask", "worker", env={"DASK_INTERNAL_INHERIT_CONFIG": INHERITED}), ONE_GPU),
        (pod_spec("sh", "-c", "DASK_DISTRIBUTED__WORKER__RESOURCES='{\"GPU\": 1}' dask worker"), ONE_GPU),
        (pod_spec("dask", "worker", envFrom=[{"configMapRef": {"name": "a"}}]), Shape(may_have_more_resources=True)),
        (pod_spec("dask", "worker", volumeMounts=[{"mountPath": "/etc/dask"}]), Shape(may_have_more_resources=True)),
        (pod_spec("dask", "cuda", "worker", limits=TWO_GPUS), Shape(2, 1, 4 * GB, accelerators=2)),
        (
            pod_spec("dask-cuda-worker", "--resources=GPU=1", env={"CUDA_VISIBLE_DEVICES": "0,1,2"}),
            Shape(3, 1, None, {"GPU": 1}),
        ),
        (pod_spec("dask", "spec", "--spec", json.dumps(NANNY)), Shape(1, 2, 3 * GB, {"GPU": 1})),
        (
            pod_spec("python", "-m", "distributed.cli.dask_spec", f"--spec={json.dumps({'a': NANNY, 'b': NANNY})}"),
            Shape(2, 2, 3 * GB, {"GPU": 1}),
        ),
        (pod_spec("dask", "spec", "--spec-file", "/spec.yaml"), Shape(may_have_more_resources=True)),
    ],
)
def test_the_command_is_understood_however_it_is_written(spec, shape):
    assert shape_from_spec(spec) == shape


def test_joined_workers_override_the_spec_and_a_setting_overrides_both():
    seen = Shape(threads=1).as_seen([Worker("a", threads=8, memory_limit=GB, resources={"GPU": 1})] * 2)
    assert seen == Shape(2, 8, GB, {"GPU": 1})
    assert seen.overridden(ShapeOverride(threads=3)) == Shape(2, 3, GB, {"GPU": 1})


WORDS = st.one_of(
    st.sampled_from(
        ["dask", "worker", "sh", "-c", "--nthreads", "--nworkers", "--memory-limit", "--resources", "auto"]
    ),
    st.sampled_from(["spec", "--spec", "cuda", "{}", '{"cls": 1}', '{"a": {"opts": {"nthreads": 0}}}', "[" * 5000]),
    st.sampled_from(["-3", "0", "1e999", "nan", "GPU=inf", "$(A)", "${A:-", "'", ";", "0.0", "٣", "9" * 5000]),
    st.text(),
)


@given(st.lists(WORDS, max_size=10), WORDS, WORDS, WORDS)
def test_no_command_breaks_the_reader(words, variable, cpu, memory):
    for args in (words, ["sh", "-c", " ".join(["dask", "worker", *words])]):
        shape = shape_from_spec(
            pod_spec(*args, env={"A": variable, "DASK_DISTRIBUTED": variable}, limits={"cpu": cpu, "memory": memory})
        )
        assert shape.slots({}) >= 1
        assert shape.memory is None or shape.memory > 0
