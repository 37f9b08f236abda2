"""The sets of larger pods that a group has for tasks which ran out of memory, and their part of its maximum.

The sizes on offer are the spec's own, and each time twice that, up to `maxMemory`. Larger pods are not counted in
`replicas`. A group of fixed size has no forecast and no maximum to share, so it adds one at a time, as in a rollout.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from dask_autoscaler.dask_command import find_command
from dask_autoscaler.kube.objects import PodSpec
from dask_autoscaler.kube.pod_resources import pod_limits, pod_requests
from dask_autoscaler.observed import Observed
from dask_autoscaler.pods import PodPhase, WorkerPod
from dask_autoscaler.problems import QUOTA_EXCEEDED, Problem
from dask_autoscaler.quota.division import QuotaDemand, QuotaDivision, QuotaShare
from dask_autoscaler.scheduler.load import Load
from dask_autoscaler.settings import SizingPolicy
from dask_autoscaler.sizing.allocation import Pool
from dask_autoscaler.sizing.decision import Peaks
from dask_autoscaler.sizing.forecast import make_forecast
from dask_autoscaler.sizing.pod_set import PodSet, Room
from dask_autoscaler.sizing.recommendations import Rounds, pods_to_keep, recommend
from dask_autoscaler.sizing.shape import worker_memory
from dask_autoscaler.sizing.stats import LONGEST_STARTUP
from dask_autoscaler.sizing.supply import Supply
from dask_autoscaler.text import format_duration, format_memory

# A larger pod may go one beyond the maximum once no pod has been able to make way for it for this long.
_DEADLOCK_AFTER = 10.0
_FIXED_SIZE = SizingPolicy(minimum=0, maximum=1)


class SizesOnOffer(NamedTuple):
    """The memory that the worker's container can have, smallest first.

    Without `maxMemory` there is only the ordinary size. There is none if the group is not to isolate any task.
    """

    sizes: Sequence[int] = ()
    # Why `maxMemory` has no effect, if it is set and has none.
    problem: Problem | None = None
    # The most that `maxMemory` allows, and why larger sizes were last taken off the list. While they are off it, tasks
    # that need one fail without waiting.
    largest: int = 0
    last_shortage: str = ""


class LargerPodsPlan(Struct, frozen=True):
    """What to do about larger pods now, and what they leave to the ordinary ones."""

    wanted: Mapping[int, int] = {}
    # The size of each pod to add.
    to_add: Sequence[int] = ()
    spare: Sequence[WorkerPod] = ()
    places_taken: int = 0
    memory_taken: float = 0
    # How many pods of the minimum give way to a larger pod that a quota refuses.
    minimum_waived: int = 0
    # The bytes of results in each larger pod that should leave, and has any.
    results_to_take: Sequence[int] = ()
    review_at: float = math.inf

    def beside(self, ordinary: PodSet) -> PodSet:
        """The ordinary set, with what is left of the group's bounds."""
        policy, pool = ordinary.policy, ordinary.pool
        taken, waived = (0, 0) if policy.recommends_only else (self.places_taken, self.minimum_waived)
        room = ordinary.room
        in_cluster = room.pods - taken
        if room.memory < math.inf and pool.pod_memory:
            in_cluster = min(in_cluster, (room.memory - self.memory_taken) // pool.pod_memory)
        minimum = int(max(min(policy.minimum - waived, policy.maximum - taken, in_cluster), 0))
        can_relieve = any(nbytes <= pool.shape.memory_for_results for nbytes in self.results_to_take)
        pool = replace(pool, needs_recipient=pool.needs_recipient or can_relieve)
        policy = replace(policy, minimum=minimum)
        return replace(ordinary, policy=policy, pool=pool, places_taken=taken, places_in_cluster=max(in_cluster, 0))


class _Wait(NamedTuple):
    """Since when tasks have waited for the first pod of a size to join, and when they give up."""

    since: float
    deadline: float


class _Shortage(NamedTuple):
    size: int
    until: float


class LargerPods:
    """For one group. Losing what it remembers only restarts the delays."""

    def __init__(self, quotas: QuotaDivision) -> None:
        self._quotas = quotas
        # By size.
        self._recently_needed: dict[int, Peaks] = {}
        self._waits: dict[int, _Wait] = {}
        self._shortage: _Shortage | None = None
        self._why_short = "no larger pod came"
        self._blocked_since = math.inf

    def sizes_on_offer(self, observed: Observed, ordinary_memory: int) -> SizesOnOffer:
        if not observed.config.protections.memory_recovery:
            conflict = Problem("TurnedOff", "maxMemory has no effect while memoryRecovery is false: remove one of them")
            return SizesOnOffer(problem=conflict if observed.max_memory else None)
        sizes, problem = pod_sizes(observed.fleet.pod_spec, observed.max_memory)
        if not observed.may_have_pods:  # no pod will come, so no task may wait for one
            return SizesOnOffer(problem=problem)
        isolation = observed.snapshot and observed.snapshot.isolation
        if sizes and isolation and isolation.unsupported:
            problem = Problem("ProbeUnavailable", f"maxMemory has no effect for now: {isolation.unsupported}")
        sizes = sizes or (ordinary_memory,)
        shortage = self._find_shortage(observed)
        available = [size for size in sizes if shortage is None or size < shortage.size or size == sizes[0]]
        return SizesOnOffer(available, problem, sizes[-1], self._why_short)

    def plan(
        self, observed: Observed, pool: Pool, ordinary: PodSet | None, ordinary_load: float, startup: float
    ) -> LargerPodsPlan:
        """`ordinary` is None unless this process sizes the group. `ordinary_load` is the pods that its tasks fill."""
        # An evicted pod's replacement need not wait for it to go.
        present, now = [pod for pod in observed.larger_pods if not pod.terminating], observed.now
        present_memory = sum(pod.size for pod in present)
        if pool.larger_sizes and observed.scheduler.load is None:
            self._waits = {}
            return LargerPodsPlan(places_taken=len(present), memory_taken=present_memory)
        if not (pool.larger_sizes or present):
            self._recently_needed, self._waits, self._blocked_since = {}, {}, math.inf
            return LargerPodsPlan(review_at=self._shortage.until if self._shortage else math.inf)

        # 1. Size each set to its tasks. Idle pods are kept for the same delay as ordinary ones.
        policy, staying = ordinary.policy if ordinary else _FIXED_SIZE, [pod for pod in present if pod.staying]
        needed = {size: _pods_needed(observed, pool, ordinary, size) for size in pool.larger_sizes}
        delay = policy.delay(startup)
        kept = self._pods_to_keep(needed, staying, delay, now)

        # 2. Share out the maximum, of which ordinary tasks keep up to half, and then ask for quota.
        room = ordinary.room if ordinary else Room()
        maximum = int(min(policy.maximum, room.pods))
        wanted = _within_room(needed, kept, maximum - min(math.ceil(ordinary_load), maximum // 2), room.memory)
        shares = self._quota_shares(ordinary, needed, wanted) if ordinary else {}
        for size, share in shares.items():
            # The first pod is requested in any case. If it is refused to the end, that is the cause to tell the user.
            wanted[size] = min(wanted[size], max(share.pods, 1))

        # 3. Drain the pods beyond that, and add those that are missing as places come free.
        spare = _spare_pods(staying, wanted)
        usable = [pod for pod in staying if pod not in spare]
        missing = wanted - Counter(pod.size for pod in usable)
        ordinary_pods = _places_of_ordinary_pods(observed) if ordinary else 0
        free_memory = room.memory - present_memory - ordinary_pods * pool.pod_memory
        to_add = self._pods_to_add(observed, pool, missing, Room(maximum - len(present) - ordinary_pods, free_memory))

        refused = [pod for pod in usable if _is_refused_by_quota(pod) and _is_first(pod.size, usable, needed)]
        # A pod for which another is making way is on its way, however long the other's tasks take.
        on_their_way = [pod for pod in refused if pod.size in shares and shares[pod.size].donors_are_draining]
        self._follow_waits([pod for pod in usable if pod not in on_their_way], observed)

        places_taken = max(wanted.total(), len(present) + len(to_add), _taken_until_drained(observed, policy.maximum))
        memory_taken: float = max(sum(wanted.elements()), present_memory + sum(to_add))
        if not wanted and maximum == 1 and any(pod.holds_results for pod in present):
            places_taken = len(present) - 1  # the only pod can hand its results only to a second one
        if not wanted:  # nor can one that takes all the memory go before another has come
            memory_taken = min(memory_taken, room.memory - pool.pod_memory)
        return LargerPodsPlan(
            wanted=wanted,
            to_add=to_add,
            spare=spare,
            places_taken=places_taken,
            memory_taken=memory_taken,
            minimum_waived=max((math.ceil(pod.size / pool.pod_memory) for pod in refused), default=0),
            results_to_take=[pod.held_bytes for pod in present if pod.holds_results and pod not in usable],
            review_at=self._next_timer(delay, now),
        )

    def _pods_to_keep(
        self, needed: Mapping[int, int], staying: Sequence[WorkerPod], delay: float, now: float
    ) -> dict[int, int]:
        existing, before = Counter(pod.size for pod in staying), self._recently_needed
        self._recently_needed = {
            size: before.get(size, Peaks(((existing[size], now),))).after(pods, now, delay)
            for size, pods in needed.items()
        }
        return {size: min(peaks.highest(now, delay), existing[size]) for size, peaks in self._recently_needed.items()}

    def _quota_shares(
        self, ordinary: PodSet, needed: Mapping[int, int], wanted: Mapping[int, int]
    ) -> dict[int, QuotaShare]:
        """Other pods make way for the first pod of a size, and for no more. No larger pod makes way for another."""
        shares = {}
        for size, pods in wanted.items():
            pod_set = _set_of(size, ordinary)
            created, is_first = pod_set.created, _is_first(size, ordinary.observed.larger_pods, needed)
            demand = QuotaDemand(minimum=created, pods=created, needed=int(is_first), wanted=pods)
            if share := pod_set.quota_share(self._quotas, demand):
                shares[size] = share
        return shares

    def _pods_to_add(self, observed: Observed, pool: Pool, missing: Counter[int], free: Room) -> list[int]:
        """Sizes that have no pod come first, from the largest down."""
        existing = {pod.size for pod in observed.larger_pods if pod.staying}
        sizes = sorted(missing.elements(), key=lambda size: (size in existing, -size))
        fitting = sum(pods <= free.pods and memory <= free.memory for pods, memory in enumerate(accumulate(sizes), 1))
        none_can_go = pool.drain_is_blocked and _block_may_last(observed)
        is_deadlocked = not fitting and min(free) >= 0 and none_can_go and not existing >= missing.keys()
        self._blocked_since = min(self._blocked_since, observed.now) if is_deadlocked else math.inf
        return sizes[: 1 if observed.now >= self._blocked_since + _DEADLOCK_AFTER else fitting]

    def _follow_waits(self, requested: Sequence[WorkerPod], observed: Observed) -> None:
        """A pod that waits for admission keeps its place in the queue, and one with a node gets the time to start."""
        before, self._waits, timeout = self._waits, {}, observed.fleet.pending_timeout
        for size in {pod.size for pod in requested if pod.phase is not PodPhase.GATED}:
            if not any(pod.joined and pod.size >= size for pod in requested):
                since = before[size].since if size in before else observed.now
                has_node = any(pod.scheduled and pod.size == size for pod in requested)
                self._waits[size] = _Wait(since, since + (max(timeout, LONGEST_STARTUP) if has_node else timeout))

    def _find_shortage(self, observed: Observed) -> _Shortage | None:
        now, timeout = observed.now, observed.fleet.pending_timeout
        if size := min((size for size, wait in self._waits.items() if now >= wait.deadline), default=0):
            why = f"no pod with {format_memory(size)} came within the pendingTimeout of {format_duration(timeout)}"
            cause = next((pod.problem for pod in observed.larger_pods if pod.size == size and pod.problem), None)
            self._shortage = _Shortage(size, now + timeout)
            self._why_short = f"{why} ({cause.message})" if cause else why
        elif self._shortage and now >= self._shortage.until:
            self._shortage = None
        return self._shortage

    def _next_timer(self, delay: float, now: float) -> float:
        deadlock_at = self._blocked_since + _DEADLOCK_AFTER
        return min(
            deadlock_at if deadlock_at > now else math.inf,
            self._shortage.until if self._shortage else math.inf,
            *(wait.deadline for wait in self._waits.values()),
            *(peaks.next_fall(now, delay) for peaks in self._recently_needed.values()),
        )


def _set_of(size: int, ordinary: PodSet) -> PodSet:
    """What limits the ordinary pods says nothing of whether larger ones can be had."""
    pods = [pod for pod in ordinary.observed.larger_pods if pod.size == size and pod.staying]
    return replace(ordinary, size=size, pods=pods, replicas=len(pods), supply=Supply())


def _pods_needed(observed: Observed, pool: Pool, ordinary: PodSet | None, size: int) -> int:
    stages = [
        stage
        for stage in (observed.scheduler.load or Load()).stages
        if stage.need and stage.need.group == pool.name and pool.size_with(stage.need.memory) == size
    ]
    can_begin = any(stage.ready + stage.running and not stage.pinned for stage in stages)
    if ordinary is None or not stages:
        return int(can_begin)
    pod_set = _set_of(size, ordinary)
    forecast = make_forecast(pod_set)
    to_add, to_keep = recommend(pod_set, forecast, Rounds()).for_tasks.pods, pods_to_keep(pod_set, forecast)
    return max(to_add, min(to_keep, len(pod_set.pods)), can_begin)


def _within_room(needed: Mapping[int, int], kept: Mapping[int, int], places: int, memory: float) -> Counter[int]:
    """One pod of each needed size comes first, from the largest down. Then the rest, and then those that are kept."""
    wanted: Counter[int] = Counter()
    for pods_by_size in ({size: min(pods, 1) for size, pods in needed.items()}, needed, kept):
        for size in sorted(pods_by_size, reverse=True):
            fitting = min(places - wanted.total(), (memory - sum(wanted.elements())) / size if size else math.inf)
            wanted[size] += int(max(min(pods_by_size[size] - wanted[size], fitting), 0))
    return +wanted


def _spare_pods(pods: Sequence[WorkerPod], wanted: Mapping[int, int]) -> list[WorkerPod]:
    """Those that are out of date, leak, or are beyond what is wanted of their size. Busy pods are the last to be."""
    places, spare = Counter(wanted), []
    for pod in sorted(pods, key=lambda pod: (not pod.busy, not pod.joined, not pod.scheduled, pod.created)):
        if pod.outdated or pod.leaking or not places[pod.size]:
            spare.append(pod)
        else:
            places[pod.size] -= 1
    return spare


def _block_may_last(observed: Observed) -> bool:
    """Only work or an unidentified worker can block a drain for good, and either may have gone since the last plan.

    The work may be in any group: an idle and empty pod is kept by a shuffle, or to take another's results.
    """
    workers = observed.snapshot.workers if observed.snapshot else ()
    return any(each.holds_results or each.busy for each in workers) or any(pod.unidentified for pod in observed.pods)


def _is_first(size: int, pods: Sequence[WorkerPod], needed: Mapping[int, int]) -> bool:
    """Whether tasks need a pod of this size, and no pod exists that is as large."""
    return bool(needed.get(size)) and not any(pod.staying and pod.objects and pod.size >= size for pod in pods)


def _is_refused_by_quota(pod: WorkerPod) -> bool:
    return pod.problem is not None and pod.problem.reason == QUOTA_EXCEEDED


def _places_of_ordinary_pods(observed: Observed) -> int:
    return max(sum(not pod.terminating for pod in observed.replica_pods), observed.fleet.replicas)


def _taken_until_drained(observed: Observed, maximum: int) -> int:
    """A pod that was cordoned to make way keeps its place, or calling off its drain would add one past the maximum."""
    ordinary = observed.replica_pods
    leaving = sum(pod.drain is not None and not (pod.outdated or pod.terminating) for pod in ordinary)
    if not (leaving and observed.max_memory):
        return 0
    larger = sum(not pod.terminating for pod in observed.larger_pods)
    return min(larger + leaving, maximum - sum(pod.staying for pod in ordinary))


def pod_sizes(spec: PodSpec, max_memory: int) -> tuple[tuple[int, ...], Problem | None]:
    """The sizes of the worker's container, smallest first. There are none if `maxMemory` is unset or cannot work."""
    if not max_memory:
        return (), None
    if not (ordinary := worker_memory(spec)):
        fix = "set the worker container's resources.limits.memory, or Dask's --memory-limit"
        return (), Problem("NoMemoryLimit", f"maxMemory has no effect, since the pod has no limit to raise: {fix}")
    others = _memory_beside_worker(spec, ordinary)
    if (largest := max_memory - others) < ordinary:
        below = f"{format_memory(max_memory)} is below the pod's own {format_memory(ordinary + others)}"
        return (), Problem("MaxMemoryTooLow", f"maxMemory has no effect, since {below}: raise it to that or more")
    doublings = math.ceil(math.log2(largest / ordinary))
    return (*(ordinary * 2**step for step in range(doublings)), largest), None


def _memory_beside_worker(spec: PodSpec, worker_bytes: int) -> int:
    """The part of the pod that keeps its size. Init containers that end before the worker starts add nothing to it."""
    pod_level = _most_memory(replace(spec, containers=(), init_containers=()))
    if "memory" in spec.resources.limits:
        return max(pod_level - worker_bytes, 0)
    worker = find_command(spec, "worker").container
    beside = PodSpec(
        containers=tuple(container for container in spec.containers if container is not worker),
        init_containers=tuple(container for container in spec.init_containers if container.is_sidecar),
    )
    return max(_most_memory(beside), pod_level - worker_bytes)


def _most_memory(spec: PodSpec) -> int:
    return math.ceil(max(pod_requests(spec).get("memory", 0), pod_limits(spec).get("memory", 0)))
