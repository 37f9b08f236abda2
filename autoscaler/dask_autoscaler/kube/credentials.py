"""Where the API server is and who we are to it, from a kubeconfig or the pod's service account."""

import os
import re
import ssl
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlencode
from urllib.request import getproxies, proxy_bypass

import httpx
from msgspec.structs import replace

from dask_autoscaler.kube.exec_plugin import run_plugin
from dask_autoscaler.kube.kubeconfig import ClusterEntry, Selection, Source, UserEntry, pem, select
from dask_autoscaler.runtime.errors import SetupError
from dask_autoscaler.runtime.tls import load_identity

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")

Params = Mapping[str, str | int]


class Body(NamedTuple):
    """What a request sends."""

    content_type: str
    content: bytes


@dataclass(frozen=True)
class Credentials:
    """One reading of them. It never changes: `Login.read` gives the next."""

    server: str
    namespace: str
    headers: Sequence[tuple[str, str]] = field(repr=False)
    tls: ssl.SSLContext
    tls_server_name: str | None
    proxy: str | None
    in_pod: bool

    def request_extensions(self) -> dict[str, str]:
        return {"sni_hostname": self.tls_server_name} if self.tls_server_name else {}

    def open_connection(self) -> httpx.AsyncHTTPTransport:
        """One connection, and no client around it: a client's cookies and a pool's choices both cost CPU."""
        limits = httpx.Limits(max_connections=1, keepalive_expiry=60)
        return httpx.AsyncHTTPTransport(verify=self.tls, proxy=self.proxy, limits=limits)

    def request(self, method: str, path: str, params: Params | None = None, body: Body | None = None) -> httpx.Request:
        return httpx.Request(
            method,
            f"{self.server}{path}?{urlencode(params)}" if params else self.server + path,
            headers=[*self.headers, ("Content-Type", body.content_type)] if body else self.headers,
            content=body.content if body else None,
            extensions=self.request_extensions(),
        )


class Login:
    """Reads the credentials afresh on each call, as they rotate. The first call fixes the context and server."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._selection: Selection | None = None

    async def read(self) -> Credentials:
        selection = self._selection = self._reread(self._selection) if self._selection else self._first()
        try:
            return await _credentials_for(selection)
        except (OSError, ValueError, httpx.InvalidURL) as error:
            whose = f"of context {selection.context!r}" if selection.context else "of the service account"
            raise SetupError(f"the credentials {whose} cannot be used: {error}") from error

    def _first(self) -> Selection:
        if selection := select(self._source):
            return selection
        host, port = os.environ.get("KUBERNETES_SERVICE_HOST"), os.environ.get("KUBERNETES_SERVICE_PORT", "443")
        if not (host and SERVICE_ACCOUNT.is_dir()):
            fix = "set KUBECONFIG to a kubeconfig file, or run in a pod with a service account"
            raise SetupError(f"there are no Kubernetes credentials: {fix}")
        server = f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"
        cluster = ClusterEntry(server, certificate_authority=str(SERVICE_ACCOUNT / "ca.crt"))
        namespace = (SERVICE_ACCOUNT / "namespace").read_text().strip()
        return Selection("", namespace, cluster, UserEntry(token_file=str(SERVICE_ACCOUNT / "token")))

    def _reread(self, before: Selection) -> Selection:
        """If the context has gone, or leads elsewhere now, its user's secrets are not for our server."""
        with suppress(SetupError):
            now = select(Source(self._source.path, before.context)) if before.context else None
            if now and now.cluster.server == before.cluster.server:
                return replace(now, namespace=before.namespace)
        return before


async def _credentials_for(selection: Selection) -> Credentials:
    cluster, user = selection.cluster, selection.user
    token = _token_of(user)
    certificate, key = (
        pem(user.client_certificate_data, user.client_certificate),
        pem(user.client_key_data, user.client_key),
    )
    if user.exec and not token and not certificate:
        issued = await run_plugin(user.exec, cluster)
        token, certificate, key = issued.token, issued.client_certificate_data.encode(), issued.client_key_data.encode()
    if not re.fullmatch("[!-~]*", token := token.strip()):
        raise ValueError("the token has a space, a line break or a character that is not ASCII")
    if cluster.proxy_url and not re.match("(https?|socks5h?)://", cluster.proxy_url):
        raise ValueError("proxy-url must begin with http://, https:// or socks5://")
    headers = [
        ("User-Agent", "dask-autoscaler"),
        ("Authorization", token and f"Bearer {token}"),
        ("Impersonate-User", user.as_user),
        ("Impersonate-Uid", user.as_uid),
    ]
    headers += [("Impersonate-Group", group) for group in user.as_groups]
    server = (cluster.server if "://" in cluster.server else f"https://{cluster.server}").rstrip("/")
    credentials = Credentials(
        server=server,
        namespace=selection.namespace,
        headers=[(name, value) for name, value in headers if value],
        tls=_tls_context(cluster, certificate, key),
        tls_server_name=cluster.tls_server_name,
        proxy=cluster.proxy_url or (_proxy_from_environment(httpx.URL(server)) if selection.context else None),
        in_pod=not selection.context,
    )
    await credentials.open_connection().aclose()  # a URL that cannot be used is found now, and not by a request
    return credentials


def _proxy_from_environment(server: httpx.URL) -> str | None:
    proxies = getproxies()
    proxy = proxies.get(server.scheme) or proxies.get("all")
    if not proxy or proxy_bypass(server.netloc.decode()) or proxy_bypass(server.host):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _token_of(user: UserEntry) -> str:
    if user.username:
        raise ValueError("Kubernetes no longer takes a username and a password")
    if user.auth_provider and user.auth_provider.get("name") != "oidc":
        raise ValueError(f"the auth-provider {user.auth_provider.get('name')!r} has given way to an exec plugin")
    if user.token_file:
        return Path(user.token_file).read_text(encoding="utf-8-sig")
    return user.token or str(user.auth_provider.get("config", {}).get("id-token", ""))


def _tls_context(cluster: ClusterEntry, certificate: bytes, key: bytes) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if cluster.insecure_skip_tls_verify:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    elif authority := pem(cluster.certificate_authority_data, cluster.certificate_authority):
        context.load_verify_locations(cadata=authority.decode("ascii", errors="ignore"))
    else:
        context.load_default_certs()
    if certificate:
        load_identity(context, certificate, key or certificate)
    return context
