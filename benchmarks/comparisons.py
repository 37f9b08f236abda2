"""Run for dask-autoscaler and for dask-kubernetes in turn, both with their default settings."""

import statistics
import time

from benchmarks.stage import Figures, Meter, Stage
from benchmarks.work import adaptive_cluster, naps, seconds_to_react, wait_for_all
from harness import incumbent
from harness.bill import PodBill
from harness.specs import unplaced_scheduler, unplaced_workers, workers
from harness.waiting import until


def reaction(stage: Stage) -> Figures:
    """From submitting work to an empty cluster until a worker's Deployment exists; the median of five."""
    space, waits = stage.space, []
    for number in range(5):
        name = f"c{number}"
        client = adaptive_cluster(space, name, unplaced_workers(0), maximum=4)
        time.sleep(6 + 1.1 * number)  # so that each falls at another point of a polling cycle
        waits.append(seconds_to_react(space, name, client))
    return {"seconds": statistics.median(waits)}


def crowd(stage: Stage) -> Figures:
    """The same among forty live schedulers, for a client that connects and submits at once."""
    space, waits = stage.space, []
    for number in range(40):
        adaptive_cluster(space, f"c{number}", unplaced_workers(0), maximum=1).close()
    time.sleep(15)
    for number in range(9):
        time.sleep(0.37 * number)
        waits.append(seconds_to_react(space, f"c{number}", space.connect(0, f"c{number}")))
    return {"seconds": statistics.median(waits)}


def elastic(stage: Stage) -> Figures:
    """Three rounds of work, 300 task-seconds in all, on 0 to 6 workers."""
    space, computing = stage.space, 0.0
    client = adaptive_cluster(space, "c", workers(0), maximum=6)
    time.sleep(8)
    rounds = [(1, 24, 2), (1, 180, 8), (12, 8, 0)]
    with PodBill(space) as bill:
        for seconds, count, pause in rounds:
            began = time.monotonic()
            wait_for_all(naps(client, seconds, count))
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
        adaptive_cluster(stage.space, f"c{number}", workers(0), maximum=4).close()
    time.sleep(15)
    meter = Meter(stage)
    time.sleep(60)
    return meter.read()
