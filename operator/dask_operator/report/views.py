"""The parts of a report, and how usage is added up and priced. The fields are those of `report -o json`, and stable."""

from collections.abc import Mapping, Sequence
from datetime import datetime

from dask_autoscaler.kube.objects import Json, Model
from dask_autoscaler.usage.history import WORKER, Sum
from dask_autoscaler.usage.record import INCIDENTS, total


class Incidents(Model, frozen=True):
    """How often each happened. `out_of_memory` is a part of `deaths`, and `preemptions` include other evictions."""

    deaths: int
    out_of_memory: int
    preemptions: int
    fallbacks: int
    tasks_redone: int
    results_lost: int
    memory_failures: int


class Totals(Model, frozen=True):
    """Sums over the report's time range. The costs are None without prices. `idle_cost` includes `held` pods.

    The figures before `runs` are those of worker pods alone.
    """

    pod_seconds: float
    pod_seconds_by_state: dict[str, float]
    task_seconds: float
    # The wall time in which at least one task waited for a thread, and the waiting time summed over all tasks.
    queuing_seconds: float
    task_waiting_seconds: float
    cost: float | None
    idle_cost: float | None
    runs: int
    # The part of `pod_seconds` before a pod had a node.
    unscheduled_seconds: float
    scheduler_seconds: float
    scheduler_cost: float | None
    runner_seconds: float
    runner_cost: float | None
    total_cost: float | None
    incidents: Incidents

    @property
    def idle_share(self) -> float:
        return (self.pod_seconds_by_state["idle"] + self.pod_seconds_by_state["held"]) / (self.pod_seconds or 1)


class Point(Model, frozen=True):
    """One point of a chart: averages, in pods, from `time` until the next point."""

    time: datetime
    size: float
    busy: float
    load: float


class DecisionView(Model, frozen=True):
    """A change of a group's size. Old changes are merged, and `changes` says how many this one stands for."""

    time: datetime
    before: int
    after: int
    reason: str
    why: str
    changes: int


class Run(Model, frozen=True):
    """What the recorded work cost, either as it happened or in a replay."""

    seconds_waited: float
    pod_seconds: float
    cost: float | None
    finished: bool


class Suggestion(Model, frozen=True):
    """Other settings for a group's autoscaler, and how a replay went with and without them."""

    group: str
    settings: Json
    unchanged: Run
    changed: Run


class Replays(Model, frozen=True):
    """A group's actual and replayed runs. `since` to `until` may be shorter than the report's time range."""

    since: datetime
    until: datetime
    recorded: Run
    unchanged: Run
    settings: Json
    what_if: Run | None
    # Whether `unchanged` is near enough to `recorded` for anything to be concluded from a replay.
    faithful: bool
    # All the settings that were replayed in search of a suggestion.
    tried: list[Suggestion]


class MemoryUse(Model, frozen=True):
    """Of one pod. The use is that of its worker processes."""

    requested_bytes: int | None
    peak_bytes: int | None
    mean_bytes: int | None


class CpuUse(Model, frozen=True):
    """Of one pod. The use is that of its worker processes."""

    requested_cores: float | None
    peak_cores: float | None
    mean_cores: float | None


class PodSuggestion(Model, frozen=True):
    """Other requests, or another number of threads, for one pod. A `saving` below 0 is a cost."""

    requests: dict[str, str]
    threads: int | None
    saving: float | None
    # The share saved of each resource, or of the `pods` as a whole.
    saved_shares: dict[str, float]
    why: str

    @property
    def change(self) -> str:
        return f"{self.threads} threads each" if self.threads else f"requests of {format_pairs(self.requests)}"


class GroupUsage(Model, frozen=True):
    """One worker group's usage. `points`, `decisions` and `replays` are filled in only in a detailed report."""

    name: str
    totals: Totals
    recorded_until: datetime
    points: list[Point] = []
    decisions: list[DecisionView] = []
    replays: Replays | None = None
    memory: MemoryUse | None = None
    cpu: CpuUse | None = None
    pod_suggestion: PodSuggestion | None = None
    why_no_pod_suggestion: str = ""


