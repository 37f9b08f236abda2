"""A scheduler is a tenant: nothing that it sends is run, and nothing is waited for without limit."""

import pickle
import struct
from contextlib import aclosing, asynccontextmanager, suppress
from pathlib import Path

import anyio
import pytest
from anyio.abc import SocketAttribute
from distributed.core import Server, rpc
from distributed.protocol.serialize import ToPickle

from dask_autoscaler.scheduler.client import SchedulerClient
from dask_autoscaler.scheduler.transport import BadReply, Endpoint, NotListening, SchedulerError, Slow, pack_message
from dask_sandbox.processes import free_port

pytestmark = pytest.mark.anyio
HELLO = pack_message({})


@asynccontextmanager
async def replying(reply, then_hang_up=False):
    async def answer(stream):
        async with stream:
            with suppress(anyio.BrokenResourceError):
                await stream.send(reply)
                while not then_hang_up and await anext(stream, None):
                    pass

    listener = await anyio.create_tcp_listener(local_host="127.0.0.1")
    async with listener, anyio.create_task_group() as tasks:
        tasks.start_soon(listener.serve, answer)
        yield Endpoint("127.0.0.1", listener.extra(SocketAttribute.local_port))
        tasks.cancel_scope.cancel()


async def test_a_pickle_in_a_reply_is_not_loaded(tmp_path):
    mark = tmp_path / "loaded"

    class Payload:
        def __reduce__(self):
            return Path.touch, (mark,)

    def identity():
        return {"workers": {}, "extra": ToPickle(Payload()), "raw": pickle.dumps(Payload())}

    async with Server({"identity": identity, "check_idle": lambda: None}) as server:
        await server.listen("tcp://127.0.0.1:0")
        async with aclosing(SchedulerClient(Endpoint("127.0.0.1", server.port))) as client:
            assert (await client.snapshot()).workers == ()
        assert not mark.exists()
        async with rpc(server.address) as dasks_own_client:
            await dasks_own_client.identity()
        assert mark.exists(), "the payload is a dud, so this test shows nothing"


@pytest.mark.parametrize(
    ("reply", "error"),
    [
        (b"HTTP/1.1 400 Bad Request\r\n\r\n", BadReply),
        (HELLO + pack_message(["wrong", "shape"]), BadReply),
        (HELLO + pack_message({"workers": {"a": {"nthreads": -1}}}), BadReply),
        (HELLO + struct.pack("<QQQ", 2**30, 1, 2**30), BadReply),
        (HELLO + struct.pack("<QQQ", 17, 1, 1) + b"\xc1", BadReply),
        (HELLO + struct.pack("<QQQ", 10**5 + 19, 1, 10**5 + 3) + b"\x81\xa1x" + b"\x91" * 10**5, BadReply),
    ],
    ids=["not-dask", "wrong-shape", "negative", "gigabyte", "not-msgpack", "deep"],
)
async def test_a_bad_reply_is_an_error(reply, error):
    async with replying(reply) as endpoint, aclosing(SchedulerClient(endpoint)) as client:
        with pytest.raises(error):
            await client.snapshot()


async def test_slow_broken_and_absent_schedulers_are_told_apart():
    async def failure_of(endpoint, timeout):
        async with aclosing(SchedulerClient(endpoint, timeout=timeout)) as client:
            with pytest.raises(SchedulerError) as raised:
                await client.snapshot()
        return raised.type

    async with replying(HELLO) as silent, replying(HELLO, then_hang_up=True) as broken:
        assert await failure_of(silent, 0.1) is Slow
        assert await failure_of(broken, 60) is SchedulerError
    assert await failure_of(Endpoint("localhost", free_port()), 60) is NotListening


async def test_a_schedulers_error_text_stays_one_plain_line():
    reply = HELLO + pack_message({"status": "error", "exception_text": "\x1b[2Jgone\nERROR forged"})
    async with replying(reply) as endpoint, aclosing(SchedulerClient(endpoint)) as client:
        with pytest.raises(SchedulerError, match="gone ERROR forged") as raised:
            await client.snapshot()
    assert str(raised.value).isprintable()
