"""The work that a pod would find when it joined, if it were requested now."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from dask_autoscaler.scheduler.load import Stage
from dask_autoscaler.settings import Guess
from dask_autoscaler.sizing.allocation import Pool, Share
from dask_autoscaler.sizing.demand import ROUNDING, Demand, Span, lay_out
from dask_autoscaler.sizing.estimates import EstimateSource, Objective, estimate_stages, objective_for
from dask_autoscaler.sizing.idle_pods import with_unmovable_pinned
from dask_autoscaler.sizing.pod_set import PodSet


class Forecast(Struct, frozen=True):
    """One group's share of the load. Widths and supply are counted in pods of that group."""

    objective: Objective
    tasks: int
    # Where the estimated duration of most of the tasks comes from.
    source: EstimateSource
    # From now on, with the durations that `optimizeFor` picks, and with the high end of every estimate.
    demand: Demand
    high_demand: Demand
    # What will be left of `demand` when a pod that is requested now joins.
    on_arrival: Demand
    # The pods that can take tasks, and the seconds until each starting pod should join.
    available: int
    arriving: tuple[float, ...]
    # The workers outside the group that come before its own: those that are expected, and those that have joined.
    outside: float
    joined_outside: float
    # The workers of groups with a lower priority, which do this group's work for as long as it lacks the pods.
    stand_ins: float
    # The groups that grow before this one for all of its tasks, and one that can take them all if this one cannot.
    ahead: Sequence[Pool]
    fallback: Pool | None
    # Pods that can take no new work, because they are paused, unresponsive, or full of pinned or cancelled tasks.
    occupied: int
    # Whether a thread will be free to time new tasks before a new pod could join.
    can_time_tasks: bool
    # The pods that the ready and running tasks would fill, and those that ready tasks of uncertain duration would.
    ready_width: float
    uncertain_width: float
    # Whether some ready task can run nowhere but in this group.
    indispensable: bool
    # The stages that no group or worker has the resources for.
    unservable: tuple[Stage, ...]

    @property
    def supply(self) -> float:
        return self.available + self.outside


class _Capacity(NamedTuple):
    """A set's joined pods, by whether they can take new work."""

    available: int
    occupied: int
    # The pods' worth of threads that the occupied ones lend to the tasks which they are already running.
    lent: float
    # The pods' worth of threads that cancelled tasks keep in the available ones.
    withheld: float


def make_forecast(pod_set: PodSet) -> Forecast:
    pod_set = replace(pod_set, load=with_unmovable_pinned(pod_set.load))
    stages, startup = pod_set.load.stages, pod_set.startup
    objective = objective_for(pod_set.policy, startup)

    # Which stages are this set's to run, each with the fraction of a pod that one of its tasks fills.
    shares = [pod_set.share_of(stage.resources, stage.need) for stage in stages]
    weights = {
        index: 1 / share.slots_per_pod
        for index, share in enumerate(shares)
        if share.slots_per_pod and not stages[index].pinned
    }
    tasks = sum(stages[index].tasks for index in weights)

    def in_own_pods(slots: Callable[[Share], int]) -> float:
        """Stages differ in which outside workers can run them, so this is the mean over all tasks."""
        return sum(stages[i].tasks * slots(shares[i]) * weight for i, weight in weights.items()) / max(tasks, 1)

    # Between two rounds of work, the group's place among the others is that for the tasks that it is made for.
    usual_resources = {} if pod_set.pool.is_default else pod_set.pool.shape.resources
    ahead, behind = _neighbours([shares[index] for index in weights] or [pod_set.share_of(usual_resources)])

    # How long their tasks take.
    joined_elsewhere = in_own_pods(lambda share: share.joined_slots)
    has_workers = bool(joined_elsewhere) or any(pod.has_started and pod.staying for pod in pod_set.pods)
    estimates = estimate_stages(stages, objective.assumed, startup, has_workers)
    durations = [estimate.at(pod_set.policy.profile.guess) for estimate in estimates]
    high_durations = [estimate.at(Guess.HIGH) for estimate in estimates]
    tasks_by_source: Counter[EstimateSource] = Counter()
    for index in weights:
        tasks_by_source[estimates[index].source] += stages[index].tasks

    # What there is to run them on.
    running_width = sum(stages[index].running * weight for index, weight in weights.items())
    available, occupied, lent, withheld = _capacity(pod_set, durations, running_width)
    outside, joined_outside = in_own_pods(lambda share: share.expected_slots) + lent, joined_elsewhere + lent
    outside -= withheld if tasks else 0
    arriving = _arrival_times(pod_set)

    # When they would run, and how many at once.
    most_at_once = [
        math.inf if index in weights else _slots_elsewhere(pod_set, stages[index], share)
        for index, share in enumerate(shares)
    ]
    running_here = _share_not_running_on(behind, pod_set)

    def spans_for(seconds: Sequence[float]) -> Iterator[Span]:
        for block in lay_out(stages, seconds, most_at_once):
            if block.stage in weights:
                pods = block.width * weights[block.stage] * (running_here if block.running else 1)
                yield Span(block.start, block.end, pods, block.running)

    spans = list(spans_for(durations))
    demand = Demand.of(spans)
    busy_until_arrival = sum(span.pods for span in spans if span.running and span.end > startup)
    uncertain = (index for index in weights if estimates[index].is_guess)
    return Forecast(
        objective=objective,
        tasks=tasks,
        source=max(EstimateSource, key=lambda source: tasks_by_source[source]),
        demand=demand,
        high_demand=demand if high_durations == durations else Demand.of(spans_for(high_durations)),
        on_arrival=_left_at(startup, spans, available + outside, arriving),
        available=available,
        arriving=arriving,
        outside=outside,
        joined_outside=joined_outside,
        stand_ins=in_own_pods(lambda share: share.stand_in_slots),
        ahead=ahead,
        fallback=next((pool for pool in behind if not pool.shortage), None),
        occupied=occupied,
        can_time_tasks=available + joined_outside > busy_until_arrival + ROUNDING,
        ready_width=sum((stages[index].ready + stages[index].running) * weights[index] for index in weights),
        uncertain_width=sum(stages[index].ready * weights[index] for index in uncertain),
        indispensable=any(stages[index].ready and not shares[index].expected_slots for index in weights),
        unservable=tuple(stage for stage, share in zip(stages, shares, strict=True) if not share.servable),
    )


