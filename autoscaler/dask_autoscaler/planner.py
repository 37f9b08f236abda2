"""Decides what to do about one group, step by step, from what was observed. Nothing here does I/O or reads a clock."""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from dask_autoscaler import events
from dask_autoscaler.memory.inputs import MemoryInputs
from dask_autoscaler.memory.step import MemoryPlan, MemoryState, manage_memory
from dask_autoscaler.model.calls import Interest, Site
from dask_autoscaler.model.declared_shape import has_memory_limit
from dask_autoscaler.model.goal import Goal, Request
from dask_autoscaler.model.load import ShuffleVerdict
from dask_autoscaler.model.memory import Orders
from dask_autoscaler.model.resize import REQUESTED, Resize
from dask_autoscaler.model.worker_pod import WorkerPod
from dask_autoscaler.observed import Observed
from dask_autoscaler.plan import Applied, News, Plan, Report
from dask_autoscaler.pods import PodTracker, Tracked
from dask_autoscaler.retirement.step import DrainPlan, RetirementState, after_removal, retire, scale_down_by
from dask_autoscaler.sizing.allocation import Pool
from dask_autoscaler.sizing.decision import Decision
from dask_autoscaler.sizing.inputs import SizingInputs
from dask_autoscaler.sizing.stats import GroupStats, arrivals_expected_until, learn, learn_of_starts
from dask_autoscaler.sizing.step import SizingState, size
from dask_autoscaler.sizing.supply import Supply, assess_supply

# A target that is handed to another process lapses, so it is handed over again this often while pods are to go.
RENEWAL_INTERVAL = 2.0
# A count is refused when the autoscaler has changed, whose watch event normally brings the next reconcile sooner.
_RETRY_AFTER_REFUSAL = 1.0


