"""The RPC reader, on bytes that no Dask would send."""

import struct

import anyio
import msgspec
import pytest
from anyio.streams.buffered import BufferedByteReceiveStream
from hypothesis import given
from hypothesis import strategies as st

from dask_autoscaler.scheduler.transport import BadReply, array_length, pack_message, read_message

SIZES = st.integers(0, 40) | st.integers(0, 2**64 - 1)


def read(data):
    async def main():
        send, receive = anyio.create_memory_object_stream(1)
        with receive:
            with send:
                send.send_nowait(data)
            return await read_message(BufferedByteReceiveStream(receive))

    return anyio.run(main)


@given(st.dictionaries(st.text(), st.binary()))
def test_what_is_packed_reads_back(message):
    assert msgspec.msgpack.decode(read(pack_message(message))) == message


@given(st.lists(SIZES, max_size=6), st.binary(min_size=1))
def test_any_bytes_give_a_frame_or_a_known_error(header, rest):
    data = struct.pack(f"<{len(header)}Q", *header) + rest
    try:
        frame = read(data)
    except (BadReply, anyio.IncompleteRead):
        frame = b""
    assert frame in data


def test_a_gigabyte_is_refused_from_its_header():
    with pytest.raises(BadReply, match="over the limit of 32 MiB"):
        read(struct.pack("<QQQ", 20, 1, 2**30))


@pytest.mark.parametrize("length", [0, 15, 16, 70_000])
def test_tasks_are_counted_without_being_decoded(length):
    assert array_length(msgspec.Raw(msgspec.msgpack.encode([0] * length))) == length
