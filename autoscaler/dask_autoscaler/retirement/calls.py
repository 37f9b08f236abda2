"""Keeps track of the calls that a group's drains make to the scheduler, and of their failures."""

import math
from collections.abc import Collection, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from dask_autoscaler.model.calls import Action, Call, Reply
from dask_autoscaler.model.snapshot import Outage, Snapshot, Transport
from dask_autoscaler.model.worker_pod import WorkerPod
from dask_autoscaler.retirement.inputs import DrainInputs
from dask_autoscaler.retirement.progress import Progress
from dask_autoscaler.retirement.steps import Cordon, Delegate, ForceRetire, Retire, Step

RETRY_INTERVAL = 2.0
# After this long with no further failure, the scheduler no longer counts as unable to retire workers.
FAILURE_LIFETIME = 10.0
# After so many error replies to a cordon in a row, drains go on without cordons for a while, as they do without RPC.
CORDON_ATTEMPTS = 3
CORDON_BACKOFF = 60.0

_ACTIONS = {Cordon: Action.CORDON, Retire: Action.RETIRE, ForceRetire: Action.FORCE_RETIRE}


class CallLog(Struct, frozen=True):
    """Each `after_` method returns the log once one more thing has happened."""

    # By pod UID.
    progress: Mapping[str, Progress] = {}
    last_outage: Outage | None = None
    failed_at: float = -math.inf
    last_transport: Transport | None = None
    cordon_errors: int = 0
    cordoning_suspended_until: float = -math.inf

    def outage(self, now: float) -> Outage | None:
        """Set while retirements keep failing, even if the scheduler answers everything else."""
        return self.last_outage if now < self.failed_at + FAILURE_LIFETIME else None

    def after_reply(self, reply: Reply, now: float) -> "CallLog":
        called = (pod for pod in reply.call.pods if pod.uid in self.progress)
        changed = {pod.uid: self.progress[pod.uid].after_reply(pod, reply, now) for pod in called}
        log = replace(self, progress={**self.progress, **changed})
        if reply.call.action is Action.FORCE_RETIRE:  # the pod is removed whatever the reply says
            return log
        if reply.accepted is None:
            before = self.outage(now)
            outage = Outage(before.since if before else now, reply.error) if reply.error else None
            log = replace(log, last_outage=outage, failed_at=now)
            return log._after_cordon_error(now) if reply.cordon_error else log
        log = replace(log, last_outage=None, failed_at=-math.inf)
        if reply.call.action is Action.CORDON:
            return replace(log, cordon_errors=0)
        return replace(log, last_transport=reply.transport)

    def _after_cordon_error(self, now: float) -> "CallLog":
        if self.cordon_errors + 1 < CORDON_ATTEMPTS:
            return replace(self, cordon_errors=self.cordon_errors + 1)
        return replace(self, cordon_errors=0, cordoning_suspended_until=now + CORDON_BACKOFF)

    def after_seeing(self, pods: Sequence[WorkerPod], snapshot: Snapshot, unreported: Collection[str]) -> "CallLog":
        """Forgets the pods that have gone, except those whose departure is still `unreported`."""
        progress = {uid: each for uid, each in self.progress.items() if uid in unreported}
        for pod in pods:
            if pod.uid in self.progress or pod.drain:
                before = self.progress.get(pod.uid, Progress())
                progress[pod.uid] = before.after_seeing(pod, snapshot) if pod.joined else before
        return replace(self, progress=progress)

    def after_calling(self, steps: Sequence[Step], inputs: DrainInputs) -> tuple["CallLog", list[Call]]:
        """Also returns the calls to make for `steps`: none, if a call has only just failed."""
        if inputs.snapshot is None or inputs.now < self.failed_at + RETRY_INTERVAL:
            return self, []
        calls, silent = [], inputs.snapshot.silent_workers
        abandoning = {step.pod.uid for step in steps if isinstance(step, Retire) and step.abandons}
        for kind, action in _ACTIONS.items():
            pods = [step.pod for step in steps if isinstance(step, kind)]
            # A call returns only when all of its workers are done, so each silent pod gets a call of its own.
            batches = [[pod for pod in pods if not pod.silent], *([pod] for pod in pods if pod.silent)]
            for batch in filter(None, batches):
                moves_results = kind is not ForceRetire and any(pod.holds_results or pod.busy for pod in batch)
                recipients = inputs.hand_over.destinations(batch) if moves_results else ()
                abandoned = tuple(address for pod in batch if pod.uid in abandoning for address in pod.addresses)
                calls.append(Call(action, tuple(batch), recipients=recipients, silent=silent, abandoned=abandoned))
        delegated = [step.cause for step in steps if isinstance(step, Delegate)]
        if delegated:
            joined = tuple(pod for pod in inputs.pods if pod.joined)
            calls.append(Call(Action.CHOOSE, joined, len(delegated), silent=silent))
        progress = dict(self.progress)
        for call in calls:
            cause = delegated[0] if call.action is Action.CHOOSE else None
            for pod in call.pods:
                progress[pod.uid] = inputs.progress_of(pod).after_calling(pod, call, inputs.now, cause)
        return replace(self, progress=progress), calls
