"""Compares a group's pods with the count that it should have, and chooses which of them begin to drain."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

from msgspec import Struct

from dask_autoscaler.drain.causes import CAUSES, Cause, Drain, DrainsWanted, Replica, Request, ScaleDownTarget
from dask_autoscaler.drain.headroom import TOLERABLE
from dask_autoscaler.drain.progress import CallLog, Outcome
from dask_autoscaler.drain.state_machine import (
    CLIENT_RESTART,
    DELEGATED,
    NEEDED,
    RETURNING,
    SILENT,
    UNIDENTIFIED,
    UNRANKED,
    Delegate,
    RecordDrain,
    Remove,
    StateMachine,
    Step,
    Wait,
    results_blocker,
    too_large,
)
from dask_autoscaler.observed import Observed
from dask_autoscaler.pods import WorkerPod
from dask_autoscaler.problems import Problem
from dask_autoscaler.scheduler.snapshot import Snapshot, Transport
from dask_autoscaler.sizing.shape import COMFORTABLE
from dask_autoscaler.text import format_bytes

LOCATED = Problem("ResultsLocated", "a client has asked where its results are, and may come back to this worker")


class ReplicaCounts(Struct, frozen=True):
    """Pods above `replicas` are a requested scale-down. Those above `target` go only if they are idle."""

    # The count that the group should have, by its spec or by the autoscaler.
    goal: int
    target: ScaleDownTarget | None
    # Whether that count is the autoscaler's own choice, so that a fall in it is nobody's request.
    follows_load: bool
    max_surge: int
    # The pods that are not leaving, except a rollout's surge pods that have yet to join.
    active: Sequence[WorkerPod]
    leaving: Sequence[WorkerPod]
    # Pods whose drain is no longer called for, and can still be cancelled.
    cancelled: Sequence[WorkerPod]
    # The goal; or more, where the autoscaler lowered that for pods which then stayed.
    replicas: int
    to_add: int
    # How many pods stay, not counting a rollout's surge.
    size: int
    # How many of the draining pods will lower `replicas` when they are removed.
    released: int
    # How many out-of-date pods can drain now without breaking `maxUnavailable`.
    replaceable: int
    # The larger pods that should drain, and the pods of any size that are lost. All other fields leave larger pods out.
    oversized: Sequence[WorkerPod]
    lost: Sequence[WorkerPod]

    @property
    def surplus(self) -> int:
        return max(self.size - self.replicas, 0)

    @property
    def filled(self) -> int:
        """How many of the replicas that will remain have a pod."""
        return min(self.size, self.replicas - self.released)


def most_per_reconcile(group_size: int) -> int:
    """A large change is made in batches, so that other groups get their turn.

    Each reconcile reads the whole group, so the batches grow with the group, to keep the total cost linear.
    """
    return max(100, group_size // 8)


def count_replicas(
    observed: Observed, goal: int, target: ScaleDownTarget | None, oversized: Sequence[WorkerPod]
) -> ReplicaCounts:
    pods, fleet = observed.replica_pods, observed.fleet
    released, cancelled = _review_drains(observed, goal, target)
    staying = [pod for pod in pods if pod.staying] + cancelled
    wanted = goal - released
    outdated = sum(pod.outdated for pod in staying)
    up_to_date = len(staying) - outdated

    surge = max(0, min(fleet.max_surge, outdated, up_to_date, wanted, len(staying) - wanted))
    unjoined = [pod for pod in staying if not pod.outdated and not pod.has_started]
    unjoined_surge = {pod.uid for pod in unjoined[:surge]}
    size = len(staying) - surge

    # The autoscaler never requests a scale-down, except to its maximum, so its own count gives way to pods that stay.
    own_maximum = target.maximum if target and (fleet.count_is_ours or goal != fleet.replicas) else 0
    may_keep = 0 if fleet.frozen else own_maximum
    leaving_in_surge = sum(map(_takes_up_surge, pods)) - sum(map(_takes_up_surge, cancelled))
    # With no extra pod at all, a paused worker that holds the only copy of a result could never be replaced.
    max_surge = max(fleet.max_surge, any(pod.cause.starts_replacement for pod in pods if pod.cause))
    surge_limit = wanted + max_surge - len(staying) - leaving_in_surge
    # Pods in `cancelled` are not counted as available, because their cordon may be faster than the cancellation.
    available = sum(pod.has_started and pod.staying and (pod.outdated or not pod.silent) for pod in pods)
    least_available = max(wanted - fleet.max_unavailable, 0)
    return ReplicaCounts(
        goal=goal,
        target=target,
        follows_load=goal < own_maximum,
        max_surge=fleet.max_surge,
        active=[pod for pod in staying if pod.staying and pod.uid not in unjoined_surge],
        leaving=[pod for pod in pods if not pod.staying],
        cancelled=cancelled,
        replicas=max(goal, min(size, may_keep)),
        to_add=max(0, min(wanted - up_to_date, surge_limit)),
        size=size,
        released=released,
        replaceable=max(0, min(outdated, available - least_available)),
        oversized=oversized,
        lost=[pod for pod in observed.pods if pod.staying and pod.is_lost],
    )


def _takes_up_surge(pod: WorkerPod) -> bool:
    """Whether a leaving pod counts against `maxSurge`: we are replacing it, or it may yet be refused and stay."""
    return not pod.staying and not pod.terminating and (pod.replica is Replica.REPLACED or pod.cancellable)


def _is_located(pod: WorkerPod, observed: Observed) -> bool:
    """The probe goes by the longest `holdForClients` of the cluster's groups, so this group's may still be 0."""
    snapshot, autoscaling = observed.snapshot, observed.config.autoscaling
    is_turned_off = autoscaling is not None and not autoscaling.policy.hold_for_clients
    return snapshot is not None and not is_turned_off and not snapshot.located.isdisjoint(pod.addresses)


def _must_stay_for_client(pod: WorkerPod, cause: Cause, observed: Observed) -> bool:
    """A located pod goes only if someone has asked for that or if it is broken."""
    is_our_choice = not (cause.requested or cause.terminating or cause.starts_replacement)
    return is_our_choice and _is_located(pod, observed)


def _review_drains(observed: Observed, goal: int, target: ScaleDownTarget | None) -> tuple[int, list[WorkerPod]]:
    """Returns by how much the autoscaler's drains will lower `replicas`, and the pods whose drains to cancel."""
    pods = observed.replica_pods
    located = [pod for pod in pods if pod.cause and pod.cancellable and _must_stay_for_client(pod, pod.cause, observed)]
    staying = sum(pod.staying for pod in pods) + len(located)
    releasing = [pod for pod in pods if pod.replica is Replica.RELEASED and pod not in located]
    releasing.sort(key=lambda pod: pod.cancellable)
    unneeded = goal - max(target.needed, staying) if target else 0
    released = max(0, min(len(releasing), unneeded))

    could_stay = [*(pod for pod in pods if pod.replica is Replica.SURPLUS), *releasing[released:]]
    shortfall = max(0, goal - released - staying)
    wanted_again = [pod for pod in could_stay if pod.cancellable][:shortfall]
    withdrawn = [pod for pod in pods if pod.cause and not pod.cause.applies_to(pod) and pod.cancellable]
    return released, wanted_again + withdrawn + located


