"""Formats text for Events, conditions, logs and the terminal."""

from collections.abc import Sequence


def plain(text: str, limit: int = 1000) -> str:
    """Make untrusted text safe to show: one line of at most `limit` characters, with no control characters."""
    line = "".join(char if char.isprintable() else " " for char in text[:limit])
    return line if len(text) <= limit else line[: limit - 3] + "..."


def count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def some_of(names: Sequence[str], shown: int = 3) -> str:
    listed = ", ".join(plain(name, 100) for name in names[:shown])
    return listed if len(names) <= shown else f"{listed} and {len(names) - shown} more"


def format_bytes(size: float) -> str:
    for unit, factor in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= factor:
            return f"{size / factor:.1f} {unit}"
    return f"{size:.0f} B"


def format_memory(size: int) -> str:
    """A pod's memory as people write it in a manifest. It is exact, so it can be written into one."""
    units = (("Gi", 2**30), ("G", 10**9), ("Mi", 2**20), ("M", 10**6), ("", 1))
    return next(f"{size // factor}{unit}" for unit, factor in units if size % factor == 0)


def format_duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    parts = [f"{amount}{unit}" for amount, unit in ((hours, "h"), (minutes, "m"), (rest, "s")) if amount]
    return "".join(parts) or "0s"
