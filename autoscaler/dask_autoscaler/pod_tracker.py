"""Keeps one record for each of a group's pods, for what only a pod's past can tell.

`pods.py` has the phases, and the table of what each counts as and when it times out. The tracker times
them. All its times run from when it first saw their cause, so forgetting the records only restarts the waits. A pod's
own timestamps would not do: none says when its scheduling gates were removed.
"""

import bisect
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from dask_autoscaler import events
from dask_autoscaler.events import Event
from dask_autoscaler.kube.objects import DELETION_COST
from dask_autoscaler.observed import FleetView, Observed
from dask_autoscaler.pods import Arrival, Start, Timeout, WorkerPod
from dask_autoscaler.problems import UNSCHEDULABLE, Problem
from dask_autoscaler.restarts import Excuse, as_explained, find_excuse, find_plugin_failures
from dask_autoscaler.scheduler.snapshot import Snapshot, Worker
from dask_autoscaler.text import format_bytes, format_duration

# A pod that is older than this and has no node is taken to be waiting for one.
_JUST_CREATED = 10.0
# How long a pod's workers are expected back. `client.restart()` waits as long by default.
TIME_TO_RETURN = 120.0
# Long enough for someone to read a failing pod's log, and for a passing fault to clear.
FAILING_TIMEOUT = 30.0
# With no pod that works, the spec is the likelier cause. But a group's first pod can land on a bad node too.
ALL_FAILING_TIMEOUT = 120.0
MAX_BACKOFF_FACTOR = 8
# While no work waits, the kubelet's first back-offs are sat out: a new pod might not get the old one's node.
_IDLE_BACK_OFF = 30.0
# At most this many pods are deleted before they are checked against a fresh snapshot again.
DELETIONS_PER_SNAPSHOT = 32
# A fall of less than this share of a paused worker's memory is noise.
_LEAST_FALL = 0.01
# A pod's deletion cost rises by a step at each of these sizes of its results. Karpenter counts a step as one more pod.
_COST_THRESHOLDS, _COST_STEP = (10**6, 10**7, 10**8, 10**9, 10**10, 10**11), 2**27
_COSTS = {str(steps * _COST_STEP): steps * _COST_STEP for steps in range(len(_COST_THRESHOLDS) + 1)}
# Each change of the cost is a write, so it follows the results only once they have been larger or smaller for so long.
_COST_RISES_AFTER, _COST_FALLS_AFTER = 10.0, 60.0


class Overdue(NamedTuple):
    """A pod that has gone too long without a worker. Once it is deleted, its ReplicaSet makes another."""

    pod: WorkerPod
    timeout: Timeout
    problem: Problem


@dataclass
class Tracked:
    """What one look at the pods has shown."""

    # With what only their past can tell.
    pods: list[WorkerPod] = field(default_factory=list)
    # Of ordinary pods: those that have just joined, and those that were called off while they waited for a node.
    arrivals: list[Arrival] = field(default_factory=list)
    abandoned: list[Start] = field(default_factory=list)
    overdue: list[Overdue] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    # When the next timeout ends.
    review_at: float = math.inf


@dataclass
class _Record:
    """It goes by the UID of the pod's Deployment, and so outlasts the replacement of a stuck pod."""

    is_larger: bool
    # The UID of its latest Kubernetes pod.
    object_uid: str = ""
    # Set until a worker has joined and set up its plugins.
    start: Start | None = None
    # Until when its workers are expected back. That is infinite while they are there.
    workers_expected_until: float = -math.inf
    worker_seen_at: float = -math.inf
    excuse: Excuse | None = None
    # Its deletion cost, and since when its results have called for another.
    deletion_cost: int = 0
    cost_differs_since: float = math.inf
    # By the address of each worker that is paused.
    pauses: dict[str, "_Pause"] = field(default_factory=dict)
    # When each timeout began. It begins again for a new pod, and for one that gets a node and must pull its image.
    timers: dict[tuple[Timeout, str, bool], float] = field(default_factory=dict)
    # Each replacement doubles that timeout for the next pod, until a worker joins.
    backoff: dict[Timeout, int] = field(default_factory=dict)
    join_problem: Problem | None = None


