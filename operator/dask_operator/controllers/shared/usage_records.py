"""Writes each group's ledger to its DaskUsageRecord: once a minute at most, and when the group has gone."""

import math
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import anyio
from msgspec.structs import replace

from dask_autoscaler.kube.api import ApiError
from dask_autoscaler.kube.cache import Cache, list_objects
from dask_autoscaler.model.objects import Json, Key, Object, OwnerReference
from dask_autoscaler.runtime.queue import DONE, Result, WorkQueue, for_each
from dask_autoscaler.usage.accountant import Accountant
from dask_autoscaler.usage.history import experience_of
from dask_autoscaler.usage.ledger import Entry, with_entry
from dask_autoscaler.usage.record import MOST_LABELS, Labels, Record, Use, total
from dask_operator import events
from dask_operator.controllers.shared.base import Context
from dask_operator.controllers.shared.monitors import SchedulerMonitors
from dask_operator.controllers.shared.usage_history import UsageHistory
from dask_operator.manifests.metadata import CLUSTER_LABEL, COMPONENT_LABEL
from dask_operator.resources.cluster import CLUSTERS, Cluster
from dask_operator.resources.common import as_json
from dask_operator.resources.job import JOBS, Job
from dask_operator.resources.usage import RUN_LABEL, STORED_RECORDS, StoredRecord, UnreadableRecord, UsageSpec
from dask_operator.resources.workergroup import default_group_name

# While a group has pods, and while its cluster has only a scheduler.
WRITE_INTERVAL, IDLE_WRITE_INTERVAL = 60.0, 3600.0
_MAX_UNWRITTEN_ENTRIES = 120
_COMPANIONS = {"scheduler": "scheduler", "job-runner": "runner"}
_SHUTDOWN_TIMEOUT = 3.0
# How long a finished job waits for its meter, and again for its records.
_FINAL_TIMEOUT = 5.0
_LAST_WRITE_RETRIED_FOR = 600.0


@dataclass
class _GroupLedger:
    """One group's ledger in one run, and its entries that may not have been written yet."""

    group: Key
    cluster: Key
    # The cluster, or the cluster's job if it has one, since a job outlasts its cluster.
    owner: OwnerReference
    accountant: Accountant
    labels: Labels = ()
    # The record's name, once it is known.
    name: str = ""
    entries: deque[Entry] = field(default_factory=lambda: deque(maxlen=_MAX_UNWRITTEN_ENTRIES))
    lock: anyio.Lock = field(default_factory=anyio.Lock)
    released_at: float = math.inf
    # The job has ended and its totals are final, so no further entry is taken.
    final: bool = False
    last_error: str = ""

    @property
    def key(self) -> Key:
        """It is also the record's name, if the group's own is taken by an earlier run or a damaged record."""
        return Key(self.group.namespace, f"{self.group.name}.{self.owner.uid[:8]}")

    @property
    def has_news_of_pods(self) -> bool:
        return bool(self.entries) or (self.accountant.ledger.has_entry and not self.final)

    def take_entry(self) -> None:
        if not self.final and (self.accountant.ledger.has_entry or self.accountant.ledger.has_companions):
            self.entries.append(self.accountant.ledger.take_entry())


