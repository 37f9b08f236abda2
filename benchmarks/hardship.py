"""Computations that hang or die where an operator only adds and removes pods."""

import os
import signal
import time
from contextlib import suppress
from typing import Any

import httpx
from distributed import Client, Future

from benchmarks.stage import Figures, Stage
from benchmarks.work import naps, wait_for_all
from harness import incumbent
from harness.space import Space
from harness.specs import scheduler, workers
from harness.waiting import until


def _cluster(space: Space, worker: dict[str, Any], minimum: int, maximum: int) -> Client:
    space.cluster(worker, scheduler(service=incumbent.service("c")))
    client: Client = space.connect(minimum)
    space.autoscale(minimum, maximum)
    time.sleep(3)
    return client


def _outcome(client: Client, tasks: "list[Future[Any]]") -> Figures:
    began = time.monotonic()
    wait_for_all(tasks)
    return {
        "seconds": time.monotonic() - began,
        "tasks finished": sum(task.status == "finished" for task in tasks),
        "deaths": len(client.get_events("worker-restart-memory")),
    }


def gpu(stage: Stage) -> Figures:
    """Eight tasks of 10 s that each need the one GPU of an eight-thread pod, on one to three pods."""
    client = _cluster(stage.space, workers(1, "--nthreads", "8", "--resources", "GPU=1"), 1, 3)
    return _outcome(client, naps(client, 10, 8, resources={"GPU": 1}))


def crowded(stage: Stage) -> Figures:
    """24 tasks of 250 MB and 2 s, on one or two pods of four threads and 800 MB. No pod may be larger."""

    def hungry(_: int) -> int:
        held = b"x" * 250_000_000
        time.sleep(2)
        return len(held)

    worker = workers(1, "--nthreads", "4", "--memory-limit", "800MB", nanny=True)
    client = _cluster(stage.space, worker, 1, 2)
    return _outcome(client, client.map(hungry, range(24), pure=False))


def preempted(stage: Stage, **our_settings: object) -> Figures:
    """48 tasks of 3 s on four pods, with their results kept, beside 16 scattered ones. Every 12 s a pod goes.

    The first and third get 5 s of notice, and the second and fourth none.
    """
    space = stage.space
    space.cluster(workers(4) | our_settings, scheduler(service=incumbent.service("c")))
    client: Client = space.connect(4)
    scattered = client.scatter([os.urandom(10**6) for _ in range(16)])
    tasks, began = naps(client, 3, 48), time.monotonic()
    victims = sorted(space.pods(), key=lambda pod: pod["metadata"]["name"])
    processes = client.run(os.getpid)
    for number, pod in enumerate(victims):
        notice = 0 if number % 2 else 5
        time.sleep(max(began + 12 * (number + 1) - notice - time.monotonic(), 0))
        if notice:
            space.delete("pods", pod["metadata"]["name"])
            time.sleep(notice)
        with suppress(ProcessLookupError, httpx.HTTPStatusError):
            (process,) = (pid for address, pid in processes.items() if f"//{pod['status']['podIP']}:" in address)
            os.kill(process, signal.SIGKILL)
            space.call("DELETE", space.path("pods", pod["metadata"]["name"]), gracePeriodSeconds=0)
    until("the last worker to be missed", lambda: processes.keys().isdisjoint(client.nthreads()))
    until("every result", lambda: all(client.who_has(tasks).values()), seconds=400)
    held = {key for keys in client.has_what().values() for key in keys}
    return {
        "seconds": time.monotonic() - began,
        "task-seconds redone": 3 * (len(client.get_events("starts")) - len(tasks)),
        "results lost": sum(each.key not in held for each in scattered),
    }
