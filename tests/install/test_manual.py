"""The Python and the YAML of the README and of the guides, run as they are written, in a namespace that has a quota.

A YAML block is whole manifests, unless its first line says that it is from an example or is a chart's values.
A Python block that begins with `c.` is configuration. The other Python blocks of a page make one script.
"""

import json
import re
import shlex
import subprocess
import sys

import pytest
import yaml
from traitlets.config import Config

from harness import incumbent
from harness.gateway import GatewaySite
from harness.program import run
from harness.specs import LOW_IDLE_CPU, ROOT
from harness.waiting import until
from tests.support import chart

GUIDES = ("notebook", "nightly-job", "spot", "shared-site", "gateway", "sidecar")
PAGES = ("README.md", *(f"docs/{guide}.md" for guide in GUIDES))


def blocks(page, language):
    return re.findall(rf"(?ms)^ *```{language}\n(.*?)^ *```", (ROOT / page).read_text())


def yaml_blocks(first_line):
    found = ((re.match(first_line, block), block) for page in PAGES for block in blocks(page, "yaml"))
    return [pytest.param(match[1], yaml.safe_load(block), id=match[1]) for match, block in found if match]


def configuration(page):
    return "".join(block for block in blocks(page, "python") if block.startswith("c."))


def output_of(page, space, tmp_path, **env):
    """Runs the page's Python as a pod of the namespace would, with dask-kubernetes installed."""
    script = "".join(block for block in blocks(page, "python") if not block.startswith("c."))
    kubeconfig = space.sandbox.write_kubeconfig(tmp_path / "kubeconfig", space.sandbox.token, space.name)
    env = incumbent.environment(space) | LOW_IDLE_CPU | {"KUBECONFIG": str(kubeconfig)} | env
    command = [sys.executable, "-c", script.replace("team-a", space.name)]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    return done.stdout.rpartition("╯")[2].splitlines()  # after the panel that KubeCluster draws as it starts


def apply_example(space, name):
    space.kubectl("apply", "-f", str(ROOT / "examples" / name))


@pytest.fixture
def quota(space):
    """It refuses any pod that does not request both resources."""
    hard = {"requests.cpu": "6", "requests.memory": "32Gi"}
    space.post("resourcequotas", {"metadata": {"name": "manual"}, "spec": {"hard": hard}})
    until("the quota to be counted", lambda: space.status("resourcequotas", "manual").get("used"))


def test_the_notebook_trains_with_scikit_learn_and_xgboost(shared_operator, space, quota, tmp_path):
    lines = output_of("docs/notebook.md", space, tmp_path)
    assert {"6", "7", "The best score is 0.97", "Trained 10 trees"} <= set(lines)
    assert any(line.startswith("notebook-default ") for line in lines)
    until("the cluster to go", lambda: not space.list("daskclusters"))


def test_the_readme_computes_on_a_cluster_that_had_no_worker(shared_operator, space, quota, tmp_path):
    assert output_of("README.md", space, tmp_path) == ["The mean is 0.50"]


def test_the_cron_job_runs_the_job_again_and_the_report_lists_both_runs(shared_operator, space, quota):
    def finished_job(after=None):
        job = space.find("daskjobs", "squares")
        return job and job["metadata"]["uid"] != after and job.get("status", {}).get("usage") and job

    space.callback(space.kubectl, "delete", "cronjobs,jobs", "--all")
    commands, (report,) = (block.splitlines() for block in blocks("docs/nightly-job.md", "sh"))
    for command in commands:
        space.kubectl(*shlex.split(command.replace("examples/", f"{ROOT}/examples/"))[1:])
    first = until("the first run", finished_job, seconds=180)
    space.kubectl("create", "job", "second-run", "--from=cronjob/squares")
    second = until("the second run", lambda: finished_job(after=first["metadata"]["uid"]), seconds=180)

    for status in (first["status"], second["status"]):
        assert (status["jobStatus"], status["clusterName"]) == ("Successful", "squares")
        assert status["jobRunnerPodName"] == "squares-runner"
        assert status["startTime"] <= status["endTime"]
    output = (space.sandbox.directory / "pods" / space.name / "squares-runner/job.log").read_text()
    assert output.split().count("285") == 2
    where = (f"--kubeconfig={space.sandbox.kubeconfig}", f"--namespace={space.name}")
    until("the cluster to go", lambda: not space.list("daskclusters") and not space.list("deployments"))
    until("both records", lambda: len(space.list("daskusagerecords")) == 2)
    (job,) = json.loads(run(*shlex.split(report)[1:], "-ojson", *where).stdout)["clusters"]
    assert [each["totals"]["totalCost"] > 0 for each in job["runs"]] == [True, True]


