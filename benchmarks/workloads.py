"""What a user waits and pays when pods take 20 s to start. There are at most six, and settings are the defaults.

`seconds` run from the first submit to the last result. `pod seconds` are those above the minimum, from that submit
until the group is back at its minimum or its last holder of results, or for 150 s more at the most.
"""

import json
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import dask.datasets
import psutil
from dask.delayed import delayed
from distributed import Client

from benchmarks.stage import AT_MAXIMUM, GATEWAY, OURS, THROUGH_GATEWAY, Figures, Stage
from benchmarks.work import naps, wait_for_all
from dask_autoscaler.usage.accountant import ACCOUNTING_INTERVAL
from harness import incumbent
from harness.bill import PodBill
from harness.gateway import OUR_BACKEND, OWN_BACKEND, GatewaySite
from harness.program import run
from harness.space import Space
from harness.specs import scheduler, workers
from harness.waiting import until

STARTUP, MAXIMUM = 20, 6
# What Dask itself takes of that, in the sandbox.
_DASKS_START = 2
_SLOW_START = ["sh", "-c", f'sleep {STARTUP - _DASKS_START}; exec "$@"', "sh"]
_LONGEST_TAIL = 150


def _slow_cluster(stage: Stage, minimum: int, **settings: Any) -> Client:
    """One pod comes first, so that its start has been seen."""
    through_gateway = stage.contender in (GATEWAY, THROUGH_GATEWAY)
    client, set_minimum = _gateway_cluster(stage) if through_gateway else _dask_cluster(stage.space, settings)
    until("a worker", client.nthreads)
    set_minimum(minimum)
    until("the minimum", lambda: len(stage.workers()) == minimum, seconds=300)
    time.sleep(3)
    return client


def _dask_cluster(space: Space, settings: dict[str, Any]) -> tuple[Client, Callable[[int], object]]:
    worker = workers(0)
    (container,) = worker["spec"]["containers"]
    container["args"] = [*_SLOW_START, *container["args"]]
    space.cluster(worker, scheduler(service=incumbent.service("c")))
    client = space.connect(0)
    space.autoscale(1, MAXIMUM, **settings)
    return client, lambda minimum: space.patch("daskautoscalers", "c", {"spec": {"minimum": minimum}})


def _gateway_cluster(stage: Stage) -> tuple[Client, Callable[[int], object]]:
    site = GatewaySite(stage.space, stage.space.sandbox.directory)
    site.start_traefik()
    commands = {"scheduler": ["dask", "scheduler"], "worker": [*_SLOW_START, "dask", "worker", "--no-nanny"]}
    config = "".join(f"c.KubeClusterConfig.{role}_cmd = {command!r}\n" for role, command in commands.items())
    site.serve(config, OWN_BACKEND if stage.contender == GATEWAY else OUR_BACKEND)
    cluster = stage.space.enter_context(site.user("ada").new_cluster(shutdown_on_close=False))
    cluster.adapt(1, MAXIMUM)
    return cluster.get_client(set_as_default=False), partial(cluster.adapt, maximum=MAXIMUM)


def _billed(stage: Stage, minimum: int, work: Callable[[], object]) -> Figures:
    """`work` returns what the user goes on holding."""
    with PodBill(stage.space, minimum, stage.workers) as bill:
        began = time.monotonic()
        if stage.contender == AT_MAXIMUM:
            stage.space.patch("daskautoscalers", "c", {"spec": {"minimum": MAXIMUM}})
        held = work()
        ended = time.monotonic()
        floor = MAXIMUM if stage.contender == AT_MAXIMUM else max(minimum, bool(held))
        until("the end", lambda: len(stage.workers()) <= floor or time.monotonic() > ended + _LONGEST_TAIL, 200, 0.25)
    return {"seconds": ended - began, "pod seconds": bill.worker_seconds}


def _slow_frame() -> Any:
    def clean(part: Any) -> Any:
        time.sleep(1.5)
        return part

    frame = dask.datasets.timeseries(start="2000-01-01", end="2000-04-06", freq="600s", seed=1)
    return frame.map_partitions(clean, meta=frame._meta)


def dataframe(stage: Stage) -> Figures:
    """96 quick reads, a 1.5 s step on each, and a mean by group. Nothing has been timed."""
    client, means = _slow_cluster(stage, 1), _slow_frame().groupby("name").x.mean(split_out=1)
    return _billed(stage, 1, lambda: wait_for_all([client.compute(means)]))


def shuffle(stage: Stage) -> Figures:
    """The same partitions through a P2P shuffle that begins on one worker."""
    client, homes = _slow_cluster(stage, 1), Counter[str]()

    def work() -> None:
        held = client.persist(_slow_frame().shuffle("id", shuffle_method="p2p"))
        wait_for_all(client.futures_of(held))
        homes.update(holders[0] for holders in client.who_has(held).values())

    return _billed(stage, 1, work) | {"share of the output on one worker": max(homes.values()) / homes.total()}


def stages(stage: Stage) -> Figures:
    """32 s in a chain, then 72 tasks of 2 s side by side. The steps have been timed before."""
    client = _slow_cluster(stage, 1)

    def step(name: str, seconds: float, *inputs: object) -> Any:
        return delayed(lambda *_: time.sleep(seconds), name=name, pure=False)(*inputs)

    def work(links: int, width: int) -> None:
        head = None
        for _ in range(links):
            head = step("load", 4, head)
        wait_for_all([client.compute(step("merge", 0, *(step("fit", 2, head) for _ in range(width))))])

    work(1, 1)
    return _billed(stage, 1, partial(work, 8, 72))


def brief(stage: Stage) -> Figures:
    """14 s of work for one warm worker, which ends before any pod could arrive."""
    client = _slow_cluster(stage, 1)
    return _billed(stage, 1, lambda: wait_for_all(naps(client, 0.5, 28)))


def straggler(stage: Stage) -> Figures:
    """A hundred tasks of 1 s and one of 80 s, whose tiny results the user keeps."""
    client = _slow_cluster(stage, 1)

    def work() -> object:
        tasks = naps(client, 80, 1, key="long", priority=1) + naps(client, 1, 100)
        wait_for_all(tasks)
        return tasks

    return _billed(stage, 1, work)


def cold(stage: Stage, **settings: Any) -> Figures:
    """Twelve tasks of 20 s, never seen before, on an empty cluster."""
    client = _slow_cluster(stage, 0, **settings)
    return _billed(stage, 0, lambda: wait_for_all(naps(client, 20, 12)))


def _with_replay(workload: Callable[[Stage], Figures], stage: Stage) -> Figures:
    """Adds how `report` replays the whole life of the group."""
    figures = workload(stage)
    if stage.contender != OURS:
        return figures
    time.sleep(ACCOUNTING_INTERVAL + 2)  # for the last tasks to be accounted for
    stage.operator.terminate()  # it writes its records as it stops
    until("the operator to stop", lambda: stage.operator.status() == psutil.STATUS_ZOMBIE)
    where = (f"--kubeconfig={stage.space.sandbox.kubeconfig}", f"--namespace={stage.space.name}")
    replays = json.loads(run("report", "c", "--output=json", *where).stdout)["clusters"][0]["groups"][0]["replays"]
    return figures | {
        "pod seconds replayed / recorded": replays["unchanged"]["podSeconds"] / replays["recorded"]["podSeconds"]
    }


WORKLOADS: dict[str, Callable[[Stage], Figures]] = {
    each.__name__: partial(_with_replay, each) for each in (dataframe, shuffle, stages, brief, straggler, cold)
}
cold_speed = partial(_with_replay, partial(cold, optimizeFor="Speed"))
