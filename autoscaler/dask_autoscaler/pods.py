"""A worker pod, the unit that is counted, drained and removed, and the table of its phases."""

import math
from enum import Enum
from typing import NamedTuple

from msgspec import Struct

from dask_autoscaler.drain.causes import Cause, Drain, Replica
from dask_autoscaler.kube.objects import Pod
from dask_autoscaler.nodes import NodeState
from dask_autoscaler.problems import GATED, Problem
from dask_autoscaler.scheduler.snapshot import Untransferable, Worker

# The size of a pod as the spec describes it. A larger pod's size is the bytes of memory of its worker's container.
ORDINARY = 0


class Timeout(Enum):
    """A limit on how long a pod may go without a worker before it is replaced. The value is the Event's reason."""

    PENDING = "PendingTimeout"
    JOIN = "JoinTimeout"
    FAILING = "FailingPodReplaced"
    BACK_OFF = "BackOffSkipped"


class PodPhase(Enum):
    """What each phase counts as. To add one, give it a row here, and its test in `WorkerPod.phase`.

    The columns are:
    - its `state` in the metric of pods;
    - its `usage` in the records, where that does not depend on its tasks;
    - whether it `is_arriving`: it has yet to join, and is likely to;
    - whether it `is_held` by a quota or a queue, so that its wait is no part of the start-up time;
    - the `timeouts` after which it is replaced.
    """

    # fmt: off
    UNCREATED    = "its Deployment has no pod yet",        "starting", "starting",   True,  False, ()
    REFUSED      = "Kubernetes will not create it",        "starting", "starting",   False, True,  ()
    # Replacing it would lose its place in the queue.
    GATED        = "it waits for admission",               "starting", "starting",   True,  True,  ()
    # An unschedulable pod may get a new node.
    PENDING      = "it waits for a node or its image",     "starting", "starting",   True,  False, (Timeout.PENDING,)
    CANNOT_START = "its container cannot be started",      "starting", "starting",   False, False, (Timeout.PENDING,
                                                                                                    Timeout.FAILING)
    CRASHING     = "its container keeps stopping",         "starting", "starting",   False, False, (Timeout.FAILING,)
    JOINING      = "it runs, and has no known worker",     "starting", "starting",   True,  False, (Timeout.JOIN,)
    SETTING_UP   = "its workers are setting up plugins",   "starting", "starting",   True,  False, ()
    # Its worker ended by design, or for want of a scheduler. A new pod does not have to wait as this one does.
    BACKING_OFF  = "it is sound, but is not restarted",    "starting", "restarting", True,  False, (Timeout.BACK_OFF,)
    RESTARTING   = "its workers have only just left",      "starting", "restarting", True,  False, (Timeout.JOIN,)
    JOINED       = "its workers answer",                   "joined",   None,         False, False, ()
    SILENT       = "a worker of it sends no heartbeats",   "silent",   None,         False, False, ()
    # The drain cause `node-lost` replaces it.
    LOST         = "its node is down, and it is silent",   "silent",   None,         False, False, ()
    DRAINING     = "it is drained, or is being evicted",   "leaving",  "draining",   False, False, ()
    # fmt: on

    def __init__(
        self, _meaning: str, state: str, usage: str | None, arriving: bool, held: bool, timeouts: tuple[Timeout, ...]
    ) -> None:
        self.state, self.usage, self.is_arriving, self.is_held, self.timeouts = state, usage, arriving, held, timeouts


class Start(Struct, frozen=True):
    """A pod whose worker has yet to join. It outlasts the replacement of a stuck pod by its ReplicaSet."""

    # When the pod was requested. For one that a scheduling gate or a quota held, when it was let through.
    since: float
    scheduled_at: float | None = None
    waited_for_node: bool = False
    held: bool = False
    # Why the pod failed to start. This is kept until a worker joins, since a crashing pod looks well between crashes.
    failure: Problem | None = None
    # Whether the time until it joins will say how long a start takes.
    timed: bool = True
    # Since when there has been a scheduler to join.
    could_join_since: float = -math.inf
    # When its worker was first seen setting up plugins.
    setting_up_since: float = math.inf

    def arrival(self, now: float, task_seconds: float) -> "Arrival | None":
        """`task_seconds` is its workers' time in tasks. A first task that holds the GIL looks like a slow plugin."""
        now = min(now, max(now - task_seconds, self.setting_up_since))
        # If a pod that waited was never seen with a node, its wait cannot be told from its start.
        if not self.timed or (self.scheduled_at is None and (self.held or self.waited_for_node)):
            return None
        # A worker that joins soon after its scheduler has come up may have been waiting for it.
        if self.could_join_since > (self.since + now) / 2:
            return None
        return Arrival(self.since, self.scheduled_at or self.since, now, self.waited_for_node)


class Arrival(NamedTuple):
    """A pod whose worker has just joined."""

    requested_at: float
    scheduled_at: float
    joined_at: float
    waited_for_node: bool

    @property
    def seconds(self) -> float:
        return self.joined_at - self.requested_at


