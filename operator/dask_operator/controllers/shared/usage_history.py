"""Keeps each namespace's history: folds the records of ended runs into sums, and remembers what they learnt."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import NoReturn

from dask_autoscaler.kube.api import ApiError
from dask_autoscaler.kube.cache import list_objects
from dask_autoscaler.model.experience import Experience
from dask_autoscaler.model.objects import Json, Key
from dask_autoscaler.runtime.queue import DONE, Result, WorkQueue
from dask_autoscaler.usage.history import NamespaceHistory, compacted_sums, experience_of, sums_of, with_experience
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

# The latest runs keep their detail, up to so many records and bytes. A fold goes down to half, so that folds are rare.
MOST_DETAILED, MOST_DETAILED_BYTES = 60, 1_000_000
_MOST_PER_FOLD = 500
_REVIEW_DELAY, _REVIEW_INTERVAL = 10.0, 3600.0


class UsageHistory:
    """A fold writes the sums and the folded records' UIDs at once, and deletes those after. So none counts twice."""

    def __init__(self, context: Context, is_being_written: Callable[[str], bool]) -> None:
        """`is_being_written` takes the UID of a cluster or job."""
        self._context, self._retention, self._is_being_written = (
            context,
            context.options.usage_retention,
            is_being_written,
        )
        self._queue = WorkQueue("usage history", context.clock, at_once=1)
        # By namespace, and then by likeness.
        self._experiences: dict[str, dict[str, Experience]] = defaultdict(dict)

    async def run(self) -> NoReturn:
        for namespace in self._context.options.namespaces:
            self._queue.add(Key(namespace, ""))
        await self._queue.run(self._review)

    def experience(self, namespace: str, workload_key: str) -> Experience:
        return self._experiences.get(namespace, {}).get(workload_key) or Experience()

    def learn(self, namespace: str, experience: Experience) -> None:
        if experience.likeness and experience.until > self._context.clock() - self._retention:
            self._experiences[namespace] = with_experience(self._experiences[namespace], experience)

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
            self._experiences.pop(scope.namespace, None)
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
        now, stored = self._context.clock(), next((item for item in found if item.is_history), None)
        history, horizon = stored.read_history(now) if stored else NamespaceHistory(), now - self._retention
        left_over = [item for item in found if item.uid in history.folded]
        ended = await self._ended([item for item in found if not item.is_history and item not in left_over], now)
        self._experiences[namespace] = {
            workload_key: experience
            for workload_key, experience in self._experiences[namespace].items()
            if experience.until > horizon
        }
        for experience in (*history.experiences, *(experience_of(record) for _, record in reversed(ended))):
            self.learn(namespace, experience)

        folding = _due_for_folding(ended, horizon)[-_MOST_PER_FOLD:]
        if folding or any(row.until <= horizon for row in history.sums):
            rows = (
                row for item, record in folding for row in sums_of(record, item.spec.cluster, record.group, daily=True)
            )
            history = NamespaceHistory(
                sums=compacted_sums([*history.sums, *rows], horizon),
                experiences=tuple(self._experiences[namespace].values()),
                folded=tuple(item.uid for item in (*left_over, *(item for item, _ in folding))),
            )
            stored = await self._write(namespace, stored, history) if stored or history.sums else None
        for item in (*left_over, *(item for item, _ in folding), *([stored] if stored and not history.sums else ())):
            await self._delete(item)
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
        """A record that was written with no retention would go with its owner."""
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
    sizes = list(accumulate(len(stored.spec.record) for stored, _ in ended))
    is_full = len(ended) > MOST_DETAILED or (sizes and sizes[-1] > MOST_DETAILED_BYTES)
    kept = min(sum(size <= MOST_DETAILED_BYTES / 2 for size in sizes), MOST_DETAILED // 2) if is_full else len(ended)
    return [pair for index, pair in enumerate(ended) if index >= kept or pair[1].until <= horizon]
