"""Starts and stops the sandbox."""

import json
import random
import secrets
import socket
import ssl
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx

from dask_autoscaler.runtime.service import SetupError
from dask_operator.resources.crds import DEFINITIONS, Definition
from dask_sandbox.binaries import ensure_kubernetes
from dask_sandbox.credentials import write_key, write_serving_certificate
from dask_sandbox.processes import Daemon, free_port, running

Flags = Mapping[str, object]

# A socket file in the sandbox's private directory: etcd has no authentication of its own.
_ETCD = "unix://etcd:1"
_KUBELET = (sys.executable, "-m", "dask_sandbox.kubelet")
_NETWORK_LOCK_PORT = 47_999
_CRDS_PATH = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
_CONTROLLERS_OFF = (
    # Nothing here renews the node's lease, and its pods must not be evicted for that.
    "node-lifecycle",
    "taint-eviction",
    # The API server refuses loopback addresses as endpoints, so these would only fail and retry.
    "endpoints",
    "endpointslice",
)
# The programs run in the sandbox's directory, so relative paths start there.
_ETCD_FLAGS = {
    "listen-client-urls": _ETCD,
    "advertise-client-urls": _ETCD,
    "listen-peer-urls": "unix://etcd:2",
    "data-dir": "etcd",
    "unsafe-no-fsync": "true",
}
_API_SERVER_FLAGS = {
    "etcd-servers": _ETCD,
    "bind-address": "127.0.0.1",
    "advertise-address": "127.0.0.1",
    "endpoint-reconciler-type": "none",
    "tls-cert-file": "apiserver.crt",
    "tls-private-key-file": "apiserver.key",
    "token-auth-file": "tokens.csv",
    "authorization-mode": "RBAC",
    "enable-admission-plugins": "OwnerReferencesPermissionEnforcement",
    "service-cluster-ip-range": "10.96.0.0/16",
    "service-account-issuer": "sandbox",
    "service-account-key-file": "accounts.key",
    "service-account-signing-key-file": "accounts.key",
}
_CONTROLLER_FLAGS = {
    "leader-elect": "false",
    "secure-port": 0,
    "controllers": ",".join(["*", *(f"-{name}-controller" for name in _CONTROLLERS_OFF)]),
    # The default rate would make 400 Deployments take two minutes.
    "kube-api-qps": 1000,
    "kube-api-burst": 2000,
}


class Sandbox:
    """An administrator's access to a running sandbox. This can be pickled, for other processes to use."""

    def __init__(self, directory: Path, network: str, server: str, token: str) -> None:
        self.directory, self.network, self.server, self.token = directory, network, server, token
        self.binaries = ensure_kubernetes()
        self.authority = directory / "apiserver.crt"
        self.kubeconfig = directory / "admin.kubeconfig"

    def write_kubeconfig(self, path: Path, token: str, namespace: str = "default", server: str = "") -> Path:
        cluster = {"server": server or self.server, "certificate-authority": str(self.authority)}
        context = {"cluster": "sandbox", "user": "sandbox", "namespace": namespace}
        parts = {"cluster": cluster, "user": {"token": token}, "context": context}
        config = {f"{kind}s": [{"name": "sandbox", kind: part}] for kind, part in parts.items()}
        path.write_text(json.dumps({"apiVersion": "v1", "kind": "Config", "current-context": "sandbox"} | config))
        return path

    def client(self) -> httpx.Client:
        trust = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        trust.load_verify_locations(self.authority)
        headers = {"Authorization": f"Bearer {self.token}"}
        return httpx.Client(base_url=self.server, verify=trust, headers=headers, timeout=60, trust_env=False)

    def kubectl(self, *arguments: str, stdin: str = "") -> str:
        command = self._command("kubectl", {"kubeconfig": self.kubeconfig, "cache-dir": self.directory / "cache"})
        done = subprocess.run([*command, *arguments], input=stdin, capture_output=True, text=True, check=False)
        if done.returncode:
            raise SetupError(f"kubectl {arguments[0]} failed: {' '.join(done.stderr.split())}")
        return done.stdout

    def _command(self, program: str, flags: Flags) -> list[str]:
        return [str(self.binaries / program), *(f"--{name}={value}" for name, value in flags.items())]


