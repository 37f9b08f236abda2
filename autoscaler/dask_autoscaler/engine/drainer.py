"""Takes one group's retirement step, and carries out its actions."""

from collections.abc import Sequence
from functools import partial

from dask_autoscaler.engine.ports import DrainedFleet, Reporter, Scheduler
from dask_autoscaler.engine.removal import CheckedRemoval
from dask_autoscaler.model.calls import Reply
from dask_autoscaler.model.cause import Replica
from dask_autoscaler.model.clock import Clock
from dask_autoscaler.model.departure import Departure, Outcome
from dask_autoscaler.model.goal import Request
from dask_autoscaler.model.resize import Resize
from dask_autoscaler.model.text import count
from dask_autoscaler.model.worker_pod import WorkerPod
from dask_autoscaler.retirement.events import departure_event, reply_events, unlimited_memory
from dask_autoscaler.retirement.step import RetirementInputs, RetirementState, after_removal, retire
from dask_autoscaler.retirement.steps import RecordDrain


class Drainer:
    """Holds the drains' state, and the scheduler's replies that no step has seen yet."""

    def __init__(self, scheduler: Scheduler, clock: Clock, request: Request | None) -> None:
        self.state = RetirementState(request)
        self.replies: list[Reply] = []
        self._scheduler, self._clock = scheduler, clock
        # What `replicas` was before we tried to lower it for pods that have yet to be removed. 0 if there are none.
        self._lowered_from = 0

    async def step(
        self, fleet: DrainedFleet, inputs: RetirementInputs, vacated: Sequence[WorkerPod], reporter: Reporter, why: str
    ) -> None:
        """`why` is the autoscaler's reason for its size, if there is an autoscaler."""
        self.state, actions = retire(self.state, inputs, self._clock())
        del self.replies[: len(inputs.replies)]
        # The new state assumes that these calls and reports are made, so they come before any write, which could fail.
        for call in actions.calls:
            self._scheduler.start(call, self.replies.append)
        for departure in actions.departures:
            self._report(departure, reporter)
        for event in (event for reply in inputs.replies for event in reply_events(reply)):
            reporter.pod_event(event)

        if actions.replicas > inputs.goal.replicas:
            await fleet.scale(actions.replicas)

        if actions.replicas < inputs.goal.replicas:
            self._lowered_from = max(self._lowered_from, inputs.goal.replicas)
        elif not any(pod.replica is Replica.RELEASED for pod in inputs.pods):
            self._lowered_from = 0
        # A pod that was retired for a scale-down which then did not happen is removed too, but it is replaced.
        is_scale_down = actions.replicas < self._lowered_from

        departures, removed = {pod.uid: departure for pod, departure in actions.removals}, list[str]()

        def note_removal(pod: WorkerPod) -> None:
            removed.append(pod.uid)
            if departure := departures.get(pod.uid):
                self.state = after_removal(self.state, pod, departure.cause)
                self._report(departure, reporter)

        # Removals come before additions, to free their quota.
        if going := [*(pod for pod, _ in actions.removals), *vacated]:
            observe = partial(fleet.observe, self._clock())
            removal = CheckedRemoval(going, inputs.scheduler.snapshot, observe, self._scheduler, note_removal)
            try:
                await fleet.remove(removal, actions.replicas)
            finally:
                gone = [departures[uid] for uid in removed if uid in departures]
                if is_scale_down and (resize := _scale_down(inputs.pods, gone, actions.replicas, why, self._clock())):
                    reporter.resized(resize)
                    reporter.sizing_event(resize.event)

        for step in actions.records:
            await fleet.record(step.pod, step.drain if isinstance(step, RecordDrain) else None)
            # Even a pod that seems empty gets the warning, since its results show only with its next heartbeat.
            if isinstance(step, RecordDrain) and (warning := unlimited_memory(step.pod)):
                reporter.pod_event(warning)
        # A vacated Deployment that was not deleted may get a worker after all, and must then not have been replaced.
        if (to_add := actions.to_add - sum(pod.uid not in removed for pod in vacated)) > 0:
            await fleet.add(to_add)

    def _report(self, departure: Departure, reporter: Reporter) -> None:
        reporter.pod_event(departure_event(departure))
        reporter.departed(departure, self._clock())


def _scale_down(
    pods: Sequence[WorkerPod], gone: Sequence[Departure], replicas: int, why: str, now: float
) -> Resize | None:
    """`replicas` may have been lowered in an earlier reconcile, so the sizes come from counting pods."""
    released = [each for each in gone if each.cause.replica is Replica.RELEASED]
    before = sum(pod.counts_as_replica for pod in pods)
    if not released or (after := before - len(released)) > replicas:
        return None
    cause, never_joined = released[0].cause, all(each.outcome is Outcome.NEVER_JOINED for each in released)
    what = f"{count(len(released), 'pod')} {'had no worker' if never_joined else cause.resize_why}"
    return Resize(now, before, after, cause.resize_reason, f"{what}; {why}" if why else what)
