"""What stops the operator at the start is one line with the fix."""

import json

from dask_sandbox.processes import free_port
from harness.program import complaint, run
from tests.support import chart

LISTEN = "--listen=127.0.0.1:0"


def test_no_kubeconfig(tmp_path):
    assert "set KUBECONFIG" in complaint("operator", LISTEN, env={"HOME": str(tmp_path)})


def test_a_bad_ingress_rule():
    rules = json.dumps([{"from": [{"namespaceSelector": {"matchLabel": {"a": "b"}}}]}])
    line = complaint("operator", LISTEN, f"--cluster-ingress={rules}")
    assert "--cluster-ingress" in line
    assert "unknown field `matchLabel`" in line


def test_no_api_server(sandbox, tmp_path):
    kubeconfig = sandbox.write_kubeconfig(tmp_path / "config", "token", server=f"https://127.0.0.1:{free_port()}")
    assert "check that the cluster is up" in complaint("operator", LISTEN, env={"KUBECONFIG": str(kubeconfig)})


def test_no_permissions(space, tmp_path):
    kubeconfig = space.sandbox.write_kubeconfig(tmp_path / "config", space.token("default"))
    assert "missing RBAC permission to create daskautoscalers" in complaint(
        "operator", LISTEN, f"--kubeconfig={kubeconfig}"
    )


def test_a_role_that_lacks_part_of_the_charts(space, tmp_path):
    left_out = {"daskusagerecords", "horizontalpodautoscalers", "resourcequotas"}
    token = chart.grant(space.sandbox, space.name, watchNamespaces=[space.name])
    rules = json.loads(space.kubectl("get", "role", chart.RELEASE, "--output=json"))["rules"]
    kubeconfig = space.sandbox.write_kubeconfig(tmp_path / "config", token)
    kept = [rule for rule in rules if left_out.isdisjoint(rule["resources"])]
    space.kubectl("patch", "role", chart.RELEASE, "--type=merge", f"--patch={json.dumps({'rules': kept})}")
    line = complaint("operator", LISTEN, f"--kubeconfig={kubeconfig}", f"--namespace={space.name}")
    assert "missing RBAC permission to create daskusagerecords" in line
    assert "list horizontalpodautoscalers, list resourcequotas" in line


def test_status_of_nothing(space):
    asking = ("status", f"--kubeconfig={space.sandbox.kubeconfig}", f"--namespace={space.name}")
    assert "there is no DaskCluster 'absent'" in complaint(*asking, "absent")
    assert json.loads(run(*asking, "--output=json").stdout) == {"clusters": [], "jobs": []}
