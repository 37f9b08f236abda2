"""The time of day. Whatever acts on it is given a clock, so that a test or the simulation can supply its own."""

from collections.abc import Callable

# Seconds since the epoch. Durations within one process are timed on the event loop's clock, which never steps.
Clock = Callable[[], float]
