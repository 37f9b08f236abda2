"""A group's members: its Deployments, their pods through ownerReferences, and the workers in those."""

from dataclasses import dataclass

from dask_autoscaler.kube.cache import Cache
from dask_autoscaler.kube.ownership import controller_of, pods_of
from dask_autoscaler.model.drain import Drain
from dask_autoscaler.model.objects import Deployment, Pod, ReplicaSet
from dask_autoscaler.model.placement import place_workers
from dask_autoscaler.model.problems import find_problem
from dask_autoscaler.model.snapshot import Snapshot
from dask_autoscaler.model.worker_pod import Member
from dask_operator.manifests.metadata import GROUP_LABEL, SPEC_HASH
from dask_operator.resources.workergroup import WorkerGroup


@dataclass(frozen=True)
class Roster:
    members: list[Member]
    # By member UID.
    deployments: dict[str, Deployment]
    pods: dict[str, list[Pod]]
    # Deployments whose pod is being evicted. Their next pod could not join: its name is still in use.
    vacated: list[Deployment]


@dataclass(frozen=True)
class Children:
    deployments: Cache[Deployment]
    replica_sets: Cache[ReplicaSet]
    # Indexed by cluster.
    pods: Cache[Pod]

    def roster(self, group: WorkerGroup, spec_hash: str | None, snapshot: Snapshot | None, now: float) -> Roster:
        """With `spec_hash` None, no member is out of date."""
        deployments = {each.uid: each for each in self.deployments.under(group.uid) if not each.deleting}
        pods = {uid: pods_of(each, self.replica_sets, self.pods) for uid, each in deployments.items()}
        owners = {pod.uid: deployments[uid].name for uid, its_pods in pods.items() for pod in its_pods}
        others = [pod for pod in self.pods.under(group.cluster_key) if pod.uid not in owners and not pod.finished]
        ours = [*(pod for its in pods.values() for pod in its), *(p for p in others if self._outlived(p, group))]
        foreign_ips = {
            ip
            for pod in others
            if pod.metadata.labels.get(GROUP_LABEL) != group.name and not pod.spec.host_network
            for ip in pod.ips
        }
        placement = place_workers(snapshot.workers if snapshot else (), ours, foreign_ips)

        members = [
            Member(pod.uid, owners.get(pod.uid, ""), pod.created, pod, workers, drain=Drain.of_terminating(pod))
            for pod in ours
            if pod.deleting and (workers := placement.workers_in(pod))
        ]
        evicted_from = {member.deployment for member in members}
        vacated = []
        for uid, deployment in deployments.items():
            live = pods[uid] = [pod for pod in pods[uid] if not pod.deleting]
            workers, hidden = placement.workers_in(*live), any(map(placement.might_hide_in, live))
            if deployment.name in evicted_from and not workers and not hidden:
                vacated.append(deployment)
                continue
            pod = next((each for each in live if each.running), live[0] if live else None)
            members.append(
                Member(
                    uid=uid,
                    deployment=deployment.name,
                    created=deployment.created,
                    pod=pod,
                    workers=workers,
                    unidentified=hidden and not workers,
                    outdated=deployment.metadata.annotations.get(SPEC_HASH, spec_hash) != spec_hash and bool(spec_hash),
                    drain=Drain.recorded_on(deployment),
                    problem=find_problem(deployment, pod, now),
                )
            )
        return Roster(members, deployments, pods, vacated)

    def _outlived(self, pod: Pod, group: WorkerGroup) -> bool:
        """A terminating pod whose Deployment has gone. Only its label is left to go by, and it ends in any case."""
        if not pod.deleting or pod.controller is None or pod.metadata.labels.get(GROUP_LABEL) != group.name:
            return False
        deployment = controller_of(controller_of(pod, self.replica_sets), self.deployments)
        return deployment is None or deployment.deleting
