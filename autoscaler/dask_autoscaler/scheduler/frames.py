"""Dask's wire format: a total length, a count of frames, their lengths, and then the frames.

Dask's own client unpickles whatever it is sent. Here only the first frame, plain msgpack, is ever kept.
"""

import struct

import msgspec
from anyio.streams.buffered import BufferedByteReceiveStream

from dask_autoscaler.scheduler.errors import BadReply
from dask_autoscaler.scheduler.replies import MOST_BYTES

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
