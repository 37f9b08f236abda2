"""An ordinary Deployment as a fleet. Pods are removed only by lowering its `replicas`."""

from collections.abc import Sequence

from dask_autoscaler import events
from dask_autoscaler.dask_command import find_command
from dask_autoscaler.drain.causes import DRAIN_ANNOTATION, Drain, eviction_of, recorded_drain
from dask_autoscaler.kube.api import READ, Permission
from dask_autoscaler.kube.cache import Cache
from dask_autoscaler.kube.objects import (
    DELETION_COST,
    Container,
    Deployment,
    DeploymentSpec,
    Json,
    Pod,
    PodSpec,
    PodTemplate,
)
from dask_autoscaler.kube.resources import (
    DEPLOYMENTS,
    HPAS,
    PODS,
    REPLICA_SETS,
    SIZING_MANAGER,
    CountedMetadata,
    hpa_on,
    selector_text,
)
from dask_autoscaler.kube.workloads import pods_of
from dask_autoscaler.observed import FleetView
from dask_autoscaler.pods import ORDINARY, WorkerPod
from dask_autoscaler.ports import DrainedFleet, Removal
from dask_autoscaler.problems import find_problem
from dask_autoscaler.runtime.queue import for_each
from dask_autoscaler.sidecar.deletion_order import (
    LOWEST_COST,
    NO_POD_TIER,
    certain_to_go,
    tier_of,
    why_unsettled,
)
from dask_autoscaler.sidecar.loop import Target, TargetContext, TargetKind


# Only the target's hooks are read. The operator's pods each have a large one, which its caches must not keep.
class _Container(Container, frozen=True):
    lifecycle: Json = {}


class _PodSpec(PodSpec, frozen=True):
    containers: tuple[_Container, ...] = ()


class _PodTemplate(PodTemplate, frozen=True):
    spec: _PodSpec = _PodSpec()


class _DeploymentSpec(DeploymentSpec, frozen=True):
    template: _PodTemplate = _PodTemplate()


class CountedDeployment(Deployment, frozen=True, kw_only=True):
    """A Deployment that also shows which field manager last set `replicas`, and its containers' hooks."""

    metadata: CountedMetadata
    spec: _DeploymentSpec = _DeploymentSpec()


_COUNTED = DEPLOYMENTS.read_as(CountedDeployment)


