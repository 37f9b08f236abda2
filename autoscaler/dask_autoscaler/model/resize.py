"""A change of a group's size."""

from msgspec import Struct

from dask_autoscaler.model.units import Count, Name, Time

REQUESTED = "Resized"


class Resize(Struct, frozen=True, array_like=True, omit_defaults=True):
    """`reason` is one word, and `why` has the figures. It is stored: add fields only at the end."""

    time: Time
    before: Count
    after: Count
    reason: Name
    why: Name = ""
    # How many changes this one stands for. Old changes are merged to keep the stored record small.
    changes: Count = 1
