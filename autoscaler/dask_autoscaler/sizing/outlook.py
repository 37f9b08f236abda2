"""Whether a client that waits for one of a group's workers will get one."""

from dask_autoscaler.observed import Observed
from dask_autoscaler.scheduler.load import Outlook
from dask_autoscaler.settings import SizingPolicy
from dask_autoscaler.sizing.decision import Decision
from dask_autoscaler.sizing.supply import Supply, assess_supply
from dask_autoscaler.text import plain

# A group of fixed size goes by the default timeouts.
_DEFAULTS = SizingPolicy(minimum=0, maximum=0)


def assess_outlook(observed: Observed, decision: Decision | None) -> Outlook:
    """A pod is on its way until it fails, is refused, or has waited for as long as sizing would count on it."""
    config, fleet = observed.config, observed.fleet
    policy = config.autoscaling.policy if config.autoscaling else _DEFAULTS
    decision = decision if config.is_autoscaled else None
    pods = [pod for pod in observed.replica_pods if pod.staying]
    supply = assess_supply(Supply(), pods, fleet.refusal, policy.provision_timeout, observed.now)

    replicas = decision.replicas if decision else fleet.replicas
    if decision and not decision.growth_blocker:  # `maxStepUp` only delays the rest
        replicas = max(replicas, decision.recommendation.pods)
    failing = sum(bool(pod.start and pod.start.failure) for pod in pods)
    being_released = sum(pod.keeps_its_place and not pod.staying for pod in observed.replica_pods)
    expected = min(replicas - failing - being_released, supply.obtainable)
    is_starting = expected > sum(pod.has_started for pod in pods)

    obstacle = "" if is_starting else _find_obstacle(supply, decision, replicas)
    return Outlook(
        is_starting=is_starting,
        obstacle=obstacle and plain(f"{config.name} {obstacle}", 500),
        adapts=decision is not None,
        is_default=fleet.is_default,
        knows_of_threads_request=bool(observed.scheduler.load and observed.scheduler.load.awaits_threads),
        hold=policy.hold_for_clients,
    )


def _find_obstacle(supply: Supply, decision: Decision | None, replicas: int) -> str:
    """The words that follow the group's name. Empty if it has its pods, or would start one."""
    if supply.shortage:
        return f"cannot get a pod ({supply.shortage.reason}: {supply.shortage.message})"
    if decision is None:
        return "" if replicas else "has no replicas and no autoscaler: scale it up, or give it an autoscaler"
    if decision.target.maximum == 0:
        return "has a maximum of 0 pods: raise its autoscaler's maximum"
    problem = None if replicas else decision.growth_blocker or decision.limit
    return f"cannot get a pod ({problem.reason}: {problem.message})" if problem else ""
