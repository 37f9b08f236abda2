"""One reconcile of one worker group: observe, plan, apply, report. docs/architecture.md begins here."""

from collections.abc import Callable, Sequence
from functools import partial

from dask_autoscaler.clock import Clock
from dask_autoscaler.observed import FleetView, GroupConfig, Observed, with_workers
from dask_autoscaler.plan import Applied, Plan, Report
from dask_autoscaler.planner import Planner
from dask_autoscaler.pods import WorkerPod
from dask_autoscaler.ports import DelegatingFleet, DrainedFleet, Fleet, Scheduler
from dask_autoscaler.scheduler.calls import Reply
from dask_autoscaler.scheduler.snapshot import Snapshot


class Reconciler:
    """For one group. Run one reconcile at a time: whenever the fleet or the scheduler's view changes, at
    `Report.requeue_at`, and when another group's report names this one.
    """

    def __init__(self, planner: Planner, scheduler: Scheduler, clock: Clock) -> None:
        """`planner` is the one for the group's cluster."""
        self._planner, self._scheduler, self._clock = planner, scheduler, clock
        # The scheduler's replies that no plan has acted on yet.
        self._replies: list[Reply] = []

    async def reconcile(self, fleet: Fleet, config: GroupConfig, publish: Callable[[Report], None]) -> Report:
        """A write that fails raises, once all that happened before it has been published."""
        observed = await self._observe(fleet, config)
        plan = self._planner.plan(observed)
        applied = Applied()
        try:
            await self._apply(plan, fleet, applied)
        finally:
            report = self._planner.conclude(plan, applied, self._clock())
            publish(report)
        return report

    async def _observe(self, fleet: Fleet, config: GroupConfig) -> Observed:
        # Replies that arrive while the snapshot is taken wait for the next one, which will show their effect.
        replies = tuple(self._replies)
        is_fresh = bool(replies) or self._clock() >= self._planner.snapshot_due(config.name)
        scheduler = await self._scheduler.fresh_view() if is_fresh else self._scheduler.view
        now = self._clock()
        return Observed.of(now, config, fleet.observe(now), scheduler, replies, is_fresh)

    async def _apply(self, plan: Plan, fleet: Fleet, applied: Applied) -> None:
        """All of a reconcile's writes and calls, in their order."""
        self._scheduler.configure(plan.probe)

        # The rest of the plan assumes this count, so it is void without it.
        if plan.new_replicas is not None and not await fleet.scale(plan.new_replicas):
            return
        applied.went_ahead = True

        # The planner now takes these calls for made, so they come before any further write, which could fail.
        del self._replies[: len(plan.observed.replies)]
        for call in plan.drains.calls:
            self._scheduler.start(call, self._replies.append)

        if isinstance(fleet, DelegatingFleet) and plan.delegated_target:
            await fleet.ask_for(plan.delegated_target, plan.observed.now)
        if isinstance(fleet, DrainedFleet):
            await self._change_pods(plan, fleet, applied)

    async def _change_pods(self, plan: Plan, fleet: DrainedFleet, applied: Applied) -> None:
        """Removals come before additions, to free their quota."""
        drains, observed = plan.drains, plan.observed
        observe = partial(fleet.observe, observed.now)
        if going := [*(pod for pod, _ in drains.removals), *drains.vacated]:
            removal = CheckedRemoval(going, observed.snapshot, observe, self._scheduler, applied.removed)
            await fleet.remove(removal, drains.replicas)

        for pod, drain in drains.annotations:
            await fleet.record(pod, drain)
            applied.began_to_drain += [pod] if drain else []

        # A vacated Deployment that was not deleted may get a worker after all, and must then not have been replaced.
        if (to_add := drains.to_add - sum(pod.uid not in applied.removed for pod in drains.vacated)) > 0:
            await fleet.add(to_add)
        for size in plan.larger_pods:
            await fleet.add(1, size)

        stuck = [overdue.pod for overdue in plan.replacements]
        if stuck and await CheckedRemoval(stuck, observed.snapshot, observe, self._scheduler, set()).confirm(stuck):
            for overdue in plan.replacements:
                await fleet.replace(overdue.pod)
                applied.replaced.append(overdue)


class CheckedRemoval:
    """The last check before pods are deleted. A plan rests on a snapshot, and the writes since can take any time.

    Meanwhile a retired worker may restart, join again and take work, and a pod that had never joined may join.
    """

    def __init__(
        self,
        pods: Sequence[WorkerPod],
        planned_on: Snapshot | None,
        observe: Callable[[], FleetView],
        scheduler: Scheduler,
        removed: set[str],
    ) -> None:
        self.pods, self._removed = pods, removed
        self._planned_on, self._observe, self._scheduler = planned_on, observe, scheduler

    def done(self, pod: WorkerPod) -> None:
        self._removed.add(pod.uid)

    async def confirm(self, pods: Sequence[WorkerPod]) -> bool:
        before, snapshot = self._planned_on, (await self._scheduler.fresh_view()).snapshot
        if before is None or snapshot is None:
            return before is snapshot  # losing or regaining the scheduler calls for a new plan
        if {worker.address for worker in snapshot.workers} <= {worker.address for worker in before.workers}:
            return True
        current = {pod.uid: pod for pod in with_workers(self._observe(), snapshot).present}
        return not any(_has_gained_a_worker(pod, current.get(pod.uid, pod)) for pod in pods)


def _has_gained_a_worker(planned: WorkerPod, current: WorkerPod) -> bool:
    return not set(current.addresses) <= set(planned.addresses) or current.unidentified > planned.unidentified