def _capacity(pod_set: PodSet, durations: Sequence[float], running_width: float) -> _Capacity:
    """A pod is occupied if it is paused, unresponsive, or full of pinned or cancelled tasks."""
    joined, slots = [pod for pod in pod_set.pods if pod.has_started and pod.staying], pod_set.pool.shape.slots({})
    full_workers = _full_of_pinned_tasks(pod_set, durations)
    full = [pod for pod in joined if not full_workers.isdisjoint(pod.addresses)]
    stalled = [
        pod
        for pod in joined
        if any(worker.stalled for worker in pod.workers) and full_workers.isdisjoint(pod.addresses)
    ]
    # A pod that is full of pinned tasks may still be running others, which it was given ahead of those.
    running_pinned = sum(stage.running for stage in pod_set.load.stages if stage.pinned) / slots
    lent_by_full = min(running_width, max(len(full) - running_pinned, 0))
    lent_by_stalled = sum(pod.running_tasks / slots for pod in stalled)
    occupied = len(full) + len(stalled)
    hampered = (pod for pod in joined if any(worker.cancelled_threads for worker in pod.workers))
    available = (pod for pod in hampered if pod not in stalled and pod not in full)
    withheld = sum(worker.cancelled_threads for pod in available for worker in pod.workers) / slots
    return _Capacity(len(joined) - occupied, occupied, lent_by_stalled + lent_by_full, withheld)


def _neighbours(shares: Sequence[Share]) -> tuple[list[Pool], list[Pool]]:
    """The pools that are ahead of the group, and those that are behind it, in every one of these shares."""
    first, *rest = {id(share): share for share in shares}.values()
    ahead = [pool for pool in first.ahead if all(pool in share.ahead for share in rest)]
    return ahead, [pool for pool in first.behind if all(pool in share.behind for share in rest)]


def _share_not_running_on(pools: Sequence[Pool], pod_set: PodSet) -> float:
    """A running task cannot move, so one that runs on a pool behind this group is no reason for a pod here.

    Tasks on such a pool's minimum are left in, because its minimum counts as supply.
    """
    elsewhere = 0
    for pool in pools:
        running = sum(worker.running for worker in pod_set.workers if worker.address in pool.addresses)
        elsewhere += max(running - min(pool.minimum, pool.capacity) * pool.shape.slots({}), 0)
    return 1 - elsewhere / sum(worker.running for worker in pod_set.workers) if elsewhere else 1


def _pinned_threads(pod_set: PodSet) -> int:
    return sum(worker.threads for worker in pod_set.workers if worker.address in pod_set.load.pinned_workers)


def _full_of_pinned_tasks(pod_set: PodSet, durations: Sequence[float]) -> frozenset[str]:
    """The workers that have pinned tasks, if those will keep them busy until a new pod could join."""
    stages = zip(pod_set.load.stages, durations, strict=True)
    work = sum(stage.ready * seconds for stage, seconds in stages if stage.pinned and seconds < math.inf)
    return pod_set.load.pinned_workers if work >= pod_set.startup * _pinned_threads(pod_set) else frozenset()


def _slots_elsewhere(pod_set: PodSet, stage: Stage, share: Share) -> int:
    """How many tasks can run at once, for a stage that new pods of this group would not help."""
    if stage.pinned:
        return _pinned_threads(pod_set) or sum(worker.threads for worker in pod_set.workers) or 1
    return share.expected_slots


def _arrival_times(pod_set: PodSet) -> tuple[float, ...]:
    """A pod that is N seconds late is expected in N more, and is not counted once a new pod would be quicker."""
    starting = (pod for pod in pod_set.pods if pod.staying and not pod.has_started and not pod.problem)
    waits = (abs(pod.created + pod_set.startup - pod_set.now) for pod in starting)
    return tuple(sorted(seconds for seconds in waits if seconds <= pod_set.startup + 1))


def _left_at(moment: float, spans: Sequence[Span], supply: float, arriving: Sequence[float]) -> Demand:
    """The demand that is left at `moment`. Capacity is freed whenever a pod joins or a running task ends."""
    running = [span for span in spans if span.running]
    freed_at: dict[float, float] = defaultdict(float, {moment: 0})
    for time, pods in [(time, 1.0) for time in arriving] + [(span.end, span.pods) for span in running]:
        freed_at[min(time, moment)] += pods
    unstarted = Demand.of(span for span in spans if not span.running)
    free, since = supply - sum(span.pods for span in running), 0.0
    for time in sorted(freed_at):
        unstarted = unstarted.after(time - since, max(free, 0))
        free, since = free + freed_at[time], time
    still_running = (Span(0, span.end - moment, span.pods) for span in running if span.end > moment)
    return Demand.of([*unstarted.spans, *still_running])
