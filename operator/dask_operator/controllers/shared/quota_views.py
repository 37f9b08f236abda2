"""What each autoscaled group is told of the ResourceQuotas in its namespace."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from dask_autoscaler.kube.cache import Cache, controller_of
from dask_autoscaler.kube.quotas import Quota, is_charged, read_refusal, taken_by
from dask_autoscaler.model.clock import Clock
from dask_autoscaler.model.objects import Key, Pod, PodSpec
from dask_autoscaler.model.pod_resources import Amounts
from dask_autoscaler.model.problems import find_problem
from dask_autoscaler.sizing.quotas import QuotaAmounts, QuotaShare, QuotaUser, QuotaView
from dask_operator.controllers.shared.children import Workloads
from dask_operator.manifests.metadata import GROUP_LABEL, SPEC_HASH
from dask_operator.manifests.workers import raised_memory
from dask_operator.resources.workergroup import WorkerGroup


class Division(NamedTuple):
    """How a namespace's quotas are divided, while they cannot give every group what it wants. By group name.

    `free` and the users' pods were read together, so they add up to the right total even after pods have come or gone.
    """

    free: QuotaAmounts
    users: Mapping[str, QuotaUser]
    shares: Mapping[str, QuotaShare]
    # The groups that should leave the next pod to another, which does not have its share yet.
    yielding: frozenset[str]


class _PodCost(NamedTuple):
    """What a pod with this spec hash uses. Admission adds to what the spec says: LimitRange defaults, for one."""

    spec_hash: str
    spec: PodSpec
    taken: Amounts
    # The quotas that have refused such a pod, and so cover it even if their scopes do not match `spec`.
    refused_by: frozenset[str] = frozenset()


class QuotaViews:
    """Remembers what each group's pods cost, since the pods and refusals that showed it may all be deleted.

    Only ordinary pods are shared out. A larger pod is in a quota's `used` at its own size, as a scheduler is.
    """

    def __init__(self, quotas: Cache[Quota], workloads: Workloads, clock: Clock) -> None:
        self._quotas, self._workloads, self._clock = quotas, workloads, clock
        self._costs: dict[Key, _PodCost] = {}
        # By namespace. Only `QuotaSharing` writes to this.
        self.divisions: dict[str, Division] = {}
        # Each is called with a group whose cost has changed.
        self.listeners: list[Callable[[WorkerGroup], None]] = []

    def learn_cost(self, group: WorkerGroup, spec: PodSpec, spec_hash: str) -> None:
        """Go by the newest up-to-date ordinary pod. If there is none, go by the spec and by what the refusals say."""
        cost = before = self._costs.get(group.key)
        if cost is None or cost.spec_hash != spec_hash:
            cost = _PodCost(spec_hash, spec, taken_by(spec))
        deployments = (each for each in self._workloads.deployments.under(group.uid) if not raised_memory(each))
        current = [each for each in deployments if each.metadata.annotations.get(SPEC_HASH) == spec_hash]
        if pods := [pod for each in current for pod in self._workloads.pods_of(each)]:
            newest = max(pods, key=lambda pod: pod.created)
            cost = _PodCost(spec_hash, newest.spec, taken_by(newest.spec))
        else:
            problems = filter(None, (find_problem(each, None, self._clock()) for each in current))
            for quota, requested in filter(None, (read_refusal(each.message) for each in problems)):
                cost = cost._replace(taken=cost.taken | requested, refused_by=cost.refused_by | {quota})
        self._costs[group.key] = cost
        for listener in self.listeners if cost != before else ():
            listener(group)

    def knows_cost(self, group: Key) -> bool:
        return group in self._costs

    def forget(self, group: Key) -> None:
        self._costs.pop(group, None)

    def view(self, group: WorkerGroup) -> QuotaView | None:
        """None if no quota covers the group. It shows the other groups only while there is too little for all."""
        division = self.divisions.get(group.namespace)
        if division and (own := division.users.get(group.name)):
            others = [user for user in division.users.values() if user is not own and _takes_part(user)]
            return QuotaView(division.free, own, others)
        free = self.free(group.namespace)
        own = self.user(group, free)
        return QuotaView(free, own) if own else None

    def free(self, namespace: str) -> QuotaAmounts:
        free: dict[tuple[str, str], float] = {}
        for quota in self._quotas.under(namespace):
            used = quota.used
            free |= {(quota.name, name): hard - used[name] for name, hard in quota.hard.items() if name in used}
        return free

    def user(self, group: WorkerGroup, free: QuotaAmounts) -> QuotaUser | None:
        """None if the group's pods use nothing that `free` lists."""
        if (pod := self._costs.get(group.key)) is None:
            return None
        quotas, now = self._quotas.under(group.namespace), self._clock()
        covering = pod.refused_by | {quota.name for quota in quotas if quota.covers(pod.spec)}
        cost = {(quota, name): pod.taken[name] for quota, name in free if quota in covering and pod.taken.get(name)}
        # By label, since a terminating pod is charged even after its Deployment has gone.
        of_cluster = self._workloads.pods.under(group.cluster_key)
        own = (each for each in of_cluster if each.metadata.labels.get(GROUP_LABEL) == group.name)
        charged = sum(is_charged(each, now) and not self._is_larger(each) for each in own)
        return QuotaUser(group.name, cost, charged) if cost else None

    def _is_larger(self, pod: Pod) -> bool:
        deployment = controller_of(controller_of(pod, self._workloads.replica_sets), self._workloads.deployments)
        return bool(raised_memory(deployment or pod))


def _takes_part(user: QuotaUser) -> bool:
    return bool(user.charged or user.appetite.pods or user.appetite.wanted)
