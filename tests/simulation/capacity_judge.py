"""The promises about who gets pods. The judge samples the models once a second, and never the planner's state."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from dask_autoscaler.settings import SizingPolicy
from dask_autoscaler.simulation.tasks import SimWorker
from harness.simulation.dask import GpuTask
from harness.simulation.kubernetes import GpuPodSpec
from harness.simulation.namespace import RELEASE_LAG, RETRY_DELAY
from harness.simulation.records import Loss
from harness.simulation.world import FaultyWorkerGroup, FaultyWorld
from tests.simulation.excuses import Excuse
from tests.simulation.judge import Breach, Judge

# The figures that the reference promises. They are not imported, so that a change to the planner's is noticed.
MOST_REFUSED = 2
_SETTLING_SECONDS = 5.0
# For polls, reconciles and writes.
_MARGIN = 10.0
# A backlog of this many start-up times is worth another pod by any measure. A start-up counts as at least 10 s.
_STARTUPS_OF_BACKLOG = 4


class Lapse(NamedTuple):
    """A state of affairs that breaks a promise if it lasts for more than `allowed` seconds."""

    promise: str
    detail: str
    allowed: float = 0


class CapacityJudge:
    """Make it once the groups exist, and call `note_change` whenever the load or the capacity changes."""

    def __init__(self, world: FaultyWorld, longest_task: float) -> None:
        self._timeline, self._namespace, self._longest_task = world.timeline, world.namespace, longest_task
        self._groups = world.groups_in_namespace
        self._judges = [Judge(cluster) for cluster in world.clusters]
        self.watching = True
        self._breaches: dict[tuple[str, str], Breach] = {}
        self._since: dict[tuple[str, str], float] = {}
        self._changed_at = self._timeline.now
        self._replicas = dict.fromkeys(self._groups, 0)
        self._created = dict.fromkeys(self._groups, 0)
        self._gpu_wanted_at = dict.fromkeys(world.clusters, -math.inf)
        # The times at which each group could not have started a pod.
        self._short_at: dict[FaultyWorkerGroup, list[float]] = {group: [] for group in self._groups}
        # The workers that were seen to be cordoned while they ran a task.
        self._drained_busy: dict[SimWorker, FaultyWorkerGroup] = {}
        self._sample()

    def note_change(self) -> None:
        self._changed_at = self._timeline.now

    def note_setback(self) -> None:
        """The capacity has changed, or the operator has restarted, so pods may have begun their waits again."""
        self.note_change()
        self._since.clear()

    def verdict(self) -> list[Breach]:
        breaches = (breach for judge in self._judges for breach in judge.verdict())
        return [*self._breaches.values(), *(breach for breach in breaches if not self._no_pod_could_take_over(breach))]

    def inquiries(self) -> Iterator[tuple[Loss, dict[str, Excuse | None]]]:
        return (inquiry for judge in self._judges for inquiry in judge.inquiries())

    def _sample(self) -> None:
        now, since = self._timeline.now, {}
        for group in self._groups:
            if not (_can_start_a_pod(group) and self._headroom > 0):
                self._short_at[group].append(now)
            for promise, detail, allowed in () if group.world.downtimes.ongoing else self._lapses(group):
                began = since[promise, detail] = self._since.get((promise, detail), now)
                if now >= began + allowed:
                    self._breaches.setdefault((promise, detail), Breach(promise, now, f"{detail} ({allowed:.0f}s)"))
        self._since = since
        if self.watching:
            self._timeline.after(1, self._sample)

    def _lapses(self, group: FaultyWorkerGroup) -> Iterator[Lapse]:
        fleet, policy = group.fleet, _policy(group)
        yield from self._waiting_work(group)
        yield from self._moves_to_and_fro(group)
        yield from self._gpus_for_plain_tasks(group)
        if max(fleet.replicas, _accepting_workers(group) - fleet.max_surge) > policy.maximum:
            yield Lapse("maximum exceeded", f"{group.name} is above {policy.maximum}")
        created, self._created[group] = fleet.deployments_created - self._created[group], fleet.deployments_created
        if created:
            yield Lapse("churn", f"{group.name} creates Deployments every second", _MARGIN)
        if len(fleet.refused) > max(MOST_REFUSED, policy.minimum):
            yield Lapse("many refused", f"{group.name} keeps many refused Deployments", self._time_to_give_a_pod)

    def _waiting_work(self, group: FaultyWorkerGroup) -> Iterator[Lapse]:
        """Each worker that joins starts the wait afresh, since the detail names the newest."""
        pods, world = len(group.fleet.pods), group.world
        if pods >= _policy(group).maximum or not _can_start_a_pod(group) or not _has_backlog(group):
            return
        ahead = [other for other in world.groups if other is not group and _may_be_tried_before(other, group)]
        allowed = _MARGIN + _time_to_start(group) + sum(_time_to_give_up(other) for other in ahead)
        newest = next(reversed(world.dask.logs), None)
        detail = f"{group.name} could have had a pod, and none joined after {newest and newest.address}"
        # A cluster gains no larger share of the quota by splitting the same work among more groups.
        pods += sum(len(other.fleet.pods) for other in ahead)
        if self._headroom > 0:
            yield Lapse("work waited", detail, allowed)
        elif donors := [each for each in self._groups if each.world is not world and _could_spare(each, pods)]:
            yield Lapse("quota not shared", detail, allowed + self._time_to_give_a_pod + _time_to_start(donors[0]))

    def _moves_to_and_fro(self, group: FaultyWorkerGroup) -> Iterator[Lapse]:
        """Only making way for another group takes a busy pod, so the group should not need one again soon."""
        logs, workers = group.world.dask.logs, [pod.worker for pod in group.fleet.pods if pod.worker]
        self._drained_busy |= {each: group for each in workers if each.cordoned and each.running}
        steady_since = self._changed_at + _MARGIN + _SETTLING_SECONDS
        for drained in (worker for worker, owner in self._drained_busy.items() if owner is group):
            cordoned_at = next(iter(logs[drained].cordoned))[0]
            replaced = any(pod.worker and pod.created > cordoned_at for pod in group.fleet.pods)
            if replaced and steady_since < cordoned_at < logs[drained].stopping_at:
                yield Lapse("to and fro", f"{group.name} gave up {drained.address}, and then got another pod")

    def _gpus_for_plain_tasks(self, group: FaultyWorkerGroup) -> Iterator[Lapse]:
        if not _has_gpu(group):
            return
        world, now = group.world, self._timeline.now
        handing_over = any(pod.shown.deleting and pod.worker for pod in world.kubernetes.pods)
        if handing_over or any(isinstance(task, GpuTask) for task in world.dask.unfinished):
            self._gpu_wanted_at[world] = now
        before, self._replicas[group] = self._replicas[group], group.fleet.replicas
        if group.fleet.replicas > max(before, _policy(group).minimum) and now > self._gpu_wanted_at[world] + _MARGIN:
            yield Lapse("GPU for plain tasks", f"{group.name} grew, though no task needed a GPU")

    def _no_pod_could_take_over(self, breach: Breach) -> bool:
        """`Judge` takes it that an evicted pod can always be replaced."""
        if breach.promise != "results lost" or (loss := breach.loss) is None:
            return False
        groups = [group for group in self._groups if loss.worker in group.world.dask.logs]
        logs = groups[0].world.dask.logs
        evicted_at = logs[loss.worker].stopping_at
        had_recipient = any(each.joined_at < loss.at < min(log.stopping_at, log.left_at) for each, log in logs.items())
        all_short = all(any(evicted_at <= at <= loss.at for at in self._short_at[group]) for group in groups)
        return evicted_at < loss.at and all_short and not had_recipient

    @property
    def _headroom(self) -> float:
        return self._namespace.hard.get("pods", math.inf) - sum(len(group.fleet.pods) for group in self._groups)

    @property
    def _time_to_give_a_pod(self) -> float:
        return _SETTLING_SECONDS + self._longest_task + RELEASE_LAG + RETRY_DELAY + _MARGIN


def _policy(group: FaultyWorkerGroup) -> SizingPolicy:
    assert group.policy
    return group.policy


def _has_gpu(group: FaultyWorkerGroup) -> bool:
    return isinstance(group.fleet.spec, GpuPodSpec)


def _accepting_workers(group: FaultyWorkerGroup) -> int:
    return sum(not (pod.worker is None or pod.worker.cordoned or pod.shown.deleting) for pod in group.fleet.pods)


def _can_start_a_pod(group: FaultyWorkerGroup) -> bool:
    """Leaving the quota aside. A group with only failed pods must wait for the kubelet to try them again."""
    fleet, logs = group.fleet, group.world.kubernetes.logs
    failed = any(logs[pod].failures and not pod.addresses for pod in fleet.pods) and not _accepting_workers(group)
    held_up = fleet.start_failure or fleet.bad_nodes or fleet.gates_pods or failed
    return len(fleet.nodes.bound) < fleet.nodes.most and not held_up


def _could_spare(donor: FaultyWorkerGroup, pods_of_recipient: int) -> bool:
    return len(donor.fleet.pods) > max(pods_of_recipient + 1, _policy(donor).minimum)


def _has_backlog(group: FaultyWorkerGroup) -> bool:
    """Whether tasks that are this group's to run have no worker at all, or so long a queue that a pod is worth it."""
    dask, gpu = group.world.dask, _has_gpu(group)
    queued = [t.seconds or 0 for t in dask.unfinished if t.state == "queued" and isinstance(t, GpuTask) == gpu]
    workers = [each for each in dask.workers.values() if not each.cordoned]
    slots = sum(each.name in dask.gpu_workers if gpu else each.threads for each in workers)
    if not queued or not slots:
        return bool(queued)
    slots += group.fleet.spec.threads
    slowest_start = max(10, *map(_time_to_start, group.world.groups))
    return len(queued) > slots and sum(queued) / slots > _STARTUPS_OF_BACKLOG * slowest_start


def _may_be_tried_before(other: FaultyWorkerGroup, group: FaultyWorkerGroup) -> bool:
    return _has_gpu(other) == _has_gpu(group) and _policy(other).priority >= _policy(group).priority


def _time_to_start(group: FaultyWorkerGroup) -> float:
    fleet = group.fleet
    return fleet.nodes.provisioning_seconds + fleet.spec.startup * (1 + group.world.conditions.startup_spread)


def _time_to_give_up(group: FaultyWorkerGroup) -> float:
    """Until it is known that a pod gets no node, or that it fails to start on the node that it got."""
    return max(_policy(group).provision_timeout or math.inf, _time_to_start(group))
