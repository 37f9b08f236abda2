"""Records what each worker was doing when it stopped unasked, and finds out whether it was killed for its memory."""

from __future__ import annotations

import asyncio
import bisect
import pickle
import time
from collections import deque
from typing import Any

from distributed.core import rpc

from dask_autoscaler.probe.contract import MOST_DEATHS
from dask_autoscaler.probe.exposure import Exposure
from dask_autoscaler.probe.feature import Feature
from dask_autoscaler.probe.meter import UNASKED, Meter

MOST_FUNCTIONS = 20
LONGEST_NAME = 200
_DEATH_KEPT_FOR = 60.0
_NANNY_TIMEOUT = 5.0
# A nanny usually answers within this time, so a reading waits that long for it.
_NANNY_WAIT = 0.3
# Runs in the nanny. Returns its ID, for how long it has been monitoring itself, the last process that it killed, and
# the container's count of kills by the kernel.
_NANNY_QUESTION = """lambda dask_worker: [
    dask_worker.id,
    __import__("time").time() - dask_worker.monitor.quantities["time"][0],
    dask_worker.memory_manager._last_terminated_pid,
    sum(
        int(line.split()[1])
        for name in ("memory.events", "memory/memory.oom_control")
        for path in __import__("pathlib").Path("/sys/fs/cgroup").glob(name)
        for line in path.read_text().splitlines()
        if line.startswith("oom_kill ")
    ),
]"""


class _NannyQuestion:
    """Unpickles to a function, whatever the nanny's version of Python."""

    def __reduce__(self) -> tuple[Any, ...]:
        return eval, (_NANNY_QUESTION,)


def possibly_running(worker: Any) -> list[Any]:
    """A task can start and kill its worker between two heartbeats, so any that could have had a free thread counts.

    A worker starts the most urgent of the tasks that it has been sent so far, and whose inputs it has.
    """
    running = [task for task in {*worker.executing, *worker.long_running} if task in worker.processing]
    free_threads = worker.nthreads - sum(task not in worker.long_running for task in running)
    ready_before: list[Any] = []
    for task in sorted(worker.processing.difference(running), key=lambda task: task.run_id):
        if bisect.bisect(ready_before, task.priority) < free_threads:
            running.append(task)
            if worker.needs_what.keys().isdisjoint(task.dependencies):
                bisect.insort(ready_before, task.priority)
    return running


def input_bytes(task: Any) -> int:
    return sum(each.get_nbytes() for each in task.dependencies)


