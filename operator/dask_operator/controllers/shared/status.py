"""Writes statuses in the background. An unchanged status is not written, and quick changes share one write."""

from typing import Generic, NoReturn, TypeVar

from msgspec.structs import replace

from dask_autoscaler.clock import Clock
from dask_autoscaler.events import warning_of
from dask_autoscaler.kube.cache import Cache
from dask_autoscaler.kube.events import Recorder
from dask_autoscaler.kube.objects import Condition, Key, Object, find_condition, instant
from dask_autoscaler.kube.resources import T
from dask_autoscaler.problems import Problem
from dask_autoscaler.runtime.queue import DONE, Result, WorkQueue
from dask_operator.resources.common import Status, as_json

S = TypeVar("S", bound=Status)

CHANGE_DELAY = 0.5
# For a status in which only messages have changed.
MESSAGE_DELAY = 3.0
# A Warning Event is posted when one of these conditions becomes False, or gets another reason while False...
_WARN_IF_FALSE = ("Accepted", "PodsHealthy", "TasksRunnable", "SeesGraph", "MemoryRecovery")
# ...unless the reason has Events of its own, from Kubernetes or from us, or is only a wait for admission.
_REASONS_WITHOUT_WARNING = ("Unschedulable", "WorkerDied", "WorkerPaused", "JoinTimeout", "SchedulingGated")
# These get one whatever their condition.
_REASONS_WITH_WARNING = ("SchedulerUpdateFailed", "PolicyNotWritten", "HostNetwork")


class StatusWriter(Generic[T]):
    """The only writer of one kind's statuses. It also posts a Warning Event when a condition goes bad."""

    def __init__(self, cache: Cache[T], recorder: Recorder, clock: Clock) -> None:
        self._cache, self._recorder, self._clock = cache, recorder, clock
        self._latest: dict[Key, tuple[str, Status]] = {}
        self._queue = WorkQueue(f"status of {cache.resource.kind}", clock, at_once=2)
        cache.listen(self._on_change)

    async def run(self) -> NoReturn:
        await self._queue.run(self._flush)

    def publish(self, target: T, status: Status, *, urgent: bool = False) -> None:
        status = _with_generation(status, target, self._clock())
        self._latest[target.key] = (target.uid, status)
        current = _status_of(self._cache.get(target.key) or target)
        if status != current:
            delay = MESSAGE_DELAY if _without_messages(status) == _without_messages(current) else CHANGE_DELAY
            self._queue.debounce(target.key, 0 if urgent else delay)

    async def write(self, target: T, status: Status) -> T:
        """Store the status now, or raise. For a status that later steps depend on."""
        return await self._store(target, _with_generation(status, target, self._clock()))

    def _on_change(self, changed: T) -> None:
        """Flush if the object was deleted, or if someone else's write, or an older one of ours, replaced the status."""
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
        status = _with_transition_times(status, before, self._clock())
        if status == before:
            return target
        written = await self._cache.replace(target, {"/status": status}, subresource="status")
        for condition in status.conditions:
            if _needs_warning(condition, find_condition(before.conditions, condition.type)):
                self._recorder.post(
                    self._cache.resource, target, warning_of(Problem(condition.reason, condition.message))
                )
        return written


def _status_of(target: Object) -> Status:
    status: Status = getattr(target, "status")  # noqa: B009
    return status


def _with_generation(status: S, target: Object, now: float) -> S:
    generation = target.metadata.generation
    conditions = tuple(replace(condition, observed_generation=generation) for condition in status.conditions)
    status = replace(status, observed_generation=generation, conditions=conditions)
    return _with_transition_times(status, _status_of(target), now)


def _with_transition_times(status: S, before: Status, now: float) -> S:
    def timed(condition: Condition) -> Condition:
        last = find_condition(before.conditions, condition.type)
        since = last.last_transition_time if last and last.status == condition.status else None
        return replace(condition, last_transition_time=since or instant(now))

    return replace(status, conditions=tuple(map(timed, status.conditions)))


def _without_messages(status: Status) -> object:
    fields = {key: value for key, value in as_json(status).items() if key not in ("reason", "conditions", "pods")}
    pods = [(pod.name, pod.state) for pod in getattr(status, "pods", ())]
    return fields, pods, [(condition.type, condition.status, condition.reason) for condition in status.conditions]


def _needs_warning(condition: Condition, last: Condition | None) -> bool:
    if (last and last.reason == condition.reason) or condition.reason in _REASONS_WITHOUT_WARNING:
        return False
    is_bad = condition.type in _WARN_IF_FALSE and condition.status == "False"
    return is_bad or condition.reason in _REASONS_WITH_WARNING
