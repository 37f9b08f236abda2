"""Writes a cluster's children: its NetworkPolicies, the scheduler's Deployment, Service and trial pod, and a group."""

import math

import msgspec

from dask_autoscaler.kube.cache import Cache
from dask_autoscaler.kube.objects import Condition, Deployment, Json, Key, Object, Pod, Untyped
from dask_autoscaler.kube.resources import T
from dask_autoscaler.kube.workloads import SPEC_HASH
from dask_autoscaler.problems import GATED, UNSCHEDULABLE, find_pod_problem
from dask_autoscaler.runtime.queue import DONE, Result
from dask_operator.controllers.cluster.network import ISOLATED, Network, NetworkPlan, plan_network, plan_selectors
from dask_operator.controllers.shared.base import Context
from dask_operator.controllers.shared.children import (
    create_child,
    is_orphan,
    owned_child,
    sync_deployment,
    sync_metadata,
)
from dask_operator.controllers.shared.conditions import NotAccepted, condition, ignored_edits, writing_child
from dask_operator.controllers.shared.monitors import SchedulerMonitors
from dask_operator.controllers.shared.scheduler_update import awaits_scheduler, old_address
from dask_operator.manifests import scheduler, workers
from dask_operator.manifests.guards import ALL_PODS, POLICIES
from dask_operator.manifests.metadata import adoption_stamp, annotations_with, digest, has_ignored_edits, identity
from dask_operator.manifests.scheduler import scheduler_hash, trial_key, trial_pod
from dask_operator.resources.cluster import Cluster
from dask_operator.resources.common import read_pod_spec
from dask_operator.resources.job import Job
from dask_operator.resources.network import IngressRule, Peer, Selector
from dask_operator.resources.workergroup import WorkerGroup

# Marks the scheduler's Deployment and Service of a cluster that is closed unless its spec says otherwise. It is written
# in the request that creates them, so no crash can make a new cluster look like one that was already running.
_CLOSED_BY_DEFAULT = "autoscaler.dask.org/closed-by-default"


