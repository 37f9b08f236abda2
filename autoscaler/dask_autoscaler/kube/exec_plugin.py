"""Runs a kubeconfig's credential plugin."""

import base64
import os
import subprocess
import sys

import anyio
import msgspec

from dask_autoscaler.kube.kubeconfig import ClusterEntry, ExecEntry, pem
from dask_autoscaler.model.objects import Json, Model
from dask_autoscaler.runtime.errors import SetupError

# Long enough for a login in a browser.
TIMEOUT = 120.0


class Issued(Model, frozen=True):
    """An ExecCredential's status. When it expires, a 401 has the plugin run again."""

    token: str = ""
    client_certificate_data: str = ""
    client_key_data: str = ""


class _ExecCredential(Model, frozen=True):
    status: Issued


async def run_plugin(plugin: ExecEntry, cluster: ClusterEntry) -> Issued:
    what = f"the credential plugin {plugin.command}"
    interactive = plugin.interactive_mode != "Never" and sys.stdin is not None and sys.stdin.isatty()
    if plugin.interactive_mode == "Always" and not interactive:
        raise SetupError(f"{what} needs a terminal (interactiveMode: Always)")
    spec = {"interactive": interactive} | ({"cluster": _describe(cluster)} if plugin.provide_cluster_info else {})
    request = {"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": spec}
    env = os.environ | {each.get("name", ""): each.get("value", "") for each in plugin.env}
    env["KUBERNETES_EXEC_INFO"] = msgspec.json.encode(request).decode()
    stdin, stderr = (None, None) if interactive else (subprocess.DEVNULL, subprocess.PIPE)
    try:
        with anyio.fail_after(TIMEOUT):
            done = await anyio.run_process(
                [plugin.command, *plugin.args], stdin=stdin, stderr=stderr, env=env, check=False
            )
    except TimeoutError:
        raise SetupError(f"{what} did not end within {TIMEOUT:.0f}s") from None
    except OSError as error:
        raise SetupError(f"{what} cannot be run: {error.strerror}. {' '.join(plugin.install_hint.split())}") from None
    if done.returncode:
        said = " ".join((done.stderr or b"").decode(errors="replace").split())[-500:]
        raise SetupError(f"{what} failed with exit code {done.returncode}: {said}")
    try:
        issued = msgspec.json.decode(done.stdout, type=_ExecCredential).status
    except msgspec.DecodeError as error:
        raise SetupError(f"{what} did not print an ExecCredential: {error}") from None
    if not (issued.token or issued.client_key_data):
        raise SetupError(f"{what} printed neither a token nor a client certificate")
    return issued


def _describe(cluster: ClusterEntry) -> Json:
    own = (
        each.get("extension") for each in cluster.extensions if each.get("name") == "client.authentication.k8s.io/exec"
    )
    authority = pem(cluster.certificate_authority_data, cluster.certificate_authority)
    fields = {
        "server": cluster.server,
        "tls-server-name": cluster.tls_server_name,
        "insecure-skip-tls-verify": cluster.insecure_skip_tls_verify,
        "certificate-authority-data": base64.b64encode(authority).decode(),
        "proxy-url": cluster.proxy_url,
        "config": next(own, None),
    }
    return {name: value for name, value in fields.items() if value}
