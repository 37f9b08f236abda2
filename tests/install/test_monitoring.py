"""The chart's queries, run by a real Prometheus on a real operator's metrics."""

import json
import re

import httpx
import yaml

from dask_sandbox.binaries import ensure_packages
from dask_sandbox.processes import free_port, running
from harness.specs import CHART, pod, sleeper, unplaced_scheduler, unplaced_workers, workers
from harness.waiting import until

ALERTS = CHART / "files/alerts.yaml"
# The outcomes that the alerts look for need a lost task; the rest of each selector is checked.
RARE = re.compile(r'outcome=~"[^"]*"')


def queries():
    panels = json.loads((CHART / "files/dashboard.json").read_text())["panels"]
    shown = (target["expr"] for panel in panels for target in panel["targets"])
    alerting = (rule["expr"] for group in yaml.safe_load(ALERTS.read_text())["groups"] for rule in group["rules"])
    return [
        re.sub(r"\$(namespace|cluster)", ".*", each).replace("$__rate_interval", "1m") for each in (*shown, *alerting)
    ]


def test_every_query_runs_and_every_series_that_it_names_exists(space, operator, tmp_path):
    programs = ensure_packages("prometheus", ["prometheus"])
    job = {"job_name": "operator", "scrape_interval": "1s", "static_configs": [{"targets": [operator.address]}]}
    settings = {"global": {"evaluation_interval": "1s"}, "scrape_configs": [job], "rule_files": [str(ALERTS)]}
    (tmp_path / "prometheus.yml").write_text(json.dumps(settings))
    address = f"127.0.0.1:{free_port()}"
    space.enter_context(
        running([programs / "prometheus", f"--web.listen-address={address}"], tmp_path / "prometheus.log")
    )

    space.cluster(workers(0))
    space.cluster(workers(0), {"spec": sleeper("scheduler")}, name="mute")
    space.autoscale(0, 1, scaleDownDelay=0)
    assert space.connect(0).submit(abs, -1).result(timeout=90) == 1
    space.wait_for_events("WorkerRetired")
    cluster = {"spec": {"worker": unplaced_workers(0), "scheduler": unplaced_scheduler()}}
    space.create(
        "DaskJob", "j", {"job": {"spec": pod("job", ["false"]) | {"restartPolicy": "Never"}}, "cluster": cluster}
    )

    with httpx.Client(base_url=f"http://{address}/api/v1", trust_env=False) as prometheus:

        def ask(query):
            return prometheus.get("/query", params={"query": query}).raise_for_status().json()["data"]["result"]

        (loaded,) = prometheus.get("/rules").json()["data"]["groups"]
        assert len(loaded["rules"]) == ALERTS.read_text().count("- alert:")
        for query in queries():
            ask(query)
            for series in re.findall(r"dask_autoscaler_\w+(?:\{[^}]*\})?", RARE.sub('outcome="retired"', query)):
                until(series, lambda series=series: ask(series))

        def alerts():
            return {each["metric"]["alertname"] for each in ask("ALERTS")}

        space.delete("pods", space.scheduler_pods()[0]["metadata"]["name"])
        until("two alerts", lambda: {"DaskJobFailed", "DaskSchedulerLost"} <= alerts())
        assert "DaskOperatorDown" not in alerts()
        operator.kill()
        until("the alert for the operator", lambda: "DaskOperatorDown" in alerts())


def test_no_panel_adds_up_clusters_of_different_namespaces():
    groupings = [labels for query in queries() for labels in re.findall(r"sum by \((.*?)\)", query)]
    assert groupings
    assert all(labels.startswith("namespace") for labels in groupings)
