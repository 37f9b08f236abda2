"""The operator with many live schedulers. They are real, and share one process so that 500 fit on the machine."""

import asyncio
import logging
import os
import statistics
import sys
import time
from collections.abc import Sequence
from functools import partial

import dask.config
from distributed import Scheduler

from benchmarks.stage import Figures, Meter, open_stage
from benchmarks.work import seconds_to_react
from dask_sandbox.network import pod_address
from dask_sandbox.processes import running
from harness.space import Space
from harness.specs import scheduler, unplaced_workers
from harness.waiting import until

_ENV = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
_LEFT_ALONE = {"schedulerName": "nobody"}
_SERVING = "every scheduler is serving"


def live_schedulers() -> dict[str, Figures]:
    return {str(size): _measure(size) for size in (50, 500)}


def _measure(size: int) -> Figures:
    with open_stage() as stage:
        space = stage.space
        hosts = [pod_address(space.sandbox.network, number) for number in range(size)]
        log = space.sandbox.directory / "schedulers.log"
        space.enter_context(running([sys.executable, "-m", __name__, *hosts], log, _ENV))
        for number in range(size):
            space.cluster(unplaced_workers(0), scheduler(pod_fields=_LEFT_ALONE), name=f"c{number}")
            space.autoscale(0, 1, name=f"c{number}", cluster=f"c{number}")
        until("the schedulers", lambda: _SERVING in log.read_text(), seconds=600)
        for number, host in enumerate(hosts):
            _report_running(space, f"c{number}", host)
        until("every scheduler", lambda: _ready(space) == size, seconds=900, every=3)
        time.sleep(15)
        meter = Meter(stage)
        time.sleep(60)
        idle = meter.read()
        waits = [seconds_to_react(space, f"c{number}", space.connect(0, f"c{number}")) for number in range(9)]
        return {f"{name} in an idle minute": value for name, value in idle.items()} | {
            "seconds to react, median": statistics.median(waits)
        }


def _report_running(space: Space, cluster: str, ip: str) -> None:
    """In place of the sandbox's node, which polls each of its pods and could not keep up with so many."""
    (pod,) = until("the scheduler's pod", partial(space.scheduler_pods, cluster), seconds=600)
    ready = [{"type": "Ready", "status": "True"}]
    status = {"phase": "Running", "podIP": ip, "podIPs": [{"ip": ip}], "conditions": ready}
    space.patch("pods", f"{pod['metadata']['name']}/status", {"status": status})


def _ready(space: Space) -> int:
    return sum("no task" in each.get("status", {}).get("reason", "") for each in space.list("daskautoscalers"))


async def _serve(hosts: Sequence[str]) -> None:
    logging.disable(logging.WARNING)
    for host in hosts:
        server = await Scheduler(host=host, port=8786, dashboard_address=f"{host}:8787", dashboard=False)
        for housekeeping in server.periodic_callbacks.values():  # 500 of each would take all the CPU that there is
            housekeeping.stop()
    print(_SERVING, flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    with dask.config.set({"distributed.worker.profile.enabled": False}):
        asyncio.run(_serve(sys.argv[1:]))