class PodTracker:
    """For one group."""

    def __init__(self) -> None:
        self._records: dict[str, _Record] = {}
        # Whether workers have no scheduler to join, and when that was last so.
        self._is_scheduler_missing, self._scheduler_missed_at = False, -math.inf

    @property
    def join_problem(self) -> Problem | None:
        """Kubernetes sees nothing wrong with a pod that never joins, so this is reported while the next one tries."""
        return next((record.join_problem for record in self._records.values() if record.join_problem), None)

    def track(self, observed: Observed) -> Tracked:
        snapshot, now = observed.snapshot, observed.now
        tracked, before, self._records = Tracked(), self._records, {}
        tracked.events += _evictions_by_kubelet(before.values(), observed.fleet)
        self._follow_scheduler(observed)
        plugin_failures = find_plugin_failures(observed)
        # Over HTTP alone, a busy scheduler gives only its workers' names.
        details = snapshot if all(pod.described for pod in observed.pods) else None
        for shown in observed.pods:
            pod, is_new = shown, shown.uid not in before
            record = self._records[pod.uid] = _first_record(pod, now) if is_new else before.pop(pod.uid)
            record.object_uid = pod.objects[0].uid if pod.objects else record.object_uid
            if snapshot:
                _follow_workers(record, pod, now)
                failure = plugin_failures.get(pod.uid)
                record.excuse = find_excuse(pod, failure, record.worker_seen_at, self._scheduler_missed_at)
                pod = as_explained(shown, record.excuse, failure)
                _follow_start(record, pod, is_new, snapshot, now, tracked)
            else:
                _follow_start_unseen(record, pod, is_new, now)
            if details:
                _follow_pauses(record, pod, details, observed.fleet.paused_timeout, now, tracked)
                _follow_deletion_cost(record, pod, now, tracked)
            tracked.pods.append(_with_past(pod, record))

        called_off = (record.start for record in before.values() if record.start and not record.is_larger)
        tracked.abandoned = [start for start in called_off if start.waited_for_node]
        spec_works = any(pod.has_started and pod.staying and not (pod.outdated or pod.problem) for pod in tracked.pods)
        for pod in tracked.pods:
            record = self._records[pod.uid]
            _follow_timers(record, pod, dict(_time_limits(record, pod, observed, spec_works)), now, tracked)
        del tracked.overdue[DELETIONS_PER_SNAPSHOT:]
        return tracked

    def note_replaced(self, overdue: Overdue) -> None:
        record = self._records[overdue.pod.uid]
        record.backoff[overdue.timeout] = min(2 * record.backoff.get(overdue.timeout, 1), MAX_BACKOFF_FACTOR)
        if overdue.timeout is Timeout.JOIN:
            record.join_problem = overdue.problem

    def _follow_scheduler(self, observed: Observed) -> None:
        outage = observed.scheduler.outage
        was_missing, self._is_scheduler_missing = self._is_scheduler_missing, bool(outage and not outage.slow)
        if was_missing or self._is_scheduler_missing:
            self._scheduler_missed_at = observed.now


def _first_record(pod: WorkerPod, now: float) -> _Record:
    """A pod that is running already may have had workers, and a deletion cost, before we started."""
    stored = pod.objects[0].metadata.annotations.get(DELETION_COST, "") if pod.objects else ""
    return _Record(pod.is_larger, worker_seen_at=now if pod.running else -math.inf, deletion_cost=_COSTS.get(stored, 0))


def _evictions_by_kubelet(records: Iterable[_Record], fleet: FleetView) -> list[Event]:
    """Such a pod shows its cause only after its workers have gone, and they may have left in good order."""
    evicted = [pod for pod in fleet.finished if pod.eviction_by_kubelet]
    ours = {record.object_uid: record for record in records} if evicted else {}
    found = [pod for pod in evicted if pod.uid in ours]
    for pod in found:
        ours[pod.uid].object_uid = ""
    return [events.pod_evicted(pod) for pod in found]


def _with_past(pod: WorkerPod, record: _Record) -> WorkerPod:
    if record.deletion_cost:
        pod = replace(pod, deletion_cost=record.deletion_cost)
    if not pod.has_started:
        return replace(pod, start=record.start, returning=not pod.joined and record.workers_expected_until > -math.inf)
    if not record.pauses:
        return pod
    pauses = (record.pauses.get(worker.address) for worker in pod.workers if worker.paused)
    worst = max((pause for pause in pauses if pause and pause.problem), key=lambda pause: pause.is_leak, default=None)
    return replace(pod, problem=worst.problem, leaking=worst.is_leak) if worst else pod


# Starting and restarting


def _follow_start(
    record: _Record, pod: WorkerPod, is_new: bool, snapshot: Snapshot, now: float, tracked: Tracked
) -> None:
    start, record.start = record.start, None
    if pod.has_started and start and not record.is_larger:
        task_seconds = snapshot.meter.task_seconds if snapshot.meter else {}
        arrival = start.arrival(now, max(task_seconds.get(address, 0) for address in pod.addresses))
        tracked.arrivals += [arrival] if arrival else []
    elif pod.staying and not pod.has_started and not pod.unidentified:
        record.start = _after_seeing(start or _begin_start(pod, is_new, now), pod, now)


