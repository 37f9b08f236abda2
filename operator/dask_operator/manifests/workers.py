"""A cluster's default DaskWorkerGroup, and a worker's Deployment, whether its pod is an ordinary or a larger one."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import msgspec

from dask_autoscaler.dask_command import find_command
from dask_autoscaler.kube.objects import Deployment, Json, Key, ResourceRequirements
from dask_autoscaler.kube.pod_resources import with_default_memory
from dask_autoscaler.kube.resources import reference_to
from dask_autoscaler.kube.workloads import DEFAULT_MEMORY, GROUP_LABEL, NO_DEFAULTS, RAISED_MEMORY, SPEC_HASH
from dask_autoscaler.sizing.shape import shape_from_spec, worker_memory
from dask_autoscaler.text import format_memory
from dask_autoscaler.units import parse_quantity
from dask_operator.manifests.metadata import (
    IGNORED_EDITS,
    NO_ISTIO,
    WORKER_LABEL,
    annotations_with,
    child_metadata,
    digest,
    identity,
    inherit,
    template_metadata,
)
from dask_operator.manifests.pods import (
    SCHEDULER_ADDRESS,
    WORKER_NAME,
    container_named,
    prepare_pod,
    single_pod_deployment,
)
from dask_operator.manifests.prestop import LONG_GRACE, add_hand_over
from dask_operator.manifests.scheduler import SchedulerAddress
from dask_operator.manifests.spilling import limit_spilling, spill_volume_annotations
from dask_operator.resources.cluster import CLUSTERS, Cluster
from dask_operator.resources.common import ChildMetadata, as_json, read_pod_spec
from dask_operator.resources.workergroup import WORKER_GROUPS, WorkerGroup, WorkerSpec, default_group_name

COPIED = "autoscaler.dask.org/copied"


class _Copied(msgspec.Struct):
    """The cluster's worker spec as last copied. Only later changes are copied, so direct edits of the group stay."""

    replicas: int
    spec: str
    settings: str

    @classmethod
    def of(cls, worker: WorkerSpec) -> "_Copied":
        return cls(worker.replicas, digest(worker.spec), digest(_settings(worker)))

    def stamp(self) -> dict[str, str]:
        return {COPIED: msgspec.json.encode(self).decode()}


def default_group_key(cluster: Key) -> Key:
    return Key(cluster.namespace, default_group_name(cluster.name))


def default_group_metadata(cluster: Cluster) -> ChildMetadata:
    return inherit(cluster.metadata, cluster.spec.worker.metadata, own=identity(cluster.name, "workergroup"))


def default_group(cluster: Cluster) -> Json:
    worker, owner = cluster.spec.worker, reference_to(CLUSTERS, cluster)
    stamp, name = _Copied.of(worker).stamp(), default_group_name(cluster.name)
    return {
        "metadata": child_metadata(name, cluster, owner, default_group_metadata(cluster), stamp),
        "spec": {"cluster": cluster.name, "worker": as_json(worker)},
    }


def default_group_change(cluster: Cluster, group: WorkerGroup, withhold_pod_spec: bool) -> Json | None:
    """The fields to replace in the group, if any."""
    wanted, have = cluster.spec.worker, group.spec.worker
    current = _Copied.of(wanted)
    try:
        before = msgspec.json.decode(group.metadata.annotations[COPIED], type=_Copied)
    except (KeyError, msgspec.DecodeError):
        # dask-kubernetes created this group. Adopt it without changing its size or its pods.
        ignored = {IGNORED_EDITS: current.spec} if have.spec != wanted.spec else {}
        return annotations_with(group, _Copied(current.replicas, current.spec, "").stamp() | ignored)
    if withhold_pod_spec:
        current.spec = before.spec
    if current == before:
        return None
    worker = _settings(have if current.settings == before.settings else wanted) | {
        "replicas": (have if current.replicas == before.replicas else wanted).replicas,
        "spec": (have if current.spec == before.spec else wanted).spec,
    }
    return {"/spec/worker": worker} | annotations_with(group, current.stamp())


def _settings(worker: WorkerSpec) -> Json:
    return {key: value for key, value in as_json(worker).items() if key not in ("replicas", "spec")}


