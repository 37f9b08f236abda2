"""Writes statuses in the background: only on a difference, and only the latest of a quick succession."""

from typing import Generic, NoReturn, TypeVar

from msgspec.structs import replace

from dask_autoscaler.kube.cache import Cache
from dask_autoscaler.kube.events import Recorder
from dask_autoscaler.kube.resources import T
from dask_autoscaler.model.clock import Clock
from dask_autoscaler.model.event import Event
from dask_autoscaler.model.objects import Condition, Key, Object, find_condition, instant
from dask_autoscaler.runtime.queue import DONE, Result, WorkQueue
from dask_operator.resources.common import Status, as_json

S = TypeVar("S", bound=Status)

CHANGE_DELAY = 0.5
WORDING_DELAY = 3.0
# A False here is worth a Warning, but for the reasons of which Kubernetes warns, or we do each time that it happens.
_ALARMING = ("Accepted", "PodsHealthy", "TasksRunnable", "SeesGraph")
_TOLD_ELSEWHERE = ("Unschedulable", "WorkerDied", "JoinTimeout")


class StatusWriter(Generic[T]):
    """The one writer of one kind's statuses. A condition that newly goes wrong is also posted as a Warning."""

    def __init__(self, cache: Cache[T], recorder: Recorder, clock: Clock) -> None:
        self._cache, self._recorder, self._clock = cache, recorder, clock
        self._latest: dict[Key, tuple[str, Status]] = {}
        self._queue = WorkQueue(f"status of {cache.resource.kind}", clock, at_once=2)
        cache.listen(self._on_change)

    async def run(self) -> NoReturn:
        await self._queue.run(self._flush)

    def publish(self, target: T, status: Status, *, urgent: bool = False) -> None:
        status = _stamped(status, target, self._clock())
        self._latest[target.key] = (target.uid, status)
        current = _status_of(self._cache.get(target.key) or target)
        if status != current:
            delay = WORDING_DELAY if _without_words(status) == _without_words(current) else CHANGE_DELAY
            self._queue.debounce(target.key, 0 if urgent else delay)

    async def write(self, target: T, status: Status) -> T:
        """For a status that later steps depend on: it is stored when this returns, or an error is raised."""
        return await self._store(target, _stamped(status, target, self._clock()))

    def _on_change(self, changed: T) -> None:
        """It may have gone, or have a status other than our latest: someone else's, or one that was in flight."""
        latest = self._latest.get(changed.key)
        if latest and (self._cache.get(changed.key) is None or latest[1] != _status_of(changed)):
            self._queue.debounce(changed.key, CHANGE_DELAY)

    async def _flush(self, key: Key) -> Result:
        await self._cache.refresh(key.namespace)
        target, latest = self._cache.get(key), self._latest.get(key)
        if target and latest and target.uid == latest[0]:
            await self._store(target, latest[1])
        else:
            self._latest.pop(key, None)
        return DONE

    async def _store(self, target: T, status: Status) -> T:
        before = _status_of(target)
        status = replace(status, conditions=tuple(_dated(each, before, self._clock()) for each in status.conditions))
        if status == before:
            return target
        written = await self._cache.replace(target, {"/status": status}, subresource="status")
        for condition in status.conditions:
            if _is_new_alarm(condition, find_condition(before.conditions, condition.type)):
                self._recorder.post(self._cache.resource, target, Event(condition.reason, condition.message, True))
        return written


def _status_of(target: Object) -> Status:
    status: Status = getattr(target, "status")  # noqa: B009
    return status


def _stamped(status: S, target: Object, now: float) -> S:
    generation, before = target.metadata.generation, _status_of(target)
    conditions = tuple(_dated(replace(each, observed_generation=generation), before, now) for each in status.conditions)
    return replace(status, observed_generation=generation, conditions=conditions)


def _dated(condition: Condition, before: Status, now: float) -> Condition:
    last = find_condition(before.conditions, condition.type)
    since = last.last_transition_time if last and last.status == condition.status else None
    return replace(condition, last_transition_time=since or instant(now))


def _without_words(status: Status) -> object:
    fields = {key: value for key, value in as_json(status).items() if key not in ("reason", "conditions", "pods")}
    pods = [(pod.name, pod.state) for pod in getattr(status, "pods", ())]
    return fields, pods, [(each.type, each.status, each.reason) for each in status.conditions]


def _is_new_alarm(condition: Condition, last: Condition | None) -> bool:
    alarming = condition.type in _ALARMING and condition.status == "False" and condition.reason not in _TOLD_ELSEWHERE
    alarming |= condition.reason == "SchedulerUpdateFailed"
    return alarming and (last is None or last.reason != condition.reason)