def _follow_start_unseen(record: _Record, pod: WorkerPod, is_new: bool, now: float) -> None:
    """A cluster's first pods start beside its scheduler. One that crashes meanwhile may only lack a scheduler."""
    if record.start or (is_new and not pod.running):
        start = record.start or _begin_start(pod, is_new, now)
        record.start = replace(_after_seeing(start, pod, now), failure=start.failure, could_join_since=math.inf)


def _begin_start(pod: WorkerPod, is_new: bool, now: float) -> Start:
    created = (pod.object.created if pod.object else pod.created) + 1  # it is rounded down to the second
    # An old pod that already has a node may have waited for one, or for admission, while we were not running.
    seen_from_start = not pod.running and (not pod.scheduled or now < created + _JUST_CREATED)
    return Start(min(now, created), timed=seen_from_start and is_new)


def _after_seeing(start: Start, pod: WorkerPod, now: float) -> Start:
    problem, held = pod.problem, pod.phase.is_held
    failure = problem if problem and problem.blocks_growth and not pod.refused else start.failure
    failure = None if pod.backing_off else failure
    # A scheduler other than the default one may leave a pod waiting without calling it unschedulable.
    is_late_for_node = not (held or start.held) and start.scheduled_at is None and now > start.since + _JUST_CREATED
    is_unschedulable = problem is not None and problem.reason == UNSCHEDULABLE
    return Start(
        since=now if start.held and not held else start.since,
        scheduled_at=now if start.scheduled_at is None and pod.scheduled else start.scheduled_at,
        waited_for_node=start.waited_for_node or is_unschedulable or is_late_for_node,
        held=held,
        failure=failure,
        timed=start.timed and failure is None,
        could_join_since=min(start.could_join_since, now),
        setting_up_since=min(start.setting_up_since, now) if pod.joined else math.inf,
    )


def _follow_workers(record: _Record, pod: WorkerPod, now: float) -> None:
    """Tells a pod whose worker is restarting, as after a `--lifetime` or a nanny's kill, from one that is new."""
    if pod.joined or record.workers_expected_until == math.inf:
        record.worker_seen_at = now
    until = min(record.workers_expected_until, now + TIME_TO_RETURN)
    is_expected = pod.running and pod.arriving and now < until
    record.workers_expected_until = math.inf if pod.joined else until if is_expected else -math.inf


# Going too long without a worker


def _time_limits(
    record: _Record, pod: WorkerPod, observed: Observed, spec_works: bool
) -> Iterator[tuple[Timeout, float]]:
    """Those of the phase's timeouts that run now, each with its length before any backoff."""
    fleet = observed.fleet
    can_tell_of_joining = observed.snapshot is not None and fleet.join_timeout < math.inf
    # An unidentified pod may hold a worker that we could not match.
    for timeout in () if pod.unidentified else pod.phase.timeouts:
        if timeout is Timeout.PENDING:
            is_hopeless = pod.node_state.is_not_ready and fleet.pending_timeout < math.inf
            yield timeout, min(fleet.pending_timeout, FAILING_TIMEOUT if is_hopeless else math.inf)
        elif timeout is Timeout.JOIN and can_tell_of_joining and not pod.problem:
            yield timeout, fleet.join_timeout
        elif timeout is Timeout.FAILING and can_tell_of_joining and not pod.outdated:
            yield timeout, min(FAILING_TIMEOUT if spec_works else ALL_FAILING_TIMEOUT, fleet.join_timeout)
        elif timeout is Timeout.BACK_OFF and can_tell_of_joining:
            can_wait = record.excuse is Excuse.BY_DESIGN and not observed.is_worker_awaited
            yield timeout, _IDLE_BACK_OFF if can_wait else 0


def _follow_timers(record: _Record, pod: WorkerPod, limits: dict[Timeout, float], now: float, tracked: Tracked) -> None:
    if pod.has_started or not pod.staying:
        record.backoff, record.join_problem = {}, None
    before, record.timers, overdue = record.timers, {}, None
    for timeout, seconds in limits.items():
        key = timeout, pod.name, pod.scheduled
        since = record.timers[key] = before.get(key, now)
        deadline = since + seconds * record.backoff.get(timeout, 1)
        tracked.review_at = min(tracked.review_at, deadline)
        if now >= deadline:
            overdue = Overdue(pod, timeout, Problem(timeout.value, _why_replaced(record, pod, timeout, now - since)))
    tracked.overdue += [overdue] if overdue else []


