"""Suggests a pod size, by comparing what pods request with what they use, or says why it cannot."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from dask_autoscaler.sizing.shape import COMFORTABLE
from dask_autoscaler.text import count, format_bytes, format_duration, format_memory
from dask_autoscaler.usage.history import Sum, combined
from dask_operator.report.views import (
    CpuUse,
    MemoryUse,
    PodSuggestion,
    Prices,
    price_per_second,
)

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


class PodAdvice(NamedTuple):
    """A suggestion, or else sentences that say why there is none."""

    suggestion: PodSuggestion | None
    why_none: str = ""


def advise_on_pod_size(rows: Sequence[Sum], prices: Prices) -> PodAdvice:
    """Use is measured over the time at the present pod size. Peaks and out-of-memory kills count at any size."""
    latest, whole = max(rows, key=lambda row: row.until), combined(rows)
    present = combined([row for row in rows if _pod_size(row) == _pod_size(latest)])
    # Larger pods show that `maxMemory` was set, in a record that does not store the setting.
    has_max_memory = present.max_memory > 0 or present.use.extra_memory > 0
    if present.use.out_of_memory and "memory" in present.requests and not has_max_memory:
        return PodAdvice(_more_memory(present, prices))
    advice = _advise_from_use(present, whole, prices)
    if advice.suggestion or not (has_max_memory and present.use.out_of_memory):
        return advice
    return PodAdvice(None, f"{_what_max_memory_did(present)} {advice.why_none}")


def _pod_size(row: Sum) -> object:
    return row.requests, row.threads, row.max_memory


def _what_max_memory_did(row: Sum) -> str:
    if row.use.memory_failures and row.max_memory:
        return (
            f"{count(math.ceil(row.use.memory_failures), 'task')} failed for lack of memory with a maxMemory of "
            f"{format_memory(row.max_memory)}. Raise that, or split the tasks. Those that are pinned to a worker, "
            "as a shuffle's outputs are, need more memory in every pod instead."
        )
    return (
        f"{count(math.ceil(row.use.out_of_memory), 'worker')} ran out of memory. Tasks that need more already get "
        "larger pods, so the other pods can keep their size."
    )


def _advise_from_use(present: Sum, whole: Sum, prices: Prices) -> PodAdvice:
    if not (present.use.busy and present.peak_memory):
        return PodAdvice(None, "The pods' use of memory and CPU while they ran tasks was not measured.")
    # At this size, the peak would still be below the share at which Dask begins to spill.
    memory_needed = math.inf if whole.use.out_of_memory else whole.peak_memory / COMFORTABLE
    cores_used = present.use.cpu / present.use.busy
    cores_needed = max(cores_used / (1 - _SPARE_CPU), 1e-3)

    reasons, suggestion = [], None
    often_queued = present.use.queuing > 0 and present.use.queuing >= present.use.working / 4
    # The GIL limits Python code to one core, so a pod that needs over half a core cannot double its threads.
    if often_queued and cores_needed <= 0.5:
        if obstacle := _obstacle_to_more_threads(present, memory_needed, cores_needed):
            reasons.append(f"Tasks queued while busy pods used {cores_used:.2f} cores, but {obstacle}.")
        else:
            suggestion = _more_threads(present, memory_needed, cores_needed, prices)
    suggestion = suggestion or _smaller_requests(present, memory_needed, cores_needed, prices)

    if present.use.busy < LEAST_BUSY_SECONDS:
        busy, enough = format_duration(present.use.busy), format_duration(LEAST_BUSY_SECONDS)
        reasons.append(f"The pods were busy for {busy}, and a pod size is suggested only after {enough}.")
        if suggestion:
            reasons.append(f"So far, {suggestion.change} would fit: {suggestion.why}.")
    elif suggestion:
        return PodAdvice(suggestion)
    elif present.requests.keys() & {"cpu", "memory"}:
        reasons.append("No smaller request would save a quarter and still leave the pods room to spare.")
    else:
        reasons.append("The pods request no CPU and no memory, so there is nothing to compare their use with.")
    return PodAdvice(None, " ".join(reasons))


def _more_memory(row: Sum, prices: Prices) -> PodSuggestion:
    deaths = count(math.ceil(row.use.out_of_memory), "worker")
    memory = _rounded_up(max(2 * row.requests["memory"], row.peak_memory / COMFORTABLE), _MEMORY_STEP)
    why = f"{deaths} ran out of memory; if only a few tasks need so much, maxMemory costs less"
    return _with_requests(row, {"memory": memory}, why, prices)


def _obstacle_to_more_threads(row: Sum, memory_needed: float, cores_needed: float) -> str:
    if not {"cpu", "memory"} <= row.requests.keys():
        return "they do not request both CPU and memory, so there is no telling whether more threads would fit"
    if row.use.tasks < 0.75 * row.threads * row.use.busy:
        return "some of their threads stood idle, so more would not help"
    if memory_needed == math.inf:
        return "with more threads they would run out of memory more often"
    if row.requests["memory"] < 2 * memory_needed:
        return "the memory would not hold more threads"
    if row.requests["cpu"] < 2 * cores_needed:
        return f"their request of {row.requests['cpu']:g} cores would not feed more threads"
    return ""


def _more_threads(row: Sum, memory_needed: float, cores_needed: float, prices: Prices) -> PodSuggestion:
    """Tasks that queue, and then mostly wait for I/O, would need fewer pods with more threads each."""
    cpu_allows = min(row.requests["cpu"], 1) / cores_needed
    memory_allows = row.requests["memory"] / memory_needed
    factor = int(min(cpu_allows, memory_allows, _MOST_MORE_THREADS))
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
