"""Checks a history against the product's promises, by what the models recorded, not what the planner believed."""

from collections.abc import Iterator
from typing import NamedTuple

from dask_autoscaler.drain.progress import Departure, Dropped, Outcome
from dask_autoscaler.simulation.kubernetes import SimFleet, SimPod
from dask_autoscaler.simulation.scheduler import IDLE_PROCESS_BYTES, SPILL_SHARE
from dask_autoscaler.simulation.tasks import SimWorker
from dask_autoscaler.simulation.world import START
from harness.simulation.dask import PAUSE_SHARE
from harness.simulation.records import Ending, HandOver, Loss
from harness.simulation.world import FaultyWorld
from tests.simulation.excuses import Excuse, Inquiry, started_unseen, stayed_paused
from tests.simulation.requests import UserRequests

# In a requested removal a recipient may hold as large a share of its memory as the leaving worker does, plus this.
_PROCESS_SHARE = 0.15
# Moving so small a share of a worker's memory is never what fills it.
_NEGLIGIBLE_SHARE = 0.05


class Breach(NamedTuple):
    """A promise that was broken."""

    promise: str
    at: float
    detail: str
    loss: Loss | None = None

    def __str__(self) -> str:
        return f"{self.at - START:.2f}: {self.promise}: {self.detail}"


