"""Turns the larger pods that tasks call for into pods to add and to drain, within the group's `maximum`."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from dask_autoscaler.memory.inputs import MemoryInputs
from dask_autoscaler.memory.larger_pods import can_begin, needs_by_size, pods_for_tasks, spare_pods, within_budget
from dask_autoscaler.model.load import Load
from dask_autoscaler.model.memory import Need
from dask_autoscaler.model.policy import SizingPolicy
from dask_autoscaler.model.problems import QUOTA_EXCEEDED
from dask_autoscaler.model.worker_pod import PodPhase, WorkerPod
from dask_autoscaler.probe.contract import ANY_SIZE
from dask_autoscaler.retirement.causes.rebalance import REBALANCE
from dask_autoscaler.sizing.history import Peaks
from dask_autoscaler.sizing.inputs import SizingInputs
from dask_autoscaler.sizing.startup import LONGEST_STARTUP

# A larger pod may go one beyond the limit once no pod has been able to make way for it for this long.
_DEADLOCK_AFTER = 10.0
# In a group of fixed size, one larger pod at a time is added, as in a rollout.
_FIXED_SIZE = SizingPolicy(minimum=0, maximum=1)
# A need that is only remembered may hold up its tasks for this many start-up times, and at least so many seconds.
_HINT_STARTUPS, _LEAST_HINT_WAIT = 1.5, 10.0


class Awaited(NamedTuple):
    """Since when tasks have waited for a pod that has been requested, and when they give up."""

    since: float
    deadline: float


class Stall(NamedTuple):
    """Since when none of the tasks with some need has started, and how many of them are ready."""

    since: float
    ready: int


class ProvisionState(Struct, frozen=True):
    """Losing it only restarts the delays."""

    # By size: how many pods have lately been needed, and the wait for the first of them to join.
    needed: Mapping[int, Peaks] = {}
    awaited: Mapping[int, Awaited] = {}
    blocked_since: float = math.inf
    # By the bytes that the tasks need.
    stalls: Mapping[int, Stall] = {}


class Provision(Struct, frozen=True):
    """What to do about larger pods now."""

    # The size of each pod to add.
    to_add: Sequence[int] = ()
    spare: Sequence[WorkerPod] = ()
    # How much of the autoscaler's `maximum` is not available for ordinary pods.
    places_taken: int = 0
    # As in `SizingInputs`.
    refused_larger_pod: float = 0
    # The isolated tasks that ordinary pods can run.
    ordinary_needs: frozenset[Need] = frozenset()
    # The bytes of results in each larger pod that should leave, and has any.
    results_to_take: Sequence[int] = ()
    # The needs, in bytes, whose tasks have waited too long: for any need, and for one that is only remembered.
    stalled: tuple[int, ...] = ()
    stalled_hints: tuple[int, ...] = ()
    review_at: float = math.inf

    def for_ordinary_pods(self, inputs: SizingInputs) -> SizingInputs:
        """What larger pods leave to the group's ordinary ones: of its tasks, and of its maximum."""
        policy, pool = inputs.policy, inputs.pool
        taken = 0 if policy.recommends_only else self.places_taken
        can_relieve = any(size <= pool.shape.memory_for_results for size in self.results_to_take)
        refused = 0 if policy.recommends_only else self.refused_larger_pod
        minimum = min(policy.minimum - math.ceil(refused), policy.maximum - taken)
        return replace(
            inputs,
            policy=replace(policy, minimum=max(minimum, 0)),
            pool=replace(pool, needs_recipient=pool.needs_recipient or can_relieve),
            needs=frozenset({None, *self.ordinary_needs}),
            larger_pods=taken,
            refused_larger_pod=refused,
        )


