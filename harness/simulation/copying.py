"""Models of the probe's `evacuation.py` and `backups.py`."""

import math
from collections.abc import Mapping

from dask_autoscaler.model.calls import Site
from dask_autoscaler.probe.backups import BYTES_PER_SECOND, LEAST_SECONDS, TAKES_BACKUPS_BELOW
from dask_autoscaler.simulation.dask import seconds_to_copy
from dask_autoscaler.simulation.loop import Timeline, sleep
from dask_autoscaler.simulation.scheduler import IDLE_PROCESS_BYTES, SPILL_SHARE
from dask_autoscaler.simulation.tasks import SimTask, SimWorker
from harness.simulation.dask import first_batch
from harness.simulation.isolation import IsolatingDask
from harness.simulation.records import Ending

_FULLEST_RECIPIENT = 0.75
_UNRESPONSIVE_AFTER = 3.0
_INTERVAL = 0.5


class CopyingDask(IsolatingDask):
    """Backups are kept apart from other results, since the engine is shown the workers without them."""

    def __init__(self, timeline: Timeline, heartbeat_interval: float) -> None:
        super().__init__(timeline, heartbeat_interval)
        self.backups: dict[SimTask, SimWorker] = {}
        # The leaving workers, each with whether its first pass has ended.
        self._evacuated: dict[SimWorker, bool] = {}
        self._sites: Mapping[str, Site] = {}
        self._is_reviewing = False

    def evacuate(self, worker: SimWorker) -> None:
        if self.has_probe and worker not in self._evacuated:
            self._evacuated[worker] = False
            self._timeline.spawn(self._keep_evacuating(worker))

    def is_in_first_pass(self, worker: SimWorker) -> bool:
        return worker.address in self.workers and not self._evacuated.get(worker, True)

    def back_up(self, sites: Mapping[str, Site]) -> None:
        self._sites = sites
        if sites and not self._is_reviewing:
            self._is_reviewing = True
            self._timeline.after(_INTERVAL, self._review)

    def remove(self, worker: SimWorker, ending: Ending = Ending.RETIRED) -> None:
        for task, holder in list(self.backups.items()):
            if holder is worker or worker in task.holders:
                del self.backups[task]
                if holder is not worker:
                    self._store(task, holder)
        super().remove(worker, ending)

    async def _keep_evacuating(self, source: SimWorker) -> None:
        while source.address in self.workers:
            at_risk = [task for task in source.results if not any(map(self._will_stay, task.holders))]
            recipient = min(self._recipients(), key=lambda each: each.held_bytes / each.memory, default=None)
            headroom = _headroom(recipient) if recipient else 0
            fitting = (task for task in sorted(at_risk, key=_worth, reverse=True) if task.nbytes <= headroom)
            if recipient and not self.is_hung(source) and (batch := first_batch(list(fitting))):
                await sleep(seconds_to_copy(batch))
                if not all(self._transfer(task, source, recipient) for task in batch):
                    await sleep(_UNRESPONSIVE_AFTER)
            else:
                if at_risk and source.address in self._sites:
                    staying = (each.address for each in self.workers.values() if self._will_stay(each))
                    await self.copy_results([source], list(staying), [])
                self._evacuated[source] = True
                await sleep(_INTERVAL)

    def _review(self) -> None:
        self._is_reviewing = False
        self.backups = {task: holder for task, holder in self.backups.items() if task.holders}
        for source in [each for address, each in self.workers.items() if address in self._sites]:
            for task in source.results:
                if len(task.holders) == 1 and task not in self.backups and is_precious(task):
                    fitting = (each for each in self._recipients() if each is not source and self._takes(task, each))
                    if recipient := min(fitting, key=lambda each: each.address in self._sites, default=None):
                        self.backups[task] = recipient

    def _takes(self, task: SimTask, worker: SimWorker) -> bool:
        backups = sum(each.nbytes for each, holder in self.backups.items() if holder is worker)
        return IDLE_PROCESS_BYTES + worker.held_bytes + backups + task.nbytes <= TAKES_BACKUPS_BELOW * worker.memory

    def _will_stay(self, worker: SimWorker) -> bool:
        return not worker.cordoned and worker not in self._evacuated

    def _recipients(self) -> list[SimWorker]:
        heard_since = self._timeline.now - _UNRESPONSIVE_AFTER
        running = (each for each in self.workers.values() if self._is_running(each) and self._will_stay(each))
        return [each for each in running if self.last_heartbeat(each) > heard_since]


def is_precious(task: SimTask) -> bool:
    return task.seconds is None or task.seconds >= LEAST_SECONDS + task.nbytes / BYTES_PER_SECOND


def _worth(task: SimTask) -> float:
    return math.inf if task.seconds is None else task.seconds / task.nbytes


def _headroom(worker: SimWorker) -> float:
    in_memory = min(IDLE_PROCESS_BYTES + worker.held_bytes, SPILL_SHARE * worker.memory)
    return _FULLEST_RECIPIENT * worker.memory - in_memory
