"""How many larger pods of each size a group should have. They are not counted in `replicas`, but against `maximum`."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from dask_autoscaler.model.load import Load
from dask_autoscaler.model.memory import Need
from dask_autoscaler.model.worker_pod import WorkerPod
from dask_autoscaler.sizing.claims import make_claims, pods_to_keep
from dask_autoscaler.sizing.forecast import make_forecast
from dask_autoscaler.sizing.inputs import SizingInputs
from dask_autoscaler.sizing.rounds import Rounds
from dask_autoscaler.sizing.supply import Supply


def needs_by_size(load: Load, group: str, sizes: Sequence[int]) -> dict[int, set[Need]]:
    """The needs of the group's isolated tasks, under the smallest size that meets each."""
    needs: dict[int, set[Need]] = defaultdict(set)
    for need in (stage.need for stage in load.stages if stage.need and stage.need.group == group):
        if size := next((each for each in sizes if each >= need.memory), None):
            needs[size].add(need)
    return dict(needs)


def can_begin(load: Load, needs: set[Need]) -> bool:
    return any(stage.need in needs and not stage.pinned and stage.ready + stage.running for stage in load.stages)


def pods_for_tasks(inputs: SizingInputs, needs: set[Need], pods: Sequence[WorkerPod], now: float) -> int:
    """Sizes the pods of one size as if they were a group of their own, with only these tasks to run."""
    own = replace(inputs, needs=frozenset(needs), pods=pods, replicas=len(pods), others=(), supply=Supply())
    forecast = make_forecast(own, now)
    to_add, to_keep = make_claims(own, forecast, Rounds(), now).for_tasks.pods, pods_to_keep(own, forecast)
    return max(to_add, min(to_keep, len(pods)), can_begin(inputs.load, needs))


def within_budget(needed: Mapping[int, int], kept: Mapping[int, int], budget: int) -> Counter[int]:
    """One pod of each needed size comes first, from the largest down. Then the rest, and then those that are kept."""
    wanted: Counter[int] = Counter()
    for claims in ({size: min(pods, 1) for size, pods in needed.items()}, needed, kept):
        for size in sorted(claims, reverse=True):
            wanted[size] += max(min(claims[size] - wanted[size], budget - wanted.total()), 0)
    return +wanted


def spare_pods(pods: Sequence[WorkerPod], wanted: Mapping[int, int]) -> list[WorkerPod]:
    """Those that are out of date, leak, or are beyond what is wanted of their size. Busy pods are the last to be."""
    places, spare = Counter(wanted), []
    for pod in sorted(pods, key=lambda pod: (not pod.busy, not pod.joined, not pod.scheduled, pod.created)):
        if pod.outdated or pod.leaking or not places[pod.memory]:
            spare.append(pod)
        else:
            places[pod.memory] -= 1
    return spare
