"""Work that keeps coming back. No one round of it is worth a pod, since each ends before the pod could arrive."""

import math

from msgspec import Struct

from dask_autoscaler.model.load import Load
from dask_autoscaler.sizing.forecast import Forecast


class Rounds(Struct, frozen=True):
    """Rent or buy: how long tasks have queued for want of pods, over rounds that follow each other closely."""

    queued_seconds: float = 0.0
    # When tasks were last seen queuing, and whether they still were at the last step.
    queued_at: float = -math.inf
    queuing: bool = False
    submissions: int = 0
    # Whether the last step saw new work.
    renewed: bool = False

    def after(self, forecast: Forecast, load: Load, startup: float, delay: float, now: float) -> "Rounds":
        """After a pause longer than `delay`, a pod would have gone again, so the count starts afresh."""
        seconds = self.queued_seconds + (now - self.queued_at if self.queuing else 0)
        if forecast.arriving or not (self.queuing or now < self.queued_at + delay):
            seconds = 0
        queuing = forecast.ready_width > forecast.supply > 0
        queued_at = now if queuing or self.queuing else self.queued_at
        return Rounds(
            min(seconds, 2 * startup), queued_at, queuing, load.submissions, load.submissions != self.submissions
        )
