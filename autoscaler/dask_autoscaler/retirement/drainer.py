"""Carries out the plan for one fleet, a pass at a time. Every way that a worker leaves goes through here."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from anyio.abc import TaskGroup

from dask_autoscaler.model.drain import Cause, DrainPolicy
from dask_autoscaler.model.event import Event
from dask_autoscaler.model.snapshot import Snapshot, Transport
from dask_autoscaler.model.worker_pod import Fleet, Goal, Member
from dask_autoscaler.retirement import notices, objections
from dask_autoscaler.retirement.calls import Calls
from dask_autoscaler.retirement.headcount import take_headcount
from dask_autoscaler.retirement.plan import Plan, make_plan
from dask_autoscaler.retirement.progress import Progress
from dask_autoscaler.retirement.situation import Situation
from dask_autoscaler.retirement.steps import Abandon, Begin, Cordon, Delegate, Outcome, Remove, Retire, Wait
from dask_autoscaler.runtime.metrics import Metrics
from dask_autoscaler.scheduler.client import SchedulerClient
from dask_autoscaler.scheduler.monitor import SNAPSHOT_INTERVAL, Monitor

SURVEY_LIFETIME = 1.0
DRAINING_SURVEY_INTERVAL = 0.5
REMEMBERED_REMOVALS = 1000
# How soon the caller should run another pass while the drainer is `active`, since deadlines pass unannounced.
RECHECK_INTERVAL = 2.0


@dataclass(frozen=True)
class Order:
    """An order that is being carried out. A still lower count is a new order, with its own time."""

    replicas: int
    since: float


class Drainer:
    def __init__(
        self, tasks: TaskGroup, metrics: Metrics, notify: Callable[[Event], None], wake: Callable[[], None]
    ) -> None:
        self.active = False
        self.order: Order | None = None
        self.waits: Sequence[Wait] = ()
        self._metrics, self._notify, self._wake = metrics, notify, wake
        self._calls = Calls(tasks, metrics, wake)
        self._evicted: dict[str, Member] = {}
        self._removed_pods: deque[str] = deque(maxlen=REMEMBERED_REMOVALS)
        self._recorded_at = 0.0

    async def step(
        self, fleet: Fleet, members: Sequence[Member], goal: Goal, policy: DrainPolicy, monitor: Monitor
    ) -> None:
        """`members` must have been built from `monitor.snapshot` with no `await` in between."""
        self._see_off_evicted(members, monitor)
        self._forget_absent(members)
        self.active = not all(member.staying for member in members) or self._has_cause(members, goal)
        if not self.active:
            self.order, self.waits = None, ()
            return
        situation = self._assess(members, goal, policy, monitor)
        if situation.survey is None and monitor.outage is None:
            monitor.refresh(self, self._wake, within=0, survey=True)
            return
        plan = make_plan(situation)
        self.order = (self.order or Order(goal.replicas, situation.now)) if plan.ordered else None
        self.waits = [step for step in plan.steps if isinstance(step, Wait)]
        if monitor.client and self._calls.may_retry(situation.now):
            self._start_calls(plan, members, monitor.client)
        await self._remove(fleet, plan, monitor)
        await self._record(fleet, plan, situation)
        self._ask_for_survey(plan, monitor)

    def _has_cause(self, members: Sequence[Member], goal: Goal) -> bool:
        delegated = any(each.cause and (each.calling or each.retired_by) for each in self._calls.progress.values())
        return delegated or take_headcount(members, goal).wants_removal()

    def _assess(self, members: Sequence[Member], goal: Goal, policy: DrainPolicy, monitor: Monitor) -> Situation:
        now, survey = time.time(), monitor.snapshot
        if survey and not (survey.surveyed and self._is_fresh(survey, monitor, now)):
            survey = None
        if self.order and goal.replicas < self.order.replicas:
            self.order = Order(goal.replicas, now)
        progress = self._calls.progress
        for member in members if survey else ():
            if member.drain and member.joined:
                progress[member.uid] = progress.get(member.uid, Progress()).after_seeing(member)
            if member.cause is Cause.EVICTION and member.uid not in self._removed_pods:
                # Its Deployment goes before it does, and the Event should still name that.
                first_seen = self._evicted.get(member.uid, member)
                self._evicted[member.uid] = replace(member, deployment=first_seen.deployment)
        return Situation(
            now=now,
            members=members,
            goal=goal,
            policy=policy,
            survey=survey,
            outage=monitor.outage or self._calls.outage(now),
            can_cordon=monitor.client is None or monitor.client.can_cordon,
            progress=dict(progress),
            ordered_at=self.order.since if self.order else now,
        )

    def _is_fresh(self, survey: Snapshot, monitor: Monitor, now: float) -> bool:
        """Each step rests on a look that began after the step before it had ended."""
        last_step = max(self._calls.last_ended, self._recorded_at)
        return survey.taken_at >= last_step and now - monitor.heard_at < SURVEY_LIFETIME

    def _start_calls(self, plan: Plan, members: Sequence[Member], client: SchedulerClient) -> None:
        if cordoning := [step.member for step in plan.steps if isinstance(step, Cordon)]:
            self._calls.cordon(client, cordoning)
        if retiring := [step.member for step in plan.steps if isinstance(step, Retire)]:
            self._calls.retire(client, retiring)
        if delegated := [step for step in plan.steps if isinstance(step, Delegate)]:
            pool = [member for member in members if member.joined]
            self._calls.delegate(client, pool, len(delegated), delegated[0].cause)

    async def _remove(self, fleet: Fleet, plan: Plan, monitor: Monitor) -> None:
        removals = {
            step.member.uid: step
            for step in plan.steps
            if isinstance(step, Remove) and step.cause is not Cause.EVICTION  # the kubelet removes those
        }
        if not removals:
            return
        removed = await fleet.remove([step.member for step in removals.values()], plan.replicas)
        for member in removed:
            self._report(removals[member.uid], monitor)
        self._removed_pods.extend(member.pod.uid for member in removed if member.pod)
        if any(removals[member.uid].cause is Cause.ROLLOUT for member in removed):
            self.order = None  # each pod of a rollout gets the whole timeout
        dropped = [each for each in removed if each.joined and removals[each.uid].outcome is Outcome.TIMED_OUT]
        if dropped and monitor.client:
            self._calls.expel(monitor.client, dropped)

    async def _record(self, fleet: Fleet, plan: Plan, situation: Situation) -> None:
        for step in plan.steps:
            if isinstance(step, Begin):
                await fleet.record(step.member, step.drain)
                # Also for a pod that seems empty: word of its results may be a heartbeat late.
                if warning := notices.unlimited_memory(step.member):
                    self._notify(warning)
            elif isinstance(step, Abandon):
                await fleet.record(step.member, None)
                if step.why == objections.REFUSED and situation.survey and step.member.cause:
                    self._metrics.retirement(situation.survey.transport, Outcome.REFUSED, step.member.cause)
                    self._notify(notices.refusal(step.member))

    def _ask_for_survey(self, plan: Plan, monitor: Monitor) -> None:
        if any(isinstance(step, Begin | Abandon) for step in plan.steps):
            self._recorded_at = time.time()
            monitor.refresh(self, self._wake, within=0, survey=True)
        elif plan.steps:
            draining = any(step.member.drain for step in plan.steps)
            within = DRAINING_SURVEY_INTERVAL if draining else SNAPSHOT_INTERVAL
            monitor.refresh(self, self._wake, within, survey=True)

    def _report(self, step: Remove, monitor: Monitor) -> None:
        progress = self._calls.progress.pop(step.member.uid, Progress())
        member = step.member if step.member.joined else progress.as_called or step.member
        last_used = monitor.client and monitor.client.retirement_transport
        transport = step.transport or last_used or Transport.RPC
        saved = progress.retired_by is not None or not step.member.joined
        self._notify(notices.removal(member, step.cause, step.outcome, transport, saved))
        self._metrics.retirement(transport, step.outcome, step.cause)
        if step.member.drain:
            self._metrics.drain(max(time.time() - step.member.drain.since, 0))

    def _see_off_evicted(self, members: Sequence[Member], monitor: Monitor) -> None:
        """An evicted pod stops being a member when its workers have gone, with or without their results."""
        present = {member.uid for member in members if member.cause is Cause.EVICTION}
        for uid in self._evicted.keys() - present:
            progress = self._calls.progress.get(uid, Progress())
            if progress.calling:
                continue
            member = self._evicted.pop(uid)
            confirmed = progress.retired_by is not None
            lost = member.running_tasks > 0 or (member.holds_results and not confirmed)
            if confirmed or (lost and monitor.snapshot):
                outcome = Outcome.TIMED_OUT if lost else Outcome.RETIRED
                self._report(Remove(member, Cause.EVICTION, outcome, progress.retired_by), monitor)

    def _forget_absent(self, members: Sequence[Member]) -> None:
        if self._calls.progress:
            known = {member.uid for member in members} | self._evicted.keys()
            for uid in self._calls.progress.keys() - known:
                del self._calls.progress[uid]
