"""Writes NetworkPolicies and PodDisruptionBudgets. A cluster works without them, so a refusal stops nothing else."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec

from dask_autoscaler.kube.api import Api, ApiError
from dask_autoscaler.kube.cache import Cache
from dask_autoscaler.kube.objects import Json, Key, LabelSelector, Object, Untyped
from dask_operator.controllers.shared.children import sync_metadata
from dask_operator.manifests.guards import GuardKind
from dask_operator.manifests.metadata import digest

# No watch event tells when a quota or an admission policy has stopped refusing.
REFUSAL_RETRY = 10.0


class Refusal(NamedTuple):
    """Why a guard could not be written."""

    message: str
    retry_at: float = math.inf


class Guards:
    """All the objects of one kind, ours and others', in the namespaces where the operator may manage that kind."""

    def __init__(self, api: Api, kind: GuardKind, namespaces: Sequence[str]) -> None:
        self.kind, self.namespaces, self._clock = kind, namespaces, api.clock
        self.cache = Cache(
            api, kind.resource, namespaces, index=lambda guard: None if kind.parent_of(guard) else guard.namespace
        )
        # The last refusal, with the hash of the manifest that was refused.
        self._refusals: dict[Key, tuple[str, Refusal]] = {}
        # The hash of the spec that we wrote, and the spec that was stored: a webhook may have changed it.
        self._written: dict[Key, tuple[str, Json]] = {}

    def are_permitted_in(self, namespace: str) -> bool:
        return "" in self.namespaces or namespace in self.namespaces

    def ours(self, parent: Key, suffix: str) -> Untyped | None:
        guard = self.cache.get(_key(parent, suffix))
        return guard if guard and self.kind.parent_of(guard) else None

    def of_others(self, namespace: str) -> list[Untyped]:
        return self.cache.under(namespace)

    async def sync(self, parent: Object, suffix: str, manifest: Json | None) -> Refusal | None:
        """Make the guard match `manifest`, or remove it for None. Raises only for errors that a retry can mend."""
        key, wanted = _key(parent.key, suffix), digest(manifest)
        if not self.are_permitted_in(parent.namespace):
            fix = "give it the rules of the chart's Role, and restart it"
            lacking = f"the operator has no permission to manage {self.kind.resource.plural} here: {fix}"
            return Refusal(lacking) if manifest else None
        refused, refusal = self._refusals.get(key, ("", None))
        if refusal and refused == wanted and self._clock() < refusal.retry_at:
            return refusal
        self._refusals.pop(key, None)
        if manifest and self.cache.get(key) and not self.ours(parent.key, suffix):
            return Refusal(f"{self.kind.resource.kind} {key.name} exists and belongs to something else: rename it")
        try:
            await (self._write(parent, key, manifest) if manifest else self.remove(parent.key, suffix))
        except ApiError as error:
            if error.routine or not error.rejected:
                raise
            refusal = Refusal(f"Kubernetes refused {key.name}: {error}", self._clock() + REFUSAL_RETRY)
            self._refusals[key] = wanted, refusal
            return refusal
        return None

    async def remove(self, parent: Key, suffix: str) -> None:
        if (guard := self.ours(parent, suffix)) and not guard.deleting:
            await self.cache.delete(guard)
        self.forget(parent, suffix)

    def forget(self, parent: Key, suffix: str) -> None:
        self._refusals.pop(_key(parent, suffix), None)
        self._written.pop(_key(parent, suffix), None)

    async def _write(self, parent: Object, key: Key, manifest: Json) -> None:
        guard, spec, owners = self.cache.get(key), manifest["spec"], manifest["metadata"]["ownerReferences"]
        if guard is None:
            guard = await self.cache.create(manifest)
        elif guard.deleting:
            return
        else:
            # It may be an orphan, or be left from an earlier owner of the same name.
            is_owned = guard.controller is not None and guard.controller.uid == owners[0]["uid"]
            is_current = guard.spec == spec or self._written.get(key) == (digest(spec), guard.spec)
            if not (is_owned and is_current):
                guard = await self.cache.replace(guard, {"/spec": spec, "/metadata/ownerReferences": owners})
        if guard.spec != spec:
            self._written[key] = digest(spec), guard.spec
        await sync_metadata(self.cache, guard, self.kind.metadata(parent))


def selects(selector: Json | None, labels: Mapping[str, str]) -> bool:
    """For a selector in a guard's spec. An empty one selects every pod, and a missing one none."""
    return selector is not None and msgspec.convert(selector, LabelSelector).matches(labels)


def _key(parent: Key, suffix: str) -> Key:
    return Key(parent.namespace, parent.name + suffix)
