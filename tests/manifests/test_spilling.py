"""Where a worker spills, and how much it may."""

import pytest

from dask_operator.manifests.spilling import MAX_SPILL, SAFE_TO_EVICT_VOLUMES, limit_spilling, spill_volume_annotations
from dask_operator.resources.common import read_pod_spec
from harness import specs

DISK, CLAIM = {"emptyDir": {}}, {"persistentVolumeClaim": {"claimName": "c"}}


def pod(*flags, limit=None, env=None, **mounts):
    """Each keyword is a volume, which is mounted at the folder of that name."""
    volume_mounts = [{"name": name, "mountPath": f"/{name}"} for name in mounts]
    resources = {"limits": {"ephemeral-storage": limit} if limit else {}}
    spec = specs.pod("worker", ["dask", "worker", *flags], env, resources=resources, volumeMounts=volume_mounts)
    return spec | {"volumes": [{"name": name, **source} for name, source in mounts.items()]}


@pytest.mark.parametrize(
    ("manifest", "max_spill", "volume"),
    [
        (pod(), None, None),
        (pod(limit="1k"), "800", None),
        (pod("--nworkers=4", limit="1k"), "200", None),
        (pod(limit="1k", env={MAX_SPILL: "False"}), "False", None),
        (pod(limit="1k", tmp=DISK), "800", "tmp"),
        (pod(limit="1k", tmp={"emptyDir": {"sizeLimit": "500"}}), "400", "tmp"),
        (pod(limit="1k", tmp={"emptyDir": {"sizeLimit": "2k", "medium": "Memory"}}), "1600", "tmp"),
        (pod("--local-directory=/data/dask", limit="1k", tmp=DISK, data=CLAIM), None, None),
        (pod(env={"DASK_TEMPORARY_DIRECTORY": "/scratch"}, tmp=CLAIM, scratch=DISK), None, "scratch"),
        (pod("--local-directory=/database", data={"emptyDir": {"sizeLimit": "500"}}), None, None),
    ],
)
def test_spilling_stays_below_the_limit_of_the_volume_that_it_uses(manifest, max_spill, volume):
    spec = read_pod_spec("spec", manifest)
    limit_spilling(manifest, spec)
    assert specs.env_of({"spec": manifest}).get(MAX_SPILL) == max_spill
    assert spill_volume_annotations(manifest, spec).get(SAFE_TO_EVICT_VOLUMES) == volume
