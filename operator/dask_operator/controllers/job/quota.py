"""Whether a job's pods fit in the ResourceQuotas, beside the jobs that were admitted before."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec

from dask_autoscaler.model.objects import PodSpec
from dask_autoscaler.model.pod_resources import Amounts, summed
from dask_autoscaler.model.text import format_bytes
from dask_autoscaler.quota.costs import Quota, taken_by
from dask_operator.resources.job import Job

# Amounts are floats, so an exact fit can be off by a rounding error.
_TOLERANCE = 1e-9


class JobPods(NamedTuple):
    """The specs of a job's pods, and how many workers it starts with."""

    runner: PodSpec
    scheduler: PodSpec
    worker: PodSpec
    workers: int

    @classmethod
    def of(cls, job: Job) -> "JobPods":
        """An autoscaled job counts as having at least one worker, because it will need one."""
        cluster, autoscaler = job.spec.cluster.spec, job.spec.autoscaler
        workers = cluster.worker.replicas
        if autoscaler and not autoscaler.recommends_only:
            workers = min(max(workers, autoscaler.minimum, 1), autoscaler.sizing_policy().maximum)
        written = (job.spec.job.spec, cluster.scheduler.spec, cluster.worker.spec)
        runner, scheduler, worker = (msgspec.convert(spec, PodSpec) for spec in written)
        return cls(runner, scheduler, worker, workers)

    def with_one_worker(self) -> "JobPods":
        return self._replace(workers=min(self.workers, 1))

    def usage_of(self, quota: Quota) -> Amounts:
        return _usage_of(quota, (self.runner, 1), (self.scheduler, 1), (self.worker, self.workers))


class AdmittedJob(NamedTuple):
    """An admitted job's pods, and which of them exist so far."""

    pods: JobPods
    has_runner: bool
    has_scheduler: bool
    workers: int

    def outstanding(self, quota: Quota) -> Amounts:
        """What the pods that do not exist yet will use of the quota."""
        runner, scheduler, worker, workers = self.pods
        missing = (runner, not self.has_runner), (scheduler, not self.has_scheduler), (worker, workers - self.workers)
        return _usage_of(quota, *missing)


def shortages(pods: JobPods, quotas: Sequence[Quota], admitted: Sequence[AdmittedJob]) -> Iterator[str]:
    """Describes each amount that the job needs and a quota cannot give now."""
    # Beside other jobs it needs all its workers, or two jobs could each wait for quota that the other holds.
    needed = pods if admitted else pods.with_one_worker()
    for quota in quotas:
        reserved = summed(job.pods.usage_of(quota) for job in admitted)
        # The quota's status may be behind or ahead of our cache of pods, so the larger figure counts.
        expected = summed([quota.used, *(job.outstanding(quota) for job in admitted)])
        for name, amount in needed.usage_of(quota).items():
            taken = max(reserved.get(name, 0), expected.get(name, 0))
            if amount and (hard := quota.hard.get(name)) is not None and amount > hard - taken + _TOLERANCE:
                allows = f"ResourceQuota {quota.name}, which allows {_format_amount(name, hard)} in all"
                yield f"{_format_amount(name, amount)} of {name} under {allows}"


def can_never_fit(pods: JobPods, quotas: Sequence[Quota]) -> bool:
    return any(
        name in quota.hard and amount > quota.hard[name] + _TOLERANCE
        for quota in quotas
        for name, amount in pods.with_one_worker().usage_of(quota).items()
    )


def _usage_of(quota: Quota, *pods: tuple[PodSpec, int]) -> Amounts:
    """`pods` are pairs of a pod spec and a number of such pods."""
    covered = ((taken_by(pod), number) for pod, number in pods if number > 0 and quota.covers(pod))
    return summed({name: amount * number for name, amount in taken.items()} for taken, number in covered)


def _format_amount(name: str, amount: float) -> str:
    return format_bytes(amount) if name.endswith(("memory", "storage")) else f"{amount:g}"