class ClusterChildren:
    """Lasts for one reconcile. The properties read the caches, so they include that reconcile's writes."""

    def __init__(self, context: Context, cluster: Cluster) -> None:
        self._context, self._api, self._cluster = context, context.api, cluster
        self._workloads, self._services, self._groups = context.workloads, context.services, context.groups

    @property
    def deployment(self) -> Deployment | None:
        return self._workloads.scheduler_deployment(self._cluster)

    @property
    def service(self) -> Untyped | None:
        return owned_child(self._services, scheduler.scheduler_key(self._cluster.key), self._cluster)

    @property
    def group(self) -> WorkerGroup | None:
        """A group that names this cluster counts even before the worker-group controller has set its owner."""
        group = self._groups.get(workers.default_group_key(self._cluster.key))
        if group and group.spec.cluster == self._cluster.name:
            return group if group.controller is None or group.is_controlled_by(self._cluster) else None
        return None

    @property
    def pod(self) -> Pod | None:
        return self._workloads.scheduler_pod(self._cluster)

    @property
    def job(self) -> Job | None:
        """The job that the cluster belongs to."""
        job = self._context.jobs.get(self._cluster.key)
        return job if job and self._cluster.is_controlled_by(job) else None

    def ignored_edits(self) -> Condition | None:
        """`UpToDate=False` if a child was adopted from dask-kubernetes and does not match the spec."""
        cluster = self._cluster
        for what, child, spec_hash in (
            ("the scheduler pod", self.deployment, scheduler.scheduler_hash(cluster)),
            ("the scheduler's Service", self.service, scheduler.service_hash(cluster)),
            ("the default group", self.group, digest(cluster.spec.worker.spec)),
        ):
            if has_ignored_edits(child, spec_hash):
                return ignored_edits(what)
        return None

    async def sync_policies(self) -> tuple[Condition, Result]:
        """Call this before `sync`, so that no pod starts before it is closed. Returns `NetworkIsolated`."""
        return await self._write_policies(plan_network(self._network()))

    async def sync_policy_selectors(self, last: Condition) -> tuple[Condition, Result]:
        """Stands in for `sync_policies` while the spec is invalid."""
        found = {suffix: self._context.policies.ours(self._cluster.key, suffix) for suffix in POLICIES.suffixes}
        written = {suffix: policy for suffix, policy in found.items() if policy}
        return await self._write_policies(plan_selectors(self._network(), written, last))

    def _network(self) -> Network:
        context, cluster, services = self._context, self._cluster, self._context.all_services
        own_service = filter(None, [services.get(scheduler.scheduler_key(cluster.key))])
        return Network(
            cluster,
            self._is_closed_by_default(),
            self.job,
            self._groups.under(cluster.key),
            self._workloads.pods.under(cluster.key),
            [*own_service, *services.under(cluster.key), *services.under(Key(cluster.namespace, ""))],
            context.policies.of_others(cluster.namespace),
            _site_rules(context),
            policy.created if (policy := context.policies.ours(cluster.key, ALL_PODS)) else math.inf,
        )

    async def _write_policies(self, plan: NetworkPlan) -> tuple[Condition, Result]:
        cluster, policies = self._cluster, self._context.policies
        refusals = [await policies.sync(cluster, suffix, plan.policies.get(suffix)) for suffix in POLICIES.suffixes]
        if refusal := next(filter(None, refusals), None):
            return condition(ISOLATED, False, "PolicyNotWritten", refusal.message), Result(refusal.retry_at)
        return plan.condition, DONE

    def _is_closed_by_default(self) -> bool:
        """True for a new cluster, and for one that has been closed before. Orphans count, as they will be adopted."""
        cluster, key = self._cluster, scheduler.scheduler_key(self._cluster.key)
        found: list[Object | None] = [self._workloads.deployments.get(key), self._services.get(key)]
        labels = identity(cluster.name, "scheduler")
        own = [child for child in found if child and (child.is_controlled_by(cluster) or is_orphan(child, labels))]
        is_marked = any(_CLOSED_BY_DEFAULT in child.metadata.annotations for child in own)
        return is_marked or not own or self._context.policies.ours(cluster.key, ALL_PODS) is not None

    def _marked(self, manifest: Json) -> Json:
        if self._is_closed_by_default():
            manifest["metadata"]["annotations"][_CLOSED_BY_DEFAULT] = "true"
        return manifest

    async def _mark(self, cache: Cache[T], child: T | None) -> None:
        """For a cluster that was closed later. It then stays closed if a manifest without the field replaces it."""
        if child and _CLOSED_BY_DEFAULT not in child.metadata.annotations and self._is_closed_by_default():
            await cache.patch(child, {"metadata": {"annotations": {_CLOSED_BY_DEFAULT: "true"}}})

    async def sync(self, scheduler_replicas: int) -> None:
        with writing_child("spec.scheduler"):
            await self._sync_deployment(scheduler_replicas)
            await self._mark(self._workloads.deployments, self.deployment)
        with writing_child("spec.scheduler.service"):
            await self._sync_service()
            await self._mark(self._services, self.service)
        with writing_child("spec.worker"):
            await self._sync_group()

    async def replace_scheduler(self, deployment: Deployment) -> None:
        wanted = scheduler.scheduler_deployment(self._cluster)["spec"]
        # A selector is immutable, and one from dask-kubernetes includes user labels that the spec may have dropped.
        wanted["template"]["metadata"]["labels"] |= deployment.spec.selector.match_labels
        fields = {"/spec/template": wanted["template"], "/spec/strategy": wanted["strategy"]}
        stamp = annotations_with(deployment, {SPEC_HASH: scheduler.scheduler_hash(self._cluster)})
        with writing_child("spec.scheduler"):
            await self._workloads.deployments.replace(deployment, fields | stamp)
        await self.sync(deployment.spec.replicas)

    async def _sync_deployment(self, replicas: int) -> None:
        cluster, deployment, cache = self._cluster, self.deployment, self._workloads.deployments
        if deployment is None:
            manifest = self._marked(scheduler.scheduler_deployment(cluster))
            manifest["spec"]["replicas"] = replicas
            await create_child(self._api, cache, manifest, cluster)
        else:
            spec_hash = scheduler.scheduler_hash(cluster)
            await sync_deployment(self._api, cache, deployment, spec_hash, cluster.spec.scheduler.spec, replicas)
            await sync_metadata(cache, deployment, scheduler.scheduler_metadata(cluster))

    async def _sync_service(self) -> None:
        cluster, service = self._cluster, self.service
        if service is None:
            await create_child(self._api, self._services, self._marked(scheduler.scheduler_service(cluster)), cluster)
            return
        spec_hash, stamped = scheduler.service_hash(cluster), service.metadata.annotations.get(SPEC_HASH)
        if stamped is None:
            await self._services.patch(service, adoption_stamp(spec_hash, cluster.spec.scheduler.service, service.spec))
        elif stamped != spec_hash and not old_address(cluster, self.deployment, service):
            spec = scheduler.with_live_allocations(scheduler.scheduler_service(cluster)["spec"], service.spec)
            await self._services.replace(service, {"/spec": spec} | annotations_with(service, {SPEC_HASH: spec_hash}))
        await sync_metadata(self._services, service, scheduler.service_metadata(cluster))

    async def _sync_group(self) -> None:
        cluster, group = self._cluster, self.group
        if group is None:
            await create_child(self._api, self._groups, workers.default_group(cluster), cluster)
        elif not group.deleting:
            # While the scheduler is outdated the group keeps its old image, so that new workers match the scheduler.
            wanted = read_pod_spec("spec.worker.spec", cluster.spec.worker.spec)
            # Parsed lazily, because someone may have made the group's own spec invalid.
            have = (read_pod_spec("spec.worker.spec", spec) for spec in [group.spec.worker.spec])
            withhold_pod_spec = awaits_scheduler(cluster, self.deployment, wanted, have)
            if change := workers.default_group_change(cluster, group, withhold_pod_spec):
                group = await self._groups.replace(group, change)
            await sync_metadata(self._groups, group, workers.default_group_metadata(cluster))


