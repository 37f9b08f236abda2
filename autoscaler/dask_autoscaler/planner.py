"""Decides what to do about a cluster's groups, from what was observed. Nothing here does I/O or reads a clock."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from dask_autoscaler import events
from dask_autoscaler.drain.drainer import DrainPlan, DrainState, plan_drains, scale_down_by
from dask_autoscaler.drain.selection import count_replicas
from dask_autoscaler.drain.state_machine import is_refusal
from dask_autoscaler.events import REQUESTED, Resize
from dask_autoscaler.memory.recovery import Recovery
from dask_autoscaler.observed import GroupConfig, Observed, Sibling
from dask_autoscaler.plan import Applied, News, Plan, Report
from dask_autoscaler.pod_tracker import PodTracker, Tracked
from dask_autoscaler.pods import ORDINARY, WorkerPod
from dask_autoscaler.quota.division import QuotaDivision
from dask_autoscaler.scheduler.calls import ProbeConfig, Site
from dask_autoscaler.scheduler.isolation import Orders
from dask_autoscaler.scheduler.load import Load, ShuffleVerdict
from dask_autoscaler.scheduler.snapshot import Snapshot
from dask_autoscaler.sizing.allocation import Allocation, Pool
from dask_autoscaler.sizing.autoscaler import GroupAutoscaler
from dask_autoscaler.sizing.decision import Decision
from dask_autoscaler.sizing.larger_pods import LargerPods
from dask_autoscaler.sizing.outlook import assess_outlook
from dask_autoscaler.sizing.pod_set import PodSet
from dask_autoscaler.sizing.shape import has_memory_limit
from dask_autoscaler.sizing.stats import GroupStats, arrivals_expected_until, learn, learn_of_starts
from dask_autoscaler.sizing.supply import Supply, assess_supply

# A target that is handed to another process lapses, so it is handed over again this often while pods are to go.
RENEWAL_INTERVAL = 2.0
# A count is refused when the autoscaler has changed, whose watch event normally brings the next reconcile sooner.
_RETRY_AFTER_REFUSAL = 1.0


@dataclass
class _Group:
    """What is remembered of one group between its reconciles. Losing it costs only some waiting."""

    drains: DrainState
    larger_pods: LargerPods
    pods: PodTracker = field(default_factory=PodTracker)
    recovery: Recovery = field(default_factory=Recovery)
    autoscaler: GroupAutoscaler | None = None
    stats: GroupStats = field(default_factory=GroupStats)
    supply: Supply = field(default_factory=Supply)
    replicas: int | None = None
    # Its part in the cluster's allocation, as its siblings last planned with it.
    pool: Pool | None = None
    # Its part in the probe's configuration.
    probe: ProbeConfig = field(default_factory=ProbeConfig)

    @property
    def decision(self) -> Decision | None:
        return self.autoscaler.decision if self.autoscaler else None

    @property
    def shuffle_verdict(self) -> ShuffleVerdict | None:
        return self.autoscaler.shuffle_verdict if self.autoscaler else None


class Planner:
    """One for each cluster. It shares the cluster's work among its groups, and plans for whichever group is due.

    Call `plan`, apply the plan, and then call `conclude` with how far that got. Another group's plan may be made
    meanwhile, so that a large or failing group holds up no other.
    """

    def __init__(self, quotas: QuotaDivision | None = None) -> None:
        """`quotas` is the division of the cluster's namespace."""
        self._quotas = quotas or QuotaDivision()
        self._groups: dict[str, _Group] = {}
        self._allocation = Allocation((), ())

    def plan(self, observed: Observed) -> Plan:
        config, news = observed.config, News()
        group = self._group_for(config)

        # 1. Follow the pods and the count, and learn from them.
        tracked = group.pods.track(observed)
        observed = replace(observed, pods=tracked.pods)
        news.events += tracked.events
        _follow_replicas(group, observed, news)
        _learn(group, observed, tracked, news)
        offer = group.larger_pods.sizes_on_offer(observed, group.stats.pod_memory)
        pool = _pool_of(group, observed, offer.sizes)
        startup = _startup_time(group, observed, pool)

        # 2. Say why workers died, and how much memory their tasks get next.
        recovery = group.recovery.plan(observed, offer, group.stats, startup)
        news.events += recovery.events
        news.deaths += recovery.deaths

        # 3. Size the group's sets of pods. The larger ones come first, and the ordinary one gets what they leave.
        ordinary = self._ordinary_set(group, observed, pool, startup)
        sized_here = ordinary if config.is_autoscaled else None
        ordinary_load = (group.decision.load or 0) if group.decision and sized_here else 0
        larger = group.larger_pods.plan(observed, pool, sized_here, ordinary_load, startup)
        decision = _size(group, larger.beside(ordinary), news) if ordinary else None
        self._quotas.withdraw(config.name, observed.now, except_sizes=(ORDINARY, *larger.wanted) if sized_here else ())

        # 4. Drain down to that size, or leave that to the process that drains the group.
        goal, target, resize = observed.fleet.replicas, config.target, None
        if decision and sized_here:
            resize = decision.resize_from(goal, observed.now) if decision.replicas != goal else None
            goal, target = decision.replicas, decision.target
        if config.drain:
            drains = plan_drains(group.drains, observed, count_replicas(observed, goal, target, larger.spare))
        else:
            drains = DrainPlan(group.drains, goal)

        group.probe = _probe_config_for(observed, group.shuffle_verdict, recovery.orders)
        replicas = max(goal, drains.replicas)
        timers = (tracked.review_at, recovery.review_at, larger.review_at, decision.review_at if decision else math.inf)
        return Plan(
            observed=observed,
            probe=self.probe_config,
            new_replicas=replicas if replicas != observed.fleet.replicas else None,
            resize=resize,
            delegated_target=None if config.drain else target,
            drains=drains,
            larger_pods=larger.to_add if config.drain else (),
            replacements=tracked.overdue,
            news=news,
            pool=pool,
            desired=target.size if target else goal,
            startup=startup,
            memory_problem=offer.problem,
            requeue_at=min(timers),
        )

    def conclude(self, plan: Plan, applied: Applied, now: float) -> Report:
        """Remembers and reports only what was really done."""
        observed, config = plan.observed, plan.observed.config
        group = self._groups[config.name]
        if applied.went_ahead:
            _remember(group, plan, applied, now)
            is_renewing = plan.delegated_target and plan.delegated_target.size < len(observed.pods)
            renew_at = now + RENEWAL_INTERVAL if is_renewing else math.inf
            requeue_at = min(plan.requeue_at, group.drains.snapshot_due, renew_at)
        else:
            requeue_at = now + _RETRY_AFTER_REFUSAL

        affected = self._quotas.take_affected()
        before, group.pool = group.pool, _after_deciding(plan.pool, group, observed.pods)
        if group.pool != before and config.is_autoscaled:
            affected.update(name for name, other in self._groups.items() if other.autoscaler and other is not group)
        return Report(
            replicas=plan.resize.after if plan.resize and applied.went_ahead else observed.fleet.replicas,
            pods=observed.pods,
            scheduler=observed.scheduler,
            stats=group.stats,
            decision=group.decision,
            waits=group.drains.waits,
            request=group.drains.request,
            requeue_at=requeue_at,
            pool=plan.pool,
            time=now,
            desired=plan.desired,
            news=plan.news,
            deaths=group.recovery.latest_deaths,
            max_memory=observed.fleet.max_memory or 0,
            memory_problem=plan.memory_problem,
            join_problem=group.pods.join_problem,
            startup=plan.startup,
            holds_shuffle=_holds_shuffle(observed, group.shuffle_verdict),
            outlook=assess_outlook(observed, group.decision),
            cluster_adapts=config.cluster_adapts,
            affected_groups=affected,
        )

    @property
    def probe_config(self) -> ProbeConfig:
        """A shuffle is held if any group's verdict holds it, and released only once every group has judged it."""
        parts = [group.probe for group in self._groups.values()]
        sizing = [part for part in parts if part.load]
        verdicts = [part.verdict for part in sizing if part.verdict]
        holding = [verdict for verdict in verdicts if verdict.seconds]
        return ProbeConfig(
            load=bool(sizing),
            target_duration=min((part.target_duration for part in sizing), default=ProbeConfig().target_duration),
            # Verdicts sort by the number of their hold, so the least is from a group that has yet to judge the latest.
            verdict=max(holding) if holding else min(verdicts, default=None),
            steals=any(part.steals for part in parts),
            spared=sum((part.spared for part in parts), ()),
            arrivals_until=max((part.arrivals_until for part in parts), default=0.0),
            draining=sum((part.draining for part in parts), ()),
            going=sum((part.going for part in parts), ()),
            sites={address: site for part in parts for address, site in part.sites.items()},
            orders=sum((part.orders for part in parts), ()),
        )

    def snapshot_due(self, group: str) -> float:
        """From when on the group's drains need a fresh snapshot."""
        return self._groups[group].drains.snapshot_due if group in self._groups else math.inf

    def withdraw(self, group: str, now: float) -> set[str]:
        """For a group that cannot be reconciled for now. Returns the groups whose shares that changes."""
        if known := self._groups.get(group):  # no task may wait for a verdict or a pod that will not come
            known.probe = replace(known.probe, orders=())
        self._quotas.withdraw(group, now)
        return self._quotas.take_affected()

    def forget(self, group: str, now: float) -> set[str]:
        """As `withdraw`, for a group that has gone."""
        self._groups.pop(group, None)
        return self.withdraw(group, now)

    def _group_for(self, config: GroupConfig) -> _Group:
        if (group := self._groups.get(config.name)) is None:
            group = self._groups[config.name] = _Group(DrainState(config.stored_request), LargerPods(self._quotas))
        if config.autoscaling is None:
            group.autoscaler = None
        elif group.autoscaler is None or group.autoscaler.uid != config.autoscaling.uid:
            group.autoscaler = GroupAutoscaler(config.autoscaling.uid, self._quotas)
        return group

    def _ordinary_set(self, group: _Group, observed: Observed, pool: Pool, startup: float) -> PodSet | None:
        """None for a group that has no autoscaler."""
        if (autoscaling := observed.config.autoscaling) is None:
            return None
        policy, load = autoscaling.policy, observed.scheduler.load
        pool = _after_deciding(pool, group, observed.pods).under(policy)
        return PodSet(
            observed=observed,
            size=ORDINARY,
            pods=observed.replica_pods,
            replicas=observed.fleet.replicas,
            policy=policy,
            pool=pool,
            allocation=self._allocate([pool, *map(self._sibling_pool, autoscaling.siblings)], observed.snapshot),
            load=observed.config.workload_profile.fill_durations(load) if load else Load(),
            startup=startup,
            replacement_time=group.stats.startup_times.to_replace(policy.startup, observed.now),
            supply=group.supply,
        )

    def _sibling_pool(self, sibling: Sibling) -> Pool:
        """Until its first reconcile a sibling counts by its spec, or the first group would grow for all the work."""
        group = self._groups.get(sibling.name)
        return ((group and group.pool) or Pool(sibling.name, sibling.shape, sibling.is_default)).under(sibling.policy)

    def _allocate(self, pools: list[Pool], snapshot: Snapshot | None) -> Allocation:
        """The groups plan from one and the same allocation, until a pool or the snapshot changes."""
        pools, workers = sorted(pools, key=lambda pool: pool.name), snapshot.workers if snapshot else ()
        if workers is not self._allocation.workers or pools != self._allocation.pools:
            self._allocation = Allocation(pools, workers)
        return self._allocation


