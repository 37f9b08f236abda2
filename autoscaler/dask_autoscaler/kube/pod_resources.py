"""A pod's requests and limits as Kubernetes adds them up, and the memory that a LimitRange gives its containers."""

from collections.abc import Callable, Iterable
from contextlib import suppress

from msgspec.structs import replace

from dask_autoscaler.kube.objects import Container, InitContainer, PodSpec, Quantities, ResourceRequirements
from dask_autoscaler.units import parse_quantity

# By resource name, with CPU in cores and memory in bytes.
Amounts = dict[str, float]
HUGE_PAGES = "hugepages-"


def pod_requests(pod: PodSpec) -> Amounts:
    """What a node reserves for the pod, and a quota charges for it."""
    containers = _peak(pod, lambda resources: resources.limits | resources.requests)
    # Pod-level amounts replace the containers'. A pod-level limit is also the request, unless a container has one.
    implied = _parsed(pod.resources.limits)
    huge_pages = {name: amount for name, amount in implied.items() if name.startswith(HUGE_PAGES)}
    total = implied | containers | huge_pages | _parsed(pod.resources.requests)
    return summed([total, _parsed(pod.overhead or {})])


def pod_limits(pod: PodSpec) -> Amounts:
    """The overhead adds only to the limits that the pod has."""
    total = _peak(pod, lambda resources: resources.limits) | _parsed(pod.resources.limits)
    overhead = {name: amount for name, amount in _parsed(pod.overhead or {}).items() if total.get(name)}
    return summed([total, overhead])


def summed(parts: Iterable[Amounts]) -> Amounts:
    total: Amounts = {}
    for part in parts:
        total |= {name: total.get(name, 0) + amount for name, amount in part.items()}
    return total


def _peak(pod: PodSpec, section: Callable[[ResourceRequirements], Quantities]) -> Amounts:
    """Init containers run one at a time, each beside the sidecars that are declared before it."""
    sidecars: Amounts = {}
    stages = []
    for init in pod.init_containers:
        stages.append(summed([sidecars, _parsed(section(init.resources))]))
        if init.is_sidecar:
            sidecars = stages[-1]
    stages.append(summed([sidecars, *(_parsed(section(container.resources)) for container in pod.containers)]))
    return {name: max(stage.get(name, 0) for stage in stages) for name in summed(stages)}


def _parsed(quantities: Quantities) -> Amounts:
    amounts = {}
    for name, quantity in quantities.items():
        with suppress(ValueError):
            amounts[name] = parse_quantity(quantity)
    return amounts


def memory_added(template: PodSpec, pod: PodSpec) -> ResourceRequirements:
    """The default memory limit and request, as a pod shows them: what each container that left them out was given."""
    admitted = {container.name: container.resources for container in _all_containers(pod)}
    limits, requests = set(), set()
    for container in _all_containers(template):
        written, given = container.resources, admitted.get(container.name, container.resources)
        if "memory" not in written.limits:
            limits.add(given.limits.get("memory"))
            if "memory" not in written.requests:
                requests.add(given.requests.get("memory"))
    return ResourceRequirements(limits=_if_agreed(limits), requests=_if_agreed(requests))


def with_default_memory(spec: PodSpec, defaults: ResourceRequirements) -> PodSpec:
    """The spec as a LimitRange with these defaults would admit it."""
    if not (defaults.limits or defaults.requests):
        return spec

    def completed(written: ResourceRequirements) -> ResourceRequirements:
        if "memory" in written.limits:  # then that is also the default request
            return written
        return ResourceRequirements(defaults.limits | written.limits, defaults.requests | written.requests)

    return replace(
        spec,
        containers=tuple(replace(container, resources=completed(container.resources)) for container in spec.containers),
        init_containers=tuple(
            replace(container, resources=completed(container.resources)) for container in spec.init_containers
        ),
    )


def _all_containers(pod: PodSpec) -> tuple[Container | InitContainer, ...]:
    return (*pod.init_containers, *pod.containers)


def _if_agreed(found: set[str | int | float | None]) -> Quantities:
    """A LimitRange treats all containers alike. What a webhook has given to only some of them is no default."""
    memory = next(iter(found)) if len(found) == 1 else None
    return {} if memory is None else {"memory": memory}
