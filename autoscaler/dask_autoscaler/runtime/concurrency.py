"""How many requests are made side by side."""

from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

import anyio

Item = TypeVar("Item")

# Half of the connections to the API server, so that one large group leaves room for the others.
AT_ONCE = 4


async def for_each(items: Iterable[Item], act: Callable[[Item], Awaitable[object]]) -> None:
    """After a failure nothing more starts, and it is raised once the rest have ended.

    Cancelling them, as a task group would, would leave writes whose outcome nobody knows.
    """
    remaining = list(items)[::-1]
    failures: list[Exception] = []

    async def work() -> None:
        try:
            while remaining and not failures:
                await act(remaining.pop())
        except Exception as error:
            failures.append(error)

    if remaining:
        async with anyio.create_task_group() as tasks:
            for _ in range(min(AT_ONCE, len(remaining))):
                tasks.start_soon(work)
    if failures:
        raise failures[0]
