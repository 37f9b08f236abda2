"""Each story has a real scheduler and workers in this process. Arguments name the stories to play, if not all."""

import asyncio
import logging
import sys
import threading
from contextlib import AsyncExitStack, aclosing
from logging.handlers import BufferingHandler

import dask
from distributed import Client, Scheduler, Worker, get_worker
from distributed.core import Status

from dask_autoscaler.scheduler.calls import ProbeConfig
from dask_autoscaler.scheduler.client import SchedulerClient
from dask_autoscaler.scheduler.snapshot import SchedulerView
from dask_autoscaler.scheduler.transport import Endpoint
from tests.scheduler.versions import compile_each_module_once

LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "dashboard": False}
STORIES = []
ERRORS = BufferingHandler(1000)


def story(**config):
    return lambda play: STORIES.append((play, config))


def gated(*_):
    worker = get_worker()
    worker.starts.append(worker.name)
    worker.gate.wait()


def lines_of(client):
    """What the scheduler has the client print from now on, each with the number of its stream."""
    lines = []
    client._event_handlers["print"] = lambda event: lines.append((event[1]["file"], *event[1]["args"]))
    return lines


class Cluster:
    """Its tasks run until `finish`. `starts` has a worker's name for each start of a task."""

    async def start(self, stack):
        self._stack, self._gate, self.starts, self.tasks = stack, threading.Event(), [], []
        self._reading = asyncio.Lock()
        self.scheduler = await stack.enter_async_context(Scheduler(port=0, **LOOPBACK))
        self.client = await stack.enter_async_context(Client(self.scheduler.address, asynchronous=True))
        endpoint = Endpoint("127.0.0.1", self.scheduler.port)
        self.ours = await stack.enter_async_context(aclosing(SchedulerClient(endpoint)))
        return self

    async def worker(self, name, threads=8, memory="8GB", port=0, **resources):
        options = {"name": name, "nthreads": threads, "memory_limit": memory, "resources": resources}
        worker = Worker(self.scheduler.address, port=port, **options, **LOOPBACK)
        worker.starts, worker.gate = self.starts, self._gate
        worker.memory_manager.memory_pause_fraction = False  # or it would resume by itself
        await self._stack.enter_async_context(worker)
        await self.until(lambda: self.scheduler.workers[worker.address].status == Status.running, False)
        self._stack.callback(self._gate.set)
        return worker

    async def submit(self, inputs, **options):
        self.tasks += (tasks := self.client.map(gated, inputs, pure=False, **options))
        known = self.scheduler.tasks
        await self.until(lambda: all(each.key in known and known[each.key].processing_on for each in tasks), False)

    async def read(self, steals=True, spared=(), failure=""):
        async with self._reading:  # a story may wait in several tasks at once, and they share one connection
            load = await self.ours.load(ProbeConfig(True, steals=steals, spared=spared), 0.01, SchedulerView)
        assert (load.without_probe, bool(load.steal_failure)) == (None, bool(failure)), load
        assert failure in load.steal_failure, load
        return load

    async def until(self, check, steals=True, spared=()):
        while not check():
            await self.read(steals, spared)
            await asyncio.sleep(0.01)

    async def settled(self, **options):
        """How many tasks each worker has, once another call would move none."""
        before, stealing = None, self.scheduler.extensions["stealing"]
        while before != (before := self.assigned()):
            await self.read(**options)
            await self.until(lambda: not stealing.in_flight, False)
        return before

    async def kill(self, worker):
        # The worker's process lives on, so a heartbeat that is under way still gets the scheduler's refusal.
        ERRORS.addFilter(lambda record: f"unaware of this worker {worker.address!r}" not in record.getMessage())
        self.scheduler.stream_comms[worker.address].abort()
        await self.until(lambda: worker.address not in self.scheduler.workers, False)

    def assigned(self):
        return {worker.name: len(worker.processing) for worker in self.scheduler.workers.values()}

    async def finish(self):
        self._gate.set()
        await self.until(lambda: all(task.done() for task in self.tasks))
        assert len(self.starts) == len(self.tasks), self.starts


async def main():
    compile_each_module_once()
    logging.getLogger("distributed").setLevel(logging.WARNING)
    ERRORS.setLevel(logging.ERROR)
    # Workers log each connection that breaks when one of them is killed.
    ERRORS.addFilter(lambda record: not (record.exc_info and isinstance(record.exc_info[1], OSError)))
    logging.getLogger("distributed").addHandler(ERRORS)
    for play, config in STORIES:
        if play.__name__ in sys.argv or len(sys.argv) == 1:
            print(play.__name__, flush=True)
            with dask.config.set(config):
                async with asyncio.timeout(60), AsyncExitStack() as stack:
                    ERRORS.flush()
                    await play(await Cluster().start(stack))
                    assert not ERRORS.buffer, ERRORS.buffer