class ControlPlane(Sandbox):
    """A sandbox in the process that runs its programs."""

    def __init__(self, directory: Path, network: str, api_server_flags: Flags, controller_flags: Flags) -> None:
        super().__init__(directory, network, f"https://127.0.0.1:{free_port()}", secrets.token_hex(16))
        address = {"secure-port": self.server.rpartition(":")[2]}
        self.etcd = self._daemon("etcd", _ETCD_FLAGS)
        self.api_server = self._daemon("kube-apiserver", {**_API_SERVER_FLAGS, **address, **api_server_flags})
        self.controllers = self._daemon(
            "kube-controller-manager", {**_CONTROLLER_FLAGS, "kubeconfig": self.kubeconfig, **controller_flags}
        )

    def start(self, stack: ExitStack, crds: bool, kubelet: Sequence[str]) -> None:
        self._write_secrets()
        stack.enter_context(self.etcd)
        stack.enter_context(self.api_server)
        self.wait_for_api_server()
        if crds:
            self._install_crds()  # before the controllers, or the garbage collector takes 30s to notice them
        stack.enter_context(self.controllers)
        node = [*kubelet, str(self.kubeconfig), self.network]
        stack.enter_context(running(node, self.directory / "kubelet.log", grace=5))

    def wait_for_api_server(self) -> None:
        self.api_server.wait_until_up("API server", self._is_ready)

    def wait_for_crds(self, definitions: Sequence[Definition] = DEFINITIONS) -> None:
        """Polls, because `kubectl wait` fails on a CRD that has no conditions yet."""
        paths = [each.resource.path() for each in definitions]
        with self.client() as client:
            self.api_server.wait_until_up("CRDs", lambda: all(client.get(path).is_success for path in paths))

    def _daemon(self, program: str, flags: Flags) -> Daemon:
        return Daemon(self._command(program, flags), self.directory / f"{program}.log")

    def _install_crds(self) -> None:
        with self.client() as client:
            for definition in DEFINITIONS:
                reply = client.post(_CRDS_PATH, json=definition.manifest())
                if not reply.is_success:
                    raise SetupError(f"the sandbox refused the CRD {definition.name}: {reply.json()['message']}")
        self.wait_for_crds()

    def _write_secrets(self) -> None:
        self.write_kubeconfig(self.kubeconfig, self.token)
        write_key(self.directory / "accounts.key")
        write_serving_certificate(self.authority, write_key(self.directory / "apiserver.key"))
        (self.directory / "tokens.csv").write_text(f"{self.token},admin,admin,system:masters\n")

    def _is_ready(self) -> bool:
        with suppress(OSError, httpx.HTTPError), self.client() as client:
            return client.get("/readyz").is_success
        return False


@contextmanager
def open_sandbox(
    *,
    crds: bool = True,
    kubelet: Sequence[str] = _KUBELET,
    api_server_flags: Flags | None = None,
    controller_flags: Flags | None = None,
) -> Iterator[ControlPlane]:
    """Start a control plane and a node, and remove all of it afterwards."""
    with ExitStack() as stack:
        directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="dask-sandbox-", ignore_cleanup_errors=True))
        sandbox = ControlPlane(Path(directory), _claim_network(stack), api_server_flags or {}, controller_flags or {})
        sandbox.start(stack, crds, kubelet)
        yield sandbox


def _claim_network(stack: ExitStack) -> str:
    """The first two octets of a loopback range for pods. Holding a port in it keeps other sandboxes out."""
    for octet in random.sample(range(16, 250), 200):
        with suppress(OSError):
            stack.enter_context(socket.create_server((f"127.{octet}.0.1", _NETWORK_LOCK_PORT)))
            return f"127.{octet}"
    raise SetupError("no loopback range is free for the sandbox's pods: stop other sandboxes")
