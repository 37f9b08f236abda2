"""Settings, parsed and checked."""

from msgspec import Struct

from dask_autoscaler.model.shape import ShapeOverride

SHORTEST_AUTO_DELAY = 10.0
LONGEST_AUTO_DELAY = 300.0


class DrainPolicy(Struct, frozen=True):
    """How long a requested removal may wait, and whether it may go on without the scheduler."""

    timeout: float = 600.0
    lifo: bool = True


class SizingPolicy(Struct, frozen=True):
    """One autoscaler's."""

    minimum: int
    maximum: int
    minimum_while_connected: int = 0
    target_duration: float = 5.0
    scale_down_delay: float | None = None
    data_scale_down_delay: float = 300.0
    max_step_up: int | None = None
    max_step_down: int | None = None
    shape: ShapeOverride = ShapeOverride()
    recommends_only: bool = False

    def delay(self, startup: float | None) -> float:
        """Keeping an idle pod about as long as a new one takes bounds the cost of guessing wrong either way."""
        if self.scale_down_delay is not None:
            return self.scale_down_delay
        return min(max(2 * (startup or 0), SHORTEST_AUTO_DELAY), LONGEST_AUTO_DELAY)
