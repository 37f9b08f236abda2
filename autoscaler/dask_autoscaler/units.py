"""Durations, memory sizes and CPU counts as people write them."""

import math
import re
from typing import Annotated

from msgspec import Meta

from dask_autoscaler.text import plain

# No parser here looks at longer text, so none can hold up the event loop.
LONGEST_VALUE = 100

# The CRDs use these patterns too, so they keep to the syntax that Python and RE2 share.
_NUMBER = r"[0-9]+(\.[0-9]+)?"
DURATION_PATTERN = rf"{_NUMBER}|({_NUMBER}(ms|[smhd]))+"
BYTES_PATTERN = r"(?i:\s*([0-9]*\.?[0-9]+(?:e\+?[0-9]{1,2})?) *([kmgtp]i?|)b?\s*)"
LONGEST_DURATION = 10 * 365 * 86400

_SECONDS_IN = {"ms": 0.001, "": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
_BYTES_IN = {"": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgtp", start=1)
    for suffix, base in (("", 1000), ("i", 1024))
}


_QUANTITY = r"\+?((?:[0-9]{1,20}\.?[0-9]{0,20}|\.[0-9]{1,20})(?:[eE][-+]?[0-9]{1,2})?)([A-Za-z]*)"
_DECIMAL_SUFFIXES = {suffix: 1000.0**power for power, suffix in enumerate(("n", "u", "m", "", *"kMGTPE"), start=-3)}
_BINARY_SUFFIXES = {f"{prefix}i": 1024.0**power for power, prefix in enumerate("KMGTPE", start=1)}
_QUANTITY_SUFFIXES = _DECIMAL_SUFFIXES | _BINARY_SUFFIXES

# For what is stored. Decoding checks these limits, so that later arithmetic on a damaged object cannot fail.
Amount = Annotated[float, Meta(ge=0, le=1e18)]
Count = Annotated[int, Meta(ge=0, le=2**62)]
Name = Annotated[str, Meta(max_length=1000)]
Time = Annotated[float, Meta(ge=0, le=1e11)]


def parse_duration(value: str | float) -> float:
    """Seconds in `90`, `"90s"` or `"1m30s"`."""
    seconds = math.nan
    if not isinstance(value, str):
        seconds = value
    elif _match(DURATION_PATTERN, value):
        seconds = sum(float(n) * _SECONDS_IN[unit] for n, unit in re.findall(r"([0-9.]+)([a-z]*)", value))
    if not 0 <= seconds <= LONGEST_DURATION:
        raise ValueError(f"{_quoted(value)} is not a duration of up to ten years: write it like 90, 90s or 1m30s")
    return seconds


def parse_bytes(value: str | float) -> int:
    """Bytes in Dask's spelling (`4GB`, `4 GiB`, `4e9`) or in Kubernetes' (`4Gi`)."""
    match = _match(BYTES_PATTERN, value)
    size = float(match[1]) * _BYTES_IN[match[2].lower()] if match else math.inf
    if size > 2**63 or 0 < size < 1:  # a fraction would be rounded to 0, which means no limit
        raise ValueError(f"{_quoted(value)} is not a memory size: write it like 4GB or 4Gi")
    return int(size)


def parse_quantity(value: str | float) -> float:
    """A Kubernetes quantity. Unlike in Dask's spelling, `m` is a thousandth and only `M` a million."""
    match = _match(_QUANTITY, value)
    amount = float(match[1]) * _QUANTITY_SUFFIXES[match[2]] if match and match[2] in _QUANTITY_SUFFIXES else math.inf
    if amount > 2**63:
        raise ValueError(f"{_quoted(value)} is not a quantity: write it like 2, 500m or 4Gi")
    return round(amount, 9)


def _match(pattern: str, value: str | float) -> re.Match[str] | None:
    text = str(value)
    return re.fullmatch(pattern, text, re.ASCII) if len(text) <= LONGEST_VALUE else None


def _quoted(value: str | float) -> str:
    return plain(repr(value), 40)