class Deaths(Feature):
    """Each record has the fields of `model.memory.Death`."""

    handlers = ("deaths",)

    def __init__(self, scheduler: Any, meter: Meter, exposure: Exposure) -> None:
        super().__init__(scheduler)
        self._meter, self._exposure = meter, exposure
        self._records: deque[dict[str, Any]] = deque(maxlen=MOST_DEATHS)
        self._inquiries: set[asyncio.Future[None]] = set()
        # For each of the latest deaths: the keys of the tasks that may have been running.
        self._suspects: deque[set[Any]] = deque(maxlen=MOST_DEATHS)
        # By the ID of each nanny that has been asked. Its address may pass to a new container, which counts from 0.
        self._kernel_kills: dict[str, int] = {}
        # For a worker that its nanny has killed, until the scheduler removes it.
        self._bytes_at_kill: dict[str, int] = {}
        self._workers: dict[str, Any] = {}
        # For a worker that is being removed: the tasks that it may have been running, how many it can run at once,
        # and how many results went with it if Dask says so.
        self._losses: dict[str, tuple[list[Any], int, int | None]] = {}

    def start(self) -> None:
        self._workers = dict(self.scheduler.workers)
        self.on_stop.callback(lambda: [inquiry.cancel() for inquiry in self._inquiries])

    async def deaths(self) -> dict[str, Any]:
        if self._inquiries:
            await asyncio.wait(self._inquiries, timeout=_NANNY_WAIT)
        now = time.time()
        recent = [each for each in self._records if now < each["time"] + _DEATH_KEPT_FOR]
        return {"time": now, "deaths": recent}

    def add_worker(self, scheduler: Any, worker: str) -> None:
        self._workers[worker] = scheduler.workers[worker]

    def log_event(self, topic: Any, msg: Any) -> None:
        if topic == "worker-restart-memory":
            self._note_kill_by_nanny(msg["worker"], int(msg["rss"]))
        elif address := departing_worker(topic, msg):
            worker, is_told = self._workers[address], "lost-scattered-tasks" in msg
            results = len(msg["lost-computed-tasks"] | msg["lost-scattered-tasks"]) if is_told else None
            self._losses[address] = possibly_running(worker), worker.nthreads + len(worker.long_running), results

    def remove_worker(self, scheduler: Any, worker: str, *, stimulus_id: str, **kwargs: Any) -> None:
        state = self._workers.pop(worker)
        running, slots, lost_results = self._losses.pop(worker, ([], 0, None))
        bytes_at_kill = self._bytes_at_kill.pop(worker, None)
        if not str(stimulus_id).startswith(UNASKED):
            return
        suspects = {task.key for task in running}
        record = {
            "number": self._records[-1]["number"] + 1 if self._records else 1,
            "address": worker,
            "name": str(state.name)[:LONGEST_NAME],
            "time": time.time(),
            "closed": not self._meter.has_died(worker),
            "memory_limit": int(state.memory_limit or 0),
            "process_bytes": int(state.metrics.get("memory", 0)),
            "running": min(len(running), slots),
            "functions": sorted({str(task.prefix.name)[:LONGEST_NAME] for task in running})[:MOST_FUNCTIONS],
            "lost_results": lost_results,
            "saved_results": self._exposure.saved.get(worker, 0),
            "repeated": any(suspects & earlier for earlier in self._suspects),
        }
        self._records.append(record)
        if not record["closed"]:
            self._suspects.append(suspects)
        if bytes_at_kill is not None:
            self._note_kill_by_nanny(worker, bytes_at_kill)
        elif state.nanny and not record["closed"]:
            inquiry = asyncio.ensure_future(self._ask_nanny(state, record))
            self._inquiries.add(inquiry)
            inquiry.add_done_callback(self._inquiries.discard)

    def _note_kill_by_nanny(self, address: str, process_bytes: int) -> None:
        """The nanny's report can come before or after the worker has left. With a fixed port, its address is reused."""
        if address in self._workers:
            self._bytes_at_kill[address] = process_bytes
        elif record := next((each for each in reversed(self._records) if each["address"] == address), None):
            record.update(killer="nanny", process_bytes=process_bytes)

    async def _ask_nanny(self, worker: Any, record: dict[str, Any]) -> None:
        """With cgroup v1 the kernel kills only the worker's process, and the pod's status shows nothing of that."""
        try:
            async with rpc(worker.nanny, connection_args=self.scheduler.connection_args) as nanny:
                reply = await asyncio.wait_for(nanny.run(function=pickle.dumps(_NannyQuestion(), 4)), _NANNY_TIMEOUT)
            nanny_id, nanny_age, last_killed, kernel_kills = reply["result"]
        except Exception:  # the nanny has gone too, or does not take `run`: the pod's status may still tell
            return
        if nanny_age < time.time() - worker.last_seen:
            return  # the container has restarted, and this is a new nanny on the same port
        by_kernel = kernel_kills > self._kernel_kills.get(nanny_id, 0)
        self._kernel_kills = dict([*self._kernel_kills.items(), (nanny_id, kernel_kills)][-10 * MOST_DEATHS :])
        record.setdefault("killer", "nanny" if last_killed == worker.pid else "kernel" if by_kernel else "other")


def departing_worker(topic: Any, msg: Any) -> str | None:
    """Dask logs this event while the worker still has its tasks. By the `remove_worker` hook they have been moved."""
    is_departure = topic == "all" and isinstance(msg, dict) and msg.get("action") == "remove-worker"
    return msg.get("worker") if is_departure else None
