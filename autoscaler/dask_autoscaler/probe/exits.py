"""The one record of the workers that have left: who, why, and with what. Other features learn of an exit from here.

Dask tells of an exit twice. It logs an event while the worker still has its tasks, and calls `remove_worker` once they
have been moved. Features get the first as `worker_leaving`, and the second as `worker_left`.
"""

from __future__ import annotations

import asyncio
import bisect
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from .contract import LONGEST_NAME, MOST_DEATHS, MOST_EXITS
from .feature import Feature
from .remote import pickled_lambda, run_at
from .starts import FAILED_START, start_error, user_plugins

# The stimuli with which the scheduler removes a worker that nobody asked to leave.
_UNASKED = ("handle-worker-cleanup", "nanny-close", "send-all-comm-fail", "worker-send-comm-fail")
# Those with which a worker is retired at its own wish, as at the end of its `--lifetime`.
_OWN_WISH = ("worker-close-gracefully", FAILED_START)
_MOST_NAMES = 20
_DEATH_KEPT_FOR = 60.0
# Nothing else shows why the pod of such a worker has none, so this outlasts the pod.
_PLUGIN_FAILURE_KEPT_FOR = 3600.0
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


@dataclass
class WorkerExit:
    """One worker that is leaving or has left. It refers to none of Dask's objects, so it keeps none alive."""

    address: str
    # Nobody asked it to leave, and it did or did not close in good order, as it does on SIGTERM.
    unasked: bool = False
    closed: bool = False
    # The tasks that it had been given. How many could have been running at once, and the keys and functions of those.
    assigned: int = 0
    running: int = 0
    suspects: set[Any] = field(default_factory=set)
    functions: list[str] = field(default_factory=list)
    # Schedulers of early 2024 do not say how many results were lost.
    lost_results: int | None = None
    saved_results: int = 0
    # For one that left unasked: the fields of `scheduler.isolation.Death` that are not above.
    details: dict[str, Any] = field(default_factory=dict)
    # For one that could not load the users' plugins: the class of the exception, and those plugins.
    start_error: str = ""
    plugins: dict[str, int] = field(default_factory=dict)

    @property
    def died(self) -> bool:
        return self.unasked and not self.closed

    @property
    def listed_until(self) -> float:
        return float(self.details["time"]) + (_PLUGIN_FAILURE_KEPT_FOR if self.plugins else _DEATH_KEPT_FOR)

    def note_losses(self, event: Mapping[str, Any]) -> None:
        if "lost-scattered-tasks" in event:
            self.assigned = len(event["processing-tasks"])
            self.lost_results = len(event["lost-computed-tasks"] | event["lost-scattered-tasks"])


