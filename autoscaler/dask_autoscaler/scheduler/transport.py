"""The two ways to reach a scheduler, RPC and HTTP, and the ways in which asking it can fail.

Dask's wire format is a total length, a count of frames, their lengths, and then the frames. Dask's own client
unpickles whatever it is sent. Here only the first frame, plain msgpack, is ever kept.
"""

import functools
import ssl
import struct
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import anyio
import httpx
import msgspec
from anyio.abc import ByteStream
from anyio.streams.buffered import BufferedByteReceiveStream
from anyio.streams.tls import TLSStream

from dask_autoscaler.scheduler.replies import (
    MOST_BYTES,
    HandlerStatus,
    HttpIdle,
    HttpTarget,
    HttpWorkers,
    Identity,
    Retired,
)
from dask_autoscaler.scheduler.snapshot import Worker
from dask_autoscaler.text import plain


class SchedulerError(Exception):
    """Any failure to get an answer. `kind` is its label in the metrics, and its message is one plain line."""

    kind = "unreachable"

    def __init__(self, message: str) -> None:
        super().__init__(plain(message, 400))


class NotListening(SchedulerError):
    """The port is closed."""

    kind = "not_listening"


class Slow(SchedulerError):
    """The scheduler accepted the connection, but did not reply in time."""

    kind = "slow"


class BadReply(SchedulerError):
    """The reply is too large, or not of the shape that was asked for."""

    kind = "bad_reply"


class Unsupported(SchedulerError):
    """The route is off, or the handler is blocked or failed."""

    kind = "unsupported"


@contextmanager
def decoding(what: str) -> Iterator[None]:
    try:
        yield
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError, OverflowError) as error:
        raise BadReply(f"unreadable reply to {what}: {error}") from error


def either_failed(rpc_error: SchedulerError, http_error: SchedulerError) -> SchedulerError:
    """One error for when both RPC and HTTP have failed. If either was only slow, the scheduler is there."""
    kind = Slow if isinstance(http_error, Slow) else type(rpc_error)
    return rpc_error if kind is NotListening else kind(f"{rpc_error}; {http_error}")


CONNECT_TIMEOUT = 3.0


@dataclass(frozen=True)
class Endpoint:
    """The ports come from a user's spec, so they may be out of range."""

    host: str
    rpc_port: int
    # With None, the scheduler is asked for its HTTP port and prefix. Only the sidecar trusts a scheduler that far.
    http_port: int | None = None
    http_prefix: str = ""
    tls: ssl.SSLContext | None = None

    def authority(self, port: int) -> str:
        if not 0 < port < 65536:
            raise Unsupported(f"{port} is not a port: correct the scheduler's ports")
        return f"[{self.host}]:{port}" if ":" in self.host else f"{self.host}:{port}"


MOST_FRAMES = 1024


def pack_message(message: object) -> bytes:
    frame = msgspec.msgpack.encode(message)
    return struct.pack("<QQQ", 16 + len(frame), 1, len(frame)) + frame


async def read_message(stream: BufferedByteReceiveStream) -> bytes:
    """The first frame of the next message. Sizes are checked before anything is allocated."""
    total, frames = struct.unpack("<QQ", await stream.receive_exactly(16))
    if not 1 <= frames <= MOST_FRAMES:
        raise BadReply("the reply is not in Dask's wire format")
    _check_size(total)
    first, *others = struct.unpack(f"<{frames}Q", await stream.receive_exactly(8 * frames))
    _check_size(first + sum(others))
    message = await stream.receive_exactly(first)
    if others:
        await stream.receive_exactly(sum(others))
    return message


def array_length(packed: msgspec.Raw) -> int:
    """The length of a msgpack array, without decoding what may be a million task keys."""
    header = memoryview(packed)[:5]
    if header[0] & 0xF0 == 0x90:
        return header[0] & 0x0F
    if header[0] in (0xDC, 0xDD):
        return int.from_bytes(header[1 : 3 if header[0] == 0xDC else 5], "big")
    raise BadReply("expected a list of tasks")


def _check_size(size: int) -> None:
    if size > MOST_BYTES:
        raise BadReply(f"a reply of {size} bytes is over the limit of {MOST_BYTES >> 20} MiB")


# The probe tells our calls from those of Dask's clients by this pickle protocol.
_HANDSHAKE = {"compression": None, "python": sys.version_info[:3], "pickle-protocol": 4}
_BROKEN = (OSError, anyio.BrokenResourceError, anyio.EndOfStream, anyio.IncompleteRead)


