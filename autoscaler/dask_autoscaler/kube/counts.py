"""Whose count an object's `replicas` is. The API server records that itself, in the write that sets it."""

from typing import Any

import msgspec
from msgspec import Struct

from dask_autoscaler.model.objects import Metadata, Model

# The field manager for the autoscaler's counts, and for nothing else that we write.
SIZING_MANAGER = "dask-autoscaler-sizing"


class _Replicas(Struct, frozen=True):
    replicas: dict[str, Any] | None = msgspec.field(default=None, name="f:replicas")


class _Spec(_Replicas, frozen=True):
    worker: _Replicas = msgspec.field(default=_Replicas(), name="f:worker")


class _Fields(Struct, frozen=True):
    spec: _Spec = msgspec.field(default=_Spec(), name="f:spec")


class CountManager(Model, frozen=True):
    """An entry of `managedFields`, read only as far as the count."""

    manager: str = ""
    fields_v1: _Fields = _Fields()

    @property
    def owns_count(self) -> bool:
        spec = self.fields_v1.spec
        return spec.replicas is not None or spec.worker.replicas is not None


class CountedMetadata(Metadata, frozen=True):
    """The metadata of a Deployment or a worker group that may be autoscaled."""

    managed_fields: tuple[CountManager, ...] = ()

    def __post_init__(self) -> None:
        # The other entries come and go with each status, which is no change to us.
        owners = tuple(entry for entry in self.managed_fields if entry.owns_count)
        msgspec.structs.force_setattr(self, "managed_fields", owners)

    @property
    def count_is_ours(self) -> bool:
        return any(entry.manager == SIZING_MANAGER for entry in self.managed_fields)