class WorkerExits(Feature):
    """For a worker that died, it also finds out whether it was killed for its memory."""

    def __init__(self, scheduler: Any, notify: Callable[..., None]) -> None:
        """`notify(hook, *arguments)` calls a hook of every feature."""
        super().__init__(scheduler)
        self._notify = notify
        self.records: deque[WorkerExit] = deque(maxlen=MOST_EXITS)
        self._deaths: deque[WorkerExit] = deque(maxlen=MOST_DEATHS)
        # By address: each worker's state, which Dask drops before it tells us, and what is known before it has left.
        self._workers: dict[str, Any] = {}
        self._pending: dict[str, WorkerExit] = {}
        self._inquiries: set[asyncio.Future[None]] = set()
        # By the ID of each nanny that has been asked. Its address may pass to a new container, which counts from 0.
        self._kernel_kills: dict[str, int] = {}

    def start(self) -> None:
        self._workers = dict(self.scheduler.workers)
        self.on_stop.callback(lambda: [inquiry.cancel() for inquiry in self._inquiries])
        # A drain may have begun under another probe, and Dask's log still says what its worker took with it.
        for _, event in () if self.records else self.scheduler.get_events("all")[-MOST_EXITS:]:
            if _is_exit(event):
                self.records.append(WorkerExit(event["worker"]))
                self.records[-1].note_losses(event)

    def losses(self) -> dict[str, tuple[int, int, int]]:
        """A `scheduler.snapshot.Exit` for each worker of which Dask said what went with it."""
        return {
            each.address: (each.assigned, each.lost_results, each.saved_results)
            for each in self.records
            if each.lost_results is not None
        }

    async def wait_for_nannies(self) -> None:
        if self._inquiries:
            await asyncio.wait(self._inquiries, timeout=_NANNY_WAIT)

    def deaths(self) -> dict[str, Any]:
        """A `scheduler.isolation.Death` for each worker that has lately left unasked."""
        now = time.time()
        return {"time": now, "deaths": [self._describe(each) for each in self._deaths if now < each.listed_until]}

    def _describe(self, record: WorkerExit) -> dict[str, Any]:
        shown = "address", "closed", "running", "functions", "lost_results", "saved_results"
        death = {key: vars(record)[key] for key in shown} | record.details
        if record.plugins:
            names = [name[:LONGEST_NAME] for name in record.plugins][:_MOST_NAMES]
            is_withdrawn = not record.plugins.items() <= user_plugins(self.scheduler).items()
            death["plugin_failure"] = names, record.start_error, is_withdrawn
        return death

    def add_worker(self, scheduler: Any, worker: str) -> None:
        self._workers[worker] = scheduler.workers[worker]

    def log_event(self, topic: Any, msg: Any) -> None:
        if topic == "worker-restart-memory":
            self._note_kill_by_nanny(msg["worker"], int(msg["rss"]))
        elif topic == "all" and _is_exit(msg):
            self._note_leaving(self._workers[msg["worker"]], msg)
        elif isinstance(msg, dict) and msg.get("action") == "closing-worker" and topic in self.scheduler.workers:
            record = self._pending_exit(topic)
            record.closed, record.start_error = True, start_error(msg)
            record.plugins = user_plugins(self.scheduler) if record.start_error else {}

    def note_removal(self, address: str, stimulus: str) -> None:
        """Nothing here can fail, so the other features hear of each exit even while this one has failed."""
        record = self._pending.pop(address, None) or WorkerExit(address)
        record.unasked = stimulus.startswith(_UNASKED + _OWN_WISH)
        record.closed |= stimulus.startswith(_OWN_WISH)
        self.records.append(record)
        self._notify("worker_left", record)

    def worker_left(self, record: WorkerExit) -> None:
        worker = self._workers.pop(record.address)
        if not record.unasked:
            return
        known_from_nanny = record.details
        record.details = {
            "number": self._deaths[-1].details["number"] + 1 if self._deaths else 1,
            "name": str(worker.name)[:LONGEST_NAME],
            "time": time.time(),
            "memory_limit": int(worker.memory_limit or 0),
            "process_bytes": int(worker.metrics.get("memory", 0)),
            "repeated": any(earlier.died and record.suspects & earlier.suspects for earlier in self._deaths),
            **known_from_nanny,
        }
        self._deaths.append(record)
        if record.died and worker.nanny and not known_from_nanny:
            inquiry = asyncio.ensure_future(self._ask_nanny(worker, record))
            self._inquiries.add(inquiry)
            inquiry.add_done_callback(self._inquiries.discard)

    def _pending_exit(self, address: str) -> WorkerExit:
        return self._pending.setdefault(address, WorkerExit(address))

    def _note_leaving(self, worker: Any, event: Mapping[str, Any]) -> None:
        record, running = self._pending_exit(worker.address), possibly_running(worker)
        record.note_losses(event)
        record.running = min(len(running), worker.nthreads + len(worker.long_running))
        record.suspects = {task.key for task in running}
        record.functions = sorted({str(task.prefix.name)[:LONGEST_NAME] for task in running})[:_MOST_NAMES]
        self._notify("worker_leaving", worker, running)

    def _note_kill_by_nanny(self, address: str, process_bytes: int) -> None:
        """The nanny's report can come before or after the worker has left. With a fixed port, its address is reused."""
        latest_death = next((each for each in reversed(self._deaths) if each.address == address), None)
        if record := self._pending_exit(address) if address in self._workers else latest_death:
            record.details.update(killer="nanny", process_bytes=process_bytes)

    async def _ask_nanny(self, worker: Any, record: WorkerExit) -> None:
        """With cgroup v1 the kernel kills only the worker's process, and the pod's status shows nothing of that."""
        answer = run_at(self.scheduler, worker.nanny, pickled_lambda(_NANNY_QUESTION))
        try:
            nanny_id, nanny_age, last_killed, kernel_kills = await asyncio.wait_for(answer, _NANNY_TIMEOUT)
        except Exception:  # the nanny has gone too, or does not take `run`: the pod's status may still tell
            return
        if nanny_age < time.time() - worker.last_seen:
            return  # the container has restarted, and this is a new nanny on the same port
        by_kernel = kernel_kills > self._kernel_kills.get(nanny_id, 0)
        self._kernel_kills = dict([*self._kernel_kills.items(), (nanny_id, kernel_kills)][-10 * MOST_DEATHS :])
        killer = "nanny" if last_killed == worker.pid else "kernel" if by_kernel else "other"
        record.details.setdefault("killer", killer)


def _is_exit(event: Any) -> bool:
    return isinstance(event, dict) and event.get("action") == "remove-worker" and "worker" in event
