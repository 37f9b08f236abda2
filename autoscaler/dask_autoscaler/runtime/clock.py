"""The clock of a real process."""

import time

from dask_autoscaler.model.clock import Clock

wall_clock: Clock = time.time
