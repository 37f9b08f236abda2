"""What a group wants from its scheduler and the probe, given its pods."""

from collections.abc import Sequence

from msgspec.structs import replace

from dask_autoscaler.engine.values import Assignment
from dask_autoscaler.model.calls import Interest, Site
from dask_autoscaler.model.fleet import FleetView
from dask_autoscaler.model.load import ShuffleVerdict
from dask_autoscaler.model.memory import Orders
from dask_autoscaler.model.worker_pod import WorkerPod
from dask_autoscaler.sizing.stats import arrivals_expected_until


def for_sizing(assignment: Assignment, pods: Sequence[WorkerPod], verdict: ShuffleVerdict | None) -> Interest:
    policy = assignment.autoscaling.policy if assignment.autoscaling else None
    return Interest(
        load=policy is not None,
        target_duration=(policy and policy.target_duration) or Interest().target_duration,
        verdict=verdict,
        steals=assignment.is_autoscaled,
        spared=tuple(each.address for pod in pods for each in pod.workers if each.silent or not pod.staying),
        arrivals_until=arrivals_expected_until(pods),
    )


def with_orders(interest: Interest, fleet: FleetView, pods: Sequence[WorkerPod], memory: Orders | None) -> Interest:
    """Only the process that drains a group gives orders about its workers."""
    going = (pod for pod in pods if pod.terminating or pod.node in fleet.going_nodes)
    preemptible, steady = (pods, ()) if fleet.preemptible else ((), pods)
    return replace(
        interest,
        load=interest.load or bool(memory and memory.ceiling),
        draining=tuple(address for pod in pods if pod.terminating for address in pod.addresses),
        going=tuple(address for pod in going for address in pod.addresses),
        preemptible={address: Site(pod.name, pod.node) for pod in preemptible for address in pod.addresses},
        steady=tuple(address for pod in steady for address in pod.addresses),
        orders=memory,
    )