class DeploymentTarget(Target, DrainedFleet):
    """The ReplicaSet creates and deletes the pods. We choose which it deletes by setting their deletion cost."""

    def __init__(self, context: TargetContext, deployment: CountedDeployment) -> None:
        api, namespaces, labels = context.api, [deployment.namespace], selector_text(deployment.spec.selector)
        self._context, self._deployment = context, deployment
        self._policy = context.settings.sizing_policy()
        self._deployments = Cache(api, _COUNTED, namespaces, fields=f"metadata.name={deployment.name}")
        self._replica_sets = Cache(api, REPLICA_SETS, namespaces, labels=labels)
        self._pods = Cache(api, PODS, namespaces, labels=labels)
        self._hpas = Cache(api, HPAS, namespaces)
        self.caches = (self._deployments, self._replica_sets, self._pods, self._hpas)
        self._observed: Sequence[WorkerPod] = ()
        self._expected_removals: set[str] = set()
        # Once `replicas` has been 0, the API server no longer records who sets it through the scale subresource.
        self._written_count: int | None = None
        self._checked_spec: _PodSpec | None = None
        self._lacks_hook = False

    def conflicting_autoscaler(self) -> str:
        owner = self._deployment.controller
        if owner and owner.kind.startswith("Dask"):
            return f"{owner.kind} {owner.name}"
        return hpa_on(self._hpas, DEPLOYMENTS.kind, self._deployment.name)

    def observe(self, now: float) -> FleetView:
        deployment = self._deployment = self._deployments.get(self._deployment.key) or self._deployment
        if self._written_count != deployment.spec.replicas:
            self._written_count = None
        self._check_hook(deployment.spec.template.spec)
        objects = pods_of(deployment, self._replica_sets, self._pods)
        live, failure = [pod for pod in objects if not pod.deleting], find_problem(deployment, None, now)
        frozen = why_unsettled(deployment, self._replica_sets.under(deployment.uid), live, failure is not None)
        if not frozen:
            self._check_removals(live)
        missing = [
            WorkerPod(f"missing-{index}", deployment.name, now, problem=failure, tier=NO_POD_TIER)
            for index in range(len(live), deployment.spec.replicas)
        ]
        self._observed = [*(self._worker_pod(pod, now) for pod in objects), *missing]
        return FleetView(
            # Pods above the maximum count as a requested scale-down. `replicas` is lowered as each one is drained.
            replicas=min(deployment.spec.replicas, self._policy.maximum),
            count_is_ours=deployment.metadata.count_is_ours or self._written_count is not None,
            pod_spec=deployment.spec.template.spec,
            pods=self._observed,
            frozen=frozen,
            finished=[pod for pod in self._pods if pod.finished],
        )

    async def scale(self, replicas: int) -> bool:
        await self._set_count(self._deployment, replicas)
        return True

    async def add(self, pods: int, size: int = ORDINARY) -> None:
        """Nothing to do: the ReplicaSet creates pods when `replicas` rises."""

    async def record(self, pod: WorkerPod, drain: Drain | None) -> None:
        if pod.object:
            await self._annotate(pod.object, DRAIN_ANNOTATION, drain.annotation() if drain else None)

    async def remove(self, removal: Removal, replicas: int) -> None:
        """Lower the count by the number of drained pods. Setting it to `replicas` could delete undrained ones."""
        deployment, pods = self._deployment, self._observed  # the state that the removal was decided on
        if not (going := certain_to_go(removal.pods, pods)):
            return
        uids = {pod.uid for pod in going}

        async def set_cost(pod: Pod) -> None:
            await self._annotate(pod, DELETION_COST, LOWEST_COST if pod.uid in uids else None)

        # Also clear the cost left on other pods by an abandoned removal, or Kubernetes could delete those instead.
        objects = (pod_object for pod in pods for pod_object in pod.objects if not pod_object.deleting)
        await for_each((pod for pod in objects if _is_cheapest(pod) != (pod.uid in uids)), set_cost)
        if await removal.confirm(going):
            await self._set_count(deployment, deployment.spec.replicas - len(going))
            self._expected_removals |= uids
            for pod in going:
                removal.done(pod)

    async def _set_count(self, deployment: Deployment, replicas: int) -> None:
        # The reply is a Scale, so the cache must read the Deployment again.
        self._deployments.mark_dirty(deployment.key)
        self._written_count = replicas
        change = {"metadata": {"resourceVersion": deployment.metadata.resource_version}, "spec": {"replicas": replicas}}
        path = DEPLOYMENTS.path(*deployment.key, "scale")
        await self._context.api.request("PATCH", path, change, {"fieldManager": SIZING_MANAGER}, retry=False)

    def _worker_pod(self, pod: Pod, now: float) -> WorkerPod:
        drain = eviction_of(pod) if pod.deleting else recorded_drain(pod)
        problem = find_problem(self._deployment, pod, now)
        return WorkerPod(
            pod.uid, self._deployment.name, pod.created, (pod,), drain=drain, problem=problem, tier=tier_of(pod)
        )

    async def _annotate(self, pod: Pod, name: str, value: str | None) -> None:
        await self._pods.patch(pod, {"metadata": {"annotations": {name: value}}})

    def _check_hook(self, spec: _PodSpec) -> None:
        """Warn once if the worker has no preStop hook, and again only if one is added and taken away."""
        if spec == self._checked_spec:
            return
        worker = find_command(spec, "worker").container.name
        lacks_hook = not any(each.name == worker and each.lifecycle.get("preStop") for each in spec.containers)
        if lacks_hook and not self._lacks_hook:
            self._context.notify(events.no_pre_stop_hook(worker))
        self._checked_spec, self._lacks_hook = spec, lacks_hook

    def _check_removals(self, live: Sequence[Pod]) -> None:
        """Warn if Kubernetes ignored the deletion cost, which is only a hint. The surviving pod restarts its worker."""
        if survivors := [pod.name for pod in live if pod.uid in self._expected_removals]:
            self._context.notify(events.wrong_pod_removed(survivors))
        self._expected_removals.clear()


def _is_cheapest(pod: Pod) -> bool:
    return pod.metadata.annotations.get(DELETION_COST) == LOWEST_COST


DEPLOYMENT = TargetKind(
    _COUNTED,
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
