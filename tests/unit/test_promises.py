"""The plan, played against a model of a fleet under random load, joins, failures and edits."""

import itertools
from dataclasses import dataclass, replace

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test

from dask_autoscaler.model.drain import Cause, Drain, DrainPolicy
from dask_autoscaler.model.snapshot import Outage, Transport
from dask_autoscaler.model.worker_pod import Goal, Wish
from dask_autoscaler.retirement.headcount import take_headcount
from dask_autoscaler.retirement.plan import make_plan
from dask_autoscaler.retirement.progress import Progress
from dask_autoscaler.retirement.steps import Abandon, Begin, Cordon, Remove, Retire
from tests.support.values import GB, joined, situation, survey, unjoined

TIMEOUT = 100
PLACES, SIZES = st.integers(0, 7), st.integers(0, 5)


@dataclass
class ModelPod:
    uid: str
    created: float
    release: int
    running: bool = False
    joined: bool = False
    cordoned: bool = False
    protected: bool = False
    actor: bool = False
    tasks: int = 0
    held: int = 0
    drain: Drain | None = None

    def lose_worker(self):
        self.joined = self.cordoned = self.protected = self.actor = False
        self.tasks = self.held = 0


class Fleet(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.now, self.release, self.names = 0.0, 0, map(str, itertools.count())
        self.goal, self.pods, self.progress = Goal(4, max_surge=1), [], {}
        self.outage = self.ordered_at = None
        self.run_pass()
        self.all_join()

    @rule(replicas=SIZES)
    def order(self, replicas):
        self.goal = replace(self.goal, replicas=replicas, wish=None)
        self.run_pass()

    @rule(size=SIZES)
    def autoscale(self, size):
        self.goal = replace(self.goal, replicas=max(size, self.goal.replicas), wish=Wish(size, size, size))
        self.run_pass()

    @rule(release=st.integers(0, 2), limits=st.sampled_from([(1, 0), (2, 0), (0, 1), (1, 1)]))
    def edit_spec(self, release, limits):
        self.release, self.goal = release, replace(self.goal, max_surge=limits[0], max_unavailable=limits[1])
        self.run_pass()

    @rule(
        place=PLACES,
        tasks=st.integers(0, 2),
        held=st.integers(0, 4),
        kind=st.sampled_from(["", "", "shuffle", "actor"]),
    )
    def load(self, place, tasks, held, kind):
        for pod in self.pods[place : place + 2]:
            if pod.cordoned:
                pod.tasks = min(pod.tasks, tasks)
            elif pod.joined:
                pod.tasks, pod.held, pod.protected, pod.actor = tasks, held * GB, kind == "shuffle", kind == "actor"

    @rule(place=PLACES, fate=st.sampled_from(["runs", "joins", "crashes"]))
    def pod_changes(self, place, fate):
        for pod in self.pods[place : place + 1]:
            pod.running = True
            if fate == "crashes":
                pod.lose_worker()
            pod.joined |= fate == "joins"

    @rule()
    def all_join(self):
        for pod in self.pods:
            pod.running = pod.joined = True

    @rule(state=st.sampled_from(["up", "up", "down", "slow"]))
    def scheduler_changes(self, state):
        self.outage = None if state == "up" else Outage(self.now, state, slow=state == "slow")

    @rule()
    def operator_restarts(self):
        self.progress = {}

    @rule(seconds=st.sampled_from([1, 1, 20, 60]), passes=st.integers(1, 3))
    def time_passes(self, seconds, passes):
        for _ in range(passes):
            self.now += seconds
            self.run_pass()

    def teardown(self):
        """An order is carried out in the end, whatever the workers go on doing."""
        self.outage, self.goal = None, replace(self.goal, wish=None)
        for _ in range(40):
            self.all_join()
            self.time_passes(TIMEOUT, 1)
        assert [(pod.release, pod.drain) for pod in self.pods if pod.drain is None] == [
            (self.release, None)
        ] * self.goal.replicas
        assert all(pod.drain is None or pod.drain.cause is Cause.IDLE for pod in self.pods)

    def run_pass(self):
        members = [self.member(pod) for pod in self.pods]
        seen = None if self.outage else survey(members, [pod.uid for pod in self.pods if pod.protected])
        since = self.now if self.ordered_at is None else self.ordered_at
        fields = {"survey": seen, "outage": self.outage, "progress": dict(self.progress), "ordered_at": since}
        plan = make_plan(situation(members, self.goal, now=self.now, policy=DrainPolicy(TIMEOUT), **fields))
        self.ordered_at = since if plan.ordered else None
        for step in plan.steps:
            self.take(step, next(pod for pod in self.pods if pod.uid == step.member.uid), since)
        self.check_choice([step for step in plan.steps if isinstance(step, Begin)])

        if to_add := 0 if self.outage else take_headcount(members, self.goal).to_add:
            self.pods += [ModelPod(next(self.names), self.now, self.release) for _ in range(to_add)]
            assert sum(pod.drain is None for pod in self.pods) <= self.goal.replicas + self.goal.max_surge
        assert plan.replicas == self.goal.replicas or self.goal.wish.size <= plan.replicas < self.goal.replicas
        self.goal = replace(self.goal, replicas=plan.replicas)

    def member(self, pod):
        fields = {"drain": pod.drain, "outdated": pod.release != self.release}
        if pod.joined and not self.outage:
            return joined(pod.uid, pod.created, tasks=pod.tasks, held=pod.held, cordoned=pod.cordoned, **fields)
        return unjoined(pod.uid, pod.created, running=pod.running, **fields)

    def take(self, step, pod, ordered_at):
        match step:
            case Begin():
                pod.drain = step.drain
            case Abandon():
                assert not pod.cordoned, "a cordon cannot be undone"
                pod.drain = None
            case Cordon():
                assert not pod.protected, "a cordon stalls a shuffle"
                pod.cordoned = self.ask_scheduler(pod)
            case Retire():
                assert not (pod.tasks or pod.protected) or self.may_drop(pod.drain.cause, pod.drain.since)
                if self.ask_scheduler(pod):
                    self.hand_over(pod)
            case Remove():
                since = pod.drain.since if pod.drain else ordered_at
                assert not pod.joined or pod.uid in self.retired() or self.may_drop(step.cause, since)
                self.pods.remove(pod)

    def retired(self):
        return {uid for uid, progress in self.progress.items() if progress.retired_by}

    def may_drop(self, cause, since):
        """The autoscaler never costs work, and an order only when time or the scheduler has run out."""
        unusable = self.outage and not self.outage.slow and self.now >= self.outage.since + 30
        return cause.ordered and (self.now >= since + TIMEOUT or unusable)

    def recipients(self, leaving):
        return [pod for pod in self.pods if pod.joined and not pod.cordoned and pod is not leaving]

    def ask_scheduler(self, pod):
        progress = replace(self.progress.get(pod.uid, Progress()), called_at=self.now, as_called=self.member(pod))
        refused = pod.actor or (pod.held and not self.recipients(pod))
        self.progress[pod.uid] = (
            replace(progress, refusals=progress.refusals + 1, refused_at=self.now) if refused else progress
        )
        return not refused

    def hand_over(self, pod):
        for _ in range(pod.held // (GB // 20)):
            recipient = min(self.recipients(pod), key=lambda each: each.held)
            recipient.held += GB // 20
            assert recipient.held <= 8 * GB, "Dask pauses a worker that is filled to 80%"
        pod.lose_worker()
        self.progress[pod.uid] = replace(self.progress[pod.uid], retired_by=Transport.RPC)

    def check_choice(self, begun):
        staying = [pod for pod in self.pods if pod.drain is None]
        for step in begun:
            if step.drain.cause is Cause.IDLE:
                assert not step.member.busy
            if step.drain.cause is Cause.ROLLOUT:
                wanted = self.goal.wish.size if self.goal.wish else self.goal.replicas
                assert sum(pod.joined for pod in staying) >= wanted - self.goal.max_unavailable
            else:
                # No working pod goes while one that has not joined stays, a rollout's extra ones aside.
                rolling = any(pod.release != self.release for pod in self.pods)
                assert sum(not pod.joined for pod in staying) <= (self.goal.max_surge if rolling else 0)


@pytest.mark.parametrize("examples", [150, pytest.param(5000, marks=pytest.mark.soak)])
def test_the_promises_hold(examples):
    run_state_machine_as_test(Fleet, settings=settings(max_examples=examples, stateful_step_count=40))
