"""Which pod each worker runs in, found by evidence and never by guessing."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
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
        name = _name_of(pod)
        return name is None or name in self._stranger_names

    @cached_property
    def _stranger_names(self) -> set[str]:
        return {name for worker in self.strangers for name in _given_names(worker)}


def place_workers(
    workers: Iterable[Worker], pods: Iterable[Pod], foreign: Mapping[str, Pod] | None = None
) -> Placement:
    """Map workers to `pods`. `foreign` has, by IP address, pods that are known to be another group's."""
    index, foreign = _PodIndex([pod for pod in pods if not pod.finished]), foreign or {}
    by_pod: dict[str, list[Worker]] = defaultdict(list)
    strangers: list[Worker] = []
    for worker in workers:
        other = foreign.get(worker.host)
        pod = index.find(worker, other)
        if pod is None or pod is not other:
            (by_pod[pod.uid] if pod else strangers).append(worker)
    return Placement(dict(by_pod), strangers)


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
        # A pod that is stuck in Terminating, or on a lost node, still shows an address that may be another's by now.
        if fitting := [pod for pod in at_address if _may_be_named(pod, worker)]:
            return max(fitting, key=lambda pod: (_name_of(pod) is not None, not pod.deleting, pod.created))
        named = [pod for name in _given_names(worker) for pod in self._by_name.get(name, ())]
        if at_address:
            named = [pod for pod in named if not pod.own_ips]  # whose address we have yet to hear of
        if len(named) > 1:
            named = [pod for pod in named if worker.host in pod.ips] or named
        if len(named) > 1 and len({pod.controller for pod in named}) == 1:
            if worker.age < POD_STATUS_LAG and not all(pod.ips for pod in named):
                return None  # it may be the replacement's, whose address we have yet to hear of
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


def _name_of(pod: Pod) -> str | None:
    """What its worker will be called, where the spec leaves no doubt."""
    name = find_command(pod.spec, "worker", pod.name).flags.get("--name", "$")
    return None if re.search("[$`]", name) else name


def _may_be_named(pod: Pod, worker: Worker) -> bool:
    name = _name_of(pod)
    return name is None or name in _given_names(worker)


def _given_names(worker: Worker) -> set[str]:
    """`--nworkers 2 --name X` makes the workers X-0 and X-1."""
    return {worker.name, re.sub(r"-[0-9]{1,4}$", "", worker.name)}
