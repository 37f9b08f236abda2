"""The client certificate with which the operator connects to a TLS scheduler."""

import ssl
import tempfile

from dask_autoscaler.kube.api import Api, ApiError
from dask_autoscaler.kube.objects import SECRETS, Key

_KEYS = ("ca.crt", "tls.crt", "tls.key")


class NoCertificate(Exception):
    pass


async def read_client_certificate(api: Api, key: Key) -> ssl.SSLContext:
    try:
        secret = await api.get(SECRETS, key)
    except ApiError as error:
        detail = "add it to the chart's rbac.tlsSecretNames" if error.status == 403 else str(error)
        raise NoCertificate(f"the operator cannot read Secret {key.name}: {detail}") from error
    if secret is None or not secret.data.keys() >= set(_KEYS):
        raise NoCertificate(f"Secret {key.name} must exist and have the keys {', '.join(_KEYS)}")
    try:
        return _client_context(*(secret.data[name] for name in _KEYS))
    except (OSError, ValueError) as error:
        raise NoCertificate(f"Secret {key.name} does not hold a usable certificate: {error}") from error


def _client_context(authority: bytes, certificate: bytes, key: bytes) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False  # as in Dask: the authority vouches for the peer, whose address is arbitrary
    context.load_verify_locations(cadata=authority.decode())
    with tempfile.NamedTemporaryFile() as chain:  # the ssl module reads keys only from files
        chain.write(certificate + b"\n" + key)
        chain.flush()
        context.load_cert_chain(chain.name, password=b"")
    return context
