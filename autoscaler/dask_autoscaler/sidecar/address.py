"""Builds the scheduler's endpoint from `--scheduler` and Dask's own TLS settings."""

import ssl
from pathlib import Path
from urllib.parse import urlsplit

from dask_autoscaler.runtime.errors import SetupError
from dask_autoscaler.runtime.tls import client_context
from dask_autoscaler.scheduler.transport import Endpoint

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
    import dask.config  # imported late, and in place of `distributed.Security`, whose import takes 25 MB

    names = ("ca-file", "client.cert", "client.key", "ciphers")
    authority, certificate, key, ciphers = (dask.config.get(f"distributed.comm.tls.{name}", None) for name in names)
    fix = "set DASK_DISTRIBUTED__COMM__TLS__CA_FILE, ..._TLS__CLIENT__CERT and ..._TLS__CLIENT__KEY"
    if not (authority and certificate):
        raise SetupError(f"a tls:// scheduler needs a client certificate: {fix}")
    try:
        context = client_context(_pem(authority), _pem(certificate), _pem(key) if key else b"")
        if ciphers:
            context.set_ciphers(str(ciphers))
    except (OSError, ValueError) as error:
        raise SetupError(f"Dask's TLS settings are unusable ({error}): {fix}") from error
    return context


def _pem(setting: object) -> bytes:
    """Dask's TLS settings hold either the PEM text itself or the name of a file."""
    text = str(setting)
    return text.encode() if "\n" in text else Path(text).read_bytes()
