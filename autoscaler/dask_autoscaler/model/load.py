"""The work that a scheduler has in hand."""

from collections.abc import Mapping

from msgspec import Struct


class Demand(Struct, frozen=True):
    """The tasks, running or ready to run, that need the same Dask resources."""

    tasks: int
    seconds: float
    resources: Mapping[str, float] = {}


class Load(Struct, frozen=True):
    """The optional parts are None without the load probe."""

    demands: tuple[Demand, ...] = ()
    clients: int | None = None
    busy_workers: frozenset[str] | None = None
    # Tasks restricted to particular workers that are not there; no new pod would help them.
    stranded: int = 0
    # Why this comes from `adaptive_target` and not from the probe, if it does.
    without_probe: str = ""
