"""All our use of kr8s: loading one context's credentials, and forwarding a port.

Import this module only where it is needed. kr8s takes 12 MB, which a process in a pod has no use for.

It rests on private parts of kr8s, so `pyproject.toml` allows one minor version. The public `kr8s.asyncio.api()` would
send a request at once, with no time limit, and before an intermediate CA could be trusted.
"""

import asyncio
import base64
import json
import logging
import os
import shutil
import ssl
import sys
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, suppress
from pathlib import Path

import anyio
import msgspec
from httpx_ws import AsyncWebSocketSession
from kr8s._auth import KubeAuth
from kr8s.asyncio.objects import Pod
from kr8s.asyncio.portforward import PortForward
from msgspec.structs import replace

from dask_autoscaler.kube.kubeconfig import ClusterEntry, EnvEntry, ExecEntry, UserEntry
from dask_autoscaler.kube.objects import Json, Key

logger = logging.getLogger(__name__)

# Long enough for a login in a browser.
PLUGIN_TIMEOUT = 120.0

Websocket = AbstractAsyncContextManager[AsyncWebSocketSession]


async def load_credentials(cluster: ClusterEntry, user: UserEntry) -> tuple[str, ssl.SSLContext]:
    """The bearer token, if any, and the TLS context. Credentials that cannot work raise `OSError` or `ValueError`."""
    user = _user_for_kr8s(user, cluster)
    named_files = {cluster.certificate_authority, user.client_certificate, user.client_key} - {""}
    for file in named_files:
        await anyio.Path(file).stat()  # kr8s would fail on a missing file without naming it
    auth = KubeAuth(kubeconfig=_kubeconfig_of(cluster, user))  # type: ignore[arg-type]
    try:
        await (_run_plugin(auth) if user.exec else auth.reauthenticate())
        return auth.token or "", await _tls_context(auth, cluster)
    finally:
        # kr8s writes each `-data` field to a temporary file, the private key included, and never deletes it.
        loaded = {str(file) for file in (auth.server_ca_file, auth.client_cert_file, auth.client_key_file) if file}
        for file in loaded - named_files:
            os.unlink(file)


async def _run_plugin(auth: KubeAuth) -> None:
    try:
        with anyio.fail_after(PLUGIN_TIMEOUT), suppress(json.JSONDecodeError, KeyError, TypeError):
            await auth.reauthenticate()
    except TimeoutError:
        raise ValueError(f"the credential plugin did not end within {PLUGIN_TIMEOUT:.0f}s") from None
    except RuntimeError as error:
        raise ValueError(f"the credential plugin failed: {error}") from None
    has_token = isinstance(auth.token, str) and auth.token
    if not has_token and not auth.client_key_file:
        raise ValueError("the credential plugin did not print an ExecCredential with a token or a client certificate")


async def _tls_context(auth: KubeAuth, cluster: ClusterEntry) -> ssl.SSLContext:
    auth.client_key_file = auth.client_key_file or auth.client_cert_file  # one file may hold both
    try:
        loaded: ssl.SSLContext | bool = await auth.ssl_context()  # type: ignore[no-untyped-call]
    except ssl.SSLError as error:
        raise ValueError(f"a certificate is not PEM, or the certificate and key are not a pair: {error}") from None
    tls = loaded if isinstance(loaded, ssl.SSLContext) else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if not auth.server_ca_file and not cluster.insecure_skip_tls_verify:
        tls.load_default_certs()
    return tls


def _user_for_kr8s(user: UserEntry, cluster: ClusterEntry) -> UserEntry:
    """kr8s ignores `tokenFile`, and would run a plugin even for a user who has a token or a certificate."""
    if user.auth_provider and user.auth_provider.get("name") != "oidc":
        raise ValueError(f"the auth-provider {user.auth_provider.get('name')!r} has been replaced by an exec plugin")
    token = Path(user.token_file).read_text(encoding="utf-8-sig") if user.token_file else user.token
    token = token or str(user.auth_provider.get("config", {}).get("id-token", ""))
    has_identity = token or user.client_certificate or user.client_certificate_data
    plugin = _prepared_plugin(user.exec, cluster) if user.exec and not has_identity else None
    return replace(user, token=token, auth_provider={}, exec=plugin)


def _prepared_plugin(plugin: ExecEntry, cluster: ClusterEntry) -> ExecEntry:
    """Adds what kubectl gives a plugin and kr8s does not: `KUBERNETES_EXEC_INFO`, and the terminal to prompt on."""
    if not shutil.which(plugin.command):
        raise ValueError(f"the credential plugin {plugin.command} is not installed. {plugin.install_hint}")
    interactive = plugin.interactive_mode != "Never" and sys.stdin is not None and sys.stdin.isatty()
    if plugin.interactive_mode == "Always" and not interactive:
        raise ValueError(f"the credential plugin {plugin.command} needs a terminal (interactiveMode: Always)")
    spec = {"interactive": interactive} | ({"cluster": _cluster_info(cluster)} if plugin.provide_cluster_info else {})
    info = msgspec.json.encode({"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": spec})
    plugin = replace(plugin, env=(*plugin.env, EnvEntry("KUBERNETES_EXEC_INFO", info.decode())))
    if not interactive:
        return plugin
    # kr8s captures stderr, where a plugin prints its login prompt. The shell points stderr at stdin, the terminal.
    return replace(plugin, command="sh", args=("-c", 'exec "$0" "$@" 2>&0', plugin.command, *plugin.args))


def _cluster_info(cluster: ClusterEntry) -> Json:
    info: Json = msgspec.to_builtins(cluster)
    if authority := info.pop("certificate-authority", None):
        info.setdefault("certificate-authority-data", base64.b64encode(Path(authority).read_bytes()).decode())
    for extension in info.pop("extensions", ()):
        if extension.get("name") == "client.authentication.k8s.io/exec":
            info["config"] = extension.get("extension")
    return info


def _kubeconfig_of(cluster: ClusterEntry, user: UserEntry) -> Json:
    entries = {"cluster": cluster, "user": user, "context": {"cluster": "chosen", "user": "chosen"}}
    lists = {f"{kind}s": [{"name": "chosen", kind: msgspec.to_builtins(entry)}] for kind, entry in entries.items()}
    return {"current-context": "chosen", **lists}


class PodPortForward(PortForward):
    """kr8s' port-forward, over websockets that the caller opens, one for each connection.

    kr8s' own websockets would lack impersonation, and it retries one that is refused for ever, without a pause.
    """

    def __init__(self, pod: Key, port: int, local_port: int, open_websocket: Callable[[], Websocket]) -> None:
        super().__init__(Pod(pod.name, pod.namespace), port, local_port)
        self._pod_key, self._open_websocket = pod, open_websocket

    def _connect_websocket(self) -> Websocket:  # type: ignore[override]
        return self._open_websocket()

    async def _sync_sockets(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            await super()._sync_sockets(reader, writer)
        except Exception as error:  # the client sees its connection close, and reports that
            logger.debug("the port-forward to %s ended: %r", self._pod_key, error)
