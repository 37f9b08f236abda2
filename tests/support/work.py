"""Work whose loss or repetition can be counted."""

import asyncio
import os
import time
import uuid

from harness.waiting import PATIENCE, until


class Gate:
    """Tasks that run until the test lets them end, and that leave a file each time that they start."""

    def __init__(self, directory):
        self._starts = directory / f"starts-{uuid.uuid4().hex}"
        self._starts.mkdir()
        self._opened = self._starts.with_suffix(".open")

    def task(self, secede=False):
        starts, opened = self._starts, self._opened

        def wait(value):
            import distributed

            (starts / uuid.uuid4().hex).touch()
            if secede:
                distributed.secede()
            while not opened.exists():
                time.sleep(0.05)
            return value

        return wait

    def submit(self, client, count, secede=False, **options):
        return client.map(self.task(secede), range(count), pure=False, **options)

    def occupy(self, client, secede=False):
        """One running task on each worker, free to start again on any other."""
        before, tasks = self.starts, []
        for address in client.nthreads():
            tasks += self.submit(client, 1, secede, workers=[address], allow_other_workers=True)
        until("the tasks to start", lambda: self.starts == before + len(tasks))
        return tasks

    def open(self):
        self._opened.touch()

    @property
    def starts(self):
        return len(list(self._starts.iterdir()))


def make_results(client, each=3, size=10_000):
    """Results on every worker that have no backup, which would hide a broken drain. One that is lost stays lost.

    Scattered data would have backups. These need a free thread, and can be computed only where they are.
    """
    workers = [address for address in client.nthreads() for _ in range(each)]
    results = [client.submit(os.urandom, size, workers=[address], pure=False) for address in workers]
    until("the results", lambda: all(result.done() for result in results), every=0.01)
    return results


def holders(client, futures):
    """By key. Unlike `who_has`, this does not look like a library that relies on where its results are."""
    held = client.has_what().items()
    return {future.key: [address for address, keys in held if future.key in keys] for future in futures}


def lost(client, futures):
    found = holders(client, futures)
    return sum(not found[future.key] for future in futures)


def wait_for_backups(client, futures):
    until("the backups", lambda: all(len(each) == 2 for each in holders(client, futures).values()))


def wait_for_orders(client):
    """Until the probe knows the pod of each worker, and so would hold its tasks for a verdict if it died."""

    def knows_every_worker(dask_scheduler):
        probes = (each for name, each in dask_scheduler.plugins.items() if name.startswith("dask-autoscaler"))
        return any(each.isolation._verdicts.sizes.keys() >= dask_scheduler.workers.keys() for each in probes)

    until("the probe's orders", lambda: client.run_on_scheduler(knows_every_worker))


def finish(gate, tasks):
    gate.open()
    until("the tasks to end", lambda: all(task.done() for task in tasks))


def hogs(client, gate, megabytes, count=1, **options):
    start = gate.task()

    def hungry(value):
        start(value)
        held = b"x" * (megabytes * 10**6)
        time.sleep(0.6)  # a nanny looks ten times a second
        return len(held)

    gate.open()
    return client.map(hungry, range(count), pure=False, **options)


def ended(tasks):
    until("the tasks to end", lambda: all(task.done() for task in tasks))
    return {task.status for task in tasks}


def wait_for_polls(client, count):
    """Returns just after a poll, so that what the test does next is not in the operator's snapshot."""

    async def wait(dask_scheduler):
        polls, check_idle = asyncio.Semaphore(0), dask_scheduler.check_idle
        dask_scheduler.handlers["check_idle"] = lambda: polls.release() or check_idle()
        for _ in range(count):
            await asyncio.wait_for(polls.acquire(), PATIENCE)
        dask_scheduler.handlers["check_idle"] = check_idle

    client.run_on_scheduler(wait)


class Churn:
    """Scattered results, and a round of short tasks during each change that is made to the cluster."""

    def __init__(self, client, directory, warm_up=0):
        """A worker's first task waits for `warm_up` seconds, and is not counted if the worker has stopped by then."""
        self._client, self._gate, self._warm_up = client, Gate(directory), warm_up
        self._results, self._tasks = make_results(client), []
        self._gate.open()

    def play(self, steps):
        start, warm_up = self._gate.task(), self._warm_up

        def work(value):
            from distributed import get_worker

            worker = get_worker()
            time.sleep(max(0, vars(worker).setdefault("warm_at", time.time() + warm_up) - time.time()))
            if warm_up and worker.status.name in ("closing", "closed"):
                return
            start(value)
            time.sleep(0.4)

        for step in steps:
            self._tasks += self._client.map(work, range(4), pure=False)
            step()
            until("the round to end", lambda: all(task.done() for task in self._tasks))

    def losses(self):
        results = lost(self._client, self._results + self._tasks)
        return {"results": results, "tasks run twice": self._gate.starts - len(self._tasks)}
