"""The process around the operator and the sidecar: health endpoints, metrics, logs, and stopping on a signal."""

import json
import logging
import os
import signal
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, Protocol

import anyio
from anyio.abc import Listener, SocketAttribute, SocketStream
from anyio.streams.buffered import BufferedByteReceiveStream
from prometheus_client import generate_latest

from dask_autoscaler.runtime.metrics import WATCH_FAILURE
from dask_autoscaler.text import plain

logger = logging.getLogger(__name__)

DEFAULT_PORT = 8080
UNHEALTHY_AFTER = 60.0
_BAD_REQUEST = (anyio.BrokenResourceError, anyio.IncompleteRead, anyio.DelimiterNotFound, ValueError, OSError)


class SetupError(Exception):
    """The program cannot run as it was set up. The message is one line that names the cause and the fix."""


class Watched(Protocol):
    """A watch, or a cache that has some."""

    def seconds_failing(self) -> float: ...


class Health:
    """The state behind /readyz and /healthz."""

    def __init__(self) -> None:
        self.ready = False
        self.watches: Sequence[Watched] = ()

    def watch_failure(self) -> float:
        return max((watch.seconds_failing() for watch in self.watches), default=0)


async def run_service(listen: str | None, main: Callable[[Health], Coroutine[Any, Any, None]]) -> None:
    """Run `main` until SIGTERM or SIGINT, and serve /metrics, /healthz and /readyz meanwhile."""
    health = Health()
    WATCH_FAILURE.set_function(health.watch_failure)
    with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        async with await _listen(listen) as listener, anyio.create_task_group() as tasks:
            tasks.start_soon(listener.serve, lambda stream: _answer(stream, health))
            tasks.start_soon(main, health)
            await anext(signals)
            tasks.cancel_scope.cancel()


async def _listen(address: str | None) -> Listener[SocketStream]:
    in_pod = "KUBERNETES_SERVICE_HOST" in os.environ
    host, _, port = (address or f"{'' if in_pod else '127.0.0.1'}:{DEFAULT_PORT}").rpartition(":")
    if not (port.isdecimal() and int(port) < 65536):
        raise SetupError(f"--listen {address} is not an address: write it like :8080 or 127.0.0.1:8080")
    try:
        return await anyio.create_tcp_listener(local_host=host.strip("[]") or None, local_port=int(port))
    except OSError as error:
        if address:
            raise SetupError(f"cannot listen on {address} ({error}): choose another with --listen") from error
    listener = await anyio.create_tcp_listener(local_host=host or None)
    logger.warning("port %s is taken; serving metrics on %s", port, listener.extra(SocketAttribute.local_port))
    return listener


async def _answer(stream: SocketStream, health: Health) -> None:
    """Answer on the event loop, not in a thread as prometheus_client does, so that a stuck loop fails /healthz."""
    async with stream:
        with anyio.move_on_after(10), suppress(*_BAD_REQUEST):
            request = await BufferedByteReceiveStream(stream).receive_until(b"\r\n\r\n", 16384)
            _, target, _ = request.split(b" ", 2)
            status, body = _respond(target.partition(b"?")[0], health)
            headers = f"Content-Type: text/plain; version=0.0.4; charset=utf-8\r\nContent-Length: {len(body)}"
            await stream.send(f"HTTP/1.1 {status}\r\n{headers}\r\nConnection: close\r\n\r\n".encode() + body)


def _respond(path: bytes, health: Health) -> tuple[str, bytes]:
    if path == b"/metrics":
        return "200 OK", generate_latest()
    if path == b"/healthz" and health.watch_failure() > UNHEALTHY_AFTER:
        return "503 Service Unavailable", b"the watches on the API server keep failing\n"
    if path == b"/readyz" and not health.ready:
        return "503 Service Unavailable", b"starting\n"
    return ("200 OK", b"ok\n") if path in (b"/healthz", b"/readyz") else ("404 Not Found", b"not found\n")


LOG_FORMATS = ("text", "json")
LOG_LEVELS = ("debug", "info", "warning", "error")


class _Formatter(logging.Formatter):
    """Text or JSON. A message stays on one line whatever it quotes."""

    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        message = plain(record.getMessage(), 4000)
        trace = self.formatException(record.exc_info) if record.exc_info else ""
        if self._as_json:
            entry = {"time": time, "level": record.levelname.lower(), "logger": record.name, "message": message}
            return json.dumps(entry | ({"exception": trace} if trace else {}))
        return "\n    ".join([f"{time} {record.levelname:7} {message}", *map(plain, trace.splitlines())])


def configure_logging(log_format: str, level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(as_json=log_format == "json"))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    for package in ("dask_autoscaler", "dask_operator"):
        logging.getLogger(package).setLevel(level.upper())
