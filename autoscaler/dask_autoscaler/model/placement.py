"""Which pod each worker runs in, found by evidence and never by guessing."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from dask_autoscaler.model.command import find_command
from dask_autoscaler.model.objects import Pod
from dask_autoscaler.model.snapshot import Worker

# A worker can join this long before we learn that its pod is running.
POD_STATUS_LAG = 10.0


@dataclass(frozen=True)
class Placement:
    """Workers by the UID of their pod."""

    by_pod: Mapping[str, Sequence[Worker]]
    # Workers that map to no pod that we know of.
    strangers: Sequence[Worker]

    def workers_in(self, *pods: Pod) -> tuple[Worker, ...]:
        return tuple(worker for pod in pods for worker in self.by_pod.get(pod.uid, ()))

    def might_hide_in(self, pod: Pod) -> bool:
        """Whether a stranger could be this pod's worker. Only a known, different `--name` rules that out."""
        if not self.strangers or pod.uid in self.by_pod:
            return False
        if not pod.running and all(worker.age >= POD_STATUS_LAG for worker in self.strangers):
            return False
        name = find_command(pod.spec, "worker", pod.name).flags.get("--name", "$")
        return "$" in name or name in self._stranger_names

    @cached_property
    def _stranger_names(self) -> set[str]:
        return {name for worker in self.strangers for name in _given_names(worker)}


def place_workers(workers: Iterable[Worker], pods: Iterable[Pod], foreign_ips: Collection[str] = ()) -> Placement:
    """Map workers to `pods`. `foreign_ips` are those of pods known to be another group's."""
    index = _PodIndex([pod for pod in pods if not pod.finished])
    by_pod: dict[str, list[Worker]] = defaultdict(list)
    strangers: list[Worker] = []
    for worker in workers:
        if worker.host in foreign_ips and worker.host not in index.by_ip:
            continue
        pod = index.find(worker)
        (by_pod[pod.uid] if pod else strangers).append(worker)
    return Placement(dict(by_pod), strangers)


class _PodIndex:
    def __init__(self, pods: Sequence[Pod]) -> None:
        self._pods = pods
        self.by_ip: dict[str, list[Pod]] = defaultdict(list)
        for pod in pods:
            if not pod.spec.host_network:  # the node's address says nothing of the pod
                for ip in pod.ips:
                    self.by_ip[ip].append(pod)

    def find(self, worker: Worker) -> Pod | None:
        at_address = self.by_ip.get(worker.host, [])
        if len(at_address) == 1:
            return at_address[0]
        named = [pod for name in _given_names(worker) for pod in self._by_name.get(name, ())]
        if len(named) > 1:
            named = [pod for pod in named if worker.host in pod.ips] or named
        if len(named) > 1 and len({pod.controller for pod in named}) == 1:
            # A ReplicaSet's replacement is refused for as long as the pod that is leaving has their name.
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


def _given_names(worker: Worker) -> set[str]:
    """`--nworkers 2 --name X` makes the workers X-0 and X-1."""
    return {worker.name, re.sub(r"-[0-9]{1,4}$", "", worker.name)}
