"""A namespace that several simulated clusters can share, with its ResourceQuota."""

import math
from collections import Counter
from collections.abc import Callable
from functools import partial
from random import Random

import msgspec

from dask_autoscaler.kube.workloads import count_charged
from dask_autoscaler.pods import ORDINARY
from dask_autoscaler.quota.costs import Quota
from dask_autoscaler.quota.division import QuotaDivision, SetName
from dask_autoscaler.simulation.kubernetes import SimDeployment, SimKubernetes, SimPodSpec
from dask_autoscaler.simulation.loop import Timeline
from dask_autoscaler.simulation.world import START
from harness.simulation import statuses

QUOTA = "team"
# The operator has refused Deployments retried this long after a change to a quota.
RETRY_DELAY = 2.0
# The quota controller's delay in taking a pod that has gone off `used`, and the delay of the operator's watch.
RELEASE_LAG, _WATCH_LAG = 1.0, 0.2
# The operator reads the quota and the pods this long after a change to either.
_READ_DELAY = 0.5


def quota_cost(spec: SimPodSpec, size: int = ORDINARY) -> dict[str, float]:
    return {"pods": 1, "requests.cpu": spec.threads, "requests.memory": size or spec.memory}


class Namespace:
    """As in Kubernetes, a pod is charged when it is created, and until some time after it has gone."""

    def __init__(self, seed: int = 0) -> None:
        self.timeline = Timeline(START)
        self.hard: dict[str, float] = {}
        # The Deployments whose pod was refused, each with what creates that pod.
        self.refused: dict[SimDeployment, Callable[[], None]] = {}
        self.clusters: list[SimKubernetes] = []
        # The operator's. Each listener is called with the groups whose share has changed.
        self.division = QuotaDivision()
        self.on_new_shares: list[Callable[[set[str]], None]] = []
        # The quota as the operator's watch has it, and when the operator will next read that.
        self._shown: list[Quota] = []
        self._read_at = math.inf
        self._used, self._chance = Counter[str](), Random(seed)

    def set_quota(self, hard: dict[str, float]) -> None:
        self.hard = hard
        self._announce()

    def restart_operator(self) -> None:
        self.division = QuotaDivision()
        self._read()

    def create_pod(self, deployment: SimDeployment, create: Callable[[], None]) -> None:
        """Calls `create` as soon as the quota allows, unless the Deployment is deleted first."""
        cost = quota_cost(deployment.fleet.spec, deployment.size)
        is_refused = any(self._used[name] + cost[name] > most for name, most in self.hard.items())
        deployment.shown = statuses.refused(deployment.shown, is_refused)
        if is_refused:
            self.refused[deployment] = create
            return
        self.refused.pop(deployment, None)
        self._charge(cost, 1)
        create()
        deployment.fleet.on_change()

    def release(self, deployment: SimDeployment) -> None:
        self.timeline.after(RELEASE_LAG, partial(self._charge, quota_cost(deployment.fleet.spec, deployment.size), -1))
        if self.hard:
            self._read_within(_READ_DELAY)

    def _charge(self, cost: dict[str, float], sign: int) -> None:
        self._used.update({name: sign * int(amount) for name, amount in cost.items()})
        if self.hard:
            self._announce()

    def _announce(self) -> None:
        hard, used = ({name: str(amounts[name]) for name in self.hard} for amounts in (self.hard, self._used))
        quota = msgspec.convert({"metadata": {"name": QUOTA}, "status": {"hard": hard, "used": used}}, Quota)
        self.timeline.after(_WATCH_LAG, partial(self._show, quota))
        self.timeline.after(RETRY_DELAY, self._retry)

    def _show(self, quota: Quota) -> None:
        self._shown = [quota]
        self._read_within(_READ_DELAY)

    def _read_within(self, seconds: float) -> None:
        if (due := self.timeline.now + seconds) < self._read_at:
            self._read_at = due
            self.timeline.after(seconds, self._read_if_due)

    def _read_if_due(self) -> None:
        if self.timeline.now >= self._read_at:
            self._read()

    def _read(self) -> None:
        self._read_at, now, charged = math.inf, self.timeline.now, Counter[SetName]()
        for workloads in (cluster.workloads for cluster in self.clusters):
            charged += count_charged(workloads.pods, workloads, now)
        self.division.observe(self._shown, charged, now)
        affected = self.division.take_affected()
        for listener in self.on_new_shares:
            listener(affected)
        self._read_within(max(self.division.review_at - now, 0.01))

    def _retry(self) -> None:
        """ReplicaSets sync side by side, so any refused Deployment may be first to a pod that now fits."""
        for deployment, create in self._chance.sample(list(self.refused.items()), len(self.refused)):
            self.create_pod(deployment, create)
