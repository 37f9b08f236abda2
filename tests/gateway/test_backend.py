"""Gateway's real server, client and Traefik, with our backend, the shipped RBAC and a real operator."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import yaml
from dask_gateway import GatewayClusterError, GatewayWarning
from distributed import Client, get_client

from harness import specs
from harness.gateway import WORKERS, GatewaySite
from harness.program import run
from harness.waiting import until
from tests.support import chart
from tests.support.work import finish, lost, make_results

EXAMPLE = specs.ROOT / "examples/gateway"
OPTIONS = """
from dask_gateway_server.options import Mapping, Options
c.Backend.cluster_options = Options(Mapping("config"), handler=lambda options: options.config)
"""
NO_NODE = {"scheduler_extra_pod_config": specs.NOWHERE}


def grant_server(space, path):
    """A kubeconfig that has only the rights in the example."""
    text = (EXAMPLE / "rbac.yaml").read_text().replace("dask-gateway", space.name)
    space.post("serviceaccounts", {"metadata": {"name": f"api-{space.name}"}})
    for manifest in yaml.safe_load_all(text):
        space.call("POST", chart.path_of(manifest).rpartition("/")[0], manifest)
    return space.sandbox.write_kubeconfig(path, space.token(f"api-{space.name}"))


@pytest.fixture
def site(space, tmp_path):
    made = GatewaySite(space, tmp_path)
    kubeconfig, serve = grant_server(space, tmp_path / "gateway.kubeconfig"), made.serve
    made.serve = lambda config="": serve(OPTIONS + config, kubeconfig=kubeconfig)
    return made


@pytest.fixture
def operator(space, start_operator):
    """It may read the Secrets of this namespace alone."""
    token = chart.grant(space.sandbox, space.name, rbac={"cluster": False, "tlsSecretNamespaces": [space.name]})
    return start_operator(token=token)


def short(name):
    return name.partition(".")[2]


def bounds(space, name):
    spec = space.get("daskautoscalers", short(name))["spec"]
    return spec["minimum"], spec["maximum"]


def leftovers(space, site):
    routes = (space.call("GET", site.routes_path(plural))["items"] for plural in ("ingressroutes", "ingressroutetcps"))
    return [*space.list("secrets"), *space.list("daskautoscalers"), *(route for each in routes for route in each)]


def wait_until_running(user, name):
    until("the cluster to run", lambda: user.get_cluster(name).status.name == "RUNNING")


def test_the_whole_client_works_unchanged_and_no_work_is_lost(space, site, operator, gate):
    site.start_traefik()
    site.serve("c.KubeClusterConfig.cluster_max_workers = 3\nc.KubeClusterConfig.worker_extra_pod_labels = {'a': 'b'}")
    ada, bo = site.user("ada@example.org"), site.user("bo")
    cluster = ada.new_cluster(shutdown_on_close=False)
    client = space.enter_context(cluster.get_client(set_as_default=False))

    cluster.scale(2)
    until("2 workers", lambda: len(client.nthreads()) == 2)
    selector = f"{WORKERS},gateway.dask.org/instance={space.name},gateway.dask.org/cluster={short(cluster.name)},a=b"
    assert len(space.list("pods", selector)) == 2
    assert client.submit(lambda: len(get_client().nthreads())).result(60) == 2
    results, tasks = make_results(client), gate.occupy(client)
    cluster.scale(1)
    until("a drain", lambda: "Draining" in str(space.status("daskworkergroups", f"{short(cluster.name)}-default")))
    finish(gate, tasks)
    until("1 pod", lambda: len(space.list("pods", WORKERS)) == 1)
    assert (lost(client, results + tasks), gate.starts) == (0, 2)

    with pytest.warns(GatewayWarning, match="limit of 3 workers"):
        cluster.adapt(minimum=0, maximum=9)
    assert bounds(space, cluster.name) == (0, 3)
    cluster.adapt(active=False)
    assert bounds(space, cluster.name) == (1, 1)
    with pytest.raises(GatewayClusterError, match="minimum must be a number of workers from 0 up, and not -1"):
        cluster.adapt(minimum=-1)

    assert cluster.dashboard_link.endswith(f"/clusters/{cluster.name}/status")
    assert httpx.get(cluster.dashboard_link.replace("/status", "/health"), trust_env=False).text == "ok"
    assert ([each.name for each in ada.list_clusters()], bo.list_clusters()) == ([cluster.name], [])
    with pytest.raises(Exception, match="403"):
        bo.connect(cluster.name)
    policy = space.get("networkpolicies", f"{short(cluster.name)}-isolation")
    (for_traefik,) = (rule for rule in policy["spec"]["ingress"] if "traefik" in str(rule["from"]))
    assert [port["port"] for port in for_traefik["ports"]] == [8786, 8787]

    site.serve()
    with ada.connect(cluster.name) as again, again.get_client(set_as_default=False) as second:
        assert lost(second, results) == 0
    site.stop()
    # A client from `get_client` would deadlock in Gateway's own code, before it sent anything.
    Client(cluster.scheduler_address, security=cluster.security, set_as_default=False).shutdown()
    until("nothing to be left", lambda: not (leftovers(space, site) or space.list("pods")))
    where = (f"--kubeconfig={space.sandbox.kubeconfig}", f"--namespace={space.name}")
    by_user = ("report", "--by=dask.org/user", "--output=csv", *where)
    until("the user's spending", lambda: "dask.org/user,ada_40example.org," in run(*by_user).stdout, every=2)


def test_limits_hold_across_a_users_clusters_which_no_other_key_opens(space, site, operator):
    site.serve(
        "c.KubeClusterConfig.user_max_cores = 6\nc.KubeClusterConfig.worker_extra_pod_config = " + repr(specs.NOWHERE)
    )
    ada = site.user("ada")
    first, second = ada.submit(), ada.submit(config={"idle_timeout": 3600.5})
    for name in (first, second):
        wait_until_running(ada, name)
    assert space.get("daskclusters", short(second))["spec"]["idleTimeout"] == 3601
    with pytest.raises(OSError):  # noqa: PT011
        Client(f"tls://{space.scheduler_ip(short(first))}:8786", security=ada.get_cluster(second).security, timeout=1)

    ada.scale_cluster(first, 3)
    with pytest.warns(
        GatewayWarning, match="4 workers would exceed your limit of 6 cores: .* grow to 4 cores.* Using 1"
    ):
        ada.scale_cluster(second, 4)
    assert (bounds(space, first), bounds(space, second)) == ((3, 3), (1, 1))
    with pytest.raises(ValueError, match="A new cluster would exceed your limit of 6 cores"):
        ada.submit()

    ada.stop_cluster(first)
    with warnings.catch_warnings():
        warnings.simplefilter("error", GatewayWarning)
        ada.adapt_cluster(second)
    assert bounds(space, second) == (0, 5)
    assert [each.name for each in ada.list_clusters(status="stopped")] == [first]
    with pytest.raises(GatewayClusterError, match="already stopped"):
        ada.connect(first)

    forgotten = ada.submit(config={"idle_timeout": 0.5, "user_max_cores": None})
    until("the idle cluster to stop", lambda: ada.get_cluster(forgotten).status.name == "STOPPED")

    bo = site.user("bo")
    with ThreadPoolExecutor(5) as threads:
        attempts = [threads.submit(bo.submit, config=NO_NODE | {"user_max_clusters": 2}) for _ in range(5)]
    refusals = [str(attempt.exception()) for attempt in attempts if attempt.exception()]
    assert [refusal.partition(".")[0] for refusal in refusals] == ["You have 2 clusters, and your limit is 2"] * 3


def test_a_cluster_that_cannot_start_says_why_and_one_that_waits_for_a_node_waits(space, site, operator):
    site.serve("c.KubeBackend.problem_timeout = 8")
    operator.wait_until_ready()
    ada = site.user("ada")
    quota = {"hard": {"pods": "0"}, "scopes": ["CrossNamespacePodAffinity"]}
    space.post("resourcequotas", {"metadata": {"name": "none"}, "spec": quota})
    until("the quota to count", lambda: space.status("resourcequotas", "none"))
    term = {"weight": 1, "podAffinityTerm": {"topologyKey": "zone", "namespaces": ["default"]}}
    under_quota = {"affinity": {"podAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [term]}}}
    waiting = ada.submit(config={"scheduler_extra_pod_config": space.on_scarce_node})
    failing = {
        "ImagePullBackOff: .*registry.invalid": ada.submit(config={"image": specs.MISSING_IMAGE}),
        "CrashLoopBackOff: .*exit code 1": ada.submit(config={"scheduler_cmd": ["false"]}),
        "QuotaExceeded: .*exceeded quota: none": ada.submit(config={"scheduler_extra_pod_config": under_quota}),
    }
    for cause, name in failing.items():
        with pytest.raises(GatewayClusterError, match=f"{name} failed to start: {cause}"):
            ada.connect(name)
        with pytest.raises(Exception, match="403"):
            site.user("bo").connect(name)
    assert {each.name for each in ada.list_clusters(status="failed")} == set(failing.values())
    until("only the waiting cluster", lambda: space.names("daskclusters") == {short(waiting)})
    space.provide_node()
    wait_until_running(ada, waiting)


def test_with_no_operator_or_bad_settings_the_user_is_told_and_a_restart_completes_a_cluster(space, site):
    site.serve("c.KubeBackend.common_labels = {'site': 'hub'}\nc.KubeBackend.label_selector = 'site=hub'")
    ada = site.user("ada")
    bad_fields = {
        "unknown field `worker`": {"worker": {}},
        "maxMemory: 'lots'": {"cluster": {"worker": {"maxMemory": "lots"}}},
        "optimizeFor: 'Haste' is unknown": {"autoscaler": {"optimizeFor": "Haste"}},
        'unknown field "spec.optimiseFor"': {"autoscaler": {"optimiseFor": "Speed"}},
    }
    for cause, fields in bad_fields.items():
        with pytest.raises(ValueError, match=cause):
            ada.submit(config={"dask_autoscaler": fields})
    assert (ada.list_clusters(), space.list("daskclusters")) == ([], [])

    name = ada.submit(config={"dask_autoscaler": {"groups": {"on-demand": {"worker": {"preemptible": False}}}}})
    assert space.names("daskclusters", "site=hub") == {short(name)}
    fallback = space.get("daskautoscalers", f"{short(name)}-on-demand")["spec"]
    assert (
        fallback["priority"],
        space.get("daskworkergroups", fallback["workerGroup"])["spec"]["worker"]["preemptible"],
    ) == (-1, False)
    # As if the server had been killed just after it created the DaskCluster.
    site.stop()
    secret, route = f"dask-credentials-{short(name)}", f"{site.routes_path('ingressroutetcps')}/dask-{short(name)}"
    space.delete("secrets", secret)
    space.call("DELETE", route)
    site.serve()
    assert [each.name for each in ada.list_clusters()] == [name]
    assert (
        space.get("secrets", secret)["metadata"]["ownerReferences"]
        == space.call("GET", route)["metadata"]["ownerReferences"]
    )

    site.serve("c.KubeBackend.problem_timeout = 0.5")
    with pytest.raises(
        GatewayClusterError, match=f"no dask-autoscaler operator has reconciled it: .* watches {space.name}"
    ):
        ada.connect(name)
    until("nothing to be left", lambda: not leftovers(space, site))