def _follow_replicas(group: _Group, observed: Observed, news: News) -> None:
    fleet = observed.fleet
    before, group.replicas = group.replicas, fleet.replicas
    if before is None or before == fleet.replicas:
        return
    if not fleet.count_is_ours:
        news.resizes.append(Resize(observed.now, before, fleet.replicas, REQUESTED, "someone set replicas"))
    elif observed.config.autoscaling is None and fleet.replicas > before:
        news.resizes.append(Resize(observed.now, before, fleet.replicas, REQUESTED, "adapt set replicas"))


def _learn(group: _Group, observed: Observed, tracked: Tracked, news: News) -> None:
    """Larger pods say nothing of an ordinary one's shape or start-up time, nor of whether one can be had."""
    config, fleet, now = observed.config, observed.fleet, observed.now
    ordinary = [pod for pod in observed.pods if not pod.is_larger]
    group.stats = learn(group.stats, ordinary, fleet, now, config.workload_profile)
    group.stats = learn_of_starts(group.stats, tracked.arrivals, tracked.abandoned, now)
    news.startups = [arrival.seconds for arrival in tracked.arrivals]
    if observed.snapshot:  # without one, no pod seems to have joined
        timeout = config.autoscaling.policy.provision_timeout if config.autoscaling else 0
        still_wanted = group.decision is not None and group.decision.wanted > group.supply.obtainable
        group.supply = assess_supply(group.supply, ordinary, fleet.refusal, timeout, now, still_wanted)


