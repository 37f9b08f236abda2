"""How `adapt --target daskworkergroup/NAME` asks the operator to shrink a group: by an annotation on it."""

from datetime import datetime

import msgspec

from dask_autoscaler.model.objects import Object
from dask_autoscaler.model.settings import DrainSettings, InvalidSetting
from dask_autoscaler.model.worker_pod import Wish

WISH_ANNOTATION = "autoscaler.dask.org/wish"


class PublishedWish(DrainSettings, frozen=True, kw_only=True):
    size: int
    size_with_results: int
    needed: int
    # It lapses unless renewed, so that a sidecar that has gone leaves the size as it is.
    until: datetime

    @property
    def wish(self) -> Wish:
        return Wish(max(self.size, 0), max(self.size_with_results, 0), max(self.needed, 0))

    def annotation(self) -> str:
        return msgspec.json.encode(self).decode()

    @classmethod
    def standing_on(cls, group: Object, now: float) -> "PublishedWish | None":
        try:
            published = msgspec.json.decode(group.metadata.annotations[WISH_ANNOTATION], type=cls)
            published.drain_policy()
        except (KeyError, msgspec.DecodeError, InvalidSetting):
            return None
        return published if published.until.timestamp() > now else None
