"""What releases have stored on users' objects. Add to these examples; never change one."""

import msgspec

from dask_autoscaler.model.drain import Cause, Drain
from dask_autoscaler.model.goal import ScaleDownTarget
from dask_autoscaler.model.objects import Metadata, Object
from dask_operator.controllers.workergroup.published_target import PublishedTarget
from dask_operator.manifests.default_group import default_group, default_group_change
from dask_operator.manifests.metadata import metadata_change
from dask_operator.manifests.scheduler import scheduler_address, scheduler_hash, service_hash
from dask_operator.manifests.workers import WorkerTemplate
from dask_operator.resources.cluster import Cluster
from dask_operator.resources.common import ChildMetadata
from dask_operator.resources.workergroup import WorkerGroup

POD = {"containers": [{"name": "dask", "image": "dask:1"}]}
SPEC = {"scheduler": {"spec": POD, "service": {"type": "NodePort"}}, "worker": {"replicas": 2, "spec": POD}}
CLUSTER = msgspec.convert({"metadata": {"name": "c", "namespace": "n"}, "spec": SPEC}, Cluster)


def annotated(name, value, **metadata):
    return Object(metadata=Metadata(annotations={f"autoscaler.dask.org/{name}": value}, **metadata))


def test_hashes_never_change_since_that_would_restart_every_pod():
    group = msgspec.convert(default_group(CLUSTER), WorkerGroup)
    worker_hash = WorkerTemplate(CLUSTER, group, scheduler_address(CLUSTER.key, CLUSTER.spec.scheduler), 600).spec_hash
    assert (scheduler_hash(CLUSTER), service_hash(CLUSTER), worker_hash) == (
        "feb9a67edf82dcba",
        "1b6a0091014e2672",
        "d0ccaacd4fb63857",
    )


def test_a_drain():
    stored = annotated("drain", '{"cause":"rollout","since":"1970-01-01T00:01:40.500000Z"}')
    assert Drain.recorded_on(stored) == Drain(Cause.ROLLOUT, 100.5)
    called_off = annotated("drain", '{"cause":"order","since":"1970-01-01T00:01:40Z","replicas":2,"calledOff":true}')
    assert Drain.recorded_on(called_off) == Drain(Cause.ORDER, 100, replicas=2, called_off=True)
    assert Drain.recorded_on(annotated("drain", "nonsense")) is None


def test_a_scale_down_target():
    stored = annotated("wish", '{"size":1,"sizeWithResults":2,"needed":0,"until":"1970-01-01T00:01:40Z"}')
    assert PublishedTarget.standing_on(stored, 99).target == ScaleDownTarget(1, 2, 0)
    assert PublishedTarget.standing_on(stored, 100) is None


def test_what_was_handed_down():
    stored = annotated("inherited", '{"labels":["ours"]}', labels={"ours": "1", "theirs": "2"})
    assert metadata_change(stored, ChildMetadata())["metadata"]["labels"] == {"ours": None}


def test_what_was_copied_to_the_default_group():
    group = default_group(CLUSTER)
    group["spec"]["worker"]["replicas"] = 7
    group["metadata"]["annotations"] = {
        "autoscaler.dask.org/copied": '{"replicas":2,"spec":"feb9a67edf82dcba","settings":"e10808d43975dc40"}'
    }
    assert default_group_change(CLUSTER, msgspec.convert(group, WorkerGroup), withhold_pod_spec=False) is None
