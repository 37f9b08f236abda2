"""Whether a quota has room for a job, beside what it has promised to others. Nothing here does I/O."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dask_autoscaler.kube.quotas import Amounts, Quota, summed, taken_by
from dask_autoscaler.model.objects import Json
from dask_autoscaler.model.text import format_bytes
from dask_operator.resources.job import Job


class Needs(NamedTuple):
    """The specs of a job's pods, and how many workers it starts with."""

    runner: Json
    scheduler: Json
    worker: Json
    workers: int

    @classmethod
    def of(cls, job: Job) -> "Needs":
        """An autoscaled job needs one worker sooner or later."""
        cluster, autoscaler = job.spec.cluster.spec, job.spec.autoscaler
        workers = cluster.worker.replicas
        if autoscaler and not autoscaler.recommends_only:
            workers = min(max(workers, autoscaler.minimum, 1), autoscaler.sizing_policy().maximum)
        return cls(job.spec.job.spec, cluster.scheduler.spec, cluster.worker.spec, workers)

    @property
    def least(self) -> "Needs":
        return self._replace(workers=min(self.workers, 1))

    def under(self, quota: Quota) -> Amounts:
        pods = ((self.runner, 1), (self.scheduler, 1), (self.worker, self.workers))
        covered = ((taken_by(pod), number) for pod, number in pods if quota.covers(pod))
        return summed({name: amount * number for name, amount in taken.items()} for taken, number in covered)


class Tenant(NamedTuple):
    """A job that has been let in, and how many of its pods are still to come."""

    needs: Needs
    has_runner: bool
    has_scheduler: bool
    workers: int

    def still_to_come(self, quota: Quota) -> Amounts:
        needs = self.needs
        missing = [*[needs.runner] * (not self.has_runner), *[needs.scheduler] * (not self.has_scheduler)]
        missing += [needs.worker] * max(needs.workers - self.workers, 0)
        return summed(taken_by(pod) for pod in missing if quota.covers(pod))


def shortages(needs: Needs, quotas: Sequence[Quota], tenants: Sequence[Tenant]) -> Iterator[str]:
    """Beside others a job waits for all its workers, or two could each wait for the other's. Alone, one will do."""
    for quota in quotas:
        promised = summed(each.under(quota) for each in (tenant.needs for tenant in tenants))
        # The quota's own count may be a moment behind the pods that we know of, or ahead of them.
        expected = summed([quota.used, *(tenant.still_to_come(quota) for tenant in tenants)])
        for name, amount in (needs if tenants else needs.least).under(quota).items():
            taken = max(promised.get(name, 0), expected.get(name, 0))
            if amount and (hard := quota.hard.get(name)) is not None and amount > hard - taken + 1e-9:
                allows = f"ResourceQuota {quota.name}, which allows {_spell(name, hard)} in all"
                yield f"{_spell(name, amount)} of {name} under {allows}"


def can_never_fit(needs: Needs, quotas: Sequence[Quota]) -> bool:
    amounts = ((amount, quota.hard.get(name)) for quota in quotas for name, amount in needs.least.under(quota).items())
    return any(hard is not None and amount > hard + 1e-9 for amount, hard in amounts)


def _spell(name: str, amount: float) -> str:
    return format_bytes(amount) if name.endswith(("memory", "storage")) else f"{amount:g}"
