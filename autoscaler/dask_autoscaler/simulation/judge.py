"""Holds a history against the product's promises, by what the models recorded and never by what the engine believed."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dask_autoscaler.model.departure import Departure, Dropped, Outcome
from dask_autoscaler.simulation.dask import NOTICEABLE, Loss
from dask_autoscaler.simulation.kubernetes import PROBE_GRACE_PERIOD, STRANGER, SimPod
from dask_autoscaler.simulation.scheduler import POLL_INTERVAL
from dask_autoscaler.simulation.world import START, World

_LIFO_AFTER = 30.0


@dataclass
class _Request:
    """A user's request for fewer pods or newer ones. It ends when it is met or taken back."""

    since: float
    # For a scale-down: the number of pods to come to, and that from which it began.
    to: int | None = None
    origin: int = 0
    until: float = math.inf
    # The generation of the group with which it was taken back.
    called_off_in: int = 0


class Judge:
    """Tell it what the user asks for as that happens. It reads the rest from the world."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._requests: list[_Request] = []
        # Each count that the user set, and when.
        self._counts: list[tuple[float, int]] = []

    def note_count(self, replicas: int) -> None:
        now = self._world.timeline.now
        self._counts.append((now, replicas))
        autoscaling = self._world.assignment.autoscaling
        allowed = min(replicas, autoscaling.policy.maximum) if autoscaling else replicas
        kubernetes = self._world.kubernetes
        self.note_maximum(replicas)
        for request in self._requests:
            if request.to is not None and allowed >= request.origin and request.until == math.inf:
                request.until, request.called_off_in = now, kubernetes.generation + 1

    def note_maximum(self, maximum: int) -> None:
        if maximum < self._size:
            self._renew_unheard_requests()
            self._requests.append(_Request(self._world.timeline.now, maximum, self._size))

    def _renew_unheard_requests(self) -> None:
        """A count that is raised and lowered again before that could be seen, or stored, has called nothing off."""
        kubernetes, conditions = self._world.kubernetes, self._world.conditions
        drains = (each.drain for each in kubernetes.deployments.values() if each.drain)
        unstored = (conditions.write_failures or conditions.write_delay) and not all(each.called_off for each in drains)
        for request in self._requests:
            if request.called_off_in and (unstored or request.called_off_in > kubernetes.observed_generation):
                request.until = math.inf
            request.called_off_in = 0

    @property
    def _size(self) -> int:
        kubernetes = self._world.kubernetes
        return max(len(kubernetes.deployments) + len(kubernetes.being_created), kubernetes.replicas)

    def review_requests(self) -> None:
        kubernetes, now = self._world.kubernetes, self._world.timeline.now
        revisions = {*(each.revision for each in kubernetes.deployments.values()), *kubernetes.being_created}
        outdated = bool(revisions - {kubernetes.revision})
        # An evicted pod's Deployment goes a moment before its replacement's comes.
        workers = [pod.worker for pod in kubernetes.pods if pod.worker]
        # A cordon cannot be undone, so such a pod has still to go.
        size = math.inf if any(each.cordoned for each in workers) else max(self._size, len(workers))
        standing = [request for request in self._requests if request.until == math.inf]
        for request in standing:
            met = not outdated if request.to is None else size <= request.to
            request.until = now if met else math.inf
        if outdated and not any(request.to is None for request in standing):
            self._requests.append(_Request(now))

    def verdict(self) -> list[str]:
        """Call once the cluster has had time to settle."""
        pods = {address: pod for pod in self._world.kubernetes.every_pod for address in pod.addresses}
        ours = (loss for loss in self._world.dask.losses if loss.address in pods)
        losses = [(loss, pods[loss.address]) for loss in ours if loss.how != "crashed"]
        return [
            *(["another group's worker was retired"] if STRANGER in self._world.dask.dismissed else []),
            *(f"{loss.at - START:.2f}: nothing excuses {loss}" for loss, pod in losses if not self._excuses(loss, pod)),
            *self._false_reports(losses),
            *self._unmet_goals(),
        ]

    def _excuses(self, loss: Loss, pod: SimPod) -> bool:
        world = self._world
        assert world.assignment.drain
        if not (loss.tasks or loss.results or loss.shuffle or loss.had_recipient):
            return True
        if any(at <= loss.at <= at + PROBE_GRACE_PERIOD + 1 for at in pod.stopped_at):
            return True  # the hook's own work, with 30 s for it
        since = pod.terminating_since
        if since is not None and (pod.evicted or loss.at > since + 1) and self._excuses_eviction(loss, since):
            return True
        decided_at = min(loss.at, pod.terminating_since or math.inf)
        slack = world.conditions.write_delay * 2 + 0.1  # a removal may be on its way when its request ends
        standing = [each for each in self._requests if each.since <= decided_at <= each.until + slack]
        overdue = any(decided_at >= request.since + world.assignment.drain.timeout for request in standing)
        blind = any(start + _LIFO_AFTER <= decided_at <= end + slack + 2 for start, end in self._outages_as_polled())
        return overdue or self._is_uncordoned(loss) or (blind and bool(standing))

    def _outages_as_polled(self) -> Iterator[tuple[float, float]]:
        """A gap between two that no poll need fall into is none."""
        since = ended = -math.inf
        for start, end in self._world.scheduler.outages:
            since, ended = (since if start < ended + POLL_INTERVAL else start), end
            yield since, end

    def _is_uncordoned(self, loss: Loss) -> bool:
        """Without RPC there is no cordon, so a task may start, unseen, just as its worker is retired."""
        return not self._world.conditions.rpc and not loss.results and loss.how == "retired"

    def _excuses_eviction(self, loss: Loss, since: float) -> bool:
        """Kubernetes set the time. Two thirds of it at least are for tasks, and the rest is enough for results."""
        world, conditions = self._world, self._world.conditions
        # A worker that was known to be hung is no excuse for another's loss.
        hangs = [(start, end) for each, start, end in world.dask.hangs if each == loss.address or start > since - 20]
        troubles = [*world.downtimes, *world.scheduler.outages, *hangs]
        troubled = any(start <= loss.at and since <= end for start, end in troubles) and loss.at > since + 1
        if troubled or not conditions.hands_over or not conditions.rpc:
            return True
        if loss.at < since - 2 + conditions.grace_period * 2 / 3:
            return False
        savable = loss.had_recipient or self._could_have_had_recipient(loss, since)
        return not (loss.results or loss.stranded) or not savable or conditions.write_failures > 0

    def _could_have_had_recipient(self, loss: Loss, since: float) -> bool:
        """Whether there was time for a new pod, the user allowed one, and nothing befell it."""
        world, conditions = self._world, self._world.conditions
        needed = conditions.startup * (1 + conditions.startup_spread) + NOTICEABLE + 3 * conditions.write_delay
        in_force = [count for at, count in self._counts if at <= since][-1:]
        later = [count for at, count in self._counts if since < at <= loss.at]
        pods = world.kubernetes.every_pod
        evictions = (pod.terminating_since for pod in pods if pod.evicted and pod.terminating_since)
        mishaps = (*evictions, *(at for pod in pods for at in pod.stopped_at), *world.dask.crashes)
        return loss.at > since + needed and 0 not in in_force + later and not any(since < at for at in mishaps)

    def _false_reports(self, losses: Sequence[tuple[Loss, SimPod]]) -> Iterator[str]:
        for at, departure in self._world.journal.departures:
            names = {each.name for each in departure.pod.objects}
            named = departure.pod.addresses
            # Only the scheduler's record of exits can tell of a container that the kubelet has stopped.
            ours = ((loss, pod) for loss, pod in losses if (named and self._world.conditions.rpc) or not pod.stopped_at)
            in_pod = (loss for loss, pod in ours if pod.shown.name in names and loss.at <= at + 1)
            lost = [loss for loss in in_pod if (loss.address in named or not named) and (loss.tasks or loss.results)]
            if not all(map(self._is_uncordoned, lost)) and departure.outcome in (Outcome.RETIRED, Outcome.NEVER_JOINED):
                yield f"{at - START:.2f}: {departure.pod.name} was reported as {departure.outcome}, despite {lost}"
            if (truth := self._dropped_by(departure)) and departure.dropped not in (None, truth):
                yield f"{at - START:.2f}: {departure.pod.name} was said to drop {departure.dropped}, not {truth}"

    def _dropped_by(self, departure: Departure) -> Dropped | None:
        """None where nobody could have known: without RPC, with no word from the scheduler, or of a hung worker."""
        dask, addresses = self._world.dask, departure.pod.addresses
        hung = any(address in addresses for address, _, _ in dask.hangs)
        if hung or not self._world.conditions.rpc or departure.outcome is Outcome.UNCONFIRMED:
            return None
        losses = [loss for loss in dask.losses if loss.address in addresses]
        if any(start <= loss.at <= end for loss in losses for start, end in self._world.scheduler.outages):
            return None
        return Dropped(sum(loss.tasks for loss in losses), sum(loss.results for loss in losses))

    def _unmet_goals(self) -> Iterator[str]:
        world, kubernetes = self._world, self._world.kubernetes
        autoscaling = world.assignment.autoscaling
        if autoscaling and not world.dask.unfinished and kubernetes.replicas != autoscaling.policy.minimum:
            yield f"an idle group stayed at {kubernetes.replicas}"
        if autoscaling and world.dask.unfinished:
            yield f"{len(world.dask.unfinished)} tasks never ran"
        if not len(kubernetes.deployments) == len(kubernetes.pods) == len(world.dask.workers) == kubernetes.replicas:
            yield f"{len(kubernetes.pods)} pods and {len(world.dask.workers)} workers, not {kubernetes.replicas}"
        if any(each.drain or each.revision != kubernetes.revision for each in kubernetes.deployments.values()):
            yield "a drain or a rollout never ended"