def _pool_of(group: _Group, observed: Observed, sizes: Sequence[int]) -> Pool:
    pool = Pool(
        observed.config.name,
        group.stats.shape,
        observed.fleet.is_default,
        pod_memory=group.stats.pod_memory,
        larger_sizes=sizes[1:],
        drain_is_blocked=any(not wait.ends_by_itself for wait in group.drains.waits),
    )
    return pool.with_pods(observed, group.supply)


def _after_deciding(pool: Pool, group: _Group, pods: Sequence[WorkerPod]) -> Pool:
    """Adds what only the group's latest decision tells its siblings."""
    if (decision := group.decision) is None:
        return pool
    is_refused = any(is_refusal(wait.blocker) for wait in group.drains.waits)
    if not (decision.target.size_with_results or is_refused) and any(pod.holds_results for pod in pods):
        pool = replace(pool, parked_bytes=sum(pod.held_bytes for pod in pods))
    # A group's share of a quota holds it back before any pod is refused.
    if (quota := decision.quota_limit) and quota.pods < pool.obtainable:
        pool = replace(pool, shortage=pool.shortage or quota.why, obtainable=quota.pods)
    return pool


def _startup_time(group: _Group, observed: Observed, pool: Pool) -> float:
    autoscaling, times = observed.config.autoscaling, group.stats.startup_times
    if autoscaling is None:
        return times.estimate(None, False, observed.now)
    return times.estimate(autoscaling.policy.startup, pool.waits_for_node, observed.now)