def _why_replaced(record: _Record, pod: WorkerPod, timeout: Timeout, seconds: float) -> str:
    waited = format_duration(seconds)
    if timeout is Timeout.BACK_OFF:
        return f"Replaced pod {pod.name}, so that a new worker starts at once: {record.excuse}"
    if timeout is Timeout.JOIN:
        fix = "a worker's log shows why; check its command, the scheduler's address and NetworkPolicies"
        return f"pod {pod.name} ran for {waited} without joining, and was replaced: {fix}"
    node = f" on node {pod.node}" if pod.scheduled else ""
    what = f"was pending for {waited}" if timeout is Timeout.PENDING else f"kept failing for {waited}"
    cause = f" ({pod.problem.reason}: {pod.problem.message})" if pod.problem else ""
    return f"Replaced pod {pod.name}{node}: it {what}{cause}"


# What evicting the pod would cost


def _follow_deletion_cost(record: _Record, pod: WorkerPod, now: float, tracked: Tracked) -> None:
    cost = bisect.bisect(_COST_THRESHOLDS, pod.held_bytes) * _COST_STEP
    if cost == record.deletion_cost:
        record.cost_differs_since = math.inf
        return
    record.cost_differs_since = min(record.cost_differs_since, now)
    due = record.cost_differs_since + (_COST_RISES_AFTER if cost > record.deletion_cost else _COST_FALLS_AFTER)
    if now >= due:
        record.deletion_cost, record.cost_differs_since = cost, math.inf
    else:
        tracked.review_at = min(tracked.review_at, due)


# Staying paused. Dask pauses a worker at 80% of its memory limit and restarts it at 95%, and can leave it in between.


class _Pause(Struct, frozen=True):
    """One worker's time in a pause, `since` it last made progress."""

    since: float
    running: int
    task_seconds: float
    # What its memory must fall below: at first its peak, then its lowest so far, so that mere swings are no progress.
    level: int
    has_fallen: bool = False
    # Set once the timeout has passed. It keeps its figures, so that the status does not change with each heartbeat.
    problem: Problem | None = None
    is_leak: bool = False

    def after_seeing(self, worker: Worker, task_seconds: float, now: float) -> "_Pause":
        # Without the probe, only the number of running tasks shows that one has ended.
        if (worker.running, task_seconds) != (self.running, self.task_seconds):
            return _Pause(now, worker.running, task_seconds, worker.process_bytes)
        if worker.process_bytes < (1 - _LEAST_FALL) * self.level:
            return _Pause(now, worker.running, task_seconds, worker.process_bytes, has_fallen=True)
        return self if self.has_fallen else replace(self, level=max(self.level, worker.process_bytes))


def _follow_pauses(
    record: _Record, pod: WorkerPod, snapshot: Snapshot, timeout: float, now: float, tracked: Tracked
) -> None:
    before, record.pauses = record.pauses, {}
    for worker in (worker for worker in pod.workers if worker.paused and pod.staying):
        pause = before.get(worker.address) or _Pause(now, worker.running, 0, worker.process_bytes)
        task_seconds = snapshot.meter.task_seconds.get(worker.address, 0) if snapshot.meter else pause.task_seconds
        pause = pause.after_seeing(worker, task_seconds, now)
        if now < pause.since + timeout:
            pause = replace(pause, problem=None, is_leak=False)
            tracked.review_at = min(tracked.review_at, pause.since + timeout)
        elif pause.problem is None or pause.is_leak != _is_leak(worker):
            problem = _why_paused(pod, worker, timeout)
            pause = replace(pause, problem=problem, is_leak=_is_leak(worker))
            tracked.events.append(events.worker_paused(problem, pause.is_leak))
        record.pauses[worker.address] = pause


def _is_leak(worker: Worker) -> bool:
    """Where most of the memory is results, they would fill a new worker just the same."""
    return worker.unmanaged_bytes > worker.process_bytes / 2


def _why_paused(pod: WorkerPod, worker: Worker, timeout: float) -> Problem:
    what = (
        f"a worker in pod {pod.name} has been paused for {format_duration(timeout)} (pausedTimeout) with no task "
        f"finished, and uses {format_bytes(worker.process_bytes)} of its {format_bytes(worker.memory_limit)}"
    )
    if _is_leak(worker):
        unmanaged = format_bytes(worker.unmanaged_bytes)
        why = f"{unmanaged} is unmanaged memory, so the pod is replaced: look for a leak, or raise the memory limit"
    else:
        why = "most of that is its own results, so a new pod would not help: add pods or memory, or let it spill"
    return Problem("WorkerPaused", f"{what}; {why}", blocks_growth=False)
