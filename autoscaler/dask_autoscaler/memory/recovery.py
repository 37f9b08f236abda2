"""Gives each death a verdict on the memory that its tasks need, and tells the probe.

The probe holds a dead worker's tasks until their verdict comes, and then has each run alone in a pod of that size. It
reports those needs with the load, and `sizing/larger_pods.py` provides the pods.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from dask_autoscaler import events
from dask_autoscaler.events import Event
from dask_autoscaler.memory.deaths import DeathTracker, Diagnosis, death_event
from dask_autoscaler.observed import Observed
from dask_autoscaler.pods import WorkerPod
from dask_autoscaler.problems import Problem
from dask_autoscaler.scheduler.isolation import Death, Failure, Hold, IsolationReport, Killer, Kind, Orders, Verdict
from dask_autoscaler.scheduler.load import Load
from dask_autoscaler.sizing.larger_pods import SizesOnOffer
from dask_autoscaler.sizing.shape import Shape
from dask_autoscaler.sizing.stats import GroupStats

DEATH_SHOWN_FOR = 600.0
# A need that is only remembered may hold up its tasks for this many start-up times, and at least so many seconds.
_HINT_STARTUPS, _LEAST_HINT_WAIT = 1.5, 10.0
# The share of its limit at which a nanny kills a worker, by default.
_KILLED_AT = 0.95
# Heartbeats miss short peaks, so tasks move back only if they would leave a worker this far from its limit.
_SAFE_SHARE = 0.7
# How many tasks in a row must be small. It doubles each time, so a kind whose tasks vary does not go to and fro.
_SMALL_IN_A_ROW = 3
_MOST_DOUBLINGS = 4
_RAISE_LIMIT = "raise the workers' memory limit"


class RecoveryPlan(NamedTuple):
    """What to tell the probe, and what to report."""

    orders: Orders | None
    events: Sequence[Event]
    # The deaths that `events` report.
    deaths: Sequence[Diagnosis]
    review_at: float


class _Stall(NamedTuple):
    """Since when none of the tasks with some need has started, and how many of them are ready."""

    since: float
    ready: int


class Recovery:
    """For one group. What tasks need is kept in the probe, so losing what this remembers costs only some waiting."""

    def __init__(self) -> None:
        self._deaths = DeathTracker()
        # By pod name: until when its latest death is shown, and what is said of it.
        self._shown: dict[str, tuple[float, Problem]] = {}
        # By the bytes that the tasks need.
        self._stalls: dict[int, _Stall] = {}
        # What has been announced: verdicts by the dead worker's address, failed tasks, and tasks with large inputs.
        self._judged: set[str] = set()
        self._failures: Sequence[Failure] | None = None
        self._large_inputs: set[Event] = set()

    @property
    def latest_deaths(self) -> dict[str, Problem]:
        """By pod name."""
        return {pod: problem for pod, (_, problem) in self._shown.items()}

    def plan(self, observed: Observed, offer: SizesOnOffer, stats: GroupStats, startup: float) -> RecoveryPlan:
        report = (observed.snapshot and observed.snapshot.isolation) or IsolationReport()
        deaths, news = self._report_deaths(observed, offer)
        held = {address: diagnosis for address, diagnosis in self._deaths.diagnoses.items() if address in report.holds}
        verdicts = {
            address: _verdict(diagnosis, report.holds[address], stats.pod_memory, offer.sizes)
            for address, diagnosis in held.items()
        }
        for address in verdicts.keys() - self._judged:
            news += _announce(verdicts[address], report.holds[address], held[address].pod, offer.sizes)
        self._judged = set(verdicts)
        news += self._announce_outcomes(observed, report, offer)

        self._follow_stalls(observed, stats.pod_memory)
        autoscaling = observed.config.autoscaling if observed.config.is_autoscaled else None
        patience = (autoscaling and autoscaling.policy.provision_timeout) or observed.fleet.pending_timeout
        hint_patience = min(max(_HINT_STARTUPS * startup, _LEAST_HINT_WAIT), patience)
        stalled, stalled_hints = (self._stalled_for(seconds, observed.now) for seconds in (patience, hint_patience))
        timers = (stall.since + seconds for stall in self._stalls.values() for seconds in (patience, hint_patience))
        review_at = min([self._deaths.review_at, *(timer for timer in timers if timer > observed.now)])

        orders = _orders(observed, report, offer.sizes, stats, verdicts, stalled, stalled_hints)
        return RecoveryPlan(orders, news, deaths, review_at)

    def _report_deaths(self, observed: Observed, offer: SizesOnOffer) -> tuple[list[Diagnosis], list[Event]]:
        deaths = list(filter(_is_worth_reporting, self._deaths.follow(observed)))
        news = [death_event(diagnosis, _remedy(observed, offer)) for diagnosis in deaths]
        self._shown = {pod: (until, problem) for pod, (until, problem) in self._shown.items() if observed.now < until}
        for diagnosis, event in zip(deaths, news, strict=True):
            if not (diagnosis.vanished or diagnosis.shut_down):
                problem = Problem(event.reason, event.message, blocks_growth=False)
                self._shown[diagnosis.pod.name] = observed.now + DEATH_SHOWN_FOR, problem
        return deaths, news

    def _announce_outcomes(self, observed: Observed, report: IsolationReport, offer: SizesOnOffer) -> list[Event]:
        """What the probe has done by itself: moved tasks with large inputs to larger pods, and failed others."""
        group, news = observed.config.name, []
        for function, need in report.large_inputs.items():
            if need.group == group and (size := next((size for size in offer.sizes if size >= need.memory), None)):
                news.append(events.memory_raised_for_inputs(function, size))
        news = [event for event in news if event not in self._large_inputs]
        self._large_inputs = self._large_inputs.union(news) if offer.sizes else set()

        # The failures in the first report may have been announced by an earlier process.
        known = report.failures if self._failures is None else self._failures
        for _, _, task, memory in (each for each in report.failures if each.group == group and each not in known):
            if memory <= offer.largest:
                news.append(events.larger_pod_did_not_come(task, offer.last_shortage))
            elif observed.max_memory and not offer.problem:
                news.append(events.task_exceeds_max_memory(task, observed.max_memory))
            else:
                news.append(events.task_exceeds_pod(task, _how_to_get_more(observed, offer)))
        if observed.snapshot and observed.snapshot.isolation:
            self._failures = report.failures
        return news

    def _follow_stalls(self, observed: Observed, ordinary_memory: int) -> None:
        """Tasks are stalled while none with their need runs or ends, and no pod for them is starting on a node."""
        before, self._stalls, load = self._stalls, {}, observed.scheduler.load or Load()
        needs = sorted({stage.need for stage in load.stages if stage.need and stage.need.group == observed.config.name})
        for need in needs:
            starting = (pod.size or ordinary_memory for pod in observed.pods if pod.arriving and pod.scheduled)
            stages = [stage for stage in load.stages if stage.need == need]
            ready, last = sum(stage.ready for stage in stages), before.get(need.memory)
            if ready and need.memory > max(starting, default=0) and not any(stage.running for stage in stages):
                self._stalls[need.memory] = _Stall(last.since if last and ready >= last.ready else observed.now, ready)

    def _stalled_for(self, seconds: float, now: float) -> tuple[int, ...]:
        return tuple(memory for memory, stall in self._stalls.items() if now >= stall.since + seconds)


def _is_worth_reporting(diagnosis: Diagnosis) -> bool:
    """A drain reports the end of its own pod, and a plugin that fails is a problem of the pod."""
    death = diagnosis.death
    is_harmless = diagnosis.shut_down and not (death.running or death.lost_results)
    return diagnosis.pod.staying and not (is_harmless or death.plugin_failure)


def _remedy(observed: Observed, offer: SizesOnOffer) -> str:
    isolation = observed.snapshot and observed.snapshot.isolation
    if not (offer.sizes and isolation) or isolation.unsupported:
        return (
            offer.problem.message if offer.problem else f"To prevent this, {_RAISE_LIMIT}, or give them fewer threads"
        )
    if len(offer.sizes) > 1:
        return "As maxMemory is set, such tasks are tried again one at a time, and on larger pods if need be"
    return f"Such tasks are tried again one at a time. If one does not fit alone, {_how_to_get_more(observed, offer)}"


def _how_to_get_more(observed: Observed, offer: SizesOnOffer) -> str:
    if offer.problem:
        return f"{_RAISE_LIMIT} ({offer.problem.message})"
    if observed.fleet.max_memory is None:
        return _RAISE_LIMIT
    return (
        "raise maxMemory"
        if observed.max_memory
        else f"set spec.worker.maxMemory to allow larger pods, or {_RAISE_LIMIT}"
    )


def _verdict(diagnosis: Diagnosis, hold: Hold, ordinary_memory: int, sizes: Sequence[int]) -> Verdict:
    if diagnosis.killer is Killer.KUBELET and sizes and hold.suspects > 1:
        return Verdict(sizes[0], sizes[0])  # a larger pod would not help a full node, but fewer tasks at once may
    if not diagnosis.exceeded_limit:
        return Verdict()
    if not sizes:  # another group may have isolated the task, and can then give it more than this group's pod had
        return Verdict(ordinary_memory + 1) if hold.was_isolated and not hold.is_pinned else Verdict()
    size = diagnosis.pod.size or sizes[0]
    if diagnosis.presumed and hold.suspects == 1 and size >= sizes[-1]:
        return Verdict()  # there is no more room to give, and a guess must not fail a task sooner than Dask would
    return judge(hold, diagnosis.death, size, sizes)


def judge(hold: Hold, death: Death, size: int, sizes: Sequence[int]) -> Verdict:
    """For a worker that ran out of memory in a pod of `size`. A task that gets more than any of `sizes` fails."""
    if hold.suspects > 1 or hold.is_pinned:
        return Verdict(sizes[0], sizes[0])
    share_needed = max(death.process_bytes, hold.input_bytes) / (_KILLED_AT * death.memory_limit or size)
    larger = [offered for offered in sizes if offered > size]
    if not larger:
        # At a first death another task, or a leak, may have been to blame.
        return Verdict(size + 1 if hold.was_retry else sizes[-1], sizes[-1])
    raised = next((offered for offered in larger if offered >= share_needed * size), larger[-1])
    is_lone_outlier = hold.like_tasks_finished and not hold.other_outliers
    return Verdict(raised, sizes[0] if is_lone_outlier else raised)


def ease(kind: Kind, shape: Shape, sizes: Sequence[int]) -> int | None:
    """The smaller size that the kind's latest tasks call for, if any. 0 if they can share ordinary workers."""
    evidence = _SMALL_IN_A_ROW * 2 ** min(kind.eased, _MOST_DOUBLINGS)
    if len(kind.uses) < evidence:
        return None
    use, headroom = max(kind.uses[-evidence:]), _SAFE_SHARE * (shape.memory or sizes[0])
    if kind.idle_bytes + use * (shape.threads or 1) <= headroom:
        return 0
    smaller = (size for size in sizes if size < kind.memory)
    return next((size for size in smaller if kind.idle_bytes + use <= headroom * size / sizes[0]), None)