def _size(group: _Group, pod_set: PodSet, news: News) -> Decision:
    assert group.autoscaler
    desired_before = group.decision.desired if group.decision else pod_set.replicas
    decision = group.autoscaler.size(pod_set, news.events)
    if decision.desired != desired_before:
        news.decision_reason = decision.reason
        if pod_set.policy.recommends_only and decision.desired != pod_set.replicas:
            news.events.append(events.recommendation(pod_set.replicas, decision.desired, decision.recommendation.why))
    return decision


def _remember(group: _Group, plan: Plan, applied: Applied, now: float) -> None:
    """Takes what was done into the group's memory, and into the news."""
    news, drains = plan.news, plan.drains
    if plan.resize:
        group.replicas = plan.resize.after
        news.note_scaling(plan.resize)

    group.drains, gone = drains.state, []
    for pod, departure in drains.removals:
        if pod.uid in applied.removed:
            group.drains = group.drains.after_removing(pod, departure.cause, now)
            gone.append(departure)
    for departure in (*drains.departures, *gone):
        news.note_departure(departure)
    news.events += drains.events
    why = group.decision.recommendation.why if group.decision else ""
    if scale_down := scale_down_by(gone, drains, plan.observed.replica_pods, why, now):
        news.note_scaling(scale_down)
    # Even a pod that seems empty gets this warning, since its results show only with its next heartbeat.
    if any(pod.object and not has_memory_limit(pod.object.spec) for pod in applied.began_to_drain):
        news.events.append(events.no_memory_limit())

    for overdue in applied.replaced:
        group.pods.note_replaced(overdue)
        news.events.append(events.pod_replaced(overdue.problem, overdue.timeout))


def _holds_shuffle(observed: Observed, verdict: ShuffleVerdict | None) -> bool:
    load = observed.scheduler.load
    return bool(verdict and verdict.seconds and load and load.waiting_shuffle == verdict.shuffle)


def _probe_config_for(observed: Observed, verdict: ShuffleVerdict | None, orders: Orders | None) -> ProbeConfig:
    config, pods = observed.config, observed.pods
    policy = config.autoscaling.policy if config.autoscaling else None
    for_sizing = ProbeConfig(
        load=policy is not None,
        target_duration=(policy and policy.target_duration) or ProbeConfig().target_duration,
        verdict=verdict,
        steals=config.is_autoscaled,
        spared=tuple(worker.address for pod in pods for worker in pod.workers if worker.silent or not pod.staying),
        arrivals_until=arrivals_expected_until(pods),
    )
    if not config.drain:  # only the process that drains a group gives orders about its workers
        return for_sizing
    sites = ((pod, Site(pod.name, pod.node, pod.node_state.is_preemptible, config.protections.backups)) for pod in pods)
    return replace(
        for_sizing,
        load=for_sizing.load or observed.scheduler.isolates_tasks,
        draining=_addresses([pod for pod in pods if pod.terminating]),
        going=_addresses([pod for pod in pods if pod.terminating or pod.node_state.is_going]),
        sites={address: site for pod, site in sites for address in pod.addresses},
        orders=(orders,) if orders else (),
    )


def _addresses(pods: Sequence[WorkerPod]) -> tuple[str, ...]:
    return tuple(address for pod in pods for address in pod.addresses)
