"""Copies results off a worker from the moment that it is known to be leaving, and lets no new worker join from its pod.

This needs no cordon, so it disturbs neither tasks nor shuffles. The operator starts it, or else a preStop hook.
"""

from __future__ import annotations

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

from distributed.comm.addressing import get_address_host

from dask_autoscaler.probe.copies import copy_results, send_batch, takers_of_next, worth
from dask_autoscaler.probe.exposure import EXPOSURE_LASTS, Exposure, headroom_below
from dask_autoscaler.probe.feature import Feature, wrapping
from dask_autoscaler.probe.spares import unsafe_workers
from dask_autoscaler.probe.transfers import Transfers, most_bytes_at_once, next_batch

# A preStop hook logs events on this topic. Under this metadata key it reads whether a worker's first pass has ended.
LEAVING_TOPIC = "dask-autoscaler-leaving"
EVACUATIONS_KEY = "dask-autoscaler-evacuations"
# Dask pauses a worker at 0.8. One that spills stays below this, and so goes on taking results.
_FULLEST_RECIPIENT = 0.75
_PASS_INTERVAL = 0.1


class Evacuation(Feature):
    """Results that no recipient has headroom for are left to the drain, which can wait for a new pod.

    A preemptible worker has no time for that, so its results go to whoever can spill them.
    """

    handlers = ("evacuate",)

    def __init__(self, scheduler: Any, exposure: Exposure, transfers: Transfers) -> None:
        super().__init__(scheduler)
        self._exposure, self._transfers = exposure, transfers
        # By the leaving worker's address.
        self._jobs: dict[str, asyncio.Future[None]] = {}
        self._first_passes: dict[str, asyncio.Event] = {}
        self._incoming: Counter[Any] = Counter()
        # Until when no worker may join, by the host of a leaving pod, or by its worker name if it has no address.
        self._barred_until: dict[str, float] = {}

    def start(self) -> None:
        self.on_stop.enter_context(wrapping(self, "register-worker", self._register))
        self.on_stop.callback(lambda: [job.cancel() for job in self._jobs.values()])
        self.on_stop.callback(self.scheduler.task_metadata.pop, EVACUATIONS_KEY, None)

    def evacuate(self, workers: Sequence[str]) -> bool:
        for address in filter(self.scheduler.workers.__contains__, workers):
            self._exposure.leaving_until[address] = time.monotonic() + EXPOSURE_LASTS
            if address not in self._jobs:
                self._first_passes[address] = asyncio.Event()
                self._jobs[address] = asyncio.ensure_future(self._run(self.scheduler.workers[address]))
                self._publish()
        return True

    async def first_pass(self, address: str) -> None:
        """Other copying waits for this, or it would take half of the network from the results that matter most."""
        if address in self._first_passes:
            await self._first_passes[address].wait()

    def log_event(self, topic: Any, msg: Any) -> None:
        if topic == LEAVING_TOPIC:
            now = time.monotonic()
            self._barred_until = {each: until for each, until in self._barred_until.items() if now < until}
            self._barred_until[msg["pod"]] = now + min(msg["seconds"], EXPOSURE_LASTS)
            self.evacuate(msg["workers"])

    def remove_worker(self, scheduler: Any, worker: str, **kwargs: Any) -> None:
        self._exposure.note_departure(worker)

    async def _register(self, proceed: Callable[[], Awaitable[Any]], arguments: dict[str, Any]) -> Any:
        """A nanny that is told to stop while it starts still lets its worker join, begin a task and close."""
        name = str(arguments.get("name"))
        identities = get_address_host(arguments["address"]), name, name.rpartition("-")[0]
        if all(time.monotonic() >= self._barred_until.get(each, 0) for each in identities):
            return await proceed()
        message = "dask-autoscaler: this worker's pod is being stopped, so it may not join"
        return await arguments["comm"].write({"status": "error", "message": message, "time": time.time()})

    async def _run(self, source: Any) -> None:
        first_pass = self._first_passes[source.address]
        try:
            while self._exposure.is_leaving(source):
                began = time.monotonic()
                unsafe_workers(self.scheduler).add(source.address)
                at_risk = sorted(filter(self._is_at_risk, source.has_what), key=worth)
                # With very many results, or many leaving workers, finding them must not take up the scheduler.
                pause = _PASS_INTERVAL * (1 + len(self._jobs) / 10) + 100 * (time.monotonic() - began)
                await self._copy(source, list(at_risk))
                if source.address in self._exposure.sites and any(map(self._is_at_risk, at_risk)):
                    staying = filter(self._exposure.will_stay, self.scheduler.workers.values())
                    recipients = [each.address for each in staying]
                    await copy_results(self._transfers, [source.address], recipients, [], heartbeat_wait=0)
                if not first_pass.is_set():
                    first_pass.set()
                    self._publish()
                await asyncio.sleep(min(pause, 2))
        except Exception as error:
            self.fail(error)
        finally:
            first_pass.set()
            del self._jobs[source.address], self._first_passes[source.address]
            self._publish()

    async def _copy(self, source: Any, remaining: list[Any]) -> None:
        """The recipient is chosen anew for each batch, so one that has just joined is used."""
        while remaining and self._exposure.is_leaving(source):
            if not (takers := takers_of_next(self._transfers, remaining, self._exposure.recipients())):
                return
            most_bytes = most_bytes_at_once(source)
            size = max(most_bytes, remaining[-1].get_nbytes())
            recipient = max(takers, key=partial(self._preference, size, unsafe_workers(self.scheduler)))
            can_travel = partial(self._transfers.may_take, recipient)
            batch = next_batch(remaining, self._is_at_risk, most_bytes, self._headroom(recipient), can_travel)
            size = sum(task.get_nbytes() for task in batch)
            self._exposure.copied_from[source.address].update(batch)
            self._incoming[recipient] += size
            try:
                remaining += await send_batch(self._transfers, batch, source, recipient, self._is_at_risk)
            finally:
                self._incoming -= Counter({recipient: size})

    def _preference(self, size: float, draining: set[str], worker: Any) -> tuple[bool, bool, bool, float]:
        has_headroom, is_steady = self._headroom(worker) >= size, self._exposure.is_steady(worker)
        return has_headroom, worker.address not in draining, is_steady and has_headroom, self._headroom(worker)

    def _headroom(self, worker: Any) -> float:
        return headroom_below(_FULLEST_RECIPIENT, worker) - self._incoming[worker]

    def _is_at_risk(self, task: Any) -> bool:
        return bool(task.who_has) and not task.actor and not any(map(self._exposure.will_stay, task.who_has))

    def _publish(self) -> None:
        if passes := {address: each.is_set() for address, each in self._first_passes.items()}:
            self.scheduler.task_metadata[EVACUATIONS_KEY] = passes
        else:
            self.scheduler.task_metadata.pop(EVACUATIONS_KEY, None)
