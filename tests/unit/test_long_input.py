"""Text that would hold up the whole operator for minutes or hours if a parser's time grew faster than its input."""

import msgspec
import pytest

from dask_autoscaler.dask_command import find_command
from dask_autoscaler.kube.objects import PodSpec
from dask_autoscaler.sizing.shape import shape_from_spec
from dask_autoscaler.units import parse_bytes, parse_duration, parse_quantity
from dask_operator.controllers.workergroup.observe import workload_key_of
from dask_operator.manifests.pods import prepare_pod
from dask_operator.manifests.workers import raise_memory
from dask_operator.resources.cluster import Cluster
from dask_operator.resources.workergroup import WorkerGroup
from harness.specs import pod, scheduler, workers
from tests.support.values import pod_spec

# About as much as etcd stores in one object.
LONG = 1_000_000


@pytest.mark.parametrize("parse", [parse_bytes, parse_duration, parse_quantity])
@pytest.mark.parametrize("unit", ["1", "1s"])
def test_a_long_value_is_refused_in_a_line_that_still_has_room_for_the_advice(parse, unit):
    with pytest.raises(ValueError, match="write it like") as refusal:
        parse(unit * LONG + "x")
    assert len(str(refusal.value)) < 200


def test_variables_cannot_multiply_a_small_spec():
    env = {"A": "a" * 1000, "B": "$(A)" * 20} | {f"C{number}": "$(B)" for number in range(1000)}
    command = find_command(pod_spec("dask", "worker", "--nthreads=2", env=env), "worker")
    assert command.flags == {"--nthreads": "2"}
    assert sum(map(len, command.env.values())) < LONG


@pytest.mark.parametrize("unit", ["${a-", "$B", "a"], ids=["unclosed variables", "long variables", "no amounts"])
def test_a_long_script_still_gives_its_shape(unit):
    script = "dask worker --nthreads 2 --resources " + unit * (LONG // len(unit))
    spec = pod_spec("sh", "-c", script, env={"B": "b" * 20_000})
    assert {shape_from_spec(spec).threads for _ in range(20)} == {2}


def test_absurd_limits_give_a_shape():
    limits = {"cpu": "9E", "/mig-" * (LONG // 5) + "\n/": 1}
    shape = shape_from_spec(pod_spec("dask", "worker", "--nworkers=auto", limits=limits))
    assert shape.processes > 1
    assert shape.accelerators == 0


@pytest.mark.parametrize("opening", ["$(", "$((", "${"])
def test_a_larger_pod_is_made_whatever_is_left_unclosed(opening):
    text = f"--memory-limit {opening}" * (LONG // 20)
    spec = pod("worker", ["dask", "worker"], {"TEXT": text}, resources={"limits": {"memory": "1Gi"}})
    raise_memory(spec, 2**31)
    assert spec["containers"][0]["resources"] == {"limits": {"memory": "2Gi"}}


@pytest.mark.parametrize("unit", ["$(", "<<a\n", "'", "/bin/", "grep ", "env ", "\\"])
def test_an_old_command_is_rewritten_whatever_follows_it(unit):
    rest = unit * (120_000 // len(unit))
    made = prepare_pod(pod("worker", ["sh", "-c", f"dask-worker; {rest}"]), "Always", {})
    assert made["containers"][0]["args"][2] == f"dask worker; {rest}"


def test_only_an_images_tag_and_digest_are_left_out_of_its_workload():
    def likeness(image):
        worker, metadata = workers(1, image=image), {"name": "c"}
        cluster = msgspec.convert({"metadata": metadata, "spec": {"worker": worker, "scheduler": scheduler()}}, Cluster)
        group = msgspec.convert({"metadata": metadata, "spec": {"cluster": "c", "worker": worker}}, WorkerGroup)
        return workload_key_of(cluster, group, msgspec.convert(worker["spec"], PodSpec))

    assert len({likeness(f"host:5000/dask{end}") for end in ("", ":1", "@sha256:0", ":1@sha256:0")}) == 1
    assert len({likeness(image) for image in ("host:5000/dask", "host:5001/dask", ":" * LONG + "/dask")}) == 3
