"""How `adapt --target daskworkergroup/NAME` asks the operator to shrink a group: by an annotation on it."""

from datetime import datetime

import msgspec

from dask_autoscaler.drain.causes import ScaleDownTarget
from dask_autoscaler.model.objects import Object
from dask_autoscaler.model.settings import DrainSettings, InvalidSetting

TARGET_ANNOTATION = "autoscaler.dask.org/wish"


class PublishedTarget(DrainSettings, frozen=True, kw_only=True):
    """A scale-down target, and the settings to drain by."""

    size: int
    size_with_results: int
    needed: int
    maximum: int = 0
    # The target expires unless it is renewed, so that the group keeps its size if the sidecar stops.
    until: datetime

    @property
    def target(self) -> ScaleDownTarget:
        counts = self.size, self.size_with_results, self.needed, self.maximum
        return ScaleDownTarget(*(max(each, 0) for each in counts))

    def annotation(self) -> str:
        return msgspec.json.encode(self).decode()

    @classmethod
    def valid_at(cls, group: Object, now: float) -> "PublishedTarget | None":
        try:
            published = msgspec.json.decode(group.metadata.annotations[TARGET_ANNOTATION], type=cls)
            published.drain_policy()
        except (KeyError, msgspec.DecodeError, InvalidSetting):
            return None
        return published if published.until.timestamp() > now else None