def provide(
    state: ProvisionState, inputs: MemoryInputs, sizes: Sequence[int], now: float
) -> tuple[ProvisionState, Provision]:
    load, sizing, present = inputs.scheduler.load, inputs.sizing, inputs.larger_pods
    staying = [pod for pod in present if pod.staying]
    if sizes and load is None:
        return replace(state, awaited={}, stalls={}), Provision(places_taken=len(present))
    load = load or Load()
    if not (sizes or present or any(stage.need for stage in load.stages)):
        return ProvisionState(), Provision()

    # Where `adapt` sizes the group, the operator's process has the `maxMemory`, but this one buys the ordinary pods.
    sizes = sizes or [inputs.ordinary_size]
    needs = needs_by_size(load, inputs.group, sizes)
    ordinary_needs = frozenset({*needs.pop(sizes[0], ()), *_needs_of_other_groups(load, inputs)})
    needed = {
        size: pods_for_tasks(sizing, each, [pod for pod in staying if pod.memory == size], now)
        if sizing
        else int(can_begin(load, each))
        for size, each in needs.items()
    }
    policy, existing = sizing.policy if sizing else _FIXED_SIZE, Counter(pod.memory for pod in staying)
    delay = policy.delay(inputs.startup)
    peaks = {
        size: state.needed.get(size, Peaks(((existing[size], now),))).after(needed.get(size, 0), now, delay)
        for size in sizes[1:]
    }
    kept = {size: min(each.highest(now, delay), existing[size]) for size, each in peaks.items()}
    # Ordinary tasks keep up to half of the maximum.
    budget = policy.maximum - min(math.ceil(inputs.ordinary_load), policy.maximum // 2)
    wanted = within_budget(needed, kept, budget)
    spare = spare_pods(staying, wanted)
    usable = [pod for pod in staying if pod not in spare]

    missing = wanted - Counter(pod.memory for pod in usable)
    free_places = policy.maximum - len(present) - (inputs.ordinary_pods if sizing else 0)
    # `drain_is_blocked` is from the last reconcile, and the worker that could not go may have died since.
    is_stuck = inputs.drain_is_blocked and any(pod.holds_results or pod.busy for pod in inputs.pods)
    is_blocked = free_places == 0 and is_stuck and any(not existing[size] for size in missing)
    blocked_since = min(state.blocked_since, now) if is_blocked else math.inf
    deadlock_at = blocked_since + _DEADLOCK_AFTER
    free_places += now >= deadlock_at
    first_of_each = sorted(missing.elements(), key=lambda size: (existing[size] > 0, -size))
    to_add = first_of_each[: max(free_places, 0)]
    refused = [pod for pod in _refused_by_quota(usable) if needed.get(pod.memory)]
    stalls = dict(_stalls(state.stalls, load, inputs, now))
    patience = (policy.provision_timeout if sizing else 0) or inputs.policy.pending_timeout
    hint_patience = min(max(_HINT_STARTUPS * inputs.startup, _LEAST_HINT_WAIT), patience)
    deadlines = [deadlock_at, *(each.since + wait for each in stalls.values() for wait in (patience, hint_patience))]
    provision = Provision(
        to_add=to_add,
        spare=spare,
        places_taken=max(wanted.total(), len(present) + len(to_add), _taken_until_drained(inputs, policy.maximum)),
        refused_larger_pod=max((pod.memory / sizes[0] for pod in refused), default=0),
        ordinary_needs=ordinary_needs,
        results_to_take=[pod.held_bytes for pod in present if pod.holds_results and pod not in usable],
        stalled=tuple(memory for memory, each in stalls.items() if now >= each.since + patience),
        stalled_hints=tuple(memory for memory, each in stalls.items() if now >= each.since + hint_patience),
        review_at=min(
            [*(each for each in deadlines if each > now), *(each.next_fall(now, delay) for each in peaks.values())],
            default=math.inf,
        ),
    )
    if not wanted and policy.maximum == 1 and any(pod.holds_results for pod in present):
        # The only pod can hand its results only to a second one, so it takes no place itself.
        provision = replace(provision, places_taken=len(present) - 1)
    # A pod for which another is making way is on its way, however long the other's tasks take.
    is_making_way = not inputs.drain_is_blocked and any(pod.cause is REBALANCE for pod in inputs.pods)
    requested = [pod for pod in usable if not (is_making_way and pod in refused)]
    awaited = dict(_awaited(state.awaited, requested, inputs.policy.pending_timeout, now))
    return ProvisionState(peaks, awaited, blocked_since, stalls), provision


def _refused_by_quota(pods: Sequence[WorkerPod]) -> list[WorkerPod]:
    """Only a size of which no pod exists counts: ordinary pods make way for the first, and for no more."""
    largest = max((pod.memory for pod in pods if pod.objects), default=0)
    return [pod for pod in pods if pod.memory > largest and pod.problem and pod.problem.reason == QUOTA_EXCEEDED]


def _needs_of_other_groups(load: Load, inputs: MemoryInputs) -> Iterator[Need]:
    """Tasks that only have to run alone are shared among groups, and fall back, as ordinary tasks do."""
    ordinary_sizes = {pool.name: pool.pod_memory for pool in inputs.sizing.others} if inputs.sizing else {}
    for need in (stage.need for stage in load.stages if stage.need and stage.need.group != inputs.group):
        if need.memory <= min(ordinary_sizes.get(need.group, ANY_SIZE), inputs.ordinary_size):
            yield need


def _stalls(before: Mapping[int, Stall], load: Load, inputs: MemoryInputs, now: float) -> Iterator[tuple[int, Stall]]:
    """Tasks are stalled while none with their need runs or ends, and no pod for them is starting on a node."""
    starting = (pod.memory or inputs.ordinary_size for pod in inputs.pods if pod.arriving and pod.scheduled)
    largest_starting = max(starting, default=0)
    for need in sorted({stage.need for stage in load.stages if stage.need and stage.need.group == inputs.group}):
        stages = [stage for stage in load.stages if stage.need == need]
        ready, last = sum(stage.ready for stage in stages), before.get(need.memory)
        if ready and need.memory > largest_starting and not any(stage.running for stage in stages):
            yield need.memory, Stall(last.since if last and ready >= last.ready else now, ready)


def _taken_until_drained(inputs: MemoryInputs, maximum: int) -> int:
    """A pod that was cordoned to make way keeps its place, or calling off its drain would add one past the maximum."""
    ordinary = [pod for pod in inputs.pods if not pod.memory]
    leaving = sum(pod.drain is not None and not (pod.outdated or pod.terminating) for pod in ordinary)
    if not (leaving and inputs.policy.max_memory):
        return 0
    return min(len(inputs.larger_pods) + leaving, maximum - sum(pod.staying for pod in ordinary))


def _awaited(
    before: Mapping[int, Awaited], pods: Sequence[WorkerPod], timeout: float, now: float
) -> Iterator[tuple[int, Awaited]]:
    """A pod that waits for admission keeps its place in the queue, and one that has a node gets the time to start."""
    for size in {pod.memory for pod in pods if pod.phase is not PodPhase.GATED}:
        if not any(pod.joined and pod.memory >= size for pod in pods):
            since = before[size].since if size in before else now
            has_node = any(pod.scheduled and pod.memory == size for pod in pods)
            yield size, Awaited(since, since + (max(timeout, LONGEST_STARTUP) if has_node else timeout))
