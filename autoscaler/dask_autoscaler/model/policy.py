"""The settings of one autoscaler, parsed and checked."""

from dataclasses import dataclass, field

from dask_autoscaler.model.shape import ShapeOverride

SHORTEST_AUTO_DELAY = 10.0
LONGEST_AUTO_DELAY = 300.0


@dataclass(frozen=True)
class SizingPolicy:
    minimum: int
    maximum: int
    minimum_while_connected: int = 0
    target_duration: float = 5.0
    scale_down_delay: float | None = None
    data_scale_down_delay: float = 300.0
    max_step_up: int | None = None
    max_step_down: int | None = None
    shape: ShapeOverride = field(default_factory=ShapeOverride)

    def delay(self, startup: float | None) -> float:
        """Keeping an idle pod about as long as a new one takes bounds the cost of guessing wrong either way."""
        if self.scale_down_delay is not None:
            return self.scale_down_delay
        return min(max(2 * (startup or 0), SHORTEST_AUTO_DELAY), LONGEST_AUTO_DELAY)
