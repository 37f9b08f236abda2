"""The highest that a value has been within a window of time."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Peaks:
    """Values in falling order, each with the time at which it last held. The final one still holds."""

    values: tuple[tuple[int, float], ...] = ()

    def after(self, value: int, now: float, keep_for: float) -> "Peaks":
        ended = ((past, min(until, now)) for past, until in self.values)
        kept = ((past, until) for past, until in ended if past > value and until + keep_for > now)
        return Peaks((*kept, (value, math.inf)))

    def highest(self, now: float, window: float) -> int:
        return next(value for value, until in self.values if until + window > now)

    def next_fall(self, now: float, window: float) -> float:
        """When `highest` will next drop, if the value stays as it is."""
        return next(until + window for _, until in self.values if until + window > now)
