"""An ordinary Deployment as the engine's fleet. Pods leave only by its count being lowered."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from dask_autoscaler.kube.access import READ, Permission
from dask_autoscaler.kube.cache import Cache
from dask_autoscaler.kube.ownership import pods_of
from dask_autoscaler.kube.resources import DEPLOYMENTS, PODS, REPLICA_SETS
from dask_autoscaler.kube.selectors import selector_text
from dask_autoscaler.model.drain import DRAIN_ANNOTATION, Drain
from dask_autoscaler.model.event import Event
from dask_autoscaler.model.objects import Deployment, Pod
from dask_autoscaler.model.placement import place_workers
from dask_autoscaler.model.problems import find_problem
from dask_autoscaler.model.snapshot import Snapshot
from dask_autoscaler.model.text import some_of
from dask_autoscaler.model.worker_pod import Goal, Member, Wish
from dask_autoscaler.retirement.drainer import Drainer
from dask_autoscaler.retirement.steps import Wait
from dask_autoscaler.runtime.concurrency import for_each
from dask_autoscaler.scheduler.monitor import Monitor
from dask_autoscaler.sidecar.deletion_order import (
    DELETION_COST,
    LOWEST_COST,
    NO_POD_TIER,
    certain_to_go,
    tier_of,
    unsettled,
)
from dask_autoscaler.sidecar.loop import Surroundings, TargetKind
from dask_autoscaler.sidecar.target import HPAS, Observation, governing_hpa


class DeploymentTarget:
    def __init__(self, around: Surroundings, deployment: Deployment) -> None:
        api, namespaces, labels = around.api, [deployment.namespace], selector_text(deployment.spec.selector)
        self._around, self._deployment = around, deployment
        self._deployments = Cache(api, DEPLOYMENTS, namespaces, fields=f"metadata.name={deployment.name}")
        self._replica_sets = Cache(api, REPLICA_SETS, namespaces, labels=labels)
        self._pods = Cache(api, PODS, namespaces, labels=labels)
        self._hpas = Cache(api, HPAS, namespaces)
        self.caches: Sequence[Cache[Any]] = (self._deployments, self._replica_sets, self._pods, self._hpas)
        self._drainer = Drainer(around.tasks, around.metrics, self.notify, around.wake)
        self._members: Sequence[Member] = ()
        self._unsettled = ""
        self._meant_to_go: set[str] = set()
        self._expect: Callable[[int], None] = lambda _: None

    def is_gone(self) -> bool:
        current = self._deployments.get(self._deployment.key)
        return current is None or current.uid != self._deployment.uid or current.deleting

    def rival(self) -> str:
        owner = self._deployment.controller
        if owner and owner.kind.startswith("Dask"):
            return f"{owner.kind} {owner.name}"
        return governing_hpa(self._hpas, DEPLOYMENTS.kind, self._deployment.name)

    def notify(self, event: Event) -> None:
        self._around.recorder.post(DEPLOYMENTS, self._deployment, event)

    def observe(self, snapshot: Snapshot | None, now: float) -> Observation:
        deployment = self._deployment = self._deployments.get(self._deployment.key) or self._deployment
        pods = pods_of(deployment, self._replica_sets, self._pods)
        placement = place_workers(snapshot.workers if snapshot else (), pods)
        members = [
            Member(
                uid=pod.uid,
                deployment=deployment.name,
                created=pod.created,
                pod=pod,
                workers=placement.workers_in(pod),
                unidentified=placement.might_hide_in(pod),
                drain=Drain.of_terminating(pod) if pod.deleting else Drain.recorded_on(pod),
                problem=find_problem(deployment, pod, now),
                tier=tier_of(pod),
            )
            for pod in pods
            if not pod.deleting or placement.workers_in(pod)
        ]
        live, failure = [pod for pod in pods if not pod.deleting], find_problem(deployment, None, now)
        self._members = members + [
            Member(f"missing-{place}", deployment.name, now, problem=failure, tier=NO_POD_TIER)
            for place in range(len(live), deployment.spec.replicas)
        ]
        self._unsettled = unsettled(deployment, self._replica_sets.under(deployment.uid), live, failure is not None)
        return Observation(self._within_maximum(deployment.spec.replicas), self._members, deployment.spec.template.spec)

    async def resize(self, replicas: int) -> None:
        deployment = self._deployment
        self._deployments.mark_dirty(deployment.key)  # the reply is a Scale, which the cache cannot take
        change = {"metadata": {"resourceVersion": deployment.metadata.resource_version}, "spec": {"replicas": replicas}}
        await self._around.api.request("PATCH", DEPLOYMENTS.path(*deployment.key, "scale"), change)

    async def shrink(self, wish: Wish, monitor: Monitor, expect: Callable[[int], None]) -> Sequence[Wait]:
        self._expect = expect
        if not self._unsettled and await self._spare_survivors():
            self.observe(monitor.snapshot, time.time())
        goal = Goal(self._within_maximum(self._deployment.spec.replicas), wish, frozen=self._unsettled)
        await self._drainer.step(self, self._members, goal, self._around.settings.drain_policy(), monitor)
        return self._drainer.waits

    async def record(self, member: Member, drain: Drain | None) -> None:
        if member.pod:
            annotations = {DRAIN_ANNOTATION: drain.annotation() if drain else None}
            if member.pod.metadata.annotations.get(DELETION_COST) == LOWEST_COST:
                annotations[DELETION_COST] = None
            await self._pods.patch(member.pod, {"metadata": {"annotations": annotations}})

    async def remove(self, members: Sequence[Member], replicas: int) -> Sequence[Member]:
        """Here the count is the removal, so it falls by the pods that go and not to `replicas`."""
        going = certain_to_go(members, self._members)
        if going:
            pods = [member.pod for member in going if member.pod]
            await for_each(pods, self._mark_cheapest)
            remaining = self._deployment.spec.replicas - len(going)
            self._expect(self._within_maximum(remaining))
            await self.resize(remaining)
            self._meant_to_go |= {pod.uid for pod in pods}
        return going

    async def _mark_cheapest(self, pod: Pod) -> None:
        if pod.metadata.annotations.get(DELETION_COST) != LOWEST_COST:
            await self._pods.patch(pod, {"metadata": {"annotations": {DELETION_COST: LOWEST_COST}}})

    async def _spare_survivors(self) -> bool:
        """The deletion cost is only a hint, so check which pods went. One that stayed starts its worker again."""
        survivors = [
            each for each in self._members if each.uid in self._meant_to_go and each.pod and not each.pod.deleting
        ]
        for member in survivors:
            await self.record(member, None)
        self._meant_to_go.clear()
        if survivors:
            names = some_of([member.name for member in survivors])
            message = f"Kubernetes removed another pod in place of {names}; its tasks and results may be lost"
            self.notify(Event("WrongPodRemoved", message, warning=True))
        return bool(survivors)

    def _within_maximum(self, replicas: int) -> int:
        """Pods above the maximum are an order, which the drain carries out."""
        return min(replicas, self._around.policy.maximum)


DEPLOYMENT = TargetKind(
    DEPLOYMENTS,
    names=("deployment", "deployments", "deploy", "deployment.apps"),
    reads=(
        Permission("apps", "deployments", READ),
        Permission("apps", "replicasets", ("list", "watch")),
        Permission("", "pods", ("list", "watch")),
        Permission("autoscaling", "horizontalpodautoscalers", ("list", "watch")),
    ),
    writes=(
        Permission("apps", "deployments/scale", ("patch",)),
        Permission("", "pods", ("patch",)),
        Permission("", "events", ("create",)),
    ),
    open=DeploymentTarget,
)
