"""Suggests autoscaler settings, by replaying the recorded work, and a pod size, by comparing requests with use."""

import math
from collections.abc import Iterator, Sequence

from dask_autoscaler.kube.objects import Json, instant
from dask_autoscaler.settings import MOST_REPLICAS, OPTIMIZE_FOR
from dask_autoscaler.simulation.replay import MOST_SECONDS, Replay, ReplayResult, settings_of
from dask_autoscaler.sizing.shape import COMFORTABLE
from dask_autoscaler.text import count, format_bytes, format_memory
from dask_autoscaler.usage.history import Sum, combined
from dask_autoscaler.usage.record import Record
from dask_operator.report.views import (
    CpuUse,
    MemoryUse,
    PodSuggestion,
    Prices,
    Replays,
    Run,
    Suggestion,
    price_per_second,
)

# A gain is suggested only if it is larger than a replay's own error, both as a fraction and in seconds.
_LEAST_GAIN = 0.15
_LEAST_SECONDS = 10
# A replay with unchanged settings may differ from what happened by this fraction, and so many seconds more.
_MOST_ERROR = 0.3


def replays_of(
    record: Record, since: float, changes: Json, prices: Prices
) -> tuple[Replays | None, list[tuple[float, Suggestion]]]:
    """The group's replays, and the suggestions that come of them, each with its score."""
    replay = Replay(record, since, record.until)
    if not replay.has_work:
        return None, []
    price = price_per_second(record.setup_at(record.until).requests, prices)

    def run(outcome: ReplayResult, unbilled: float = 0) -> Run:
        cost = round((outcome.pod_seconds - unbilled) * price, 6) if prices else None
        return Run(round(outcome.seconds_waited, 1), round(outcome.pod_seconds, 1), cost, outcome.finished)

    unchanged = replay.play({})
    faithful = is_faithful(replay.recorded, unchanged)
    suggestions = [
        (score, Suggestion(record.group, settings, run(unchanged), run(outcome)))
        for score, settings, outcome in (better_settings(record, replay, unchanged) if faithful else ())
    ]
    recorded = run(replay.recorded, record.use_within(replay.since, replay.until).unscheduled)
    what_if = run(replay.play(changes)) if changes else None
    time_range = instant(replay.since), instant(replay.until)
    return Replays(*time_range, recorded, run(unchanged), changes, what_if, faithful), suggestions


def is_faithful(recorded: ReplayResult, unchanged: ReplayResult) -> bool:
    pairs = ((recorded.seconds_waited, unchanged.seconds_waited), (recorded.pod_seconds, unchanged.pod_seconds))
    return unchanged.finished and all(abs(real - model) <= _MOST_ERROR * real + _LEAST_SECONDS for real, model in pairs)


def better_settings(
    record: Record, replay: Replay, unchanged: ReplayResult
) -> Iterator[tuple[float, Json, ReplayResult]]:
    """The changes that clearly beat `unchanged`, each with its score: the fraction gained less the fraction lost."""
    if not unchanged.finished or unchanged.seconds_waited > 2 * MOST_SECONDS:
        return
    for changes in _candidates(record):
        outcome = replay.play(changes)
        pairs = ((unchanged.seconds_waited, outcome.seconds_waited), (unchanged.pod_seconds, outcome.pod_seconds))
        # Saving a few seconds does not count as a gain. Adding a few does count as a loss: it may triple a short wait.
        gains = [0 if 0 < old - new < _LEAST_SECONDS else (old - new) / max(old, 1) for old, new in pairs]
        # Saving waiting time usually costs pod time, and the reverse. The gain must be twice that loss.
        if outcome.finished and max(gains) >= max(_LEAST_GAIN, -2 * min(gains)):
            yield sum(gains), changes, outcome