def _site_rules(context: Context) -> list[IngressRule]:
    """An operator outside Kubernetes needs no rule: no policy applies to port-forwards, or to a pod's own node."""
    options, credentials = context.options, context.api.credentials
    # Both selectors are in one peer, because a pod of another namespace can be given any labels.
    operator = Peer(
        Selector({"kubernetes.io/metadata.name": credentials.namespace}), Selector(options.own_labels or {})
    )
    own_rules = [IngressRule((operator,))] if credentials.in_pod or options.own_labels else []
    return own_rules + msgspec.convert(options.cluster_ingress, list[IngressRule])


# What we last wrote to `spec.scale`. Any other value there came from the user.
MIRRORED = "autoscaler.dask.org/scale"


async def sync_scale(context: Context, cluster: Cluster, group: WorkerGroup) -> Cluster:
    """Forwards `kubectl scale daskcluster` to the default group.

    Scaling to the count that is already stored changes nothing and causes no watch event, so the cluster's stored count
    must follow the group's. It is kept in `spec.scale`, because `spec.worker.replicas` belongs to the user's manifest.
    """
    asked, replicas = cluster.spec.scale, group.spec.worker.replicas
    spec: Json = {"scale": replicas}
    if asked is not None and str(asked) != cluster.metadata.annotations.get(MIRRORED):
        # Write the group first. If the operator stops between the two writes, the request is then seen again.
        spec = {"scale": asked, "worker": {"replicas": asked}}
        await context.groups.patch(group, {"spec": {"worker": spec["worker"]}})
    elif asked == replicas:
        return cluster
    change = {"metadata": {"annotations": {MIRRORED: str(spec["scale"])}}, "spec": spec}
    return await context.clusters.patch(cluster, change, if_unchanged=True)


