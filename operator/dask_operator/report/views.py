"""A report. These are the fields of `report -o json`, and are stable."""

from datetime import datetime

from dask_autoscaler.model.objects import Json, Model


class Totals(Model, frozen=True):
    """`cost` and `idle_cost` are None without prices. Idle means idle or held."""

    pod_seconds: float
    pod_seconds_by_state: dict[str, float]
    task_seconds: float
    # For how long any task waited for a worker; and that time for each task, added up.
    queuing_seconds: float
    task_waiting_seconds: float
    cost: float | None
    idle_cost: float | None

    @property
    def idle_share(self) -> float:
        return (self.pod_seconds_by_state["idle"] + self.pod_seconds_by_state["held"]) / (self.pod_seconds or 1)


class Point(Model, frozen=True):
    """Averages, in pods, from `time` to the next point."""

    time: datetime
    size: float
    busy: float
    load: float


class DecisionView(Model, frozen=True):
    """A change of size, or for old times several."""

    time: datetime
    before: int
    after: int
    reason: str
    why: str
    changes: int


class Run(Model, frozen=True):
    """What some work cost, in fact or in a replay."""

    seconds_waited: float
    pod_seconds: float
    cost: float | None
    finished: bool


class Replays(Model, frozen=True):
    """Over the stretch that was replayed, which may be shorter than the report's."""

    since: datetime
    until: datetime
    recorded: Run
    unchanged: Run
    settings: Json
    what_if: Run | None


class Suggestion(Model, frozen=True):
    """Settings whose replay was better than the one with no change."""

    group: str
    settings: Json
    unchanged: Run
    changed: Run


class GroupUsage(Model, frozen=True):
    """With no name given, a report has only each group's totals."""

    name: str
    totals: Totals
    recorded_until: datetime
    points: list[Point] = []
    decisions: list[DecisionView] = []
    replays: Replays | None = None


class ClusterUsage(Model, frozen=True):
    """A DaskCluster's or a DaskJob's."""

    namespace: str
    name: str
    kind: str
    totals: Totals
    groups: list[GroupUsage]
    suggestions: list[Suggestion]


class NamespaceUsage(Model, frozen=True):
    """The sum of its clusters and jobs."""

    name: str
    totals: Totals


class UsageReport(Model, frozen=True):
    """Both lists begin with the most expensive."""

    since: datetime
    until: datetime
    detailed: bool
    clusters: list[ClusterUsage]
    namespaces: list[NamespaceUsage]
    # What the figures leave out, in words.
    notes: list[str]
