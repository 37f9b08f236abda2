"""Wall-clock time. Code that depends on it is given a clock, so that tests and the simulation can supply their own."""

from collections.abc import Callable

# Returns seconds since the epoch. Durations within one process use the event loop's monotonic clock instead.
Clock = Callable[[], float]

# A `Date` header is rounded to the second, so a smaller clock skew cannot be measured and is not corrected.
_TOLERANCE = 1.0


class ServerClock:
    """Our clock, corrected to the API server's time, because every deadline starts from a timestamp of that server."""

    def __init__(self, own: Clock) -> None:
        self.own = own
        self._offset = 0.0

    def __call__(self) -> float:
        return self.own() + self._offset

    def note_reply(self, date: float, sent_at: float) -> None:
        """Correct the offset from a reply's `Date` header. `sent_at` is when the request left, by our own clock."""
        # The server read its clock between `sent_at` and now, and rounded down. That bounds the true offset.
        lowest, highest = date - self.own(), date + 1 - sent_at
        if not lowest - _TOLERANCE <= self._offset <= highest + _TOLERANCE:
            self._offset = min(max(self._offset, lowest + 0.5), highest - 0.5)
