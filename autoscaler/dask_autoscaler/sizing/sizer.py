"""One autoscaler's memory from one decision to the next."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from dask_autoscaler.model.drain import Cause
from dask_autoscaler.model.event import Event
from dask_autoscaler.model.policy import SizingPolicy
from dask_autoscaler.model.snapshot import Demand
from dask_autoscaler.model.text import count, some_of
from dask_autoscaler.retirement.steps import Wait
from dask_autoscaler.runtime.metrics import Metrics
from dask_autoscaler.scheduler.monitor import Monitor
from dask_autoscaler.sizing.census import Census
from dask_autoscaler.sizing.decision import Decision, History, decide
from dask_autoscaler.sizing.demand import Pool, share_out
from dask_autoscaler.sizing.target import Target, find_target


def pool_of(name: str, policy: SizingPolicy, census: Census, is_default: bool) -> Pool:
    addresses = {address for member in census.members for address in member.addresses}
    return Pool(name, census.shape.overridden(policy.shape), policy.minimum, policy.maximum, addresses, is_default)


def explain(decision: Decision, replicas: int, waits: Sequence[Wait]) -> str:
    """The reason for the size that the group has, which is the drain's where pods outstay the wish."""
    kept = [wait for wait in waits if wait.member.staying]
    if kept and decision.desired < replicas:
        return f"holding {min(decision.desired + len(kept), replicas)}: {kept[0].why}"
    return decision.why


def announce(before: Decision | None, decision: Decision, replicas: int, acting: bool) -> Event | None:
    """The Event for a change of size. Pods that retire have Events of their own."""
    if acting and decision.replicas != replicas:
        reason = "ScaledUp" if decision.replicas > replicas else "ScaledDown"
        return Event(reason, f"From {replicas} to {decision.replicas}: {decision.why}")
    if not acting and decision.desired not in (replicas, before.desired if before else replicas):
        return Event("Recommendation", f"Would go from {replicas} to {decision.desired}: {decision.why}")
    return None


class Sizer:
    def __init__(self, metrics: Metrics, notify: Callable[[Event], None]) -> None:
        self.decision: Decision | None = None
        self.has_answer = False
        # What no group can run, in words.
        self.unservable = ""
        self._metrics, self._notify = metrics, notify
        self._history = History()
        self._last_count: int | None = None
        self._expected: set[int] = set()
        self._following_order = False

    def expect(self, replicas: int) -> None:
        """Call before storing a count for this autoscaler, so that it is not taken for someone else's."""
        self._expected.add(replicas)

    def decide(
        self,
        now: float,
        policy: SizingPolicy,
        replicas: int,
        census: Census,
        monitor: Monitor,
        own: Pool,
        others: Sequence[Pool] = (),
    ) -> Decision:
        self._review_count(replicas, census)
        target = self._find_target(policy, replicas, census, monitor, own, others)
        cannot_grow = "an order to shrink is carried out" if self._following_order else census.cannot_grow
        decision, self._history = decide(
            now, policy, self._history, replicas, target, startup=census.startup, cannot_grow=cannot_grow
        )
        self.has_answer = monitor.load is not None
        if not self.has_answer:
            decision = replace(decision, wish=replace(decision.wish, needed=policy.minimum))
        if decision.desired != (self.decision.desired if self.decision else replicas):
            self._metrics.decision(decision.reason)
        self.decision = decision
        return decision

    def _review_count(self, replicas: int, census: Census) -> None:
        last, self._last_count = self._last_count, replicas
        if last is None:
            self._history = History.starting_from(replicas)
        elif replicas != last:
            if replicas not in self._expected:
                self._notify(Event("ResizedByOrder", f"Someone else set the count to {replicas}; going on from there"))
                self._history = History.starting_from(replicas)
                self._following_order = replicas < last
            self._expected.discard(replicas)
        remaining = sum(member.cause in (None, Cause.ORDER) for member in census.members)
        self._following_order &= remaining > replicas

    def _find_target(
        self, policy: SizingPolicy, replicas: int, census: Census, monitor: Monitor, own: Pool, others: Sequence[Pool]
    ) -> Target:
        load, snapshot = monitor.load, monitor.snapshot
        if load is None or snapshot is None:
            held = min(max(replicas, policy.minimum), policy.maximum)
            cause = monitor.outage.cause if monitor.outage else monitor.load_failure
            why = f"holding {held}: the scheduler does not answer ({cause})" if cause else "asking the scheduler"
            return Target(held, "NoAnswer", why)
        shares = share_out(load.demands, [own, *others], snapshot.workers, policy.target_duration)
        self.unservable = _describe_unservable(shares.unservable, load.stranded)
        return find_target(own, policy, census.members, load, shares)


def _describe_unservable(demands: Sequence[Demand], stranded: int) -> str:
    needs = [" ".join(f"{name}={amount:g}" for name, amount in each.resources.items()) for each in demands]
    parts = [
        f"no group offers {some_of(needs)} for {count(sum(each.tasks for each in demands), 'task')}" if needs else "",
        f"no worker matches the worker restrictions of {count(stranded, 'task')}" if stranded else "",
    ]
    return "; ".join(filter(None, parts))
