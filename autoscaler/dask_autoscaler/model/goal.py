"""What a group's pods should come to."""

from msgspec import Struct

from dask_autoscaler.model.drain import Cause


class ScaleDownTarget(Struct, frozen=True):
    """How far an autoscaler would like the group to shrink, where that costs no work."""

    size: int
    size_with_results: int
    # What the load calls for right now, without the delays.
    needed: int
    # The most pods that it would rather keep than drain by force.
    maximum: int = 0


class Goal(Struct, frozen=True):
    """Pods above `replicas` are a requested scale-down. Those above `target` go only if they are idle."""

    replicas: int
    target: ScaleDownTarget | None = None
    # Whether the autoscaler, and not a person or a tool, set `replicas`.
    count_is_ours: bool = False
    max_surge: int = 0
    max_unavailable: int = 0
    # Why no pod can be removed for now, if that is so.
    frozen: str = ""


class Request(Struct, frozen=True):
    """A requested scale-down or a rollout under way. For pods not yet chosen, `drainTimeout` runs from `since`."""

    cause: Cause
    replicas: int
    since: float
