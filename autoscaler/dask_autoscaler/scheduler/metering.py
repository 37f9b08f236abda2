"""Reads the probe's meter and its deaths along with the snapshots."""

from contextlib import suppress

from msgspec.structs import replace

from dask_autoscaler.scheduler.errors import Unsupported
from dask_autoscaler.scheduler.isolation import Death
from dask_autoscaler.scheduler.probing import Probe
from dask_autoscaler.scheduler.replies import ProbedDeaths, ProbedMeter
from dask_autoscaler.scheduler.snapshot import MeterReading, Snapshot

# The meter closes a batch a moment after its last task, so it is read for this long after the last activity.
_SETTLING_SECONDS = 3.0
# The probe removes itself if nobody calls it for five minutes.
_LONGEST_SILENCE = 120.0


class MeterReader:
    """Reads an idle scheduler's meter only now and then. In between, snapshots carry the latest reading."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._meter: MeterReading | None = None
        self._deaths: tuple[Death, ...] = ()
        self._activity: object = None
        self._active_at = self._read_at = 0.0

    async def add_to(self, snapshot: Snapshot) -> Snapshot:
        now, meter = snapshot.taken_at, self._meter
        activity = snapshot.idle_since, [worker.address for worker in snapshot.workers]
        if snapshot.busy or activity != self._activity:
            self._activity, self._active_at = activity, now
        if self._read_at < self._active_at + _SETTLING_SECONDS or now > self._read_at + _LONGEST_SILENCE:
            self._read_at = now
            with suppress(Unsupported):
                seen = meter and (meter.started, meter.last_batch)
                probed: ProbedMeter = await self._probe.call("meter", ProbedMeter, seen=seen)
                self._meter = probed.as_meter(meter, now)
                deaths: ProbedDeaths = await self._probe.call("deaths", ProbedDeaths)
                self._deaths = deaths.as_deaths(self._deaths, now)
        return replace(snapshot, meter=self._meter, deaths=self._deaths)