class WorkerPod(Struct, frozen=True):
    """One pod with the Dask workers in it, or a Deployment whose pod Kubernetes has yet to create."""

    uid: str
    deployment: str
    created: float
    # The Kubernetes pods, running ones first. There are several only if someone has scaled a worker's own Deployment.
    objects: tuple[Pod, ...] = ()
    workers: tuple[Worker, ...] = ()
    # The pod has no known worker, but a worker that maps to no pod might be running in it.
    unidentified: bool = False
    outdated: bool = False
    drain: Drain | None = None
    problem: Problem | None = None
    # Where a ReplicaSet chooses which pods go, a pod can go only after all those of a lower tier.
    tier: int = 0
    # For a terminating pod: the UID of its Deployment, whose next pod has the same worker name and so cannot join yet.
    vacates: str = ""
    # Which of its group's sets it is in.
    size: int = ORDINARY
    node_state: NodeState = NodeState()
    # The rest is what only its past can tell, and is set by the `PodTracker`.
    start: Start | None = None
    # One of its workers has been paused for `pausedTimeout`, and not by its own results.
    leaking: bool = False
    # Its workers have only just left, and its nanny or the kubelet should be starting new ones.
    returning: bool = False
    # Its worker has ended through no fault of the pod, and nothing will start another for now.
    backing_off: bool = False
    # What node autoscalers are told that its eviction would cost.
    deletion_cost: int = 0

    @property
    def phase(self) -> PodPhase:
        if self.drain:
            return PodPhase.DRAINING
        if self.is_lost:
            return PodPhase.LOST
        if self.workers:
            return PodPhase.SETTING_UP if not self.has_started else PodPhase.SILENT if self.silent else PodPhase.JOINED
        if not self.objects:
            return PodPhase.REFUSED if self.problem else PodPhase.UNCREATED
        if self.objects[0].spec.scheduling_gates or (self.problem and self.problem.reason == GATED):
            return PodPhase.GATED
        if self.problem and self.problem.blocks_growth:
            return PodPhase.CRASHING if self.running else PodPhase.CANNOT_START
        if self.backing_off:
            return PodPhase.BACKING_OFF
        if self.returning:
            return PodPhase.RESTARTING
        return PodPhase.JOINING if self.running else PodPhase.PENDING

    @property
    def object(self) -> Pod | None:
        return self.objects[0] if self.objects else None

    @property
    def name(self) -> str:
        return self.objects[0].name if self.objects else self.deployment

    @property
    def is_larger(self) -> bool:
        return self.size != ORDINARY

    @property
    def running(self) -> bool:
        return bool(self.objects) and self.objects[0].running

    @property
    def node(self) -> str:
        return self.objects[0].spec.node_name if self.objects else ""

    @property
    def scheduled(self) -> bool:
        return self.running or bool(self.node)

    @property
    def refused(self) -> bool:
        """Whether Kubernetes will not create the pod, as when it would exceed a quota."""
        return not self.objects and self.problem is not None

    @property
    def joined(self) -> bool:
        return bool(self.workers)

    @property
    def has_started(self) -> bool:
        """Whether it has joined, and a worker of it has finished setting up."""
        return not all(worker.is_setting_up for worker in self.workers)

    @property
    def is_lost(self) -> bool:
        """A node that is NotReady may only have lost its kubelet, so the pod's workers must have stopped too."""
        is_down = bool(self.objects) and self.node_state.went_down_under(self.objects[0])
        return is_down and not self.unidentified and all(worker.silent for worker in self.workers)

    @property
    def staying(self) -> bool:
        return self.drain is None

    @property
    def cause(self) -> Cause | None:
        return self.drain.cause if self.drain else None

    @property
    def replica(self) -> Replica | None:
        return self.drain.cause.replica if self.drain else None

    @property
    def keeps_its_place(self) -> bool:
        """Whether it stays, or is draining with no replacement and no lower count to stand for it yet."""
        return self.replica in (None, Replica.RELEASED)

    @property
    def terminating(self) -> bool:
        return self.drain is not None and self.drain.cause.terminating

    @property
    def addresses(self) -> tuple[str, ...]:
        return tuple(worker.address for worker in self.workers)

    @property
    def busy(self) -> bool:
        return any(worker.busy for worker in self.workers)

    @property
    def takes_tasks(self) -> bool:
        return any(worker.accepting for worker in self.workers)

    @property
    def running_tasks(self) -> int:
        """A heartbeat may still show a task that the scheduler knows to have ended."""
        return sum(
            worker.running if worker.assigned is None else min(worker.running, worker.assigned)
            for worker in self.workers
        )

    @property
    def longest_task(self) -> float:
        """For how long its oldest running task has run. 0 where the probe has not said."""
        return max((worker.longest_task or 0 for worker in self.workers), default=0)

    @property
    def silent(self) -> bool:
        return any(worker.silent for worker in self.workers)

    @property
    def described(self) -> bool:
        return all(worker.described for worker in self.workers)

    @property
    def arriving(self) -> bool:
        return self.phase.is_arriving

    @property
    def holds_results(self) -> bool:
        return any(worker.holds_results for worker in self.workers)

    @property
    def results(self) -> int:
        return sum(worker.results for worker in self.workers)

    @property
    def held_bytes(self) -> int:
        return sum(worker.held_bytes for worker in self.workers)

    @property
    def untransferable(self) -> Untransferable | None:
        """For all of its workers together. A result that a new worker might yet load is named first."""
        found = [worker.untransferable for worker in self.workers if worker.untransferable]
        named = max(found, key=lambda result: result.can_be_pickled, default=None)
        return named and named._replace(results=sum(result.results for result in found))

    @property
    def cancellable(self) -> bool:
        """Whether its drain could still be cancelled. A cordon cannot be undone."""
        return self.joined and not any(worker.cordoned for worker in self.workers)
