"""The time of day. Whatever acts on it is given a clock, so that a test or the simulation can supply its own."""

from collections.abc import Callable

# Seconds since the epoch. Durations within one process are timed on the event loop's clock, which never steps.
Clock = Callable[[], float]

# Smaller differences cannot be told from a `Date` header's rounding, and are left alone.
_TOLERANCE = 1.0


class ServerClock:
    """A clock that keeps the API server's time, since every deadline is reckoned from one of its timestamps."""

    def __init__(self, own: Clock) -> None:
        self.own = own
        self._offset = 0.0

    def __call__(self) -> float:
        return self.own() + self._offset

    def note_reply(self, date: float, sent_at: float) -> None:
        """`date` is the server's, rounded down to the second, at some moment since `sent_at` by our own clock."""
        least, most = date - self.own(), date + 1 - sent_at
        if not least - _TOLERANCE <= self._offset <= most + _TOLERANCE:
            self._offset = min(max(self._offset, least + 0.5), most - 0.5)
