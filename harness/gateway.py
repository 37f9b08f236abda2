"""Dask Gateway's real server and Traefik, for one namespace of the sandbox. The backend is ours, or Gateway's own."""

import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
from dask_gateway import BasicAuth, Gateway

from dask_autoscaler.kube.objects import Json
from dask_sandbox.binaries import ensure_packages
from dask_sandbox.network import pod_environment
from dask_sandbox.processes import free_port, running
from harness.space import Refused, Space
from harness.specs import IMAGE, LOW_IDLE_CPU
from harness.waiting import until

OUR_BACKEND = "dask_operator.gateway.Backend"
OWN_BACKEND = "dask_gateway_server.backends.kubernetes.KubeBackend"
SERVER = Path(sys.executable).with_name("dask-gateway-server")
_TRAEFIK_KINDS = (
    *("IngressRoute", "IngressRouteTCP", "IngressRouteUDP", "Middleware", "MiddlewareTCP", "TraefikService"),
    *("ServersTransport", "ServersTransportTCP", "TLSOption", "TLSStore"),
)
_SCHEDULERS = "app.kubernetes.io/component=dask-scheduler"
WORKERS = "app.kubernetes.io/component=dask-worker"


class GatewaySite:
    """Its name, as Gateway's `instance`, is the namespace's. All that it starts ends with the namespace."""

    def __init__(self, space: Space, directory: Path) -> None:
        self._space, self._directory = space, directory
        self._api, self._proxy = f"127.0.0.1:{free_port()}", f"127.0.0.1:{free_port()}"
        self._servers = space.enter_context(ExitStack())
        self._clients = space.enter_context(ExitStack())
        for kind in _TRAEFIK_KINDS:
            _define(space, "traefik.io", kind)

    def serve(self, config: str = "", backend: str = OUR_BACKEND, kubeconfig: Path | None = None) -> None:
        """`config` is Python, as in the chart's `extraConfig`. This ends the server that ran before."""
        self.stop()
        space, file = self._space, self._directory / "dask_gateway_config.py"
        file.write_text("".join(f"c.{key} = {value!r}\n" for key, value in self._settings(backend).items()) + config)
        # Gateway's own backend calls each scheduler by its Service's name.
        env = pod_environment(space.sandbox.directory, f"{space.sandbox.network}.255.2", space.name)
        env["KUBECONFIG"] = str(kubeconfig or space.sandbox.kubeconfig)
        log = self._directory / "gateway.log"
        if backend == OWN_BACKEND:
            _define(space, "gateway.dask.org", "DaskCluster", subresources={"status": {}})
            self._servers.enter_context(running([SERVER, "kube-controller", "-f", file], log, env))
        server = self._servers.enter_context(running([SERVER, "-f", file], log, env))
        until("Gateway's server", lambda: server.poll() is not None or _answers(f"http://{self._api}/api/health"))
        assert server.poll() is None, log.read_text()

    def stop(self) -> None:
        """With SIGKILL."""
        self._servers.close()

    def start_traefik(self) -> None:
        space = self._space
        labels = {"gateway.dask.org/instance": space.name}
        middleware = {"apiVersion": "traefik.io/v1alpha1", "kind": "Middleware"}
        prefix = {
            "metadata": {"name": f"clusters-prefix-{space.name}", "labels": labels},
            "spec": {"stripPrefixRegex": {"regex": ["/clusters/[a-zA-Z0-9.-]+"]}},
        }
        space.call("POST", self.routes_path("middlewares"), middleware | prefix)
        command: Sequence[str | Path] = (
            ensure_packages("traefik-3.7", ["traefik=3.7"]) / "traefik",
            "--global.checknewversion=false",
            f"--entrypoints.web.address={self._proxy}",
            f"--providers.kubernetescrd.namespaces={space.name}",
            f"--providers.kubernetescrd.labelselector=gateway.dask.org/instance={space.name}",
        )
        space.enter_context(
            running(command, self._directory / "traefik.log", {"KUBECONFIG": str(space.sandbox.kubeconfig)})
        )
        space.enter_context(_EndpointsController(space))

    def routes_path(self, plural: str) -> str:
        return f"/apis/traefik.io/v1alpha1/namespaces/{self._space.name}/{plural}"

    def user(self, name: str) -> Gateway:
        """Gateway's own client."""
        addresses = {"proxy_address": f"gateway://{self._proxy}", "public_address": f"http://{self._proxy}"}
        return self._clients.enter_context(Gateway(f"http://{self._api}", auth=BasicAuth(name), **addresses))

    def client_environment(self) -> dict[str, str]:
        """What a hub sets, so that `Gateway()` needs no argument."""
        return {
            "DASK_GATEWAY__ADDRESS": f"http://{self._api}",
            "DASK_GATEWAY__PROXY_ADDRESS": f"gateway://{self._proxy}",
        }

    def _settings(self, backend: str) -> Mapping[str, object]:
        """Those that Gateway's chart makes, and small pods."""
        name = self._space.name
        return {
            "DaskGateway.address": self._api,
            "DaskGateway.backend_class": backend,
            **{f"{part}.api_url": f"http://{self._api}/api" for part in ("KubeBackend", "KubeController")},
            **{f"{part}.gateway_instance": name for part in ("KubeBackend", "KubeController")},
            "KubeController.address": f"127.0.0.1:{free_port()}",
            "KubeController.proxy_tcp_entrypoint": "web",
            "KubeController.proxy_web_middlewares": [{"name": f"clusters-prefix-{name}", "namespace": name}],
            "KubeClusterConfig.namespace": name,
            "KubeClusterConfig.image": IMAGE,
            "KubeClusterConfig.environment": LOW_IDLE_CPU,
            "KubeClusterConfig.worker_memory": "1G",
            "KubeClusterConfig.scheduler_memory": "1G",
        }


