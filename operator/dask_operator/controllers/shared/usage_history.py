"""Keeps each namespace's history: folds the records of ended runs into sums, and remembers what they learnt."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import NoReturn

from dask_autoscaler.kube.api import ApiError
from dask_autoscaler.kube.cache import list_objects
from dask_autoscaler.kube.objects import Json, Key
from dask_autoscaler.runtime.queue import DONE, Result, WorkQueue
from dask_autoscaler.sizing.profile import WorkloadProfile
from dask_autoscaler.usage.history import NamespaceHistory, compacted_sums, profile_of, sums_of, with_profile
from dask_autoscaler.usage.record import Record
from dask_operator.controllers.shared.base import Context
from dask_operator.resources.common import as_json
from dask_operator.resources.usage import (
    HISTORY_NAME,
    RUN_LABEL,
    STORED_RECORDS,
    StoredRecord,
    UnreadableRecord,
    UsageSpec,
)

logger = logging.getLogger(__name__)

# The latest runs keep their records, up to this number and size. Above either, records are folded until half
# is left, so that folds are rare.
MOST_DETAILED, MOST_DETAILED_BYTES = 60, 1_000_000
_MOST_PER_FOLD = 500
_REVIEW_DELAY, _REVIEW_INTERVAL = 10.0, 3600.0


class UsageHistory:
    """Folds records in two steps, so that none counts twice after a crash.

    One write stores their sums together with their UIDs, which readers then skip. The records are deleted after that.
    """

    def __init__(self, context: Context, is_being_written: Callable[[str], bool]) -> None:
        """`is_being_written` takes the UID of a cluster or job."""
        self._context, self._is_being_written = context, is_being_written
        self._retention = context.options.usage_retention
        self._queue = WorkQueue("usage history", context.clock, at_once=1)
        # By namespace, and then by workload key.
        self._profiles: dict[str, dict[str, WorkloadProfile]] = defaultdict(dict)

    async def run(self) -> NoReturn:
        for namespace in self._context.options.namespaces:
            self._queue.add(Key(namespace, ""))
        await self._queue.run(self._review)

    def workload_profile(self, namespace: str, workload_key: str) -> WorkloadProfile:
        return self._profiles.get(namespace, {}).get(workload_key) or WorkloadProfile()

    def learn(self, namespace: str, workload_profile: WorkloadProfile) -> None:
        if workload_profile.likeness and workload_profile.until > self._context.clock() - self._retention:
            self._profiles[namespace] = with_profile(self._profiles[namespace], workload_profile)

    def note_end_of_run(self, namespace: str) -> None:
        if self._retention:
            self._queue.add(Key(namespace, ""), _REVIEW_DELAY)

    async def _review(self, scope: Key) -> Result:
        """The first review of an operator that watches every namespace covers them all, with one list."""
        try:
            found, _ = await list_objects(self._context.api, STORED_RECORDS, scope.namespace, "")
        except ApiError as error:
            if error.rejected or error.routine:
                return DONE
            raise
        by_namespace = defaultdict(list)
        for record in found:
            by_namespace[record.namespace].append(record)
        if not found:
            self._profiles.pop(scope.namespace, None)
        for namespace, records in by_namespace.items():
            delay = _REVIEW_INTERVAL
            try:
                await self._fold_namespace(namespace, records)
            except UnreadableRecord as error:
                logger.warning("the history of namespace %s is not kept up: %s", namespace, error)
            except ApiError as error:
                logger.warning("the history of namespace %s could not be written: %s", namespace, error)
                delay = _REVIEW_INTERVAL if error.rejected else _REVIEW_DELAY
            self._queue.add(Key(namespace, ""), delay)
        return DONE

    async def _fold_namespace(self, namespace: str, found: Sequence[StoredRecord]) -> None:
        now = self._context.clock()
        horizon = now - self._retention
        stored = next((record for record in found if record.is_history), None)
        history = stored.read_history(now) if stored else NamespaceHistory()
        already_folded = [record for record in found if record.uid in history.folded]
        unfolded = [record for record in found if not record.is_history and record not in already_folded]
        ended = await self._ended(unfolded, now)

        self._profiles[namespace] = {
            workload_key: workload_profile
            for workload_key, workload_profile in self._profiles[namespace].items()
            if workload_profile.until > horizon
        }
        for workload_profile in (*history.experiences, *(profile_of(record) for _, record in reversed(ended))):
            self.learn(namespace, workload_profile)

        folding = _due_for_folding(ended, horizon)[-_MOST_PER_FOLD:]
        to_delete = [*already_folded, *(record for record, _ in folding)]
        if folding or any(row.until <= horizon for row in history.sums):
            rows = list(history.sums)
            for record, content in folding:
                rows += sums_of(content, record.spec.cluster, content.group, daily=True)
            history = NamespaceHistory(
                sums=compacted_sums(rows, horizon),
                experiences=tuple(self._profiles[namespace].values()),
                folded=tuple(record.uid for record in to_delete),
            )
            stored = await self._write(namespace, stored, history) if stored or history.sums else None
        if stored and not history.sums:
            to_delete.append(stored)
        for record in to_delete:
            await self._delete(record)
        if len(folding) == _MOST_PER_FOLD:
            self._queue.add(Key(namespace, ""))

    async def _ended(self, records: Sequence[StoredRecord], now: float) -> list[tuple[StoredRecord, Record]]:
        """The latest first. A record that cannot be read stays where it is, and `report` names it."""
        ended = []
        for stored in records:
            with suppress(UnreadableRecord):
                if stored.controller and self._retention:
                    stored = await self._disown(stored, stored.read(now))
                if not stored.controller and not self._is_running(stored):
                    ended.append((stored, stored.read(now)))
        return sorted(ended, key=lambda pair: pair[1].until, reverse=True)

    def _is_running(self, record: StoredRecord) -> bool:
        key = Key(record.namespace, record.spec.cluster)
        cluster, job = self._context.clusters.get(key), self._context.jobs.get(key)
        if cluster and record.run in ("", cluster.uid, cluster.controller and cluster.controller.uid):
            return True
        return bool(job and job.uid == record.run and not job.status.finished) or self._is_being_written(record.run)

    async def _disown(self, stored: StoredRecord, record: Record) -> StoredRecord:
        """Removes the owner from a record that was written with no retention, so that it outlasts its cluster."""
        metadata = {"uid": stored.uid, "ownerReferences": None, "labels": {RUN_LABEL: stored.run}}
        change: Json = {"metadata": metadata, "spec": {"record": {"kind": record.kind}}}
        return await self._context.api.patch(STORED_RECORDS, stored.key, change)

    async def _write(self, namespace: str, stored: StoredRecord | None, history: NamespaceHistory) -> StoredRecord:
        api, spec = self._context.api, UsageSpec("", as_json(history))
        if stored is None:
            return await api.create(STORED_RECORDS, {"metadata": Key(namespace, HISTORY_NAME)._asdict(), "spec": spec})
        guard = {"resourceVersion": stored.metadata.resource_version}
        return await api.patch(STORED_RECORDS, stored.key, {"metadata": guard, "spec": spec})

    async def _delete(self, stored: StoredRecord) -> None:
        body = {"preconditions": {"uid": stored.uid}}
        await self._context.api.request("DELETE", STORED_RECORDS.path(*stored.key), body)


def _due_for_folding(ended: Sequence[tuple[StoredRecord, Record]], horizon: float) -> list[tuple[StoredRecord, Record]]:
    """Of `ended`, which has the latest first: those that have expired, and those for which there is no room."""
    total_sizes = list(accumulate(len(stored.spec.record) for stored, _ in ended))
    kept = len(ended)
    if kept > MOST_DETAILED or (total_sizes and total_sizes[-1] > MOST_DETAILED_BYTES):
        kept = min(sum(size <= MOST_DETAILED_BYTES / 2 for size in total_sizes), MOST_DETAILED // 2)
    return [pair for index, pair in enumerate(ended) if index >= kept or pair[1].until <= horizon]