def begin_drains(machine: StateMachine, counts: ReplicaCounts, request: Request | None) -> list[Step]:
    """A step for each pod that should begin to leave. Where too few can, a `Wait` says why."""
    if delegated := _follow_delegation(machine.calls, counts.active):
        return delegated
    steps: list[Step] = []
    # A cause that must wait holds up the later ones only where they might choose the same pods.
    spoken_for: set[str] = set()
    for cause in CAUSES:
        drains = cause.wanted(counts)
        if any(pod.uid in spoken_for for pod in (*drains.candidates, *drains.expendable)):
            continue
        if removals := _remove_unjoined(drains.expendable, cause, machine):
            return steps + removals
        if drains.pods:
            steps += _Selection(cause, drains, machine, counts.goal).choose(request)
            spoken_for.update(pod.uid for pod in drains.candidates)
        if not all(isinstance(step, Wait) for step in steps):
            break
    return steps


class _Selection:
    """Chooses among one cause's candidates. Each pod that is chosen leaves less headroom for the next."""

    def __init__(self, cause: Cause, drains: DrainsWanted, machine: StateMachine, goal: int) -> None:
        self._cause, self._drains, self._machine = cause, drains, machine
        self._wanted = min(drains.pods, most_per_reconcile(len(drains.candidates)))
        self._replicas = goal if cause.follows_replicas else None
        self._headroom, self._pods = machine.headroom, machine.observed.pods
        self._unserved_donors = sum(not pod.staying and (pod.busy or pod.holds_results) for pod in self._pods)
        self._chosen: list[Step] = []
        self._smallest_misfit = math.inf

    def choose(self, request: Request | None) -> list[Step]:
        cause, machine = self._cause, self._machine
        requested_at = request.since if request and request.cause is cause else math.inf
        is_overdue = machine.now >= requested_at + cause.timeout(machine.policy)
        if machine.snapshot is None or (cause.requested and machine.lifo_is_due):
            return self._choose_newest(is_overdue)
        if machine.awaits_restart(cause):
            return [Wait(pod, CLIENT_RESTART) for pod in self._drains.candidates[: self._wanted]]
        steps = self._choose_best(machine.snapshot)
        if is_overdue and not machine.scheduler_is_unusable:
            return [self._begin(step.pod, requested_at) if isinstance(step, Wait) else step for step in steps]
        return steps

    def _choose_best(self, snapshot: Snapshot) -> list[Step]:
        cause, now = self._cause, self._machine.now
        passed_over: list[Wait] = []
        for pod in self._leaving_order(snapshot):
            if len(self._chosen) == self._wanted or (passed_over and pod.tier > passed_over[0].pod.tier):
                break
            if cause.starts_replacement:
                self._chosen.append(self._begin(pod, now))
            elif pod.unidentified:
                # This pod may never have joined, so no working pod should go in its place.
                self._chosen.append(Wait(pod, UNIDENTIFIED))
            elif pod.returning and not cause.takes_busy_pods:
                self._chosen.append(Wait(pod, RETURNING))
            elif pod.silent:
                # Nor in place of a silent pod. Only a drain with a deadline may end by killing that.
                self._chosen.append(self._begin(pod, now) if cause.has_deadline else Wait(pod, SILENT))
            elif not pod.joined and self._reserve_as_recipient(pod):
                passed_over.append(Wait(pod, NEEDED))
            elif not pod.joined:
                self._chosen.append(Remove(pod, cause, Outcome.NEVER_JOINED, snapshot.transport))
            elif blocker := self._blocker(pod, snapshot):
                passed_over.append(Wait(pod, blocker))
            else:
                self._headroom = self._headroom.adding(pod)
                delegates = self._machine.scheduler_must_choose
                self._chosen.append(Delegate(pod, cause) if delegates else self._begin(pod, now))
        return [*self._chosen, *passed_over][: self._wanted]

    def _leaving_order(self, snapshot: Snapshot) -> list[WorkerPod]:
        observed, emptying = self._machine.observed, self._pods_that_empty_nodes()

        def precedence(pod: WorkerPod) -> tuple[object, ...]:
            if not pod.joined:
                # Those that are least likely to join go first.
                promise = bool(pod.objects), pod.arriving, pod.scheduled, pod.running
                return pod.tier, 0, pod.unidentified, *promise, -pod.created
            is_hampered = not pod.busy and any(worker.cancelled_threads for worker in pod.workers)
            fitness = not pod.silent, not pod.outdated, not is_hampered, _is_located(pod, observed)
            # Where it makes no difference to Dask, pods leave one node after another, the emptiest first.
            is_empty = not (pod.busy or pod.holds_results)
            by_node = pod.uid not in emptying, (0, pod.node_state.dask_pods, pod.node) if is_empty else (1,)
            rank = max(snapshot.ranks.get(address, math.inf) for address in pod.addresses)
            return pod.tier, 1, *fitness, *by_node, rank, pod.busy, pod.held_bytes, -pod.created

        return sorted(self._drains.candidates, key=precedence)

    def _pods_that_empty_nodes(self) -> set[str]:
        """The UIDs of pods that can go at no cost, and whose going leaves the most nodes with no Dask pod."""
        if self._cause.replica is Replica.REPLACED:
            return set()
        machine, candidates = self._machine, self._drains.candidates
        going_anyway = {pod.uid for pod in candidates if not pod.joined or pod.silent or pod.outdated}
        free_to_go: dict[str, list[WorkerPod]] = defaultdict(list)
        for pod in (pod for pod in candidates if pod.uid not in going_anyway and not pod.busy):
            if not (machine.activity_blocker(pod, self._cause) or _is_located(pod, machine.observed)):
                free_to_go[pod.node].append(pod)
        own = [pod for pod in self._pods if not pod.terminating]
        on_node = Counter(pod.node for pod in own)
        staying = Counter(pod.node for pod in own if pod.staying and pod.uid not in going_anyway)
        whole_nodes = [
            pods
            for node, pods in free_to_go.items()
            if node and len(pods) == staying[node] and pods[0].node_state.dask_pods <= on_node[node]
        ]
        chosen, room = set[str](), self._drains.pods - len(going_anyway)
        for pods in sorted(whole_nodes, key=lambda pods: (len(pods), sum(pod.held_bytes for pod in pods))):
            if len(chosen) + len(pods) <= room:
                chosen.update(pod.uid for pod in pods)
        return chosen

    def _choose_newest(self, is_overdue: bool) -> list[Step]:
        """LIFO, for when the scheduler cannot be used."""
        cause, machine = self._cause, self._machine
        newest = sorted(self._drains.candidates, key=lambda pod: (pod.tier, pod.running, -pod.created, pod.name))
        del newest[self._wanted :]
        if cause.requested and machine.lifo_is_due:
            removals = (Remove(pod, cause, Outcome.UNCONFIRMED, Transport.LIFO) for pod in newest)
            return [
                step if machine.may_use_lifo(step.pod, cause) else Wait(step.pod, machine.no_answer)
                for step in removals
            ]
        if is_overdue and machine.scheduler_is_slow:
            return [Remove(pod, cause, Outcome.TIMED_OUT, Transport.LIFO) for pod in newest]
        return [Wait(pod, machine.no_answer) for pod in newest]

    def _begin(self, pod: WorkerPod, since: float) -> RecordDrain:
        return RecordDrain(pod, Drain(self._cause, since, replicas=self._replicas))

    def _blocker(self, pod: WorkerPod, snapshot: Snapshot) -> Problem | None:
        machine = self._machine
        if blocker := machine.activity_blocker(pod, self._cause):
            return blocker
        if _must_stay_for_client(pod, self._cause, machine.observed):
            return LOCATED
        if machine.scheduler_must_choose and (pod.busy or not self._can_delegate(snapshot)):
            return UNRANKED
        # Checking the headroom is costly with many workers, and more bytes will not fit where fewer did not.
        if pod.held_bytes >= self._smallest_misfit and not self._headroom.shares_results(pod):
            return too_large(pod, self._headroom)
        share = machine.fill_limit(pod, self._cause, COMFORTABLE) if pod.holds_results else COMFORTABLE
        if blocker := results_blocker(pod, self._headroom.adding(pod), share):
            self._smallest_misfit = pod.held_bytes or math.inf
            return blocker
        if pod.holds_results and len(self._chosen) >= self._drains.pods_with_results:
            held = format_bytes(pod.held_bytes)
            return Problem(
                "DataDelay", f"it holds {held} of results, so it is kept until dataScaleDownDelay has passed"
            )
        return None

    def _reserve_as_recipient(self, pod: WorkerPod) -> bool:
        """The autoscaler keeps one starting pod for each leaving pod whose results would not fit otherwise."""
        if self._cause.has_deadline or not pod.arriving or not self._unserved_donors or self._headroom.fits(TOLERABLE):
            return False
        self._unserved_donors -= 1
        return True

    def _can_delegate(self, snapshot: Snapshot) -> bool:
        """The scheduler may choose only if every worker that it could choose is a whole pod that we may remove."""
        joined = [pod for pod in self._pods if pod.joined]
        return (
            self._cause.replica is not Replica.REPLACED
            and len(joined) == len(snapshot.workers)
            and all(pod.staying and pod.tier == joined[0].tier for pod in joined)
        )


def _follow_delegation(calls: CallLog, active: Sequence[WorkerPod]) -> list[Step]:
    """No drain begins while the scheduler chooses workers to retire. Afterwards the chosen pods get a drain."""
    steps: list[Step] = []
    for pod in active if calls.progress else ():
        progress = calls.progress_of(pod)
        if progress.delegated and progress.retired_by:
            steps.append(RecordDrain(pod, Drain(progress.delegated, progress.called_at)))
        elif progress.delegated and progress.calling:
            steps.append(Wait(pod, DELEGATED))
    return steps


def _remove_unjoined(pods: Sequence[WorkerPod], cause: Cause, machine: StateMachine) -> list[Step]:
    if machine.snapshot:
        unjoined = [pod for pod in pods if not pod.joined and not pod.unidentified]
    else:
        unjoined = [pod for pod in pods if machine.scheduler_is_unusable and not pod.running]
    transport = machine.snapshot.transport if machine.snapshot else Transport.LIFO
    return [Remove(pod, cause, Outcome.NEVER_JOINED, transport) for pod in unjoined[: most_per_reconcile(len(pods))]]
