"""Waiting on conditions."""

import time

# Generous, because the tests share two cores. Nothing passes or fails by being quick.
PATIENCE = 90


def until(what, check, seconds=PATIENCE, every=0.1):
    """Return the first true result of `check`."""
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline, f"not within {seconds}s: {what}"
        time.sleep(every)
    return result


def stays(what, check, seconds):
    """For what must not happen, and of which nothing announces that it has not."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        assert check(), f"no longer so: {what}"
        time.sleep(0.1)