class Planner:
    """Remembers one group between reconciles. Losing that memory costs only some waiting.

    Call `plan`, apply the plan, and then call `conclude` with how far that got.
    """

    def __init__(self, request: Request | None = None) -> None:
        self._pods = PodTracker()
        self._stats, self._supply = GroupStats(), Supply()
        self._memory = MemoryState()
        self._autoscaler, self._sizing = "", SizingState()
        self._decision: Decision | None = None
        self._drains = RetirementState(request)
        self._replicas: int | None = None

    @property
    def snapshot_due(self) -> float:
        """From when on the drains need a fresh snapshot."""
        return self._drains.snapshot_due

    def plan(self, observed: Observed) -> Plan:
        news, config = News(), observed.config

        # 1. Follow the pods and the count.
        tracked = self._pods.track(observed.pods, observed.fleet, observed.snapshot, observed.now)
        observed = replace(observed, pods=tracked.pods)
        news.events += tracked.events
        self._follow_replicas(observed, news)
        pool = self._learn(observed, tracked, news)
        sizing = self._sizing_inputs(observed, pool)
        startup = sizing.startup if sizing else self._stats.startup_times.estimate(None, False, observed.now)

        # 2. Recover from deaths. Larger pods come first, and ordinary ones get what is left of the maximum.
        memory = self._recover(observed, pool, sizing, startup, news)

        # 3. Size the group.
        decision = self._size(memory.provision.for_ordinary_pods(sizing), observed.now, news) if sizing else None
        goal = _goal(observed, decision if config.is_autoscaled else None, memory)
        resize = None
        if decision and goal.replicas != observed.fleet.replicas:
            resize = decision.resize_from(observed.fleet.replicas, observed.now)

        # 4. Drain down to that size, or leave that to the process that drains the group.
        drains = retire(self._drains, observed, goal) if config.drain else DrainPlan(self._drains, goal.replicas)

        replicas = max(goal.replicas, drains.replicas)
        report = Report(
            replicas=observed.fleet.replicas,
            pods=observed.pods,
            scheduler=observed.scheduler,
            stats=self._stats,
            decision=decision,
            waits=self._drains.waits,
            request=self._drains.request,
            requeue_at=min(decision.review_at if decision else math.inf, memory.review_at, tracked.review_at),
            pool=pool,
            desired=goal.target.size if goal.target else goal.replicas,
            deaths={pod: problem for pod, (_, problem) in self._memory.deaths.items()},
            memory_problem=memory.problem,
            join_problem=self._pods.join_problem,
            startup=startup,
            holds_shuffle=_holds_shuffle(observed, self._sizing.verdict),
            cluster_adapts=config.cluster_adapts,
            news=news,
        )
        return Plan(
            observed=observed,
            probe=probe_config(observed, self._sizing.verdict, memory.orders),
            new_replicas=replicas if replicas != observed.fleet.replicas else None,
            resize=resize,
            drains=drains,
            larger_pods=memory.provision.to_add if config.drain else (),
            replacements=tracked.overdue,
            delegated_target=None if config.drain else goal.target,
            report=report,
        )

    def conclude(self, plan: Plan, applied: Applied, now: float) -> Report:
        """Remembers and reports only what was really done."""
        report, news, drains = plan.report, plan.report.news, plan.drains
        if not applied.went_ahead:
            return replace(report, time=now, requeue_at=now + _RETRY_AFTER_REFUSAL)
        if plan.resize:
            self._replicas = plan.resize.after
            news.note_scaling(plan.resize)

        self._drains = drains.state
        gone = []
        for pod, departure in drains.removals:
            if pod.uid in applied.removed:
                self._drains = after_removal(self._drains, pod, departure.cause)
                gone.append(departure)
        for departure in (*drains.departures, *gone):
            news.note_departure(departure)
        news.events += drains.events
        why = report.decision.claim.why if report.decision else ""
        if scale_down := scale_down_by(gone, drains, report.pods, why, now):
            news.note_scaling(scale_down)
        # Even a pod that seems empty gets this warning, since its results show only with its next heartbeat.
        if any(pod.object and not has_memory_limit(pod.object.spec) for pod in applied.began_to_drain):
            news.events.append(events.no_memory_limit())

        for overdue in applied.replaced:
            self._pods.note_replaced(overdue)
            news.events.append(events.warning_of(overdue.problem))

        target = plan.delegated_target
        renew_at = now + RENEWAL_INTERVAL if target and target.size < len(report.pods) else math.inf
        return replace(
            report,
            time=now,
            replicas=plan.resize.after if plan.resize else report.replicas,
            waits=self._drains.waits,
            request=self._drains.request,
            join_problem=self._pods.join_problem,
            requeue_at=min(report.requeue_at, self._drains.snapshot_due, renew_at),
        )

    def _follow_replicas(self, observed: Observed, news: News) -> None:
        fleet = observed.fleet
        before, self._replicas = self._replicas, fleet.replicas
        if before is None or before == fleet.replicas:
            return
        if not fleet.count_is_ours:
            news.resizes.append(Resize(observed.now, before, fleet.replicas, REQUESTED, "someone set replicas"))
        elif observed.config.autoscaling is None and fleet.replicas > before:
            news.resizes.append(Resize(observed.now, before, fleet.replicas, REQUESTED, "adapt set replicas"))

    def _learn(self, observed: Observed, tracked: Tracked, news: News) -> Pool:
        """Larger pods say nothing of an ordinary one's shape or start-up time, nor of whether one can be had."""
        config, fleet, pods, now = observed.config, observed.fleet, observed.pods, observed.now
        ordinary = [pod for pod in pods if not pod.memory]
        self._stats = learn(self._stats, ordinary, fleet, now, config.experience)
        self._stats = learn_of_starts(self._stats, tracked.arrivals, tracked.abandoned, now)
        news.startups = [arrival.seconds for arrival in tracked.arrivals]
        if observed.snapshot:  # without one, no pod seems to have joined
            timeout = config.autoscaling.policy.provision_timeout if config.autoscaling else 0
            still_wanted = self._decision is not None and self._decision.appetite.wanted > self._supply.obtainable
            self._supply = assess_supply(self._supply, ordinary, fleet.refusal, timeout, now, still_wanted)
        # An evicted larger pod needs a recipient for its results as much as an ordinary one does.
        evicted = [pod for pod in pods if pod.memory and pod.terminating]
        pool = Pool(config.name, self._stats.shape, fleet.is_default).with_pods(ordinary + evicted, self._supply)
        addresses = frozenset(address for pod in pods for address in pod.addresses)
        return replace(pool, addresses=addresses, pod_memory=self._stats.pod_memory)

    def _sizing_inputs(self, observed: Observed, pool: Pool) -> SizingInputs | None:
        autoscaling, scheduler, times = observed.config.autoscaling, observed.scheduler, self._stats.startup_times
        if (uid := autoscaling.uid if autoscaling else "") != self._autoscaler:
            self._autoscaler, self._sizing, self._decision = uid, SizingState(), None
        if autoscaling is None:
            return None
        policy = autoscaling.policy
        return SizingInputs(
            policy=policy,
            replicas=observed.fleet.replicas,
            count_is_ours=observed.fleet.count_is_ours,
            pods=[pod for pod in observed.pods if not pod.memory],
            pool=pool.under(policy),
            others=autoscaling.others,
            scheduler=replace(scheduler, load=scheduler.load and observed.config.experience.informing(scheduler.load)),
            startup=times.estimate(policy.startup, pool.waits_for_node, observed.now),
            refusal=observed.fleet.refusal,
            replacement_time=times.to_replace(policy.startup, observed.now),
            supply=self._supply,
            quotas=autoscaling.quotas,
        )

    def _recover(
        self, observed: Observed, pool: Pool, sizing: SizingInputs | None, startup: float, news: News
    ) -> MemoryPlan:
        config = observed.config
        inputs = MemoryInputs(
            group=config.name,
            fleet=observed.fleet,
            pods=observed.pods,
            scheduler=observed.scheduler,
            shape=self._stats.shape,
            ordinary_size=pool.pod_memory,
            startup=startup,
            sizing=sizing if config.is_autoscaled else None,
            ordinary_load=(self._decision.load or 0) if self._decision and config.is_autoscaled else 0,
            remembered=dict(config.experience.needs),
            drain_is_blocked=any(not wait.ends_by_itself for wait in self._drains.waits),
        )
        self._memory, plan = manage_memory(self._memory, inputs, observed.now)
        news.events += plan.events
        news.deaths += plan.deaths
        return plan

    def _size(self, inputs: SizingInputs, now: float, news: News) -> Decision:
        self._sizing, decision, warnings = size(self._sizing, inputs, now)
        news.events += warnings
        if decision.desired != (self._decision.desired if self._decision else inputs.replicas):
            news.decision_reason = decision.reason
            if inputs.policy.recommends_only and decision.desired != inputs.replicas:
                news.events.append(events.recommendation(inputs.replicas, decision.desired, decision.claim.why))
        self._decision = decision
        return decision


