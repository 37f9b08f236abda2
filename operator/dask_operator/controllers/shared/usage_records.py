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
from dask_autoscaler.kube.objects import Json, Key, Object, OwnerReference
from dask_autoscaler.runtime.queue import DONE, Result, WorkQueue, for_each
from dask_autoscaler.usage.accountant import Accountant
from dask_autoscaler.usage.history import profile_of
from dask_autoscaler.usage.ledger import LedgerEntry, with_entry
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

# The first applies while a group has pods, and the second while its cluster has only a scheduler.
WRITE_INTERVAL, IDLE_WRITE_INTERVAL = 60.0, 3600.0
_MAX_UNWRITTEN_ENTRIES = 120
_COMPANIONS = {"scheduler": "scheduler", "job-runner": "runner"}
_SHUTDOWN_TIMEOUT = 3.0
# How long a finished job waits for its meter, and again for its records.
_FINAL_TIMEOUT = 5.0
_LAST_WRITE_RETRIED_FOR = 600.0


@dataclass
class _TrackedGroup:
    """One group's ledger in one run, and its entries that may not have been written yet."""

    group: Key
    cluster: Key
    # The cluster, or the cluster's job if it has one, since a job outlasts its cluster.
    owner: OwnerReference
    accountant: Accountant
    labels: Labels = ()
    # The record's name, once it is known.
    name: str = ""
    entries: deque[LedgerEntry] = field(default_factory=lambda: deque(maxlen=_MAX_UNWRITTEN_ENTRIES))
    lock: anyio.Lock = field(default_factory=anyio.Lock)
    released_at: float = math.inf
    # The job has ended and its totals are final, so no further entry is taken.
    final: bool = False
    last_error: str = ""

    @property
    def key(self) -> Key:
        """Identifies the group in this run. It also names the record, if another record has the group's name."""
        return Key(self.group.namespace, f"{self.group.name}.{self.owner.uid[:8]}")

    @property
    def has_unwritten_pod_usage(self) -> bool:
        return bool(self.entries) or (self.accountant.ledger.has_entry and not self.final)

    def take_entry(self) -> None:
        if not self.final and (self.accountant.ledger.has_entry or self.accountant.ledger.has_companions):
            self.entries.append(self.accountant.ledger.take_entry())


