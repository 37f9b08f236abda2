"""Run for dask-autoscaler and for dask-kubernetes in turn, both with their default settings."""

import statistics
import threading
import time
from functools import partial

from distributed import Client, Future, get_worker

from benchmarks.stage import Figures, Meter, Stage
from harness import incumbent
from harness.space import Space
from harness.specs import scheduler, unplaced_scheduler, unplaced_workers, workers
from harness.waiting import until


def reaction(stage: Stage) -> Figures:
    """From submitting work to an empty cluster until a worker's Deployment exists; the median of five."""
    space, waits = stage.space, []
    for number in range(5):
        name = f"c{number}"
        client = _adaptive_cluster(space, name, unplaced_workers(0), maximum=4)
        time.sleep(6 + 1.1 * number)  # so that each falls at another point of a polling cycle
        tasks, began = _naps(client, 1, 100), time.monotonic()
        until("a Deployment", partial(space.deployments, f"{name}-default"), every=0.02)
        waits.append(time.monotonic() - began)
        client.cancel(tasks)
    return {"seconds": statistics.median(waits)}


def elastic(stage: Stage) -> Figures:
    """Three rounds of work, 300 task-seconds in all, on 0 to 6 workers."""
    space, computing = stage.space, 0.0
    client = _adaptive_cluster(space, "c", workers(0), maximum=6)
    time.sleep(8)
    rounds = [(1, 24, 2), (1, 180, 8), (12, 8, 0)]
    with _Bill(space) as bill:
        for seconds, count, pause in rounds:
            began = time.monotonic()
            _finish(_naps(client, seconds, count))
            computing += time.monotonic() - began
            time.sleep(pause)
        began = time.monotonic()
        until("no Deployment", lambda: not space.deployments(), seconds=400)
    return {
        "worker seconds paid": bill.worker_seconds,
        "seconds computing": computing,
        "seconds to release": time.monotonic() - began,
        "tasks run twice": len(client.get_events("starts")) - sum(count for _, count, _ in rounds),
    }


def many(stage: Stage, clusters: int = 100) -> Figures:
    """Clusters of three workers, made at once, with no processes behind their pods."""
    space, meter, began = stage.space, Meter(stage), time.monotonic()
    for name in (f"c{number}" for number in range(clusters)):
        space.cluster(unplaced_workers(3), unplaced_scheduler(service=incumbent.service(name)), name=name)
    until("every Deployment", lambda: space.count("deployments") >= 4 * clusters, seconds=1800, every=0.25)
    seconds = time.monotonic() - began
    time.sleep(15)
    stuck = sum(each.get("status", {}).get("phase") != "Running" for each in space.list("daskclusters"))
    return {"seconds": seconds, "clusters not Running": stuck, **meter.read()}


def quiet(stage: Stage) -> Figures:
    """A minute of five idle clusters with autoscalers."""
    for number in range(5):
        _adaptive_cluster(stage.space, f"c{number}", workers(0), maximum=4).close()
    time.sleep(15)
    meter = Meter(stage)
    time.sleep(60)
    return meter.read()


def _adaptive_cluster(space: Space, name: str, worker: dict[str, object], maximum: int) -> Client:
    space.cluster(worker, scheduler(service=incumbent.service(name)), name=name)
    client: Client = space.connect(0, name)
    space.autoscale(0, maximum, name=name, cluster=name)
    return client


def _naps(client: Client, seconds: float, count: int) -> "list[Future[None]]":
    def nap(_: int) -> None:
        get_worker().log_event("starts", 1)
        time.sleep(seconds)

    return list(client.map(nap, range(count), pure=False))


def _finish(tasks: "list[Future[None]]") -> None:
    until("a round to end", lambda: all(task.done() for task in tasks), seconds=400, every=0.05)


class _Bill(threading.Thread):
    """Counts the time for which worker Deployments exist."""

    def __init__(self, space: Space) -> None:
        super().__init__(daemon=True)
        self.worker_seconds = 0.0
        self._space, self._closed = space, threading.Event()

    def __enter__(self) -> "_Bill":
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self.join()

    def run(self) -> None:
        last = time.monotonic()
        while not self._closed.wait(0.25):
            before, last = last, time.monotonic()
            self.worker_seconds += len(self._space.deployments()) * (last - before)
