"""Passes bulletins on to the probe, only while they change or a client may have a line coming."""

from collections.abc import Sequence
from contextlib import suppress

import anyio
import msgspec

from dask_autoscaler.scheduler.calls import Bulletin
from dask_autoscaler.scheduler.errors import Unsupported
from dask_autoscaler.scheduler.probe.clients import BULLETIN_LASTS
from dask_autoscaler.scheduler.probing import Probe


class Teller:
    """For one scheduler process."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._sent: Sequence[Bulletin] = []
        self._due = 0.0

    async def tell(self, bulletins: Sequence[Bulletin]) -> None:
        now = anyio.current_time()
        if bulletins == self._sent and (now < self._due or not bulletins):
            return
        withdrawn = list({each.speaker for each in self._sent} - {each.speaker for each in bulletins})
        with suppress(Unsupported):
            is_pending = await self._probe.call(
                "tell", bool, bulletins=msgspec.to_builtins(bulletins), withdrawn=withdrawn
            )
            self._sent, self._due = bulletins, now if is_pending else now + BULLETIN_LASTS / 3
