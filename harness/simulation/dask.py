"""A Dask whose workers hang, pause and crash, and which writes down whatever is lost."""

import heapq
import math
from collections import defaultdict, deque
from collections.abc import Sequence
from functools import partial

from dask_autoscaler.scheduler.snapshot import Exit
from dask_autoscaler.simulation.dask import SimDask, seconds_to_copy
from dask_autoscaler.simulation.loop import Timeline, sleep
from dask_autoscaler.simulation.scheduler import IDLE_PROCESS_BYTES
from dask_autoscaler.simulation.tasks import SimShuffle, SimTask, SimWorker
from harness.simulation.records import Ending, Loss, WorkerLog

# Dask's defaults: when the scheduler drops a silent worker, and the share of its memory at which a worker pauses.
WORKER_TTL = 300.0
PAUSE_SHARE = 0.8
_SPILLED_BYTES_PER_SECOND = 50e6
# A worker that has been hung for this long is no place for a result's only other copy.
_LONG_HUNG = 40.0
# How much a retirement copies before it looks at the workers again.
_BATCH_BYTES = 100e6


GPU = {"GPU": 1.0}


class GpuTask(SimTask):
    """A task that needs one unit of the Dask resource GPU."""

    resource_restrictions = GPU


class FaultyDask(SimDask):
    """The scheduler knows that a worker is paused, and avoids it. It does not know that one is hung."""

    def __init__(self, timeline: Timeline, heartbeat_interval: float) -> None:
        super().__init__(timeline)
        self.heartbeat_interval = heartbeat_interval
        self.logs: dict[SimWorker, WorkerLog] = defaultdict(WorkerLog)
        self.losses: list[Loss] = []
        self.crashes: list[float] = []
        self.scatters: list[float] = []
        self.exits: dict[str, Exit] = {}
        # The names of the workers that offer a GPU.
        self.gpu_workers: set[str] = set()
        # The memory that each worker has leaked, in bytes.
        self.leaked: dict[SimWorker, int] = {}
        self._waiting_for_gpu: deque[SimTask] = deque()
        self._resumes_at: dict[SimWorker, float] = {}
        self._shuffle_starts: dict[SimShuffle, float] = {}

    def is_hung(self, worker: SimWorker) -> bool:
        return self.logs[worker].hung.ongoing

    def is_paused(self, worker: SimWorker) -> bool:
        return self.logs[worker].paused.ongoing

    def hang(self, worker: SimWorker, seconds: float) -> None:
        """The worker sends no heartbeat, ends no task, and neither sends nor takes a result."""

        def wake() -> None:
            self.logs[worker].hung.end(self._timeline.now)
            self._note_counts(worker)

        if not self.is_hung(worker):
            self.logs[worker].hung.begin(self._timeline.now)
            ending = wake if seconds < WORKER_TTL else partial(self.remove, worker, Ending.CRASHED)
            self._timeline.after(min(seconds, WORKER_TTL), ending)
            self.on_worker_change()

    def pause(self, worker: SimWorker, seconds: float) -> None:
        """Under memory pressure a worker starts no task and fetches nothing, but spills what is pushed to it."""

        def resume() -> None:
            if self._timeline.now >= self._resumes_at[worker]:
                self.logs[worker].paused.end(self._timeline.now)
                self.on_worker_change()
                self._fill_threads()

        self._resumes_at[worker] = max(self._resumes_at.get(worker, 0), self._timeline.now + seconds)
        self.logs[worker].paused.begin(self._timeline.now)
        if seconds < math.inf:
            self._timeline.after(seconds, resume)
        self.on_worker_change()

    def leak(self, worker: SimWorker, share: float = 0.85) -> None:
        """The worker spills all of its results, and stays paused with this share of its memory in use."""
        self.leaked[worker] = int(share * worker.memory)
        self.pause(worker, math.inf)

    def scatter(self, worker: SimWorker, nbytes: int) -> SimTask:
        self.scatters.append(self._timeline.now)
        return super().scatter(worker, nbytes)

    def broadcast(self, workers: Sequence[SimWorker], nbytes: int) -> SimTask:
        task = self.scatter(workers[0], nbytes)
        for worker in workers[1:]:
            self._store(task, worker)
        return task

    def cordon(self, worker: SimWorker) -> None:
        self.logs[worker].cordoned.begin(self._timeline.now)
        super().cordon(worker)

    def remove(self, worker: SimWorker, ending: Ending = Ending.RETIRED) -> None:
        if worker.address not in self.workers:
            return
        shuffles = [shuffle for shuffle in self.shuffles if worker in shuffle.participants]
        self._record_exit(worker, ending, shuffles)
        outputs = [output for shuffle in shuffles for output in self._cancel_shuffle(shuffle)]
        self._log_shuffling()
        super().remove(worker)
        for output in outputs:
            self._schedule(output)
        self._fill_threads()

    def last_heartbeat(self, worker: SimWorker) -> float:
        now = self._timeline.now
        heard_until = self.logs[worker].hung.since(now) if self.is_hung(worker) else now
        return heard_until - (heard_until - worker.joined_at) % self.heartbeat_interval

    def _is_running(self, worker: SimWorker) -> bool:
        return not worker.cordoned and not self.is_paused(worker)

    def _queue_if_ready(self, task: SimTask) -> None:
        if not isinstance(task, GpuTask):
            super()._queue_if_ready(task)
        elif task.state == "waiting" and not task.waiting_on:
            self._set_state(task, "queued")
            self._waiting_for_gpu.append(task)

    def _fill_threads(self) -> None:
        for worker in self.workers.values() if self._waiting_for_gpu else ():
            has_gpu = worker.name in self.gpu_workers and not any(isinstance(t, GpuTask) for t in worker.running)
            if self._waiting_for_gpu and has_gpu and self._has_free_thread(worker):
                self._start(self._waiting_for_gpu.popleft(), worker)
        super()._fill_threads()

    def _uncordon(self, worker: SimWorker) -> None:
        self.logs[worker].cordoned.end(self._timeline.now)
        super()._uncordon(worker)

    async def _copy(self, tasks: Sequence[SimTask], source: SimWorker, recipients: Sequence[SimWorker]) -> None:
        """Dask's own choice is the emptiest worker, even if that is hung."""
        batch = first_batch(tasks)
        await sleep(seconds_to_copy(batch))
        for task in batch:
            recipient = min(recipients, key=lambda each: each.held_bytes)
            if not self._transfer(task, source, recipient):
                await sleep(3)
                return

    def _transfer(self, task: SimTask, source: SimWorker, recipient: SimWorker) -> bool:
        """Returns False if either end is hung."""
        if self.is_hung(source) or self.is_hung(recipient):
            return False
        if source in task.holders and recipient.address in self.workers and recipient not in task.holders:
            self._store(task, recipient)
            if IDLE_PROCESS_BYTES + recipient.held_bytes > PAUSE_SHARE * recipient.memory:
                self.pause(recipient, task.nbytes / _SPILLED_BYTES_PER_SECOND)
        return True

    def _store(self, task: SimTask, worker: SimWorker) -> None:
        self.logs[worker].stored_at[task] = self._timeline.now
        super()._store(task, worker)

    def _run(self, task: SimTask, worker: SimWorker, attempt: int) -> None:
        if task.transfers_for and task.transfers_for not in self.shuffles:
            self._shuffle_starts[task.transfers_for] = self._timeline.now
        super()._run(task, worker, attempt)
        if task.transfers_for:
            self._log_shuffling()

    def _finish(self, task: SimTask, worker: SimWorker, attempt: int) -> None:
        if self.is_hung(worker) and task in worker.running:
            self._timeline.after(5, partial(self._finish, task, worker, attempt))
            return
        super()._finish(task, worker, attempt)
        if task.worker_restrictions:
            self._log_shuffling()

    def _log_shuffling(self) -> None:
        for worker in self.workers.values():
            shuffling = self.logs[worker].shuffling
            (shuffling.begin if self.takes_part_in_a_shuffle(worker) else shuffling.end)(self._timeline.now)

    def _record_exit(self, worker: SimWorker, ending: Ending, shuffles: Sequence[SimShuffle]) -> None:
        now, log = self._timeline.now, self.logs[worker]
        log.left_at = now
        only_copies = [task for task in worker.results if len(task.holders) == 1]
        self.exits[worker.address] = Exit(len(worker.running) + len(worker.pinned), len(only_copies))
        if ending in (Ending.CRASHED, Ending.PREEMPTED):
            self.crashes.append(now)
        lasting = {each for each in self.workers.values() if self.logs[each].hung.since(now) > now - _LONG_HUNG}
        replicated = (task for task in worker.results if len(task.holders) > 1)
        stranded = [task for task in replicated if lasting.intersection(task.holders) == {worker}]
        # A task that was given to a hung worker has not really started.
        tasks = [task.started_at for task in worker.running if task.started_at < log.hung.since(now)]
        if tasks or shuffles or only_copies or stranded:
            starts = [self._shuffle_starts[shuffle] for shuffle in shuffles]
            self.losses.append(Loss(now, worker, ending, tasks, starts, only_copies, stranded))

    def _cancel_shuffle(self, shuffle: SimShuffle) -> list[SimTask]:
        """A shuffle that loses a participant starts again from its first transfer. Returns the outputs still to do."""
        del self.shuffles[shuffle]
        outputs = [task for task in shuffle.outputs if task in self.unfinished]
        barriers = dict.fromkeys(barrier for output in outputs for barrier in output.dependencies)
        transfers = [transfer for barrier in barriers for transfer in barrier.dependencies]
        for task in (*outputs, *barriers, *transfers):
            for worker in self.workers.values():
                self._take_from(worker, task)
            self._set_state(task, "released")
        self._ready = [entry for entry in self._ready if entry[-1].state == "queued"]
        heapq.heapify(self._ready)
        return outputs

    def _take_from(self, worker: SimWorker, task: SimTask) -> None:
        worker.running.pop(task, None)
        if task in worker.pinned:
            worker.pinned.remove(task)
        if task in worker.results:
            del worker.results[task], task.holders[worker]
            worker.held_bytes -= task.nbytes
        self._note_counts(worker)


def first_batch(tasks: Sequence[SimTask]) -> list[SimTask]:
    batch, size = [], 0
    for task in tasks:
        if size < _BATCH_BYTES:
            batch.append(task)
            size += task.nbytes
    return batch
