"""Beside the real dask-kubernetes: its client works unchanged, and its live objects are taken over."""

import json
import subprocess
import sys

import yaml

from dask_operator.resources.crds import DEFINITIONS
from dask_sandbox.processes import running
from harness import incumbent
from harness.program import Service, complaint, run
from harness.space import Space
from harness.specs import ROOT, env_of, pod, scheduler, workers
from harness.waiting import until
from tests.support.lean_sandbox import open_lean_sandbox
from tests.support.work import lost, make_results

REMOVED_FROM_KUBERNETES = (".topologyKeys", ".metadata.clusterName")
GATEWAY_CRD = {
    "apiVersion": "apiextensions.k8s.io/v1",
    "kind": "CustomResourceDefinition",
    "metadata": {"name": "daskclusters.gateway.dask.org"},
    "spec": {
        "group": "gateway.dask.org",
        "scope": "Namespaced",
        "names": {"kind": "DaskCluster", "plural": "daskclusters"},
        "versions": [
            {"name": "v1alpha1", "served": True, "storage": True, "schema": {"openAPIV3Schema": {"type": "object"}}}
        ],
    },
}


def fields(schema, path=""):
    inner = schema.get("items", schema)
    for name, field in inner.get("properties", {}).items():
        yield f"{path}.{name}"
        yield from fields(field, f"{path}.{name}")


def test_kube_cluster_creates_adapts_scales_reconnects_and_closes(shared_operator, space):
    script = [sys.executable, ROOT / "tests/support/kube_cluster_script.py", space.name]
    subprocess.run(script, env=incumbent.environment(space), check=True, timeout=150)
    until("everything to go", lambda: not space.list("deployments") and not space.list("daskclusters"))


def test_every_field_and_column_of_theirs_is_kept():
    ours = {each["metadata"]["name"]: each["spec"] for each in yaml.load_all(run("crds").stdout, yaml.CSafeLoader)}
    for path in incumbent.crds().iterdir():
        crd = yaml.load(path.read_text(), yaml.CSafeLoader)
        (old,), (new,) = crd["spec"]["versions"], ours.pop(crd["metadata"]["name"])["versions"]
        dropped = set(fields(old["schema"]["openAPIV3Schema"])) - set(fields(new["schema"]["openAPIV3Schema"]))
        assert [each for each in dropped if not each.endswith(REMOVED_FROM_KUBERNETES)] == []
        columns = [[each["name"] for each in version.get("additionalPrinterColumns", ())] for version in (old, new)]
        assert columns[1][: len(columns[0])] == columns[0]
    assert list(ours) == ["daskusagerecords.kubernetes.dask.org"]


def test_takeover_restarts_nothing_and_can_be_undone(tmp_path):
    with open_lean_sandbox(crds=False) as sandbox:
        start = ("operator", f"--kubeconfig={sandbox.kubeconfig}")
        assert "CRDs are not installed: run `dask-autoscaler crds |" in complaint(*start, "--listen=127.0.0.1:0")
        sandbox.kubectl("apply", "--server-side", "-f", str(incumbent.crds()))
        sandbox.wait_for_crds([each for each in DEFINITIONS if each.resource.kind != "DaskUsageRecord"])
        with Space(sandbox) as space:
            with running(incumbent.COMMAND, tmp_path / "kopf.log", incumbent.environment(space)):
                client, results = set_the_scene(space, tmp_path / "released")
            pods = space.names("pods")

            assert "is outdated" in complaint(*start, "--listen=127.0.0.1:0")
            sandbox.kubectl("apply", "--server-side", "--force-conflicts", "-f", "-", stdin=run("crds").stdout)
            sandbox.kubectl("apply", "-f", "-", stdin=json.dumps(GATEWAY_CRD))
            sandbox.wait_for_crds()
            with Service(tmp_path / "operator.log", *start):
                space.wait_for("daskclusters", "c", "WorkersReady", True)
                space.wait_for("daskclusters", "c", "UpToDate", False, "IgnoredEdits")
                space.wait_for("daskclusters", "c", "NetworkIsolated", False, "AlreadyRunning")
                until("budgets for the work", lambda: len(space.list("poddisruptionbudgets")) == 3)
                space.wait_until_quiet()
                assert space.list("networkpolicies") == []
                assert (space.names("pods"), space.replicas()) == (pods, 2)
                assert not any(each["metadata"].get("finalizers") for each in space.list("daskclusters"))

                (tmp_path / "released").touch()
                until("the job to end", lambda: space.status("daskjobs", "j")["jobStatus"] == "Successful")
                space.scale(1)
                space.wait_for_size(1)
                space.edit(worker={"spec": workers(1, env={"RELEASE": "3"})["spec"]})
                until("the edit", lambda: [env_of(each).get("RELEASE") for each in space.pods()] == ["3"])
                assert lost(client, results) == 0

            pods = space.names("pods", "dask.org/cluster-name=c")
            with running(incumbent.COMMAND, tmp_path / "kopf.log", incumbent.environment(space)):
                space.scale(3)
                until("dask-kubernetes to add workers", lambda: len(client.nthreads()) == 3)
            assert pods < space.names("pods")


def set_the_scene(space, released):
    """A cluster that has been scaled, and edited to no effect; and a job that is running."""

    def parts(name, replicas):
        return {"worker": workers(replicas), "scheduler": scheduler(service=incumbent.service(name))}

    space.create("DaskCluster", "c", parts("c", 1), labels={"team": "a"})
    runner = pod("job", ["sh", "-c", f"until [ -e {released} ]; do sleep 0.1; done"])
    space.create("DaskJob", "j", {"job": {"spec": runner}, "cluster": {"spec": parts("j", 0)}})
    space.connect(1)
    space.scale(2)
    client = space.connect(2)
    space.edit(worker={"spec": workers(1, env={"RELEASE": "2"})["spec"]})
    until("the job to run", lambda: space.status("daskjobs", "j").get("jobStatus") == "Running")
    space.scheduler_ip("j")
    return client, make_results(client)
