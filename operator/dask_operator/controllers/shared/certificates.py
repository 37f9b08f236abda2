"""The client certificate with which the operator connects to a TLS scheduler."""

import ssl

from dask_autoscaler.kube.api import Api, ApiError
from dask_autoscaler.kube.resources import SECRETS
from dask_autoscaler.model.objects import Key
from dask_autoscaler.runtime.tls import client_context

_KEYS = ("ca.crt", "tls.crt", "tls.key")


class NoCertificate(Exception):
    """The message says what is wrong with the Secret, and the fix."""


async def read_client_certificate(api: Api, key: Key) -> ssl.SSLContext:
    try:
        secret = await api.get(SECRETS, key)
    except ApiError as error:
        detail = "add it to the chart's rbac.tlsSecretNames" if error.status == 403 else str(error)
        raise NoCertificate(f"the operator cannot read Secret {key.name}: {detail}") from error
    if secret is None or not secret.data.keys() >= set(_KEYS):
        raise NoCertificate(f"Secret {key.name} must exist and have the keys {', '.join(_KEYS)}")
    try:
        return client_context(*(secret.data[name] for name in _KEYS))
    except (OSError, ValueError) as error:
        raise NoCertificate(f"Secret {key.name} does not hold a usable certificate: {error}") from error
