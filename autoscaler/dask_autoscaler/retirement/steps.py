"""What can be done next to one pod."""

from msgspec import Struct

from dask_autoscaler.model.cause import Cause
from dask_autoscaler.model.departure import Outcome
from dask_autoscaler.model.drain import Drain
from dask_autoscaler.model.problems import Problem
from dask_autoscaler.model.snapshot import Transport
from dask_autoscaler.model.worker_pod import WorkerPod


class Step(Struct, frozen=True):
    pod: WorkerPod


class Wait(Step, frozen=True):
    """Do nothing yet, and say why."""

    blocker: Problem

    @property
    def ends_by_itself(self) -> bool:
        return self.blocker.reason in ("RunningTasks", "MovingResults")


class RecordDrain(Step, frozen=True):
    """Store a drain, which begins it or changes its terms."""

    drain: Drain


class Cancel(Step, frozen=True):
    """Erase the drain, so that the pod stays."""

    blocker: Problem | None = None


class Cordon(Step, frozen=True):
    """Have the scheduler copy the pod's results elsewhere and give it no new task."""


class Retire(Step, frozen=True):
    """Have the scheduler move the pod's results and close its workers."""

    # The pod must go, so results that cannot be copied are left behind.
    abandons: bool = False


class ForceRetire(Step, frozen=True):
    """Have the scheduler drop the pod's workers, whatever they run and hold."""


class Delegate(Step, frozen=True):
    """Have the scheduler retire one worker of its own choice, which is most likely this pod's."""

    cause: Cause


class Remove(Step, frozen=True):
    """Delete the pod, unless a fresh snapshot shows that a worker has joined from it meanwhile."""

    cause: Cause
    # None at the end of a drain, whose outcome follows from what became of the pod's workers.
    outcome: Outcome | None = None
    transport: Transport | None = None
