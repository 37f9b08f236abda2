"""Port-forwarding, against a server on loopback that speaks Kubernetes' channel protocol. The sandbox has none."""

import struct
from contextlib import asynccontextmanager, suppress

import anyio
import pytest
from anyio.abc import SocketAttribute
from anyio.streams.buffered import BufferedByteReceiveStream
from wsproto import ConnectionType, WSConnection, events

from dask_autoscaler.kube.api import Api
from dask_autoscaler.kube.kubeconfig import Source
from dask_autoscaler.kube.objects import Key
from dask_autoscaler.kube.portforward import LOOPBACK, forward_port, shares_network_with
from harness.waiting import PATIENCE
from tests.kube.kubeconfigs import write

pytestmark = pytest.mark.anyio

PORT = 8786
DATA, ERROR = b"\0", b"\1"
# The kubelet copies this much at a time.
PIECE = 32 * 1024


class Tunnel:
    """The API server's end of one port-forward."""

    def __init__(self, stream):
        self._stream, self._websocket = stream, WSConnection(ConnectionType.SERVER)

    async def next_event(self):
        while (event := next(self._websocket.events(), None)) is None:
            self._websocket.receive_data(await self._stream.receive())
        return event

    async def send(self, event):
        await self._stream.send(self._websocket.send(events.BytesMessage(event) if isinstance(event, bytes) else event))

    async def accept(self):
        await self.send(events.AcceptConnection())
        for channel in (DATA, ERROR):
            await self.send(channel + struct.pack("<H", PORT))

    async def messages(self):
        message = b""
        while isinstance(event := await self.next_event(), events.BytesMessage):
            message += event.data
            if event.message_finished:
                yield message
                message = b""


async def echo(tunnel):
    await tunnel.accept()
    async for message in tunnel.messages():
        await tunnel.send(DATA)  # an empty one
        for start in range(1, len(message), PIECE):
            await tunnel.send(message[:1] + message[start : start + PIECE])


async def refuse(tunnel):
    await tunnel.send(events.RejectConnection(403))


async def report_an_error(tunnel):
    await tunnel.accept()
    await tunnel.send(ERROR + b"connection refused")
    await tunnel.next_event()


async def hang_up(tunnel):
    await tunnel.accept()


@pytest.fixture
def anyio_backend():
    """Only the operator forwards ports, and it runs on uvloop."""
    return "asyncio", {"use_uvloop": True}


@pytest.fixture
def requests():
    return []


@pytest.fixture
def forwarded(tmp_path, requests):
    """Yields a function that connects. Each connection is served by the next of `handlers`."""

    @asynccontextmanager
    async def start(*handlers):
        remaining = iter(handlers)

        async def serve(stream):
            async with stream:
                tunnel = Tunnel(stream)
                with suppress(anyio.EndOfStream, anyio.BrokenResourceError):
                    requests.append(await tunnel.next_event())
                    await next(remaining)(tunnel)

        async with await anyio.create_tcp_listener(local_host=LOOPBACK) as server, anyio.create_task_group() as tasks:
            tasks.start_soon(server.serve, serve)
            url = f"http://{LOOPBACK}:{server.extra(SocketAttribute.local_port)}"
            cluster = {"server": url, "insecure-skip-tls-verify": True}  # which saves parsing the system's authorities
            kubeconfig = write(tmp_path / "config", a=(cluster, {"token": "made-up", "as": "visitor"}))
            with anyio.fail_after(PATIENCE):
                async with (
                    Api.connect(Source(kubeconfig)) as api,
                    forward_port(api, Key("team", "scheduler"), PORT) as port,
                ):
                    yield lambda: anyio.connect_tcp(LOOPBACK, port)
            tasks.cancel_scope.cancel()

    return start


async def round_trip(stream, payload):
    await stream.send(payload)
    return await BufferedByteReceiveStream(stream).receive_exactly(len(payload))


async def test_bytes_reach_the_pods_port_and_come_back_unchanged(forwarded, requests):
    payload = bytes(range(256)) * 1000
    async with forwarded(echo) as connect, await connect() as stream:
        assert await round_trip(stream, payload) == payload
    (request,) = requests
    assert request.target == f"/api/v1/namespaces/team/pods/scheduler/portforward?ports={PORT}"
    assert (b"authorization", b"Bearer made-up") in request.extra_headers
    assert (b"impersonate-user", b"visitor") in request.extra_headers


async def test_each_connection_has_a_tunnel_of_its_own(forwarded):
    async with forwarded(echo, echo) as connect, await connect() as first, await connect() as second:
        await first.send(b"first")
        assert await round_trip(second, b"second") == b"second"
        assert await BufferedByteReceiveStream(first).receive_exactly(5) == b"first"


@pytest.mark.parametrize("failure", [refuse, report_an_error, hang_up])
async def test_a_failed_tunnel_closes_its_connection_and_the_next_works(failure, forwarded, caplog):
    async with forwarded(failure, echo) as connect:
        async with await connect() as stream:
            with pytest.raises(anyio.EndOfStream):
                await stream.receive()
        async with await connect() as stream:
            assert await round_trip(stream, b"again") == b"again"
    assert caplog.text == ""


async def test_closing_a_connection_closes_its_tunnel(forwarded):
    closed = anyio.Event()

    async def echo_until_closed(tunnel):
        try:
            await echo(tunnel)
        finally:
            closed.set()

    async with forwarded(echo_until_closed) as connect:
        async with await connect() as stream:
            await round_trip(stream, b"hello")
        await closed.wait()


def test_a_pod_on_loopback_needs_no_tunnel():
    assert shares_network_with("127.16.0.2", "")
    assert shares_network_with("::1", "")
