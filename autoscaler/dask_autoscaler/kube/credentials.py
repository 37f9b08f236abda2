"""Where the API server is and how to authenticate to it, from a kubeconfig or the pod's service account."""

import ipaddress
import os
import re
import ssl
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.request import getproxies, proxy_bypass

import httpx
from msgspec.structs import replace

from dask_autoscaler.kube.kubeconfig import ClusterEntry, KubeContext, Source, UserEntry, select
from dask_autoscaler.runtime.service import SetupError
from dask_autoscaler.runtime.tls import trust_intermediates

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")


@dataclass(frozen=True)
class Credentials:
    """The credentials as they were read at one moment. `Login.read` returns fresh ones."""

    server: str
    namespace: str
    headers: Sequence[tuple[str, str]] = field(repr=False)
    tls: ssl.SSLContext
    proxy: str | None
    in_pod: bool

    def transport(self, connections: int = 1) -> httpx.AsyncHTTPTransport:
        """httpx's connection pool. Requests go straight to it, because a client around it costs more CPU."""
        limits = httpx.Limits(max_connections=connections, keepalive_expiry=60)
        return httpx.AsyncHTTPTransport(verify=self.tls, proxy=self.proxy, limits=limits)


class Login:
    """Reads the credentials again on each call, because they rotate. The first call fixes the context and server."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._selection: KubeContext | None = None

    async def read(self) -> Credentials:
        if self._selection is None:
            self._selection = select(self._source) or _service_account()
        elif self._selection.context:
            self._selection = self._select_again(self._selection)
        try:
            return await _credentials_for(self._selection)
        except (OSError, ValueError, httpx.InvalidURL) as error:
            owner = f"context {self._selection.context!r}" if self._selection.context else "the service account"
            raise SetupError(f"the credentials of {owner} cannot be used: {' '.join(str(error).split())}") from error

    def _select_again(self, before: KubeContext) -> KubeContext:
        """Keeps `before` if the context is gone or names another server, whose secrets must not be sent to ours."""
        with suppress(SetupError):
            now = select(Source(self._source.path, before.context))
            if now and now.cluster.server == before.cluster.server:
                return replace(now, namespace=before.namespace)
        return before


def _service_account() -> KubeContext:
    """The pod's service account, as a context with no name."""
    host, port = os.environ.get("KUBERNETES_SERVICE_HOST"), os.environ.get("KUBERNETES_SERVICE_PORT", "443")
    if not (host and SERVICE_ACCOUNT.is_dir()):
        fix = "set KUBECONFIG to a kubeconfig file, or run in a pod with a service account"
        raise SetupError(f"there are no Kubernetes credentials: {fix}")
    server = f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"
    namespace = (SERVICE_ACCOUNT / "namespace").read_text().strip()
    return KubeContext("", namespace, ClusterEntry(server), UserEntry())


async def _credentials_for(selection: KubeContext) -> Credentials:
    cluster, user, in_pod = selection.cluster, selection.user, not selection.context
    server = (cluster.server if "://" in cluster.server else f"https://{cluster.server}").rstrip("/")
    if in_pod:
        token, tls, proxy = (SERVICE_ACCOUNT / "token").read_text(), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), None
        tls.load_verify_locations(SERVICE_ACCOUNT / "ca.crt")
    else:
        from dask_autoscaler.kube.kr8s_adapter import load_credentials

        token, tls = await load_credentials(cluster, user)
        proxy = cluster.proxy_url or _proxy_from_environment(httpx.URL(server))
    trust_intermediates(tls)
    if cluster.tls_server_name:
        _set_server_name(tls, cluster.tls_server_name)
    if cluster.proxy_url and not re.match("(https?|socks5h?)://", cluster.proxy_url):
        raise ValueError("proxy-url must begin with http://, https:// or socks5://")
    credentials = Credentials(server, selection.namespace, _headers(token.strip(), user), tls, proxy, in_pod)
    await credentials.transport().aclose()  # so that a malformed URL fails here, and not in each request
    return credentials


def _headers(token: str, user: UserEntry) -> list[tuple[str, str]]:
    if not re.fullmatch("[!-~]*", token):
        raise ValueError("the token has a space, a line break or a character that is not ASCII")
    headers = [
        ("User-Agent", "dask-autoscaler"),
        ("Authorization", token and f"Bearer {token}"),
        ("Impersonate-User", user.as_user),
        ("Impersonate-Uid", user.as_uid),
        *(("Impersonate-Group", group) for group in user.as_groups),
    ]
    return [(name, value) for name, value in headers if value]


def _set_server_name(tls: ssl.SSLContext, name: str) -> None:
    """Use `name` in every handshake. httpx has the `sni_hostname` option, but ignores it behind an HTTP proxy."""
    wrap_bio = tls.wrap_bio

    def wrap_with_name(incoming: ssl.MemoryBIO, outgoing: ssl.MemoryBIO, **_: Any) -> ssl.SSLObject:
        return wrap_bio(incoming, outgoing, server_hostname=name)

    tls.wrap_bio = wrap_with_name  # type: ignore[assignment, method-assign]


def _proxy_from_environment(server: httpx.URL) -> str | None:
    proxies = getproxies()
    proxy = proxies.get(server.scheme) or proxies.get("all")
    if not proxy or _bypasses_proxy(server, proxies.get("no", "")):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _bypasses_proxy(server: httpx.URL, no_proxy: str) -> bool:
    """urllib matches the names in NO_PROXY. kubectl also matches its CIDR ranges, and never proxies loopback."""
    for network in ("127.0.0.0/8", "::1", *no_proxy.split(",")):
        with suppress(ValueError):  # the host or the entry is a name
            if ipaddress.ip_address(server.host) in ipaddress.ip_network(network.strip(), strict=False):
                return True
    return server.host == "localhost" or bool(proxy_bypass(server.netloc.decode()) or proxy_bypass(server.host))