class Rpc:
    """Makes one call at a time, and connects again after any failure."""

    def __init__(self, endpoint: Endpoint, timeout: float) -> None:
        self._endpoint, self._timeout = endpoint, timeout
        self._stream: ByteStream | None = None
        self._replies: BufferedByteReceiveStream | None = None
        # Each call to a blocked handler puts a traceback in the user's scheduler log, so ask only once.
        self._blocked: dict[str, str] = {}

    @property
    def connected(self) -> bool:
        return self._stream is not None

    async def call(self, operation: str, shape: Any, longer_by: float = 0, /, **arguments: object) -> Any:
        """Run a handler and decode its reply as `shape`. `longer_by` extends the timeout, for a long poll."""
        if operation in self._blocked:
            raise Unsupported(self._blocked[operation])
        reply = await self._exchange({"op": operation, "reply": True, **arguments}, self._timeout + longer_by)
        with decoding(operation):
            with suppress(msgspec.ValidationError):
                self._raise_if_failed(operation, decoder_for(HandlerStatus).decode(reply))
            return decoder_for(shape).decode(reply)

    async def aclose(self) -> None:
        stream, self._stream, self._replies = self._stream, None, None
        self._blocked.clear()
        if stream:
            await anyio.aclose_forcefully(stream)

    def _raise_if_failed(self, operation: str, outcome: HandlerStatus) -> None:
        if outcome.status in ("error", "uncaught-error"):
            error = Unsupported(f"RPC {operation} failed: {outcome.exception_text[:300]}")
            if "disallowed" in outcome.exception_text:
                self._blocked[operation] = str(error)
            raise error

    async def _exchange(self, message: object, timeout: float) -> bytes:
        where = self._endpoint.authority(self._endpoint.rpc_port)
        try:
            stream = self._stream = self._stream or await self._connect(where)
            with anyio.move_on_after(timeout):
                if self._replies is None:
                    stream, self._replies = await self._greet(stream)
                    self._stream = stream
                await stream.send(pack_message(message))
                return await read_message(self._replies)
            raise Slow(f"RPC at {where} did not reply within {timeout:.0f}s")
        except BaseException as error:
            # Half a reply may still be on its way, so the connection is of no further use.
            await self.aclose()
            if isinstance(error, _BROKEN):
                if _was_refused(error.__cause__):
                    raise NotListening(f"nothing listens at {where}") from error
                cause = str(error.__cause__ or "") or str(error) or "the connection was closed"
                raise SchedulerError(f"RPC at {where}: {cause}") from error
            raise

    async def _connect(self, where: str) -> ByteStream:
        with anyio.move_on_after(CONNECT_TIMEOUT):
            return await anyio.connect_tcp(self._endpoint.host, self._endpoint.rpc_port)
        raise SchedulerError(f"RPC at {where}: connecting timed out")

    async def _greet(self, stream: ByteStream) -> tuple[ByteStream, BufferedByteReceiveStream]:
        if self._endpoint.tls:
            stream = await TLSStream.wrap(
                stream, server_side=False, ssl_context=self._endpoint.tls, standard_compatible=False
            )
        replies = BufferedByteReceiveStream(stream)
        await stream.send(pack_message(_HANDSHAKE))
        await read_message(replies)
        return stream, replies


def _was_refused(cause: BaseException | None) -> bool:
    """A name with several addresses, such as `localhost`, gives an error for each."""
    causes = cause.exceptions if isinstance(cause, BaseExceptionGroup) else [cause]
    return any(isinstance(each, ConnectionRefusedError) for each in causes)


@functools.cache
def decoder_for(shape: Any) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(shape)


class HttpApi:
    """Each call opens a connection of its own: HTTP serves retirements and fallbacks, not the usual poll."""

    def __init__(self, base_url: str, timeout: float) -> None:
        self._base_url, self._timeout = base_url, timeout

    async def require_api(self) -> None:
        """Raise unless the optional `distributed.http.scheduler.api` routes are on."""
        if await self._fetch("GET", "/api/v1", None, self._timeout) != b"API V1":
            raise BadReply(f"{self._base_url}/api/v1 is not Dask's HTTP API")

    async def workers(self) -> tuple[Worker, ...]:
        """`identity.json` fails whenever a task has just completed, and the fallback gives only names."""
        try:
            identity: Identity = await self._get("/json/identity.json", Identity)
        except Unsupported:
            named: HttpWorkers = await self._get("/api/v1/get_workers", HttpWorkers)
            return named.as_workers()
        return tuple(each.as_worker(address) for address, each in identity.workers.items())

    async def adaptive_target(self) -> int:
        target: HttpTarget = await self._get("/api/v1/adaptive_target", HttpTarget)
        return target.workers

    async def idle_since(self) -> float | None:
        idle: HttpIdle = await self._get("/api/v1/check_idle", HttpIdle)
        return idle.idle_since

    async def retire(self, choice: Sequence[str] | int, timeout: float) -> frozenset[str]:
        """Retire these addresses, or this many workers of the scheduler's choosing."""
        # Never send {"workers": null}, which retires every idle worker.
        body = {"n": choice} if isinstance(choice, int) else {"workers": list(choice)}
        reply = await self._fetch("POST", "/api/v1/retire_workers", body, timeout)
        with decoding("retire_workers"):
            return frozenset(msgspec.json.decode(reply, type=Retired))

    async def _get(self, path: str, shape: Any) -> Any:
        reply = await self._fetch("GET", path, None, self._timeout)
        with decoding(path):
            return msgspec.json.decode(reply, type=shape)

    async def _fetch(self, method: str, path: str, body: object, timeout: float) -> bytes:
        url = self._base_url + path
        try:
            with anyio.move_on_after(timeout):
                async with (
                    _open_client() as client,
                    client.stream(method, url, json=body, headers={"Accept-Encoding": "identity"}) as reply,
                ):
                    if reply.status_code != 200:
                        raise Unsupported(f"{url} replied {reply.status_code}")
                    return await _read_bounded(reply)
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise SchedulerError(f"{url}: {str(error) or type(error).__name__}") from error
        raise Slow(f"{url} did not reply within {timeout:.0f}s")


def _open_client() -> httpx.AsyncClient:
    # The URL is always plain HTTP; `verify=False` only saves loading the CA bundle.
    return httpx.AsyncClient(
        verify=False, trust_env=False, follow_redirects=False, timeout=httpx.Timeout(None, connect=CONNECT_TIMEOUT)
    )


async def _read_bounded(reply: httpx.Response) -> bytes:
    too_large = BadReply(f"the reply of {reply.url} is over the limit of {MOST_BYTES >> 20} MiB")
    declared = reply.headers.get("Content-Length", "")
    if declared.isdecimal() and int(declared) > MOST_BYTES:
        raise too_large
    body = bytearray()
    async for chunk in reply.aiter_raw():  # raw, because a compressed reply could expand without limit
        body += chunk
        if len(body) > MOST_BYTES:
            raise too_large
    return bytes(body)
