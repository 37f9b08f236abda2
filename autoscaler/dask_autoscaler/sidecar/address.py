"""From `--scheduler` and Dask's own TLS settings to an endpoint."""

import ssl
from urllib.parse import urlsplit

from dask_autoscaler.errors import SetupError
from dask_autoscaler.scheduler.endpoint import Endpoint

DEFAULT_PORT = 8786


def endpoint_at(address: str) -> Endpoint:
    try:
        url = urlsplit(address if "://" in address else f"tcp://{address}")
        host, port = url.hostname, url.port or DEFAULT_PORT
        if url.scheme not in ("tcp", "tls") or not host or not host.encode("idna"):
            raise ValueError
    except ValueError:
        raise SetupError(f"--scheduler {address!r} is not an address: write it like tcp://localhost:8786") from None
    return Endpoint(host, port, tls=_dask_client_context() if url.scheme == "tls" else None)


def _dask_client_context() -> ssl.SSLContext:
    from distributed.security import Security  # imported only for TLS, since it takes 20 MB

    mend = "set DASK_DISTRIBUTED__COMM__TLS__CA_FILE, ..._TLS__CLIENT__CERT and ..._TLS__CLIENT__KEY"
    try:
        context: ssl.SSLContext | None = Security().get_connection_args("client")["ssl_context"]
    except (OSError, ValueError) as error:
        raise SetupError(f"Dask's TLS settings are unusable ({error}): {mend}") from error
    if context is None:
        raise SetupError(f"a tls:// scheduler needs a client certificate: {mend}")
    return context