def _candidates(record: Record) -> Iterator[Json]:
    setup = record.setup_at(record.until)
    if setup.settings is None:  # the group has a fixed size
        largest = max([setup.replicas for setup in record.setups], default=0)
        yield from ({"minimum": minimum, "maximum": largest} for minimum in (0, 1) if minimum < largest)
        return
    settings = settings_of(setup, {})
    yield from ({"optimizeFor": name} for name in OPTIMIZE_FOR if name != settings.optimize_for)
    if any(resize.reason == "Maximum" for resize in record.resizes):
        yield {"maximum": min(2 * settings.sizing_policy().maximum, MOST_REPLICAS)}
    yield {"minimum": settings.minimum // 2 if settings.minimum else 1}
    if fixed := {"targetDuration", "scaleDownDelay", "dataScaleDownDelay"} & setup.settings.keys():
        yield dict.fromkeys(sorted(fixed), "auto")


# With less busy pod time than this, the peak that was seen does not predict the next run's.
LEAST_BUSY_SECONDS = 1800
# A change is suggested only if it saves this share of a request, and leaves this share of the cores spare.
_LEAST_SAVING, _SPARE_CPU = 0.25, 0.2
_MEMORY_STEP, _CPU_STEP = 256 * 2**20, 0.25
_MOST_MORE_THREADS = 4


def use_of(rows: Sequence[Sum]) -> tuple[MemoryUse, CpuUse]:
    """`rows` are one group's. The requests are the latest, and a figure that was never measured is None."""
    whole, latest = combined(rows), max(rows, key=lambda row: row.until)
    use = whole.use
    joined = max(use.busy + use.idle + use.held + use.draining, 1)
    requested = latest.requests.get("memory")
    memory = MemoryUse(None if requested is None else int(requested), None, None)
    cpu = CpuUse(latest.requests.get("cpu"), None, None)
    if not whole.peak_memory:
        return memory, cpu
    return (
        MemoryUse(memory.requested_bytes, whole.peak_memory, round(use.memory * 1e6 / joined)),
        CpuUse(cpu.requested_cores, whole.peak_cpu, round(use.cpu / joined, 3)),
    )


def suggest_pod_size(rows: Sequence[Sum], prices: Prices) -> PodSuggestion | None:
    """Use is measured over the time at the present pod size. Peaks and out-of-memory kills count at any size."""
    latest, whole = max(rows, key=lambda row: row.until), combined(rows)
    present = combined([row for row in rows if (row.requests, row.threads) == (latest.requests, latest.threads)])
    if present.use.out_of_memory and "memory" in present.requests:
        return _more_memory(present, prices)
    if present.use.busy < LEAST_BUSY_SECONDS or not present.peak_memory:
        return None
    # At this size, the peak would still be below the share at which Dask begins to spill.
    memory_needed = math.inf if whole.use.out_of_memory else whole.peak_memory / COMFORTABLE
    cores_needed = present.use.cpu / present.use.busy / (1 - _SPARE_CPU)
    return _more_threads(present, memory_needed, cores_needed, prices) or _smaller_requests(
        present, memory_needed, cores_needed, prices
    )


def _more_memory(row: Sum, prices: Prices) -> PodSuggestion:
    deaths = count(math.ceil(row.use.out_of_memory), "worker")
    memory = _rounded_up(max(2 * row.requests["memory"], row.peak_memory / COMFORTABLE), _MEMORY_STEP)
    why = f"{deaths} ran out of memory; if only a few tasks need so much, maxMemory costs less"
    return _with_requests(row, {"memory": memory}, why, prices)


def _more_threads(row: Sum, memory_needed: float, cores_needed: float, prices: Prices) -> PodSuggestion | None:
    """Tasks that queue, and then mostly wait for I/O, would need fewer pods with more threads each."""
    often_queued = row.use.queuing > 0 and row.use.queuing >= row.use.working / 4
    if not often_queued or not {"cpu", "memory"} <= row.requests.keys():
        return None
    # If some threads stood idle, the use per thread is unknown. And the GIL limits Python code to one core,
    # so a pod that needs over half a core cannot double its threads.
    threads_were_full = row.use.tasks >= 0.75 * row.threads * row.use.busy
    if not threads_were_full or cores_needed > 0.5:
        return None
    cores_needed = max(cores_needed, 1e-3)
    cpu_allows = min(row.requests["cpu"], 1) / cores_needed
    memory_allows = row.requests["memory"] / memory_needed
    factor = int(min(cpu_allows, memory_allows, _MOST_MORE_THREADS))
    if factor < 2:
        return None
    saved = row.use.busy * (1 - 1 / factor)
    saving = round(saved * price_per_second(row.requests, prices), 6) if prices else None
    why = f"tasks queued while busy pods used {row.use.cpu / row.use.busy:.2f} of their {row.requests['cpu']:g} cores"
    return PodSuggestion({}, row.threads * factor, saving, {"pods": round(saved / row.use.billed_seconds, 2)}, why)


def _smaller_requests(row: Sum, memory_needed: float, cores_needed: float, prices: Prices) -> PodSuggestion | None:
    needed = {"memory": _rounded_up(memory_needed, _MEMORY_STEP), "cpu": _rounded_up(cores_needed, _CPU_STEP)}
    smaller = {
        name: amount for name, amount in needed.items() if amount <= (1 - _LEAST_SAVING) * row.requests.get(name, 0)
    }
    facts = {
        "memory": f"no pod was seen using more than {format_bytes(memory_needed * COMFORTABLE)}",
        "cpu": f"busy pods used {row.use.cpu / row.use.busy:.2f} cores on average",
    }
    return _with_requests(row, smaller, ", and ".join(facts[name] for name in smaller), prices) if smaller else None


def _with_requests(row: Sum, changed: dict[str, float], why: str, prices: Prices) -> PodSuggestion:
    less = {name: row.requests[name] - amount for name, amount in changed.items()}
    return PodSuggestion(
        {name: format_memory(int(amount)) if name == "memory" else f"{amount:g}" for name, amount in changed.items()},
        None,
        round(row.use.billed_seconds * price_per_second(less, prices), 6) if prices else None,
        {name: round(amount / (row.requests[name] or 1), 2) for name, amount in less.items()},
        why,
    )


def _rounded_up(amount: float, step: float) -> float:
    return max(math.ceil(amount / step), 1) * step if amount < math.inf else amount
