"""Whether a P2P shuffle should wait for the pods that are on their way. It keeps the workers that it begins with."""

from dask_autoscaler.model.load import ShuffleVerdict
from dask_autoscaler.sizing.claims import Outlook

# Pods may be late by this share of their time, plus so many seconds.
_LATE_SHARE = 0.5
_LATE_SECONDS = 5.0


def judge_shuffle(before: ShuffleVerdict | None, outlook: Outlook, adding: int) -> ShuffleVerdict | None:
    """None where no shuffle need even ask. `adding` is how many pods this very step asks for."""
    policy, forecast, shuffle = outlook.policy, outlook.forecast, outlook.load.waiting_shuffle
    arriving = [*forecast.arriving, *[outlook.startup] * adding]
    if not policy.shuffle_wait or policy.recommends_only or not (arriving or forecast.present < policy.maximum):
        return None
    if not shuffle or not arriving:
        return ShuffleVerdict(shuffle, 0)
    if before and before.shuffle == shuffle:
        return before
    # Waiting idles the present pods. That is little beside a half again as many, if the work would outlast their start.
    outlasts = forecast.profile.after(max(arriving), forecast.supply).work > 0
    if outlasts and len(arriving) >= forecast.supply / 2 and max(arriving) <= policy.shuffle_wait:
        return ShuffleVerdict(shuffle, min(max(arriving) * (1 + _LATE_SHARE) + _LATE_SECONDS, policy.shuffle_wait))
    return ShuffleVerdict(shuffle, 0)
