"""A sleep that others can cut short."""

import math

import anyio


class Alarm:
    """One task waits on it; any may bring it forward, also before the wait begins."""

    def __init__(self) -> None:
        self._due = self._earliest = math.inf
        self._sleep: anyio.CancelScope | None = None

    def ring_within(self, seconds: float) -> None:
        self._due = min(self._due, anyio.current_time() + seconds)
        if self._sleep:
            self._sleep.deadline = max(self._due, self._earliest)

    async def wait(self, at_least: float = 0) -> None:
        self._earliest = anyio.current_time() + at_least
        try:
            with anyio.CancelScope(deadline=max(self._due, self._earliest)) as self._sleep:
                await anyio.sleep_forever()
        finally:
            self._due, self._sleep = math.inf, None
