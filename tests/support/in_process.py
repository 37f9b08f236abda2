"""For tests that run a real scheduler on their own event loop."""

import anyio

LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "dashboard": False}


async def eventually(check, every=0.01):
    while not check():  # noqa: ASYNC110
        await anyio.sleep(every)
