"""Schedulers as real sites run them."""

import base64

import pytest
import trustme
from distributed import Security

from harness.program import Service
from harness.specs import env_of, other_release, scheduler, workers
from harness.waiting import until
from tests.support.work import lost, make_results


def shrinks_safely(space, client, transport):
    results = make_results(client)
    space.scale(1)
    space.wait_for_size(1)
    assert lost(client, results) == 0
    assert f"via {transport}" in space.wait_for_events("WorkerRetired")[0]


def test_tls(space, tmp_path):
    authority = trustme.CA()
    issued = authority.issue_cert("dask")
    pems = {"ca.crt": authority.cert_pem, "tls.crt": issued.cert_chain_pems[0], "tls.key": issued.private_key_pem}
    for name, pem in pems.items():
        pem.write_to_path(tmp_path / name)
    ca, cert, key = (str(tmp_path / name) for name in pems)
    flags = (f"--tls-ca-file={ca}", f"--tls-cert={cert}", f"--tls-key={key}")

    space.cluster(workers(2, *flags), scheduler(*flags, "--dashboard-address=:8787", tls={"secretName": "forbidden"}))
    space.wait_for("daskclusters", "c", "Ready", False, saying="rbac.tlsSecretNames")
    data = {name: base64.b64encode(pem.bytes()).decode() for name, pem in pems.items()}
    space.post("secrets", {"metadata": {"name": "operator-tls"}, "data": data})
    space.edit(scheduler={"tls": {"secretName": "operator-tls"}})
    security = Security(tls_ca_file=ca, tls_client_cert=cert, tls_client_key=key, require_encryption=True)
    shrinks_safely(space, space.connect(2, address="tls://{}:8786", security=security), "rpc")

    dask_settings = {"CA_FILE": ca, "CLIENT__CERT": cert, "CLIENT__KEY": key}
    env = {f"DASK_DISTRIBUTED__COMM__TLS__{name}": path for name, path in dask_settings.items()}
    where = (f"--scheduler=tls://{space.scheduler_ip()}", f"--kubeconfig={space.sandbox.kubeconfig}", f"-n{space.name}")
    with Service(
        tmp_path / "adapt.log", "adapt", "--target=daskworkers/c-default", "--dry-run", *where, env=env
    ) as adapt:
        adapt.wait_for_log("no task needs a pod")


def test_other_ports_and_a_dashboard_prefix(space):
    moved = scheduler("--port=9786", "--dashboard-address=:9787", "--dashboard-prefix=/dask", httpApi=True)
    del moved["spec"]["containers"][0]["ports"]
    space.cluster(workers(2), moved)
    shrinks_safely(space, space.connect(2, address="tcp://{}:9786"), "http")


def test_a_dashboard_port_that_is_no_port_stops_neither_the_drain_nor_the_operator(space):
    space.cluster(workers(2))
    client = space.connect(2)
    scheduling = scheduler(service={"ports": [{"name": "http-dashboard", "port": 8787, "targetPort": 87870}]})
    space.edit(scheduler=scheduling)
    space.wait_for("daskclusters", "c", "Accepted", False, "InvalidSpec", "87870")
    shrinks_safely(space, client, "rpc")


@pytest.mark.parametrize("http_api", [False, True])
def test_the_oldest_dask_whose_nanny_starts_a_retired_worker_again(space, http_api):
    env = {"PYTHONPATH": f"$(PYTHONPATH):{other_release('distributed-2024.1.0')}"}
    worker = workers(2, env=env, nanny=True, pod_fields={"terminationGracePeriodSeconds": 600})
    space.cluster(worker, scheduler(env=env, httpApi=http_api))
    until("2 workers", lambda: space.status().get("joinedReplicas") == 2)
    assert "2024.1.0" in env_of(space.pods()[0])["PYTHONPATH"]
    space.scale(1)
    space.wait_for_size(1)
    assert f"via {'http' if http_api else 'rpc'}" in space.wait_for_events("WorkerRetired")[0]
