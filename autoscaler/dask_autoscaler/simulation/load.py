"""The modelled Dask's load, counted by the real probe's tally and reported as the probe reports it."""

import math
from collections.abc import Callable

from dask_autoscaler.probe.tally import Tally
from dask_autoscaler.scheduler.calls import ProbeConfig
from dask_autoscaler.scheduler.load import Load, Stage
from dask_autoscaler.simulation.dask import SimDask
from dask_autoscaler.simulation.loop import Timeline
from dask_autoscaler.simulation.tasks import SimTask

PROGRESS_INTERVAL = 0.5
_LATENCY = 0.01
_VERDICT_TIMEOUT = 1.0


class SimProbe:
    """Calls `on_load` with each new load, for as long as `config` asks for it."""

    def __init__(self, timeline: Timeline, dask: SimDask, on_load: Callable[[Load], None]) -> None:
        self.config = ProbeConfig()
        self._timeline, self._dask, self._on_load = timeline, dask, on_load
        self.tally = Tally()
        self._due = math.inf
        self._submissions = self._holds = self._waiting_shuffle = 0
        self._held_since = 0.0
        dask.on_transition = self._on_transition
        dask.on_submit = self._on_submit
        dask.may_start_shuffle = self._may_start

    def report_within(self, seconds: float = _LATENCY) -> None:
        if self.config.load and (due := self._timeline.now + seconds) < self._due:
            self._due = due
            self._timeline.after(seconds, self._report)

    def _on_transition(self, task: SimTask) -> None:
        self.tally.note(task, task.seconds if task.state == "memory" else None, self._timeline.now)
        self.report_within(PROGRESS_INTERVAL)

    def _on_submit(self) -> None:
        self._submissions += 1
        self.report_within()

    def _may_start(self, transfer: SimTask) -> bool:
        """Holds a shuffle's first transfer for as long as the autoscaler says, as the probe does."""
        now, verdict = self._timeline.now, self.config.verdict
        if verdict and not self._waiting_shuffle:
            self._holds += 1
            self._waiting_shuffle, self._held_since = self._holds, now
            self.report_within()
        held = False
        if verdict:
            longest = verdict.seconds if verdict.shuffle == self._waiting_shuffle else _VERDICT_TIMEOUT
            held = now < self._held_since + longest
        if cohort := self.tally.cohort_of(transfer.key):
            cohort.held_until = math.inf if held else now - _LATENCY
        if not held:
            self._waiting_shuffle = 0
        return not held

    def _report(self) -> None:
        if (now := self._timeline.now) < self._due:
            return
        self._due, workers = math.inf, self._dask.workers.values()
        running = [(task.key, now - task.started_at) for worker in workers for task in worker.running]
        if running:
            self.report_within(2 * PROGRESS_INTERVAL)
        stages = self.tally.read(running, bool(self._dask.shuffles), now)
        load = Load(
            stages=tuple(Stage(**stage) for stage in stages),
            clients=1,
            busy_workers=frozenset(worker.address for worker in workers if worker.running),
            pinned_workers=frozenset(worker.address for worker in workers if worker.pinned),
            submissions=self._submissions,
            waiting_shuffle=self._waiting_shuffle,
        )
        self._on_load(load)
