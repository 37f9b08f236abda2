"""A TLS context for a scheduler's client, from PEM text."""

import os
import ssl
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager


def client_context(authority: bytes, certificate: bytes, key: bytes) -> ssl.SSLContext:
    """Raises `OSError` or `ValueError` where the text is not what it should be."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False  # as in Dask: the authority vouches for the peer, whose address is arbitrary
    context.load_verify_locations(cadata=authority.decode())
    with _as_file(certificate + b"\n" + key) as path:
        context.load_cert_chain(path, password=b"")
    return context


@contextmanager
def _as_file(content: bytes) -> Iterator[str]:
    """The ssl module reads keys only from files. In a pod there may be nowhere to write one, but there is memory."""
    in_memory = sys.platform == "linux"
    with open(os.memfd_create("key"), "wb") if in_memory else tempfile.NamedTemporaryFile() as file:
        file.write(content)
        file.flush()
        yield f"/proc/self/fd/{file.fileno()}" if in_memory else file.name