class UsageRecords:
    """Records are not cached, to save memory: each write reads its record first. A failed write blocks nothing else."""

    def __init__(self, context: Context, monitors: SchedulerMonitors) -> None:
        self._context, self._monitors, self._retention = context, monitors, context.options.usage_retention
        self._owners: dict[str, Cache[Any]] = {CLUSTERS.kind: context.clusters, JOBS.kind: context.jobs}
        # By their own keys, and those of the present runs by their groups' keys too.
        self._ledgers: dict[Key, _GroupLedger] = {}
        self._current: dict[Key, _GroupLedger] = {}
        self._queue = WorkQueue("usage record", context.clock, at_once=2)
        self.history = UsageHistory(context, lambda run: any(each.owner.uid == run for each in self._ledgers.values()))

    async def run(self) -> None:
        try:
            await self._queue.run(self._write_when_due)
        finally:
            with anyio.move_on_after(_SHUTDOWN_TIMEOUT, shield=True):
                await for_each([each for each in self._ledgers.values() if each.has_news_of_pods], self._write)

    def track(self, group: Key, cluster: Cluster, accountant: Accountant) -> None:
        """Queue a write if the ledger has something new. Call after each of the group's reconciles."""
        owner, job = cluster.controller, None
        if owner and owner.kind == JOBS.kind:
            job = self._context.jobs.get(cluster.key)
        else:
            owner = OwnerReference(CLUSTERS.api_version, CLUSTERS.kind, cluster.name, cluster.uid)
        usage = _GroupLedger(group, cluster.key, replace(owner, controller=True), accountant)
        usage = self._current[group] = self._ledgers.setdefault(usage.key, usage)
        if usage.accountant is not accountant:
            usage.take_entry()
        usage.accountant, usage.released_at, usage.labels = accountant, math.inf, _labels_of(cluster, job)
        self._note_companions(usage)
        if usage.has_news_of_pods or accountant.ledger.has_companions:
            self._queue.add(usage.key, WRITE_INTERVAL if usage.has_news_of_pods else IDLE_WRITE_INTERVAL)

    def release(self, group: Key) -> None:
        """Stop tracking a group, and write the rest of its usage."""
        if usage := self._current.pop(group, None):
            usage.released_at = self._context.clock()
            usage.take_entry()
            self._queue.add(usage.key)

    async def finalize(self, job: Job) -> Use:
        """Close a finished job's ledgers, and return its total usage, as far as that can be had.

        Their last writes are only queued, so that none of them can hold up the deletion of the job's cluster.
        """
        ledgers = [usage for usage in self._ledgers.values() if usage.owner.uid == job.uid]
        if monitor := self._monitors.get(job.key):
            with anyio.move_on_after(_FINAL_TIMEOUT):
                await monitor.fresh_view()
        for usage in ledgers:
            self._note_companions(usage)
            usage.accountant.catch_up(monitor.view.snapshot if monitor else None, self._context.clock())
            usage.take_entry()
            usage.final = True
            self._queue.add(usage.key)
        # An entry that is written while the records are read may or may not be in them, and is counted once.
        unwritten = {usage.group.name: list(usage.entries) for usage in ledgers}
        records: dict[str, Record] = {}
        with anyio.move_on_after(_FINAL_TIMEOUT), suppress(ApiError):
            records = await self._records_of(job)
        for group, entries in unwritten.items():
            records[group] = reduce(with_entry, entries, records.get(group, Record()))
        return total(record.totals for record in records.values())

    def _note_companions(self, usage: _GroupLedger) -> None:
        """The default group's record also has the cluster's scheduler and runner."""
        if usage.group.name == default_group_name(usage.cluster.name):
            pods = self._context.workloads.pods.under(usage.cluster)
            by_role = ((_COMPANIONS.get(pod.metadata.labels.get(COMPONENT_LABEL, "")), pod) for pod in pods)
            usage.accountant.note_companions([(role, pod) for role, pod in by_role if role], self._context.clock())

    async def _records_of(self, job: Job) -> dict[str, Record]:
        """By group."""
        found, _ = await list_objects(self._context.api, STORED_RECORDS, job.namespace, f"{CLUSTER_LABEL}={job.name}")
        records = []
        for each in found:
            with suppress(UnreadableRecord):
                records += [each.read(self._context.clock())] if each.run == job.uid else []
        return {record.group: record for record in records}

    async def _write_when_due(self, key: Key) -> Result:
        if (usage := self._ledgers.get(key)) is None:
            return DONE
        may_retry, now = await self._write(usage), self._context.clock()
        if usage.released_at == math.inf:
            interval = WRITE_INTERVAL if usage.has_news_of_pods else IDLE_WRITE_INTERVAL
            return DONE if usage.final and not usage.entries else Result(now + interval)
        if usage.entries and may_retry and now < usage.released_at + _LAST_WRITE_RETRIED_FOR:
            return Result(now + WRITE_INTERVAL / 10)
        del self._ledgers[key]
        self.history.note_end_of_run(key.namespace)
        return DONE

    async def _write(self, usage: _GroupLedger) -> bool:
        """Returns False if another attempt would be of no use."""
        if not (self._retention or self._owner_of(usage)):
            return False
        async with usage.lock:
            if usage.released_at == math.inf:
                self._note_companions(usage)
                usage.accountant.catch_up(None, self._context.clock())
                usage.take_entry()
            try:
                await self._store(usage)
            except UnreadableRecord as error:
                self._warn(usage, f"Cannot record the usage of {usage.group.name}: {error}")
                return False
            except ApiError as error:
                if error.rejected and not error.routine:
                    self._warn(usage, f"Cannot record the usage of {usage.group.name}: {error}")
                return not error.rejected
        return True

    async def _store(self, usage: _GroupLedger) -> None:
        if not (entries := list(usage.entries)):
            return
        api, (stored, record) = self._context.api, await self._find_record(usage)
        record = reduce(lambda each, entry: with_entry(each, entry, self._retention), entries, record)
        record = replace(record, group=usage.group.name, kind=usage.owner.kind, labels=usage.labels)
        self.history.learn(usage.group.namespace, experience_of(record))
        # The cluster's own labels stay out of the metadata, or Argo CD would take the record for one of its objects.
        labels = {CLUSTER_LABEL: usage.cluster.name, RUN_LABEL: usage.owner.uid}
        metadata: Json = {"labels": labels, "ownerReferences": [] if self._retention else [usage.owner]}
        key, spec = Key(usage.group.namespace, usage.name), UsageSpec(usage.cluster.name, as_json(record))
        if stored is None:
            await api.create(STORED_RECORDS, {"metadata": key._asdict() | metadata, "spec": spec})
        else:
            guard = {"resourceVersion": stored.metadata.resource_version}
            await api.patch(STORED_RECORDS, key, {"metadata": guard | metadata, "spec": spec})
        for entry in entries:
            if entry in usage.entries:
                usage.entries.remove(entry)

    async def _find_record(self, usage: _GroupLedger) -> tuple[StoredRecord | None, Record]:
        """Sets `usage.name`. An orphaned record is continued. Another run's, or a damaged one, stays as it is."""
        api, own_name, spare = self._context.api, usage.group.name, usage.key
        if usage.name != own_name and ((stored := await api.get(STORED_RECORDS, spare)) or usage.name):
            usage.name = spare.name
            return stored, stored.read(self._context.clock()) if stored else Record()
        stored = await api.get(STORED_RECORDS, usage.group)
        if stored is None or stored.run in ("", usage.owner.uid):
            try:
                record, usage.name = stored.read(self._context.clock()) if stored else Record(), own_name
                return stored, record
            except UnreadableRecord as error:
                self._warn(usage, f"The usage of {own_name} goes to the record {spare.name} from now on: {error}")
        usage.name = spare.name
        return None, Record()

    def _owner_of(self, usage: _GroupLedger) -> Object | None:
        owner: Object | None = self._owners[usage.owner.kind].get(usage.cluster)
        return owner if owner and owner.uid == usage.owner.uid else None

    def _warn(self, usage: _GroupLedger, message: str) -> None:
        if message != usage.last_error and (owner := self._owner_of(usage)):
            usage.last_error, resource = message, self._owners[usage.owner.kind].resource
            self._context.recorder.post(resource, owner, events.usage_not_recorded(message))


def _labels_of(cluster: Cluster, job: Job | None) -> Labels:
    labels = cluster.metadata.labels | (job.metadata.labels if job else {})
    theirs = (pair for pair in labels.items() if pair[0] not in (CLUSTER_LABEL, COMPONENT_LABEL))
    return tuple(sorted(theirs, key=lambda pair: (len(pair[0]), pair))[:MOST_LABELS])