def test_the_spot_example_computes_on_a_spot_node(shared_operator, space, quota, tmp_path):
    for kind in ("spot", "on-demand"):
        space.add_node(kind, labels={"karpenter.sh/capacity-type": kind})
    apply_example(space, "spot-with-fallback.yaml")
    for name in ("batch-spot", "batch-on-demand"):
        space.wait_for("daskautoscalers", name, "Ready", True)
    assert output_of("docs/spot.md", space, tmp_path) == ["2"]
    assert list((space.sandbox.directory / "pods" / space.name).glob("batch-spot-worker-*/worker.log"))


def test_a_shared_sites_manifests_and_dashboard_links_fit_the_example_cluster(shared_operator, space, quota, tmp_path):
    page, config = "docs/shared-site.md", Config()
    apply_example(space, "adaptive-cluster.yaml")
    apply_example(space, "gpu-group.yaml")
    for name in ("demo", "demo-gpu"):
        space.wait_for("daskautoscalers", name, "Ready", True)
    space.kubectl("apply", "-f", "-", stdin="---\n".join(each for each in blocks(page, "yaml") if each[0] != "#"))

    (rule,) = json.loads(space.kubectl("get", "ingress/demo-dashboard", "-ojson"))["spec"]["rules"]
    backend = rule["http"]["paths"][0]["backend"]["service"]
    assert backend["port"]["name"] in {port["name"] for port in space.get("services", backend["name"])["spec"]["ports"]}
    host = f"demo-scheduler.{space.name}"
    link = output_of(page, space, tmp_path, JUPYTERHUB_SERVICE_PREFIX="/user/ada/")
    assert link == [f"/user/ada/proxy/{host}:8787/status"]
    exec(configuration(page).replace("team-a", space.name), {"c": config})
    assert [config.ServerProxy.host_allowlist(None, each) for each in (host, "example.com")] == [True, False]


def test_gateway_serves_the_guides_client_with_the_guides_settings(space, quota, start_operator, tmp_path):
    start_operator(token=chart.grant(space.sandbox, space.name, rbac={"cluster": False, "tlsSecretNames": ["*"]}))
    site = GatewaySite(space, tmp_path)
    site.start_traefik()
    site.serve(configuration("docs/gateway.md"))
    assert output_of("docs/gateway.md", space, tmp_path, **site.client_environment()) == ["6"]


def test_the_sidecars_example_computes(space, quota, tmp_path):
    apply_example(space, "sidecar.yaml")
    space.scheduler_ip(labels="app=dask-scheduler")
    assert output_of("docs/sidecar.md", space, tmp_path) == ["6"]


def is_part_of(part, whole):
    if isinstance(part, dict):
        return isinstance(whole, dict) and all(is_part_of(value, whole.get(key)) for key, value in part.items())
    if isinstance(part, list):
        return isinstance(whole, list) and all(any(is_part_of(item, other) for other in whole) for item in part)
    return part == whole


@pytest.mark.parametrize(("example", "excerpt"), yaml_blocks(r"# From (examples/[-\w]+\.yaml)"))
def test_an_excerpt_is_in_its_example(example, excerpt):
    assert any(is_part_of(excerpt, manifest) for manifest in yaml.safe_load_all((ROOT / example).read_text()))


@pytest.mark.parametrize(("directory", "values"), yaml_blocks(r"# Values for (\S+)"))
def test_a_chart_takes_the_values(directory, values):
    done = chart.helm("template", ROOT / directory, "--kube-version=1.34.0", values=values)
    assert done.returncode == 0, done.stderr


def containers_in(value):
    if isinstance(value, dict):
        yield from value.get("containers", ())
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        yield from containers_in(item)


def test_every_container_of_the_examples_requests_cpu_and_memory():
    examples = [list(yaml.safe_load_all(path.read_text())) for path in (ROOT / "examples").glob("*.yaml")]
    requests = [sorted(each.get("resources", {}).get("requests", ())) for each in containers_in(examples)]
    assert requests == [["cpu", "memory"]] * max(len(requests), 1)


def test_no_page_has_python_or_yaml_that_is_not_run_here():
    pages = ["README.md", *(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]
    assert {page for page in pages if blocks(page, "python") or blocks(page, "yaml")} == set(PAGES)
    is_checked = re.compile("# From examples/|# Values for ").match
    assert {page for page in PAGES if not all(map(is_checked, blocks(page, "yaml")))} == {"docs/shared-site.md"}
    assert {page for page in PAGES if configuration(page)} == {"docs/shared-site.md", "docs/gateway.md"}
