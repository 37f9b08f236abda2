"""One reconcile of one group: observe, decide, act, report."""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from dask_autoscaler.engine.drainer import Drainer
from dask_autoscaler.engine.interest import for_sizing, with_orders
from dask_autoscaler.engine.ports import DelegatingFleet, DrainedFleet, Fleet, Reporter, Scheduler
from dask_autoscaler.engine.values import Assignment, Autoscaling, Report
from dask_autoscaler.memory.inputs import MemoryInputs
from dask_autoscaler.memory.larger_pods import as_surplus
from dask_autoscaler.memory.step import MemoryPlan, MemoryState, manage_memory
from dask_autoscaler.model.clock import Clock
from dask_autoscaler.model.declared_shape import worker_memory
from dask_autoscaler.model.event import Event
from dask_autoscaler.model.fleet import FleetView, with_workers
from dask_autoscaler.model.goal import Goal, Request
from dask_autoscaler.model.resize import REQUESTED, Resize
from dask_autoscaler.model.snapshot import SchedulerView
from dask_autoscaler.model.text import count
from dask_autoscaler.model.worker_pod import WorkerPod
from dask_autoscaler.retirement.absences import Absences
from dask_autoscaler.retirement.pauses import Pauses
from dask_autoscaler.retirement.step import RetirementInputs
from dask_autoscaler.sizing.allocation import UNLIMITED, Pool
from dask_autoscaler.sizing.decision import Decision
from dask_autoscaler.sizing.inputs import SizingInputs
from dask_autoscaler.sizing.stats import GroupStats, learn
from dask_autoscaler.sizing.step import SizingState, size
from dask_autoscaler.sizing.supply import Supply, assess_supply

# A `DelegatingFleet` forgets its target, so the target is sent again this often while pods are to go.
RENEWAL_INTERVAL = 2.0


