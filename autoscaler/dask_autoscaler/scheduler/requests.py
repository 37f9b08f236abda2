"""Reads what a client has asked for with `client.set_metadata("dask-autoscaler", ...)`."""

import math
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from dask_autoscaler.scheduler.load import CapacityRequest
from dask_autoscaler.settings import MOST_REPLICAS
from dask_autoscaler.text import format_duration, plain
from dask_autoscaler.units import parse_duration

LONGEST_REQUEST = 3600.0
# The probe dates each request by the scheduler's clock, which may have been set back a little since.
_CLOCK_STEP = 1.0
_EXAMPLE = '{"pods": 10, "for": "10m"}'


class _Request(Struct, forbid_unknown_fields=True):
    pods: Annotated[int, Meta(ge=0, le=MOST_REPLICAS)]
    since: float
    duration: str | float = msgspec.field(default="10m", name="for")
    group: Annotated[str, Meta(max_length=253)] = ""


def read_requests(text: str, scheduler_time: float, now: float) -> tuple[tuple[CapacityRequest, ...], str]:
    """The requests that have not expired, and a message for the user if the metadata is invalid."""
    unexpired = []
    try:
        for request in msgspec.json.decode(text, type=list[_Request]):
            if (seconds := parse_duration(request.duration)) > LONGEST_REQUEST:
                raise ValueError(f"{request.duration!r} is longer than {format_duration(LONGEST_REQUEST)}")
            if request.since > scheduler_time + _CLOCK_STEP:
                raise ValueError("its `since` is in the future")
            if (left := seconds - max(scheduler_time - request.since, 0)) > 0:
                unexpired.append(CapacityRequest(request.pods, math.ceil(now + left), request.group))
    except (msgspec.DecodeError, RecursionError, ValueError) as error:
        return (), plain(f'the "dask-autoscaler" metadata is ignored ({error}): write it like {_EXAMPLE}', 400)
    return tuple(unexpired), ""