class _EndpointsController(threading.Thread):
    """Kubernetes' own cannot run in the sandbox, since the API server refuses a loopback address as an endpoint.

    It takes one as a domain name, though, and so does Traefik.
    """

    def __init__(self, space: Space) -> None:
        super().__init__(daemon=True)
        self._space, self._closed = space, threading.Event()
        self._published: set[str] = set()

    def __enter__(self) -> None:
        self.start()

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self.join()

    def run(self) -> None:
        while not self._closed.wait(0.5):
            for service in self._space.list("services", _SCHEDULERS):
                if service["metadata"]["name"] not in self._published:
                    self._publish(service)

    def _publish(self, service: Json) -> None:
        space, name, labels = self._space, service["metadata"]["name"], service["metadata"]["labels"]
        pods = space.list("pods", ",".join(f"{key}={value}" for key, value in service["spec"]["selector"].items()))
        if not (pods and pods[0]["status"].get("podIP")):
            return
        ports = [{"name": port["name"], "port": port["port"]} for port in service["spec"]["ports"]]
        endpoints = {
            "metadata": {"name": name, "labels": {"kubernetes.io/service-name": name}},
            "addressType": "FQDN",
            "endpoints": [{"addresses": [pods[0]["status"]["podIP"]], "conditions": {"ready": True}}],
            "ports": ports,
        }
        space.call("POST", f"/apis/discovery.k8s.io/v1/namespaces/{space.name}/endpointslices", endpoints)
        if "dask.org/cluster-name" not in labels:  # Gateway's controller waits for these, and connects to none
            subsets = [{"addresses": [{"ip": "192.0.2.1"}], "ports": ports}]
            space.post("endpoints", {"metadata": {"name": name, "labels": labels}, "subsets": subsets})
        self._published.add(name)


def _define(space: Space, group: str, kind: str, **more: object) -> None:
    """A CRD with no schema. Another test may have made it already."""
    plural, schema = f"{kind.lower()}s", {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    version = {"name": "v1alpha1", "served": True, "storage": True, "schema": {"openAPIV3Schema": schema}, **more}
    spec = {"group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural}, "versions": [version]}
    path = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
    with suppress(Refused):
        space.call("POST", path, {"metadata": {"name": f"{plural}.{group}"}, "spec": spec})
    until(f"the CRD of {kind}", lambda: "Established" in str(space.call("GET", f"{path}/{plural}.{group}")), every=0.05)


def _answers(url: str) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(url, trust_env=False).is_success
    return False
