"""The ways that asking a scheduler can fail. A refusal to retire is an answer, not an error."""

from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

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