def _goal(observed: Observed, decision: Decision | None, memory: MemoryPlan) -> Goal:
    """`decision` is None unless this process sizes the group."""
    fleet = observed.fleet
    replicas = decision.replicas if decision else fleet.replicas
    return Goal(
        replicas=replicas,
        target=decision.target if decision else observed.config.target,
        count_is_ours=fleet.count_is_ours or replicas != fleet.replicas,
        max_surge=fleet.max_surge,
        max_unavailable=fleet.max_unavailable,
        frozen=fleet.frozen,
        oversized=frozenset(pod.uid for pod in memory.provision.spare),
    )


def _holds_shuffle(observed: Observed, verdict: ShuffleVerdict | None) -> bool:
    load = observed.scheduler.load
    return bool(verdict and verdict.seconds and load and load.waiting_shuffle == verdict.shuffle)


def probe_config(observed: Observed, verdict: ShuffleVerdict | None, orders: Orders | None) -> Interest:
    config, fleet, pods = observed.config, observed.fleet, observed.pods
    policy = config.autoscaling.policy if config.autoscaling else None
    for_sizing = Interest(
        load=policy is not None,
        target_duration=(policy and policy.target_duration) or Interest().target_duration,
        verdict=verdict,
        steals=config.is_autoscaled,
        spared=tuple(each.address for pod in pods for each in pod.workers if each.silent or not pod.staying),
        arrivals_until=arrivals_expected_until(pods),
    )
    if not config.drain:  # only the process that drains a group gives orders about its workers
        return for_sizing
    preemptible, steady = (pods, ()) if fleet.preemptible else ((), pods)
    return replace(
        for_sizing,
        load=for_sizing.load or bool(orders and orders.ceiling),
        draining=_addresses([pod for pod in pods if pod.terminating]),
        going=_addresses([pod for pod in pods if pod.terminating or pod.node in fleet.going_nodes]),
        preemptible={address: Site(pod.name, pod.node) for pod in preemptible for address in pod.addresses},
        steady=_addresses(steady),
        orders=orders,
    )


def _addresses(pods: Sequence[WorkerPod]) -> tuple[str, ...]:
    return tuple(address for pod in pods for address in pod.addresses)
