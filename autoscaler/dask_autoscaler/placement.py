"""Maps each Dask worker to its pod, by IP address and by name. A worker whose pod is uncertain is left unmapped."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from dask_autoscaler.dask_command import find_command
from dask_autoscaler.kube.objects import Pod
from dask_autoscaler.scheduler.snapshot import Worker

# A worker can join the scheduler this long before its pod's status shows that the pod is running.
POD_STATUS_LAG = 10.0


@dataclass(frozen=True)
class Placement:
    """Workers by the UID of their pod."""

    by_pod: Mapping[str, Sequence[Worker]]
    # Workers that map to no known pod.
    unmapped: Sequence[Worker]

    def workers_in(self, *pods: Pod) -> tuple[Worker, ...]:
        return tuple(worker for pod in pods for worker in self.by_pod.get(pod.uid, ()))

    def may_have_worker_in(self, pod: Pod) -> bool:
        """Whether an unmapped worker could be running in this pod. If so, the pod must not be taken for empty."""
        if not self.unmapped or pod.uid in self.by_pod:
            return False
        if not pod.running and all(worker.age >= POD_STATUS_LAG for worker in self.unmapped):
            return False
        name = _name_of(pod)
        return name is None or name in self._unmapped_names

    @cached_property
    def _unmapped_names(self) -> set[str]:
        return {name for worker in self.unmapped for name in _given_names(worker)}


def place_workers(
    workers: Iterable[Worker], pods: Iterable[Pod], foreign: Mapping[str, Pod] | None = None
) -> Placement:
    """Map workers to `pods`. `foreign` has other groups' pods by IP address; their workers are left out."""
    index, foreign = _PodIndex([pod for pod in pods if not pod.finished]), foreign or {}
    by_pod: dict[str, list[Worker]] = defaultdict(list)
    unmapped: list[Worker] = []
    for worker in workers:
        other = foreign.get(worker.host)
        pod = index.find(worker, other)
        if pod is None or pod is not other:
            (by_pod[pod.uid] if pod else unmapped).append(worker)
    return Placement(dict(by_pod), unmapped)


class _PodIndex:
    def __init__(self, pods: Sequence[Pod]) -> None:
        self._pods = pods
        self._by_ip: dict[str, list[Pod]] = defaultdict(list)
        for pod in pods:
            for ip in pod.own_ips:
                self._by_ip[ip].append(pod)

    def find(self, worker: Worker, foreign: Pod | None) -> Pod | None:
        at_address = [*self._by_ip.get(worker.host, ()), *filter(None, [foreign])]
        if len(at_address) == 1 and (foreign or not at_address[0].deleting):
            return at_address[0]
        # A pod that is stuck in Terminating, or on a lost node, still shows an address that may have been reused.
        if candidates := [pod for pod in at_address if _may_be_named(pod, worker)]:
            return max(candidates, key=lambda pod: (_name_of(pod) is not None, not pod.deleting, pod.created))
        named = [pod for name in _given_names(worker) for pod in self._by_name.get(name, ())]
        if at_address:
            named = [pod for pod in named if not pod.own_ips]  # pods whose status has no address yet
        if len(named) > 1:
            named = [pod for pod in named if worker.host in pod.ips] or named
        if len(named) > 1 and len({pod.controller for pod in named}) == 1:
            if worker.age < POD_STATUS_LAG and not all(pod.ips for pod in named):
                return None  # the worker may be in a replacement pod whose status has no address yet
            # A replacement pod's worker has the same name as the terminating pod's. The scheduler refuses a name that
            # is in use, so the worker that has joined is the terminating pod's.
            named = [pod for pod in named if pod.deleting]
        return named[0] if len(named) == 1 else None

    @cached_property
    def _by_name(self) -> dict[str, list[Pod]]:
        by_name = defaultdict(list)
        for pod in self._pods:
            command = find_command(pod.spec, "worker", pod.name)
            for name in {command.env.get("DASK_WORKER_NAME"), command.flags.get("--name")}:
                if name:
                    by_name[name].append(pod)
        return by_name


def _name_of(pod: Pod) -> str | None:
    """The pod's `--name`, or None if it has none or a shell computes it."""
    name = find_command(pod.spec, "worker", pod.name).flags.get("--name", "$")
    return None if re.search("[$`]", name) else name


def _may_be_named(pod: Pod, worker: Worker) -> bool:
    name = _name_of(pod)
    return name is None or name in _given_names(worker)


def _given_names(worker: Worker) -> set[str]:
    """The values of `--name` that could give this worker's name: `--nworkers 2 --name X` makes X-0 and X-1."""
    return {worker.name, re.sub(r"-[0-9]{1,4}$", "", worker.name)}
