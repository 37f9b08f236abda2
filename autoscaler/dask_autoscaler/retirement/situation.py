"""Everything that a decision about retirement may look at."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from dask_autoscaler.model.drain import DrainPolicy
from dask_autoscaler.model.snapshot import Outage, Snapshot
from dask_autoscaler.model.worker_pod import Goal, Member
from dask_autoscaler.retirement.progress import Progress

LIFO_AFTER = 30.0


@dataclass(frozen=True)
class Situation:
    now: float
    members: Sequence[Member]
    goal: Goal
    policy: DrainPolicy = field(default_factory=DrainPolicy)
    # A fresh survey, which `members` were built from.
    survey: Snapshot | None = None
    # With a survey beside it, this says that the scheduler answers but cannot retire.
    outage: Outage | None = None
    can_cordon: bool = True
    progress: Mapping[str, Progress] = field(default_factory=dict)
    ordered_at: float | None = None

    def progress_of(self, member: Member) -> Progress:
        return self.progress.get(member.uid) or Progress()

    @property
    def order_overdue(self) -> bool:
        return self.ordered_at is not None and self.now >= self.ordered_at + self.policy.timeout

    @property
    def unusable(self) -> bool:
        return self.outage is not None and not self.outage.slow

    @property
    def falls_back(self) -> bool:
        outage = self.outage
        return self.policy.lifo and outage is not None and self.unusable and self.now >= outage.since + LIFO_AFTER

    @property
    def silence(self) -> str:
        return f"the scheduler does not answer ({self.outage.cause})" if self.outage else "asking the scheduler"
