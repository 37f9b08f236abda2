"""Which of a cluster's other groups a group shares the work with."""

from types import SimpleNamespace

import msgspec
from msgspec.structs import replace

from dask_autoscaler.kube.objects import OwnerReference
from dask_autoscaler.settings import SizingPolicy
from dask_operator.controllers.workergroup.observe import GroupShapes, _siblings
from dask_operator.resources.cluster import CLUSTERS, Cluster
from dask_operator.resources.workergroup import WorkerGroup
from harness.specs import scheduler, workers

SPEC = {"scheduler": scheduler(), "worker": workers(0)}
CLUSTER = msgspec.convert({"metadata": {"name": "c", "uid": "current"}, "spec": SPEC}, Cluster)


def group(generation, *flags, owner="current", **settings):
    spec = {"cluster": "c", "worker": workers(1, *flags, **settings)}
    made = msgspec.convert({"metadata": {"name": "extra", "generation": generation}, "spec": spec}, WorkerGroup)
    reference = OwnerReference(CLUSTERS.api_version, CLUSTERS.kind, "c", owner)
    return replace(made, metadata=replace(made.metadata, owner_references=(reference,)))


def test_a_sibling_is_parsed_once_for_each_spec_and_does_not_count_while_it_is_refused():
    shapes = GroupShapes()

    def seen_as(sibling):
        clusters, hpas = {CLUSTER.key: CLUSTER}, SimpleNamespace(under=lambda namespace: ())
        context = SimpleNamespace(groups={sibling.key: sibling}, clusters=clusters, hpas=hpas)
        active = {sibling.key: (None, SizingPolicy(0, 5))}
        return [each.shape for each in _siblings(context, CLUSTER, active, shapes)]

    assert seen_as(group(1))[0] is seen_as(group(1))[0]
    assert [shape.resources for shape in seen_as(group(2, "--resources=GPU=1"))] == [{"GPU": 1}]
    assert seen_as(group(3, maxSurge=0)) == []
    assert seen_as(group(4, owner="a deleted cluster of that name")) == []
