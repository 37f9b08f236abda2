"""DaskUsageRecord: what one worker group has used, or a namespace's history. Only the operator writes it."""

from typing import Annotated, TypeVar

import msgspec

from dask_autoscaler.kube.objects import Json, Model, Object
from dask_autoscaler.kube.resources import Resource
from dask_autoscaler.scheduler.snapshot import Batch
from dask_autoscaler.settings import AutoscalerSettings, InvalidSetting, doc
from dask_autoscaler.text import plain
from dask_autoscaler.usage import history
from dask_autoscaler.usage.history import NamespaceHistory
from dask_autoscaler.usage.record import FORMAT, Companion, Period, Record, Setup
from dask_operator.resources.common import API_VERSION, CrdModel

Content = TypeVar("Content", Record, NamespaceHistory)

# No group can have this name, since it has over 63 characters.
HISTORY_NAME = "dask-autoscaler-history.sums-of-the-runs-that-ended-in-this-namespace"
# On a record: the UID of its cluster or job.
RUN_LABEL = "autoscaler.dask.org/run"
# How far ahead of the reader's clock the writer's may have been.
_CLOCK_ERROR = 600.0


class UnreadableRecord(Exception):
    """The record is damaged, or has the format of a later release. The message names the object."""


class UsageSpec(CrdModel, frozen=True):
    """A DaskUsageRecord's `spec`."""

    cluster: Annotated[str, doc("The DaskCluster or DaskJob that had the group. Empty in a namespace's history.")]
    record: Annotated[Json, doc("Read by `dask-autoscaler report`.", **{"x-kubernetes-preserve-unknown-fields": True})]


class UsageRecord(Object, frozen=True, kw_only=True):
    """A DaskUsageRecord."""

    spec: UsageSpec


class _Format(Model, frozen=True):
    format: object = None


class _StoredSpec(Model, frozen=True):
    cluster: str = ""
    record: msgspec.Raw = msgspec.Raw(b"{}")


class StoredRecord(Object, frozen=True, kw_only=True):
    """A DaskUsageRecord whose content is decoded only on demand, and checked then, once."""

    spec: _StoredSpec = _StoredSpec()

    @property
    def is_history(self) -> bool:
        return self.name == HISTORY_NAME

    @property
    def run(self) -> str:
        """The UID of its cluster or job. Empty for a record of the first release that has been orphaned."""
        return self.controller.uid if self.controller else self.metadata.labels.get(RUN_LABEL, "")

    def read(self, now: float) -> Record:
        record = self._decode(Record, FORMAT)
        rows: tuple[Period | Batch | Companion, ...] = (*record.periods, *record.batches, *record.companions)
        self._check_times([record.until, *(row.until for row in rows)], now)
        try:
            setups = tuple(map(_checked, record.setups))
        except (msgspec.ValidationError, InvalidSetting) as error:
            raise self._damaged(error) from None
        # A record of the first release has no kind and no group. They are its owner's kind and its own name.
        kind = record.kind or (self.controller.kind if self.controller else "DaskCluster")
        return msgspec.structs.replace(record, group=record.group or self.name, kind=kind, setups=setups)

    def read_history(self, now: float) -> NamespaceHistory:
        found = self._decode(NamespaceHistory, history.FORMAT)
        self._check_times(
            [row.until for row in found.sums] + [workload_profile.until for workload_profile in found.experiences], now
        )
        return found

    def _decode(self, content: type[Content], known_format: object) -> Content:
        try:
            if (found := msgspec.json.decode(self.spec.record, type=_Format).format) != known_format:
                later = f"has format {plain(repr(found), 40)}, and this release reads {known_format}"
                raise UnreadableRecord(f"DaskUsageRecord {self.key} {later}")
            return msgspec.json.decode(self.spec.record, type=content)
        except msgspec.DecodeError as error:
            raise self._damaged(error) from None

    def _check_times(self, times: list[float], now: float) -> None:
        if max(times, default=0) > now + _CLOCK_ERROR:
            raise self._damaged("it ends in the future")

    def _damaged(self, why: object) -> UnreadableRecord:
        return UnreadableRecord(f"DaskUsageRecord {self.key} is damaged ({plain(str(why), 200)}): delete it")


def _checked(setup: Setup) -> Setup:
    """Raises if the settings are invalid. An invalid `workerMemory` had no effect on its run, and is only dropped."""
    settings = dict(setup.settings or {})
    try:
        msgspec.convert(settings, AutoscalerSettings).sizing_policy()
    except InvalidSetting as error:
        if error.field != "workerMemory":
            raise
        del settings[error.field]
        return msgspec.structs.replace(setup, settings=settings)
    return setup


USAGE_RECORDS = Resource(API_VERSION, "DaskUsageRecord", "daskusagerecords", UsageRecord)
STORED_RECORDS = USAGE_RECORDS.read_as(StoredRecord)