def _announce(verdict: Verdict, hold: Hold, pod: WorkerPod, sizes: Sequence[int]) -> Iterator[Event]:
    if (memory := verdict.task_memory) not in sizes or len(sizes) == 1:
        return
    before = pod.size or sizes[0]
    if hold.is_pinned:
        yield events.pinned_task_out_of_memory(hold.task, before)
    elif memory > before:
        yield events.memory_raised(hold.task, before, memory, for_similar_tasks=verdict.kind_memory == memory)


def _orders(
    observed: Observed,
    report: IsolationReport,
    sizes: Sequence[int],
    stats: GroupStats,
    verdicts: Mapping[str, Verdict],
    stalled: tuple[int, ...],
    stalled_hints: tuple[int, ...],
) -> Orders | None:
    if not (sizes or report.groups):
        return None
    group, staying = observed.config.name, (pod for pod in observed.pods if pod.staying)
    workers = {address: pod.size or stats.pod_memory for pod in staying for address in pod.addresses}
    if not sizes:  # another group isolates tasks, or this one did until now
        return Orders(group, workers=workers, verdicts=verdicts)

    def smaller_size(kind: Kind) -> int | None:
        holds_up_tasks = kind.is_remembered and kind.memory in stalled_hints
        return 0 if holds_up_tasks else ease(kind, stats.shape, sizes)

    # A hint changes how a run is scheduled before anything has died in it, which only `maxMemory` asks for.
    hints = observed.config.workload_profile.needs if observed.max_memory else ()
    smaller = ((kind, smaller_size(kind)) for kind in report.kinds if kind.group == group)
    return Orders(
        group,
        ceiling=sizes[-1],
        workers=workers,
        verdicts=verdicts,
        eased={kind.name: (kind.revision, size) for kind, size in smaller if size is not None},
        remembered={kind: min(memory, sizes[-1]) for kind, memory in hints},
        ordinary=sizes[0],
        resources=None if stats.shape.may_have_more_resources else stats.shape.resources,
        stalled=stalled,
    )