class Judge:
    """Make it once the groups exist, and tell `requests` what the user asks for. It reads the rest from the world."""

    def __init__(self, world: FaultyWorld) -> None:
        self._world = world
        self.requests: dict[SimFleet, UserRequests] = {group.fleet: UserRequests(group) for group in world.groups}

    def verdict(self) -> list[Breach]:
        """Call once the cluster has had time to settle."""
        return [
            *self._avoidable_losses(),
            *self._bad_hand_overs(),
            *self._false_reports(),
            *(Breach("goal not reached", self._world.timeline.now, detail) for detail in self._unmet_goals()),
        ]

    def inquiries(self) -> Iterator[tuple[Loss, dict[str, Excuse | None]]]:
        """Each loss that followed from someone's decision to stop a worker, with the excuse for each part of it."""
        for loss, pod in self._losses():
            yield loss, Inquiry(self._world, loss, pod, self.requests).excuses()

    def _losses(self) -> Iterator[tuple[Loss, SimPod]]:
        for loss in self._world.dask.losses:
            if loss.ending is not Ending.CRASHED and (pod := self._world.kubernetes.pod_of(loss.worker)):
                yield loss, pod

    def _avoidable_losses(self) -> Iterator[Breach]:
        for loss, excuses in self.inquiries():
            for part, excuse in excuses.items():
                if excuse is None:
                    yield Breach(f"{part} lost", loss.at, str(loss), loss)

    def _bad_hand_overs(self) -> Iterator[Breach]:
        for hand_over in self._world.scheduler.hand_overs:
            pods = [self._world.kubernetes.pod_of(source) for source in hand_over.sources]
            meant = [pod.name for pod in hand_over.call.pods]
            own = [pod for pod in pods if pod and pod.shown.name in meant]
            addresses = [source.address for source in hand_over.sources]
            if len(own) < len(pods):
                yield Breach("wrong worker", hand_over.at, f"{addresses} are not all in {meant}")
            elif own and not self._may_ignore_headroom(hand_over, own):
                requested = bool(self.requests[own[0].deployment.fleet].standing_at(hand_over.at))
                if hand_over.bytes_to_move > (headroom := self._headroom(hand_over, requested)) > 0:
                    detail = f"{addresses} had {hand_over.bytes_to_move} bytes to move, with headroom for {headroom}"
                    yield Breach("recipients overfilled", hand_over.at, detail)

    def _may_ignore_headroom(self, hand_over: HandOver, pods: list[SimPod]) -> bool:
        """A spill is better than a loss, so headroom counts only for a pod that could wait for more, or stay."""
        world, at, fleet = self._world, hand_over.at, pods[0].deployment.fleet
        requests, logs = self.requests[fleet], [world.dask.logs[source] for source in hand_over.sources]
        stopping = any(log.stopping_at <= at for log in logs)
        # A worker that is cordoned or hung has stopped working, and cannot simply be kept instead.
        cannot_stay = any(log.cordoned.since(at) < at or log.hung.includes(at) for log in logs)
        rollout = any(request.to is None for request in requests.standing_at(at))
        unreported = any(at - world.conditions.heartbeat_interval - 0.1 <= each <= at for each in world.dask.scatters)
        # No further pod will come for a paused one that has its replacement, and that can spill as much as it did.
        newest = max(worker.joined_at for worker in hand_over.held_bytes)
        replaced = any(stayed_paused(log, fleet, newest) for log in logs)
        return stopping or cannot_stay or rollout or replaced or unreported or at >= requests.deadline_at(at)

    def _headroom(self, hand_over: HandOver, requested: bool) -> int:
        """What the other workers could take before they pause."""
        held, share = hand_over.held_bytes, PAUSE_SHARE
        if requested:
            share = max(share, *(held[each] / each.memory + _PROCESS_SHARE for each in hand_over.sources))

        def free(worker: SimWorker) -> float:
            used = IDLE_PROCESS_BYTES + held[worker]
            if share > PAUSE_SHARE:  # then spilling is accepted, and a process that spills grows no further
                used = max(min(used, int(SPILL_SHARE * worker.memory)), held[worker])
            return max(share * worker.memory - used, _NEGLIGIBLE_SHARE * worker.memory)

        return round(sum(free(worker) for worker in held if worker not in hand_over.sources))

    def _false_reports(self) -> Iterator[Breach]:
        losses = list(self._losses())
        for at, departure in self._world.journal.departures:
            name = departure.pod.name
            if departure.outcome in (Outcome.RETIRED, Outcome.NEVER_JOINED):
                for loss, pod in losses:
                    if (
                        loss.worker.joined_at <= at
                        and loss.at <= at + 1
                        and self._should_have_told_of(departure, loss, pod)
                    ):
                        yield Breach("false report", at, f"{name} was reported as {departure.outcome}, despite {loss}")
            true_counts = self._true_counts(departure)
            if departure.dropped and true_counts and departure.dropped not in true_counts:
                yield Breach("false report", at, f"{name} was said to drop {departure.dropped}, not {true_counts}")

    def _should_have_told_of(self, departure: Departure, loss: Loss, pod: SimPod) -> bool:
        world, named = self._world, departure.pod.addresses
        in_pod = any(each.name == pod.shown.name for each in departure.pod.objects)
        if not in_pod or (named and loss.worker.address not in named):
            return False
        # Only the scheduler's record of exits can tell of a container that the kubelet has stopped.
        if world.kubernetes.logs[pod].stopped_at and not (named and world.conditions.rpc):
            return False
        return bool(loss.only_copies) or (bool(loss.tasks) and not started_unseen(world, loss))

    def _true_counts(self, departure: Departure) -> list[Dropped]:
        """Empty where nobody could have known: without RPC, with no reply from the scheduler, or of a hung worker."""
        world, addresses = self._world, departure.pod.addresses
        hung = any(log.hung for worker, log in world.dask.logs.items() if worker.address in addresses)
        if hung or not world.conditions.rpc or departure.outcome is Outcome.UNCONFIRMED:
            return []
        losses = [loss for loss in world.dask.losses if loss.worker.address in addresses]
        if any(world.scheduler.outages.includes(loss.at) for loss in losses):
            return []
        running, results = sum(len(loss.tasks) for loss in losses), sum(len(loss.only_copies) for loss in losses)
        # The scheduler's record of an exit does not say which of the worker's tasks had started.
        assigned = sum(world.dask.exits[address].assigned for address in addresses if address in world.dask.exits)
        return [Dropped(tasks, results) for tasks in range(running, max(running, assigned) + 1)]

    def _unmet_goals(self) -> Iterator[str]:
        dask, groups = self._world.dask, self._world.groups
        if dask.unfinished and (dask.workers or any(group.policy for group in groups)):
            yield f"{len(dask.unfinished)} tasks never ran"
        if leaking := [address for address, worker in dask.workers.items() if worker in dask.leaked]:
            yield f"{leaking} stayed paused"
        for group in groups:
            fleet, workers = group.fleet, sum(pod.worker is not None for pod in group.fleet.pods)
            if group.policy and not dask.unfinished and fleet.replicas != group.policy.minimum:
                yield f"{group.name} is idle, and stayed at {fleet.replicas}"
            if not len(fleet.deployments) == len(fleet.pods) == workers == fleet.replicas:
                yield f"{group.name} has {len(fleet.pods)} pods and {workers} workers, not {fleet.replicas}"
            if any(each.drain or each.revision != fleet.revision for each in fleet.deployments.values()):
                yield f"a drain or a rollout of {group.name} never ended"