# A ready trial pod that the operator cannot reach passes after this long: we may only lack a route or a certificate.
UNREACHABLE_FOR = 30.0

UPDATE_PENDING, UPDATE_FAILED = "SchedulerUpdatePending", "SchedulerUpdateFailed"
_STARTING = condition("UpToDate", False, UPDATE_PENDING, "a trial pod is checking that the new scheduler starts")


class SchedulerTrials:
    """Checks that a changed scheduler spec can start, before the working scheduler is replaced with it.

    A trial is a bare pod with the new spec. The Service does not select it, so no worker or client connects.
    """

    def __init__(self, context: Context, monitors: SchedulerMonitors) -> None:
        self._context, self._pods, self._monitors = context, context.workloads.pods, monitors

    def pod_of(self, cluster: Cluster) -> Pod | None:
        return owned_child(self._pods, trial_key(cluster.key), cluster)

    async def run(self, cluster: Cluster, *, optional: bool = False) -> Condition | None:
        """Start or check the trial. Returns `UpToDate=False` until it has passed.

        An `optional` trial also passes if no quota or no node is free for its pod.
        """
        pod = self.pod_of(cluster)
        if pod is None:
            try:
                with writing_child("spec.scheduler"):
                    await create_child(self._context.api, self._pods, trial_pod(cluster), cluster)
            except NotAccepted as refusal:
                if refusal.reason != "QuotaExceeded":
                    raise
                return None if optional else _does_not_fit(str(refusal))
            return _STARTING
        if not _is_current(pod, cluster):
            return _STARTING
        now = self._context.clock()
        view = self._monitors.connect(cluster, pod, trial=True).view
        if problem := find_pod_problem(pod, now):
            if optional and problem.reason in (GATED, UNSCHEDULABLE):
                return None
            if problem.reason == GATED:
                return condition("UpToDate", False, UPDATE_PENDING, f"the trial {problem.message}")
            if problem.reason == UNSCHEDULABLE:
                return _does_not_fit(problem.message)
            return _does_not_start(f"{problem.reason}: {problem.message}")
        if pod.finished or any(status.restart_count for status in pod.status.container_statuses):
            return _does_not_start(f"pod {pod.name} has stopped: see its log")
        unreachable = view.outage and not view.outage.down and now >= view.outage.since + UNREACHABLE_FOR
        return None if pod.ready and (view.snapshot or unreachable) else _STARTING

    async def end(self, cluster: Cluster, *, unless_current: bool = False) -> None:
        """Delete the trial pod. With `unless_current`, keep one that has the cluster's current spec."""
        pod = self.pod_of(cluster)
        if pod and unless_current and _is_current(pod, cluster):
            return
        self._monitors.disconnect(cluster.key, trial=True)
        if pod and not pod.deleting:
            await self._pods.delete(pod)


def _is_current(pod: Pod, cluster: Cluster) -> bool:
    return not pod.deleting and pod.metadata.annotations.get(SPEC_HASH) == scheduler_hash(cluster)


def _does_not_start(why: str) -> Condition:
    message = f"the new scheduler does not start, so the old one stays; correct or revert the spec: {why}"
    return condition("UpToDate", False, UPDATE_FAILED, message)


def _does_not_fit(why: str) -> Condition:
    fix = "free some quota or a node, correct the spec, or set spec.scheduler.updatePolicy: Immediate to skip the trial"
    message = f"the new scheduler's trial pod does not fit beside the old scheduler; {fix}: {why}"
    return condition("UpToDate", False, UPDATE_FAILED, message)
