"""Runs our functions on a worker or a nanny. They travel as text, which every version of Python reads."""

from __future__ import annotations

import pickle
from typing import Any

from distributed.core import rpc


class _Expression:
    """Unpickles to the value of its source."""

    def __init__(self, source: str) -> None:
        self._source = source

    def __reduce__(self) -> tuple[Any, ...]:
        return eval, (self._source,)


def pickled_lambda(source: str) -> bytes:
    return pickle.dumps(_Expression(source), 4)


def pickled_function(module_source: str, name: str) -> bytes:
    return pickled_lambda(f"(lambda scope: exec({module_source!r}, scope) or scope[{name!r}])({{}})")


async def run_through(server: Any, function: bytes, *arguments: Any) -> Any:
    """Returns the function's result. `server` is an `rpc`, or what a `ConnectionPool` gives for an address."""
    reply = await server.run(function=function, args=pickle.dumps(arguments, 4))
    if reply["status"] != "OK":
        raise RuntimeError(reply["exception_text"])
    return reply["result"]


async def run_at(scheduler: Any, address: str, function: bytes, *arguments: Any) -> Any:
    """Opens a connection for this one call, so that a hung worker takes up none of the scheduler's own."""
    async with rpc(address, connection_args=scheduler.connection_args) as server:
        return await run_through(server, function, *arguments)