class UsageRecords:
    """Records are not cached, to save memory: each write reads its record first. A failed write blocks nothing else."""

    def __init__(self, context: Context, monitors: SchedulerMonitors) -> None:
        self._context, self._monitors, self._retention = context, monitors, context.options.usage_retention
        self._owners: dict[str, Cache[Any]] = {CLUSTERS.kind: context.clusters, JOBS.kind: context.jobs}
        # By `_TrackedGroup.key`. A deleted group stays here until its last entries are written.
        self._ledgers: dict[Key, _TrackedGroup] = {}
        # The groups that still exist, by their own keys.
        self._current: dict[Key, _TrackedGroup] = {}
        self._queue = WorkQueue("usage record", context.clock, at_once=2)
        self.history = UsageHistory(context, self._is_being_written)

    async def run(self) -> None:
        try:
            await self._queue.run(self._write_when_due)
        finally:
            with anyio.move_on_after(_SHUTDOWN_TIMEOUT, shield=True):
                unwritten = [tracked for tracked in self._ledgers.values() if tracked.has_unwritten_pod_usage]
                await for_each(unwritten, self._write)

    def track(self, group: Key, cluster: Cluster, accountant: Accountant) -> None:
        """Queue a write if the ledger has something new. Call after each of the group's reconciles."""
        owner, job = cluster.controller, None
        if owner and owner.kind == JOBS.kind:
            job = self._context.jobs.get(cluster.key)
        else:
            owner = OwnerReference(CLUSTERS.api_version, CLUSTERS.kind, cluster.name, cluster.uid)
        tracked = _TrackedGroup(group, cluster.key, replace(owner, controller=True), accountant)
        tracked = self._current[group] = self._ledgers.setdefault(tracked.key, tracked)
        if tracked.accountant is not accountant:
            tracked.take_entry()
        tracked.accountant, tracked.released_at, tracked.labels = accountant, math.inf, _labels_of(cluster, job)
        self._note_companions(tracked)
        if tracked.has_unwritten_pod_usage or accountant.ledger.has_companions:
            self._queue.add(tracked.key, WRITE_INTERVAL if tracked.has_unwritten_pod_usage else IDLE_WRITE_INTERVAL)

    def release(self, group: Key) -> None:
        """Stop tracking a group, and write the rest of its usage."""
        if tracked := self._current.pop(group, None):
            tracked.released_at = self._context.clock()
            tracked.take_entry()
            self._queue.add(tracked.key)

    async def finalize(self, job: Job) -> Use:
        """Close a finished job's ledgers, and return its total usage, as far as that can be had.

        Their last writes are only queued, so that none of them can hold up the deletion of the job's cluster.
        """
        ledgers = [tracked for tracked in self._ledgers.values() if tracked.owner.uid == job.uid]
        if monitor := self._monitors.get(job.key):
            with anyio.move_on_after(_FINAL_TIMEOUT):
                await monitor.fresh_view()
        for tracked in ledgers:
            self._note_companions(tracked)
            tracked.accountant.catch_up(monitor.view.snapshot if monitor else None, self._context.clock())
            tracked.take_entry()
            tracked.final = True
            self._queue.add(tracked.key)
        # An entry that is written while the records are read may or may not be in them, and is counted once.
        unwritten = {tracked.group.name: list(tracked.entries) for tracked in ledgers}
        records: dict[str, Record] = {}
        with anyio.move_on_after(_FINAL_TIMEOUT), suppress(ApiError):
            records = await self._records_of(job)
        for group, entries in unwritten.items():
            records[group] = reduce(with_entry, entries, records.get(group, Record()))
        return total(record.totals for record in records.values())

    def _is_being_written(self, owner_uid: str) -> bool:
        return any(tracked.owner.uid == owner_uid for tracked in self._ledgers.values())

    def _note_companions(self, tracked: _TrackedGroup) -> None:
        """The default group's record also has the cluster's scheduler and runner."""
        if tracked.group.name == default_group_name(tracked.cluster.name):
            pods = self._context.workloads.pods.under(tracked.cluster)
            by_role = ((_COMPANIONS.get(pod.metadata.labels.get(COMPONENT_LABEL, "")), pod) for pod in pods)
            tracked.accountant.note_companions([(role, pod) for role, pod in by_role if role], self._context.clock())

    async def _records_of(self, job: Job) -> dict[str, Record]:
        """The job's readable records, by the name of their group."""
        found, _ = await list_objects(self._context.api, STORED_RECORDS, job.namespace, f"{CLUSTER_LABEL}={job.name}")
        records = []
        for stored in found:
            with suppress(UnreadableRecord):
                if stored.run == job.uid:
                    records.append(stored.read(self._context.clock()))
        return {record.group: record for record in records}

    async def _write_when_due(self, key: Key) -> Result:
        if (tracked := self._ledgers.get(key)) is None:
            return DONE
        may_retry, now = await self._write(tracked), self._context.clock()
        if tracked.released_at == math.inf:
            interval = WRITE_INTERVAL if tracked.has_unwritten_pod_usage else IDLE_WRITE_INTERVAL
            return DONE if tracked.final and not tracked.entries else Result(now + interval)
        if tracked.entries and may_retry and now < tracked.released_at + _LAST_WRITE_RETRIED_FOR:
            return Result(now + WRITE_INTERVAL / 10)
        del self._ledgers[key]
        self.history.note_end_of_run(key.namespace)
        return DONE

    async def _write(self, tracked: _TrackedGroup) -> bool:
        """Returns False if another attempt would be of no use."""
        if not (self._retention or self._owner_of(tracked)):
            return False
        async with tracked.lock:
            if tracked.released_at == math.inf:
                self._note_companions(tracked)
                tracked.accountant.catch_up(None, self._context.clock())
                tracked.take_entry()
            try:
                await self._store(tracked)
            except UnreadableRecord as error:
                self._warn(tracked, f"Cannot record the usage of {tracked.group.name}: {error}")
                return False
            except ApiError as error:
                if error.rejected and not error.routine:
                    self._warn(tracked, f"Cannot record the usage of {tracked.group.name}: {error}")
                return not error.rejected
        return True

    async def _store(self, tracked: _TrackedGroup) -> None:
        if not (entries := list(tracked.entries)):
            return
        api = self._context.api
        stored, record = await self._find_record(tracked)
        for entry in entries:
            record = with_entry(record, entry, self._retention)
        record = replace(record, group=tracked.group.name, kind=tracked.owner.kind, labels=tracked.labels)
        self.history.learn(tracked.group.namespace, profile_of(record))
        # The cluster's own labels stay out of the metadata, or Argo CD would take the record for one of its objects.
        labels = {CLUSTER_LABEL: tracked.cluster.name, RUN_LABEL: tracked.owner.uid}
        metadata: Json = {"labels": labels, "ownerReferences": [] if self._retention else [tracked.owner]}
        key, spec = Key(tracked.group.namespace, tracked.name), UsageSpec(tracked.cluster.name, as_json(record))
        if stored is None:
            await api.create(STORED_RECORDS, {"metadata": key._asdict() | metadata, "spec": spec})
        else:
            guard = {"resourceVersion": stored.metadata.resource_version}
            await api.patch(STORED_RECORDS, key, {"metadata": guard | metadata, "spec": spec})
        for entry in entries:
            if entry in tracked.entries:
                tracked.entries.remove(entry)

    async def _find_record(self, tracked: _TrackedGroup) -> tuple[StoredRecord | None, Record]:
        """Chooses the record to continue, and sets `tracked.name`.

        That is the record with the group's name, even an orphaned one. If it is damaged or belongs to another run, it
        stays as it is, and this run uses the spare name from then on.
        """
        api, own_name, spare = self._context.api, tracked.group.name, tracked.key
        if tracked.name != own_name:
            stored = await api.get(STORED_RECORDS, spare)
            if stored or tracked.name:
                tracked.name = spare.name
                return stored, self._content_of(stored)
        stored = await api.get(STORED_RECORDS, tracked.group)
        if stored is None or stored.run in ("", tracked.owner.uid):
            try:
                record = self._content_of(stored)
            except UnreadableRecord as error:
                self._warn(tracked, f"The usage of {own_name} goes to the record {spare.name} from now on: {error}")
            else:
                tracked.name = own_name
                return stored, record
        tracked.name = spare.name
        return None, Record()

    def _content_of(self, stored: StoredRecord | None) -> Record:
        return stored.read(self._context.clock()) if stored else Record()

    def _owner_of(self, tracked: _TrackedGroup) -> Object | None:
        owner: Object | None = self._owners[tracked.owner.kind].get(tracked.cluster)
        return owner if owner and owner.uid == tracked.owner.uid else None

    def _warn(self, tracked: _TrackedGroup, message: str) -> None:
        if message != tracked.last_error and (owner := self._owner_of(tracked)):
            tracked.last_error, resource = message, self._owners[tracked.owner.kind].resource
            self._context.recorder.post(resource, owner, events.usage_not_recorded(message))


def _labels_of(cluster: Cluster, job: Job | None) -> Labels:
    labels = cluster.metadata.labels | (job.metadata.labels if job else {})
    theirs = (pair for pair in labels.items() if pair[0] not in (CLUSTER_LABEL, COMPONENT_LABEL))
    return tuple(sorted(theirs, key=lambda pair: (len(pair[0]), pair))[:MOST_LABELS])
