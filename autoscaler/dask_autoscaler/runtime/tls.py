"""TLS contexts for clients, from PEM text. No key is ever written to a file."""

import os
import ssl
from collections.abc import Iterator
from contextlib import contextmanager


def client_context(authority: bytes, certificate: bytes, key: bytes) -> ssl.SSLContext:
    """For a scheduler. Raises `OSError` or `ValueError` where the text is not what it should be."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False  # as in Dask: the authority vouches for the peer, whose address is arbitrary
    context.load_verify_locations(cadata=authority.decode())
    load_identity(context, certificate, key or certificate)
    return context


def load_identity(context: ssl.SSLContext, certificate: bytes, key: bytes) -> None:
    with _as_path(certificate) as certificate_path, _as_path(key) as key_path:
        try:
            context.load_cert_chain(certificate_path, key_path, password=b"")
        except OSError as error:  # after reading a pipe, OpenSSL's own reason is lost
            raise ValueError("the certificate and the key are not a pair in PEM, or the key has a password") from error


@contextmanager
def _as_path(content: bytes) -> Iterator[str]:
    """The ssl module reads only from paths, and a pipe has one."""
    reading, writing = os.pipe()
    with open(reading, "rb"):
        with open(writing, "wb", buffering=0) as pipe:
            os.set_blocking(writing, False)
            if pipe.write(content) != len(content):
                raise ValueError(f"{len(content)} bytes are too many for a certificate or a key")
        yield f"/dev/fd/{reading}"
