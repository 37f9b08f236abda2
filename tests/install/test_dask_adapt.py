"""charts/dask-adapt, beside a release that has the official chart's shape."""

import os
import shlex
import subprocess
from pathlib import Path

import yaml

from dask_sandbox.binaries import ensure_kubernetes
from harness.specs import ROOT
from harness.waiting import until
from tests.support import chart
from tests.support.work import finish, lost

ADAPT, DASK = ROOT / "charts/dask-adapt", Path(__file__).with_name("dask-shaped")


def test_it_scales_the_release_and_an_upgrade_of_that_neither_fails_nor_costs_work(space, gate):
    def upgrade(*flags):
        env = {"KUBECONFIG": str(space.sandbox.kubeconfig), "PATH": f"{ensure_kubernetes()}:{os.environ['PATH']}"}
        command = [ADAPT / "upgrade-dask.sh", space.name, "my", DASK, *flags]
        done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    where = (f"--namespace={space.name}", f"--kubeconfig={space.sandbox.kubeconfig}")
    assert chart.helm("install", "my", DASK, *where).returncode == 0
    client = space.connect(1, labels="component=scheduler")
    values = {
        "daskRelease": "my",
        "settings": {"maximum": 3, "targetDuration": "1s", "scaleDownDelay": 1, "dataScaleDownDelay": 1},
    }
    installed = chart.helm("install", "adapt", ADAPT, *where, values=values)
    assert installed.returncode == 0
    (hookless,) = client.nthreads()
    space.kubectl(*shlex.split(installed.stdout.partition("  kubectl ")[2]))
    until("the first worker to go", lambda: hookless not in client.nthreads())
    tasks = gate.submit(client, 30)
    until("three at work", lambda: gate.starts == 3)
    pods = space.names("pods", "component=worker")
    assert "conflict" in chart.helm("upgrade", "my", DASK, *where).stderr

    upgrade()
    upgrade("--server-side=false")  # as Helm 3 does it
    assert space.names("pods", "component=worker") == pods
    upgrade("--set=worker.tag=next")  # the hook from the chart's notes is still there, and drains the old pods
    until("a cordon", lambda: "closing_gracefully" in str(client.scheduler_info()["workers"]))
    finish(gate, tasks)
    until("the old pods to go", lambda: pods.isdisjoint(space.names("pods", "component=worker")))
    until("one worker", lambda: len(space.names("pods", "component=worker")) == 1)
    assert (gate.starts, lost(client, tasks)) == (30, 0)


def test_it_takes_tls_files_variables_and_volumes_and_its_notes_name_no_release_that_was_not_given(space):
    variable, volume = {"name": "A", "value": "b"}, {"name": "more", "emptyDir": {}}
    values = {"tls": {"secretName": "certs"}, "extraEnv": [variable], "volumes": [volume], "workers": "my-workers"}
    where = (f"--namespace={space.name}", f"--kubeconfig={space.sandbox.kubeconfig}")
    values["volumeMounts"] = [{"name": "more", "mountPath": "/more"}]
    manifest, _, notes = chart.helm("install", "a", ADAPT, *where, "--dry-run=server", values=values).stdout.partition(
        "NOTES:"
    )
    (made,) = (each for each in yaml.safe_load_all(manifest.partition("MANIFEST:")[2]) if each["kind"] == "Deployment")
    pod = made["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    assert "--scheduler=tls://dask-scheduler:8786" in container["args"]
    assert {"name": "DASK_DISTRIBUTED__COMM__TLS__CA_FILE", "value": "/etc/dask-tls/ca.crt"} in container["env"]
    assert (container["env"][-1], pod["volumes"][1], pod["volumes"][0]["secret"]) == (variable, volume, values["tls"])
    assert [each["name"] for each in container["volumeMounts"]] == ["dask-tls", "more"]
    assert "my-workers" in notes
    assert " dask " not in notes.replace("The dask chart", "")


def test_settings_become_flags_and_a_misspelt_one_is_refused():
    def render(**settings):
        return chart.helm(
            "template", ADAPT, "--kube-version=1.34.0", "-stemplates/deployment.yaml", values={"settings": settings}
        )

    made = yaml.safe_load(render(workerMemory=4_000_000_000, workerResources={"GPU": 1}, optimizeFor="Cost").stdout)
    assert made["spec"]["template"]["spec"]["containers"][0]["args"][2:] == [
        "--scheduler=tcp://dask-scheduler:8786",
        "--target=deployment/dask-worker",
        "--optimize-for=Cost",
        "--worker-memory=4000000000",
        "--worker-resources=GPU=1",
    ]
    assert "maximun" in render(maximun=3).stderr
