"""Follows each of the scheduler's deaths until it has been put down to a pod and a cause, and reported once."""

import math
from collections.abc import Mapping, Sequence

from msgspec import Struct

from dask_autoscaler.memory.deaths import STATUS_WAIT, Diagnosis, diagnose, find_pod
from dask_autoscaler.model.fleet import FleetView
from dask_autoscaler.model.snapshot import Snapshot
from dask_autoscaler.model.worker_pod import WorkerPod


class Inquests(Struct, frozen=True):
    """Both mappings are by worker address, and cover only the workers and deaths in the latest snapshot."""

    pods: Mapping[str, WorkerPod] = {}
    diagnoses: Mapping[str, Diagnosis] = {}
    # Deaths before the first snapshot may have been reported by an earlier process.
    since: float = math.inf
    review_at: float = math.inf

    def after_seeing(
        self, snapshot: Snapshot, pods: Sequence[WorkerPod], fleet: FleetView, now: float
    ) -> tuple["Inquests", list[Diagnosis]]:
        """Also returns the deaths that are to be reported now."""
        since, review_at = min(self.since, snapshot.taken_at), math.inf
        known, diagnoses = {address: self._pod_of(address, pod) for pod in pods for address in pod.addresses}, {}
        # With a fixed port, one worker after another has the same address. Only the latest death there counts.
        deaths = {death.address: death for death in snapshot.deaths}
        settled = {
            address: diagnosis
            for address, diagnosis in self.diagnoses.items()
            if address in deaths and deaths[address].time == diagnosis.death.time
        }
        for death in deaths.values():
            if (pod := find_pod(death, self.pods, fleet)) is None:
                continue
            known[death.address] = pod
            if diagnosis := settled.get(death.address) or diagnose(death, pod, fleet, now):
                diagnoses[death.address] = diagnosis
            else:
                review_at = min(review_at, death.time + STATUS_WAIT)
        new = [each for address, each in diagnoses.items() if address not in settled]
        return Inquests(known, diagnoses, since, review_at), [each for each in new if each.death.time >= since]

    def _pod_of(self, address: str, now_in: WorkerPod) -> WorkerPod:
        """Until a snapshot shows that it has died, the worker of a pod that vanished is put down to the replacement."""
        before = self.pods.get(address, now_in)
        return now_in if before.name == now_in.name else before
