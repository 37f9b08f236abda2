"""Clusters and tasks, for the benchmarks that run work."""

import time
from typing import Any

from distributed import Client, Future, get_worker

from harness import incumbent
from harness.space import Space
from harness.specs import scheduler
from harness.waiting import until


def adaptive_cluster(space: Space, name: str, worker: dict[str, object], maximum: int) -> Client:
    space.cluster(worker, scheduler(service=incumbent.service(name)), name=name)
    client: Client = space.connect(0, name)
    space.autoscale(0, maximum, name=name, cluster=name)
    return client


def naps(client: Client, seconds: float, count: int, **options: Any) -> "list[Future[None]]":
    def nap(_: int) -> None:
        get_worker().log_event("starts", 1)
        time.sleep(seconds)

    return list(client.map(nap, range(count), pure=False, **options))


def seconds_to_react(space: Space, cluster: str, client: Client) -> float:
    """From submitting work to an empty cluster until a worker's Deployment exists."""
    tasks, began = naps(client, 1, 100), time.monotonic()
    until("a Deployment", lambda: space.deployments(f"{cluster}-default"), every=0.02)
    seconds = time.monotonic() - began
    client.cancel(tasks)
    return seconds


def wait_for_all(tasks: "list[Future[None]]") -> None:
    until("a round to end", lambda: all(task.done() for task in tasks), seconds=400, every=0.05)