class Engine:
    """Holds one group's state between reconciles. Losing that state costs only some waiting.

    Run one reconcile at a time: whenever the fleet or the scheduler's view changes, and at the report's `requeue_at`.
    """

    def __init__(self, scheduler: Scheduler, clock: Clock, request: Request | None = None) -> None:
        """`request` is the last one reported, if it was stored before a restart."""
        self._scheduler, self._clock = scheduler, clock
        self._stats, self._supply, self._memory = GroupStats(), Supply(), MemoryState()
        self._autoscaler, self._sizing = "", SizingState()
        self._decision: Decision | None = None
        self._drainer, self._pauses, self._absences = Drainer(scheduler, clock, request), Pauses(), Absences()
        self._replicas: int | None = None

    async def reconcile(self, fleet: Fleet, assignment: Assignment, reporter: Reporter) -> Report:
        # Replies that arrive while the snapshot is taken wait for the next one, which will show their effect.
        replies = tuple(self._drainer.replies)
        is_fresh = bool(replies) or self._clock() >= self._drainer.state.snapshot_due
        scheduler = await self._scheduler.fresh_view() if is_fresh else self._scheduler.view
        now = self._clock()
        view = fleet.observe(now)
        if view.replicas == 0 and not (view.count_is_ours or assignment.is_autoscaled):
            view = as_surplus(view)
        pods, vacated = with_workers(view, scheduler.snapshot)
        pods = self._mark(pods, view, scheduler, reporter, now)
        self._follow_replicas(view, assignment, reporter, now)
        pool = self._learn(assignment, view, pods, scheduler, reporter, now)

        informed = replace(scheduler, load=scheduler.load and assignment.experience.informing(scheduler.load))
        sizing = self._sizing_inputs(assignment.autoscaling, pool, view, pods, informed, now)
        memory = self._manage_memory(assignment, sizing, pool, view, pods, scheduler, reporter, now)
        decision = self._decide(sizing and memory.provision.for_ordinary_pods(sizing), reporter, now)
        drains = isinstance(fleet, DrainedFleet) and assignment.drain is not None
        interest = for_sizing(assignment, pods, self._sizing.verdict)
        self._scheduler.want(with_orders(interest, view, pods, memory.orders) if drains else interest)

        goal = Goal(
            view.replicas, assignment.target, view.count_is_ours, view.max_surge, view.max_unavailable, view.frozen
        )
        goal = replace(goal, oversized=frozenset(pod.uid for pod in memory.provision.spare))
        if decision and assignment.is_autoscaled:
            goal = await self._resize(fleet, goal, decision, reporter)
        requeue_at = min(decision.review_at if decision else math.inf, memory.review_at, self._pauses.review_at)

        if isinstance(fleet, DrainedFleet) and assignment.drain:
            inputs = RetirementInputs(pods, goal, assignment.drain, scheduler, is_fresh, replies)
            await self._drainer.step(fleet, inputs, vacated, reporter, decision.claim.why if decision else "")
            for size_in_bytes in memory.provision.to_add:
                await fleet.add(1, size_in_bytes)
            requeue_at = min(requeue_at, self._drainer.state.snapshot_due)
        elif isinstance(fleet, DelegatingFleet) and goal.target:
            await fleet.ask_for(goal.target, now)
            requeue_at = min(requeue_at, now + RENEWAL_INTERVAL if goal.target.size < len(pods) else math.inf)

        reporter.counted(goal.target.size if goal.target else goal.replicas, pods)
        return Report(
            replicas=goal.replicas,
            pods=pods,
            scheduler=scheduler,
            stats=self._stats,
            decision=decision,
            waits=self._drainer.state.waits,
            request=self._drainer.state.request,
            requeue_at=requeue_at,
            pool=pool,
            deaths={pod: problem for pod, (_, problem) in self._memory.deaths.items()},
            memory_problem=memory.problem,
            startup=self._startup(sizing, now),
            holds_shuffle=self._holds_shuffle(scheduler),
            cluster_adapts=assignment.cluster_adapts,
        )

    def _startup(self, sizing: SizingInputs | None, now: float) -> float:
        return sizing.startup if sizing else self._stats.startup_times.estimate(None, False, now)

    def _holds_shuffle(self, scheduler: SchedulerView) -> bool:
        verdict, load = self._sizing.verdict, scheduler.load
        return bool(verdict and verdict.seconds and load and load.waiting_shuffle == verdict.shuffle)

    def _mark(
        self, pods: Sequence[WorkerPod], view: FleetView, scheduler: SchedulerView, reporter: Reporter, now: float
    ) -> list[WorkerPod]:
        """Adds to each pod what only its past can tell: whether it has stayed paused, or has just lost its workers."""
        self._absences = self._absences.after_seeing(pods, scheduler.snapshot, now)
        self._pauses, warnings = self._pauses.after_seeing(pods, scheduler.snapshot, view.paused_timeout, now)
        for warning in warnings:
            reporter.pod_event(warning)
        return [self._absences.mark(self._pauses.mark(pod)) for pod in pods]

    def _follow_replicas(self, view: FleetView, assignment: Assignment, reporter: Reporter, now: float) -> None:
        before, self._replicas = self._replicas, view.replicas
        if before is None or before == view.replicas:
            return
        if not view.count_is_ours:
            reporter.resized(Resize(now, before, view.replicas, REQUESTED, "someone set replicas"))
        elif assignment.autoscaling is None and view.replicas > before:
            reporter.resized(Resize(now, before, view.replicas, REQUESTED, "adapt set replicas"))

    def _learn(
        self,
        assignment: Assignment,
        view: FleetView,
        pods: Sequence[WorkerPod],
        scheduler: SchedulerView,
        reporter: Reporter,
        now: float,
    ) -> Pool:
        """Larger pods say nothing of an ordinary one's shape or start-up time, nor of whether one can be had."""
        ordinary = [pod for pod in pods if not pod.memory]
        self._stats, startups = learn(self._stats, ordinary, view, scheduler.snapshot, now, assignment.experience)
        for seconds in startups:
            reporter.joined(seconds)
        if scheduler.snapshot:  # without one, no pod seems to have joined
            timeout = assignment.autoscaling.policy.provision_timeout if assignment.autoscaling else 0
            still_wanted = self._decision is not None and self._decision.appetite.wanted > self._supply.obtainable
            self._supply = assess_supply(
                self._supply, self._stats.starts, ordinary, view.refusal, timeout, now, still_wanted
            )
        # An evicted larger pod needs a recipient for its results as much as an ordinary one does.
        evicted = [pod for pod in pods if pod.memory and pod.terminating]
        pool = Pool(assignment.name, self._stats.shape, view.is_default).with_pods(ordinary + evicted, self._supply)
        addresses = frozenset(address for pod in pods for address in pod.addresses)
        return replace(pool, addresses=addresses, pod_memory=worker_memory(view.pod_spec) or UNLIMITED)

    def _sizing_inputs(
        self,
        autoscaling: Autoscaling | None,
        pool: Pool,
        view: FleetView,
        pods: Sequence[WorkerPod],
        scheduler: SchedulerView,
        now: float,
    ) -> SizingInputs | None:
        if (uid := autoscaling.uid if autoscaling else "") != self._autoscaler:
            self._autoscaler, self._sizing, self._decision = uid, SizingState(), None
        if autoscaling is None:
            return None
        policy = autoscaling.policy
        return SizingInputs(
            policy=policy,
            replicas=view.replicas,
            count_is_ours=view.count_is_ours,
            pods=[pod for pod in pods if not pod.memory],
            pool=pool.under(policy),
            others=autoscaling.others,
            scheduler=scheduler,
            startup=self._stats.startup_times.estimate(policy.startup, pool.waits_for_node, now),
            refusal=view.refusal,
            replacement_time=self._stats.startup_times.to_replace(policy.startup, now),
            supply=self._supply,
            quotas=autoscaling.quotas,
        )

    def _manage_memory(
        self,
        assignment: Assignment,
        sizing: SizingInputs | None,
        pool: Pool,
        view: FleetView,
        pods: Sequence[WorkerPod],
        scheduler: SchedulerView,
        reporter: Reporter,
        now: float,
    ) -> MemoryPlan:
        inputs = MemoryInputs(
            group=assignment.name,
            fleet=view,
            pods=pods,
            scheduler=scheduler,
            shape=self._stats.shape,
            ordinary_size=pool.pod_memory,
            startup=self._startup(sizing, now),
            sizing=sizing if assignment.is_autoscaled else None,
            ordinary_load=(self._decision.load or 0) if self._decision and assignment.is_autoscaled else 0,
            remembered=dict(assignment.experience.needs),
            drain_is_blocked=any(not wait.ends_by_itself for wait in self._drainer.state.waits),
        )
        self._memory, plan = manage_memory(self._memory, inputs, now)
        for event in plan.events:
            reporter.pod_event(event)
        for diagnosis in plan.deaths:
            reporter.died(diagnosis)
        return plan

    def _decide(self, inputs: SizingInputs | None, reporter: Reporter, now: float) -> Decision | None:
        if inputs is None:
            return None
        self._sizing, decision, events = size(self._sizing, inputs, now)
        if decision.desired != (self._decision.desired if self._decision else inputs.replicas):
            reporter.decided(decision.reason)
            if inputs.policy.recommends_only and decision.desired != inputs.replicas:
                change = f"Would go from {inputs.replicas} to {count(decision.desired, 'pod')}"
                events.append(Event("Recommendation", f"{change}: {decision.claim.why}"))
        self._decision = decision
        for event in events:
            reporter.sizing_event(event)
        return decision

    async def _resize(self, fleet: Fleet, goal: Goal, decision: Decision, reporter: Reporter) -> Goal:
        if decision.replicas == goal.replicas:
            return replace(goal, target=decision.target)
        if not await fleet.scale(decision.replicas):
            return goal
        self._replicas = decision.replicas
        resize = decision.resize_from(goal.replicas, self._clock())
        reporter.resized(resize)
        reporter.sizing_event(resize.event)
        return replace(goal, replicas=decision.replicas, count_is_ours=True, target=decision.target)
