"""Suggests autoscaler settings, by replaying the recorded work under others."""

from collections.abc import Iterable, Iterator

from dask_autoscaler.kube.objects import Json, instant
from dask_autoscaler.settings import MOST_REPLICAS, OPTIMIZE_FOR
from dask_autoscaler.simulation.replay import MOST_SECONDS, Replay, ReplayResult, settings_of
from dask_autoscaler.usage.record import Record
from dask_operator.report.views import (
    Prices,
    Replays,
    Run,
    Suggestion,
    price_per_second,
)

MOST_SUGGESTIONS = 3
# A gain is suggested only if it is larger than a replay's own error, both as a fraction and in seconds.
LEAST_GAIN = 0.15
LEAST_SECONDS = 10
# A replay with unchanged settings may differ from what happened by this fraction, and so many seconds more.
_MOST_ERROR = 0.3


def replays_of(record: Record, since: float, changes: Json, prices: Prices) -> Replays | None:
    """None if the record has no finished work to replay."""
    replay = Replay(record, since, record.until)
    if not replay.has_work:
        return None
    price = price_per_second(record.setup_at(record.until).requests, prices)

    def run(outcome: ReplayResult, unbilled: float = 0) -> Run:
        cost = round((outcome.pod_seconds - unbilled) * price, 6) if prices else None
        return Run(round(outcome.seconds_waited, 1), round(outcome.pod_seconds, 1), cost, outcome.finished)

    unchanged = replay.play({})
    faithful = is_faithful(replay.recorded, unchanged)
    is_worth_trying = faithful and unchanged.seconds_waited <= 2 * MOST_SECONDS
    tried = [
        Suggestion(record.group, settings, run(unchanged), run(replay.play(settings)))
        for settings in (_candidates(record) if is_worth_trying else ())
    ]
    recorded = run(replay.recorded, record.use_within(replay.since, replay.until).unscheduled)
    what_if = run(replay.play(changes)) if changes else None
    time_range = instant(replay.since), instant(replay.until)
    return Replays(*time_range, recorded, run(unchanged), changes, what_if, faithful, tried)


def is_faithful(recorded: ReplayResult, unchanged: ReplayResult) -> bool:
    pairs = ((recorded.seconds_waited, unchanged.seconds_waited), (recorded.pod_seconds, unchanged.pod_seconds))
    return unchanged.finished and all(abs(real - model) <= _MOST_ERROR * real + LEAST_SECONDS for real, model in pairs)


def best_of(tried: Iterable[Suggestion]) -> list[Suggestion]:
    """Those that clearly beat the unchanged settings, with the greatest gain less loss first."""
    return sorted(filter(_is_clearly_better, tried), key=lambda trial: -sum(_gains(trial)))[:MOST_SUGGESTIONS]


def _is_clearly_better(trial: Suggestion) -> bool:
    """Saving waiting time usually costs pod time, and the reverse. The gain must be twice that loss."""
    gains = _gains(trial)
    return trial.changed.finished and max(gains) >= max(LEAST_GAIN, -2 * min(gains))


def _gains(trial: Suggestion) -> list[float]:
    """The fractions saved of the elapsed time and of the pod time."""
    before, after = trial.unchanged, trial.changed
    pairs = ((before.seconds_waited, after.seconds_waited), (before.pod_seconds, after.pod_seconds))
    # Saving a few seconds does not count as a gain. Adding a few does count as a loss: it may triple a short wait.
    return [0 if 0 < old - new < LEAST_SECONDS else (old - new) / max(old, 1) for old, new in pairs]


def _candidates(record: Record) -> Iterator[Json]:
    setup, tasks_queued = record.setup_at(record.until), record.use_within(0, record.until).queuing >= 1
    if setup.settings is None:  # the group has a fixed size
        largest = max([setup.replicas for setup in record.setups], default=0)
        yield from ({"minimum": minimum, "maximum": largest} for minimum in (0, 1) if minimum < largest)
        if tasks_queued and largest:
            yield {"minimum": 0, "maximum": min(2 * largest, MOST_REPLICAS)}
        return
    settings = settings_of(setup, {})
    yield from ({"optimizeFor": name} for name in OPTIMIZE_FOR if name != settings.optimize_for)
    if tasks_queued or any(resize.reason == "Maximum" for resize in record.resizes):
        yield {"maximum": min(2 * settings.sizing_policy().maximum, MOST_REPLICAS)}
    yield {"minimum": settings.minimum // 2 if settings.minimum else 1}
    if fixed := {"targetDuration", "scaleDownDelay", "dataScaleDownDelay"} & setup.settings.keys():
        yield dict.fromkeys(sorted(fixed), "auto")