class RunUsage(Model, frozen=True):
    """One cluster or job, from its first pod to its last. Old runs that are kept as one sum have `totals.runs` > 1."""

    since: datetime
    until: datetime
    totals: Totals


class ClusterUsage(Model, frozen=True):
    """The usage of all the DaskClusters, or all the DaskJobs, that had one name."""

    namespace: str
    name: str
    kind: str
    totals: Totals
    groups: list[GroupUsage]
    suggestions: list[Suggestion]
    # The oldest first, and only in a detailed report.
    runs: list[RunUsage] = []


class NamespaceUsage(Model, frozen=True):
    """The sum over a namespace's clusters and jobs."""

    name: str
    totals: Totals


class LabelUsage(Model, frozen=True):
    """The sum over the clusters and jobs that have one value of a label. The value is None for those without it."""

    key: str
    value: str | None
    totals: Totals


class UsageReport(Model, frozen=True):
    """A whole report. `clusters` and `namespaces` are sorted with the most expensive first."""

    since: datetime
    until: datetime
    detailed: bool
    clusters: list[ClusterUsage]
    namespaces: list[NamespaceUsage]
    # Sentences that say what the figures leave out.
    notes: list[str]
    labels: list[LabelUsage] = []
    prices: dict[str, float] = {}


def format_pairs(pairs: Mapping[str, object]) -> str:
    """As `--what-if` and `--price` take them."""
    return ",".join(f"{name}={value}" for name, value in pairs.items())


Prices = Mapping[str, float]
GIB = 2**30
_PRICED_PER_GIB = ("memory", "ephemeral-storage", "hugepages-")


def price_per_second(requests: Mapping[str, float], prices: Prices) -> float:
    units = {name: amount / GIB if name.startswith(_PRICED_PER_GIB) else amount for name, amount in requests.items()}
    return sum(price * units.get(name, 0) for name, price in prices.items()) / 3600


def cost_of(row: Sum, prices: Prices) -> float:
    return _cost(row, row.use.billed_seconds, row.use.extra_memory, prices)


def _idle_cost_of(row: Sum, prices: Prices) -> float:
    return _cost(row, row.use.idle + row.use.held, row.use.idle_extra_memory, prices)


def _cost(row: Sum, pod_seconds: float, extra_gib_seconds: float, prices: Prices) -> float:
    """Prices every pod as an ordinary one, and adds the extra memory of the larger ones."""
    return pod_seconds * price_per_second(row.requests, prices) + extra_gib_seconds * prices.get("memory", 0) / 3600


def totals_of(rows: Sequence[Sum], prices: Prices) -> Totals:
    workers = [row for row in rows if row.component == WORKER]
    schedulers = [row for row in rows if row.component == "scheduler"]
    runners = [row for row in rows if row.component == "runner"]
    use = total(row.use for row in workers).rounded()

    def cost(paid_for: Sequence[Sum]) -> float | None:
        return round(sum(cost_of(row, prices) for row in paid_for), 6) if prices else None

    idle_cost = sum(_idle_cost_of(row, prices) for row in workers)
    return Totals(
        pod_seconds=round(use.pod_seconds, 2),
        pod_seconds_by_state=use.by_state,
        task_seconds=use.tasks,
        queuing_seconds=use.queuing,
        task_waiting_seconds=use.waiting,
        cost=cost(workers),
        idle_cost=round(idle_cost, 6) if prices else None,
        runs=sum(row.runs for row in rows),
        unscheduled_seconds=use.unscheduled,
        scheduler_seconds=round(sum(row.use.busy for row in schedulers), 2),
        scheduler_cost=cost(schedulers),
        runner_seconds=round(sum(row.use.busy for row in runners), 2),
        runner_cost=cost(runners),
        total_cost=cost(rows),
        incidents=Incidents(*(round(getattr(use, name)) for name in INCIDENTS)),
    )
