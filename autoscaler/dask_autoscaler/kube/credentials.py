"""Where the API server is and who we are to it, from a kubeconfig or the pod's service account."""

import ssl
from dataclasses import dataclass
from pathlib import Path

import anyio
import httpx
import kr8s.asyncio

from dask_autoscaler.runtime.errors import SetupError

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")


@dataclass(frozen=True)
class Credentials:
    """One reading of them. It never changes: `Login.read` gives the next."""

    server: str
    namespace: str
    token: str | None
    tls: ssl.SSLContext
    tls_server_name: str | None
    proxy: str | None
    in_pod: bool

    def request_extensions(self) -> dict[str, str]:
        return {"sni_hostname": self.tls_server_name} if self.tls_server_name else {}

    def open_client(self) -> httpx.AsyncClient:
        """A client of one connection: httpx's pool costs more CPU with each connection that it holds."""
        return httpx.AsyncClient(
            base_url=self.server,
            headers={"User-Agent": "dask-autoscaler"}
            | ({"Authorization": f"Bearer {self.token.strip()}"} if self.token else {}),
            verify=self.tls,
            proxy=self.proxy,
            trust_env=not self.in_pod,
            limits=httpx.Limits(max_connections=1, keepalive_expiry=60),
            timeout=None,
        )


class Login:
    """Reads the credentials afresh on each call, because tokens and certificates rotate."""

    def __init__(self, kubeconfig: Path | None = None) -> None:
        # kr8s' factory would ask the server for its version, with no time limit.
        self._auth = kr8s.asyncio.Api(kubeconfig=kubeconfig and str(kubeconfig), bypass_factory=True).auth

    async def read(self) -> Credentials:
        auth = self._auth
        try:
            with anyio.fail_after(60):
                await auth.reauthenticate()
                tls = await auth.ssl_context()
        except Exception as error:  # kr8s passes on whatever its YAML parser or an exec plugin raised
            cause = " ".join(str(error).split()) or type(error).__name__
            raise SetupError(
                f"no usable Kubernetes credentials ({cause}): "
                "set KUBECONFIG to a kubeconfig file, or run in a pod with a service account"
            ) from error
        in_pod = not auth.active_context
        return Credentials(
            server=auth.server,
            namespace=(SERVICE_ACCOUNT / "namespace").read_text().strip() if in_pod else auth.namespace,
            token=auth.token,
            tls=tls if isinstance(tls, ssl.SSLContext) else ssl.create_default_context(),
            tls_server_name=auth.tls_server_name,
            proxy=auth.proxy,
            in_pod=in_pod,
        )