@dataclass(frozen=True)
class WorkerTemplate:
    """Makes a group's Deployments, which differ only in their worker ID."""

    cluster: Cluster
    group: WorkerGroup
    address: SchedulerAddress
    drain_timeout: float

    @cached_property
    def spec_hash(self) -> str:
        """Covers the user's spec and not the generated pod, so that a new operator version restarts nothing."""
        worker, address = self.group.spec.worker, self.address
        restart = filter(None, [worker.restarted_at])
        return digest(worker.spec, worker.hand_over_on_eviction, address.scheme, address.port, *restart)

    @cached_property
    def metadata(self) -> ChildMetadata:
        sources = (NO_ISTIO, self.cluster.metadata, self.group.metadata, self.group.spec.worker.metadata)
        return inherit(self._spill_volumes, *sources, own=self._identity)

    def deployment(self, worker_id: str, memory: int = 0, defaults: ResourceRequirements = NO_DEFAULTS) -> Json:
        """With `memory`, the pod is a larger one. `defaults` are the memory that a LimitRange gives an ordinary one."""
        worker, name = self.group.spec.worker, f"{self.group.name}-worker-{worker_id}"
        pod = prepare_pod(worker.spec, "Always", {WORKER_NAME: name, SCHEDULER_ADDRESS: str(self.address)})
        pod_stamps, deployment_stamps = {}, {SPEC_HASH: self.spec_hash}
        if memory:
            raise_memory(pod, memory, defaults)
            deployment_stamps |= larger_pod_stamps(memory, defaults)
            pod_stamps[RAISED_MEMORY] = str(memory)  # an evicted pod outlives its Deployment
        spec = read_pod_spec("spec.worker.spec", pod)
        limit_spilling(pod, spec)
        if worker.hand_over_on_eviction:
            command = find_command(spec, "worker")
            if add_hand_over(pod, command, (self.address.port, self.address.pod_port), self.drain_timeout):
                pod_stamps[LONG_GRACE] = str(pod["terminationGracePeriodSeconds"])
        own = {WORKER_LABEL: worker_id}
        wanted = ChildMetadata(self.metadata.labels | own, self.metadata.annotations)
        owner = reference_to(WORKER_GROUPS, self.group)
        pod_metadata = template_metadata(wanted)
        pod_metadata["annotations"] |= pod_stamps
        return single_pod_deployment(
            child_metadata(name, self.group, owner, wanted, deployment_stamps),
            self._identity | own,
            {"metadata": pod_metadata, "spec": pod},
        )

    @property
    def _spill_volumes(self) -> ChildMetadata:
        """Without the preStop hook, an eviction would lose what has been spilled."""
        worker = self.group.spec.worker
        if not (worker.hand_over_on_eviction and worker.spec.get("volumes")):
            return ChildMetadata()
        spec = read_pod_spec("spec.worker.spec", worker.spec)
        return ChildMetadata(annotations=spill_volume_annotations(worker.spec, spec))

    @property
    def _identity(self) -> dict[str, str]:
        return identity(self.cluster.name, "worker", self.group.name)


def is_worker_of(group: WorkerGroup, deployment: Deployment) -> bool:
    """Whether we or dask-kubernetes named it as a worker of this group. Labels alone may have been copied."""
    is_labelled = deployment.metadata.labels.get(GROUP_LABEL) == group.name
    return is_labelled and re.fullmatch(rf"{re.escape(group.name)}-worker-[0-9a-f]{{10}}", deployment.name) is not None


_MEMORY_LIMIT_FLAG = "--memory-limit"
# Dask's limit within one word: a `--flag=value`, a shell script, or the JSON of `dask spec`.
# The search for a closing bracket is bounded, or each unclosed one would be followed to the end of the text.
_LIMIT_IN_TEXT = re.compile(
    r"""(?P<name>--memory-limit(?:=|(?:\s|\\\n)+)|\\?"memory_limit\\?"\s*:\s*)"""
    r"""(?P<value>\\?"[^"]*"|'[^']*'|\$\(\([^\n]{0,500}?\)\)|\$\([^)]{0,500}+\)|\$\{[^}]{0,500}+\}"""
    r"""|(?<==)[0-9.]+ \w+$|[^\s,;&|}]+)"""
)
# These values follow the container's limit by themselves, or turn Dask's limit off.
_FOLLOWS_CONTAINER = re.compile(r"auto|none|null|0|0?\.[0-9]+|1\.0*", re.IGNORECASE)


def larger_pod_stamps(memory: int, defaults: ResourceRequirements) -> dict[str, str]:
    stamps = {RAISED_MEMORY: str(memory)}
    if defaults != NO_DEFAULTS:
        stamps[DEFAULT_MEMORY] = msgspec.json.encode(defaults).decode()
    return stamps


def raise_memory(pod: Json, memory: int, defaults: ResourceRequirements = NO_DEFAULTS) -> None:
    """Gives the worker's container `memory` bytes: its request, its limit and Dask's own limit rise by one factor.

    `defaults` are what a LimitRange would give the container if it were left alone.
    """
    spec = with_default_memory(read_pod_spec("spec.worker.spec", pod), defaults)
    ordinary, worker = worker_memory(spec) or memory, find_command(spec, "worker").container
    container = container_named(pod, worker.name)
    for section, quantities in (("requests", worker.resources.requests), ("limits", worker.resources.limits)):
        if quantities:
            container.setdefault("resources", {})[section] = dict(quantities)
        _raise_quantity(container, section, factor=memory / ordinary)
        _raise_quantity(pod, section, increase=memory - ordinary)  # pod-level resources cover other containers too
    dask_limit = (shape_from_spec(spec).memory or 0) * memory // ordinary

    def raised(value: str) -> str:
        return value if _FOLLOWS_CONTAINER.fullmatch(value.strip("\\\"'")) else str(dask_limit)

    def with_raised_limit(text: str) -> str:
        return _LIMIT_IN_TEXT.sub(lambda match: match["name"] + raised(match["value"]), text)

    previous = ""
    for words in (container.get("command") or [], container.get("args") or []):
        for index, word in enumerate(words):
            words[index] = raised(word) if previous == _MEMORY_LIMIT_FLAG else with_raised_limit(word)
            previous = word
    for variable in container.get("env", ()):
        if "value" in variable:
            variable["value"] = with_raised_limit(variable["value"])


def _raise_quantity(holder: Json, section: str, factor: float = 1, increase: int = 0) -> None:
    with suppress(KeyError, TypeError, ValueError):
        amounts = holder["resources"][section]
        amounts["memory"] = format_memory(math.floor(parse_quantity(amounts["memory"]) * factor + 0.5) + increase)
